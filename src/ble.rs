//! From the configuration to a Bluetooth LE bridge.

use std::{error::Error, sync::Arc, time::Duration};

use bmahs_ble::{
    Bridge, PeripheralSettings, Settings,
    guard::{Grant, Guard},
    profile::Profiles,
    radio::{Absent, Radio, System, sim::Sim},
};

use crate::config::{
    Config,
    ble::{self, Ble, Writable, Writes},
};

/// Reads the operator's profiles, so that a mistake in one stops start-up. The radio is not touched yet.
pub fn bridge(config: &Config, demo: bool) -> Result<Bridge, Box<dyn Error>> {
    let ble = &config.ble;
    let store = |file| {
        let folder = config.state().inspect_err(|error| tracing::warn!("Bluetooth readings are not kept: {error}"));
        folder.ok().map(|folder| folder.join(file))
    };
    let (radio, settings): (Arc<dyn Radio>, _) = match ble.radio {
        ble::Radio::Off => {
            (Arc::new(Absent("it is turned off by BMAHS_BLE or the configuration")), Settings::default())
        }
        ble::Radio::Auto if !demo => {
            (Arc::new(system(ble)?), Settings { store: store("ble.sqlite"), ..settings(ble)? })
        }
        _ => {
            let (sim, mut settings) = (Sim::house(), settings(ble)?);
            settings.peripherals.retain(|address, _| sim.has(*address));
            // All of the simulated house is heard at once, so there is never more to wait for.
            settings.search = Duration::ZERO;
            settings.store = if demo { None } else { store("ble-sim.sqlite") };
            (Arc::new(sim), settings)
        }
    };
    Ok(Bridge::new(radio, settings)?)
}

fn system(ble: &Ble) -> std::io::Result<System> {
    let radio = System::new(ble.adapter);
    if cfg!(target_os = "macos") {
        return Ok(radio.probing_with(vec![std::env::current_exe()?.into(), "ble".into(), "touch".into()]));
    }
    Ok(radio)
}

fn settings(ble: &Ble) -> Result<Settings, Box<dyn Error>> {
    let usual = Config::dir().map(|folder| folder.join("profiles"));
    let usual = usual.filter(|folder| folder.is_dir());
    let profiles = Profiles::load(&ble.profiles.iter().cloned().chain(usual).collect::<Vec<_>>())?;
    let mut settings = Settings { guard: guard(ble), profiles, ..Settings::default() };
    settings.max_devices = ble.max_devices.map_or(settings.max_devices, |max| max as usize);
    for (address, peripheral) in &ble.peripherals {
        let ble::Peripheral { name, key, profile, read_every, .. } = peripheral.clone();
        if let Some(profile) = &profile
            && settings.profiles.clone().with_shipped().named(profile).is_none()
        {
            return Err(format!("the configuration gives {address} the profile {profile:?}, and there is none").into());
        }
        let read_every = read_every.map(|interval| interval.0);
        settings.peripherals.insert(*address, PeripheralSettings { name, key, profile, read_every });
    }
    Ok(settings)
}

fn guard(ble: &Ble) -> Guard {
    let mut guard = Guard::default();
    for writable in &ble.allow_writes {
        match writable {
            Writable::All => guard.grant_everywhere(),
            Writable::One(address) => guard.grant(*address, Grant::Whole),
        }
    }
    // What is said of one peripheral is the last word on it.
    for (address, peripheral) in &ble.peripherals {
        match &peripheral.allow_writes {
            Writes::Whole(true) => guard.grant(*address, Grant::Whole),
            Writes::Whole(false) => guard.grant(*address, Grant::Only(Vec::new())),
            Writes::Only(characteristics) => guard.grant(*address, Grant::Only(characteristics.clone())),
            Writes::Unsaid => {}
        }
    }
    guard
}
