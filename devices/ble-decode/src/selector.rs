//! How people write UUIDs and name characteristics.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{parse_uuid, short_uuid};

/// A selector is how a person names a characteristic: `UUID` or `SERVICE/UUID`, with `#2` after either for the second
/// of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector {
    pub service: Option<Uuid>,
    pub uuid: Uuid,
    /// This says which of several is meant. It counts from 1, in the table's order.
    pub instance: Option<usize>,
}

/// Returns four digits for a standard UUID, and the whole of any other.
pub fn brief_uuid(uuid: Uuid) -> String {
    short_uuid(uuid).map_or_else(|| uuid.to_string(), |short| format!("{short:04x}"))
}

/// Does what [`parse_uuid`] does, and fails with a message for whoever typed the text.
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
        let path = text.split_once('#').map_or(text, |(path, _)| path);
        let mut selector = match path.split_once('/') {
            Some((service, uuid)) => {
                Self { service: Some(read_uuid(service)?), uuid: read_uuid(uuid)?, instance: None }
            }
            None => Self::from(read_uuid(path)?),
        };
        if let Some((_, number)) = text.split_once('#') {
            match number.trim().parse() {
                Ok(0) | Err(_) => return Err(format!("the number after # in {text:?} must be 1 or more")),
                Ok(instance) => selector.instance = Some(instance),
            }
        }
        Ok(selector)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(service) = self.service {
            write!(f, "{}/", brief_uuid(service))?;
        }
        f.write_str(&brief_uuid(self.uuid))?;
        if let Some(instance) = self.instance {
            write!(f, "#{instance}")?;
        }
        Ok(())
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
