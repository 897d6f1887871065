//! Victron's "Instant Readout": a record of packed bits, encrypted with AES in counter mode.
//!
//! Nothing authenticates a record, and the header repeats only the first byte of the key. So a key with a slip in a later
//! digit shows only in values that are impossible.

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
    packet.is_key_unproven = true;
    let mut bits = Bits { data: &plaintext, position: 0 };
    for item in record.items {
        read_item(item, &mut bits, &mut packet.decoded)?;
    }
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

fn read_item(item: &Item, bits: &mut Bits, decoded: &mut Decoded) -> Outcome {
    match *item {
        Item::Skip(width) => bits.position += width,
        Item::Number(ref quantity) => quantity.put(bits.take(quantity.width)?, decoded)?,
        Item::Word(name, width, words) => decoded.set(name, lookup(words, bits.take(width)?).copied(), ""),
        Item::State => {
            let state = match bits.take(8)? {
                0xff => None,
                code => Some(*lookup(records::STATES, code).ok_or(DecodeError::WrongKey)?),
            };
            decoded.set("state", state, "");
        }
        Item::Flags(name, width, words) => {
            let flags = bits.take(width)?;
            if flags >> 16 != 0 {
                return Err(DecodeError::WrongKey);
            }
            let word = |place: usize| words.get(place).copied().unwrap_or("other");
            let raised: Vec<_> = (0..16).filter(|place| (flags >> place) & 1 != 0).map(word).collect();
            decoded.set(name, raised, "");
        }
        Item::Zeros(width) => {
            if bits.take(width)? != 0 {
                return Err(DecodeError::WrongKey);
            }
        }
        Item::Auxiliary => {
            let raw = bits.take(16)?;
            if let Some(quantity) = records::AUXILIARY.get(bits.take(2)? as usize) {
                quantity.put(raw, decoded)?;
            }
        }
    }
    Ok(())
}

impl records::Quantity {
    fn put(&self, raw: u64, decoded: &mut Decoded) -> Outcome {
        // The largest number that fits means "not available", and so does a thermometer that reads 0 K.
        let magnitude_bits = self.width - u32::from(self.is_signed);
        let is_absolute_zero = raw == 0 && self.add == records::ABSOLUTE_ZERO;
        if raw == (1 << magnitude_bits) - 1 || is_absolute_zero {
            decoded.set(self.name, None::<f64>, self.unit);
            return Ok(());
        }
        let whole = if self.is_signed { number::sign_extend(raw, self.width) as f64 } else { raw as f64 };
        if (whole * self.scale + self.add).abs() > self.limit {
            return Err(DecodeError::WrongKey);
        }
        decoded.set(self.name, number::scale(whole, self.scale, self.add), self.unit);
        Ok(())
    }
}
