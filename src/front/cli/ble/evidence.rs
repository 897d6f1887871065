//! `ble capture` and `ble diff`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use bmahs_ble_decode::read_uuid;
use bmahs_ble_workbench::{
    blea::parsed::{self, Status},
    evidence::{Aborted, Change, ChangeCounts, Diff, DiffOptions, Parameters, Side, Writer, diff, load_both},
    problem::{Problem, Reason},
};
use bmahs_gateway::text;
use bmahs_protocol::{Fields, fields};
use serde_json::{Value, json};

use super::{
    front::{Adapter, Format, Front, PeripheralFlags},
    show::{self, cell},
    stdout::{self, Stdout},
};
use crate::front::cli::Exit;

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
    peripheral: PeripheralFlags,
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
        let args = self.peripheral.args(fields! {
            "file": front.output_argument(&self.output),
            "service": self.service,
            "max_reads": self.max_reads,
            "read_offset": self.read_offset,
            "seconds": self.observe_duration,
            "redact_identifiers": self.redact_identifiers,
        });
        let work = async |adapter: &Adapter<'_>| {
            let result = adapter.call("capture", args).await;
            // A name is looked for before the operation starts, so that its peripheral's policy can be applied.
            // If it is not found, the operation has saved nothing.
            let was_not_found = Status::of(&result).reason.as_deref() == Some(Reason::DeviceUnavailable.name());
            if is_local
                && was_not_found
                && let Value::Object(error) = &result
            {
                let saved = self.record_absence(Problem::from_fields(error));
                return saved.unwrap_or_else(|problem| problem.to_fields()).into();
            }
            result
        };
        front.work(work, show_capture).await
    }

    /// Saves a capture which says that the peripheral was not found.
    fn record_absence(&self, problem: Problem) -> Result<Fields, Problem> {
        let parameters = Parameters {
            selector: self.peripheral.device.clone(),
            service_uuid: self.service.as_deref().and_then(|text| read_uuid(text).ok()).map(|uuid| uuid.to_string()),
            max_reads: self.max_reads.try_into().unwrap_or_default(),
            read_offset: self.read_offset.try_into().unwrap_or_default(),
            observe_duration: self.observe_duration,
            timeout: self.peripheral.timeout.unwrap_or(10.0),
            redact_identifiers: self.redact_identifiers,
        };
        let writer = Writer::start(self.output.as_ref(), true, parameters, "none", None)?;
        writer.finish(Err(Aborted { stage: "discover", problem }))
    }
}

impl Compare {
    fn run(self, format: Format) -> Exit {
        let Self { before, after, rssi_tolerance, strict_rssi, allow_different_devices, fail_on_change } = self;
        let options = DiffOptions { rssi_tolerance, strict_rssi, allow_different_devices, fail_on_change };
        let [before, after] = load_both(&before, &after)?;
        let diff = diff(&before, &after, options)?;
        let out = &mut stdout::buffered();
        let printed = if format == Format::Text { show_diff(out, &diff) } else { stdout::print_json(out, &diff) };
        stdout::exit(printed.and_then(|()| out.flush()), diff.exit_code)
    }
}

fn show_capture(capture: parsed::Capture) {
    show::line(match capture.output {
        Some(file) => format!("Evidence: {file}"),
        None => "Nothing was saved, so that the earlier file is kept.".into(),
    });
    if capture.ok
        && let Some(device) = capture.device
    {
        let reads = capture.read_summary;
        let notifications = capture.observation.map_or(0, |observed| observed.notification_count);
        show::line(format!("Device: {}", device.identifier));
        show::line(format!("Reads: {} succeeded, {} failed", reads.success_count, reads.failure_count));
        show::line(format!("Notifications: {notifications}"));
    }
    show::line(format!("Status: {}", capture.status));
}

fn show_diff(out: &mut Stdout, diff: &Diff) -> io::Result<()> {
    let ChangeCounts { added, removed, changed, unchanged, .. } = diff.summary;
    writeln!(out, "Diff: {}", diff.summary.status())?;
    writeln!(out, "Added: {added}, removed: {removed}, changed: {changed}, unchanged: {unchanged}")?;
    for (mark, list) in [('+', &diff.changes.added), ('-', &diff.changes.removed), ('~', &diff.changes.changed)] {
        for Change { path, before, after, .. } in list {
            let sides: Vec<_> = [before, after].into_iter().flatten().filter_map(brief).collect();
            writeln!(out, "  {mark} {}", text::plain(format!("{path}  {}", sides.join(" -> ")).trim_end()))?;
        }
    }
    Ok(())
}

/// Returns one side of a change in a few words. A whole subtree is left to `--json`.
fn brief(side: &Side) -> Option<String> {
    match side {
        Side::Bytes(value) | Side::Notification { value, .. } => Some(hex::encode(value.0)),
        Side::Text(text) => Some(json!(text).to_string()),
        Side::Json(value) if value.is_object() => value.get("hex").map(cell),
        Side::Json(value) => Some(value.to_string()),
    }
}
