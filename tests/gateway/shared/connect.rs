//! `connect`.

use super::{controls, last_agent, lock};
use crate::support::*;

const LIST_CHANGED: &str = "notifications/tools/list_changed";

fn connect(product: &Product, served: &Served, is_modern: bool, capabilities: Value) -> Client {
    let mut client = Client::spawn(product.command(&["connect", &served.url(), "--client", "My Editor"]));
    if is_modern {
        return client.modern(capabilities);
    }
    assert_eq!(client.initialize("2025-11-25", capabilities)["serverInfo"]["name"], "bmahs-mcp");
    client
}

#[test]
fn promise_5_each_process_is_an_owner_and_its_leases_end_with_its_input() {
    let lock = lock();
    let product = Product::new(&[&lock]).env("BMAHS_AGENT_ID", "hub");
    let (token, served) = (product.token(&["ada"]), product.http(&[]));
    let product = product.env("BMAHS_GATEWAY_TOKEN", &token);
    for is_modern in [false, true] {
        let [mut first, mut second] = [(); 2].map(|()| connect(&product, &served, is_modern, json!({})));
        first.await_devices(1);
        assert_eq!(first.device_tools().len(), 4);
        first.ok("lock__on", json!({}));
        assert!(last_agent(&lock).starts_with("hub--ada--my-editor-"));
        second.fails("occupied", "lock__on", json!({}));
        assert_eq!(first.request("tools/call", json!({ "name": "灯" }))["error"]["code"], -32602);
        first.close_input();
        assert!(first.exit().0.success());
        eventually("the lease is given back", || !lock.is_held());
    }
}

#[test]
fn promise_2_it_outlives_a_restart_and_never_sends_a_call_again() {
    for is_modern in [false, true] {
        let lamp = Mock::new("lamp").on("on", |_, _| {});
        let product = Product::new(&[&lamp]);
        let served = product.http(&[]);
        let (port, mut client) = (served.port.to_string(), connect(&product, &served, is_modern, json!({})));
        if is_modern {
            client.send("subscriptions/listen", json!({ "notifications": { "toolsListChanged": true } }));
            client.notification("notifications/subscriptions/acknowledged");
        }
        client.await_devices(1);
        let call = client.begin("lamp__on", json!({}));
        lamp.await_action("on");
        drop(served);
        assert_eq!(client.finish(call)["code"], "outcome-unknown");
        assert_eq!(client.fails("gateway", "lamp__off", json!({}))["retryable"], true);

        client.inbox.clear();
        let _served = product.http(&["--port", &port]);
        client.notification(LIST_CHANGED);
        client.await_devices(1);
        client.ok("lamp__set", json!({ "level": 5 }));
        assert_eq!(controls(&lamp), ["on", "set"]);
    }
}

#[test]
fn progress_and_cancellation_pass_through() {
    for is_modern in [false, true] {
        let lock = lock();
        lock.set_holder(Some("another"));
        let product = Product::new(&[&lock]);
        let served = product.http(&[]);
        let mut client = connect(&product, &served, is_modern, json!({}));
        client.await_devices(1);
        let mut params = json!({ "name": "bmahs_occupy", "arguments": { "device": "lock", "wait": 50 } });
        params["_meta"] = client.meta.clone().unwrap_or_default();
        params["_meta"]["progressToken"] = "p".into();
        client.write(&json!({ "jsonrpc": "2.0", "id": 900, "method": "tools/call", "params": params }));
        assert_eq!(client.notification("notifications/progress")["progressToken"], "p");
        client.cancel(900);
        // A call is recorded when it has ended, so the gateway has then stopped asking.
        eventually("the call is recorded as cancelled", || {
            product.run(&["audit", "--json"]).stdout.contains(r#""reason":"cancelled""#)
        });
        let asked = lock.seen().len();
        client.ok("bmahs_read", json!({ "device": "lock", "action": "who" }));
        assert_eq!(lock.actions()[asked..], ["who"]);
    }
}

#[test]
fn a_missing_token_and_a_bad_line_get_a_clear_error() {
    let product = Product::new(&[]);
    let served = product.http(&["--token", "sesame"]);
    let mut client = connect(&product, &served, true, json!({}));
    for (line, code) in [(json!("no object"), -32700), (json!({ "pad": "x".repeat(9 << 20) }), -32600)] {
        client.write(&line);
        assert_eq!(client.receive(|message| message["id"].is_null())["error"]["code"], code);
    }
    let refusal = client.request("tools/list", json!({}));
    assert!(refusal["error"]["message"].as_str().unwrap().contains("BMAHS_GATEWAY_TOKEN"), "{refusal}");
    assert_eq!(client.inbox, Vec::<Value>::new());
}

#[test]
fn promise_7_approval_passes_through_and_a_late_answer_approves_no_other_call() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("[devices.lock]\napprove = ['set']");
    let (served, can) = (product.http(&[]), json!({ "elicitation": {} }));
    let answer = |approve| json!({ "action": "accept", "content": { "approve": approve } });

    let mut modern = connect(&product, &served, true, can.clone());
    modern.await_devices(1);
    let mut call = json!({ "name": "lock__set", "arguments": { "level": 1 } });
    call["requestState"] = modern.request("tools/call", call.clone())["result"]["requestState"].take();
    call["inputResponses"] = json!({ "approval": answer(true) });
    assert_eq!(modern.request("tools/call", call)["result"]["isError"], false);
    modern.ok("bmahs_release", json!({ "device": "lock" }));

    let (port, mut client) = (served.port.to_string(), connect(&product, &served, false, can));
    let ask = |client: &mut Client, level| {
        client.await_devices(1);
        let call = client.begin("lock__set", json!({ "level": level }));
        (call, client.receive(|message| message["method"] == "elicitation/create")["id"].take())
    };
    let (_, stale) = ask(&mut client, 2);
    drop(served);
    let _served = product.http(&["--port", &port]);
    client.notification(LIST_CHANGED);
    for (level, approve) in [(3, false), (4, true)] {
        let (call, question) = ask(&mut client, level);
        client.write(&json!({ "jsonrpc": "2.0", "id": stale, "result": answer(true) }));
        client.write(&json!({ "jsonrpc": "2.0", "id": question, "result": answer(approve) }));
        assert_eq!(client.finish(call)["ok"], approve);
    }
    assert_eq!(lock.seen().iter().filter_map(|seen| seen.params["level"].as_u64()).collect::<Vec<_>>(), [1, 4]);
}
