//! Following the values that a wait for a reading is for, where no event tells of them.

use std::{collections::BTreeMap, future, sync::Arc, time::Duration};

use bmahs_protocol::{DeviceId, Fields};
use bmahs_source::clock::Time;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    EventFilter, Threshold,
    reader::{missed_event, name_devices},
    readings::{MAX_AGE, MAX_FROM_STORE, is_polled, reading_event},
};
use crate::{
    look::{self, Look},
    session::Session,
    values::{Observer, StoredValue, Ticket, Update},
};

/// A wait says that nothing has happened only after it has asked for values that are no older than this.
const LAST_READ_MAX_AGE: Duration = Duration::from_millis(500);

/// Follows the store of values until it is dropped.
pub(super) struct ValueWatch<'a> {
    session: &'a Session,
    filter: &'a EventFilter,
    matches: Arc<Matches>,
    began: Ticket,
}

/// The measurements that meet a threshold, and have not been returned yet.
struct Matches {
    threshold: Threshold,
    /// If there are none, all devices are followed.
    devices: Vec<DeviceId>,
    /// This has the first of each device.
    found: Mutex<BTreeMap<DeviceId, StoredValue>>,
    has_grown: Notify,
}

impl<'a> ValueWatch<'a> {
    /// Returns `None` if the wait has no use for values. If it continues one that `ended` earlier, it also takes the
    /// changes that others have found since.
    pub fn start(
        session: &'a Session,
        filter: &'a EventFilter,
        devices: &[DeviceId],
        ended: Option<Ticket>,
    ) -> Option<Self> {
        let threshold = filter.threshold_for_values()?.clone();
        let matches =
            Matches { threshold, devices: devices.to_vec(), found: Mutex::default(), has_grown: Notify::new() };
        let matches = Arc::new(matches);
        let store = &session.gateway.directory.values;
        store.observe_from_now(matches.clone());
        let began = ended.unwrap_or_else(|| store.last_ticket());
        for id in devices {
            if let Some(stored) = store.with(id, |values| values.get(&matches.threshold.reading).cloned())
                && stored.has_changed_unannounced_since(began)
            {
                matches.offer(id, &stored);
            }
        }
        Some(Self { session, filter, matches, began })
    }

    /// Reads the named devices once more, since the wait may have been shorter than the time between two reads.
    pub async fn read_at_end(&self) {
        Look::new(self.session, LAST_READ_MAX_AGE).refresh(&self.matches.devices).await;
    }

    /// Returns a notice if the reading of a named device could not be seen all the time.
    pub fn blind_notice(&self) -> Option<Fields> {
        let unseen: Vec<_> = self.matches.devices.iter().filter(|id| self.was_unseen(id)).collect();
        if unseen.is_empty() {
            return None;
        }
        let why = "they could not be read for all or part of the time, so the reading may have changed unseen";
        Some(missed_event(why, name_devices(&unseen)))
    }

    fn was_unseen(&self, id: &DeviceId) -> bool {
        let registry = self.session.registry();
        let Some(entry) = registry.get(id).filter(|entry| entry.hello.is_some()) else { return true };
        if !is_polled(self.session, self.filter, entry) {
            return false;
        }
        self.session.gateway.directory.values.with(id, |values| {
            // One read may still be under way, but not two.
            values.has_failed_since(self.began)
                || values.failure().is_some()
                || values.is_stale(2 * MAX_AGE, Time::now())
        })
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

impl Matches {
    fn offer(&self, device: &DeviceId, stored: &StoredValue) {
        if !stored.is_doubtful && self.threshold.admits(stored.value.as_number()) {
            self.found.lock().entry(device.clone()).or_insert_with(|| stored.clone());
            self.has_grown.notify_one();
        }
    }
}

impl Observer for Matches {
    fn update(&self, device: &DeviceId, update: &Update) {
        let Update::Measured(measurement) = update else { return };
        // What a device has announced is in the journal.
        if measurement.is_announced || measurement.value.name() != self.threshold.reading {
            return;
        }
        let is_followed = self.devices.is_empty() || self.devices.contains(device);
        if is_followed && (self.threshold.has_bound() || measurement.is_change) {
            self.offer(device, &measurement.value);
        }
    }
}
