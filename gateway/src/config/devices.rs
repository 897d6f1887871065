//! What is said of single devices: by the tables of the config file, and by what is [stored](super::stored).

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::Identity;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error},
};

use super::{
    Glob, Interval,
    setting::{from_toml, from_value},
    stored::{Author, StoredDevice, StoredDevices},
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
    /// Each of these is under a peripheral's id.
    radio_tables: HashMap<String, RadioTable>,
    pub write_list: WriteList,
    stored: Arc<StoredDevices>,
    /// This maps a folded name to the ids of the devices that were given it.
    names: HashMap<String, Vec<String>>,
    /// This maps a folded alias to the id as the operator wrote it.
    aliases: HashMap<String, String>,
    needs_approval: bool,
}

/// One table `[devices.ID]`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    /// This is shown in place of the name that the device gives itself.
    #[serde(deserialize_with = "from_toml")]
    pub name: Option<String>,
    /// These are further names that select it.
    #[serde(deserialize_with = "aliases", alias = "aliases")]
    pub alias: Vec<String>,
    #[serde(deserialize_with = "from_toml")]
    pub room: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub note: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub read_every: Option<Interval>,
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

/// What the settings of a radio say of one peripheral, as far as that overrides what is stored.
#[derive(Clone, Debug, Default)]
pub struct RadioTable {
    pub name: Option<String>,
    pub has_key: bool,
    pub read_every: Option<Interval>,
    /// This is true for a grant of some or all writes, and false for a ban.
    pub allow_writes: Option<bool>,
}

/// The peripherals to which the general settings of a radio allow writes.
#[derive(Clone, Debug, Default)]
pub struct WriteList {
    pub has_all: bool,
    pub ids: Vec<String>,
    /// This says where the operator gave the list, for a message.
    pub place: String,
}

impl Device {
    /// Returns each list of patterns with its key.
    pub fn lists(&self) -> [(&'static str, &[Glob]); 3] {
        [("deny", &self.deny), ("approve", &self.approve), ("read_only", &self.read_only)]
    }

    /// Returns true if it has a setting that takes effect only in the table under a device's id.
    pub fn does_more_than_restrict(&self) -> bool {
        let has_label = self.name.is_some() || self.room.is_some() || self.note.is_some() || !self.alias.is_empty();
        has_label || self.read_every.is_some() || self.pinned || !self.read_only.is_empty()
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
            radio_tables: HashMap::new(),
            write_list: WriteList::default(),
            stored: Arc::default(),
            names: HashMap::new(),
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

    pub fn radio_table(&self, id: &str) -> Option<&RadioTable> {
        self.radio_tables.get(id)
    }

    pub fn add_radio_table(&mut self, id: String, table: RadioTable) {
        self.radio_tables.insert(id.clone(), table);
        if let Some(name) = self.name(&id) {
            let ids = self.names.entry(fold(name)).or_default();
            if !ids.contains(&id) {
                ids.push(id);
            }
        }
    }

    pub fn stored(&self, id: &str) -> Option<&StoredDevice> {
        self.stored.devices.get(id)
    }

    pub fn all_stored(&self) -> &Arc<StoredDevices> {
        &self.stored
    }

    pub fn set_stored(&mut self, stored: Arc<StoredDevices>) {
        self.stored = stored;
        self.index_names();
    }

    /// Returns true if `pattern` holds one of the operator's names or rooms that has a comma or a semicolon.
    pub fn has_name_with_comma_in(&self, pattern: &str) -> bool {
        let mut names: Vec<&str> = self.names.keys().map(String::as_str).collect();
        for (key, table) in self.tables() {
            names.push(key);
            names.extend(table.alias.iter().chain(&table.room).map(String::as_str));
        }
        names.extend(self.stored.devices.values().flat_map(|device| device.room.restricting_texts()));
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

    /// Returns the id that the key of a table stands for.
    fn id_of_key(&self, key: &str) -> String {
        match self.peripheral_ids.id_for(key) {
            Some(peripheral) if self.peripheral_ids.is_unmistakable(key) => peripheral,
            _ => key.to_owned(),
        }
    }

    fn index_names(&mut self) {
        let mut names = HashMap::<_, Vec<_>>::new();
        for id in self.ids() {
            if let Some(name) = self.name(&id) {
                names.entry(fold(name)).or_default().push(id);
            }
        }
        self.names = names;
    }

    fn add_table(&mut self, key: &str, table: Device) -> Result<(), String> {
        let id = self.id_of_key(key);
        if let Some(peripheral) = self.peripheral_ids.id_for(key) {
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

/// What holds for a device. The config file comes first, and then what is stored.
impl Devices {
    /// Returns the name that the device was given.
    pub fn name(&self, id: &str) -> Option<&str> {
        self.name_in_file(id).or_else(|| self.stored(id)?.name.text.as_deref())
    }

    /// Returns the name that the device was given, or else the one that it gives itself.
    pub fn shown_name<'a>(&'a self, identity: &'a Identity) -> &'a str {
        self.name(&identity.id).unwrap_or(&identity.name)
    }

    /// Returns the name that the operator gave or approved, for where an agent's word must not count.
    pub fn operators_name(&self, id: &str) -> Option<&str> {
        let stored = self.stored(id).filter(|stored| stored.name.author != Author::Agent);
        self.name_in_file(id).or_else(|| stored?.name.text.as_deref())
    }

    pub fn name_in_file(&self, id: &str) -> Option<&str> {
        let in_table = self.get(id).and_then(|table| table.name.as_deref());
        in_table.or_else(|| self.radio_table(id)?.name.as_deref())
    }

    pub fn room(&self, id: &str) -> Option<&str> {
        let in_table = self.get(id).and_then(|table| table.room.as_deref());
        in_table.or_else(|| self.stored(id)?.room.text.as_deref())
    }

    pub fn note(&self, id: &str) -> Option<&str> {
        let in_table = self.get(id).and_then(|table| table.note.as_deref());
        in_table.or_else(|| self.stored(id)?.note.text.as_deref())
    }

    /// Returns how often the operator wants the device read.
    pub fn read_every(&self, id: &str) -> Option<Duration> {
        if let Some(interval) = self.read_every_in_file(id) {
            return Some(interval);
        }
        let seconds = self.stored(id)?.read_every?;
        Some(Duration::from_secs(seconds.get().into()))
    }

    pub fn read_every_in_file(&self, id: &str) -> Option<Duration> {
        let in_table = self.get(id).and_then(|table| table.read_every);
        let Interval(interval) = in_table.or_else(|| self.radio_table(id)?.read_every)?;
        Some(interval)
    }

    /// Returns true if the operator has granted some writes to this peripheral.
    pub fn allows_writes(&self, id: &str) -> bool {
        if let Some(is_allowed) = self.radio_table(id).and_then(|table| table.allow_writes) {
            return is_allowed;
        }
        let is_listed = self.write_list.has_all || self.write_list.ids.iter().any(|listed| listed == id);
        is_listed || self.stored(id).is_some_and(|stored| stored.allow_writes)
    }

    /// Returns the ids of the devices that were given this name.
    pub fn named(&self, name: &str) -> &[String] {
        if self.names.is_empty() {
            return &[];
        }
        self.names.get(&fold(name)).map_or(&[], Vec::as_slice)
    }

    /// Returns true if the config file or the stored settings say anything of the device.
    pub fn has_settings(&self, id: &str) -> bool {
        self.stored(id).is_some() || self.radio_table(id).is_some() || self.get(id).is_some()
    }

    /// Returns true if this is sure to be a device's id. The key of a table that only restricts may be a name.
    pub fn is_known_id(&self, id: &str) -> bool {
        self.stored(id).is_some()
            || self.radio_table(id).is_some()
            || self.get(id).is_some_and(Device::does_more_than_restrict)
    }

    /// Returns the id of each device that has settings. A table that goes by a name gives that name.
    pub fn ids(&self) -> BTreeSet<String> {
        let mut ids: BTreeSet<_> = self.stored.devices.keys().chain(self.radio_tables.keys()).cloned().collect();
        ids.extend(self.tables().map(|(key, _)| self.id_of_key(key)));
        ids
    }
}

impl<'de> DeserializeSeed<'de> for &mut Devices {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        for (key, table) in BTreeMap::<String, Device>::deserialize(deserializer)? {
            self.add_table(key.trim(), table).map_err(D::Error::custom)?;
        }
        self.index_names();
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
