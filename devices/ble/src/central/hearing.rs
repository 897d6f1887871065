//! When the radio could not hear, and when something that reaches us now was really heard. It reads no clock.

use std::time::Duration;

use crate::clock::Time;

/// The scanner looks in every second. If it has not for this long, the process was stopped or the machine slept.
const SUSPENDED: Duration = Duration::from_secs(5);
/// After that, the system takes no longer than this to hand over what it kept for us.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// A sensor repeats each packet for longer than this, so a shorter break in the scan loses nothing. The system makes
/// such breaks itself.
const HARMLESS_BREAK: Duration = Duration::from_millis(250);

pub struct Hearing {
    scan: Scan,
    /// When this process last showed that it was running.
    awake: Time,
    suspension: Option<Suspension>,
    /// There has been a gap that nobody has been told of.
    has_unreported_gap: bool,
    last_gap: Option<Time>,
}

#[derive(Clone, Copy)]
enum Scan {
    /// It runs, or is being started for the first time.
    Running,
    Restarting(Time),
    Stopped,
}

#[derive(Clone, Copy)]
struct Suspension {
    began: Time,
    ended: Time,
}

impl Hearing {
    pub fn new(now: Time) -> Self {
        Self { scan: Scan::Running, awake: now, suspension: None, has_unreported_gap: false, last_gap: None }
    }

    /// Returns the time to give something that arrived `at`. If it may have waited through a suspension, its age is
    /// not known, and it gets the greatest that it can have.
    pub fn heard_at(&mut self, at: Time) -> Time {
        self.note_awake(at);
        match self.suspension {
            Some(Suspension { began, ended }) if at > began && ended.age(at) < CATCHING_UP => began,
            _ => at,
        }
    }

    /// Returns how much longer the process may still be reading what came during a suspension.
    pub fn catching_up_for(&mut self, now: Time) -> Duration {
        self.note_awake(now);
        self.suspension.map_or(Duration::ZERO, |suspension| CATCHING_UP.saturating_sub(suspension.ended.age(now)))
    }

    /// Notes that the scan is to start again at once.
    pub fn restart(&mut self, now: Time) {
        self.scan = Scan::Restarting(now);
    }

    /// Notes that the scan has failed, or has to make way.
    pub fn stop(&mut self) {
        self.scan = Scan::Stopped;
    }

    pub fn resume(&mut self, now: Time) {
        self.has_unreported_gap |= self.is_deaf(now);
        self.scan = Scan::Running;
    }

    pub fn note_gap(&mut self) {
        self.has_unreported_gap = true;
    }

    /// Returns true if there is a gap now, or has been one since the last call.
    pub fn take_gap(&mut self, now: Time) -> bool {
        self.note_awake(now);
        let has_gap = std::mem::take(&mut self.has_unreported_gap) || self.is_deaf(now);
        if has_gap {
            self.last_gap = Some(now);
        }
        has_gap
    }

    pub fn has_gap_since(&mut self, since: Time, now: Time) -> bool {
        self.note_awake(now);
        self.has_unreported_gap || self.is_deaf(now) || self.last_gap.is_some_and(|gap| gap > since)
    }

    fn is_deaf(&self, now: Time) -> bool {
        match self.scan {
            Scan::Running => false,
            Scan::Restarting(since) => since.age(now) > HARMLESS_BREAK,
            Scan::Stopped => true,
        }
    }

    fn note_awake(&mut self, now: Time) {
        if now <= self.awake {
            return;
        }
        if self.awake.age(now) > SUSPENDED {
            self.suspension = Some(Suspension { began: self.awake, ended: now });
            self.has_unreported_gap = true;
        }
        self.awake = now;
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
        let mut hearing = Hearing::new(at(0));
        assert_eq!(hearing.heard_at(at(900)), at(900));
        assert!(!hearing.take_gap(at(1000)));
        assert_eq!(hearing.heard_at(at(71_000)), at(1000));
        assert!(hearing.take_gap(at(71_001)));
        assert_eq!(hearing.heard_at(at(71_500)), at(1000));
        assert_eq!(hearing.catching_up_for(at(71_600)), Duration::from_millis(400));
        assert_eq!(hearing.heard_at(at(72_500)), at(72_500));
        assert!(!hearing.take_gap(at(73_000)));
    }

    #[test]
    fn a_restart_is_a_gap_only_if_it_is_slow_and_a_stop_always_is() {
        let mut hearing = Hearing::new(at(0));
        hearing.restart(at(100));
        hearing.resume(at(200));
        assert!(!hearing.take_gap(at(200)));
        hearing.restart(at(300));
        hearing.resume(at(900));
        assert!(hearing.take_gap(at(900)));
        hearing.stop();
        hearing.resume(at(901));
        assert!(hearing.take_gap(at(901)));
        assert!(hearing.has_gap_since(at(500), at(1000)));
        assert!(!hearing.has_gap_since(at(950), at(1000)));
    }
}
