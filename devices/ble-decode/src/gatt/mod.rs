//! Standard GATT services and characteristics, after the Bluetooth SIG's GATT Specification Supplement.

mod fitness;
mod general;
mod health;
mod layout;
mod presentation;

use std::{collections::HashMap, sync::LazyLock};

use uuid::Uuid;

use self::layout::{Layout, Part};
pub use self::presentation::PresentationFormat;
use crate::{DecodeError, Decoded, Field, parse_uuid, short_uuid};

/// This descriptor names a value.
pub const USER_DESCRIPTION: Uuid = super::uuid16(0x2901);
/// This descriptor holds a [`PresentationFormat`].
pub const PRESENTATION_FORMAT: Uuid = super::uuid16(0x2904);

/// This is a standard service that has readings.
#[derive(Debug)]
pub struct Service {
    pub uuid: u16,
    /// This is the device type word for a peripheral that offers it. A service that anything may offer, such as
    /// battery, has none.
    pub kind: Option<&'static str>,
    /// These of its characteristics can be decoded. A peripheral need not have them all.
    pub characteristics: &'static [u16],
}

/// This is a standard characteristic that can be decoded.
#[derive(Debug)]
pub struct Characteristic {
    pub uuid: u16,
    layout: Layout,
}

/// Decodes a value by its standard layout, or else by its Presentation Format as one reading named `value`.
pub fn decode(uuid: Uuid, value: &[u8], format: Option<&PresentationFormat>) -> Result<Decoded, DecodeError> {
    match (characteristic(uuid), format) {
        (Some(known), _) => known.layout.decode(value),
        (None, Some(format)) => Ok(Decoded { readings: vec![format.reading(value)?], events: Vec::new() }),
        (None, None) => Err(DecodeError::Unknown),
    }
}

pub fn service(uuid: Uuid) -> Option<&'static Service> {
    let short = short_uuid(uuid)?;
    SERVICES.iter().find(|service| service.uuid == short)
}

pub fn characteristics() -> impl Iterator<Item = &'static Characteristic> {
    [general::ALL, health::ALL, fitness::ALL].into_iter().flatten()
}

pub fn characteristic(uuid: Uuid) -> Option<&'static Characteristic> {
    let short = short_uuid(uuid)?;
    characteristics().find(|characteristic| characteristic.uuid == short)
}

/// Returns the name of a standard or well-known service, characteristic or descriptor.
pub fn name(uuid: Uuid) -> Option<&'static str> {
    static NAMES: LazyLock<HashMap<Uuid, &str>> = LazyLock::new(|| {
        let rows = include_str!("names.tsv").lines().filter_map(|line| line.split_once('\t'));
        rows.filter_map(|(uuid, name)| Some((parse_uuid(uuid)?, name))).collect()
    });
    NAMES.get(&uuid).copied()
}

impl Characteristic {
    /// Returns the name and unit of every reading that it can yield. Where the device picks the unit, this gives the
    /// first that the standard lists.
    pub fn readings(&'static self) -> Vec<(&'static str, Option<&'static str>)> {
        self.layout.readings()
    }

    /// Returns a short name in snake case, such as `heart_rate`.
    pub fn label(&self) -> &str {
        match &self.layout {
            Layout::Single(field) => &field.name,
            Layout::Parts(label, _) => label,
        }
    }
}

const fn single(uuid: u16, field: Field) -> Characteristic {
    Characteristic { uuid, layout: Layout::Single(field) }
}

const fn compound(uuid: u16, label: &'static str, parts: &'static [Part]) -> Characteristic {
    Characteristic { uuid, layout: Layout::Parts(label, parts) }
}

/// Those that say most about what a device is come first.
pub(super) const SERVICES: &[Service] = &[
    Service { uuid: 0x1808, kind: Some("glucose_meter"), characteristics: &[0x2a18] },
    Service { uuid: 0x1810, kind: Some("blood_pressure_monitor"), characteristics: &[0x2a35, 0x2a36] },
    Service { uuid: 0x1822, kind: Some("pulse_oximeter"), characteristics: &[0x2a5e, 0x2a5f] },
    Service { uuid: 0x181d, kind: Some("scale"), characteristics: &[0x2a9d] },
    Service { uuid: 0x181b, kind: Some("scale"), characteristics: &[0x2a9c] },
    Service { uuid: 0x1818, kind: Some("cycling_sensor"), characteristics: &[0x2a63, 0x2a5d] },
    Service { uuid: 0x1816, kind: Some("cycling_sensor"), characteristics: &[0x2a5b, 0x2a5d] },
    Service { uuid: 0x180d, kind: Some("heart_rate_monitor"), characteristics: &[0x2a37, 0x2a38] },
    Service { uuid: 0x1814, kind: Some("running_sensor"), characteristics: &[0x2a53, 0x2a5d] },
    Service { uuid: 0x1809, kind: Some("thermometer"), characteristics: &[0x2a1c, 0x2a1d, 0x2a1e, 0x2a21] },
    Service { uuid: 0x181a, kind: Some("environment_sensor"), characteristics: ENVIRONMENT },
    Service { uuid: 0x180f, kind: None, characteristics: &[0x2a19, 0x2bed] },
    Service {
        uuid: 0x180a,
        kind: None,
        characteristics: &[0x2a29, 0x2a24, 0x2a25, 0x2a26, 0x2a27, 0x2a28, 0x2a23, 0x2a50],
    },
];

const ENVIRONMENT: &[u16] = &[
    0x2a6e, 0x2a6f, 0x2a6d, 0x2a2c, 0x2a6c, 0x2a70, 0x2a71, 0x2a72, 0x2a73, 0x2a74, 0x2a75, 0x2a76, 0x2a77, 0x2a78,
    0x2a79, 0x2a7a, 0x2a7b, 0x2aa0, 0x2aa1, 0x2aa3, 0x2afb, 0x2b0d, 0x2b8c, 0x2bcf, 0x2bd0, 0x2bd1, 0x2bd2, 0x2bd3,
    0x2bd4, 0x2bd5, 0x2bd6, 0x2bd7, 0x2bd8, 0x2bd9, 0x2be4, 0x2be7, 0x2c1b, 0x2c1c,
];
