//! What stops a call holds for one that is already waiting, whatever it waits for.

use std::{
    fs,
    sync::mpsc::{Receiver, channel},
    thread,
};

use crate::support::*;

/// Makes the device keep back its replies to `action`. The test gets the way to answer each.
pub fn holding_back(device: Mock, action: &'static str) -> (Mock, Receiver<Wire>) {
    let (sender, wires) = channel();
    (device.on(action, move |_, wire| sender.send(wire.clone()).unwrap()), wires)
}

fn next(wires: &Receiver<Wire>) -> Wire {
    wires.recv_timeout(PATIENCE).unwrap()
}

/// Pauses without starting a process, so that the gateway has next to no time to notice by itself.
fn pause(product: &Product) {
    fs::create_dir_all(product.state()).unwrap();
    fs::write(product.state().join("paused"), "").unwrap();
}

fn deny(product: &Product, client: &mut Client, tool: &str) {
    product.rewrite_config(&format!("tool_deny = ['{tool}']"));
    eventually("the denial holds", || !client.device_tools().contains(&tool.to_owned()));
}

/// A client that can put questions to its user.
fn asking_client(product: &Product) -> Client {
    let mut client = Client::spawn(product.command(&[]));
    client.initialize("2025-06-18", json!({ "elicitation": {} }));
    client.await_devices(1);
    client
}

fn question(client: &mut Client) -> Value {
    client.receive(|message| message["method"] == "elicitation/create")
}

fn approve(client: &mut Client, question: &Value) {
    let yes = json!({ "action": "accept", "content": { "approve": true } });
    client.write(&json!({ "jsonrpc": "2.0", "id": question["id"], "result": yes }));
}

/// Queues `off` behind an unanswered `on`, runs `stop`, and returns what became of `off`.
fn queued_call(stop: impl FnOnce(&Product, &mut Client)) -> Value {
    let (lamp, wires) = holding_back(Mock::new("lamp").flat(), "on");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    client.begin("lamp__on", json!({}));
    let first = next(&wires);
    let queued = client.begin("lamp__off", json!({}));
    client.tools();
    stop(&product, &mut client);
    first.ok(json!({}));
    let result = client.finish(queued);
    assert_eq!(lamp.actions(), ["on"], "{result}");
    result
}

#[test]
fn promise_7_a_queued_control_is_not_sent_after_a_pause() {
    assert_eq!(queued_call(|product, _| pause(product))["reason"], "paused");
}

#[test]
fn promise_7_a_queued_control_is_not_sent_once_it_is_denied() {
    assert_eq!(queued_call(|product, client| deny(product, client, "lamp__off"))["reason"], "policy");
}

#[test]
fn promise_7_a_queued_control_is_not_sent_once_it_needs_approval() {
    let result = queued_call(|product, client| {
        product.rewrite_config("approve = ['off']\ntool_deny = ['set']");
        eventually("the file is reloaded", || !client.device_tools().contains(&"lamp__set".to_owned()));
    });
    assert_eq!((&result["reason"], &result["retryable"]), (&json!("approval"), &json!(true)));
}

#[test]
fn promise_7_a_control_that_is_denied_while_it_occupies_is_not_sent_and_keeps_no_lease() {
    let (lock, wires) = holding_back(Mock::new("lock").exclusive(), "occupy");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let call = client.begin("lock__on", json!({}));
    let occupy = next(&wires);
    deny(&product, &mut client, "lock__on");
    occupy.ok(json!({ "token": "granted-late" }));
    assert_eq!(client.finish(call)["reason"], "policy");
    assert_eq!(lock.actions(), ["occupy", "release"]);
}

#[test]
fn promise_7_a_control_that_was_unauthorized_is_not_resent_once_it_is_denied() {
    let (lock, wires) = holding_back(Mock::new("lock").exclusive(), "on");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let call = client.begin("lock__on", json!({}));
    let first = next(&wires);
    deny(&product, &mut client, "lock__on");
    first.refuse("unauthorized", "That lease has ended.", json!({}));
    assert_eq!(client.finish(call)["reason"], "policy");
    assert_eq!(lock.actions(), ["occupy", "on"]);
}

#[test]
fn promise_7_ctl_stops_waiting_for_a_holder_once_its_control_is_denied() {
    let lock = Mock::new("lock").exclusive();
    lock.set_holder(Some("someone"));
    let product = Product::new(&[&lock]);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| product.run(&["ctl", "--wait", "30", "lock", "on"]));
        lock.await_action("occupy");
        product.rewrite_config("tool_deny = ['on']");
        assert_eq!(waiting.join().unwrap().json()["reason"], "policy");
    });
}

#[test]
fn promise_7_a_batch_sends_nothing_more_once_its_token_is_revoked() {
    let (lamp, wires) = holding_back(Mock::new("lamp"), "on");
    let product = Product::new(&[&lamp]);
    let token = product.token(&["kitchen"]);
    let served = product.http(&[]);
    let caller = served.bearer(&token).seeing(1);
    let calls = ["on", "off"].map(|action| json!({ "device": "lamp", "action": action }));
    thread::scope(|scope| {
        let batch = scope.spawn(|| caller.call("bmahs_batch", json!({ "calls": calls })));
        let first = next(&wires);
        assert_eq!(product.run(&["token", "revoke", "kitchen"]).code, 0);
        first.ok(json!({}));
        assert_eq!(batch.join().unwrap()["results"][1]["ok"], false);
    });
    assert_eq!(lamp.actions(), ["on"]);
}

#[test]
fn promise_7_an_approval_that_comes_just_after_a_pause_sends_nothing() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let mut client = asking_client(&product);
    let call = client.begin("lock__off", json!({}));
    let question = question(&mut client);
    pause(&product);
    approve(&mut client, &question);
    assert_eq!(client.finish(call)["reason"], "paused");
    assert!(lock.actions().is_empty());
}

#[test]
fn promise_7_a_pause_ends_the_question_of_a_batch_and_lets_no_other_be_asked() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let mut client = asking_client(&product);
    let batch = json!({ "calls": [{ "device": "lock", "action": "off" }] });
    let waiting = client.begin("bmahs_batch", batch.clone());
    question(&mut client);
    pause(&product);
    assert_eq!(client.finish(waiting)["reason"], "paused");

    let refused = client.call("bmahs_batch", batch);
    assert_eq!(refused["results"][0]["reason"], "paused");
    assert_eq!(refused["error"], "1 of 1 calls failed.");
    assert!(lock.actions().is_empty());
}

#[test]
fn promise_4_arguments_are_checked_against_the_firmware_that_came_during_an_approval() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).config("approve = ['set']");
    let mut client = asking_client(&product);
    let call = client.begin("lamp__set", json!({ "level": 90 }));
    let question = question(&mut client);
    let lamp = lamp.edit(|hello| hello["operations"][6]["args"][0]["max"] = 50.into());
    lamp.hang_up();
    approve(&mut client, &question);
    let result = client.finish(call);
    assert!(result["code"] == "bad-arg" && result["error"].as_str().unwrap().contains("from 0 to 50"), "{result}");
    assert!(lamp.actions().is_empty());
}

fn pause_and_resume(product: &Product) {
    for command in ["pause", "resume"] {
        assert_eq!(product.run(&[command]).code, 0);
    }
}

#[cfg(unix)]
#[test]
fn promise_7_a_pause_that_the_gateway_never_saw_stops_a_queued_control() {
    let result = queued_call(|product, client| {
        signal(client.process(), "STOP");
        pause_and_resume(product);
        signal(client.process(), "CONT");
    });
    assert_eq!(result["reason"], "paused");
}

#[test]
fn promise_7_a_pause_ends_a_controls_wait_for_a_hello() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    lamp.hang_up();
    let lamp = lamp.greeting("");
    let step = json!({ "device": "The lamp", "action": "on" });
    let calls = [client.begin("lamp__on", json!({})), client.begin("bmahs_call", step.clone())];
    let batch = client.begin("bmahs_batch", json!({ "calls": [step] }));
    eventually("the device is dialled", || lamp.connections().1 == 1);
    client.tools();
    pause_and_resume(&product);
    for call in calls {
        assert_eq!(client.finish(call)["reason"], "paused");
    }
    assert_eq!(client.finish(batch)["results"][0]["reason"], "paused");
    assert!(lamp.actions().is_empty());
}

#[test]
fn promise_7_a_ticket_for_an_approval_does_not_outlive_a_pause() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": {} }));
    client.await_devices(1);
    let batch = json!({ "name": "bmahs_batch", "arguments": { "calls": [{ "device": "lock", "action": "off" }] } });
    for (mut call, is_paused) in [(json!({ "name": "lock__off" }), true), (batch.clone(), true), (batch, false)] {
        assert!(lock.actions().is_empty());
        call["requestState"] = client.request("tools/call", call.clone())["result"]["requestState"].clone();
        call["inputResponses"] = json!({ "approval": { "action": "accept", "content": { "approve": true } } });
        if is_paused {
            pause_and_resume(&product);
        }
        let result = client.request("tools/call", call)["result"].clone();
        assert_eq!(result["content"][0]["text"].as_str().unwrap().contains(r#""reason":"paused""#), is_paused);
    }
    assert_eq!(lock.actions(), ["off"]);
}

#[test]
fn a_denial_withdraws_the_question_about_a_call_or_a_batch() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let mut client = asking_client(&product);
    let batch = json!({ "calls": [{ "device": "lock", "action": "off" }] });
    let calls = [client.begin("lock__off", json!({})), client.begin("bmahs_batch", batch)];
    question(&mut client);
    question(&mut client);
    product.rewrite_config("approve = ['off']\ntool_deny = ['off']");
    for call in calls {
        assert_eq!(client.finish(call)["reason"], "policy");
    }
}

#[test]
fn a_revocation_during_a_slow_occupy_is_called_that_and_leaves_no_lease() {
    let (lock, wires) = holding_back(Mock::new("lock").exclusive(), "occupy");
    let product = Product::new(&[&lock]);
    let token = product.token(&["kitchen"]);
    let served = product.http(&[]);
    let caller = served.bearer(&token).seeing(1);
    thread::scope(|scope| {
        let call = scope.spawn(|| caller.call("lock__on", json!({})));
        let occupy = next(&wires);
        assert_eq!(product.run(&["token", "revoke", "kitchen"]).code, 0);
        assert_eq!(call.join().unwrap()["reason"], "revoked");
        occupy.ok(json!({ "token": "granted-late" }));
    });
    lock.await_action("release");
    assert_eq!(lock.actions(), ["occupy", "release"]);
}

#[test]
fn promise_3_an_occupy_that_a_pause_undoes_is_no_success() {
    let (lock, wires) = holding_back(Mock::new("lock").exclusive(), "occupy");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let occupying = client.begin("bmahs_occupy", json!({ "device": "lock" }));
    let occupy = next(&wires);
    // This waits behind the first, so its refusal shows that the pause has reached them both.
    let control = client.begin("lock__on", json!({}));
    assert_eq!(product.run(&["pause"]).code, 0);
    assert_eq!(client.finish(control)["reason"], "paused");
    occupy.ok(json!({ "token": "granted-late" }));
    assert_eq!(client.finish(occupying)["reason"], "paused");
    assert_eq!(lock.actions(), ["occupy", "release"]);
}

#[test]
fn a_control_whose_client_leaves_during_a_slow_occupy_is_recorded() {
    let (lock, wires) = holding_back(Mock::new("lock").exclusive(), "occupy");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    client.begin("lock__on", json!({}));
    let _unanswered = next(&wires);
    client.close_input();
    client.exit();
    let trail = product.run(&["audit", "--json"]).stdout;
    let is_its = |line: &str| line.contains(r#""action":"on""#) && line.contains(r#""reason":"cancelled""#);
    assert!(trail.lines().any(is_its), "{trail}");
    assert!(!trail.contains(r#""action":"release""#), "{trail}");
}
