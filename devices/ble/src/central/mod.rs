//! The one user of a radio: one scanner, one connection attempt at a time, a queue for each peripheral, a deadline on
//! every call, and the write guard.

mod connection;
mod dial;
mod hearing;
mod hold;
mod keep;
mod nearby;
mod scanner;
mod subscription;
mod terms;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime,
    sync::{Notify, Semaphore, watch},
    time::{Instant, timeout},
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

pub use connection::Connection;
pub use hold::Hold;
pub use nearby::{Nearby, Neighbour};
pub use scanner::Status;
pub use subscription::Subscription;
pub use terms::{LinkOptions, Right, Sent};

use bmahs_ble_decode::Address;

use crate::{
    clock::Time,
    guard::Guard,
    radio::{Error, Radio},
};

/// How long to listen for a peripheral that is wanted and has not been heard.
pub const SEARCH: Duration = Duration::from_secs(10);
/// For one request, whether to a peripheral or to the system.
const REQUEST: Duration = Duration::from_secs(5);
/// How often a waiter asks the system whether the link still stands. It costs nothing on the air.
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// Cheap controllers manage no more links than this.
const LINKS: usize = 5;
/// The gateway has 2 s to exit.
const CLOSING: Duration = Duration::from_millis(1500);

pub struct Central {
    radio: Arc<dyn Radio>,
    /// Radio calls run here, while their deadlines run with the caller, so a blocked radio blocks no caller.
    runtime: runtime::Handle,
    guard: Mutex<Arc<Guard>>,
    nearby: Mutex<Nearby>,
    hearing: Mutex<hearing::Hearing>,
    status: watch::Sender<Status>,
    heard: watch::Sender<()>,
    /// Someone is waiting, so the scanner should not wait to try again.
    wanted: Notify,
    /// Until then the scan is restarted every second, so that the controller reports a packet that it has seen.
    refresh_until: Mutex<Instant>,
    /// When a peripheral last became a device by being heard.
    last_newcomer: Mutex<Instant>,
    /// Held by the scanner while it scans, and asked for through `hushed`.
    air: tokio::sync::Mutex<()>,
    hushed: Notify,
    queues: Mutex<HashMap<Address, Weak<keep::Queue>>>,
    dialling: tokio::sync::Mutex<()>,
    links: Arc<Semaphore>,
    /// Every link is taken, so idle ones should close early.
    crowded: Notify,
    closing: CancellationToken,
    /// The tasks that have a link to close.
    keepers: TaskTracker,
}

impl Central {
    /// Nothing happens until [`Central::scan`] runs.
    pub fn new(radio: Arc<dyn Radio>, guard: Guard, runtime: runtime::Handle) -> Arc<Self> {
        Arc::new(Self {
            radio,
            runtime,
            guard: Mutex::new(Arc::new(guard)),
            nearby: Mutex::default(),
            hearing: Mutex::new(hearing::Hearing::new(Time::now())),
            status: watch::Sender::new(Status::Starting),
            heard: watch::Sender::new(()),
            wanted: Notify::new(),
            refresh_until: Mutex::new(Instant::now()),
            last_newcomer: Mutex::new(Instant::now()),
            air: tokio::sync::Mutex::new(()),
            hushed: Notify::new(),
            queues: Mutex::default(),
            dialling: tokio::sync::Mutex::new(()),
            links: Arc::new(Semaphore::new(LINKS)),
            crowded: Notify::new(),
            closing: CancellationToken::new(),
            keepers: TaskTracker::new(),
        })
    }

    pub fn backend(&self) -> &'static str {
        self.radio.backend()
    }

    pub fn guard(&self) -> Arc<Guard> {
        self.guard.lock().clone()
    }

    /// It holds from the next write on, even in an operation that has begun.
    pub fn set_guard(&self, guard: Guard) {
        *self.guard.lock() = Arc::new(guard);
    }

    /// Everything heard lately. The scanner waits while this is held.
    pub fn nearby(&self) -> parking_lot::MutexGuard<'_, Nearby> {
        self.nearby.lock()
    }

    /// The peripherals that have a link, or are about to.
    pub fn linked(&self) -> Vec<Address> {
        self.queues.lock().iter().filter(|(_, queue)| queue.strong_count() > 0).map(|(address, _)| *address).collect()
    }

    /// Ends every link. BlueZ would keep them after this process has gone.
    pub async fn close(&self) {
        self.closing.cancel();
        self.keepers.close();
        _ = timeout(CLOSING, self.keepers.wait()).await;
    }

    /// The only way that a radio or a link is called.
    async fn bounded<T: Send + 'static>(
        &self,
        limit: Duration,
        doing: &'static str,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let task = AbortOnDropHandle::new(self.runtime.spawn(call));
        timeout(limit, task)
            .await
            .map_err(|_| Error::TimedOut(doing))?
            .map_err(|error| Error::Failed(error.to_string()))?
    }
}
