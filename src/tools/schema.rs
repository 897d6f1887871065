//! Arguments as a tool's schema. One that a client rejects disables every tool, so only a safe subset is written.

use std::collections::HashSet;

use bmahs_gateway::names::property_name;
use bmahs_protocol::{Arg, Fields, Kind, fields};
use serde_json::Value;

const MAX_CHOICES: usize = 100;

/// Makes a text fit to be shown, in the given number of bytes at most.
type CleanText<'a> = &'a dyn Fn(&str, usize) -> String;

/// Returns the schema of an object that has `args` as its properties.
pub(super) fn object<'a>(args: impl Iterator<Item = &'a Arg>, clean: CleanText<'_>) -> Fields {
    let mut properties = Fields::new();
    let mut required = Vec::new();
    for arg in args {
        let name = property_name(&arg.name).into_owned();
        if arg.required && !properties.contains_key(&name) {
            required.push(name.clone());
        }
        properties.insert(name, property(arg, clean).into());
    }
    let mut schema = fields! { "type": "object", "properties": properties };
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    schema
}

/// Returns in words what a schema's keywords cannot portably say of an argument.
pub fn argument_notes(arg: &Arg) -> String {
    let mut notes = Vec::new();
    if !arg.unit.is_empty() {
        notes.push(format!("Unit: {}.", arg.unit));
    }
    if let Some(default) = &arg.default {
        notes.push(format!("Default: {default}."));
    }
    if let Some(example) = &arg.example {
        notes.push(format!("Example: {example}."));
    }
    notes.join(" ")
}

/// Returns the schema of one argument.
fn property(arg: &Arg, clean: CleanText<'_>) -> Fields {
    let mut property = fields! { "type": json_type(arg.kind) };
    let choices = enum_choices(arg, clean);
    let description = describe_argument(arg, choices.is_some(), clean);
    if !description.is_empty() {
        property.insert("description".into(), description.into());
    }
    match arg.kind {
        Kind::Int | Kind::Number => {
            if let Some(min) = &arg.min {
                property.insert("minimum".into(), min.clone().into());
            }
            if let Some(max) = &arg.max {
                property.insert("maximum".into(), max.clone().into());
            }
        }
        Kind::Array => {
            let items = match choices {
                Some(choices) => fields! { "type": "string", "enum": choices },
                None => item_schema(arg),
            };
            property.insert("items".into(), items.into());
        }
        Kind::Object => allow_any_properties(&mut property),
        _ => {
            if let Some(choices) = choices {
                property.insert("enum".into(), choices.into());
            }
        }
    }
    property
}

/// Returns an argument's choices, each once, if they can be the `enum` of it or of its items. They can if they are
/// all texts that need no cleaning, and are not too many.
fn enum_choices<'a>(arg: &'a Arg, clean: CleanText<'_>) -> Option<Vec<&'a str>> {
    if !matches!(json_type(arg.kind), "string" | "array") || !(1..=MAX_CHOICES).contains(&arg.choices.len()) {
        return None;
    }
    let mut choices = Vec::new();
    let mut seen = HashSet::new();
    for choice in &arg.choices {
        let text = choice.as_str()?;
        if text.is_empty() || clean(text, 200) != text {
            return None;
        }
        if seen.insert(text) {
            choices.push(text);
        }
    }
    Some(choices)
}

fn describe_argument(arg: &Arg, has_enum: bool, clean: CleanText<'_>) -> String {
    let mut parts = Vec::new();
    if property_name(&arg.name) != arg.name {
        parts.push(clean(&format!("({})", arg.name), 100));
    }
    parts.push(clean(&arg.description, 400));
    if !has_enum && !arg.choices.is_empty() {
        parts.push(clean(&format!("Must be {}.", arg.expectation()), 400));
    }
    parts.push(clean(&argument_notes(arg), 200));
    parts.retain(|part| !part.is_empty());
    parts.join(" ")
}

/// Guesses the type of an array's items from its first sample. BMAHS does not declare it, and some clients insist on it.
fn item_schema(arg: &Arg) -> Fields {
    let first_item = |list: &Option<Value>| list.as_ref()?.as_array()?.first().cloned();
    let sample = first_item(&arg.example).or(first_item(&arg.default)).or(arg.choices.first().cloned());
    match sample {
        Some(Value::Number(_)) => fields! { "type": "number" },
        Some(Value::Bool(_)) => fields! { "type": "boolean" },
        Some(Value::Object(_)) => {
            let mut items = fields! { "type": "object" };
            allow_any_properties(&mut items);
            items
        }
        _ => fields! { "type": "string" },
    }
}

/// Says what JSON Schema implies anyway. Some clients drop every property that is not declared unless it is said.
fn allow_any_properties(schema: &mut Fields) {
    schema.insert("additionalProperties".into(), true.into());
}

fn json_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Int => "integer",
        Kind::Bool => "boolean",
        other => other.name(),
    }
}
