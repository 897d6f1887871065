use std::{collections::HashMap, path::PathBuf, time::Duration};

use bmahs_ble_decode::{Address, Key};

use crate::{central::SEARCH, guard::Guard, history::Past, profile::Profiles};

/// What the operator decides. The default keeps nothing on disk and writes to no peripheral.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The SQLite file for peripherals, their last readings and their history.
    pub store: Option<PathBuf>,
    pub profiles: Profiles,
    pub guard: Guard,
    /// These are devices whether or not they have been heard.
    pub peripherals: HashMap<Address, PeripheralSettings>,
    /// The most peripherals that become devices merely by being recognised.
    pub max_devices: usize,
    /// How long a call for an unknown id or name listens for it.
    pub search: Duration,
    /// A history for simulated sensors to start with.
    pub past: Option<Past>,
}

#[derive(Clone, Debug, Default)]
pub struct PeripheralSettings {
    pub name: Option<String>,
    pub key: Option<Key>,
    /// Its Bluetooth address, which decrypting needs, on a system that hides addresses.
    pub address: Option<[u8; 6]>,
    /// The name of a profile to use, whatever the match rules say.
    pub profile: Option<String>,
    /// Connect and read this often, so that `read` is answered from memory.
    pub read_every: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            store: None,
            profiles: Profiles::default(),
            guard: Guard::default(),
            peripherals: HashMap::new(),
            max_devices: 256,
            search: SEARCH,
            past: None,
        }
    }
}
