//! The short form of a result, which a model gets.

use bmahs_ble_decode::brief_uuid;
use bmahs_protocol::Fields;
use serde_json::{Value, json};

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
