//! A sensor's encryption key, which never prints itself.

use std::{fmt, str::FromStr};

use serde::Deserialize;
use sha2::{Digest, Sha256};

/// A key is read from hex. It cannot be printed or serialised.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key is 32 hex digits, or 24 for older Xiaomi devices, or 16 for a Snooz or an LD2410")]
pub struct KeyError;

impl Key {
    /// Returns the bytes, for decrypting or for the handshake of a profile's script.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Returns a number that tells one key from another, and is too short to help in finding either.
    pub(crate) fn fingerprint(&self) -> u32 {
        let digest = Sha256::new().chain_update("bmahs key fingerprint").chain_update(&self.0).finalize();
        u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        match hex::decode(text.trim()) {
            Ok(bytes) if matches!(bytes.len(), 8 | 12 | 16) => Ok(Self(bytes)),
            _ => Err(KeyError),
        }
    }
}

impl TryFrom<String> for Key {
    type Error = KeyError;

    fn try_from(text: String) -> Result<Self, KeyError> {
        text.parse()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
