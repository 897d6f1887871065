//! `ble capture` and `ble diff`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use bmahs_ble_decode::read_uuid;
use bmahs_ble_workbench::{
    adapter::Reply,
    evidence::{Change, Diff, Parameters, Rules, Side, Writer, diff, load_both},
    problem::Problem,
};
use bmahs_protocol::fields;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    front::{Adapter, Format, Front, On},
    show::{self, cell},
};
use crate::{front::cli::Exit, text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a peripheral's advertisement, GATT table, values and notifications, without writing to it
    Capture(Capture),
    /// Say what differs between two captures
    Diff(Compare),
}

#[derive(clap::Args)]
pub struct Capture {
    #[command(flatten)]
    on: On,
    /// Where to save it; the name ends in .blea.jsonl
    #[arg(long, value_name = "FILE")]
    output: String,
    /// Fail unless the peripheral advertises this service
    #[arg(long, value_name = "UUID")]
    service: Option<String>,
    /// The most characteristics to read
    #[arg(long, value_name = "COUNT", default_value_t = 128, allow_negative_numbers = true)]
    max_reads: i64,
    /// How many to skip
    #[arg(long, value_name = "COUNT", default_value_t = 0, allow_negative_numbers = true)]
    read_offset: i64,
    /// How long to record notifications
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0, allow_negative_numbers = true)]
    observe_duration: f64,
    /// Leave the peripheral's address out, even inside names and values
    #[arg(long)]
    redact_identifiers: bool,
}

#[derive(clap::Args)]
pub struct Compare {
    /// The earlier capture
    before: PathBuf,
    /// The later one
    after: PathBuf,
    /// The change in signal strength that counts as none [default: 5]
    #[arg(long, value_name = "DBM", allow_negative_numbers = true)]
    rssi_tolerance: Option<f64>,
    /// Count any change in signal strength
    #[arg(long, conflicts_with = "rssi_tolerance")]
    strict_rssi: bool,
    /// Compare captures of two peripherals
    #[arg(long)]
    allow_different_devices: bool,
    /// Exit with 3 if anything differs
    #[arg(long)]
    fail_on_change: bool,
}

/// Standard output for a result that may be hundreds of megabytes long.
pub type Out = io::BufWriter<io::StdoutLock<'static>>;

impl Command {
    pub async fn run(self, front: Front) -> Exit {
        match self {
            Self::Capture(capture) => capture.run(front).await,
            Self::Diff(compare) => compare.run(front.format),
        }
    }
}

impl Capture {
    async fn run(self, mut front: Front) -> Exit {
        let is_local = front.env.gateway.is_none();
        front.env.ble.fixed.takes_paths = true;
        let args = self.on.args(fields! {
            "file": self.output,
            "service": self.service,
            "max_reads": self.max_reads,
            "read_offset": self.read_offset,
            "seconds": self.observe_duration,
            "redact_identifiers": self.redact_identifiers,
        });
        let work = async |adapter: &Adapter<'_>| match adapter.call("capture", args).await {
            // A name is looked for before the operation starts, so that its peripheral's policy can be applied.
            Value::Object(error) if is_local && error.get("reason").is_some_and(|it| it == "device_unavailable") => {
                self.record_absence(Problem::from_fields(&error)).unwrap_or_else(|problem| problem.to_fields()).into()
            }
            result => result,
        };
        front.work(work, show_capture).await
    }

    fn record_absence(&self, problem: Problem) -> Reply {
        let parameters = Parameters {
            selector: self.on.device.clone(),
            service_uuid: self.service.as_deref().and_then(|text| read_uuid(text).ok()).map(|uuid| uuid.to_string()),
            max_reads: self.max_reads.try_into().unwrap_or_default(),
            read_offset: self.read_offset.try_into().unwrap_or_default(),
            observe_duration: self.observe_duration,
            timeout: self.on.timeout.unwrap_or(10.0),
            redact_identifiers: self.redact_identifiers,
        };
        Writer::start(self.output.as_ref(), true, parameters, "none", None)?.finish(Err(("discover", problem)))
    }
}

impl Compare {
    fn run(self, format: Format) -> Exit {
        let Self { before, after, rssi_tolerance, strict_rssi, allow_different_devices, fail_on_change } = self;
        let captures = load_both(&before, &after)?;
        let diff = diff(
            &captures[0],
            &captures[1],
            Rules { rssi_tolerance, strict_rssi, allow_different_devices, fail_on_change },
        )?;
        let out = &mut out();
        let printed = if format == Format::Text { show_diff(out, &diff) } else { print_json(out, &diff) };
        exit(printed.and_then(|()| out.flush()), diff.exit_code)
    }
}

pub fn out() -> Out {
    io::BufWriter::with_capacity(1 << 16, io::stdout().lock())
}

pub fn print_json(out: &mut Out, value: &impl Serialize) -> io::Result<()> {
    text::write_json(&mut *out, value)?;
    writeln!(out)
}

/// A reader that has seen enough is no failure, but a full disk is.
pub fn exit(printed: io::Result<()>, status: u8) -> Exit {
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(status)),
    }
}

fn show_capture(result: &Value) {
    let (reads, notifications) = (&result["read_summary"], &result["observation"]["notification_count"]);
    show::line(match result["output"].as_str() {
        Some(file) => format!("Evidence: {file}"),
        None => "Nothing was saved, so that the earlier file is kept.".into(),
    });
    if result["ok"] == true {
        show::line(format!("Device: {}", cell(&result["device"]["identifier"])));
        show::line(format!("Reads: {} succeeded, {} failed", reads["success_count"], reads["failure_count"]));
        show::line(format!("Notifications: {}", notifications.as_u64().unwrap_or(0)));
    }
    show::line(format!("Status: {}", cell(&result["status"])));
}

fn show_diff(out: &mut Out, diff: &Diff) -> io::Result<()> {
    let [added, removed, changed, unchanged] =
        ["added", "removed", "changed", "unchanged"].map(|key| &diff.head["summary"][key]);
    writeln!(out, "Diff: {}", cell(&diff.head["status"]))?;
    writeln!(out, "Added: {added}, removed: {removed}, changed: {changed}, unchanged: {unchanged}")?;
    for (mark, list) in [('+', &diff.changes.added), ('-', &diff.changes.removed), ('~', &diff.changes.changed)] {
        for Change { path, before, after, .. } in list {
            let sides: Vec<_> = [before, after].into_iter().flatten().filter_map(brief).collect();
            writeln!(out, "  {mark} {}", text::plain(format!("{path}  {}", sides.join(" -> ")).trim_end()))?;
        }
    }
    Ok(())
}

/// A whole subtree is left to `--json`.
fn brief(side: &Side) -> Option<String> {
    match side {
        Side::Bytes(value) | Side::Notification { value, .. } => Some(hex::encode(value.0)),
        Side::Text(text) => Some(json!(text).to_string()),
        Side::Json(value) if value.is_object() => value.get("hex").map(cell),
        Side::Json(value) => Some(value.to_string()),
    }
}
