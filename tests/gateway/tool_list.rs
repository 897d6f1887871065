//! What `tools/list` holds, in which order, and what it costs a model.

use std::net::TcpListener;

use crate::support::*;

fn lamps(count: usize) -> Vec<Mock> {
    (0..count).map(|number| Mock::new(&format!("lamp-{number}"))).collect()
}

fn description(tools: &[Value], name: &str) -> String {
    let tool = tools.iter().find(|tool| tool["name"] == name).unwrap();
    tool["description"].as_str().unwrap().to_owned()
}

#[cfg(feature = "ble")]
#[test]
fn the_demo_house_costs_16_kb_at_most_with_every_control_listed() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let mut client = Client::spawn(product.command(&["--demo"]));
    let greeting = client.initialize("2025-11-25", json!({}));
    let controls = [
        "demo-doorbell__press",
        "demo-light__on",
        "demo-light__off",
        "demo-light__brightness",
        "demo-lock__lock",
        "demo-lock__unlock",
        "demo-panel__tap",
        "demo-panel__swipe",
        "demo-panel__show",
        "demo-switch__on",
        "demo-switch__off",
        "demo-thermostat__set",
        "ble-c2de00000005__move",
        "ble-c2de00000005__stop",
        "ble-c2de00000006__send",
        "ble-c2de00000006__send_bytes",
    ];
    eventually("every control is listed", || {
        let listed = client.device_tools();
        controls.iter().chain(&["ble__scan"]).all(|control| listed.iter().any(|name| name == control))
    });
    let list = client.request("tools/list", json!({}))["result"].to_string();
    let bytes = list.len() + greeting["instructions"].as_str().unwrap().len();
    assert!(bytes <= 16_000, "{bytes} bytes");
}

#[test]
fn the_list_and_the_values_of_the_simulated_devices_cost_16_2_kb_at_most() {
    let house = House::new("1.1");
    let product = house.product();
    let mut client = product.serve();
    let list = client.request("tools/list", json!({}))["result"].to_string();
    let devices = client.ok("bmahs_devices", json!({})).to_string();
    assert!(list.contains("demo-thermostat__set") && devices.contains("20.5"), "{devices}");
    let bytes = list.len() + devices.len();
    assert!(bytes <= 16_200, "{bytes} bytes");
}

#[cfg(feature = "ble")]
#[test]
fn the_demo_house_has_rooms_and_a_curtain_that_moves() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let mut client = product.demo();
    client.ok("ble-c2de00000005__move", json!({ "position": 30 }));
    eventually("the curtain has moved", || {
        let study = client.ok("bmahs_devices", json!({ "room": "study", "type": "curtain" }));
        study["devices"][0]["values"]["position"] == "30 %"
    });
    assert_eq!(client.ok("bmahs_devices", json!({ "room": "kitchen", "type": "switch" }))["total"], 1);
    // Only the curtain has a grant, and the user's own state is not touched.
    client.fails("denied", "ble-c2de00000006__send", json!({ "text": "hello" }));
    assert!(!product.state().join("devices.json").exists());
}

#[test]
fn controls_come_before_reads_and_the_operators_devices_before_others() {
    let lamps = lamps(3);
    let listed = |budget: &str| {
        let product = Product::new(&lamps.iter().collect::<Vec<_>>()).config("devices.lamp-2.room = 'hall'");
        product.env("BMAHS_MAX_TOOLS", budget).serve().device_tools()
    };
    let controls =
        ["lamp-2", "lamp-0", "lamp-1"].map(|id| ["on", "off", "set"].map(|action| format!("{id}__{action}")));
    let controls = controls.concat();
    assert_eq!(listed("9"), controls);
    assert_eq!(listed("8"), controls[..6]);
    // Only a short list has room for what `bmahs_devices` shows anyway.
    assert_eq!(listed("36"), controls);
    assert_eq!(listed("48")[9..], ["lamp-2__status", "lamp-0__status", "lamp-1__status"]);
}

#[test]
fn other_reads_get_the_room_that_controls_leave() {
    let lamp = Mock::new("lamp").operation("energy", json!([]));
    let sensor = Mock::new("a-sensor").edit(|hello| {
        hello["operations"].as_array_mut().unwrap().retain(|operation| operation["name"] == "status");
    });
    let listed = |budget: &str| {
        let product = Product::new(&[&lamp, &sensor]).config("devices.lamp.read_only = ['energy']");
        product.env("BMAHS_MAX_TOOLS", budget).serve().device_tools()
    };
    assert_eq!(listed("3"), ["lamp__on", "lamp__off", "lamp__set"]);
    assert_eq!(listed("6")[3..], ["lamp__status", "lamp__energy", "a-sensor__status"]);
    // A device's reads are not listed without its controls.
    assert_eq!(listed("2"), ["a-sensor__status"]);
}

#[test]
fn a_late_device_takes_the_room_of_a_strangers_controls_only_if_it_is_the_operators() {
    let cases = [
        ("devices.a.room = 'hall'", "4", vec!["a__on", "a__off", "a__set"]),
        ("", "4", vec!["z__on", "z__off", "z__set"]),
        ("", "6", vec!["a__on", "a__off", "a__set", "z__on", "z__off", "z__set"]),
    ];
    for (config, budget, expected) in cases {
        let early = Mock::new("z");
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let addresses = format!("{},tcp://127.0.0.1:{port}", early.address());
        let product = Product::new(&[]).config(config).env("BMAHS_STATIC_DEVICES", &addresses);
        let mut client = product.env("BMAHS_MAX_TOOLS", budget).serve();
        assert_eq!(client.device_tools().len(), 3);
        let _late = Mock::at("a", port);
        client.await_devices(2);
        assert_eq!(client.device_tools(), expected, "{config} {budget}");
    }
}

#[test]
fn all_that_a_device_says_of_itself_is_passed_on_once() {
    let lock = Mock::new("lock").exclusive().edit(|hello| {
        hello["summary"] = "The summary.".into();
        hello["constraint"] = "Occupy it first.".into();
        hello["security"]["notes"] = "The notes.".into();
        for operation in hello["operations"].as_array_mut().unwrap() {
            operation["description"] = format!("Does {}.", operation["name"].as_str().unwrap()).into();
            operation["result"] = if operation["name"] == "set" { "Its own." } else { "The usual." }.into();
        }
    });
    let tools = Product::new(&[&lock]).serve().tools();
    let text = json!(tools).to_string();
    for sentence in ["The summary.", "Occupy it first.", "The notes.", "Its own.", "The usual."] {
        assert_eq!(text.matches(sentence).count(), 1, "{sentence}");
    }
    for action in ["on", "off", "set", "status"] {
        let description = description(&tools, &format!("lock__{action}"));
        assert_eq!(description.lines().next().unwrap(), format!("The lock: Does {action}."));
    }
    assert!(description(&tools, "lock__on").contains("Occupy it first.\nThe gateway occupies it for you."));

    // Where the controls are denied, a read has to say it.
    let tools = Product::new(&[&lock]).env("BMAHS_TOOL_ALLOW", "lock__status").serve().tools();
    assert!(description(&tools, "lock__status").contains("The notes."));
}

#[test]
fn the_model_is_told_to_occupy_only_if_the_gateway_does_not() {
    let lock = Mock::new("lock").exclusive().edit(|hello| hello["constraint"] = "Occupy it first.".into());
    for (auto_occupy, must_occupy) in [("1", false), ("0", true)] {
        let product = Product::new(&[&lock]).env("BMAHS_AUTO_OCCUPY", auto_occupy);
        let mut client = Client::spawn(product.command(&[]));
        let greeting = client.initialize("2025-11-25", json!({}));
        assert_eq!(greeting["instructions"].as_str().unwrap().contains("bmahs_occupy"), must_occupy);
        assert_eq!(description(&client.tools(), "lock__on").contains("for you"), !must_occupy);
    }
}

#[test]
fn annotations_say_what_a_tool_may_do() {
    let tools = Product::new(&[&Mock::new("lamp")]).serve().tools();
    let cases = [
        (json!({ "readOnlyHint": true }), ["bmahs_devices", "bmahs_read", "lamp__status"]),
        (json!({ "destructiveHint": false }), ["bmahs_occupy", "bmahs_release", "bmahs_screenshot"]),
        (json!({ "destructiveHint": true }), ["bmahs_call", "bmahs_batch", "lamp__on"]),
    ];
    for (annotations, names) in cases {
        for name in names {
            assert_eq!(tools.iter().find(|tool| tool["name"] == name).unwrap()["annotations"], annotations, "{name}");
        }
    }
}

#[cfg(feature = "ble")]
#[test]
fn the_workbench_and_a_sensors_reads_are_listed_when_asked_for_and_callable_anyway() {
    let listed = |config: &str, command: &[&str]| {
        let product = Product::new(&[]).env("BMAHS_BLE", "sim").config(config);
        let mut client = Client::spawn(product.command(command));
        client.initialize("2025-11-25", json!({}));
        client.ok("ble-c2de00000001__read", json!({}));
        client.ok("ble__inspect", json!({ "peripheral": "Night light" }));
        let mut names = client.device_tools();
        names.retain(|name| name.starts_with("ble__") || name.starts_with("ble-c2de00000001"));
        names
    };
    assert_eq!(listed("", &[]), ["ble__scan"]);
    let pinned = listed("devices.ble.pinned = true", &[]);
    assert!(pinned.len() == 8 && pinned.contains(&"ble__inspect".to_owned()), "{pinned:?}");
    assert_eq!(listed("", &["ble", "mcp"]), pinned);
    assert_eq!(listed("devices.ble-c2de00000001.pinned = true", &[])[0], "ble-c2de00000001__read");
}

#[cfg(feature = "ble")]
#[test]
fn a_peripheral_that_is_added_takes_the_room_of_a_neighbours() {
    let mut client = Product::new(&[]).env("BMAHS_BLE", "sim").env("BMAHS_MAX_TOOLS", "2").serve();
    eventually("a peripheral is listed", || client.device_tools().len() == 2);
    for (id, action) in [("ble-c2de00000006", "send"), ("ble-c2de00000005", "move")] {
        client.ok("ble__add", json!({ "peripheral": id }));
        assert_eq!(client.device_tools()[0], format!("{id}__{action}"));
    }
}
