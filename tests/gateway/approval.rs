//! Operations that a person must approve, in both eras of MCP.

use crate::support::*;

fn setting() -> (Mock, Product) {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]).config("[devices.lock]\napprove = ['set', 'off']");
    (lock, product)
}

fn yes() -> Value {
    json!({ "action": "accept", "content": { "approve": true } })
}

#[test]
fn promise_7_where_nobody_can_be_asked_the_call_is_refused() {
    let (lock, product) = setting();
    let mut modern = Client::spawn(product.command(&[])).modern(json!({}));
    modern.await_devices(1);
    for mut client in [product.serve(), modern] {
        assert_eq!(client.fails("gateway", "lock__off", json!({}))["reason"], "approval");
        let calls = json!([{ "device": "lock", "action": "on" }, { "device": "lock", "action": "off" }]);
        client.fails("gateway", "bmahs_batch", json!({ "calls": calls }));
    }
    assert_eq!(product.run(&["ctl", "lock", "off"]).json()["reason"], "approval");
    assert!(lock.actions().is_empty());
}

#[test]
fn up_to_2025_the_person_is_asked_in_mid_call() {
    let (lock, product) = setting();
    let mut client = Client::spawn(product.command(&[]));
    client.initialize("2025-06-18", json!({ "elicitation": {} }));
    client.await_devices(1);
    client.fails("bad-arg", "lock__set", json!({ "level": 500 }));
    let answers = [
        json!({ "action": "decline" }),
        json!({ "action": "accept", "content": { "approve": false } }),
        json!({ "action": "accept" }),
        yes(),
    ];
    for answer in answers {
        let call = client.begin("lock__set", json!({ "level": "7" }));
        let question = client.receive(|message| message["method"] == "elicitation/create");
        assert!(
            question["params"]["message"].as_str().unwrap().ends_with(r#""set" on lock ("The lock") with {"level":7}"#),
            "{question}"
        );
        assert!(lock.actions().is_empty());
        client.write(&json!({ "jsonrpc": "2.0", "id": question["id"], "result": answer }));
        assert_eq!(client.finish(call)["ok"], answer == yes());
    }
    assert_eq!(lock.actions(), ["occupy", "set"]);
}

#[test]
fn from_2026_an_approval_serves_one_call_once() {
    let (lock, product) = setting();
    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": { "form": {} } }));
    client.await_devices(1);
    let mut call = |level: u8, ticket: &Value| {
        let mut params =
            json!({ "name": "lock__set", "arguments": { "level": level }, "inputResponses": { "approval": yes() } });
        params
            .as_object_mut()
            .unwrap()
            .extend((!ticket.is_null()).then(|| ("requestState".to_owned(), ticket.clone())));
        client.request("tools/call", params)["result"].clone()
    };
    let first = call(1, &Value::Null);
    assert_eq!(first["inputRequests"]["approval"]["method"], "elicitation/create");
    assert_eq!(call(1, &json!("made up"))["resultType"], "input_required");
    let second = call(99, &first["requestState"]);
    assert!(second["resultType"] == "input_required" && lock.actions().is_empty());
    assert_eq!(call(99, &second["requestState"])["isError"], false);
    assert_eq!(call(99, &second["requestState"])["resultType"], "input_required");
    assert_eq!(lock.actions(), ["occupy", "set"]);
}

#[test]
fn promise_2_a_batch_is_approved_whole_before_any_of_it_is_sent() {
    let (lock, product) = setting();
    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": {} }));
    client.await_devices(1);
    let calls = ["on", "off", "off"].map(|action| json!({ "device": "lock", "action": action }));
    let mut params = json!({ "name": "bmahs_batch", "arguments": { "calls": calls } });
    let question = client.request("tools/call", params.clone())["result"].clone();
    assert_eq!(question["inputRequests"]["approval"]["params"]["message"].as_str().unwrap().lines().count(), 3);
    assert!(lock.actions().is_empty());
    (params["requestState"], params["inputResponses"]) =
        (question["requestState"].clone(), json!({ "approval": yes() }));
    assert_eq!(client.request("tools/call", params)["result"]["isError"], false);
    assert_eq!(lock.actions(), ["occupy", "on", "off", "off", "release"]);
}
