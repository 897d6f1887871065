//! Characteristic layouts as data: parts that follow each other, each present or not according to leading flags.

use jiff::{SignedDuration, civil::DateTime};
use serde_json::Value;

use crate::{DecodeError, Decoded, Field, Type};

#[derive(Debug)]
pub enum Layout {
    Single(Field),
    Parts(&'static str, &'static [Part]),
}

/// A part is an item that is there when all the flags in `set` are set and all in `clear` are clear.
#[derive(Debug)]
pub struct Part {
    set: u16,
    clear: u16,
    advances: bool,
    item: Item,
}

#[derive(Debug)]
pub enum Item {
    /// These are the flags, which take this many bytes.
    Flags(usize),
    /// This gives one of the flags as a reading.
    Flag(&'static str, u16),
    Plain(Field),
    /// The field repeats to the end of the value, and is there at least once.
    List(Field),
    /// This number stands for a word. A reserved number has an empty word.
    Word(Field, &'static [&'static str]),
    /// This gives the words for the bits that are set, from the lowest up.
    Bits(Field, &'static [&'static str]),
    /// These are the seven bytes of a Date Time, which are read as `timestamp`.
    Timestamp,
    /// These minutes are added to the `timestamp` before them.
    TimeOffset,
    Skip(usize),
}

pub const fn always(item: Item) -> Part {
    when(0, item)
}

pub const fn when(set: u16, item: Item) -> Part {
    Part { set, clear: 0, advances: true, item }
}

pub const fn field(name: &'static str, kind: Type, unit: &'static str) -> Field {
    Field::new(name, 0, kind, unit)
}

impl Part {
    pub const fn unless(mut self, clear: u16) -> Self {
        self.clear = clear;
        self
    }

    fn is_present(&self, flags: u16) -> bool {
        flags & self.set == self.set && flags & self.clear == 0
    }

    /// Has the next part read the same bytes.
    pub const fn shared(mut self) -> Self {
        self.advances = false;
        self
    }
}

impl Layout {
    /// Decodes a value. Bytes after the last part are ignored, as the standard asks, so that it can grow.
    pub fn decode(&self, mut data: &[u8]) -> Result<Decoded, DecodeError> {
        let parts = match self {
            Self::Single(field) => return Decoded::from_fields(std::slice::from_ref(field), data),
            Self::Parts(_, parts) => *parts,
        };
        let mut flags = 0;
        let mut decoded = Decoded::default();
        for part in parts {
            if !part.is_present(flags) {
                continue;
            }
            let (bytes, rest) = data.split_at_checked(part.item.size(data)).ok_or(DecodeError::Truncated)?;
            part.item.decode(bytes, &mut flags, &mut decoded)?;
            if part.advances {
                data = rest;
            }
        }
        Ok(decoded)
    }

    pub fn readings(&'static self) -> Vec<(&'static str, Option<&'static str>)> {
        let name_and_unit = |field: &'static Field| (&*field.name, field.unit.as_deref());
        let parts = match self {
            Self::Single(field) => return vec![name_and_unit(field)],
            Self::Parts(_, parts) => *parts,
        };
        let mut readings: Vec<(&str, _)> = Vec::new();
        for part in parts {
            let reading = match &part.item {
                Item::Plain(field) | Item::List(field) | Item::Word(field, _) | Item::Bits(field, _) => {
                    name_and_unit(field)
                }
                Item::Flag(name, _) => (*name, None),
                Item::Timestamp => ("timestamp", None),
                Item::Flags(_) | Item::TimeOffset | Item::Skip(_) => continue,
            };
            if readings.iter().all(|(name, _)| *name != reading.0) {
                readings.push(reading);
            }
        }
        readings
    }
}

impl Item {
    fn size(&self, rest: &[u8]) -> usize {
        match self {
            Self::Flags(size) | Self::Skip(size) => *size,
            Self::Flag(..) => 0,
            Self::Plain(field) | Self::Word(field, _) | Self::Bits(field, _) => field.size().unwrap_or(rest.len()),
            Self::List(_) => rest.len().max(1),
            Self::Timestamp => 7,
            Self::TimeOffset => 2,
        }
    }

    fn decode(&self, bytes: &[u8], flags: &mut u16, out: &mut Decoded) -> Result<(), DecodeError> {
        match self {
            Self::Flags(_) => *flags = bytes.iter().rev().fold(0, |flags, &byte| (flags << 8) | u16::from(byte)),
            Self::Flag(name, mask) => out.set(*name, *flags & mask != 0, ""),
            Self::Plain(field) => out.put(field.reading(bytes)?),
            Self::List(field) => {
                let mut reading = field.reading(bytes)?;
                let items = bytes.chunks(field.size().unwrap_or(1)).map(|item| field.decode(item));
                reading.value = items.collect::<Result<_, _>>()?;
                out.put(reading);
            }
            Self::Word(field, words) => {
                let word = field.decode(bytes)?.as_u64().and_then(|number| words.get(number as usize));
                out.set(field.name.clone(), word.copied().filter(|word| !word.is_empty()), "");
            }
            Self::Bits(field, words) => {
                let bits = field.decode(bytes)?.as_u64().unwrap_or(0);
                let set = words.iter().enumerate().filter(|(bit, word)| (bits >> bit) & 1 == 1 && !word.is_empty());
                out.set(field.name.clone(), set.map(|(_, word)| *word).collect::<Value>(), "");
            }
            Self::Timestamp => out.set("timestamp", date_time(bytes).map(|time| time.to_string()), ""),
            Self::TimeOffset => {
                let offset = SignedDuration::from_mins(i16::from_le_bytes([bytes[0], bytes[1]]).into());
                let base = out.reading("timestamp").and_then(|base| base.value.as_str()?.parse::<DateTime>().ok());
                let corrected = base.and_then(|base| base.checked_add(offset).ok());
                out.set("timestamp", corrected.map(|time| time.to_string()), "");
            }
            Self::Skip(_) => {}
        }
        Ok(())
    }
}

/// Reads a time in the device's own time zone. A zero year, month or day means that it is unknown.
fn date_time(bytes: &[u8]) -> Option<DateTime> {
    let (&year, rest) = bytes.split_first_chunk()?;
    let year = i16::from_le_bytes(year);
    if year < 1582 {
        return None;
    }
    let [month, day, hour, minute, second] = rest.first_chunk()?.map(u8::cast_signed);
    DateTime::new(year, month, day, hour, minute, second, 0).ok()
}
