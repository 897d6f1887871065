//! A workflow's file, run against a capture.

use std::time::Duration;

use bmahs_ble_workbench::{
    blea,
    workflow::{Overrides, Workflow, junit},
};
use serde_json::Value;

use crate::samples::{self, RECORDING};

/// A workflow of very many rounds is sound, but would use up the time for fuzzing.
const MAX_DURATION: Duration = Duration::from_secs(3000);

pub fn run(input: &[u8]) -> bool {
    let overrides = Overrides { device: Some(RECORDING.capture.device.identifier.clone()), ..Overrides::default() };
    let load = |bytes: &[u8]| Workflow::load(samples::file(bytes).path(), &overrides);
    let Ok(workflow) = load(input) else { return false };
    if let Some(saved) = str::from_utf8(input).ok().and_then(samples::from_windows) {
        assert_eq!(format!("{:?}", load(saved.as_bytes()).unwrap()), format!("{workflow:?}"));
    }
    if workflow.max_duration() > MAX_DURATION {
        return true;
    }
    let Ok(answer) = samples::block_on(workflow.replay(&RECORDING)) else { return true };
    let result = blea::workflow(&answer).truncated(8);
    assert_eq!(answer.is_ok(), result["exit_code"] == 0);
    for step in result["steps"].as_array().unwrap() {
        let wrote = matches!(step["action"].as_str(), Some("write" | "exchange"));
        if step["ok"] == Value::Bool(true) {
            assert!(!wrote, "{step}");
        } else {
            assert!(!answer.is_ok(), "{step}");
        }
    }
    let mut report = Vec::new();
    junit::write(&mut report, "workflow", &result).unwrap();
    assert!(xml::EventReader::new(&*report).into_iter().all(|event| event.is_ok()));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = samples::examples(include_str!("../../docs/ble-workflows.md"), "yaml");
    seeds.push(include_bytes!("../seeds/strap.yaml").into());
    seeds
}
