//! The Characteristic Presentation Format descriptor.

use crate::{DecodeError, Field, Reading, Type::*, number};

/// This is the content of descriptor 0x2904, which says how to read a characteristic that is otherwise unknown.
#[derive(Clone, Debug, PartialEq)]
pub struct PresentationFormat {
    format: u8,
    power: f64,
    field: Field,
}

const U128: u8 = 0x0b;
const I128: u8 = 0x13;
const PAIR: u8 = 0x18;
const UTF16: u8 = 0x1a;

impl PresentationFormat {
    pub fn parse(descriptor: &[u8]) -> Result<Self, DecodeError> {
        let &[format, exponent, low, high, _, _, _, ..] = descriptor else { return Err(DecodeError::Truncated) };
        let unit = symbol(u16::from_le_bytes([low, high]));
        let of = |kind| Field::new("value", 0, kind, unit);
        let field = match format {
            0x01 => of(Bool),
            0x02 => of(U8).mask(0x03),
            0x03 => of(U8).mask(0x0f),
            0x04 => of(U8),
            0x05 => of(U16).mask(0x0fff),
            0x06..=0x0a => of([U16, U24, U32, U48, U64][usize::from(format - 0x06)]),
            0x0c => of(I8),
            0x0d => of(I16).mask(0x0fff),
            0x0e..=0x12 => of([I16, I24, I32, I48, I64][usize::from(format - 0x0e)]),
            0x14..=0x17 => of([F32, F64, Sfloat, Medfloat32][usize::from(format - 0x14)]),
            0x19 => of(Utf8),
            U128 | I128 => of(Hex).length(16),
            PAIR => of(Hex).length(4),
            UTF16 | 0x1b | 0x1c => of(Hex),
            _ => return Err(DecodeError::Malformed("a reserved Presentation Format")),
        };
        let power = 10f64.powi(exponent.cast_signed().into());
        // The exponent applies to integers alone.
        Ok(Self { format, power, field: if field.kind.is_integer() { field.scale(power) } else { field } })
    }

    /// Returns the layout that it describes, which can also encode a value to write. UTF-16, 128-bit integers and pairs
    /// are written as hex.
    pub fn field(&self) -> &Field {
        &self.field
    }

    pub(super) fn reading(&self, value: &[u8]) -> Result<Reading, DecodeError> {
        let mut reading = self.field.reading(value)?;
        let words = || value.as_chunks().0.iter().map(|&word| u16::from_le_bytes(word));
        reading.value = match (self.format, value.first_chunk()) {
            (U128, Some(&bytes)) => number::scale(u128::from_le_bytes(bytes) as f64, self.power, 0.0),
            (I128, Some(&bytes)) => number::scale(i128::from_le_bytes(bytes) as f64, self.power, 0.0),
            (PAIR, _) => words().take(2).collect(),
            (UTF16, _) => String::from_utf16_lossy(&words().take_while(|&word| word != 0).collect::<Vec<_>>()).into(),
            _ => reading.value,
        };
        Ok(reading)
    }
}

/// Returns the symbol of an assigned unit, which is empty for pure numbers and unassigned ids.
fn symbol(unit: u16) -> &'static str {
    for &(first_id, symbols) in UNITS {
        if let Some(index) = unit.checked_sub(first_id)
            && let Some(symbol) = symbols.get(usize::from(index))
        {
            return symbol;
        }
    }
    ""
}

/// Each row has an id, and the symbols of that unit and of those with the following ids.
#[rustfmt::skip]
const UNITS: &[(u16, &[&str])] = &[
    (0x2701, &["m", "kg", "s", "A", "K", "mol", "cd"]),
    (0x2710, &["m²", "m³", "m/s", "m/s²", "1/m", "kg/m³", "kg/m²", "m³/kg", "A/m²", "A/m", "mol/m³", "kg/m³", "cd/m²"]),
    (0x2720, &["rad", "sr", "Hz", "N", "Pa", "J", "W", "C", "V", "F", "Ω", "S", "Wb", "T", "H", "°C"]),
    (0x2730, &["lm", "lx", "Bq", "Gy", "Sv", "kat"]),
    (0x2740, &["Pa·s", "N·m", "N/m", "rad/s", "rad/s²", "W/m²", "J/K", "J/(kg·K)"]),
    (0x2748, &["J/kg", "W/(m·K)", "J/m³", "V/m", "C/m³", "C/m²", "C/m²", "F/m"]),
    (0x2750, &["H/m", "J/mol", "J/(mol·K)", "C/kg", "Gy/s", "W/sr", "W/(m²·sr)", "kat/m³"]),
    (0x2760, &["min", "h", "d", "°", "′", "″", "ha", "L", "t"]),
    (0x2780, &["bar", "mmHg", "Å", "nmi", "b", "kn", "Np", "B"]),
    (0x27a0, &["yd", "pc", "in", "ft", "mi", "psi", "km/h", "mph", "rpm", "cal", "kcal", "kWh", "°F", "%", "‰", "bpm"]),
    (0x27b0, &["Ah", "mg/dL", "mmol/L", "years", "months", "1/m³", "W/m²", "mL/(kg·min)", "lb", "MET", "steps/min"]),
    (0x27bc, &["strokes/min", "km/min", "lm/W", "lm·h", "lx·h", "g/s", "L/s", "dB", "ppm", "ppb", "mg/(dL·min)"]),
    (0x27c7, &["kVAh", "VA", "gₙ"]),
];
