//! Which events a wait is for.

use bmahs_protocol::{Event, Fields};
use serde_json::Value;

use crate::{journal::Happening, registry::TypeFilter};

/// An event has its values under one of these keys: as our readings, or as the data of any device's event.
pub(super) const VALUE_KEYS: [&str; 2] = [Event::READINGS, "data"];

/// An event must pass every part of this. An empty part lets everything through.
#[derive(Default)]
pub struct EventFilter {
    /// These are ids or names. The devices are listened to for as long as the wait lasts.
    pub devices: Vec<String>,
    pub types: TypeFilter,
    pub kinds: Vec<Happening>,
    /// This is the name of a device's own event.
    pub name: Option<String>,
    pub threshold: Option<Threshold>,
}

/// A condition on one reading. With both bounds the value must be between them, or outside them if `above` is the
/// greater. With neither, any event that has the reading meets it, and so does any change that a read finds.
#[derive(Clone)]
pub struct Threshold {
    pub reading: String,
    pub above: Option<f64>,
    pub below: Option<f64>,
}

impl EventFilter {
    /// Returns the threshold, if a value that came in no event can meet it too.
    pub(super) fn threshold_for_values(&self) -> Option<&Threshold> {
        self.threshold.as_ref().filter(|_| self.admits_kind(Happening::Readings))
    }

    /// Returns true if an event of this kind could pass.
    pub(super) fn admits_kind(&self, kind: Happening) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.name.is_none() || kind == Happening::Reported)
            && (self.threshold.is_none() || matches!(kind, Happening::Reported | Happening::Readings))
    }

    /// Returns true if the name and the values in an event's fields pass.
    pub(super) fn admits_fields(&self, fields: &Fields) -> bool {
        let has_name = |wanted: &String| fields.get("name").is_some_and(|name| name == wanted);
        self.name.as_ref().is_none_or(has_name)
            && self.threshold.as_ref().is_none_or(|threshold| threshold.is_met(fields))
    }
}

impl Threshold {
    pub(super) fn has_bound(&self) -> bool {
        self.above.is_some() || self.below.is_some()
    }

    fn is_met(&self, event: &Fields) -> bool {
        let Some(reading) = VALUE_KEYS.iter().find_map(|key| event.get(*key)?.get(&self.reading)) else {
            return false;
        };
        self.admits(as_number(reading))
    }

    /// Returns true if a value is within the bounds. One that is no number passes only if there are none.
    pub(super) fn admits(&self, value: Option<f64>) -> bool {
        let is_above = |bound| value.is_some_and(|value| value > bound);
        let is_below = |bound| value.is_some_and(|value| value < bound);
        match (self.above, self.below) {
            (None, None) => true,
            (Some(above), None) => is_above(above),
            (None, Some(below)) => is_below(below),
            (Some(above), Some(below)) if above >= below => is_above(above) || is_below(below),
            (Some(above), Some(below)) => is_above(above) && is_below(below),
        }
    }
}

/// Returns the value of a reading, which is bare or in an object with its unit. True counts as 1, and false as 0.
fn as_number(reading: &Value) -> Option<f64> {
    match reading.get("value").unwrap_or(reading) {
        Value::Bool(flag) => Some(f64::from(*flag)),
        value => value.as_f64(),
    }
}
