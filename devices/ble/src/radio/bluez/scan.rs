//! Turns BlueZ's signals into sightings. An advertisement is one signal, and costs no call.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bmahs_ble_decode::{Address, Advertisement, uuid16};
use dbus::arg::{PropMap, RefArg, Variant, cast};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use uuid::Uuid;

use super::bus::{ADAPTER, Bus, DEVICE, Interfaces, Signal, is_within, property};
use crate::{
    clock::Time,
    radio::{Claim, Error, REPORT_BACKLOG, Report, Sighting, claim},
};

/// BlueZ usually answers a request to scan well within this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// While another of our processes starts or stops its scan, we look again after this.
const TURN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// BlueZ waits 5 s, rounded up to its timer's next second, before it starts a scan that it has put off.
const RESTART_DELAY: Duration = Duration::from_secs(6);
/// A peripheral whose link has ended usually advertises again within this, so a longer silence then is a gap.
const MAX_SILENCE_IN_DOUBT: Duration = Duration::from_secs(1);
/// Generic Access and Generic Attribute are in every GATT table, and in hardly any advertisement.
const FOUND_BY_CONNECTING: [Uuid; 2] = [uuid16(0x1800), uuid16(0x1801)];

/// This is an adapter for the length of one scan and the pause after it.
pub struct Adapter {
    pub bus: Bus,
    pub path: String,
    peripherals: Mutex<KnownPeripherals>,
    /// These are the addresses of the machine's other adapters, by their paths.
    others: Mutex<BTreeMap<String, Address>>,
}

/// This mirrors who each of BlueZ's peripherals is, by its path, since a signal holds only what has changed. It never
/// holds the data of a packet.
#[derive(Default)]
struct KnownPeripherals(HashMap<String, Sighting>);

impl Adapter {
    pub fn new(bus: Bus, path: String) -> Self {
        Self { bus, path, peripherals: Mutex::default(), others: Mutex::default() }
    }

    /// Returns the machine's other adapters, as far as this scan has learnt of them.
    pub fn others(&self) -> Vec<Address> {
        self.others.lock().values().copied().collect()
    }

    fn note_object(&self, path: &str, interfaces: &Interfaces) {
        if path != self.path
            && let Some(address) = interfaces.get(ADAPTER).and_then(address)
        {
            self.others.lock().insert(path.to_owned(), address);
        }
    }

    /// Reports what BlueZ knows now, and then what it hears.
    pub async fn listen(self: &Arc<Self>) -> Result<mpsc::Receiver<Report>, Error> {
        let rules = [
            "interface='org.freedesktop.DBus.ObjectManager'".to_owned(),
            format!("member='PropertiesChanged',path='{}'", self.path),
            format!("member='PropertiesChanged',arg0='{DEVICE}'"),
        ];
        // If the queue overflows, the scan ends. The next one makes up for lost changes, and the gap is reported.
        let (queue, signals) = mpsc::channel(REPORT_BACKLOG);
        self.bus.subscribe(&rules, move |signal| queue.try_send((signal, Time::now())).is_ok()).await?;

        let (sender, reports) = mpsc::channel(REPORT_BACKLOG);
        for (path, interfaces) in self.bus.objects().await? {
            self.note_object(&path, &interfaces);
            if let Some(properties) = interfaces.get(DEVICE)
                && is_within(&path, &self.path)
            {
                for sighting in self.peripherals.lock().known_before(&path, properties, Time::now()) {
                    _ = sender.try_send(Report::Sighting(sighting));
                }
            }
        }
        let adapter = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = adapter.pass_on(signals, &sender) => {}
                () = adapter.bus.closed.cancelled() => {}
                () = sender.closed() => {}
            }
        });
        Ok(reports)
    }

    pub async fn start_discovery(&self) -> Result<(), Error> {
        // With the transport `auto`, a dual-mode adapter spends half its time on classic inquiry, for every program.
        // Without `DuplicateData`, BlueZ keeps quiet about a packet that repeats the last.
        let mut filter = PropMap::new();
        filter.insert("Transport".into(), Variant(Box::new("le".to_owned())));
        filter.insert("DuplicateData".into(), Variant(Box::new(true)));
        self.bus.call::<()>(&self.path, ADAPTER, "SetDiscoveryFilter", (filter,)).await?;
        let _turn = self.take_turn().await;
        // If two programs ask at once, BlueZ starts the scan and answers only the second.
        let started_unanswered = async {
            loop {
                sleep(ANSWER_TIMEOUT).await;
                if self.is_discovering().await? {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            answer = self.bus.call(&self.path, ADAPTER, "StartDiscovery", ()) => Ok(answer?),
            started = started_unanswered => started,
        }
    }

    pub async fn stop_discovery(&self) -> Result<(), Error> {
        let _turn = self.take_turn().await;
        Ok(self.bus.call(&self.path, ADAPTER, "StopDiscovery", ()).await?)
    }

    /// Waits until no other process of ours is starting or stopping a scan, since BlueZ mixes up such requests if they
    /// overlap. A process that hangs in its turn is not waited for.
    async fn take_turn(&self) -> Option<Arc<dyn Claim>> {
        let waiting = async {
            loop {
                match claim(&self.path).await {
                    Err(Error::InUse(_)) => sleep(TURN_POLL_INTERVAL).await,
                    outcome => return outcome.ok(),
                }
            }
        };
        timeout(ANSWER_TIMEOUT, waiting).await.ok()?
    }

    async fn is_discovering(&self) -> Result<bool, Error> {
        Ok(self.bus.bool_property(&self.path, ADAPTER, "Discovering").await?)
    }

    /// Returns the peripheral's path. That usually spells the address, but not if the peripheral showed its true
    /// address only when it paired.
    pub fn path_of(&self, address: Address) -> String {
        let peripherals = self.peripherals.lock();
        match peripherals.0.iter().find(|(_, known)| known.address == address) {
            Some((path, _)) => path.clone(),
            None => format!("{}/dev_{}", self.path, address.to_string().replace([':', '-'], "_")),
        }
    }

    /// Turns signals into reports. Returns when the scan, the adapter or BlueZ has gone, or the queue has overflowed.
    async fn pass_on(&self, mut signals: mpsc::Receiver<(Signal, Time)>, reports: &mpsc::Sender<Report>) {
        // While this is set, BlueZ may have put off the scan until then. A packet shows that it has not.
        let mut in_doubt_until = None;
        loop {
            let next = match in_doubt_until {
                Some(_) => timeout(MAX_SILENCE_IN_DOUBT, signals.recv()).await,
                None => Ok(signals.recv().await),
            };
            let report = match next {
                Ok(None) => return,
                Ok(Some((signal, at))) => {
                    if self.is_ended_by(&signal) {
                        return;
                    }
                    if may_have_stopped_scan(&signal, &self.path) {
                        in_doubt_until = Some(Instant::now() + RESTART_DELAY);
                    }
                    self.report(signal, at)
                }
                Err(_silence) => {
                    if self.is_discovering().await != Ok(true) {
                        return;
                    }
                    Some(Report::Gap)
                }
            };
            let is_packet = matches!(report, Some(Report::Sighting(_)));
            if is_packet || in_doubt_until.is_some_and(|end| end < Instant::now()) {
                in_doubt_until = None;
            }
            if let Some(report) = report {
                _ = reports.send(report).await;
            }
        }
    }

    /// Returns true if the signal says that BlueZ has stopped, or that the adapter has gone or been switched off.
    fn is_ended_by(&self, signal: &Signal) -> bool {
        match signal {
            Signal::Stopped => true,
            Signal::Removed { path, interfaces } => {
                **path == *self.path && interfaces.iter().any(|name| name == ADAPTER)
            }
            Signal::Changed { path, properties, .. } => {
                **path == *self.path && property(properties, "Powered") == Some(false)
            }
            Signal::Added { .. } => false,
        }
    }

    /// Takes in a signal, and returns what it shows of a packet or a gap.
    fn report(&self, signal: Signal, at: Time) -> Option<Report> {
        let mut peripherals = self.peripherals.lock();
        match signal {
            Signal::Added { path, interfaces } if is_within(&path, &self.path) => {
                peripherals.added(&path, interfaces.get(DEVICE)?, at).map(Report::Sighting)
            }
            Signal::Added { path, interfaces } => {
                self.note_object(&path, &interfaces);
                None
            }
            Signal::Removed { path, interfaces } if interfaces.iter().any(|name| name == ADAPTER) => {
                self.others.lock().remove(&*path);
                None
            }
            Signal::Changed { path, interface, properties } if interface == DEVICE => {
                peripherals.changed(&path, &properties, at)
            }
            Signal::Removed { path, interfaces } if interfaces.iter().any(|name| name == DEVICE) => {
                peripherals.0.remove(&*path);
                None
            }
            _ => None,
        }
    }
}

impl KnownPeripherals {
    /// Takes in a peripheral that BlueZ knew before this scan, and returns what shows that it may be here. Its data is
    /// of unknown age, so that comes in a sighting of its own, without a time.
    fn known_before(&mut self, path: &str, properties: &PropMap, now: Time) -> Vec<Sighting> {
        let Some(known) = self.insert(path, properties) else { return Vec::new() };
        // It has a signal strength only while another program scans. BlueZ drops a peripheral after 30 silent
        // seconds, unless it has ever connected to it. Such a one may have been gone for days.
        let rssi = property(properties, "RSSI");
        if rssi.is_none() && !known.connected {
            return Vec::new();
        }
        let services = &known.advertisement.service_uuids;
        let is_kept_for_ever = property(properties, "Paired") == Some(true)
            || FOUND_BY_CONNECTING.iter().any(|service| services.contains(service));
        let mut sightings = vec![with_data(known, properties)];
        if known.connected || !is_kept_for_ever {
            sightings.push(Sighting { at: Some(now), rssi, ..known.clone() });
        }
        sightings
    }

    fn added(&mut self, path: &str, properties: &PropMap, at: Time) -> Option<Sighting> {
        packet_sighting(self.insert(path, properties)?, properties, at)
    }

    fn changed(&mut self, path: &str, properties: &PropMap, at: Time) -> Option<Report> {
        let known = self.0.get_mut(path)?;
        update_identity(known, properties);
        // Every program's scan is stopped while a link is made, and during a pairing.
        if property(properties, "Connected") == Some(true) || property(properties, "Paired") == Some(true) {
            return Some(Report::Gap);
        }
        packet_sighting(known, properties, at).map(Report::Sighting)
    }

    fn insert(&mut self, path: &str, properties: &PropMap) -> Option<&Sighting> {
        let mut known = Sighting::new(address(properties)?, Advertisement::default());
        update_identity(&mut known, properties);
        self.0.insert(path.to_owned(), known);
        self.0.get(path)
    }
}

/// Returns true if the scan may have stopped. The kernel ends it every 10 s, and BlueZ starts it again at once, but
/// puts that off without a word if a link or a pairing ends just then. And another program that stops its scan as we
/// start ours can stop both, though that signal is more often from before our start.
fn may_have_stopped_scan(signal: &Signal, adapter: &str) -> bool {
    let Signal::Changed { path, properties, .. } = signal else { return false };
    if **path != *adapter && !is_within(path, adapter) {
        return false;
    }
    let flag = |name| property::<bool>(properties, name);
    flag("Connected") == Some(false) || flag("Paired") == Some(true) || flag("Discovering") == Some(false)
}

fn update_identity(known: &mut Sighting, properties: &PropMap) {
    if let Some(address) = address(properties) {
        known.address = address;
        known.advertisement.address = address.mac();
    }
    if let Some(kind) = property::<String>(properties, "AddressType") {
        known.rotating = kind == "random" && known.address.is_private_if_random();
    }
    if let Some(name) = property(properties, "Name") {
        known.advertisement.local_name = Some(name);
    }
    if let Some(connected) = property(properties, "Connected") {
        known.connected = connected;
    }
    if let Some(power) = property(properties, "TxPower") {
        known.tx_power = Some(power);
    }
    if let Some(uuids) = property::<Vec<String>>(properties, "UUIDs") {
        known.advertisement.service_uuids = uuids.iter().filter_map(|uuid| uuid.parse().ok()).collect();
    }
}

/// Returns a sighting if the properties show that a packet came. Others change for what BlueZ only remembers too.
fn packet_sighting(known: &Sighting, properties: &PropMap, at: Time) -> Option<Sighting> {
    let sighting = Sighting { at: Some(at), rssi: property(properties, "RSSI"), ..with_data(known, properties) };
    let is_named = properties.contains_key("Name") && !properties.contains_key("Address");
    (sighting.rssi.is_some() || sighting.has_data() || is_named).then_some(sighting)
}

/// Returns the known peripheral with the data that is among the properties, and with no other.
fn with_data(known: &Sighting, properties: &PropMap) -> Sighting {
    let mut sighting = known.clone();
    sighting.advertisement.service_data = byte_dictionary(properties, "ServiceData", |key| key.as_str()?.parse().ok());
    sighting.advertisement.manufacturer_data =
        byte_dictionary(properties, "ManufacturerData", |key| cast(&key.box_clone()).copied());
    sighting
}

fn address(properties: &PropMap) -> Option<Address> {
    property::<String>(properties, "Address")?.parse().ok()
}

/// Reads a dictionary of byte strings, which dbus gives as keys and values in turn.
fn byte_dictionary<K: Ord>(
    properties: &PropMap,
    name: &str,
    read_key: fn(&dyn RefArg) -> Option<K>,
) -> BTreeMap<K, Vec<u8>> {
    let mut entries = BTreeMap::new();
    let Some(mut items) = properties.get(name).and_then(|dictionary| dictionary.0.as_iter()) else { return entries };
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        let bytes = value.as_iter().and_then(|mut variant| cast::<Vec<u8>>(&variant.next()?.box_clone()).cloned());
        if let (Some(key), Some(bytes)) = (read_key(key), bytes) {
            entries.insert(key, bytes);
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/org/bluez/hci0/dev_4A_00_00_00_00_01";

    fn value(value: impl RefArg + 'static) -> Variant<Box<dyn RefArg>> {
        Variant(Box::new(value))
    }

    /// Returns the properties as they are after the trip over the bus.
    fn received<const N: usize>(entries: [(&str, Variant<Box<dyn RefArg>>); N]) -> PropMap {
        let sent: PropMap = entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        dbus::Message::new_signal("/", "a.b", "C").unwrap().append1(sent).read1().unwrap()
    }

    fn thermometer(services: &[u16]) -> PropMap {
        let uuids: Vec<_> = services.iter().map(|short| uuid16(*short).to_string()).collect();
        received([
            ("Address", value("4A:00:00:00:00:01".to_owned())),
            ("AddressType", value("random".to_owned())),
            ("Name", value("Shed".to_owned())),
            ("RSSI", value(-70i16)),
            ("UUIDs", value(uuids)),
            ("ServiceData", value(HashMap::from([(uuid16(0xfcd2).to_string(), Variant(vec![0x40u8, 1, 93]))]))),
        ])
    }

    #[test]
    fn a_change_is_put_together_with_who_the_peripheral_is() {
        let mut peripherals = KnownPeripherals::default();
        let first = peripherals.added(PATH, &thermometer(&[0x181a]), Time::from(1)).unwrap();
        assert_eq!(first.advertisement.service_data[&uuid16(0xfcd2)], [0x40, 1, 93]);

        let change = received([("ManufacturerData", value(HashMap::from([(0x0499u16, Variant(vec![5u8, 6]))])))]);
        let Some(Report::Sighting(second)) = peripherals.changed(PATH, &change, Time::from(2)) else { panic!() };
        assert_eq!((second.name(), second.rotating, second.at), ("Shed", true, Some(Time::from(2))));
        assert_eq!(second.advertisement.manufacturer_data, [(0x0499, vec![5, 6])].into());
        assert!(second.advertisement.service_data.is_empty());
    }

    #[test]
    fn what_bluez_only_remembers_is_no_packet() {
        let mut peripherals = KnownPeripherals::default();
        let mut dated_and_with_data = |services| {
            let sightings = peripherals.known_before(PATH, &thermometer(services), Time::from(1));
            sightings.iter().map(|sighting| (sighting.at.is_some(), sighting.has_data())).collect::<Vec<_>>()
        };
        assert_eq!(dated_and_with_data(&[0x181a]), [(false, true), (true, false)]);
        assert_eq!(dated_and_with_data(&[0x1800, 0x181a]), [(false, true)], "BlueZ has once connected to it");
        let services = received([("UUIDs", value(vec![uuid16(0x180f).to_string()]))]);
        assert_eq!(peripherals.changed(PATH, &services, Time::from(2)), None);
    }

    #[test]
    fn a_link_by_any_program_is_a_gap() {
        let mut peripherals = KnownPeripherals::default();
        peripherals.added(PATH, &thermometer(&[]), Time::from(1));
        let connected = received([("Connected", value(true))]);
        assert_eq!(peripherals.changed(PATH, &connected, Time::from(2)), Some(Report::Gap));
    }
}
