//! An operation as a tool. One schema that a client rejects disables every tool, so only a safe subset is written.

use std::{collections::HashSet, sync::Arc};

use bmahs_gateway::{
    names::property_name,
    registry::Entry,
    session::Session,
    text::{brief, cut, json_len},
};
use bmahs_protocol::{Arg, Envelope, Fields, Hello, Kind, Operation, fields};
use serde_json::Value;

use super::{Tool, detail::shows_conflict};

/// Clients cut descriptions at 2 KB.
const MAX_DESCRIPTION_BYTES: usize = 2000;
const MAX_SCHEMA_BYTES: usize = 12_000;
const MAX_CHOICES: usize = 100;

/// Makes a text fit to be shown, in the given number of bytes at most.
type CleanText<'a> = &'a dyn Fn(&str, usize) -> String;

/// The lines of a tool's description.
struct DescriptionLines<'a> {
    lines: Vec<String>,
    clean: CleanText<'a>,
}

pub(super) fn device_tool(session: &Session, entry: &Entry, hello: &Hello, name: &str, operation: &Operation) -> Tool {
    let secrets = entry.secrets();
    // Secrets are hidden before the cut, which could leave the first half of one.
    let clean = |text: &str, bytes| {
        let mut text = text.to_owned();
        secrets.hide_in_text(&mut text);
        brief(&text, bytes)
    };
    let is_flat = hello.dialect.envelope() == Envelope::Flat;
    let args = operation.args.iter().filter(|arg| !(is_flat && arg.name == "action"));
    let mut schema = object(args, &clean);
    let has_too_many_args = json_len(&schema) > MAX_SCHEMA_BYTES;
    if has_too_many_args {
        schema = object(std::iter::empty(), &clean);
    }
    let description = describe_tool(session, entry, hello, operation, has_too_many_args, &clean);
    Tool {
        name: name.to_owned(),
        description: cut(&description, MAX_DESCRIPTION_BYTES).into(),
        schema: Arc::new(schema),
        read_only: session.policy.is_read_only(entry.id(), operation),
    }
}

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

fn describe_tool(
    session: &Session,
    entry: &Entry,
    hello: &Hello,
    operation: &Operation,
    has_too_many_args: bool,
    clean: CleanText<'_>,
) -> String {
    let identity = &hello.identity;
    let mut description = DescriptionLines { lines: Vec::new(), clean };
    description.add(&format!("{}: {}", clean(&identity.name, 100), clean(&identity.summary, 240)));
    if let Some(table) = session.policy.settings().devices.get(entry.id()) {
        description.add_cleaned("Also called: ", &table.alias.join(", "), 100);
        description.add_cleaned("Room: ", table.room.as_deref().unwrap_or_default(), 60);
    }
    if operation.description.is_empty() {
        description.add_cleaned("Runs ", &operation.name, 100);
    } else {
        description.add_cleaned("", &operation.description, 600);
    }

    if shows_conflict(session, entry) {
        description.add("Warning: a second device claims this id. Calls go to the first.");
    }
    if hello.security.confirmation(&operation.name).is_some() {
        description.add("A person must confirm at the device: tell the user first.");
    }
    if session.policy.needs_approval(entry.id(), &operation.name) {
        description.add("The user will be asked to approve.");
    }
    if has_too_many_args {
        description.add("Its arguments are too many to show: see bmahs_describe.");
    }

    let any_of: Vec<_> = operation.any_of.iter().map(|name| property_name(name)).collect();
    let returns: Vec<_> = operation.returns.iter().map(name_with_unit).collect();
    description.add_cleaned("Give at least one of: ", &any_of.join(", "), 200);
    description.add_cleaned("Result: ", &operation.result, 240);
    description.add_cleaned("Returns: ", &returns.join(", "), 160);
    description.add_cleaned("Use: ", &hello.constraint, 240);
    description.add_cleaned("Limits: ", &hello.security.notes, 240);
    description.lines.join("\n")
}

impl DescriptionLines<'_> {
    fn add(&mut self, line: &str) {
        self.lines.push(line.to_owned());
    }

    /// Adds a line of the device's or the operator's words, unless there are none.
    fn add_cleaned(&mut self, label: &str, text: &str, max_bytes: usize) {
        if !text.is_empty() {
            self.lines.push(format!("{label}{}", (self.clean)(text, max_bytes)));
        }
    }
}

fn name_with_unit(field: &Arg) -> String {
    if field.unit.is_empty() { field.name.clone() } else { format!("{} ({})", field.name, field.unit) }
}

/// Returns the schema of one argument.
fn property(arg: &Arg, clean: CleanText<'_>) -> Fields {
    let mut property = fields! { "type": json_type(arg.kind) };
    let choices = enum_choices(arg, clean);
    let description = describe_argument(arg, choices.is_some(), clean);
    if !description.is_empty() {
        property.insert("description".into(), description.into());
    }
    if let Some(choices) = choices {
        property.insert("enum".into(), choices.into());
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
            property.insert("items".into(), item_schema(arg).into());
        }
        Kind::Object => allow_any_properties(&mut property),
        _ => {}
    }
    property
}

/// Returns an argument's choices, each once, if they can be an `enum`. They can if they are all texts that need no
/// cleaning, and are not too many.
fn enum_choices<'a>(arg: &'a Arg, clean: CleanText<'_>) -> Option<Vec<&'a str>> {
    if json_type(arg.kind) != "string" || !(1..=MAX_CHOICES).contains(&arg.choices.len()) {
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
