//! What all owners share: the devices, the search for them, the leases on them, the pause and the settings.

mod review;
mod stored;

use std::{
    any::Any,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bmahs_device::{async_trait, lan::Lan};
use bmahs_protocol::Datagram;
use bmahs_source::Provider;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
pub(crate) use stored::STORED_POLL_INTERVAL;
use tokio::{sync::watch, time::timeout};

use crate::{
    PeripheralIds,
    audit::Audit,
    config::{Config, LiveConfig},
    directory::{self, Dialler, Directory},
    discovery::{self, Discovery},
    lease::LeaseTable,
    pause::Pause,
    policy::{Policy, Rights},
    registry::Registry,
};

/// A provider's links may outlive the process unless it ends them. With the closing of the sessions, this stays under
/// the two seconds after which clients kill a server.
const PROVIDER_STOP_TIMEOUT: Duration = Duration::from_millis(700);
/// The trail and the history may take longer. The leases are back by then, so a client that kills the process
/// loses only the wait.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads the name and the rights of each token that the operator has made.
type TokenReader = Box<dyn Fn() -> io::Result<Vec<(String, Rights)>> + Send + Sync>;

pub struct Gateway {
    pub config: Arc<Config>,
    settings: watch::Sender<Arc<LiveConfig>>,
    /// This is `None` until the gateway has read `devices.json` for the first time.
    stored_reading: Mutex<Option<stored::StoredReading>>,
    /// This is set once the names that the sources of devices kept have been moved there.
    imported: tokio::sync::OnceCell<()>,
    token_reader: OnceLock<TokenReader>,
    pub directory: Arc<Directory>,
    pub discovery: Arc<Discovery>,
    pub leases: Arc<LeaseTable>,
    pub pause: Arc<Pause>,
    /// Rules use sessions, which use the gateway, so their type cannot be named here.
    pub(crate) rules: OnceLock<Arc<dyn Service>>,
}

/// Something that makes calls by itself, and has to end them before the gateway stops.
#[async_trait]
pub(crate) trait Service: Any + Send + Sync {
    async fn stop(&self);
}

impl Gateway {
    /// Starts a gateway, and returns at once. Discovery and the providers go on in the background.
    pub fn start(config: Config, live: LiveConfig, providers: Vec<Arc<dyn Provider>>) -> Arc<Self> {
        Self::start_with(config, live, providers, directory::tcp())
    }

    /// Does what [`start`](Self::start) does, on another network than TCP. Its datagrams come in through
    /// [`hear`](Self::hear).
    pub fn start_with(
        config: Config,
        live: LiveConfig,
        providers: Vec<Arc<dyn Provider>>,
        dialler: Dialler,
    ) -> Arc<Self> {
        let audit = open_audit(&config, live.devices.peripheral_ids());
        let settings = watch::Sender::new(Arc::new(live));
        let config = Arc::new(config);
        let directory = Directory::start(config.clone(), audit, providers, dialler);
        let leases = Arc::new(LeaseTable::default());
        let discovery = Discovery::start(&directory, settings.subscribe(), leases.clone());
        let pause = Arc::new(Pause::new(&config));
        let gateway = Arc::new(Self {
            config,
            settings,
            stored_reading: Mutex::default(),
            imported: Default::default(),
            token_reader: OnceLock::new(),
            directory,
            discovery,
            leases,
            pause,
            rules: OnceLock::new(),
        });
        if gateway.config.source.is_some() {
            gateway.spawn(gateway.clone().review_settings());
        }
        gateway.spawn(gateway.pause.clone().watch());
        gateway.spawn(gateway.clone().follow_stored());
        gateway.spawn(gateway.clone().release_hidden());
        let importer = gateway.clone();
        gateway.spawn(async move { importer.import_names().await });
        gateway.spawn(gateway.directory.history.clone().keep_saving());
        if let Some(audit) = &gateway.directory.audit {
            gateway.spawn(audit.clone().keep_writing());
        }
        gateway
    }

    /// Gives back each device that the operator hides, since its holder can no longer name it.
    async fn release_hidden(self: Arc<Self>) {
        let mut settings = self.settings();
        while settings.changed().await.is_ok() {
            let own_names = self.registry().own_names.clone();
            let policy = Policy::new(self.settings(), own_names, Rights::default());
            let hidden: Vec<_> = self.leases.holders().into_keys().filter(|id| policy.is_hidden(id)).collect();
            join_all(hidden.iter().map(|id| self.leases.release_all(id))).await;
        }
    }

    /// Ends the background work. Close the sessions first, so that their leases are given back.
    pub async fn stop(&self) {
        if let Some(rules) = self.rules.get() {
            rules.stop().await;
        }
        self.directory.stop_tasks();
        let stopping = join_all(self.directory.providers.iter().map(|provider| provider.stop()));
        let closing_audit = async {
            if let Some(audit) = &self.directory.audit {
                audit.close().await;
            }
        };
        // History goes after the providers, which say as they stop which of their devices live here.
        let closing_history = async {
            _ = timeout(PROVIDER_STOP_TIMEOUT, stopping).await;
            self.directory.history.close().await;
        };
        _ = timeout(CLOSE_TIMEOUT, async { tokio::join!(closing_history, closing_audit) }).await;
    }

    /// Returns the settings that reload, as they were last read.
    pub fn settings(&self) -> watch::Receiver<Arc<LiveConfig>> {
        self.settings.subscribe()
    }

    /// Puts new settings in force, as a change of the config file does. What is stored of devices stays.
    pub fn apply_settings(&self, mut settings: LiveConfig) {
        self.settings.send_modify(|in_force| {
            settings.devices.set_stored(in_force.devices.all_stored().clone());
            *in_force = Arc::new(settings);
        });
        self.directory.wake();
    }

    /// Takes up now what has changed in the stored settings and in the files of the providers. Returns false if a
    /// provider goes on with an earlier version of a file.
    pub async fn catch_up(&self) -> bool {
        self.reload_stored();
        let outcomes = join_all(self.directory.providers.iter().map(|provider| provider.catch_up())).await;
        !outcomes.contains(&false)
    }

    /// Tells the gateway how to learn the rights of all tokens, on which a label must have no effect. That includes
    /// the tokens of another gateway of this state folder.
    pub fn read_tokens_with(&self, reader: TokenReader) {
        self.token_reader.get_or_init(|| reader);
    }

    pub(crate) fn token_rights(&self) -> io::Result<Vec<(String, Rights)>> {
        match self.token_reader.get() {
            Some(read) => read(),
            None => Ok(Vec::new()),
        }
    }

    /// Takes in a datagram that was sent to the group, on a machine whose networks are `lan`.
    pub fn hear(&self, datagram: &Datagram, from: SocketAddr, lan: &Lan) {
        discovery::hear(&self.directory, datagram, from, lan);
    }

    /// Locks the registry for reading.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.directory.registry()
    }

    /// Runs `task` until the gateway stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.directory.spawn(task);
    }
}

fn open_audit(config: &Config, peripheral_ids: &'static dyn PeripheralIds) -> Option<Arc<Audit>> {
    if !config.audit {
        return None;
    }
    match Audit::new(config, peripheral_ids) {
        Ok(audit) => Some(audit),
        Err(error) => {
            tracing::error!("no audit trail is kept: {error}");
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use bmahs_device::lan::Interface;
    use serde_json::json;
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    /// Starts a device that gives the hello of `pump` to its first `answers` callers, and hangs up on later ones.
    async fn pump(answers: usize) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let hello = json!({
            "ok": true, "action": "hello", "protocol": "bmahs/1.1", "id": "pump", "type": "pump", "name": "Pump",
            "control": format!("tcp://{address}"),
        });
        tokio::spawn(async move {
            let mut open = Vec::new();
            while let Ok((mut stream, _)) = listener.accept().await {
                if open.len() < answers {
                    stream.write_all(format!("{hello}\n").as_bytes()).await.unwrap();
                    open.push(stream);
                }
            }
        });
        address
    }

    /// Returns true if a device that is announced at a second address, and answers there so often, has a twin.
    async fn has_twin(answers: usize) -> bool {
        let scratch = tempfile::tempdir().unwrap();
        let gateway = Gateway::start(Config::confined(scratch.path()), LiveConfig::default(), Vec::new());
        let nets = vec!["127.0.0.1/8".parse().unwrap()];
        let lan = Lan { interfaces: vec![Interface { index: 1, name: "lo".into(), nets, is_lan: true }] };
        for address in [pump(usize::MAX).await, pump(answers).await] {
            let announce = json!({
                "version": 1, "kind": "announce", "protocol": "bmahs/1.1", "id": "pump", "type": "pump", "name": "Pump",
                "control": format!("tcp://{address}"),
            });
            gateway.hear(&Datagram::parse(announce.to_string().as_bytes()).unwrap(), address, &lan);
            gateway.directory.settled().await;
        }
        gateway.registry().get("pump").unwrap().has_twin()
    }

    #[tokio::test]
    async fn a_device_that_has_moved_back_while_its_new_address_was_checked_is_not_its_own_twin() {
        assert!(!has_twin(1).await);
        assert!(has_twin(usize::MAX).await);
    }
}
