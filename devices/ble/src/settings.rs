//! What the operator decides about Bluetooth.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use bmahs_ble_decode::{Address, Key};

use crate::{BondStore, SimulatedPast, bonds::BondsInMemory, central::SEARCH_TIMEOUT, guard::Guard, profile::Profiles};

/// A bridge starts with these. The default keeps nothing on disk and writes to no peripheral.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This SQLite file keeps peripherals and their last readings. Without one, their history stays in memory too.
    pub store: Option<PathBuf>,
    pub bonds: Arc<dyn BondStore>,
    pub profiles: Profiles,
    pub guard: Guard,
    /// These are devices whether or not they have been heard.
    pub peripherals: HashMap<Address, PeripheralSettings>,
    /// No more than this many peripherals become devices merely by being recognised.
    pub max_devices: usize,
    /// A call for an unknown id or name listens for it this long.
    pub search: Duration,
    /// Simulated sensors start with this history.
    pub past: Option<SimulatedPast>,
}

/// The operator can say these things of a single peripheral.
#[derive(Clone, Debug, Default)]
pub struct PeripheralSettings {
    pub key: Option<Key>,
    /// This is true if the key is from the config file, where a wrong one then has to be mended.
    pub is_key_in_file: bool,
    /// Decrypting needs its Bluetooth address, which the operator gives here on a system that hides addresses.
    pub address: Option<[u8; 6]>,
    /// The profile with this name is used, whatever the match rules say.
    pub profile: Option<String>,
    /// Connect and read this often, so that `read` is answered from memory.
    pub read_every: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            store: None,
            bonds: Arc::new(BondsInMemory::default()),
            profiles: Profiles::default(),
            guard: Guard::default(),
            peripherals: HashMap::new(),
            max_devices: 256,
            search: SEARCH_TIMEOUT,
            past: None,
        }
    }
}
