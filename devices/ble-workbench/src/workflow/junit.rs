//! A run as a JUnit report: one test case for each step.

use std::io::{self, Write};

use bmahs_junit::{Case, Fault, Kind, Report, Suite};
use bmahs_protocol::Fields;
use serde_json::Value;

/// A step's id, and its round in each `repeat` around it.
pub fn label(step: &Fields) -> String {
    let rounds = step.get("round").and_then(Value::as_array).into_iter().flatten();
    let id = step.get("id").and_then(Value::as_str).unwrap_or("start");
    rounds.fold(id.to_owned(), |label, round| format!("{label}[{round}]"))
}

/// Writes the result of a run. One without steps is itself the only case, so that CI never shows an empty report.
pub fn write(output: impl Write, name: &str, result: &Fields) -> io::Result<()> {
    let name = result.get("name").and_then(Value::as_str).unwrap_or(name);
    let list = |key| result.get(key).and_then(Value::as_array).into_iter().flatten();
    let mut cases: Vec<_> = list("steps").filter_map(Value::as_object).map(|step| case(name, step)).collect();
    if cases.is_empty() {
        cases.push(case(name, result));
    }
    for id in list("not_reached").filter_map(Value::as_str) {
        let fault = Fault { kind: Kind::Skipped, message: "an earlier step failed".into(), reason: None };
        cases.push(Case { class: name.into(), name: id.into(), seconds: Some(0.0), fault: Some(fault), details: None });
    }
    Report { name: None, suites: vec![Suite { name: name.into(), cases }] }.write(output)
}

fn case(workflow: &str, step: &Fields) -> Case {
    let text = |key| step.get(key).and_then(Value::as_str);
    // The time of a repeat is that of its steps, which are cases too.
    let milliseconds = match text("action") {
        Some("repeat") => 0.0,
        _ => step.get("duration_ms").and_then(Value::as_f64).unwrap_or(0.0),
    };
    let fault = match step.get("ok") {
        Some(Value::Bool(true)) => None,
        _ => Some(Fault {
            kind: if text("reason") == Some("assertion_failed") { Kind::Failure } else { Kind::Error },
            message: text("message").unwrap_or_default().into(),
            reason: text("reason").map(String::from),
        }),
    };
    Case { class: workflow.into(), name: label(step), seconds: Some(milliseconds / 1000.0), fault, details: None }
}
