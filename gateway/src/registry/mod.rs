//! The registry knows which devices there are, and where. It opens no socket and reads no clock. When it needs a hello
//! read, it hands out a [`Job`].

mod entry;
mod hellos;
mod index;
mod memory;
mod queue;
mod sightings;
#[cfg(test)]
mod tests;
mod types;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bmahs_device::Host;
use bmahs_protocol::{Address, DeviceId, Fields, Hello, Status, fields};
use bmahs_source::{Hosted, Listing};
pub use entry::{Entry, Route};
use memory::bounded;
pub use queue::Job;
pub use sightings::Sighting;
use tokio::time::Instant;
pub use types::TypeFilter;

use crate::{
    history::UnsavedHistory,
    journal::{self, Happening, Journal},
    policy::OwnNames,
    values::Values,
};

/// The registry holds as many devices as the journal can tell the arrival of.
pub const MAX_DEVICES: usize = journal::LIST_RECORDS;
/// The names of devices that have left are pruned each time that at least this many more names have come.
const SPARE_NAMES: usize = 1024;

#[derive(Default)]
pub struct Registry {
    /// An entry is large, and up to half of a table's places are empty, so each is boxed.
    entries: HashMap<DeviceId, Box<Entry>>,
    index: index::Index,
    memory: memory::Memory,
    /// These devices have a hello. They are in the order in which their tools last changed.
    described: BTreeMap<u64, DeviceId>,
    /// These devices never gave a hello. The oldest of them is the first to go when the registry is full.
    undescribed: BTreeMap<u64, DeviceId>,
    /// This has the device that last gave a hello at each address.
    residents: HashMap<Address, DeviceId>,
    queue: queue::Queue,
    last_serial: u64,
    /// The operator allows a silent device to be kept for no longer than this.
    max_silence: Duration,
    pub journal: Journal,
    /// The registry drops the values of a device that leaves, and doubts those of one that may have restarted.
    pub values: Arc<Values>,
    /// The registry tells history what a device was as it leaves.
    pub history: Arc<UnsavedHistory>,
    /// A device's name outlasts it for as long as the journal does, since a rule by that name covers its events too.
    pub own_names: OwnNames,
    /// The names are pruned when there are this many.
    prune_names_at: usize,
}

/// This is what an id or a name selects.
pub enum Found<'a> {
    ById(&'a Entry),
    ByName(&'a Entry),
    Several(Vec<&'a Entry>),
    Nothing,
}

impl Registry {
    pub fn new(max_silence: Duration) -> Self {
        Self { max_silence, ..Self::default() }
    }

    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id).map(Box::as_ref)
    }

    /// Returns every device that belongs in a list, in no order.
    pub fn visible(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(Box::as_ref).filter(|entry| entry.is_visible())
    }

    /// Finds the device with exactly this id, or else those whose id or name differs only in case and outer spaces.
    pub fn find(&self, wanted: &str) -> Found<'_> {
        if let Some(entry) = self.entries.get(wanted).or_else(|| self.entries.get(wanted.trim())) {
            return Found::ById(entry);
        }
        let named: Vec<_> = self.index.named(wanted).map(|id| &*self.entries[id]).collect();
        match named[..] {
            [] => Found::Nothing,
            [entry] => Found::ByName(entry),
            _ => Found::Several(named),
        }
    }

    /// Returns the device and the action of a tool.
    pub fn tool(&self, name: &str) -> Option<(&Entry, &str)> {
        let entry = &self.entries[self.index.tool(name)?];
        let (_, operation) = entry.tools().find(|(tool, _)| *tool == name)?;
        Some((entry, &operation.name))
    }

    /// Returns the devices whose tools appeared or changed after `serial`, in that order.
    pub fn described_after(&self, serial: u64) -> impl Iterator<Item = &Entry> {
        self.described.range(serial + 1..).map(|(_, id)| &*self.entries[id])
    }

    /// Returns a value that differs whenever something that a waiter could care about has changed.
    pub fn version(&self) -> (u64, u64, usize) {
        (self.last_serial, self.journal.end(), self.queue.finished())
    }

    /// Adds a device of this process. It takes the id from any LAN device, and no sighting can take it back.
    pub fn host(&mut self, Hosted { host, device }: Hosted, listing: Listing, now: Instant) {
        let hello = host.hello();
        let id = hello.id().clone();
        if !self.entries.get(&id).is_some_and(|entry| entry.is_hosted_by(&host)) {
            self.remove(&id, "replaced");
            self.insert(Entry { device, ..Entry::new(&hello.identity, Route::Local(host), now) });
        }
        if let Some(entry) = self.entries.get_mut(&id) {
            let was_visible = entry.is_visible();
            entry.listing = listing;
            if entry.hello.is_some() && entry.is_visible() != was_visible {
                if was_visible {
                    self.journal.push(Happening::Left, &id, fields! { "reason": "unavailable" });
                } else {
                    self.journal.push(Happening::Arrived, &id, introduction(&hello));
                }
            }
        }
        self.adopt(hello, now);
        self.note_tools_changed(&id);
    }

    /// Adopts the current hello of a device of this process.
    pub fn rehost(&mut self, host: &Arc<Host>, now: Instant) {
        let hello = host.hello();
        if self.entries.get(hello.id()).is_some_and(|entry| entry.is_hosted_by(host)) {
            self.adopt(hello, now);
        }
    }

    pub fn remove(&mut self, id: &DeviceId, reason: &str) {
        let Some(entry) = self.entries.remove(id) else { return };
        self.index.remove(&entry);
        self.memory.replace(entry.hello.as_deref(), None);
        self.undescribed.remove(&entry.serial);
        if let Some(address) = entry.address() {
            self.vacate(address, id);
        }
        let was_described = self.described.remove(&entry.serial).is_some();
        if was_described && entry.is_visible() {
            self.journal.push(Happening::Left, id, fields! { "reason": reason });
        }
        if let Some(hello) = &entry.hello {
            self.journal.keep_actions(id, hello.operations.iter().map(|operation| &*operation.name));
        }
        entry.link.end();
        self.values.forget(id);
        self.history.describe(id, || entry.history_description());
    }

    /// Records what an announce, a hello or a common method said. An empty `state` leaves that as it was.
    pub fn set_status(&mut self, id: &DeviceId, mut status: Status) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        status.state = bounded(status.state);
        status.holder = status.holder.map(bounded);
        if status.state.is_empty() {
            status.state = std::mem::take(&mut entry.status.state);
        }
        // A viewer has only read the device, which must wake nobody.
        let is_viewer = status.holder.as_deref().is_some_and(crate::agent::is_viewer);
        if status.holder != entry.status.holder && entry.hello.is_some() && !is_viewer {
            self.journal.push(Happening::Holder, id, fields! { "holder": status.holder });
        }
        entry.status = status;
    }

    /// Notes that a device has replied, which counts as a heartbeat.
    pub fn heard(&mut self, id: &DeviceId, now: Instant) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.last_seen = now;
        }
    }

    fn insert(&mut self, mut entry: Entry) {
        self.last_serial += 1;
        entry.serial = self.last_serial;
        self.undescribed.insert(entry.serial, entry.id().clone());
        self.index.insert(&mut entry);
        self.forget_old_names();
        self.own_names.set(entry.id(), &entry.identity().name, entry.device.as_ref());
        self.entries.insert(entry.id().clone(), Box::new(entry));
    }

    fn forget_old_names(&mut self) {
        if self.own_names.count() >= self.prune_names_at {
            self.own_names.retain(|id| self.entries.contains_key(id) || self.journal.remembers(id));
            self.prune_names_at = self.own_names.count() * 3 / 2 + SPARE_NAMES;
        }
    }

    /// Gives a device that has a hello the newest serial, so that tool lists look at it again.
    fn note_tools_changed(&mut self, id: &DeviceId) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        if entry.hello.is_none() {
            return;
        }
        self.undescribed.remove(&entry.serial);
        self.described.remove(&entry.serial);
        self.last_serial += 1;
        entry.serial = self.last_serial;
        self.described.insert(entry.serial, id.clone());
    }

    /// Forgets that device `id` is the one at `address`.
    fn vacate(&mut self, address: &Address, id: &DeviceId) {
        if self.residents.get(address) == Some(id) {
            self.residents.remove(address);
        }
    }
}

/// Returns what the journal says of a device that has arrived or changed.
fn introduction(hello: &Hello) -> Fields {
    fields! { "name": bounded(hello.identity.name.clone()), "type": bounded(hello.identity.kind.clone()) }
}
