//! Making the Bluetooth LE bridge that the settings ask for.

mod adapters;
pub mod discovery;
mod radios;
pub mod reservation;
pub mod stored;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, error::Error, path::PathBuf, sync::Arc, time::Duration};

use bmahs_ble::{
    Bridge, PeripheralSettings, Settings,
    guard::{Grant, Guard},
    profile::{ProfilePaths, Profiles},
    radio::{Absent, NamedRadio, Radio, sim::Sim},
};
use bmahs_ble_decode::{Address, profile::ProfileError};
use bmahs_ble_workbench::{
    Workbench,
    evidence::{Files, Recording},
    replay::Replay,
};
use bmahs_source::Provider;
use tokio::sync::watch;

use bmahs_gateway::config::{Config, LiveConfig, devices::Devices};

use self::{
    adapters::AdapterList,
    radios::{RadioFollower, RadioList},
    stored::BondFile,
};
use crate::config::{
    ble::{self, BleConfig, LiveBle, Parsed},
    command_prefix, user_dir, without_secrets,
};

/// The bridge, and the kind of radio that was chosen for it at the start.
pub struct Bluetooth {
    bridge: Arc<Bridge>,
    /// Only real radios come and go.
    follower: Option<RadioFollower>,
    kind: ble::Radio,
    drafts: Option<PathBuf>,
    command_prefix: String,
}

impl Bluetooth {
    /// Reads the operator's profiles, so that a mistake in one stops start-up. The radio is not touched yet.
    pub fn new(config: &Config, ble: &BleConfig, devices: &Devices, is_demo: bool) -> Result<Self, Box<dyn Error>> {
        let recording = match &ble.fixed.radio.replay {
            Some((file, speed)) => Some(Recording::load(file, *speed)?),
            None => None,
        };
        let kind = match (&recording, ble.fixed.radio.kind) {
            (Some(recording), _) => ble::Radio::Replay(recording.capture.device.address()),
            (None, ble::Radio::Auto) if is_demo => ble::Radio::Sim,
            (None, kind) => kind,
        };
        let drafts = drafts_dir(config, kind);
        let mut settings = match kind {
            ble::Radio::Off => Settings::default(),
            _ => bridge_settings(ble, devices, kind, drafts.clone())?,
        };
        let command_prefix = command_prefix(config);
        settings.guard = guard(&ble.live, devices, &command_prefix);
        let only = |radio: Arc<dyn Radio>| vec![NamedRadio::adapter(radio)];
        let mut list = None;
        let radios = match (recording, kind) {
            // Nothing that is replayed is stored, where it would pass for a reading.
            (Some(recording), _) => {
                settings.search = Duration::ZERO;
                only(Arc::new(Replay::new(recording)))
            }
            (None, ble::Radio::Off | ble::Radio::Replay(_)) => {
                only(Arc::new(Absent("it is turned off by BMAHS_BLE or the configuration")))
            }
            (None, ble::Radio::Auto) => {
                settings.store = store_file(config, "ble.sqlite");
                if let Ok(folder) = config.state() {
                    settings.bonds = Arc::new(BondFile(folder));
                }
                list.insert(RadioList::new(AdapterList::new(&ble.fixed.adapter)?, config, &ble.live)).radios()
            }
            (None, ble::Radio::Sim) => {
                // All of the simulated house is heard at once, so there is never more to wait for.
                settings.search = Duration::ZERO;
                if is_demo {
                    settings.past = Some(Sim::past_of_house());
                } else {
                    settings.store = store_file(config, "ble-sim.sqlite");
                }
                only(Arc::new(Sim::house()))
            }
        };
        let files = Files {
            captures: config.captures().ok(),
            workflows: user_dir().map(|folder| folder.join("workflows")),
            takes_paths: false,
        };
        let bridge = Arc::new(Bridge::new(radios, settings)?.with_adapter(Workbench { files }));
        let follower = list.map(|list| RadioFollower::new(bridge.clone(), list));
        Ok(Self { bridge, follower, kind, drafts, command_prefix })
    }

    pub fn providers(&self) -> Vec<Arc<dyn Provider>> {
        let mut providers: Vec<Arc<dyn Provider>> = vec![self.bridge.clone()];
        if let Some(follower) = &self.follower {
            providers.push(Arc::new(follower.clone()));
        }
        providers
    }

    /// Returns true if the radio is simulated or replays a capture.
    pub fn is_simulation(&self) -> bool {
        matches!(self.kind, ble::Radio::Sim | ble::Radio::Replay(_))
    }

    /// Follows the proxies, the grants, the peripherals' settings and the paths of profiles.
    pub async fn follow(self, reloads: watch::Receiver<LiveBle>, settings: watch::Receiver<Arc<LiveConfig>>) {
        let follow_radios = async {
            if let Some(follower) = self.follower.clone() {
                follower.run().await;
            }
        };
        tokio::join!(self.follow_settings(reloads, settings), follow_radios);
    }

    async fn follow_settings(
        &self,
        mut reloads: watch::Receiver<LiveBle>,
        mut settings: watch::Receiver<Arc<LiveConfig>>,
    ) {
        loop {
            let changed = tokio::select! {
                changed = reloads.changed() => changed,
                changed = settings.changed() => changed,
            };
            if changed.is_err() {
                return;
            }
            let live = reloads.borrow_and_update().clone();
            if let Some(follower) = &self.follower {
                follower.set_configured(live.proxies.clone()).await;
            }
            let gateway = settings.borrow_and_update().clone();
            let guard = guard(&live, &gateway.devices, &self.command_prefix);
            let peripherals = peripheral_settings(&live, &gateway.devices, self.kind);
            self.bridge.reconfigure(guard, peripherals, profile_paths(&live, self.kind, self.drafts.clone())).await;
        }
    }
}

/// Returns the profiles that a gateway would start with.
pub fn profiles(config: &Config, ble: &BleConfig) -> Result<Profiles, ProfileError> {
    let kind = ble.fixed.radio.kind;
    Profiles::load(profile_paths(&ble.live, kind, drafts_dir(config, kind)))
}

/// Returns the profiles and keys that a gateway would decode with. They apply even where the radio is turned off.
pub fn decoding(config: &Config, ble: &BleConfig, devices: &Devices) -> Result<Settings, Box<dyn Error>> {
    bridge_settings(ble, devices, ble::Radio::Auto, drafts_dir(config, ble.fixed.radio.kind))
}

/// Returns the grants of the settings, and those of `device set`, which are for typed operations alone.
fn guard(live: &LiveBle, devices: &Devices, command_prefix: &str) -> Guard {
    let mut guard = Guard { command_prefix: command_prefix.to_owned(), ..live.guard() };
    for (id, stored) in &devices.all_stored().devices {
        if stored.allow_writes
            && let Some(address) = Address::from_device_id(id)
        {
            // What the peripheral's own table says is the last word.
            guard.writes.peripherals.entry(address).or_insert(Grant::Whole);
        }
    }
    guard
}

fn drafts_dir(config: &Config, kind: ble::Radio) -> Option<PathBuf> {
    let name = if kind == ble::Radio::Sim { "drafts-sim" } else { "drafts" };
    Some(config.state().ok()?.join(name))
}

fn store_file(config: &Config, name: &str) -> Option<PathBuf> {
    match config.state() {
        Ok(folder) => Some(folder.join(name)),
        Err(error) => {
            tracing::warn!("Bluetooth readings are not kept: {error}");
            None
        }
    }
}

/// Returns the settings that do not depend on how the radio is made. It fails if a profile is unsound or missing.
fn bridge_settings(
    ble: &BleConfig,
    devices: &Devices,
    kind: ble::Radio,
    drafts: Option<PathBuf>,
) -> Result<Settings, Box<dyn Error>> {
    let profiles = Profiles::load(profile_paths(&ble.live, kind, drafts))?;
    for peripheral in ble.live.peripherals.values() {
        if let Some(name) = &peripheral.profile
            && profiles.installed(name).is_none()
        {
            let message = format!("the configuration names the profile {name:?}, and there is none");
            return Err(without_secrets(&message).into());
        }
    }
    let peripherals = peripheral_settings(&ble.live, devices, kind);
    let mut settings = Settings { profiles, peripherals, ..Settings::default() };
    if let Some(max_devices) = ble.fixed.max_devices {
        settings.max_devices = max_devices as usize;
    }
    Ok(settings)
}

fn profile_paths(live: &LiveBle, kind: ble::Radio, drafts: Option<PathBuf>) -> ProfilePaths {
    if kind == ble::Radio::Off {
        return ProfilePaths::default();
    }
    ProfilePaths { named: live.profiles.clone(), usual: user_dir().map(|folder| folder.join("profiles")), drafts }
}

/// Returns the operator's settings for each peripheral that this kind of radio could reach.
fn peripheral_settings(live: &LiveBle, devices: &Devices, kind: ble::Radio) -> HashMap<Address, PeripheralSettings> {
    let mut all = HashMap::new();
    for (address, table) in &live.peripherals {
        let settings = PeripheralSettings {
            key: table.key.clone().map(|Parsed(key)| key),
            is_key_in_file: table.key.is_some(),
            address: table.address.and_then(|Parsed(address)| address.mac()),
            profile: table.profile.clone(),
            read_every: None,
        };
        all.insert(*address, settings);
    }
    for id in devices.ids() {
        let Some(address) = Address::from_device_id(&id) else { continue };
        if let Some(interval) = devices.read_every(&id) {
            all.entry(address).or_default().read_every = Some(interval);
        }
        let Some(stored_key) = devices.stored(&id).and_then(|stored| stored.key.as_ref()) else { continue };
        match stored_key.expose().parse() {
            Ok(key) => {
                // A key in the config file comes first.
                all.entry(address).or_default().key.get_or_insert(key);
            }
            Err(error) => tracing::error!("the stored key of {id} is not used: {error}"),
        }
    }
    all.retain(|address, _| can_reach(kind, *address));
    all
}

/// Returns true if the peripheral can be there. Real peripherals are not mixed into the simulated house or a replay.
fn can_reach(kind: ble::Radio, address: Address) -> bool {
    match kind {
        ble::Radio::Auto => true,
        ble::Radio::Off => false,
        ble::Radio::Sim => Sim::house().has(address),
        ble::Radio::Replay(replayed) => replayed == address,
    }
}
