//! Schedules and crossings, with time as an argument.

use std::time::Duration;

use bmahs_protocol::fields;
use jiff::{Timestamp, tz::TimeZone};
use tokio::time::Instant;

use super::{
    Moment, clock,
    crossing::Crossing,
    rule::{Condition, Maker, ReadingTrigger, Rule, RuleState, When},
    schedule::{Due, Now},
};
use crate::values::CompactValue;

const MINUTE: i64 = 60_000;

fn berlin() -> TimeZone {
    TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
}

fn date(text: &str) -> i64 {
    text.parse::<Timestamp>().unwrap().as_millisecond()
}

fn at(date: i64) -> Now {
    Now { moment: Moment { date, boot: "later".into(), uptime: 0 }, zone: berlin(), knows_date: true }
}

fn rule(when: When, added: i64) -> Rule {
    let maker = Maker {
        agent_id: "ann".into(),
        actor: bmahs_source::Actor::default(),
        credential_id: None,
        settings_origin: String::new(),
        allow: Vec::new(),
        deny: Vec::new(),
    };
    let added = Moment { date: added, boot: "first".into(), uptime: 0 };
    let state = RuleState::default();
    let mut rule = Rule {
        id: String::new(),
        name: "test".into(),
        when,
        calls: [].into(),
        devices: Default::default(),
        maker,
        added,
        state,
    };
    rule.state.next = match rule.when {
        When::Timer(delay) => Some(rule.added.date + delay),
        _ => rule.next_in_schedule(rule.added.date, &berlin()),
    };
    rule
}

/// Lets the clock show each of `dates` in turn, and returns the runs.
fn runs(rule: &mut Rule, dates: impl Iterator<Item = i64>) -> Vec<String> {
    let mut runs = Vec::new();
    for date in dates {
        runs.extend(rule.take_due(&at(date)).run.map(|run| clock::show(run, &berlin())));
        if let Some(next) = rule.corrected_next(&at(date)) {
            rule.state.next = Some(next);
        }
    }
    runs
}

fn minutes(from: &str, count: i64) -> impl Iterator<Item = i64> {
    let from = date(from);
    (0..count).map(move |minute| from + minute * MINUTE + 137)
}

fn runs_of_a_day(cron: &str, from: &str) -> Vec<String> {
    runs(&mut rule(When::Cron(cron.into()), date(from)), minutes(from, 20 * 60))
}

#[test]
fn a_time_that_spring_skips_runs_once_when_the_clocks_have_changed() {
    assert_eq!(runs_of_a_day("30 2 * * *", "2027-03-27T20:00Z"), ["2027-03-28T03:00:00+02:00"]);
    let twice_a_day = runs_of_a_day("30 2,14 * * *", "2027-03-27T20:00Z");
    assert_eq!(twice_a_day, ["2027-03-28T03:00:00+02:00", "2027-03-28T14:30:00+02:00"]);
}

#[test]
fn a_time_that_autumn_repeats_runs_once() {
    assert_eq!(runs_of_a_day("30 2 * * *", "2027-10-30T20:00Z"), ["2027-10-31T02:30:00+02:00"]);
    let twice_a_day = runs_of_a_day("30 2,14 * * *", "2027-10-30T20:00Z");
    assert_eq!(twice_a_day, ["2027-10-31T02:30:00+02:00", "2027-10-31T14:30:00+01:00"]);
}

#[test]
fn an_interval_keeps_its_pace_through_both_changes() {
    for from in ["2027-03-27T20:00Z", "2027-10-30T20:00Z"] {
        assert_eq!(runs_of_a_day("*/30 * * * *", from).len(), 39);
    }
}

#[test]
fn at_means_the_time_on_the_wall_across_both_changes() {
    let parse = |now: &str| When::parse(&fields! { "at": "07:00" }, &clock::in_zone(date(now), &berlin())).unwrap();
    assert_eq!(parse("2027-03-27T20:00Z"), When::At(date("2027-03-28T05:00Z")));
    assert_eq!(parse("2027-10-30T20:00Z"), When::At(date("2027-10-31T06:00Z")));
}

#[test]
fn five_minutes_late_still_runs_and_more_is_missed() {
    let due = date("2027-01-05T22:00Z");
    let nightly = || rule(When::Cron("0 23 * * *".into()), due - MINUTE);
    assert_eq!(nightly().take_due(&at(due - 1)), Due::default());
    assert_eq!(nightly().take_due(&at(due + 5 * MINUTE)), Due { missed: None, run: Some(due) });
    assert_eq!(nightly().take_due(&at(due + 5 * MINUTE + 1)), Due { missed: Some(due), run: None });
    let week_later = due + 7 * 24 * 60 * MINUTE;
    assert_eq!(nightly().take_due(&at(week_later)), Due { missed: Some(due), run: Some(week_later) });
}

#[test]
fn a_clock_that_is_set_back_repeats_nothing() {
    let mut nightly = rule(When::Cron("0 23 * * *".into()), date("2027-01-05T21:00Z"));
    let dates = minutes("2027-01-05T21:50Z", 20).chain(minutes("2027-01-05T19:00Z", 28 * 60));
    assert_eq!(runs(&mut nightly, dates), ["2027-01-05T23:00:00+01:00", "2027-01-06T23:00:00+01:00"]);
}

#[test]
fn a_schedule_outlasts_a_visit_to_a_wrong_year() {
    for (wrong, runs_there) in [("2036-01-05T21:58Z", 1), ("2021-01-05T21:58Z", 0)] {
        let mut nightly = rule(When::Cron("0 23 * * *".into()), date("2027-01-05T21:00Z"));
        assert_eq!(runs(&mut nightly, minutes("2027-01-05T21:58Z", 3)).len(), 1);
        assert_eq!(runs(&mut nightly, minutes(wrong, 3)).len(), runs_there);
        assert_eq!(runs(&mut nightly, minutes("2027-01-05T22:02Z", 25 * 60)), ["2027-01-06T23:00:00+01:00"]);
    }
}

#[test]
fn nothing_is_due_by_a_date_that_is_not_known_except_a_timer_of_this_boot() {
    let added = date("2027-01-05T21:00Z");
    let timer = rule(When::Timer(20 * MINUTE), added);
    assert!(!timer.is_due(&Now { knows_date: false, ..at(added + 20 * MINUTE) }));
    assert!(timer.is_due(&at(added + 20 * MINUTE)));

    let same_boot = |date, uptime| Now { moment: Moment { date, boot: "first".into(), uptime }, ..at(0) };
    assert!(!timer.is_due(&same_boot(added + 60 * MINUTE, 19 * MINUTE)));
    assert!(timer.is_due(&Now { knows_date: false, ..same_boot(0, 20 * MINUTE) }));
}

#[test]
fn a_when_that_is_unclear_is_refused() {
    let now = clock::in_zone(date("2027-01-05T21:00Z"), &berlin());
    for unclear in [
        fields! { "in": 20 },
        fields! { "in": "20" },
        fields! { "in": "-5m" },
        fields! { "in": "0s" },
        fields! { "in": "5m", "at": "23:00" },
        fields! { "at": "tomorrow" },
        fields! { "at": "2027-01-05T21:00" },
        fields! { "cron": "* * * * * *" },
        fields! { "cron": "0 25 * * *" },
        fields! { "device": "a", "reading": "b" },
        fields! { "device": "a", "reading": "b", "above": 1, "below": 5 },
        fields! { "device": "a", "reading": "b", "above": "NaN" },
        fields! { "device": "a", "event": "b", "for": "5m" },
    ] {
        assert!(When::parse(&unclear, &now).is_err(), "{unclear:?}");
    }
}

/// Gives a trigger one value a minute, and returns the minutes in which it fires. NaN is a minute of silence.
fn firings(condition: Condition, hold_minutes: u64, is_temperature: bool, values: &[f64]) -> Vec<u64> {
    let hold = hold_minutes * 60_000;
    let trigger = ReadingTrigger { device: String::new(), reading: String::new(), condition, hold };
    let mut crossing = Crossing::new(&trigger);
    let start = Instant::now();
    let mut firings = Vec::new();
    for (minute, value) in (0..).zip(values) {
        let Some(value) = serde_json::Number::from_f64(*value).map(CompactValue::Number) else { continue };
        let side = trigger.condition.side_of_value(&value, is_temperature).unwrap();
        if crossing.observe(side, start + Duration::from_secs(60 * minute)) {
            firings.push(minute);
        }
    }
    firings
}

#[test]
fn a_value_that_wavers_round_its_threshold_fires_once() {
    assert_eq!(firings(Condition::Below(17.0), 0, true, &[17.2, 16.9, 17.1, 16.9, 17.4, 16.8, 17.5, 16.9]), [1, 7]);
    assert_eq!(firings(Condition::Below(0.0), 0, true, &[0.1, -0.1, 0.1, -0.1]), [1]);
    assert_eq!(firings(Condition::Above(1000.0), 0, false, &[990.0, 1001.0, 985.0, 1002.0, 970.0, 1003.0]), [1, 5]);
    assert_eq!(firings(Condition::Above(0.0), 0, false, &[0.0, 40.0, 0.0, 40.0]), [1, 3]);
}

#[test]
fn a_value_that_cannot_leave_the_margin_fires_again_after_an_hour_there() {
    let values = [&[100.0, 99.0][..], &[100.0; 61], &[99.0]].concat();
    assert_eq!(firings(Condition::Below(100.0), 0, false, &values), [1, 63]);
    let told_once = [&[100.0, 99.0, 100.0][..], &[f64::NAN; 60], &[99.0]].concat();
    assert_eq!(firings(Condition::Below(100.0), 0, false, &told_once), [1, 63]);
}

#[test]
fn the_first_value_is_no_crossing() {
    assert_eq!(firings(Condition::Below(17.0), 0, true, &[15.0, 14.0, 18.0, 16.0]), [3]);
}

#[test]
fn for_needs_the_condition_to_hold_throughout() {
    assert_eq!(firings(Condition::Equals(1.into()), 2, false, &[0.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 1.0]), [6]);
}
