//! How a hello declares its operations.

use std::collections::HashSet;

use bmahs_protocol::Dialect;
use serde_json::Value;

use super::description::QUERIES;
use crate::{
    endpoint::opens_a_stream,
    point::{Judged, Said, ensure, points},
    probe::{Probe, Shown},
    shape::{Read, Shape::*},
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

pub(super) fn judge(probe: &Probe, hello: &Shown) {
    let (is_legacy, mut names) = (probe.dialect() == Dialect::Legacy, HashSet::new());
    for operation in hello.fields.list("operations") {
        let (name, said) = (operation.text("name"), [Said::received(&operation.to_string())]);
        let place = format!("the declaration of `{name}`");
        probe.judge(OPERATIONS, &said, || {
            let all = [("name", Text), ("description", Text), ("result", Text), ("args", List), ("returns", List)];
            operation.expect(&place, &all[..if is_legacy { 2 } else { all.len() }])?;
            ensure!(names.insert(name), "`{name}` is declared twice.");
            let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c));
            ensure!(is_plain, "The name `{name}` is not in lower-case letters, digits, dots and underscores.");
            let declared: HashSet<_> =
                operation.list("args").iter().map(|arg| arg.as_str().unwrap_or(arg.text("name"))).collect();
            for wanted in operation.list("any_of") {
                ensure!(
                    wanted.as_str().is_some_and(|arg| declared.contains(arg)),
                    "In {place}, `any_of` names {wanted}."
                );
            }
            Ok(())
        });
        let fields = ["args", "returns"].into_iter().flat_map(|key| operation.list(key).iter().map(move |f| (key, f)));
        probe.judge(ARGUMENTS, &said, || {
            let mut typed = fields.filter(|(_, field)| !(is_legacy && field.is_string()));
            typed.try_for_each(|(key, field)| judge_field(name, field, key == "args"))
        });
        probe.judge(SCALAR_ARGUMENTS, &said, || {
            let is_stream = name.starts_with("stream.") || opens_a_stream(&probe.greeting.fields, name);
            for arg in operation.list("args").iter().filter(|_| !is_stream) {
                let kind = arg.text("type");
                ensure!(!matches!(kind, "object" | "array"), "`{name}` takes the {kind} `{}`.", arg.text("name"));
            }
            Ok(())
        });
    }
    probe.judge(CAPABILITIES, &hello.said, || {
        for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
            ensure!(hello.fields.lists("capabilities", action), "`capabilities` lacks `{action}`.");
        }
        for tag in hello.fields.list("capabilities").iter().filter_map(Value::as_str) {
            ensure!(probe.lists(tag) || ["ui", "tap", "swipe"].contains(&tag), "The capability `{tag}` is no method.");
        }
        Ok(())
    });
}

/// Whether `value` is of a declared type. An unknown type holds anything.
pub(super) fn is_of(kind: &str, value: &Value) -> bool {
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

fn judge_field(action: &str, field: &Value, is_arg: bool) -> Judged {
    let place = format!("the {} `{}` of `{action}`", if is_arg { "argument" } else { "field" }, field.text("name"));
    let mut wanted = vec![("name", Text), ("description", Text)];
    wanted.extend(is_arg.then_some(("required", Flag)));
    wanted.extend(field.has("enum").then_some(("enum", Texts)));
    field.expect(&place, &wanted)?;
    field.expect_one_of(&place, "type", &["string", "int", "number", "bool", "object", "array"])?;
    for (key, kind) in
        [("min", "number"), ("max", "number"), ("default", field.text("type")), ("example", field.text("type"))]
    {
        ensure!(!field.has(key) || is_of(kind, field.at(key)), "In {place}, `{key}` is not of the type {kind}.");
    }
    let bounds = field.at("min").as_f64().zip(field.at("max").as_f64());
    ensure!(bounds.is_none_or(|(min, max)| min <= max), "In {place}, `min` is above `max`.");
    Ok(())
}
