//! Qingping: flags, a product id and the address, then records of type, length and value.

use super::{
    AIR, CONTACT, Field, Frame, Input, MOTION, Outcome, Packet, SENSOR, THERMOMETER, Type::*, battery, flag, humidity,
    lookup, temperature,
};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let (model, kind) = match data.get(..8)?[1] {
        0x01 | 0x07 | 0x16 => ("CGG1", THERMOMETER),
        0x04 => ("CGH1", CONTACT),
        0x09 => ("CGP1W", THERMOMETER),
        0x0c => ("CGD1", THERMOMETER),
        0x0e | 0x24 => ("CGDN1", AIR),
        0x0f => ("CGM1", THERMOMETER),
        0x10 => ("CGDK2", THERMOMETER),
        0x12 => ("CGPR1", MOTION),
        0x15 => ("CGF1W", THERMOMETER),
        0x18 | 0x26 => ("CGP23W", THERMOMETER),
        0x1e => ("CGC1", THERMOMETER),
        0x33 | 0x5d => ("CGP22C", AIR),
        0x4f => ("CGG3", THERMOMETER),
        0x52 | 0x62 => ("CGR1PC", AIR),
        _ => ("sensor", SENSOR),
    };
    Some(Frame::new("qingping", format!("Qingping {model}"), kind, data, decode))
}

const EVENT: u8 = 0x40;

/// These are the fields of each record, by its type and length.
const RECORDS: &[((u8, u8), &[Field])] = &[
    ((0x01, 4), &[temperature(0, 0.1), humidity(2, 0.1)]),
    ((0x02, 1), &[battery(0)]),
    ((0x07, 2), &[Field::new("pressure", 0, U16, "hPa").scale(0.1)]),
    ((0x08, 4), &[flag("motion", 0), Field::new("illuminance", 1, U24, "lx")]),
    ((0x09, 4), &[Field::new("illuminance", 0, U32, "lx")]),
    ((0x0f, 1), &[Field::new("packet_id", 0, U8, "")]),
    ((0x11, 1), &[flag("light", 0)]),
    (
        (0x12, 4),
        &[Field::new("pm25", 0, U16, "µg/m³").unavailable(-1), Field::new("pm10", 2, U16, "µg/m³").unavailable(-1)],
    ),
    ((0x13, 2), &[Field::new("carbon_dioxide", 0, U16, "ppm").unavailable(-1)]),
    ((0x15, 2), &[Field::new("voc_index", 0, U16, "").unavailable(-1)]),
    ((0x19, 1), &[Field::new("noise", 0, U8, "dB")]),
];

fn decode(input: &Input, Packet { decoded, .. }: &mut Packet) -> Outcome {
    let mut rest = &input.data[8..];
    while let [id, length, tail @ ..] = rest
        && let Some((value, tail)) = tail.split_at_checked((*length).into())
    {
        match (id, value) {
            (0x04, &[state]) => {
                decoded.set("door", matches!(state, 0 | 2), "");
                decoded.set("door_left_open", state == 2, "");
            }
            // In an event, the light level is not a fresh one.
            (0x08, &[motion, _, _, _]) if input.data[0] & EVENT != 0 => decoded.set("motion", motion != 0, ""),
            _ => {
                if let Some(fields) = lookup(RECORDS, (*id, *length)) {
                    decoded.put_fields(fields, value)?;
                }
            }
        }
        rest = tail;
    }
    Ok(())
}
