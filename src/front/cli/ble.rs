//! `ble`: the operations of the adapter, and the decoder.

use std::{io, process::ExitCode};

use bmahs_ble::{ADAPTER_ID, decode::decode_lines, radio::System};
use bmahs_device::stop_signal;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::{
    Exit, Setup,
    caller::{Hold, is_ok},
    output,
};
use crate::{session::Args, text};

#[derive(clap::Args)]
pub struct Ble {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the peripherals nearby, strongest first
    Scan {
        /// How long to listen [default: 5]
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<f64>,
        /// Only those with this in their name
        #[arg(long, value_name = "TEXT")]
        name_contains: Option<String>,
        /// Only those that advertise this service
        #[arg(long, value_name = "UUID")]
        service: Option<String>,
        /// The most to list [default: 30]
        #[arg(long)]
        limit: Option<u32>,
    },
    /// Keep a peripheral as a device, with operations from its GATT table
    Add {
        /// Its address, id or exact name
        peripheral: String,
        /// What to call it
        #[arg(long)]
        name: Option<String>,
    },
    /// Drop a device and its readings, until it is added again
    Forget {
        /// Its address, id or exact name
        peripheral: String,
    },
    /// Decode advertisements and characteristic values, one JSON line for each line of standard input
    Decode,
    /// Open Bluetooth and exit, which shows whether macOS permits it
    #[command(hide = true)]
    Touch,
}

impl Ble {
    pub async fn run(self, mut setup: Setup) -> Exit {
        let (action, mut args, show): (_, _, fn(&Fields)) = match self.command {
            Command::Scan { timeout, name_contains, service, limit } => {
                let args =
                    fields! { "seconds": timeout, "name_contains": name_contains, "service": service, "limit": limit };
                ("scan", args, show_scan)
            }
            Command::Add { peripheral, name } => {
                ("add", fields! { "peripheral": peripheral, "name": name }, show_added)
            }
            Command::Forget { peripheral } => ("forget", fields! { "peripheral": peripheral }, show_forgotten),
            Command::Decode => return decode(),
            Command::Touch => {
                System::touch().await;
                return Ok(ExitCode::SUCCESS);
            }
        };
        args.retain(|_, value| !value.is_null());
        setup.config.leave_the_lan();

        let (stop, caller) = (stop_signal()?, setup.caller(Hold::default())?);
        let exit = caller.attend(stop, async |context| {
            let result = caller.call(ADAPTER_ID, action, Args::Json(&args), context).await;
            if self.json {
                output::line(text::json(&result, true));
            } else if is_ok(&result) {
                show(&result);
            } else {
                let candidates = result.get("candidates").map(|some| format!(" {}", cell(Some(some))));
                output::note(text::plain(&(cell(result.get("error")) + &candidates.unwrap_or_default())));
            }
            if is_ok(&result) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        });
        Ok(exit.await)
    }
}

fn decode() -> Exit {
    match decode_lines(io::stdin().lock(), io::stdout().lock()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn show_scan(result: &Fields) {
    let peripherals = result["peripherals"].as_array().map_or(&[][..], Vec::as_slice);
    if peripherals.is_empty() {
        return output::note("No peripheral was heard.");
    }
    let row = |peripheral: &Value| {
        ["address", "rssi", "name", "recognised", "id", "services"].map(|key| cell(peripheral.get(key)))
    };
    output::table(["ADDRESS", "RSSI", "NAME", "RECOGNISED AS", "DEVICE", "SERVICES"], peripherals.iter().map(row));
    if result["left_out"] != 0 {
        output::note(format_args!("{} more were heard; --limit shows them.", result["left_out"]));
    }
}

fn show_added(result: &Fields) {
    let [id, name, operations] = ["id", "name", "operations"].map(|key| cell(result.get(key)));
    output::line(text::plain(&format!("Added {name} as {id}, with: {operations}")));
    result.get("note").into_iter().for_each(|note| output::note(cell(Some(note))));
}

fn show_forgotten(result: &Fields) {
    output::line(text::plain(&format!("Forgot {} ({})", cell(result.get("name")), cell(result.get("id")))));
}

fn cell(value: Option<&Value>) -> String {
    match value {
        None => "-".into(),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(items)) => items.iter().map(|item| cell(Some(item))).collect::<Vec<_>>().join(", "),
        Some(other) => other.to_string(),
    }
}
