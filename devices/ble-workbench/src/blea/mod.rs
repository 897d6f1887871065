//! Writes [results](crate::results) as BLEA's JSON, whether they are live or replayed. Captures use the same parts.
//!
//! [`parsed`] reads that JSON back for the command line.

mod bodies;
mod brief;
mod document;
mod error;
mod listening;
pub mod parsed;
mod workflow;

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble_decode::Decoded;
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use serde::{
    Serialize, Serializer,
    ser::{SerializeMap, SerializeStruct},
};
use serde_json::{Value, json};

pub(crate) use bodies::{Body, profile};
pub(crate) use brief::brief;
pub use document::Document;
pub(crate) use error::failure_in;
pub use error::put_failure;
pub use listening::join_pages;
use listening::{NotificationJson, put_counts};
pub(crate) use listening::{cleanup, collected, listening, notification, observed, put_ending, put_notifications};
pub use workflow::workflow;

use crate::{
    problem::Problem,
    results::{Advertiser, Finished},
};

/// This is written as BLEA's four spellings of some bytes.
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

/// This is written as the value of the key `decoded`, which has each name with its `value` and any `unit`.
struct Readings<'a>(&'a Decoded);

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
            let mut entry = fields! { "value": event.event };
            entry.extend(event.details.clone());
            all.serialize_entry(&event.name, &entry)?;
        }
        all.end()
    }
}

pub(crate) fn bytes(value: &[u8]) -> Value {
    json!(Bytes(value))
}

/// Returns true if `value` is what [`Bytes`] is written as.
pub(crate) fn is_bytes(value: &Value) -> bool {
    ["length", "hex", "base64", "utf8"].iter().all(|key| value.get(key).is_some())
}

/// Sets how long the command took.
pub(crate) fn put_duration(result: &mut Fields, took: Duration) {
    result.insert("duration_ms".into(), millis(took).into());
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// Writes a time in UTC, to the millisecond.
pub(crate) fn timestamp(time: Timestamp) -> String {
    format!("{time:.3}")
}

/// Writes a struct as the keys of an object.
fn object(value: &impl Serialize) -> Fields {
    match json!(value) {
        Value::Object(fields) => fields,
        _ => unreachable!("a struct is written as an object"),
    }
}

/// Writes BLEA's device object.
pub(crate) fn device(device: &Advertiser) -> Fields {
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

/// Adds the key `decoded`, if there are readings.
pub(crate) fn put_decoded(item: &mut Fields, decoded: Option<&Decoded>) {
    if let Some(decoded) = decoded {
        item.insert("decoded".into(), json!(Readings(decoded)));
    }
}

/// Writes the result of an operation on one peripheral.
pub(crate) fn result(finished: &Finished<impl Body>) -> Fields {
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
pub(crate) fn scan(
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

/// Makes the result of a whole scan from its last page and every peripheral that was heard.
pub fn join_scans(mut last: Fields, devices: Vec<Value>, took: Duration) -> Fields {
    last.shift_remove("left_out");
    last.insert("count".into(), devices.len().into());
    last.insert("devices".into(), devices.into());
    put_duration(&mut last, took);
    last
}

/// Writes the result of `doctor`. `problem` is why the adapter cannot be used.
pub(crate) fn doctor(backend: &str, problem: Option<&Problem>, devices_observed: usize, took: Duration) -> Fields {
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
        put_failure(&mut result, problem);
    }
    result
}

/// Counts how often each key occurs.
pub(crate) fn tally<'a>(keys: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}
