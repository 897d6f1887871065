//! The parts that BLEA's results and evidence files are made of, and the short form that a model gets.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble::radio::{Characteristic, Handle, Properties, Sighting, Table};
use bmahs_ble_decode::{brief_uuid, gatt};
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use serde::{Serialize, Serializer, ser::SerializeStruct};
use serde_json::{Value, json};
use uuid::Uuid;

/// The property bits from the lowest up, as BLEA names them.
pub const PROPERTIES: [&str; 8] = [
    "broadcast",
    "read",
    "write-without-response",
    "write",
    "notify",
    "indicate",
    "authenticated-signed-writes",
    "extended-properties",
];

/// What only repeats the question, or can be worked out from the rest.
const WORDY: [&str; 15] = [
    "operation",
    "exit_code",
    "operation_timeout_seconds",
    "scan_timeout_seconds",
    "timeout_scope",
    "duration_ms",
    "sample_duration_seconds",
    "profile_summary",
    "profile_included",
    "read_page",
    "selection",
    "subscription_summary",
    "notification_counts",
    "uuid_namespace",
    "handle",
];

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

pub fn device(sighting: &Sighting) -> Fields {
    let advertisement = &sighting.advertisement;
    let name = Some(sighting.name()).filter(|name| !name.is_empty());
    let mut services = advertisement.service_uuids.clone();
    services.sort();
    let makers = advertisement.manufacturer_data.iter().map(|(id, data)| (format!("{id:#06x}"), bytes(data)));
    let data = advertisement.service_data.iter().map(|(uuid, data)| (uuid.to_string(), bytes(data)));
    fields! {
        "identifier": sighting.address,
        "name": name,
        "local_name": name,
        "rssi": sighting.rssi,
        "tx_power": sighting.tx_power,
        "service_uuids": services,
        "manufacturer_data": makers.collect::<Fields>(),
        "service_data": data.collect::<Fields>(),
    }
}

/// The totals of a GATT table.
pub fn summary(table: &Table) -> Fields {
    let count = |able: fn(Properties) -> bool| table.characteristics().filter(|it| able(it.properties)).count();
    fields! {
        "service_count": table.services.len(),
        "characteristic_count": count(|_| true),
        "readable_characteristic_count": count(Properties::readable),
        "writable_characteristic_count": count(Properties::writable),
        "subscribable_characteristic_count": count(Properties::subscribable),
    }
}

/// A GATT table, in its own order.
pub fn profile(table: &Table) -> Fields {
    let characteristic = |it: &Characteristic| {
        let descriptors: Vec<_> = it.descriptors.iter().map(|it| attribute(it.uuid, it.handle)).collect();
        let mut shown = attribute(it.uuid, it.handle);
        shown.extend(fields! { "properties": properties(it.properties), "descriptors": descriptors });
        shown.extend(instance(table, it));
        shown
    };
    let services = table.services.iter().map(|service| {
        let mut shown = attribute(service.uuid, service.handle);
        shown.insert("characteristics".into(), service.characteristics.iter().map(characteristic).collect());
        shown
    });
    let mut profile = summary(table);
    profile.insert("services".into(), services.collect());
    profile
}

pub fn properties(properties: Properties) -> Vec<&'static str> {
    let set = PROPERTIES.into_iter().enumerate().filter(|(bit, _)| properties.any(1 << bit));
    let mut words: Vec<_> = set.map(|(_, word)| word).collect();
    words.sort_unstable();
    words
}

/// The key `selector`, for a characteristic that its UUID alone does not select.
pub fn instance(table: &Table, characteristic: &Characteristic) -> Option<(String, Value)> {
    let selector = table.selector(characteristic);
    selector.instance.map(|_| ("selector".into(), selector.to_string().into()))
}

/// Puts around `body` what every result for a peripheral has.
pub fn result(operation: &str, device: Fields, body: Fields, timeout: Duration, took: Duration) -> Fields {
    let mut result = fields! { "ok": true, "operation": operation, "device": device };
    let exit_code = body.get("exit_code").cloned().unwrap_or(0.into());
    result.extend(body);
    result.extend(fields! {
        "operation_timeout_seconds": timeout.as_secs_f64(),
        "timeout_scope": "per_backend_operation",
        "duration_ms": millis(took),
        "exit_code": exit_code,
    });
    result
}

/// The body of a `probe`, from its page of reads.
pub fn probe(table: &Table, offset: usize, limit: usize, reads: Vec<Fields>, profile: Option<Fields>) -> Fields {
    let reasons = failure_reasons(&reads);
    let (failures, end) = (reasons.values().sum::<usize>(), offset + reads.len());
    let remaining = table.characteristics().filter(|it| it.properties.readable()).count().saturating_sub(end);
    let next = (remaining > 0).then_some(end);
    let status = [if remaining > 0 { "more" } else { "complete" }, if failures > 0 { "_with_failures" } else { "" }];
    let mut body = fields! {
        "status": status.concat(),
        "profile_summary": summary(table),
        "profile_included": profile.is_some(),
        "read_page": {
            "offset": offset,
            "limit": limit,
            "attempted_count": reads.len(),
            "success_count": reads.len() - failures,
            "failure_count": failures,
            "remaining_count": remaining,
            "next_offset": next,
            "has_more": remaining > 0,
            "has_failures": failures > 0,
            "failure_reasons": reasons,
        },
        "next_read_offset": next,
        "reads": reads,
    };
    body.extend(profile.map(|profile| ("profile".to_owned(), profile.into())));
    body
}

/// The body of an `observe`, before its notifications. `selected` of the subscriptions were worth trying.
pub fn observation(table: &Table, is_auto: bool, selected: usize, subscriptions: Vec<Fields>) -> Fields {
    let (attempts, successes) = (subscriptions.len(), subscriptions.iter().filter(|it| it["ok"] == true).count());
    fields! {
        "status": match attempts {
            0 => "no_subscribable_characteristics",
            _ if successes < attempts => "complete_with_failures",
            _ => "complete",
        },
        "profile_summary": summary(table),
        "selection": {
            "mode": if is_auto { "auto" } else { "explicit" },
            "candidate_count": table.characteristics().filter(|it| it.properties.subscribable()).count(),
            "requested_count": attempts,
            "selected_count": selected,
        },
        "subscription_summary": {
            "attempted_count": attempts,
            "success_count": successes,
            "failure_count": attempts - successes,
            "failure_reasons": failure_reasons(&subscriptions),
        },
        "subscriptions": subscriptions,
    }
}

/// How many of `outcomes` failed, by reason. Each has `ok`, and `error` if it is not.
fn failure_reasons(outcomes: &[Fields]) -> BTreeMap<&str, usize> {
    tally(outcomes.iter().filter_map(|outcome| outcome.get("error")?["reason"].as_str()))
}

/// Puts notifications, with their counts, into the result of `subscribe`, `observe` or `exchange`.
pub fn put_notifications(result: &mut Fields, notifications: Vec<Value>) {
    result.insert("notification_count".into(), notifications.len().into());
    if result.contains_key("subscriptions") {
        let counts = tally(notifications.iter().filter_map(|it| it["characteristic"].as_str()));
        result.insert("notification_counts".into(), json!(counts));
    }
    result.insert("notifications".into(), notifications.into());
}

/// Puts into a result how its subscriptions ended: `cleanup`, and an `error` if they were cut short.
pub fn put_ending(result: &mut Fields, ending: Fields) {
    let is_clean = ending.get("cleanup").is_none_or(|cleanup| cleanup["ok"] == true);
    if let Some(status) = result.get_mut("status").filter(|_| !is_clean) {
        *status = "complete_with_failures".into();
    }
    result.extend(ending);
}

/// The bytes as text, if that is what they seem to be.
pub fn legible(bytes: &Value) -> Option<&str> {
    let text = bytes["utf8"].as_str()?.trim_end_matches('\0');
    let is_odd = |c: char| c == char::REPLACEMENT_CHARACTER || (c.is_control() && !"\r\n\t".contains(c));
    // One or two printable bytes are more often a number.
    (text.len() > 2 && !text.contains(is_odd)).then_some(text)
}

/// A result for a model: bytes once, standard UUIDs in four digits, and nothing that is empty or goes without saying.
pub fn brief(mut result: Fields) -> Fields {
    let peripheral = result.shift_remove("device").and_then(|device| device.get("identifier").cloned());
    result.shift_remove("ok");
    if let Some(Value::Object(profile)) = result.get_mut("profile")
        && let Some(services) = profile.shift_remove("services")
    {
        result.shift_remove("profile");
        result.insert("services".into(), services);
    }
    result.retain(|key, value| key != "cleanup" || value["ok"] != true);
    shorten(&mut result);
    peripheral.map(|address| ("peripheral".to_owned(), address)).into_iter().chain(result).collect()
}

fn shorten(fields: &mut Fields) {
    fields.retain(|key, value| {
        let is_empty = value.is_null() || (key != "notifications" && value.as_array().is_some_and(Vec::is_empty));
        !(is_empty || WORDY.contains(&&**key) || (key == "ok" && *value == true) || *value == json!({}))
    });
    for (key, value) in fields.iter_mut().filter(|(key, _)| *key != "decoded") {
        shorten_value(value, key == "uuid" || key.ends_with("characteristic") || key == "descriptor");
    }
}

fn shorten_value(value: &mut Value, is_uuid: bool) {
    match value {
        Value::Object(_) if value.get("base64").is_some() => {
            let text = legible(value).map(|text| ("text".to_owned(), text.into()));
            *value = [("hex".to_owned(), value["hex"].clone())].into_iter().chain(text).collect();
        }
        Value::Object(fields) => shorten(fields),
        Value::Array(items) => items.iter_mut().for_each(|item| shorten_value(item, is_uuid)),
        Value::String(text) if is_uuid => text.parse().into_iter().for_each(|uuid| *text = brief_uuid(uuid)),
        _ => {}
    }
}

pub(crate) fn attribute(uuid: Uuid, handle: Handle) -> Fields {
    let is_standard = uuid.to_string().ends_with("-0000-1000-8000-00805f9b34fb");
    fields! {
        "uuid": uuid,
        "uuid_namespace": if is_standard { "bluetooth-base" } else { "custom" },
        "handle": handle,
        "description": gatt::name(uuid).filter(|_| is_standard),
    }
}

pub(crate) fn tally<'a>(keys: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}
