//! Rules that watch a device.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use super::*;

fn on_level(condition: &str, level: u32) -> Value {
    json!({ "device": "tank", "reading": "level", condition: level })
}

/// Returns a tank without events, whose level the test sets.
fn tank(level: u32) -> (Mock, Arc<AtomicU32>) {
    let level = Arc::new(AtomicU32::new(level));
    let shown = level.clone();
    let tank = Mock::new("tank").flat().on("status", move |_, wire| wire.ok(json!({ "level": shown.load(Relaxed) })));
    (tank, level)
}

#[test]
fn an_event_and_a_reading_each_run_their_rule() {
    let mut client = Product::new(&[]).demo();
    client.ok(TOOL, adding("ring", json!({ "device": "Doorbell", "event": "ring" }), &[call("demo-switch", "on")]));
    let when_on = json!({ "device": "demo-switch", "reading": "on", "equals": "true" });
    let added = client.ok(TOOL, adding("follow", when_on, &[call("demo-light", "on")]));
    assert!(added["note"].as_str().unwrap().starts_with("The value is now false."), "{added}");
    client.ok("demo-doorbell__press", json!({}));
    assert_eq!(last_run(&mut client, "follow")["outcome"], "ok");
    assert_eq!(client.ok("demo-light__status", json!({}))["on"], true);
}

#[test]
fn a_device_without_events_is_read_at_the_interval_that_the_result_states() {
    let (tank, level) = tank(50);
    let pump = Mock::new("pump");
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    let added = client.ok(TOOL, adding("refill", on_level("below", 20), &[call("pump", "on")]));
    assert!(added["note"].as_str().unwrap().contains("read every 5s"), "{added}");
    level.store(10, Relaxed);
    pump.await_action("on");
}

#[test]
fn neither_a_condition_that_already_holds_nor_a_restart_is_a_crossing() {
    let (tank, level) = tank(10);
    let pump = Mock::new("pump");
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    let added = client.ok(TOOL, adding("refill", on_level("below", 20), &[call("pump", "on")]));
    assert!(added["note"].as_str().unwrap().contains("already holds"), "{added}");
    let show = |client: &mut Client, value| {
        level.store(value, Relaxed);
        client.ok("tank__status", json!({}));
    };
    show(&mut client, 9);
    show(&mut client, 50);
    client.close_input();
    client.exit();

    level.store(10, Relaxed);
    let mut client = product.serve();
    client.ok(TOOL, adding("full", on_level("above", 90), &[call("pump", "off")]));
    show(&mut client, 9);
    show(&mut client, 95);
    last_run(&mut client, "full");
    assert_eq!(pump.actions(), ["off"]);
    show(&mut client, 10);
    pump.await_action("on");
}

#[test]
fn a_value_that_is_old_when_it_comes_runs_nothing() {
    let reading = Arc::new(std::sync::Mutex::new(json!(50)));
    let shown = reading.clone();
    let tank = Mock::new("tank").on("status", move |_, wire| wire.ok(json!({ "level": *shown.lock().unwrap() })));
    let pump = Mock::new("pump");
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    client.ok(TOOL, adding("refill", on_level("below", 20), &[call("pump", "on")]));
    client.ok(TOOL, adding("full", on_level("above", 90), &[call("pump", "off")]));
    for value in [json!({ "value": 10, "age_s": 200 }), Value::Null, json!(95)] {
        *reading.lock().unwrap() = value;
        client.ok("tank__status", json!({}));
    }
    last_run(&mut client, "full");
    assert_eq!(pump.actions(), ["off"]);
}

#[test]
fn for_runs_without_a_further_report() {
    let mut client = Product::new(&[]).demo();
    let when = json!({ "device": "demo-switch", "reading": "on", "equals": true, "for": "100ms" });
    client.ok(TOOL, adding("left on", when, &[call("demo-switch", "off")]));
    client.ok("demo-switch__on", json!({}));
    assert_eq!(last_run(&mut client, "left on")["outcome"], "ok");
    assert_eq!(client.ok("demo-switch__status", json!({}))["on"], false);
}

#[test]
fn two_rules_that_trigger_each_other_are_stopped() {
    let mut client = Product::new(&[]).demo();
    for (state, action) in [(true, "off"), (false, "on")] {
        let when = json!({ "device": "demo-switch", "reading": "on", "equals": state });
        client.ok(TOOL, adding(action, when, &[call("demo-switch", action)]));
    }
    client.ok("demo-switch__on", json!({}));
    eventually("it is reported", || client.ok("bmahs_devices", json!({}))["problems"].to_string().contains("20 times"));
    assert_eq!(list(&mut client).iter().find(|rule| rule["name"] == "off").unwrap()["off"], true);
}

#[cfg(feature = "ble")]
#[test]
fn a_door_can_be_watched_in_the_words_in_which_the_list_shows_it() {
    let mut client = Product::new(&[]).env("BMAHS_BLE", "sim").demo();
    eventually("the door is heard", || client.ok("bmahs_devices", json!({ "reading": "door" }))["count"] == 1);
    for (word, meant) in [("Open", "becomes true"), ("closed", "becomes false")] {
        let when = json!({ "device": "Back door", "reading": "door", "equals": word });
        let added = client.ok(TOOL, adding(word, when, &[call("demo-light", "on")]));
        assert!(added["when"].as_str().unwrap().ends_with(meant), "{added}");
    }
}
