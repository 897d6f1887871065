//! The one store of each device's latest values.
//!
//! Lists, cards, waits, history and rules all read it. It applies no policy, so whoever shows a value must first ask
//! whether the owner may read its device. It opens no connection either.

mod device;
mod record;
mod reply;
mod running;
#[cfg(test)]
mod tests;
mod update;
mod value;

use std::{collections::HashMap, sync::Arc};

use bmahs_protocol::{DeviceId, Hello};
use bmahs_source::clock::Time;
pub use device::{DeviceValues, ReadFailure};
use device::{Editor, Shared};
use parking_lot::Mutex;
pub(crate) use record::{CERTAIN_FOR, Control};
pub(crate) use reply::contradicted_state;
pub use reply::{MAX_AGE, READ_ACTIONS, read_needs_confirmation, read_operation};
pub use running::{ReadGuard, RunningRead, RunningReads};
use tokio::sync::broadcast;
pub use update::{Cause, Measurement, Observer, Update};
pub use value::{CompactValue, StoredValue, meaning};

/// The values of all devices. It may be used from any thread, and also while the registry is locked.
#[derive(Default)]
pub struct Values {
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// A device has no entry until something is known of its values.
    devices: HashMap<DeviceId, Box<DeviceValues>>,
    shared: Shared,
    last_ticket: Ticket,
}

/// A place in the order in which requests were sent and events came. Times cannot give that order, since many of them
/// fall into one millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub u64);

/// The moment at which a request was sent, by which its reply is ranked against others.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    ticket: Ticket,
    sent: Time,
}

impl Values {
    /// Lets `look` see the values of a device, which are empty if none are known. The store is locked meanwhile.
    pub fn with<T>(&self, id: &str, look: impl FnOnce(&DeviceValues) -> T) -> T {
        match self.inner.lock().devices.get(id) {
            Some(device) => look(device),
            None => look(&DeviceValues::default()),
        }
    }

    /// Returns a copy of the values of a device.
    pub fn of(&self, id: &str) -> DeviceValues {
        self.with(id, DeviceValues::clone)
    }

    /// Has `observer` told of every update from now on. It is first told of the values that are known already.
    pub fn observe(&self, observer: Arc<dyn Observer>) {
        let mut inner = self.inner.lock();
        for (id, device) in &inner.devices {
            for value in &device.values {
                let value = value.clone();
                let lifetime = device.lifetime;
                let first = Measurement {
                    value,
                    previous: None,
                    is_change: false,
                    cause: Cause::Device,
                    is_announced: false,
                    is_confirmation: false,
                    lifetime,
                };
                observer.update(id, &Update::Measured(first));
            }
        }
        inner.shared.listeners.observers.push(observer);
    }

    /// Has `observer` told of every update from now on, until [`stop_observing`](Self::stop_observing).
    pub(crate) fn observe_from_now(&self, observer: Arc<dyn Observer>) {
        self.inner.lock().shared.listeners.observers.push(observer);
    }

    pub(crate) fn stop_observing(&self, observer: &dyn Observer) {
        self.inner.lock().shared.listeners.observers.retain(|known| !std::ptr::addr_eq(&**known, observer));
    }

    /// Returns the updates of one device from now on. The subscription outlasts the device's leaving and coming back.
    pub fn subscribe(&self, id: &DeviceId) -> broadcast::Receiver<Update> {
        self.inner.lock().shared.listeners.subscribe(id)
    }

    /// Notes that a request is about to be sent.
    pub(crate) fn begin_request(&self, now: Time) -> Request {
        Request { ticket: self.inner.lock().last_ticket.advance(), sent: now }
    }

    /// Returns the latest ticket. Whatever happens from now on has a greater one.
    pub(crate) fn last_ticket(&self) -> Ticket {
        self.inner.lock().last_ticket
    }

    /// Notes that a device has hung up or fallen silent. Its values become doubtful, and so do those of a reply that it
    /// has sent just before, and that has yet to be taken.
    pub(crate) fn record_lost_contact(&self, id: &DeviceId) {
        self.edit(id, |editor, now| {
            editor.device.contact_lost = now;
            editor.device.needs_read = true;
            editor.doubt(|_| true);
        });
    }

    /// Makes all the values of a device doubtful until each is measured again.
    pub(crate) fn doubt(&self, id: &DeviceId) {
        self.edit_existing(id, doubt_all);
    }

    /// Notes that a control may have been carried out. Unlike [`doubt`](Self::doubt), this also overtakes the very first
    /// read of a device.
    pub(crate) fn record_unknown_outcome(&self, hello: &Hello) {
        if read_operation(hello).is_some() {
            self.edit(hello.id(), doubt_all);
        } else {
            self.doubt(hello.id());
        }
    }

    /// Drops the values of a device that has left.
    pub(crate) fn forget(&self, id: &DeviceId) {
        self.edit_existing(id, |editor, _| editor.retain(|_| false));
        self.inner.lock().devices.remove(id);
    }

    /// Runs `change` on the values of a device, and gives it the ticket of this moment.
    fn edit(&self, id: &DeviceId, change: impl FnOnce(&mut Editor<'_>, Ticket)) {
        let Inner { devices, shared, last_ticket } = &mut *self.inner.lock();
        let device = devices.entry(id.clone()).or_default();
        let now = last_ticket.advance();
        change(&mut Editor { id, device, shared, now, is_announced: false, is_confirmation: false }, now);
    }

    /// Does what [`edit`](Self::edit) does, but only for a device that has an entry.
    fn edit_existing(&self, id: &DeviceId, change: impl FnOnce(&mut Editor<'_>, Ticket)) {
        let Inner { devices, shared, last_ticket } = &mut *self.inner.lock();
        if let Some(device) = devices.get_mut(id) {
            let now = last_ticket.advance();
            change(&mut Editor { id, device, shared, now, is_announced: false, is_confirmation: false }, now);
        }
    }
}

impl Request {
    pub fn sent(self) -> Time {
        self.sent
    }
}

impl Ticket {
    /// Moves on to the next ticket, and returns that.
    fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

fn doubt_all(editor: &mut Editor<'_>, now: Ticket) {
    editor.device.oldest_valid_read = now;
    editor.device.needs_read = true;
    editor.doubt(|_| true);
}
