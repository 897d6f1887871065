//! Turns what a proxy has heard into sightings.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use bmahs_ble_decode::{Advertisement, parse_uuid, short_uuid, uuid16};
use hashlink::LruCache;
use uuid::Uuid;

use super::messages::{ParsedAdvertisement, ParsedData, RawAdvertisement, address_of};
use crate::{clock::Time, radio::Sighting};

/// An advertisement and its scan response have 62 bytes. This leaves room for firmware that hears extended ones.
const MAX_DATA_BYTES: usize = 255;
/// The advertisers that were heard longest ago make room for others.
const MAX_ADVERTISERS: usize = 2048;
/// A sensor sends each packet many times. An adapter's controller hides such repeats, and a proxy does not, so they
/// are passed on no more often than this. That loses no press, since the decoders take equal packets for one press
/// unless they are four times as far apart.
const REPEAT_INTERVAL: Duration = Duration::from_millis(500);
const RANDOM_ADDRESS: u32 = 1;

/// These are the peripherals that one proxy has heard.
pub struct Advertisers {
    known: LruCache<u64, Advertiser>,
    fingerprints: RandomState,
}

#[derive(Default)]
struct Advertiser {
    /// The proxy has to be told this again when it is to connect.
    address_type: u32,
    /// This is a hash of the last packet that was passed on.
    fingerprint: u64,
    passed_on_at: Option<Time>,
}

impl Advertisers {
    pub fn address_type(&self, address: u64) -> Option<u32> {
        self.known.peek(&address).map(|advertiser| advertiser.address_type)
    }

    /// Returns the sighting, unless it repeats one of a moment ago or cannot have come over the air.
    pub fn hear_raw(&mut self, raw: &RawAdvertisement, at: Time) -> Option<Sighting> {
        if raw.data.len() > MAX_DATA_BYTES {
            return None;
        }
        let fingerprint = self.fingerprints.hash_one(&raw.data);
        // Most packets are repeats, so those cost one look-up and no more.
        if let Some(known) = self.known.peek(&raw.address)
            && known.fingerprint == fingerprint
            && known.passed_on_at.is_some_and(|last| last.age(at) < REPEAT_INTERVAL)
        {
            return None;
        }
        let known = self.note(raw.address, raw.address_type);
        known.fingerprint = fingerprint;
        known.passed_on_at = Some(at);
        let mut sighting = bare_sighting(raw.address, raw.address_type, raw.rssi, at)?;
        read_structures(&raw.data, &mut sighting);
        Some(sighting)
    }

    /// Takes an advertisement from firmware before 2023.6, which splits it into fields by itself.
    pub fn hear_parsed(&mut self, parsed: &ParsedAdvertisement, at: Time) -> Option<Sighting> {
        let mut sighting = bare_sighting(parsed.address, parsed.address_type, parsed.rssi, at)?;
        let advertisement = &mut sighting.advertisement;
        // Each field counts for the fewest bytes in which it can have come over the air.
        let mut size = parsed.name.len() + 2 * parsed.service_uuids.len();
        advertisement.local_name = name_of(&parsed.name);
        advertisement.service_uuids = parsed.service_uuids.iter().filter_map(|uuid| parse_uuid(uuid)).collect();
        for (uuid, data) in parsed.service_data.iter().filter_map(entry_of) {
            size += 4 + data.len();
            advertisement.service_data.insert(uuid, data);
        }
        for (uuid, data) in parsed.manufacturer_data.iter().filter_map(entry_of) {
            size += 4 + data.len();
            advertisement.manufacturer_data.insert(short_uuid(uuid)?, data);
        }
        self.note(parsed.address, parsed.address_type);
        (size <= MAX_DATA_BYTES).then_some(sighting)
    }

    fn note(&mut self, address: u64, address_type: u32) -> &mut Advertiser {
        if !self.known.contains_key(&address) {
            self.known.insert(address, Advertiser::default());
        }
        let advertiser = self.known.get_mut(&address).expect("it has just been inserted");
        advertiser.address_type = address_type;
        advertiser
    }
}

impl Default for Advertisers {
    fn default() -> Self {
        Self { known: LruCache::new(MAX_ADVERTISERS), fingerprints: RandomState::new() }
    }
}

/// Returns the full form of a UUID of 16 or 32 bits.
pub fn uuid32(short: u32) -> Uuid {
    Uuid::from_u128(uuid16(0).as_u128() | (u128::from(short) << 96))
}

fn bare_sighting(number: u64, address_type: u32, rssi: i32, at: Time) -> Option<Sighting> {
    let address = address_of(number)?;
    Some(Sighting {
        at: Some(at),
        rotating: address_type == RANDOM_ADDRESS && address.is_private_if_random(),
        // A controller gives 127 if it does not know. Anything else above 20 dBm would only win the choice of a radio.
        rssi: (-127..=20).contains(&rssi).then_some(rssi as i16),
        ..Sighting::new(address, Advertisement::default())
    })
}

/// Reads AD structures (Core specification, volume 3, part C, 11), up to one that is cut short.
fn read_structures(mut data: &[u8], sighting: &mut Sighting) {
    let advertisement = &mut sighting.advertisement;
    while let Some((&length, rest)) = data.split_first() {
        let Some((structure, rest)) = rest.split_at_checked(length.into()) else { return };
        data = rest;
        // An empty structure is padding, which a scan response may follow.
        let Some((&kind, value)) = structure.split_first() else { continue };
        match (kind, value) {
            (0x02 | 0x03, _) => add_services(advertisement, value, 2),
            (0x04 | 0x05, _) => add_services(advertisement, value, 4),
            (0x06 | 0x07, _) => add_services(advertisement, value, 16),
            // A shortened name does not replace the complete one.
            (0x08, _) if advertisement.local_name.is_some() => {}
            (0x08 | 0x09, [_, ..]) => advertisement.local_name = name_of(value),
            (0x0a, [power]) => sighting.tx_power = Some(power.cast_signed().into()),
            (0x16, _) => add_service_data(advertisement, value, 2),
            (0x20, _) => add_service_data(advertisement, value, 4),
            (0x21, _) => add_service_data(advertisement, value, 16),
            (0xff, [low, high, data @ ..]) => {
                advertisement.manufacturer_data.insert(u16::from_le_bytes([*low, *high]), data.to_vec());
            }
            _ => {}
        }
    }
}

fn add_services(advertisement: &mut Advertisement, list: &[u8], uuid_bytes: usize) {
    for uuid in list.chunks_exact(uuid_bytes).map(uuid_of) {
        if !advertisement.service_uuids.contains(&uuid) {
            advertisement.service_uuids.push(uuid);
        }
    }
}

fn add_service_data(advertisement: &mut Advertisement, value: &[u8], uuid_bytes: usize) {
    if let Some((uuid, data)) = value.split_at_checked(uuid_bytes) {
        advertisement.service_data.insert(uuid_of(uuid), data.to_vec());
    }
}

/// Reads a UUID of 2, 4 or 16 bytes, with the least significant first.
fn uuid_of(bytes: &[u8]) -> Uuid {
    let mut padded = [0; 16];
    padded[..bytes.len()].copy_from_slice(bytes);
    let number = u128::from_le_bytes(padded);
    if bytes.len() == 16 { Uuid::from_u128(number) } else { uuid32(number as u32) }
}

fn name_of(bytes: &[u8]) -> Option<String> {
    (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into_owned())
}

fn entry_of(entry: &ParsedData) -> Option<(Uuid, Vec<u8>)> {
    // The first firmware sent each byte as a number.
    let mut data: Vec<u8> = entry.legacy_data.iter().map(|byte| *byte as u8).collect();
    data.extend_from_slice(&entry.data);
    Some((parse_uuid(&entry.uuid)?, data))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hear(advertisers: &mut Advertisers, data: &str, millis: i64) -> Option<Sighting> {
        let data = hex::decode(data.replace(' ', "")).unwrap().into();
        let raw = RawAdvertisement { address: 0x4011_2233_4455, rssi: -61, address_type: 1, data };
        advertisers.hear_raw(&raw, Time::from(millis))
    }

    #[test]
    fn every_kind_of_structure_is_read_up_to_one_that_is_cut_short() {
        let data = "020106 05030f180a18 0505 78563412 0516d2fc4001 0000 0409526967 03085269 020af4 05ff4c000203 \
                    1107 9ecadc240ee5a9e093f3a3b50100406e 0916d2fc";
        let sighting = hear(&mut Advertisers::default(), data, 0).unwrap();
        let services = ["180f", "180a", "12345678", "6e400001-b5a3-f393-e0a9-e50e24dcca9e"];
        let expected = Advertisement {
            address: Some([0x40, 0x11, 0x22, 0x33, 0x44, 0x55]),
            local_name: Some("Rig".into()),
            service_uuids: services.map(|uuid| parse_uuid(uuid).unwrap()).into(),
            service_data: [(uuid16(0xfcd2), vec![0x40, 1])].into(),
            manufacturer_data: [(0x004c, vec![2, 3])].into(),
        };
        assert_eq!(sighting.advertisement, expected);
        assert_eq!((sighting.rssi, sighting.tx_power, sighting.rotating), (Some(-61), Some(-12), true));
    }

    #[test]
    fn a_change_is_passed_on_at_once_and_a_repeat_twice_a_second() {
        let mut advertisers = Advertisers::default();
        let packets = [("03ff0100", 0), ("03ff0100", 499), ("03ff0100", 500), ("03ff0200", 501), ("03ff0100", 502)];
        let passed_on = packets.map(|(data, millis)| hear(&mut advertisers, data, millis).is_some());
        assert_eq!(passed_on, [true, false, true, true, true]);
    }
}
