//! The front matter of a spec as ble-mcp-server has it: a name, two hints, and any other keys.

use serde::Deserialize;
use serde_json::Value;

use super::rule::Rule;
use crate::{parse_uuid, short_uuid};

/// A file with none of these describes nothing for the gateway, and is only for reading.
pub const TYPED_KEYS: [&str; 4] = ["match", "advertisement", "readings", "operations"];
pub const SPEC_KEYS: [&str; 5] = ["kind", "name", "summary", "device_name_contains", "service_uuids"];

/// Nothing checked these when they were written, so each may be one value, a list, or a placeholder.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Hints {
    pub device_name_contains: Value,
    pub service_uuids: Value,
}

impl Hints {
    /// Returns rules by name if there is one. Otherwise they go by the maker's own services, since a standard one says
    /// little.
    pub fn rules(&self) -> Vec<Rule> {
        let names = texts(&self.device_name_contains);
        if !names.is_empty() {
            return names.iter().map(|part| Rule::by_name(&format!("*{part}*"))).collect();
        }
        let mut rules = Vec::new();
        for text in texts(&self.service_uuids) {
            let Some(uuid) = parse_uuid(&text) else { continue };
            let is_standard = matches!(short_uuid(uuid), Some(0x1800..0x1900));
            if !is_standard {
                rules.push(Rule::by_service(uuid));
            }
        }
        rules
    }
}

/// Returns the texts and numbers of a hint, whether it is one value or a list.
fn texts(hint: &Value) -> Vec<String> {
    let items = hint.as_array().map_or(std::slice::from_ref(hint), Vec::as_slice);
    let mut texts = Vec::new();
    for item in items {
        match item {
            Value::String(text) if !text.trim().is_empty() => texts.push(text.trim().to_owned()),
            Value::Number(number) => texts.push(number.to_string()),
            _ => {}
        }
    }
    texts
}
