//! The `[ble]` table, and the variables that start with `BMAHS_BLE`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use bmahs_ble::{
    decode::Key,
    guard::{Grant, Grants, Guard, Passkey},
    radio::{Address, Selector},
};
use serde::{Deserialize, Deserializer, de::Error};

use super::{ConfigError, Setting, setting::from_toml, variable};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ble {
    #[serde(deserialize_with = "from_toml")]
    pub radio: Source,
    /// Set by a `ble` command, whose files are paths.
    #[serde(skip)]
    pub takes_paths: bool,
    #[serde(deserialize_with = "from_toml")]
    pub adapter: Option<Address>,
    #[serde(deserialize_with = "from_toml")]
    pub allow_writes: Vec<Writable>,
    #[serde(deserialize_with = "from_toml")]
    pub allow_raw_writes: Vec<Writable>,
    #[serde(deserialize_with = "from_toml")]
    pub allow_pairing: Vec<Writable>,
    /// From `--pin-env`, for one command.
    #[serde(skip)]
    pub pin: Option<(Address, Passkey)>,
    #[serde(deserialize_with = "from_toml")]
    pub profiles: Vec<PathBuf>,
    #[serde(deserialize_with = "from_toml")]
    pub max_devices: Option<u32>,
    #[serde(deserialize_with = "peripherals")]
    pub peripherals: BTreeMap<Address, Peripheral>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Peripheral {
    #[serde(deserialize_with = "from_toml")]
    pub name: Option<String>,
    #[serde(deserialize_with = "from_toml")]
    pub key: Option<Key>,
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
    pub pin: Option<Passkey>,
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

#[derive(Clone, Copy, Debug)]
pub enum Writable {
    /// Makes a list that grants nothing differ from one that is not set.
    Nothing,
    All,
    One(Address),
}

#[derive(Clone, Debug, Default)]
pub enum Writes {
    #[default]
    Unsaid,
    Whole(bool),
    Only(Vec<Selector>),
}

#[derive(Clone, Copy, Debug)]
pub struct Interval(pub Duration);

impl Ble {
    /// A guard with the grants of raw writes and of pairing, which are those of `allow_writes` unless they are set.
    /// What is said of one peripheral is the last word on it.
    pub fn workbench_guard(&self) -> Guard {
        let grants = |general: &[Writable], own: fn(&Peripheral) -> Writes| {
            let (mut grants, follows) = (Grants::default(), general.is_empty());
            for writable in if follows { &self.allow_writes } else { general } {
                match writable {
                    Writable::Nothing => {}
                    Writable::All => grants.everywhere = true,
                    Writable::One(address) => _ = grants.peripherals.insert(*address, Grant::Whole),
                }
            }
            for (address, peripheral) in &self.peripherals {
                let said = match own(peripheral) {
                    Writes::Unsaid if follows => peripheral.allow_writes.clone(),
                    said => said,
                };
                let grant = match said {
                    Writes::Unsaid => continue,
                    Writes::Whole(true) => Grant::Whole,
                    Writes::Whole(false) => Grant::Only(Vec::new()),
                    Writes::Only(characteristics) => Grant::Only(characteristics),
                };
                grants.peripherals.insert(*address, grant);
            }
            grants
        };
        let mut guard = Guard::default();
        guard.raw = grants(&self.allow_raw_writes, |it| it.allow_raw_writes.clone());
        guard.pairing = grants(&self.allow_pairing, |it| it.allow_pairing.map_or(Writes::Unsaid, Writes::Whole));
        // A grant of some characteristics is none of pairing.
        guard
            .pairing
            .peripherals
            .values_mut()
            .filter(|grant| **grant != Grant::Whole)
            .for_each(|grant| *grant = Grant::Only(Vec::new()));
        let pins = self.peripherals.iter().filter_map(|(address, peripheral)| Some((*address, peripheral.pin?)));
        guard.passkeys = pins.chain(self.pin).collect();
        guard
    }

    pub(super) fn apply_variables(&mut self) -> Result<(), ConfigError> {
        fn apply<T: Setting>(name: &str, setting: &mut T) -> Result<(), ConfigError> {
            variable(name).map(|value| value.into_iter().for_each(|value| *setting = value))
        }
        apply("ble", &mut self.radio)?;
        apply("ble_adapter", &mut self.adapter)?;
        apply("ble_allow_writes", &mut self.allow_writes)?;
        apply("ble_allow_raw_writes", &mut self.allow_raw_writes)?;
        apply("ble_allow_pairing", &mut self.allow_pairing)?;
        apply("ble_profiles", &mut self.profiles)?;
        apply("ble_max_devices", &mut self.max_devices)
    }
}

/// An address has several spellings, so TOML alone would let one peripheral have two tables.
fn peripherals<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Address, Peripheral>, D::Error> {
    let mut peripherals = BTreeMap::new();
    for (key, peripheral) in BTreeMap::<String, Peripheral>::deserialize(deserializer)? {
        let address = Address::from_text(&key).map_err(D::Error::custom)?;
        if peripherals.insert(address, peripheral).is_some() {
            return Err(D::Error::custom(format!("the peripheral {address} is given twice")));
        }
    }
    Ok(peripherals)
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

impl Setting for Address {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error| format!("{error}"))
    }
}

impl Setting for Writable {
    fn from_text(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::Nothing);
        }
        // A name is not taken, since any peripheral can advertise any name.
        text.parse()
            .map(Self::One)
            .map_err(|_| format!("expected all, none, or ids such as ble-a4c1380a1b2c, not {text:?}"))
    }
}

impl Setting for Writes {
    fn from_text(text: &str) -> Result<Self, String> {
        bool::from_text(text).map(Self::Whole).or_else(|_| Self::from_items(vec![text.into()]))
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        items.iter().map(|item| item.parse()).collect::<Result<_, _>>().map(Self::Only)
    }
}

impl Setting for Key {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error| format!("{error}"))
    }
}

impl Setting for Passkey {
    fn from_text(text: &str) -> Result<Self, String> {
        Ok(text.parse()?)
    }
}

impl Setting for Interval {
    fn from_text(text: &str) -> Result<Self, String> {
        let interval = Duration::from_text(text)?;
        if interval < SHORTEST_INTERVAL { Err("expected 1 second or more".into()) } else { Ok(Self(interval)) }
    }
}
