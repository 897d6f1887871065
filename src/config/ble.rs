//! The `[ble]` table, and the variables that start with `BMAHS_BLE`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::{Path, PathBuf},
    str::FromStr,
};

use bmahs_ble::{
    guard::{Grant, Grants, Guard},
    radio::Passkey,
};
use bmahs_ble_decode::{Address, Key};
use bmahs_gateway::{
    config::{
        Field, Interval, LiveConfig, NamedId, Setting,
        devices::{RadioTable, WriteList},
        from_toml,
    },
    settings,
};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess},
};

use super::{
    is_variable_set,
    proxies::{Adapters, ConfiguredProxies},
    table::Table,
    variable_name,
};

/// The table `[ble]`.
#[derive(Clone, Debug, Default)]
pub struct BleConfig {
    pub fixed: FixedBle,
    pub live: LiveBle,
}

settings! {
    /// The Bluetooth settings that are read once, at the start.
    pub struct FixedBle {
        variable_prefix: "ble_";
        reloads: false;
        settings {
            radio as "ble": Source = Source::default(),
            adapter: Adapters = Adapters::default(),
            max_devices: Option<u32> = None,
        }
    }
}

settings! {
    /// The Bluetooth settings that a running gateway follows.
    pub struct LiveBle {
        variable_prefix: "ble_";
        reloads: true;
        settings {
            allow_writes: Whom = Whom::default(),
            allow_raw_writes: Whom = Whom::default(),
            allow_pairing: Whom = Whom::default(),
            profiles: Vec<PathBuf> = Vec::new(),
            proxies: ConfiguredProxies = ConfiguredProxies::default(),
        }
        others {
            peripherals: BTreeMap<Address, Peripheral>,
            /// Refusals name this config file.
            file: Option<PathBuf>,
            /// `--pin-env` gives this PIN to one command.
            pin: Option<(Address, Passkey)>,
            proxy_user: super::proxies::ProxyUser,
        }
    }
}

/// A setting of a type that another crate declares, and that is read by its `FromStr`.
#[derive(Clone, Copy, Debug)]
pub struct Parsed<T>(pub T);

/// The table `[ble.peripherals]`.
struct PeripheralTables(BTreeMap<Address, Peripheral>);

/// One table `[ble.peripherals.ADDRESS]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Peripheral {
    /// This is the table's own key, as the operator spelled it.
    #[serde(skip)]
    table_key: String,
    #[serde(deserialize_with = "from_toml")]
    pub name: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub key: Option<Parsed<Key>>,
    #[serde(deserialize_with = "from_toml")]
    pub address: Option<Parsed<Address>>,
    #[serde(deserialize_with = "from_toml")]
    pub profile: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub read_every: Option<Interval>,
    #[serde(deserialize_with = "from_toml")]
    pub allow_writes: Writes,
    #[serde(deserialize_with = "from_toml")]
    pub allow_raw_writes: Writes,
    #[serde(deserialize_with = "from_toml")]
    pub allow_pairing: Option<bool>,
    #[serde(deserialize_with = "from_toml")]
    pub pin: Option<Parsed<Passkey>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Radio {
    #[default]
    Auto,
    Off,
    Sim,
    /// The radio plays a capture of this peripheral. This is known only once the capture has been read.
    Replay(Address),
}

/// The value of the setting `radio`.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub kind: Radio,
    /// If a capture is given, with its speed, it takes the place of `kind`.
    pub replay: Option<(PathBuf, f64)>,
}

/// The peripherals that a right is given for. An empty list grants nothing, and differs from one that is not set.
#[derive(Clone, Debug, Default)]
pub struct Whom(Option<Grants>);

/// What may be written on one peripheral, if that is said.
#[derive(Clone, Debug, Default)]
pub struct Writes(Option<Grant>);

impl Table for BleConfig {
    const NESTED: &[&str] = &["peripherals"];

    fn fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = self.fixed.fields();
        fields.extend(self.live.fields());
        fields
    }

    fn read_nested<'de, A: MapAccess<'de>>(&mut self, _name: &str, map: &mut A) -> Result<(), A::Error> {
        let PeripheralTables(peripherals) = map.next_value()?;
        self.live.peripherals = peripherals;
        Ok(())
    }
}

impl LiveBle {
    /// Returns who may be written to and paired with.
    pub fn guard(&self) -> Guard {
        let mut passkeys = Vec::new();
        for (address, peripheral) in &self.peripherals {
            if let Some(Parsed(pin)) = peripheral.pin {
                passkeys.push((*address, pin));
            }
        }
        passkeys.extend(self.pin);
        Guard {
            writes: self.grants(&self.allow_writes, |peripheral| peripheral.allow_writes.0.clone()),
            raw: self.grants(&self.allow_raw_writes, |peripheral| peripheral.allow_raw_writes.0.clone()),
            pairing: self.grants(&self.allow_pairing, |peripheral| peripheral.allow_pairing.map(whole_or_none)),
            passkeys: passkeys.into_iter().collect(),
            file: self.file.clone(),
            table_keys: self.peripherals.iter().map(|(address, table)| (*address, table.table_key.clone())).collect(),
            command_prefix: String::new(),
        }
    }

    /// Works out one right, from its `list` under `[ble]` and from the `own_grant` in each peripheral's table.
    ///
    /// A right whose list is not set follows `allow_writes`, under `[ble]` and in each table. What a peripheral's table
    /// says of the right itself is the last word.
    fn grants(&self, list: &Whom, own_grant: fn(&Peripheral) -> Option<Grant>) -> Grants {
        let follows_writes = list.0.is_none();
        let list = if follows_writes { &self.allow_writes } else { list };
        let mut grants = list.0.clone().unwrap_or_default();
        for (address, peripheral) in &self.peripherals {
            let mut grant = own_grant(peripheral);
            if grant.is_none() && follows_writes {
                grant.clone_from(&peripheral.allow_writes.0);
            }
            if let Some(grant) = grant {
                grants.peripherals.insert(*address, grant);
            }
        }
        grants
    }

    /// Tells the gateway what these settings say of single peripherals, and which ids it should find.
    pub(super) fn tell_gateway(&self, gateway: &mut LiveConfig) {
        for (address, peripheral) in &self.peripherals {
            let table = RadioTable {
                name: peripheral.name.clone(),
                has_key: peripheral.key.is_some(),
                read_every: peripheral.read_every,
                allow_writes: peripheral.allow_writes.0.as_ref().map(|grant| *grant != whole_or_none(false)),
            };
            gateway.devices.add_radio_table(address.device_id(), table);
        }
        if let Whom(Some(grants)) = &self.allow_writes {
            let ids = grants.peripherals.keys().map(|address| address.device_id()).collect();
            let place = match &self.file {
                Some(file) if !is_variable_set("ble_allow_writes") => {
                    format!("`allow_writes` under [ble] in {}", file.display())
                }
                _ => variable_name("ble_allow_writes"),
            };
            gateway.devices.write_list = WriteList { has_all: grants.everywhere, ids, place };
        }
        for (key, id) in self.granted_ids() {
            gateway.named_ids.push(NamedId { list: format!("{key} under [ble]"), id });
        }
    }

    /// Returns each peripheral that a list of grants names, with the key of that list.
    fn granted_ids(&self) -> BTreeSet<(&'static str, String)> {
        let lists = [
            ("allow_writes", &self.allow_writes),
            ("allow_raw_writes", &self.allow_raw_writes),
            ("allow_pairing", &self.allow_pairing),
        ];
        let mut ids = BTreeSet::new();
        for (key, Whom(grants)) in lists {
            if let Some(grants) = grants {
                ids.extend(grants.peripherals.keys().map(|address| (key, address.device_id())));
            }
        }
        ids
    }
}

impl Whom {
    /// Grants the right for one more peripheral, as a command's own flag does.
    pub fn add(&mut self, address: Address) {
        self.0.get_or_insert_default().grant(address, Grant::Whole);
    }
}

fn whole_or_none(is_granted: bool) -> Grant {
    if is_granted { Grant::Whole } else { Grant::Only(Vec::new()) }
}

/// An address has several spellings, so TOML alone would let one peripheral have two tables.
impl<'de> Deserialize<'de> for PeripheralTables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut peripherals = BTreeMap::new();
        for (key, peripheral) in BTreeMap::<String, Peripheral>::deserialize(deserializer)? {
            let address: Address = key.parse().map_err(D::Error::custom)?;
            match peripheral.address {
                Some(Parsed(Address::Platform(_))) => {
                    return Err(D::Error::custom(format!("the `address` of {address} must be like A4:C1:38:0A:1B:2C")));
                }
                Some(Parsed(stated)) if address.mac().is_some() && stated != address => {
                    let message = format!("{address} cannot have another `address`; that key is for the ids of macOS");
                    return Err(D::Error::custom(message));
                }
                _ => {}
            }
            if peripherals.insert(address, Peripheral { table_key: key, ..peripheral }).is_some() {
                return Err(D::Error::custom(format!("the peripheral {address} is given twice")));
            }
        }
        Ok(Self(peripherals))
    }
}

impl Setting for Source {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some((kind, file)) if kind.eq_ignore_ascii_case("replay") => {
                Ok(Self { replay: Some((PathBuf::from_text(file)?, 1.0)), ..Self::default() })
            }
            _ => Ok(Self { kind: Radio::from_text(text)?, replay: None }),
        }
    }

    fn anchor(&mut self, folder: &Path) {
        if let Some((file, _)) = &mut self.replay {
            file.anchor(folder);
        }
    }
}

impl Setting for Radio {
    fn from_text(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "sim" => Ok(Self::Sim),
            _ => match bool::from_text(text) {
                Ok(true) => Ok(Self::Auto),
                Ok(false) => Ok(Self::Off),
                Err(_) => Err(format!("expected auto, off, sim or replay:FILE, not {text:?}")),
            },
        }
    }
}

impl<T: FromStr<Err: Display>> Setting for Parsed<T> {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(value) => Ok(Self(value)),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl Setting for Whom {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::from_items(Vec::from_text(text)?)
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        let mut grants = Grants::default();
        for item in items {
            if item.eq_ignore_ascii_case("all") {
                grants.everywhere = true;
            } else if let Ok(address) = item.parse() {
                grants.grant(address, Grant::Whole);
            } else if !item.eq_ignore_ascii_case("none") {
                // A name is not taken, since any peripheral can advertise any name.
                return Err(format!("expected all, none, or ids such as ble-a4c1380a1b2c, not {item:?}"));
            }
        }
        Ok(Self(Some(grants)))
    }
}

impl Setting for Writes {
    fn from_text(text: &str) -> Result<Self, String> {
        match bool::from_text(text) {
            Ok(is_granted) => Ok(Self(Some(whole_or_none(is_granted)))),
            Err(_) => Self::from_items(vec![text.into()]),
        }
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        let characteristics = items.iter().map(|item| item.parse()).collect::<Result<_, _>>()?;
        Ok(Self(Some(Grant::Only(characteristics))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::FullConfig;

    #[test]
    fn raw_writes_and_pairing_follow_allow_writes_only_where_they_are_not_set() {
        const ID: &str = "ble-a4c1380a1b2c";
        for (general, own, granted) in [
            ("", "", [false, false, false]),
            ("allow_writes = 'all'", "", [true, true, true]),
            ("allow_writes = 'all', allow_raw_writes = 'none'", "", [true, false, true]),
            ("allow_writes = 'all', allow_raw_writes = [], allow_pairing = []", "", [true, false, false]),
            ("allow_raw_writes = ''", "allow_writes = true", [true, false, true]),
            ("allow_raw_writes = ['A4:C1:38:0A:1B:2C']", "", [false, true, false]),
            ("allow_writes = 'all'", "allow_writes = ['fff1']", [true, true, false]),
            ("allow_raw_writes = 'all', allow_pairing = 'all'", "allow_writes = false", [false, false, true]),
            ("allow_pairing = 'none'", "allow_pairing = true, allow_raw_writes = true", [false, true, true]),
        ] {
            let text = format!("[ble]\n{}\nperipherals.{ID} = {{ {own} }}", general.replace(", ", "\n"));
            let guard = toml::from_str::<FullConfig>(&text).unwrap().ble.live.guard();
            let address = ID.parse().unwrap();
            let checks = [Guard::check_peripheral, Guard::check_raw_peripheral, Guard::check_pairing];
            assert_eq!(checks.map(|check| check(&guard, address).is_ok()), granted, "{text}");
        }
    }
}
