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

/// A [`Sensor`](super::Sensor) must keep this across a restart to go on refusing replays. It holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    version: Version,
    pub(super) identity: Option<Identity>,
    /// This is the best kind of frame that the sensor has sent.
    pub(super) role: Role,
    /// These bytes of an earlier packet name the model, and so say how to read later ones.
    #[serde(rename = "label")]
    pub(super) model_bytes: Vec<u8>,
    /// Its packets last stated this address, on a system that hides addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) address: Option<[u8; 6]>,
    /// This is a fingerprint of the key under which the counters below were kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<u32>,
    /// This is the counter of the last authenticated packet that was accepted, and when that first came.
    latest: Option<(u32, SystemTime)>,
    /// The counter had come this far before the sensor last restarted.
    retired: Option<u32>,
    /// While refused packets keep rising, this is the last of their counters and how many there have been.
    run: Option<(u32, u8)>,
    /// These are fingerprints of the last packets that had no counter, and when each was last heard. The newest is
    /// last.
    recent: VecDeque<(u32, SystemTime)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    New,
    /// The packet was sent again, as sensors do so as to be heard.
    Repeat,
    /// The packet is still the latest, but too old to vouch for its readings.
    Stale,
    /// The packet is older than one that was accepted.
    Replayed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "1")]
    One,
}

/// An authenticated packet vouches for its readings this long.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// After a silence this long, any counter may be a restarted one.
const LONG_SILENCE: Duration = Duration::from_secs(60);
/// This many rising packets show a restart, so that one recorded packet never does.
const RESTART_RUN_LENGTH: u8 = 3;
/// A counter that falls from above [`LONG_RUNNING`] to below this needs no silence to show a restart.
const JUST_STARTED: u32 = 100;
const LONG_RUNNING: u32 = 1000;
/// A pause this long separates two presses of a button that does not number its packets.
const MIN_PRESS_INTERVAL: Duration = Duration::from_secs(2);
/// This many packets are remembered, since sensors interleave the repeats of a few.
const MAX_RECENT: usize = 8;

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
    pub(super) fn judge_authenticated(&mut self, counter: Counter, now: SystemTime) -> Freshness {
        let (Counter::Byte(value) | Counter::Word(value)) = counter;
        let Some((latest, since)) = self.latest else { return self.accept(value, now) };
        let age = time_between(since, now);
        if value == latest {
            return if age <= FRESH_FOR { Freshness::Repeat } else { Freshness::Stale };
        }
        if self.is_ahead(counter, latest, age) {
            return self.accept(value, now);
        }
        let length = match self.run {
            Some((last, length)) if value == last => length,
            Some((last, length)) if value > last => length.saturating_add(1),
            _ => 1,
        };
        self.run = Some((value, length));
        let may_have_restarted = age >= LONG_SILENCE || (value < JUST_STARTED && latest > LONG_RUNNING);
        if length >= RESTART_RUN_LENGTH && may_have_restarted {
            self.retired = self.retired.max(Some(latest));
            return self.accept(value, now);
        }
        Freshness::Replayed
    }

    /// Judges a packet that anyone could have sent, only so that its events happen once.
    pub(super) fn judge_unauthenticated(
        &mut self,
        sequence: Option<u32>,
        events: &[Event],
        now: SystemTime,
    ) -> Freshness {
        let fingerprint = CHECKSUM.checksum(&serde_json::to_vec(&(sequence, events)).unwrap_or_default());
        let is_same_as_last = self.recent.back().is_some_and(|&(last, _)| last == fingerprint);
        let Some(last_heard) = self.remember(fingerprint, now) else { return Freshness::New };
        let age = time_between(last_heard, now);
        let is_repeat = match sequence {
            Some(_) => is_same_as_last || age < LONG_SILENCE,
            None => is_same_as_last && age < MIN_PRESS_INTERVAL,
        };
        if is_repeat { Freshness::Repeat } else { Freshness::New }
    }

    /// Makes a packet the newest of the recent ones, and returns when it was last heard if it was among them.
    fn remember(&mut self, fingerprint: u32, now: SystemTime) -> Option<SystemTime> {
        let position = self.recent.iter().position(|&(other, _)| other == fingerprint);
        let earlier = position.and_then(|index| self.recent.remove(index));
        if self.recent.len() >= MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((fingerprint, now));
        earlier.map(|(_, heard)| heard)
    }

    /// Returns true if the counter follows `latest`, which was accepted `age` ago.
    fn is_ahead(&self, counter: Counter, latest: u32, age: Duration) -> bool {
        match counter {
            // It comes round so soon that after a silence it could be anywhere.
            Counter::Byte(value) => value.wrapping_sub(latest) % 256 < 128 || age >= LONG_SILENCE,
            Counter::Word(value) if value <= latest => false,
            // A leap into the range used before the restart is how a recording from that time looks.
            Counter::Word(value) => value - latest < 256 || self.retired.is_none_or(|end| value > end),
        }
    }

    fn accept(&mut self, value: u32, now: SystemTime) -> Freshness {
        self.latest = Some((value, now));
        self.run = None;
        Freshness::New
    }
}

/// Returns the time between two moments in either order, since a clock that was set back must not lock a sensor out.
fn time_between(then: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(then).unwrap_or_else(|error| error.duration())
}
