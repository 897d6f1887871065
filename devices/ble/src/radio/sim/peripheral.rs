use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bmahs_ble_decode::{Address, Advertisement};
use tokio::sync::broadcast;
use uuid::Uuid;

use crate::radio::{
    Characteristic, Descriptor, Error, Handle, Notification, Passkey, Properties, Service, Sighting, Table,
};

type OnTick = Arc<dyn Fn(&mut Peripheral, u64) + Send + Sync>;
type OnWrite = Arc<dyn Fn(&mut Peripheral, Uuid, &[u8]) -> Result<(), Error> + Send + Sync>;

/// A simulated peripheral. It advertises once a second unless it is connected, and accepts a link if it has services.
pub struct Peripheral {
    pub sighting: Sighting,
    pub fault: Option<Fault>,
    /// Links made to it so far.
    pub links: usize,
    /// Every write that reached it.
    pub writes: Vec<(Uuid, Vec<u8>)>,
    pub paired: bool,
    /// What it wants when it pairs.
    pub passkey: Option<Passkey>,
    /// The id of another process that is using it.
    pub claimed_by: Option<u32>,
    /// Another process is waiting to use it.
    pub wanted_elsewhere: bool,
    table: Table,
    values: HashMap<Handle, Vec<u8>>,
    protected: HashSet<Handle>,
    notifying: HashSet<Handle>,
    link: Option<broadcast::Sender<Notification>>,
    /// The link was there before its present user came.
    pub(super) is_borrowed: bool,
    always_advertising: bool,
    last_handle: Handle,
    ticks: u64,
    on_tick: Option<OnTick>,
    on_write: Option<OnWrite>,
}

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
    /// An empty `name` is none.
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

    /// `properties` are bits of [`Properties`].
    pub fn characteristic(mut self, uuid: Uuid, properties: u8, value: &[u8]) -> Self {
        let (handle, properties) = (self.next_handle(), Properties(properties));
        self.values.insert(handle, value.into());
        if let Some(service) = self.table.services.last_mut() {
            let descriptors = Vec::new();
            service.characteristics.push(Characteristic {
                service: service.uuid,
                uuid,
                handle,
                properties,
                descriptors,
            });
        }
        self
    }

    /// Describes the characteristic before it.
    pub fn descriptor(mut self, uuid: Uuid, value: &[u8]) -> Self {
        let handle = self.next_handle();
        self.values.insert(handle, value.into());
        if let Some(characteristic) = self.table.services.last_mut().and_then(|last| last.characteristics.last_mut()) {
            characteristic.descriptors.push(Descriptor { uuid, handle });
        }
        self
    }

    /// Reading the attribute before it hangs, as it does in BlueZ until someone approves a pairing.
    pub fn protected(mut self) -> Self {
        self.protected.insert(self.last_handle);
        self
    }

    pub fn advertising_while_connected(self) -> Self {
        Self { always_advertising: true, ..self }
    }

    /// Runs before each advertisement, with the number of seconds so far.
    pub fn each_second(self, action: impl Fn(&mut Self, u64) + Send + Sync + 'static) -> Self {
        Self { on_tick: Some(Arc::new(action)), ..self }
    }

    /// Handles writes. Without it, a write sets the value.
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
        let handles: Vec<_> = self.table.characteristics().filter(|c| c.uuid == uuid).map(|c| c.handle).collect();
        handles.into_iter().for_each(|handle| self.store(handle, value));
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

    pub(super) fn tick(&mut self) -> Option<Sighting> {
        if let Some(action) = self.on_tick.clone() {
            action(self, self.ticks);
        }
        self.ticks += 1;
        ((self.link.is_none() || self.always_advertising) && self.fault != Some(Fault::Away))
            .then(|| Sighting { connected: self.link.is_some(), ..self.sighting.clone() })
    }

    /// The link's number and the table, or none if the attempt goes unanswered.
    pub(super) fn accept(&mut self, notify: broadcast::Sender<Notification>) -> Option<(usize, Table)> {
        if self.table.services.is_empty() || self.fault == Some(Fault::Away) {
            return None;
        }
        self.links += 1;
        self.is_borrowed = self.link.replace(notify).is_some();
        Some((self.links, self.table.clone()))
    }

    pub(super) fn has_link(&self, number: usize) -> bool {
        self.link.is_some() && self.links == number
    }

    pub(super) fn read(&self, handle: Handle) -> Option<Result<Vec<u8>, Error>> {
        if self.table.characteristics().any(|it| it.handle == handle && !it.properties.readable()) {
            return Some(Err(Error::Refused("not permitted".into())));
        }
        let value = self.values.get(&handle).cloned().ok_or_else(|| Error::no_handle(handle));
        (self.paired || !self.protected.contains(&handle)).then_some(value)
    }

    pub(super) fn write(&mut self, handle: Handle, value: &[u8]) -> Result<(), Error> {
        let descriptor = self.table.characteristics().flat_map(|c| &c.descriptors).find(|it| it.handle == handle);
        let uuid = descriptor.map_or_else(|| self.capable(handle, Properties::writable), |it| Ok(it.uuid))?;
        self.writes.push((uuid, value.into()));
        match self.on_write.clone() {
            Some(action) => action(self, uuid, value)?,
            None => self.store(handle, value),
        }
        if self.fault.take_if(|fault| *fault == Fault::DropAfterWrite).is_some() {
            self.drop_link();
            return Err(Error::Lost);
        }
        Ok(())
    }

    pub(super) fn set_notifying(&mut self, handle: Handle, on: bool) -> Result<(), Error> {
        self.capable(handle, Properties::subscribable)?;
        _ = if on { self.notifying.insert(handle) } else { self.notifying.remove(&handle) };
        Ok(())
    }

    fn capable(&self, handle: Handle, able: fn(Properties) -> bool) -> Result<Uuid, Error> {
        let found = self.table.characteristics().find(|c| c.handle == handle && able(c.properties));
        found.map(|characteristic| characteristic.uuid).ok_or_else(|| Error::Refused("not permitted".into()))
    }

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
