//! Everything heard lately, in a table that cannot outgrow its limit.

use std::time::Duration;

use bmahs_ble_decode::Address;
use hashlink::LruCache;

use crate::{clock::Time, radio::Sighting};

/// Several times what a crowded station shows. Those heard longest ago make room.
const CAPACITY: usize = 2048;
/// Service data and manufacturer data are reported apart, and belong together if they come within this time.
const SAME_PACKET: Duration = Duration::from_secs(2);

pub struct Nearby(LruCache<Address, Neighbour>);

#[derive(Clone, Debug)]
pub struct Neighbour {
    /// Its recent sightings, put together. If it has data, its time is that of the data.
    pub sighting: Sighting,
    /// When any packet last came, with data or without.
    pub heard: Option<Time>,
    /// What the system remembered of it, which has no time.
    pub remembered: Option<Sighting>,
    service_data_heard: Option<Time>,
    manufacturer_data_heard: Option<Time>,
    /// When it last showed that it could be reached: by advertising, or through a link, during which it does not.
    pub(super) reachable: Option<Time>,
}

impl Nearby {
    pub fn get(&self, address: Address) -> Option<&Neighbour> {
        self.0.peek(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.0.iter().map(|(_, neighbour)| neighbour)
    }

    /// Adds a sighting to what is known, and returns the packet that it is a part of. One with a time has data only if
    /// there is something new to decode.
    pub(super) fn hear(&mut self, new: Sighting, now: Time) -> Sighting {
        let address = new.address;
        let mut neighbour = self.0.remove(&address).unwrap_or_else(|| Neighbour::new(address, now));
        let packet = neighbour.hear(new);
        self.0.insert(address, neighbour);
        packet
    }

    pub(super) fn set_reachable(&mut self, address: Address, when: Option<Time>) {
        if let Some(neighbour) = self.0.peek_mut(&address) {
            neighbour.reachable = when;
        }
    }
}

impl Neighbour {
    pub fn was_heard_within(&self, limit: Duration) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < limit)
    }

    /// Even one that the system only remembers is worth one attempt to connect.
    fn new(address: Address, now: Time) -> Self {
        Self {
            sighting: Sighting::new(address, Default::default()),
            heard: None,
            remembered: None,
            service_data_heard: None,
            manufacturer_data_heard: None,
            reachable: Some(now),
        }
    }

    /// Takes in who the peripheral says that it is, and returns true if its name is new.
    fn identify(&mut self, new: &Sighting) -> bool {
        let known = &mut self.sighting;
        let name = &new.advertisement.local_name;
        let is_renamed = name.is_some() && *name != known.advertisement.local_name;
        if is_renamed {
            known.advertisement.local_name.clone_from(name);
        }
        if !new.advertisement.service_uuids.is_empty() {
            known.advertisement.service_uuids.clone_from(&new.advertisement.service_uuids);
        }
        known.rotating = new.rotating;
        known.connected = new.connected;
        known.rssi = new.rssi.or(known.rssi);
        known.tx_power = new.tx_power.or(known.tx_power);
        is_renamed
    }

    fn hear(&mut self, new: Sighting) -> Sighting {
        // Some formats are told by their name, which comes in a packet of its own.
        let is_renamed = self.identify(&new);
        let Some(at) = new.at else { return self.remembered.insert(new).clone() };

        let has_data = new.has_data();
        let known = &mut self.sighting;
        let is_same_packet = |heard: Option<Time>| heard.is_some_and(|heard| heard.age(at) < SAME_PACKET);
        if !new.advertisement.service_data.is_empty() {
            known.advertisement.service_data = new.advertisement.service_data;
            self.service_data_heard = Some(at);
        } else if has_data && !is_same_packet(self.service_data_heard) {
            known.advertisement.service_data.clear();
        }
        if !new.advertisement.manufacturer_data.is_empty() {
            known.advertisement.manufacturer_data = new.advertisement.manufacturer_data;
            self.manufacturer_data_heard = Some(at);
        } else if has_data && !is_same_packet(self.manufacturer_data_heard) {
            known.advertisement.manufacturer_data.clear();
        }
        // Data is kept through sightings that have none, for a scan to show.
        if has_data || !known.has_data() {
            known.at = Some(at);
        }
        self.heard = Some(at);
        self.reachable = Some(at);
        if has_data || (is_renamed && is_same_packet(known.at)) {
            known.clone()
        } else {
            Sighting { at: Some(at), ..known.without_data() }
        }
    }
}

impl Default for Nearby {
    fn default() -> Self {
        Self(LruCache::new(CAPACITY))
    }
}

#[cfg(test)]
mod tests {
    use bmahs_ble_decode::{Advertisement, uuid16};

    use super::*;

    fn address(number: u16) -> Address {
        let [high, low] = number.to_be_bytes();
        Address::Mac([2, 0, 0, 0, high, low])
    }

    fn hear(nearby: &mut Nearby, number: u16, advertisement: Advertisement, millis: i64) -> Sighting {
        let at = Time::from(millis);
        nearby.hear(Sighting { at: Some(at), ..Sighting::new(address(number), advertisement) }, at)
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
        assert!(nearby.get(address(1)).unwrap().reachable.is_some());
        nearby.set_reachable(address(1), None);
        nearby.hear(remembered, Time::from(1000));
        let neighbour = nearby.get(address(1)).unwrap();
        assert_eq!((neighbour.heard, neighbour.reachable), (None, None));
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
