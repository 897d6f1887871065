//! BTHome versions 1 and 2 (<https://bthome.io/format>).

use std::{borrow::Cow, collections::BTreeMap};

use jiff::{SignedDuration, Timestamp, tz::Offset};
use serde_json::{Map, Value};

use super::{
    Advertisement, BUTTON, CONTACT, Counter, DecodeError, Decoder, Field, Frame, Input, MOTION, Outcome, Packet,
    SENSOR, THERMOMETER, Type::*, bytes_at, cipher, detail, flag, lookup, reversed,
};
use crate::Reading;

pub fn find<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let info = *data.first()?;
    let version = info >> 5;
    if version != 2 {
        return None;
    }
    let known = MODELS.iter().find(|(prefix, ..)| advertisement.name().starts_with(prefix));
    let &(_, model, kind) = known.unwrap_or(&("", "BTHome sensor", SENSOR));
    let mut frame = Frame::new("bthome_v2", model, kind, data, decode).encrypted(info & ENCRYPTED != 0);
    frame.identity.sleepy = info & TRIGGER_BASED != 0;
    if info & HAS_ADDRESS != 0 {
        frame.address = bytes_at(data, 1).ok().map(reversed);
    }
    Some(frame)
}

/// Recognises version 1. Its UUID is a standard service's, so the data has to be a run of whole objects.
pub fn find_v1(data: &[u8]) -> Option<Frame<'_>> {
    let mut rest = data;
    let mut has_object = false;
    while !rest.is_empty() {
        has_object |= take_v1_object(&mut rest).ok()?.is_some();
    }
    has_object.then(|| v1_frame(data, |input, packet| decode_v1_objects(input.data, packet)))
}

pub fn find_encrypted_v1(data: &[u8]) -> Option<Frame<'_>> {
    // The shortest has one object of three bytes, the counter and the tag.
    (data.len() >= 11).then(|| v1_frame(data, decode_encrypted_v1).encrypted(true))
}

fn v1_frame(data: &[u8], decoder: Decoder) -> Frame<'_> {
    Frame::new("bthome_v1", "BTHome sensor", SENSOR, data, decoder)
}

const ENCRYPTED: u8 = 1;
const HAS_ADDRESS: u8 = 2;
const TRIGGER_BASED: u8 = 4;

/// Each row has the start of an advertised name, the model and its device type.
const MODELS: &[(&str, &str, &str)] = &[
    ("ATC", "pvvx thermometer", THERMOMETER),
    ("prst", "b-parasite", "plant_sensor"),
    ("SBBT-", "Shelly BLU Button", BUTTON),
    ("SBDW-", "Shelly BLU Door/Window", CONTACT),
    ("SBHT-", "Shelly BLU H&T", THERMOMETER),
    ("SBMO-", "Shelly BLU Motion", MOTION),
];

enum Object {
    Reading(Reading),
    /// Without an `event`, this only holds the place of a button that was not touched.
    Event {
        name: &'static str,
        event: Option<&'static str>,
        details: Map<String, Value>,
    },
}

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let info = input.data[0];
    let header = if info & HAS_ADDRESS != 0 { 7 } else { 1 };
    let body = input.data.get(header..).ok_or(DecodeError::Truncated)?;
    if info & ENCRYPTED == 0 {
        return decode_objects(body, packet);
    }
    let (plaintext, counter) = decrypt(input, body, &[0xd2, 0xfc, info], &[])?;
    decode_objects(&plaintext, packet)?;
    packet.decoded.set("encryption_counter", counter, "");
    packet.counter = Some(Counter::Word(counter));
    Ok(())
}

fn decode_encrypted_v1(input: &Input, packet: &mut Packet) -> Outcome {
    let (plaintext, counter) = decrypt(input, input.data, &[0x1e, 0x18], &[0x11])?;
    packet.counter = Some(Counter::Word(counter));
    decode_v1_objects(&plaintext, packet)
}

/// Returns the plaintext and the counter. The nonce has `header` between the address and the counter.
fn decrypt(input: &Input, body: &[u8], header: &[u8], aad: &[u8]) -> Outcome<(Vec<u8>, u32)> {
    let (rest, tag) = body.split_last_chunk::<4>().ok_or(DecodeError::Truncated)?;
    let (ciphertext, counter) = rest.split_last_chunk::<4>().ok_or(DecodeError::Truncated)?;
    let address = input.address.ok_or(DecodeError::NeedsAddress)?;
    let nonce = [&address[..], header, counter].concat();
    let plaintext = cipher::decrypt(input.key, &nonce, aad, ciphertext, tag)?;
    Ok((plaintext, u32::from_le_bytes(*counter)))
}

fn decode_v1_objects(mut data: &[u8], packet: &mut Packet) -> Outcome {
    let mut objects = Vec::new();
    while !data.is_empty() {
        objects.extend(take_v1_object(&mut data)?);
    }
    put_objects(objects, packet);
    Ok(())
}

/// Takes one object of version 1, which states its own type and length. Returns `None` for one that is not read.
fn take_v1_object(data: &mut &[u8]) -> Outcome<Option<Object>> {
    let control = take_byte(data)?;
    let mut object = take_bytes(data, usize::from(control & 0x1f))?;
    let kind = match control {
        0x02 => U8,
        0x03 => U16,
        0x04 => U24,
        0x05 => U32,
        0x22 => I8,
        0x23 => I16,
        0x24 => I24,
        0x25 => I32,
        _ => return Ok(None),
    };
    if matches!(object[0], 0x3a | 0x3c) {
        return take_object(&mut object).map(Some);
    }
    let Some(field) = lookup(VALUES, object[0]) else { return Ok(None) };
    let kind = if field.kind == Bool { Bool } else { kind };
    let reading = Field { kind, ..field.clone() }.reading(&object[1..])?;
    Ok(Some(Object::Reading(reading)))
}

fn decode_objects(mut data: &[u8], packet: &mut Packet) -> Outcome {
    let mut objects = vec![take_object(&mut data)?];
    // Objects do not state their lengths, so nothing after an unknown one can be read. What came before stands.
    while let Ok(object) = take_object(&mut data) {
        objects.push(object);
    }
    put_objects(objects, packet);
    Ok(())
}

/// Adds the objects. If several have the same name, they are numbered from 1.
fn put_objects(objects: Vec<Object>, packet: &mut Packet) {
    let mut totals = BTreeMap::<Cow<str>, usize>::new();
    for object in &objects {
        *totals.entry(object.name()).or_default() += 1;
    }
    let mut last_numbers = BTreeMap::<Cow<str>, usize>::new();
    for object in objects {
        let mut name = object.name();
        if totals[&name] > 1 {
            let number = last_numbers.entry(name.clone()).or_default();
            *number += 1;
            name = format!("{name}_{number}").into();
        }
        match object {
            Object::Reading(reading) => packet.decoded.put(Reading { name, ..reading }),
            Object::Event { event: Some(event), details, .. } => packet.decoded.add_event_with(name, event, details),
            Object::Event { event: None, .. } => {}
        }
    }
    if let Some(packet_id) = packet.decoded.reading("packet_id") {
        packet.sequence = packet_id.value.as_u64().map(|id| id as u32);
    }
}

/// Takes one object off the front of `data`.
fn take_object(data: &mut &[u8]) -> Outcome<Object> {
    let id = take_byte(data)?;
    match id {
        0x3a => {
            let event = lookup(PRESSES, take_byte(data)?).copied();
            Ok(Object::Event { name: "button", event, details: Map::new() })
        }
        0x3b => {
            let length = take_byte(data)? & 0x1f;
            let event = lookup(COMMANDS, take_byte(data)?).copied();
            let args = hex::encode(take_bytes(data, length.into())?);
            Ok(Object::Event { name: "command", event, details: detail("args", args) })
        }
        0x3c => {
            let event = lookup(TURNS, take_byte(data)?).copied();
            let steps = take_byte(data)?;
            Ok(Object::Event { name: "dimmer", event, details: detail("steps", steps) })
        }
        _ => take_reading(id, data).map(Object::Reading),
    }
}

/// Takes the value of an object that is no event off the front of `data`.
fn take_reading(id: u8, data: &mut &[u8]) -> Outcome<Reading> {
    match id {
        0x50 => {
            let seconds = u32::from_le_bytes(bytes_at(take_bytes(data, 4)?, 0)?);
            let time = Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds.into());
            Ok(text_reading("timestamp", time.display_with_offset(Offset::UTC).to_string()))
        }
        0x53 | 0x54 => {
            let field = if id == 0x53 { Field::new("text", 0, Utf8, "") } else { Field::new("raw", 0, Hex, "") };
            let length = take_byte(data)?;
            field.reading(take_bytes(data, length.into())?)
        }
        0xf1 | 0xf2 => {
            let length = if id == 0xf1 { 4 } else { 3 };
            let parts: Vec<_> = take_bytes(data, length)?.iter().rev().map(u8::to_string).collect();
            Ok(text_reading("firmware_version", parts.join(".")))
        }
        _ => {
            let field = lookup(VALUES, id).ok_or(DecodeError::Malformed("an unassigned BTHome object id"))?;
            field.reading(take_bytes(data, field.size().unwrap_or(0))?)
        }
    }
}

fn take_byte(data: &mut &[u8]) -> Outcome<u8> {
    data.split_off_first().copied().ok_or(DecodeError::Truncated)
}

fn take_bytes<'a>(data: &mut &'a [u8], length: usize) -> Outcome<&'a [u8]> {
    data.split_off(..length).ok_or(DecodeError::Truncated)
}

fn text_reading(name: &'static str, text: String) -> Reading {
    Reading { name: name.into(), value: text.into(), unit: None }
}

impl Object {
    fn name(&self) -> Cow<'static, str> {
        match self {
            Self::Reading(reading) => reading.name.clone(),
            Self::Event { name, .. } => Cow::Borrowed(name),
        }
    }
}

const PRESSES: &[(u8, &str)] = &[
    (0x01, "press"),
    (0x02, "double_press"),
    (0x03, "triple_press"),
    (0x04, "long_press"),
    (0x05, "long_double_press"),
    (0x06, "long_triple_press"),
    (0x80, "hold_press"),
    (0x81, "hold_release"),
];

const TURNS: &[(u8, &str)] = &[(1, "rotate_left"), (2, "rotate_right")];

const COMMANDS: &[(u8, &str)] = &[(0, "off"), (1, "on"), (2, "toggle"), (3, "step_up"), (4, "step_down")];

const VALUES: &[(u8, Field)] = &[
    (0x00, Field::new("packet_id", 0, U8, "")),
    (0x01, Field::new("battery", 0, U8, "%")),
    (0x02, Field::new("temperature", 0, I16, "°C").scale(0.01)),
    (0x03, Field::new("humidity", 0, U16, "%").scale(0.01)),
    (0x04, Field::new("pressure", 0, U24, "hPa").scale(0.01)),
    (0x05, Field::new("illuminance", 0, U24, "lx").scale(0.01)),
    (0x06, Field::new("mass", 0, U16, "kg").scale(0.01)),
    (0x07, Field::new("mass", 0, U16, "lb").scale(0.01)),
    (0x08, Field::new("dew_point", 0, I16, "°C").scale(0.01)),
    (0x09, Field::new("count", 0, U8, "")),
    (0x0a, Field::new("energy", 0, U24, "kWh").scale(0.001)),
    (0x0b, Field::new("power", 0, U24, "W").scale(0.01)),
    (0x0c, Field::new("voltage", 0, U16, "V").scale(0.001)),
    (0x0d, Field::new("pm25", 0, U16, "µg/m³")),
    (0x0e, Field::new("pm10", 0, U16, "µg/m³")),
    (0x0f, flag("generic", 0)),
    (0x10, flag("power_on", 0)),
    (0x11, flag("opening", 0)),
    (0x12, Field::new("carbon_dioxide", 0, U16, "ppm")),
    (0x13, Field::new("volatile_organic_compounds", 0, U16, "µg/m³")),
    (0x14, Field::new("moisture", 0, U16, "%").scale(0.01)),
    (0x15, flag("battery_low", 0)),
    (0x16, flag("battery_charging", 0)),
    (0x17, flag("carbon_monoxide", 0)),
    (0x18, flag("cold", 0)),
    (0x19, flag("connectivity", 0)),
    (0x1a, flag("door", 0)),
    (0x1b, flag("garage_door", 0)),
    (0x1c, flag("gas_detected", 0)),
    (0x1d, flag("heat", 0)),
    (0x1e, flag("light", 0)),
    (0x1f, flag("unlocked", 0)),
    (0x20, flag("wet", 0)),
    (0x21, flag("motion", 0)),
    (0x22, flag("moving", 0)),
    (0x23, flag("occupancy", 0)),
    (0x24, flag("plug", 0)),
    (0x25, flag("presence", 0)),
    (0x26, flag("problem", 0)),
    (0x27, flag("running", 0)),
    (0x28, flag("safety", 0)),
    (0x29, flag("smoke", 0)),
    (0x2a, flag("sound", 0)),
    (0x2b, flag("tamper", 0)),
    (0x2c, flag("vibration", 0)),
    (0x2d, flag("window", 0)),
    (0x2e, Field::new("humidity", 0, U8, "%")),
    (0x2f, Field::new("moisture", 0, U8, "%")),
    (0x3d, Field::new("count", 0, U16, "")),
    (0x3e, Field::new("count", 0, U32, "")),
    (0x3f, Field::new("rotation", 0, I16, "°").scale(0.1)),
    (0x40, Field::new("distance", 0, U16, "mm")),
    (0x41, Field::new("distance", 0, U16, "m").scale(0.1)),
    (0x42, Field::new("duration", 0, U24, "s").scale(0.001)),
    (0x43, Field::new("current", 0, U16, "A").scale(0.001)),
    (0x44, Field::new("speed", 0, U16, "m/s").scale(0.01)),
    (0x45, Field::new("temperature", 0, I16, "°C").scale(0.1)),
    (0x46, Field::new("uv_index", 0, U8, "").scale(0.1)),
    (0x47, Field::new("volume", 0, U16, "L").scale(0.1)),
    (0x48, Field::new("volume", 0, U16, "mL")),
    (0x49, Field::new("volume_flow_rate", 0, U16, "m³/h").scale(0.001)),
    (0x4a, Field::new("voltage", 0, U16, "V").scale(0.1)),
    (0x4b, Field::new("gas", 0, U24, "m³").scale(0.001)),
    (0x4c, Field::new("gas", 0, U32, "m³").scale(0.001)),
    (0x4d, Field::new("energy", 0, U32, "kWh").scale(0.001)),
    (0x4e, Field::new("volume", 0, U32, "L").scale(0.001)),
    (0x4f, Field::new("water", 0, U32, "L").scale(0.001)),
    (0x51, Field::new("acceleration", 0, U16, "m/s²").scale(0.001)),
    (0x52, Field::new("gyroscope", 0, U16, "°/s").scale(0.001)),
    (0x55, Field::new("volume_storage", 0, U32, "L").scale(0.001)),
    (0x56, Field::new("conductivity", 0, U16, "µS/cm")),
    (0x57, Field::new("temperature", 0, I8, "°C")),
    (0x58, Field::new("temperature", 0, I8, "°C").scale(0.35)),
    (0x59, Field::new("count", 0, I8, "")),
    (0x5a, Field::new("count", 0, I16, "")),
    (0x5b, Field::new("count", 0, I32, "")),
    (0x5c, Field::new("power", 0, I32, "W").scale(0.01)),
    (0x5d, Field::new("current", 0, I16, "A").scale(0.001)),
    (0x5e, Field::new("direction", 0, U16, "°").scale(0.01)),
    (0x5f, Field::new("precipitation", 0, U16, "mm").scale(0.1)),
    (0x60, Field::new("channel", 0, U8, "")),
    (0x61, Field::new("rotational_speed", 0, U16, "rpm")),
    (0x62, Field::new("speed", 0, I32, "m/s").scale(0.000_001)),
    (0x63, Field::new("acceleration", 0, I32, "m/s²").scale(0.000_001)),
    (0x64, Field::new("light_level", 0, U8, "")),
    (0x65, Field::new("settings_revision", 0, U8, "")),
    (0xf0, Field::new("device_type_id", 0, U16, "")),
];
