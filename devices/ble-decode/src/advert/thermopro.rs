//! ThermoPro's room thermometers and TempSpike probes, with the layouts that thermopro-ble has found.
//! Offsets count from the company id.

use super::{
    Advertisement, Decoder, Field, Frame, Input, Outcome, Packet, THERMOMETER, Type::*, celsius, lookup, temperature,
};

pub fn find<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let name = advertisement.name();
    let decoder: Decoder = match (name.get(..4)?, data.len() + 2) {
        ("TP35" | "TP39", 6..) => room,
        ("TP96" | "TP97", 7 | 13) => spike,
        ("TP97", 23) => spike_pro,
        _ => return None,
    };
    let model: String = name.chars().take_while(char::is_ascii_alphanumeric).take(8).collect();
    Some(Frame::new("thermopro", format!("ThermoPro {model}"), THERMOMETER, data, decoder))
}

fn room(input: &Input, packet: &mut Packet) -> Outcome {
    let data = input.with_id();
    // It sends all ones until it has measured.
    if data[1..4] != [0xff; 3] {
        packet
            .decoded
            .put_fields(&[temperature(1, 0.1), Field::new("humidity", 3, U8, "%").within(0.0, 100.0)], &data)?;
    }
    let state = lookup(&[(0, "low"), (1, "medium"), (2, "full")], data[4] & 3);
    packet.decoded.set("battery_state", state.copied(), "");
    Ok(())
}

fn spike(input: &Input, packet: &mut Packet) -> Outcome {
    let data = input.with_id();
    for (name, offset) in [("internal_temperature", 1), ("ambient_temperature", 5)] {
        let degrees = Field::new("", offset, U16, "").plus(-30.0).decode(&data)?;
        packet.decoded.set(of_probe(name, &data), degrees, "°C");
    }
    voltage(&data, packet)
}

fn spike_pro(input: &Input, packet: &mut Packet) -> Outcome {
    let data = input.with_id();
    for (name, offset, kind) in [
        ("ambient_temperature", 1, U16),
        ("internal_temperature", 5, F32),
        ("internal_center_temperature", 9, F32),
        ("internal_end_temperature", 13, F32),
    ] {
        let fahrenheit = Field::new("", offset, kind, "").plus(-54.0).decode(&data)?;
        packet.decoded.set(of_probe(name, &data), fahrenheit.as_f64().map(celsius), "°C");
    }
    voltage(&data, packet)
}

fn voltage(data: &[u8], packet: &mut Packet) -> Outcome {
    let volts = Field::new("", 3, U16, "").scale(0.001).decode(data)?;
    packet.decoded.set(of_probe("voltage", data), volts, "V");
    Ok(())
}

/// Returns the name of a reading of the probe that sent `data`.
fn of_probe(name: &str, data: &[u8]) -> String {
    format!("{name}_probe_{}", u16::from(data[0]) + 1)
}
