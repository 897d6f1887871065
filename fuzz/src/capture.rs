//! A capture's file. Few changes leave one in agreement with itself, so it is also read with its counts put right.

use std::{collections::HashMap, fs, time::Duration};

use bmahs_ble_workbench::{
    authoring::sketch,
    evidence::{DiffOptions, Query, Recording, diff},
};
use bmahs_protocol::Fields;
use serde_json::{Value, json};

use crate::samples::{self, RECORDING};

pub fn run(input: &[u8]) -> bool {
    let load = |bytes: &[u8]| Recording::load(samples::file(bytes).path(), 1.0);
    let Ok(recording) = load(input).or_else(|_| load(recounted(input).as_bytes())) else { return false };
    let changes = |before: &Recording, after: &Recording| {
        let rules = DiffOptions { allow_different_devices: true, ..DiffOptions::default() };
        diff(&before.capture, &after.capture, rules).unwrap().changes.lists().map(|list| list.len())
    };
    assert_eq!(changes(&recording, &recording), [0; 3]);
    let [added, removed, changed] = changes(&RECORDING, &recording);
    assert_eq!(changes(&recording, &RECORDING), [removed, added, changed]);

    let day = Duration::from_secs(86_400);
    let mut queries = vec![
        Query::Scan { name_contains: None, service: None },
        Query::Inspect,
        Query::Probe { offset: 0, limit: 8, with_profile: false },
        Query::Observe(Vec::new(), day),
    ];
    let mut values = HashMap::new();
    for characteristic in recording.table.characteristics() {
        let selector = recording.table.selector(characteristic);
        assert_eq!(recording.table.find(&selector).unwrap().handle, characteristic.handle);
        queries.extend([Query::Read(selector.to_string()), Query::Subscribe(selector.to_string(), day)]);
        let handles =
            characteristic.descriptors.iter().map(|descriptor| descriptor.handle).chain([characteristic.handle]);
        for handle in handles {
            if let Ok(value) = recording.read_at(handle) {
                values.insert(handle, value.to_vec());
            }
        }
    }
    for answer in queries.iter().filter_map(|query| recording.answer(query, day).ok()) {
        assert!(json!(answer)["ok"].is_boolean());
    }
    assert!(recording.capture.notifications.iter().map(|note| recording.due(note)).is_sorted());

    let sighting = recording.capture.device.sighting();
    let text = sketch(None, &sighting, &recording.table, &values);
    let profile = bmahs_ble::profile::parse("sketch".as_ref(), &text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert!(profile.matches(sighting.address, &sighting.advertisement), "{text}");
    true
}

/// Returns the lines that are events, numbered in order, under the first one's id, and with a true summary.
fn recounted(input: &[u8]) -> String {
    let mut counts = HashMap::<String, u64>::new();
    let events = input.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Fields>(line).ok());
    let mut text = String::new();
    for (mut event, sequence) in events.zip(1_u64..) {
        let kind = event.get("kind").and_then(Value::as_str).unwrap_or_default().to_owned();
        *counts.entry(kind.clone()).or_default() += 1;
        event.extend([
            ("sequence".into(), sequence.into()),
            ("capture_id".into(), RECORDING.capture.id.clone().into()),
            ("schema_version".into(), "1.0".into()),
        ]);
        if kind == "summary"
            && let Some(Value::Object(data)) = event.get_mut("data")
        {
            data.extend([("event_count".into(), sequence.into()), ("event_counts".into(), json!(counts))]);
        }
        text += &format!("{}\n", Value::from(event));
    }
    text
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![fs::read(samples::capture_path()).unwrap(), include_bytes!("../seeds/troubled.blea.jsonl").into()]
}
