//! What a peripheral broadcasts, and how people write its parts.

use std::collections::BTreeMap;

use uuid::Uuid;

/// An advertisement is what a peripheral broadcasts, split into fields.
///
/// The data may be one packet's, or all that the operating system has merged: a [`Sensor`](super::Sensor) works out
/// which entries are stale. Give the last name heard either way, since it often comes in a packet of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Advertisement {
    /// This is the sender's address, with the most significant byte first. macOS does not tell it.
    pub address: Option<[u8; 6]>,
    pub local_name: Option<String>,
    pub service_uuids: Vec<Uuid>,
    /// Each entry holds the bytes that follow its UUID.
    pub service_data: BTreeMap<Uuid, Vec<u8>>,
    /// Each entry holds the bytes that follow its company id.
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
}

/// Returns the full form of a 16-bit UUID.
pub const fn uuid16(short: u16) -> Uuid {
    Uuid::from_u128(BASE_UUID | ((short as u128) << 96))
}

/// Returns the 16-bit form of a UUID, if it has one.
pub fn short_uuid(uuid: Uuid) -> Option<u16> {
    let short = (uuid.as_u128() >> 96) as u16;
    (uuid16(short) == uuid).then_some(short)
}

/// Reads a whole UUID, or 4 or 8 hex digits with or without `0x`.
pub fn parse_uuid(text: &str) -> Option<Uuid> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("0x").unwrap_or(&text);
    if !matches!(digits.len(), 4 | 8) {
        return Uuid::parse_str(&text).ok();
    }
    let mut short = 0;
    for byte in hex::decode(digits).ok()? {
        short = (short << 8) | u128::from(byte);
    }
    Some(Uuid::from_u128(BASE_UUID | (short << 96)))
}

/// Reads `0x004c`, or a decimal number.
pub fn parse_company(text: &str) -> Result<u16, String> {
    let text = text.trim().to_ascii_lowercase();
    let id = match text.strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16),
        None => text.parse(),
    };
    id.map_err(|_| format!("{text:?} is not a company id such as 0x004c"))
}

/// Reads bytes of two hex digits each. White space, `0x` and any of `,:_-` may stand between bytes but not inside one,
/// so that `0x1 0x2` is never taken for `12`.
pub fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let text = text.to_ascii_lowercase().replace("0x", " ");
    let mut bytes = Vec::new();
    for group in text.split(|c: char| c.is_whitespace() || ",:_-".contains(c)) {
        bytes.extend(hex::decode(group).ok()?);
    }
    Some(bytes)
}

impl Advertisement {
    /// Returns the advertised name, which is empty if there is none.
    pub fn name(&self) -> &str {
        // Some firmware pads its name with zero bytes.
        self.local_name.as_deref().unwrap_or_default().trim_end_matches('\0')
    }
}

/// A short UUID stands for this one, with the short one in its top 32 bits.
const BASE_UUID: u128 = 0x0000_0000_0000_1000_8000_0080_5f9b_34fb;
