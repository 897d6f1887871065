//! This machine's adapter on macOS and Windows, through btleplug.

mod error;
mod link;
mod permission;
mod scan;

use std::{collections::HashMap, ffi::OsString, sync::Arc};

use async_trait::async_trait;
use bmahs_ble_decode::Address;
use btleplug::{
    api::{Central as _, CentralState, Manager as _, Peripheral as _, ScanFilter},
    platform::{Adapter, Manager, Peripheral},
};
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc};

use super::{Error, Link, Notification, Radio, Report};
use link::BtleLink;
use permission::PermissionProbe;

type DialledPeripherals = Mutex<HashMap<Address, Peripheral>>;

/// This is the radio of the system's own Bluetooth service.
pub struct System {
    /// The operator has chosen the adapter with this address.
    wanted: Option<Address>,
    probe: Option<PermissionProbe>,
    adapter: Mutex<Option<Adapter>>,
    /// A peripheral is kept here from `connect` to `disconnect`. That may be the last thing before an exit, and then
    /// needs no look-up.
    dialled: Arc<DialledPeripherals>,
}

impl System {
    /// Uses the adapter with that address, or else the first that is switched on.
    pub fn new(adapter: Option<Address>) -> Self {
        Self { wanted: adapter, probe: None, adapter: Mutex::default(), dialled: Arc::default() }
    }

    /// Returns no address, since macOS and Windows work with one adapter at a time.
    pub fn other_adapters(&self) -> Vec<Address> {
        Vec::new()
    }

    /// Runs `command`, which should call [`System::touch`], before this process goes near Bluetooth. macOS aborts a
    /// process that does so without permission, and it is better that it aborts that one.
    pub fn probing_with(self, command: Vec<OsString>) -> Self {
        Self { probe: Some(PermissionProbe::new(command)), ..self }
    }

    /// Opens Bluetooth, only to learn whether the system lets this process live.
    pub async fn touch() {
        if let Ok(manager) = Manager::new().await {
            _ = manager.adapters().await;
        }
    }

    /// Returns the adapter to scan with, which is the one in use unless that is off.
    async fn open(&self) -> Result<Adapter, Error> {
        if let Some(probe) = &self.probe
            && !probe.has_permission().await
        {
            return Err(error::no_permission());
        }
        let in_use = self.adapter.lock().clone();
        if let Some(adapter) = in_use {
            // On macOS every new adapter costs a thread, so one that is merely off is kept.
            if cfg!(target_os = "macos") || check_powered(&adapter).await.is_ok() {
                return Ok(adapter);
            }
        }
        let manager = Manager::new().await.map_err(error::from_opening)?;
        let mut candidates = Vec::new();
        for adapter in manager.adapters().await.map_err(error::from_opening)? {
            let address = match adapter.adapter_address().await {
                Ok(Some(mac)) => Some(Address::Mac(mac.into_inner())),
                Ok(None) | Err(_) => None,
            };
            if self.wanted.is_none() || self.wanted == address {
                let is_off = check_powered(&adapter).await.is_err();
                candidates.push((is_off, address, adapter));
            }
        }
        let best = candidates.into_iter().min_by_key(|(is_off, address, _)| (*is_off, *address));
        let (.., adapter) = best.ok_or_else(|| Error::no_adapter(self.wanted))?;
        *self.adapter.lock() = Some(adapter.clone());
        Ok(adapter)
    }

    fn adapter(&self) -> Result<Adapter, Error> {
        self.adapter.lock().clone().ok_or_else(Error::switched_off)
    }

    /// Finds the peripheral. btleplug forgets one at each disconnection, and then has to hear it again.
    async fn peripheral(&self, address: Address) -> Result<Peripheral, Error> {
        let peripherals = self.adapter()?.peripherals().await?;
        match peripherals.into_iter().find(|peripheral| address_of(peripheral) == address) {
            Some(peripheral) => Ok(peripheral),
            None => self.connected_by_system(address).await?.ok_or(Error::NotHeard),
        }
    }

    /// Returns the peripheral if Windows has connected to it. It does so by itself to paired ones, which then stop
    /// advertising.
    #[cfg(windows)]
    async fn connected_by_system(&self, address: Address) -> Result<Option<Peripheral>, Error> {
        let Some(mac) = address.mac() else { return Ok(None) };
        let id = btleplug::api::BDAddr::from(mac).into();
        let wanted = btleplug::api::RetrievePeripheralsOptions { identifiers: Some(vec![id]), services: None };
        Ok(self.adapter()?.retrieve_peripherals(wanted).await?.pop())
    }

    #[cfg(not(windows))]
    async fn connected_by_system(&self, _: Address) -> Result<Option<Peripheral>, Error> {
        Ok(None)
    }
}

#[async_trait]
impl Radio for System {
    fn backend(&self) -> &'static str {
        "btleplug"
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        let adapter = self.open().await?;
        check_powered(&adapter).await?;
        let reports = scan::listen(adapter.clone(), self.dialled.clone()).await?;
        adapter.start_scan(ScanFilter::default()).await?;
        Ok(reports)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        Ok(self.adapter()?.stop_scan().await?)
    }

    async fn check(&self) -> Result<(), Error> {
        check_powered(&self.adapter()?).await
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        let dialled = self.dialled.lock().get(&address).cloned();
        match dialled {
            Some(peripheral) => Ok(peripheral.is_connected().await?),
            None => Ok(self.connected_by_system(address).await?.is_some()),
        }
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        let peripheral = self.peripheral(address).await?;
        self.dialled.lock().insert(address, peripheral.clone());
        peripheral.connect().await?;
        Ok(Arc::new(BtleLink::new(peripheral, notify).await?))
    }

    /// Both systems count a link's users, so this ends only our use of it.
    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        let Some(peripheral) = self.dialled.lock().remove(&address) else { return Ok(()) };
        Ok(peripheral.disconnect().await?)
    }

    fn can_pair(&self) -> Result<(), Error> {
        Err(Error::Unsupported(if cfg!(target_os = "macos") {
            "macOS pairs by itself: read a protected characteristic, and answer its dialog. \
             To unpair, choose Forget This Device under Bluetooth in System Settings"
        } else {
            "pair and unpair in the system's settings: on Windows, under Bluetooth & devices, Add device or Remove device"
        }))
    }
}

async fn check_powered(adapter: &Adapter) -> Result<(), Error> {
    let state = adapter.adapter_state().await.unwrap_or(CentralState::PoweredOff);
    error::check_state(state, std::env::consts::OS)
}

/// Returns the peripheral's address, or on macOS the id that the system gives in its place.
fn address_of(peripheral: &Peripheral) -> Address {
    let mac = Address::Mac(peripheral.address().into_inner());
    if cfg!(target_os = "macos") { peripheral.id().to_string().parse().unwrap_or(mac) } else { mac }
}
