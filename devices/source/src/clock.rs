//! Moments whose ages stay true when the machine sleeps, and when its clock is set.

use std::{
    cmp::Ordering,
    sync::{
        LazyLock,
        atomic::{self, AtomicI64},
    },
    time::{Duration, SystemTime},
};

use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// Two clocks are never read at quite the same moment, so a smaller change between them is no setting of the date.
const TOLERANCE_MS: i64 = 250;
/// This is the start of 2020. A machine without a battery for its clock believes in an earlier date until it has
/// synchronised.
const EARLIEST_REAL_DATE_MS: i64 = 1_577_836_800_000;

/// Unlike the standard `Instant`, this goes on while the machine is suspended.
static START: LazyLock<boot_time::Instant> = LazyLock::new(boot_time::Instant::now);
/// This is the date of `START`, as it was last measured.
static START_DATE_MS: AtomicI64 = AtomicI64::new(0);

/// A time is a moment, to the millisecond. It is stored as milliseconds since 1970.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "i64", into = "i64")]
pub struct Time(Millis);

#[derive(Clone, Copy, Debug)]
enum Millis {
    /// The moment was in this process. Its date is worked out when it is needed, and so follows a setting of the clock.
    SinceStart(i64),
    /// The moment was read from a file.
    Since1970(i64),
}

impl Time {
    pub fn now() -> Self {
        let since_start = START.elapsed();
        #[cfg(feature = "test-util")]
        let since_start = since_start.max(test_clock_since_start());
        Self(Millis::SinceStart(since_start.as_millis() as i64))
    }

    /// Returns the milliseconds since 1970, by the clock as it is set now.
    pub fn millis(self) -> i64 {
        match self.0 {
            Millis::SinceStart(millis) => start_date_millis() + millis,
            Millis::Since1970(millis) => millis,
        }
    }

    /// Returns how long before `now` this was. A stored moment can be in the future after the clock was set back. Its
    /// true age is then unknown, but it is not zero, so the distance stands in for it.
    pub fn age(self, now: Self) -> Duration {
        Duration::from_millis(now.millis_after(self).unsigned_abs())
    }

    pub fn elapsed(self) -> Duration {
        self.age(Self::now())
    }

    /// Returns the moment that was `age` before this one.
    pub fn earlier_by(self, age: Duration) -> Self {
        let age = i64::from(u32::try_from(age.as_secs()).unwrap_or(u32::MAX)) * 1000 + i64::from(age.subsec_millis());
        match self.0 {
            Millis::SinceStart(millis) => Self(Millis::SinceStart(millis - age)),
            Millis::Since1970(millis) => Self(Millis::Since1970(millis.saturating_sub(age))),
        }
    }

    /// Returns true if the moment was read from a file, and was not seen by this process.
    pub fn is_restored(self) -> bool {
        matches!(self.0, Millis::Since1970(_))
    }

    /// Returns the form in which results show a time, such as `2027-01-02T19:27:17+01:00`. It is local time, to the
    /// second, with its offset from UTC.
    pub fn to_local_string(self) -> String {
        self.to_string_in(TimeZone::system())
    }

    fn to_string_in(self, zone: TimeZone) -> String {
        let timestamp = Timestamp::from_millisecond(self.millis()).unwrap_or(Timestamp::UNIX_EPOCH);
        timestamp.to_zoned_datetime(zone).strftime("%Y-%m-%dT%H:%M:%S%:z").to_string()
    }

    fn millis_after(self, other: Self) -> i64 {
        match (self.0, other.0) {
            (Millis::SinceStart(ours), Millis::SinceStart(theirs)) => ours - theirs,
            _ => self.millis().saturating_sub(other.millis()),
        }
    }
}

/// Returns the date at which this process began, in milliseconds since 1970. It changes when the clock is set.
pub fn start_date_millis() -> i64 {
    loop {
        let before = START.elapsed().as_millis() as i64;
        let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let after = START.elapsed().as_millis() as i64;
        // A thread that was held up between the two clocks has not measured their difference.
        if after - before > TOLERANCE_MS / 2 {
            continue;
        }
        let known = START_DATE_MS.load(atomic::Ordering::Relaxed);
        let measured = date - after;
        if (measured - known).abs() <= TOLERANCE_MS {
            return known;
        }
        START_DATE_MS.store(measured, atomic::Ordering::Relaxed);
        return measured;
    }
}

/// Returns false while the machine does not know the date yet.
pub fn is_set() -> bool {
    Time::now().millis() >= EARLIEST_REAL_DATE_MS
}

/// Returns the time since the start by tokio's clock, which a test may have paused and moved ahead of the real one.
#[cfg(feature = "test-util")]
fn test_clock_since_start() -> Duration {
    static TEST_START: LazyLock<std::time::Instant> = LazyLock::new(|| std::time::Instant::now() - START.elapsed());
    tokio::time::Instant::now().into_std().saturating_duration_since(*TEST_START)
}

impl From<i64> for Time {
    fn from(millis_since_1970: i64) -> Self {
        Self(Millis::Since1970(millis_since_1970))
    }
}

impl From<Time> for i64 {
    fn from(time: Time) -> Self {
        time.millis()
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + Duration::from_millis(time.millis().max(0).unsigned_abs())
    }
}

impl Ord for Time {
    fn cmp(&self, other: &Self) -> Ordering {
        self.millis_after(*other).cmp(&0)
    }
}

impl PartialOrd for Time {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Time {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Time {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_the_same_after_it_has_been_stored() {
        let now = Time::now();
        let stored = serde_json::to_string(&now).unwrap();
        assert_eq!(stored, now.millis().to_string());
        assert_eq!(serde_json::from_str::<Time>(&stored).unwrap(), now);
    }

    #[test]
    fn a_time_is_shown_to_the_second_with_its_offset() {
        let zone = TimeZone::fixed(jiff::tz::offset(-5));
        assert_eq!(Time::from(1_700_000_000_999).to_string_in(zone), "2023-11-14T17:13:20-05:00");
    }

    #[test]
    fn stored_moments_and_our_own_are_compared_by_date() {
        let now = Time::now();
        let earlier = Time::from(now.millis() - 90_000);
        assert!(earlier < now);
        assert_eq!(earlier.age(now), Duration::from_secs(90));
    }
}
