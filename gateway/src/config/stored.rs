//! What `bmahs-mcp device set` and `bmahs_label` have said of single devices, as `devices.json` keeps it.
//!
//! This is in the state folder and not in the config file, which a service may be unable to write and which a model
//! must never change. Where both say something of a device, the config file wins.

use std::{collections::BTreeMap, fmt, num::NonZeroU32};

use serde::{Deserialize, Serialize};

use crate::{state::FileContent, text::fold};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredDevices {
    /// Each device is under its exact id.
    pub devices: BTreeMap<String, StoredDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoredDevice {
    #[serde(skip_serializing_if = "is_default")]
    pub name: Label,
    #[serde(skip_serializing_if = "is_default")]
    pub room: Label,
    #[serde(skip_serializing_if = "is_default")]
    pub note: Label,
    #[serde(skip_serializing_if = "is_default")]
    pub hidden: bool,
    /// This is in seconds.
    #[serde(skip_serializing_if = "is_default")]
    pub read_every: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "is_default")]
    pub key: Option<DeviceKey>,
    /// This grants a peripheral's typed operations, and neither raw writes nor pairing.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_writes: bool,
}

/// A device's name, room or note, with who gave it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Label {
    pub text: Option<String>,
    pub author: Author,
    /// An agent has replaced these texts without approval, so the rules that restrict by them still hold. Another client
    /// may have such a rule in a variable, of which this process knows nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub former: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    Operator,
    /// An agent gave the label, and the operator approved it.
    ApprovedAgent,
    #[default]
    Agent,
    /// A source of devices kept the label before this file did, and does not say that an agent gave it.
    Imported,
}

/// The key that decrypts what a sensor sends. It cannot print itself.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceKey(String);

impl FileContent for StoredDevices {
    const FILE: &str = "devices.json";
}

impl StoredDevices {
    /// Replaces what is stored of a device. One of which nothing is left to say is dropped.
    pub fn put(&mut self, id: &str, device: StoredDevice) {
        if is_default(&device) {
            self.devices.remove(id);
        } else {
            self.devices.insert(id.to_owned(), device);
        }
    }
}

impl StoredDevice {
    /// Returns true if it has anything that only the operator can have put there.
    pub fn has_operator_settings(&self) -> bool {
        let has_label = [&self.name, &self.room, &self.note].into_iter().any(Label::is_operators);
        has_label || self.hidden || self.read_every.is_some() || self.key.is_some() || self.allow_writes
    }
}

impl Label {
    /// Returns its text if a rule may allow something by it. An agent must not be able to label its way into a right.
    pub fn granting_text(&self) -> Option<&str> {
        match self.author {
            Author::Operator | Author::ApprovedAgent => self.text.as_deref(),
            Author::Agent | Author::Imported => None,
        }
    }

    /// Returns each text by which a rule restricts the device.
    pub fn restricting_texts(&self) -> impl Iterator<Item = &str> {
        self.text.iter().chain(&self.former).map(String::as_str)
    }

    /// Returns true if no agent may change it.
    pub fn is_operators(&self) -> bool {
        self.text.is_some() && matches!(self.author, Author::Operator | Author::Imported)
    }

    /// Returns the label that results when `author` gives it this text, or with `None` removes it.
    pub fn replaced(&self, text: Option<&str>, author: Author) -> Self {
        let mut former = Vec::new();
        if author == Author::Agent {
            let is_replaced = |earlier: &&str| Some(fold(earlier)) != text.map(fold);
            former.extend(self.restricting_texts().filter(is_replaced).map(str::to_owned));
        }
        match text {
            Some(text) => Self { text: Some(text.to_owned()), author, former },
            None => Self { former, ..Self::default() },
        }
    }
}

impl DeviceKey {
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for DeviceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeviceKey")
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
