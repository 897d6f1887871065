use bmahs_ble::PeripheralSettings;
use bmahs_ble_workbench::{MAX_LINE, decode_lines};
use serde_json::json;

use super::*;

const GOOD: &str = r#"{"characteristic": "2a6e", "value": "6608"}"#;

fn run(input: impl AsRef<[u8]>) -> Vec<Value> {
    run_with(input, &Settings::default())
}

fn run_with(input: impl AsRef<[u8]>, settings: &Settings) -> Vec<Value> {
    let mut output = Vec::new();
    decode_lines(input.as_ref(), &mut output, settings).unwrap();
    String::from_utf8(output).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_characteristic_and_an_advertisement() {
    let advertisement = json!({"address": "02:00:00:00:00:01", "service_data": {"fcd2": "40 0150 1501 2001 3c0103"}});
    let expected = [
        json!({"format": "sig_temperature", "readings": {"temperature": {"value": 21.5, "unit": "°C"}}}),
        json!({"format": "bthome_v2", "model": "BTHome sensor", "type": "leak_sensor", "readings": {
            "battery": {"value": 80, "unit": "%"},
            "battery_low": {"value": true},
            "wet": {"value": true},
            "dimmer": {"event": "rotate_left", "steps": 3},
        }}),
    ];
    assert_eq!(run(format!("{GOOD}\n{advertisement}\n")), expected);
}

#[test]
fn each_line_stands_alone() {
    let answers = run(format!("{}\n", json!({"service_data": {"fcd2": "44 0001 3a01"}})).repeat(2));
    assert_eq!(answers[1]["readings"]["button"]["event"], "press");
}

#[test]
fn a_file_as_editors_save_it_gives_the_same() {
    let untidy = format!("\u{feff}{GOOD}\r\n\r\n  \n{}", GOOD.replace("2a6e", "0x2A6E"));
    assert_eq!(run(untidy), run(format!("{GOOD}\n{GOOD}\n")));
}

#[test]
fn a_bad_line_gets_its_reason_and_the_next_is_read() {
    let long = "x".repeat(3 * MAX_LINE);
    for (line, reason) in [
        (&b"{"[..], "bad JSON"),
        (b"7", "an object"),
        (b"{}", "service_data"),
        (b"\xff\xfe{\0", "UTF-8"),
        (long.as_bytes(), "longer than"),
        (br#"{"characteristic": "2a6e", "value": "6"}"#, "not hex"),
        (br#"{"characteristic": "2a6e"}"#, "needs a `value`"),
        (br#"{"address": "1", "service_data": {}}"#, "`address`"),
        (br#"{"manufacturer_data": {"acme": "00"}}"#, "company id"),
        (br#"{"manufacturer_data": {"76": "00"}}"#, "not a format"),
        (br#"{"service_data": {}, "key": 123456789}"#, "32 hex digits"),
    ] {
        let answers = run([line, b"\n", GOOD.as_bytes()].concat());
        assert!(answers[0]["error"].as_str().unwrap().contains(reason), "{}", answers[0]);
        assert_eq!(answers[1..], run(GOOD));
    }
}

#[test]
fn a_line_of_the_greatest_length_is_read() {
    assert_eq!(run(format!("{GOOD}{}\n", " ".repeat(MAX_LINE - GOOD.len()))), run(GOOD));
}

/// The value of each reading in the answer to one line.
fn values(line: Value) -> Value {
    let answer = run(line.to_string()).remove(0);
    let readings = answer["readings"].as_object().unwrap_or_else(|| panic!("{answer}"));
    readings.iter().map(|(name, reading)| (name.clone(), reading["value"].clone())).collect()
}

#[test]
fn a_switchbot_is_read_from_its_newer_data() {
    let curtain = values(json!({"service_data": {"0d00": "63d059641104", "fd3d": "63c064001204"}}));
    assert_eq!(curtain, json!({"calibrated": true, "battery": 100, "moving": false, "position": 0, "light_level": 1}));
    let bot = values(json!({"service_data": {"0d00": "48c059", "fd3d": "488064"}}));
    assert_eq!(bot, json!({"switch_mode": true, "switched_off": false, "battery": 100}));

    // What the newer data is too short for does not come from the older.
    let short = values(json!({"service_data": {"0d00": "63d059641104", "fd3d": "63c064"}}));
    assert_eq!(short, json!({"calibrated": true, "battery": 100}));
    assert_eq!(values(json!({"service_data": {"0d00": "63d059641104"}}))["position"], 100);
    let whole =
        json!({"service_data": {"fd3d": "7bc049001104"}, "manufacturer_data": {"2409": "aabbccddeefff7071e11040048"}});
    let curtain_3 = values(whole);
    assert_eq!([&curtain_3["position"], &curtain_3["battery"]], [30, 72]);
}

#[test]
fn the_operators_profiles_and_keys_are_used() {
    let mut settings = granting(&[]);
    let line = json!({"service_uuids": ["aa00"], "characteristic": "aa01", "value": "01"});
    let expected = json!({"format": "profile", "profile": "Plug", "readings": {"on": {"value": true}}});
    assert_eq!(run_with(line.to_string(), &settings), [expected]);

    let key = "000102030405060708090a0b0c0d0e0f".parse().ok();
    settings.peripherals.insert(address(1), PeripheralSettings { key, ..Default::default() });
    for data in [json!({"fcd2": "40 026608"}), json!({"fd3d": "488064"})] {
        let answers = run_with(json!({"address": address(1), "service_data": data}).to_string(), &settings);
        assert!(answers[0]["error"].as_str().unwrap().contains("unencrypted"), "{answers:?}");
    }
}
