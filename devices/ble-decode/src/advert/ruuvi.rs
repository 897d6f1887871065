//! Ruuvi's data formats 3, 5, 6 and E1 (<https://docs.ruuvi.com/communication/bluetooth-advertisements>).

use super::{AIR, Decoder, Field, Frame, Input, Outcome, Packet, THERMOMETER, Type::*, flag, humidity, temperature};
use crate::number::hundredths;

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let (format, model, kind, decoder): (_, _, _, Decoder) = match (data.first()?, data.len()) {
        (0x03, 14..) => ("ruuvi_rawv1", "RuuviTag", THERMOMETER, format_3),
        (0x05, 24..) => ("ruuvi_rawv2", "RuuviTag", THERMOMETER, format_5),
        (0x06, 20..) => ("ruuvi_6", "Ruuvi Air", AIR, format_6),
        (0xe1, 40..) => ("ruuvi_e1", "Ruuvi Air", AIR, format_e1),
        _ => return None,
    };
    Some(Frame::new(format, model, kind, data, decoder))
}

const CLIMATE: &[Field] = &[
    temperature(1, 0.005).big_endian().unavailable(0x8000),
    humidity(3, 0.0025).big_endian().unavailable(-1),
    pressure(5).unavailable(-1),
];

const ACCELERATION: &[Field] = &[axis("acceleration_x", 0), axis("acceleration_y", 2), axis("acceleration_z", 4)];

const FORMAT_3: &[Field] = &[
    Field::new("humidity", 1, U8, "%").scale(0.5).within(0.0, 100.0),
    pressure(4),
    Field::new("voltage", 12, U16, "V").big_endian().scale(0.001),
];

const FORMAT_5: &[Field] = &[
    unsigned("voltage", 13, "V").mask(0xffe0).scale(0.001).plus(1.6),
    unsigned("tx_power", 13, "dBm").mask(0x001f).scale(2.0).plus(-40.0),
    Field::new("movement_counter", 15, U8, "").unavailable(-1),
    unsigned("packet_id", 16, ""),
];

const FORMAT_6: &[Field] = &[
    unsigned("pm25", 7, "µg/m³").scale(0.1),
    unsigned("carbon_dioxide", 9, "ppm"),
    Field::new("packet_id", 15, U8, ""),
    flag("calibrating", 16).mask(1),
];

const FORMAT_E1: &[Field] = &[
    unsigned("pm1", 7, "µg/m³").scale(0.1),
    unsigned("pm25", 9, "µg/m³").scale(0.1),
    unsigned("pm4", 11, "µg/m³").scale(0.1),
    unsigned("pm10", 13, "µg/m³").scale(0.1),
    unsigned("carbon_dioxide", 15, "ppm"),
    Field::new("illuminance", 19, U24, "lx").big_endian().scale(0.01).unavailable(-1),
    Field::new("packet_id", 25, U24, "").big_endian().unavailable(-1),
    flag("calibrating", 28).mask(1),
];

fn format_3(&Input { data, .. }: &Input, packet: &mut Packet) -> Outcome {
    // The temperature is a sign bit, whole degrees, and hundredths.
    let magnitude = i32::from(data[2] & 0x7f) * 100 + i32::from(data[3]);
    let signed = if data[2] & 0x80 == 0 { magnitude } else { -magnitude };
    packet.decoded.set("temperature", (data[3] < 100).then(|| f64::from(signed) / 100.0), "°C");
    packet.decoded.put_fields(FORMAT_3, data)?;
    packet.decoded.put_fields(ACCELERATION, &data[6..])
}

fn format_5(&Input { data, .. }: &Input, packet: &mut Packet) -> Outcome {
    packet.decoded.put_fields(CLIMATE, data)?;
    packet.decoded.put_fields(ACCELERATION, &data[7..])?;
    packet.decoded.put_fields(FORMAT_5, data)
}

fn format_6(&Input { data, .. }: &Input, packet: &mut Packet) -> Outcome {
    air(data, FORMAT_6, 11, 16, packet)?;
    // Codes 0 to 254 cover 0 to 65,535 lx on a logarithmic scale.
    let lux = (data[13] != 0xff).then(|| hundredths(65536f64.powf(f64::from(data[13]) / 254.0) - 1.0));
    packet.decoded.set("illuminance", lux, "lx");
    Ok(())
}

fn format_e1(input: &Input, packet: &mut Packet) -> Outcome {
    air(input.data, FORMAT_E1, 17, 28, packet)
}

fn air(data: &[u8], fields: &[Field], indexes_offset: usize, flags_offset: usize, packet: &mut Packet) -> Outcome {
    packet.decoded.put_fields(CLIMATE, data)?;
    // Each index has nine bits, the lowest of which is among the flags.
    for (i, name) in ["voc_index", "nox_index"].into_iter().enumerate() {
        let high_bits = u16::from(data[indexes_offset + i]);
        let lowest_bit = u16::from((data[flags_offset] >> (6 + i)) & 1);
        let index = (high_bits << 1) | lowest_bit;
        packet.decoded.set(name, (index != 0x1ff).then_some(index), "");
    }
    packet.decoded.put_fields(fields, data)
}

/// Makes an unsigned field that is not available when every bit is set.
const fn unsigned(name: &'static str, offset: usize, unit: &'static str) -> Field {
    Field::new(name, offset, U16, unit).big_endian().unavailable(-1)
}

const fn pressure(offset: usize) -> Field {
    Field::new("pressure", offset, U16, "hPa").big_endian().scale(0.01).plus(500.0)
}

const fn axis(name: &'static str, offset: usize) -> Field {
    Field::new(name, offset, I16, "mG").big_endian().unavailable(0x8000)
}

/// Recognises formats 2 and 4, which a RuuviTag sends as Base64 in an Eddystone URL.
pub fn find_url(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[
        Field::new("humidity", 1, U8, "%").scale(0.5).within(0.0, 100.0),
        Field::new("pressure", 4, U16, "hPa").big_endian().scale(0.01).plus(500.0),
    ];
    let bytes = url_bytes(data)?;
    matches!(bytes[0], 2 | 4).then(|| {
        Frame::new("ruuvi_url", "RuuviTag", THERMOMETER, data, |input, packet| {
            let bytes = url_bytes(input.data).ok_or(super::DecodeError::Truncated)?;
            // The top bit is the sign.
            let magnitude = i32::from(bytes[2] & 0x7f) * 100 + i32::from(bytes[3]);
            let hundredths = if bytes[2] & 0x80 == 0 { magnitude } else { -magnitude };
            packet.decoded.set("temperature", f64::from(hundredths) / 100.0, "°C");
            packet.decoded.put_fields(FIELDS, &bytes)
        })
    })
}

fn url_bytes(data: &[u8]) -> Option<[u8; 6]> {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    let [0x10, _, url @ ..] = data else { return None };
    let mut number = 0;
    for letter in url.strip_prefix(b"\x03ruu.vi/#")?.get(..8)? {
        number = (number << 6) | DIGITS.iter().position(|digit| digit == letter)? as u64;
    }
    number.to_be_bytes().last_chunk().copied()
}
