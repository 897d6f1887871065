//! How people write UUIDs and name characteristics.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{parse_uuid, short_uuid};

/// How a person names a characteristic: `UUID`, `SERVICE/UUID`, and `#2` after either for the second of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector {
    pub service: Option<Uuid>,
    pub uuid: Uuid,
    /// Counted from 1, in the table's order.
    pub instance: Option<usize>,
}

/// Four digits for a standard UUID, and the whole of any other.
pub fn brief_uuid(uuid: Uuid) -> String {
    short_uuid(uuid).map_or_else(|| uuid.to_string(), |short| format!("{short:04x}"))
}

/// [`parse_uuid`], with a message for whoever typed it.
pub fn read_uuid(text: &str) -> Result<Uuid, String> {
    parse_uuid(text).ok_or_else(|| format!("{text:?} is not a UUID: give 4, 8 or 32 hex digits"))
}

impl From<Uuid> for Selector {
    fn from(uuid: Uuid) -> Self {
        Self { service: None, uuid, instance: None }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (path, instance) = text.split_once('#').map_or((text, None), |(path, number)| (path, Some(number)));
        let (service, uuid) = path.split_once('/').map_or((None, path), |(service, uuid)| (Some(service), uuid));
        let count = |number: &str| {
            let instance = number.trim().parse().ok().filter(|instance| *instance > 0);
            instance.ok_or_else(|| format!("the number after # in {text:?} must be 1 or more"))
        };
        Ok(Self {
            service: service.map(read_uuid).transpose()?,
            uuid: read_uuid(uuid)?,
            instance: instance.map(count).transpose()?,
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(service) = self.service {
            write!(f, "{}/", brief_uuid(service))?;
        }
        f.write_str(&brief_uuid(self.uuid))?;
        self.instance.map_or(Ok(()), |instance| write!(f, "#{instance}"))
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}
