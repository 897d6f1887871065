//! A sensor's past: minimum, mean and maximum for each five minutes, hour and quarter of a day. It uses no disk.

mod chart;

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

pub use chart::{Chart, DEFAULT_POINTS, MAX_POINTS, parse_time};

use bmahs_ble_decode::{Address, PACKET_ID, Reading};

use crate::clock::Time;

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;
/// The finest tier is first, and each width is a multiple of the one before.
pub const TIERS: [Tier; 3] = [
    Tier { width: 300, retention: 3 * DAY },
    Tier { width: HOUR, retention: 45 * DAY },
    Tier { width: 6 * HOUR, retention: 400 * DAY },
];
pub const FINEST: i64 = TIERS[0].width;
/// No more than this many readings of one sensor have a history.
const MAX_TRACKS: usize = 16;
/// While nothing can be saved, memory keeps this many periods, which is a day.
const MAX_UNSAVED_PERIODS: usize = 288;

/// Returns what a simulated sensor read at a time before the simulation began, in seconds since 1970.
pub type Past = fn(Address, i64) -> Vec<Reading>;

/// How long the periods of one resolution are, and how long they are kept, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tier {
    pub width: i64,
    pub retention: i64,
}

/// One reading over some time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
    /// The mean is weighted by this, the milliseconds for which the value was known.
    pub weight: i64,
}

/// One reading's summaries, by the second at which each period starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Track {
    pub name: String,
    /// This is empty if there is none. A reading whose unit changes starts a new history.
    pub unit: String,
    pub periods: BTreeMap<i64, Summary>,
}

/// What one sensor has said since its history was last saved.
#[derive(Debug, Default)]
pub struct UnsavedHistory {
    tracks: Vec<Track>,
}

/// Returns the number that history keeps for a reading, if it keeps one. A state counts as 0 or 1, so that its mean is
/// the share of the time for which it held.
pub fn as_number(name: &str, value: &Value) -> Option<f64> {
    if name == PACKET_ID {
        return None;
    }
    value.as_f64().or(value.as_bool().map(f64::from))
}

impl Summary {
    /// Sums up a value that held for that long. One that was only glimpsed still counts towards the extremes.
    pub fn of(value: f64, held: Duration) -> Self {
        Self { min: value, mean: value, max: value, weight: (held.as_millis() as i64).max(1) }
    }

    pub fn join(&mut self, other: Self) {
        self.weight += other.weight;
        let share = other.weight as f64 / self.weight as f64;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.mean = (self.mean * (1.0 - share) + other.mean * share).clamp(self.min, self.max);
    }
}

impl Track {
    pub fn new(name: &str, unit: Option<&str>) -> Self {
        Self { name: name.into(), unit: unit.unwrap_or_default().into(), periods: BTreeMap::new() }
    }

    pub fn is(&self, name: &str, unit: Option<&str>) -> bool {
        self.name == name && self.unit == unit.unwrap_or_default()
    }

    pub fn add(&mut self, start: i64, summary: Summary) {
        self.periods.entry(start).and_modify(|known| known.join(summary)).or_insert(summary);
    }
}

impl UnsavedHistory {
    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    /// Adds a value that has held for some time up to `now`.
    pub fn add(&mut self, name: &str, unit: Option<&str>, value: &Value, held: Duration, now: Time) {
        let Some(value) = as_number(name, value) else { return };
        let has_room = self.tracks.len() < MAX_TRACKS;
        let track = match self.tracks.iter().position(|track| track.is(name, unit)) {
            Some(index) => &mut self.tracks[index],
            None if has_room => self.tracks.push_mut(Track::new(name, unit)),
            None => return,
        };
        track.add(floor(now.millis() / 1000, FINEST), Summary::of(value, held));
        if track.periods.len() > MAX_UNSAVED_PERIODS {
            track.periods.pop_first();
        }
    }

    /// Moves everything by as much as the clock has been moved, to the nearest period.
    pub fn shift(&mut self, millis: i64) {
        let seconds = floor(millis / 1000 + FINEST / 2, FINEST);
        for track in &mut self.tracks {
            track.periods = track.periods.iter().map(|(start, summary)| (start + seconds, *summary)).collect();
        }
    }

    /// Removes all tracks, for the caller to save.
    pub fn take(&mut self) -> Vec<Track> {
        std::mem::take(&mut self.tracks)
    }

    /// Takes back tracks that could not be saved.
    pub fn restore(&mut self, tracks: Vec<Track>) {
        let heard_meanwhile = std::mem::replace(self, Self { tracks });
        heard_meanwhile.add_to(&mut self.tracks);
    }

    /// Adds each of its tracks to the one for the same reading.
    pub fn add_to(&self, tracks: &mut [Track]) {
        for ours in &self.tracks {
            for track in tracks.iter_mut().filter(|track| track.is(&ours.name, Some(&ours.unit))) {
                for (start, summary) in &ours.periods {
                    track.add(*start, *summary);
                }
            }
        }
    }
}

/// Returns the start of the period of that width which `time` is in.
pub fn floor(time: i64, width: i64) -> i64 {
    time - time.rem_euclid(width)
}
