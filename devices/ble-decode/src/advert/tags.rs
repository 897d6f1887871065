//! Industrial sensor tags and meters, with the layouts that ble_monitor has found.

use super::{
    Advertisement, Decoder, Field, Frame, Input, MOTION, Outcome, Packet, SENSOR, THERMOMETER, Type::*, battery, bit,
    bytes_at, estimate_battery, humidity, put_rounded, temperature, thermometers, voltage,
};
use crate::uuid16;

/// Recognises the ELA tags that Teltonika sells. They send under the UUIDs of the standard characteristics.
pub fn ela<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    const MODELS: &[(&str, &str)] = &[
        ("PUCK_TH", "Teltonika Blue Puck RHT"),
        ("P RHT ", "Teltonika Blue Puck RHT"),
        ("PUCK_T", "Teltonika Blue Puck T"),
        ("P T ", "Teltonika Blue Puck T"),
        ("C T ", "Teltonika Blue Coin T"),
    ];
    let &(_, model) = MODELS.iter().find(|(prefix, _)| advertisement.name().starts_with(prefix))?;
    (data.len() == 2).then(|| Frame::new("ela", model, THERMOMETER, data, decode_ela))
}

fn decode_ela(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(data) = input.advertisement.service_data.get(&uuid16(0x2a6f))
        && data.len() == 1
    {
        packet.decoded.put_fields(&[PERCENT_HUMIDITY], data)?;
    }
    packet.decoded.put_fields(&[temperature(0, 0.01).unavailable(0x8000)], input.data)
}

const PERCENT_HUMIDITY: Field = Field::new("humidity", 0, U8, "%").within(0.0, 100.0);

pub fn teltonika_eye(data: &[u8]) -> Option<Frame<'_>> {
    matches!(data, [1, _, ..]).then(|| Frame::new("teltonika_eye", "Teltonika EYE", SENSOR, data, decode_eye))
}

fn decode_eye(input: &Input, packet: &mut Packet) -> Outcome {
    /// Each row has the flag that announces a part, the part's length, and its fields.
    const PARTS: &[(u8, usize, &[Field])] = &[
        (0x01, 2, &[temperature(0, 0.01).big_endian()]),
        (0x02, 1, &[PERCENT_HUMIDITY]),
        (0x10, 2, &[bit("moving", 0, 0x80), Field::new("movement_counter", 0, U16, "").big_endian().mask(0x7fff)]),
        (0x20, 3, &[Field::new("pitch", 0, I8, "°"), Field::new("roll", 1, I16, "°").big_endian()]),
        (0x80, 1, &[Field::new("voltage", 0, U8, "V").scale(0.01).plus(2.0)]),
    ];
    let [_, flags] = bytes_at(input.data, 0)?;
    let mut offset = 2;
    for &(flag, length, fields) in PARTS {
        if flags & flag != 0 {
            packet.decoded.put_fields(fields, input.data.get(offset..).unwrap_or_default())?;
            offset += length;
        }
    }
    if flags & 0x04 != 0 {
        packet.decoded.set("magnet_detected", flags & 0x08 != 0, "");
    }
    packet.decoded.set("battery_low", flags & 0x40 != 0, "");
    Ok(())
}

/// Recognises a KKM K6, which adds a frame type of its own to Eddystone.
pub fn kkm(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[
        voltage(3, 0.001).big_endian(),
        temperature(5, 1.0 / 256.0).big_endian(),
        humidity(7, 1.0 / 256.0).big_endian().within(0.0, 100.0),
        Field::new("acceleration_x", 9, I16, "mG").big_endian(),
        Field::new("acceleration_y", 11, I16, "mG").big_endian(),
        Field::new("acceleration_z", 13, I16, "mG").big_endian(),
    ];
    let decoder: Decoder = |input, packet| {
        packet.decoded.put_fields(FIELDS, input.data)?;
        estimate_battery(thermometers::COIN_CELL, packet);
        Ok(())
    };
    let is_one = data.len() == 15 && data.starts_with(&[0x21, 1]);
    is_one.then(|| Frame::new("kkm", "KKM K6", THERMOMETER, data, decoder))
}

pub fn holyiot<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let is_one = data.len() == 13 && data[0] == 0x41 && advertisement.address.is_none_or(|own| own == data[2..8]);
    is_one.then(|| Frame::new("holyiot", "HolyIOT tracker", SENSOR, data, decode_holyiot))
}

fn decode_holyiot(input: &Input, packet: &mut Packet) -> Outcome {
    match bytes_at(input.data, 10)? {
        [1, whole, hundredths] => {
            let whole = f64::from(whole.cast_signed());
            put_rounded("temperature", whole + (f64::from(hundredths) / 100.0).copysign(whole), "°C", packet);
        }
        [3, percent, _] => packet.decoded.put_fields(&[PERCENT_HUMIDITY], &[percent])?,
        [4, state, _] => packet.decoded.set("vibration", state != 0, ""),
        [5, side, _] => packet.decoded.set("side", side, ""),
        _ => {}
    }
    packet.decoded.put_fields(&[battery(1)], input.data)
}

/// Recognises an iNode. Its company id holds its model above some flags.
pub fn inode(company: u16, data: &[u8]) -> Option<Frame<'_>> {
    let (model, kind, decoder): (_, _, Decoder) = match (company.to_be_bytes(), data.len()) {
        ([0x9b, 0x90..=0xaf], 22) => ("iNode Care Sensor HT", THERMOMETER, decode_inode_climate),
        ([0x82, 0x90..=0xaf], 11) => ("iNode Energy Meter", "meter", decode_inode_meter),
        _ => return None,
    };
    Some(Frame::periodic("inode", model, kind, data, decoder))
}

fn decode_inode_climate(input: &Input, packet: &mut Packet) -> Outcome {
    let fraction = |offset| Ok(f64::from(u16::from_le_bytes(bytes_at(input.data, offset)?)) / 16384.0);
    thermometers::put_si7021(fraction(6)?, fraction(8)?, packet);
    put_inode_battery(input.data[1], packet);
    Ok(())
}

fn decode_inode_meter(input: &Input, packet: &mut Packet) -> Outcome {
    let last_minute = f64::from(u16::from_le_bytes(bytes_at(input.data, 0)?));
    let total = f64::from(u32::from_le_bytes(bytes_at(input.data, 2)?));
    // The top two bits are set if the pulses stand for something other than electricity.
    if let pulses_per_unit @ 1..0x4000 = u16::from_le_bytes(bytes_at(input.data, 6)?) {
        put_rounded("power", last_minute * 60_000.0 / f64::from(pulses_per_unit), "W", packet);
        put_rounded("energy", total / f64::from(pulses_per_unit), "kWh", packet);
    }
    put_inode_battery(input.data[8], packet);
    Ok(())
}

fn put_inode_battery(byte: u8, packet: &mut Packet) {
    let percent = match byte >> 4 {
        0 => None,
        level @ 2..=11 => Some((level - 1) * 10),
        _ => Some(100),
    };
    packet.decoded.set("battery", percent, "%");
}

/// Recognises Acconeer's radar modules with their presence firmware.
pub fn acconeer(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[battery(1), temperature(3, 1.0), bit("motion", 5, 0xff)];
    let model = match (data.len(), data) {
        (15, [0x80, ..]) => "Acconeer XM122",
        (15, [0x91, ..]) => "Acconeer XM126",
        _ => return None,
    };
    Some(Frame::periodic("acconeer", model, MOTION, data, |input, packet| {
        packet.decoded.put_fields(FIELDS, input.data)
    }))
}
