//! Noticing that the process has stood still, as under Ctrl-Z or while the machine sleeps.
//!
//! What devices sent meanwhile is read all at once afterwards, and looks new. All times are milliseconds of uptime.

/// The runner never waits for this long by itself.
const MIN_STALL_MS: i64 = 10_000;
/// Whatever had been waiting has been read by this long after a stall.
const CATCHING_UP_MS: i64 = 2000;

#[derive(Default)]
pub(super) struct Heartbeat {
    last_beat: Option<i64>,
    last_stall: Option<std::ops::Range<i64>>,
}

impl Heartbeat {
    /// Notes that the process runs. Returns for how long a report that comes now may have been waiting.
    pub fn beat(&mut self, now: i64) -> i64 {
        if let Some(last_beat) = self.last_beat.replace(now)
            && now - last_beat >= MIN_STALL_MS
        {
            self.last_stall = Some(last_beat..now);
        }
        match &self.last_stall {
            Some(stall) if now - stall.end <= CATCHING_UP_MS => now - stall.start,
            _ => 0,
        }
    }
}
