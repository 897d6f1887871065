//! The advertisement formats.

use super::{Advertisement, DecodeError, Decoded, Field, Identity, Type::*};

pub fn identify(advertisement: &Advertisement) -> Option<Identity> {
    advertisement.service(0x181a).filter(|data| data.len() == 13)?;
    Some(Identity {
        format: "atc1441".into(),
        model: "ATC thermometer".into(),
        kind: "thermometer".into(),
        sleepy: false,
        encrypted: false,
    })
}

pub fn decode(advertisement: &Advertisement) -> Result<Decoded, DecodeError> {
    Decoded::from_fields(ATC1441, advertisement.service(0x181a).ok_or(DecodeError::Unknown)?)
}

const ATC1441: &[Field] = &[
    Field::new("temperature", 6, I16, "°C").big().scale(0.1),
    Field::new("humidity", 8, U8, "%"),
    Field::new("battery", 9, U8, "%"),
    Field::new("voltage", 10, U16, "V").big().scale(0.001),
    Field::new("packet_id", 12, U8, ""),
];
