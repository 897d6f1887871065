use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// An address identifies a peripheral to this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Address {
    /// The bytes are in the order in which they are written, with the most significant first.
    Mac([u8; 6]),
    /// macOS hides addresses behind an id of its own.
    Platform(Uuid),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a Bluetooth address such as A4:C1:38:0A:1B:2C, or a device id such as ble-a4c1380a1b2c")]
pub struct AddressError(String);

impl Address {
    /// Returns the BMAHS id of the peripheral.
    pub fn device_id(&self) -> String {
        match self {
            Self::Mac(bytes) => format!("ble-{}", hex::encode(bytes)),
            Self::Platform(id) => format!("ble-{}", id.simple()),
        }
    }

    /// Returns the address of the peripheral with exactly this id. A device on the LAN may have bare digits as its id.
    pub fn from_device_id(id: &str) -> Option<Self> {
        let address: Self = id.parse().ok()?;
        if address.device_id() == id { Some(address) } else { None }
    }

    /// Returns true if, as a random address, this would be replaced every few minutes. Only the static kind, which has
    /// both top bits set, is not.
    pub fn is_private_if_random(&self) -> bool {
        self.mac().is_some_and(|mac| mac[0] >> 6 != 0b11)
    }

    pub fn mac(&self) -> Option<[u8; 6]> {
        match self {
            Self::Mac(bytes) => Some(*bytes),
            Self::Platform(_) => None,
        }
    }
}

/// This takes an address, a platform id or a device id, in either case and with any usual separators.
impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("ble-").unwrap_or(&lower).replace([':', '-'], "");
        let bytes = hex::decode(digits).unwrap_or_default();
        if let Ok(mac) = bytes.as_slice().try_into() {
            return Ok(Self::Mac(mac));
        }
        Uuid::from_slice(&bytes).map(Self::Platform).map_err(|_| AddressError(text.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(bytes) => f.write_str(&bytes.map(|byte| format!("{byte:02X}")).join(":")),
            Self::Platform(id) => write!(f, "{id:X}"),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_names_the_same_peripheral() {
        for text in ["A4:C1:38:0A:1B:2C", " a4-c1-38-0a-1b-2c\r\n", "a4c1380a1b2c", "BLE-A4C1380A1B2C"] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), "A4:C1:38:0A:1B:2C");
            assert_eq!(address.device_id(), "ble-a4c1380a1b2c");
        }
        let platform: Address = "6F1B0C52-7D0A-4E0B-9F57-3C1D2E4F5A6B".parse().unwrap();
        assert_eq!(platform.device_id().parse(), Ok(platform));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "ble", "A4:C1:38:0A:1B", "A4:C1:38:0A:1B:2G", "ble-a4c1380a1b2c-via-pi", "Kitchen"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
