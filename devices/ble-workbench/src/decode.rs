//! Decodes values by a profile, by the standard or by the peripheral's own descriptors.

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

const USER_DESCRIPTION_ID: u16 = 0x2901;
const CLIENT_CONFIGURATION_ID: u16 = 0x2902;
const PRESENTATION_FORMAT_ID: u16 = 0x2904;

/// A decoder turns the values of one characteristic into readings.
pub(crate) enum Decoder {
    Profile(Vec<Field>),
    Gatt(Uuid, Option<PresentationFormat>),
}

impl Decoder {
    /// Finds the decoder of a characteristic. That costs a request only if neither a profile nor the standard has one.
    pub async fn find(
        connection: &mut Connection,
        characteristic: &Characteristic,
        profile: Option<&Profile>,
    ) -> Result<Self, Error> {
        if let Some(profile) = profile {
            for source in &profile.sources {
                if connection.table().find(&source.characteristic) == Ok(characteristic) {
                    return Ok(Self::Profile(source.fields.clone()));
                }
            }
        }
        let mut format = None;
        if gatt::characteristic(characteristic.uuid).is_none()
            && let Some(descriptor) = characteristic.descriptor(PRESENTATION_FORMAT)
        {
            match connection.read(descriptor.handle).await {
                Ok(bytes) => format = PresentationFormat::parse(&bytes).ok(),
                Err(error) if connection.is_retired() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(Self::Gatt(characteristic.uuid, format))
    }

    /// Returns the readings in a value, if it fits the layout and has any.
    pub fn decode(&self, value: &[u8]) -> Option<Decoded> {
        let decoded = match self {
            Self::Profile(fields) => Decoded::from_fields(fields, value),
            Self::Gatt(uuid, format) => gatt::decode(*uuid, value, format.as_ref()),
        };
        decoded.ok().filter(|decoded| !decoded.is_empty())
    }
}

/// Returns the readings in an advertisement, if it is in a known format and needs no key.
pub fn advertisement(advertisement: &Advertisement) -> Option<Decoded> {
    let heard = Sensor::default().decode(advertisement, SystemTime::now())?;
    heard.outcome.ok().filter(|decoded| !decoded.is_empty())
}

/// Returns the readings in the value of a standard descriptor.
pub fn descriptor(uuid: Uuid, value: &[u8]) -> Option<Decoded> {
    let values = match (short_uuid(uuid)?, value) {
        (USER_DESCRIPTION_ID, _) => fields! { "description": String::from_utf8_lossy(value).trim_end_matches('\0') },
        (CLIENT_CONFIGURATION_ID, [bits, _]) => fields! { "notifying": bits & 1 != 0, "indicating": bits & 2 != 0 },
        (PRESENTATION_FORMAT_ID, _) => {
            let format = PresentationFormat::parse(value).ok()?;
            fields! { "exponent": value.get(1)?.cast_signed(), "unit": format.field().unit }
        }
        _ => return None,
    };
    let readings = values.into_iter().map(|(name, value)| Reading { name: name.into(), value, unit: None });
    Some(Decoded { readings: readings.collect(), events: Vec::new() })
}
