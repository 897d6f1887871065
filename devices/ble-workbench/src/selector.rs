//! How a caller names a peripheral.

use std::{fmt, str::FromStr};

use bmahs_ble_decode::Address;
use bmahs_protocol::fold;

use crate::problem::{Problem, Reason};

/// This is BLEA's selector: `id:ADDRESS`, `name:NAME`, or either without its prefix.
#[derive(Clone, Debug, PartialEq)]
pub enum PeripheralSelector {
    Address(Address),
    Name(String),
}

impl PeripheralSelector {
    /// Returns true if it selects this peripheral. A name must match exactly, but for case and outer spaces.
    pub(crate) fn matches(&self, address: Address, name: &str) -> bool {
        match self {
            Self::Address(wanted) => *wanted == address,
            Self::Name(wanted) => fold(wanted) == fold(name),
        }
    }
}

impl FromStr for PeripheralSelector {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (prefix, rest) = text.trim().split_once(':').unwrap_or_default();
        let empty = || Problem::config("The peripheral's address or name must not be empty.");
        match prefix.to_ascii_lowercase().as_str() {
            "id" => match rest.parse() {
                Ok(address) => Ok(Self::Address(address)),
                Err(error) => Err(Problem::new(Reason::DeviceUnavailable, format!("{error}.")).with("selector", text)),
            },
            "name" if rest.trim().is_empty() => Err(empty()),
            "name" => Ok(Self::Name(rest.into())),
            _ if text.trim().is_empty() => Err(empty()),
            // An address comes first, since anyone can advertise a name that spells another's address.
            _ => match text.parse() {
                Ok(address) => Ok(Self::Address(address)),
                Err(_) => Ok(Self::Name(text.into())),
            },
        }
    }
}

impl fmt::Display for PeripheralSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "id:{address}"),
            Self::Name(name) => write!(f, "name:{name}"),
        }
    }
}
