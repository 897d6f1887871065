//! Reads the fields of a message strictly, without the repairs that the gateway's parsers make.

use std::net::SocketAddr;

use bmahs_protocol::{Address, Fields};
use serde_json::Value;

use crate::point::{CheckResult, ensure};

/// What a field may be expected to hold.
#[derive(Clone, Copy)]
pub enum JsonType {
    Text,
    Bool,
    Unsigned,
    List,
    Texts,
    Object,
}

/// Reads the fields of an object. An absent field reads as null, or as empty.
pub trait ReadFields {
    fn at(&self, key: &str) -> &Value;

    fn text(&self, key: &str) -> &str {
        self.at(key).as_str().unwrap_or_default()
    }

    fn list(&self, key: &str) -> &[Value] {
        self.at(key).as_array().map_or(&[], Vec::as_slice)
    }

    fn lists(&self, key: &str, item: &str) -> bool {
        self.list(key).iter().any(|each| each == item)
    }

    /// Returns the IP address and port in a field of the form `tcp://ip:port`.
    fn socket(&self, key: &str) -> Option<SocketAddr> {
        self.text(key).parse::<Address>().ok()?.socket()
    }

    fn has(&self, key: &str) -> bool {
        !self.at(key).is_null()
    }

    /// Passes if each of the `wanted` fields is there and of its type. `place` says which message this is.
    fn expect(&self, place: &str, wanted: &[(&str, JsonType)]) -> CheckResult {
        let mut faults = Vec::new();
        for (key, json_type) in wanted {
            if !self.has(key) {
                faults.push(format!("`{key}` is missing"));
            } else if !json_type.fits(self.at(key)) {
                faults.push(format!("`{key}` is not {}", json_type.name()));
            }
        }
        ensure!(faults.is_empty(), "In {place}, {}.", faults.join(", "));
        Ok(())
    }

    fn expect_one_of(&self, place: &str, key: &str, words: &[&str]) -> CheckResult {
        ensure!(self.has(key), "In {place}, `{key}` is missing.");
        ensure!(
            words.contains(&self.text(key)),
            "In {place}, `{key}` is {}, not {}.",
            self.at(key),
            words.join(" or ")
        );
        Ok(())
    }
}

impl ReadFields for Fields {
    fn at(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

impl ReadFields for Value {
    fn at(&self, key: &str) -> &Value {
        &self[key]
    }
}

impl JsonType {
    fn fits(self, value: &Value) -> bool {
        match self {
            Self::Text => value.as_str().is_some_and(|text| !text.trim().is_empty()),
            Self::Bool => value.is_boolean(),
            Self::Unsigned => value.is_u64(),
            Self::List => value.is_array(),
            Self::Texts => value.as_array().is_some_and(|items| items.iter().all(Value::is_string)),
            Self::Object => value.is_object(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Text => "a string with text in it",
            Self::Bool => "true or false",
            Self::Unsigned => "a whole number",
            Self::List => "an array",
            Self::Texts => "an array of strings",
            Self::Object => "an object",
        }
    }
}

/// Gives the legacy dialect's short keys their later names, at any depth.
pub fn expand_short_keys(fields: Fields) -> Fields {
    fn expand_value(value: Value) -> Value {
        match value {
            Value::Object(fields) => expand_short_keys(fields).into(),
            Value::Array(items) => items.into_iter().map(expand_value).collect(),
            other => other,
        }
    }
    let long_key = |key: String| match &*key {
        "v" => "version".into(),
        "proto" => "protocol".into(),
        "ts" => "timestamp".into(),
        "svc" => "service".into(),
        "caps" => "capabilities".into(),
        "sec" => "security".into(),
        "ops" => "operations".into(),
        "desc" => "description".into(),
        _ => key,
    };
    fields.into_iter().map(|(key, value)| (long_key(key), expand_value(value))).collect()
}

/// Returns true if a field gives away a token or a stream's address, as its name and form show.
pub fn is_secret_field(key: &str, text: &str) -> bool {
    match key {
        "token" => !text.is_empty(),
        "ui" | "stream" => text.contains("://"),
        _ => false,
    }
}

/// Returns every string in a message, at any depth, with its key. An item of an array has the array's key.
pub fn all_strings(fields: &Fields) -> Vec<(&str, &str)> {
    let mut pending: Vec<_> = fields.iter().map(|(key, value)| (key.as_str(), value)).collect();
    let mut strings = Vec::new();
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Object(fields) => pending.extend(fields.iter().map(|(key, value)| (key.as_str(), value))),
            Value::Array(items) => pending.extend(items.iter().map(|item| (key, item))),
            Value::String(text) => strings.push((key, text.as_str())),
            _ => {}
        }
    }
    strings
}
