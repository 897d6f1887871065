use bmahs_ble::{
    PeripheralSettings,
    profile::{Places, Profiles},
};
use bmahs_device::fields;
use serde_json::json;

use super::*;

fn parse(text: &str) -> Result<Profile, String> {
    bmahs_ble::profile::parse(Path::new("plug.md"), text).map_err(|error| error.to_string())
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
fn a_folder_gives_its_profiles_and_refuses_two_of_one_name() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let load = || Profiles::load(Places { named: vec![folder.path().into()], ..Places::default() });
    write("Plug.MD", PLUG);
    write("uart.md", &PLUG.replace("name: Plug", "name: nordic uart"));
    ["README.md", "._Plug.md", "notes.txt"].into_iter().for_each(|name| write(name, "not a profile"));
    let profiles = load().unwrap();
    let names: Vec<_> = profiles.iter().map(|profile| &*profile.name).collect();
    assert_eq!(names, ["Plug", "nordic uart", "SwitchBot Bot", "SwitchBot Curtain", "Mi Flora"]);

    write("copy.md", PLUG);
    let error = load().unwrap_err().to_string();
    assert!(error.contains("copy.md") && error.contains("Plug.MD"), "{error}");
}

#[test]
fn every_profile_in_the_manual_loads() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/ble-profiles.md")).unwrap();
    let examples: Vec<_> = manual.split("```markdown").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!examples.is_empty());
    examples.into_iter().for_each(|example| _ = parse(example).unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_operator_can_give_a_profile_to_a_peripheral_that_no_rule_matches() {
    let shy = Peripheral::new(address(1), "").service(uuid16(0xaa00)).characteristic(SWITCH, READ | WRITE, &[1]);
    let mut settings = granting(&[]);
    settings.peripherals.insert(address(1), PeripheralSettings { profile: Some("plug".into()), ..Default::default() });
    let bench = Bench::new([shy], settings).await;
    assert_eq!(bench.actions(1), ["read", "watch", "history", "switch", "run_for"]);
    assert_eq!(bench.read(1).await.unwrap()["readings"]["on"]["value"], true);
}

#[tokio::test]
async fn a_stored_peripheral_keeps_its_profile_only_while_the_rules_still_match() {
    let folder = tempfile::tempdir().unwrap();
    let start = async |rule: &str, peripherals: Vec<Peripheral>| {
        let profiles = [parse(&PLUG.replace("service: aa00", rule)).unwrap()].into_iter().collect();
        let store = Some(folder.path().join("ble.sqlite"));
        Bench::new(peripherals, Settings { profiles, store, ..Settings::default() }).await
    };
    let broad = "service_data: aa00";
    start(broad, vec![plug(1).service_data(uuid16(0xaa00), &[7])]).await.bridge.stop().await;
    assert!(start(broad, vec![]).await.actions(1).contains(&"switch".into()));
    assert!(start("service_data: aa00, starts_with: '08'", vec![]).await.ids().is_empty());
}

#[test]
fn a_profile_with_the_wrong_ending_is_named_and_stops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let places = Places { usual: Some(folder.path().into()), ..Places::default() };
    let empty = Profiles::load(places.clone()).unwrap();
    for name in ["plug.md.txt", "plug.md.bak", "README.txt"] {
        std::fs::write(folder.path().join(name), PLUG).unwrap();
    }
    assert!(empty.is_stale());
    let profiles = Profiles::load(places).unwrap();
    assert!(profiles.named("Plug").is_none() && !profiles.is_stale());
    let [warning] = &profiles.misnamed[..] else { panic!("{:?}", profiles.misnamed) };
    assert!(warning.to_string().contains("plug.md.txt: not read as a profile"), "{warning}");
}
