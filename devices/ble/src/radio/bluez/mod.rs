//! This machine's adapter on Linux, through BlueZ.

mod bus;
mod link;
mod pairing;
mod scan;
mod session;

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc};

use super::{Error, Link, Notification, Passkey, Radio, Report};
use bus::{ADAPTER, Bus, DEVICE, is_unknown_object, property};
use link::BluezLink;
use scan::Adapter;
use session::LinkSession;

/// This is the radio of the system's own Bluetooth service.
pub struct System {
    /// The operator has chosen the adapter with this address.
    wanted: Option<Address>,
    /// This is the adapter of the latest scan.
    adapter: Mutex<Option<Arc<Adapter>>>,
    /// A session lasts from `connect` to `disconnect`.
    sessions: Mutex<HashMap<Address, Arc<LinkSession>>>,
}

impl System {
    /// Uses the adapter with that address, or else the first that is switched on.
    pub fn new(adapter: Option<Address>) -> Self {
        Self { wanted: adapter, adapter: Mutex::default(), sessions: Mutex::default() }
    }

    /// Returns the addresses of the machine's other adapters, whether on or off. None is known before the first scan.
    pub fn other_adapters(&self) -> Vec<Address> {
        self.adapter().map(|adapter| adapter.others()).unwrap_or_default()
    }

    /// Returns the path of the adapter to use. The one in use is kept while it is on, since our links are on it.
    async fn choose_adapter(&self, bus: &Bus) -> Result<String, Error> {
        let path_in_use = self.adapter().map(|adapter| adapter.path.clone());
        if let Ok(path) = path_in_use
            && matches!(bus.bool_property(&path, ADAPTER, "Powered").await, Ok(true))
        {
            return Ok(path);
        }
        let mut found_one_off = false;
        let mut usable = Vec::new();
        for (path, interfaces) in bus.objects().await.map_err(Error::no_service)? {
            let Some(properties) = interfaces.get(ADAPTER) else { continue };
            let address = property::<String>(properties, "Address").and_then(|text| text.parse().ok());
            if self.wanted.is_some() && self.wanted != address {
                continue;
            }
            if property(properties, "Powered") == Some(true) {
                usable.push((address, path.to_string()));
            } else {
                found_one_off = true;
            }
        }
        match usable.into_iter().min() {
            Some((_, path)) => Ok(path),
            None if found_one_off => Err(Error::switched_off()),
            None => Err(Error::no_adapter(self.wanted)),
        }
    }

    fn adapter(&self) -> Result<Arc<Adapter>, Error> {
        self.adapter.lock().clone().ok_or_else(Error::switched_off)
    }
}

#[async_trait]
impl Radio for System {
    fn backend(&self) -> &'static str {
        "bluez"
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        let bus = Bus::open().map_err(Error::no_service)?;
        let path = self.choose_adapter(&bus).await?;
        let adapter = Arc::new(Adapter::new(bus, path));
        let reports = adapter.listen().await?;
        *self.adapter.lock() = Some(adapter.clone());
        adapter.start_discovery().await?;
        Ok(reports)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        self.adapter()?.stop_discovery().await
    }

    async fn check(&self) -> Result<(), Error> {
        let adapter = self.adapter()?;
        match adapter.bus.bool_property(&adapter.path, ADAPTER, "Powered").await {
            Ok(true) => Ok(()),
            _ => Err(Error::switched_off()),
        }
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        let adapter = self.adapter()?;
        match adapter.bus.bool_property(&adapter.path_of(address), DEVICE, "Connected").await {
            Err(error) if is_unknown_object(&error) => Ok(false),
            outcome => Ok(outcome?),
        }
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        let path = self.adapter()?.path_of(address);
        let session = Arc::new(LinkSession::open(path, notify).await?);
        self.sessions.lock().insert(address, session.clone());
        session.connect().await?;
        Ok(Arc::new(BluezLink::new(&session).await?))
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        let Some(session) = self.sessions.lock().remove(&address) else { return Ok(()) };
        session.disconnect().await
    }

    fn can_pair(&self) -> Result<(), Error> {
        Ok(())
    }

    fn lists_bonds(&self) -> bool {
        true
    }

    async fn has_bond(&self, address: Address) -> Result<bool, Error> {
        let adapter = self.adapter()?;
        pairing::is_paired(&adapter.bus, &adapter.path_of(address)).await
    }

    async fn pair(&self, address: Address, passkey: Option<Passkey>) -> Result<bool, Error> {
        pairing::pair(&self.adapter()?.path_of(address), passkey).await
    }

    async fn unpair(&self, address: Address) -> Result<bool, Error> {
        let adapter = self.adapter()?;
        pairing::unpair(&adapter.bus, &adapter.path, &adapter.path_of(address)).await
    }
}
