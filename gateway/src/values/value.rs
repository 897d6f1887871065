//! One value of a device, in little memory.

use std::{collections::HashSet, sync::Arc};

use bmahs_protocol::secrets::HIDDEN;
use bmahs_source::clock::Time;
use serde_json::{Number, Value};

use super::Ticket;
use crate::text;

/// A longer text is cut to this many bytes, and a list or an object whose JSON is longer is not kept.
const MAX_VALUE_BYTES: usize = 200;
const MAX_UNIT_BYTES: usize = 20;
/// Labels that no value uses are dropped each time that at least this many more have come.
const SPARE_LABELS: usize = 256;

/// The latest that is known of one value. A copy allocates nothing.
#[derive(Clone, Debug)]
pub struct StoredValue {
    pub(super) label: Arc<Label>,
    pub value: CompactValue,
    pub measured: Time,
    /// This is when the value was first seen to differ from the one before. It is `None` if no change has been seen.
    pub changed: Option<Time>,
    /// Something may have changed the value since it was measured.
    pub is_doubtful: bool,
    /// A control can set the value, so someone chooses it. It is not only measured.
    pub is_setting: bool,
    /// This is the place in order of the request or event that gave the value.
    pub(super) ticket: Ticket,
    /// This is when the store learnt of the latest change, unless the device announced that in an event.
    pub(super) unannounced_change: Ticket,
}

/// A JSON value in a third of the memory. Its text is still the device's own, so it may hold control characters.
#[derive(Clone, Debug, PartialEq)]
pub enum CompactValue {
    /// The device says that the value is not available.
    Null,
    Bool(bool),
    Number(Number),
    Text(Arc<str>),
    /// This is a short list or object, such as a colour.
    Structure(Arc<Value>),
}

/// A name and a unit, which all devices that use them share.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Label {
    name: Box<str>,
    unit: Box<str>,
}

#[derive(Default)]
pub(super) struct Labels {
    known: HashSet<Arc<Label>>,
    prune_at: usize,
}

impl StoredValue {
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// Returns the unit, which is empty if there is none.
    pub fn unit(&self) -> &str {
        &self.label.unit
    }

    /// Returns true if the value has been found changed since then, and no event has told of that.
    pub(crate) fn has_changed_unannounced_since(&self, since: Ticket) -> bool {
        self.unannounced_change > since
    }
}

impl CompactValue {
    /// Returns `None` for a value that is too large, or from which a secret has been removed.
    pub(super) fn new(value: &Value) -> Option<Self> {
        match value {
            Value::Null => Some(Self::Null),
            Value::Bool(flag) => Some(Self::Bool(*flag)),
            Value::Number(number) => Some(Self::Number(number.clone())),
            Value::String(text) if text.contains(HIDDEN) => None,
            Value::String(text) => Some(Self::Text(text::cut(text, MAX_VALUE_BYTES).into())),
            Value::Array(_) | Value::Object(_) => {
                let json = value.to_string();
                if json.len() > MAX_VALUE_BYTES || json.contains(HIDDEN) {
                    return None;
                }
                Some(Self::Structure(Arc::new(value.clone())))
            }
        }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Number(number) => Value::Number(number.clone()),
            Self::Text(text) => Value::from(&**text),
            Self::Structure(structure) => Value::clone(structure),
        }
    }

    /// Returns the value as a number to compare with a threshold. True counts as 1, and false as 0.
    pub fn as_number(&self) -> Option<f64> {
        match self {
            Self::Bool(flag) => Some(f64::from(*flag)),
            Self::Number(number) => number.as_f64(),
            _ => None,
        }
    }

    /// Returns true if `other` is the same value. The numbers 20 and 20.0 are the same.
    pub fn equals(&self, other: &Value) -> bool {
        match (self, other) {
            (Self::Null, Value::Null) => true,
            (Self::Bool(ours), Value::Bool(theirs)) => ours == theirs,
            (Self::Number(ours), Value::Number(theirs)) => is_same_number(ours, theirs),
            (Self::Text(ours), Value::String(theirs)) => **ours == *text::cut(theirs, MAX_VALUE_BYTES),
            (Self::Structure(ours), theirs) => **ours == *theirs,
            _ => false,
        }
    }

    /// Returns true if `other` could be a later state of this value, and is not something else under the same name.
    pub(super) fn is_same_type(&self, other: &Value) -> bool {
        matches!(
            (self, other),
            (Self::Null, _)
                | (Self::Bool(_), Value::Bool(_))
                | (Self::Number(_), Value::Number(_))
                | (Self::Text(_), Value::String(_))
                | (Self::Structure(_), Value::Array(_) | Value::Object(_))
        )
    }
}

impl Label {
    /// Returns true if a measurement in `unit` can keep this label. One without a unit keeps the unit that is known.
    pub fn fits_unit(&self, unit: &str) -> bool {
        unit.is_empty() || *self.unit == *text::cut(unit, MAX_UNIT_BYTES)
    }
}

impl Labels {
    pub fn get(&mut self, name: &str, unit: &str) -> Arc<Label> {
        let label = Label { name: name.into(), unit: text::cut(unit, MAX_UNIT_BYTES).into() };
        if let Some(known) = self.known.get(&label) {
            return known.clone();
        }
        if self.known.len() >= self.prune_at {
            self.known.retain(|known| Arc::strong_count(known) > 1);
            self.prune_at = self.known.len() * 3 / 2 + SPARE_LABELS;
        }
        let label = Arc::new(label);
        self.known.insert(label.clone());
        label
    }
}

pub(super) fn is_same_number(a: &Number, b: &Number) -> bool {
    if a.is_f64() || b.is_f64() { a.as_f64() == b.as_f64() } else { a == b }
}

/// Returns the word for a peripheral's boolean, if its name alone leaves open what true means.
pub fn meaning(name: &str, state: bool) -> Option<&'static str> {
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
    let [when_true, when_false] = match unnumbered {
        "door" | "window" | "garage_door" | "opening" => ["open", "closed"],
        "safety" => ["safe", "unsafe"],
        "light" => ["light", "dark"],
        "plug" => ["plugged in", "unplugged"],
        "connectivity" => ["connected", "disconnected"],
        _ => return None,
    };
    Some(if state { when_true } else { when_false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_shared_while_it_is_used_and_dropped_afterwards() {
        let mut labels = Labels::default();
        let used = labels.get("level", "%");
        for number in 0..10_000 {
            labels.get(&format!("made_up_{number}"), "");
        }
        assert!(Arc::ptr_eq(&used, &labels.get("level", "%")));
        assert!(labels.known.len() <= 2 * SPARE_LABELS);
    }
}
