//! One peripheral's advertisements over time.

use std::{borrow::Cow, collections::HashSet, fmt, str::FromStr, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    Advertisement, DecodeError, Decoded, Memory,
    advert::{self, Frame, Role},
    memory::Freshness,
};

/// What an advertisement says about its sender. Cheap for strangers: it allocates nothing for them.
pub fn recognise(advertisement: &Advertisement) -> Option<Identity> {
    advert::frames(advertisement).min_by_key(|frame| frame.role).map(|frame| frame.identity)
}

/// Decodes the advertisements of one peripheral.
#[derive(Clone, Debug, Default)]
pub struct Sensor {
    key: Option<Key>,
    memory: Memory,
    /// Fingerprints of the frames in the last advertisement, and of the one that was decoded.
    listed: HashSet<u32>,
    chosen: Option<u32>,
}

/// One advertisement of a known format.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub identity: Identity,
    /// May be empty: some packets only say that the sensor is there. A repeated packet has no events, and if it is
    /// encrypted it soon has no readings either, so that a recording cannot make old values look fresh.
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
        Self { key, memory, ..Self::default() }
    }

    /// To be saved along with the readings.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// `None` if the advertisement is of no known format. `now` is wall-clock time, since memory outlives the process.
    pub fn decode(&mut self, advertisement: &Advertisement, now: SystemTime) -> Option<Heard> {
        let advertisement = &*advert::complete(advertisement, &mut self.memory.label);
        let mut frames: Vec<Frame> = advert::frames(advertisement).collect();
        let role = frames.iter().map(|frame| frame.role).min()?;
        let sealed = self.key.is_some() && frames.iter().any(|frame| frame.identity.encrypted);
        frames.retain(|frame| frame.role == role && (frame.identity.encrypted || !sealed));

        let known = self.memory.identity.clone();
        // Sensors also send packets that bear no data, and beacons for their makers' apps.
        if let Some(identity) = known.as_ref().filter(|_| role > self.memory.role) {
            let identity = Identity { encrypted: false, ..identity.clone() };
            return Some(Heard { identity, outcome: Ok(Decoded::default()) });
        }
        let Some(frame) = self.choose(&frames) else {
            return Some(Heard { identity: frames.swap_remove(0).identity, outcome: Ok(Decoded::default()) });
        };
        let outcome = self.open(frame, advertisement, now);
        let mut identity = frame.identity.clone();
        if identity.kind == advert::SENSOR {
            identity.kind = advert::kind_of(outcome.as_ref().ok(), known.as_ref().map(|known| &*known.kind)).into();
        }
        if outcome.is_ok() {
            (self.memory.identity, self.memory.role) = (Some(identity.clone()), role);
        }
        Some(Heard { identity, outcome })
    }

    /// The frame that was sent last. Operating systems go on listing every entry that they have ever heard, and some
    /// sensors put their temperature in the company id, so there may be hundreds; `None` if it cannot be told.
    fn choose<'f, 'a>(&mut self, frames: &'f [Frame<'a>]) -> Option<&'f Frame<'a>> {
        let before = std::mem::replace(&mut self.listed, frames.iter().map(Frame::fingerprint).collect());
        let mut fresh = frames.iter().filter(|frame| !before.contains(&frame.fingerprint()));
        let frame = match (frames, fresh.next()) {
            ([only], _) => Some(only),
            (_, Some(first)) => fresh.all(|other| other.identity.format != first.identity.format).then_some(first),
            (_, None) => frames.iter().find(|frame| Some(frame.fingerprint()) == self.chosen),
        };
        self.chosen = frame.map(Frame::fingerprint);
        frame
    }

    fn open(&mut self, frame: &Frame, advertisement: &Advertisement, now: SystemTime) -> Result<Decoded, DecodeError> {
        let key = match (&self.key, frame.identity.encrypted) {
            _ if frame.role == Role::Idle => return Ok(Decoded::default()),
            (Some(_), false) => return Err(DecodeError::Plaintext),
            (None, true) => return Err(DecodeError::NeedsKey),
            (key, _) => key.as_ref().map_or(&[][..], |key| &key.0),
        };
        let mut packet = frame.decode(advertisement, key)?;
        let freshness = match packet.counter {
            Some(counter) => self.memory.admit(counter, now),
            None => self.memory.note(packet.sequence, &packet.decoded.events, now),
        };
        match freshness {
            Freshness::Replayed => return Err(DecodeError::Replayed),
            Freshness::Stale => return Ok(Decoded::default()),
            Freshness::Repeat => packet.decoded.events.clear(),
            Freshness::New => {}
        }
        Ok(packet.decoded)
    }
}

impl Key {
    /// For a profile's script, which may need it for a handshake.
    pub(crate) fn expose(&self) -> &[u8] {
        &self.0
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
