use bmahs_ble_decode::yaml::Flaw;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use crate::evidence::tests::{recording, sample};

fn parse(steps: &str, vars: &[(&str, &str)]) -> Result<Workflow, Flaw> {
    let vars = vars.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    file::parse(&format!("name: Test\ndevice: Sensor\nsteps:\n{steps}"), &Overrides { device: None, vars })
}

/// Runs steps on a battery that notifies 97, 98 and 99 a second apart, which is "abc".
async fn outcome(steps: &str) -> Value {
    let recording = recording(&sample(b"abc"), 0.0);
    let run = parse(steps, &[]).unwrap().replay(&recording).await.unwrap();
    json!(crate::blea::workflow(&run))
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (step, says) in [
        ("action: read, characteristic: 2a19, expect: {equal_hex: 64}", "equal_hex"),
        ("action: read, characteristic: 2a19, duration: 1", "`duration`, which `read` does not take"),
        ("action: read, characteristic: 2a19, expect: {notifications_at_most: 1}", "gives none"),
        ("action: read, characteristic: 2a19, expect: {equals_hex: }", "has no value"),
        ("action: read", "needs `characteristic`"),
        ("action: read, characteristic: battery", "not a UUID"),
        ("action: read, characteristic: '${which}'", "--var which=VALUE"),
        ("action: ", "a value is missing"),
        ("action: inspect, dangerous: maybe", "true or false"),
        ("action: reed", "not an action"),
        ("action: inspect, requires: [b]", "not an earlier step"),
        ("action: sleep, duration: -1", "0 to 86400"),
        ("action: write, characteristic: 2a19, value: {hex: 01}, requires: [a]", "dangerous: true"),
        ("action: write, characteristic: 2a19, value: {hex: 01}, dangerous: true", "`requires`"),
        ("action: write, characteristic: 2a19, value: {hex: 1}, dangerous: true, requires: [a]", "two digits"),
        ("action: wait_until, characteristic: 2a19", "needs an `expect`"),
        ("action: advertisement, expect: {rssi: {min: 0, max: -1}}", "a range needs"),
        ("action: repeat, times: 0, steps: [{id: c, action: inspect}]", "1 or more"),
        ("action: repeat, times: 2, steps: [{id: a, action: inspect}]", "two steps"),
    ] {
        let (line, message) = parse(&format!("- {{id: a, action: inspect}}\n- {{id: b, {step}}}"), &[]).unwrap_err();
        assert!(line == Some(5) && message.contains(says), "{step}: {line:?} {message}");
    }
    let inner = "[{id: b, action: repeat, times: 4000000000, steps: [{id: c, action: inspect}]}]";
    let endless = format!("- {{id: a, action: repeat, times: 4000000000, steps: {inner}}}");
    assert!(parse(&endless, &[]).unwrap_err().1.contains("more than 100000 steps"));
}

#[test]
fn a_value_is_what_was_typed_and_a_variable_is_only_a_value() {
    let bytes = |value: &str, vars| {
        let write = format!(
            "- id: b\n  action: write\n  characteristic: 2902\n  dangerous: yes\n  requires: [a]\n  value:\n    {value}"
        );
        parse(&format!("- {{id: a, action: inspect}}\n{write}"), vars).map(|workflow| match &workflow.steps[1].action {
            Action::Write(write) => write.value.clone(),
            other => panic!("{other:?}"),
        })
    };
    assert_eq!(bytes("hex: 0010", &[]).unwrap(), [0, 0x10]);
    assert_eq!(bytes("hex: 1e10", &[]).unwrap(), [0x1e, 0x10]);
    assert_eq!(bytes("text: ${a}$${b}", &[("a", "\n- id: ${a}")]).unwrap(), b"\n- id: ${a}${b}");
    assert!(bytes("hex: 01", &[("stray", "1")]).unwrap_err().1.contains("no variable \"stray\""));
}

#[tokio::test]
async fn each_assertion_passes_on_the_truth_and_fails_on_a_near_miss() {
    let read = "action: read, characteristic: '2a6e#1'";
    let subscribe = "action: subscribe, characteristic: 2a19";
    let own = format!("{read}, fields: [{{name: high, type: u8, offset: 1}}]");
    let air = "action: advertisement";
    let wait = "action: wait_until, from: notification, characteristic: 2a19, timeout: 1";
    for (step, expect, truth, miss) in [
        ("action: inspect", "service_count_at_least: X", "1", "2"),
        (read, "equals_hex: X", "d007", "d0"),
        (read, "contains_hex: X", "07", "7d"),
        (read, "min_length: X", "2", "3"),
        (read, "values: {temperature: {min: X, max: 21}}", "20", "20.01"),
        (read, "values: {temperature: {equals: X}}", "20", "2"),
        (read, "values: {X: {max: 99}}", "temperature", "humidity"),
        (&own, "values: {high: {equals: X}}", "7", "208"),
        (subscribe, "notification_count: X", "3", "2"),
        (subscribe, "notifications_at_least: X", "3", "4"),
        (subscribe, "notifications_at_most: X", "3", "2"),
        (subscribe, "notifications_contain_utf8: [a, X]", "b", "ab"),
        (subscribe, "notification_contains_hex: 'X'", "63", "64"),
        (subscribe, "notification_utf8_counts: {a: X}", "1", "0"),
        (subscribe, "final_notification: {utf8_endswith: c, hex: X}", "63", "62"),
        (subscribe, "values: {battery: {min: X}}", "97", "98"),
        (wait, "values: {battery: {equals: X}}", "98", "99"),
        (air, "name: X", "Sensor", "Sens"),
        (air, "rssi: {min: X}", "-50", "-49"),
        (air, "manufacturer_data: {X: {hex_contains: 2c1b}}", "0x0001", "2"),
    ] {
        for (value, exit_code) in [(truth, 0), (miss, 3)] {
            let result = outcome(&format!("- {{id: a, {step}, expect: {{{}}}}}", expect.replace('X', value))).await;
            assert_eq!(result["exit_code"], exit_code, "{expect} with {value}: {result}");
        }
    }
}

#[tokio::test]
async fn the_first_failure_decides_and_the_report_has_every_step() {
    let result = outcome(
        "- {id: twice, action: repeat, times: 2, steps: [{id: table, action: inspect}]}
- {id: \"<miss>\\a\", action: read, characteristic: 2a19, continue_on_failure: true}
- {id: wrong, action: advertisement, expect: {name: Other}, continue_on_failure: true}
- {id: needy, action: inspect, requires: [table, wrong]}
- {id: never, action: inspect}",
    )
    .await;
    assert_eq!((&result["failed_step"], &result["exit_code"]), (&json!("<miss>\u{7}"), &json!(4)));
    assert_eq!(
        (&result["steps"][5]["reason"], &result["steps"][5]["missing"]),
        (&json!("guard_denied"), &json!(["wrong"]))
    );
    let mut report = Vec::new();
    junit::write(&mut report, "file", result.as_object().unwrap()).unwrap();
    assert!(xml::EventReader::new(&*report).into_iter().all(|event| event.is_ok()));
    let report = String::from_utf8(report).unwrap();
    assert!(report.contains(r#"name="Test" tests="7" failures="1" errors="2" skipped="1""#), "{report}");
    assert!(report.contains("table[2]"));
}

#[tokio::test(start_paused = true)]
async fn a_replay_keeps_time_by_its_speed() {
    let steps = "- {id: a, action: sleep, duration: 6}\n- {id: b, action: subscribe, characteristic: 2a19}";
    for (speed, seconds) in [(0.0, 0), (2.0, 4)] {
        let began = Instant::now();
        assert!(parse(steps, &[]).unwrap().replay(&recording(&sample(b"abc"), speed)).await.unwrap().is_ok());
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}
