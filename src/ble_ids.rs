//! How the ids of Bluetooth devices are spelled. Nothing else in the gateway takes one apart.
//!
//! This is no part of the feature `ble`. A bridge publishes peripherals to the LAN under the same ids, and the
//! operator's rules about them must hold in a gateway that has no radio.

/// The id of the device that stands for the adapter.
pub const ADAPTER: &str = "ble";
/// The id of a peripheral is this, and then its address.
const PERIPHERAL: &str = "ble-";

/// Returns true for the id of a Bluetooth peripheral, be it in this gateway or published by a bridge.
pub fn is_peripheral(id: &str) -> bool {
    id.starts_with(PERIPHERAL)
}

/// Returns the id of the Bluetooth peripheral whose address, or whose id, this is. On macOS an address is a UUID.
pub fn peripheral_id(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    let digits = text.strip_prefix(PERIPHERAL).unwrap_or(&text).replace([':', '-'], "");
    let is_address = matches!(digits.len(), 12 | 32) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_address.then(|| format!("{PERIPHERAL}{digits}"))
}

/// Returns the usual ways to write the address of the peripheral with this id, and none for any other device.
pub fn address_spellings(id: &str) -> Vec<String> {
    let Some(digits) = id.strip_prefix(PERIPHERAL) else { return Vec::new() };
    if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Vec::new();
    }
    match digits.len() {
        12 => {
            let pairs = [0, 2, 4, 6, 8, 10].map(|at| &digits[at..at + 2]);
            vec![pairs.join(":"), pairs.join("-"), digits.to_owned()]
        }
        32 => vec![[0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"), digits.to_owned()],
        _ => Vec::new(),
    }
}
