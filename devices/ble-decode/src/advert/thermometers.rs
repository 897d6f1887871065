//! Makers that have one small format each for temperature and humidity. The layouts are those that each maker's `-ble`
//! library or ble_monitor has found.

use super::{
    AIR, Advertisement, Decoder, Field, Frame, Input, Outcome, Packet, Role, THERMOMETER, Type::*, battery, bit,
    bytes_at, estimate_battery, humidity, put_rounded, reversed, temperature, voltage,
};
use crate::uuid16;

pub const COIN_CELL: &[(f64, f64)] = &[(2.45, 20.0), (2.5, 40.0), (2.6, 60.0), (3.0, 100.0)];

pub fn thermobeacon<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    const FIELDS: &[Field] = &[
        temperature(10, 0.0625).within(-60.0, 100.0),
        humidity(12, 0.0625).within(0.0, 100.0),
        voltage(8, 0.001),
        bit("button_pressed", 1, 0x80),
    ];
    // The longer packet holds only the extremes.
    let role = match data.len() {
        18 => Role::Data,
        20 => Role::Idle,
        _ => return None,
    };
    // The company ids are those of other makers, and the service is that of many cheap modules.
    if data[0] != 0 || !advertisement.service_uuids.contains(&uuid16(0xfff0)) {
        return None;
    }
    let decoder: Decoder = |input, packet| {
        packet.decoded.put_fields(FIELDS, input.data)?;
        estimate_battery(COIN_CELL, packet);
        Ok(())
    };
    Some(Frame { role, ..Frame::new("thermobeacon", "ThermoBeacon", THERMOMETER, data, decoder) })
}

pub fn sensorpro(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[
        temperature(10, 0.01).big_endian(),
        humidity(12, 0.01).big_endian().within(0.0, 100.0),
        battery(14),
        voltage(8, 0.01).big_endian(),
    ];
    let model = match data {
        [1, 1, 0xa4, 0xc1, ..] => "SensorPro T201",
        [1, 5, 0xa4, 0xc1, ..] => "SensorPro T301",
        _ => return None,
    };
    let decoder: Decoder = |input, packet| packet.decoded.put_fields(FIELDS, input.data);
    Some(Frame::new("sensorpro", model, THERMOMETER, data, decoder))
}

pub fn sensirion(data: &[u8]) -> Option<Frame<'_>> {
    let (model, kind) = match data {
        [0, 4, ..] => ("Sensirion SHT3x gadget", THERMOMETER),
        [0, 6, ..] => ("Sensirion SHT4x gadget", THERMOMETER),
        [0, 8, ..] => ("Sensirion MyCO2", AIR),
        _ => return None,
    };
    Some(Frame::new("sensirion", model, kind, data, decode_sensirion))
}

fn decode_sensirion(input: &Input, packet: &mut Packet) -> Outcome {
    let fraction = |offset| Ok(f64::from(u16::from_le_bytes(bytes_at(input.data, offset)?)) / 65535.0);
    let [_, sample_type] = bytes_at(input.data, 0)?;
    let humidity = if sample_type == 6 { fraction(6)? * 125.0 - 6.0 } else { fraction(6)? * 100.0 };
    put_climate(fraction(4)? * 175.0 - 45.0, humidity, packet);
    if sample_type == 8 {
        packet.decoded.put_fields(&[Field::new("carbon_dioxide", 8, U16, "ppm")], input.data)?;
    }
    Ok(())
}

pub fn bluemaestro(data: &[u8]) -> Option<Frame<'_>> {
    // A scan response has this length and the same company id, and holds the extremes.
    if data.len() == 25 {
        return None;
    }
    let (model, _) = bluemaestro_model(*data.first()?)?;
    Some(Frame::new("bluemaestro", model, THERMOMETER, data, |input, packet| {
        let fields = bluemaestro_model(input.data[0]).map(|(_, fields)| fields).unwrap_or_default();
        packet.decoded.put_fields(fields, input.data)
    }))
}

fn bluemaestro_model(version: u8) -> Option<(&'static str, &'static [Field])> {
    const TEMPERATURE: Field = temperature(6, 0.1).big_endian();
    const HUMIDITY: Field = humidity(8, 0.1).big_endian().within(0.0, 100.0);
    const DEW_POINT: &[Field] =
        &[battery(1), TEMPERATURE, HUMIDITY, Field::new("dew_point", 10, I16, "°C").big_endian().scale(0.1)];
    const PRESSURE: &[Field] =
        &[battery(1), TEMPERATURE, HUMIDITY, Field::new("pressure", 10, U16, "hPa").big_endian().scale(0.1)];
    const MAXI: &[Field] = &[
        battery(1),
        temperature(15, 0.01),
        humidity(17, 0.01).within(0.0, 100.0),
        Field::new("pressure", 19, I32, "hPa").scale(0.01),
    ];
    match version {
        8 | 13 => Some(("Blue Maestro Tempo Disc T", &DEW_POINT[..2])),
        22 | 23 => Some(("Blue Maestro Tempo Disc THD", DEW_POINT)),
        27 => Some(("Blue Maestro Tempo Disc THPD", PRESSURE)),
        41 => Some(("Blue Maestro Disc Maxi T", &MAXI[..2])),
        42 => Some(("Blue Maestro Disc Maxi THD", &MAXI[..3])),
        43 => Some(("Blue Maestro Disc Maxi THPD", MAXI)),
        _ => None,
    }
}

pub fn moat<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let is_one = advertisement.name().get(..7)?.eq_ignore_ascii_case("Moat_S2");
    is_one.then(|| Frame::new("moat", "Moat S2", THERMOMETER, data, decode_moat))
}

fn decode_moat(input: &Input, packet: &mut Packet) -> Outcome {
    let fraction = |offset| Ok(f64::from(u16::from_le_bytes(bytes_at(input.data, offset)?)) / 65536.0);
    put_si7021(fraction(10)?, fraction(12)?, packet);
    packet.decoded.put_fields(&[voltage(14, 0.001)], input.data)?;
    estimate_battery(&[(2.1, 0.0), (2.44, 6.0), (2.74, 18.0), (2.9, 42.0), (3.0, 100.0)], packet);
    Ok(())
}

/// Recognises the service data of a Jaalee JHT, which has the battery and the address before the readings.
pub fn jaalee<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let decoder: Decoder = |input, packet| decode_jaalee(input.data, input.data.len() - 4, 0, packet);
    let is_one = matches!(data.len(), 11 | 12) && advertisement.address.is_none_or(|own| reversed(own) == data[1..7]);
    is_one.then(|| Frame::new("jaalee", "Jaalee JHT", THERMOMETER, data, decoder))
}

/// Recognises the iBeacon of a Jaalee JHT, which has the readings in place of its two numbers.
pub fn jaalee_beacon(data: &[u8]) -> Option<Frame<'_>> {
    const START: &[u8] = b"\x02\x15\xeb\xef\xd0\x83\x70\xa2\x47\xc8\x98\x37\xe7\xb5\x63\x4d\xf5\x25";
    let decoder: Decoder = |input, packet| decode_jaalee(input.data, 18, 23, packet);
    let is_one = data.len() == 24 && data.starts_with(START);
    is_one.then(|| Frame::new("jaalee_beacon", "Jaalee JHT", THERMOMETER, data, decoder))
}

/// Converts the readings as for an SHT31, which fits the maker's own example. No packet shows that a unit has an SHT20.
fn decode_jaalee(data: &[u8], climate_offset: usize, battery_offset: usize, packet: &mut Packet) -> Outcome {
    let fraction = |offset| Ok(f64::from(u16::from_be_bytes(bytes_at(data, offset)?)) / 65535.0);
    put_climate(fraction(climate_offset)? * 175.0 - 45.0, fraction(climate_offset + 2)? * 100.0, packet);
    packet.decoded.put_fields(&[battery(battery_offset)], data)
}

/// Recognises a MOCREO sensor. The second byte of its company id is its model.
pub fn mocreo<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    if data.len() != 16 || advertisement.name() != "MOCREO" {
        return None;
    }
    let (model, _) = mocreo_model(company)?;
    let kind = if model == "SW2" { "leak_sensor" } else { THERMOMETER };
    Some(Frame::periodic("mocreo", format!("MOCREO {model}"), kind, data, |input, packet| {
        let fields = mocreo_model(input.id).map(|(_, fields)| fields).unwrap_or_default();
        packet.decoded.put_fields(fields, input.data)
    }))
}

fn mocreo_model(company: u16) -> Option<(&'static str, &'static [Field])> {
    const CLIMATE: &[Field] = &[battery(2).mask(0x7f), temperature(4, 0.01), humidity(6, 0.01).within(0.0, 100.0)];
    const LEAK: &[Field] = &[battery(2).mask(0x7f), bit("wet", 8, 0x01)];
    match company >> 8 {
        0x81 => Some(("ST5", &CLIMATE[..2])),
        0x82 => Some(("SW2", LEAK)),
        0x83 => Some(("ST6", CLIMATE)),
        0x84 => Some(("ST8", &CLIMATE[..2])),
        0x86 => Some(("ST9", CLIMATE)),
        0x87 => Some(("ST10", &CLIMATE[..2])),
        0x8b => Some(("MS1", &CLIMATE[..2])),
        0x94 => Some(("MS2", &CLIMATE[..2])),
        0x96 => Some(("MS3", &CLIMATE[..2])),
        _ => None,
    }
}

pub fn relsib<'a>(advertisement: &Advertisement, data: &'a [u8]) -> Option<Frame<'a>> {
    let is_one = data.len() == 22 && advertisement.name() == "ECo";
    is_one.then(|| Frame::new("relsib", "Relsib EClerk Eco", AIR, data, decode_relsib))
}

fn decode_relsib(input: &Input, packet: &mut Packet) -> Outcome {
    const FIELDS: &[Field] = &[
        temperature(0, 0.01).unavailable(0x8000),
        humidity(2, 0.01).within(0.0, 100.0),
        Field::new("carbon_dioxide", 4, U16, "ppm").unavailable(0x8000),
    ];
    if input.id != 0xaa20 {
        return packet.decoded.put_fields(FIELDS, input.data);
    }
    // On mains power the top bit of the battery's level is set, which makes it null.
    packet.decoded.put_fields(&[battery(13)], input.data)?;
    packet.decoded.put_fields(FIELDS, &input.data[4..])
}

/// Recognises a bluSensor Mini, which estimates its carbon dioxide from other gases.
pub fn almendo(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[
        temperature(7, 0.01),
        humidity(9, 0.01).within(0.0, 100.0),
        Field::new("carbon_dioxide", 11, U16, "ppm"),
        Field::new("volatile_organic_compounds", 13, U16, "ppb"),
        Field::new("air_quality_index", 15, U8, ""),
    ];
    let decoder: Decoder = |input, packet| packet.decoded.put_fields(FIELDS, input.data);
    let is_one = data.len() == 16 && matches!(data, [1, _, 0x0a, ..]);
    is_one.then(|| Frame::new("almendo", "Almendo bluSensor Mini", AIR, data, decoder))
}

/// Recognises a Jinou. It begins in the company id, and sends each reading as a whole number and its tenths.
pub fn jinou<'a>(advertisement: &Advertisement, company: u16, data: &'a [u8]) -> Option<Frame<'a>> {
    let is_one = data.len() == 11
        && company & 0xff <= 1
        && matches!(data, [0..=9, _, 0..=100, 0..=9, ..])
        && advertisement.service_uuids.contains(&uuid16(0xaa20))
        && advertisement.address.is_none_or(|own| own == data[5..]);
    is_one.then(|| Frame::new("jinou", "Jinou BEC07-5", THERMOMETER, data, decode_jinou))
}

fn decode_jinou(input: &Input, packet: &mut Packet) -> Outcome {
    let [is_negative, degrees, degree_tenths, _, percent, percent_tenths] = bytes_at(&input.with_id(), 0)?;
    let number = |whole: u8, tenths: u8| f64::from(whole) + f64::from(tenths) / 10.0;
    let sign = if is_negative == 1 { -1.0 } else { 1.0 };
    put_climate(sign * number(degrees, degree_tenths), number(percent, percent_tenths), packet);
    Ok(())
}

pub fn blustream(data: &[u8]) -> Option<Frame<'_>> {
    const FIELDS: &[Field] = &[temperature(7, 0.01).big_endian(), humidity(5, 0.01).big_endian().within(0.0, 100.0)];
    let decoder: Decoder = |input, packet| packet.decoded.put_fields(FIELDS, input.data);
    (data.len() == 9).then(|| Frame::new("blustream", "Blustream", THERMOMETER, data, decoder))
}

/// Adds the readings of a Silicon Labs Si7021 or its like, from fractions of its full scale.
pub fn put_si7021(temperature: f64, humidity: f64, packet: &mut Packet) {
    put_climate(temperature * 175.72 - 46.85, humidity * 125.0 - 6.0, packet);
}

/// Adds both readings. The data sheets of these sensors say to cut the humidity off at its physical limits.
fn put_climate(temperature: f64, humidity: f64, packet: &mut Packet) {
    put_rounded("temperature", temperature, "°C", packet);
    put_rounded("humidity", humidity.clamp(0.0, 100.0), "%", packet);
}
