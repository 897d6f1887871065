//! The files in the state folder that say which proxies were added, and which peripherals they are paired with.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use bmahs_ble::{
    BondStore,
    radio::esphome::{ProxyAddress, ProxyKey, ProxySettings},
};
use bmahs_ble_decode::Address;
use bmahs_gateway::state::{FileContent, Store};
use serde::{Deserialize, Serialize, Serializer};

use crate::config::proxies::{ConfiguredProxies, MAX_PROXIES, NamedProxy};

/// These are the proxies of `ble proxy add`.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredProxies {
    pub proxies: Vec<StoredProxy>,
    /// These are the latest runs of `add`, the oldest first. Each lets a running gateway take that proxy back, once.
    #[serde(default)]
    additions: Vec<Addition>,
}

#[derive(Serialize, Deserialize)]
struct Addition {
    number: u64,
    address: ProxyAddress,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredProxy {
    pub address: ProxyAddress,
    #[serde(serialize_with = "expose_key")]
    pub key: Option<ProxyKey>,
    /// The node had this MAC address when it was added.
    pub mac: Address,
    pub name: String,
    pub room: Option<String>,
}

/// This has the key of a radio for each peripheral that is paired with a proxy.
#[derive(Default, Serialize, Deserialize)]
struct StoredBonds {
    radios: BTreeMap<String, String>,
}

/// This keeps the bonds in the state folder that it names.
#[derive(Debug)]
pub struct BondFile(pub PathBuf);

impl FileContent for StoredProxies {
    const FILE: &str = "proxies.json";
}

impl FileContent for StoredBonds {
    const FILE: &str = "bonds.json";
}

impl StoredProxies {
    pub fn read(state_dir: &Path) -> io::Result<Self> {
        Ok(Store::new(state_dir).read()?.unwrap_or_default())
    }

    /// Notes that the operator has asked for the proxy at that address, which the settings may name instead.
    pub fn note_addition(&mut self, address: ProxyAddress) {
        let number = self.last_addition().saturating_add(1);
        if self.additions.len() >= MAX_PROXIES {
            self.additions.remove(0);
        }
        self.additions.push(Addition { number, address });
    }

    /// Returns the number of the latest addition, or zero.
    pub fn last_addition(&self) -> u64 {
        self.additions.last().map_or(0, |addition| addition.number)
    }

    /// Returns true if the operator has asked for that proxy since the addition with the number `after`.
    pub fn was_added_after(&self, after: u64, address: &ProxyAddress) -> bool {
        self.additions.iter().any(|addition| addition.number > after && addition.address == *address)
    }

    /// Returns the proxies to use. Where both name an address, the settings win.
    pub fn merged_with(&self, configured: &ConfiguredProxies) -> Vec<NamedProxy> {
        let mut all = configured.proxies.clone();
        if configured.is_none {
            return all;
        }
        for stored in &self.proxies {
            if !configured.proxies.iter().any(|proxy| proxy.settings.address == stored.address) {
                all.push(stored.clone().into());
            }
        }
        all
    }
}

impl From<StoredProxy> for NamedProxy {
    fn from(StoredProxy { address, key, mac, name, room }: StoredProxy) -> Self {
        Self { settings: ProxySettings { address, key, mac: Some(mac) }, name, room }
    }
}

impl BondStore for BondFile {
    fn get(&self, peripheral: Address) -> io::Result<Option<String>> {
        let mut bonds: StoredBonds = Store::new(&self.0).read()?.unwrap_or_default();
        Ok(bonds.radios.remove(&peripheral.device_id()))
    }

    fn set(&self, peripheral: Address, radio: Option<String>) -> io::Result<()> {
        Store::new(&self.0).update(|bonds: &mut StoredBonds| {
            match radio {
                Some(radio) => bonds.radios.insert(peripheral.device_id(), radio),
                None => bonds.radios.remove(&peripheral.device_id()),
            };
            Ok(())
        })
    }
}

fn expose_key<S: Serializer>(key: &Option<ProxyKey>, serializer: S) -> Result<S::Ok, S::Error> {
    key.as_ref().map(ProxyKey::expose).serialize(serializer)
}
