//! One peripheral's advertisements over time.

use std::{borrow::Cow, fmt, str::FromStr, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Advertisement, DecodeError, Decoded, advert};

/// What an advertisement says about its sender. Cheap for strangers: it allocates nothing and decrypts nothing.
pub fn recognise(advertisement: &Advertisement) -> Option<Identity> {
    advert::identify(advertisement)
}

/// Decodes the advertisements of one peripheral.
#[derive(Clone, Debug, Default)]
pub struct Sensor {
    key: Option<Key>,
    memory: Memory,
}

/// What a [`Sensor`] must keep across a restart to go on refusing replays. It holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    last: Option<SystemTime>,
}

/// One advertisement of a known format.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub identity: Identity,
    /// May be empty: some packets only say that the sensor is there. A repeated packet has readings but no events.
    pub outcome: Result<Decoded, DecodeError>,
}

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

/// A sensor's encryption key, read from hex. It cannot be printed or serialised.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key is 32 hex digits, or 24 for older Xiaomi devices")]
pub struct KeyError;

impl Sensor {
    pub fn new(key: Option<Key>) -> Self {
        Self::restore(key, Memory::default())
    }

    /// Carries on from a saved [`Sensor::memory`].
    pub fn restore(key: Option<Key>, memory: Memory) -> Self {
        Self { key, memory }
    }

    /// To be saved along with the readings.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// `None` if the advertisement is of no known format. `now` is wall-clock time, since memory outlives the process.
    pub fn decode(&mut self, advertisement: &Advertisement, now: SystemTime) -> Option<Heard> {
        let identity = recognise(advertisement)?;
        self.memory.last = Some(now);
        let outcome = if self.key.is_some() { Err(DecodeError::Plaintext) } else { advert::decode(advertisement) };
        Some(Heard { identity, outcome })
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        hex::decode(text.trim()).ok().filter(|bytes| matches!(bytes.len(), 12 | 16)).map(Self).ok_or(KeyError)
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
