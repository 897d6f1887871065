//! The short form of a result, which a model gets.

use bmahs_ble_decode::brief_uuid;
use bmahs_protocol::Fields;
use serde_json::{Value, json};

/// These keys only repeat the question, or can be worked out from the rest.
const REDUNDANT_KEYS: [&str; 15] = [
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

/// Returns the UTF-8 reading of some bytes, if they seem to be text.
pub(super) fn legible(utf8: &str) -> Option<&str> {
    let text = utf8.trim_end_matches('\0');
    let is_odd = |c: char| c == char::REPLACEMENT_CHARACTER || (c.is_control() && !"\r\n\t".contains(c));
    // One or two printable bytes are more often a number.
    (text.len() > 2 && !text.contains(is_odd)).then_some(text)
}

/// Shortens a result for a model: bytes once, standard UUIDs in four digits, and nothing that is empty or redundant.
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
    let mut brief = Fields::new();
    if let Some(address) = peripheral {
        brief.insert("peripheral".into(), address);
    }
    brief.extend(result);
    brief
}

fn shorten(fields: &mut Fields) {
    fields.retain(|key, value| !can_be_left_out(key, value));
    for (key, value) in fields {
        if key != "decoded" {
            let is_uuid = key == "uuid" || key.ends_with("characteristic") || key == "descriptor";
            shorten_value(value, is_uuid);
        }
    }
}

fn can_be_left_out(key: &str, value: &Value) -> bool {
    if REDUNDANT_KEYS.contains(&key) {
        return true;
    }
    match value {
        Value::Null => true,
        Value::Bool(true) => key == "ok",
        Value::Array(items) => items.is_empty() && key != "notifications",
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

fn shorten_value(value: &mut Value, is_uuid: bool) {
    match value {
        Value::Object(bytes) if bytes.contains_key("base64") => {
            let mut short = json!({ "hex": bytes.get("hex") });
            if let Some(text) = bytes.get("utf8").and_then(Value::as_str).and_then(legible) {
                short["text"] = text.into();
            }
            *value = short;
        }
        Value::Object(fields) => shorten(fields),
        Value::Array(items) => {
            for item in items {
                shorten_value(item, is_uuid);
            }
        }
        Value::String(text) if is_uuid => {
            if let Ok(uuid) = text.parse() {
                *text = brief_uuid(uuid);
            }
        }
        _ => {}
    }
}
