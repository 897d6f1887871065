//! The `[devices.ID]` tables: what the operator says of one device.

use std::collections::{BTreeMap, HashMap};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error},
};

use super::{
    Glob,
    setting::{from_toml, from_value},
};
use crate::{PeripheralIds, peripheral_ids::NoPeripherals, text::fold};

/// All that the operator says of single devices. It is filled from the table `[devices]` as a [`DeserializeSeed`].
#[derive(Clone, Debug)]
pub struct Devices {
    peripheral_ids: &'static dyn PeripheralIds,
    /// Each table is under its folded key, and has its key as the operator wrote it.
    tables: BTreeMap<String, (String, Device)>,
    /// This maps a peripheral's id to the folded key that spells its address.
    addresses: HashMap<String, String>,
    /// This maps a peripheral's id to the name that the operator gave it in the settings of its radio.
    peripheral_names: HashMap<String, String>,
    /// This maps a folded alias to the id as the operator wrote it.
    aliases: HashMap<String, String>,
    needs_approval: bool,
}

/// One table `[devices.ID]`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    /// These are further names that select it.
    #[serde(deserialize_with = "aliases", alias = "aliases")]
    pub alias: Vec<String>,
    #[serde(deserialize_with = "from_toml")]
    pub room: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub pinned: bool,
    #[serde(deserialize_with = "from_toml")]
    pub hidden: bool,
    /// This list and the next two match its actions.
    #[serde(deserialize_with = "from_toml")]
    pub deny: Vec<Glob>,
    #[serde(deserialize_with = "from_toml")]
    pub read_only: Vec<Glob>,
    #[serde(deserialize_with = "from_toml")]
    pub approve: Vec<Glob>,
}

impl Device {
    /// Returns each list of patterns with its key.
    pub fn lists(&self) -> [(&'static str, &[Glob]); 3] {
        [("deny", &self.deny), ("approve", &self.approve), ("read_only", &self.read_only)]
    }

    /// Returns true if it has a setting that takes effect only in the table under a device's id.
    pub fn does_more_than_restrict(&self) -> bool {
        !self.alias.is_empty() || self.room.is_some() || self.pinned || !self.read_only.is_empty()
    }
}

impl Default for Devices {
    fn default() -> Self {
        Self::new(&NoPeripherals)
    }
}

impl Devices {
    /// Returns an empty set, in which tables and rules will be able to name these peripherals by their addresses.
    pub fn new(peripheral_ids: &'static dyn PeripheralIds) -> Self {
        Self {
            peripheral_ids,
            tables: BTreeMap::new(),
            addresses: HashMap::new(),
            peripheral_names: HashMap::new(),
            aliases: HashMap::new(),
            needs_approval: false,
        }
    }

    pub fn peripheral_ids(&self) -> &'static dyn PeripheralIds {
        self.peripheral_ids
    }

    pub fn any_needs_approval(&self) -> bool {
        self.needs_approval
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// Returns each table with its key.
    pub fn tables(&self) -> impl Iterator<Item = (&str, &Device)> {
        self.tables.values().map(|(key, table)| (&**key, table))
    }

    /// Returns the table of the device with this id. A peripheral's may be under its address instead.
    pub fn get(&self, id: &str) -> Option<&Device> {
        self.under(id).or_else(|| self.under(self.addresses.get(id)?))
    }

    /// Returns the table with this key. Case is ignored, so that a rule does not miss its device by a capital letter.
    pub fn under(&self, key: &str) -> Option<&Device> {
        if self.is_empty() {
            return None;
        }
        self.tables.get(&fold(key)).map(|(_, table)| table)
    }

    pub fn peripheral_name(&self, id: &str) -> Option<&str> {
        self.peripheral_names.get(id).map(String::as_str)
    }

    /// Makes `name` work in rules as an alias of the peripheral does.
    pub fn name_peripheral(&mut self, id: String, name: &str) {
        self.peripheral_names.insert(id, name.to_owned());
    }

    /// Returns true if `pattern` holds one of the operator's names or rooms that has a comma or a semicolon.
    pub fn has_name_with_comma_in(&self, pattern: &str) -> bool {
        let mut names: Vec<&str> = self.peripheral_names.values().map(String::as_str).collect();
        for (key, table) in self.tables() {
            names.push(key);
            names.extend(table.alias.iter().chain(&table.room).map(String::as_str));
        }
        let pattern = fold(pattern);
        names.iter().any(|name| name.contains([',', ';']) && pattern.contains(&fold(name)))
    }

    /// Returns the id that has this alias.
    pub fn aliased(&self, wanted: &str) -> Option<&str> {
        if self.aliases.is_empty() {
            return None;
        }
        self.aliases.get(&fold(wanted)).map(String::as_str)
    }

    fn add_table(&mut self, key: &str, table: Device) -> Result<(), String> {
        let mut id = key.to_owned();
        if let Some(peripheral) = self.peripheral_ids.id_for(key) {
            if self.peripheral_ids.is_unmistakable(key) {
                id.clone_from(&peripheral);
            }
            self.addresses.insert(peripheral, fold(key));
        }
        for alias in &table.alias {
            if self.aliases.insert(fold(alias), id.clone()).is_some() {
                return Err(format!("the alias {alias:?} is given twice"));
            }
        }
        self.needs_approval |= !table.approve.is_empty();
        if self.tables.insert(fold(key), (key.to_owned(), table)).is_some() {
            return Err(format!("the device {key:?} is given twice"));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Devices {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        for (key, table) in BTreeMap::<String, Device>::deserialize(deserializer)? {
            self.add_table(key.trim(), table).map_err(D::Error::custom)?;
        }
        Ok(())
    }
}

/// Reads one alias or a list of them. An alias may hold a comma, so a single text is not split as a list would be.
fn aliases<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let list = match toml::Value::deserialize(deserializer)? {
        list @ toml::Value::Array(_) => list,
        one => vec![one].into(),
    };
    from_value(list).map_err(D::Error::custom)
}
