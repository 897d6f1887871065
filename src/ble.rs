//! Making the Bluetooth LE bridge that the settings ask for.

mod adapters;
pub mod discovery;
mod radios;
pub mod reservation;
pub mod stored;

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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use bmahs_ble::radio::sim::{Fault, Peripheral};
    use bmahs_ble_decode::uuid16;
    use bmahs_device::Progress;
    use bmahs_gateway::{
        Gateway,
        owner::Owner,
        session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
        wait::{self, EventFilter},
    };
    use bmahs_protocol::Fields;

    use super::*;
    use crate::config::FullConfig;

    /// Returns the events called `name` that come within some seconds.
    async fn wait(session: &Session, devices: &[&str], name: &str) -> Vec<Fields> {
        let devices = devices.iter().map(|id| id.to_string()).collect();
        let wanted = EventFilter { devices, name: Some(name.into()), ..EventFilter::default() };
        wait::events(session, &wanted, None, Duration::from_secs(8), &session.context(Progress::default()))
            .await
            .unwrap()
            .events
    }

    fn start(sim: &Sim, scratch: &Path) -> Arc<Session> {
        start_with(sim, scratch, Settings::default())
    }

    fn start_with(sim: &Sim, scratch: &Path, settings: Settings) -> Arc<Session> {
        let bridge = Bridge::on_runtime(Arc::new(sim.clone()), settings, tokio::runtime::Handle::current());
        let gateway = Gateway::start(Config::confined(scratch), FullConfig::default().live, vec![Arc::new(bridge)]);
        Owner::new(&gateway, "ann", SessionOptions::default()).session
    }

    #[tokio::test(start_paused = true)]
    async fn a_configured_peripheral_is_listened_for_before_its_control_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let sim = Sim::default();
        let [curtain, absent] = [1, 2].map(|last| Address::Mac([0xc2, 0, 0, 0, 0, last]));
        let settings = Settings {
            profiles: Profiles::load(ProfilePaths::default()).unwrap(),
            peripherals: [curtain, absent].map(|address| (address, PeripheralSettings::default())).into(),
            ..Settings::default()
        };
        let session = start_with(&sim, scratch.path(), settings);
        let context = session.context(Progress::default());
        let stop = async |address: Address| {
            let args = CallArgs::Json(&Fields::new());
            session
                .call(CallTarget::Named(&address.device_id()), "stop", args, Intent::Any, &context)
                .await
                .outcome
                .unwrap_err()
        };
        let (refusal, ()) = tokio::join!(stop(curtain), async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            sim.add(Peripheral::new(curtain, "Curtain"));
            tokio::time::sleep(Duration::from_secs(2)).await;
            sim.add(Peripheral::new(curtain, "Curtain").service_data(uuid16(0xfd3d), &[b'c', 0xc0, 80, 0, 0x51, 0]));
        });
        assert_eq!(refusal.code.name(), "denied", "it has the control, and lacks only the grant");
        assert!(stop(absent).await.message.contains("not been heard yet"));
    }

    #[tokio::test(start_paused = true)]
    async fn the_press_that_makes_a_button_a_device_is_an_event_too() {
        let scratch = tempfile::tempdir().unwrap();
        let sim = Sim::default();
        let session = start(&sim, scratch.path());
        let button = Peripheral::new(Address::Mac([0xc2; 6]), "Bell").service_data(uuid16(0xfcd2), &[0x44, 0x3a, 1]);
        let (events, ()) = tokio::join!(wait(&session, &[], "button"), async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            assert!(sim.advertise(button.sighting));
        });
        assert_eq!(events[0]["data"]["what"], "press");
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_that_names_no_device_says_that_it_missed_a_suspension_even_as_it_wakes() {
        let scratch = tempfile::tempdir().unwrap();
        let session = start(&Sim::house(), scratch.path());
        assert!(wait(&session, &[], "never sent").await.is_empty());
        let (events, ()) = tokio::join!(wait(&session, &[], "never sent"), async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            tokio::time::advance(Duration::from_secs(70)).await;
        });
        assert!(events[0]["event"] == "missed" && events[0]["devices"][0].is_string(), "{events:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_says_that_it_missed_the_time_without_a_link() {
        const STRAP: &str = "ble-c2de00000004";
        let scratch = tempfile::tempdir().unwrap();
        let sim = Sim::house();
        let session = start(&sim, scratch.path());
        assert!(wait(&session, &[STRAP], "never sent").await.is_empty());
        sim.with(STRAP.parse().unwrap(), |strap| {
            strap.fault = Some(Fault::Away);
            strap.drop_link();
        });
        for _ in 0..2 {
            let events = wait(&session, &[STRAP], "never sent").await;
            assert!(events[0]["event"] == "missed" && events[0]["devices"][0] == STRAP, "{events:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_a_curtain_is_not_chosen_by_name_before_its_namesake_can_be_heard() {
        is_not_chosen_before_its_namesake(0xfd3d, &[b'c', 0xc0, 80, 0, 0x51, 0]).await;
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_nor_is_a_sensor() {
        is_not_chosen_before_its_namesake(0xfcd2, &[0x40, 0x02, 0xca, 0x09]).await;
    }

    async fn is_not_chosen_before_its_namesake(service: u16, data: &'static [u8]) {
        let namesake = move |number| {
            Peripheral::new(Address::Mac([0xc2, 0, 0, 0, 0, number]), "Hall").service_data(uuid16(service), data)
        };
        let scratch = tempfile::tempdir().unwrap();
        let sim = Sim::default();
        sim.add(namesake(1));
        let settings = Settings { profiles: Profiles::load(Default::default()).unwrap(), ..Settings::default() };
        let session = start_with(&sim, scratch.path(), settings);
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(600)).await;
            sim.add(namesake(2));
        });
        let refusal = session.resolve("Hall", &session.context(Progress::default())).await.err().unwrap();
        assert!(refusal.message.starts_with("2 devices are named"), "{refusal}");
    }
}
