//! Lets the reports of proxies gather while they come in a steady stream, as they do in a crowded place.
//!
//! Waking the radios' thread costs more than handling a report. A socket wakes it even if no task reads, so the whole
//! thread has to pause.

use std::time::{Duration, Instant};

/// A wait for work that ends sooner than this is short.
const SHORT_WAIT: Duration = Duration::from_millis(15);
/// So many short waits in a row make a stream.
const STREAM_STREAK: u32 = 100;
/// A proxy in a quiet place holds a packet back for at least twice as long, to fill a batch.
const PAUSE: Duration = Duration::from_millis(50);
/// A thread that has worked for this long may have a backlog, which a pause would only let grow.
const LONG_WORK: Duration = Duration::from_millis(2);

/// Follows a thread that works and waits in turn. It reads no clock.
pub struct Pacing {
    /// The thread began its latest work or wait at this moment.
    since: Instant,
    short_waits: u32,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self { since: now, short_waits: 0 }
    }

    /// Notes that the thread has found work.
    pub fn begin_work(&mut self, now: Instant) {
        let was_short = now.saturating_duration_since(self.since) < SHORT_WAIT;
        self.short_waits = if was_short { self.short_waits.saturating_add(1) } else { 0 };
        self.since = now;
    }

    /// Notes that the thread has run out of work, and returns how long to pause before it looks for more.
    pub fn end_work(&mut self, now: Instant, can_pause: impl FnOnce() -> bool) -> Duration {
        let was_brief = now.saturating_duration_since(self.since) < LONG_WORK;
        let pause = if self.short_waits >= STREAM_STREAK && was_brief && can_pause() { PAUSE } else { Duration::ZERO };
        self.since = now + pause;
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Thread {
        pacing: Pacing,
        now: Instant,
    }

    impl Thread {
        fn in_stream() -> Self {
            let now = Instant::now();
            let mut thread = Self { pacing: Pacing::new(now), now };
            for _ in 1..STREAM_STREAK {
                assert_eq!(thread.turn(8, 0, true), Duration::ZERO);
            }
            assert_eq!(thread.turn(8, 0, true), PAUSE);
            thread
        }

        /// Waits and works for these milliseconds, and returns the pause that follows.
        fn turn(&mut self, wait: u64, work: u64, can_pause: bool) -> Duration {
            self.now += Duration::from_millis(wait);
            self.pacing.begin_work(self.now);
            self.now += Duration::from_millis(work);
            let pause = self.pacing.end_work(self.now, || can_pause);
            self.now += pause;
            pause
        }
    }

    #[test]
    fn a_stream_is_paced_until_it_breaks_off() {
        let mut thread = Thread::in_stream();
        assert_eq!(thread.turn(0, 1, true), PAUSE);
        assert_eq!(thread.turn(20, 0, true), Duration::ZERO);
        assert_eq!(thread.turn(0, 0, true), Duration::ZERO);
    }

    #[test]
    fn there_is_no_pause_without_leave_or_in_a_backlog() {
        let mut thread = Thread::in_stream();
        assert_eq!(thread.turn(0, 0, false), Duration::ZERO);
        assert_eq!(thread.turn(0, 5, true), Duration::ZERO);
        assert_eq!(thread.turn(0, 0, true), PAUSE);
    }
}
