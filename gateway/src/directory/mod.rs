//! The directory has the live devices: the registry behind its lock, and the connections and tasks that keep it true.
//!
//! The registry only decides. This module dials the addresses that it asks about, hosts the devices of this process,
//! and journals what devices report. A [`DeviceHandle`] is one device, and makes calls to it.

mod connect;
mod dial;
mod events;
mod handle;
mod hosted;
mod listen;
mod recorder;
mod replies;
mod sockets;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_source::Provider;
pub use dial::{Dialler, tcp};
pub use handle::{DeviceHandle, HELLO_TIMEOUT, QUICK_TIMEOUT};
use parking_lot::{Mutex, MutexGuard};
pub use recorder::Recorder;
pub use replies::SentCall;
use tokio::{runtime::Handle, sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    audit::Audit,
    config::Config,
    history::History,
    registry::Registry,
    values::{RunningReads, Values},
};

pub struct Directory {
    pub config: Arc<Config>,
    pub audit: Option<Arc<Audit>>,
    /// These are the sources of the devices in this process.
    pub providers: Vec<Arc<dyn Provider>>,
    pub values: Arc<Values>,
    pub history: Arc<History>,
    pub running_reads: RunningReads,
    registry: Mutex<Registry>,
    changed: watch::Sender<()>,
    dialler: Dialler,
    sockets: sockets::Sockets,
    runtime: Handle,
    stop: CancellationToken,
}

impl Directory {
    /// Starts the providers, and returns at once.
    pub fn start(
        config: Arc<Config>,
        audit: Option<Arc<Audit>>,
        providers: Vec<Arc<dyn Provider>>,
        dialler: Dialler,
    ) -> Arc<Self> {
        let registry = Registry::new(config.expire_sec);
        registry.values.observe(registry.history.clone());
        let directory = Arc::new_cyclic(|this| Self {
            history: new_history(&config, &registry, &providers, this.clone()),
            values: registry.values.clone(),
            running_reads: RunningReads::default(),
            registry: Mutex::new(registry),
            config,
            audit,
            providers,
            changed: watch::Sender::new(()),
            dialler,
            sockets: sockets::Sockets::new(),
            runtime: Handle::current(),
            stop: CancellationToken::new(),
        });
        for provider in &directory.providers {
            provider.start(Arc::new(hosted::DirectoryRoster(Arc::downgrade(&directory))));
        }
        if tracing::enabled!(tracing::Level::DEBUG) {
            directory.spawn(directory.clone().log_load());
        }
        directory
    }

    /// Ends every task that [`spawn`](Self::spawn) has started.
    pub fn stop_tasks(&self) {
        self.stop.cancel();
    }

    /// Locks the registry for reading. A change must go through [`update`](Self::update) to be noticed.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    /// Returns a handle for the device with exactly this id.
    pub fn handle(self: &Arc<Self>, id: &str) -> Option<DeviceHandle> {
        self.registry().get(id).map(|entry| DeviceHandle::new(self, entry))
    }

    /// Has everyone who waits in [`until`](Self::until) look again.
    pub fn wake(&self) {
        self.changed.send_replace(());
    }

    /// Waits until no hello is left to be read.
    pub async fn settled(&self) {
        self.until(|| self.registry().is_settled().then_some(())).await;
    }

    /// Changes the registry, starts the reads that it then wants, and wakes whoever waits on it.
    pub fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Registry) -> T) -> T {
        let mut registry = self.registry.lock();
        let version = registry.version();
        let result = change(&mut registry);
        let mut jobs = Vec::new();
        while let Some(job) = registry.next_job(Instant::now()) {
            jobs.push(job);
        }
        let is_changed = registry.version() != version;
        drop(registry);
        for job in jobs {
            self.spawn(self.clone().run_job(job));
        }
        if is_changed {
            self.wake();
        }
        result
    }

    /// Waits until `check`, which looks at the registry, yields something.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.changed.subscribe();
        loop {
            if let Some(found) = check() {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    /// Runs `task` until the gateway stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    /// Logs the number of tasks and connections now and then, since nothing outside the process can count its tasks.
    async fn log_load(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let tasks = self.runtime.metrics().num_alive_tasks();
            let connections = self.sockets.open();
            tracing::debug!("{tasks} tasks, {connections} control connections");
        }
    }
}

fn new_history(
    config: &Config,
    registry: &Registry,
    providers: &[Arc<dyn Provider>],
    directory: Weak<Directory>,
) -> Arc<History> {
    let archives = providers.iter().filter_map(|provider| provider.archive()).collect();
    let describe = Box::new(move |id: &str| directory.upgrade()?.registry().get(id)?.history_description());
    Arc::new(History::new(config, registry.history.clone(), archives, describe))
}
