//! Inkbird's thermometers and air monitor, with the layouts that inkbird-ble has found.
//! Offsets count from the company id.

use super::{
    AIR, Advertisement, Decoder, Field, Frame, Input, Outcome, Packet, Role, THERMOMETER, Type::*, battery, bytes_at,
    celsius, humidity, temperature,
};

pub fn find<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    let name = advertisement.name();
    let named = |other: &str| name.eq_ignore_ascii_case(other);
    let (model, kind, decoder): (_, _, Decoder) = match data.len() + 2 {
        9 if named("sps") => ("IBS-TH", THERMOMETER, |input, packet| climate(SHORT, input, packet)),
        9 if named("tps") => ("IBS-TH2", THERMOMETER, |input, packet| climate(SHORT, input, packet)),
        12 | 14 | 18 | 22 if named("iBBQ") || named("xBBQ") || states_address(advertisement, company, data) => {
            ("iBBQ", THERMOMETER, barbecue)
        }
        17 if named("Ink@IAM-T2") || (company == 0x3254 && data.starts_with(&[0x00, 0x62])) => ("IAM-T2", AIR, air),
        18 => {
            let model = ["IBS-P02B", "ITH-11-B", "ITH-13-B", "ITH-21-B"].into_iter().find(|model| named(model))?;
            (model, THERMOMETER, |input, packet| climate(LONG, input, packet))
        }
        _ => return None,
    };
    let mut frame = Frame::new("inkbird", format!("Inkbird {model}"), kind, data, decoder);
    if model == "iBBQ" && company == NOT_PROBES {
        frame.role = Role::Idle;
    }
    Some(frame)
}

/// Returns true for the packet of a barbecue thermometer whose name has not been heard, which holds its own address.
fn states_address(advertisement: &Advertisement, company: u16, data: &[u8]) -> bool {
    let Some(address) = advertisement.address else { return false };
    company == 0
        && data.starts_with(&[0, 0])
        && (data[2..8] == address || data[2..8] == super::reversed(address))
        && advertisement.service_uuids.contains(&crate::uuid16(0xfff0))
}

/// A barbecue thermometer sends a second entry under this id. It has the same layout, but holds no measurements.
const NOT_PROBES: u16 = 2;

// Models without a hygrometer send 0 or all ones.
const SHORT: &[Field] = &[temperature(0, 0.01), humidity(2, 0.01).within(0.01, 100.0), battery(7)];
const LONG: &[Field] = &[temperature(6, 0.1), humidity(8, 0.1).within(0.1, 100.0), battery(10)];

fn climate(fields: &[Field], input: &Input, packet: &mut Packet) -> Outcome {
    packet.decoded.put_fields(fields, &input.with_id())
}

fn barbecue(input: &Input, packet: &mut Packet) -> Outcome {
    for (index, probe) in input.with_id()[10..].chunks(2).enumerate() {
        // An empty socket reads -1, or on some models -10.
        let degrees = temperature(0, 0.1).unavailable(-1).decode(probe)?;
        let is_plugged_in = probe != (-10i16).to_le_bytes();
        packet.decoded.set(format!("temperature_probe_{}", index + 1), is_plugged_in.then_some(degrees), "°C");
    }
    Ok(())
}

fn air(input: &Input, packet: &mut Packet) -> Outcome {
    let data = input.with_id();
    // It sends the unit that its display is set to.
    let shown = f64::from(i16::from_be_bytes(bytes_at(&data, 10)?)) / 10.0;
    let is_fahrenheit = data[9] & 2 != 0;
    packet.decoded.set("temperature", if is_fahrenheit { celsius(shown) } else { shown }, "°C");
    let fields =
        [humidity(12, 0.1).big_endian().within(0.0, 100.0), Field::new("carbon_dioxide", 14, U16, "ppm").big_endian()];
    packet.decoded.put_fields(&fields, &data)
}
