//! Aranet's monitors, with the layouts of the aranet4 library. They send readings only while "Smart Home integrations"
//! is switched on in the maker's app.

use super::{AIR, Field, Frame, THERMOMETER, Type::*, battery, humidity, temperature};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let (model, kind, _) = describe(data)?;
    Some(Frame::periodic("aranet", model, kind, data, |input, packet| {
        let fields = describe(input.data).map(|(.., fields)| fields).unwrap_or_default();
        packet.decoded.put_fields(fields, input.data)?;
        // A radon monitor without a hygrometer sends zeros in its place.
        if input.data.len() == 24 && input.data[0] == 3 && input.data[14..16] != [0, 0] {
            packet.decoded.put_fields(&ARANET_2[..2], input.data)?;
        }
        Ok(())
    }))
}

fn describe(data: &[u8]) -> Option<(&'static str, &'static str, &'static [Field])> {
    // The Aranet4 starts with its flags, and later models put their type before those.
    let (flags, description) = match (data.len(), data) {
        (22, [flags, ..]) => (flags, ("Aranet4", AIR, ARANET_4)),
        (24, [1, flags, ..]) => (flags, ("Aranet2", THERMOMETER, ARANET_2)),
        (24, [2, flags, ..]) => (flags, ("Aranet Radiation", "radiation_sensor", RADIATION)),
        (24, [3, flags, ..]) => (flags, ("Aranet Radon", AIR, RADON)),
        _ => return None,
    };
    (flags & INTEGRATIONS != 0).then_some(description)
}

const INTEGRATIONS: u8 = 0x20;

// The top bits of a value mark a fault or a calibration, and put it outside these ranges.
const TEMPERATURE: Field = temperature(10, 0.05).within(0.0, 100.0);
const PRESSURE: Field = Field::new("pressure", 12, U16, "hPa").scale(0.1).within(1.0, 3000.0);
const INTERVAL: Field = Field::new("measurement_interval", 19, U16, "s");

const ARANET_4: &[Field] = &[
    Field::new("carbon_dioxide", 8, U16, "ppm").within(0.0, 32767.0),
    TEMPERATURE,
    PRESSURE,
    Field::new("humidity", 14, U8, "%").within(0.0, 100.0),
    battery(15),
    Field::new("measurement_interval", 17, U16, "s"),
];
const ARANET_2: &[Field] = &[TEMPERATURE, humidity(14, 0.1).within(0.0, 100.0), battery(17), INTERVAL];
const RADIATION: &[Field] = &[
    Field::new("dose_rate", 14, U16, "µSv/h").scale(0.001),
    Field::new("dose", 6, U32, "µSv").scale(0.001),
    battery(17),
    INTERVAL,
];
const RADON: &[Field] = &[Field::new("radon", 8, U16, "Bq/m³").within(0.0, 7935.0), PRESSURE, battery(17), INTERVAL];
