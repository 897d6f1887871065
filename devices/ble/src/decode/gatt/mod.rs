//! Standard GATT services and characteristics.

use uuid::Uuid;

use super::{DecodeError, Decoded, Field, Type::*, short_uuid};

/// The descriptor that holds a [`PresentationFormat`].
pub const PRESENTATION_FORMAT: Uuid = super::uuid16(0x2904);

/// A standard service that has readings.
#[derive(Debug)]
pub struct Service {
    pub uuid: u16,
    /// The device type word for a peripheral that offers it; `None` for those that anything may offer, such as battery.
    pub kind: Option<&'static str>,
    /// Those of its characteristics that can be decoded. A peripheral need not have them all.
    pub characteristics: &'static [u16],
}

/// A standard characteristic that can be decoded.
#[derive(Debug)]
pub struct Characteristic {
    pub uuid: u16,
    layout: &'static [Field],
}

/// The contents of descriptor 0x2904: how to read a characteristic that is otherwise unknown.
#[derive(Clone, Debug, PartialEq)]
pub struct PresentationFormat {
    field: Field,
}

/// Decodes a value by its standard layout, or else by its Presentation Format as one reading named `value`.
pub fn decode(uuid: Uuid, value: &[u8], format: Option<&PresentationFormat>) -> Result<Decoded, DecodeError> {
    match (characteristic(uuid), format) {
        (Some(known), _) => Decoded::from_fields(known.layout, value),
        (None, Some(format)) => Decoded::from_fields(std::slice::from_ref(&format.field), value),
        (None, None) => Err(DecodeError::Unknown),
    }
}

pub fn services() -> &'static [Service] {
    &[
        Service { uuid: 0x180f, kind: None, characteristics: &[0x2a19] },
        Service { uuid: 0x181a, kind: Some("environment_sensor"), characteristics: &[0x2a6e] },
    ]
}

pub fn service(uuid: Uuid) -> Option<&'static Service> {
    let short = short_uuid(uuid)?;
    services().iter().find(|service| service.uuid == short)
}

pub fn characteristic(uuid: Uuid) -> Option<&'static Characteristic> {
    let short = short_uuid(uuid)?;
    CHARACTERISTICS.iter().find(|characteristic| characteristic.uuid == short)
}

/// The standard name of a service, characteristic or descriptor.
pub fn name(uuid: Uuid) -> Option<&'static str> {
    match short_uuid(uuid)? {
        0x180f => Some("Battery"),
        0x181a => Some("Environmental Sensing"),
        0x2a19 => Some("Battery Level"),
        0x2a6e => Some("Temperature"),
        _ => None,
    }
}

impl Characteristic {
    /// The name and unit of every reading that it can yield. Where the device picks the unit, this is the metric one.
    pub fn readings(&self) -> Vec<(&'static str, Option<&'static str>)> {
        self.layout.iter().map(|field| (&*field.name, field.unit.as_deref())).collect()
    }
}

impl PresentationFormat {
    pub fn parse(descriptor: &[u8]) -> Result<Self, DecodeError> {
        let &[format, exponent, _, _, _, _, _, ..] = descriptor else { return Err(DecodeError::Truncated) };
        let kind = match format {
            0x04 => U8,
            0x06 => U16,
            0x0e => I16,
            _ => return Err(DecodeError::Unknown),
        };
        Ok(Self { field: Field::new("value", 0, kind, "").scale(10f64.powi((exponent as i8).into())) })
    }

    /// The layout that it describes, which can also encode a value to write.
    pub fn field(&self) -> &Field {
        &self.field
    }
}

const CHARACTERISTICS: &[Characteristic] = &[
    Characteristic { uuid: 0x2a19, layout: &[Field::new("battery", 0, U8, "%").within(0.0, 100.0)] },
    Characteristic {
        uuid: 0x2a6e, layout: &[Field::new("temperature", 0, I16, "°C").scale(0.01).unavailable(0x8000)]
    },
];
