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
    /// A new set of the devices, each in its own dialect or all in the one given.
    pub fn hosts(dialect: Option<Dialect>) -> Vec<Arc<Host>> {
        let (light, lock, thermostat) = (Arc::default(), Arc::default(), Arc::default());
        let panel = panel::Panel::new(Arc::clone(&light), Arc::clone(&lock), Arc::clone(&thermostat));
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
