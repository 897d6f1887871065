//! One peripheral's advertisements over time.

use std::{collections::HashSet, fmt, str::FromStr, time::SystemTime};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::{
    Advertisement, DecodeError, Decoded, Identity, Memory,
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
    /// The operator's word on its address, for a system that hides addresses.
    address: Option<[u8; 6]>,
    memory: Memory,
    /// Fingerprints of the frames in the last advertisement.
    listed: HashSet<u32>,
}

/// One advertisement of a known format.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub identity: Identity,
    /// May be empty: some packets only say that the sensor is there. A repeated packet has no events, and if it is
    /// encrypted it soon has no readings either, so that a recording cannot make old values look fresh.
    pub outcome: Result<Decoded, DecodeError>,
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
    pub fn restore(key: Option<Key>, mut memory: Memory) -> Self {
        if let Some(key) = &key {
            memory.assume_key(key.fingerprint());
        }
        Self { key, memory, ..Self::default() }
    }

    /// Gives the address to decrypt with when an advertisement comes without one.
    pub fn with_address(self, address: Option<[u8; 6]>) -> Self {
        Self { address, ..self }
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
        if advertisement.address.is_none() {
            self.memory.address = frames.iter().find_map(|frame| frame.address).or(self.memory.address);
        }
        let sealed = self.key.is_some() && frames.iter().any(|frame| frame.identity.encrypted);
        frames.retain(|frame| frame.role == role && (frame.identity.encrypted || !sealed));

        let known = self.memory.identity.clone();
        // Sensors also send packets that bear no data, and beacons for their makers' apps.
        if let Some(identity) = known.as_ref().filter(|_| role > self.memory.role) {
            let identity = Identity { encrypted: false, ..identity.clone() };
            return Some(Heard { identity, outcome: Ok(Decoded::default()) });
        }
        let Some(frame) = self.choose(&frames) else {
            let identity = known.unwrap_or_else(|| frames.swap_remove(0).identity);
            return Some(Heard { identity, outcome: Ok(Decoded::default()) });
        };
        let mut outcome = self.open(frame, advertisement, now);
        // Two kinds of beacon say different things, so neither replaces the other.
        if let (Role::Beacon, Ok(decoded), [_, other]) = (role, &mut outcome, &frames[..]) {
            for reading in self.open(other, advertisement, now).unwrap_or_default().readings {
                decoded.put(reading);
            }
        }
        let mut identity = frame.identity.clone();
        if identity.kind == advert::SENSOR {
            identity.kind = advert::kind_of(outcome.as_ref().ok(), known.as_ref().map(|known| &*known.kind)).into();
        }
        if outcome.is_ok() {
            (self.memory.identity, self.memory.role) = (Some(identity.clone()), role);
        }
        Some(Heard { identity, outcome })
    }

    /// Returns the frame that was sent last, or `None` if that cannot be told.
    ///
    /// Operating systems go on listing every entry that they have ever heard, and some sensors put their temperature
    /// in the company id, so there may be hundreds. Only one that has changed is known to have been sent just now.
    fn choose<'f, 'a>(&mut self, frames: &'f [Frame<'a>]) -> Option<&'f Frame<'a>> {
        let before = std::mem::replace(&mut self.listed, frames.iter().map(Frame::fingerprint).collect());
        let first = frames.first()?;
        // A beacon never changes, and has only one entry of each kind.
        if frames.len() == 1 || first.role == Role::Beacon {
            return Some(first);
        }
        let mut changed = frames.iter().filter(|frame| !before.contains(&frame.fingerprint()));
        let preferred = changed.next()?;
        if changed.any(|other| other.identity.format == preferred.identity.format) {
            return None;
        }
        Some(preferred)
    }

    fn open(&mut self, frame: &Frame, advertisement: &Advertisement, now: SystemTime) -> Result<Decoded, DecodeError> {
        let key = match (&self.key, frame.identity.encrypted) {
            _ if frame.role == Role::Idle => return Ok(Decoded::default()),
            (Some(_), false) => return Err(DecodeError::Plaintext),
            (None, true) => return Err(DecodeError::NeedsKey),
            (key, _) => key.as_ref().map_or(&[][..], |key| &key.0),
        };
        // What the packet states comes last, so that sensors that share a key cannot pass for each other.
        let address = advertisement.address.or(self.address).or(frame.address).or(self.memory.address);
        let mut packet = frame.decode(advertisement, address, key)?;
        let freshness = match (packet.counter, &self.key) {
            (Some(counter), Some(key)) => {
                self.memory.use_key(key.fingerprint());
                self.memory.admit(counter, now)
            }
            _ => self.memory.note(packet.sequence, &packet.decoded.events, now),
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
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Tells one key from another, and is too short to help in finding either.
    fn fingerprint(&self) -> u32 {
        let digest = Sha256::new().chain_update("bmahs key fingerprint").chain_update(&self.0).finalize();
        u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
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
