//! Promise 10: the list is true. What needs real discovery is in the interop suite.

use std::net::TcpListener;

use crate::support::*;

#[test]
fn promise_10_a_static_device_that_starts_late_is_announced_in_both_eras() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let product = Product::new(&[]).env("BMAHS_STATIC_DEVICES", &format!("tcp://localhost:{port}"));
    let (mut legacy, mut modern) = (product.serve(), Client::spawn(product.command(&[])).modern(json!({})));
    modern.send("subscriptions/listen", json!({ "notifications": { "toolsListChanged": true } }));
    modern.notification("notifications/subscriptions/acknowledged");
    assert!(legacy.device_tools().is_empty() && modern.device_tools().is_empty());
    let _lamp = Mock::at("lamp", port);
    for client in [&mut legacy, &mut modern] {
        client.notification("notifications/tools/list_changed");
        assert_eq!(client.device_tools(), ["lamp__on", "lamp__off", "lamp__set", "lamp__status"]);
        assert_eq!(client.device("lamp")["source"], "static");
    }
}

#[test]
fn promise_10_new_firmware_is_noticed_before_a_refusal_on_reconnecting_and_on_refresh() {
    let lamp = Mock::new("lamp");
    let mut client = Product::new(&[&lamp]).serve();
    client.tools();
    let lamp = lamp.operation("blink", json!([]));
    client.ok("bmahs_call", json!({ "device": "lamp", "action": "blink" }));
    client.notification("notifications/tools/list_changed");
    let lamp = lamp.operation("fade", json!([]));
    client.ok("lamp__fade", json!({}));

    let lamp = lamp.edit(|hello| hello["operations"][6]["args"][0]["max"] = 10.into());
    lamp.hang_up();
    client.fails("bad-arg", "lamp__set", json!({ "level": 50 }));

    let lamp = lamp.edit(|hello| hello["operations"].as_array_mut().unwrap().truncate(4));
    assert_eq!(client.ok("bmahs_refresh", json!({}))["refreshed"], 1);
    assert_eq!(client.device_tools(), ["lamp__on"]);
    assert_eq!(lamp.actions(), ["blink", "fade"]);
    assert!(!lamp.had_two_connections());
}

#[test]
fn promise_10_the_holder_shows_at_once() {
    let mut client = Product::new(&[]).env("BMAHS_AGENT_ID", "me").demo();
    client.ok("demo-switch__on", json!({}));
    let held = client.device("demo-switch");
    assert_eq!([&held["holder"], &held["state"], &held["busy"]], [&json!("me"), &json!("managed"), &json!(true)]);
    client.ok("bmahs_release", json!({ "device": "demo-switch" }));
    let free = client.device("demo-switch");
    assert_eq!([&free["holder"], &free["state"], &free["busy"]], [&Value::Null, &json!("registered"), &json!(false)]);
}

#[test]
fn whole_devices_are_listed_within_the_budget_and_the_rest_stay_callable() {
    let lamps: Vec<_> = (0..6).map(|n| Mock::new(&format!("lamp-{n}"))).collect();
    let mut client = Product::new(&lamps.iter().collect::<Vec<_>>()).env("BMAHS_MAX_TOOLS", "10").serve();
    let listed = client.device_tools();
    assert_eq!(listed.len(), 9);
    for n in 0..6 {
        client.ok(&format!("lamp-{n}__on"), json!({}));
    }
    client.ok("bmahs_refresh", json!({}));
    assert_eq!(client.device_tools(), listed);
}

#[test]
fn devices_are_filtered_and_paged() {
    let lamps: Vec<_> = (0..5).map(|n| Mock::new(&format!("lamp-{n}"))).collect();
    let fan =
        Mock::new("fan").edit(|hello| (hello["type"], hello["summary"]) = ("fan".into(), "Airs the Attic.".into()));
    let mut client = Product::new(&lamps.iter().chain([&fan]).collect::<Vec<_>>()).serve();
    let page = client.ok("bmahs_devices", json!({ "type": "LIGHT", "limit": 2, "offset": 2, "detail": true }));
    assert_eq!([&page["count"], &page["total"], &page["omitted"], &page["next_offset"]], [2, 5, 3, 4]);
    assert_eq!(page["devices"][0]["id"], "lamp-2");
    assert_eq!(client.ok("bmahs_devices", json!({ "query": "attic airs" }))["devices"][0]["id"], "fan");
    assert_eq!(client.ok("bmahs_devices", json!({ "query": "attic lamp" }))["count"], 0);
    assert_eq!(client.ok("bmahs_describe", json!({}))["count"], 6);
}

#[test]
fn a_long_description_is_paged() {
    let args = json!([{ "name": "x", "type": "int", "description": "x".repeat(400) }]);
    let big = (0..400).fold(Mock::new("big"), |mock, n| mock.operation(&format!("op{n}"), args.clone()));
    let mut client = Product::new(&[&big]).serve();
    let (mut offset, mut seen) = (json!(0), 0);
    while !offset.is_null() {
        let page = client.ok("bmahs_describe", json!({ "offset": offset }));
        assert!(page["truncated"].is_null());
        (offset, seen) = (page["next_offset"].clone(), seen + page["operations"].as_array().unwrap().len());
    }
    assert_eq!(seen, 407);
    assert_eq!(
        client.ok("bmahs_describe", json!({ "device": "big", "action": "op399" }))["operations"][0]["name"],
        "op399"
    );
}
