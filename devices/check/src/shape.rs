//! Strict reading of a message's fields.

use bmahs_protocol::Fields;
use serde_json::Value;

use crate::point::{Judged, ensure};

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Flag,
    Whole,
    List,
    Texts,
    Object,
}

/// Reading in which an absent field is null, or empty.
pub trait Read {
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

    fn has(&self, key: &str) -> bool {
        !self.at(key).is_null()
    }

    /// Names every field that is missing or of another shape. `place` says what this message is.
    fn expect(&self, place: &str, wanted: &[(&str, Shape)]) -> Judged {
        let fault = |(key, shape): &(&str, Shape)| match self.at(key) {
            Value::Null => Some(format!("`{key}` is missing")),
            value => (!shape.fits(value)).then(|| format!("`{key}` is not {}", shape.name())),
        };
        let faults: Vec<_> = wanted.iter().filter_map(fault).collect();
        ensure!(faults.is_empty(), "In {place}, {}.", faults.join(", "));
        Ok(())
    }

    fn expect_one_of(&self, place: &str, key: &str, words: &[&str]) -> Judged {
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

impl Read for Fields {
    fn at(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

impl Read for Value {
    fn at(&self, key: &str) -> &Value {
        &self[key]
    }
}

impl Shape {
    fn fits(self, value: &Value) -> bool {
        match self {
            Self::Text => value.as_str().is_some_and(|text| !text.trim().is_empty()),
            Self::Flag => value.is_boolean(),
            Self::Whole => value.is_u64(),
            Self::List => value.is_array(),
            Self::Texts => value.as_array().is_some_and(|items| items.iter().all(Value::is_string)),
            Self::Object => value.is_object(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Text => "a string with text in it",
            Self::Flag => "true or false",
            Self::Whole => "a whole number",
            Self::List => "an array",
            Self::Texts => "an array of strings",
            Self::Object => "an object",
        }
    }
}

/// Gives the legacy dialect's short keys their later names, at any depth.
pub fn lengthen(fields: Fields) -> Fields {
    fn within(value: Value) -> Value {
        match value {
            Value::Object(fields) => lengthen(fields).into(),
            Value::Array(items) => items.into_iter().map(within).collect(),
            other => other,
        }
    }
    let long = |key: String| match &*key {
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
    fields.into_iter().map(|(key, value)| (long(key), within(value))).collect()
}

/// Every key and value of a message, at any depth. An item of an array has the array's key.
pub fn leaves(fields: &Fields) -> Vec<(&str, &Value)> {
    let mut open: Vec<_> = fields.iter().map(|(key, value)| (&**key, value)).collect();
    let mut leaves = Vec::new();
    while let Some((key, value)) = open.pop() {
        match value {
            Value::Object(fields) => open.extend(fields.iter().map(|(key, value)| (&**key, value))),
            Value::Array(items) => open.extend(items.iter().map(|item| (key, item))),
            _ => leaves.push((key, value)),
        }
    }
    leaves
}
