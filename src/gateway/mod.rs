//! The devices, and the background work that keeps the list of them true. All owners share one gateway.

mod dial;
mod events;
mod hosted;
mod reload;
mod sockets;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::Provider;
use bmahs_protocol::DeviceId;
pub use dial::Dialler;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{audit::Audit, config::Config, discovery, pause::Pause, registry::Registry, session::Session};

/// The most that anything waits for the first round of discovery.
pub(crate) const FIRST_ROUND: Duration = Duration::from_millis(290);
/// Devices answer a query within 120 ms.
pub(crate) const ANSWERS_IN: Duration = Duration::from_millis(180);

pub struct Gateway {
    pub config: Config,
    settings: watch::Sender<Arc<Config>>,
    pub(crate) audit: Option<Arc<Audit>>,
    pub(crate) pause: Pause,
    registry: Mutex<Registry>,
    /// The owners.
    pub(crate) sessions: Mutex<Vec<Weak<Session>>>,
    changed: watch::Sender<()>,
    providers: Vec<Arc<dyn Provider>>,
    /// Set when discovery has begun, which on a busy machine may be well after the start.
    began: watch::Sender<Option<Instant>>,
    /// The first attempt at each static device.
    pub(crate) first_attempts: TaskTracker,
    /// Asks discovery to send a query.
    pub(crate) query: Notify,
    /// Discovery has sent one.
    pub(crate) queried: Notify,
    dialler: Dialler,
    pub(crate) sockets: sockets::Sockets,
    runtime: Handle,
    stop: CancellationToken,
}

impl Gateway {
    /// Returns at once. Discovery and the providers go on in the background.
    pub fn start(config: Config, providers: Vec<Arc<dyn Provider>>) -> Arc<Self> {
        Self::start_with(config, providers, dial::tcp())
    }

    /// As [`start`](Self::start), on another network than TCP. Its datagrams come in through [`hear`](Self::hear).
    pub fn start_with(config: Config, providers: Vec<Arc<dyn Provider>>, dialler: Dialler) -> Arc<Self> {
        let audit = config.audit.then(|| Audit::new(&config)).transpose();
        let gateway = Arc::new(Self {
            settings: watch::Sender::new(Arc::new(config.clone())),
            audit: audit.inspect_err(|error| tracing::error!("no audit trail is kept: {error}")).ok().flatten(),
            pause: Pause::new(&config),
            sessions: Mutex::default(),
            registry: Mutex::new(Registry::new(config.expire_sec)),
            config,
            changed: watch::Sender::new(()),
            providers,
            began: watch::Sender::new(None),
            first_attempts: TaskTracker::new(),
            query: Notify::new(),
            queried: Notify::new(),
            dialler,
            sockets: sockets::Sockets::new(),
            runtime: Handle::current(),
            stop: CancellationToken::new(),
        });
        for provider in &gateway.providers {
            provider.start(Arc::new(hosted::Hosted(Arc::downgrade(&gateway))));
        }
        discovery::start(&gateway);
        gateway.spawn(gateway.clone().follow_config());
        gateway.audit.iter().for_each(|audit| gateway.spawn(audit.clone().keep_writing()));
        if tracing::enabled!(tracing::Level::DEBUG) {
            gateway.spawn(gateway.clone().log_load());
        }
        gateway.first_attempts.close();
        gateway
    }

    /// Ends the background work. Close the sessions first, so that their leases are given back.
    pub async fn stop(&self) {
        self.stop.cancel();
        let stopping = join_all(self.providers.iter().map(|provider| provider.stop()));
        // Bluetooth links outlive the process unless they are ended. With the sessions' farewell this is under 2 s.
        let flushing = join_all(self.audit.iter().map(Audit::close));
        // The trail gets longer: the leases are back by now, so a client that kills us loses only the wait.
        let _ = tokio::join!(timeout(Duration::from_millis(700), stopping), timeout(Duration::from_secs(5), flushing));
    }

    /// The devices that our owners hold, each with its holder and the time left.
    pub(crate) fn leases(&self) -> HashMap<DeviceId, (Arc<str>, Duration)> {
        let mut leases = HashMap::new();
        for session in self.owners() {
            leases.extend(session.held().into_iter().map(|(id, left)| (id, (session.owner.clone(), left))));
        }
        leases
    }

    fn owners(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Gives back every owner's lease on a device.
    pub(crate) async fn release_all(&self, id: &str) {
        join_all(self.owners().iter().map(|session| session.give_back(id))).await;
    }

    /// Waits until devices have had `listen` to answer and their hellos are read, or the first round is over.
    pub(crate) async fn first_round(&self, listen: Duration) {
        let began = self.began().await;
        if began.elapsed() >= FIRST_ROUND {
            return;
        }
        let round = async {
            join_all(self.providers.iter().map(|provider| provider.ready())).await;
            self.first_attempts.wait().await;
            if self.config.discovery {
                sleep_until(began + listen).await;
            }
            self.until(|| self.registry().is_settled().then_some(())).await;
        };
        let _ = timeout_at(began + FIRST_ROUND, round).await;
    }

    /// Looks for a device that is not known, on the LAN until `search` after the start, and with every provider.
    pub(crate) async fn look_for(&self, wanted: &str, search: Duration) {
        let end = self.began().await + search;
        let on_lan = async {
            self.query.notify_one();
            if self.config.discovery {
                sleep_until(end).await;
            }
            let _ = timeout_at(end, self.first_attempts.wait()).await;
        };
        tokio::join!(on_lan, join_all(self.providers.iter().map(|provider| provider.look_for(wanted))));
    }

    /// Waits until no provider expects any more devices.
    pub(crate) async fn all_found(&self) {
        join_all(self.providers.iter().map(|provider| provider.all_found())).await;
    }

    /// Waits until every provider would know of a second device with some name.
    pub(crate) async fn namesakes_heard(&self) {
        join_all(self.providers.iter().map(|provider| provider.namesakes_heard())).await;
    }

    /// Queries, and reads every hello again. It waits for that only a few seconds, and the rest goes on afterwards.
    pub(crate) async fn refresh(self: &Arc<Self>) {
        self.first_round(ANSWERS_IN).await;
        self.update(Registry::reread_all);
        let refreshing = async {
            if self.config.discovery {
                let queried = self.queried.notified();
                self.query.notify_one();
                queried.await;
                tokio::time::sleep(ANSWERS_IN).await;
            }
            self.until(|| self.registry().is_settled().then_some(())).await;
        };
        let _ = timeout(Duration::from_secs(3), refreshing).await;
    }

    /// For reading. A change must go through [`update`](Self::update) to be noticed.
    pub(crate) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    /// Changes the registry, starts the reads that it then wants, and wakes whoever waits on it.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Registry) -> T) -> T {
        let mut registry = self.registry.lock();
        let version = registry.version();
        let result = change(&mut registry);
        let jobs: Vec<_> = std::iter::from_fn(|| registry.next_job(Instant::now())).collect();
        let is_changed = registry.version() != version;
        drop(registry);
        jobs.into_iter().for_each(|job| self.spawn(self.clone().work(job)));
        if is_changed {
            self.changed.send_replace(());
        }
        result
    }

    /// Waits until `check`, which looks at the registry, yields something.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.changed.subscribe();
        loop {
            if let Some(found) = check() {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    /// Runs `task` until the gateway stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    pub(crate) fn begin_round(&self) {
        self.began.send_replace(Some(Instant::now()));
    }

    /// Nothing outside the process can count its tasks.
    async fn log_load(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let (tasks, connections) = (self.runtime.metrics().num_alive_tasks(), self.sockets.open());
            tracing::debug!("{tasks} tasks, {connections} control connections");
        }
    }

    async fn began(&self) -> Instant {
        let mut began = self.began.subscribe();
        began.wait_for(Option::is_some).await.ok().and_then(|began| *began).unwrap_or_else(Instant::now)
    }
}
