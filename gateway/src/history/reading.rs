//! Following one reading of one device: how long each number held, and when a state changed.

use std::time::Duration;

use bmahs_source::{
    clock::Time,
    history::{DAY, Summary, TIERS, floor},
};

use super::{Cause, Entry, NUMBERS_SAVE_INTERVAL, Periods, Timing};
use crate::values::{CERTAIN_FOR, CompactValue, Measurement, StoredValue};

const FINEST: i64 = TIERS[0].width;
/// A value holds for this long if its device gives it no lifetime.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(300);
/// Time is counted at each save, so a longer stretch than this means that the machine slept.
pub(super) const MAX_UNCOUNTED: Duration = NUMBERS_SAVE_INTERVAL.saturating_add(Duration::from_secs(60));
/// A change between two measurements that are this close counts as having an exact time.
const EXACT_WITHIN: Duration = Duration::from_secs(10);
/// While nothing is saved, memory keeps a day of periods.
const MAX_UNSAVED_PERIODS: usize = (DAY / FINEST) as usize;

/// The name under which numbers are kept. A reading whose unit changes starts a new series.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeriesName {
    pub name: String,
    /// This is empty if there is none.
    pub unit: String,
    /// The reading is true or false, which counts as 1 or 0. Its mean is then the share of the time that it was true.
    pub is_state: bool,
}

/// Gives dates to moments without reading a clock. If the clock is set, all dates that it gave are off by the same.
#[derive(Clone, Copy)]
pub(super) struct Calendar {
    origin: Time,
    origin_millis: i64,
}

pub(super) struct FollowedReading {
    latest: StoredValue,
    lifetime: Duration,
    /// The latest value has been counted towards the means up to here.
    counted_until: Time,
    /// The latest value may have changed unseen.
    is_interrupted: bool,
    /// A state has been measured again since it was last saved.
    pub is_confirmed: bool,
    pub periods: Periods,
}

impl Calendar {
    pub fn new(now: Time) -> Self {
        Self { origin: now, origin_millis: now.millis() }
    }

    /// Takes up any setting of the clock, and returns by how many milliseconds that has moved it.
    pub fn follow_clock(&mut self) -> i64 {
        let before = self.origin_millis;
        self.origin_millis = self.origin.millis();
        self.origin_millis - before
    }

    fn millis(self, time: Time) -> i64 {
        let distance = self.origin.age(time).as_millis() as i64;
        if time < self.origin { self.origin_millis - distance } else { self.origin_millis + distance }
    }
}

impl FollowedReading {
    /// Begins to follow a reading. Returns an entry too if it is a state.
    pub fn begin(first: &Measurement, calendar: Calendar) -> (Self, Option<Entry>) {
        let mut reading = Self {
            latest: first.value.clone(),
            lifetime: DEFAULT_LIFETIME,
            counted_until: first.value.measured,
            is_interrupted: false,
            is_confirmed: false,
            periods: Periods::default(),
        };
        reading.adopt(first, calendar);
        (reading, state_entry(first, Timing::FirstSeen))
    }

    pub fn name(&self) -> &str {
        self.latest.name()
    }

    /// Returns true if `value` belongs to the same series.
    pub fn is_continued_by(&self, value: &StoredValue) -> bool {
        self.latest.name() == value.name() && self.latest.unit() == value.unit()
    }

    pub fn series_name(&self) -> SeriesName {
        let is_state = matches!(self.latest.value, CompactValue::Bool(_));
        SeriesName { name: self.latest.name().into(), unit: self.latest.unit().into(), is_state }
    }

    /// Takes in the next measurement. Returns an entry if a state has changed.
    pub fn measure(&mut self, next: &Measurement, calendar: Calendar) -> Option<Entry> {
        let measured = next.value.measured;
        self.count_until(measured, calendar);
        let mut entry = None;
        // A control may have changed a value that looks the same, if an event told of that first or another process saw
        // the opposite meanwhile. The store shows no entry that turns out to be no change.
        if self.latest.value != next.value.value || next.cause != Cause::Device {
            let gap = self.latest.measured.age(measured);
            let is_exact = match next.cause {
                Cause::Device => (next.is_announced && !self.is_interrupted) || gap <= EXACT_WITHIN,
                Cause::Actor(_) => !next.is_confirmation && !self.is_interrupted && gap <= CERTAIN_FOR,
            };
            entry = state_entry(next, if is_exact { Timing::Exact } else { Timing::After(self.latest.measured) });
        }
        self.is_confirmed = entry.is_none();
        self.adopt(next, calendar);
        entry
    }

    /// Returns an entry that says when a state was last measured, if that is unsaved. Another process may have stored a
    /// change that this one did not see.
    pub fn confirmation(&self) -> Option<Entry> {
        if !self.is_confirmed {
            return None;
        }
        let entry = Entry::new(self.latest.measured, state_json(&self.latest)?, Cause::Device);
        Some(Entry { timing: Timing::FirstSeen, ..entry })
    }

    /// Counts the latest value for as long as it has held, so that a mean is over time and not over packets.
    pub fn count_until(&mut self, now: Time, calendar: Calendar) {
        if self.is_interrupted || now <= self.counted_until {
            return;
        }
        if self.counted_until.age(now) > MAX_UNCOUNTED {
            self.is_interrupted = true;
            return;
        }
        let mut from = calendar.millis(self.counted_until);
        self.counted_until = now;
        let Some(number) = self.latest.value.as_number() else { return };
        let expiry = calendar.millis(self.latest.measured).saturating_add(self.lifetime.as_millis() as i64);
        let until = calendar.millis(now).min(expiry);
        while from < until {
            let end = until.min(floor(from, FINEST * 1000) + FINEST * 1000);
            self.add(from, Summary::of(number, Duration::from_millis((end - from).unsigned_abs())));
            from = end;
        }
    }

    /// Notes that the value may have changed at any time since it was last counted.
    pub fn interrupt(&mut self) {
        self.is_interrupted = true;
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// Returns true if the latest value will add nothing more to the means.
    pub fn has_expired(&self, now: Time) -> bool {
        self.is_interrupted || self.latest.measured.age(now) > self.lifetime
    }

    /// Moves its periods by as much as the clock has been moved, to the nearest period.
    pub fn shift(&mut self, millis: i64) {
        let seconds = floor(millis / 1000 + FINEST / 2, FINEST);
        self.periods.0 = self.periods.0.iter().map(|(start, summary)| (start + seconds, *summary)).collect();
    }

    fn adopt(&mut self, measurement: &Measurement, calendar: Calendar) {
        self.latest = measurement.value.clone();
        self.lifetime = measurement.lifetime.unwrap_or(DEFAULT_LIFETIME);
        self.counted_until = self.counted_until.max(self.latest.measured);
        self.is_interrupted = self.latest.is_doubtful;
        if let Some(number) = self.latest.value.as_number() {
            self.add(calendar.millis(self.latest.measured), Summary::of(number, Duration::ZERO));
        }
    }

    fn add(&mut self, millis: i64, summary: Summary) {
        self.periods.add(floor(millis / 1000, FINEST), summary);
        if self.periods.0.len() > MAX_UNSAVED_PERIODS {
            self.periods.0.pop_first();
        }
    }
}

/// Returns the entry for a measurement, if it is of a state.
fn state_entry(measurement: &Measurement, timing: Timing) -> Option<Entry> {
    let stored = &measurement.value;
    Some(Entry { timing, ..Entry::new(stored.measured, state_json(stored)?, measurement.cause.clone()) })
}

fn state_json(stored: &StoredValue) -> Option<String> {
    match &stored.value {
        // A whole number gives the same text without the costly formatting of a float.
        CompactValue::Number(number) if stored.is_setting && !number.is_f64() => Some(number.to_string()),
        // A float is written without a needless fraction, so that 20 and 20.0 are one state.
        CompactValue::Number(number) if stored.is_setting => Some(number.as_f64()?.to_string()),
        CompactValue::Bool(true) => Some("true".to_owned()),
        CompactValue::Bool(false) => Some("false".to_owned()),
        CompactValue::Text(text) => serde_json::to_string(text).ok(),
        _ => None,
    }
}
