//! The order in which runs reach a device.
//!
//! If one rule switches a valve on and another then switches it off, it has to end up off, whatever else they call.

use std::{collections::HashMap, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, MaybeDone, maybe_done},
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::unconstrained,
    time::Instant,
};

use super::rule::Rule;

/// Holds a lock for each device, which is given in the order in which it was asked for.
#[derive(Default)]
pub(super) struct DeviceQueues(parking_lot::Mutex<HashMap<String, Arc<Mutex<()>>>>);

/// A run's place in the queue of one device. Dropping it lets the next run go.
pub(super) struct Place {
    pub device: String,
    /// The run fell due at this time. That keeps it in order with a `stop`, which does not wait for its turn.
    pub asked: Instant,
    turn: MaybeDone<BoxFuture<'static, OwnedMutexGuard<()>>>,
}

impl DeviceQueues {
    /// Puts a run of the rule at the end of the queue of each device that it calls.
    pub fn enter(&self, rule: &Rule, asked: Instant) -> Vec<Place> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        let mut places = Vec::new();
        for device in rule.called_devices() {
            let lock = locks.entry(device.to_owned()).or_default().clone();
            // A lock is asked for only when its future is first polled, and tokio's budget must not put that off.
            let mut turn = maybe_done(unconstrained(lock.lock_owned()).boxed());
            (&mut turn).now_or_never();
            places.push(Place { device: device.to_owned(), asked, turn });
        }
        places
    }
}

impl Place {
    /// Finishes when the earlier runs are done with the device.
    pub async fn reached(&mut self) {
        (&mut self.turn).await;
    }
}
