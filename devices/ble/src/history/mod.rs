//! A sensor's past: minimum, mean and maximum for each five minutes, hour and quarter of a day. No disk and no clock.

mod chart;

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

pub use chart::{Chart, MOST_POINTS, USUAL_POINTS, read_time};

use bmahs_ble_decode::{Address, Reading};

use crate::clock::Time;

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;
/// Finest first. Each width is a multiple of the one before.
pub const TIERS: [Tier; 3] = [
    Tier { width: 300, kept: 3 * DAY },
    Tier { width: HOUR, kept: 45 * DAY },
    Tier { width: 6 * HOUR, kept: 400 * DAY },
];
pub const FINEST: i64 = TIERS[0].width;
/// Readings of one sensor that have a history.
const MAX_TRACKS: usize = 16;
/// A day, for when nothing can be saved.
const MAX_UNSAVED: usize = 288;

/// What a simulated sensor read at a time before the simulation began, in seconds since 1970.
pub type Past = fn(Address, i64) -> Vec<Reading>;

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tier {
    pub width: i64,
    pub kept: i64,
}

/// One reading over some time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
    /// The milliseconds for which its value was known, which weigh the mean.
    pub weight: i64,
}

/// One reading's summaries, by the second at which each period starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Track {
    pub name: String,
    /// Empty for none. A reading whose unit changes starts a new history.
    pub unit: String,
    pub periods: BTreeMap<i64, Summary>,
}

/// What one sensor has said since its history was last saved.
#[derive(Debug, Default)]
pub struct Recorder(pub Vec<Track>);

/// A state counts as 0 or 1, so that its mean is the share of the time for which it held.
pub fn number(name: &str, value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from)).filter(|_| name != "packet_id")
}

impl Summary {
    /// A value that held for that long. One that was only glimpsed still counts towards the extremes.
    pub fn of(value: f64, held: Duration) -> Self {
        Self { min: value, mean: value, max: value, weight: (held.as_millis() as i64).max(1) }
    }

    pub fn join(&mut self, other: Self) {
        self.weight += other.weight;
        let share = other.weight as f64 / self.weight as f64;
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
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

impl Recorder {
    pub fn note(&mut self, name: &str, unit: Option<&str>, value: &Value, held: Duration, now: Time) {
        let Some(value) = number(name, value) else { return };
        let room = self.0.len() < MAX_TRACKS;
        let track = match self.0.iter().position(|track| track.is(name, unit)) {
            Some(index) => &mut self.0[index],
            None if room => self.0.push_mut(Track::new(name, unit)),
            None => return,
        };
        track.add(floor(now.millis() / 1000, FINEST), Summary::of(value, held));
        if track.periods.len() > MAX_UNSAVED {
            track.periods.pop_first();
        }
    }

    /// Moves everything by as much as the clock has been moved, to the nearest period.
    pub fn shift(&mut self, millis: i64) {
        let seconds = floor(millis / 1000 + FINEST / 2, FINEST);
        for track in &mut self.0 {
            track.periods = track.periods.iter().map(|(start, summary)| (start + seconds, *summary)).collect();
        }
    }

    /// Takes back tracks that could not be saved.
    pub fn restore(&mut self, tracks: Vec<Track>) {
        std::mem::replace(self, Self(tracks)).add_to(&mut self.0);
    }

    /// Adds each of its tracks to the one for the same reading.
    pub fn add_to(&self, tracks: &mut [Track]) {
        for ours in &self.0 {
            for track in tracks.iter_mut().filter(|track| track.is(&ours.name, Some(&ours.unit))) {
                ours.periods.iter().for_each(|(start, summary)| track.add(*start, *summary));
            }
        }
    }
}

/// The start of the period of that width which `time` is in.
pub fn floor(time: i64, width: i64) -> i64 {
    time - time.rem_euclid(width)
}
