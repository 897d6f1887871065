//! `discover`: which devices there are, once or as it changes.

use std::{process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Exit, Setup,
    caller::Hold,
    output::{self, cell},
    watch,
};
use crate::{config::Setting, text};

#[derive(clap::Args)]
pub struct Discover {
    /// Only these types, separated by commas
    #[arg(long, default_value = "*", value_name = "TYPES")]
    want: String,
    /// How long to listen
    #[arg(long, default_value = "4", value_parser = seconds)]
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
    pub async fn run(self, setup: Setup) -> Exit {
        let (stop, caller) = (stop_signal()?, setup.caller(Hold { search: self.seconds, ..Hold::default() })?);
        let exit = if self.watch {
            let following = watch::follow(&*caller, &self.want, &self.device, self.json);
            tokio::select! { ended = following => ended, () = stop => Ok(()) }.map(|()| ExitCode::SUCCESS)
        } else {
            // An interrupted search still shows what it has found.
            tokio::select! { _ = timeout(self.seconds, caller.listen()) => {} () = stop => {} }
            caller.devices(&self.want).await.map(|devices| self.show(&devices))
        };
        caller.close().await;
        Ok(exit.map_err(|failure| failure.message)?)
    }

    fn show(&self, devices: &[Fields]) -> ExitCode {
        if devices.is_empty() {
            output::note("No device was found. `bmahs-mcp doctor` says why.");
        }
        if self.json {
            output::line(text::json(&fields! { "ok": true, "count": devices.len(), "devices": devices }, true));
        } else if !devices.is_empty() {
            let row = |device: &Fields| {
                let keys = ["id", "type", "name", "state", "occupancy", "holder", "control", "summary"];
                keys.map(|key| match cell(device, key) {
                    // The notes below the table say what is wrong.
                    state if key == "state" && state == "online" && device.contains_key("fault") => "fault".to_owned(),
                    text => text,
                })
            };
            output::table(
                ["ID", "TYPE", "NAME", "STATE", "OCCUPANCY", "HOLDER", "CONTROL", "SUMMARY"],
                devices.iter().map(row),
            );
            for device in devices {
                let id = cell(device, "id");
                if let Some(fault) = device.get("fault").and_then(Value::as_str) {
                    output::note(text::plain(&format!("{id}: {fault}")));
                }
                if device.get("id_conflict") == Some(&true.into()) {
                    output::note(text::plain(&format!(
                        "{id}: several devices claim this id: {}",
                        cell(device, "conflict_controls")
                    )));
                }
            }
        }
        if devices.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

/// At least a second, as in the Python gateway.
fn seconds(text: &str) -> Result<Duration, String> {
    let least = Duration::from_secs(1);
    if text.parse() == Ok(0.0) { Ok(least) } else { Duration::from_text(text).map(|seconds| seconds.max(least)) }
}
