//! How the ids of Bluetooth devices are spelled, for the gateway's policy and audit trail.
//!
//! This is no part of the feature `ble`. A bridge publishes peripherals to the LAN under the same ids, and the
//! operator's rules about them must hold in a gateway that has no radio.

use bmahs_gateway::PeripheralIds;

/// The id of the device that stands for the adapter.
pub const ADAPTER: &str = "ble";
/// The id of a peripheral is this, and then its address.
const PERIPHERAL_PREFIX: &str = "ble-";
const MAC_DIGITS: usize = 12;
/// On macOS an address is a UUID.
const UUID_DIGITS: usize = 32;
/// The adapter and profiles take raw bytes in these arguments.
const PAYLOAD_ARGUMENTS: [&str; 7] = ["hex", "base64", "text", "data", "bytes", "payload", "value"];

#[derive(Debug)]
pub struct BleIds;

impl PeripheralIds for BleIds {
    fn is_adapter(&self, id: &str) -> bool {
        id == ADAPTER
    }

    fn is_peripheral(&self, id: &str) -> bool {
        id.starts_with(PERIPHERAL_PREFIX)
    }

    fn id_for(&self, text: &str) -> Option<String> {
        let text = text.to_ascii_lowercase();
        let address = text.strip_prefix(PERIPHERAL_PREFIX).unwrap_or(&text);
        let digits = address.replace([':', '-'], "");
        if matches!(digits.len(), MAC_DIGITS | UUID_DIGITS) && is_hex(&digits) {
            Some(format!("{PERIPHERAL_PREFIX}{digits}"))
        } else {
            None
        }
    }

    /// Only six groups are sure to be an address. A device on the LAN may have bare digits or a UUID as its id.
    fn is_unmistakable(&self, address: &str) -> bool {
        address.split([':', '-']).count() == 6
    }

    fn address_spellings(&self, id: &str) -> Vec<String> {
        let Some(digits) = id.strip_prefix(PERIPHERAL_PREFIX) else { return Vec::new() };
        if !is_hex(digits) {
            return Vec::new();
        }
        match digits.len() {
            MAC_DIGITS => {
                let pairs = [0, 2, 4, 6, 8, 10].map(|start| &digits[start..start + 2]);
                vec![pairs.join(":"), pairs.join("-"), digits.to_owned()]
            }
            UUID_DIGITS => {
                let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
                vec![groups.join("-"), digits.to_owned()]
            }
            _ => Vec::new(),
        }
    }

    fn is_payload(&self, argument: &str) -> bool {
        PAYLOAD_ARGUMENTS.contains(&argument)
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
