//! The layout of one value in a run of bytes.

use std::borrow::Cow;

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{DecodeError, Decoded, Reading, number};

/// A field says where a value sits and what it means: `value = raw * scale + add`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    #[serde(default)]
    pub name: Cow<'static, str>,
    /// The value begins this many bytes from the start.
    #[serde(default)]
    pub offset: usize,
    #[serde(rename = "type")]
    pub kind: Type,
    #[serde(default)]
    pub endian: Endian,
    /// These bits of an integer or `bool` hold the value. They are shifted down, and a sign is their top bit.
    pub mask: Option<u64>,
    #[serde(default = "one")]
    pub scale: f64,
    #[serde(default)]
    pub add: f64,
    pub unit: Option<Cow<'static, str>>,
    /// This raw integer, signed or not, means "not available".
    pub unavailable: Option<i64>,
    /// A scaled value outside `min` and `max` decodes as "not available", and does not encode.
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// This is the size of a `utf8` or `hex` value, which by default takes all that remains.
    pub length: Option<usize>,
}

/// A type says how bytes make a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    /// This is one byte, which is true unless it is zero.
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
    /// This is the 16-bit float of IEEE 11073.
    Sfloat,
    /// This is the 32-bit float of IEEE 11073.
    Medfloat32,
    /// This is text, which a zero byte ends early.
    Utf8,
    /// These are bytes, which are shown as hex digits.
    Hex,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Endian {
    #[default]
    Little,
    Big,
}

/// This says why a layout is unusable, or why a value does not fit it.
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

/// This says which bits of a field's bytes hold its value.
struct BitRange {
    mask: u64,
    /// The mask's lowest bit has this position.
    shift: u32,
    width: u32,
}

/// GATT allows no value longer than this many bytes.
pub const MAX_VALUE: usize = 512;

impl Field {
    /// Makes a little-endian, unscaled field. An empty `unit` means that it has none.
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

    pub(crate) const fn big_endian(mut self) -> Self {
        self.endian = Endian::Big;
        self
    }

    pub(crate) const fn mask(mut self, mask: u64) -> Self {
        self.mask = Some(mask);
        self
    }

    pub(crate) const fn scale(mut self, scale: f64) -> Self {
        self.scale = scale;
        self
    }

    pub(crate) const fn plus(mut self, add: f64) -> Self {
        self.add = add;
        self
    }

    pub(crate) const fn unavailable(mut self, raw: i64) -> Self {
        self.unavailable = Some(raw);
        self
    }

    pub(crate) const fn within(mut self, min: f64, max: f64) -> Self {
        self.min = Some(min);
        self.max = Some(max);
        self
    }

    pub(crate) const fn length(mut self, length: usize) -> Self {
        self.length = Some(length);
        self
    }

    /// Finds what deserialising cannot: settings that contradict each other.
    pub fn check(&self) -> Result<(), FieldError> {
        let refuse = |reason| Err(FieldError::Layout(reason));
        if self.offset.saturating_add(self.size().unwrap_or(0)) > MAX_VALUE {
            return refuse("the field ends past 512 bytes, the longest value that Bluetooth allows");
        }
        if !self.scale.is_normal() || !self.add.is_finite() {
            return refuse("`scale` and `add` must be finite, and `scale` not zero");
        }
        if self.length.is_some() && self.kind.size().is_some() {
            return refuse("`length` is only for `utf8` and `hex`");
        }
        let is_integer_or_bool = self.kind.is_integer() || self.kind == Type::Bool;
        if !is_integer_or_bool && (self.mask.is_some() || self.unavailable.is_some()) {
            return refuse("`mask` and `unavailable` are only for integers and `bool`");
        }
        if self.mask.is_some_and(|mask| mask == 0 || mask & !self.kind.all_bits() != 0) {
            return refuse("`mask` must have some bits, all within the type");
        }
        if self.min.zip(self.max).is_some_and(|(min, max)| min > max) {
            return refuse("`min` is above `max`");
        }
        Ok(())
    }

    /// Returns the size in bytes, or `None` if the field takes all that remains.
    pub fn size(&self) -> Option<usize> {
        self.kind.size().or(self.length)
    }

    /// Decodes the value, and gives it this field's name and unit.
    pub fn reading(&self, data: &[u8]) -> Result<Reading, DecodeError> {
        Ok(Reading { name: self.name.clone(), value: self.decode(data)?, unit: self.unit.clone() })
    }

    /// Decodes the value, which is null for "not available".
    pub fn decode(&self, data: &[u8]) -> Result<Value, DecodeError> {
        let rest = data.get(self.offset..).ok_or(DecodeError::Truncated)?;
        let bytes = rest.get(..self.size().unwrap_or(rest.len())).ok_or(DecodeError::Truncated)?;
        let value = match self.kind {
            Type::Utf8 => {
                let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
                return Ok(String::from_utf8_lossy(&bytes[..end]).into());
            }
            Type::Hex => return Ok(hex::encode(bytes).into()),
            Type::F32 => {
                // It is widened through its shortest decimal form, so that 21.3 does not become 21.299999237.
                let decimal = f32::from_bits(self.read_word(bytes) as u32).to_string();
                self.scaled(decimal.parse().unwrap_or(f64::NAN))
            }
            Type::F64 => self.scaled(f64::from_bits(self.read_word(bytes))),
            Type::Sfloat => self.scaled(number::SFLOAT.decode(self.read_word(bytes))),
            Type::Medfloat32 => self.scaled(number::FLOAT.decode(self.read_word(bytes))),
            _ => self.decode_integer(self.read_word(bytes)),
        };
        match value.as_f64() {
            Some(number) if !self.is_within_bounds(number) => Ok(Value::Null),
            _ => Ok(value),
        }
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
        let takes_the_rest = self.size().is_none();
        if takes_the_rest || data.len() < end {
            data.resize(end, 0);
        }
        data[self.offset..end].copy_from_slice(&bytes);
        Ok(())
    }

    /// Returns the field's bytes for a number or a boolean. Bits outside the mask are taken from `data`.
    fn encode_number(&self, value: &Value, data: &[u8]) -> Result<Vec<u8>, FieldError> {
        let size = self.size().unwrap_or(0);
        let BitRange { mask, shift, .. } = self.bits();
        let raw = match self.kind {
            Type::Bool => u64::from(value.as_bool().ok_or(FieldError::Expected("true or false"))?),
            _ => self.raw_bits(value)?,
        };
        let mut bytes: Vec<u8> = (0..size).map(|i| data.get(self.offset + i).copied().unwrap_or(0)).collect();
        let kept_bits = self.read_word(&bytes) & !mask;
        let word = kept_bits | ((raw << shift) & mask);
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

    /// Returns the raw bits that stand for a number, before they are shifted into the mask.
    fn raw_bits(&self, value: &Value) -> Result<u64, FieldError> {
        let number = value.as_number().ok_or(FieldError::Expected("a number"))?;
        let raw = match number.as_f64() {
            Some(float) if self.is_within_bounds(float) => (float - self.add) / self.scale,
            _ => return Err(FieldError::OutOfRange),
        };
        match self.kind {
            Type::F32 => Ok((raw as f32).to_bits().into()),
            Type::F64 => Ok(raw.to_bits()),
            Type::Sfloat => number::SFLOAT.encode(raw).ok_or(FieldError::OutOfRange),
            Type::Medfloat32 => number::FLOAT.encode(raw).ok_or(FieldError::OutOfRange),
            _ => match number.as_i128() {
                // A float cannot hold every 64-bit integer.
                Some(exact) if self.is_unscaled() => self.encode_integer(exact),
                _ => self.encode_integer(raw.round() as i128),
            },
        }
    }

    fn encode_integer(&self, raw: i128) -> Result<u64, FieldError> {
        let count = 1i128 << self.bits().width;
        let lowest = if self.kind.is_signed() { -count / 2 } else { 0 };
        if (lowest..lowest + count).contains(&raw) { Ok(raw as u64) } else { Err(FieldError::OutOfRange) }
    }

    fn decode_integer(&self, word: u64) -> Value {
        let BitRange { mask, shift, width } = self.bits();
        let unsigned = (word & mask) >> shift;
        let signed = number::sign_extend(unsigned, width);
        if self.unavailable.is_some_and(|marker| marker == signed || marker as u64 == unsigned) {
            return Value::Null;
        }
        if self.kind == Type::Bool {
            return (unsigned != 0).into();
        }
        match (self.kind.is_signed(), self.is_unscaled()) {
            (true, true) => signed.into(),
            (false, true) => unsigned.into(),
            (true, false) => number::scale(signed as f64, self.scale, self.add),
            (false, false) => number::scale(unsigned as f64, self.scale, self.add),
        }
    }

    fn bits(&self) -> BitRange {
        let mask = match self.mask {
            None | Some(0) => self.kind.all_bits(),
            Some(mask) => mask,
        };
        let shift = mask.trailing_zeros();
        BitRange { mask, shift, width: 64 - mask.leading_zeros() - shift }
    }

    /// Reads the bytes as one unsigned number, in the field's byte order.
    fn read_word(&self, bytes: &[u8]) -> u64 {
        let append = |word: u64, byte: &u8| (word << 8) | u64::from(*byte);
        match self.endian {
            Endian::Big => bytes.iter().fold(0, append),
            Endian::Little => bytes.iter().rev().fold(0, append),
        }
    }

    /// Scales a float. NaN and the infinities become null.
    fn scaled(&self, raw: f64) -> Value {
        if self.is_unscaled() { raw.into() } else { number::tidy(raw * self.scale + self.add).into() }
    }

    fn is_unscaled(&self) -> bool {
        self.scale == 1.0 && self.add == 0.0
    }

    fn is_within_bounds(&self, number: f64) -> bool {
        self.min.is_none_or(|min| number >= min) && self.max.is_none_or(|max| number <= max)
    }
}

impl Type {
    /// Returns the size in bytes, or `None` for `utf8` and `hex`.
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

    pub(crate) const fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U8 | Self::U16 | Self::U24 | Self::U32 | Self::U48 | Self::U64)
    }

    const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I24 | Self::I32 | Self::I48 | Self::I64)
    }

    pub(crate) fn all_bits(self) -> u64 {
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
        let mut by_name = LinkedHashMap::with_capacity(fields.len());
        for field in fields {
            by_name.insert(&field.name, field.reading(data)?);
        }
        Ok(Self { readings: by_name.into_iter().map(|(_, reading)| reading).collect(), events: Vec::new() })
    }

    /// Decodes each field from the same bytes, and adds its reading.
    pub(crate) fn put_fields(&mut self, fields: &[Field], data: &[u8]) -> Result<(), DecodeError> {
        for field in fields {
            self.put(field.reading(data)?);
        }
        Ok(())
    }
}
