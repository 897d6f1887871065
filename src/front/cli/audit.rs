//! `audit`: who did what.

use std::{io, process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_gateway::{
    audit::{self, Query, Tail},
    config::{Glob, Setting},
    text,
    time::{self, Direction, SpokenTime},
};
use bmahs_protocol::Fields;
use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value;

use super::{CommandEnv, Exit, output};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// With `--follow`, this many earlier records are shown first.
const DEFAULT_FOLLOW_BACKLOG: usize = 10;

#[derive(clap::Args)]
pub struct Audit {
    /// Only calls by these owners. A token's or client's name is enough
    #[arg(long, value_name = "GLOB", value_parser = Glob::from_text)]
    owner: Option<Glob>,
    /// Only calls to these device ids
    #[arg(long, value_name = "GLOB", value_parser = Glob::from_text)]
    device: Option<Glob>,
    /// Only these actions
    #[arg(long, value_name = "GLOB", value_parser = Glob::from_text)]
    action: Option<Glob>,
    /// Only calls that failed or were refused
    #[arg(long)]
    failed: bool,
    /// Only calls within this time, such as 2h, or after this one in UTC, such as 2027-01-31T08:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<Timestamp>,
    /// Only the last so many [default: all; with --follow, 10]
    #[arg(short = 'n', long, visible_alias = "limit", value_name = "N")]
    last: Option<usize>,
    /// Keep running, and print each new call
    #[arg(short, long)]
    follow: bool,
    /// Print the records as they are stored, one JSON object for each line
    #[arg(long)]
    json: bool,
}

impl Audit {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let Self { owner, device, action, failed, since, last, follow, json } = self;
        let query = Query { owner, device, action, only_failed: failed, since, ..Query::default() };
        let last = if follow { Some(last.unwrap_or(DEFAULT_FOLLOW_BACKLOG)) } else { last };
        let dir = env.config.state()?;
        let unreadable = |error| format!("cannot read the audit trail in {}: {error}", dir.display());
        let mut tail = Tail::open(&dir).map_err(unreadable)?;
        print_past(&mut tail, &query, last, json).map_err(unreadable)?;
        note_damage(&mut tail);
        let lost = audit::unrecorded(&dir);
        if lost > 0 {
            output::note(format!("{lost} more records were lost while the disk refused them."));
        }
        if follow {
            print_new(&mut tail, &query, json, stop_signal()?).await.map_err(unreadable)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints the `last` so many of the records that there are, or all of them.
fn print_past(tail: &mut Tail, query: &Query, last: Option<usize>, json: bool) -> io::Result<()> {
    if let Some(last) = last {
        print(&tail.last(query, last)?, json);
        return Ok(());
    }
    // The trail is read a file at a time, since all of it is many times larger in memory than on disk.
    tail.rewind();
    while let Some(records) = tail.read_on(query)? {
        if !print(&records, json) {
            break;
        }
    }
    Ok(())
}

/// Prints each new record, until `stop` finishes or nobody reads the output any more.
async fn print_new(tail: &mut Tail, query: &Query, json: bool, stop: impl Future<Output = ()>) -> io::Result<()> {
    let mut stop = std::pin::pin!(stop);
    loop {
        if let Some(records) = tail.read_on(query)? {
            if !print(&records, json) {
                return Ok(());
            }
            tokio::task::yield_now().await;
        } else if tokio::time::timeout(POLL_INTERVAL, &mut stop).await.is_ok() {
            return Ok(());
        }
        note_damage(tail);
    }
}

/// Prints records, and returns false if nobody reads the output any more.
fn print(records: &[Fields], json: bool) -> bool {
    if records.is_empty() {
        return true;
    }
    let lines: Vec<_> =
        records.iter().map(|record| if json { text::json(record, false) } else { to_text(record) }).collect();
    output::line(lines.join("\n"))
}

/// Says how many lines were unreadable. The note goes to standard error, so that `--json` prints only records.
fn note_damage(tail: &mut Tail) {
    match std::mem::take(&mut tail.damaged) {
        0 => {}
        1 => output::note("1 damaged line of the trail could not be read."),
        damaged => output::note(format!("{damaged} damaged lines of the trail could not be read.")),
    }
}

/// Reads a time as `history` does, but in UTC, which the trail shows.
fn parse_since(text: &str) -> Result<Timestamp, String> {
    let now = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
    match SpokenTime::parse(text).and_then(|time| time.resolve(&now, Direction::Past)) {
        Some(since) => Ok(since.timestamp()),
        None => Err(format!("expected a span or a time in UTC, {}", time::EXAMPLES)),
    }
}

/// Returns a record as a line for a person. A stored record may lack any field, so each is read on its own.
fn to_text(record: &Fields) -> String {
    let field = |key| record.get(key).and_then(Value::as_str).unwrap_or_default();
    let time = field("time");
    if let Some(lost) = record.get("lost") {
        return text::plain(&format!("{time}  {lost} records were lost while the disk refused them")).into();
    }
    let mut call = format!("{} {}", field("device"), field("action"));
    match record.get("args") {
        Some(Value::Object(args)) if args.is_empty() => {}
        Some(args) => call += &format!(" {args}"),
        None => {}
    }
    let mut outcome = field("outcome").to_owned();
    if let Some(Value::String(reason)) = record.get("reason") {
        outcome += &format!(" ({reason})");
    }
    let duration = match record.get("duration_ms").and_then(Value::as_f64) {
        Some(duration) => format!("{duration:.1} ms"),
        None => "no reply is recorded".to_owned(),
    };
    text::plain(&format!("{time}  {}  {call}  {outcome}  {duration}", field("owner"))).into()
}
