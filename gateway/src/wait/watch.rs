//! Following the values that a wait with a threshold is for, where no event tells of them.

use std::{collections::BTreeMap, future, sync::Arc};

use bmahs_protocol::{DeviceId, Fields};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    EventFilter, Threshold,
    readings::{MAX_AGE, MAX_FROM_STORE, reading_event},
};
use crate::{
    look,
    session::Session,
    values::{Observer, StoredValue, Update},
};

/// Follows the store of values until it is dropped.
pub(super) struct ValueWatch<'a> {
    session: &'a Session,
    filter: &'a EventFilter,
    matches: Arc<Matches>,
}

/// The measurements that are past a threshold, and have not been returned yet.
struct Matches {
    threshold: Threshold,
    /// If there are none, all devices are followed.
    devices: Vec<DeviceId>,
    /// This has the first of each device.
    found: Mutex<BTreeMap<DeviceId, StoredValue>>,
    has_grown: Notify,
}

impl<'a> ValueWatch<'a> {
    /// Returns `None` if the wait has no use for values.
    pub fn start(session: &'a Session, filter: &'a EventFilter, devices: &[DeviceId]) -> Option<Self> {
        let threshold = filter.threshold_for_values()?.clone();
        let matches =
            Matches { threshold, devices: devices.to_vec(), found: Mutex::default(), has_grown: Notify::new() };
        let matches = Arc::new(matches);
        session.gateway.directory.values.observe_from_now(matches.clone());
        Some(Self { session, filter, matches })
    }

    /// Keeps the named devices read. It never finishes.
    pub async fn poll(&self) {
        join_all(self.matches.devices.iter().map(|id| look::poll(self.session, id, MAX_AGE))).await;
        future::pending::<()>().await;
    }

    /// Finishes when there may be something to take.
    pub async fn changed(&self) {
        self.matches.has_grown.notified().await;
    }

    /// Returns an event for each measurement that the owner may see.
    pub fn take_events(&self) -> Vec<Fields> {
        let found = std::mem::take(&mut *self.matches.found.lock());
        let registry = self.session.registry();
        let mut events = Vec::new();
        for (id, stored) in found {
            // A device that reports by itself sends an event too, which the next wait would repeat.
            if let Some(entry) = registry.get(&id)
                && entry.device.is_none()
                && events.len() < MAX_FROM_STORE
                && self.filter.types.admits(&entry.identity().kind)
            {
                events.extend(reading_event(self.session, entry, &stored));
            }
        }
        events
    }
}

impl Drop for ValueWatch<'_> {
    fn drop(&mut self) {
        self.session.gateway.directory.values.stop_observing(&*self.matches);
    }
}

impl Observer for Matches {
    fn update(&self, device: &DeviceId, update: &Update) {
        let Update::Measured(measurement) = update else { return };
        let stored = &measurement.value;
        // What a device has announced is in the journal.
        if measurement.is_announced || stored.is_doubtful || stored.name() != self.threshold.reading {
            return;
        }
        let is_followed = self.devices.is_empty() || self.devices.contains(device);
        if is_followed && self.threshold.admits(stored.value.as_number()) {
            self.found.lock().entry(device.clone()).or_insert_with(|| stored.clone());
            self.has_grown.notify_one();
        }
    }
}
