//! `service`: a gateway that keeps running, as this user and with this user's settings and state.

mod installation;
mod launchd;
mod manager;
mod systemd;
mod task;

use std::{io::Write, net::TcpListener, path::PathBuf, process::ExitCode, time::Duration};

use bmahs_gateway::text;
use tokio::time::{Instant, sleep};

use self::{
    installation::{Installation, Record},
    manager::{Manager, Result},
};
use super::{
    CommandEnv, Exit,
    http::{Http, secure_for_lan},
    logging::LogWriter,
    output, program_copy,
};
use crate::{
    access::{Store, Tokens},
    config::{FrontConfig, Secret},
    front::{
        http::{Ready, tls_of},
        socket::{self, GatewayStatus, Program},
    },
};

const START_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
pub enum ServiceCommand {
    /// Keep a gateway running as you. Run it again to upgrade and restart that gateway
    Install(Install),
    /// Stop the service and remove it. Your settings and state stay
    Uninstall,
    /// Say whether the service runs, and whether it is older than this program
    Status,
    /// Be the service's gateway
    #[command(hide = true)]
    Run(Http),
}

#[derive(clap::Args)]
pub struct Install {
    /// Let other machines in, over HTTPS with a certificate of its own [default: as last installed]
    #[arg(long)]
    lan: bool,
    /// Take back an earlier --lan
    #[arg(long, conflicts_with = "lan")]
    no_lan: bool,
    /// The port of MCP and the console [default: as last installed, else 9530]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Give the service this shell's variables, though they differ from those it was installed with
    #[arg(long)]
    new_variables: bool,
    #[arg(from_global)]
    token: Option<Secret>,
}

/// This user's service, whether it is installed or not.
struct Service {
    installation: Installation,
    manager: Box<dyn Manager>,
    state_dir: PathBuf,
}

impl ServiceCommand {
    pub async fn run(self, env: CommandEnv) -> Exit {
        if env.demo {
            return Err("leave out --demo: the service is a real gateway".into());
        }
        match self {
            Self::Install(flags) => Service::of_this_user(&env)?.install(&flags, &env).await,
            Self::Uninstall => Service::of_this_user(&env)?.uninstall(),
            Self::Status => Service::of_this_user(&env)?.status(&env).await,
            Self::Run(http) => run_gateway(http, env).await,
        }
    }
}

async fn run_gateway(http: Http, mut env: CommandEnv) -> Exit {
    // Other users of the machine can reach the port. This user's own commands take the local socket.
    env.front.http_require_token = true;
    // Others may be able to read the log, so it gets no link to the console.
    let on_ready = |Ready { mcp, .. }| {
        let _ = LogWriter.write_all(format!("Serving MCP at {mcp}\n").as_bytes());
    };
    http.serve(env, on_ready).await
}

impl Service {
    fn of_this_user(env: &CommandEnv) -> Result<Self> {
        let installation = Installation::of_this_user()?;
        let manager: Box<dyn Manager> = if cfg!(windows) {
            Box::new(task::ScheduledTask::new(&installation.folder, &installation.program())?)
        } else if cfg!(target_os = "macos") {
            Box::new(launchd::Launchd::new(&dirs::home_dir().ok_or("there is no home folder")?)?)
        } else {
            Box::new(systemd::Systemd::new(&installation.folder))
        };
        Ok(Self { installation, manager, state_dir: env.config.state()? })
    }

    async fn install(&self, flags: &Install, env: &CommandEnv) -> Exit {
        let variables = installation::variables_of(env)?;
        let mut record = Record::new(flags.lan, flags.port, &variables);
        if let Some(earlier) = self.installation.record()? {
            if !flags.new_variables {
                check_variables_stay(&earlier, &record)?;
            }
            record.is_on_lan |= earlier.is_on_lan && !flags.no_lan;
            record.port = record.port.or(earlier.port);
        }
        if flags.token.is_some() {
            return Err("leave out --token, and give each client a token with `bmahs-mcp token add NAME`".into());
        }
        if flags.no_lan && env.front.http_host != FrontConfig::default().http_host {
            return Err("`http_host` says where the gateway listens. Remove that setting, or leave out --no-lan".into());
        }
        check_files_are_sound(env, record.is_on_lan)?;
        let program = self.installation.program();
        let job = record.job(&program, variables)?;
        self.check_nothing_is_in_the_way(record.port.unwrap_or(env.front.http_port)).await?;

        let running = socket::status(&self.state_dir).await.unwrap_or_default();
        let is_upgrade = running.is_some_and(|gateway| !gateway.program.is_same_build(&Program::current()));

        // The slow steps come first, so that clients miss the gateway for only a moment.
        let staged = program_copy::stage(&self.installation.folder)?;
        self.manager.outlive_log_out();
        self.installation.save(&record)?;
        self.manager.stop()?;
        staged.persist(&program).map_err(|failed| format!("{}: {}", program.display(), failed.error))?;
        self.manager.start(&job)?;
        let gateway = self.await_start().await?;

        self.describe(&gateway);
        let kept = record.variable_names().join(", ");
        if !kept.is_empty() {
            say(&format!("It keeps these settings: {kept}."));
        }
        if is_upgrade {
            output::note("Restart this machine's MCP clients. Until then each runs the old program by itself.");
        }
        if record.is_on_lan {
            output::note("To let another machine in, run `bmahs-mcp token add NAME`.");
        }
        Ok(ExitCode::SUCCESS)
    }

    fn uninstall(&self) -> Exit {
        if !self.installation.exists() {
            output::line("The service is not installed.");
            return Ok(ExitCode::SUCCESS);
        }
        self.manager.stop()?;
        self.manager.remove()?;
        self.installation.remove()?;
        output::line("The service is stopped and removed. Your settings and state stay.");
        Ok(ExitCode::SUCCESS)
    }

    async fn status(&self, env: &CommandEnv) -> Exit {
        if !self.installation.exists() {
            return unwell("The service is not installed. `bmahs-mcp service install` does that.");
        }
        let log = self.manager.log();
        let Some(process) = self.manager.process()? else {
            return unwell(&format!("The service is not running. `bmahs-mcp service install` starts it. Log: {log}"));
        };
        let gateway = match socket::status(&self.state_dir).await {
            Ok(Some(gateway)) if gateway.pid == process => gateway,
            Ok(_) => {
                return unwell(&format!(
                    "The service runs, but not with the state folder {}, so `pause` and other commands do not \
                     reach it from here. `bmahs-mcp service install --new-variables` mends that. Log: {log}",
                    self.state_dir.display()
                ));
            }
            Err(error) => return unwell(&format!("The service runs, but {error}. Log: {log}")),
        };
        self.describe(&gateway);
        let is_on_lan = self.installation.record()?.is_some_and(|record| record.is_on_lan);
        if let Err(error) = check_files_are_sound(env, is_on_lan) {
            return unwell(&format!("It could not start again: {error}"));
        }
        let ours = Program::current();
        if gateway.program.is_older_than(&ours) {
            return unwell("It is older than this program. `bmahs-mcp service install` upgrades it.");
        }
        if !gateway.program.is_same_build(&ours) {
            return unwell("It is another build than this program. `bmahs-mcp service install` makes it this one.");
        }
        let differences = gateway.settings.differences(&env.summary()).join(", ");
        if !differences.is_empty() {
            return unwell(&format!(
                "It differs from this shell in {differences}. `bmahs-mcp service install --new-variables` restarts it with yours."
            ));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Refuses before anything is changed, if the manager is out of reach or the service could not start.
    async fn check_nothing_is_in_the_way(&self, port: u16) -> Result<()> {
        let process = self.manager.process()?;
        let running = socket::status(&self.state_dir).await.unwrap_or_default();
        if let Some(other) = &running
            && Some(other.pid) != process
        {
            return Err(
                format!("another gateway runs with your state folder, as process {}; stop it", other.pid).into()
            );
        }
        let port_of = |gateway: GatewayStatus| url::Url::parse(&gateway.mcp_url).ok()?.port_or_known_default();
        let may_be_ours = process.is_some() && running.and_then(port_of).is_none_or(|held| held == port);
        if !may_be_ours && let Err(error) = TcpListener::bind(("127.0.0.1", port)) {
            return Err(format!("cannot listen on port {port}: {error}. Free it, or give another with --port").into());
        }
        Ok(())
    }

    async fn await_start(&self) -> Result<GatewayStatus> {
        let deadline = Instant::now() + START_TIMEOUT;
        while Instant::now() < deadline {
            if let Ok(Some(gateway)) = socket::status(&self.state_dir).await
                && Some(gateway.pid) == self.manager.process()?
            {
                return Ok(gateway);
            }
            sleep(POLL_INTERVAL).await;
        }
        Err(format!("the service is installed, but has not started. Its log says why: {}", self.manager.log()).into())
    }

    fn describe(&self, gateway: &GatewayStatus) {
        let address = gateway.mcp_url.split('#').next().unwrap_or_default();
        let version = &gateway.program.version;
        say(&format!("The service runs version {version} as process {}, at {address}.", gateway.pid));
        say(&self.manager.lifetime());
        say(&format!("Log: {}", self.manager.log()));
    }
}

/// Refuses while a file keeps a gateway from starting. One that runs has read it earlier, and is better than none.
fn check_files_are_sound(env: &CommandEnv, is_on_lan: bool) -> Result<()> {
    let mut front = env.front.clone();
    if is_on_lan {
        secure_for_lan(&mut front, &env.config.state()?)?;
    }
    tls_of(&front)?;
    env.live.clone().load_stored(&env.config)?;
    Store::<Tokens>::new(&env.config.state()?).read()?;
    #[cfg(feature = "ble")]
    crate::ble::profiles(&env.config, &env.ble)?;
    Ok(())
}

/// Refuses to change a variable unasked. It may be a policy or lead to one, and an upgrade may be made from another shell.
fn check_variables_stay(earlier: &Record, next: &Record) -> Result<()> {
    let changes = next.changes_since(earlier).join(", ");
    if changes.is_empty() {
        return Ok(());
    }
    let message = format!(
        "this shell's variables differ from the service's, which would {changes}. Set them as they were, or pass \
         --new-variables if you mean that"
    );
    Err(message.into())
}

fn say(sentence: &str) {
    output::line(text::plain(sentence));
}

/// Says what is wrong with the service, and returns the exit status for that.
fn unwell(sentence: &str) -> Exit {
    say(sentence);
    Ok(ExitCode::FAILURE)
}
