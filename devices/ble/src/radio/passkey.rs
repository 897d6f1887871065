//! The PIN for pairing, which never prints itself.

use std::{fmt, str::FromStr};

/// The six digits that a peripheral wants when it pairs.
#[derive(Clone, Copy, PartialEq)]
pub struct Passkey(u32);

impl Passkey {
    pub fn expose(self) -> u32 {
        self.0
    }
}

impl FromStr for Passkey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = Some(text.trim()).filter(|text| text.len() == 6 && text.bytes().all(|byte| byte.is_ascii_digit()));
        digits.and_then(|digits| digits.parse().ok()).map(Self).ok_or("a PIN is exactly six digits")
    }
}

impl fmt::Debug for Passkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Passkey")
    }
}
