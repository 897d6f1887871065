//! The `[devices.ID]` tables: what the operator says of one device.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Deserializer, de::Error};

use super::{Glob, setting::from_toml};
use crate::text::fold;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Devices {
    /// By folded id.
    tables: HashMap<String, Device>,
    /// From a folded alias to the id as the operator wrote it.
    aliases: HashMap<String, String>,
    needs_approval: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    /// Further names that select it.
    #[serde(deserialize_with = "aliases", alias = "aliases")]
    pub alias: Vec<String>,
    #[serde(deserialize_with = "from_toml")]
    pub room: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub pinned: bool,
    #[serde(deserialize_with = "from_toml")]
    pub hidden: bool,
    /// These three match its actions.
    #[serde(deserialize_with = "from_toml")]
    pub deny: Vec<Glob>,
    #[serde(deserialize_with = "from_toml")]
    pub read_only: Vec<Glob>,
    #[serde(deserialize_with = "from_toml")]
    pub approve: Vec<Glob>,
}

impl Devices {
    pub fn any_needs_approval(&self) -> bool {
        self.needs_approval
    }
    /// Case is ignored, so that a rule does not miss its device by a capital letter.
    pub fn get(&self, id: &str) -> Option<&Device> {
        if self.tables.is_empty() { None } else { self.tables.get(&fold(id)) }
    }

    /// The id that has this alias.
    pub fn aliased(&self, wanted: &str) -> Option<&str> {
        if self.aliases.is_empty() { None } else { self.aliases.get(&fold(wanted)).map(String::as_str) }
    }
}

impl<'de> Deserialize<'de> for Devices {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut devices = Self::default();
        for (id, device) in BTreeMap::<String, Device>::deserialize(deserializer)? {
            for alias in &device.alias {
                if devices.aliases.insert(fold(alias), id.trim().to_owned()).is_some() {
                    return Err(D::Error::custom(format!("the alias {alias:?} is given twice")));
                }
            }
            devices.needs_approval |= !device.approve.is_empty();
            if devices.tables.insert(fold(&id), device).is_some() {
                return Err(D::Error::custom(format!("the device {id:?} is given twice")));
            }
        }
        Ok(devices)
    }
}

/// One alias may hold a comma, so it is not read as a list.
fn aliases<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let list = match toml::Value::deserialize(deserializer)? {
        list @ toml::Value::Array(_) => list,
        one => vec![one].into(),
    };
    from_toml(list).map_err(|error| D::Error::custom(error.message()))
}
