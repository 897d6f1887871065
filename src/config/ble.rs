//! The `[ble]` table, and the variables that start with `BMAHS_BLE`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use bmahs_ble::{
    guard::{Grant, Grants, Guard},
    radio::Passkey,
};
use bmahs_ble_decode::{Address, Key};
use bmahs_gateway::{
    config::{Field, LiveConfig, NamedId, Setting, from_toml},
    settings,
};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess},
};

use super::table::Table;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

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
            adapter: Option<Parsed<Address>> = None,
            max_devices: Option<u32> = None,
        }
        others {
            /// A `ble` command sets this, because its files are paths.
            takes_paths: bool,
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
        }
        others {
            peripherals: BTreeMap<Address, Peripheral>,
            /// Refusals name this config file.
            file: Option<PathBuf>,
            /// `--pin-env` gives this PIN to one command.
            pin: Option<(Address, Passkey)>,
        }
    }
}

/// A setting of a type that another crate declares, and that is read by its `FromStr`.
#[derive(Clone, Copy, Debug)]
pub struct Parsed<T>(pub T);

/// The table `[ble.peripherals]`.
struct PeripheralTables(BTreeMap<Address, Peripheral>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Peripheral {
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
    /// Of the peripheral in a capture, once that has been read.
    Replay(Address),
}

#[derive(Clone, Debug, Default)]
pub struct Source {
    pub kind: Radio,
    /// A capture and its speed, which take the place of `kind`.
    pub replay: Option<(PathBuf, f64)>,
}

/// The peripherals that a right is given for. An empty list grants nothing, and differs from one that is not set.
#[derive(Clone, Debug, Default)]
pub struct Whom(Option<Grants>);

/// What may be written on one peripheral, if that is said.
#[derive(Clone, Debug, Default)]
pub struct Writes(Option<Grant>);

#[derive(Clone, Copy, Debug)]
pub struct Interval(pub Duration);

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
    /// The grants of raw writes and of pairing are those of `allow_writes` unless they are set. What is said of one
    /// peripheral is the last word on it.
    pub fn guard(&self) -> Guard {
        let grants = |Whom(general): &Whom, own: fn(&Peripheral) -> Option<Grant>| {
            let mut grants = general.clone().or(self.allow_writes.0.clone()).unwrap_or_default();
            grants.peripherals.extend(self.peripherals.iter().filter_map(|(address, peripheral)| {
                let followed = peripheral.allow_writes.0.clone().filter(|_| general.is_none());
                Some((*address, own(peripheral).or(followed)?))
            }));
            grants
        };
        let pins = self.peripherals.iter().filter_map(|(address, peripheral)| Some((*address, peripheral.pin?.0)));
        Guard {
            writes: grants(&self.allow_writes, |it| it.allow_writes.0.clone()),
            raw: grants(&self.allow_raw_writes, |it| it.allow_raw_writes.0.clone()),
            pairing: grants(&self.allow_pairing, |it| it.allow_pairing.map(whole_or_none)),
            passkeys: pins.chain(self.pin).collect(),
            file: self.file.clone(),
        }
    }

    /// Gives the gateway the names that its rules can use for peripherals, and the ids that it should find.
    pub(super) fn tell_gateway(&self, gateway: &mut LiveConfig) {
        for (address, peripheral) in &self.peripherals {
            if let Some(name) = &peripheral.name {
                gateway.devices.name_peripheral(address.device_id(), name);
            }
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
    /// For a command's own flags.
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
            if peripherals.insert(address, peripheral).is_some() {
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
        match (&*text.to_ascii_lowercase(), bool::from_text(text)) {
            ("auto", _) | (_, Ok(true)) => Ok(Self::Auto),
            ("sim", _) => Ok(Self::Sim),
            (_, Ok(false)) => Ok(Self::Off),
            _ => Err(format!("expected auto, off, sim or replay:FILE, not {text:?}")),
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
            match (&*item.to_ascii_lowercase(), item.parse()) {
                ("all", _) => grants.everywhere = true,
                ("none", _) => {}
                (_, Ok(address)) => grants.grant(address, Grant::Whole),
                // A name is not taken, since any peripheral can advertise any name.
                _ => return Err(format!("expected all, none, or ids such as ble-a4c1380a1b2c, not {item:?}")),
            }
        }
        Ok(Self(Some(grants)))
    }
}

impl Setting for Writes {
    fn from_text(text: &str) -> Result<Self, String> {
        bool::from_text(text).map(|all| Self(Some(whole_or_none(all)))).or_else(|_| Self::from_items(vec![text.into()]))
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        Ok(Self(Some(Grant::Only(items.iter().map(|item| item.parse()).collect::<Result<_, _>>()?))))
    }
}

impl Setting for Interval {
    fn from_text(text: &str) -> Result<Self, String> {
        let interval = Duration::from_text(text)?;
        if interval < SHORTEST_INTERVAL { Err("expected 1 second or more".into()) } else { Ok(Self(interval)) }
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
