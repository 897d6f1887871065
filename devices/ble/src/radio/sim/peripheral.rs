//! A simulated peripheral, which a test or the demo builds from its services and its behaviour.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bmahs_ble_decode::{Address, Advertisement};
use tokio::sync::broadcast;
use uuid::Uuid;

use crate::radio::{Descriptor, Error, Handle, Notification, Passkey, Properties, Service, Sighting, Table};

type OnTick = Arc<dyn Fn(&mut Peripheral, u64) + Send + Sync>;
type OnWrite = Arc<dyn Fn(&mut Peripheral, Uuid, &[u8]) -> Result<(), Error> + Send + Sync>;

/// A simulated peripheral advertises once a second unless it is connected, and accepts a link if it has services.
pub struct Peripheral {
    pub sighting: Sighting,
    pub fault: Option<Fault>,
    /// This counts the links that have been made to it.
    pub links: usize,
    /// This lists every write that has reached it.
    pub writes: Vec<(Uuid, Vec<u8>)>,
    pub paired: bool,
    /// It wants this passkey when it pairs.
    pub passkey: Option<Passkey>,
    /// Another process, which has this id, is using it.
    pub claimed_by: Option<u32>,
    /// Another process is waiting to use it.
    pub wanted_elsewhere: bool,
    table: Table,
    values: HashMap<Handle, Vec<u8>>,
    protected: HashSet<Handle>,
    notifying: HashSet<Handle>,
    link: Option<broadcast::Sender<Notification>>,
    /// Its link, if it has one, goes through the simulated radio with this index.
    link_radio: usize,
    /// Its bond, if it is paired, is with the simulated radio with this index.
    pub(super) bond_radio: usize,
    /// The link was there before its present user came.
    pub(super) is_borrowed: bool,
    always_advertising: bool,
    last_handle: Handle,
    ticks: u64,
    on_tick: Option<OnTick>,
    on_write: Option<OnWrite>,
}

/// A peripheral can misbehave in one of these ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It neither advertises nor accepts a link.
    Away,
    /// Its links stand but carry nothing.
    Mute,
    /// It carries out the next write, and loses the link before it can confirm that.
    DropAfterWrite,
    /// It loses the link at the next request, which on a new link is the reading of its table.
    DropNextRequest,
}

impl Peripheral {
    /// Makes a peripheral without services, which advertises no name if `name` is empty.
    pub fn new(address: Address, name: &str) -> Self {
        let local_name = (!name.is_empty()).then(|| name.to_owned());
        Self {
            sighting: Sighting {
                rssi: Some(-60),
                ..Sighting::new(address, Advertisement { local_name, ..Default::default() })
            },
            fault: None,
            links: 0,
            writes: Vec::new(),
            paired: false,
            passkey: None,
            claimed_by: None,
            wanted_elsewhere: false,
            table: Table::default(),
            values: HashMap::new(),
            protected: HashSet::new(),
            notifying: HashSet::new(),
            link: None,
            link_radio: 0,
            bond_radio: 0,
            is_borrowed: false,
            always_advertising: false,
            last_handle: 0,
            ticks: 0,
            on_tick: None,
            on_write: None,
        }
    }

    pub fn service_data(mut self, uuid: Uuid, data: &[u8]) -> Self {
        self.sighting.advertisement.service_data.insert(uuid, data.into());
        self
    }

    /// Adds a service, which gets the characteristics that follow.
    pub fn service(mut self, uuid: Uuid) -> Self {
        let handle = self.next_handle();
        self.table.services.push(Service { uuid, handle, characteristics: Vec::new() });
        self
    }

    pub fn advertised_service(mut self, uuid: Uuid) -> Self {
        self.sighting.advertisement.service_uuids.push(uuid);
        self.service(uuid)
    }

    /// Adds a characteristic to the last service. `properties` are bits of [`Properties`].
    pub fn characteristic(mut self, uuid: Uuid, properties: u8, value: &[u8]) -> Self {
        let handle = self.next_handle();
        self.values.insert(handle, value.into());
        if let Some(service) = self.table.services.last_mut() {
            service.add_characteristic(uuid, handle, Properties(properties));
        }
        self
    }

    /// Adds a descriptor to the last characteristic.
    pub fn descriptor(mut self, uuid: Uuid, value: &[u8]) -> Self {
        let handle = self.next_handle();
        self.values.insert(handle, value.into());
        if let Some(characteristic) = self.table.services.last_mut().and_then(|last| last.characteristics.last_mut()) {
            characteristic.descriptors.push(Descriptor { uuid, handle });
        }
        self
    }

    /// Makes a read of the last attribute hang, as it does in BlueZ until someone approves a pairing.
    pub fn protected(mut self) -> Self {
        self.protected.insert(self.last_handle);
        self
    }

    pub fn advertising_while_connected(self) -> Self {
        Self { always_advertising: true, ..self }
    }

    /// Runs `action` before each advertisement, with the number of seconds so far.
    pub fn each_second(self, action: impl Fn(&mut Self, u64) + Send + Sync + 'static) -> Self {
        Self { on_tick: Some(Arc::new(action)), ..self }
    }

    /// Has `action` handle writes. Without one, a write sets the value.
    pub fn on_write(
        self,
        action: impl Fn(&mut Self, Uuid, &[u8]) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self { on_write: Some(Arc::new(action)), ..self }
    }

    pub fn address(&self) -> Address {
        self.sighting.address
    }

    /// Sets every characteristic with that UUID, and notifies a subscriber.
    pub fn set(&mut self, uuid: Uuid, value: &[u8]) {
        let matching = self.table.characteristics().filter(|characteristic| characteristic.uuid == uuid);
        let handles: Vec<_> = matching.map(|characteristic| characteristic.handle).collect();
        for handle in handles {
            self.store(handle, value);
        }
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn is_notifying(&self) -> bool {
        !self.notifying.is_empty()
    }

    pub fn drop_link(&mut self) {
        self.link = None;
        self.notifying.clear();
    }

    /// Lets a second pass, and returns the advertisement that it then sends, if any.
    pub(super) fn tick(&mut self) -> Option<Sighting> {
        if let Some(action) = self.on_tick.clone() {
            action(self, self.ticks);
        }
        self.ticks += 1;
        if self.fault == Some(Fault::Away) || (self.is_connected() && !self.always_advertising) {
            return None;
        }
        Some(self.sighting.clone())
    }

    /// Accepts a link through that radio, and returns its number and the table. Returns `None` if the attempt goes
    /// unanswered, as it does while the peripheral has a link through another radio.
    pub(super) fn accept(&mut self, radio: usize, notify: broadcast::Sender<Notification>) -> Option<(usize, Table)> {
        let is_taken = self.is_connected() && self.link_radio != radio;
        if self.table.services.is_empty() || self.fault == Some(Fault::Away) || is_taken {
            return None;
        }
        self.links += 1;
        self.is_borrowed = self.is_connected();
        self.link = Some(notify);
        self.link_radio = radio;
        Some((self.links, self.table.clone()))
    }

    pub(super) fn is_connected_to(&self, radio: usize) -> bool {
        self.is_connected() && self.link_radio == radio
    }

    pub(super) fn is_paired_with(&self, radio: usize) -> bool {
        self.paired && self.bond_radio == radio
    }

    /// Returns true if the link with that number still stands.
    pub(super) fn has_link(&self, number: usize) -> bool {
        self.is_connected() && self.links == number
    }

    /// Returns the answer to a read, or `None` if it withholds one.
    pub(super) fn read(&self, handle: Handle) -> Option<Result<Vec<u8>, Error>> {
        let characteristic = self.table.characteristics().find(|characteristic| characteristic.handle == handle);
        if characteristic.is_some_and(|characteristic| !characteristic.properties.readable()) {
            return Some(Err(not_permitted()));
        }
        if self.protected.contains(&handle) && !self.is_paired_with(self.link_radio) {
            return None;
        }
        Some(self.values.get(&handle).cloned().ok_or_else(|| Error::no_handle(handle)))
    }

    pub(super) fn write(&mut self, handle: Handle, value: &[u8]) -> Result<(), Error> {
        let uuid = match self.descriptor_uuid(handle) {
            Some(uuid) => uuid,
            None => self.check_characteristic(handle, Properties::writable)?,
        };
        self.writes.push((uuid, value.into()));
        match self.on_write.clone() {
            Some(action) => action(self, uuid, value)?,
            None => self.store(handle, value),
        }
        if self.fault == Some(Fault::DropAfterWrite) {
            self.fault = None;
            self.drop_link();
            return Err(Error::Lost);
        }
        Ok(())
    }

    pub(super) fn set_notifying(&mut self, handle: Handle, on: bool) -> Result<(), Error> {
        self.check_characteristic(handle, Properties::subscribable)?;
        if on {
            self.notifying.insert(handle);
        } else {
            self.notifying.remove(&handle);
        }
        Ok(())
    }

    fn descriptor_uuid(&self, handle: Handle) -> Option<Uuid> {
        let mut descriptors = self.table.characteristics().flat_map(|characteristic| &characteristic.descriptors);
        descriptors.find(|descriptor| descriptor.handle == handle).map(|descriptor| descriptor.uuid)
    }

    /// Returns the UUID of the characteristic with that handle, if its properties allow the request.
    fn check_characteristic(&self, handle: Handle, allows: fn(Properties) -> bool) -> Result<Uuid, Error> {
        match self.table.characteristics().find(|characteristic| characteristic.handle == handle) {
            Some(characteristic) if allows(characteristic.properties) => Ok(characteristic.uuid),
            _ => Err(not_permitted()),
        }
    }

    /// Sets a value, and notifies a subscriber.
    fn store(&mut self, handle: Handle, value: &[u8]) {
        self.values.insert(handle, value.into());
        if let Some(link) = &self.link
            && self.notifying.contains(&handle)
            && self.fault != Some(Fault::Mute)
        {
            _ = link.send(Notification { handle, value: value.into() });
        }
    }

    fn next_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}

fn not_permitted() -> Error {
    Error::Refused("not permitted".into())
}
