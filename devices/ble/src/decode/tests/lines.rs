use serde_json::{Value, json};

use crate::decode::{MAX_LINE, decode_lines};

const GOOD: &str = r#"{"characteristic": "2a6e", "value": "6608"}"#;

fn run(input: impl AsRef<[u8]>) -> Vec<Value> {
    let mut output = Vec::new();
    decode_lines(input.as_ref(), &mut output).unwrap();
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
            "moisture": {"value": true},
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
