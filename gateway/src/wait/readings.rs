//! What the store of values says of a wait's reading: that it is past its threshold already, or that the devices have
//! no such reading, so that the wait could only ever end with "nothing happened".

use std::{collections::BTreeSet, time::Duration};

use bmahs_protocol::{DeviceId, Failure, Fields, Hello, Kind, fields};
use bmahs_source::clock::Time;
use serde_json::Value;

use super::{EventFilter, Threshold, filter::VALUE_KEYS};
use crate::{
    journal::Happening,
    look::{self, Look, ReadCost},
    registry::{Entry, Registry},
    session::Session,
    text,
    values::{READ_ACTIONS, StoredValue},
};

const MAX_CANDIDATES: usize = 24;
/// A wait that names no device tells of this many at most whose readings are past its threshold.
pub(super) const MAX_FROM_STORE: usize = 50;
/// A value that has to be read is current for this long.
pub(super) const MAX_AGE: Duration = Duration::from_secs(5);

/// Returns an event for each device whose current value is past the threshold. Devices that were named are read first.
pub(super) async fn already_met(session: &Session, filter: &EventFilter, devices: &[DeviceId]) -> Vec<Fields> {
    let Some(threshold) = filter.threshold_for_values() else { return Vec::new() };
    Look::new(session, MAX_AGE).refresh(devices).await;
    if !threshold.has_bound() {
        return Vec::new();
    }

    let registry = session.registry();
    let mut entries: Vec<_> = match devices {
        [] => registry.visible().collect(),
        named => named.iter().filter_map(|id| registry.get(id)).collect(),
    };
    entries.retain(|entry| filter.types.admits(&entry.identity().kind));
    let events = entries.into_iter().filter_map(|entry| event_if_met(session, entry, threshold));
    events.take(MAX_FROM_STORE).collect()
}

fn event_if_met(session: &Session, entry: &Entry, threshold: &Threshold) -> Option<Fields> {
    let now = Time::now();
    let store = &session.gateway.directory.values;
    let stored = store.with(entry.id(), |values| values.fresh(&threshold.reading, MAX_AGE, now).cloned())?;
    if !threshold.admits(stored.value.as_number()) {
        return None;
    }
    let mut event = reading_event(session, entry, &stored)?;
    event.insert("already".into(), true.into());
    Some(event)
}

/// Returns a stored value as the event that its device might have sent, unless the owner may not see it.
pub(super) fn reading_event(session: &Session, entry: &Entry, stored: &StoredValue) -> Option<Fields> {
    if !look::may_see_values(session, entry) {
        return None;
    }
    let now = Time::now();
    let mut reading = fields! { "value": stored.value.to_json(), "age_s": stored.measured.age(now).as_secs() };
    if !stored.unit().is_empty() {
        reading.insert("unit".into(), stored.unit().into());
    }
    let mut readings = Fields::from_iter([(stored.name().to_owned(), reading.into())]);
    entry.secrets().hide(&mut readings);
    let event = Happening::Readings.name();
    Some(fields! { "event": event, "device": entry.id(), "time": now.to_local_string(), "readings": readings })
}

/// Fails if the wanted reading is known to be one that none of `devices` reports. In doubt it lets the wait begin.
pub(super) fn check_reading(session: &Session, filter: &EventFilter, devices: &[DeviceId]) -> Result<(), Failure> {
    let Some(threshold) = &filter.threshold else { return Ok(()) };
    if devices.is_empty() {
        return Ok(());
    }
    let reading = &threshold.reading;
    let registry = session.registry();
    let mut candidates = BTreeSet::new();
    for id in devices {
        let Some(entry) = registry.get(id) else { return Ok(()) };
        let Some(hello) = &entry.hello else { return Ok(()) };
        // An owner who may not read the device must not learn here what it measures.
        if !look::may_see_values(session, entry) {
            return Ok(());
        }
        let mut names = BTreeSet::new();
        let is_heard = hello.notifies || is_polled(session, filter, entry);
        if is_heard {
            names = declared_readings(entry, hello);
            let values = session.gateway.directory.values.of(id);
            let comparable =
                values.all().iter().filter(|stored| !threshold.has_bound() || stored.value.as_number().is_some());
            names.extend(comparable.map(|stored| stored.name().to_owned()));
            // No hello declares the data of a named event.
            if names.contains(reading) || filter.name.is_some() {
                return Ok(());
            }
        }
        names.extend(event_fields(&registry, id));
        if names.contains(reading) || (is_heard && names.is_empty()) {
            return Ok(());
        }
        let secrets = entry.secrets();
        for mut name in names {
            secrets.hide_in_text(&mut name);
            candidates.insert(text::cut(&name, 80).into_owned());
        }
    }
    Err(refusal(reading, &candidates))
}

/// Returns true if a wait that names the device reads it again and again.
pub(super) fn is_polled(session: &Session, filter: &EventFilter, entry: &Entry) -> bool {
    let is_cheap = |read| ReadCost::of(entry, read) == ReadCost::Cheap;
    filter.threshold_for_values().is_some() && look::permitted_read(session, entry).is_some_and(is_cheap)
}

/// Returns the readings that a device says it has.
fn declared_readings(entry: &Entry, hello: &Hello) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    if let Some(device) = &entry.device {
        names.extend(device.readings());
    }
    for read in READ_ACTIONS.iter().filter_map(|read| hello.operation(read)) {
        for field in &read.returns {
            if matches!(field.kind, Kind::Int | Kind::Number | Kind::Bool) {
                names.insert(field.name.clone());
            }
        }
    }
    names
}

/// Returns the fields in those of a device's events that the journal still has. They may be no values, but a wait can
/// be for one, such as the steps of a dial.
fn event_fields(registry: &Registry, id: &DeviceId) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (_, record) in registry.journal.from(0) {
        if record.device != *id {
            continue;
        }
        let fields = record.fields();
        if let Some(Value::Object(values)) = VALUE_KEYS.iter().find_map(|key| fields.get(*key)) {
            names.extend(values.keys().cloned());
        }
    }
    names
}

fn refusal(reading: &str, candidates: &BTreeSet<String>) -> Failure {
    let shown = text::cut(reading, 80);
    let message = if candidates.is_empty() {
        format!("No event can have {shown:?}, since the device sends none. Read the device instead.")
    } else {
        format!(
            "The device has no reading {shown:?} so far. Use a candidate only if it is what you mean. \
             To wait for whatever it reports, leave `reading` out."
        )
    };
    let named = candidates.iter().map(|name| ([name.as_str()], name.as_str()));
    Failure::bad_arg(message).with("candidates", text::nearest(reading, named, MAX_CANDIDATES))
}
