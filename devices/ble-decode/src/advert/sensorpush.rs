//! SensorPush thermometers, with the layouts that sensorpush-ble has found. Their readings begin in the company id.

use uuid::{Uuid, uuid};

use super::{Advertisement, Decoder, Frame, Input, Outcome, Packet, THERMOMETER, bytes_at, put_rounded, thermometers};

const FIRST_SERVICE: Uuid = uuid!("ef090000-11d6-42ba-93b8-9dd7ec090aa9");
const SECOND_SERVICE: Uuid = uuid!("ef090000-11d6-42ba-93b8-9dd7ec090ab0");

pub fn find<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    if !(2..=5).contains(&data.len()) {
        return None;
    }
    let offers = |service| advertisement.service_uuids.contains(&service);
    let (model, decoder): (_, Decoder) = if offers(FIRST_SERVICE) && data[1] & 0x7c == 0x04 {
        ("SensorPush HT1", decode_ht1)
    } else if offers(SECOND_SERVICE) || advertisement.name().starts_with("SensorPush ") {
        // The first byte has the model above a page number, and only page 0 holds readings.
        match (company & 0xff, data.len()) {
            (0x00, 5) => ("SensorPush HTP.xw", |input, packet| unpack(HTP, input, packet)),
            (0x04, 3) => ("SensorPush HT.w", |input, packet| unpack(HT, input, packet)),
            (0x08, 2 | 3) => ("SensorPush TC.x", |input, packet| unpack(TC, input, packet)),
            _ => return None,
        }
    } else {
        return None;
    };
    Some(Frame::new("sensorpush", model, THERMOMETER, data, decoder))
}

/// The readings are the digits of one number, and each digit has a base of its own.
struct Digit {
    name: &'static str,
    unit: &'static str,
    base: u64,
    lowest: f64,
    step: f64,
}

const TEMPERATURE: Digit = Digit { name: "temperature", unit: "°C", base: 66_001, lowest: -40.0, step: 0.0025 };
const HUMIDITY: Digit = Digit { name: "humidity", unit: "%", base: 40_001, lowest: 0.0, step: 0.0025 };
const PRESSURE: Digit = Digit { name: "pressure", unit: "hPa", base: 95_001, lowest: 300.0, step: 0.01 };
const HT: &[Digit] = &[TEMPERATURE, HUMIDITY];
const HTP: &[Digit] = &[Digit { base: 72_001, ..TEMPERATURE }, HUMIDITY, PRESSURE];
const TC: &[Digit] = &[Digit { base: 32_001, lowest: -200.0, step: 0.0625, ..TEMPERATURE }];

fn unpack(digits: &[Digit], input: &Input, packet: &mut Packet) -> Outcome {
    let mut number = input.with_id()[1..].iter().rev().fold(0, |number, &byte| (number << 8) | u64::from(byte));
    // All zeros would put every reading at the very bottom of its range, which is no measurement.
    if number == 0 {
        return Ok(());
    }
    for digit in digits {
        put_rounded(digit.name, (number % digit.base) as f64 * digit.step + digit.lowest, digit.unit, packet);
        number /= digit.base;
    }
    Ok(())
}

fn decode_ht1(input: &Input, packet: &mut Packet) -> Outcome {
    let bits = u32::from_le_bytes(bytes_at(&input.with_id(), 0)?) & 0x03ff_ffff;
    if bits != 0 {
        thermometers::put_si7021(f64::from(bits >> 12) / 16384.0, f64::from(bits & 0xfff) / 4096.0, packet);
    }
    Ok(())
}
