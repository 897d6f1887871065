//! Bathroom scales that advertise each weighing. `live_mass` follows the display, and `mass` is set once it has settled.

use super::{Advertisement, Frame, Input, Outcome, Packet, bytes_at};
use crate::number::hundredths;

const KILOGRAMS_IN_POUND: f64 = 0.453_592_37;

/// Recognises Xiaomi's first scale, which sends under the UUID of the standard Weight Scale service.
pub fn mi_scale(data: &[u8]) -> Option<Frame<'_>> {
    let is_one = data.len() == 10 && is_date(&data[3..]);
    is_one.then(|| Frame::new("mi_scale", "Xiaomi Mi Smart Scale", "scale", data, decode_mi_scale))
}

/// Recognises Xiaomi's second scale, which sends under the UUID of the standard Body Composition service.
pub fn mi_body_scale(data: &[u8]) -> Option<Frame<'_>> {
    let is_one = data.len() == 13 && is_date(&data[2..]);
    is_one.then(|| Frame::new("mi_scale", "Xiaomi Mi Body Composition Scale", "scale", data, decode_mi_body_scale))
}

/// Recognises the scales of the OKOK app, which Leaone and Xiaogui sell. Half of their company id counts packets.
pub fn okok<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    if data.len() != 13 || company & 0xff != 0xc0 || advertisement.address.is_some_and(|own| own != data[7..]) {
        return None;
    }
    let model = match data[6] & !1 {
        0x20 | 0x30 => "OKOK TZC4",
        0x24 => "OKOK QJ-J",
        _ => return None,
    };
    Some(Frame::new("okok", model, "scale", data, decode_okok))
}

/// Returns true if the bytes could be a year, a month, a day and a time.
fn is_date(data: &[u8]) -> bool {
    matches!(data, [_, 0x07 | 0x08, 0..=12, 0..=31, 0..=23, 0..=59, 0..=59, ..])
}

fn decode_mi_scale(input: &Input, packet: &mut Packet) -> Outcome {
    let [flags, low, high] = bytes_at(input.data, 0)?;
    put_mass(xiaomi_mass([low, high], flags), is_settled_on_xiaomi(flags), packet);
    Ok(())
}

fn decode_mi_body_scale(input: &Input, packet: &mut Packet) -> Outcome {
    let [unit, flags] = bytes_at(input.data, 0)?;
    let mass = xiaomi_mass(bytes_at(input.data, 11)?, unit);
    let impedance = u16::from_le_bytes(bytes_at(input.data, 9)?);
    if put_mass(mass, is_settled_on_xiaomi(flags), packet) {
        // It is null for a weighing in socks, so that the last person's does not stand beside this mass.
        let is_measured = flags & 0x02 != 0 && (1..3000).contains(&impedance);
        packet.decoded.set("impedance", is_measured.then_some(impedance), "Ω");
    }
    Ok(())
}

/// Returns kilograms. The scale counts hundredths of a pound, or else of half a kilogram.
fn xiaomi_mass(raw: [u8; 2], unit: u8) -> f64 {
    let count = f64::from(u16::from_le_bytes(raw));
    if unit & 0x01 == 0 { count / 200.0 } else { hundredths(count / 100.0 * KILOGRAMS_IN_POUND) }
}

/// Returns true if the mass has settled and is still on the scale.
fn is_settled_on_xiaomi(flags: u8) -> bool {
    flags & 0xa0 == 0x20
}

fn decode_okok(input: &Input, packet: &mut Packet) -> Outcome {
    let count = f64::from(u16::from_be_bytes(bytes_at(input.data, 0)?));
    let impedance = u16::from_be_bytes(bytes_at(input.data, 2)?);
    let [flags] = bytes_at(input.data, 6)?;
    let mass = match flags & !1 {
        0x24 => count / 100.0,
        0x30 => hundredths(count / 10.0 * KILOGRAMS_IN_POUND),
        _ => count / 10.0,
    };
    if put_mass(mass, flags & 1 != 0, packet) {
        packet.decoded.set("impedance", (impedance != 0).then(|| f64::from(impedance) / 10.0), "Ω");
    }
    Ok(())
}

/// Adds the mass, and returns true if it is the result of a weighing.
fn put_mass(kilograms: f64, is_settled: bool, packet: &mut Packet) -> bool {
    packet.decoded.set("live_mass", kilograms, "kg");
    let is_result = is_settled && kilograms > 0.0;
    if is_result {
        packet.decoded.set("mass", kilograms, "kg");
    }
    is_result
}
