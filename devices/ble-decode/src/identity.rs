//! What an advertisement says of its sender.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// An identity says what kind of thing sent an advertisement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// This names the format, such as `bthome_v2`.
    pub format: Cow<'static, str>,
    /// This names the product, such as `Xiaomi LYWSD03MMC`.
    pub model: Cow<'static, str>,
    /// This is a device type word, such as `thermometer`, `button` or `beacon`. A later packet may improve on a mere
    /// `sensor`.
    pub kind: Cow<'static, str>,
    /// It sends only when something happens, so silence does not mean that it has gone.
    pub sleepy: bool,
    /// This packet is encrypted.
    pub encrypted: bool,
}

impl Identity {
    /// Returns false for a beacon, which many products send on the side.
    pub fn is_sensor(&self) -> bool {
        self.kind != "beacon"
    }
}
