//! Methods that wait for a person at the device, whichever stage has called them.

use std::time::Duration;

use bmahs_protocol::{Dialect, Envelope};
use serde_json::Value;

use crate::{
    answer::Answer,
    point::{Judged, Miss, Point, ensure, points},
    probe::Probe,
    shape::Read,
};

points! {
    20 Must WAITS "Leave a method in `confirm` unanswered until a person approves at the device, then carry it out."
    20 Must REFUSAL "When the person refuses, answer `denied` with `retryable` false (1.0: true)."
    20 Must TIMEOUT "When nobody confirms within `confirm_timeout`, answer `denied` with `retryable` true."
}

pub(super) const NO_CONFIRM: &str = "No method needs confirmation.";
/// Nobody notices a prompt and presses a button faster.
const REACTION: Duration = Duration::from_millis(400);

pub fn review(probe: &Probe) {
    let security = &probe.hello.security;
    if security.confirm.is_empty() {
        return probe.skip(POINTS, Miss::exempt(NO_CONFIRM));
    }
    let mut seen = Vec::new();
    for answer in &probe.history.lock().answers {
        let limit = security.confirmation(&answer.ask.action).filter(|_| !security.denies(&answer.ask.action));
        if let Some(point) = limit.and_then(|limit| ending(answer, limit)) {
            probe.judge(point, &answer.said, || judge(probe, point, answer));
            seen.push(point);
        }
    }
    for (point, how) in [(WAITS, "approve it"), (REFUSAL, "refuse it"), (TIMEOUT, "leave it unanswered")] {
        if !seen.contains(&point) {
            probe.skip(&[point], Miss::Unseen(format!("Allow a method in `confirm`, and {how} at the device.")));
        }
    }
}

/// Which of the three endings a call shows, if it got as far as the person.
fn ending(answer: &Answer, limit: Duration) -> Option<&'static Point> {
    match answer.code().as_deref() {
        _ if answer.result().is_ok() => Some(WAITS),
        _ if answer.took + Duration::from_secs(1) >= limit => Some(TIMEOUT),
        Some("denied") => Some(REFUSAL),
        _ => None,
    }
}

fn judge(probe: &Probe, point: &Point, answer: &Answer) -> Judged {
    let (name, took) = (answer.name(), answer.took);
    if point == WAITS {
        ensure!(took >= REACTION, "{name} succeeded after {} ms, before anyone could approve.", took.as_millis());
        return Ok(());
    }
    answer.expect_refusal("A request that nobody confirmed", &["denied"])?;
    let right = point == TIMEOUT || probe.dialect() < Dialect::V1_1;
    let retryable = answer.details().map_or(&Value::Null, |details| details.at("retryable"));
    let is_optional = retryable.is_null() && answer.envelope == Envelope::Flat;
    ensure!(
        retryable == right || is_optional,
        "{name} was denied after {} s with `retryable`: {retryable}.",
        took.as_secs()
    );
    Ok(())
}
