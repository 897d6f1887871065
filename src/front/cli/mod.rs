//! The command line.

mod approval;
mod audit;
#[cfg(feature = "ble")]
mod ble;
#[cfg(feature = "ble")]
mod bridge;
mod ctl;
mod discover;
mod output;
mod simulate;
mod watch;

use std::{error::Error, path::PathBuf, process::ExitCode, sync::Arc};

use bmahs_device::{Provider, stop_signal};
use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use super::stdio;
use crate::{config::Config, gateway::Gateway, text};

/// The exit status of a usage error.
const USAGE: u8 = 2;
/// The exit status after a signal.
const INTERRUPTED: u8 = 130;
/// The agent id of every command, so that one can release what another occupied.
const AGENT: &str = "bmahs-mcp-cli";

type Exit = Result<ExitCode, Box<dyn Error>>;

/// Lets a model, or you, find and operate the devices nearby.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Use virtual devices inside this process, with no network and no stored state
    #[arg(long, global = true)]
    demo: bool,
    /// The TOML file of settings [default: $BMAHS_CONFIG, else bmahs-mcp/config.toml in your config directory]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Speak MCP on standard input and output (the default)
    Serve,
    /// List the devices that can be found
    Discover(discover::Discover),
    /// Run one action on one device, or list its actions
    Ctl(ctl::Ctl),
    /// Show who did what
    Audit(audit::Audit),
    /// Put the demo devices on the LAN, for trying other gateways
    Simulate(simulate::Simulate),
    /// Scan for Bluetooth LE peripherals, add and forget them, and decode their packets
    #[cfg(feature = "ble")]
    Ble(ble::Ble),
    /// Publish Bluetooth LE peripherals on the LAN as BMAHS devices
    #[cfg(feature = "ble")]
    Bridge(bridge::Bridge),
}

/// What every command starts from.
struct Setup {
    config: Config,
    demo: bool,
}

pub fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        output::note(format_args!("bmahs-mcp: {}", text::plain(&error.to_string())));
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Exit {
    let mut config = Config::load(cli.config.as_deref())?;
    let scratch = cli.demo.then(|| tempfile::Builder::new().prefix("bmahs-demo-").tempdir()).transpose()?;
    scratch.iter().for_each(|scratch| config.confine(scratch.path()));
    start_logging(config.log_level);

    let setup = Setup { config, demo: cli.demo };
    // One thread costs the least for each call, and no call blocks it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exit = runtime.block_on(async {
        match cli.command.unwrap_or(Command::Serve) {
            Command::Serve => serve(setup).await,
            Command::Discover(discover) => discover.run(setup).await,
            Command::Ctl(ctl) => ctl.run(setup).await,
            Command::Audit(audit) => audit.run(setup).await,
            Command::Simulate(simulate) => simulate.run(setup).await,
            #[cfg(feature = "ble")]
            Command::Ble(ble) => ble.run(setup).await,
            #[cfg(feature = "ble")]
            Command::Bridge(bridge) => bridge.run(setup).await,
        }
    });
    // A thread that reads a terminal would never finish.
    runtime.shutdown_background();
    exit
}

async fn serve(setup: Setup) -> Exit {
    let (stop, gateway) = (stop_signal()?, setup.start()?);
    let served = stdio::serve(&gateway, stdio::standard(), stop).await;
    gateway.stop().await;
    served?;
    Ok(ExitCode::SUCCESS)
}

impl Setup {
    fn start(self) -> Result<Arc<Gateway>, Box<dyn Error>> {
        let mut providers = Vec::<Arc<dyn Provider>>::new();
        if self.demo {
            providers.push(Arc::new(bmahs_demo::House));
        }
        #[cfg(feature = "ble")]
        let bluetooth = crate::ble::Bluetooth::new(&self.config, self.demo)?;
        #[cfg(feature = "ble")]
        providers.push(bluetooth.bridge.clone());
        let gateway = Gateway::start(self.config, providers);
        #[cfg(feature = "ble")]
        gateway.spawn(bluetooth.follow(gateway.settings()));
        Ok(gateway)
    }
}

/// Only our own crates log: rmcp would quote whole requests, PINs included.
fn start_logging(level: LevelFilter) {
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("bmahs", level)).init();
}
