//! What history keeps of a control's arguments and of an event's data.
//!
//! Whoever may read a device sees the controls of every client, so far less is kept here than in the audit trail.

use bmahs_protocol::{
    Arg, Call, Fields, Hello, Kind, common,
    secrets::{HIDDEN, is_code_name, is_pin, is_secret},
};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::{audit::hide_pins, names::setting_of, text::cut};

/// Longer JSON is replaced by [`TOO_LONG`].
const MAX_JSON_BYTES: usize = 512;
const MAX_TEXT_BYTES: usize = 300;
const TOO_LONG: &str = r#""[too long]""#;

/// The arguments of a call, of which only the harmless ones are written.
struct KeptArguments<'a> {
    call: &'a Call,
    declared: &'a [Arg],
}

/// Returns a control's arguments as JSON. Flags, ordinary numbers and declared choices are kept. Free text is hidden,
/// since it may be a password or a message.
pub fn arguments(hello: &Hello, call: &Call) -> String {
    let declared = hello.operation(call.action()).map_or(&[][..], |operation| &operation.args);
    bounded_json(&KeptArguments { call, declared })
}

/// Returns the names under which a device may report free text that it was given: those of the arguments that take it,
/// and of their actions.
pub fn free_text_names(hello: &Hello) -> Vec<String> {
    let mut names = Vec::new();
    for operation in hello.operations.iter().filter(|operation| !common::contains(&operation.name)) {
        for arg in &operation.args {
            if matches!(arg.kind, Kind::String | Kind::Untyped) && arg.choices.is_empty() {
                names.extend([arg.name.clone(), setting_of(&operation.name).to_owned()]);
            }
        }
    }
    names.sort_unstable();
    names.dedup();
    names
}

/// Returns an event's data as JSON. The device's own secrets must have been hidden already.
pub fn event_data(fields: &Fields) -> String {
    let shorten = |value: &Value| match value {
        Value::String(text) => cut(text, MAX_TEXT_BYTES).into(),
        other => other.clone(),
    };
    let mut data = Value::Object(fields.iter().map(|(name, value)| (name.clone(), shorten(value))).collect());
    hide_pins("", &mut data);
    bounded_json(&data)
}

impl Serialize for KeptArguments<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let kept = self.call.args().iter().map(|(name, value)| {
            let declared = self.declared.iter().find(|arg| arg.name == *name);
            let is_kept = declared.is_some_and(|arg| is_harmless(arg, value));
            (name, if is_kept { Argument::Kept(value) } else { Argument::Hidden(HIDDEN) })
        });
        serializer.collect_map(kept)
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Argument<'a> {
    Kept(&'a Value),
    Hidden(&'static str),
}

fn is_harmless(arg: &Arg, value: &Value) -> bool {
    if value.is_boolean() || value.is_null() {
        return true;
    }
    // A keypad takes its code a key at a time, and a screen takes it as taps.
    let name = arg.name.to_ascii_lowercase();
    let is_input = is_code_name(&name) || name.ends_with("key");
    if is_input || matches!(&*name, "x" | "y" | "x1" | "y1" | "x2" | "y2") || is_secret(&name, value) {
        return false;
    }
    match value {
        // A long number is taken for a code, unless a unit or a lower limit shows that it measures something.
        Value::Number(_) if is_pin(value) => {
            let has_lower_limit = arg.min.as_ref().and_then(|min| min.as_f64()).is_some_and(|min| min > 1000.0);
            !arg.unit.is_empty() || has_lower_limit
        }
        Value::Number(_) => true,
        _ => arg.choices.contains(value),
    }
}

fn bounded_json(value: &impl Serialize) -> String {
    match serde_json::to_string(value) {
        Ok(json) if json.len() <= MAX_JSON_BYTES => json,
        _ => TOO_LONG.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use bmahs_protocol::{Operation, fields};
    use serde_json::json;

    use super::*;

    #[test]
    fn promise_6_only_arguments_that_cannot_be_secrets_are_kept() {
        let cases = [
            (Arg::int("level", "").range(0..=100), json!(40), true),
            (Arg::int("kelvin", "").range(2000..=6500), json!(2700), true),
            (Arg::string("mode", "").choices(["heat", "cool"]), json!("heat"), true),
            (Arg::string("text", ""), json!("hunter2"), false),
            (Arg::string("pin", ""), json!("0042"), false),
            (Arg::int("pin", ""), json!(42), false),
            (Arg::int("door_code", ""), json!(42), false),
            (Arg::int("user", "").range(0..=9999), json!(4711), false),
            (Arg::string("key", "").choices(["1", "2"]), json!("1"), false),
            (Arg::int("x", ""), json!(120), false),
        ];
        for (arg, value, is_kept) in cases {
            let name = arg.name.clone();
            let operation = Operation::new("set", "Sets.").arg(arg);
            let call = operation.bind(&Fields::from_iter([(name.clone(), value.clone())])).unwrap();
            let hello = Hello::new("box", "box", "Box", "For a test.").operations([operation]);
            let expected = json!({ name: if is_kept { value } else { HIDDEN.into() } });
            assert_eq!(arguments(&hello, &call), expected.to_string());
        }
    }

    #[test]
    fn promise_6_a_code_that_a_keypad_reports_is_not_kept() {
        assert_eq!(event_data(&fields! { "code": "4711", "user": 2 }), r#"{"code":"[hidden]","user":2}"#);
        assert_eq!(event_data(&fields! { "samples": vec![1; 300] }), TOO_LONG);
    }
}
