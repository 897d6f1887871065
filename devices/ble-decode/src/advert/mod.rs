//! The advertisement formats. Each module looks at one entry of an advertisement and, if it is its own, returns a
//! [`Frame`] that can decode it.

mod aranet;
mod atc;
mod beacon;
mod bthome;
mod cipher;
mod govee;
mod inkbird;
mod kind;
mod kitchen;
mod mopeka;
mod oralb;
mod plants;
mod qingping;
mod ruuvi;
mod scales;
mod sensorpush;
mod switchbot;
mod tags;
mod thermometers;
mod thermopro;
mod victron;
mod xiaomi;

use std::borrow::Cow;

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::kind::{AIR, BUTTON, CONTACT, MOTION, THERMOMETER, TOOTHBRUSH};
pub use self::{
    kind::{SENSOR, infer_kind},
    switchbot::complete,
};
use crate::{Advertisement, DecodeError, Decoded, Field, Identity, Type, number::hundredths, short_uuid, uuid16};

/// Returns the entries of an advertisement that are of a known format, with the preferred format first.
///
/// Each entry is looked up by its id, so a further format costs the others nothing.
pub fn frames(advertisement: &Advertisement) -> Vec<Frame<'_>> {
    let mut frames = Vec::new();
    let mut eddystone = None;
    for (&uuid, data) in &advertisement.service_data {
        let Some(id) = short_uuid(uuid) else { continue };
        let Some(frame) = find_by_service(advertisement, id, data) else { continue };
        if id == EDDYSTONE {
            eddystone = Some(Frame { id, ..frame });
        } else {
            frames.push(Frame { id, ..frame });
        }
    }
    frames.sort_by_key(|frame| PREFERRED.iter().position(|&id| id == frame.id).unwrap_or(PREFERRED.len()));
    for (&id, data) in &advertisement.manufacturer_data {
        if let Some(frame) = find_by_company(advertisement, id, data) {
            frames.push(Frame { id, ..frame });
        }
    }
    // Sensors send Eddystone beside their own format, so it comes last.
    if let Some(frame) = eddystone {
        frames.push(frame);
    }
    frames
}

/// Firmware that can send several formats leaves the earlier ones in the system's list, so the newer format leads.
const PREFERRED: &[u16] = &[0xfcd2, 0x181c, 0x181e, 0x181a, 0xfdcd, 0xfe95];
const EDDYSTONE: u16 = 0xfeaa;

/// Recognises one entry of service data.
fn find_by_service<'a>(advertisement: &Advertisement, service: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    match service {
        0x0d00 if !advertisement.service_data.contains_key(&uuid16(0xfd3d)) => switchbot::find_old(data),
        0x1000 => thermometers::moat(advertisement, data),
        0x181a => atc::find(data).or_else(|| plants::b_parasite(data)),
        0x181b => scales::mi_body_scale(data),
        0x181c => bthome::find_v1(data),
        0x181d => scales::mi_scale(data),
        0x181e => bthome::find_encrypted_v1(data),
        0x2a6e => tags::ela(advertisement, data),
        0x5242 => tags::holyiot(advertisement, data),
        0xaa20..=0xaa22 => thermometers::relsib(advertisement, data),
        0xf51c | 0xf525 => thermometers::jaalee(advertisement, data),
        0xfcd2 => bthome::find(advertisement, data),
        0xfd3d => switchbot::find(data),
        0xfd50 => plants::hhcc(data),
        0xfdcd => qingping::find(data),
        0xfe95 => xiaomi::find(data),
        EDDYSTONE => ruuvi::find_url(data).or_else(|| tags::kkm(data)).or_else(|| beacon::eddystone(data)),
        _ => None,
    }
}

/// Recognises one entry of manufacturer data.
fn find_by_company<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    if let Some(frame) = find_by_length(advertisement, company, data) {
        return Some(frame);
    }
    let by_company = match company {
        0x004c => {
            return kitchen::tilt(data).or_else(|| thermometers::jaalee_beacon(data)).or_else(|| beacon::ibeacon(data));
        }
        0x0499 => return ruuvi::find(data),
        0x0010 | 0x0011 | 0x0014 | 0x0015 | 0x0018 | 0x001b | 0x0030 => thermometers::thermobeacon(advertisement, data),
        0x0059 => mopeka::find(advertisement, data),
        0x00dc => oralb::find(data),
        0x0133 => thermometers::bluemaestro(data),
        0x0194 => thermometers::blustream(data),
        0x02e1 => victron::find(data),
        0x05cd => kitchen::chef_iq(advertisement, data),
        0x06d5 => thermometers::sensirion(data),
        0x06e8 => thermometers::almendo(data),
        0x0702 => aranet::find(data),
        0x089a => tags::teltonika_eye(data),
        0x11ca | 0x20ca => scales::okok_with_checksum(company, data),
        0x4152 => kitchen::rapt(data),
        0x8290..=0x82af | 0x9b90..=0x9baf => tags::inode(company, data),
        0xaa55 => thermometers::sensorpro(data),
        0xacc0 => tags::acconeer(data),
        0xffff => kitchen::kegtron(data),
        _ => None,
    };
    // Govee's meat thermometers have a part of their address there.
    by_company.or_else(|| govee::find(advertisement, company, data))
}

/// Recognises the formats that put readings where the company id belongs, so that it can be anyone's.
fn find_by_length<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    if let Some(frame) = inkbird::find(advertisement, company, data).or_else(|| thermopro::find(advertisement, data)) {
        return Some(frame);
    }
    match data.len() {
        2..=5 => sensorpush::find(advertisement, company, data),
        11 => thermometers::jinou(advertisement, company, data),
        13 => scales::okok(advertisement, company, data),
        16 => thermometers::mocreo(advertisement, company, data),
        18.. => scales::eufy(advertisement, data),
        _ => None,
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
    /// If nothing authenticates the packet, this is the chance that a wrong key gives values as ordinary as these.
    pub chance_by_wrong_key: Option<f64>,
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

    /// Makes the frame of a device that sends all the time, whatever others of its type do.
    fn periodic(
        format: &'static str,
        model: impl Into<Cow<'static, str>>,
        kind: &'static str,
        data: &'a [u8],
        decoder: Decoder,
    ) -> Self {
        let mut frame = Self::new(format, model, kind, data, decoder);
        frame.identity.sleepy = false;
        frame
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

const fn voltage(offset: usize, scale: f64) -> Field {
    Field::new("voltage", offset, Type::U16, "V").scale(scale)
}

/// Makes a state that is true if any bit of `mask` is set.
const fn bit(name: &'static str, offset: usize, mask: u64) -> Field {
    flag(name, offset).mask(mask)
}

/// Returns the word for a code. An empty one holds the place of a code that has none.
fn word(words: &[&'static str], code: u8) -> Option<&'static str> {
    words.get(usize::from(code)).copied().filter(|word| !word.is_empty())
}

/// Adds a computed reading with two decimals. One that is not a number becomes null.
fn put_rounded(name: &'static str, value: f64, unit: &'static str, packet: &mut Packet) {
    packet.decoded.set(name, hundredths(value), unit);
}

/// Adds the battery's level for a sensor that sends only the voltage, which it has already added. `curve` has volts and
/// percent, in rising order.
fn estimate_battery(curve: &[(f64, f64)], packet: &mut Packet) {
    let Some(volts) = packet.decoded.reading("voltage").and_then(|reading| reading.value.as_f64()) else { return };
    let mut percent = 0.0;
    for (&(low, bottom), &(high, top)) in curve.iter().zip(&curve[1..]) {
        if volts >= low {
            percent = bottom + (top - bottom) * ((volts - low) / (high - low)).min(1.0);
        }
    }
    packet.decoded.set("battery", (percent * 10.0).round() / 10.0, "%");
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
    hundredths((fahrenheit - 32.0) / 1.8)
}
