//! Writes [results](crate::results) as BLEA's JSON, whether they are live or replayed. Captures use the same parts.

mod bodies;
mod brief;

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble_decode::{Decoded, Selector};
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use serde::{
    Serialize, Serializer,
    ser::{SerializeMap, SerializeStruct},
};
use serde_json::{Value, json};

pub use bodies::{Body, profile};
pub use brief::{brief, legible};

use crate::{
    problem::Problem,
    results::{Advertiser, Cleanup, Collected, Ending, Finished, Notification, Observation},
};

/// BLEA's four spellings of some bytes.
#[derive(Clone, Copy)]
pub struct Bytes<'a>(pub &'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut spellings = serializer.serialize_struct("Bytes", 4)?;
        spellings.serialize_field("length", &self.0.len())?;
        spellings.serialize_field("hex", &hex::encode(self.0))?;
        spellings.serialize_field("base64", &BASE64_STANDARD.encode(self.0))?;
        spellings.serialize_field("utf8", &String::from_utf8_lossy(self.0))?;
        spellings.end()
    }
}

/// The value of the key `decoded`, which has each name with its `value` and any `unit`.
pub struct Readings<'a>(pub &'a Decoded);

impl Serialize for Readings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Measure<'a> {
            value: &'a Value,
            #[serde(skip_serializing_if = "Option::is_none")]
            unit: Option<&'a str>,
        }
        let mut all = serializer.serialize_map(None)?;
        for reading in &self.0.readings {
            all.serialize_entry(&reading.name, &Measure { value: &reading.value, unit: reading.unit.as_deref() })?;
        }
        for event in &self.0.events {
            let shown: Fields = fields! { "value": event.event }.into_iter().chain(event.details.clone()).collect();
            all.serialize_entry(&event.name, &shown)?;
        }
        all.end()
    }
}

/// A notification that borrows its parts, since a capture may have a million.
#[derive(Serialize)]
pub struct Note<'a> {
    pub timestamp: &'a str,
    pub characteristic: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    pub data: Bytes<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decoded: Option<Readings<'a>>,
}

pub fn bytes(value: &[u8]) -> Value {
    json!(Bytes(value))
}

/// For `duration_ms`.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// UTC, to the millisecond.
pub fn timestamp(time: Timestamp) -> String {
    format!("{time:.3}")
}

pub fn device(device: &Advertiser) -> Fields {
    let makers = device.manufacturer_data.iter().map(|(id, data)| (format!("{id:#06x}"), bytes(data)));
    let services = device.service_data.iter().map(|(uuid, data)| (uuid.clone(), bytes(data)));
    fields! {
        "identifier": device.identifier,
        "name": device.name,
        "local_name": device.local_name,
        "rssi": device.rssi,
        "tx_power": device.tx_power,
        "service_uuids": device.service_uuids,
        "manufacturer_data": makers.collect::<Fields>(),
        "service_data": services.collect::<Fields>(),
    }
}

/// Adds the key `decoded`, if there is a meaning.
pub fn put_decoded(item: &mut Fields, decoded: Option<&Decoded>) {
    if let Some(decoded) = decoded {
        item.insert("decoded".into(), json!(Readings(decoded)));
    }
}

/// Writes the result of an operation on one peripheral.
pub fn result(finished: &Finished<impl Body>) -> Fields {
    let mut result = fields! { "ok": true, "operation": finished.body.operation(), "device": device(&finished.device) };
    // A body that failed in part has an `ok` and an `exit_code` of its own.
    result.extend(finished.body.to_fields());
    result.extend(fields! {
        "operation_timeout_seconds": finished.timeout.as_secs_f64(),
        "timeout_scope": "per_backend_operation",
        "duration_ms": millis(finished.took),
    });
    result.entry("exit_code").or_insert(0.into());
    if finished.reconnected {
        result.insert("reconnected".into(), true.into());
    }
    result
}

/// Writes the result of `scan`. Each of `devices` starts with what [`device`] writes.
pub fn scan(
    name_contains: Option<&str>,
    service: Option<&str>,
    devices: &[Fields],
    left_out: Option<usize>,
    took: Duration,
) -> Fields {
    let mut result = fields! {
        "ok": true,
        "operation": "scan",
        "filters": { "name_contains": name_contains, "service_uuid": service },
        "count": devices.len(),
        "devices": devices,
    };
    if let Some(left_out) = left_out {
        result.insert("left_out".into(), left_out.into());
    }
    result.extend(fields! { "duration_ms": millis(took), "exit_code": 0 });
    result
}

/// Writes the result of `doctor`. `problem` is why the adapter cannot be used.
pub fn doctor(backend: &str, problem: Option<&Problem>, devices_observed: usize, took: Duration) -> Fields {
    let mut result = fields! {
        "ok": true,
        "operation": "doctor",
        "platform": format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
        "python": null,
        "backend": backend,
        "bleak_version": null,
        "adapter_available": problem.is_none(),
        "devices_observed": devices_observed,
        "duration_ms": millis(took),
        "exit_code": 0,
    };
    if let Some(problem) = problem {
        problem.fail(&mut result);
    }
    result
}

pub fn notification(notification: &Notification) -> Fields {
    let note = Note {
        timestamp: &timestamp(notification.at),
        characteristic: &notification.label.characteristic,
        selector: notification.label.selector,
        data: Bytes(&notification.data.bytes),
        decoded: notification.data.decoded.as_ref().map(Readings),
    };
    match json!(note) {
        Value::Object(fields) => fields,
        _ => unreachable!("a struct is written as an object"),
    }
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
    put_ending(&mut result, ending(&collected.ending));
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
    put_ending(&mut summary, self::ending(&Ending { cut_short: None, ..ending.clone() }));
    summary.extend(fields! { "notification_count": counts.values().sum::<usize>(), "notification_counts": counts });
    summary
}

/// Writes an ending for [`put_ending`].
pub fn ending(ending: &Ending) -> Fields {
    let Cleanup { started, errors } = &ending.cleanup;
    let mut written = fields! {
        "cleanup": {
            "ok": errors.is_empty(),
            "started_count": started,
            "stopped_count": started - errors.len(),
            "failure_count": errors.len(),
            "errors": errors,
        },
    };
    if ending.dropped > 0 {
        written.insert("dropped".into(), ending.dropped.into());
    }
    if let Some(problem) = &ending.cut_short {
        problem.fail(&mut written);
    }
    written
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
pub fn put_ending(result: &mut Fields, ending: Fields) {
    let is_clean = ending.get("cleanup").is_none_or(|cleanup| cleanup["ok"] == true);
    if !is_clean && let Some(status) = result.get_mut("status") {
        *status = "complete_with_failures".into();
    }
    result.extend(ending);
}

pub(crate) fn tally<'a>(keys: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}
