//! Refusing a wait for a reading that its devices do not have, which could only ever end with "nothing happened".

use std::collections::BTreeSet;

use bmahs_protocol::{DeviceId, Failure, Hello, Kind};
use serde_json::Value;

use super::{EventFilter, filter::VALUE_KEYS};
use crate::{
    registry::{Entry, Registry},
    session::Session,
    text,
};

const MAX_CANDIDATES: usize = 24;
/// These operations return the values that a device's events report.
const READS: [&str; 2] = ["read", "status"];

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
        if READS.iter().any(|read| hello.operation(read).is_some() && !session.policy.permits(id, read)) {
            return Ok(());
        }
        let mut names = BTreeSet::new();
        if hello.notifies {
            names = declared_readings(entry, hello);
            // No hello declares the data of a named event.
            if names.contains(reading) || filter.name.is_some() {
                return Ok(());
            }
        }
        names.extend(reported_readings(&registry, id));
        if names.contains(reading) || (hello.notifies && names.is_empty()) {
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

/// Returns the readings that a device says it has.
fn declared_readings(entry: &Entry, hello: &Hello) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    if let Some(device) = &entry.device {
        names.extend(device.readings());
    }
    for read in READS.iter().filter_map(|read| hello.operation(read)) {
        for field in &read.returns {
            if matches!(field.kind, Kind::Int | Kind::Number | Kind::Bool) {
                names.insert(field.name.clone());
            }
        }
    }
    names
}

/// Returns the readings in those of a device's events that the journal still has.
fn reported_readings(registry: &Registry, id: &DeviceId) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (_, record) in registry.journal.from(0) {
        if record.device == *id
            && let Some(Value::Object(values)) = VALUE_KEYS.iter().find_map(|key| record.fields.get(*key))
        {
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
