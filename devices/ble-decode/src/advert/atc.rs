//! The ATC1441 and pvvx formats of custom firmware for Xiaomi thermometers. Only their lengths tell them apart.

use super::{
    Counter, DecodeError, Field, Frame, Input, Outcome, Packet, THERMOMETER, Type::*, battery, bytes_at, cipher, flag,
    humidity, reversed, temperature,
};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let (format, model) = match data.len() {
        13 | 8 => ("atc1441", "ATC1441 thermometer"),
        15 | 11 => ("pvvx", "pvvx thermometer"),
        _ => return None,
    };
    let address = match data.len() {
        13 => bytes_at(data, 0).ok(),
        15 => bytes_at(data, 0).ok().map(reversed),
        _ => None,
    };
    Some(Frame { address, ..Frame::new(format, model, THERMOMETER, data, decode).encrypted(data.len() < 13) })
}

const ATC1441: &[Field] = &[
    temperature(6, 0.1).big_endian(),
    Field::new("humidity", 8, U8, "%"),
    battery(9),
    Field::new("voltage", 10, U16, "V").big_endian().scale(0.001),
    Field::new("packet_id", 12, U8, ""),
];

const PVVX: &[Field] = &[
    temperature(6, 0.01),
    humidity(8, 0.01),
    Field::new("voltage", 10, U16, "V").scale(0.001),
    battery(12),
    Field::new("packet_id", 13, U8, ""),
    flag("reed_switch", 14).mask(1),
    flag("trigger_output", 14).mask(2),
];

const ENCRYPTED_ATC1441: &[Field] = &[
    Field::new("temperature", 0, U8, "°C").scale(0.5).plus(-40.0),
    Field::new("humidity", 1, U8, "%").scale(0.5),
    battery(2).mask(0x7f),
];

const ENCRYPTED_PVVX: &[Field] = &[
    temperature(0, 0.01),
    humidity(2, 0.01),
    battery(4),
    flag("reed_switch", 5).mask(1),
    flag("trigger_output", 5).mask(2),
];

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let data = input.data;
    let fields = match data.len() {
        13 => return packet.decoded.put_fields(ATC1441, data),
        15 => return packet.decoded.put_fields(PVVX, data),
        8 => ENCRYPTED_ATC1441,
        _ => ENCRYPTED_PVVX,
    };
    let address = input.address.ok_or(DecodeError::NeedsAddress)?;
    // The nonce takes in the entry's header as it was on the air: length, type, UUID and counter.
    let nonce = [&reversed(address)[..], &[data.len() as u8 + 3, 0x16, 0x1a, 0x18, data[0]]].concat();
    let (ciphertext, tag) = data[1..].split_at(data.len() - 5);
    let plaintext = cipher::decrypt(input.key, &nonce, &[0x11], ciphertext, tag)?;
    packet.decoded.put_fields(fields, &plaintext)?;
    packet.decoded.set("packet_id", data[0], "");
    packet.counter = Some(Counter::Byte(data[0].into()));
    Ok(())
}
