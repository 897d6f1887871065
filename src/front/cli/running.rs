//! Deciding whether a process goes through the gateway that runs on this machine.

use std::{path::PathBuf, sync::Arc};

use bmahs_device::async_trait;
use bmahs_gateway::{rules::Role, text};
use tokio_util::sync::CancellationToken;

use super::CommandEnv;
use crate::{
    config::{ConfigError, FullConfig, SettingsSummary, variable_name},
    front::{
        command::CallerOptions,
        remote::{Dialler, OwnGateway, Remote, SocketRemote},
        socket::{Clients, GatewayStatus, Joiner, Program, RunningGateway, SocketError},
        stdio::Streams,
    },
    reload::KeptSettings,
};

/// This many bytes may be on their way to a gateway in this process, or from it.
const PIPE_CAPACITY: usize = 64 << 10;

/// Says why a gateway that runs is not used.
#[derive(Debug, thiserror::Error)]
enum NotJoined {
    #[error("the running gateway is another build of the program, of version {0}; restart it after an upgrade")]
    Version(String),
    #[error("the running gateway has other settings ({})", .0.join(", "))]
    Settings(Vec<String>),
    #[error("the running gateway has not taken up a file as it is now")]
    OutOfDate,
    #[error("{0}")]
    OwnNeeded(&'static str),
    #[error(transparent)]
    Socket(#[from] SocketError),
}

/// Finds a gateway for a client whose connection has ended.
struct Redialler {
    /// A user without a home folder has no config file to follow.
    settings: Option<Arc<KeptSettings>>,
    /// This stops the following of the file. A gateway in this process does that itself.
    stop_following: CancellationToken,
    config_flag: Option<PathBuf>,
    is_off_lan: bool,
    joiner: Joiner,
}

impl CommandEnv {
    /// Joins the running gateway, as a `command` or else for an MCP client. Returns `None` if this process is to run
    /// its own, and says why if one is running.
    pub(super) async fn join_running_gateway(
        &self,
        agent_id: &str,
        command: Option<CallerOptions>,
    ) -> Option<Arc<dyn Remote>> {
        if self.demo {
            return None;
        }
        let joiner = Joiner { agent_id: agent_id.to_owned(), tools: self.tools.to_texts(), command };
        match self.join(&joiner).await {
            Ok(streams) => {
                let streams = streams?;
                let redialler = Redialler::new(self, joiner);
                Some(Arc::new(SocketRemote::new(streams, Box::new(redialler))))
            }
            Err(why) => {
                tracing::warn!("this process runs a gateway of its own, because {}", text::plain(&why.to_string()));
                None
            }
        }
    }

    pub(super) fn summary(&self) -> SettingsSummary {
        let summary = SettingsSummary::new(&self.config, &self.live);
        #[cfg(feature = "ble")]
        let summary = summary.with_ble(&self.ble);
        summary
    }

    /// Returns `None` if no gateway runs.
    async fn join(&self, joiner: &Joiner) -> Result<Option<Streams>, NotJoined> {
        let Ok(state_dir) = self.config.state() else { return Ok(None) };
        let Some(gateway) = RunningGateway::find(&state_dir).await? else { return Ok(None) };
        self.check_can_join(joiner, &gateway.status)?;
        Ok(Some(gateway.join(joiner.clone()).await?))
    }

    fn check_can_join(&self, joiner: &Joiner, status: &GatewayStatus) -> Result<(), NotJoined> {
        if let Some(reason) = self.own_gateway_reason {
            return Err(NotJoined::OwnNeeded(reason));
        }
        if self.config.is_off_lan && joiner.command.is_none() {
            return Err(NotJoined::OwnNeeded("its client is to see Bluetooth alone"));
        }
        if !status.program.is_same_build(&Program::current()) {
            return Err(NotJoined::Version(status.program.version.clone()));
        }
        if status.is_out_of_date {
            return Err(NotJoined::OutOfDate);
        }
        let mut differences = self.summary().differences(&status.settings);
        // A command that calls only the Bluetooth adapter has turned discovery off, and need not mind that it is on.
        if self.config.is_off_lan {
            differences.retain(|name| *name != variable_name("discovery"));
        }
        if differences.is_empty() { Ok(()) } else { Err(NotJoined::Settings(differences)) }
    }
}

impl Redialler {
    fn new(env: &CommandEnv, joiner: Joiner) -> Self {
        let settings = env.config.source.as_ref().map(|source| Arc::new(KeptSettings::new(source)));
        let stop_following = CancellationToken::new();
        if let Some(settings) = settings.clone() {
            tokio::spawn(stop_following.clone().run_until_cancelled_owned(async move { settings.run().await }));
        }
        let config_flag = env.config_flag.clone();
        Self { settings, stop_following, config_flag, is_off_lan: env.config.is_off_lan, joiner }
    }

    fn load(&self, choose: fn(&KeptSettings) -> Result<FullConfig, ConfigError>) -> Result<CommandEnv, String> {
        let loaded = match &self.settings {
            Some(settings) => choose(settings),
            None => FullConfig::load(None),
        };
        let config = loaded.map_err(|error| error.to_string())?;
        Ok(CommandEnv::new(config, self.config_flag.clone()))
    }
}

#[async_trait]
impl Dialler for Redialler {
    async fn join(&self) -> Result<Streams, String> {
        match self.load(KeptSettings::for_joining)?.join(&self.joiner).await {
            Ok(Some(streams)) => Ok(streams),
            Ok(None) => Err("it has stopped".into()),
            Err(why) => Err(why.to_string()),
        }
    }

    fn start_own(&self) -> Result<OwnGateway, String> {
        let mut env = self.load(KeptSettings::for_starting)?;
        if self.is_off_lan {
            env.leave_the_lan();
        }
        let gateway = env.start(Role::WithClient).map_err(|error| error.to_string())?;
        self.stop_following.cancel();
        let joiner = self.joiner.clone();
        let (our_reader, its_writer) = tokio::io::duplex(PIPE_CAPACITY);
        let (its_reader, our_writer) = tokio::io::duplex(PIPE_CAPACITY);
        let task = tokio::spawn(async move {
            let streams: Streams = (Box::new(its_reader), Box::new(its_writer));
            Clients::new(&gateway).serve(joiner, None, streams, std::future::pending()).await;
            gateway.stop().await;
        });
        Ok(OwnGateway { streams: (Box::new(our_reader), Box::new(our_writer)), task })
    }
}
