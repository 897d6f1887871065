//! Tolerant reading of wire objects, where a null or mistyped optional field counts as absent.

use serde_json::{Map, Value};

/// The named values of a request, result or event.
pub type Fields = Map<String, Value>;

/// Builds [`Fields`] from JSON object syntax: `fields! { "on": true }`.
#[macro_export]
macro_rules! fields {
    ($($body:tt)*) => {
        match $crate::__json::json!({ $($body)* }) {
            $crate::__json::Value::Object(fields) => fields,
            _ => unreachable!(),
        }
    };
}

/// Reads a field under any of several keys. The later keys are older spellings.
pub(crate) trait Lenient {
    /// Returns the first value that is present and not null.
    fn any(&self, keys: &[&str]) -> Option<&Value>;

    /// Returns the first value that is a string and not empty.
    fn text(&self, keys: &[&str]) -> Option<&str>;

    fn string(&self, keys: &[&str]) -> String {
        self.text(keys).unwrap_or_default().to_owned()
    }

    /// Returns the items of an array, or none if the value is anything else.
    fn array(&self, keys: &[&str]) -> &[Value] {
        match self.any(keys) {
            Some(Value::Array(items)) => items,
            _ => &[],
        }
    }

    fn strings(&self, keys: &[&str]) -> Vec<String> {
        // Each hello keeps several such lists, so they get no spare room.
        let items = self.array(keys);
        let mut strings = Vec::with_capacity(items.len());
        strings.extend(items.iter().filter_map(Value::as_str).map(str::to_owned));
        strings
    }

    fn number(&self, keys: &[&str]) -> Option<f64> {
        self.any(keys).and_then(Value::as_f64)
    }

    fn flag(&self, key: &str) -> bool {
        self.any(&[key]) == Some(&Value::Bool(true))
    }

    fn object(&self, keys: &[&str]) -> Option<&Fields> {
        self.any(keys).and_then(Value::as_object)
    }
}

impl Lenient for Fields {
    fn any(&self, keys: &[&str]) -> Option<&Value> {
        keys.iter().find_map(|key| self.get(*key).filter(|value| !value.is_null()))
    }

    fn text(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().find_map(|key| self.get(*key)?.as_str().filter(|text| !text.is_empty()))
    }
}

/// Adds `key` unless the value is null or empty: optional fields are left out on the wire.
pub(crate) fn put(fields: &mut Fields, key: &str, value: impl Into<Value>) {
    let value = value.into();
    let is_empty = match &value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    };
    if !is_empty {
        fields.insert(key.to_owned(), value);
    }
}

/// Parses one message. serde_json refuses nesting deeper than 128.
pub(crate) fn parse_object(bytes: &[u8]) -> Result<Fields, crate::Malformed> {
    serde_json::from_slice(bytes).map_err(|error| {
        // A type error would quote the message, and that may hold a token.
        let reason = if error.is_data() { "it is another JSON type".to_owned() } else { error.to_string() };
        crate::Malformed(format!("a message is not a JSON object: {reason}"))
    })
}
