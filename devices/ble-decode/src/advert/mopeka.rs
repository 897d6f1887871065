//! Mopeka's ultrasonic tank sensors, with the layout and the speeds of sound in mopeka-iot-ble.

use super::{Advertisement, Field, Frame, Input, Outcome, Packet, Type::*, bit, bytes_at, estimate_battery};
use crate::uuid16;

pub fn find<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    // The company id is that of the maker of the chip, and many others use it.
    if data.len() != 10 || !advertisement.service_uuids.contains(&uuid16(0xfee5)) {
        return None;
    }
    let (model, _) = describe(data[0])?;
    Some(Frame::periodic("mopeka", model, "tank_sensor", data, decode))
}

/// A medium is what the sound travels through. A packet does not state it, so the name of the reading does.
struct Medium {
    reading: &'static str,
    /// This polynomial in the raw temperature gives the millimetres for each microsecond of the echo.
    coefficients: [f64; 3],
}

const PROPANE: Medium = Medium { reading: "propane_level", coefficients: [0.573_045, -0.002_822, -0.000_005_35] };
const WATER: Medium = Medium { reading: "water_depth", coefficients: [0.600_592, 0.003_124, -0.000_013_68] };
const AIR: Medium = Medium { reading: "distance", coefficients: [0.153_096, 0.000_327, -0.000_000_294] };

fn describe(model: u8) -> Option<(&'static str, Medium)> {
    match model {
        0x03 => Some(("Mopeka Pro Check", PROPANE)),
        0x05 => Some(("Mopeka Pro Check H2O", WATER)),
        0x06 => Some(("Lippert BottleCheck", PROPANE)),
        0x08 | 0x09 => Some(("Mopeka Pro Plus", PROPANE)),
        0x0c => Some(("Mopeka Pro Check Universal", PROPANE)),
        // These look down from the top of the tank.
        0x04 | 0x12 => Some(("Mopeka Pro-200", AIR)),
        0x0a | 0x0b => Some(("Mopeka TD40/TD200", AIR)),
        _ => None,
    }
}

const FIELDS: &[Field] = &[
    Field::new("temperature", 2, U8, "°C").mask(0x7f).plus(-40.0),
    Field::new("voltage", 1, U8, "V").mask(0x7f).scale(0.031_25),
    Field::new("echo_quality", 4, U8, "").mask(0xc0),
    bit("button_pressed", 2, 0x80),
];

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let [model, _, temperature, low, high] = bytes_at(input.data, 0)?;
    if let Some((_, Medium { reading, coefficients: [constant, linear, square] })) = describe(model) {
        let temperature = f64::from(temperature & 0x7f);
        let echo_time = f64::from(u16::from_le_bytes([low, high & 0x3f]));
        let millimetres = echo_time * (constant + linear * temperature + square * temperature.powi(2));
        let has_echo = high >> 6 != 0;
        packet.decoded.set(reading, has_echo.then_some(millimetres as u32), "mm");
    }
    packet.decoded.put_fields(FIELDS, input.data)?;
    estimate_battery(&[(2.2, 0.0), (2.85, 100.0)], packet);
    Ok(())
}
