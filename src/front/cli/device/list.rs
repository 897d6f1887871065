//! Showing devices with their settings.

use bmahs_gateway::text;
use bmahs_protocol::Fields;
use jiff::SignedDuration;
use serde_json::Value;

use crate::front::cli::output::{self, cell};

/// These settings are either on or absent.
const SWITCHES: [(&str, &str); 5] = [
    ("has_key", "has a key"),
    ("allow_writes", "writes allowed"),
    ("hidden", "hidden"),
    ("absent", "not here now"),
    ("has_imported_name", "no rule allows by its old name until you set it"),
];
/// Each of these lists is shown after its words.
const LISTS: [(&str, &str); 3] =
    [("by_agent", "a model gave its"), ("former_names", "was called"), ("former_rooms", "was in")];

pub(super) fn print(result: &Fields) {
    let listed = result.get("devices").cloned().unwrap_or_default();
    let devices: Vec<Fields> = serde_json::from_value(listed).unwrap_or_default();
    if devices.is_empty() {
        output::note("No device was found. `bmahs-mcp doctor` says why.");
        return;
    }
    print_table(&devices);
    for device in &devices {
        if let Some(Value::String(fault)) = device.get("fault") {
            output::note(text::plain(&format!("{}: {fault}", cell(device, "id"))));
        }
    }
}

pub(super) fn print_table(devices: &[Fields]) {
    output::table(["ID", "TYPE", "NAME", "ROOM", "SETTINGS", "NOTE"], devices.iter().map(table_row));
}

fn table_row(device: &Fields) -> [String; 6] {
    let cell = |key| cell(device, key);
    [cell("id"), cell("type"), cell("name"), cell("room"), describe_settings(device), cell("note")]
}

fn describe_settings(device: &Fields) -> String {
    let mut parts = Vec::new();
    for (key, words) in SWITCHES {
        if device.contains_key(key) {
            parts.push(words.to_owned());
        }
    }
    if let Some(seconds) = device.get("read_every").and_then(Value::as_i64) {
        parts.push(format!("read every {:#}", SignedDuration::from_secs(seconds)));
    }
    for (key, words) in LISTS {
        if let Some(Value::Array(items)) = device.get(key) {
            let texts: Vec<_> = items.iter().filter_map(Value::as_str).collect();
            parts.push(format!("{words} {}", texts.join(", ")));
        }
    }
    if parts.is_empty() { "-".to_owned() } else { parts.join("; ") }
}
