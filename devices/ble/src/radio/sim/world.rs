//! The state of a simulation: its peripherals, and the radios that hear them.

use std::collections::{BTreeMap, HashMap};

use bmahs_ble_decode::Address;
use tokio::sync::mpsc;

use super::{Peripheral, Sim};
use crate::{
    clock::Time,
    radio::{Error, Report, Sighting},
};

pub struct SimWorld {
    pub peripherals: BTreeMap<Address, Peripheral>,
    /// There is always at least one radio.
    pub radios: Vec<RadioState>,
}

#[derive(Default)]
pub struct RadioState {
    pub adapter: Adapter,
    /// The running scan takes its reports from this.
    pub scan: Option<mpsc::Sender<Report>>,
    pub is_connecting: bool,
    pub scan_attempts: usize,
    /// If the adapter reports each packet only once in a scan, these are the packets of this scan.
    pub reported: Option<Vec<Sighting>>,
    /// The radio hears these peripherals with a signal strength of its own.
    pub rssi: HashMap<Address, i16>,
    /// The radio is a proxy with this many slots. A proxy keeps no list of its bonds.
    pub proxy_slots: Option<usize>,
    pub resumed_bonds: usize,
    pub is_closed: bool,
}

/// A simulated adapter is in one of these conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Adapter {
    #[default]
    On,
    Off,
    /// No call returns.
    Hung,
    /// The scan has died without a word. A new one works.
    Deaf,
}

impl SimWorld {
    /// Lets a second pass for each peripheral, and has every radio hear what it then advertises.
    pub fn tick(&mut self) {
        for peripheral in self.peripherals.values_mut() {
            let Some(sighting) = peripheral.tick() else { continue };
            for (index, radio) in self.radios.iter_mut().enumerate() {
                radio.hear(Sighting { connected: peripheral.is_connected_to(index), ..sighting.clone() });
            }
        }
    }
}

impl Default for SimWorld {
    fn default() -> Self {
        Self { peripherals: BTreeMap::new(), radios: vec![RadioState::default()] }
    }
}

impl RadioState {
    pub fn start_scan(&mut self, reports: mpsc::Sender<Report>) -> Result<(), Error> {
        if self.scan.is_some() {
            return Err(Error::Failed("Operation already in progress".into()));
        }
        self.adapter = Adapter::On;
        self.scan = Some(reports);
        if let Some(reported) = &mut self.reported {
            reported.clear();
        }
        Ok(())
    }

    pub fn start_connecting(&mut self) -> Result<(), Error> {
        if self.scan.is_some() || self.is_connecting {
            return Err(Error::Refused("a scan or another connection is in progress".into()));
        }
        self.is_connecting = true;
        Ok(())
    }

    /// Reports a packet as heard now. Returns false if the adapter hides it or loses it.
    pub fn hear(&mut self, sighting: Sighting) -> bool {
        if let Some(reported) = &mut self.reported {
            if reported.contains(&sighting) {
                return false;
            }
            reported.push(sighting.clone());
        }
        let rssi = self.rssi.get(&sighting.address).copied().or(sighting.rssi);
        if self.adapter != Adapter::On || rssi == Some(Sim::OUT_OF_RANGE) {
            return false;
        }
        self.report(Sighting { at: Some(Time::now()), rssi, ..sighting })
    }

    /// Gives the scan a sighting as it is. Returns false if there is no scan, or it is not keeping up.
    pub fn report(&self, sighting: Sighting) -> bool {
        match &self.scan {
            Some(scan) => scan.try_send(Report::Sighting(sighting)).is_ok(),
            None => false,
        }
    }
}
