//! The command line.

mod approval;
mod audit;
#[cfg(feature = "ble")]
mod ble;
#[cfg(feature = "ble")]
mod bridge;
mod caller;
mod check;
mod clients;
mod connect;
mod ctl;
mod demo;
mod discover;
mod doctor;
mod http;
mod logging;
mod output;
mod pause;
mod simulate;
mod token;
mod watch;

use std::{error::Error, path::PathBuf, process::ExitCode, sync::Arc};

use bmahs_device::stop_signal;
use bmahs_source::Provider;
use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use tracing::level_filters::LevelFilter;

use super::{remote::GatewayUrl, stall, stdio};
use crate::{
    config::{Config, FrontConfig, FullConfig, LiveConfig, Secret, Setting, ToolConfig},
    gateway::Gateway,
    reload::Reloader,
    text,
};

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
    /// Use this shared gateway, with `discover`, `ctl`, `ble`, `pause`, `resume`, `doctor` or `setup`
    #[arg(long, global = true, value_name = "URL", value_parser = GatewayUrl::from_text)]
    gateway: Option<GatewayUrl>,
    /// The bearer token that `http` asks for, or to give a gateway [default: $BMAHS_HTTP_TOKEN, $BMAHS_GATEWAY_TOKEN]
    #[arg(long, global = true, value_parser = Secret::from_text)]
    token: Option<Secret>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Speak MCP on standard input and output (the default)
    Serve,
    /// Try it out: a virtual house, with the console
    Demo(http::Http),
    /// Speak MCP over HTTP, to many clients at once, and serve the console
    Http(http::Http),
    /// Speak MCP on standard input and output, in front of a shared gateway
    Connect(connect::Connect),
    /// Add, list and revoke the tokens of the shared gateway
    #[command(subcommand)]
    Token(token::Token),
    /// Print the configuration for an MCP client: to start a gateway of its own, or with --gateway to use a shared one
    Setup(clients::Clients),
    /// Say why a device cannot be seen, and what to do about it
    Doctor(doctor::Doctor),
    /// List the devices that can be found
    Discover(discover::Discover),
    /// Run one action on one device, or list its actions
    Ctl(ctl::Ctl),
    /// Stop every agent of this user from controlling devices, in every gateway
    Pause,
    /// Let agents control devices again
    Resume,
    /// Show who did what
    Audit(audit::Audit),
    /// Test a device against the protocol. It operates nothing unless a flag allows it
    Check(check::Check),
    /// Put the demo devices on the LAN, for trying other gateways
    Simulate(simulate::Simulate),
    /// Explore, read, write and pair Bluetooth LE peripherals, and make them devices
    #[cfg(feature = "ble")]
    Ble(ble::Ble),
    /// Publish Bluetooth LE peripherals on the LAN as BMAHS devices
    #[cfg(feature = "ble")]
    Bridge(bridge::Bridge),
}

/// What every command starts from.
struct Setup {
    config: Config,
    /// The settings that reload, as they are at the start.
    live: LiveConfig,
    tools: ToolConfig,
    front: FrontConfig,
    #[cfg(feature = "ble")]
    ble: crate::config::ble::BleConfig,
    demo: bool,
    gateway: Option<GatewayUrl>,
}

pub fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        output::note(format_args!("bmahs-mcp: {}", text::plain(&error.to_string())));
        ExitCode::FAILURE
    })
}

/// The grammar of the command line, for the manual and the completions.
pub fn command() -> clap::Command {
    Cli::command()
}

fn run(mut cli: Cli) -> Exit {
    cli.demo |= matches!(cli.command, Some(Command::Demo(_)));
    let mut doubt = None;
    let mut config = match (FullConfig::load(cli.config.as_deref()), &mut cli.command) {
        (Err(error), Some(Command::Doctor(doctor))) => doctor.despite(error),
        (Err(_), Some(Command::Pause)) => {
            let salvaged = FullConfig::salvage(cli.config.as_deref());
            doubt = salvaged.doubt;
            salvaged.config
        }
        (loaded, _) => loaded?,
    };
    // clap sees no conflict between a flag before the command and one after it.
    if cli.demo && (cli.gateway.is_some() || matches!(cli.command, Some(Command::Connect(_)))) {
        let message = "a demo cannot use a shared gateway, whose devices may be real";
        command().error(ErrorKind::ArgumentConflict, message).exit();
    }
    if cli.gateway.is_some() && !cli.command.as_ref().is_some_and(Command::can_be_remote) {
        return Err("--gateway goes with `discover`, `ctl`, `ble`, `pause`, `resume`, `doctor` or `setup`; for an MCP client there is `connect URL`".into());
    }
    if cli.token.is_some() {
        config.front.http_token = cli.token.clone();
        config.front.gateway_token = cli.token;
    }
    if cli.demo {
        config.fixed.real_state = config.fixed.state().ok();
    }
    let scratch = cli.demo.then(|| tempfile::Builder::new().prefix("bmahs-demo-").tempdir()).transpose()?;
    if let Some(scratch) = &scratch {
        config.fixed.state_dir = Some(scratch.path().to_owned());
    }
    // The doctor's report says all that a warning would.
    let is_hushed = matches!(cli.command, Some(Command::Doctor(_))) && config.front.log_level <= LevelFilter::INFO;
    logging::start(if is_hushed { LevelFilter::OFF } else { config.front.log_level });

    let mut setup = Setup {
        config: config.fixed,
        live: config.live,
        tools: config.tools,
        front: config.front,
        #[cfg(feature = "ble")]
        ble: config.ble,
        demo: cli.demo,
        gateway: cli.gateway,
    };
    if setup.demo {
        setup.leave_the_lan();
    }
    // One thread costs the least for each call, and no call blocks it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(stall::watch());
    let exit = runtime.block_on(async {
        match cli.command.unwrap_or(Command::Serve) {
            Command::Serve => serve(setup).await,
            Command::Demo(http) => demo::run(http, setup).await,
            Command::Http(http) => http.run(setup).await,
            Command::Connect(connect) => connect.run(setup).await,
            Command::Token(token) => token.run(&setup),
            Command::Setup(clients) => clients.run(&setup),
            Command::Doctor(doctor) => doctor.run(setup).await,
            Command::Discover(discover) => discover.run(setup).await,
            Command::Ctl(ctl) => ctl.run(setup).await,
            Command::Pause => pause::run(&setup, true, doubt).await,
            Command::Resume => pause::run(&setup, false, doubt).await,
            Command::Audit(audit) => audit.run(setup).await,
            Command::Check(check) => check.run(setup).await,
            Command::Simulate(simulate) => simulate.run(setup).await,
            #[cfg(feature = "ble")]
            Command::Ble(ble) => ble.run(setup).await,
            #[cfg(feature = "ble")]
            Command::Bridge(bridge) => bridge.run(setup).await,
        }
    });
    // A thread that reads a terminal would never finish.
    runtime.shutdown_background();
    logging::flush();
    exit
}

async fn serve(setup: Setup) -> Exit {
    let stop = stop_signal()?;
    let tools = setup.tools.clone();
    let gateway = setup.start()?;
    let served = stdio::serve(&gateway, tools, stdio::standard(), stop).await;
    gateway.stop().await;
    served?;
    Ok(ExitCode::SUCCESS)
}

impl Command {
    fn can_be_remote(&self) -> bool {
        match self {
            Self::Discover(_) | Self::Ctl(_) | Self::Doctor(_) | Self::Setup(_) | Self::Pause | Self::Resume => true,
            #[cfg(feature = "ble")]
            Self::Ble(_) => true,
            _ => false,
        }
    }
}

impl Setup {
    /// Turns discovery off and drops the static devices, now and at every reload.
    fn leave_the_lan(&mut self) {
        self.config.discovery = false;
        self.config.is_off_lan = true;
        self.live.static_devices.clear();
    }

    fn start(self) -> Result<Arc<Gateway>, Box<dyn Error>> {
        let mut providers = Vec::<Arc<dyn Provider>>::new();
        if self.demo {
            providers.push(Arc::new(bmahs_demo::House));
        }
        #[cfg(feature = "ble")]
        let bluetooth = crate::ble::Bluetooth::new(&self.config, &self.ble, self.demo)?;
        #[cfg(feature = "ble")]
        providers.push(bluetooth.bridge.clone());
        let gateway = Gateway::start(self.config, self.live, providers);
        let reloader = Reloader {
            gateway: gateway.clone(),
            #[cfg(feature = "ble")]
            ble: tokio::sync::watch::Sender::new(self.ble.live),
        };
        #[cfg(feature = "ble")]
        gateway.spawn(bluetooth.follow(reloader.ble.subscribe()));
        gateway.spawn(reloader.run());
        Ok(gateway)
    }
}
