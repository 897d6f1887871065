//! Hydrometers, keg monitors and meat probes, with the layouts that each maker's `-ble` library has found.

use super::{
    Advertisement, Field, Frame, Input, Outcome, Packet, Role, THERMOMETER, Type::*, battery, bytes_at, celsius,
    put_rounded, word,
};

/// Recognises a Tilt. It is an iBeacon whose UUID gives its colour, and whose two numbers are its readings.
pub fn tilt(data: &[u8]) -> Option<Frame<'_>> {
    const COLOURS: &[&str] = &["", "Red", "Green", "Black", "Purple", "Orange", "Blue", "Yellow", "Pink"];
    let (colour, rest) = data.strip_prefix(b"\x02\x15\xa4\x95\xbb")?.split_first()?;
    let numbers = rest.strip_prefix(b"\xc5\xb1\x4b\x44\xb5\x12\x13\x70\xf0\x2d\x74\xde")?;
    if colour & 0x0f != 0 {
        return None;
    }
    let model = format!("Tilt {}", word(COLOURS, colour >> 4)?);
    Some(Frame::periodic("tilt", model, "hydrometer", numbers, decode_tilt))
}

fn decode_tilt(input: &Input, packet: &mut Packet) -> Outcome {
    let major = f64::from(i16::from_be_bytes(bytes_at(input.data, 0)?));
    let minor = f64::from(u16::from_be_bytes(bytes_at(input.data, 2)?));
    // The Pro sends one more digit of each.
    let divisor = if minor >= 5000.0 { 10.0 } else { 1.0 };
    let fahrenheit = major / divisor;
    // No liquid is this hot, so the numbers are something else.
    if fahrenheit <= 250.0 {
        packet.decoded.set("temperature", celsius(fahrenheit), "°C");
        packet.decoded.set("specific_gravity", minor / (divisor * 1000.0), "");
    }
    Ok(())
}

/// Recognises a RAPT Pill, whose company id and first two bytes spell `RAPT`.
pub fn rapt(data: &[u8]) -> Option<Frame<'_>> {
    let is_one = data.len() == 23 && matches!(data, [b'P', b'T', 1 | 2, ..]);
    is_one.then(|| Frame::periodic("rapt", "RAPT Pill", "hydrometer", data, decode_rapt))
}

fn decode_rapt(input: &Input, packet: &mut Packet) -> Outcome {
    let number = |offset| bytes_at(input.data, offset).map(|bytes| f64::from(u16::from_be_bytes(bytes)));
    let float = |offset| bytes_at(input.data, offset).map(|bytes| f64::from(f32::from_be_bytes(bytes)));
    put_rounded("temperature", number(9)? / 128.0 - 273.15, "°C", packet);
    packet.decoded.set("specific_gravity", (float(11)? * 10.0).round() / 10_000.0, "");
    let percent = (number(21)? / 256.0).round() as u16;
    packet.decoded.set("battery", (percent <= 100).then_some(percent), "%");
    if let [_, _, 2, _, is_valid] = bytes_at(input.data, 0)? {
        let rate = if is_valid == 0 { f64::NAN } else { float(5)? };
        put_rounded("gravity_rate", rate, "points/day", packet);
    }
    Ok(())
}

/// Recognises a Kegtron. Its company id is the one that anyone may use, so every byte has to fit.
pub fn kegtron(data: &[u8]) -> Option<Frame<'_>> {
    let (&[_, _, _, _, _, _, port], name) = data.split_first_chunk()?;
    let model = match port & !0x01 {
        0x00 => "Kegtron KT-100",
        0x40 | 0x50 => "Kegtron KT-200",
        _ => return None,
    };
    let text = str::from_utf8(name).ok()?.trim_end_matches('\0');
    let is_one = name.len() == 20 && !text.is_empty() && !text.contains(char::is_control);
    is_one.then(|| Frame::periodic("kegtron", model, "keg_monitor", data, decode_kegtron))
}

fn decode_kegtron(input: &Input, packet: &mut Packet) -> Outcome {
    let [port] = bytes_at(input.data, 6)?;
    let suffix = match port & 0x50 {
        0x40 => "_1",
        0x50 => "_2",
        _ => "",
    };
    for (name, offset) in [("keg_size", 0), ("volume_start", 2), ("volume_dispensed", 4)] {
        let millilitres = u16::from_be_bytes(bytes_at(input.data, offset)?);
        packet.decoded.set(format!("{name}{suffix}"), f64::from(millilitres) / 1000.0, "L");
    }
    packet.decoded.set(format!("port_name{suffix}"), Field::new("", 7, Utf8, "").decode(input.data)?, "");
    Ok(())
}

/// Recognises a Chef iQ probe. The maker's hub and cookers have the same company id, and other layouts.
pub fn chef_iq<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let (fields, states_address) = chef_iq_layout(data)?;
    if data.len() > 18 || fields.iter().any(|field| field.decode(data).is_err()) {
        return None;
    }
    if states_address && advertisement.address.is_some_and(|own| data.get(2..8) != Some(&own[..])) {
        return None;
    }
    let frame = Frame::new("chef_iq", "Chef iQ probe", THERMOMETER, data, |input, packet| {
        let (fields, _) = chef_iq_layout(input.data).unwrap_or_default();
        packet.decoded.put_fields(fields, input.data)
    });
    Some(Frame { role: if fields.is_empty() { Role::Idle } else { Role::Data }, ..frame })
}

/// Returns the fields of a packet, and whether it states the probe's address.
fn chef_iq_layout(data: &[u8]) -> Option<(&'static [Field], bool)> {
    const fn probe(name: &'static str, offset: usize) -> Field {
        Field::new(name, offset, I16, "°C").scale(0.1).within(-40.0, 600.0)
    }
    const VERSION_3: &[Field] = &[probe("food_temperature", 10), probe("ambient_temperature", 12), battery(8)];
    const VERSION_4: &[Field] = &[
        battery(2),
        probe("ambient_temperature", 4),
        probe("food_temperature", 6),
        probe("tip_temperature_1", 8),
        probe("tip_temperature_2", 10),
        probe("tip_temperature_3", 12),
    ];
    const VERSION_5: &[Field] = &[
        probe("ambient_temperature", 2),
        probe("food_temperature", 4),
        probe("tip_temperature_1", 6),
        probe("tip_temperature_2", 8),
        probe("tip_temperature_3", 10),
        probe("tip_temperature_4", 12),
    ];
    let packet_type = data.first()? & 0x0f;
    let version = data.get(1)? >> 4;
    match (packet_type, version) {
        (1, 2) => Some((&VERSION_3[..2], true)),
        (1, 3) => Some((VERSION_3, true)),
        (1, 4) => Some((VERSION_4, false)),
        (1, 5) => Some((VERSION_5, false)),
        (3, 4) => Some((&[], true)),
        (3, 5) => Some((&VERSION_3[2..], true)),
        _ => None,
    }
}
