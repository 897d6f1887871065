//! The parts of results that several subcommands print for a person to read.

use bmahs_ble_decode::{brief_uuid, gatt, read_uuid};
use bmahs_ble_workbench::blea::parsed::{Bytes, Readings, Status};
use bmahs_gateway::text;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::front::cli::output;

/// Prints a line, with whatever a peripheral said in it made harmless. Returns false if nobody reads any more.
pub fn line(text: impl AsRef<str>) -> bool {
    output::line(text::plain(text.as_ref().trim_end()))
}

/// Has `show` print a result. One in an unknown shape, as another version of the gateway may give, is printed as JSON.
pub fn parsed<T: DeserializeOwned>(result: &Value, show: impl FnOnce(T)) {
    match T::deserialize(result) {
        Ok(parsed) => show(parsed),
        Err(_) => _ = output::line(text::json(result, false)),
    }
}

/// Says what went wrong, if anything did.
pub fn failure(error: &Status) {
    if error.ok == Some(false)
        && let Some(message) = &error.message
    {
        let candidates = error.details.candidates.as_ref().map(|candidates| format!(" {}", cell(candidates)));
        output::note(text::plain(&format!("{message}{}", candidates.unwrap_or_default())));
    }
}

/// Returns any value as the cell of a table.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    match value {
        Some(value) => value.to_string(),
        None => "-".into(),
    }
}

/// Returns a UUID in its shortest spelling.
pub fn uuid(text: &str) -> String {
    match read_uuid(text) {
        Ok(uuid) => brief_uuid(uuid),
        Err(_) => text.into(),
    }
}

/// Returns the name that the standard gives to a UUID.
pub fn standard_name(uuid: &str) -> Option<&'static str> {
    gatt::name(read_uuid(uuid).ok()?)
}

/// Returns what to give `--characteristic`. A result has a selector only where the UUID is not enough.
pub fn selector(characteristic: &str, selector: Option<&str>) -> String {
    match selector {
        Some(selector) => selector.into(),
        None => uuid(characteristic),
    }
}

/// Returns the readings, or else the bytes as text if they are that, or else nothing.
pub fn meaning(bytes: Option<&Bytes>, decoded: Option<&Readings>) -> String {
    let Some(decoded) = decoded else {
        return bytes.and_then(Bytes::text).map(|text| format!("{text:?}")).unwrap_or_default();
    };
    let mut readings = Vec::new();
    for (name, value, unit) in decoded.iter() {
        readings.push(match unit {
            Some(unit) => format!("{name} {} {unit}", cell(value)),
            None => format!("{name} {}", cell(value)),
        });
    }
    readings.join(", ")
}

/// Returns the bytes in hex, and their meaning.
pub fn value(bytes: &Bytes, decoded: Option<&Readings>) -> String {
    format!("{}  {}", bytes.hex, meaning(Some(bytes), decoded))
}
