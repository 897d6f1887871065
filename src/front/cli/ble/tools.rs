//! `ble add`, `forget`, `decode` and `mcp`.

use std::io;

use bmahs_ble_workbench::decode_lines;
use bmahs_protocol::fields;
use serde::Deserialize;

use super::{front::Front, show, stdout};
use crate::front::cli::{Exit, output, serve};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep a peripheral as a device, with operations from its GATT table, or rename one
    Add {
        /// Its address, id or exact name
        peripheral: String,
        /// What to call it
        #[arg(long)]
        name: Option<String>,
    },
    /// Drop a device with its readings, name and history, until it is added again
    Forget {
        /// Its address, id or exact name
        peripheral: String,
    },
    /// Decode advertisements and characteristic values, one JSON line for each line of standard input
    Decode,
    /// Speak MCP on standard input and output, with Bluetooth alone and no LAN
    Mcp,
    /// Open Bluetooth and exit, which shows whether macOS permits it
    #[cfg(target_os = "macos")]
    #[command(hide = true)]
    Touch,
}

/// This is the result of `add` or `forget`.
#[derive(Deserialize)]
struct Member {
    id: String,
    name: String,
    #[serde(default)]
    operations: Vec<String>,
    note: Option<String>,
}

impl Command {
    pub async fn run(self, front: Front) -> Exit {
        match self {
            Self::Add { peripheral, name } => {
                front.call("add", fields! { "peripheral": peripheral, "name": name }, show_added).await
            }
            Self::Forget { peripheral } => {
                front.call("forget", fields! { "peripheral": peripheral }, show_forgotten).await
            }
            Self::Decode => {
                let mut env = front.env;
                env.live.load_stored(&env.config)?;
                let settings = crate::ble::decoding(&env.config, &env.ble, &env.live.devices)?;
                stdout::exit(decode_lines(io::stdin().lock(), io::stdout().lock(), &settings), 0)
            }
            Self::Mcp if front.env.gateway.is_some() => {
                Err("For MCP in front of a shared gateway there is `bmahs-mcp connect URL`.".into())
            }
            Self::Mcp => {
                let mut env = front.env;
                env.tools.workbench_tools = true;
                serve(env).await
            }
            #[cfg(target_os = "macos")]
            Self::Touch => {
                bmahs_ble::radio::System::touch().await;
                Ok(std::process::ExitCode::SUCCESS)
            }
        }
    }
}

fn show_added(member: Member) {
    show::line(format!("Added {} as {}, with: {}", member.name, member.id, member.operations.join(", ")));
    if let Some(note) = member.note {
        output::note(note);
    }
}

fn show_forgotten(member: Member) {
    show::line(format!("Forgot {} ({})", member.name, member.id));
    if let Some(note) = member.note {
        output::note(note);
    }
}
