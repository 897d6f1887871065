//! How a caller names a peripheral.

use std::{fmt, str::FromStr};

use bmahs_ble_decode::Address;
use bmahs_protocol::fold;

use crate::problem::{Problem, Reason};

/// BLEA's selector: `id:ADDRESS`, `name:NAME`, or either without its prefix.
#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Address(Address),
    Name(String),
}

impl Wanted {
    /// Exactly, but for case and outer spaces.
    pub fn fits(&self, address: Address, name: &str) -> bool {
        match self {
            Self::Address(wanted) => *wanted == address,
            Self::Name(wanted) => fold(wanted) == fold(name),
        }
    }
}

impl FromStr for Wanted {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (prefix, rest) = text.trim().split_once(':').unwrap_or_default();
        match &*prefix.to_ascii_lowercase() {
            "id" => rest
                .parse()
                .map(Self::Address)
                .map_err(|error| Problem::new(Reason::DeviceUnavailable, format!("{error}.")).with("selector", text)),
            "name" if !rest.trim().is_empty() => Ok(Self::Name(rest.into())),
            _ if prefix.eq_ignore_ascii_case("name") || text.trim().is_empty() => {
                Err(Problem::config("The peripheral's address or name must not be empty."))
            }
            // Anyone can advertise a name that spells another's address.
            _ => Ok(text.parse().map_or_else(|_| Self::Name(text.into()), Self::Address)),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "id:{address}"),
            Self::Name(name) => write!(f, "name:{name}"),
        }
    }
}
