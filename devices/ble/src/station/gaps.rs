//! Works out when a radio could not hear, and when something that reaches us now was really heard. It reads no clock.

use std::time::Duration;

use crate::clock::Time;

/// The scanner asks for gaps every second. If it has not for this long, the process was stopped or the machine slept.
const SUSPENSION_THRESHOLD: Duration = Duration::from_secs(5);
/// After a suspension, the system takes no longer than this to hand over what it kept for us.
const CATCH_UP_TIME: Duration = Duration::from_secs(1);
/// A sensor repeats each packet for longer than this, so a shorter break in the scan loses nothing. The system makes
/// such breaks itself.
const MAX_HARMLESS_BREAK: Duration = Duration::from_millis(250);

/// A gap is a time in which advertisements may have been lost: the scan was not running, or the process was not.
pub struct GapTracker {
    scan: ScanState,
    /// This process last showed at this moment that it was running.
    last_awake: Time,
    suspension: Option<Suspension>,
    /// There has been a gap that nobody has been told of.
    has_unreported_gap: bool,
    last_gap: Option<Time>,
}

#[derive(Clone, Copy)]
enum ScanState {
    /// The scan runs, or is being started for the first time.
    Running,
    /// The scan was stopped at this moment, to start again at once.
    Restarting(Time),
    Stopped,
}

#[derive(Clone, Copy)]
struct Suspension {
    began: Time,
    ended: Time,
}

impl GapTracker {
    pub fn new(now: Time) -> Self {
        Self { scan: ScanState::Running, last_awake: now, suspension: None, has_unreported_gap: false, last_gap: None }
    }

    /// Returns the time to give something that arrived `at`. If it may have waited through a suspension, its age is
    /// not known, and it gets the greatest that it can have.
    pub fn heard_at(&mut self, at: Time) -> Time {
        self.note_awake(at);
        match self.suspension {
            Some(Suspension { began, ended }) if at > began && ended.age(at) < CATCH_UP_TIME => began,
            _ => at,
        }
    }

    /// Returns how much longer the process may still be reading what came during a suspension.
    pub fn catch_up_time_left(&mut self, now: Time) -> Duration {
        self.note_awake(now);
        match self.suspension {
            Some(suspension) => CATCH_UP_TIME.saturating_sub(suspension.ended.age(now)),
            None => Duration::ZERO,
        }
    }

    /// Notes that the scan is to start again at once.
    pub fn note_restart(&mut self, now: Time) {
        self.scan = ScanState::Restarting(now);
    }

    /// Notes that the scan has failed, or has to make way.
    pub fn note_stop(&mut self) {
        self.scan = ScanState::Stopped;
    }

    /// Notes that the scan runs again.
    pub fn note_resume(&mut self, now: Time) {
        if self.is_in_gap(now) {
            self.has_unreported_gap = true;
        }
        self.scan = ScanState::Running;
    }

    /// Notes a gap that was found in another way, such as by the radio itself.
    pub fn note_gap(&mut self) {
        self.has_unreported_gap = true;
    }

    /// Returns true if there is a gap now, or has been one since the last call.
    pub fn take_gap(&mut self, now: Time) -> bool {
        self.note_awake(now);
        let has_gap = self.has_unreported_gap || self.is_in_gap(now);
        self.has_unreported_gap = false;
        if has_gap {
            self.last_gap = Some(now);
        }
        has_gap
    }

    pub fn has_gap_since(&mut self, since: Time, now: Time) -> bool {
        self.note_awake(now);
        self.has_unreported_gap || self.is_in_gap(now) || self.last_gap.is_some_and(|gap| gap > since)
    }

    fn is_in_gap(&self, now: Time) -> bool {
        match self.scan {
            ScanState::Running => false,
            ScanState::Restarting(since) => since.age(now) > MAX_HARMLESS_BREAK,
            ScanState::Stopped => true,
        }
    }

    fn note_awake(&mut self, now: Time) {
        if now <= self.last_awake {
            return;
        }
        if self.last_awake.age(now) > SUSPENSION_THRESHOLD {
            self.suspension = Some(Suspension { began: self.last_awake, ended: now });
            self.has_unreported_gap = true;
        }
        self.last_awake = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: i64) -> Time {
        Time::from(millis)
    }

    #[test]
    fn what_waited_through_a_suspension_is_as_old_as_that() {
        let mut gaps = GapTracker::new(at(0));
        assert_eq!(gaps.heard_at(at(900)), at(900));
        assert!(!gaps.take_gap(at(1000)));
        assert_eq!(gaps.heard_at(at(71_000)), at(1000));
        assert!(gaps.take_gap(at(71_001)));
        assert_eq!(gaps.heard_at(at(71_500)), at(1000));
        assert_eq!(gaps.catch_up_time_left(at(71_600)), Duration::from_millis(400));
        assert_eq!(gaps.heard_at(at(72_500)), at(72_500));
        assert!(!gaps.take_gap(at(73_000)));
    }

    #[test]
    fn a_restart_is_a_gap_only_if_it_is_slow_and_a_stop_always_is() {
        let mut gaps = GapTracker::new(at(0));
        gaps.note_restart(at(100));
        gaps.note_resume(at(200));
        assert!(!gaps.take_gap(at(200)));
        gaps.note_restart(at(300));
        gaps.note_resume(at(900));
        assert!(gaps.take_gap(at(900)));
        gaps.note_stop();
        gaps.note_resume(at(901));
        assert!(gaps.take_gap(at(901)));
        assert!(gaps.has_gap_since(at(500), at(1000)));
        assert!(!gaps.has_gap_since(at(950), at(1000)));
    }
}
