//! The advertisement formats. Each module looks at one entry of an advertisement and, if it is its own, returns a
//! [`Frame`] that can decode it.

mod atc;
mod beacon;
mod bthome;
mod cipher;
mod govee;
mod inkbird;
mod kind;
mod qingping;
mod ruuvi;
mod switchbot;
mod thermopro;
mod xiaomi;

use std::borrow::Cow;

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::kind::{AIR, BUTTON, CONTACT, MOTION, THERMOMETER};
pub use self::{
    kind::{SENSOR, infer_kind},
    switchbot::complete,
};
use crate::{Advertisement, DecodeError, Decoded, Field, Identity, Type, uuid16};

/// Returns the entries of an advertisement that are of a known format, with the preferred format first.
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
        let frame = find_by_company(advertisement, id, data)?;
        Some(Frame { id, ..frame })
    });
    let eddystone = service(0xfeaa, |_, data| beacon::eddystone(data));
    services.into_iter().flatten().chain(companies).chain(eddystone)
}

/// Recognises one entry of manufacturer data.
fn find_by_company<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    // These two come first because they put readings where the company id belongs, so it can be anyone's.
    let by_name = inkbird::find(advertisement, company, data).or_else(|| thermopro::find(advertisement, data));
    if by_name.is_some() {
        return by_name;
    }
    match company {
        0x004c => beacon::ibeacon(data),
        0x0499 => ruuvi::find(data),
        _ => govee::find(advertisement, company, data),
    }
}

/// This makes the fingerprints of frames, packets and layouts. Some are stored, so it must not change.
pub static CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A frame is one entry of an advertisement that has been recognised but not yet decoded.
pub struct Frame<'a> {
    pub identity: Identity,
    pub role: Role,
    /// This is the sender's address, if the entry states it.
    pub address: Option<[u8; 6]>,
    /// This is its company id or short UUID.
    id: u16,
    data: &'a [u8],
    decoder: Decoder,
}

/// A role says what a frame is good for. The best comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Data,
    /// It names a known sensor, but bears no data.
    Idle,
    #[default]
    Beacon,
}

/// A packet is a frame that has been decoded.
#[derive(Default)]
pub struct Packet {
    pub decoded: Decoded,
    /// The repeats of one packet share this number.
    pub sequence: Option<u32>,
    /// This is set only once the key has vouched for it.
    pub counter: Option<Counter>,
}

#[derive(Clone, Copy)]
pub enum Counter {
    /// This counter wraps at 256.
    Byte(u32),
    Word(u32),
}

/// A decoder reads a frame from this.
struct Input<'a> {
    advertisement: &'a Advertisement,
    /// This is the sender's address, from the best source that there is.
    address: Option<[u8; 6]>,
    id: u16,
    data: &'a [u8],
    /// This is empty unless the frame is encrypted.
    key: &'a [u8],
}

type Outcome<T = ()> = Result<T, DecodeError>;
type Decoder = fn(&Input, &mut Packet) -> Outcome;

impl<'a> Frame<'a> {
    pub fn decode(&self, advertisement: &Advertisement, address: Option<[u8; 6]>, key: &[u8]) -> Outcome<Packet> {
        let mut packet = Packet::default();
        let input = Input { advertisement, address, id: self.id, data: self.data, key };
        (self.decoder)(&input, &mut packet)?;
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
        let sleepy = kind::is_sleepy(kind);
        let identity =
            Identity { format: format.into(), model: model.into(), kind: kind.into(), sleepy, encrypted: false };
        Self { identity, role: Role::Data, address: None, id: 0, data, decoder }
    }

    fn encrypted(mut self, encrypted: bool) -> Self {
        self.identity.encrypted = encrypted;
        self
    }
}

impl Input<'_> {
    /// Returns the whole entry, for formats that begin in the company id.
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

fn bytes_at<const N: usize>(data: &[u8], offset: usize) -> Outcome<[u8; N]> {
    data.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(DecodeError::Truncated)
}

/// Returns the row for `id` in a table.
fn lookup<K: PartialEq, V>(table: &[(K, V)], id: K) -> Option<&V> {
    table.iter().find(|(key, _)| *key == id).map(|(_, value)| value)
}

/// Returns the details of an event that has only one.
fn detail(name: &str, value: impl Into<Value>) -> Map<String, Value> {
    Map::from_iter([(name.to_owned(), value.into())])
}

fn reversed(mut address: [u8; 6]) -> [u8; 6] {
    address.reverse();
    address
}

fn celsius(fahrenheit: f64) -> f64 {
    super::number::hundredths((fahrenheit - 32.0) / 1.8)
}
