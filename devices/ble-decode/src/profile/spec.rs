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
    /// By name if there is one. Otherwise by the maker's own services, since a standard one says little.
    pub fn rules(&self) -> Vec<Rule> {
        let names: Vec<_> = texts(&self.device_name_contains).map(|part| Rule::by_name(&format!("*{part}*"))).collect();
        let services = texts(&self.service_uuids).filter_map(|text| parse_uuid(&text));
        let own = services.filter(|uuid| short_uuid(*uuid).is_none_or(|short| !(0x1800..0x1900).contains(&short)));
        if names.is_empty() { own.map(Rule::by_service).collect() } else { names }
    }
}

fn texts(hint: &Value) -> impl Iterator<Item = String> {
    let items = hint.as_array().map_or(std::slice::from_ref(hint), Vec::as_slice).iter();
    let texts = items
        .filter_map(|item| item.as_str().map(|text| text.trim().into()).or(item.as_number().map(ToString::to_string)));
    texts.filter(|text| !text.is_empty())
}
