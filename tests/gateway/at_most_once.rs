//! Promises 2 and 3: a control is sent at most once, and only its own reply answers it.

use std::sync::Mutex;

use crate::support::*;

fn both_envelopes() -> [Mock; 2] {
    [Mock::new("lamp"), Mock::new("lamp").flat()]
}

#[test]
fn promise_2_a_control_with_no_reply_is_not_sent_again() {
    for lamp in both_envelopes() {
        let lamp = lamp.on("on", |_, wire| wire.close()).on("off", |_, _| {});
        let mut client = Product::new(&[&lamp]).env("BMAHS_CALL_TIMEOUT", "2").serve();
        for tool in ["lamp__on", "lamp__off"] {
            assert_eq!(client.fails("outcome-unknown", tool, json!({}))["retryable"], false);
        }
        client.ok("lamp__status", json!({}));
        assert_eq!(lamp.actions(), ["on", "off", "status"]);
    }
}

#[test]
fn promise_2_unauthorized_is_mended_and_resent_once() {
    let lock = Mock::new("lock").exclusive().on("off", |_, wire| wire.refuse("unauthorized", "No.", json!({})));
    let mut client = Product::new(&[&lock]).serve();
    client.ok("lock__on", json!({}));
    lock.set_holder(None);
    client.ok("lock__on", json!({}));
    client.fails("unauthorized", "lock__off", json!({}));
    assert_eq!(lock.actions(), ["occupy", "on", "on", "occupy", "on", "off", "occupy", "off"]);
}

#[test]
fn promise_2_a_retryable_refusal_is_left_to_the_caller() {
    let lamp = Mock::new("lamp").on("on", |_, wire| wire.refuse("busy", "Cooling down.", json!({ "retryable": true })));
    let refusal = Product::new(&[&lamp]).serve().fails("busy", "lamp__on", json!({}));
    assert_eq!((&refusal["error"], &refusal["retryable"]), (&json!("Cooling down."), &json!(true)));
    assert_eq!(lamp.actions(), ["on"]);
}

#[test]
fn promise_2_a_connection_that_closed_while_idle_loses_no_call() {
    let lamp = Mock::new("lamp");
    let mut client = Product::new(&[&lamp]).serve();
    for _ in 0..3 {
        lamp.hang_up();
        client.ok("lamp__on", json!({}));
    }
    assert_eq!(lamp.actions(), ["on"; 3]);
}

#[test]
fn promise_2_a_call_cancelled_in_the_queue_is_never_sent() {
    let lamp = Mock::new("lamp").flat().on("on", |_, _| {});
    let mut client = Product::new(&[&lamp]).serve();
    let stuck = client.begin("lamp__on", json!({}));
    lamp.await_action("on");
    let queued = client.begin("lamp__off", json!({}));
    client.cancel(queued);
    client.request("ping", json!({}));
    client.cancel(stuck);
    client.ok("lamp__status", json!({}));
    assert_eq!(lamp.actions(), ["on", "status"]);
}

#[test]
fn promise_3_events_and_other_ids_answer_nothing() {
    for lamp in both_envelopes() {
        let lamp = lamp.on("on", |seen, wire| {
            wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": { "event": "ping" } }));
            wire.send(&json!({ "jsonrpc": "2.0", "method": "other", "id": seen.id, "result": {} }));
            wire.send(&json!({ "jsonrpc": "2.0", "id": 999, "result": {} }));
            wire.send(&json!({ "jsonrpc": "2.0", "id": null, "result": {} }));
            wire.send(&json!({ "ok": true, "action": "off" }));
            wire.send(&json!({ "ok": true }));
            wire.raw(b"\r\n");
            wire.refuse("bad-state", "Jammed.", json!({}));
        });
        assert_eq!(Product::new(&[&lamp]).serve().fails("bad-state", "lamp__on", json!({}))["error"], "Jammed.");
    }
}

#[test]
fn promise_3_a_late_reply_does_not_answer_the_next_call() {
    for lamp in both_envelopes() {
        let first = Mutex::new(None::<Wire>);
        let lamp = lamp.on("on", move |_, wire| {
            if let Some(late) = first.lock().unwrap().replace(wire.clone()) {
                late.ok(json!({}));
                wire.refuse("bad-state", "Jammed.", json!({}));
            }
        });
        let mut client = Product::new(&[&lamp]).env("BMAHS_CALL_TIMEOUT", "2").serve();
        client.fails("outcome-unknown", "lamp__on", json!({}));
        client.fails("bad-state", "lamp__on", json!({}));
    }
}

#[test]
fn promise_3_replies_in_any_order_reach_their_own_callers() {
    let waiting = Mutex::new(Vec::new());
    let lamp = Mock::new("lamp").on("set", move |seen, wire| {
        let mut waiting = waiting.lock().unwrap();
        waiting.push((seen.params["level"].clone(), wire.clone()));
        if waiting.len() == 10 {
            for (level, wire) in waiting.drain(..).rev() {
                wire.ok(json!({ "level": level }));
            }
        }
    });
    let mut client = Product::new(&[&lamp]).serve();
    let calls: Vec<_> = (0..10).map(|level| client.begin("lamp__set", json!({ "level": level }))).collect();
    for (level, call) in calls.into_iter().enumerate() {
        assert_eq!(client.finish(call)["level"], level);
    }
}

#[test]
fn promise_3_a_device_cannot_dress_up_a_result() {
    let lamp = Mock::new("lamp")
        .on("on", |_, wire| wire.refuse("denied", "No.", json!({ "ok": true, "device": "oven", "code": "fine" })))
        .on("off", |seen, wire| wire.send(&json!({ "jsonrpc": "2.0", "id": seen.id })))
        .on("status", |_, wire| wire.ok(json!({ "action": "x", "result_action": "y", "state": "on" })));
    let mut client = Product::new(&[&lamp]).serve();
    let refusal = client.fails("denied", "lamp__on", json!({}));
    assert_eq!([&refusal["device"], &refusal["result_device"], &refusal["result_code"]], ["lamp", "oven", "fine"]);
    client.fails("outcome-unknown", "lamp__off", json!({}));
    let status = client.ok("lamp__status", json!({}));
    assert_eq!([&status["action"], &status["result_action"], &status["result_result_action"]], ["status", "x", "y"]);
    assert_eq!(client.device("lamp")["state"], "online");
}
