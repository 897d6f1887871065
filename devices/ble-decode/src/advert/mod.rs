//! The advertisement formats. Each module looks at one entry of an advertisement and, if it is its own, returns a
//! [`Frame`] that can decode it.

mod atc;
mod beacon;
mod bthome;
mod cipher;
mod govee;
mod inkbird;
mod qingping;
mod ruuvi;
mod switchbot;
mod thermopro;
mod xiaomi;

use std::borrow::Cow;

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};

pub use self::switchbot::complete;
use crate::{Advertisement, DecodeError, Decoded, Field, Identity, Type, uuid16};

/// The entries of an advertisement that are of a known format, the preferred format first.
///
/// Firmware that can send several formats leaves the earlier ones in the system's list, so the newer format leads.
pub fn frames(advertisement: &Advertisement) -> impl Iterator<Item = Frame<'_>> {
    let service = |id: u16, find: for<'a> fn(&Advertisement, &'a [u8]) -> Option<Frame<'a>>| {
        let data = advertisement.service_data.get(&uuid16(id))?;
        Some(Frame { id, ..find(advertisement, data)? })
    };
    let services = [
        service(0xfcd2, bthome::find),
        service(0x181a, |_, data| atc::find(data)),
        service(0xfdcd, |_, data| qingping::find(data)),
        service(0xfe95, |_, data| xiaomi::find(data)),
        switchbot::service_data(advertisement).and_then(switchbot::find),
    ];
    let companies = advertisement.manufacturer_data.iter().filter_map(|(&id, data)| {
        // These two come first because they put readings where the company id belongs, so it can be anyone's.
        let by_name = inkbird::find(advertisement, id, data).or_else(|| thermopro::find(advertisement, data));
        let frame = by_name.or_else(|| match id {
            0x004c => beacon::ibeacon(data),
            0x0499 => ruuvi::find(data),
            _ => govee::find(advertisement, id, data),
        });
        Some(Frame { id, ..frame? })
    });
    let eddystone = service(0xfeaa, |_, data| beacon::eddystone(data));
    services.into_iter().flatten().chain(companies).chain(eddystone)
}

/// The device type for a format that does not state one: the most telling that this packet or an earlier one suggests.
pub fn kind_of(decoded: Option<&Decoded>, earlier: Option<&str>) -> &'static str {
    const CLUES: &[(&str, &[&str])] = &[
        ("lock", &["unlocked"]),
        ("smoke_detector", &["smoke"]),
        ("gas_detector", &["gas_detected", "carbon_monoxide"]),
        ("leak_sensor", &["wet"]),
        (CONTACT, &["door", "window", "garage_door", "opening"]),
        (MOTION, &["motion", "occupancy", "presence"]),
        (AIR, &["carbon_dioxide", "pm25", "pm10", "volatile_organic_compounds", "formaldehyde"]),
        ("plant_sensor", &["moisture", "conductivity"]),
        ("scale", &["mass"]),
        ("meter", &["energy", "power", "gas", "water"]),
        (THERMOMETER, &["temperature", "humidity"]),
        (BUTTON, &["button", "dimmer", "command"]),
    ];
    let names = || {
        let readings = decoded.iter().flat_map(|decoded| &decoded.readings).map(|reading| &reading.name);
        readings.chain(decoded.iter().flat_map(|decoded| &decoded.events).map(|event| &event.name))
    };
    let unnumbered = |name: &str, clue: &str| {
        name.strip_prefix(clue).is_some_and(|rest| rest.bytes().all(|byte| byte == b'_' || byte.is_ascii_digit()))
    };
    let suggested = |clues: &[&str]| names().any(|name| clues.iter().any(|clue| unnumbered(name, clue)));
    CLUES.iter().find(|(kind, clues)| earlier == Some(kind) || suggested(clues)).map_or(SENSOR, |(kind, _)| kind)
}

/// The device type until its readings suggest a better one.
pub const SENSOR: &str = "sensor";
pub static CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// One entry of an advertisement, recognised but not yet decoded.
pub struct Frame<'a> {
    pub identity: Identity,
    pub role: Role,
    /// The sender's address, if the entry states it.
    pub address: Option<[u8; 6]>,
    /// Its company id or short UUID.
    id: u16,
    data: &'a [u8],
    decoder: Decoder,
}

/// What a frame is good for, best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Data,
    /// It names a known sensor, but bears no data.
    Idle,
    #[default]
    Beacon,
}

/// A decoded frame.
#[derive(Default)]
pub struct Packet {
    pub decoded: Decoded,
    /// A number that the repeats of one packet share.
    pub sequence: Option<u32>,
    /// Set only once the key has vouched for it.
    pub counter: Option<Counter>,
}

#[derive(Clone, Copy)]
pub enum Counter {
    /// Wraps at 256.
    Byte(u32),
    Word(u32),
}

struct Input<'a> {
    advertisement: &'a Advertisement,
    /// The sender's address, from the best source that there is.
    address: Option<[u8; 6]>,
    id: u16,
    data: &'a [u8],
    /// Empty unless the frame is encrypted.
    key: &'a [u8],
}

type Outcome<T = ()> = Result<T, DecodeError>;
type Decoder = fn(&Input, &mut Packet) -> Outcome;

const AIR: &str = "air_sensor";
const BUTTON: &str = "button";
const CONTACT: &str = "contact_sensor";
const MOTION: &str = "motion_sensor";
const THERMOMETER: &str = "thermometer";

impl<'a> Frame<'a> {
    pub fn decode(&self, advertisement: &Advertisement, address: Option<[u8; 6]>, key: &[u8]) -> Outcome<Packet> {
        let mut packet = Packet::default();
        (self.decoder)(&Input { advertisement, address, id: self.id, data: self.data, key }, &mut packet)?;
        Ok(packet)
    }

    pub fn fingerprint(&self) -> u32 {
        let mut digest = CHECKSUM.digest();
        digest.update(&self.id.to_le_bytes());
        digest.update(self.data);
        digest.finalize()
    }

    fn new(
        format: impl Into<Cow<'static, str>>,
        model: impl Into<Cow<'static, str>>,
        kind: &'static str,
        data: &'a [u8],
        decoder: Decoder,
    ) -> Self {
        let steady = matches!(kind, SENSOR | THERMOMETER | AIR | "plant_sensor" | "beacon");
        let (format, model, kind) = (format.into(), model.into(), kind.into());
        let identity = Identity { format, model, kind, sleepy: !steady, encrypted: false };
        Self { identity, role: Role::Data, address: None, id: 0, data, decoder }
    }

    fn encrypted(mut self, encrypted: bool) -> Self {
        self.identity.encrypted = encrypted;
        self
    }
}

impl Input<'_> {
    /// The whole entry, for formats that begin in the company id.
    fn with_id(&self) -> Vec<u8> {
        [&self.id.to_le_bytes(), self.data].concat()
    }
}

const fn battery(offset: usize) -> Field {
    Field::new("battery", offset, Type::U8, "%").within(0.0, 100.0)
}

const fn temperature(offset: usize, scale: f64) -> Field {
    Field::new("temperature", offset, Type::I16, "°C").scale(scale)
}

const fn humidity(offset: usize, scale: f64) -> Field {
    Field::new("humidity", offset, Type::U16, "%").scale(scale)
}

const fn flag(name: &'static str, offset: usize) -> Field {
    Field::new(name, offset, Type::Bool, "")
}

fn take<const N: usize>(data: &[u8], offset: usize) -> Outcome<[u8; N]> {
    data.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(DecodeError::Truncated)
}

/// The row for `id` in a table.
fn lookup<K: PartialEq, V>(table: &[(K, V)], id: K) -> Option<&V> {
    table.iter().find(|(key, _)| *key == id).map(|(_, value)| value)
}

fn reversed(mut address: [u8; 6]) -> [u8; 6] {
    address.reverse();
    address
}

fn celsius(fahrenheit: f64) -> f64 {
    super::number::hundredths((fahrenheit - 32.0) / 1.8)
}
