//! What one peripheral broadcasts over time. A packet is a byte of flags, a name, a 16-bit id and data, where the name
//! and the data each follow a byte that gives their length.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use bmahs_ble_decode::{Advertisement, Decoded, Memory, Sensor, recognise, uuid16};

/// The id is a service's, not a company's.
const SERVICE: u8 = 1;
const NO_ADDRESS: u8 = 2;
/// The system goes on listing what it has heard before.
const MERGED: u8 = 4;
const KEY: &str = "000102030405060708090a0b0c0d0e0f";

pub fn run(mut input: &[u8]) -> bool {
    let mut sensors = [None, KEY.parse().ok(), KEY[..24].parse().ok()].map(Sensor::new);
    let mut sent = Advertisement::default();
    let mut now = SystemTime::UNIX_EPOCH;
    let mut was_read = false;
    while let Some(flags) = read_packet(&mut input, &mut sent) {
        // The upper bits of the flags say how much time has passed.
        now += Duration::from_secs(u64::from(flags >> 3).pow(2));
        assert_eq!(Sensor::default().decode(&sent, now).is_some(), recognise(&sent).is_some());
        for decoded in sensors.iter_mut().filter_map(|sensor| sensor.decode(&sent, now)?.outcome.ok()) {
            check(&decoded);
            was_read |= !decoded.is_empty();
        }
    }
    for sensor in &sensors {
        let saved = serde_json::to_string(sensor.memory()).unwrap();
        assert!(saved.len() < 4096);
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Memory>(&saved).unwrap()).unwrap(), saved);
    }
    was_read
}

pub fn check(decoded: &Decoded) {
    let mut names = HashSet::new();
    assert!(decoded.readings.iter().all(|reading| !reading.name.is_empty() && names.insert(&reading.name)));
}

/// Takes one packet from `input`, puts it into `sent`, and returns its flags.
fn read_packet(input: &mut &[u8], sent: &mut Advertisement) -> Option<u8> {
    let flags = *input.split_off_first()?;
    let name = read_with_length(input)?;
    let id = u16::from_be_bytes(*input.split_off(..2)?.first_chunk()?);
    let data = read_with_length(input)?.to_vec();
    if flags & MERGED == 0 {
        *sent = Advertisement::default();
    }
    sent.address = (flags & NO_ADDRESS == 0).then_some([0x02, 0x11, 0x22, 0x33, 0x44, 0x55]);
    sent.local_name = (!name.is_empty()).then(|| String::from_utf8_lossy(name).into());
    if flags & SERVICE == 0 {
        sent.manufacturer_data.insert(id, data);
    } else {
        sent.service_uuids.push(uuid16(id));
        sent.service_data.insert(uuid16(id), data);
    }
    Some(flags)
}

fn read_with_length<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::from(*input.split_off_first()?);
    input.split_off(..length.min(input.len()))
}

/// Reads the file of seeds. It has a line for each, with `;` between packets and `|` between their parts.
pub fn seeds() -> Vec<Vec<u8>> {
    let packet = |text: &str| {
        let [kind, id, name, data] = text.split('|').map(str::trim).collect::<Vec<_>>()[..] else { panic!("{text}") };
        let id = hex::decode(id.replace(' ', "")).unwrap();
        let data = hex::decode(data.replace(' ', "")).unwrap();
        let flags = if kind == "service" { MERGED | SERVICE } else { MERGED };
        [&[flags, name.len() as u8], name.as_bytes(), &id, &[data.len() as u8], &data].concat()
    };
    include_str!("../seeds/advertisements.txt").lines().map(|line| line.split(';').flat_map(packet).collect()).collect()
}
