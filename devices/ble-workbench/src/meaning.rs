//! What a value means, where a profile, the standard or the peripheral's own descriptors say.

use std::time::SystemTime;

use bmahs_ble::{
    central::Connection,
    radio::{Characteristic, Error},
};
use bmahs_ble_decode::{
    Advertisement, Decoded, Field, Sensor,
    gatt::{self, PRESENTATION_FORMAT, PresentationFormat},
    profile::Profile,
    short_uuid,
};
use bmahs_protocol::{Fields, fields};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};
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

    /// The key `decoded`, which goes beside the bytes.
    pub fn of(&self, value: &[u8]) -> Option<(String, Value)> {
        Some(("decoded".into(), json!(self.decode(value)?)))
    }

    /// The value of that key.
    pub fn decode(&self, value: &[u8]) -> Option<impl Serialize + use<>> {
        let decoded = match self {
            Self::Profile(fields) => Decoded::from_fields(fields, value),
            Self::Gatt(uuid, format) => gatt::decode(*uuid, value, format.as_ref()),
        };
        decoded.ok().filter(|decoded| !decoded.is_empty()).map(Shown)
    }
}

pub fn of_advertisement(advertisement: &Advertisement) -> Option<(String, Value)> {
    show(Sensor::default().decode(advertisement, SystemTime::now())?.outcome.ok()?)
}

pub fn of_descriptor(uuid: Uuid, value: &[u8]) -> Option<(String, Value)> {
    let meanings = match (short_uuid(uuid)?, value) {
        (0x2901, _) => fields! { "description": String::from_utf8_lossy(value).trim_end_matches('\0') },
        (0x2902, [bits, _]) => fields! { "notifying": bits & 1 != 0, "indicating": bits & 2 != 0 },
        (0x2904, _) => {
            let format = PresentationFormat::parse(value).ok()?;
            fields! { "exponent": value.get(1)?.cast_signed(), "unit": format.field().unit }
        }
        _ => return None,
    };
    Some(("decoded".into(), meanings.into_iter().map(|(name, value)| (name, json!({ "value": value }))).collect()))
}

fn show(decoded: Decoded) -> Option<(String, Value)> {
    (!decoded.is_empty()).then(|| ("decoded".into(), json!(Shown(decoded))))
}

/// Each name, with its `value` and any `unit`.
struct Shown(Decoded);

impl Serialize for Shown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Measure<'a> {
            value: &'a Value,
            #[serde(skip_serializing_if = "Option::is_none")]
            unit: Option<&'a str>,
        }
        let mut all = serializer.serialize_map(None)?;
        for reading in &self.0.readings {
            all.serialize_entry(&reading.name, &Measure { value: &reading.value, unit: reading.unit.as_deref() })?;
        }
        for event in &self.0.events {
            let shown: Fields = fields! { "value": event.event }.into_iter().chain(event.details.clone()).collect();
            all.serialize_entry(&event.name, &shown)?;
        }
        all.end()
    }
}
