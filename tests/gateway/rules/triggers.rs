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

/// Returns a doorbell whose `press` sends a `ring`, and this many other events in the same breath.
fn chatty_bell(others: usize) -> Mock {
    let event = |name| json!({ "jsonrpc": "2.0", "method": "event", "params": { "event": name } });
    let bell = Mock::new("bell").operation("press", json!([])).edit(|hello| hello["notifications"] = json!(["event"]));
    bell.on("press", move |_, wire| {
        let burst = format!("{}\n", event("ring")) + &format!("{}\n", event("motion")).repeat(others);
        wire.raw(burst.as_bytes());
        wire.ok(json!({}));
    })
}

#[test]
fn an_event_at_the_head_of_a_burst_runs_its_rule_or_is_reported_as_missed() {
    for (others, outcomes) in [(200, &["ok"][..]), (5000, &["ok", "missed"])] {
        let (bell, lamp) = (chatty_bell(others), Mock::new("lamp"));
        let product = Product::new(&[&bell, &lamp]);
        let mut client = product.serve();
        client.ok(TOOL, adding("visitor", json!({ "device": "bell", "event": "ring" }), &[call("lamp", "on")]));
        client.ok("bell__press", json!({}));
        let run = last_run(&mut client, "visitor");
        assert!(outcomes.iter().any(|outcome| run["outcome"] == *outcome), "{others}: {run}");
    }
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
fn a_condition_that_already_holds_runs_nothing_and_a_crossing_during_a_restart_is_missed() {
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
    assert_eq!(last_run(&mut client, "refill")["outcome"], "missed");
    show(&mut client, 10);
    pump.await_action("on");
}

#[test]
fn a_crossing_from_just_before_the_rule_was_added_runs_nothing() {
    let (tank, level) = tank(50);
    let pump = Mock::new("pump");
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    client.ok(TOOL, adding("full", on_level("above", 90), &[call("pump", "off")]));
    level.store(10, Relaxed);
    let added = client.ok(TOOL, adding("refill", on_level("below", 20), &[call("pump", "on")]));
    assert!(added["note"].as_str().unwrap().contains("already holds"), "{added}");
    level.store(95, Relaxed);
    client.ok("tank__status", json!({}));
    last_run(&mut client, "full");
    assert_eq!(pump.actions(), ["off"]);
}

#[test]
fn a_triggered_run_whose_gateway_is_killed_is_reported() {
    let (tank, level) = tank(50);
    let pump = Mock::new("pump").on("on", |_, _| {});
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    client.ok(TOOL, adding("refill", on_level("below", 20), &[call("pump", "on")]));
    level.store(10, Relaxed);
    client.ok("tank__status", json!({}));
    eventually("it is running", || list(&mut client)[0]["last"]["outcome"] == "running");
    client.kill();
    let run = last_run(&mut product.serve(), "refill");
    assert!(run["why"].as_str().unwrap().contains("may or may not"), "{run}");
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
fn the_wait_of_for_begins_anew_after_a_restart() {
    let (tank, level) = tank(50);
    let pump = Mock::new("pump");
    let product = Product::new(&[&tank, &pump]);
    let mut client = product.serve();
    let when = json!({ "device": "tank", "reading": "level", "below": 20, "for": "100ms" });
    client.ok(TOOL, adding("refill", when, &[call("pump", "on")]));
    client.close_input();
    client.exit();
    level.store(10, Relaxed);
    assert_eq!(last_run(&mut product.serve(), "refill")["outcome"], "ok");
}

#[test]
fn a_value_that_is_in_doubt_when_its_time_is_up_makes_a_missed_run() {
    let level = Arc::new(AtomicU32::new(50));
    let shown = level.clone();
    // It tells of the low level once, then restarts and stays broken.
    let tank = Mock::new("tank").on("status", move |_, wire| match shown.load(Relaxed) {
        0 => wire.refuse("bad-state", "The gauge is broken.", json!({})),
        10 => {
            shown.store(0, Relaxed);
            wire.ok(json!({ "level": 10 }));
            wire.close();
        }
        level => wire.ok(json!({ "level": level })),
    });
    let pump = Mock::new("pump");
    let mut client = Product::new(&[&tank, &pump]).serve();
    let when = json!({ "device": "tank", "reading": "level", "below": 20, "for": "5s" });
    client.ok(TOOL, adding("refill", when, &[call("pump", "on")]));
    level.store(10, Relaxed);
    assert_eq!(last_run(&mut client, "refill")["outcome"], "missed");
    assert!(pump.actions().is_empty());
}

#[test]
fn a_door_on_the_lan_can_be_watched_as_open() {
    let door = Mock::new("hall").on("status", |_, wire| wire.ok(json!({ "door": false }))).edit(|hello| {
        let status = hello["operations"].as_array_mut().unwrap().iter_mut().find(|it| it["name"] == "status").unwrap();
        status["returns"] = json!([{ "name": "door", "type": "bool", "description": "True while the door is open." }]);
    });
    let when = json!({ "device": "hall", "reading": "door", "equals": "open" });
    let added = Product::new(&[&door]).serve().ok(TOOL, adding("visitor", when, &[call("hall", "on")]));
    assert!(added["when"].as_str().unwrap().ends_with("becomes true"), "{added}");
}

#[test]
fn rules_reach_a_device_in_the_order_of_their_triggers_whatever_else_they_call() {
    let burst = |_: &_, wire: &Wire| {
        for level in [9, 1, 9, 1, 9] {
            let params = json!({ "event": "readings", "readings": { "level": level } });
            wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": params }));
        }
        wire.ok(json!({}));
    };
    let tank = Mock::new("tank").on("status", |_, wire| wire.ok(json!({ "level": 1 }))).on("on", burst);
    let valve = Mock::new("valve");
    let mute = Mock::new("mute").on("on", |_, _| {});
    let mut client = Product::new(&[&tank, &valve, &mute]).serve();
    client.ok(TOOL, adding("open", on_level("above", 5), &[call("valve", "on"), call("mute", "on")]));
    client.ok(TOOL, adding("shut", on_level("below", 5), &[call("valve", "off")]));
    client.ok("tank__on", json!({}));
    eventually("the valve has had them all", || valve.actions().len() >= 5);
    assert_eq!(valve.actions()[..5], ["on", "off", "on", "off", "on"]);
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
