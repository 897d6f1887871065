//! What the store tells those who follow it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_protocol::DeviceId;
use bmahs_source::Actor;
use tokio::sync::broadcast;

use super::StoredValue;

/// A subscriber may fall behind by this many updates.
const SUBSCRIPTION_LENGTH: usize = 64;

/// Something that has happened to one value of a device. A copy allocates nothing.
#[derive(Clone, Debug)]
pub enum Update {
    Measured(Measurement),
    /// The value may no longer be true.
    Doubted(StoredValue),
    /// The device no longer has the value, or has left.
    Gone(StoredValue),
}

/// A value that has been measured anew, whether it has changed or not.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub value: StoredValue,
    /// This is the measurement before. The first since the device arrived has none.
    pub previous: Option<StoredValue>,
    /// This is true if there is a previous measurement, and it differs.
    pub is_change: bool,
    pub cause: Cause,
    /// The device sent it unasked, and does so whenever the value changes.
    pub is_announced: bool,
    /// The control of its cause asked for the value, but as far as this process knows it was so already.
    pub is_confirmation: bool,
    /// If the device reports by itself, the value holds for this long.
    pub lifetime: Option<Duration>,
}

/// Who made something happen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The device reported it, and nothing more is certain.
    Device,
    /// A client or a rule did it. For a value, its control asked for that, and the reply confirmed it.
    Actor(Arc<Actor>),
}

/// Follows the values of all devices.
pub trait Observer: Send + Sync {
    /// Takes one update. It is called on any thread while the store and perhaps the registry are locked, so it must be
    /// quick and must use neither.
    fn update(&self, device: &DeviceId, update: &Update);
}

#[derive(Default)]
pub(super) struct Listeners {
    pub observers: Vec<Arc<dyn Observer>>,
    subscriptions: HashMap<DeviceId, broadcast::Sender<Update>>,
}

impl Listeners {
    pub fn subscribe(&mut self, device: &DeviceId) -> broadcast::Receiver<Update> {
        self.subscriptions.retain(|_, sender| sender.receiver_count() > 0);
        let sender = self.subscriptions.entry(device.clone());
        sender.or_insert_with(|| broadcast::Sender::new(SUBSCRIPTION_LENGTH)).subscribe()
    }

    pub fn notify(&self, device: &DeviceId, update: Update) {
        for observer in &self.observers {
            observer.update(device, &update);
        }
        if let Some(sender) = self.subscriptions.get(device) {
            // An error only means that the last subscriber has gone.
            _ = sender.send(update);
        }
    }
}
