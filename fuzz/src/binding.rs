//! An operation's declaration, and on the next line the arguments for it.

use bmahs_protocol::{Arg, Call, Dialect, Envelope, Fields, Hello, Kind, Operation, Request, Token};
use serde_json::{Value, json};

use crate::samples;

pub fn run(input: &[u8]) -> bool {
    let mut lines = input.split(|byte| *byte == b'\n').map(serde_json::from_slice::<Fields>);
    let Some(Ok(declared)) = lines.next() else { return false };
    let Some(Ok(given)) = lines.next() else { return false };
    let line = json!({ "action": "hello", "id": "a", "operations": [declared] }).to_string();
    let Ok(hello) = Hello::parse(line.as_bytes()) else { return false };
    let Some(operation) = hello.operations.first() else { return false };
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let command_line: Vec<_> = given.iter().map(|(name, value)| (name.clone(), text(value))).collect();
    bind(operation, &operation.typed(&command_line));
    bind(operation, &given)
}

fn bind(operation: &Operation, given: &Fields) -> bool {
    let mut repairs = Vec::new();
    let strict = operation.bind(given);
    let repaired = operation.bind_with(given, Some(&mut repairs));
    assert_eq!(strict.is_ok(), repaired.is_ok() && repairs.is_empty());
    let Ok(call) = repaired else { return false };
    assert_eq!(operation.bind(call.args()).as_ref(), Ok(&call));
    for (name, value) in given {
        let is_reported = repairs.iter().any(|repair| repair.arg == *name);
        assert_eq!(call.args().get(name) != Some(value), is_reported);
    }
    assert!(call.args().keys().all(|name| operation.args.iter().any(|arg| arg.name == *name)));
    for arg in &operation.args {
        match call.args().get(&arg.name) {
            Some(value) => assert!(is_within(arg, value)),
            None => assert!(!arg.required),
        }
    }
    arrives_as_it_is(&call);
    true
}

fn is_within(arg: &Arg, value: &Value) -> bool {
    let bound = |bound: &Option<serde_json::Number>| bound.as_ref()?.as_f64().zip(value.as_f64());
    bound(&arg.min).is_none_or(|(min, number)| min <= number)
        && bound(&arg.max).is_none_or(|(max, number)| number <= max)
        && (arg.kind != Kind::Int || value.as_number().is_some_and(|number| !number.is_f64()))
}

/// Checks that no argument replaces the method, the agent or the token.
fn arrives_as_it_is(call: &Call) {
    let token = Token::new("secret");
    for envelope in [Envelope::Flat, Envelope::JsonRpc] {
        let Ok(line) = call.to_line(envelope, 1, "hub", Some(&token)) else { continue };
        let Request { action, agent, token: shown, args } = Request::parse(envelope, &line).1.unwrap();
        assert_eq!((&*action, agent.as_deref(), shown.as_ref()), (call.action(), Some("hub"), Some(&token)));
        assert_eq!(args, *call.args());
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let value = |arg: &Arg| match arg.kind {
        Kind::Object => json!({ "id": "a" }),
        _ if !arg.choices.is_empty() => arg.choices[0].clone(),
        _ => arg.min.as_ref().map_or("1".into(), ToString::to_string).into(),
    };
    let odd = Operation::new("odd", "")
        .arg(Arg::new("days", Kind::Array, "").choices([json!("1"), json!(2.0), json!(true)]))
        .arg(Arg::bool("action", "").optional())
        .any_of(["days"]);
    let seed = |operation: &Operation, args: Value| {
        format!("{}\n{args}", Value::from(operation.to_fields(Dialect::V1_2))).into_bytes()
    };
    let hellos = samples::hellos();
    let operations = hellos.iter().filter(|hello| hello.dialect == Dialect::V1_2).flat_map(|hello| &*hello.operations);
    let seeds = operations.map(|operation| seed(operation, operation.fill(|arg| Some(value(arg))).into()));
    seeds.chain([seed(&odd, json!({ "days": "[1,2]", "action": "TRUE" }))]).collect()
}
