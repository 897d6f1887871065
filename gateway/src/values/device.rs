//! The values of one device, and the rules for which of two reports wins.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{DeviceId, Hello, Operation};
use bmahs_source::{ReportedValue, clock::Time};

use super::{
    Cause, CompactValue, Measurement, StoredValue, Ticket, Update,
    reply::{is_setting, is_value},
    update::Listeners,
    value::Labels,
};

/// A real device has a few dozen values at most.
pub(super) const MAX_VALUES: usize = 64;
/// Every device has room for this many values, whatever the others take.
pub(super) const GUARANTEED_VALUES: usize = 8;
/// All devices together have room for this many values beyond their guaranteed ones.
pub(super) const MAX_EXTRA_VALUES: usize = 20_000;

/// What is known of the values of one device.
#[derive(Clone, Debug, Default)]
pub struct DeviceValues {
    /// These are in the order in which they were first seen.
    pub(super) values: Vec<StoredValue>,
    /// This is when the latest full read was sent that succeeded.
    pub(super) read_at: Option<Time>,
    /// Something may have changed since then that the device has not reported.
    pub(super) needs_read: bool,
    /// A read that was sent before this may show the state from before a control or a restart.
    pub(super) oldest_valid_read: Ticket,
    /// The reply to a request that was sent before this may be the last word of a device that has stopped since.
    pub(super) contact_lost: Ticket,
    /// This is when a read last failed, even if a later one has succeeded.
    pub(super) last_failure: Ticket,
    /// The device reports to a sink, so its replies and events add nothing.
    pub(super) uses_sink: bool,
    /// This many controls have been carried out.
    pub controls: u32,
    /// These say which values are settings.
    pub(super) operations: Option<Arc<[Operation]>>,
    pub(super) lifetime: Option<Duration>,
    pub(super) failure: Option<Arc<ReadFailure>>,
}

/// Why the latest read gave no values.
#[derive(Debug)]
pub struct ReadFailure {
    pub at: Time,
    pub message: String,
}

/// What the values of all devices share.
#[derive(Default)]
pub(super) struct Shared {
    pub labels: Labels,
    pub listeners: Listeners,
    pub extra_values: usize,
}

/// Changes the values of one device, and tells the listeners.
pub(super) struct Editor<'a> {
    pub id: &'a DeviceId,
    pub device: &'a mut DeviceValues,
    pub shared: &'a mut Shared,
    /// This is the ticket of this moment.
    pub now: Ticket,
    /// This and the next are passed on with each measurement.
    pub is_announced: bool,
    pub is_confirmation: bool,
}

impl DeviceValues {
    pub fn all(&self) -> &[StoredValue] {
        &self.values
    }

    pub fn get(&self, name: &str) -> Option<&StoredValue> {
        self.values.iter().find(|value| value.name() == name)
    }

    /// Returns the value if it can be acted on. It must not be doubtful, nor older than the lifetime that its device
    /// gives it. If the device gives none, `max_age` is the limit.
    pub fn fresh(&self, name: &str, max_age: Duration, now: Time) -> Option<&StoredValue> {
        let value = self.get(name)?;
        let is_fresh = !value.is_doubtful && value.measured.age(now) <= self.lifetime.unwrap_or(max_age);
        is_fresh.then_some(value)
    }

    /// Returns true if all its values have been asked for or reported at some time.
    pub fn is_complete(&self) -> bool {
        self.read_at.is_some() || (self.uses_sink && !self.values.is_empty())
    }

    /// Returns true if a caller who accepts values up to `max_age` old would gain from a read.
    pub fn is_stale(&self, max_age: Duration, now: Time) -> bool {
        let is_recent = |time: Time| time.age(now) < max_age;
        let are_all_recent = !self.values.is_empty() && self.values.iter().all(|value| is_recent(value.measured));
        self.needs_read || !self.is_complete() || !(are_all_recent || self.read_at.is_some_and(is_recent))
    }

    /// Returns true if a device that reports by itself has not done so for longer than its values hold.
    pub fn is_silent(&self, now: Time) -> bool {
        let Some(lifetime) = self.lifetime else { return false };
        !self.values.is_empty() && self.values.iter().all(|value| value.measured.age(now) > lifetime)
    }

    /// Returns why the latest read failed, if it did.
    pub fn failure(&self) -> Option<&ReadFailure> {
        self.failure.as_deref()
    }

    /// Returns true if any read has failed since then.
    pub(crate) fn has_failed_since(&self, since: Ticket) -> bool {
        self.last_failure > since
    }
}

impl Editor<'_> {
    /// Learns from the device's hello which of its values are settings.
    pub fn follow_hello(&mut self, hello: &Hello) {
        if self.device.operations.as_ref().is_some_and(|known| Arc::ptr_eq(known, &hello.operations)) {
            return;
        }
        self.device.operations = Some(hello.operations.clone());
        for value in &mut self.device.values {
            value.is_setting = is_setting(&hello.operations, value.name());
        }
    }

    /// Keeps a measurement in place of the one before.
    pub fn set(&mut self, new: ReportedValue<'_>, ticket: Ticket, cause: Cause) {
        let index = self.device.values.iter().position(|value| value.name() == new.name);
        let previous = index.map(|index| self.device.values[index].clone());
        let Some(value) = self.next_value(previous.as_ref(), new, ticket) else {
            // The earlier value is no longer true, although the new one cannot be kept.
            self.retain(|value| value.name() != new.name);
            return;
        };
        match index {
            Some(index) => self.device.values[index] = value.clone(),
            None => self.push(value.clone()),
        }
        let is_change = previous.as_ref().is_some_and(|previous| !previous.value.equals(new.value));
        let measurement = Measurement {
            value,
            previous,
            is_change,
            cause,
            is_announced: self.is_announced,
            is_confirmation: self.is_confirmation,
            lifetime: self.device.lifetime,
        };
        self.shared.listeners.notify(self.id, Update::Measured(measurement));
    }

    /// Makes doubtful the values that `is_affected` picks.
    pub fn doubt(&mut self, is_affected: impl Fn(&StoredValue) -> bool) {
        for value in &mut self.device.values {
            if !value.is_doubtful && is_affected(value) {
                value.is_doubtful = true;
                self.device.needs_read = true;
                self.shared.listeners.notify(self.id, Update::Doubted(value.clone()));
            }
        }
    }

    /// Makes doubtful what the reply to a request has told, if contact with the device was lost after it was sent.
    pub fn doubt_if_contact_lost(&mut self, request: Ticket) {
        let contact_lost = self.device.contact_lost;
        if request < contact_lost {
            self.doubt(|known| known.ticket < contact_lost);
        }
    }

    /// Removes the values that `is_kept` does not pick.
    pub fn retain(&mut self, is_kept: impl Fn(&StoredValue) -> bool) {
        let extra_before = self.extra_values();
        for gone in self.device.values.extract_if(.., |value| !is_kept(value)) {
            self.shared.listeners.notify(self.id, Update::Gone(gone));
        }
        self.shared.extra_values -= extra_before - self.extra_values();
    }

    /// Returns `new` as it is stored, unless it cannot be. If it equals `previous`, this allocates nothing.
    fn next_value(
        &mut self,
        previous: Option<&StoredValue>,
        new: ReportedValue<'_>,
        ticket: Ticket,
    ) -> Option<StoredValue> {
        let ReportedValue { name, unit, measured, is_doubtful, .. } = new;
        let (value, changed, unannounced_change) = match previous {
            Some(previous) if previous.value.equals(new.value) => {
                (previous.value.clone(), previous.changed, previous.unannounced_change)
            }
            _ if !is_value(name, new.value) => return None,
            Some(_) if self.is_announced => (CompactValue::new(new.value)?, Some(measured), Ticket::default()),
            Some(_) => (CompactValue::new(new.value)?, Some(measured), self.now),
            None if self.has_room() => (CompactValue::new(new.value)?, None, Ticket::default()),
            None => return None,
        };
        let label = match previous {
            Some(previous) if previous.label.fits_unit(unit) => previous.label.clone(),
            _ => self.shared.labels.get(name, unit),
        };
        let is_setting = match previous {
            Some(previous) => previous.is_setting,
            None => is_setting(self.device.operations.as_deref().unwrap_or_default(), name),
        };
        Some(StoredValue { label, value, measured, changed, is_doubtful, is_setting, ticket, unannounced_change })
    }

    fn push(&mut self, value: StoredValue) {
        // Most devices have one to three values, and a vector would begin with room for four.
        self.device.values.reserve_exact(1);
        self.device.values.push(value);
        if self.extra_values() > 0 {
            self.shared.extra_values += 1;
        }
    }

    fn has_room(&self) -> bool {
        let count = self.device.values.len();
        count < GUARANTEED_VALUES || (count < MAX_VALUES && self.shared.extra_values < MAX_EXTRA_VALUES)
    }

    fn extra_values(&self) -> usize {
        self.device.values.len().saturating_sub(GUARANTEED_VALUES)
    }
}
