//! Tests through the public interface, on packets made here.

mod field;
mod formats;
mod gatt;
mod random;
mod sensor;

use std::time::{Duration, SystemTime};

use aes::Aes128;
use ccm::{
    Ccm, KeyInit,
    aead::{Aead, Payload},
    consts::{U4, U11, U12, U13},
};

use super::{Advertisement, Decoded, Sensor, SensorReport, uuid16};

const ADDRESS: [u8; 6] = [0x02, 0x11, 0x22, 0x33, 0x44, 0x55];
const KEY: &str = "000102030405060708090a0b0c0d0e0f";

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.replace(' ', "")).unwrap()
}

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + seconds)
}

fn service(uuid: u16, data: &str) -> Advertisement {
    Advertisement { address: Some(ADDRESS), service_data: [(uuid16(uuid), bytes(data))].into(), ..Default::default() }
}

fn company(name: &str, id: u16, data: &str) -> Advertisement {
    let manufacturer_data = [(id, bytes(data))].into();
    Advertisement { address: Some(ADDRESS), local_name: Some(name.into()), manufacturer_data, ..Default::default() }
}

fn keyed() -> Sensor {
    Sensor::new(Some(KEY.parse().unwrap()))
}

fn hear(advertisement: &Advertisement) -> SensorReport {
    Sensor::default().decode(advertisement, at(0)).expect("a known format")
}

/// Everything in one line, so that a test also sees what should not be there.
fn show(decoded: &Decoded) -> String {
    let readings =
        decoded.readings.iter().map(|r| format!("{}={}{}", r.name, r.value, r.unit.as_deref().unwrap_or("")));
    let events = decoded.events.iter().map(|e| {
        let details: String = e.details.iter().map(|(name, value)| format!(",{name}={value}")).collect();
        format!("{}:{}{details}", e.name, e.event)
    });
    readings.chain(events).collect::<Vec<_>>().join(" ").replace('"', "")
}

/// The ciphertext and the tag, as hex.
fn seal(nonce: &str, aad: &[u8], plain: &str) -> (String, String) {
    fn with<C: KeyInit + Aead>(nonce: &[u8], payload: Payload) -> Vec<u8> {
        C::new_from_slice(&bytes(KEY)).unwrap().encrypt(nonce.try_into().unwrap(), payload).unwrap()
    }
    let (nonce, payload) = (bytes(nonce), Payload { msg: &bytes(plain), aad });
    let sealed = match nonce.len() {
        11 => with::<Ccm<Aes128, U4, U11>>(&nonce, payload),
        12 => with::<Ccm<Aes128, U4, U12>>(&nonce, payload),
        _ => with::<Ccm<Aes128, U4, U13>>(&nonce, payload),
    };
    let (ciphertext, tag) = sealed.split_at(sealed.len() - 4);
    (hex::encode(ciphertext), hex::encode(tag))
}

fn sealed_bthome(counter: u32, objects: &str) -> Advertisement {
    let counter = hex::encode(counter.to_le_bytes());
    let (ciphertext, tag) = seal(&format!("021122334455 d2fc 41 {counter}"), &[], objects);
    service(0xfcd2, &format!("41 {ciphertext} {counter} {tag}"))
}

fn sealed_mibeacon(counter: u32, objects: &str) -> Advertisement {
    let counter = hex::encode(counter.to_le_bytes());
    let (ciphertext, tag) = seal(&format!("554433221102 6f06 {counter}"), &[0x11], objects);
    service(0xfe95, &format!("5858 6f06 {} 554433221102 {ciphertext} {} {tag}", &counter[..2], &counter[2..]))
}

fn sealed_atc(counter: u8, plain: &str) -> Advertisement {
    let length = bytes(plain).len() + 8;
    let (ciphertext, tag) = seal(&format!("554433221102 {length:02x} 16 1a18 {counter:02x}"), &[0x11], plain);
    service(0x181a, &format!("{counter:02x} {ciphertext} {tag}"))
}
