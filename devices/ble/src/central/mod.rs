//! What all radios share: a queue for each peripheral, the write guard, who hears what, and the choice of radio.
//!
//! A peripheral has one queue and at most one link, however many radios hear it.

mod choice;
mod connection;
mod copies;
mod hold;
mod link;
mod listen;
mod nearby;
mod open;
mod options;
mod pairing;
mod radios;
mod reception;
mod subscription;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_ble_decode::Address;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime,
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

pub use crate::station::Status;
pub use connection::Connection;
pub use hold::Hold;
pub(crate) use nearby::Heard;
pub use nearby::{Nearby, Neighbour};
pub use options::{LinkOptions, Right, Sent};
pub use radios::RadioState;
pub use subscription::Subscription;

use crate::{
    BondStore,
    guard::{Grant, Guard},
    radio::NamedRadio,
    station::Station,
};
use link::LinkQueue;

/// A peripheral that is wanted and has not been heard is listened for this long.
pub(crate) const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing the links may take this much of the 2 s that the gateway has to exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(1500);

/// The central is the only way to hear peripherals and to reach them.
pub struct Central {
    /// There is a station for each radio, and at least one.
    stations: watch::Sender<Arc<[Arc<Station>]>>,
    /// This is held while the list of stations changes.
    radios_lock: tokio::sync::Mutex<()>,
    bonds: Arc<dyn BondStore>,
    /// The tasks that make, keep and close links run here.
    runtime: runtime::Handle,
    guard: Mutex<Arc<Guard>>,
    nearby: Mutex<Nearby>,
    /// This signals each sighting of any radio.
    sightings: watch::Sender<()>,
    /// This signals each time that any station sets its status.
    status_updates: watch::Sender<()>,
    /// A peripheral last became a device by being heard at this moment.
    last_newcomer: Mutex<Instant>,
    /// A queue lasts while it has a caller or a link.
    queues: Mutex<HashMap<Address, Weak<LinkQueue>>>,
    closing: CancellationToken,
}

impl Central {
    /// Gives each radio a station. Nothing happens until [`Central::scan`] runs.
    pub fn new(
        radios: Vec<NamedRadio>,
        guard: Guard,
        bonds: Arc<dyn BondStore>,
        runtime: runtime::Handle,
    ) -> Arc<Self> {
        let central = Self {
            stations: watch::Sender::default(),
            radios_lock: tokio::sync::Mutex::default(),
            bonds,
            runtime,
            guard: Mutex::new(Arc::new(guard)),
            nearby: Mutex::default(),
            sightings: watch::Sender::new(()),
            status_updates: watch::Sender::new(()),
            last_newcomer: Mutex::new(Instant::now()),
            queues: Mutex::default(),
            closing: CancellationToken::new(),
        };
        central.install(radios);
        Arc::new(central)
    }

    pub fn guard(&self) -> Arc<Guard> {
        self.guard.lock().clone()
    }

    /// Returns the guard with the call's own grant added. What the operator has set for that peripheral still holds.
    pub fn guard_for(&self, call: &Sent) -> Arc<Guard> {
        let mut guard = self.guard();
        if let Some(address) = call.raw_write_grant {
            Arc::make_mut(&mut guard).raw.peripherals.entry(address).or_insert(Grant::Whole);
        }
        guard
    }

    /// Replaces the guard. The new one holds from the next write on, even in an operation that has begun.
    pub(crate) fn set_guard(&self, guard: Guard) {
        *self.guard.lock() = Arc::new(guard);
    }

    /// Locks the table of everything heard lately. Every scan waits while it is locked.
    pub fn nearby(&self) -> MutexGuard<'_, Nearby> {
        self.nearby.lock()
    }

    /// Returns the peripherals that have a link, or are about to.
    pub fn linked(&self) -> Vec<Address> {
        self.queues.lock().iter().filter(|(_, queue)| queue.strong_count() > 0).map(|(address, _)| *address).collect()
    }

    /// Returns true if the radios' thread may pause. It may not while there is a link, whose every request would wait.
    pub fn can_be_paced(&self) -> bool {
        self.linked().is_empty() && self.stations().iter().all(|station| station.can_be_paced())
    }

    /// Ends the scans and every link. A system may keep a link after this process has gone.
    pub(crate) async fn close(&self) {
        self.closing.cancel();
        let stations = self.stations();
        _ = timeout(SHUTDOWN_TIMEOUT, join_all(stations.iter().map(|station| station.shut_down()))).await;
    }

    /// Returns the peripheral's queue, which is new if nobody was using one.
    fn queue(&self, address: Address) -> Arc<LinkQueue> {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(address, Arc::downgrade(&queue));
        queue
    }
}
