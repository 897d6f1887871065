//! This machine's adapter. The only file that knows btleplug.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use btleplug::{
    api::{
        self, AddressType, Central as _, CentralEvent, CentralState, Manager as _, Peripheral as _, ScanFilter,
        WriteType,
    },
    platform::{Adapter, Manager, Peripheral, PeripheralId},
};
use futures_util::StreamExt;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, broadcast, mpsc},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Address, Characteristic, Descriptor, Error, Handle, Link, Notification, Properties, Radio, Service, Sighting, Table,
};
use crate::decode::Advertisement;

/// Events that may wait to be handled. More are dropped: advertisements repeat.
const BACKLOG: usize = 4096;
/// Peripherals whose identity is kept, and after which btleplug is told to forget its own.
const REMEMBERED: usize = 4096;
/// A name can come after the first advertisement, and BlueZ's event for it does not reach us.
const ASK_NAME_AGAIN: Duration = Duration::from_secs(2);

type Dialled = Mutex<HashMap<Address, Peripheral>>;

pub struct System {
    wanted: Option<Address>,
    probe: Option<Vec<OsString>>,
    permitted: OnceCell<bool>,
    adapter: Mutex<Option<Adapter>>,
    /// Kept from `connect` to `disconnect`, which then needs no look-up: it may be the last thing before an exit.
    dialled: Arc<Dialled>,
}

impl System {
    /// Uses the adapter with that address, or else the first that is switched on.
    pub fn new(adapter: Option<Address>) -> Self {
        Self {
            wanted: adapter,
            probe: None,
            permitted: OnceCell::new(),
            adapter: Mutex::default(),
            dialled: Arc::default(),
        }
    }

    /// Runs `command`, which should call [`System::touch`], before this process goes near Bluetooth. macOS aborts a
    /// process that does so without permission, and it is better that it aborts that one.
    pub fn probing_with(self, command: Vec<OsString>) -> Self {
        Self { probe: Some(command), ..self }
    }

    /// Opens Bluetooth, only to learn whether the system lets this process live.
    pub async fn touch() {
        if let Ok(manager) = Manager::new().await {
            _ = manager.adapters().await;
        }
    }

    async fn permitted(&self) -> bool {
        let Some([program, arguments @ ..]) = self.probe.as_deref() else { return true };
        let mut child = tokio::process::Command::new(program);
        child.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        *self.permitted.get_or_init(|| async { child.status().await.is_ok_and(|status| status.success()) }).await
    }

    async fn open(&self) -> Result<Adapter, Error> {
        let unavailable = |reason: &str| Error::Unavailable(reason.into());
        if !self.permitted().await {
            return Err(unavailable(
                "the app that started this program has no Bluetooth permission; \
                 give it that under Privacy & Security in System Settings, and restart it",
            ));
        }
        let kept = self.adapter.lock().clone();
        if let Some(adapter) = kept {
            // On macOS every new adapter costs a thread, so one that is merely off is kept.
            if cfg!(target_os = "macos") || is_on(&adapter).await {
                return Ok(adapter);
            }
        }
        let no_service =
            |error| Error::Unavailable(format!("the system's Bluetooth service does not answer ({error})"));
        let mut adapters = Vec::new();
        for adapter in Manager::new().await.map_err(no_service)?.adapters().await.map_err(no_service)? {
            let address = adapter.adapter_address().await.ok().flatten().map(|mac| Address::Mac(mac.into_inner()));
            if self.wanted.is_none() || self.wanted == address {
                adapters.push((!is_on(&adapter).await, address, adapter));
            }
        }
        let (.., adapter) = adapters.into_iter().min_by_key(|(off, address, _)| (*off, *address)).ok_or_else(|| {
            let which = self.wanted.map(|address| format!(" with the address {address}")).unwrap_or_default();
            unavailable(&format!("this machine has no adapter{which}"))
        })?;
        *self.adapter.lock() = Some(adapter.clone());
        Ok(adapter)
    }

    fn adapter(&self) -> Result<Adapter, Error> {
        self.adapter.lock().clone().ok_or_else(|| Error::Unavailable("no adapter is open".into()))
    }

    async fn peripheral(&self, address: Address) -> Result<Peripheral, Error> {
        let peripherals = self.adapter()?.peripherals().await?;
        peripherals.into_iter().find(|peripheral| address_of(peripheral) == address).ok_or(Error::NotHeard)
    }
}

#[async_trait]
impl Radio for System {
    fn backend(&self) -> &'static str {
        "btleplug"
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Sighting>, Error> {
        let adapter = self.open().await?;
        // btleplug would switch the adapter on, against its owner's wish.
        self.check().await?;
        let cached: HashSet<_> = adapter.peripherals().await?.iter().map(Peripheral::id).collect();
        let mut events = adapter.events().await?;
        adapter.start_scan(ScanFilter::default()).await?;

        // On macOS and Windows btleplug keeps only 16 events, so this task does nothing but fetch them.
        let (queue, queued) = mpsc::channel(BACKLOG);
        let fetch = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(event) = events.next().await {
                _ = queue.try_send(event);
            }
        }));
        let (sender, sightings) = mpsc::channel(BACKLOG);
        let dialled = self.dialled.clone();
        let listener =
            Listener { adapter, discovered: cached.len(), cached, identities: LruCache::new(REMEMBERED), dialled };
        tokio::spawn(async move {
            let _fetch = fetch;
            tokio::select! {
                () = listener.run(queued, &sender) => {}
                () = sender.closed() => {}
            }
        });
        Ok(sightings)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        Ok(self.adapter()?.stop_scan().await?)
    }

    async fn check(&self) -> Result<(), Error> {
        let on = is_on(&self.adapter()?).await;
        on.then_some(()).ok_or_else(|| Error::Unavailable("the adapter is switched off or gone".into()))
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        let dialled = self.dialled.lock().get(&address).cloned();
        match dialled {
            Some(peripheral) => Ok(peripheral.is_connected().await?),
            None => Ok(self.peripheral(address).await?.is_connected().await?),
        }
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        let peripheral = self.peripheral(address).await?;
        self.dialled.lock().insert(address, peripheral.clone());
        peripheral.connect().await?;
        #[cfg(target_os = "linux")]
        if let Some(link) = super::bluez::link_if_repeated(&peripheral.id().to_string(), notify.clone()).await? {
            return Ok(Arc::new(link));
        }
        peripheral.discover_services().await?;
        let (table, attributes) = number(&peripheral);
        let handles: HashMap<_, _> = table.characteristics().map(|c| ((c.service, c.uuid), c.handle)).collect();
        let mut notifications = peripheral.notifications().await?;
        let pump = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(api::ValueNotification { service_uuid, uuid, value }) = notifications.next().await {
                if let Some(&handle) = handles.get(&(service_uuid, uuid)) {
                    _ = notify.send(Notification { handle, value });
                }
            }
        }));
        Ok(Arc::new(SystemLink { peripheral, table, attributes, _pump: pump }))
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        let Some(peripheral) = self.dialled.lock().remove(&address) else { return Ok(()) };
        Ok(peripheral.disconnect().await?)
    }

    fn can_pair(&self) -> Result<(), Error> {
        Err(Error::Unsupported(match std::env::consts::OS {
            "linux" => return Ok(()),
            "macos" => {
                "macOS pairs by itself: read a protected characteristic, and answer its dialog. \
                 To unpair, choose Forget This Device under Bluetooth in System Settings"
            }
            _ => {
                "pair and unpair in the system's settings: on Windows, under Bluetooth & devices, Add device or Remove device"
            }
        }))
    }

    #[cfg(target_os = "linux")]
    async fn pair(&self, address: Address, passkey: Option<crate::guard::Passkey>) -> Result<bool, Error> {
        super::bond::pair(&self.peripheral(address).await?.id().to_string(), passkey).await
    }

    #[cfg(target_os = "linux")]
    async fn unpair(&self, address: Address) -> Result<bool, Error> {
        match self.peripheral(address).await {
            // BlueZ never forgets a peripheral that it is paired with.
            Err(Error::NotHeard) => Ok(false),
            found => super::bond::unpair(&found?.id().to_string()).await,
        }
    }
}

/// Turns btleplug's events into sightings.
struct Listener {
    adapter: Adapter,
    /// Known to the system before this scan. The data that it holds for them is of unknown age.
    cached: HashSet<PeripheralId>,
    identities: LruCache<PeripheralId, Identity>,
    discovered: usize,
    dialled: Arc<Dialled>,
}

struct Identity {
    bare: Sighting,
    asked: Instant,
    /// It doubles each time, since most of a crowd never gives a name.
    patience: Duration,
}

impl Listener {
    async fn run(mut self, mut events: mpsc::Receiver<CentralEvent>, sightings: &mpsc::Sender<Sighting>) {
        while let Some(event) = events.recv().await {
            if matches!(event, CentralEvent::StateUpdate(CentralState::PoweredOff)) {
                return;
            }
            if let Some(sighting) = self.sighting(event).await {
                _ = sightings.try_send(sighting);
            }
        }
    }

    async fn sighting(&mut self, event: CentralEvent) -> Option<Sighting> {
        match event {
            CentralEvent::DeviceDiscovered(id) => {
                let (peripheral, whole) = self.ask(&id).await?;
                if self.cached.remove(&id) {
                    // A signal strength or a link shows that it is here now, and not merely once paired.
                    let here = whole.rssi.is_some() || peripheral.is_connected().await.ok()?;
                    return here.then(|| Sighting { rssi: whole.rssi, ..without_data(&whole) });
                }
                self.trim().await;
                Some(whole)
            }
            CentralEvent::DeviceUpdated(id) => Some(self.identity(&id).await?.bare.clone()),
            CentralEvent::RssiUpdate { id, rssi } => {
                Some(Sighting { rssi: Some(rssi), ..self.identity(&id).await?.bare.clone() })
            }
            CentralEvent::ServiceDataAdvertisement { id, service_data } => {
                let mut sighting = self.identity(&id).await?.bare.clone();
                sighting.advertisement.service_data.extend(service_data);
                Some(sighting)
            }
            CentralEvent::ManufacturerDataAdvertisement { id, manufacturer_data } => {
                let mut sighting = self.identity(&id).await?.bare.clone();
                sighting.advertisement.manufacturer_data.extend(manufacturer_data);
                Some(sighting)
            }
            CentralEvent::ServicesAdvertisement { id, services } => {
                // BlueZ also sends this for what it only remembers, so it is no sign of life.
                self.identities.get_mut(&id)?.bare.advertisement.service_uuids = services;
                None
            }
            _ => None,
        }
    }

    async fn identity(&mut self, id: &PeripheralId) -> Option<&mut Identity> {
        let settled =
            |known: &Identity| known.bare.advertisement.local_name.is_some() || known.asked.elapsed() < known.patience;
        if !self.identities.peek(id).is_some_and(settled) {
            self.ask(id).await?;
        }
        self.identities.get_mut(id)
    }

    async fn ask(&mut self, id: &PeripheralId) -> Option<(Peripheral, Sighting)> {
        let peripheral = self.adapter.peripheral(id).await.ok()?;
        let properties = peripheral.properties().await.ok()??;
        let address = address_of(&peripheral);
        // Of random addresses, only the static kind has both top bits set.
        let private = address.mac().is_some_and(|mac| mac[0] >> 6 != 0b11);
        // BlueZ makes up a name from the address when there is none.
        let alias = properties.local_name.filter(|name| name.parse() != Ok(address));
        let whole = Sighting {
            address,
            rotating: private && properties.address_type == Some(AddressType::Random),
            rssi: properties.rssi,
            tx_power: properties.tx_power_level,
            advertisement: Advertisement {
                address: address.mac(),
                local_name: properties.advertisement_name.or(alias),
                service_uuids: properties.services,
                service_data: properties.service_data.into_iter().collect(),
                manufacturer_data: properties.manufacturer_data.into_iter().collect(),
            },
        };
        let patience = self.identities.peek(id).map_or(ASK_NAME_AGAIN, |known| known.patience.saturating_mul(2));
        self.identities.insert(id.clone(), Identity { bare: without_data(&whole), asked: Instant::now(), patience });
        Some((peripheral, whole))
    }

    /// On macOS and Windows btleplug keeps every address that it ever heard. Clearing them would cut open links.
    async fn trim(&mut self) {
        self.discovered += 1;
        if self.discovered > REMEMBERED && self.dialled.lock().is_empty() {
            self.discovered = 0;
            _ = self.adapter.clear_peripherals().await;
        }
    }
}

struct SystemLink {
    peripheral: Peripheral,
    table: Table,
    attributes: HashMap<Handle, Attribute>,
    _pump: AbortOnDropHandle<()>,
}

enum Attribute {
    Characteristic(api::Characteristic),
    Descriptor(api::Descriptor),
}

impl SystemLink {
    fn attribute(&self, handle: Handle) -> Result<&Attribute, Error> {
        self.attributes.get(&handle).ok_or_else(|| Error::no_handle(handle))
    }

    fn characteristic(&self, handle: Handle) -> Result<&api::Characteristic, Error> {
        match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => Ok(characteristic),
            Attribute::Descriptor(_) => Err(Error::no_handle(handle)),
        }
    }
}

#[async_trait]
impl Link for SystemLink {
    fn table(&self) -> &Table {
        &self.table
    }

    /// btleplug gives the protocol's least where it does not know, so that figure says nothing.
    fn mtu(&self) -> Option<u16> {
        Some(self.peripheral.mtu()).filter(|mtu| *mtu != api::DEFAULT_MTU_SIZE)
    }

    async fn is_up(&self) -> Result<bool, Error> {
        Ok(self.peripheral.is_connected().await?)
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        Ok(match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => self.peripheral.read(characteristic).await?,
            Attribute::Descriptor(descriptor) => self.peripheral.read_descriptor(descriptor).await?,
        })
    }

    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error> {
        let kind = if with_response { WriteType::WithResponse } else { WriteType::WithoutResponse };
        match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => self.peripheral.write(characteristic, value, kind).await?,
            Attribute::Descriptor(descriptor) => self.peripheral.write_descriptor(descriptor, value).await?,
        }
        Ok(())
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        Ok(self.peripheral.subscribe(self.characteristic(handle)?).await?)
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        Ok(self.peripheral.unsubscribe(self.characteristic(handle)?).await?)
    }
}

impl From<btleplug::Error> for Error {
    fn from(error: btleplug::Error) -> Self {
        match error {
            btleplug::Error::DeviceNotFound => Self::NotHeard,
            other => Self::from_system(other.to_string()),
        }
    }
}

/// btleplug shows no handles, so the attributes are numbered in its order.
fn number(peripheral: &Peripheral) -> (Table, HashMap<Handle, Attribute>) {
    let (mut table, mut attributes) = (Table::default(), HashMap::new());
    let mut last: Handle = 0;
    let mut next = || {
        last = last.wrapping_add(1);
        last
    };
    for service in peripheral.services() {
        let mut ours = Service { uuid: service.uuid, handle: next(), characteristics: Vec::new() };
        for characteristic in service.characteristics {
            let (handle, mut descriptors) = (next(), Vec::new());
            for descriptor in &characteristic.descriptors {
                let handle = next();
                descriptors.push(Descriptor { uuid: descriptor.uuid, handle });
                attributes.insert(handle, Attribute::Descriptor(descriptor.clone()));
            }
            let (uuid, properties) = (characteristic.uuid, Properties(characteristic.properties.bits()));
            ours.characteristics.push(Characteristic { service: service.uuid, uuid, handle, properties, descriptors });
            attributes.insert(handle, Attribute::Characteristic(characteristic));
        }
        table.services.push(ours);
    }
    (table, attributes)
}

async fn is_on(adapter: &Adapter) -> bool {
    matches!(adapter.adapter_state().await, Ok(CentralState::PoweredOn))
}

fn address_of(peripheral: &Peripheral) -> Address {
    let mac = Address::Mac(peripheral.address().into_inner());
    if cfg!(target_os = "macos") { peripheral.id().to_string().parse().unwrap_or(mac) } else { mac }
}

fn without_data(whole: &Sighting) -> Sighting {
    let mut bare = Sighting { rssi: None, ..whole.clone() };
    bare.advertisement.service_data.clear();
    bare.advertisement.manufacturer_data.clear();
    bare
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_probe_that_dies_keeps_this_process_away_from_bluetooth() {
        let radio = System::new(None).probing_with(["sh", "-c", "kill -KILL $$"].map(OsString::from).into());
        let error = radio.start_scan().await.unwrap_err();
        assert!(error.to_string().contains("no Bluetooth permission"), "{error}");
    }
}
