//! The layout of one value in a run of bytes.

use std::borrow::Cow;

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{DecodeError, Decoded, Reading, number};

/// Where a value sits and what it means: `value = raw * scale + add`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    #[serde(default)]
    pub name: Cow<'static, str>,
    /// In bytes from the start.
    #[serde(default)]
    pub offset: usize,
    #[serde(rename = "type")]
    pub kind: Type,
    #[serde(default)]
    pub endian: Endian,
    /// The bits of an integer or `bool` that hold the value. They are shifted down; a sign is their top bit.
    pub mask: Option<u64>,
    #[serde(default = "one")]
    pub scale: f64,
    #[serde(default)]
    pub add: f64,
    pub unit: Option<Cow<'static, str>>,
    /// The raw integer, signed or not, that means "not available".
    pub unavailable: Option<i64>,
    /// Bounds on the scaled value. Outside them it decodes as "not available" and will not encode.
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// The size of `utf8` or `hex`; by default all that remains.
    pub length: Option<usize>,
}

/// How bytes make a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    /// One byte; true unless zero.
    Bool,
    U8,
    U16,
    U24,
    U32,
    U48,
    U64,
    I8,
    I16,
    I24,
    I32,
    I48,
    I64,
    F32,
    F64,
    /// IEEE 11073, 16 bits.
    Sfloat,
    /// IEEE 11073, 32 bits.
    Medfloat32,
    /// Text, ended early by a zero byte.
    Utf8,
    /// Bytes, shown as hex digits.
    Hex,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Endian {
    #[default]
    Little,
    Big,
}

/// Why a layout is unusable, or a value does not fit it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FieldError {
    #[error("{0}")]
    Layout(&'static str),
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("the value is outside what this field can hold")]
    OutOfRange,
    #[error("the value is not one that this field can hold exactly; the nearest is {0}")]
    Inexact(Value),
}

/// The longest value that GATT allows.
pub const MAX_VALUE: usize = 512;

impl Field {
    /// A little-endian, unscaled field. An empty `unit` is none.
    pub const fn new(name: &'static str, offset: usize, kind: Type, unit: &'static str) -> Self {
        Self {
            name: Cow::Borrowed(name),
            offset,
            kind,
            endian: Endian::Little,
            mask: None,
            scale: 1.0,
            add: 0.0,
            unit: if unit.is_empty() { None } else { Some(Cow::Borrowed(unit)) },
            unavailable: None,
            min: None,
            max: None,
            length: None,
        }
    }

    pub const fn big(mut self) -> Self {
        self.endian = Endian::Big;
        self
    }

    pub const fn mask(mut self, mask: u64) -> Self {
        self.mask = Some(mask);
        self
    }

    pub const fn scale(mut self, scale: f64) -> Self {
        self.scale = scale;
        self
    }

    pub const fn plus(mut self, add: f64) -> Self {
        self.add = add;
        self
    }

    pub const fn unavailable(mut self, raw: i64) -> Self {
        self.unavailable = Some(raw);
        self
    }

    pub const fn within(mut self, min: f64, max: f64) -> Self {
        (self.min, self.max) = (Some(min), Some(max));
        self
    }

    pub const fn length(mut self, length: usize) -> Self {
        self.length = Some(length);
        self
    }

    /// Finds what deserialising cannot: settings that contradict each other.
    pub fn check(&self) -> Result<(), FieldError> {
        let size = self.kind.size();
        let fault = if self.offset.saturating_add(self.size().unwrap_or(0)) > MAX_VALUE {
            "the field ends past 512 bytes, the longest value that Bluetooth allows"
        } else if !self.scale.is_normal() || !self.add.is_finite() {
            "`scale` and `add` must be finite, and `scale` not zero"
        } else if self.length.is_some() && size.is_some() {
            "`length` is only for `utf8` and `hex`"
        } else if (self.mask.is_some() || self.unavailable.is_some())
            && !self.kind.is_integer()
            && self.kind != Type::Bool
        {
            "`mask` and `unavailable` are only for integers and `bool`"
        } else if self.mask.is_some_and(|mask| mask == 0 || mask & !self.kind.all_bits() != 0) {
            "`mask` must have some bits, all within the type"
        } else if self.min.zip(self.max).is_some_and(|(min, max)| min > max) {
            "`min` is above `max`"
        } else {
            return Ok(());
        };
        Err(FieldError::Layout(fault))
    }

    /// Its size in bytes; `None` if it takes all that remains.
    pub fn size(&self) -> Option<usize> {
        self.kind.size().or(self.length)
    }

    /// The value, with this field's name and unit.
    pub fn reading(&self, data: &[u8]) -> Result<Reading, DecodeError> {
        Ok(Reading { name: self.name.clone(), value: self.decode(data)?, unit: self.unit.clone() })
    }

    /// The value; null for "not available".
    pub fn decode(&self, data: &[u8]) -> Result<Value, DecodeError> {
        let rest = data.get(self.offset..).ok_or(DecodeError::Truncated)?;
        let bytes = rest.get(..self.size().unwrap_or(rest.len())).ok_or(DecodeError::Truncated)?;
        let value = match self.kind {
            Type::Utf8 => return Ok(String::from_utf8_lossy(bytes.split(|&b| b == 0).next().unwrap_or(bytes)).into()),
            Type::Hex => return Ok(hex::encode(bytes).into()),
            // Through its shortest decimal form, so that 21.3 does not become 21.299999237.
            Type::F32 => self.scaled(f32::from_bits(self.load(bytes) as u32).to_string().parse().unwrap_or(f64::NAN)),
            Type::F64 => self.scaled(f64::from_bits(self.load(bytes))),
            Type::Sfloat => self.scaled(number::SFLOAT.decode(self.load(bytes))),
            Type::Medfloat32 => self.scaled(number::FLOAT.decode(self.load(bytes))),
            _ => self.integer(self.load(bytes)),
        };
        Ok(if value.as_f64().is_none_or(|number| self.admits(number)) { value } else { Value::Null })
    }

    /// Writes `value` into `data`, which grows with zeros as needed. Bits outside the mask are kept; a field
    /// that takes all that remains replaces it.
    /// Nothing is rounded or cut to fit, and after an error `data` is as it was.
    pub fn encode(&self, value: &Value, data: &mut Vec<u8>) -> Result<(), FieldError> {
        self.check()?;
        let mut bytes = match self.kind {
            Type::Utf8 => value.as_str().ok_or(FieldError::Expected("text"))?.as_bytes().to_vec(),
            Type::Hex => {
                value.as_str().and_then(|text| hex::decode(text).ok()).ok_or(FieldError::Expected("hex bytes"))?
            }
            _ => self.encode_number(value, data)?,
        };
        let size = self.size().unwrap_or(bytes.len());
        let end = self.offset + size;
        if bytes.len() > size || end > MAX_VALUE || (self.kind == Type::Hex && bytes.len() < size) {
            return Err(FieldError::OutOfRange);
        }
        bytes.resize(size, 0);
        data.resize(if self.size().is_some() { data.len().max(end) } else { end }, 0);
        data[self.offset..end].copy_from_slice(&bytes);
        Ok(())
    }

    fn encode_number(&self, value: &Value, data: &[u8]) -> Result<Vec<u8>, FieldError> {
        let size = self.size().unwrap_or(0);
        let (mask, shift, _) = self.bits();
        let raw = match self.kind {
            Type::Bool => u64::from(value.as_bool().ok_or(FieldError::Expected("true or false"))?),
            _ => self.unscaled(value)?,
        };
        let mut bytes: Vec<u8> = (0..size).map(|i| data.get(self.offset + i).copied().unwrap_or(0)).collect();
        let word = self.load(&bytes) & !mask | (raw << shift) & mask;
        bytes.copy_from_slice(&word.to_le_bytes()[..size]);
        if self.endian == Endian::Big {
            bytes.reverse();
        }
        // Reading it back catches every way of not fitting: steps, holes in the mask, the "not available" marker.
        match (Self { offset: 0, ..self.clone() }).decode(&bytes) {
            Ok(Value::Null) | Err(_) => Err(FieldError::OutOfRange),
            Ok(back) if number::same(&back, value) => Ok(bytes),
            Ok(back) => Err(FieldError::Inexact(back)),
        }
    }

    fn unscaled(&self, value: &Value) -> Result<u64, FieldError> {
        let number = value.as_number().ok_or(FieldError::Expected("a number"))?;
        let float = number.as_f64().filter(|&float| self.admits(float)).ok_or(FieldError::OutOfRange)?;
        let raw = (float - self.add) / self.scale;
        match self.kind {
            Type::F32 => Some((raw as f32).to_bits().into()),
            Type::F64 => Some(raw.to_bits()),
            Type::Sfloat => number::SFLOAT.encode(raw),
            Type::Medfloat32 => number::FLOAT.encode(raw),
            _ => {
                let raw = number.as_i128().filter(|_| self.is_plain()).unwrap_or(raw.round() as i128);
                let span = 1i128 << self.bits().2;
                let low = if self.kind.is_signed() { -span / 2 } else { 0 };
                (low..low + span).contains(&raw).then_some(raw as u64)
            }
        }
        .ok_or(FieldError::OutOfRange)
    }

    fn integer(&self, word: u64) -> Value {
        let (mask, shift, width) = self.bits();
        let unsigned = (word & mask) >> shift;
        let signed = number::sign_extend(unsigned, width);
        if self.unavailable.is_some_and(|marker| marker == signed || marker as u64 == unsigned) {
            return Value::Null;
        }
        match (self.kind.is_signed(), self.is_plain()) {
            _ if self.kind == Type::Bool => (unsigned != 0).into(),
            (true, true) => signed.into(),
            (false, true) => unsigned.into(),
            (true, false) => number::scale(signed as f64, self.scale, self.add),
            (false, false) => number::scale(unsigned as f64, self.scale, self.add),
        }
    }

    /// The mask, its lowest bit and its width.
    fn bits(&self) -> (u64, u32, u32) {
        let mask = self.mask.filter(|&mask| mask != 0).unwrap_or(self.kind.all_bits());
        (mask, mask.trailing_zeros(), 64 - mask.leading_zeros() - mask.trailing_zeros())
    }

    fn load(&self, bytes: &[u8]) -> u64 {
        let append = |word: u64, byte: &u8| word << 8 | u64::from(*byte);
        match self.endian {
            Endian::Big => bytes.iter().fold(0, append),
            Endian::Little => bytes.iter().rev().fold(0, append),
        }
    }

    /// NaN and the infinities become null.
    fn scaled(&self, raw: f64) -> Value {
        if self.is_plain() { raw.into() } else { number::tidy(raw * self.scale + self.add).into() }
    }

    fn is_plain(&self) -> bool {
        self.scale == 1.0 && self.add == 0.0
    }

    fn admits(&self, number: f64) -> bool {
        self.min.is_none_or(|min| number >= min) && self.max.is_none_or(|max| number <= max)
    }
}

impl Type {
    /// In bytes; `None` for `utf8` and `hex`.
    pub const fn size(self) -> Option<usize> {
        Some(match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::Sfloat => 2,
            Self::U24 | Self::I24 => 3,
            Self::U32 | Self::I32 | Self::F32 | Self::Medfloat32 => 4,
            Self::U48 | Self::I48 => 6,
            Self::U64 | Self::I64 | Self::F64 => 8,
            Self::Utf8 | Self::Hex => return None,
        })
    }

    pub const fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U8 | Self::U16 | Self::U24 | Self::U32 | Self::U48 | Self::U64)
    }

    const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I24 | Self::I32 | Self::I48 | Self::I64)
    }

    fn all_bits(self) -> u64 {
        u64::MAX >> (64 - 8 * self.size().unwrap_or(8))
    }
}

fn one() -> f64 {
    1.0
}

impl Decoded {
    /// Decodes every field from the same bytes.
    pub fn from_fields(fields: &[Field], data: &[u8]) -> Result<Self, DecodeError> {
        // A file may have thousands, which `put` would compare each with each.
        let by_name = fields.iter().map(|field| Ok((&field.name, field.reading(data)?)));
        let by_name: LinkedHashMap<_, _> = by_name.collect::<Result<_, _>>()?;
        Ok(Self { readings: by_name.into_iter().map(|(_, reading)| reading).collect(), events: Vec::new() })
    }

    pub(super) fn fields(&mut self, fields: &[Field], data: &[u8]) -> Result<(), DecodeError> {
        fields.iter().try_for_each(|field| field.reading(data).map(|reading| self.put(reading)))
    }
}
