//! Arithmetic that keeps decimal readings decimal.

use serde_json::Value;

/// This describes an IEEE 11073 float, which has a signed power of ten above a signed mantissa.
pub struct MedFloat {
    mantissa_bits: u32,
    exponent_bits: u32,
}

pub const SFLOAT: MedFloat = MedFloat { mantissa_bits: 12, exponent_bits: 4 };
pub const FLOAT: MedFloat = MedFloat { mantissa_bits: 24, exponent_bits: 8 };

/// Returns `raw * scale + add` for a whole `raw`. It works in integers, so that 2506 * 0.01 is 25.06 and not
/// 25.060000000000002.
pub fn scale(raw: f64, scale: f64, add: f64) -> Value {
    let is_whole = |number: f64| (number - number.round()).abs() <= number.abs() * 1e-14;
    let mut power = 1.0;
    for _decimals in 0..=12 {
        if is_whole(scale * power) && is_whole(add * power) {
            let units = raw * (scale * power).round() + (add * power).round();
            let is_exact_integer = power == 1.0 && units.abs() < 9e15;
            return if is_exact_integer { (units as i64).into() } else { (units / power).into() };
        }
        power *= 10.0;
    }
    tidy(raw * scale + add).into()
}

/// Drops the last digits, where floating point leaves its noise.
pub fn tidy(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

/// Rounds to two decimals.
pub fn hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

/// Reads the lowest `bits` bits as a signed number.
pub fn sign_extend(raw: u64, bits: u32) -> i64 {
    (raw << (64 - bits)) as i64 >> (64 - bits)
}

/// Returns true if the values are equal but for the noise of floating point.
pub fn same(a: &Value, b: &Value) -> bool {
    match (a.as_f64(), b.as_f64()) {
        (Some(x), Some(y)) if a.is_f64() || b.is_f64() => (x - y).abs() <= y.abs() * 1e-12,
        _ => a == b,
    }
}

impl MedFloat {
    /// Returns the number, or NaN for the five reserved values: NaN, "not at this resolution", both infinities and one
    /// that is unassigned.
    pub fn decode(&self, word: u64) -> f64 {
        let mantissa = sign_extend(word, self.mantissa_bits);
        let exponent = sign_extend(word >> self.mantissa_bits, self.exponent_bits);
        if exponent == 0 && mantissa.abs() > self.max_mantissa() {
            return f64::NAN;
        }
        format!("{mantissa}e{exponent}").parse().unwrap_or(f64::NAN)
    }

    /// Encodes a number with the fewest decimals that hold it, or else with the most that fit.
    pub fn encode(&self, number: f64) -> Option<u64> {
        let limit = 1 << (self.exponent_bits - 1);
        let mantissa = |exponent: i32| number * 10f64.powi(-exponent);
        let fits = |exponent: &i32| mantissa(*exponent).round().abs() <= self.max_mantissa() as f64;
        let is_exact = |exponent: &i32| same(&mantissa(*exponent).round().into(), &mantissa(*exponent).into());
        let exact_exponent = (-limit..=0).rev().filter(fits).find(is_exact);
        let exponent = exact_exponent.or_else(|| (-limit..limit).find(fits))?;
        let mantissa_mask = (1 << self.mantissa_bits) - 1;
        let mantissa = mantissa(exponent).round() as i64 as u64 & mantissa_mask;
        Some(((exponent as u64) << self.mantissa_bits) | mantissa)
    }

    fn max_mantissa(&self) -> i64 {
        (1 << (self.mantissa_bits - 1)) - 3
    }
}
