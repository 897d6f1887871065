//! The ids of devices.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use serde::Serialize;

use crate::Malformed;

/// A device's stable id.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct DeviceId(Arc<str>);

impl DeviceId {
    const CONFORMING_LEN: usize = 63;

    /// Accepts more than the specification allows, as real devices use underscores, dots and other scripts.
    pub fn parse(text: &str) -> Result<Self, Malformed> {
        if text.is_empty() || text.len() > 255 || text.trim() != text || text.contains(char::is_control) {
            return Err(Malformed::new("the id must be 1 to 255 bytes with no control character or outer space"));
        }
        Ok(Self(text.into()))
    }

    /// Derives a conforming id. Text that already conforms is kept as it is.
    pub fn from_name(name: &str) -> Self {
        let unchanged = Self(name.into());
        if unchanged.conforms() {
            return unchanged;
        }
        let dashed = name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let id = dashed.trim_matches('-');
        if id.is_empty() {
            return Self("bmahs-device".into());
        }
        if id.len() <= Self::CONFORMING_LEN {
            return Self(id.into());
        }
        let suffix = format!("-{:08x}", fnv1a(name));
        let prefix = &id[..Self::CONFORMING_LEN - suffix.len()];
        Self(format!("{prefix}{suffix}").into())
    }

    /// Returns true if this is at most 63 ASCII letters, digits and dashes, as the specification asks.
    pub fn conforms(&self) -> bool {
        (1..=Self::CONFORMING_LEN).contains(&self.len()) && self.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    }
}

impl Deref for DeviceId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for DeviceId {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Hashes with FNV-1a. The standard hasher may change between builds, and an id must not.
fn fnv1a(text: &str) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    for byte in text.bytes() {
        hash = (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    }
    hash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_conforming_ids() {
        assert_eq!(&*DeviceId::from_name(" Attic Fan #2"), "attic-fan--2");
        assert_eq!(&*DeviceId::from_name("客厅灯"), "bmahs-device");
        let a = DeviceId::from_name(&"x".repeat(70));
        let b = DeviceId::from_name(&"x".repeat(71));
        assert!(a.conforms() && b.conforms());
        assert_ne!(a, b);
    }

    #[test]
    fn ids_with_control_characters_are_refused() {
        for bad in ["", "a\nb", "\u{1b}[2J", " a", &"x".repeat(256)] {
            assert!(DeviceId::parse(bad).is_err(), "{bad:?}");
        }
    }
}
