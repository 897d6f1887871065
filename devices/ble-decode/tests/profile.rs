//! Reading a profile's file.

use std::path::Path;

use bmahs_ble_decode::{
    Address, Advertisement,
    profile::{Profile, RuleIndex},
    uuid16,
};
use bmahs_protocol::fields;
use serde_json::json;

const PLUG: &str = include_str!("plug.md");

/// None of these profiles has a script to compile.
fn parse(text: &str) -> Result<Profile, String> {
    Profile::parse(Path::new("plug.md"), text, |_| Ok(())).map_err(|error| error.to_string())
}

#[test]
fn a_mistake_is_reported_with_its_file_and_line() {
    let mistakes = [
        ("kind: ble-protocol", "kind: recipe", 2, "ble-protocol"),
        ("name: Plug", "version: 2\nname: Plug", 3, "version 1"),
        ("type: switch", "type:\u{a0}switch", 4, "line 4 has a no-break space"),
        ("name: Plug", "name:", 3, "a value is missing"),
        ("name: Plug", "version: '1'\nname: Plug", 3, "without quotes"),
        ("type: switch", "typ: switch", 4, "typ"),
        ("type: switch", "type: Wall Switch", 4, "not a usable name"),
        ("service: aa00", "service: aa0", 5, "not a UUID"),
        ("service: aa00", "", 5, "every peripheral"),
        ("service: aa00", "starts_with: '01'", 5, "needs `service_data`"),
        ("name: on, type: bool }", "name: on, type: u9 }", 8, "u9"),
        ("name: on, type: bool }", "name: on, type: u8, mask: 256 }", 8, "mask"),
        ("- name: switch", "- name: read", 10, "already an operation"),
        ("- name: switch", "- name: status", 10, "read-only"),
        ("- name: run_for", "- name: switch", 14, "already an operation"),
        ("name: on, type: bool,", "name: on, type: bool, default: 7,", 12, "true or false"),
        ("'{on}'", "'{off}'", 13, "`off` is not among"),
        ("'{on}'", "'{on'", 13, "not closed"),
        ("'{on}'", "'01'", 12, "no step uses it"),
        ("'{on}'", "'{on}', timeout: 2", 13, "another kind of step"),
        ("value: '01'", "value: '1'", 17, "two digits"),
        ("{ write: aa01, value: '01' }", "{ wait: 15 }, { wait: 15 }", 17, "20 s in all"),
        ("{ write: aa01, value: '01' }", "{ wait: -1 }", 17, "above 0"),
        ("- name: switch", "- name: switch\n    needs_grant: true", 10, "belongs to a `read_only`"),
        ("- name: switch", "- name: switch\n    on_abort: [{ write: aa01, value: '00' }]", 10, "belongs to a `script`"),
        ("operations:", "writes: [aa01 or aa]\noperations:", 9, "not a UUID"),
        ("operations:", "keeps: [{ name: Level }]\noperations:", 9, "not a usable name"),
        ("operations:", "operations:\n\tbad", 10, ""),
        ("'{hours}' }]\n---", "'{hours}' }]", 1, "closing"),
    ];
    for (right, wrong, line, words) in mistakes {
        assert!(PLUG.contains(right), "{right}");
        let error = parse(&PLUG.replacen(right, wrong, 1)).unwrap_err();
        assert!(error.starts_with(&format!("plug.md:{line}: ")) && error.contains(words), "{wrong}: {error}");
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = format!("{PLUG}Notes.\n\n---\n\nMore notes.\n");
    let expected = format!("{:?}", parse(&clean).unwrap());
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let upper = clean.replace("aa0", "AA0");
    for text in [
        windows,
        upper,
        clean.replace('\n', "\r"),
        format!("\n\n{clean}"),
        clean.replace("---\nkind", "--- \nkind"),
        clean.trim_end().into(),
    ] {
        assert_eq!(format!("{:?}", parse(&text).unwrap()), expected, "{text:?}");
    }
}

#[test]
fn arguments_become_bytes_and_declare_the_range_that_they_can_hold() {
    let profile = parse(
        "---
kind: ble-protocol
name: Fan
operations:
  - name: set
    description: Sets it.
    args:
      - { name: mode, type: u8, mask: 0xf0, choices: { quiet: 1, turbo: 9 }, default: quiet, description: Mode. }
      - { name: tilt, type: i8, mask: 0x0f, description: Tilt. }
      - { name: limit, type: u16, endian: big, scale: 0.1, add: -40, max: 80, unit: °C, description: Limit. }
    steps:
      - write: 2902
        value: 0xA5 {mode|tilt} {limit} 00:ff
---",
    );
    let command = &profile.unwrap().commands[0];
    let ranges: Vec<_> = command.operation.args.iter().map(|arg| (arg.kind.name(), &arg.min, &arg.max)).collect();
    assert_eq!(json!(ranges), json!([["string", null, null], ["int", -8, 7], ["number", -40.0, 80.0]]));
    let encode = |args| command.encode(&command.operation.bind(&args).unwrap()).unwrap();
    assert_eq!(encode(fields! {"tilt": -1, "limit": 21.5}), [[0xa5, 0x1f, 0x02, 0x67, 0x00, 0xff]]);
    assert_eq!(encode(fields! {"mode": "turbo", "tilt": 2, "limit": -40}), [[0xa5, 0x92, 0, 0, 0x00, 0xff]]);
}

#[test]
fn the_index_offers_every_profile_that_matches_and_few_others() {
    let rules = ["service: aa00", "service_data: aa01 or aa02", "manufacturer: 7", "name: ' Äpfel*'", "name: '*fel'"];
    let profiles = rules.map(|rule| parse(&PLUG.replace("service: aa00", rule)).unwrap());
    let index = RuleIndex::new(profiles.iter());
    let advertisements = [
        Advertisement { service_uuids: vec![uuid16(0xaa00)], ..Default::default() },
        Advertisement { service_data: [(uuid16(0xaa02), vec![1])].into(), ..Default::default() },
        Advertisement { manufacturer_data: [(7, vec![1])].into(), ..Default::default() },
        Advertisement { local_name: Some(" äPFEL".into()), ..Default::default() },
    ];
    // A pattern that starts with a wildcard has to be tried on everything.
    assert_eq!(index.candidates(&Advertisement::default()), [4]);
    for (position, advertisement) in advertisements.iter().enumerate() {
        assert!(profiles[position].matches(Address::Mac([1; 6]), advertisement));
        assert_eq!(index.candidates(advertisement), [4, position]);
    }
}
