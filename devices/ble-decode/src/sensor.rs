//! One peripheral's advertisements over time.

use std::{
    borrow::Cow,
    collections::HashSet,
    time::{Duration, SystemTime},
};

use crate::{
    Advertisement, DecodeError, Decoded, Identity, Key, Memory, Reading,
    advert::{self, Frame, Role},
    key_trust::KeyTrust,
    memory::Freshness,
};

/// This many frames that came alone are remembered.
const MAX_LONE_FRAMES: usize = 16;
/// A packet can be overtaken by this many later ones, within this time. Any lower number shows a restarted sensor.
const MAX_OVERTAKING: u32 = 4;
const OVERTAKING_TIME: Duration = Duration::from_secs(3);
const MAX_RECENT_PACKETS: usize = 16;

/// Returns what an advertisement says about its sender. It allocates nothing for one of an unknown format.
pub fn recognise(advertisement: &Advertisement) -> Option<Identity> {
    advert::frames(advertisement).into_iter().min_by_key(|frame| frame.role).map(|frame| frame.identity)
}

/// A sensor decodes the advertisements of one peripheral.
#[derive(Clone, Debug, Default)]
pub struct Sensor {
    key: Option<Key>,
    /// The operator has given this address, for a system that hides addresses.
    address: Option<[u8; 6]>,
    memory: Memory,
    /// These are the fingerprints of the frames in the last advertisement that had several, and of lone ones since.
    last_frames: HashSet<u32>,
    key_trust: KeyTrust,
    /// These packets could have overtaken one that is still to come.
    recent: Vec<RecentPacket>,
}

#[derive(Clone, Debug)]
struct RecentPacket {
    sequence: u32,
    came: SystemTime,
    /// It had these readings.
    names: Vec<Cow<'static, str>>,
}

/// This is what a [`Sensor`] makes of one advertisement of a known format.
#[derive(Clone, Debug, PartialEq)]
pub struct SensorReport {
    pub identity: Identity,
    /// This may be empty, since some packets only say that the sensor is there. A repeated packet has no events. If it
    /// is encrypted it soon has no readings either, so that a recording cannot make old values look fresh.
    pub outcome: Result<Decoded, DecodeError>,
}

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

    /// Returns what has to be saved along with the readings.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Decodes an advertisement, or returns `None` if it is of no known format. `now` is wall-clock time, since the
    /// memory outlives the process.
    pub fn decode(&mut self, advertisement: &Advertisement, now: SystemTime) -> Option<SensorReport> {
        let advertisement = &*advert::complete(advertisement, &mut self.memory.model_bytes);
        let mut frames = advert::frames(advertisement);
        let role = frames.iter().map(|frame| frame.role).min()?;
        if advertisement.address.is_none()
            && let Some(stated) = frames.iter().find_map(|frame| frame.address)
        {
            self.memory.address = Some(stated);
        }
        let is_encrypted = self.key.is_some() && frames.iter().any(|frame| frame.identity.encrypted);
        frames.retain(|frame| frame.role == role && (frame.identity.encrypted || !is_encrypted));

        // Sensors also send packets that bear no data, and beacons for their makers' apps.
        if let Some(known) = &self.memory.identity
            && role > self.memory.role
        {
            return Some(SensorReport::without_data(Identity { encrypted: false, ..known.clone() }));
        }
        let Some(frame) = self.latest_frame(&frames) else {
            let identity = self.memory.identity.clone().unwrap_or_else(|| frames.swap_remove(0).identity);
            return Some(SensorReport::without_data(identity));
        };
        let mut outcome = self.decode_frame(frame, advertisement, now);
        // Two kinds of beacon say different things, so neither replaces the other.
        if role == Role::Beacon
            && let Ok(decoded) = &mut outcome
            && let [_, other] = &frames[..]
        {
            for reading in self.decode_frame(other, advertisement, now).unwrap_or_default().readings {
                decoded.put(reading);
            }
        }
        let identity = self.identify(frame, outcome.as_ref().ok());
        if outcome.is_ok() {
            self.memory.identity = Some(identity.clone());
            self.memory.role = role;
        }
        Some(SensorReport { identity, outcome })
    }

    /// Returns the frame's identity. If its format states no device type, the readings suggest one.
    fn identify(&self, frame: &Frame, decoded: Option<&Decoded>) -> Identity {
        let mut identity = frame.identity.clone();
        if identity.kind == advert::SENSOR {
            let earlier_kind = self.memory.identity.as_ref().map(|known| &*known.kind);
            identity.kind = advert::infer_kind(decoded, earlier_kind).into();
        }
        identity
    }

    /// Returns the frame that was sent last, or `None` if that cannot be told.
    ///
    /// Operating systems go on listing every entry that they have ever heard, and some sensors put their temperature
    /// in the company id, so there may be hundreds. Only one that has changed is known to have been sent just now.
    fn latest_frame<'f, 'a>(&mut self, frames: &'f [Frame<'a>]) -> Option<&'f Frame<'a>> {
        // A proxy reports only what was sent. Its lone frame must not make the rest of a system's list look new.
        if let [only] = frames {
            if self.last_frames.len() >= MAX_LONE_FRAMES {
                self.last_frames.clear();
            }
            self.last_frames.insert(only.fingerprint());
            return Some(only);
        }
        let before = std::mem::replace(&mut self.last_frames, frames.iter().map(Frame::fingerprint).collect());
        let first = frames.first()?;
        // A beacon never changes, and has only one entry of each kind.
        if first.role == Role::Beacon {
            return Some(first);
        }
        let mut changed = frames.iter().filter(|frame| !before.contains(&frame.fingerprint()));
        let preferred = changed.next()?;
        if changed.any(|other| other.identity.format == preferred.identity.format) {
            return None;
        }
        Some(preferred)
    }

    /// Decrypts and decodes a frame, and leaves out what a repeat or a replay must not say again.
    fn decode_frame(
        &mut self,
        frame: &Frame,
        advertisement: &Advertisement,
        now: SystemTime,
    ) -> Result<Decoded, DecodeError> {
        if frame.role == Role::Idle {
            return Ok(Decoded::default());
        }
        let key = match (&self.key, frame.identity.encrypted) {
            (Some(key), true) => key.expose(),
            (None, false) => &[],
            (Some(_), false) => return Err(DecodeError::Plaintext),
            (None, true) => return Err(DecodeError::NeedsKey),
        };
        // What the packet states comes last, so that sensors that share a key cannot pass for each other.
        let address = advertisement.address.or(self.address).or(frame.address).or(self.memory.address);
        let mut packet = match frame.decode(advertisement, address, key) {
            Err(DecodeError::WrongKey) => {
                self.key_trust.refute();
                return Err(DecodeError::WrongKey);
            }
            outcome => outcome?,
        };
        if let Some(chance) = packet.chance_by_wrong_key {
            self.key_trust.admit(packet.sequence, chance)?;
        }
        let freshness = match (packet.counter, &self.key) {
            (Some(counter), Some(key)) => {
                self.memory.use_key(key.fingerprint());
                self.memory.judge_authenticated(counter, now)
            }
            _ => self.memory.judge_unauthenticated(packet.sequence, &packet.decoded.events, now),
        };
        match freshness {
            Freshness::Replayed => return Err(DecodeError::Replayed),
            Freshness::Stale => return Ok(Decoded::default()),
            Freshness::Repeat => packet.decoded.events.clear(),
            Freshness::New => {}
        }
        // Such a sensor does not speak again until its next change, so nothing would put an undone state right.
        if frame.identity.sleepy
            && let Some(sequence) = packet.sequence
        {
            self.drop_overtaken(sequence, &mut packet.decoded.readings, now);
        }
        Ok(packet.decoded)
    }

    /// Drops the readings that a later packet has given already. That can come first, through a quicker radio.
    fn drop_overtaken(&mut self, sequence: u32, readings: &mut Vec<Reading>, now: SystemTime) {
        self.recent.retain(|packet| now.duration_since(packet.came).unwrap_or_default() < OVERTAKING_TIME);
        for later in self.recent.iter().filter(|packet| is_just_ahead(packet.sequence, sequence)) {
            readings.retain(|reading| !later.names.contains(&reading.name));
        }
        if self.recent.len() < MAX_RECENT_PACKETS && !self.recent.iter().any(|packet| packet.sequence == sequence) {
            let names = readings.iter().map(|reading| reading.name.clone()).collect();
            self.recent.push(RecentPacket { sequence, came: now, names });
        }
    }
}

/// Returns true if the first number comes shortly after the second. Numbers of one byte wrap round.
fn is_just_ahead(first: u32, second: u32) -> bool {
    let lead = match (u8::try_from(first), u8::try_from(second)) {
        (Ok(first), Ok(second)) => first.wrapping_sub(second).into(),
        _ => first.wrapping_sub(second),
    };
    (1..=MAX_OVERTAKING).contains(&lead)
}

impl SensorReport {
    fn without_data(identity: Identity) -> Self {
        Self { identity, outcome: Ok(Decoded::default()) }
    }
}
