//! `discover`: which devices there are, once or as it changes.

use std::{process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_gateway::{config::Setting, text};
use bmahs_protocol::{Fields, fields};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    CommandEnv, Exit,
    caller::CallerOptions,
    output::{self, cell},
    watch,
};

#[derive(clap::Args)]
pub struct Discover {
    /// Only these types, separated by commas
    #[arg(long, default_value = "*", value_name = "TYPES")]
    want: String,
    /// How long to listen
    #[arg(long, default_value = "4", value_parser = parse_seconds)]
    seconds: Duration,
    /// Print JSON: one object, or with --watch one for each line
    #[arg(long)]
    json: bool,
    /// Keep running, and print each event
    #[arg(long)]
    watch: bool,
    /// Watch only this device, and listen for its own events too; may be repeated
    #[arg(long, requires = "watch")]
    device: Vec<String>,
}

impl Discover {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let stop = stop_signal()?;
        let caller = env.caller(CallerOptions { search_timeout: self.seconds, ..CallerOptions::default() }).await?;
        let exit = if self.watch {
            let following = watch::follow(&*caller, &self.want, &self.device, self.json);
            tokio::select! {
                ended = following => ended.map(|()| ExitCode::SUCCESS),
                () = stop => Ok(ExitCode::SUCCESS),
            }
        } else {
            // An interrupted search still shows what it has found.
            tokio::select! {
                _ = timeout(self.seconds, caller.wait_for_discovery()) => {}
                () = stop => {}
            }
            caller.devices(&self.want, true).await.map(|devices| self.print(&devices))
        };
        caller.close().await;
        exit.map_err(|failure| failure.message.into())
    }

    fn print(&self, devices: &[Fields]) -> ExitCode {
        if devices.is_empty() {
            output::note("No device was found. `bmahs-mcp doctor` says why.");
        }
        if self.json {
            output::line(text::json(&fields! { "ok": true, "count": devices.len(), "devices": devices }, true));
        } else if !devices.is_empty() {
            let header = ["ID", "TYPE", "NAME", "STATE", "OCCUPANCY", "HOLDER", "CONTROL", "VALUES", "SUMMARY"];
            output::table(header, devices.iter().map(table_row));
            for device in devices {
                note_faults(device);
            }
        }
        if devices.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

fn table_row(device: &Fields) -> [String; 9] {
    let values = values_cell(device);
    let cell = |key| cell(device, key);
    let mut state = cell("state");
    if state == "online" && device.contains_key("fault") {
        // The notes below the table say what is wrong.
        state = "fault".to_owned();
    }
    [
        cell("id"),
        cell("type"),
        cell("name"),
        state,
        cell("occupancy"),
        cell("holder"),
        cell("control"),
        values,
        cell("summary"),
    ]
}

/// Returns a device's values on one line, such as `door closed, battery 71 % (5 min ago)`.
fn values_cell(device: &Fields) -> String {
    let Some(Value::Object(values)) = device.get("values") else { return "-".into() };
    let mut texts = Vec::new();
    for (name, fields) in values {
        let Some(fields) = fields.as_object() else { continue };
        let mut text = format!("{name} {}", cell(fields, if fields.contains_key("means") { "means" } else { "value" }));
        if let Some(Value::String(unit)) = fields.get("unit") {
            text = format!("{text} {unit}");
        }
        let minutes = fields.get("age_s").and_then(Value::as_u64).unwrap_or_default() / 60;
        match minutes {
            0 => {}
            1..120 => text = format!("{text} ({minutes} min ago)"),
            _ => text = format!("{text} ({} h ago)", minutes / 60),
        }
        texts.push(text);
    }
    texts.join(", ")
}

fn note_faults(device: &Fields) {
    let id = cell(device, "id");
    if let Some(Value::String(fault)) = device.get("fault") {
        output::note(text::plain(&format!("{id}: {fault}")));
    }
    for problem in device.get("problems").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
        output::note(text::plain(&format!("{id}: {problem}")));
    }
    if device.get("id_conflict") == Some(&Value::Bool(true)) {
        let controls = cell(device, "conflict_controls");
        output::note(text::plain(&format!("{id}: several devices claim this id: {controls}")));
    }
}

/// Reads how long to listen, which is at least a second, as in the Python gateway.
fn parse_seconds(text: &str) -> Result<Duration, String> {
    const LEAST: Duration = Duration::from_secs(1);
    if text.parse() == Ok(0.0) {
        return Ok(LEAST);
    }
    Ok(Duration::from_text(text)?.max(LEAST))
}
