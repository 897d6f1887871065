//! Everything heard lately, in a table that cannot outgrow its limit.

use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use crate::radio::{Address, Sighting};

/// Several times what a crowded station shows. Those heard longest ago make room.
const CAPACITY: usize = 2048;
/// Service data and manufacturer data are reported apart, and belong together if they come within this time.
const SAME_PACKET: Duration = Duration::from_secs(2);

pub struct Nearby(LruCache<Address, Neighbour>);

#[derive(Clone, Debug)]
pub struct Neighbour {
    /// Its recent sightings, put together.
    pub sighting: Sighting,
    pub heard: Instant,
    service_data_heard: Instant,
    manufacturer_data_heard: Instant,
    /// When it last showed that it could be reached: by advertising, or through a link, during which it does not.
    pub(super) reachable: Option<Instant>,
}

impl Nearby {
    pub fn get(&self, address: Address) -> Option<&Neighbour> {
        self.0.peek(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.0.iter().map(|(_, neighbour)| neighbour)
    }

    /// Adds a sighting to what is known, and says whether it brought anything to decode.
    pub(super) fn hear(&mut self, new: Sighting, now: Instant) -> (&Sighting, bool) {
        let mut news = new.has_data();
        let address = new.address;
        let mut neighbour = Neighbour {
            sighting: new,
            heard: now,
            service_data_heard: now,
            manufacturer_data_heard: now,
            reachable: Some(now),
        };
        if let Some(old) = self.0.remove(&address) {
            let (ours, theirs) = (&mut neighbour.sighting.advertisement, old.sighting.advertisement);
            // Data is kept through sightings that have none, for a scan to show; it is decoded only with its packet.
            news |= ours.local_name.is_some() && ours.local_name != theirs.local_name;
            let keep = |heard: Instant| !news || now - heard < SAME_PACKET;
            if ours.service_data.is_empty() && keep(old.service_data_heard) {
                (ours.service_data, neighbour.service_data_heard) = (theirs.service_data, old.service_data_heard);
            }
            if ours.manufacturer_data.is_empty() && keep(old.manufacturer_data_heard) {
                ours.manufacturer_data = theirs.manufacturer_data;
                neighbour.manufacturer_data_heard = old.manufacturer_data_heard;
            }
            ours.local_name = ours.local_name.take().or(theirs.local_name);
            if ours.service_uuids.is_empty() {
                ours.service_uuids = theirs.service_uuids;
            }
            neighbour.sighting.rssi = neighbour.sighting.rssi.or(old.sighting.rssi);
            neighbour.sighting.tx_power = neighbour.sighting.tx_power.or(old.sighting.tx_power);
        }
        self.0.insert(address, neighbour);
        (&self.0.peek(&address).expect("just inserted").sighting, news)
    }

    pub(super) fn set_reachable(&mut self, address: Address, when: Option<Instant>) {
        if let Some(neighbour) = self.0.peek_mut(&address) {
            neighbour.reachable = when;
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
    use super::*;
    use crate::decode::{Advertisement, uuid16};

    fn sighting(number: u16, advertisement: Advertisement) -> Sighting {
        let [high, low] = number.to_be_bytes();
        Sighting::new(Address::Mac([2, 0, 0, 0, high, low]), advertisement)
    }

    #[test]
    fn the_parts_of_one_packet_are_put_together_and_old_parts_are_not() {
        let (mut nearby, start) = (Nearby::default(), Instant::now());
        let service = Advertisement { service_data: [(uuid16(0xfd3d), vec![1])].into(), ..Default::default() };
        let maker = Advertisement { manufacturer_data: [(0x0969, vec![2])].into(), ..Default::default() };
        nearby.hear(sighting(1, service.clone()), start);

        let (whole, news) = nearby.hear(sighting(1, maker.clone()), start);
        assert!(news && whole.advertisement.service_data == service.service_data);
        let (whole, news) = nearby.hear(sighting(1, Advertisement::default()), start + SAME_PACKET);
        assert!(!news && whole.has_data());
        let (whole, _) = nearby.hear(sighting(1, maker), start + SAME_PACKET);
        assert!(whole.advertisement.service_data.is_empty());
    }

    #[test]
    fn changing_addresses_do_not_fill_memory_or_push_out_a_steady_one() {
        let (mut nearby, now) = (Nearby::default(), Instant::now());
        for number in 1..20_000 {
            nearby.hear(sighting(if number % 1000 == 0 { 0 } else { number }, Advertisement::default()), now);
        }
        assert_eq!(nearby.iter().count(), CAPACITY);
        assert!(nearby.get(Address::Mac([2, 0, 0, 0, 0, 0])).is_some());
    }
}
