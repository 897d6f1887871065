//! What decoding yields.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The name of the reading that numbers a sensor's packets, and measures nothing.
pub const PACKET_ID: &str = "packet_id";

/// The contents of one packet or characteristic value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    /// Names are unique. A sensor may spread its readings over several packets, so merge by name.
    pub readings: Vec<Reading>,
    pub events: Vec<Event>,
}

/// A reading is a state that holds until the next reading of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub name: Cow<'static, str>,
    /// This is a number, a boolean, a text or a list. It is null when the sensor says "not available".
    pub value: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<Cow<'static, str>>,
}

/// An event is something that happened once, such as a button press.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// This names its source, such as `button`, `button_2` or `dimmer`.
    pub name: Cow<'static, str>,
    /// This says what happened, such as `press` or `rotate_left`.
    pub event: Cow<'static, str>,
    /// These say more, such as the `steps` of a dial.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

/// This says why bytes gave no readings.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("not a format that is known")]
    Unknown,
    #[error("the data is shorter than its format requires")]
    Truncated,
    #[error("malformed data: {0}")]
    Malformed(&'static str),
    #[error("this sensor encrypts its readings: give its key in the configuration")]
    NeedsKey,
    #[error("the key does not fit this sensor's packets: check it in the configuration")]
    WrongKey,
    #[error("it takes another packet to show whether the key is right")]
    UnprovenKey,
    #[error(
        "decrypting needs the sensor's Bluetooth address, which this system hides: give its `address` in the configuration"
    )]
    NeedsAddress,
    #[error("refused an unencrypted packet, because this sensor has a key")]
    Plaintext,
    #[error("refused a packet that is older than one already heard")]
    Replayed,
}

impl Reading {
    /// Returns true if a state of this name, such as `door` or `window_2`, is true when something is open.
    pub fn is_true_when_open(name: &str) -> bool {
        let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
        matches!(unnumbered, "door" | "window" | "garage_door" | "opening")
    }
}

impl Decoded {
    pub fn reading(&self, name: &str) -> Option<&Reading> {
        self.readings.iter().find(|reading| reading.name == name)
    }

    pub fn is_empty(&self) -> bool {
        self.readings.is_empty() && self.events.is_empty()
    }

    /// Adds a reading from its parts. An empty `unit` means that it has none.
    pub(super) fn set(&mut self, name: impl Into<Cow<'static, str>>, value: impl Into<Value>, unit: &'static str) {
        self.put(Reading { name: name.into(), value: value.into(), unit: (!unit.is_empty()).then_some(unit.into()) });
    }

    /// Adds a reading, in place of any earlier one of its name.
    pub fn put(&mut self, reading: Reading) {
        self.readings.retain(|earlier| earlier.name != reading.name);
        self.readings.push(reading);
    }

    pub(super) fn add_event(&mut self, name: impl Into<Cow<'static, str>>, event: &'static str) {
        self.add_event_with(name, event, Map::new());
    }

    pub(super) fn add_event_with(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        event: &'static str,
        details: Map<String, Value>,
    ) {
        self.events.push(Event { name: name.into(), event: event.into(), details });
    }
}
