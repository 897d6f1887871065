//! What an advertisement says of its sender.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// What kind of thing sent an advertisement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Such as `bthome_v2`.
    pub format: Cow<'static, str>,
    /// Such as `Xiaomi LYWSD03MMC`.
    pub model: Cow<'static, str>,
    /// A device type word: `thermometer`, `air_sensor`, `contact_sensor`, `button`, `beacon`, ... or just `sensor`,
    /// which a later packet may improve on.
    pub kind: Cow<'static, str>,
    /// It speaks only when something happens, so silence does not mean that it has gone.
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
