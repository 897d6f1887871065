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

use super::{Attribute, Capture, Note, Shown, canonical, files::flawed, numbered};
use crate::{
    meaning::Meaning,
    problem::{Problem, Reason},
    results::{Data, property_names},
};

/// A characteristic's name here is its whole UUID, with `#1`, `#2` and so on where the table repeats that.
pub struct Recording {
    /// Its notifications are in order of time.
    pub capture: Capture,
    /// In order of handles, as a radio gives it. Empty if none was captured.
    pub table: Table,
    /// How many times faster than it happened; 0 is at once.
    pub speed: f64,
    /// The characteristics in the file's order, each with its name.
    pub(super) listed: Vec<(String, Characteristic)>,
    pub(super) properties: HashMap<String, Properties>,
    /// Each outcome that was recorded, where a notification shows success.
    subscriptions: HashMap<String, Option<Problem>>,
    /// Places in the capture's reads.
    reads: BTreeMap<String, usize>,
    descriptors: Values,
    meanings: HashMap<String, Meaning>,
}

type Values = HashMap<Handle, Vec<u8>>;

impl Recording {
    pub fn load(path: &Path, speed: f64) -> Result<Self, Problem> {
        if !(0.0..f64::INFINITY).contains(&speed) {
            return Err(Problem::config("The speed must be a number, 0 or more."));
        }
        Self::new(Capture::load(path)?, speed).map_err(|message| flawed("capture", path, (None, message)))
    }

    pub(super) fn new(mut capture: Capture, speed: f64) -> Result<Self, String> {
        capture.notifications.sort_by_key(|note| note.at);
        let (services, descriptors) = build_services(capture.services.as_deref().unwrap_or_default())?;
        let mut table = Table { services };
        let in_file: Vec<_> = table.characteristics().cloned().collect();
        table.services.sort_by_key(|service| service.handle);
        table.services.iter_mut().for_each(|service| service.characteristics.sort_by_key(|it| it.handle));
        let uuids: Vec<_> = table.characteristics().map(|it| it.uuid.to_string()).collect();
        let handles = table.characteristics().map(|it| it.handle);
        let mut names: HashMap<_, _> = handles.zip(numbered(uuids.iter().map(|uuid| &**uuid))).collect();
        let listed: Vec<_> = in_file.into_iter().filter_map(|it| Some((names.remove(&it.handle)?, it))).collect();

        let heard: HashSet<&str> = capture.notifications.iter().map(|note| &*note.characteristic).collect();
        let mut subscriptions: HashMap<_, _> = heard.into_iter().map(|name| (name.to_owned(), None)).collect();
        for incident in capture.errors.iter().rev().filter(|incident| incident.operation == "subscribe") {
            let detail = incident.error.to_fields()["details"]["characteristic"].as_str().map(canonical);
            subscriptions.extend(incident.characteristic.clone().or(detail).zip(Some(Some(incident.error.clone()))));
        }
        let summed = capture.subscriptions.iter();
        subscriptions.extend(summed.map(|it| (it.characteristic.clone(), it.error.clone().filter(|_| !it.ok))));
        let reads: BTreeMap<_, _> =
            numbered(capture.reads.iter().map(|it| &*it.characteristic)).into_iter().zip(0..).collect();

        let standard = |name: &String| Some((name.clone(), Meaning::Gatt(parse_uuid(name.split('#').next()?)?, None)));
        let described = |(name, it): &(String, Characteristic)| {
            let format = PresentationFormat::parse(descriptors.get(&it.descriptor(PRESENTATION_FORMAT)?.handle)?);
            Some((name.clone(), Meaning::Gatt(it.uuid, format.ok())))
        };
        let meanings = subscriptions.keys().chain(reads.keys()).filter_map(standard);
        let meanings = meanings.chain(listed.iter().filter_map(described)).collect();
        let properties = listed.iter().map(|(name, it)| (name.clone(), it.properties)).collect();
        Ok(Self { capture, table, speed, listed, properties, subscriptions, reads, descriptors, meanings })
    }

    /// The refusal of every write.
    pub fn read_only() -> Problem {
        Problem::denied("This is a replay of a capture, so nothing can be written or paired.")
    }

    pub fn services(&self) -> Result<&[Attribute], Problem> {
        self.capture.services.as_deref().ok_or_else(|| self.miss("its GATT table"))
    }

    /// The name of what the selector means. Where it fits several, it is refused.
    pub fn name(&self, selector: &Selector) -> Result<String, Problem> {
        let number = selector.instance.map(|number| format!("#{number}")).unwrap_or_default();
        let is_listed = self.listed.iter().any(|(_, it)| it.uuid == selector.uuid);
        match self.table.find(selector) {
            Ok(found) => Ok(self.name_at(found.handle).unwrap_or_default().to_owned()),
            Err(error) if is_listed => Err(Problem::mistake(error)),
            Err(_) => Ok(format!("{}{number}", selector.uuid)),
        }
    }

    pub fn name_at(&self, handle: Handle) -> Option<&str> {
        self.listed.iter().find(|(_, it)| it.handle == handle).map(|(name, _)| &**name)
    }

    /// The value that was read, or the failure that was recorded.
    pub fn read(&self, name: &str) -> Result<&[u8], Problem> {
        let place = self.reads.get(name).ok_or_else(|| {
            let available: Vec<_> = self.reads.keys().cloned().collect();
            self.miss(&format!("a read of {name}")).with("characteristic", name).with("available", available)
        })?;
        self.capture.reads[*place].outcome.as_deref().map_err(Problem::clone)
    }

    /// A characteristic's value or a descriptor's.
    pub fn read_at(&self, handle: Handle) -> Result<&[u8], Problem> {
        match self.name_at(handle) {
            Some(name) => self.read(name),
            None => {
                self.descriptors.get(&handle).map(Vec::as_slice).ok_or_else(|| self.miss("that descriptor's value"))
            }
        }
    }

    pub fn may_subscribe(&self, name: &str) -> Result<(), Problem> {
        match self.subscriptions.get(name) {
            Some(Some(problem)) => Err(problem.clone()),
            Some(None) => self.check_notifies(name),
            None => self
                .check_notifies(name)
                .and_then(|()| Err(self.miss(&format!("a subscription to {name}")).with("characteristic", name))),
        }
    }

    /// Those that came within `duration` of the capture's first notification.
    pub fn notifications(&self, names: &[&str], duration: Duration) -> impl Iterator<Item = Shown<'_>> {
        let wanted: HashMap<_, _> = names.iter().map(|name| (*name, self.meanings.get(*name))).collect();
        let early = self.capture.notifications.iter().take_while(move |note| self.offset(note) <= duration);
        early.filter_map(move |note| {
            let meaning = wanted.get(&*note.characteristic)?;
            Some(Shown { note, meaning: *meaning })
        })
    }

    /// How long after subscribing it is to come, unless everything comes at once.
    pub fn due(&self, note: &Note) -> Option<Duration> {
        self.scaled(self.offset(note))
    }

    pub(crate) fn scaled(&self, time: Duration) -> Option<Duration> {
        // A clock cannot be set further ahead than some decades.
        const YEAR: f64 = 365.0 * 86_400.0;
        (self.speed > 0.0).then(|| Duration::from_secs_f64((time.as_secs_f64() / self.speed).min(YEAR)))
    }

    /// Returns the value that was read, with its meaning.
    pub(super) fn data(&self, name: &str) -> Result<Data, Problem> {
        let bytes = self.read(name)?;
        let decoded = self.meanings.get(name).and_then(|meaning| meaning.decode(bytes));
        Ok(Data { bytes: bytes.to_vec(), decoded })
    }

    pub(super) fn check_notifies(&self, name: &str) -> Result<(), Problem> {
        match self.properties.get(name).filter(|properties| !properties.subscribable()) {
            Some(properties) => Err(Problem::config(format!("Characteristic {name} neither notifies nor indicates."))
                .with("characteristic", name)
                .with("properties", property_names(*properties))),
            None => Ok(()),
        }
    }

    fn offset(&self, note: &Note) -> Duration {
        self.capture
            .notifications
            .first()
            .map_or(Duration::ZERO, |first| note.at.duration_since(first.at).unsigned_abs())
    }

    fn miss(&self, what: &str) -> Problem {
        Problem::new(Reason::ReplayMiss, format!("The capture did not record {what}."))
            .with("evidence", self.capture.path.to_string_lossy())
    }
}

/// The services in the file's order, and the values of descriptors. Handles are the file's, if they are usable.
fn build_services(services: &[Attribute]) -> Result<(Vec<Service>, Values), String> {
    let characteristics = || services.iter().flat_map(|service| &service.characteristics);
    let all = || services.iter().chain(characteristics()).chain(characteristics().flat_map(|it| &it.descriptors));
    let own = |it: &Attribute| Handle::try_from(it.handle?).ok();
    let are_usable = all().filter_map(own).collect::<HashSet<_>>().len() == all().count();
    let mut made_up = 1..=Handle::MAX;
    let mut identify = |it: &Attribute| {
        let handle = if are_usable { own(it) } else { made_up.next() };
        Ok::<_, String>((read_uuid(&it.uuid)?, handle.ok_or("its GATT table is larger than any can be")?))
    };
    let (mut built, mut values) = (Vec::new(), HashMap::new());
    for service in services {
        let (uuid, handle) = identify(service)?;
        let mut characteristics = Vec::new();
        for it in &service.characteristics {
            let properties = Properties::from_names(&it.properties);
            let (service, (uuid, handle), mut descriptors) = (uuid, identify(it)?, Vec::new());
            for descriptor in &it.descriptors {
                let (uuid, handle) = identify(descriptor)?;
                values.extend(descriptor.value.clone().map(|value| (handle, value)));
                descriptors.push(Descriptor { uuid, handle });
            }
            characteristics.push(Characteristic { service, uuid, handle, properties, descriptors });
        }
        built.push(Service { uuid, handle, characteristics });
    }
    Ok((built, values))
}
