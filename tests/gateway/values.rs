//! The values of devices: the list that shows them, the reads that keep them fresh, and who may see them.

use std::sync::{Arc, Mutex};

use crate::support::*;

/// A mock whose `status` answers with a state that the test can change.
struct Sensor {
    mock: Mock,
    state: Arc<Mutex<Value>>,
}

impl Sensor {
    fn new(id: &str, state: Value) -> Self {
        let state = Arc::new(Mutex::new(state));
        let answer = state.clone();
        let mock = Mock::new(id).on("status", move |_, wire| wire.ok(answer.lock().unwrap().clone()));
        Self { mock, state }
    }

    fn set(&self, state: Value) {
        *self.state.lock().unwrap() = state;
    }
}

fn reads(mock: &Mock) -> usize {
    mock.actions().iter().filter(|action| *action == "status").count()
}

/// Returns the device with this id in a list.
#[track_caller]
fn item(list: &Value, id: &str) -> Value {
    let found = list["devices"].as_array().unwrap().iter().find(|device| device["id"] == id);
    found.unwrap_or_else(|| panic!("{id} is not in {list}")).clone()
}

fn ids(list: &Value) -> Vec<&str> {
    list["devices"].as_array().unwrap().iter().map(|device| device["id"].as_str().unwrap()).collect()
}

/// Looks until the device has answered, which on a busy machine may take longer than one look waits.
#[track_caller]
fn look(client: &mut Client, id: &str) -> Value {
    let mut device = Value::Null;
    eventually("the device has answered", || {
        device = item(&client.ok("bmahs_devices", json!({ "max_age": 3600 })), id);
        !device["problems"].to_string().contains("answered")
    });
    device
}

#[test]
fn the_list_reads_what_is_stale_and_nothing_else() {
    let sensor = Sensor::new("probe", json!({ "depth": 3, "alarm": "smoke", "holder": "x", "packet_id": 1 }));
    let mut client = Product::new(&[&sensor.mock]).serve();
    client.ok("bmahs_devices", json!({ "detail": true }));
    assert_eq!(reads(&sensor.mock), 0);

    let device = look(&mut client, "probe");
    assert_eq!(device["values"], json!({ "depth": 3, "alarm": "smoke" }));
    assert_eq!(device["actions"], json!(["on", "off", "set(level)"]));
    sensor.set(json!({ "depth": null }));
    assert_eq!(look(&mut client, "probe")["values"]["depth"], 3);
    assert_eq!(reads(&sensor.mock), 1);

    client.ok("bmahs_devices", json!({ "max_age": 0 }));
    assert_eq!(look(&mut client, "probe")["values"], json!({ "depth": null }));
    assert_eq!(reads(&sensor.mock), 2);
    assert!(client.device("probe")["values"]["depth"]["changed"].is_string());
}

#[test]
fn a_control_that_does_not_report_its_effect_has_the_device_read_again() {
    let lamp = Sensor::new("lamp", json!({ "on": false }));
    let mock = lamp.mock.clone().on("on", |_, wire| wire.ok(json!({ "on": true }))).on("set", |_, wire| wire.close());
    let mut client = Product::new(&[&mock]).serve();
    look(&mut client, "lamp");
    client.ok("lamp__on", json!({}));
    assert_eq!(look(&mut client, "lamp")["values"], json!({ "on": true }));
    assert_eq!(reads(&mock), 1);

    for (action, args, state) in [("lamp__off", json!({}), false), ("lamp__set", json!({ "level": 1 }), true)] {
        lamp.set(json!({ "on": state }));
        client.call(action, args);
        assert_eq!(client.device("lamp")["values"]["on"]["doubtful"], true, "{action}");
        let device = look(&mut client, "lamp");
        assert_eq!((&device["values"]["on"], &device["problems"]), (&json!(state), &Value::Null), "{action}");
    }
}

#[test]
fn promise_8_a_silent_device_holds_up_no_list_and_looks_share_its_read() {
    let silent = Mock::new("silent").on("status", |_, _| {});
    let lamp = Mock::new("lamp");
    let mut client = Product::new(&[&silent, &lamp]).env("BMAHS_CALL_TIMEOUT", "300").serve();
    let looks = [(); 3].map(|()| client.begin("bmahs_devices", json!({ "max_age": 0 })));
    for call in looks {
        let device = item(&client.finish(call), "silent");
        assert_eq!(device["problems"], json!(["has not answered the latest read yet"]));
    }
    assert_eq!(client.device("silent")["problems"], json!(["has not answered the latest read yet"]));
    assert_eq!(look(&mut client, "lamp")["values"], json!({ "level": 1 }));
    silent.await_action("status");
    assert_eq!(reads(&silent), 1);
}

#[test]
fn a_look_never_occupies_and_says_why_it_has_no_values() {
    let guarded =
        Mock::new("safe").exclusive().on("status", |_, wire| wire.refuse("unauthorized", "No token.", json!({})));
    let mut client = Product::new(&[&guarded]).serve();
    assert_eq!(look(&mut client, "safe")["problems"], json!(["could not be read: No token."]));
    assert_eq!(guarded.actions(), ["status"]);
    client.ok("safe__on", json!({}));
    assert_eq!(look(&mut client, "safe")["held_by"], "you");
}

#[test]
fn the_values_of_a_device_that_has_restarted_are_doubtful() {
    let lamp = Mock::new("lamp").edit(|hello| hello["instance"] = "first".into());
    let mut client = Product::new(&[&lamp]).serve();
    look(&mut client, "lamp");
    lamp.clone().edit(|hello| hello["instance"] = "second".into()).hang_up();
    client.ok("bmahs_refresh", json!({}));
    eventually("it is doubtful", || client.device("lamp")["values"]["level"]["doubtful"] == true);
}

#[test]
fn promise_7_whoever_may_not_read_a_device_sees_none_of_its_values() {
    let sensor = Sensor::new("probe", json!({ "depth": 3, "battery": 5 }));
    let product = Product::new(&[&sensor.mock]).config("# Nothing is denied yet.");
    let mut client = product.serve();
    assert_eq!(look(&mut client, "probe")["problems"], json!(["low battery"]));
    for rule in ["tool_deny", "approve"] {
        product.rewrite_config(&format!("{rule} = ['probe__status']"));
        // A device whose `status` only needs approval has it among its actions.
        eventually("the rule holds", || {
            let device = look(&mut client, "probe");
            device["values"].is_null() && device["actions"].to_string().contains("status") == (rule == "approve")
        });
        for filter in [json!({ "reading": "depth" }), json!({ "query": "depth" }), json!({ "query": "low" })] {
            let list = client.ok("bmahs_devices", filter);
            assert!(ids(&list).is_empty() && !list.to_string().contains("depth"), "{list}");
        }
        let shown = [
            client.ok("bmahs_devices", json!({ "max_age": 0 })),
            client.ok("bmahs_devices", json!({ "max_age": 0, "detail": true })),
            client.call("bmahs_wait", json!({ "reading": "depth", "above": 1, "seconds": 0 })),
            product.run(&["discover", "--json"]).json(),
        ];
        for result in shown.map(|result| result.to_string()) {
            assert!(!result.contains("depth") && !result.contains("battery"), "{result}");
        }
    }
    assert_eq!(reads(&sensor.mock), 1);
}

#[test]
fn promise_6_no_secret_is_among_the_values() {
    let sensor = Sensor::new("router", json!({ "wifi_password": "hunter22", "motd": "Use hunter22.", "clients": 4 }));
    let mut client = Product::new(&[&sensor.mock]).serve();
    assert_eq!(look(&mut client, "router")["values"], json!({ "clients": 4 }));
}

#[test]
fn every_kind_of_report_shows_a_low_battery() {
    let volts = |volts: f64| json!({ "value": volts, "unit": "V" });
    let states = [
        ("a-percent", json!({ "battery": 12 }), true),
        ("b-flag", json!({ "battery_low": true }), true),
        ("c-word", json!({ "battery_state": "low" }), true),
        ("d-level", json!({ "charge_level": "critical" }), true),
        ("e-volts", json!({ "voltage": volts(2.2) }), true),
        ("e-text", json!({ "battery": "12%" }), true),
        ("e-camel", json!({ "batteryLevel": 4 }), true),
        ("f-full", json!({ "battery": 90, "battery_low": false, "voltage": volts(2.2) }), false),
        ("g-mains", json!({ "voltage": volts(230.0) }), false),
    ];
    let sensors = states.each_ref().map(|(id, state, _)| Sensor::new(id, state.clone()));
    let lamp = Mock::new("lamp");
    let mut mocks: Vec<_> = sensors.iter().map(|sensor| &sensor.mock).collect();
    mocks.push(&lamp);
    let mut client = Product::new(&mocks).serve();

    // No device declares its values, so the filter has to read them all to learn who has a battery.
    let mut list = Value::Null;
    eventually("all are read", || {
        list = client.ok("bmahs_devices", json!({ "reading": "Battery", "max_age": 3600 }));
        list["never_read"].is_null()
    });
    assert_eq!(list["total"], states.len());
    for (id, _, is_low) in states {
        assert_eq!(item(&list, id)["problems"] == json!(["low battery"]), is_low, "{id}");
    }
    assert_eq!(client.ok("bmahs_devices", json!({ "query": "low battery" }))["total"], 7);
    let note = client.ok("bmahs_devices", json!({ "reading": "smoke" }))["note"].to_string();
    assert!(note.contains("The types are: light.") && note.contains("charge_level, level, voltage."), "{note}");
}

#[test]
fn promise_12_only_a_device_with_read_every_is_polled() {
    let polled = Mock::new("polled");
    let other = Mock::new("other");
    let product = Product::new(&[&polled, &other]).config("[devices.polled]\nread_every = 1");
    let mut client = product.serve();
    eventually("it is read again and again", || reads(&polled) >= 3);
    assert_eq!(client.device("polled")["values"]["level"]["value"], 1);
    assert!(other.actions().is_empty());
}

#[test]
fn a_wait_for_a_threshold_that_holds_says_so_at_once() {
    let sensor = Sensor::new("probe", json!({ "depth": 30 }));
    let mock = sensor.mock.clone().edit(|hello| hello["notifications"] = json!(["event"]));
    let mut client = Product::new(&[&mock]).serve();
    let wait = |bound: u32| json!({ "device": "probe", "reading": "depth", "above": bound, "seconds": 0 });
    let mut result = Value::Null;
    eventually("it has been read", || {
        result = client.call("bmahs_wait", wait(20));
        result["count"] == 1
    });
    let event = &result["events"][0];
    assert_eq!((&event["already"], &event["readings"]["depth"]["value"]), (&json!(true), &json!(30)));
    assert!(client.call("bmahs_wait", wait(40))["events"][0]["already"].is_null());
}

#[test]
fn a_wait_for_a_threshold_reads_a_device_that_sends_no_events() {
    let sensor = Sensor::new("probe", json!({ "depth": 10 }));
    let mut client = Product::new(&[&sensor.mock]).serve();
    look(&mut client, "probe");
    let wait = |seconds: u32| json!({ "device": "probe", "reading": "depth", "above": 20, "seconds": seconds });
    let first = client.ok("bmahs_wait", wait(0));
    assert!(first["note"].as_str().unwrap().contains("go on waiting"), "{first}");
    sensor.set(json!({ "depth": 30 }));
    let mut next = wait(50);
    next["cursor"] = first["cursor"].clone();
    assert_eq!(client.ok("bmahs_wait", next)["events"][0]["readings"]["depth"]["value"], 30);
}

#[test]
fn promise_7_a_wait_for_a_threshold_wakes_on_anothers_read_of_a_device_that_it_may_read() {
    let sensors = ["denied", "probe"].map(|id| Sensor::new(id, json!({ "depth": 30 })));
    let product = Product::new(&[&sensors[0].mock, &sensors[1].mock]);
    let token = product.token(&["guest", "--deny", "denied__status"]);
    let full_token = product.token(&["anna"]);
    let served = product.http(&[]);
    let guest = served.bearer(&token).seeing(2);
    let anna = served.bearer(&full_token);
    let cursor = guest.ok("bmahs_wait", json!({ "seconds": 0 }))["cursor"].take();
    let wait = json!({ "reading": "depth", "above": 20, "cursor": cursor, "seconds": 50 });
    let waiting = std::thread::spawn(move || guest.ok("bmahs_wait", wait));
    eventually("the wait has ended", || {
        anna.ok("denied__status", json!({}));
        anna.ok("probe__status", json!({}));
        waiting.is_finished()
    });
    let result = waiting.join().unwrap();
    assert_eq!((&result["count"], &result["events"][0]["device"]), (&json!(1), &json!("probe")));
}

#[test]
fn promise_7_a_devices_events_need_each_of_its_reads() {
    let mock = Mock::new("probe").operation("read", json!([])).on("on", |_, wire| {
        let event = json!({ "event": "readings", "readings": { "depth": 3 } });
        wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": event }));
        wire.ok(json!({}));
    });
    for (rule, count) in [("", 1), ("tool_deny = ['probe__status']", 0), ("tool_deny = ['probe__read']", 0)] {
        let product = Product::new(&[&mock]).config(rule);
        let mut client = product.serve();
        client.ok("probe__on", json!({}));
        let found = client.ok("bmahs_wait", json!({ "cursor": "0", "kinds": ["readings"], "seconds": 0 }));
        assert_eq!(found["count"], count, "{rule}");
    }
}

#[test]
fn a_door_on_the_lan_is_open_or_closed_if_its_hello_says_what_true_means() {
    let state = json!({ "door": true, "contact": true, "window": false });
    let mock = Sensor::new("shed", state).mock.edit(|hello| {
        let operations = hello["operations"].as_array_mut().unwrap();
        operations.iter_mut().find(|operation| operation["name"] == "status").unwrap()["returns"] = json!([
            { "name": "door", "type": "bool", "description": "True while the door is closed." },
            { "name": "contact", "type": "bool", "description": "The magnet is near." },
        ]);
    });
    let mut client = Product::new(&[&mock]).serve();
    let expected = json!({ "door": "closed", "contact": "true (The magnet is near.)", "window": false });
    assert_eq!(look(&mut client, "shed")["values"], expected);
    let history = client.ok("bmahs_history", json!({ "device": "shed", "reading": "door" }));
    assert_eq!(history["timeline"][0]["value"], "closed");
}

#[test]
fn the_values_of_a_device_that_hangs_up_are_doubtful_although_its_hello_stays_the_same() {
    let lamp = Mock::new("lamp");
    let mut client = Product::new(&[&lamp]).serve();
    look(&mut client, "lamp");
    lamp.hang_up();
    assert_eq!(client.device("lamp")["values"]["level"]["doubtful"], true);
    assert!(look(&mut client, "lamp")["problems"].is_null());
    assert_eq!(reads(&lamp), 2);
}

#[test]
fn a_device_that_dies_just_after_a_reply_or_falls_silent_has_doubtful_values() {
    let lamp = Sensor::new("lamp", json!({ "on": false })).mock.on("on", |_, wire| {
        wire.ok(json!({ "on": true }));
        wire.close();
    });
    let mut client = Product::new(&[&lamp]).env("BMAHS_CALL_TIMEOUT", "2").serve();
    client.ok("lamp__status", json!({}));
    client.ok("lamp__on", json!({}));
    eventually("it is doubtful", || client.device("lamp")["values"]["on"]["doubtful"] == true);

    client.ok("lamp__status", json!({}));
    assert!(client.device("lamp")["values"]["on"]["doubtful"].is_null());
    lamp.on("status", |_, _| {});
    client.fails("outcome-unknown", "lamp__status", json!({}));
    assert_eq!(client.device("lamp")["values"]["on"]["doubtful"], true);
}

#[test]
fn a_device_that_closes_after_every_reply_comes_to_have_sure_values() {
    let lamp = Mock::new("lamp").on("status", |_, wire| {
        wire.ok(json!({ "on": true }));
        wire.close();
    });
    let mut client = Product::new(&[&lamp]).serve();
    eventually("its value is sure although it has closed", || {
        client.call("lamp__status", json!({}));
        eventually("it has closed", || lamp.connections().1 == 0);
        let value = client.device("lamp")["values"]["on"].take();
        value["value"] == true && value["doubtful"].is_null()
    });
}

#[test]
fn a_wait_for_a_reading_without_bounds_ends_on_a_change_whoever_finds_it() {
    let sensor = Sensor::new("probe", json!({ "mode": "day" }));
    let mut client = Product::new(&[&sensor.mock]).serve();
    look(&mut client, "probe");
    let wait = |cursor: &Value, seconds: u32| json!({ "device": "probe", "reading": "mode", "cursor": cursor, "seconds": seconds });
    let first = client.ok("bmahs_wait", json!({ "device": "probe", "reading": "mode", "seconds": 0 }));
    assert_eq!(first["count"], 0, "{first}");

    // This wait is shorter than the time between two reads.
    sensor.set(json!({ "mode": "night" }));
    let second = client.ok("bmahs_wait", wait(&first["cursor"], 2));
    assert_eq!(second["events"][0]["readings"]["mode"]["value"], "night", "{second}");

    sensor.set(json!({ "mode": "away" }));
    client.ok("probe__status", json!({}));
    let third = client.ok("bmahs_wait", wait(&second["cursor"], 0));
    assert_eq!(third["events"][0]["readings"]["mode"]["value"], "away", "{third}");
    assert_eq!(client.ok("bmahs_wait", wait(&third["cursor"], 0))["count"], 0);
}

#[test]
fn a_wait_whose_reads_fail_says_that_it_may_have_missed_a_change() {
    let probe = Mock::new("probe");
    let mut client = Product::new(&[&probe]).serve();
    look(&mut client, "probe");
    probe.on("status", |_, wire| wire.refuse("internal-error", "The sensor is broken.", json!({})));
    let result = client.ok("bmahs_wait", json!({ "device": "probe", "reading": "level", "above": 5, "seconds": 1 }));
    let event = &result["events"][0];
    assert_eq!((&event["event"], &event["devices"]), (&json!("missed"), &json!(["probe"])), "{result}");
}

#[test]
fn a_control_whose_reply_shows_the_opposite_is_no_success() {
    let lamp = Mock::new("lamp").on("off", |_, wire| wire.ok(json!({ "on": true })));
    let mut client = Product::new(&[&lamp]).serve();
    assert_eq!(client.fails("outcome-unknown", "lamp__off", json!({}))["answer"], json!({ "on": true }));
    assert_eq!(client.ok("bmahs_history", json!({}))["timeline"][0]["outcome"], "outcome-unknown");
}

#[test]
fn a_query_in_the_plural_finds_the_singular() {
    let switch = Mock::new("wall").edit(|hello| hello["type"] = "switch".into());
    let sensor = Sensor::new("probe", json!({ "battery": 4 }));
    let mut client = Product::new(&[&switch, &sensor.mock]).serve();
    look(&mut client, "probe");
    for (query, id) in [("Lights", "probe"), ("switches", "wall"), ("low batteries", "probe")] {
        assert_eq!(ids(&client.ok("bmahs_devices", json!({ "query": query }))), [id], "{query}");
    }
}

#[test]
fn a_look_breaks_no_batch_and_wakes_no_wait_on_a_device_that_takes_a_reader_for_its_holder() {
    let holder = Arc::new(Mutex::new(Value::Null));
    let held_reply = Arc::new(Mutex::new(None));
    let mock = Mock::new("lamp").script(move |request, wire| {
        let mut holder = holder.lock().unwrap();
        if request.action == "who" {
            wire.ok(json!({ "holder": *holder }));
            return true;
        }
        *holder = request.params["agent"].clone();
        let event = json!({ "event": "occupy", "holder": *holder });
        wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": event }));
        // The batch's first step ends only when the look has come.
        if request.action == "on" {
            *held_reply.lock().unwrap() = Some(wire.clone());
            return true;
        }
        if let Some(first_step) = held_reply.lock().unwrap().take() {
            first_step.ok(json!({}));
        }
        false
    });
    let product = Product::new(&[&mock]);
    let served = product.http(&[]);
    let looker = served.anonymous().seeing(1).session();
    let worker = served.anonymous().session();
    let calls = ["on", "off"].map(|action| json!({ "device": "lamp", "action": action }));
    let batch = std::thread::spawn(move || worker.call("bmahs_batch", json!({ "calls": calls })));
    mock.await_action("on");
    looker.ok("bmahs_devices", json!({}));
    let batch = batch.join().unwrap();
    assert_eq!(batch["results"][1]["ok"], true, "{batch}");
    let changes = looker.ok("bmahs_wait", json!({ "cursor": "0", "kinds": ["holder"], "seconds": 0 }));
    assert!(changes["count"] != 0 && !changes.to_string().contains(".view"), "{changes}");
}

#[test]
fn a_list_after_a_control_of_one_device_reads_the_others_anew() {
    let lamp = Sensor::new("lamp", json!({ "on": false }));
    let panel = Mock::new("panel");
    let mut client = Product::new(&[&lamp.mock, &panel]).serve();
    look(&mut client, "lamp");
    lamp.set(json!({ "on": true }));
    client.ok("panel__on", json!({}));
    client.ok("bmahs_devices", json!({}));
    assert_eq!(look(&mut client, "lamp")["values"]["on"], true);
}

#[test]
fn a_reply_whose_state_is_on_gives_the_value_on() {
    let lamp = Sensor::new("lamp", json!({ "on": false }));
    let mock = lamp.mock.clone().on("on", |_, wire| wire.ok(json!({ "state": "on" })));
    let mut client = Product::new(&[&mock]).serve();
    look(&mut client, "lamp");
    client.ok("lamp__on", json!({}));
    assert_eq!(look(&mut client, "lamp")["values"], json!({ "on": true }));
    assert_eq!(reads(&mock), 1);
}

#[test]
fn discover_shows_values() {
    let sensor = Sensor::new("probe", json!({ "depth": { "value": 3, "unit": "cm" }, "battery": 4 }));
    let product = Product::new(&[&sensor.mock]);
    eventually("the table has them", || {
        let ran = product.run(&["discover"]);
        ran.stdout.contains("depth 3 cm, battery 4") && ran.stderr.contains("probe: low battery")
    });
}

#[cfg(feature = "ble")]
#[test]
fn one_call_of_4_kb_shows_the_demo_house_and_only_a_name_wakes_a_link() {
    const HEART_RATE_STRAP: &str = "ble-c2de00000004";
    let mut client = Product::new(&[]).env("BMAHS_BLE", "sim").demo();
    let mut house = Value::Null;
    eventually("the house is known", || {
        house = client.ok("bmahs_devices", json!({}));
        let shown = house.to_string();
        ["\"locked\":true", "\"door\":\"", "\"humidity\":", HEART_RATE_STRAP].iter().all(|part| shown.contains(part))
            && !shown.contains("problems")
    });
    println!("{} bytes: {house}", house.to_string().len());
    assert!(house.to_string().len() <= 4000);
    assert!(!house.to_string().contains("packet_id"));
    assert_eq!(item(&house, "demo-light")["values"], json!({ "on": false, "level": "100 %" }));

    let strap = item(&house, HEART_RATE_STRAP);
    assert_eq!((&strap["values"], &strap["actions"][0]), (&Value::Null, &json!("read")));
    assert!(strap["no_values"].as_str().unwrap().contains("query"), "{strap}");
    let low = client.ok("bmahs_devices", json!({ "query": "low battery" }));
    assert!(low["never_read"].to_string().contains(HEART_RATE_STRAP), "{low}");
    let named = client.ok("bmahs_devices", json!({ "query": HEART_RATE_STRAP }));
    assert!(item(&named, HEART_RATE_STRAP)["values"]["heart_rate"].as_str().unwrap().ends_with(" bpm"), "{named}");
}
