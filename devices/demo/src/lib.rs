//! A small house of virtual BMAHS devices, which between them show each part of the protocol.

mod doorbell;
mod light;
mod lock;
mod microphone;
mod panel;
mod speaker;
mod switch;
mod thermostat;

use std::sync::Arc;

use bmahs_device::{Device, Host, protocol::Dialect};
use bmahs_source::{Listing, Provider, Roster};

/// The house, as a source of devices for a gateway in this process.
pub struct House;

impl House {
    /// This has the id and the room of each device. A device does not know its room, so a gateway has to be told.
    pub const ROOMS: [(&str, &str); 8] = [
        ("demo-light", "living room"),
        ("demo-lock", "hall"),
        ("demo-panel", "hall"),
        ("demo-switch", "kitchen"),
        ("demo-thermostat", "hall"),
        ("demo-doorbell", "porch"),
        ("demo-microphone", "porch"),
        ("demo-speaker", "kitchen"),
    ];

    /// Returns a new set of the devices, each in its own dialect or all in the one given.
    pub fn hosts(dialect: Option<Dialect>) -> Vec<Arc<Host>> {
        let light = Arc::new(light::Light::default());
        let lock = Arc::new(lock::Lock::default());
        let thermostat = Arc::new(thermostat::Thermostat::default());
        let panel = panel::Panel::new(light.clone(), lock.clone(), thermostat.clone());
        let devices: [Arc<dyn Device>; 8] = [
            light,
            lock,
            Arc::new(panel),
            Arc::new(switch::Switch::default()),
            thermostat,
            Arc::new(doorbell::Doorbell::default()),
            Arc::new(microphone::Microphone),
            Arc::new(speaker::Speaker::default()),
        ];
        devices.into_iter().map(|device| Host::with_dialect(device, dialect)).collect()
    }
}

impl Provider for House {
    fn start(&self, roster: Arc<dyn Roster>) {
        for host in Self::hosts(None) {
            roster.add(host.into(), Listing { source: "demo", ..Listing::default() });
        }
    }
}
