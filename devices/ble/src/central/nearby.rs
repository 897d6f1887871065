//! Takes in what all the radios hear. This is the one place where the parts of a packet are put together.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
    time::Duration,
};

use bmahs_ble_decode::{Address, Advertisement};
use futures_util::{StreamExt, stream::FuturesUnordered};
use hashlink::LruCache;

use super::{
    Central,
    copies::{Arrival, BurstLog, Verdict},
    reception::Receptions,
};
use crate::{
    clock::Time,
    radio::{RadioId, Report, Sighting},
    station::Station,
};

/// This is several times the number of peripherals in a crowded place. Those heard longest ago make room for others.
const CAPACITY: usize = 2048;
/// Service data and manufacturer data are reported apart, and belong together if they come within this time.
const SAME_PACKET_WITHIN: Duration = Duration::from_secs(2);

/// This table holds everything heard lately, and cannot outgrow its limit.
pub struct Nearby {
    neighbours: LruCache<Address, Neighbour>,
    /// Each radio that this process has had is here, at the position that is its id.
    radios: Vec<KnownRadio>,
    fingerprints: RandomState,
}

struct KnownRadio {
    key: String,
    is_down: bool,
}

/// A scan gives its listener one of these.
pub(crate) enum Heard {
    /// The packet has been put together from its parts.
    Packet(Sighting),
    Gap(RadioId),
    /// A packet of this peripheral came too late to be used.
    Overtaken(Address),
}

/// A neighbour is what the radios have heard of one peripheral.
#[derive(Clone, Debug)]
pub struct Neighbour {
    /// This is its recent sightings, put together. If it has data, its time is that of the data. Its radio and its
    /// signal strength are those of the radio that hears it best.
    pub sighting: Sighting,
    /// Its last packet came at this time, with data or without.
    pub heard: Option<Time>,
    /// This is what a system remembered of it, which has no time.
    pub remembered: Option<Sighting>,
    service_data_heard: Option<Time>,
    manufacturer_data_heard: Option<Time>,
    pub(super) first_reported: Time,
    pub(super) receptions: Receptions,
    /// Some radios report the two kinds of data apart, so each kind has its own log.
    service_data_bursts: BurstLog,
    manufacturer_data_bursts: BurstLog,
}

impl Central {
    /// Scans with every radio, also one that is added later, until [`Central::close`].
    pub(crate) async fn scan(&self, listener: impl Fn(Heard) + Sync) {
        let mut list = self.stations.subscribe();
        let mut started: Arc<[Arc<Station>]> = Arc::default();
        let mut scans = FuturesUnordered::new();
        loop {
            let stations = list.borrow_and_update().clone();
            for station in stations.iter() {
                if !started.iter().any(|earlier| Arc::ptr_eq(earlier, station)) {
                    scans.push(self.scan_with(station.clone(), &listener));
                }
            }
            started = stations;
            tokio::select! {
                biased;
                () = self.closing.cancelled() => return,
                _ = list.changed() => {}
                Some(()) = scans.next() => {}
            }
        }
    }

    /// Scans with one radio, until it is taken off the list.
    async fn scan_with(&self, station: Arc<Station>, listener: &(impl Fn(Heard) + Sync)) {
        let receive = |report| match report {
            Report::Sighting(mut sighting) => {
                let now = Time::now();
                if self.nearby().compare_radios(&mut sighting, now) {
                    listener(Heard::Overtaken(sighting.address));
                }
                let packet = self.nearby().hear(sighting, now);
                listener(Heard::Packet(packet));
                // Unlike `send_replace`, this costs nothing while nobody waits.
                _ = self.sightings.send(());
            }
            Report::Gap if self.is_expected(&station) => {
                listener(Heard::Gap(station.id()));
                self.nearby().radios[usize::from(station.id().0)].is_down = !station.is_scanning();
            }
            Report::Gap => {}
        };
        station.closing.run_until_cancelled(station.scan(&receive)).await;
        if !self.closing.is_cancelled() {
            receive(Report::Gap);
        }
    }
}

impl Nearby {
    pub fn get(&self, address: Address) -> Option<&Neighbour> {
        self.neighbours.peek(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.neighbours.iter().map(|(_, neighbour)| neighbour)
    }

    /// Returns true if a gap of that radio, at some time after `since`, may have lost a packet of the peripheral. One
    /// that has not been heard may be near any radio.
    pub(crate) fn has_relied_on(&self, address: Address, radio: RadioId, since: Time) -> bool {
        match self.get(address) {
            Some(neighbour) if neighbour.heard.is_some() => neighbour.receptions.has_relied_on(radio, since),
            _ => true,
        }
    }

    /// Returns the id of the radio with that key. One that comes back gets its old id, and so its old receptions.
    pub(super) fn id_of_radio(&mut self, key: &str) -> RadioId {
        let index = self.radios.iter().position(|radio| radio.key == key).unwrap_or(self.radios.len());
        if index == self.radios.len() {
            self.radios.push(KnownRadio { key: key.to_owned(), is_down: false });
        }
        RadioId(index as u16)
    }

    /// Notes when the radio could last reach the peripheral, or with `None` that it has to hear it again first.
    pub(super) fn set_reachable(&mut self, address: Address, radio: RadioId, at: Option<Time>) {
        if let Some(neighbour) = self.neighbours.peek_mut(&address) {
            neighbour.receptions.set_reachable(radio, at);
        }
    }

    /// Adds a sighting to what is known, and returns the packet that it is a part of. A packet with a time has data
    /// only if there is something new to decode.
    fn hear(&mut self, new: Sighting, now: Time) -> Sighting {
        find_or_add(&mut self.neighbours, new.address, now).hear(new, now)
    }

    /// Holds a sighting against what the other radios have brought, and takes out the data that must not be decoded.
    /// Returns true if that loses a packet.
    fn compare_radios(&mut self, new: &mut Sighting, now: Time) -> bool {
        let (Some(at), 2..) = (new.at, self.radios.len()) else { return false };
        self.radios[usize::from(new.radio.0)].is_down = false;
        let neighbour = find_or_add(&mut self.neighbours, new.address, now);
        for (id, radio) in (0..).zip(&self.radios) {
            if radio.is_down {
                neighbour.receptions.replace(RadioId(id), now);
            }
        }
        let arrival = Arrival { radio: new.radio, at, not_before: new.not_before.unwrap_or(at).min(at), now };
        neighbour.remove_late_data(new, arrival, &self.fingerprints)
    }
}

impl Default for Nearby {
    fn default() -> Self {
        Self { neighbours: LruCache::new(CAPACITY), radios: Vec::new(), fingerprints: RandomState::new() }
    }
}

impl Neighbour {
    pub fn was_heard_within(&self, limit: Duration) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < limit)
    }

    fn new(address: Address, now: Time) -> Self {
        Self {
            sighting: Sighting::new(address, Advertisement::default()),
            heard: None,
            remembered: None,
            service_data_heard: None,
            manufacturer_data_heard: None,
            first_reported: now,
            receptions: Receptions::default(),
            service_data_bursts: BurstLog::default(),
            manufacturer_data_bursts: BurstLog::default(),
        }
    }

    /// Takes out the data that another radio has brought earlier or overtaken, and returns true if any was overtaken.
    /// What is left still shows that this radio hears the peripheral.
    fn remove_late_data(&mut self, new: &mut Sighting, arrival: Arrival, fingerprints: &RandomState) -> bool {
        let Advertisement { service_data, manufacturer_data, .. } = &mut new.advertisement;
        let verdicts = [
            sift(service_data, &mut self.service_data_bursts, arrival, fingerprints),
            sift(manufacturer_data, &mut self.manufacturer_data_bursts, arrival, fingerprints),
        ];
        if !verdicts.contains(&Some(Verdict::Accepted)) {
            for verdict in verdicts {
                if let Some(Verdict::Prolongs(until)) = verdict {
                    new.at = Some(until);
                }
            }
        }
        verdicts.contains(&Some(Verdict::Overtaken))
    }

    fn hear(&mut self, new: Sighting, now: Time) -> Sighting {
        self.update_reception(&new, now);
        let is_renamed = self.update_identity(&new);
        let Some(at) = new.at else {
            self.remembered = Some(new.clone());
            return new;
        };
        self.heard = Some(at);
        let has_new_data = new.has_data();
        if has_new_data {
            self.update_data(new.advertisement, at);
        }
        // Data is kept with its own time through sightings that have none, for a scan to show.
        if has_new_data || !self.sighting.has_data() {
            self.sighting.at = Some(at);
        }
        // Some formats are told by their name, which comes in a packet of its own just after the data.
        if has_new_data || (is_renamed && is_same_packet(self.sighting.at, at)) {
            self.sighting.clone()
        } else {
            Sighting { at: Some(at), ..self.sighting.without_data() }
        }
    }

    fn update_reception(&mut self, new: &Sighting, now: Time) {
        self.receptions.hear(new.radio, new.rssi, new.at, now);
        if let Some(best) = self.receptions.best() {
            self.sighting.rssi = best.rssi;
            self.sighting.radio = best.radio;
        }
    }

    /// Takes in who the peripheral says that it is, and returns true if its name is new.
    fn update_identity(&mut self, new: &Sighting) -> bool {
        let known = &mut self.sighting;
        let name = &new.advertisement.local_name;
        let is_renamed = name.is_some() && *name != known.advertisement.local_name;
        if is_renamed {
            known.advertisement.local_name.clone_from(name);
        }
        if !new.advertisement.service_uuids.is_empty() {
            known.advertisement.service_uuids.clone_from(&new.advertisement.service_uuids);
        }
        if new.tx_power.is_some() {
            known.tx_power = new.tx_power;
        }
        known.rotating = new.rotating;
        known.connected = new.connected;
        is_renamed
    }

    /// Takes in one kind of data or both. The other kind is kept only if it is a part of the same packet.
    fn update_data(&mut self, new: Advertisement, at: Time) {
        let known = &mut self.sighting.advertisement;
        if !new.service_data.is_empty() {
            known.service_data = new.service_data;
            self.service_data_heard = Some(at);
        } else if !is_same_packet(self.service_data_heard, at) {
            known.service_data.clear();
        }
        if !new.manufacturer_data.is_empty() {
            known.manufacturer_data = new.manufacturer_data;
            self.manufacturer_data_heard = Some(at);
        } else if !is_same_packet(self.manufacturer_data_heard, at) {
            known.manufacturer_data.clear();
        }
    }
}

/// Judges one kind of data, if there is any, and clears it unless it is to be decoded.
fn sift<K: Hash>(
    data: &mut BTreeMap<K, Vec<u8>>,
    log: &mut BurstLog,
    arrival: Arrival,
    fingerprints: &RandomState,
) -> Option<Verdict> {
    if data.is_empty() {
        return None;
    }
    let verdict = log.judge(fingerprints.hash_one(&*data), arrival);
    if matches!(verdict, Verdict::Copy | Verdict::Overtaken) {
        data.clear();
    }
    Some(verdict)
}

fn find_or_add(neighbours: &mut LruCache<Address, Neighbour>, address: Address, now: Time) -> &mut Neighbour {
    if !neighbours.contains_key(&address) {
        neighbours.insert(address, Neighbour::new(address, now));
    }
    neighbours.get_mut(&address).expect("it was there, or has just been inserted")
}

/// Returns true if a part that was heard `earlier` belongs with one that is heard `at`.
fn is_same_packet(earlier: Option<Time>, at: Time) -> bool {
    earlier.is_some_and(|earlier| earlier.age(at) < SAME_PACKET_WITHIN)
}

#[cfg(test)]
mod tests {
    use bmahs_ble_decode::uuid16;

    use super::*;

    fn address(number: u16) -> Address {
        let [high, low] = number.to_be_bytes();
        Address::Mac([2, 0, 0, 0, high, low])
    }

    fn hear(nearby: &mut Nearby, number: u16, advertisement: Advertisement, millis: i64) -> Sighting {
        let at = Time::from(millis);
        nearby.hear(Sighting { at: Some(at), ..Sighting::new(address(number), advertisement) }, at)
    }

    fn reachable_at(neighbour: &Neighbour) -> Option<Time> {
        neighbour.receptions.get(RadioId::default()).unwrap().reachable_at
    }

    fn service() -> Advertisement {
        Advertisement { service_data: [(uuid16(0xfd3d), vec![1])].into(), ..Default::default() }
    }

    #[test]
    fn the_parts_of_one_packet_are_put_together_and_old_parts_are_not() {
        let mut nearby = Nearby::default();
        let maker = Advertisement { manufacturer_data: [(0x0969, vec![2])].into(), ..Default::default() };
        hear(&mut nearby, 1, service(), 0);
        assert_eq!(hear(&mut nearby, 1, maker.clone(), 0).advertisement.service_data, service().service_data);
        assert!(!hear(&mut nearby, 1, Advertisement::default(), 2000).has_data());
        assert!(hear(&mut nearby, 1, maker, 2000).advertisement.service_data.is_empty());
    }

    #[test]
    fn data_keeps_its_own_time_through_later_signs_of_life() {
        let mut nearby = Nearby::default();
        let named = |name: &str| Advertisement { local_name: Some(name.into()), ..Default::default() };
        hear(&mut nearby, 1, service(), 0);
        assert!(hear(&mut nearby, 1, named("Shed"), 100).has_data());
        assert!(!hear(&mut nearby, 1, named("Barn"), 60_000).has_data());
        let neighbour = nearby.get(address(1)).unwrap();
        assert!(neighbour.sighting.has_data());
        assert_eq!((neighbour.sighting.at, neighbour.heard), (Some(Time::from(0)), Some(Time::from(60_000))));
    }

    #[test]
    fn what_the_system_only_remembers_is_not_heard_and_is_dialled_once() {
        let mut nearby = Nearby::default();
        let remembered = Sighting::new(address(1), service());
        assert_eq!(nearby.hear(remembered.clone(), Time::from(0)), remembered);
        assert!(!nearby.get(address(1)).unwrap().sighting.has_data());
        assert!(reachable_at(nearby.get(address(1)).unwrap()).is_some());
        nearby.set_reachable(address(1), RadioId::default(), None);
        nearby.hear(remembered, Time::from(1000));
        let neighbour = nearby.get(address(1)).unwrap();
        assert_eq!((neighbour.heard, reachable_at(neighbour)), (None, None));
    }

    #[test]
    fn each_radio_has_its_own_signal_strength_and_a_packet_has_that_of_the_best() {
        let mut nearby = Nearby::default();
        let mut hear_through = |radio, rssi| {
            let at = Time::from(0);
            let sighting = Sighting { radio, rssi, at: Some(at), ..Sighting::new(address(1), service()) };
            let packet = nearby.hear(sighting, at);
            (packet.radio, packet.rssi)
        };
        assert_eq!(hear_through(RadioId(0), Some(-80)), (RadioId(0), Some(-80)));
        assert_eq!(hear_through(RadioId(1), Some(-50)), (RadioId(1), Some(-50)));
        assert_eq!(hear_through(RadioId(0), Some(-79)), (RadioId(1), Some(-50)));
        assert_eq!(nearby.iter().count(), 1);
    }

    #[test]
    fn changing_addresses_do_not_fill_memory_or_push_out_a_steady_one() {
        let mut nearby = Nearby::default();
        for number in 1..20_000 {
            hear(&mut nearby, if number % 1000 == 0 { 0 } else { number }, Advertisement::default(), 0);
        }
        assert_eq!(nearby.iter().count(), CAPACITY);
        assert!(nearby.get(address(0)).is_some());
    }
}
