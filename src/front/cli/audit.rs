//! `audit`: who did what.

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use bmahs_device::stop_signal;
use bmahs_protocol::Fields;
use serde_json::Value;

use super::{Exit, Setup, output};
use crate::{
    audit::{self, Query, Tail},
    config::{Glob, Setting},
    text,
};

const POLL: Duration = Duration::from_millis(200);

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
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<SystemTime>,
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
    pub async fn run(self, setup: Setup) -> Exit {
        let Self { owner, device, action, failed, since, last, follow, json } = self;
        let query = Query { exact_owner: None, owner, device, action, only_failed: failed, since };
        let print = |records: Vec<Fields>| {
            let lines: Vec<_> =
                records.iter().map(|record| if json { text::json(record, false) } else { prose(record) }).collect();
            lines.is_empty() || output::line(lines.join("\n"))
        };
        let dir = setup.config.state()?;
        let unreadable = |error| format!("cannot read the audit trail in {}: {error}", dir.display());
        let mut tail = Tail::open(&dir).map_err(unreadable)?;
        match last.or(follow.then_some(10)) {
            Some(most) => _ = print(tail.last(&query, most).map_err(unreadable)?),
            None => {
                // A file at a time, since the whole trail is many times larger in memory than on disk.
                tail.rewind();
                while let Some(records) = tail.read_on(&query).map_err(unreadable)?
                    && print(records)
                {}
            }
        }
        note_damage(&mut tail);
        match audit::unrecorded(&dir) {
            0 => {}
            lost => output::note(format!("{lost} more records were lost while the disk refused them.")),
        }
        if follow {
            let mut stop = std::pin::pin!(stop_signal()?);
            loop {
                match tail.read_on(&query).map_err(unreadable)?.map(print) {
                    Some(true) => tokio::task::yield_now().await,
                    None if tokio::time::timeout(POLL, &mut stop).await.is_err() => {}
                    _ => break,
                }
                note_damage(&mut tail);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The note goes to standard error, so that `--json` prints only records.
fn note_damage(tail: &mut Tail) {
    match std::mem::take(&mut tail.damaged) {
        0 => {}
        1 => output::note("1 damaged line of the trail could not be read."),
        damaged => output::note(format!("{damaged} damaged lines of the trail could not be read.")),
    }
}

fn moment(text: &str) -> Result<SystemTime, String> {
    let ago = humantime::parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let at =
        || [text, &format!("{text}T00:00:00")].into_iter().find_map(|text| humantime::parse_rfc3339_weak(text).ok());
    ago.or_else(at).ok_or_else(|| "expected a span such as 90m, or a time such as 2027-01-31T08:00:00Z".into())
}

fn prose(record: &Fields) -> String {
    let text = |key| record.get(key).and_then(Value::as_str).unwrap_or_default();
    if let Some(lost) = record.get("lost") {
        return text::plain(&format!("{}  {lost} records were lost while the disk refused them", text("time"))).into();
    }
    let args = record.get("args").filter(|args| args.as_object().is_none_or(|args| !args.is_empty()));
    let args = args.map(|args| format!(" {args}")).unwrap_or_default();
    let reason = record.get("reason").and_then(Value::as_str).map(|reason| format!(" ({reason})")).unwrap_or_default();
    let (time, owner, device, action, outcome) =
        (text("time"), text("owner"), text("device"), text("action"), text("outcome"));
    let duration = match record.get("duration_ms").and_then(Value::as_f64) {
        Some(duration) => format!("{duration:.1} ms"),
        None => "no reply is recorded".to_owned(),
    };
    text::plain(&format!("{time}  {owner}  {device} {action}{args}  {outcome}{reason}  {duration}")).into()
}
