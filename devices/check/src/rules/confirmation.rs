//! Methods that wait for a person at the device, whichever stage has called them.

use std::time::Duration;

use bmahs_protocol::{Dialect, Envelope};
use serde_json::Value;

use crate::{
    exchange::Exchange,
    json::ReadFields,
    point::{CheckResult, NotPassed, Point, ensure, points},
    probe::Probe,
};

points! {
    20 Must WAITS "Leave a method in `confirm` unanswered until a person approves at the device, then carry it out."
    20 Must REFUSAL "When the person refuses, answer `denied` with `retryable` false (1.0: true)."
    20 Must TIMEOUT "When nobody confirms within `confirm_timeout`, answer `denied` with `retryable` true."
}

pub(super) const NO_CONFIRM: &str = "No method needs confirmation.";
/// Nobody notices a prompt and presses a button faster than this.
const MIN_REACTION_TIME: Duration = Duration::from_millis(400);

pub fn review(probe: &Probe) {
    let security = &probe.hello.security;
    if security.confirm.is_empty() {
        return probe.skip(POINTS, NotPassed::not_applicable(NO_CONFIRM));
    }
    let mut judged = Vec::new();
    for exchange in &probe.history.lock().exchanges {
        let action = &exchange.request.action;
        if !security.denies(action)
            && let Some(timeout) = security.confirmation(action)
            && let Some(point) = point_shown_by(exchange, timeout)
        {
            probe.judge(point, &exchange.transcript, || judge(probe, point, exchange));
            judged.push(point);
        }
    }
    for (point, how) in [(WAITS, "approve it"), (REFUSAL, "refuse it"), (TIMEOUT, "leave it unanswered")] {
        if !judged.contains(&point) {
            probe.skip(&[point], NotPassed::Untested(format!("Allow a method in `confirm`, and {how} at the device.")));
        }
    }
}

/// Returns the point for the way in which a call ended, if the call got as far as the person.
fn point_shown_by(exchange: &Exchange, confirm_timeout: Duration) -> Option<&'static Point> {
    if exchange.result().is_ok() {
        Some(WAITS)
    } else if exchange.took + Duration::from_secs(1) >= confirm_timeout {
        Some(TIMEOUT)
    } else if exchange.is_refused_as(&["denied"]) {
        Some(REFUSAL)
    } else {
        None
    }
}

fn judge(probe: &Probe, point: &Point, exchange: &Exchange) -> CheckResult {
    let name = exchange.name();
    let took = exchange.took;
    if point == WAITS {
        ensure!(
            took >= MIN_REACTION_TIME,
            "{name} succeeded after {} ms, before anyone could approve.",
            took.as_millis()
        );
        return Ok(());
    }
    exchange.expect_refusal("A request that nobody confirmed", &["denied"])?;
    let expected = point == TIMEOUT || probe.dialect() < Dialect::V1_1;
    let retryable = exchange.details().map_or(&Value::Null, |details| details.at("retryable"));
    let is_optional = retryable.is_null() && exchange.envelope == Envelope::Flat;
    ensure!(
        retryable == expected || is_optional,
        "{name} was denied after {} s with `retryable`: {retryable}.",
        took.as_secs()
    );
    Ok(())
}
