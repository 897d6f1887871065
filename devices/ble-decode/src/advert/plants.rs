//! Plant sensors that have a format of their own, with the layouts in xiaomi-ble and ble_monitor.

use super::{
    Decoded, Field, Frame, Input, Outcome, Packet, Type::*, battery, bytes_at, put_rounded, temperature, voltage,
};

const HHCC: &[Field] = &[
    Field::new("moisture", 0, U8, "%").within(0.0, 100.0),
    temperature(1, 0.1).big_endian().within(-40.0, 85.0),
    Field::new("illuminance", 3, U24, "lx").big_endian().within(0.0, 200_000.0),
    battery(6),
    Field::new("conductivity", 7, U16, "µS/cm").big_endian(),
];

/// Recognises the pink Flower Care. Its UUID is that of all Tuya devices, so every value has to be possible.
pub fn hhcc(data: &[u8]) -> Option<Frame<'_>> {
    if data.len() != 9 || Decoded::from_fields(HHCC, data).ok()?.readings.iter().any(|it| it.value.is_null()) {
        return None;
    }
    Some(Frame::new("hhcc", "Flower Care HHCCJCY10", "plant_sensor", data, |input, packet| {
        packet.decoded.put_fields(HHCC, input.data)
    }))
}

/// Recognises a b-parasite with the firmware from before it took up BTHome.
pub fn b_parasite(data: &[u8]) -> Option<Frame<'_>> {
    let is_one = matches!(data.len(), 16 | 18) && matches!(data[0] >> 4, 1 | 2);
    is_one.then(|| Frame::new("b_parasite", "b-parasite", "plant_sensor", data, decode_b_parasite))
}

fn decode_b_parasite(input: &Input, packet: &mut Packet) -> Outcome {
    let [header] = bytes_at(input.data, 0)?;
    // The first version sends thousandths without a sign.
    let degrees = match header >> 4 {
        1 => Field::new("temperature", 4, U16, "°C").scale(0.001),
        _ => temperature(4, 0.01),
    };
    packet.decoded.put_fields(&[degrees.big_endian(), voltage(2, 0.001).big_endian()], input.data)?;
    for (name, offset) in [("humidity", 6), ("moisture", 8)] {
        put_rounded(name, f64::from(u16::from_be_bytes(bytes_at(input.data, offset)?)) / 655.36, "%", packet);
    }
    let has_light_sensor = header & 0x01 != 0;
    if has_light_sensor && input.data.len() == 18 {
        packet.decoded.put_fields(&[Field::new("illuminance", 16, U16, "lx").big_endian()], input.data)?;
    }
    Ok(())
}
