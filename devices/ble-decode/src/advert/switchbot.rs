//! SwitchBot's meters, and the hubs that hold one. The service data names the model; newer ones put their readings in
//! the manufacturer data. The Bot and the Curtain, which take commands, are profiles.

use std::borrow::Cow;

use super::{
    AIR, Advertisement, Decoded, Decoder, Field, Frame, Input, Outcome, Packet, THERMOMETER, Type::*, battery,
};
use crate::uuid16;

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    // Bit 5 changes while the device waits to be paired.
    let (model, kind, decoder): (_, _, Decoder) = match data.first()? & 0x7f | 0x20 {
        b't' => ("SwitchBot Meter", THERMOMETER, meter),
        b'i' => ("SwitchBot Meter Plus", THERMOMETER, meter),
        b'w' => ("SwitchBot Outdoor Meter", THERMOMETER, meter),
        b'4' => ("SwitchBot Meter Pro", THERMOMETER, meter),
        b'5' => ("SwitchBot Meter Pro CO2", AIR, carbon_dioxide_meter),
        b'v' => ("SwitchBot Hub 2", THERMOMETER, hub_2),
        b'%' => ("SwitchBot Hub Mini Matter", THERMOMETER, hub),
        _ if data.len() > 5 && data.ends_with(&[0x10, 0xb9, 0x40]) => ("SwitchBot Hub 3", THERMOMETER, hub),
        _ => return None,
    };
    Some(Frame::new("switchbot", model, kind, data, decoder))
}

/// Returns the advertisement with both of its parts. They come in separate packets, and some systems report them
/// separately. So this keeps the bytes that name the model, and adds them to manufacturer data that comes alone.
pub fn complete<'a>(advertisement: &'a Advertisement, model_bytes: &mut Vec<u8>) -> Cow<'a, Advertisement> {
    let mut whole = Cow::Borrowed(advertisement);
    match service_data(advertisement) {
        Some(data) if find(data).is_some() => {
            // No more is kept than is needed, so that an old battery level cannot pass for a new one.
            let first_byte = &data[..1];
            let needed = if find(first_byte).is_some() { first_byte } else { data };
            *model_bytes = needed.to_vec();
        }
        None if !model_bytes.is_empty() && advertisement.manufacturer_data.contains_key(&COMPANY) => {
            whole.to_mut().service_data.insert(uuid16(SERVICES[0]), model_bytes.clone());
        }
        _ => {}
    }
    whole
}

/// Returns SwitchBot's service data. Newer firmware uses the first UUID, and data under the second may then linger from
/// before the update.
pub fn service_data(advertisement: &Advertisement) -> Option<&[u8]> {
    SERVICES.iter().find_map(|&short| advertisement.service_data.get(&uuid16(short))).map(Vec::as_slice)
}

const SERVICES: [u16; 2] = [0xfd3d, 0x0d00];
const COMPANY: u16 = 0x0969;

fn meter(input: &Input, packet: &mut Packet) -> Outcome {
    climate(manufacturer_data(input).get(8..11).or(input.data.get(3..6)), &mut packet.decoded);
    if let Some(data) = input.data.get(2..3) {
        packet.decoded.put_fields(&[battery(0).mask(0x7f)], data)?;
    }
    Ok(())
}

fn carbon_dioxide_meter(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(data) = manufacturer_data(input).get(13..15) {
        packet
            .decoded
            .put_fields(&[Field::new("carbon_dioxide", 0, U16, "ppm").big_endian().within(0.0, 9999.0)], data)?;
    }
    meter(input, packet)
}

fn hub(input: &Input, packet: &mut Packet) -> Outcome {
    climate(manufacturer_data(input).get(13..16), &mut packet.decoded);
    Ok(())
}

fn hub_2(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(status) = manufacturer_data(input).get(12) {
        packet.decoded.set("light_level", status & 0x1f, "");
    }
    hub(input, packet)
}

fn manufacturer_data<'a>(input: &Input<'a>) -> &'a [u8] {
    input.advertisement.manufacturer_data.get(&COMPANY).map_or(&[], Vec::as_slice)
}

fn climate(data: Option<&[u8]>, decoded: &mut Decoded) {
    let Some(&[fraction, degrees, humidity]) = data else { return };
    // The top bit is set above zero. The top bit of the humidity only picks the unit on the display.
    let magnitude = i32::from(degrees & 0x7f) * 10 + i32::from(fraction & 0x0f);
    let tenths = if degrees & 0x80 == 0 { -magnitude } else { magnitude };
    let humidity = humidity & 0x7f;
    // A hub whose sensor cable is out sends all zeros.
    let is_valid = tenths != 0 || humidity != 0;
    decoded.set("temperature", is_valid.then(|| f64::from(tenths) / 10.0), "°C");
    decoded.set("humidity", (is_valid && humidity <= 100).then_some(humidity), "%");
}
