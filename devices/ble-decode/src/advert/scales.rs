//! Bathroom scales that advertise each weighing. `live_mass` follows the display, and `mass` is set once it has settled.

use super::{Advertisement, DecodeError, Frame, Input, Outcome, Packet, Role, bytes_at};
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
    // Newer firmware encrypts the packet with a key that is not known.
    let is_encrypted = data[2] & 0x80 != 0;
    let role = if is_encrypted { Role::Idle } else { Role::Data };
    Some(Frame { role, ..Frame::new("okok", model, "scale", data, decode_okok) })
}

/// Recognises the OKOK scales that have a version in their company id, and a checksum. The layouts are those of okokscale.
pub fn okok_with_checksum(company: u16, data: &[u8]) -> Option<Frame<'_>> {
    let decoder = match (company, data.len()) {
        (0x11ca, 23) if xor(&data[..17]) == 0x11 ^ 0xca => decode_okok_11,
        // Some firmware leaves the last byte of the impedance out of the checksum.
        (0x20ca, 19) if [0, data[11]].contains(&(xor(&data[..13]) ^ 0x20)) => decode_okok_20,
        _ => return None,
    };
    Some(Frame::new("okok", "OKOK scale", "scale", data, decoder))
}

/// Recognises a eufy scale by its name, since some models have a part of their address in place of a company id.
/// The layouts are those of eufylife-ble-client.
pub fn eufy<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let number = advertisement.name().strip_prefix("eufy T")?;
    let model = match number {
        "9130" => "eufy Smart Scale C20",
        "9146" => "eufy Smart Scale C1",
        "9147" => "eufy Smart Scale P1",
        "9148" => "eufy Smart Scale P2",
        "9149" => "eufy Smart Scale P2 Pro",
        "9150" => "eufy Smart Scale P3",
        _ => return None,
    };
    let frame = |data, decoder| Frame::new("eufy", model, "scale", data, decoder);
    Some(match (number, data.len()) {
        ("9130" | "9150", 18..) if matches!(data[10], 1 | 5) => frame(data, decode_eufy_c20),
        ("9146" | "9147", 18) if data[4] == 0xcf && xor(&data[4..15]) == 0 => frame(&data[4..], decode_eufy),
        ("9148", 19) if data[6] == 0xcf => frame(&data[6..], decode_eufy),
        ("9149", 19) if data[6] == 0xcf => frame(&data[6..], decode_eufy_with_pulse),
        _ => Frame { role: Role::Idle, ..frame(data, decode_eufy) },
    })
}

fn xor(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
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
    let [flags] = bytes_at(input.data, 6)?;
    let mass = match flags & !1 {
        0x24 => count / 100.0,
        0x30 => hundredths(count / 10.0 * KILOGRAMS_IN_POUND),
        _ => count / 10.0,
    };
    if put_mass(mass, flags & 1 != 0, packet) {
        put_okok_impedance(bytes_at(input.data, 2)?, packet);
    }
    Ok(())
}

fn decode_okok_11(input: &Input, packet: &mut Packet) -> Outcome {
    let [_, status, _, high, low, _, _, _, _, display] = bytes_at(input.data, 0)?;
    let divisor = match (display >> 1) & 3 {
        0 => 10.0,
        1 => 1.0,
        2 => 100.0,
        _ => return Err(DecodeError::Unknown),
    };
    let number = f64::from(u16::from_be_bytes([high, low])) / divisor;
    // It sends what it displays: kilograms, half kilograms, pounds, or stones and pounds.
    let kilograms = match (display >> 3) & 3 {
        0 => number,
        1 => number / 2.0,
        2 => number * KILOGRAMS_IN_POUND,
        _ => (f64::from(high) * 14.0 + f64::from(low) / divisor) * KILOGRAMS_IN_POUND,
    };
    put_mass(hundredths(kilograms), status & 1 != 0, packet);
    Ok(())
}

fn decode_okok_20(input: &Input, packet: &mut Packet) -> Outcome {
    let [flags, _, high, low] = bytes_at(input.data, 6)?;
    let divisor = if flags & 4 == 0 { 10.0 } else { 100.0 };
    if put_mass(f64::from(u16::from_be_bytes([high, low])) / divisor, flags & 1 != 0, packet) {
        put_okok_impedance(bytes_at(input.data, 10)?, packet);
    }
    Ok(())
}

fn put_okok_impedance(raw: [u8; 2], packet: &mut Packet) {
    let tenths = u16::from_be_bytes(raw);
    packet.decoded.set("impedance", (tenths != 0).then(|| f64::from(tenths) / 10.0), "Ω");
}

fn decode_eufy_c20(input: &Input, packet: &mut Packet) -> Outcome {
    let [status, _, low, high] = bytes_at(input.data, 10)?;
    put_mass(f64::from(u16::from_le_bytes([low, high])) / 100.0, status == 5, packet);
    Ok(())
}

fn decode_eufy(input: &Input, packet: &mut Packet) -> Outcome {
    const OVERLOADED: u8 = 2;
    let [_, _, _, low, high, _, _, _, _, status] = bytes_at(input.data, 0)?;
    if status == OVERLOADED {
        packet.decoded.set("live_mass", None::<f64>, "kg");
    } else {
        put_mass(f64::from(u16::from_le_bytes([low, high])) / 100.0, status == 0, packet);
    }
    Ok(())
}

fn decode_eufy_with_pulse(input: &Input, packet: &mut Packet) -> Outcome {
    let [_, pulse, flags] = bytes_at(input.data, 0)?;
    let is_measured = flags >> 6 == 3 && pulse != 0;
    packet.decoded.set("heart_rate", is_measured.then_some(pulse), "bpm");
    decode_eufy(input, packet)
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
