//! What one packet or value said, and its forms as a result and as events.

use bmahs_ble_decode::Decoded;
use bmahs_protocol::{Event, Fields};
use hashlink::LinkedHashMap;

use crate::record::{ValueKind, event_json, reading_json};

/// What one packet or value said.
#[derive(Clone, Debug, Default)]
pub struct Update {
    pub decoded: Decoded,
    /// Its readings say what the peripheral is, and not what it measures.
    pub is_device_info: bool,
    /// It differs from what was known.
    pub is_change: bool,
    /// It is worth an event to the gateway.
    pub is_notable: bool,
    /// It was heard too long ago to be passed on as something that is happening.
    pub is_old: bool,
    /// It is a change from a sensor that speaks only of changes and does not number its packets, so a later change can
    /// have the same bytes.
    pub may_repeat: bool,
}

impl Update {
    /// Returns its readings and its events as a result shows them. A key with nothing under it is left out.
    pub fn to_json(&self) -> Fields {
        let mut fields = self.readings_json();
        if !self.decoded.events.is_empty() {
            let events = self.decoded.events.iter().map(|event| (event.name.to_string(), event_json(event)));
            fields.insert(ValueKind::Event.key().into(), events.collect());
        }
        fields
    }

    /// Returns one event for each button or dial, named after it.
    pub fn button_events(&self) -> Vec<Event> {
        let mut by_name = LinkedHashMap::new();
        for event in &self.decoded.events {
            by_name.replace(&event.name, event);
        }
        let mut events = Vec::new();
        for event in by_name.values() {
            let mut fields = event.details.clone();
            // It cannot go under `event`, which is the envelope's own key.
            fields.insert("what".into(), event.event.as_ref().into());
            events.push(Event { name: event.name.to_string(), fields });
        }
        events
    }

    /// Returns the event called `readings`, if there are any.
    pub fn readings_event(&self) -> Option<Event> {
        if self.decoded.readings.is_empty() {
            return None;
        }
        Some(Event { name: ValueKind::Reading.key().into(), fields: self.readings_json() })
    }

    fn readings_json(&self) -> Fields {
        let mut readings = Fields::new();
        for reading in &self.decoded.readings {
            readings.insert(reading.name.to_string(), reading_json(&reading.value, reading.unit.as_deref()));
        }
        let kind = if self.is_device_info { ValueKind::DeviceInfo } else { ValueKind::Reading };
        let mut fields = Fields::new();
        if !readings.is_empty() {
            fields.insert(kind.key().into(), readings.into());
        }
        fields
    }
}
