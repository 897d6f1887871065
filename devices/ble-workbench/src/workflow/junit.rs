//! A run as a JUnit report: one test case for each step.

use std::io::{self, Write};

use bmahs_junit::{Case, Fault, Kind, Report, Suite};
use bmahs_protocol::Fields;
use serde::Deserialize;

use crate::{
    blea::parsed::{Step, WorkflowRun},
    problem::Reason,
};

/// Writes the result of a run, which is in BLEA's shape. `name` is used if the result has none.
pub fn write(output: impl Write, name: &str, result: &Fields) -> io::Result<()> {
    let run = WorkflowRun::deserialize(result)?;
    let name = run.name.as_deref().unwrap_or(name);
    let mut cases: Vec<_> = run.steps.iter().map(|step| case(name, step)).collect();
    if cases.is_empty() {
        // A run that never started is itself the only case, so that CI never shows an empty report.
        cases.push(case(name, &Step::deserialize(result)?));
    }
    for id in run.not_reached {
        let fault = Fault { kind: Kind::Skipped, message: "an earlier step failed".into(), reason: None };
        cases.push(Case { class: name.into(), name: id, seconds: Some(0.0), fault: Some(fault), details: None });
    }
    Report { name: None, suites: vec![Suite { name: name.into(), cases }] }.write(output)
}

fn case(workflow: &str, step: &Step) -> Case {
    // The time of a repeat is that of its steps, which are cases too.
    let seconds = if step.action == "repeat" { 0.0 } else { step.duration_ms as f64 / 1000.0 };
    let mut fault = None;
    if !step.ok {
        let is_assertion = step.reason.as_deref() == Some(Reason::AssertionFailed.name());
        fault = Some(Fault {
            kind: if is_assertion { Kind::Failure } else { Kind::Error },
            message: step.message.clone().unwrap_or_default(),
            reason: step.reason.clone(),
        });
    }
    Case { class: workflow.into(), name: step.label(), seconds: Some(seconds), fault, details: None }
}
