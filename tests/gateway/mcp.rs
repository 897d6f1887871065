//! MCP itself, and the batch tool.

use std::{
    sync::{Arc, Barrier},
    time::Duration,
};

use crate::support::*;

#[test]
fn every_revision_is_served() {
    let product = Product::new(&[]);
    let mut clients = vec![Client::spawn(product.command(&["--demo"])).modern(json!({}))];
    for version in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
        let mut client = Client::spawn(product.command(&["serve", "--demo"]));
        let server = client.initialize(version, json!({}));
        assert_eq!(
            (&server["protocolVersion"], &server["capabilities"]["tools"]["listChanged"]),
            (&json!(version), &json!(true))
        );
        clients.push(client);
    }
    for client in &mut clients {
        assert!(client.device_tools().contains(&"demo-light__brightness".to_owned()));
        let expected = json!({ "ok": true, "action": "brightness", "device": "demo-light", "on": true, "level": 80 });
        assert_eq!(client.call("demo-light__brightness", json!({ "level": 80 })), expected);
    }
    assert!(!product.state().exists());
}

#[test]
fn a_confirmation_reports_progress_and_outlasts_the_call_timeout() {
    let lock = Mock::new("lock").edit(|hello| {
        hello["security"]["confirm"] = json!(["on"]);
        hello["security"]["confirm_timeout"] = 20.into();
    });
    let lock = lock.on("on", |_, wire| {
        std::thread::sleep(Duration::from_secs(3));
        wire.ok(json!({}));
    });
    let mut client = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "2").serve();
    let call = client.send("tools/call", json!({ "name": "lock__on", "_meta": { "progressToken": "p" } }));
    let progress = client.notification("notifications/progress");
    assert_eq!(
        (&progress["progressToken"], &progress["message"]),
        (&json!("p"), &json!("Waiting for a person to confirm at the device."))
    );
    assert_eq!(client.finish(call)["ok"], true);
}

#[test]
fn a_cancelled_confirmation_does_not_open_the_demo_lock() {
    let mut client = Product::new(&[]).demo();
    let call = client.begin("demo-lock__unlock", json!({}));
    client.cancel(call);
    // The lock's resident takes a second. The visitor sets out later and takes longer, by the same clock.
    let cursor = client.ok("bmahs_wait", json!({ "device": "demo-doorbell", "seconds": 0 }))["cursor"].take();
    client.ok("demo-doorbell__press", json!({ "after": 1.5 }));
    let rung = client.ok("bmahs_wait", json!({ "device": "demo-doorbell", "name": "ring", "cursor": cursor }));
    assert_eq!(rung["count"], 1);
    assert_eq!(client.ok("demo-lock__status", json!({}))["locked"], true);
    assert_eq!(client.ok("demo-lock__unlock", json!({}))["locked"], false);
}

#[test]
fn a_call_sent_just_before_the_end_of_input_is_answered() {
    let mut client = Product::new(&[]).demo();
    let call = client.begin("demo-light__on", json!({}));
    client.close_input();
    assert_eq!(client.finish(call)["ok"], true);
    assert!(client.exit().0.success());
    assert_eq!(Product::new(&[]).run(&["serve"]).code, 0);
}

#[test]
fn an_oversized_message_is_refused_and_the_next_is_served() {
    let mut client = Product::new(&[]).demo();
    let call = client.begin("demo-panel__show", json!({ "message": "x".repeat(5 << 20) }));
    assert!(client.reply(call)["error"].is_object());
    assert_eq!(client.ok("demo-panel__status", json!({}))["message"], "Welcome home");
}

#[test]
fn a_batch_runs_in_order_on_a_device_and_in_parallel_across_them() {
    let both = Arc::new(Barrier::new(2));
    let meet = |id| {
        let both = both.clone();
        Mock::new(id).exclusive().on("on", move |_, wire| {
            both.wait();
            wire.ok(json!({}));
        })
    };
    let (a, b) = (meet("a").on("off", |_, wire| wire.refuse("busy", "No.", json!({}))), meet("b"));
    let mut client = Product::new(&[&a, &b]).serve();
    let calls = [("a", "on"), ("The a", "off"), ("b", "on"), ("a", "status"), ("c", "on"), ("b", "off")];
    let calls = calls.map(|(device, action)| json!({ "device": device, "action": action }));
    let batch = client.fails("batch", "bmahs_batch", json!({ "calls": calls }));
    let codes: Vec<_> =
        batch["results"].as_array().unwrap().iter().map(|result| result["code"].as_str().unwrap_or("ok")).collect();
    assert_eq!(codes, ["ok", "busy", "ok", "skipped", "bad-arg", "ok"]);
    assert_eq!([a.actions(), b.actions()], [["occupy", "on", "off", "release"]; 2]);
}

#[test]
fn a_batch_stops_when_another_agent_steps_in() {
    let lamp = Mock::new("lamp").on("who", |_, wire| wire.ok(json!({ "holder": "neighbour" })));
    let calls = ["on", "off", "on"].map(|action| json!({ "device": "lamp", "action": action }));
    let batch = Product::new(&[&lamp]).serve().fails("batch", "bmahs_batch", json!({ "calls": calls }));
    assert_eq!([&batch["results"][1]["holder"], &batch["results"][2]["code"]], ["neighbour", "skipped"]);
    assert_eq!(lamp.actions(), ["on", "who"]);
}

#[test]
fn a_batch_is_checked_whole_and_has_a_limit() {
    let mut client = Product::new(&[]).demo();
    let on = json!({ "device": "demo-light", "action": "on" });
    assert!(
        client.fails("bad-arg", "bmahs_batch", json!({ "calls": vec![&on; 1001] }))["error"]
            .as_str()
            .unwrap()
            .contains("1000")
    );
    client.fails("bad-arg", "bmahs_batch", json!({ "calls": [on, { "device": "demo-light" }] }));
    assert_eq!(client.ok("demo-light__status", json!({}))["on"], false);
    assert_eq!(client.ok("bmahs_batch", json!({ "calls": vec![&on; 1000] }))["results"][999]["ok"], true);
}
