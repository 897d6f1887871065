//! `ble`: the operations of the adapter, with BLEA's flags, results and exit statuses.
//!
//! A subcommand, or a group of them, is one module, one variant of [`Command`] and one arm in [`Ble::run`].

mod evidence;
mod files;
mod flags;
mod front;
mod gatt;
mod listen;
mod pair;
mod profile;
mod proxy;
mod replay;
mod scan;
mod show;
mod stdout;
mod tools;
mod workflow;
mod write;

use bmahs_ble_workbench::problem::Problem;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{CommandEnv, Exit};
use front::{Format, Front};

#[derive(clap::Args)]
pub struct Ble {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one line of JSON
    #[arg(long, global = true)]
    json: bool,
    /// Print a line of JSON for each peripheral or notification as it comes, and then the result
    #[arg(long, global = true)]
    jsonl: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Scan(scan::Command),
    #[command(flatten)]
    Gatt(gatt::Command),
    #[command(flatten)]
    Listen(listen::Command),
    #[command(flatten)]
    Write(write::Command),
    #[command(flatten)]
    Pair(pair::Command),
    #[command(flatten)]
    Evidence(evidence::Command),
    /// Answer a command from a capture, with no peripheral
    Replay(replay::Replay),
    /// Run a YAML workflow of steps and assertions
    Run(workflow::Run),
    /// Make, check, list and search the profiles that turn peripherals into typed devices
    #[command(subcommand)]
    Profile(profile::Command),
    /// List, add and remove the ESPHome Bluetooth proxies that serve as radios
    #[command(subcommand)]
    Proxy(proxy::Command),
    #[command(flatten)]
    Tools(tools::Command),
}

impl Ble {
    pub async fn run(self, mut env: CommandEnv) -> Exit {
        let format = if self.jsonl {
            Format::Lines
        } else if self.json {
            Format::Json
        } else {
            Format::Text
        };
        // Only proxies are looked for on the network.
        if !matches!(self.command, Command::Proxy(_)) {
            env.leave_the_lan();
        }
        let front = Front::new(env, format);
        let exit = match self.command {
            Command::Scan(command) => command.run(front).await,
            Command::Gatt(command) => command.run(front).await,
            Command::Listen(command) => command.run(front).await,
            Command::Write(command) => command.run(front).await,
            Command::Pair(command) => command.run(front).await,
            Command::Evidence(command) => command.run(front).await,
            Command::Replay(command) => command.run(front).await,
            Command::Run(command) => command.run(front).await,
            Command::Profile(command) => command.run(front).await,
            Command::Proxy(command) => command.run(&front.env, format).await,
            Command::Tools(command) => command.run(front).await,
        };
        let Err(error) = exit else { return exit };
        // A subcommand may fail with a `Problem`. Anything else that stops it is a mistake in a file or a setting.
        let problem = match error.downcast::<Problem>() {
            Ok(problem) => *problem,
            Err(other) => Problem::config(other.to_string()),
        };
        Ok(format.finish(&Value::from(problem.to_fields()), |_: IgnoredAny| {}))
    }
}
