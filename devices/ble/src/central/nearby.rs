//! Takes in what all the radios hear. This is the one place where the parts of a packet are put together.

use std::time::Duration;

use bmahs_ble_decode::{Address, Advertisement};
use futures_util::future::join_all;
use hashlink::LruCache;

use super::Central;
use crate::{
    clock::Time,
    radio::{RadioId, Report, Sighting},
};

/// This is several times the number of peripherals in a crowded place. Those heard longest ago make room for others.
const CAPACITY: usize = 2048;
/// Service data and manufacturer data are reported apart, and belong together if they come within this time.
const SAME_PACKET_WITHIN: Duration = Duration::from_secs(2);

/// This table holds everything heard lately, and cannot outgrow its limit.
pub struct Nearby(LruCache<Address, Neighbour>);

/// A neighbour is what the radios have heard of one peripheral.
#[derive(Clone, Debug)]
pub struct Neighbour {
    /// This is its recent sightings, put together. If it has data, its time is that of the data.
    pub sighting: Sighting,
    /// Its last packet came at this time, with data or without.
    pub heard: Option<Time>,
    /// This is what a system remembered of it, which has no time.
    pub remembered: Option<Sighting>,
    service_data_heard: Option<Time>,
    manufacturer_data_heard: Option<Time>,
    /// There is one of these for each radio that has reported it.
    receptions: Vec<Reception>,
}

/// A reception says how well one radio hears a peripheral.
#[derive(Clone, Debug)]
pub(super) struct Reception {
    radio: RadioId,
    pub rssi: Option<i16>,
    /// The peripheral last showed at this time that the radio can reach it. It does so by advertising, or by having a
    /// link, during which it does not advertise. A failure to reach it clears this.
    pub reachable_at: Option<Time>,
}

impl Central {
    /// Scans with every radio until [`Central::close`]. `listener` gets each packet, put together from its parts, and
    /// each gap of any radio.
    pub(crate) async fn scan(&self, listener: impl Fn(Report) + Sync) {
        let receive = |report| match report {
            Report::Sighting(sighting) => {
                let packet = self.nearby().hear(sighting, Time::now());
                listener(Report::Sighting(packet));
                self.sightings.send_replace(());
            }
            Report::Gap => listener(Report::Gap),
        };
        let scans = join_all(self.stations.iter().map(|station| station.scan(&receive)));
        tokio::select! {
            biased;
            () = self.closing.cancelled() => {}
            _ = scans => {}
        }
    }
}

impl Nearby {
    pub fn get(&self, address: Address) -> Option<&Neighbour> {
        self.0.peek(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.0.iter().map(|(_, neighbour)| neighbour)
    }

    /// Notes when the radio could last reach the peripheral, or with `None` that it has to hear it again first.
    pub(super) fn set_reachable(&mut self, address: Address, radio: RadioId, at: Option<Time>) {
        if let Some(neighbour) = self.0.peek_mut(&address) {
            neighbour.reception_or_insert(radio, at).reachable_at = at;
        }
    }

    /// Adds a sighting to what is known, and returns the packet that it is a part of. A packet with a time has data
    /// only if there is something new to decode.
    fn hear(&mut self, new: Sighting, now: Time) -> Sighting {
        let address = new.address;
        let mut neighbour = self.0.remove(&address).unwrap_or_else(|| Neighbour::new(address));
        let packet = neighbour.hear(new, now);
        self.0.insert(address, neighbour);
        packet
    }
}

impl Default for Nearby {
    fn default() -> Self {
        Self(LruCache::new(CAPACITY))
    }
}

impl Neighbour {
    pub fn was_heard_within(&self, limit: Duration) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < limit)
    }

    pub(super) fn reception(&self, radio: RadioId) -> Option<&Reception> {
        self.receptions.iter().find(|reception| reception.radio == radio)
    }

    fn new(address: Address) -> Self {
        Self {
            sighting: Sighting::new(address, Advertisement::default()),
            heard: None,
            remembered: None,
            service_data_heard: None,
            manufacturer_data_heard: None,
            receptions: Vec::with_capacity(1),
        }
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
        // Even a peripheral that the system only remembers is worth one attempt to connect.
        let reception = self.reception_or_insert(new.radio, Some(now));
        if new.at.is_some() {
            reception.reachable_at = new.at;
        }
        if new.rssi.is_some() {
            reception.rssi = new.rssi;
        }
        self.sighting.rssi = reception.rssi;
        self.sighting.radio = new.radio;
    }

    /// Returns the radio's reception. If it has none yet, it gets one with that `reachable_at`.
    fn reception_or_insert(&mut self, radio: RadioId, reachable_at: Option<Time>) -> &mut Reception {
        let index = match self.receptions.iter().position(|reception| reception.radio == radio) {
            Some(index) => index,
            None => {
                self.receptions.push(Reception { radio, rssi: None, reachable_at });
                self.receptions.len() - 1
            }
        };
        &mut self.receptions[index]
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
        neighbour.reception(RadioId::default()).unwrap().reachable_at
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
    fn each_radio_has_its_own_signal_strength_and_a_packet_has_that_of_its_radio() {
        let mut nearby = Nearby::default();
        let mut hear_through = |radio, rssi| {
            let at = Time::from(0);
            let sighting = Sighting { radio, rssi, at: Some(at), ..Sighting::new(address(1), service()) };
            let packet = nearby.hear(sighting, at);
            (packet.radio, packet.rssi)
        };
        assert_eq!(hear_through(RadioId(0), Some(-80)), (RadioId(0), Some(-80)));
        assert_eq!(hear_through(RadioId(1), Some(-50)), (RadioId(1), Some(-50)));
        assert_eq!(hear_through(RadioId(0), None), (RadioId(0), Some(-80)));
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
