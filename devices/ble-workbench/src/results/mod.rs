//! What the workbench finds out, from a live peripheral or from a capture. The module `blea` writes these as JSON.

mod workflow;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bmahs_ble::radio::{Characteristic, Handle, Properties, Sighting, Table};
use bmahs_ble_decode::{Decoded, Selector, gatt};
use jiff::Timestamp;
use uuid::Uuid;

pub use workflow::WorkflowRun;
pub(crate) use workflow::{Output, StepOutcome, StepResult, step_label};

use crate::{decode::Decoder, problem::Problem};

/// This is the result of an operation on one peripheral that came to its end. `T` is what it found.
pub struct Finished<T> {
    pub device: Advertiser,
    pub body: T,
    /// Each connection and request was allowed this long.
    pub timeout: Duration,
    pub took: Duration,
    /// The caller's link had fallen, and a new one was made.
    pub reconnected: bool,
}

/// This is a peripheral as it advertises itself. Identifiers and UUIDs are text, since a capture may spell them freely.
pub struct Advertiser {
    pub identifier: String,
    pub name: Option<String>,
    pub local_name: Option<String>,
    pub rssi: Option<i16>,
    pub tx_power: Option<i16>,
    pub service_uuids: Vec<String>,
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
    pub service_data: BTreeMap<String, Vec<u8>>,
}

pub struct Inspection {
    pub table: Outline,
    /// A capture has none.
    pub mtu: Option<Mtu>,
}

/// This says how much a link carries at once, where the system tells.
pub struct Mtu {
    pub mtu: Option<u16>,
    pub longest_command: Option<usize>,
}

/// An outline is a GATT table with the names of its attributes.
pub struct Outline {
    pub totals: Totals,
    pub services: Vec<ServiceOutline>,
}

pub struct ServiceOutline {
    pub attribute: Attribute,
    pub characteristics: Vec<CharacteristicOutline>,
}

pub struct CharacteristicOutline {
    pub attribute: Attribute,
    /// They are in alphabetical order.
    pub properties: Vec<String>,
    pub descriptors: Vec<DescriptorOutline>,
    /// It is given only if the UUID alone does not select the characteristic.
    pub selector: Option<Selector>,
}

pub struct DescriptorOutline {
    pub attribute: Attribute,
    /// It is read only for a new capture.
    pub value: Option<Vec<u8>>,
}

pub struct Attribute {
    pub uuid: Uuid,
    pub handle: Option<i64>,
    pub description: Option<String>,
}

/// These count a GATT table's services and characteristics, and how many of the latter allow each use.
#[derive(Clone, Copy)]
pub struct Totals {
    pub services: usize,
    pub characteristics: usize,
    pub readable: usize,
    pub writable: usize,
    pub subscribable: usize,
}

/// A label says which characteristic an item of a list is about.
#[derive(Clone)]
pub struct Label {
    pub characteristic: String,
    /// It is given only if `characteristic` alone does not select one.
    pub selector: Option<Selector>,
}

/// These are bytes that a peripheral gave, with their readings where the layout is known.
pub struct Data {
    pub bytes: Vec<u8>,
    pub decoded: Option<Decoded>,
}

pub struct Read {
    pub characteristic: String,
    pub descriptor: Option<Uuid>,
    pub data: Data,
}

/// A probe is one page of the reads of every readable characteristic.
pub struct Probe {
    pub totals: Totals,
    pub offset: usize,
    pub limit: usize,
    pub reads: Vec<(Label, Result<Data, Problem>)>,
    pub table: Option<Outline>,
}

pub struct Written {
    pub characteristic: Uuid,
    pub descriptor: Option<Uuid>,
    pub bytes: Vec<u8>,
    /// The peripheral confirmed the write.
    pub response: bool,
    /// The write stands even if this failed.
    pub read_back: Option<Result<Data, Problem>>,
}

/// This is the start of a subscription to one characteristic.
pub struct Subscribed {
    pub characteristic: String,
}

/// An observation is the start of subscriptions to several characteristics.
pub struct Observation {
    pub totals: Totals,
    /// The caller named none, so all that notify were taken.
    pub is_auto: bool,
    /// This many of the subscriptions were worth trying.
    pub selected: usize,
    pub subscriptions: Vec<(Label, Result<(), Problem>)>,
}

/// An exchange is a write whose replies are being listened for.
pub struct Exchange {
    pub written: Written,
    pub notify_characteristic: Uuid,
}

pub struct Notification {
    pub at: Timestamp,
    pub label: Label,
    pub data: Data,
}

/// This is a notification in a capture.
#[derive(Debug)]
pub struct RecordedNotification {
    pub at: Timestamp,
    /// This is `at` as the file spells it.
    pub timestamp: Box<str>,
    pub characteristic: Arc<str>,
    pub value: Box<[u8]>,
}

/// A replay gives this notification. It stays in the capture and is decoded late, since there may be a million.
#[derive(Clone, Copy)]
pub struct ReplayedNotification<'a> {
    pub recorded: &'a RecordedNotification,
    pub(crate) decoder: Option<&'a Decoder>,
}

/// An ending says how the subscriptions of one call ended.
#[derive(Clone)]
pub struct Ending {
    pub cleanup: Cleanup,
    /// This many notifications came faster than they were taken.
    pub dropped: u64,
    pub cut_short: Option<Problem>,
}

#[derive(Clone)]
pub struct Cleanup {
    pub started: usize,
    /// There is one for each subscription that could not be stopped.
    pub errors: Vec<Problem>,
}

/// This is all that came of listening for a time.
pub struct Collected<T> {
    pub start: Finished<T>,
    /// The caller asked to listen for this long.
    pub duration: Duration,
    pub notifications: Vec<Notification>,
    pub ending: Ending,
}

pub struct Pairing {
    /// It is false for unpairing.
    pub is_pair: bool,
    pub changed: bool,
    /// The search for the peripheral was allowed this long.
    pub search_timeout: Duration,
}

/// Returns the names of the properties, in alphabetical order.
pub fn property_names(properties: Properties) -> Vec<&'static str> {
    let mut names = Vec::new();
    for (bit, name) in Properties::NAMES.into_iter().enumerate() {
        if properties.any(1 << bit) {
            names.push(name);
        }
    }
    names.sort_unstable();
    names
}

impl ReplayedNotification<'_> {
    pub(crate) fn decoded(&self) -> Option<Decoded> {
        self.decoder?.decode(&self.recorded.value)
    }
}

impl From<&Sighting> for Advertiser {
    fn from(sighting: &Sighting) -> Self {
        let advertisement = &sighting.advertisement;
        let name = if sighting.name().is_empty() { None } else { Some(sighting.name().to_owned()) };
        let mut service_uuids: Vec<_> = advertisement.service_uuids.iter().map(Uuid::to_string).collect();
        service_uuids.sort();
        let service_data = advertisement.service_data.iter().map(|(uuid, data)| (uuid.to_string(), data.clone()));
        Self {
            identifier: sighting.address.to_string(),
            name: name.clone(),
            local_name: name,
            rssi: sighting.rssi,
            tx_power: sighting.tx_power,
            service_uuids,
            manufacturer_data: advertisement.manufacturer_data.clone(),
            service_data: service_data.collect(),
        }
    }
}

impl From<&Table> for Outline {
    fn from(table: &Table) -> Self {
        let mut services = Vec::new();
        for service in &table.services {
            let characteristics = service.characteristics.iter().map(|it| CharacteristicOutline::new(table, it));
            services.push(ServiceOutline {
                attribute: Attribute::new(service.uuid, service.handle),
                characteristics: characteristics.collect(),
            });
        }
        Self { totals: table.into(), services }
    }
}

impl CharacteristicOutline {
    fn new(table: &Table, characteristic: &Characteristic) -> Self {
        let mut descriptors = Vec::new();
        for descriptor in &characteristic.descriptors {
            let attribute = Attribute::new(descriptor.uuid, descriptor.handle);
            descriptors.push(DescriptorOutline { attribute, value: None });
        }
        Self {
            attribute: Attribute::new(characteristic.uuid, characteristic.handle),
            properties: property_names(characteristic.properties).into_iter().map(String::from).collect(),
            descriptors,
            selector: Label::from(table.selector(characteristic)).selector,
        }
    }
}

impl Attribute {
    fn new(uuid: Uuid, handle: Handle) -> Self {
        let mut attribute = Self { uuid, handle: Some(handle.into()), description: None };
        if attribute.is_standard() {
            attribute.description = gatt::name(uuid).map(String::from);
        }
        attribute
    }

    /// Returns true if its UUID is built on the Bluetooth base UUID.
    pub fn is_standard(&self) -> bool {
        self.uuid.to_string().ends_with("-0000-1000-8000-00805f9b34fb")
    }
}

impl From<&Table> for Totals {
    fn from(table: &Table) -> Self {
        let count = |allows: fn(Properties) -> bool| table.characteristics().filter(|it| allows(it.properties)).count();
        Self {
            services: table.services.len(),
            characteristics: table.characteristics().count(),
            readable: count(Properties::readable),
            writable: count(Properties::writable),
            subscribable: count(Properties::subscribable),
        }
    }
}

impl Label {
    /// Makes the label for a name in a capture, which has any `#2` in it.
    pub fn named(name: &str) -> Self {
        Self { characteristic: name.to_owned(), selector: None }
    }

    /// Returns its name in a capture. BLEA cannot replay two reads of one UUID, and takes `UUID#2` for another.
    pub fn name(&self) -> String {
        match self.selector.and_then(|selector| selector.instance) {
            Some(number) => format!("{}#{number}", self.characteristic),
            None => self.characteristic.clone(),
        }
    }
}

impl From<Selector> for Label {
    fn from(selector: Selector) -> Self {
        Self { characteristic: selector.uuid.to_string(), selector: selector.instance.is_some().then_some(selector) }
    }
}
