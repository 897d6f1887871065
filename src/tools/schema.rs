//! An operation as a tool. One schema that a client rejects disables every tool, so only a safe subset is written.

use std::{borrow::Cow, collections::HashSet, sync::Arc};

use bmahs_protocol::{Arg, Envelope, Fields, Hello, Kind, Operation, fields};
use serde_json::Value;

use super::Tool;
use crate::{
    config::ConflictPolicy,
    names::property_name,
    registry::Entry,
    session::Session,
    text::{brief, cut, json_len},
};

/// Clients cut descriptions at 2 KB.
const MAX_DESCRIPTION: usize = 2000;
const MAX_SCHEMA: usize = 12_000;
const MAX_CHOICES: usize = 100;

pub(super) fn device_tool(session: &Session, entry: &Entry, hello: &Hello, name: &str, operation: &Operation) -> Tool {
    let (secrets, settings) = (entry.secrets(), session.policy.settings());
    let table = settings.devices.get(entry.id());
    let has_twin = entry.has_twin() && session.gateway.config.id_conflict_policy != ConflictPolicy::Off;
    let read_only = session.policy.is_read_only(entry.id(), operation);
    // Before any cut, which could leave the first half of a secret.
    let clean = |text: &str, bytes| {
        let mut text = text.to_owned();
        secrets.hide_in_text(&mut text);
        brief(&text, bytes)
    };
    let is_flat = hello.dialect.envelope() == Envelope::Flat;
    let mut schema = object(operation.args.iter().filter(|arg| !(is_flat && arg.name == "action")), &clean);
    let is_too_big = json_len(&schema) > MAX_SCHEMA;
    if is_too_big {
        schema = object([].into_iter(), &clean);
    }

    let identity = &hello.identity;
    let labelled =
        |label: &str, text: &str, bytes| (!text.is_empty()).then(|| format!("{label}{}", clean(text, bytes)));
    let any_of: Vec<_> = operation.any_of.iter().map(|name| property_name(name)).collect();
    let with_unit = |field: &Arg| {
        if field.unit.is_empty() { field.name.clone() } else { format!("{} ({})", field.name, field.unit) }
    };
    let returns: Vec<_> = operation.returns.iter().map(with_unit).collect();
    let lines = [
        Some(format!("{}: {}", clean(&identity.name, 100), clean(&identity.summary, 240))),
        table.and_then(|table| labelled("Also called: ", &table.alias.join(", "), 100)),
        table.and_then(|table| labelled("Room: ", table.room.as_ref()?, 60)),
        labelled("", &operation.description, 600).or_else(|| labelled("Runs ", &operation.name, 100)),
        has_twin.then(|| "Warning: a second device claims this id. Calls go to the first.".to_owned()),
        hello
            .security
            .confirmation(&operation.name)
            .map(|_| "A person must confirm at the device: tell the user first.".to_owned()),
        session
            .policy
            .needs_approval(entry.id(), &operation.name)
            .then(|| "The user will be asked to approve.".to_owned()),
        is_too_big.then(|| "Its arguments are too many to show: see bmahs_describe.".to_owned()),
        labelled("Give at least one of: ", &any_of.join(", "), 200),
        labelled("Result: ", &operation.result, 240),
        labelled("Returns: ", &returns.join(", "), 160),
        labelled("Use: ", &hello.constraint, 240),
        labelled("Limits: ", &hello.security.notes, 240),
    ];
    let description = lines.into_iter().flatten().collect::<Vec<_>>().join("\n");
    Tool {
        name: name.to_owned(),
        description: cut(&description, MAX_DESCRIPTION).into(),
        schema: Arc::new(schema),
        read_only,
    }
}

pub(super) fn object<'a>(args: impl Iterator<Item = &'a Arg>, clean: &impl Fn(&str, usize) -> String) -> Fields {
    let (mut properties, mut required) = (Fields::new(), Vec::new());
    for arg in args {
        let name = property_name(&arg.name).into_owned();
        if properties.insert(name.clone(), property(arg, clean).into()).is_none() && arg.required {
            required.push(name);
        }
    }
    let mut schema = fields! { "type": "object", "properties": properties };
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    schema
}

/// What a schema's keywords cannot portably say of an argument.
pub fn argument_notes(arg: &Arg) -> String {
    let notes = [
        (!arg.unit.is_empty()).then(|| format!("Unit: {}.", arg.unit)),
        arg.default.as_ref().map(|value| format!("Default: {value}.")),
        arg.example.as_ref().map(|value| format!("Example: {value}.")),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn property(arg: &Arg, clean: &impl Fn(&str, usize) -> String) -> Fields {
    let mut property = fields! { "type": json_type(arg.kind) };
    let choices: Option<Vec<_>> =
        arg.choices.iter().map(|c| c.as_str().filter(|c| !c.is_empty() && clean(c, 200) == *c)).collect();
    let choices = choices.filter(|all| json_type(arg.kind) == "string" && (1..=MAX_CHOICES).contains(&all.len()));
    let text = [
        matches!(property_name(&arg.name), Cow::Owned(_)).then(|| clean(&format!("({})", arg.name), 100)),
        Some(clean(&arg.description, 400)),
        (choices.is_none() && !arg.choices.is_empty()).then(|| clean(&format!("Must be {}.", arg.expectation()), 400)),
        Some(clean(&argument_notes(arg), 200)),
    ];
    let text: Vec<_> = text.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    if !text.is_empty() {
        property.insert("description".into(), text.join(" ").into());
    }
    if let Some(choices) = choices {
        let mut seen = HashSet::new();
        property.insert("enum".into(), choices.into_iter().filter(|choice| seen.insert(*choice)).collect());
    }
    match arg.kind {
        Kind::Int | Kind::Number => {
            let bounds = [("minimum", &arg.min), ("maximum", &arg.max)];
            property.extend(bounds.into_iter().filter_map(|(key, bound)| Some((key.into(), bound.clone()?.into()))));
        }
        Kind::Array => {
            // BMAHS does not declare the type of items, and some clients insist on one.
            let samples = [&arg.example, &arg.default].into_iter().flatten().filter_map(Value::as_array).flatten();
            let kind = match samples.chain(&arg.choices).next() {
                Some(Value::Number(_)) => "number",
                Some(Value::Bool(_)) => "boolean",
                Some(Value::Object(_)) => "object",
                _ => "string",
            };
            let mut items = fields! { "type": kind };
            if kind == "object" {
                allow_any_properties(&mut items);
            }
            property.insert("items".into(), items.into());
        }
        Kind::Object => allow_any_properties(&mut property),
        _ => {}
    }
    property
}

/// JSON Schema implies this, but some clients drop every property that is not declared unless it is said.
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
