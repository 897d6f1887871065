//! A radio without hardware, for the demo and for tests. It refuses to connect while it scans or connects, as the
//! weakest adapters do.

mod house;
mod peripheral;

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc};

pub use peripheral::{Fault, Peripheral};

use bmahs_ble_decode::Address;

use super::{BACKLOG, Claim, Error, Handle, Link, Notification, Passkey, Radio, Report, Sighting, Table};
use crate::clock::Time;

const TICK: Duration = Duration::from_secs(1);
/// Long enough for two attempts to overlap.
const CONNECTING: Duration = Duration::from_millis(2);
const MTU: u16 = 247;

/// Clones share the same air.
#[derive(Clone, Default)]
pub struct Sim(Arc<Mutex<Air>>);

/// The state of the simulated adapter.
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

#[derive(Default)]
struct Air {
    adapter: Adapter,
    peripherals: BTreeMap<Address, Peripheral>,
    scan: Option<mpsc::Sender<Report>>,
    connecting: bool,
    /// The packets of this scan, if the adapter reports each only once.
    reported: Option<Vec<Sighting>>,
}

impl Sim {
    /// Brings a peripheral into range, in place of any with its address.
    pub fn add(&self, peripheral: Peripheral) {
        let address = peripheral.address();
        self.0.lock().peripherals.insert(address, peripheral);
    }

    pub fn has(&self, address: Address) -> bool {
        self.0.lock().peripherals.contains_key(&address)
    }

    /// Looks at a peripheral that was added, or changes it.
    ///
    /// # Panics
    /// If there is none with that address.
    pub fn with<T>(&self, address: Address, action: impl FnOnce(&mut Peripheral) -> T) -> T {
        action(self.0.lock().peripherals.get_mut(&address).expect("a peripheral that was added"))
    }

    /// Sends one advertisement, which is lost unless a scan is running and keeping up.
    pub fn advertise(&self, sighting: Sighting) -> bool {
        self.0.lock().deliver(sighting)
    }

    /// Has the adapter report equal packets only once in each scan, as many controllers do.
    pub fn filter_duplicates(&self) {
        self.0.lock().reported = Some(Vec::new());
    }

    /// Reports what a system remembers of a peripheral, which has no time.
    pub fn remember(&self, sighting: Sighting) -> bool {
        self.0.lock().scan.as_ref().is_some_and(|scan| scan.try_send(Report::Sighting(sighting)).is_ok())
    }

    pub fn set_adapter(&self, adapter: Adapter) {
        let mut air = self.0.lock();
        air.adapter = adapter;
        if adapter == Adapter::Off {
            air.scan = None;
            air.peripherals.values_mut().for_each(Peripheral::drop_link);
        }
    }

    async fn powered(&self) -> Result<(), Error> {
        let adapter = self.0.lock().adapter;
        match adapter {
            Adapter::Off => Err(Error::switched_off()),
            Adapter::Hung => pending().await,
            Adapter::On | Adapter::Deaf => Ok(()),
        }
    }
}

impl Air {
    fn tick(&mut self) {
        let sightings: Vec<_> = self.peripherals.values_mut().filter_map(Peripheral::tick).collect();
        sightings.into_iter().for_each(|sighting| _ = self.deliver(sighting));
    }

    fn deliver(&mut self, sighting: Sighting) -> bool {
        if let Some(reported) = &mut self.reported {
            if reported.contains(&sighting) {
                return false;
            }
            reported.push(sighting.clone());
        }
        let report = Report::Sighting(Sighting { at: Some(Time::now()), ..sighting });
        self.adapter == Adapter::On && self.scan.as_ref().is_some_and(|scan| scan.try_send(report).is_ok())
    }
}

#[async_trait]
impl Radio for Sim {
    fn backend(&self) -> &'static str {
        "sim"
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        self.powered().await?;
        let (sender, sightings) = mpsc::channel(BACKLOG);
        let (scan, sim) = (sender.downgrade(), self.clone());
        let mut air = self.0.lock();
        if air.scan.is_some() {
            return Err(Error::Failed("Operation already in progress".into()));
        }
        (air.adapter, air.scan) = (Adapter::On, Some(sender));
        if let Some(reported) = &mut air.reported {
            reported.clear();
        }
        air.tick();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                if scan.strong_count() == 0 {
                    return;
                }
                sim.0.lock().tick();
            }
        });
        Ok(sightings)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        self.powered().await?;
        self.0.lock().scan = None;
        Ok(())
    }

    async fn check(&self) -> Result<(), Error> {
        self.powered().await
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        self.powered().await?;
        Ok(self.0.lock().peripherals.get(&address).is_some_and(Peripheral::is_connected))
    }

    async fn claim(&self, address: Address) -> Result<Arc<dyn Claim>, Error> {
        match self.0.lock().peripherals.get(&address).and_then(|peripheral| peripheral.claimed_by) {
            Some(process) => Err(Error::InUse(Some(process))),
            None => Ok(Arc::new(SimClaim { sim: self.clone(), address })),
        }
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        self.powered().await?;
        let scanning = self.0.lock().scan.is_some();
        if scanning || std::mem::replace(&mut self.0.lock().connecting, true) {
            return Err(Error::Refused("a scan or another connection is in progress".into()));
        }
        tokio::time::sleep(CONNECTING).await;
        let accepted = self.0.lock().peripherals.get_mut(&address).map(|peripheral| peripheral.accept(notify));
        let Some((serial, table)) = accepted.ok_or(Error::NotHeard)? else { return pending().await };
        self.0.lock().connecting = false;
        let link = SimLink { sim: self.clone(), address, serial, table };
        // Reading the table is the first request.
        link.request(|_| Some(Ok(()))).await?;
        Ok(Arc::new(link))
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        self.powered().await?;
        let mut air = self.0.lock();
        match air.peripherals.get_mut(&address).filter(|peripheral| peripheral.is_connected()) {
            Some(peripheral) if peripheral.is_borrowed => {}
            Some(peripheral) => peripheral.drop_link(),
            None => air.connecting = false,
        }
        Ok(())
    }

    fn can_pair(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn pair(&self, address: Address, passkey: Option<Passkey>) -> Result<bool, Error> {
        self.powered().await?;
        self.with(address, |peripheral| match peripheral.passkey {
            Some(wanted) if !peripheral.paired && Some(wanted) != passkey => Err(Error::pin_refused(passkey)),
            _ => Ok(!std::mem::replace(&mut peripheral.paired, true)),
        })
    }

    async fn unpair(&self, address: Address) -> Result<bool, Error> {
        self.powered().await?;
        Ok(self.0.lock().peripherals.get_mut(&address).is_some_and(|peripheral| std::mem::take(&mut peripheral.paired)))
    }
}

struct SimClaim {
    sim: Sim,
    address: Address,
}

impl Claim for SimClaim {
    fn is_wanted(&self) -> bool {
        self.sim.0.lock().peripherals.get(&self.address).is_some_and(|peripheral| peripheral.wanted_elsewhere)
    }
}

struct SimLink {
    sim: Sim,
    address: Address,
    serial: usize,
    table: Table,
}

impl SimLink {
    /// Hands the request to the peripheral, which gives `None` if it never answers.
    async fn request<T>(&self, request: impl FnOnce(&mut Peripheral) -> Option<Result<T, Error>>) -> Result<T, Error> {
        self.sim.powered().await?;
        let answer = self.sim.with(self.address, |peripheral| match peripheral.fault {
            _ if !peripheral.has_link(self.serial) => Some(Err(Error::Lost)),
            Some(Fault::Mute) => None,
            Some(Fault::DropNextRequest) => {
                peripheral.fault = None;
                peripheral.drop_link();
                Some(Err(Error::Lost))
            }
            _ => request(peripheral),
        });
        match answer {
            Some(answer) => answer,
            None => pending().await,
        }
    }
}

#[async_trait]
impl Link for SimLink {
    fn table(&self) -> &Table {
        &self.table
    }

    fn mtu(&self) -> Option<u16> {
        Some(MTU)
    }

    fn is_borrowed(&self) -> bool {
        self.sim.with(self.address, |peripheral| peripheral.is_borrowed)
    }

    async fn is_up(&self) -> Result<bool, Error> {
        self.sim.powered().await?;
        Ok(self.sim.with(self.address, |peripheral| peripheral.has_link(self.serial)))
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        self.request(|peripheral| peripheral.read(handle)).await
    }

    async fn write(&self, handle: Handle, value: &[u8], _with_response: bool) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.write(handle, value))).await
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.set_notifying(handle, true))).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.set_notifying(handle, false))).await
    }
}
