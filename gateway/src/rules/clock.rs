//! The two clocks by which rules run. The date can be set, and the time since the boot cannot.

use std::{fs, path::Path, sync::OnceLock};

use bmahs_device::random_hex;
use bmahs_source::clock::Time;
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// This is the start of 2020. A machine that shows an earlier date has not been told the time.
const EARLIEST_REAL_DATE_MS: i64 = 1_577_836_800_000;
/// After a boot, the date is not believed for this long unless it has been synchronised. A machine without a network
/// then goes by its own clock, soon enough that no run has become too late.
const SYNCHRONISATION_WAIT_MS: i64 = 4 * 60_000;
/// systemd-timesyncd makes this folder, and in it the file `synchronized` once it has set the clock.
const TIMESYNC_DIR: &str = "/run/systemd/timesync";

/// Tells rules the time. A simulation brings its own.
pub trait Clock: Send + Sync {
    fn now(&self) -> Moment;

    fn zone(&self) -> TimeZone;

    /// Returns false while the date is likely to be wrong.
    fn knows_date(&self) -> bool;
}

/// What both clocks showed at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    /// These are milliseconds since 1970.
    pub date: i64,
    /// Two moments have the same `boot` only if their uptimes can be compared.
    pub boot: String,
    /// These are milliseconds since the boot, which go on while the machine sleeps.
    pub uptime: i64,
}

#[derive(Default)]
pub struct SystemClock {
    boot: OnceLock<Boot>,
}

/// The uptime as it was read once. Later ones are worked out from it.
struct Boot {
    id: String,
    uptime: i64,
    read_at: Time,
}

impl Clock for SystemClock {
    fn now(&self) -> Moment {
        let boot = self.boot.get_or_init(|| Boot::of_linux().unwrap_or_else(Boot::of_this_process));
        let uptime = boot.uptime + boot.read_at.elapsed().as_millis() as i64;
        Moment { date: Timestamp::now().as_millisecond(), boot: boot.id.clone(), uptime }
    }

    fn zone(&self) -> TimeZone {
        TimeZone::system()
    }

    /// A Raspberry Pi has no battery for its clock, and boots with the time at which it was switched off.
    fn knows_date(&self) -> bool {
        let now = self.now();
        if now.date < EARLIEST_REAL_DATE_MS {
            return false;
        }
        let timesync = Path::new(TIMESYNC_DIR);
        now.uptime >= SYNCHRONISATION_WAIT_MS || !timesync.exists() || timesync.join("synchronized").exists()
    }
}

impl Boot {
    fn of_linux() -> Option<Self> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let uptime = fs::read_to_string("/proc/uptime").ok()?;
        let seconds: f64 = uptime.split_whitespace().next()?.parse().ok()?;
        Some(Self { id: id.trim().to_owned(), uptime: (seconds * 1000.0) as i64, read_at: Time::now() })
    }

    fn of_this_process() -> Self {
        Self { id: random_hex::<8>(), uptime: 0, read_at: Time::now() }
    }
}

pub(super) fn in_zone(date: i64, zone: &TimeZone) -> ZonedDateTime {
    Timestamp::from_millisecond(date).unwrap_or(Timestamp::UNIX_EPOCH).to_zoned_datetime(zone.clone())
}

/// Returns a date in the form in which all results show one.
pub(super) fn show(date: i64, zone: &TimeZone) -> String {
    in_zone(date, zone).strftime("%Y-%m-%dT%H:%M:%S%:z").to_string()
}
