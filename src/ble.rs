//! From the configuration to a Bluetooth LE bridge.

use std::{collections::HashMap, error::Error, path::PathBuf, sync::Arc, time::Duration};

use bmahs_ble::{
    Bridge, PeripheralSettings, Settings,
    profile::{Places, Profiles},
    radio::{Absent, Radio, System, sim::Sim},
};
use bmahs_ble_decode::{Address, profile::ProfileError};
use bmahs_ble_workbench::{
    Workbench,
    evidence::{Files, Recording},
    replay::Replay,
};
use tokio::sync::watch;

use bmahs_gateway::config::Config;

use crate::config::{
    ble::{self, BleConfig, FixedBle, LiveBle, Parsed},
    user_dir, without_secrets,
};

/// The bridge, and the radio that was chosen for it at the start.
pub struct Bluetooth {
    pub bridge: Arc<Bridge>,
    radio: ble::Radio,
    drafts: Option<PathBuf>,
}

impl Bluetooth {
    /// Reads the operator's profiles, so that a mistake in one stops start-up. The radio is not touched yet.
    pub fn new(config: &Config, ble: &BleConfig, demo: bool) -> Result<Self, Box<dyn Error>> {
        let BleConfig { fixed: ble, live } = ble;
        let replay = ble.radio.replay.as_ref().map(|(file, speed)| Recording::load(file, *speed)).transpose()?;
        let kind = match (&replay, ble.radio.kind) {
            (Some(recording), _) => ble::Radio::Replay(recording.capture.device.address()),
            (None, ble::Radio::Auto) if demo => ble::Radio::Sim,
            (None, kind) => kind,
        };
        let store = |file| {
            let folder = config.state().inspect_err(|error| tracing::warn!("Bluetooth readings are not kept: {error}"));
            folder.ok().filter(|_| !demo).map(|folder| folder.join(file))
        };
        let drafts = drafts(config, kind);
        let settings = |ble, kind| settings(ble, live, kind, drafts.clone());
        let (radio, settings): (Arc<dyn Radio>, _) = match kind {
            // Nothing that is replayed is stored, where it would pass for a reading.
            _ if let Some(recording) = replay => {
                (Arc::new(Replay::new(recording)), Settings { search: Duration::ZERO, ..settings(ble, kind)? })
            }
            ble::Radio::Off | ble::Radio::Replay(_) => {
                (Arc::new(Absent("it is turned off by BMAHS_BLE or the configuration")), Settings::default())
            }
            ble::Radio::Auto => {
                (Arc::new(system(ble)?), Settings { store: store("ble.sqlite"), ..settings(ble, kind)? })
            }
            ble::Radio::Sim => {
                // All of the simulated house is heard at once, so there is never more to wait for.
                let (store, search) = (store("ble-sim.sqlite"), Duration::ZERO);
                (
                    Arc::new(Sim::house()),
                    Settings { store, search, past: demo.then_some(Sim::past_of_house), ..settings(ble, kind)? },
                )
            }
        };
        let workflows = user_dir().map(|folder| folder.join("workflows"));
        let files = Files { captures: config.captures().ok(), workflows, takes_paths: ble.takes_paths };
        let bridge = Bridge::new(radio, settings)?.with_adapter(Workbench { files });
        Ok(Self { bridge: Arc::new(bridge), radio: kind, drafts })
    }

    /// Follows the grants, the peripherals' tables and the places of profiles as the config file changes.
    pub async fn follow(self, mut config: watch::Receiver<LiveBle>) {
        while config.changed().await.is_ok() {
            let ble = config.borrow_and_update().clone();
            self.bridge
                .reconfigure(ble.guard(), peripherals(&ble, self.radio), places(&ble, self.radio, self.drafts.clone()))
                .await;
        }
    }
}

/// The profiles that a gateway would start with.
pub fn profiles(config: &Config, ble: &BleConfig) -> Result<Profiles, ProfileError> {
    let radio = ble.fixed.radio.kind;
    Profiles::load(places(&ble.live, radio, drafts(config, radio)))
}

/// Returns the profiles and keys that a gateway would decode with. They apply even where the radio is turned off.
pub fn decoding(config: &Config, ble: &BleConfig) -> Result<Settings, Box<dyn Error>> {
    settings(&ble.fixed, &ble.live, ble::Radio::Auto, drafts(config, ble.fixed.radio.kind))
}

fn drafts(config: &Config, radio: ble::Radio) -> Option<PathBuf> {
    Some(config.state().ok()?.join(if radio == ble::Radio::Sim { "drafts-sim" } else { "drafts" }))
}

#[cfg(target_os = "macos")]
fn system(ble: &FixedBle) -> std::io::Result<System> {
    let probe = vec![std::env::current_exe()?.into(), "ble".into(), "touch".into()];
    Ok(System::new(ble.adapter.map(|Parsed(address)| address)).probing_with(probe))
}

#[cfg(not(target_os = "macos"))]
fn system(ble: &FixedBle) -> std::io::Result<System> {
    Ok(System::new(ble.adapter.map(|Parsed(address)| address)))
}

fn settings(
    fixed: &FixedBle,
    ble: &LiveBle,
    radio: ble::Radio,
    drafts: Option<PathBuf>,
) -> Result<Settings, Box<dyn Error>> {
    let profiles = Profiles::load(places(ble, radio, drafts))?;
    let is_unknown = |name: &&String| profiles.installed(name).is_none();
    if let Some(name) = ble.peripherals.values().filter_map(|peripheral| peripheral.profile.as_ref()).find(is_unknown) {
        return Err(without_secrets(&format!("the configuration names the profile {name:?}, and there is none")).into());
    }
    let usual = Settings::default();
    let max_devices = fixed.max_devices.map_or(usual.max_devices, |max| max as usize);
    Ok(Settings { guard: ble.guard(), profiles, peripherals: peripherals(ble, radio), max_devices, ..usual })
}

fn places(ble: &LiveBle, radio: ble::Radio, drafts: Option<PathBuf>) -> Places {
    if radio == ble::Radio::Off {
        return Places::default();
    }
    Places { named: ble.profiles.clone(), usual: user_dir().map(|folder| folder.join("profiles")), drafts }
}

/// Real peripherals are not mixed into the simulated house.
fn peripherals(ble: &LiveBle, radio: ble::Radio) -> HashMap<Address, PeripheralSettings> {
    let in_reach = |address: Address| {
        [ble::Radio::Auto, ble::Radio::Replay(address)].contains(&radio)
            || (radio == ble::Radio::Sim && Sim::house().has(address))
    };
    let settings = |(address, peripheral): (&Address, &ble::Peripheral)| {
        let ble::Peripheral { name, key, profile, read_every, .. } = peripheral.clone();
        let mac = peripheral.address.and_then(|Parsed(address)| address.mac());
        let key = key.map(|Parsed(key)| key);
        (
            *address,
            PeripheralSettings { name, key, address: mac, profile, read_every: read_every.map(|interval| interval.0) },
        )
    };
    ble.peripherals.iter().filter(|(address, _)| in_reach(**address)).map(settings).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use bmahs_ble::radio::sim::{Fault, Peripheral};
    use bmahs_ble_decode::uuid16;
    use bmahs_device::Progress;
    use bmahs_gateway::{
        Gateway,
        session::{Args, Intent, Session, SessionOptions, Target},
        wait::{self, Wanted},
    };
    use bmahs_protocol::Fields;

    use super::*;
    use crate::config::FullConfig;

    /// The events called `name` that come within some seconds.
    async fn wait(session: &Session, devices: &[&str], name: &str) -> Vec<Fields> {
        let devices = devices.iter().map(|id| id.to_string()).collect();
        let wanted = Wanted { devices, name: Some(name.into()), ..Wanted::default() };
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
        Session::new(&gateway, "ann", SessionOptions::default())
    }

    #[tokio::test(start_paused = true)]
    async fn a_configured_peripheral_is_listened_for_before_its_control_is_refused() {
        let (scratch, sim) = (tempfile::tempdir().unwrap(), Sim::default());
        let [curtain, absent] = [1, 2].map(|last| Address::Mac([0xc2, 0, 0, 0, 0, last]));
        let settings = Settings {
            profiles: Profiles::load(Places::default()).unwrap(),
            peripherals: [curtain, absent].map(|address| (address, PeripheralSettings::default())).into(),
            ..Settings::default()
        };
        let session = start_with(&sim, scratch.path(), settings);
        let context = session.context(Progress::default());
        let stop = async |address: Address| {
            let args = Args::Json(&Fields::new());
            session
                .call(Target::Named(&address.device_id()), "stop", args, Intent::Any, &context)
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
        let (scratch, sim) = (tempfile::tempdir().unwrap(), Sim::default());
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
        let (scratch, sim) = (tempfile::tempdir().unwrap(), Sim::house());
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
