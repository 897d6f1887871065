//! What a source of devices can ask of the gateway's history, and what it can bring to it.

use std::{io, time::Duration};

use bmahs_protocol::{Arg, Call, Kind, Operation, Outcome};
use serde_json::Value;

use crate::clock::Time;

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;
/// Numbers are kept at these resolutions. The finest is first, and each width is a multiple of the one before.
pub const TIERS: [Tier; 3] = [
    Tier { width: 300, retention: 3 * DAY },
    Tier { width: HOUR, retention: 45 * DAY },
    Tier { width: 6 * HOUR, retention: 400 * DAY },
];
/// This is the name of [`operation`].
pub const ACTION: &str = "history";
pub const DEFAULT_SINCE: &str = "24h";
pub const DEFAULT_POINTS: i64 = 48;
pub const MAX_POINTS: i64 = 200;

/// The gateway's history, as a source of devices sees it. It may be called from any thread.
#[async_trait::async_trait]
pub trait HistoryAccess: Send + Sync {
    /// Answers a call of [`operation`] for one device.
    async fn answer(&self, device: &str, call: &Call) -> Outcome;

    /// Erases all that is kept of a device.
    async fn erase(&self, device: &str) -> io::Result<()>;

    /// Notes that the device could not be heard lately, so its values may have changed unseen.
    fn note_outage(&self, device: &str);
}

/// History that was gathered elsewhere, and that the gateway moves into its own. Its methods block.
pub trait Archive: Send + Sync {
    fn is_empty(&self) -> io::Result<bool>;

    /// Passes all that it has to `take`. Each series comes before its periods and changes.
    fn read(&self, take: &mut dyn FnMut(Archived) -> io::Result<()>) -> io::Result<()>;

    /// Deletes what it has, which the gateway has safely stored.
    fn discard(&self) -> io::Result<()>;
}

/// One item of an [`Archive`].
#[derive(Clone, Debug, PartialEq)]
pub enum Archived {
    Series(ArchivedSeries),
    /// The period begins at `start`, in seconds since 1970, and its `width` is that of one of the [`TIERS`].
    Period {
        series: i64,
        width: i64,
        start: i64,
        summary: Summary,
    },
    /// A state took a new value at exactly this time.
    Change {
        series: i64,
        at: Time,
        value: Value,
    },
}

/// One reading of one device.
#[derive(Clone, Debug, PartialEq)]
pub struct ArchivedSeries {
    /// The archive's other items refer to the series by this number.
    pub key: i64,
    pub device: String,
    /// The first name is shown. The operator's restrictions hold under all of them.
    pub device_names: Vec<String>,
    pub actions: Vec<String>,
    pub name: String,
    /// This is empty if there is none.
    pub unit: String,
    /// The reading is true or false, which counts as 1 or 0.
    pub is_state: bool,
}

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

impl Summary {
    /// Sums up a value that held for that long. One that was only glimpsed still counts towards the extremes.
    pub fn of(value: f64, held: Duration) -> Self {
        Self { min: value, mean: value, max: value, weight: (held.as_millis() as i64).max(1) }
    }

    pub fn join(&mut self, other: Self) {
        self.weight = self.weight.saturating_add(other.weight).max(1);
        let share = other.weight as f64 / self.weight as f64;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.mean = (self.mean * (1.0 - share) + other.mean * share).max(self.min).min(self.max);
    }
}

/// Returns the operation by which a device offers its own history.
pub fn operation() -> Operation {
    let time = "how long ago, such as 90m, 12h or 7d, or a local time such as 2026-01-31T22:00.";
    Operation::new(ACTION, "Returns the minimum, mean and maximum of its readings over a past span.")
        .arg(Arg::string("since", format!("The start: {time}")).defaults_to(DEFAULT_SINCE))
        .arg(Arg::string("until", "The end, given in the same way; by default now.").optional())
        .arg(Arg::string("reading", "Only the reading with this name.").optional())
        .arg(Arg::int("points", "The most points for each reading.").range(1..=MAX_POINTS).defaults_to(DEFAULT_POINTS))
        .result("Where a point is missing, nothing was heard. A state counts as 1 or 0.")
        .returns(Arg::new("readings", Kind::Object, "Each with min, mean, max and points: [start, min, mean, max]."))
        .returns(Arg::int("step_s", "The seconds that a point covers."))
        .read_only()
}

/// Returns the start of the period of that width which `time` is in.
pub fn floor(time: i64, width: i64) -> i64 {
    time - time.rem_euclid(width)
}
