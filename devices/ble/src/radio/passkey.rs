//! The PIN for pairing, which never prints itself.

use std::{fmt, str::FromStr};

/// A passkey is the six digits that a peripheral wants when it pairs.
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
        let digits = text.trim();
        let is_six_digits = digits.len() == 6 && digits.bytes().all(|byte| byte.is_ascii_digit());
        match digits.parse() {
            Ok(number) if is_six_digits => Ok(Self(number)),
            _ => Err("a PIN is exactly six digits"),
        }
    }
}

impl fmt::Debug for Passkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Passkey")
    }
}
