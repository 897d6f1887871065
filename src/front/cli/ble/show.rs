//! Results for a person to read.

use bmahs_ble_decode::{brief_uuid, gatt, read_uuid};
use bmahs_ble_workbench::blea;
use serde_json::Value;

use crate::{front::cli::output, text};

/// A line on standard output, with whatever a peripheral said in it made harmless.
pub fn line(text: impl AsRef<str>) -> bool {
    output::line(text::plain(text.as_ref().trim_end()))
}

/// Says what went wrong, if anything did.
pub fn failure(error: &Value) {
    if let Some(message) = error["message"].as_str().filter(|_| error["ok"] == false) {
        let candidates = error["details"].get("candidates").map(|some| format!(" {}", cell(some)));
        output::note(text::plain(&format!("{message}{}", candidates.unwrap_or_default())));
    }
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn uuid(uuid: &Value) -> String {
    read_uuid(&cell(uuid)).map_or_else(|_| cell(uuid), brief_uuid)
}

/// What a UUID is known as, or nothing.
pub fn name(uuid: &Value) -> &'static str {
    read_uuid(&cell(uuid)).ok().and_then(gatt::name).unwrap_or_default()
}

/// What to give `--characteristic` for the one that `item` has under `key`.
pub fn selector(item: &Value, key: &str) -> String {
    item.get("selector").map_or_else(|| uuid(&item[key]), cell)
}

/// The meaning of the bytes under `key`: decoded, or else as text if they are that, or else nothing.
pub fn meaning(item: &Value, key: &str) -> String {
    let Some(decoded) = item["decoded"].as_object() else {
        return blea::legible(&item[key]).map(|text| format!("{text:?}")).unwrap_or_default();
    };
    let reading = |(name, reading): (&String, &Value)| {
        let unit = reading["unit"].as_str().map(|unit| format!(" {unit}")).unwrap_or_default();
        format!("{name} {}{unit}", cell(&reading["value"]))
    };
    decoded.iter().map(reading).collect::<Vec<_>>().join(", ")
}

/// The bytes under `key`, and their meaning.
pub fn value(item: &Value, key: &str) -> String {
    format!("{}  {}", cell(&item[key]["hex"]), meaning(item, key))
}

/// The peripheral, and its GATT table as a tree.
pub fn tree(result: &Value) {
    let device = &result["device"];
    let mtu = result["mtu"].as_u64().map(|mtu| format!("  MTU {mtu}")).unwrap_or_default();
    line(format!("{}  {}{mtu}", cell(&device["identifier"]), device["name"].as_str().unwrap_or_default()));
    branches(&result["profile"]["services"], "");
}

fn branches(list: &Value, indent: &str) {
    let list = items(list);
    for (index, item) in list.iter().enumerate() {
        let (twig, below) = if index + 1 == list.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let properties = item.get("properties").map(|words| format!("[{}]", cell(words))).unwrap_or_default();
        let parts = [&selector(item, "uuid"), name(&item["uuid"]), &properties];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        line(format!("{indent}{twig} {}", parts.join("  ")));
        branches(item.get("characteristics").unwrap_or(&item["descriptors"]), &format!("{indent}{below}"));
    }
}
