//! A capture made ready to answer as its peripheral did. The replay radio and `ble replay` both ask it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    time::Duration,
};

use bmahs_ble::radio::{Characteristic, Descriptor, Handle, Properties, Service, Table};
use bmahs_ble_decode::{
    Selector,
    gatt::{PRESENTATION_FORMAT, PresentationFormat},
    parse_uuid, read_uuid,
};

use super::{Attribute, Capture, canonical, files::unusable_file, numbered};
use crate::{
    decode::Decoder,
    problem::{Problem, Reason},
    results::{Data, RecordedNotification, ReplayedNotification, property_names},
};

/// A recording is a capture with the indexes that answer questions about it.
///
/// A characteristic's name here is its whole UUID, with `#1`, `#2` and so on where the table repeats that.
pub struct Recording {
    /// Its notifications are in order of time.
    pub capture: Capture,
    /// It is in order of handles, as a radio gives it. It is empty if none was captured.
    pub table: Table,
    /// It plays this many times faster than it happened; 0 is at once.
    pub speed: f64,
    /// These are the characteristics in the file's order, each with its name.
    pub(super) listed: Vec<(String, Characteristic)>,
    pub(super) properties: HashMap<String, Properties>,
    /// This has the outcome of each subscription that was recorded.
    subscriptions: HashMap<String, Result<(), Problem>>,
    /// This has the index of each of the capture's reads.
    reads: BTreeMap<String, usize>,
    descriptors: Values,
    decoders: HashMap<String, Decoder>,
}

type Values = HashMap<Handle, Vec<u8>>;

impl Recording {
    /// Reads a capture, to be played at `speed`.
    pub fn load(path: &Path, speed: f64) -> Result<Self, Problem> {
        if !(0.0..f64::INFINITY).contains(&speed) {
            return Err(Problem::config("The speed must be a number, 0 or more."));
        }
        Self::new(Capture::load(path)?, speed).map_err(|message| unusable_file("capture", path, (None, message)))
    }

    pub(super) fn new(mut capture: Capture, speed: f64) -> Result<Self, String> {
        capture.notifications.sort_by_key(|notification| notification.at);
        let (services, descriptors) = build_services(capture.services.as_deref().unwrap_or_default())?;
        let mut table = Table { services };
        let in_file_order: Vec<_> = table.characteristics().cloned().collect();
        table.services.sort_by_key(|service| service.handle);
        for service in &mut table.services {
            service.characteristics.sort_by_key(|characteristic| characteristic.handle);
        }
        let listed = with_names(in_file_order, &table);
        let properties = listed.iter().map(|(name, it)| (name.clone(), it.properties)).collect();
        let subscriptions = subscription_outcomes(&capture);
        let read_names = numbered(capture.reads.iter().map(|read| read.characteristic.as_str()));
        let reads: BTreeMap<_, _> = read_names.into_iter().zip(0..).collect();
        let decoders = decoders(subscriptions.keys().chain(reads.keys()), &listed, &descriptors);
        Ok(Self { capture, table, speed, listed, properties, subscriptions, reads, descriptors, decoders })
    }

    /// Returns the refusal of every write.
    pub(crate) fn read_only() -> Problem {
        Problem::denied("This is a replay of a capture, so nothing can be written or paired.")
    }

    pub(crate) fn services(&self) -> Result<&[Attribute], Problem> {
        self.capture.services.as_deref().ok_or_else(|| self.miss("its GATT table"))
    }

    /// Returns the name of what the selector means. A selector that matches several is refused.
    pub(super) fn name(&self, selector: &Selector) -> Result<String, Problem> {
        let number = selector.instance.map(|number| format!("#{number}")).unwrap_or_default();
        let is_listed = self.listed.iter().any(|(_, it)| it.uuid == selector.uuid);
        match self.table.find(selector) {
            Ok(found) => Ok(self.name_at(found.handle).unwrap_or_default().to_owned()),
            Err(error) if is_listed => Err(Problem::invalid(error)),
            Err(_) => Ok(format!("{}{number}", selector.uuid)),
        }
    }

    pub(crate) fn name_at(&self, handle: Handle) -> Option<&str> {
        self.listed.iter().find(|(_, it)| it.handle == handle).map(|(name, _)| name.as_str())
    }

    /// Returns the value that was read, or the failure that was recorded.
    fn read(&self, name: &str) -> Result<&[u8], Problem> {
        let place = self.reads.get(name).ok_or_else(|| {
            let available: Vec<_> = self.reads.keys().cloned().collect();
            self.miss(&format!("a read of {name}")).with("characteristic", name).with("available", available)
        })?;
        self.capture.reads[*place].outcome.as_deref().map_err(Problem::clone)
    }

    /// Returns the value of a characteristic or a descriptor.
    pub fn read_at(&self, handle: Handle) -> Result<&[u8], Problem> {
        match self.name_at(handle) {
            Some(name) => self.read(name),
            None => {
                self.descriptors.get(&handle).map(Vec::as_slice).ok_or_else(|| self.miss("that descriptor's value"))
            }
        }
    }

    /// Returns the value of each notification of a characteristic.
    pub(crate) fn notified_at(&self, handle: Handle) -> impl Iterator<Item = &[u8]> {
        let name = self.name_at(handle);
        let own = self.capture.notifications.iter().filter(move |it| Some(&*it.characteristic) == name);
        own.map(|notification| &*notification.value)
    }

    /// Fails unless a subscription to the characteristic was recorded, and succeeded.
    pub(crate) fn may_subscribe(&self, name: &str) -> Result<(), Problem> {
        if let Some(Err(problem)) = self.subscriptions.get(name) {
            return Err(problem.clone());
        }
        self.check_notifies(name)?;
        if !self.subscriptions.contains_key(name) {
            return Err(self.miss(&format!("a subscription to {name}")).with("characteristic", name));
        }
        Ok(())
    }

    /// Returns the notifications of these characteristics that came within `duration` of the capture's first.
    pub(crate) fn notifications(
        &self,
        names: &[&str],
        duration: Duration,
    ) -> impl Iterator<Item = ReplayedNotification<'_>> {
        let decoders: HashMap<_, _> = names.iter().map(|name| (*name, self.decoders.get(*name))).collect();
        let early = self.capture.notifications.iter().take_while(move |recorded| self.offset(recorded) <= duration);
        early.filter_map(move |recorded| {
            let decoder = *decoders.get(&*recorded.characteristic)?;
            Some(ReplayedNotification { recorded, decoder })
        })
    }

    /// Returns how long after subscribing a notification is to come, unless everything comes at once.
    pub fn due(&self, notification: &RecordedNotification) -> Option<Duration> {
        self.scaled(self.offset(notification))
    }

    /// Returns how long a time takes at the recording's speed, unless everything comes at once.
    pub(crate) fn scaled(&self, time: Duration) -> Option<Duration> {
        // A clock cannot be set further ahead than some decades.
        const YEAR: f64 = 365.0 * 86_400.0;
        (self.speed > 0.0).then(|| Duration::from_secs_f64((time.as_secs_f64() / self.speed).min(YEAR)))
    }

    /// Returns the value that was read, with its readings.
    pub(super) fn data(&self, name: &str) -> Result<Data, Problem> {
        let bytes = self.read(name)?;
        let decoded = self.decoders.get(name).and_then(|decoder| decoder.decode(bytes));
        Ok(Data { bytes: bytes.to_vec(), decoded })
    }

    pub(super) fn check_notifies(&self, name: &str) -> Result<(), Problem> {
        if let Some(properties) = self.properties.get(name)
            && !properties.subscribable()
        {
            let problem = Problem::config(format!("Characteristic {name} neither notifies nor indicates."));
            return Err(problem.with("characteristic", name).with("properties", property_names(*properties)));
        }
        Ok(())
    }

    /// Returns how long after the capture's first notification this one came.
    fn offset(&self, notification: &RecordedNotification) -> Duration {
        match self.capture.notifications.first() {
            Some(first) => notification.at.duration_since(first.at).unsigned_abs(),
            None => Duration::ZERO,
        }
    }

    /// Reports that the capture lacks something.
    fn miss(&self, what: &str) -> Problem {
        Problem::new(Reason::ReplayMiss, format!("The capture did not record {what}."))
            .with("evidence", self.capture.path.to_string_lossy())
    }
}

/// Gives each characteristic its name. Those with one UUID are numbered in the order of `table`.
fn with_names(characteristics: Vec<Characteristic>, table: &Table) -> Vec<(String, Characteristic)> {
    let uuids: Vec<_> = table.characteristics().map(|it| it.uuid.to_string()).collect();
    let handles = table.characteristics().map(|it| it.handle);
    let mut names: HashMap<_, _> = handles.zip(numbered(uuids.iter().map(String::as_str))).collect();
    let mut named = Vec::new();
    for characteristic in characteristics {
        if let Some(name) = names.remove(&characteristic.handle) {
            named.push((name, characteristic));
        }
    }
    named
}

/// A notification shows success. The first error overrides that, and the capture's summary overrides both.
fn subscription_outcomes(capture: &Capture) -> HashMap<String, Result<(), Problem>> {
    let notified: HashSet<&str> = capture.notifications.iter().map(|it| &*it.characteristic).collect();
    let mut outcomes: HashMap<_, _> = notified.into_iter().map(|name| (name.to_owned(), Ok(()))).collect();
    for recorded in capture.errors.iter().rev().filter(|recorded| recorded.operation == "subscribe") {
        let in_details = recorded.error.detail("characteristic").and_then(|name| name.as_str()).map(canonical);
        if let Some(name) = recorded.characteristic.clone().or(in_details) {
            outcomes.insert(name, Err(recorded.error.clone()));
        }
    }
    for subscription in &capture.subscriptions {
        let outcome = match &subscription.error {
            Some(problem) if !subscription.ok => Err(problem.clone()),
            _ => Ok(()),
        };
        outcomes.insert(subscription.characteristic.clone(), outcome);
    }
    outcomes
}

/// Returns the standard decoder for each of `names`, and one by its Presentation Format where that was captured.
fn decoders<'a>(
    names: impl Iterator<Item = &'a String>,
    listed: &[(String, Characteristic)],
    descriptors: &Values,
) -> HashMap<String, Decoder> {
    let mut decoders = HashMap::new();
    for name in names {
        if let Some(uuid) = name.split('#').next().and_then(parse_uuid) {
            decoders.insert(name.clone(), Decoder::Gatt(uuid, None));
        }
    }
    for (name, characteristic) in listed {
        if let Some(descriptor) = characteristic.descriptor(PRESENTATION_FORMAT)
            && let Some(value) = descriptors.get(&descriptor.handle)
        {
            decoders.insert(name.clone(), Decoder::Gatt(characteristic.uuid, PresentationFormat::parse(value).ok()));
        }
    }
    decoders
}

/// Returns the services in the file's order, and the values of descriptors. Handles are the file's, if they are usable.
fn build_services(attributes: &[Attribute]) -> Result<(Vec<Service>, Values), String> {
    let keeps_handles = has_usable_handles(attributes);
    let mut new_handles = 1..=Handle::MAX;
    let mut identify = |attribute: &Attribute| {
        let handle = if keeps_handles { recorded_handle(attribute) } else { new_handles.next() };
        Ok::<_, String>((read_uuid(&attribute.uuid)?, handle.ok_or("its GATT table is larger than any can be")?))
    };
    let mut services = Vec::new();
    let mut values = HashMap::new();
    for service in attributes {
        let (service_uuid, service_handle) = identify(service)?;
        let mut characteristics = Vec::new();
        for characteristic in &service.characteristics {
            let (uuid, handle) = identify(characteristic)?;
            let mut descriptors = Vec::new();
            for descriptor in &characteristic.descriptors {
                let (uuid, handle) = identify(descriptor)?;
                if let Some(value) = &descriptor.value {
                    values.insert(handle, value.clone());
                }
                descriptors.push(Descriptor { uuid, handle });
            }
            let properties = Properties::from_names(&characteristic.properties);
            characteristics.push(Characteristic { service: service_uuid, uuid, handle, properties, descriptors });
        }
        services.push(Service { uuid: service_uuid, handle: service_handle, characteristics });
    }
    Ok((services, values))
}

/// Returns true if every attribute has a handle that no other has.
fn has_usable_handles(services: &[Attribute]) -> bool {
    let characteristics = services.iter().flat_map(|service| &service.characteristics);
    let descriptors = characteristics.clone().flat_map(|characteristic| &characteristic.descriptors);
    let mut seen = HashSet::new();
    let mut all = services.iter().chain(characteristics).chain(descriptors);
    all.all(|attribute| recorded_handle(attribute).is_some_and(|handle| seen.insert(handle)))
}

fn recorded_handle(attribute: &Attribute) -> Option<Handle> {
    Handle::try_from(attribute.handle?).ok()
}
