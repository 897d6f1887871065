//! A setting that must never be printed.

use std::fmt;

use bmahs_gateway::config::Setting;

/// A bearer token, which cannot print itself.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn new(token: String) -> Self {
        Self(token)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl Setting for Secret {
    const IS_SECRET: bool = true;

    fn from_text(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let fits_a_header = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        if fits_a_header { Ok(Self(text.into())) } else { Err("expected a token of printable ASCII".into()) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}
