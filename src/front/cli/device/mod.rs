//! `device`: what each device is called, and its other settings.

mod identify;
mod list;
mod set;

use std::{process::ExitCode, time::Duration};

use bmahs_device::{Context, stop_signal};
use bmahs_gateway::{manage::DeviceRequest, text};
use bmahs_protocol::Fields;
use serde_json::Value;

use super::{
    CommandEnv, Exit,
    caller::{Caller, CallerOptions, is_ok},
    output::{self, cell},
    setup::other_gateways,
};

/// A device that is not known yet may take this long to turn up, as with `ctl`.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Subcommand)]
pub enum DeviceCommand {
    /// Give a device a name, a room, a key or another setting
    Set(set::Set),
    /// Show every device with its settings, hidden and absent ones too
    List {
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Drop a device's settings, unless that would lift a limit on it. A Bluetooth device loses its readings too, and stays away until it is added
    Forget {
        /// Its id, address or exact name
        device: String,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Tell like devices apart: warm, press or carry one, and see which it is
    Identify(identify::Identify),
}

impl DeviceCommand {
    pub async fn run(self, env: CommandEnv) -> Exit {
        match self {
            Self::Set(_) | Self::Forget { .. } if env.demo => Err("leave out --demo: a demo keeps no settings".into()),
            Self::Set(set) => {
                let json = set.json;
                request(env, set.into_request()?, json, set::print).await
            }
            Self::List { json } => request(env, DeviceRequest::List, json, list::print).await,
            Self::Forget { device, json } => {
                request(env, DeviceRequest::Forget { device }, json, print_forgotten).await
            }
            Self::Identify(identify) => identify.run(env).await,
        }
    }
}

/// Makes one request, and has `print` show its result unless that is wanted as JSON.
async fn request(env: CommandEnv, request: DeviceRequest, json: bool, print: fn(&Fields)) -> Exit {
    let stop = stop_signal()?;
    let is_change_here = env.gateway.is_none() && !matches!(request, DeviceRequest::List);
    let mut unreached = if is_change_here { other_gateways::of_clients() } else { Vec::new() };
    unreached.retain(|url| !url.is_loopback());
    let caller = env.caller(caller_options()).await?;
    let exit = caller.run_and_close(stop, async |context| {
        let result = ask(&*caller, request, context).await;
        if json {
            output::line(text::json(&result, true));
        } else if is_ok(&result) {
            print(&result);
            print_texts(&result, "notes");
        } else {
            print_failure(&result);
        }
        for url in &unreached {
            output::note(format_args!(
                "bmahs-mcp: this does not reach the gateway that a client of yours uses. Run it there, or with \
                 `--gateway {url}` and an operator's token."
            ));
        }
        if is_ok(&result) && unreached.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    });
    Ok(exit.await)
}

fn caller_options() -> CallerOptions {
    CallerOptions { search_timeout: SEARCH_TIMEOUT, ..CallerOptions::default() }
}

async fn ask(caller: &dyn Caller, request: DeviceRequest, context: &Context) -> Fields {
    if matches!(request, DeviceRequest::List) {
        caller.wait_for_discovery().await;
    }
    caller.manage(request, context).await
}

fn print_forgotten(result: &Fields) {
    output::line(text::plain(&format!("Forgot {} ({}).", cell(result, "id"), cell(result, "name"))));
}

fn print_failure(result: &Fields) {
    output::note(text::plain(&format!("bmahs-mcp: {}", cell(result, "error"))));
    print_texts(result, "candidates");
}

/// Prints each text in the list under `key` on standard error.
fn print_texts(result: &Fields, key: &str) {
    if let Some(Value::Array(texts)) = result.get(key) {
        for line in texts.iter().filter_map(Value::as_str) {
            output::note(text::plain(line));
        }
    }
}
