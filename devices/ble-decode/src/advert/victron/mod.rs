//! Victron's "Instant Readout": a record of packed bits, encrypted with AES in counter mode.
//!
//! Nothing authenticates a record, and the header repeats only the first byte of the key. So a key with a slip in a later
//! digit shows only in the values: by some that are impossible, or by too few that are ordinary.

mod records;

use self::records::{Item, Record};
use super::{DecodeError, Frame, Input, Outcome, Packet, bytes_at, cipher, lookup};
use crate::{Decoded, number};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let record = record(data)?;
    Some(Frame::periodic("victron", record.model, record.kind, data, decode).encrypted(true))
}

fn record(data: &[u8]) -> Option<Record> {
    let [0x10, _, low, high, record_type, _, _, _] = bytes_at(data, 0).ok()? else { return None };
    records::describe(record_type, u16::from_le_bytes([low, high]))
}

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let record = record(input.data).ok_or(DecodeError::Unknown)?;
    let [low, high, key_start] = bytes_at(input.data, 5)?;
    if input.key.first() != Some(&key_start) {
        return Err(DecodeError::WrongKey);
    }
    let counter = u16::from_le_bytes([low, high]);
    let plaintext = cipher::decrypt_from_counter(input.key, counter, &input.data[8..])?;
    packet.sequence = Some(counter.into());
    let mut bits = Bits { data: &plaintext, position: 0 };
    let mut chance = 1.0;
    for item in record.items {
        chance *= read_item(item, &mut bits, &mut packet.decoded)?;
    }
    packet.chance_by_wrong_key = Some(chance);
    Ok(())
}

/// This reads numbers from bytes, with the least significant bit first.
struct Bits<'a> {
    data: &'a [u8],
    position: usize,
}

impl Bits<'_> {
    fn take(&mut self, width: u32) -> Outcome<u64> {
        let mut number = 0;
        for place in 0..width {
            let byte = self.data.get(self.position / 8).ok_or(DecodeError::Truncated)?;
            number |= u64::from((byte >> (self.position % 8)) & 1) << place;
            self.position += 1;
        }
        Ok(number)
    }
}

/// Adds the item's reading, and returns the chance that noise looks as ordinary. That is 1 for an unusual value.
fn read_item(item: &Item, bits: &mut Bits, decoded: &mut Decoded) -> Outcome<f64> {
    match *item {
        Item::Skip(width) => {
            bits.position += width;
            Ok(1.0)
        }
        Item::Number(ref quantity) => quantity.put(bits.take(quantity.width)?, decoded),
        Item::Word(name, width, words) => {
            decoded.set(name, lookup(words, bits.take(width)?).copied(), "");
            Ok(1.0)
        }
        Item::State => {
            let state = match bits.take(8)? {
                0xff => None,
                code => Some(*lookup(records::STATES, code).ok_or(DecodeError::WrongKey)?),
            };
            decoded.set("state", state, "");
            Ok(chance_among(records::STATES.len() as f64 + 1.0, 8))
        }
        Item::Flags(name, width, words) => {
            let flags = bits.take(width)?;
            let word = |place: usize| words.get(place).copied().unwrap_or("other");
            let raised: Vec<_> = (0..width as usize).filter(|place| (flags >> place) & 1 != 0).map(word).collect();
            decoded.set(name, raised, "");
            Ok(chance_if_zero(flags, width))
        }
        Item::Zeros(width) => match bits.take(width)? {
            0 => Ok(chance_among(1.0, width)),
            _ => Err(DecodeError::WrongKey),
        },
        Item::UsuallyZeros(width) => Ok(chance_if_zero(bits.take(width)?, width)),
        Item::Auxiliary => {
            let raw = bits.take(16)?;
            match records::AUXILIARY.get(bits.take(2)? as usize) {
                Some(quantity) => quantity.put(raw, decoded),
                None => Ok(1.0),
            }
        }
    }
}

impl records::Quantity {
    /// Adds the reading, and returns the chance that noise looks as ordinary.
    fn put(&self, raw: u64, decoded: &mut Decoded) -> Outcome<f64> {
        // The largest number that fits means "not available", and so does a thermometer that reads 0 K.
        let magnitude_bits = self.width - u32::from(self.is_signed);
        let is_absolute_zero = raw == 0 && self.add == records::ABSOLUTE_ZERO;
        if raw == (1 << magnitude_bits) - 1 || is_absolute_zero {
            decoded.set(self.name, None::<f64>, self.unit);
            return Ok(chance_among(2.0, self.width));
        }
        let whole = if self.is_signed { number::sign_extend(raw, self.width) as f64 } else { raw as f64 };
        let magnitude = (whole * self.scale + self.add).abs();
        if magnitude > self.limit {
            return Err(DecodeError::WrongKey);
        }
        decoded.set(self.name, number::scale(whole, self.scale, self.add), self.unit);
        if magnitude > self.usual {
            return Ok(1.0);
        }
        let directions = if self.is_signed || self.add < 0.0 { 2.0 } else { 1.0 };
        Ok(chance_among(directions * self.usual / self.scale + 1.0, self.width))
    }
}

/// Returns the chance that `width` random bits are one of `count` values.
fn chance_among(count: f64, width: u32) -> f64 {
    (count / f64::from(width).exp2()).min(1.0)
}

fn chance_if_zero(value: u64, width: u32) -> f64 {
    if value == 0 { chance_among(1.0, width) } else { 1.0 }
}
