//! Govee's H50xx and H51xx. The maker publishes nothing; the layouts are those that govee-ble has found.

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, KeyInit},
};
use crc::{CRC_16_SPI_FUJITSU, Crc};

use super::{
    AIR, Advertisement, BUTTON, CONTACT, DecodeError, Decoded, Decoder, Field, Frame, Input, MOTION, Outcome, Packet,
    THERMOMETER, Type::*, battery, humidity, lookup, take, temperature,
};
use crate::{Reading, uuid16};

pub fn find<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    // Some systems hand over the iBeacon entry that follows as part of this one.
    let glued = data.len().checked_sub(25).filter(|&end| data[end + 4..].starts_with(b"INTELLI_ROCKS"));
    let data = &data[..glued.unwrap_or(data.len())];
    let frame = |number: &str, kind, decoder| {
        Frame::new(format!("govee_h{number}"), format!("Govee H{number}"), kind, data, decoder)
    };
    if let Some([_, _, model, ..]) = unscramble(data) {
        return lookup(TRIGGERED, model).map(|&(number, kind)| frame(number, kind, triggered as Decoder));
    }
    let name = advertisement.name();
    let named = |number: &&&str| name.match_indices(**number).any(|(at, _)| name[..at].ends_with(['H', 'V', 'B']));
    let families = || FAMILIES.iter().filter(|family| family.lengths.contains(&data.len()));
    let by_name = families().find_map(|family| Some((family, family.models.iter().find(named)?)));
    let (family, number) = by_name.or_else(|| {
        let family = families().find(|family| match family.mark {
            Mark::NameOnly => false,
            Mark::Company(ids) => ids.contains(&company),
            Mark::Service(short) => advertisement.service_uuids.contains(&uuid16(short)),
        })?;
        Some((family, &family.models[0]))
    })?;
    Some(frame(number, family.kind, family.decoder))
}

/// Models that share a layout.
struct Family {
    /// The first stands for a device that has not given its name.
    models: &'static [&'static str],
    lengths: &'static [usize],
    mark: Mark,
    kind: &'static str,
    decoder: Decoder,
}

/// What tells a family apart when there is no name.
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
        family(&["5074"], &[7], Company(&[0xec88]), |i, p| p.decoded.fields(PLAIN, &i.data[1..])),
        family(&["5051", "5052", "5071"], &[9], Company(&[0xec88]), |i, p| p.decoded.fields(PLAIN, &i.data[1..])),
        family(&["5179"], &[9], Company(&[0x8801]), |i, p| p.decoded.fields(PLAIN, &i.data[4..])),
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
        family(&["5184"], &[17], Service(0x8451), |i, p| probes(i.data, pair(i.data)?, &[8, 13], p)),
        family(&["5185"], &[20], Service(0x8551), |i, p| probes(i.data, 1, &[8, 14], p)),
        family(&["5191"], &[20], Service(0x9151), h5191),
        family(&["5198"], &[20], Service(0x9851), |i, p| probes(i.data, pair(i.data)?, &[8, 14], p)),
    ]
};

/// Models that speak when touched, by the id inside their packets.
const TRIGGERED: &[(u8, (&str, &str))] = &[
    (2, ("5123", CONTACT)),
    (3, ("5121", MOTION)),
    (8, ("5122", BUTTON)),
    (9, ("5124", "vibration_sensor")),
    (10, ("5125", BUTTON)),
    (11, ("5126", BUTTON)),
    (13, ("5130", "pressure_sensor")),
];

const PLAIN: &[Field] = &[temperature(0, 0.01), humidity(2, 0.01), battery(4)];

/// Three bytes of climate, then the battery under a fault bit.
fn packed(data: &[u8], decoded: &mut Decoded) -> Outcome {
    let [a, b, c, status] = take(data, 0)?;
    climate(a & 0x80 != 0, u32::from_be_bytes([0, a & 0x7f, b, c]), status & 0x80 != 0, decoded);
    decoded.fields(&[battery(3).mask(0x7f)], data)
}

/// The last three decimal digits are tenths of a percent, the others tenths of a degree. Returns whether it is valid.
fn climate(negative: bool, digits: u32, fault: bool, decoded: &mut Decoded) -> bool {
    let tenths = (digits / 1000) as i32 * if negative { -1 } else { 1 };
    let valid = !fault && (-400..=1000).contains(&tenths);
    decoded.set("temperature", valid.then(|| f64::from(tenths) / 10.0), "°C");
    decoded.set("humidity", valid.then(|| f64::from(digits % 1000) / 10.0), "%");
    valid
}

fn h5106(input: &Input, packet: &mut Packet) -> Outcome {
    let word = u32::from_be_bytes(take(input.data, 2)?);
    let digits = word & 0x7fff_ffff;
    let valid = climate(word != digits, digits / 1000, false, &mut packet.decoded);
    packet.decoded.set("pm25", valid.then_some(digits % 1000), "µg/m³");
    Ok(())
}

fn h5140(input: &Input, packet: &mut Packet) -> Outcome {
    let [a, b, c, high, low, fault] = take(input.data, 2)?;
    let valid = climate(a & 0x80 != 0, u32::from_be_bytes([0, a & 0x7f, b, c]), fault != 0, &mut packet.decoded);
    packet.decoded.set("carbon_dioxide", valid.then_some(u16::from_be_bytes([high, low])), "ppm");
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

/// A base station that also speaks for its outdoor unit.
fn h5178(input: &Input, Packet { decoded, .. }: &mut Packet) -> Outcome {
    let suffix = lookup(&[(0, ""), (1, "_remote")], input.data[2]).ok_or(UNKNOWN_PROBE)?;
    packed(&input.data[3..], decoded)?;
    decoded.readings.iter_mut().for_each(|reading| reading.name.to_mut().push_str(suffix));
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

/// Four probes take turns in pairs; this is the number of the first.
fn pair(data: &[u8]) -> Outcome<usize> {
    lookup(&[(1, 1), (2, 3)], data[6] & 0x3f).copied().ok_or(UNKNOWN_PROBE)
}

/// Meat probes: each a temperature and its alarm, negative when unplugged or unset.
fn probes(data: &[u8], first: usize, offsets: &[usize], packet: &mut Packet) -> Outcome {
    for (number, &offset) in (first..).zip(offsets) {
        for (name, offset) in [("temperature", offset), ("temperature_alarm", offset + 2)] {
            let reading = temperature(offset, 0.01).big().within(0.0, f64::MAX).reading(data)?;
            packet.decoded.put(Reading { name: format!("{name}_probe_{number}").into(), ..reading });
        }
    }
    Ok(())
}

fn h5191(input: &Input, packet: &mut Packet) -> Outcome {
    probes(input.data, 1, &[8], packet)?;
    packet.decoded.fields(&[temperature(14, 0.01).big().unavailable(-1)], input.data)
}

/// Six probes in pairs. The top two bits of byte 3 say which pair this is, the others which probes are plugged in.
fn h5055(&Input { data, .. }: &Input, packet: &mut Packet) -> Outcome {
    let first = lookup(&[(0, 0), (1, 2), (2, 4)], data[3] >> 6).ok_or(UNKNOWN_PROBE)?;
    for (index, offset) in [(*first, 5), (first + 1, 12)] {
        let degrees = (data[3] >> index & 1 == 1).then(|| Field::new("", offset, I16, "").decode(data)).transpose()?;
        packet.decoded.set(format!("temperature_probe_{}", index + 1), degrees, "°C");
    }
    packet.decoded.fields(&[battery(2).mask(0x7f)], data)
}

fn triggered(input: &Input, Packet { decoded, sequence, .. }: &mut Packet) -> Outcome {
    let plain = unscramble(input.data).ok_or(DecodeError::Truncated)?;
    *sequence = Some(u32::from_be_bytes(take(input.data, 2)?));
    match (plain[2], plain[5]) {
        (2, state) => decoded.set("window", state == 2, ""),
        (3, 1) => _ = decoded.event("motion", "motion"),
        (9, 1) => _ = decoded.event("vibration", "vibration"),
        (3 | 9, _) => {}
        (13, state) => {
            if state & 0x10 != 0 {
                decoded.event("button_0", "press");
            }
            if state != 0x10 {
                decoded.set("presence", state & 1 == 1, "");
            }
        }
        (_, button) => _ = decoded.event(format!("button_{button}"), "press"),
    }
    decoded.fields(&[battery(4)], &plain)
}

/// One AES block, backwards, whose key is the timestamp sent in front of it: it hides nothing and proves nothing.
fn unscramble(data: &[u8]) -> Option<[u8; 16]> {
    static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_SPI_FUJITSU);
    if data.len() != 24 || CRC.checksum(&data[6..22]).to_be_bytes() != data[22..] {
        return None;
    }
    let mut key = [0; 16];
    key[..4].copy_from_slice(&data[2..6]);
    key.reverse();
    let mut block: [u8; 16] = take(data, 6).ok()?;
    block.reverse();
    Aes128::new(&key.into()).decrypt_block((&mut block).into());
    block.reverse();
    Some(block)
}
