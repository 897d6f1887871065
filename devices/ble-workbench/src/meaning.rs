//! What a value means, where a profile, the standard or the peripheral's own descriptors say.

use std::time::SystemTime;

use bmahs_ble::{
    central::Connection,
    radio::{Characteristic, Error},
};
use bmahs_ble_decode::{
    Advertisement, Decoded, Field, Reading, Sensor,
    gatt::{self, PRESENTATION_FORMAT, PresentationFormat},
    profile::Profile,
    short_uuid,
};
use bmahs_protocol::fields;
use uuid::Uuid;

pub enum Meaning {
    Profile(Vec<Field>),
    Gatt(Uuid, Option<PresentationFormat>),
}

impl Meaning {
    /// It costs a request only where neither a profile nor the standard says.
    pub async fn learn(
        connection: &mut Connection,
        characteristic: &Characteristic,
        profile: Option<&Profile>,
    ) -> Result<Self, Error> {
        let mut sources = profile.iter().flat_map(|profile| &profile.sources);
        if let Some(source) = sources.find(|it| connection.table().find(&it.characteristic) == Ok(characteristic)) {
            return Ok(Self::Profile(source.fields.clone()));
        }
        let descriptor = characteristic.descriptor(PRESENTATION_FORMAT);
        let format = match descriptor.filter(|_| gatt::characteristic(characteristic.uuid).is_none()) {
            Some(descriptor) => match connection.read(descriptor.handle).await {
                Err(error) if connection.is_retired() => return Err(error),
                outcome => outcome.ok().and_then(|bytes| PresentationFormat::parse(&bytes).ok()),
            },
            None => None,
        };
        Ok(Self::Gatt(characteristic.uuid, format))
    }

    /// Returns what the bytes mean, if they fit and say anything.
    pub fn decode(&self, value: &[u8]) -> Option<Decoded> {
        let decoded = match self {
            Self::Profile(fields) => Decoded::from_fields(fields, value),
            Self::Gatt(uuid, format) => gatt::decode(*uuid, value, format.as_ref()),
        };
        decoded.ok().filter(|decoded| !decoded.is_empty())
    }
}

pub fn of_advertisement(advertisement: &Advertisement) -> Option<Decoded> {
    let heard = Sensor::default().decode(advertisement, SystemTime::now())?;
    heard.outcome.ok().filter(|decoded| !decoded.is_empty())
}

pub fn of_descriptor(uuid: Uuid, value: &[u8]) -> Option<Decoded> {
    let meanings = match (short_uuid(uuid)?, value) {
        (0x2901, _) => fields! { "description": String::from_utf8_lossy(value).trim_end_matches('\0') },
        (0x2902, [bits, _]) => fields! { "notifying": bits & 1 != 0, "indicating": bits & 2 != 0 },
        (0x2904, _) => {
            let format = PresentationFormat::parse(value).ok()?;
            fields! { "exponent": value.get(1)?.cast_signed(), "unit": format.field().unit }
        }
        _ => return None,
    };
    let readings = meanings.into_iter().map(|(name, value)| Reading { name: name.into(), value, unit: None });
    Some(Decoded { readings: readings.collect(), events: Vec::new() })
}
