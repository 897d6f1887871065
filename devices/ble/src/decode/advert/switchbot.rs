//! SwitchBot's meters, and the hubs that hold one. The service data names the model; newer ones put their readings in
//! the manufacturer data. The Bot and the Curtain, which take commands, are profiles.

use super::{AIR, Decoded, Decoder, Field, Frame, Input, Outcome, Packet, THERMOMETER, Type::*, battery};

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

fn meter(input: &Input, packet: &mut Packet) -> Outcome {
    climate(manufacturer_data(input).get(8..11).or(input.data.get(3..6)), &mut packet.decoded);
    packet.decoded.fields(&[battery(2).mask(0x7f)], input.data)
}

fn carbon_dioxide_meter(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(data) = manufacturer_data(input).get(13..15) {
        packet.decoded.fields(&[Field::new("carbon_dioxide", 0, U16, "ppm").big().within(0.0, 9999.0)], data)?;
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
    input.advertisement.manufacturer_data.get(&0x0969).map_or(&[], Vec::as_slice)
}

fn climate(data: Option<&[u8]>, decoded: &mut Decoded) {
    let Some(&[fraction, degrees, humidity]) = data else { return };
    // The top bit is set above zero. The top bit of the humidity only picks the unit on the display.
    let tenths =
        (i32::from(degrees & 0x7f) * 10 + i32::from(fraction & 0x0f)) * if degrees & 0x80 == 0 { -1 } else { 1 };
    let humidity = humidity & 0x7f;
    // All zero: a hub whose sensor cable is out.
    let valid = tenths != 0 || humidity != 0;
    decoded.set("temperature", valid.then(|| f64::from(tenths) / 10.0), "°C");
    decoded.set("humidity", valid.then_some(humidity), "%");
}
