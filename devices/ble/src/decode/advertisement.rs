//! What a peripheral broadcasts, and the addresses and UUIDs in it.

use std::collections::BTreeMap;

use uuid::Uuid;

/// What a peripheral advertises, split into fields.
///
/// The data may be one packet's, or all that the operating system has merged: a [`Sensor`](super::Sensor) works out
/// which entries are stale. Give the last name heard either way, since it often comes in a packet of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Advertisement {
    /// Most significant byte first, as it is written. macOS does not tell it.
    pub address: Option<[u8; 6]>,
    pub local_name: Option<String>,
    pub service_uuids: Vec<Uuid>,
    /// The bytes after the UUID.
    pub service_data: BTreeMap<Uuid, Vec<u8>>,
    /// The bytes after the company id.
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
}

/// The full form of a 16-bit UUID.
pub const fn uuid16(short: u16) -> Uuid {
    Uuid::from_u128(BASE | (short as u128) << 96)
}

/// The 16-bit form of a UUID, if it has one.
pub fn short_uuid(uuid: Uuid) -> Option<u16> {
    let short = (uuid.as_u128() >> 96) as u16;
    (uuid16(short) == uuid).then_some(short)
}

/// Reads a whole UUID, or 4 or 8 hex digits with or without `0x`.
pub fn parse_uuid(text: &str) -> Option<Uuid> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("0x").unwrap_or(&text);
    match digits.len() {
        4 | 8 => {
            Some(Uuid::from_u128(BASE | hex::decode(digits).ok()?.iter().fold(0, |n, &b| n << 8 | u128::from(b)) << 96))
        }
        _ => Uuid::parse_str(&text).ok(),
    }
}

/// Reads six hex bytes, with or without `:` or `-` between them.
pub fn parse_address(text: &str) -> Option<[u8; 6]> {
    hex::FromHex::from_hex(text.trim().replace([':', '-'], "")).ok()
}

impl Advertisement {
    pub(super) fn name(&self) -> &str {
        // Some firmware pads its name with zero bytes.
        self.local_name.as_deref().unwrap_or_default().trim_end_matches('\0')
    }
}

const BASE: u128 = 0x0000_0000_0000_1000_8000_0080_5f9b_34fb;
