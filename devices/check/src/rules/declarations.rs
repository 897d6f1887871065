//! How a hello declares its operations.

use std::collections::HashSet;

use bmahs_protocol::Dialect;
use serde_json::Value;

use super::description::QUERIES;
use crate::{
    endpoint::is_stream_method,
    json::{
        JsonType::{Bool, List, Text, Texts},
        ReadFields,
    },
    point::{CheckResult, TranscriptLine, ensure, points},
    probe::{Probe, PublicMessage},
};

points! {
    8 Must OPERATIONS "Declare each method once, with a lower-case `name`, a `description`, a `result`, and the arrays \
        `args` and `returns`. Name only its own arguments in `any_of`."
    8 Must ARGUMENTS "Give each argument and returned field a `name`, a `description` and a `type` (string, int, \
        number, bool, object or array), and each argument `required`. Bounds, `enum`, `default` and `example` fit the \
        type."
    8 Should SCALAR_ARGUMENTS "Take only strings, numbers and booleans, except in the methods of streams."
    8 Should CAPABILITIES "Put the common methods in `capabilities`, and nothing but listed methods and the tags `ui`, \
        `tap` and `swipe`."
}

pub(super) fn judge(probe: &Probe, hello: &PublicMessage) {
    let mut names = HashSet::new();
    for operation in hello.fields.list("operations") {
        let transcript = [TranscriptLine::received(&operation.to_string())];
        probe.judge(OPERATIONS, &transcript, || expect_declaration(probe, operation, &mut names));
        probe.judge(ARGUMENTS, &transcript, || expect_typed_fields(probe, operation));
        probe.judge(SCALAR_ARGUMENTS, &transcript, || expect_scalar_arguments(probe, operation));
    }
    probe.judge(CAPABILITIES, &hello.transcript, || {
        for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
            ensure!(hello.fields.lists("capabilities", action), "`capabilities` lacks `{action}`.");
        }
        for tag in hello.fields.list("capabilities").iter().filter_map(Value::as_str) {
            ensure!(probe.lists(tag) || ["ui", "tap", "swipe"].contains(&tag), "The capability `{tag}` is no method.");
        }
        Ok(())
    });
}

/// Returns true if `value` is of the declared type `kind`. An unknown type holds anything.
pub(super) fn has_type(kind: &str, value: &Value) -> bool {
    match kind {
        "string" => value.is_string(),
        "int" => value.is_i64() || value.is_u64(),
        "number" => value.is_number(),
        "bool" => value.is_boolean(),
        "object" => value.is_object(),
        "array" => value.is_array(),
        _ => true,
    }
}

/// `names` holds the names of the operations so far, and gains this one.
fn expect_declaration<'a>(probe: &Probe, operation: &'a Value, names: &mut HashSet<&'a str>) -> CheckResult {
    let name = operation.text("name");
    let place = format!("the declaration of `{name}`");
    let mut wanted = vec![("name", Text), ("description", Text)];
    if probe.dialect() > Dialect::Legacy {
        wanted.extend([("result", Text), ("args", List), ("returns", List)]);
    }
    operation.expect(&place, &wanted)?;
    ensure!(names.insert(name), "`{name}` is declared twice.");
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c));
    ensure!(is_plain, "The name `{name}` is not in lower-case letters, digits, dots and underscores.");
    let declared: HashSet<_> =
        operation.list("args").iter().map(|arg| arg.as_str().unwrap_or(arg.text("name"))).collect();
    for named in operation.list("any_of") {
        ensure!(named.as_str().is_some_and(|arg| declared.contains(arg)), "In {place}, `any_of` names {named}.");
    }
    Ok(())
}

fn expect_typed_fields(probe: &Probe, operation: &Value) -> CheckResult {
    for key in ["args", "returns"] {
        for field in operation.list(key) {
            // The legacy dialect may give only a name.
            let is_bare_name = probe.dialect() == Dialect::Legacy && field.is_string();
            if !is_bare_name {
                expect_typed_field(operation.text("name"), field, key == "args")?;
            }
        }
    }
    Ok(())
}

fn expect_typed_field(action: &str, field: &Value, is_arg: bool) -> CheckResult {
    let place = format!("the {} `{}` of `{action}`", if is_arg { "argument" } else { "field" }, field.text("name"));
    let mut wanted = vec![("name", Text), ("description", Text)];
    if is_arg {
        wanted.push(("required", Bool));
    }
    if field.has("enum") {
        wanted.push(("enum", Texts));
    }
    field.expect(&place, &wanted)?;
    field.expect_one_of(&place, "type", &["string", "int", "number", "bool", "object", "array"])?;
    let own_type = field.text("type");
    for (key, kind) in [("min", "number"), ("max", "number"), ("default", own_type), ("example", own_type)] {
        ensure!(!field.has(key) || has_type(kind, field.at(key)), "In {place}, `{key}` is not of the type {kind}.");
    }
    if let Some(min) = field.at("min").as_f64()
        && let Some(max) = field.at("max").as_f64()
    {
        ensure!(min <= max, "In {place}, `min` is above `max`.");
    }
    Ok(())
}

fn expect_scalar_arguments(probe: &Probe, operation: &Value) -> CheckResult {
    let name = operation.text("name");
    if name.starts_with("stream.") || is_stream_method(&probe.raw_hello.fields, name) {
        return Ok(());
    }
    for arg in operation.list("args") {
        let kind = arg.text("type");
        ensure!(!matches!(kind, "object" | "array"), "`{name}` takes the {kind} `{}`.", arg.text("name"));
    }
    Ok(())
}
