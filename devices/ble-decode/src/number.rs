//! Arithmetic that keeps decimal readings decimal.

use serde_json::Value;

/// An IEEE 11073 float: a signed power of ten above a signed mantissa.
pub struct MedFloat {
    mantissa_bits: u32,
    exponent_bits: u32,
}

pub const SFLOAT: MedFloat = MedFloat { mantissa_bits: 12, exponent_bits: 4 };
pub const FLOAT: MedFloat = MedFloat { mantissa_bits: 24, exponent_bits: 8 };

/// `raw * scale + add` for a whole `raw`, worked in integers so that 2506 * 0.01 is 25.06 and not 25.060000000000002.
pub fn scale(raw: f64, scale: f64, add: f64) -> Value {
    let whole = |x: f64| (x - x.round()).abs() <= x.abs() * 1e-14;
    let mut powers = std::iter::successors(Some(1.0), |power| Some(power * 10.0)).take(13);
    let Some(power) = powers.find(|power| whole(scale * power) && whole(add * power)) else {
        return tidy(raw * scale + add).into();
    };
    let units = raw * (scale * power).round() + (add * power).round();
    if power == 1.0 && units.abs() < 9e15 { (units as i64).into() } else { (units / power).into() }
}

/// Drops the last digits, where floating point leaves its noise.
pub fn tidy(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

pub fn hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

pub fn sign_extend(raw: u64, bits: u32) -> i64 {
    (raw << (64 - bits)) as i64 >> (64 - bits)
}

/// Equal, but for the noise of floating point.
pub fn same(a: &Value, b: &Value) -> bool {
    match (a.as_f64(), b.as_f64()) {
        (Some(x), Some(y)) if a.is_f64() || b.is_f64() => (x - y).abs() <= y.abs() * 1e-12,
        _ => a == b,
    }
}

impl MedFloat {
    /// NaN for the five reserved values: NaN, "not at this resolution", both infinities and one unassigned.
    pub fn decode(&self, word: u64) -> f64 {
        let mantissa = sign_extend(word, self.mantissa_bits);
        let exponent = sign_extend(word >> self.mantissa_bits, self.exponent_bits);
        if exponent == 0 && mantissa.abs() > self.largest() {
            return f64::NAN;
        }
        format!("{mantissa}e{exponent}").parse().unwrap_or(f64::NAN)
    }

    /// With the fewest decimals that hold the number, or else the most that fit.
    pub fn encode(&self, number: f64) -> Option<u64> {
        let limit = 1 << (self.exponent_bits - 1);
        let mantissa = |exponent: i32| number * 10f64.powi(-exponent);
        let fits = |exponent: &i32| mantissa(*exponent).round().abs() <= self.largest() as f64;
        let exact = |exponent: &i32| same(&mantissa(*exponent).round().into(), &mantissa(*exponent).into());
        let exponent = (-limit..=0).rev().filter(fits).find(exact).or_else(|| (-limit..limit).find(fits))?;
        let mantissa = mantissa(exponent).round() as i64 as u64 & ((1 << self.mantissa_bits) - 1);
        Some((exponent as u64) << self.mantissa_bits | mantissa)
    }

    fn largest(&self) -> i64 {
        (1 << (self.mantissa_bits - 1)) - 3
    }
}
