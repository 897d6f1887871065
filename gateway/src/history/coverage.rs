//! When a device was watched, so that a change of it would have been noticed.

use std::{collections::VecDeque, ops::Range, time::Duration};

use bmahs_source::clock::Time;

use super::reading::MAX_UNCOUNTED;

/// A device that has to be read counts as watched between two reads that are no further apart than this.
const MAX_READ_GAP: Duration = Duration::from_secs(120);
/// A shorter time of watching is only a glance, and a shorter gap is not worth telling.
pub(super) const MIN_SPELL: Duration = Duration::from_secs(5);
const MAX_UNSAVED_SPELLS: usize = 100;

#[derive(Default)]
pub(super) struct Coverage {
    ended: VecDeque<Range<Time>>,
    /// This reaches as far as the device is known to have been watched, and may still grow.
    current: Option<Range<Time>>,
    /// The current spell has been saved up to here.
    saved_until: Option<Time>,
    /// A device that reports by itself last did so at this time, and may stay silent for so long.
    last_report: Option<(Time, Duration)>,
    /// This many waits and rules are listening to its events.
    listeners: u32,
}

impl Coverage {
    /// Notes that the device has been read.
    pub fn note_read(&mut self, at: Time) {
        self.advance(at);
        match &mut self.current {
            Some(current) if at <= current.end => {}
            Some(current) if current.end.age(at) <= MAX_READ_GAP => current.end = at,
            _ => self.restart(at),
        }
    }

    /// Notes that from `now` on, the device is heard for as long as the report that it has made holds.
    pub fn note_report(&mut self, measured: Time, lifetime: Duration, now: Time) {
        self.advance(now);
        self.current.get_or_insert(now..now);
        let latest = self.last_report.map_or(measured, |(known, _)| known.max(measured));
        self.last_report = Some((latest, lifetime));
    }

    pub fn add_listener(&mut self, now: Time) {
        self.note_read(now);
        self.listeners += 1;
    }

    pub fn remove_listener(&mut self, now: Time) {
        self.advance(now);
        self.listeners = self.listeners.saturating_sub(1);
        self.note_doubt();
    }

    /// Notes that the next read will not show what has happened since the last.
    pub fn note_doubt(&mut self) {
        if !self.is_heard() {
            self.end();
        }
    }

    pub fn note_gone(&mut self, now: Time) {
        self.advance(now);
        self.last_report = None;
        self.note_doubt();
    }

    /// Notes that nothing could be heard lately. Nobody knows since when, so the spell ends where it was last known to hold.
    pub fn note_outage(&mut self, now: Time) {
        if self.is_heard() { self.restart(now) } else { self.end() }
    }

    /// Takes back the time after `since`, in which the device has turned out to be cut off.
    pub fn note_silence(&mut self, since: Time, now: Time) {
        self.advance(now);
        self.note_outage(now);
        for spell in &mut self.ended {
            spell.end = spell.end.min(since).max(spell.start);
        }
        self.ended.retain(is_long);
    }

    /// Lets the current spell grow by the time for which the device would have been heard.
    pub fn advance(&mut self, now: Time) {
        let is_heard = self.is_heard();
        let Some(current) = self.current.as_mut().filter(|current| is_heard && current.end < now) else { return };
        if current.end.age(now) > MAX_UNCOUNTED {
            self.restart(now);
            return;
        }
        let overdue = match self.last_report {
            Some((measured, lifetime)) if self.listeners == 0 => measured.age(now).saturating_sub(lifetime),
            _ => Duration::ZERO,
        };
        current.end = current.end.max(now.earlier_by(overdue));
        if !overdue.is_zero() {
            self.last_report = None;
            self.end();
        }
    }

    /// Returns true if the device is heard without being read.
    pub fn is_heard(&self) -> bool {
        self.listeners > 0 || self.last_report.is_some()
    }

    pub fn unsaved(&self) -> Vec<Range<Time>> {
        let current = self.current.iter().filter(|current| is_long(current) && Some(current.end) != self.saved_until);
        self.ended.iter().chain(current).cloned().collect()
    }

    pub fn mark_saved(&mut self) {
        self.ended = VecDeque::new();
        self.saved_until = self.current.as_ref().map(|current| current.end);
    }

    /// Keeps a spell until it is saved, if it is long enough.
    pub fn keep(&mut self, spell: Range<Time>) {
        if !is_long(&spell) {
            return;
        }
        if self.ended.len() == MAX_UNSAVED_SPELLS {
            self.ended.pop_front();
        }
        self.ended.push_back(spell);
    }

    fn end(&mut self) {
        if let Some(spell) = self.current.take() {
            self.keep(spell);
        }
    }

    fn restart(&mut self, now: Time) {
        self.end();
        self.current = Some(now..now);
    }
}

fn is_long(spell: &Range<Time>) -> bool {
    spell.start.age(spell.end) >= MIN_SPELL
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Time {
        Time::from(1_800_000_000_000 + 1000 * seconds)
    }

    #[test]
    fn a_device_that_is_read_is_watched_only_between_reads_that_are_close() {
        let mut coverage = Coverage::default();
        for second in [0, 60, 120, 500, 900, 960] {
            coverage.note_read(at(second));
        }
        coverage.note_doubt();
        coverage.note_read(at(990));
        coverage.advance(at(1050));
        assert_eq!(coverage.unsaved(), [at(0)..at(120), at(900)..at(960)]);
    }

    #[test]
    fn a_device_that_reports_is_watched_until_it_is_overdue_but_not_through_an_outage_or_a_sleep() {
        let mut coverage = Coverage::default();
        coverage.note_report(at(0), Duration::from_secs(2000), at(0));
        coverage.advance(at(300));
        for second in [400, 402, 404] {
            coverage.note_outage(at(second));
        }
        for second in [600, 1500, 1800, 2100, 2400] {
            coverage.advance(at(second));
        }
        assert_eq!(coverage.unsaved(), [at(0)..at(300), at(404)..at(600), at(1500)..at(2000)]);
    }

    #[test]
    fn a_silence_was_no_time_of_watching_although_the_connection_stayed_open() {
        let mut coverage = Coverage::default();
        coverage.add_listener(at(0));
        coverage.note_silence(at(20), at(60));
        coverage.advance(at(100));
        assert_eq!(coverage.unsaved(), [at(0)..at(20), at(60)..at(100)]);
    }

    #[test]
    fn a_device_is_watched_while_anyone_listens_to_it() {
        let mut coverage = Coverage::default();
        coverage.add_listener(at(0));
        coverage.add_listener(at(10));
        coverage.remove_listener(at(20));
        coverage.remove_listener(at(200));
        coverage.advance(at(300));
        assert_eq!(coverage.unsaved(), [at(0)..at(200)]);
    }
}
