//! When timers and schedules are due. It reads no clock, and touches no file.

use std::time::Duration;

use croner::{
    Cron,
    errors::CronError,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::tz::TimeZone;

use super::{
    Moment, clock,
    rule::{Rule, When},
};

/// No call of a run is sent more than this many milliseconds after the run was due.
pub(super) const MAX_LATENESS_MS: i64 = 5 * 60_000;
/// If the clock is set back by less than this, a schedule waits until it has passed its last run again. If by more,
/// that run is taken to have been on a wrong date.
const MAX_SETBACK_MS: i64 = 24 * 3_600_000;
/// A schedule remembers this many runs. At one a minute they span more than the greatest lateness.
const REMEMBERED_RUNS: usize = 8;
/// The two clocks drift apart a little without anyone setting the date.
const DRIFT_MS: i64 = 2000;

/// What the clocks say.
pub(super) struct Now {
    pub moment: Moment,
    pub zone: TimeZone,
    pub knows_date: bool,
}

/// The dates of a rule that have come.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Due {
    /// This is the first of those that are too late, or that a later one has overtaken.
    pub missed: Option<i64>,
    pub run: Option<i64>,
}

pub(super) fn parse_cron(text: &str) -> Result<Cron, CronError> {
    let builder = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
    // With this, `30 2,14 * * *` too runs once when the clocks change, and not only a schedule with a single time.
    builder.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(text)
}

impl Rule {
    /// Returns the date of its next run, by the clock as it is set now.
    pub fn next_run(&self, now: &Moment) -> Option<i64> {
        let stored = self.state.next?;
        match self.when {
            When::Timer(delay) if self.goes_by_uptime(now) => Some(now.date + self.added.uptime + delay - now.uptime),
            _ => Some(stored),
        }
    }

    /// Returns the time until its next run, if that is still to come.
    pub fn time_left(&self, now: &Moment) -> Option<Duration> {
        let next = self.next_run(now)?;
        (next > now.date).then(|| Duration::from_millis(next.abs_diff(now.date)))
    }

    pub fn is_due(&self, now: &Now) -> bool {
        let can_tell = now.knows_date || self.goes_by_uptime(&now.moment);
        can_tell && self.next_run(&now.moment).is_some_and(|next| next <= now.moment.date)
    }

    /// Moves the rule past every date that has come. Each date is returned by one call at most.
    pub fn take_due(&mut self, now: &Now) -> Due {
        let Some(first) = self.next_run(&now.moment) else { return Due::default() };
        if !self.is_due(now) {
            return Due::default();
        }
        let date = now.moment.date;
        let mut run = (date - first <= MAX_LATENESS_MS).then_some(first);
        let mut next = self.next_in_schedule(first.max(date - MAX_LATENESS_MS - 1), &now.zone);
        while let Some(later) = next
            && later <= date
        {
            run = Some(later);
            next = self.next_in_schedule(later, &now.zone);
        }
        self.state.next = next;
        self.state.taken.extend(run);
        if self.state.taken.len() > REMEMBERED_RUNS {
            self.state.taken.remove(0);
        }
        Due { missed: (run != Some(first)).then_some(first), run }
    }

    /// Returns another date for the next run, if the clock has been set or the time zone changed since it was stored.
    pub fn corrected_next(&self, now: &Now) -> Option<i64> {
        let stored = self.state.next?;
        let date = now.moment.date;
        // A date from well before the rule was made is wrong, and nothing is planned by it.
        if !now.knows_date || date < self.added.date - MAX_SETBACK_MS || self.is_due(now) {
            return None;
        }
        let next = match self.when {
            When::Cron(_) => self.next_in_schedule(date, &now.zone)?,
            _ => self.next_run(&now.moment)?,
        };
        ((next - stored).abs() > DRIFT_MS).then_some(next)
    }

    /// Returns the first date of its schedule after `after` that it has not had yet.
    pub fn next_in_schedule(&self, mut after: i64, zone: &TimeZone) -> Option<i64> {
        let When::Cron(text) = &self.when else { return None };
        let cron = parse_cron(text).ok()?;
        loop {
            let whole_second = clock::in_zone(after - after.rem_euclid(1000), zone);
            let next = cron.find_next_occurrence(&whole_second, false).ok()?.timestamp().as_millisecond();
            match self.state.taken.iter().filter(|taken| (next..next + MAX_SETBACK_MS).contains(taken)).max() {
                Some(taken) => after = *taken,
                None => return Some(next),
            }
        }
    }

    /// Returns true for a timer that was made since the last boot. Setting the clock does not move such a one.
    fn goes_by_uptime(&self, now: &Moment) -> bool {
        matches!(self.when, When::Timer(_)) && self.added.boot == now.boot
    }
}
