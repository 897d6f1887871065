//! Writes the results of `subscribe`, `observe` and `exchange`, which have notifications and an ending.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble_decode::Selector;
use bmahs_protocol::{Fields, fields};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Body, Bytes, Readings, object, put_duration, put_failure, result, tally, timestamp};
use crate::results::{Cleanup, Collected, Ending, Finished, Notification, Observation};

/// This is written as a notification. It borrows its parts, since a capture may have a million.
#[derive(Serialize)]
pub(super) struct NotificationJson<'a> {
    pub timestamp: &'a str,
    pub characteristic: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    pub data: Bytes<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decoded: Option<Readings<'a>>,
}

pub fn notification(notification: &Notification) -> Fields {
    object(&NotificationJson {
        timestamp: &timestamp(notification.at),
        characteristic: &notification.label.characteristic,
        selector: notification.label.selector,
        data: Bytes(&notification.data.bytes),
        decoded: notification.data.decoded.as_ref().map(Readings),
    })
}

/// Writes a result that has begun to listen for `duration`. It lacks its notifications and its ending.
pub fn listening(start: &Finished<impl Body>, duration: Duration) -> Fields {
    let mut result = result(start);
    result.insert("sample_duration_seconds".into(), duration.as_secs_f64().into());
    result
}

/// Writes the whole result of `subscribe`, `observe` or `exchange`.
pub fn collected(collected: &Collected<impl Body>) -> Fields {
    let mut result = listening(&collected.start, collected.duration);
    put_notifications(&mut result, collected.notifications.iter().map(|it| notification(it).into()).collect());
    put_ending(&mut result, &collected.ending);
    result
}

/// Writes what the summary of a capture keeps of its observation. With `has_gaps`, notifications are missing.
pub fn observed(
    observation: &Observation,
    duration: Duration,
    ending: &Ending,
    counts: &BTreeMap<String, usize>,
    has_gaps: bool,
) -> Fields {
    let mut summary = observation.to_fields();
    summary.shift_remove("profile_summary");
    summary.insert("sample_duration_seconds".into(), duration.as_secs_f64().into());
    if has_gaps {
        summary.insert("status".into(), "complete_with_failures".into());
    }
    put_ending(&mut summary, &Ending { cut_short: None, ..ending.clone() });
    summary.extend(fields! { "notification_count": counts.values().sum::<usize>(), "notification_counts": counts });
    summary
}

/// Makes the whole result from the pages that a background subscription gave. `last` may be an error object.
pub fn join_pages(mut first: Fields, last: &Value, notifications: Vec<Value>, dropped: u64, took: Duration) -> Fields {
    let mut ending = Fields::new();
    if let Some(cleanup) = last.get("cleanup") {
        ending.insert("cleanup".into(), cleanup.clone());
    }
    if dropped > 0 {
        ending.insert("dropped".into(), dropped.into());
    }
    if last["ok"] == false {
        let error = last.get("error").unwrap_or(last);
        ending.extend(fields! { "ok": false, "error": error, "exit_code": last["exit_code"] });
    }
    for key in ["subscription", "cursor", "waiting", "dropped", "ended"] {
        first.shift_remove(key);
    }
    put_notifications(&mut first, notifications);
    put_written_ending(&mut first, ending);
    put_duration(&mut first, took);
    first
}

/// Writes the value of the key `cleanup`.
pub fn cleanup(cleanup: &Cleanup) -> Fields {
    let Cleanup { started, errors } = cleanup;
    fields! {
        "ok": errors.is_empty(),
        "started_count": started,
        "stopped_count": started - errors.len(),
        "failure_count": errors.len(),
        "errors": errors,
    }
}

/// Puts notifications, with their counts, into the result of `subscribe`, `observe` or `exchange`.
pub fn put_notifications(result: &mut Fields, notifications: Vec<Value>) {
    put_counts(result, notifications.iter().map(|it| it["characteristic"].as_str().unwrap_or_default()));
    result.insert("notifications".into(), notifications.into());
}

/// Puts into a result the counts of its notifications, given the characteristic of each.
pub fn put_counts<'a>(result: &mut Fields, characteristics: impl ExactSizeIterator<Item = &'a str>) {
    result.insert("notification_count".into(), characteristics.len().into());
    if result.contains_key("subscriptions") {
        result.insert("notification_counts".into(), json!(tally(characteristics)));
    }
}

/// Puts into a result how its subscriptions ended: `cleanup`, and an `error` if they were cut short.
pub fn put_ending(result: &mut Fields, ending: &Ending) {
    let mut written = fields! { "cleanup": cleanup(&ending.cleanup) };
    if ending.dropped > 0 {
        written.insert("dropped".into(), ending.dropped.into());
    }
    if let Some(problem) = &ending.cut_short {
        put_failure(&mut written, problem);
    }
    put_written_ending(result, written);
}

fn put_written_ending(result: &mut Fields, ending: Fields) {
    let is_clean = ending.get("cleanup").is_none_or(|cleanup| cleanup["ok"] == true);
    if !is_clean && let Some(status) = result.get_mut("status") {
        *status = "complete_with_failures".into();
    }
    result.extend(ending);
}
