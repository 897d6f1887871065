//! A radio without hardware, for the demo and for tests. It refuses to connect while it scans or connects, as the
//! weakest adapters do.

mod house;
mod link;
mod peripheral;
mod world;

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    sync::{broadcast, mpsc},
    time::sleep,
};

pub use peripheral::{Fault, Peripheral};
pub use world::Adapter;

use super::{Claim, Error, Link, Notification, Passkey, REPORT_BACKLOG, Radio, Report, Sighting, Slots};
use link::SimLink;
use world::{RadioState, SimWorld};

const ADVERTISING_INTERVAL: Duration = Duration::from_secs(1);
/// Connecting takes this long, which is enough for two attempts to overlap.
const CONNECT_DELAY: Duration = Duration::from_millis(2);

/// This is a simulated radio with the peripherals around it. A clone is the same radio.
#[derive(Clone, Default)]
pub struct Sim {
    world: Arc<Mutex<SimWorld>>,
    /// This is the radio's position among those of the world.
    index: usize,
}

struct SimClaim {
    sim: Sim,
    address: Address,
}

impl Sim {
    /// A radio does not hear a peripheral that has this signal strength.
    pub const OUT_OF_RANGE: i16 = i16::MIN;

    /// Returns a further radio among the same peripherals.
    pub fn another_radio(&self) -> Self {
        let mut world = self.world.lock();
        world.radios.push(RadioState::default());
        Self { world: self.world.clone(), index: world.radios.len() - 1 }
    }

    /// Has this radio tell its slots, and keep no list of its bonds, as a proxy does.
    pub fn imitate_proxy(&self, slots: usize) {
        self.with_state(|state| state.proxy_slots = Some(slots));
    }

    /// Returns how often this radio has been asked to encrypt a link by an earlier bond.
    pub fn resumed_bonds(&self) -> usize {
        self.with_state(|state| state.resumed_bonds)
    }

    pub fn is_closed(&self) -> bool {
        self.with_state(|state| state.is_closed)
    }

    /// Brings a peripheral into range, in place of any with its address.
    pub fn add(&self, peripheral: Peripheral) {
        self.world.lock().peripherals.insert(peripheral.address(), peripheral);
    }

    pub fn has(&self, address: Address) -> bool {
        self.world.lock().peripherals.contains_key(&address)
    }

    /// Looks at a peripheral that was added, or changes it.
    ///
    /// # Panics
    /// It panics if there is none with that address.
    pub fn with<T>(&self, address: Address, action: impl FnOnce(&mut Peripheral) -> T) -> T {
        action(self.world.lock().peripherals.get_mut(&address).expect("a peripheral that was added"))
    }

    /// Returns true if the peripheral has a link through this radio.
    pub fn has_link(&self, address: Address) -> bool {
        self.world.lock().peripherals.get(&address).is_some_and(|peripheral| peripheral.is_connected_to(self.index))
    }

    /// Returns true if the peripheral is paired with this radio.
    pub fn has_bond(&self, address: Address) -> bool {
        self.world.lock().peripherals.get(&address).is_some_and(|peripheral| peripheral.is_paired_with(self.index))
    }

    pub fn is_scanning(&self) -> bool {
        self.with_state(|state| state.scan.is_some())
    }

    /// Returns how often this radio has been asked to start a scan.
    pub fn scan_attempts(&self) -> usize {
        self.with_state(|state| state.scan_attempts)
    }

    /// Has this radio hear the peripheral with that signal strength, whatever the peripheral's own sighting says.
    pub fn set_rssi(&self, address: Address, rssi: i16) {
        self.with_state(|state| state.rssi.insert(address, rssi));
    }

    /// Sends one advertisement to this radio. Returns false if it is lost, because no scan is running and keeping up.
    pub fn advertise(&self, sighting: Sighting) -> bool {
        self.with_state(|state| state.hear(sighting))
    }

    /// Has the adapter report equal packets only once in each scan, as many controllers do.
    pub fn filter_duplicates(&self) {
        self.with_state(|state| state.reported = Some(Vec::new()));
    }

    /// Reports what a system remembers of a peripheral, which has no time.
    pub fn remember(&self, sighting: Sighting) -> bool {
        self.with_state(|state| state.report(sighting))
    }

    pub fn set_adapter(&self, adapter: Adapter) {
        let mut world = self.world.lock();
        world.radios[self.index].adapter = adapter;
        if adapter != Adapter::Off {
            return;
        }
        world.radios[self.index].scan = None;
        for peripheral in world.peripherals.values_mut() {
            if peripheral.is_connected_to(self.index) {
                peripheral.drop_link();
            }
        }
    }

    fn with_state<T>(&self, action: impl FnOnce(&mut RadioState) -> T) -> T {
        action(&mut self.world.lock().radios[self.index])
    }

    /// Fails if the adapter is off, and never returns if it hangs.
    async fn check_powered(&self) -> Result<(), Error> {
        match self.with_state(|state| state.adapter) {
            Adapter::Off => Err(Error::switched_off()),
            Adapter::Hung => pending().await,
            Adapter::On | Adapter::Deaf => Ok(()),
        }
    }

    /// Has the peripherals advertise each second, for as long as this scan lasts.
    async fn tick_during(self, scan: mpsc::WeakSender<Report>) {
        loop {
            sleep(ADVERTISING_INTERVAL).await;
            if scan.strong_count() == 0 {
                return;
            }
            let mut world = self.world.lock();
            // All radios hear each tick, so only the first that scans makes them.
            if world.radios[..self.index].iter().all(|radio| radio.scan.is_none()) {
                world.tick();
            }
        }
    }
}

#[async_trait]
impl Radio for Sim {
    fn backend(&self) -> &'static str {
        "sim"
    }

    fn slots(&self) -> Option<Slots> {
        let world = self.world.lock();
        let limit = world.radios[self.index].proxy_slots?;
        let taken = world.peripherals.values().filter(|peripheral| peripheral.is_connected_to(self.index)).count();
        Some(Slots { free: limit.saturating_sub(taken), limit })
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        self.with_state(|state| state.scan_attempts += 1);
        self.check_powered().await?;
        let (sender, reports) = mpsc::channel(REPORT_BACKLOG);
        let scan = sender.downgrade();
        let mut world = self.world.lock();
        world.radios[self.index].start_scan(sender)?;
        world.tick();
        tokio::spawn(self.clone().tick_during(scan));
        Ok(reports)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        self.check_powered().await?;
        self.with_state(|state| state.scan = None);
        Ok(())
    }

    async fn check(&self) -> Result<(), Error> {
        self.check_powered().await
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        self.check_powered().await?;
        Ok(self.has_link(address))
    }

    async fn claim(&self, address: Address) -> Result<Arc<dyn Claim>, Error> {
        match self.world.lock().peripherals.get(&address).and_then(|peripheral| peripheral.claimed_by) {
            Some(process) => Err(Error::InUse(Some(process))),
            None => Ok(Arc::new(SimClaim { sim: self.clone(), address })),
        }
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        self.check_powered().await?;
        self.with_state(RadioState::start_connecting)?;
        sleep(CONNECT_DELAY).await;
        let accepted = match self.world.lock().peripherals.get_mut(&address) {
            Some(peripheral) => peripheral.accept(self.index, notify),
            None => return Err(Error::NotHeard),
        };
        let Some((number, table)) = accepted else { return pending().await };
        self.with_state(|state| state.is_connecting = false);
        Ok(Arc::new(SimLink::new(self.clone(), address, number, table).await?))
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        self.check_powered().await?;
        let mut world = self.world.lock();
        match world.peripherals.get_mut(&address) {
            Some(peripheral) if peripheral.is_connected_to(self.index) => {
                if !peripheral.is_borrowed {
                    peripheral.drop_link();
                }
            }
            _ => world.radios[self.index].is_connecting = false,
        }
        Ok(())
    }

    fn can_pair(&self) -> Result<(), Error> {
        Ok(())
    }

    fn lists_bonds(&self) -> bool {
        self.with_state(|state| state.proxy_slots.is_none())
    }

    async fn has_bond(&self, address: Address) -> Result<bool, Error> {
        self.check_powered().await?;
        Ok(self.lists_bonds() && Sim::has_bond(self, address))
    }

    async fn resume_bond(&self, _: Address) -> Result<(), Error> {
        self.with_state(|state| state.resumed_bonds += 1);
        Ok(())
    }

    async fn close(&self) {
        self.with_state(|state| {
            state.scan = None;
            state.is_closed = true;
        });
    }

    async fn pair(&self, address: Address, passkey: Option<Passkey>) -> Result<bool, Error> {
        self.check_powered().await?;
        self.with(address, |peripheral| {
            if peripheral.is_paired_with(self.index) {
                return Ok(false);
            }
            if peripheral.passkey.is_some() && peripheral.passkey != passkey {
                return Err(Error::pin_refused(passkey));
            }
            peripheral.paired = true;
            peripheral.bond_radio = self.index;
            Ok(true)
        })
    }

    async fn unpair(&self, address: Address) -> Result<bool, Error> {
        self.check_powered().await?;
        let had_bond = self.has_bond(address);
        if had_bond {
            self.with(address, |peripheral| peripheral.paired = false);
        }
        Ok(had_bond)
    }
}

impl Claim for SimClaim {
    fn is_wanted(&self) -> bool {
        self.sim.world.lock().peripherals.get(&self.address).is_some_and(|peripheral| peripheral.wanted_elsewhere)
    }
}
