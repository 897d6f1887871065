//! What is known about one peripheral, and kept across restarts.
//!
//! The names of the serialised fields and the keys of [`ValueKind`] are part of the store's format.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble_decode::{Address, Event, Identity, Memory, Reading};
use bmahs_protocol::Fields;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{characteristic::NamedCharacteristic, clock::Time};

/// A peripheral that has settled here may have to make room for another once it has been silent for this long.
pub(crate) const SETTLED_EXPIRY: Duration = Duration::from_secs(30 * 24 * 3600);
/// A real sensor has a few dozen values at most. One that makes up names gets no more room than this.
const MAX_VALUES: usize = 128;

/// Everything that the store keeps of a peripheral.
#[derive(Clone, Debug, PartialEq)]
pub struct PeripheralRecord {
    pub address: Address,
    pub choice: Choice,
    pub description: Description,
    pub last_heard: Option<Time>,
    pub values: LatestValues,
}

/// What a user decided about a peripheral. Only `add` and `forget` change it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Choice {
    #[default]
    None,
    Added {
        /// Only earlier versions stored a name here. The gateway takes it over when it starts.
        name: Option<String>,
        /// An agent gave the name, so an agent may change it.
        is_named_by_agent: bool,
    },
    /// The record is kept, so that the peripheral's next advertisement does not bring it back.
    Forgotten,
}

/// What the peripheral has shown of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: Option<String>,
    pub services: Vec<Uuid>,
    pub identity: Option<Identity>,
    /// This is the data that a profile matched. The profile's name is not kept, since its rules may have changed by
    /// the next start.
    pub service_data: BTreeMap<Uuid, Vec<u8>>,
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
    /// These come from its GATT table, so they are unknown until there has been a link.
    #[serde(rename = "points")]
    pub characteristics: Option<Vec<NamedCharacteristic>>,
    pub memory: Memory,
    /// It has been called, or has been heard for a while, so it is not just passing by.
    #[serde(rename = "settled")]
    pub is_settled: bool,
    /// The configuration named it when it was saved.
    #[serde(rename = "configured")]
    pub is_configured: bool,
    /// This is a fingerprint of the fields by which a profile decodes it.
    pub layout: Option<u32>,
    /// Readings up to this time were decoded by fields that have changed since.
    #[serde(rename = "void_until")]
    pub readings_invalid_until: Option<Time>,
    /// This holds the last control until an advertisement has shown its effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unseen_control: Option<SentControl>,
    /// A control has last begun to move it, or ended without showing its effect, at this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outdated_before: Option<Time>,
}

/// A control that was, or may have been, carried out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SentControl {
    pub ended: Time,
    /// For this long afterwards the peripheral may still advertise its earlier state.
    pub delay: Duration,
}

/// The latest value of each reading, event and piece of device information, in the order first seen. Most peripherals
/// have a handful, so a list is quicker than a map.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LatestValues(Vec<(ValueKind, String, TimedValue)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueKind {
    Reading,
    Event,
    /// It says what the peripheral is, such as its model or its firmware's version.
    DeviceInfo,
}

/// A value in the form in which it is stored and shown, with the time at which it was heard.
#[derive(Clone, Debug, PartialEq)]
pub struct TimedValue {
    /// For an event, this is the object that [`event_json`] makes.
    pub value: Value,
    pub unit: Option<String>,
    pub at: Time,
}

impl PeripheralRecord {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            choice: Choice::None,
            description: Description::default(),
            last_heard: None,
            values: LatestValues::default(),
        }
    }

    /// Makes the record of a forgotten peripheral, which holds nothing but its address.
    pub fn forgotten(address: Address) -> Self {
        Self { choice: Choice::Forgotten, ..Self::new(address) }
    }

    pub fn is_added(&self) -> bool {
        matches!(self.choice, Choice::Added { .. })
    }
}

impl SentControl {
    /// Returns true if an advertisement that was heard at this time shows what the control did.
    pub fn shows_at(self, heard: Time) -> bool {
        // An end in the future was stamped before the clock was set back.
        let is_later = heard >= self.ended || self.ended > Time::now();
        is_later && heard.age(self.ended) >= self.delay
    }
}

impl Description {
    /// Returns true if the peripheral has shown nothing of itself, not even in what the system remembers.
    pub fn is_blank(&self) -> bool {
        self.name.is_none()
            && self.services.is_empty()
            && self.identity.is_none()
            && self.service_data.is_empty()
            && self.manufacturer_data.is_empty()
            && self.characteristics.is_none()
    }
}

impl LatestValues {
    /// Keeps the value unless a later one is known. Returns true if it differs from what was known.
    pub fn merge(&mut self, kind: ValueKind, name: &str, new: TimedValue, now: Time) -> bool {
        let found = self.0.iter_mut().find(|(known_kind, known_name, _)| *known_kind == kind && known_name == name);
        let Some((_, _, known)) = found else {
            let has_room = self.0.len() < MAX_VALUES;
            if has_room {
                self.0.push((kind, name.to_owned(), new));
            }
            return has_room;
        };
        // A value from the future was stamped before the clock was set back, and gives way to any other.
        if known.at <= now && (new.at < known.at || new.at > now) {
            return false;
        }
        // It is our own, read back from the store. Ours keeps its age if the clock is set.
        if *known == new {
            return false;
        }
        let is_different = known.value != new.value;
        *known = new;
        is_different
    }

    pub fn remove_all(&mut self, unwanted: ValueKind) {
        self.0.retain(|(kind, ..)| *kind != unwanted);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ValueKind, &str, &TimedValue)> {
        self.0.iter().map(|(kind, name, value)| (*kind, name.as_str(), value))
    }

    pub fn of_kind(&self, wanted: ValueKind) -> impl Iterator<Item = (&str, &TimedValue)> {
        self.iter().filter(move |(kind, ..)| *kind == wanted).map(|(_, name, value)| (name, value))
    }

    /// Returns each name of that kind with its value, unit and age, as a result shows them.
    pub fn to_json(&self, kind: ValueKind, now: Time) -> Fields {
        let mut fields = Fields::new();
        for (name, latest) in self.of_kind(kind) {
            let mut shown = if kind == ValueKind::Event && latest.value.is_object() {
                latest.value.clone()
            } else {
                reading_json(&latest.value, latest.unit.as_deref())
            };
            if let Value::Bool(is_open) = latest.value
                && Reading::is_true_when_open(name)
            {
                shown["means"] = if is_open { "open" } else { "closed" }.into();
            }
            shown["age_s"] = seconds(latest.at.age(now));
            fields.insert(name.to_owned(), shown);
        }
        fields
    }
}

impl TimedValue {
    pub fn from_reading(reading: &Reading, at: Time) -> Self {
        Self { value: reading.value.clone(), unit: reading.unit.as_deref().map(str::to_owned), at }
    }

    pub fn from_event(event: &Event, at: Time) -> Self {
        Self { value: event_json(event), unit: None, at }
    }
}

impl ValueKind {
    pub const ALL: [Self; 3] = [Self::Reading, Self::Event, Self::DeviceInfo];

    /// Returns its key in results, and in the store.
    pub fn key(self) -> &'static str {
        match self {
            Self::Reading => "readings",
            Self::Event => "events",
            Self::DeviceInfo => "about",
        }
    }
}

/// Returns a reading as results show it.
pub(crate) fn reading_json(value: &Value, unit: Option<&str>) -> Value {
    match unit {
        Some(unit) => json!({ "value": value, "unit": unit }),
        None => json!({ "value": value }),
    }
}

/// Returns an event as results show it and the store keeps it: what happened, under `event`, and then its details.
pub(crate) fn event_json(event: &Event) -> Value {
    let mut fields = Fields::new();
    fields.insert("event".into(), event.event.as_ref().into());
    fields.extend(event.details.clone());
    fields.into()
}

/// Returns a duration in seconds, to a tenth, which is all that an age needs.
pub fn seconds(duration: Duration) -> Value {
    ((duration.as_secs_f64() * 10.0).round() / 10.0).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(value: i64, at: i64) -> TimedValue {
        TimedValue { value: value.into(), unit: None, at: Time::from(at) }
    }

    #[test]
    fn the_later_reading_wins_unless_it_is_from_the_future() {
        let mut values = LatestValues::default();
        assert!(values.merge(ValueKind::Reading, "level", timed(1, 5000), Time::from(5000)));
        assert!(!values.merge(ValueKind::Reading, "level", timed(2, 4000), Time::from(6000)));
        assert_eq!(
            Value::from(values.to_json(ValueKind::Reading, Time::from(6250))),
            json!({"level": {"value": 1, "age_s": 1.3}})
        );
        assert!(values.merge(ValueKind::Reading, "level", timed(3, 1000), Time::from(1000)));
        assert!(!values.merge(ValueKind::Reading, "level", timed(1, 5000), Time::from(1500)));
    }

    #[test]
    fn made_up_names_do_not_fill_memory() {
        let mut values = LatestValues::default();
        for number in 0..1000 {
            values.merge(ValueKind::Reading, &format!("n{number}"), timed(0, 0), Time::from(0));
        }
        assert_eq!(values.iter().count(), MAX_VALUES);
    }
}
