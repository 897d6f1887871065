//! Tells a new packet from a repeated or a replayed one.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    Event, Identity,
    advert::{CHECKSUM, Counter, Role},
};

/// What a [`Sensor`](super::Sensor) must keep across a restart to go on refusing replays. It holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    version: Version,
    pub(super) identity: Option<Identity>,
    /// The best kind of frame that it has sent.
    pub(super) role: Role,
    /// The part of an earlier packet that says how to read later ones.
    pub(super) label: Vec<u8>,
    /// The address that its packets last stated, on a system that hides addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) address: Option<[u8; 6]>,
    /// A fingerprint of the key that the counters below were kept under.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<u32>,
    /// The counter of the last authenticated packet that was accepted, and when that first came.
    latest: Option<(u32, SystemTime)>,
    /// How far the counter had come before the sensor last restarted.
    retired: Option<u32>,
    /// The last counter and the length of a rising run of refused packets.
    run: Option<(u32, u8)>,
    /// Fingerprints of the last packets that had no counter, and when each was last heard. Newest last.
    recent: VecDeque<(u32, SystemTime)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    New,
    /// Sent again, as sensors do so as to be heard.
    Repeat,
    /// The latest packet still, but too old to vouch for its readings.
    Stale,
    Replayed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "1")]
    One,
}

/// How long an authenticated packet vouches for its readings.
const FRESH: Duration = Duration::from_secs(10);
/// The silence after which any counter may be a restarted one.
const QUIET: Duration = Duration::from_secs(60);
/// The rising packets that show a restart, so that one recorded packet never does.
const RUN: u8 = 3;
/// A counter that falls from above the second to below the first needs no silence to be believed.
const JUST_STARTED: u32 = 100;
const LONG_RUNNING: u32 = 1000;
/// The gap that separates two presses of a button that does not number its packets.
const BURST: Duration = Duration::from_secs(2);
/// Sensors interleave the repeats of a few packets.
const RECENT: usize = 8;

impl Memory {
    /// Takes counters that were saved without a key's fingerprint to belong to this key, so that they still hold.
    pub(super) fn assume_key(&mut self, key: u32) {
        if self.latest.is_some() {
            self.key.get_or_insert(key);
        }
    }

    /// Notes the key that has just authenticated a packet. Counters that were kept under another mean nothing now.
    pub(super) fn use_key(&mut self, key: u32) {
        if self.key.replace(key) != Some(key) {
            self.latest = None;
            self.retired = None;
            self.run = None;
        }
    }

    /// Judges an authenticated packet. A restarted sensor counts from the bottom again, and then sends the very bytes
    /// that a recording would hold, so only its behaviour can tell the two apart.
    pub(super) fn admit(&mut self, counter: Counter, now: SystemTime) -> Freshness {
        let (Counter::Byte(value) | Counter::Word(value)) = counter;
        let Some((latest, since)) = self.latest else { return self.accept(value, now) };
        let age = between(since, now);
        if value == latest {
            return if age <= FRESH { Freshness::Repeat } else { Freshness::Stale };
        }
        let ahead = match counter {
            // It comes round so soon that after a silence it could be anywhere.
            Counter::Byte(_) => value.wrapping_sub(latest) % 256 < 128 || age >= QUIET,
            // A leap into the range used before the restart is how a recording from that time looks.
            Counter::Word(_) => value > latest && (value - latest < 256 || self.retired.is_none_or(|end| value > end)),
        };
        if ahead {
            return self.accept(value, now);
        }
        let length = match self.run {
            Some((last, length)) if value == last => length,
            Some((last, length)) if value > last => length.saturating_add(1),
            _ => 1,
        };
        self.run = Some((value, length));
        if length >= RUN && (age >= QUIET || (value < JUST_STARTED && latest > LONG_RUNNING)) {
            self.retired = self.retired.max(Some(latest));
            return self.accept(value, now);
        }
        Freshness::Replayed
    }

    /// Judges a packet that anyone could have sent, only so that its events happen once.
    pub(super) fn note(&mut self, sequence: Option<u32>, events: &[Event], now: SystemTime) -> Freshness {
        let mark = CHECKSUM.checksum(&serde_json::to_vec(&(sequence, events)).unwrap_or_default());
        let last = self.recent.back().is_some_and(|&(last, _)| last == mark);
        let earlier = self.recent.iter().position(|&(other, _)| other == mark).and_then(|at| self.recent.remove(at));
        if self.recent.len() >= RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((mark, now));
        let repeat = earlier.is_some_and(|(_, heard)| match sequence {
            Some(_) => last || between(heard, now) < QUIET,
            None => last && between(heard, now) < BURST,
        });
        if repeat { Freshness::Repeat } else { Freshness::New }
    }

    fn accept(&mut self, value: u32, now: SystemTime) -> Freshness {
        (self.latest, self.run) = (Some((value, now)), None);
        Freshness::New
    }
}

/// Either way round: a clock that was set back must not lock a sensor out.
fn between(then: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(then).unwrap_or_else(|error| error.duration())
}
