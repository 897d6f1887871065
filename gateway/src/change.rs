//! A change to what is stored of one device, as the command line, the console and `bmahs_label` ask for it.
//!
//! In JSON an absent field keeps its setting, and `null` removes it.

use std::num::NonZeroU32;

use bmahs_protocol::{Failure, Fields, fold, secrets::HIDDEN, text::is_active};
use serde::{Deserialize, Serialize};

use crate::config::stored::{Author, DeviceKey, Label, StoredDevice};

const MAX_NAME_CHARS: usize = 64;
const MAX_NOTE_CHARS: usize = 200;

/// Everything that the operator can change of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceChange {
    #[serde(skip_serializing_if = "Edit::is_keep")]
    pub name: Edit<String>,
    #[serde(skip_serializing_if = "Edit::is_keep")]
    pub room: Edit<String>,
    #[serde(skip_serializing_if = "Edit::is_keep")]
    pub note: Edit<String>,
    #[serde(skip_serializing_if = "Edit::is_keep")]
    pub key: Edit<DeviceKey>,
    /// This is in seconds.
    #[serde(skip_serializing_if = "Edit::is_keep")]
    pub read_every: Edit<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_writes: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hidden: Option<bool>,
}

/// The part of a [`DeviceChange`] that an agent may ask for too.
#[derive(Clone, Debug, Default)]
pub struct LabelChange {
    pub name: Edit<String>,
    pub room: Edit<String>,
    pub note: Edit<String>,
}

/// What is to become of one setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Option<T>", into = "Option<T>", bound(serialize = "T: Clone + Serialize"))]
pub enum Edit<T> {
    #[default]
    Keep,
    Set(T),
    Remove,
}

impl DeviceChange {
    /// Returns the change without the spaces around its texts. It refuses one that is empty or has an unfit text.
    pub(crate) fn checked(mut self) -> Result<Self, Failure> {
        if self == Self::default() {
            return Err(Failure::bad_arg("Say what to change, such as the name or the room."));
        }
        check_text("name", &mut self.name, MAX_NAME_CHARS)?;
        check_text("room", &mut self.room, MAX_NAME_CHARS)?;
        check_text("note", &mut self.note, MAX_NOTE_CHARS)?;
        Ok(self)
    }

    /// Returns what is stored of the device once `author` has made this change.
    pub(crate) fn applied_to(&self, device: Option<&StoredDevice>, author: Author) -> StoredDevice {
        let mut device = device.cloned().unwrap_or_default();
        self.name.apply_to_label(&mut device.name, author);
        self.room.apply_to_label(&mut device.room, author);
        self.note.apply_to_label(&mut device.note, author);
        // No rule goes by a note.
        device.note.former.clear();
        self.key.apply_to(&mut device.key);
        self.read_every.apply_to(&mut device.read_every);
        device.allow_writes = self.allow_writes.unwrap_or(device.allow_writes);
        device.hidden = self.hidden.unwrap_or(device.hidden);
        device
    }

    /// Returns the change as a person or the audit trail may be shown it, which is without the key.
    pub(crate) fn to_fields(&self) -> Fields {
        let mut shown = self.clone();
        if let Edit::Set(key) = &mut shown.key {
            *key = DeviceKey::new(HIDDEN);
        }
        match serde_json::to_value(shown) {
            Ok(serde_json::Value::Object(fields)) => fields,
            _ => unreachable!("a change is an object"),
        }
    }
}

impl From<LabelChange> for DeviceChange {
    fn from(LabelChange { name, room, note }: LabelChange) -> Self {
        Self { name, room, note, ..Self::default() }
    }
}

impl<T> Edit<T> {
    pub fn is_keep(&self) -> bool {
        matches!(self, Self::Keep)
    }

    /// Returns the value that it sets, if it sets one.
    pub fn value(&self) -> Option<&T> {
        match self {
            Self::Set(value) => Some(value),
            Self::Keep | Self::Remove => None,
        }
    }
}

impl<T: Clone> Edit<T> {
    fn apply_to(&self, setting: &mut Option<T>) {
        if !self.is_keep() {
            *setting = self.value().cloned();
        }
    }
}

impl Edit<String> {
    pub(crate) fn text(&self) -> Option<&str> {
        self.value().map(String::as_str)
    }

    fn apply_to_label(&self, label: &mut Label, author: Author) {
        if !self.is_keep() {
            *label = label.replaced(self.text(), author);
        }
    }
}

impl<T> From<Option<T>> for Edit<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Remove, Self::Set)
    }
}

impl<T> From<Edit<T>> for Option<T> {
    fn from(edit: Edit<T>) -> Self {
        match edit {
            Edit::Set(value) => Some(value),
            Edit::Keep | Edit::Remove => None,
        }
    }
}

fn check_text(what: &str, edit: &mut Edit<String>, max_chars: usize) -> Result<(), Failure> {
    let Edit::Set(text) = edit else { return Ok(()) };
    *text = text.trim().to_owned();
    if fold(text).is_empty() || text.chars().count() > max_chars {
        return Err(Failure::bad_arg(format!("A {what} has 1 to {max_chars} characters, and is not blank.")));
    }
    if text.contains(is_active) {
        return Err(Failure::bad_arg(format!("A {what} is one line, without control characters.")));
    }
    Ok(())
}
