//! Govee's H50xx and H51xx. The maker publishes nothing; the layouts are those that govee-ble has found.

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, KeyInit},
};
use crc::{CRC_16_SPI_FUJITSU, Crc};

use super::{
    AIR, Advertisement, BUTTON, CONTACT, DecodeError, Decoded, Decoder, Field, Frame, Input, MOTION, Outcome, Packet,
    THERMOMETER, Type::*, battery, bytes_at, humidity, lookup, temperature,
};
use crate::{Reading, uuid16};

pub fn find<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    let data = without_appended_ibeacon(data);
    let frame = |number: &str, kind, decoder| {
        Frame::new(format!("govee_h{number}"), format!("Govee H{number}"), kind, data, decoder)
    };
    if let Some([_, _, model_id, ..]) = unscramble(data) {
        let &(number, kind) = lookup(TRIGGERED, model_id)?;
        return Some(frame(number, kind, triggered as Decoder));
    }
    let name = advertisement.name();
    let mut candidates = FAMILIES.iter().filter(|family| family.lengths.contains(&data.len()));
    for family in candidates.clone() {
        if let Some(number) = family.models.iter().find(|number| names_model(name, number)) {
            return Some(frame(number, family.kind, family.decoder));
        }
    }
    let family = candidates.find(|family| match family.mark {
        Mark::NameOnly => false,
        Mark::Company(ids) => ids.contains(&company),
        Mark::Service(short) => advertisement.service_uuids.contains(&uuid16(short)),
    })?;
    Some(frame(family.models[0], family.kind, family.decoder))
}

/// Cuts off the iBeacon entry that follows Govee's own, which some systems hand over as a part of it.
fn without_appended_ibeacon(data: &[u8]) -> &[u8] {
    match data.split_last_chunk::<25>() {
        Some((own, ibeacon)) if ibeacon[4..].starts_with(b"INTELLI_ROCKS") => own,
        _ => data,
    }
}

/// Returns true if the name has the model number in it, as `GVH5075_1A2B` has 5075.
fn names_model(name: &str, number: &str) -> bool {
    name.match_indices(number).any(|(start, _)| name[..start].ends_with(['H', 'V', 'B']))
}

/// The models of a family share a layout.
struct Family {
    /// The first stands for a device that has not given its name.
    models: &'static [&'static str],
    lengths: &'static [usize],
    mark: Mark,
    kind: &'static str,
    decoder: Decoder,
}

/// A mark tells a family apart when there is no name.
enum Mark {
    /// Several layouts of one length use company 0x0001, which is not Govee's either.
    NameOnly,
    Company(&'static [u16]),
    Service(u16),
}

const FAMILIES: &[Family] = {
    use Mark::*;
    const fn family(models: &'static [&str], lengths: &'static [usize], mark: Mark, decoder: Decoder) -> Family {
        Family { models, lengths, mark, kind: THERMOMETER, decoder }
    }
    const H510X: &[&str] = &["5100", "5101", "5102", "5103", "5104", "5105", "5108", "5110", "5174", "5177", "5179"];
    &[
        family(&["5075", "5072", "5129"], &[6], Company(&[0xec88]), |i, p| packed(&i.data[1..], &mut p.decoded)),
        family(H510X, &[6, 8], NameOnly, |i, p| packed(&i.data[2..], &mut p.decoded)),
        family(&["5074"], &[7], Company(&[0xec88]), |i, p| p.decoded.put_fields(UNPACKED, &i.data[1..])),
        family(&["5051", "5052", "5071"], &[9], Company(&[0xec88]), |i, p| {
            p.decoded.put_fields(UNPACKED, &i.data[1..])
        }),
        family(&["5179"], &[9], Company(&[0x8801]), |i, p| p.decoded.put_fields(UNPACKED, &i.data[4..])),
        family(&["5111"], &[8], NameOnly, h5111),
        family(&["5112"], &[8], NameOnly, h5112),
        family(&["5178"], &[9], NameOnly, h5178),
        Family { kind: AIR, ..family(&["5106"], &[6], NameOnly, h5106) },
        Family { kind: AIR, ..family(&["5140"], &[8], NameOnly, h5140) },
        Family { kind: MOTION, ..family(&["5127"], &[6], Company(&[0x8803, 0x8843]), h5127) },
        family(&["5055"], &[20], Service(0x5550), h5055),
        family(&["5181"], &[14], Service(0x8151), |i, p| probes(i.data, 1, &[8], p)),
        family(&["5182"], &[17], Service(0x8251), |i, p| probes(i.data, 1, &[8, 13], p)),
        family(&["5183"], &[14], Service(0x8351), |i, p| probes(i.data, 1, &[8], p)),
        family(&["5184"], &[17], Service(0x8451), |i, p| probes(i.data, first_probe(i.data)?, &[8, 13], p)),
        family(&["5185"], &[20], Service(0x8551), |i, p| probes(i.data, 1, &[8, 14], p)),
        family(&["5191"], &[20], Service(0x9151), h5191),
        family(&["5198"], &[20], Service(0x9851), |i, p| probes(i.data, first_probe(i.data)?, &[8, 14], p)),
    ]
};

/// These models send only when something happens. Each row has the id inside their packets, the model number and the
/// device type.
const TRIGGERED: &[(u8, (&str, &str))] = &[
    (2, ("5123", CONTACT)),
    (3, ("5121", MOTION)),
    (8, ("5122", BUTTON)),
    (9, ("5124", "vibration_sensor")),
    (10, ("5125", BUTTON)),
    (11, ("5126", BUTTON)),
    (13, ("5130", "pressure_sensor")),
];

const UNPACKED: &[Field] = &[temperature(0, 0.01), humidity(2, 0.01), battery(4)];

/// Decodes three bytes of temperature and humidity, and then the battery level under a fault bit.
fn packed(data: &[u8], decoded: &mut Decoded) -> Outcome {
    let [high, middle, low, status] = bytes_at(data, 0)?;
    let has_fault = status & 0x80 != 0;
    signed_climate([high, middle, low], has_fault, decoded);
    decoded.put_fields(&[battery(3).mask(0x7f)], data)
}

/// Decodes a sign bit and 23 bits of [`climate`] digits, and returns true if they are valid.
fn signed_climate([high, middle, low]: [u8; 3], has_fault: bool, decoded: &mut Decoded) -> bool {
    let is_negative = high & 0x80 != 0;
    let digits = u32::from_be_bytes([0, high & 0x7f, middle, low]);
    climate(is_negative, digits, has_fault, decoded)
}

/// Sets the temperature and the humidity, and returns true if they are valid. The last three decimal digits are tenths
/// of a percent, and the others are tenths of a degree.
fn climate(is_negative: bool, digits: u32, has_fault: bool, decoded: &mut Decoded) -> bool {
    let magnitude = (digits / 1000) as i32;
    let tenths = if is_negative { -magnitude } else { magnitude };
    let is_valid = !has_fault && (-400..=1000).contains(&tenths);
    decoded.set("temperature", is_valid.then(|| f64::from(tenths) / 10.0), "°C");
    decoded.set("humidity", is_valid.then(|| f64::from(digits % 1000) / 10.0), "%");
    is_valid
}

fn h5106(input: &Input, packet: &mut Packet) -> Outcome {
    let word = u32::from_be_bytes(bytes_at(input.data, 2)?);
    let digits = word & 0x7fff_ffff;
    let is_negative = word >> 31 == 1;
    let is_valid = climate(is_negative, digits / 1000, false, &mut packet.decoded);
    packet.decoded.set("pm25", is_valid.then_some(digits % 1000), "µg/m³");
    Ok(())
}

fn h5140(input: &Input, packet: &mut Packet) -> Outcome {
    let has_fault = input.data[7] != 0;
    let is_valid = signed_climate(bytes_at(input.data, 2)?, has_fault, &mut packet.decoded);
    let carbon_dioxide = u16::from_be_bytes(bytes_at(input.data, 5)?);
    packet.decoded.set("carbon_dioxide", is_valid.then_some(carbon_dioxide), "ppm");
    Ok(())
}

/// It has no hygrometer, and sends a constant in that place.
fn h5111(input: &Input, Packet { decoded, .. }: &mut Packet) -> Outcome {
    packed(&input.data[2..], decoded)?;
    decoded.readings.retain(|reading| reading.name != "humidity");
    Ok(())
}

fn h5112(input: &Input, Packet { decoded, .. }: &mut Packet) -> Outcome {
    let probe = *lookup(&[(0x41, 1), (0x82, 2)], input.data[7]).ok_or(UNKNOWN_PROBE)?;
    packed(&input.data[2..], decoded)?;
    // Only the first probe measures humidity.
    decoded.readings.retain(|reading| probe == 1 || reading.name != "humidity");
    for reading in decoded.readings.iter_mut().filter(|reading| reading.name != "battery") {
        reading.name = format!("{}_probe_{probe}", reading.name).into();
    }
    Ok(())
}

/// This base station also sends the readings of its outdoor unit.
fn h5178(input: &Input, Packet { decoded, .. }: &mut Packet) -> Outcome {
    let suffix = lookup(&[(0, ""), (1, "_remote")], input.data[2]).ok_or(UNKNOWN_PROBE)?;
    packed(&input.data[3..], decoded)?;
    for reading in &mut decoded.readings {
        reading.name.to_mut().push_str(suffix);
    }
    Ok(())
}

fn h5127(input: &Input, packet: &mut Packet) -> Outcome {
    if let [0xec, 0, 1 | 2, 1, presence, movement] = *input.data {
        packet.decoded.set("occupancy", presence == 1, "");
        packet.decoded.set("motion", movement == 0x11, "");
    }
    Ok(())
}

const UNKNOWN_PROBE: DecodeError = DecodeError::Malformed("an unknown probe number");

/// Returns the number of the first probe in this packet. Four probes take turns in pairs.
fn first_probe(data: &[u8]) -> Outcome<usize> {
    lookup(&[(1, 1), (2, 3)], data[6] & 0x3f).copied().ok_or(UNKNOWN_PROBE)
}

/// Decodes meat probes. Each has a temperature and an alarm, which are negative when it is unplugged or unset.
fn probes(data: &[u8], first: usize, offsets: &[usize], packet: &mut Packet) -> Outcome {
    for (number, &offset) in (first..).zip(offsets) {
        for (name, offset) in [("temperature", offset), ("temperature_alarm", offset + 2)] {
            let reading = temperature(offset, 0.01).big_endian().within(0.0, f64::MAX).reading(data)?;
            packet.decoded.put(Reading { name: format!("{name}_probe_{number}").into(), ..reading });
        }
    }
    Ok(())
}

fn h5191(input: &Input, packet: &mut Packet) -> Outcome {
    probes(input.data, 1, &[8], packet)?;
    packet.decoded.put_fields(&[temperature(14, 0.01).big_endian().unavailable(-1)], input.data)
}

/// This model sends six probes in pairs. The top two bits of byte 3 say which pair this is, and the others say which
/// probes are plugged in.
fn h5055(&Input { data, .. }: &Input, packet: &mut Packet) -> Outcome {
    let first = lookup(&[(0, 0), (1, 2), (2, 4)], data[3] >> 6).ok_or(UNKNOWN_PROBE)?;
    for (index, offset) in [(*first, 5), (first + 1, 12)] {
        let is_plugged_in = (data[3] >> index) & 1 == 1;
        let degrees = if is_plugged_in { Some(Field::new("", offset, I16, "").decode(data)?) } else { None };
        packet.decoded.set(format!("temperature_probe_{}", index + 1), degrees, "°C");
    }
    packet.decoded.put_fields(&[battery(2).mask(0x7f)], data)
}

fn triggered(input: &Input, Packet { decoded, sequence, .. }: &mut Packet) -> Outcome {
    let plaintext = unscramble(input.data).ok_or(DecodeError::Truncated)?;
    *sequence = Some(u32::from_be_bytes(bytes_at(input.data, 2)?));
    let [_, _, model_id, _, _, value, ..] = plaintext;
    match (model_id, value) {
        (2, state) => decoded.set("window", state == 2, ""),
        (3, 1) => decoded.add_event("motion", "motion"),
        (9, 1) => decoded.add_event("vibration", "vibration"),
        (3 | 9, _) => {}
        (13, state) => {
            if state & 0x10 != 0 {
                decoded.add_event("button_0", "press");
            }
            if state != 0x10 {
                decoded.set("presence", state & 1 == 1, "");
            }
        }
        (_, button) => decoded.add_event(format!("button_{button}"), "press"),
    }
    decoded.put_fields(&[battery(4)], &plaintext)
}

/// Decrypts one AES block, which is sent backwards. Its key is the timestamp in front of it, so it hides nothing and
/// proves nothing.
fn unscramble(data: &[u8]) -> Option<[u8; 16]> {
    static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_SPI_FUJITSU);
    if data.len() != 24 || CRC.checksum(&data[6..22]).to_be_bytes() != data[22..] {
        return None;
    }
    let mut key = [0; 16];
    key[..4].copy_from_slice(&data[2..6]);
    key.reverse();
    let mut block: [u8; 16] = bytes_at(data, 6).ok()?;
    block.reverse();
    Aes128::new(&key.into()).decrypt_block((&mut block).into());
    block.reverse();
    Some(block)
}
