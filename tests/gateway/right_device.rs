//! Promise 1: the device that was asked for acts, or none.

use crate::support::*;

#[test]
fn promise_1_a_near_miss_gets_candidates_and_nothing_acts() {
    let lamp = Mock::new("lamp-a");
    let mut client = Product::new(&[&lamp]).serve();
    for near in ["lamp-b", "lamp", "amp-a", "The lamp", "", "*"] {
        let refusal = client.fails("bad-arg", "bmahs_call", json!({ "device": near, "action": "on" }));
        assert_eq!(refusal["candidates"], json!(["lamp-a (The lamp-a)"]));
    }
    for near in ["On", "on ", "o", "of"] {
        let refusal = client.fails("bad-arg", "bmahs_call", json!({ "device": "lamp-a", "action": near }));
        assert!(refusal["candidates"].as_array().unwrap().contains(&json!("on")));
    }
    for near in ["lamp-b__on", "lamp_a__on", "lamp-a__ON", "lamp-a"] {
        assert_eq!(client.request("tools/call", json!({ "name": near }))["error"]["code"], -32602);
    }
    client.fails("bad-arg", "bmahs_call", json!({ "device": ["lamp-b", "lamp-a"], "action": "on" }));
    assert!(lamp.actions().is_empty());
}

#[test]
fn promise_1_a_name_selects_only_if_it_is_unique() {
    let named = |id, name: &'static str| Mock::new(id).edit(|hello| hello["name"] = name.into());
    let (a, b, c, d) = (named("a", "Lamp"), named("b", "lamp "), named("c", "Küche"), named("d", "c"));
    let mut client = Product::new(&[&a, &b, &c, &d]).serve();
    assert_eq!(
        client.fails("bad-arg", "bmahs_call", json!({ "device": "Lamp", "action": "on" }))["candidates"][1],
        "b (lamp )"
    );
    assert_eq!(client.ok("bmahs_call", json!({ "device": " KÜCHE ", "action": "on" }))["device"], "c");
    assert_eq!(client.ok("bmahs_call", json!({ "device": "c", "action": "off" }))["device"], "c");
    assert_eq!([&a, &b, &c, &d].map(|device| device.actions().len()), [0, 0, 2, 0]);
}

#[test]
fn promise_1_another_device_at_the_address_gets_no_command_and_no_token() {
    let lock = Mock::new("lock").exclusive();
    let mut client = Product::new(&[&lock]).serve();
    client.ok("lock__on", json!({}));
    let lock = lock.edit(|hello| (hello["id"], hello["name"]) = ("oven".into(), "Oven".into()));
    lock.hang_up();
    let refusal = client.fails("gateway", "lock__off", json!({}));
    assert!(refusal["error"].as_str().unwrap().contains("another device"), "{refusal}");
    eventually("the newcomer is listed", || client.device("oven")["ops_ready"] == true);
    client.close_input();
    client.exit();
    assert_eq!(lock.actions(), ["occupy", "on"]);
}

#[test]
fn promise_1_a_call_by_name_does_not_reach_another_device_with_the_same_id_and_address() {
    let lock = Mock::new("lock");
    let mut client = Product::new(&[&lock]).serve();
    client.ok("lock__on", json!({}));
    let oven = lock.edit(|hello| (hello["name"], hello["type"]) = ("Oven".into(), "oven".into()));
    oven.hang_up();
    eventually("the connection has closed", || oven.connections().1 == 0);
    client.fails("bad-arg", "bmahs_call", json!({ "device": "The lock", "action": "off" }));
    assert_eq!(oven.actions(), ["on"]);
    client.ok("bmahs_call", json!({ "device": "Oven", "action": "off" }));
}

#[test]
fn a_device_that_was_renamed_unannounced_still_gets_its_calls() {
    let plug = Mock::new("plug");
    let mut client = Product::new(&[&plug]).serve();
    client.ok("plug__on", json!({}));
    let plug = plug.edit(|hello| hello["name"] = "Kettle".into());
    plug.hang_up();
    eventually("the connection has closed", || plug.connections().1 == 0);
    client.ok("plug__off", json!({}));
    assert_eq!(client.device("plug")["name"], "Kettle");
}

#[test]
fn promise_1_of_two_devices_with_one_id_only_the_first_acts() {
    let (first, second) = (Mock::new("lamp"), Mock::new("lamp"));
    let mut client = Product::new(&[&first, &second]).expecting(1).serve();
    eventually("the conflict shows", || client.device("lamp")["id_conflict"] == true);
    let keeper = client.device("lamp")["control"].clone();
    for _ in 0..5 {
        client.ok("lamp__on", json!({}));
    }
    for twin in [&first, &second] {
        assert_eq!(twin.actions().len(), if keeper == twin.address() { 5 } else { 0 });
    }

    let mut strict = Product::new(&[&first, &second]).expecting(1).env("BMAHS_ID_CONFLICT_POLICY", "isolate").serve();
    eventually("the tools go", || strict.device_tools().is_empty());
    assert_eq!(strict.fails("gateway", "lamp__off", json!({}))["reason"], "conflict");
    strict.ok("lamp__status", json!({}));
}

#[test]
fn promise_1_tools_of_look_alike_ids_reach_their_own_device() {
    let ids = ["a-b", "a_b", "a.b", "客厅灯", "卧室灯"];
    let devices = ids.map(Mock::new);
    let mut client = Product::new(&devices.each_ref()).serve();
    for (id, device) in ids.iter().zip(&devices) {
        let tool = client.device(id)["tool_names"][0].as_str().unwrap().to_owned();
        assert_eq!(client.ok(&tool, json!({}))["device"], *id);
        assert_eq!(device.actions(), ["on"]);
    }
}
