//! The command line.

#![allow(clippy::doc_paragraphs_missing_punctuation, reason = "clap shows doc comments as the text of --help")]

mod approval;
mod ask;
mod audit;
#[cfg(feature = "ble")]
mod ble;
#[cfg(feature = "ble")]
mod bridge;
mod caller;
mod check;

mod connect;
mod console;
mod ctl;
mod demo;
mod device;
mod discover;
mod doctor;
mod history;
mod http;
mod invitation;
mod logging;
mod output;
mod pause;
mod program_copy;
mod rules;
mod running;
mod service;
mod setup;
mod simulate;
mod token;
mod watch;

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use bmahs_device::stop_signal;
use bmahs_gateway::{
    Gateway,
    config::{Config, LiveConfig, Setting},
    rules::{Role, Rules},
    text,
};
use bmahs_source::Provider;
use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use tempfile::TempDir;
use tracing::level_filters::LevelFilter;

use self::pause::PauseChange;
use super::{remote::GatewayUrl, stall, stdio};
use crate::{
    config::{ConfigError, FrontConfig, FullConfig, Secret, ToolConfig},
    notify::NotifyProvider,
    reload::Reloader,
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
    /// Use this shared gateway, with `discover`, `ctl`, `device`, `rules`, `ble`, `pause`, `resume`, `doctor` or `setup`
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
    /// Keep a gateway running in the background, as you
    #[command(subcommand)]
    Service(service::ServiceCommand),
    /// Speak MCP on standard input and output, in front of a shared gateway
    Connect(connect::Connect),
    /// Print a link that signs a browser in to the console of the running gateway
    Console,
    /// Add, list and revoke the tokens of the shared gateway
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print or --apply the configuration for an MCP client: for this machine, or with --gateway for a shared gateway
    Setup(setup::SetupClient),
    /// Say why a device cannot be seen, and what to do about it
    Doctor(doctor::Doctor),
    /// List the devices that can be found
    Discover(discover::Discover),
    /// Run one action on one device, or list its actions
    Ctl(ctl::Ctl),
    /// Name devices, give them rooms, keys and grants, and tell like ones apart
    #[command(subcommand)]
    Device(device::DeviceCommand),
    /// List, add, cancel and run timers, schedules, triggers and scenes
    Rules(rules::Rules),
    /// Stop every agent of this user from controlling devices, in every gateway
    Pause {
        // This says why the state folder may be the wrong one, if the settings are bad.
        #[arg(skip)]
        state_doubt: Option<String>,
    },
    /// Let agents control devices again
    Resume,
    /// Show the past of devices: their numbers, and each change with its time and who caused it
    History(history::History),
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

/// The settings and the global flags, which every command starts from.
struct CommandEnv {
    config: Config,
    /// These are the settings that reload, as they are at the start.
    live: LiveConfig,
    tools: ToolConfig,
    front: FrontConfig,
    #[cfg(feature = "ble")]
    ble: crate::config::ble::BleConfig,
    demo: bool,
    gateway: Option<GatewayUrl>,
    config_flag: Option<PathBuf>,
    /// A command sets this if it needs what a running gateway cannot give. It ends the sentence that says so.
    own_gateway_reason: Option<&'static str>,
}

pub fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        output::note(format_args!("bmahs-mcp: {}", text::plain(&error.to_string())));
        ExitCode::FAILURE
    })
}

/// Returns the grammar of the command line, for the manual and the completions.
pub fn command() -> clap::Command {
    Cli::command()
}

fn run(cli: Cli) -> Exit {
    let mut command = cli.command.unwrap_or(Command::Serve);
    let is_demo = cli.demo || matches!(command, Command::Demo(_));
    let mut config = load_config(cli.config.as_deref(), &mut command)?;
    check_flags(&command, is_demo, cli.gateway.is_some())?;
    if cli.token.is_some() {
        config.front.http_token = cli.token.clone();
        config.front.gateway_token = cli.token;
    }
    let mut env = CommandEnv { demo: is_demo, gateway: cli.gateway, ..CommandEnv::new(config, cli.config) };
    // A demo's folder is deleted when this function returns.
    let _scratch = if is_demo { Some(env.confine_to_scratch_dir()?) } else { None };
    // The doctor's report says all that a warning would.
    let is_silent = matches!(command, Command::Doctor(_)) && env.front.log_level <= LevelFilter::INFO;
    logging::start(if is_silent { LevelFilter::OFF } else { env.front.log_level });

    // One thread costs the least for each call, and no call blocks it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(stall::watch());
    let exit = runtime.block_on(command.run(env));
    // A thread that reads a terminal would never finish.
    runtime.shutdown_background();
    logging::flush();
    match output::failure() {
        Some(error) if exit.as_ref().is_ok_and(|code| *code == ExitCode::SUCCESS) => {
            Err(format!("the command was carried out, but its output could not be written: {error}").into())
        }
        _ => exit,
    }
}

/// Loads the settings. Only `doctor` and `pause` go on if they are bad.
fn load_config(file: Option<&Path>, command: &mut Command) -> Result<FullConfig, ConfigError> {
    match (FullConfig::load(file), command) {
        (Err(error), Command::Doctor(doctor)) => Ok(doctor.fallback_config(error)),
        (Err(_), Command::Pause { state_doubt }) => {
            let salvaged = FullConfig::salvage(file);
            *state_doubt = salvaged.doubt;
            Ok(salvaged.config)
        }
        (loaded, _) => loaded,
    }
}

/// Refuses global flags that do not go with the command. clap sees no conflict between a flag before it and one after.
fn check_flags(command: &Command, is_demo: bool, has_gateway: bool) -> Result<(), &'static str> {
    if is_demo && (has_gateway || matches!(command, Command::Connect(_))) {
        let message = "a demo cannot use a shared gateway, whose devices may be real";
        Cli::command().error(ErrorKind::ArgumentConflict, message).exit();
    }
    if has_gateway && !command.can_be_remote() {
        return Err("--gateway goes with `discover`, `ctl`, `device`, `rules`, `ble`, `pause`, `resume`, `doctor` \
                    or `setup`; for an MCP client there is `connect URL`");
    }
    Ok(())
}

async fn serve(env: CommandEnv) -> Exit {
    let stop = stop_signal()?;
    if let Some(remote) = env.join_running_gateway(&env.config.agent_id, None).await {
        super::connect::serve(remote, stdio::standard(), stop).await;
        return Ok(ExitCode::SUCCESS);
    }
    let tools = env.tools.clone();
    let gateway = env.start(Role::WithClient)?;
    gateway.spawn(bmahs_gateway::look::poll_configured(gateway.clone()));
    let served = stdio::serve(&gateway, tools, stdio::standard(), stop).await;
    gateway.stop().await;
    served?;
    Ok(ExitCode::SUCCESS)
}

impl Command {
    async fn run(self, env: CommandEnv) -> Exit {
        match self {
            Self::Serve => serve(env).await,
            Self::Demo(http) => demo::run(http, env).await,
            Self::Http(http) => http.run(env).await,
            Self::Connect(connect) => connect.run(env).await,
            Self::Console => console::run(&env).await,
            Self::Service(service) => service.run(env).await,
            Self::Token(token) => token.run(&env).await,
            Self::Setup(client) => client.run(&env),
            Self::Doctor(doctor) => doctor.run(env).await,
            Self::Discover(discover) => discover.run(env).await,
            Self::Ctl(ctl) => ctl.run(env).await,
            Self::Device(device) => device.run(env).await,
            Self::Rules(rules) => rules.run(env).await,
            Self::Pause { state_doubt } => pause::run(&env, PauseChange::Pause, state_doubt).await,
            Self::Resume => pause::run(&env, PauseChange::Resume, None).await,
            Self::History(history) => history.run(env).await,
            Self::Audit(audit) => audit.run(env).await,
            Self::Check(check) => check.run(env).await,
            Self::Simulate(simulate) => simulate.run(env).await,
            #[cfg(feature = "ble")]
            Self::Ble(ble) => ble.run(env).await,
            #[cfg(feature = "ble")]
            Self::Bridge(bridge) => bridge.run(env).await,
        }
    }

    /// Returns true if the command can work through a shared gateway.
    fn can_be_remote(&self) -> bool {
        match self {
            Self::Discover(_)
            | Self::Ctl(_)
            | Self::Device(_)
            | Self::Rules(_)
            | Self::Doctor(_)
            | Self::Setup(_)
            | Self::Pause { .. }
            | Self::Resume => true,
            #[cfg(feature = "ble")]
            Self::Ble(_) => true,
            _ => false,
        }
    }
}

impl CommandEnv {
    /// Takes the settings that were loaded with this value of `--config`. No other flag is set.
    fn new(config: FullConfig, config_flag: Option<PathBuf>) -> Self {
        Self {
            config: config.fixed,
            live: config.live,
            tools: config.tools,
            front: config.front,
            #[cfg(feature = "ble")]
            ble: config.ble,
            demo: false,
            gateway: None,
            config_flag,
            own_gateway_reason: None,
        }
    }

    /// Turns discovery off and drops the static devices, now and at every reload.
    fn leave_the_lan(&mut self) {
        self.config.discovery = false;
        self.config.is_off_lan = true;
        self.live.static_devices.clear();
    }

    /// Keeps a demo off the network, and has it store its state in a temporary folder, which it returns.
    fn confine_to_scratch_dir(&mut self) -> io::Result<TempDir> {
        let scratch = tempfile::Builder::new().prefix("bmahs-demo-").tempdir()?;
        self.config.real_state = self.config.state().ok();
        self.config.state_dir = Some(scratch.path().to_owned());
        self.leave_the_lan();
        Ok(scratch)
    }

    /// Returns the user's own state folder, even in a demo, which obeys the pause and the tokens that are there.
    fn real_state_dir(&self) -> io::Result<PathBuf> {
        match &self.config.real_state {
            Some(dir) => Ok(dir.clone()),
            None => self.config.state(),
        }
    }

    /// Starts a gateway in this process, with its sources of devices, and has it follow the config file.
    fn start(mut self, role: Role) -> Result<Arc<Gateway>, Box<dyn Error>> {
        if self.demo {
            demo::store_settings(&self)?;
        }
        self.live.load_stored(&self.config)?;
        // A user without a state folder has a gateway all the same, but no rules.
        let rules = self.real_state_dir().and_then(|dir| crate::rules::options(&self.config, &self.front, &dir, role));
        // A demo sends nothing to the operator's phone.
        let url = if self.demo { None } else { self.front.notify_url.take() };
        let mut providers: Vec<Arc<dyn Provider>> = vec![Arc::new(NotifyProvider { url, is_demo: self.demo })];
        if self.demo {
            providers.push(Arc::new(bmahs_demo::House));
        }
        #[cfg(feature = "ble")]
        let bluetooth = crate::ble::Bluetooth::new(&self.config, &self.ble, &self.live.devices, self.demo)?;
        #[cfg(feature = "ble")]
        {
            providers.extend(bluetooth.providers());
            self.config.is_simulation = bluetooth.is_simulation();
        }
        let tokens_dir = self.real_state_dir();
        let gateway = Gateway::start(self.config, self.live, providers);
        if let Ok(tokens_dir) = tokens_dir {
            gateway.read_tokens_with(Box::new(move || crate::access::token_rights(&tokens_dir)));
        }
        if let Ok(options) = rules {
            Rules::start(&gateway, options)?;
        }
        let reloader = Reloader {
            gateway: gateway.clone(),
            #[cfg(feature = "ble")]
            ble: tokio::sync::watch::Sender::new(self.ble.live),
        };
        #[cfg(feature = "ble")]
        gateway.spawn(bluetooth.follow(reloader.ble.subscribe(), gateway.settings()));
        gateway.spawn(reloader.run());
        Ok(gateway)
    }
}
