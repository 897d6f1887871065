//! What a model can remember of a device, and that it gains no right by it.

use std::thread;

use super::{listed, set, switch_on};
use crate::support::*;

fn label(device: &str, what: &str, text: &str) -> Value {
    json!({ "device": device, what: text })
}

#[test]
fn a_model_remembers_a_room_for_every_later_client() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    let tool = client.tools().into_iter().find(|tool| tool["name"] == "bmahs_label").unwrap();
    assert!(tool.to_string().len() <= 500, "{tool}");
    client
        .ok("bmahs_label", json!({ "device": "The lamp", "name": "چراغ", "room": "婴儿房", "note": "Dim at night." }));

    let mut later = product.serve();
    assert_eq!(later.ok("bmahs_devices", json!({ "room": "婴儿房" }))["devices"][0]["name"], "چراغ");
    later.ok("bmahs_call", switch_on("چراغ"));
    let result = later.ok("bmahs_label", json!({ "device": "lamp", "name": "", "note": "-" }));
    assert_eq!([&result["name"], &result["note"]], [&json!("چراغ"), &Value::Null]);
    assert_eq!(listed(&product, "lamp")["by_agent"], json!(["name", "room"]));

    client.fails("bad-arg", "bmahs_label", json!({ "device": "lamp" }));
    client.fails("bad-arg", "bmahs_label", json!({ "device": "lamp", "hidden": false, "allow_writes": true }));
    let calls = client.ok("bmahs_audit", json!({ "device": "lamp" }))["calls"].take();
    assert_eq!([&calls[0]["action"], &calls[0]["args"]["room"], &calls[0]["outcome"]], ["label", "婴儿房", "ok"]);
}

#[test]
fn promise_7_a_label_that_any_rule_would_feel_needs_approval() {
    let lock = Mock::new("lock");
    let cases = [
        ("tool_allow = ['label', 'room:kitchen']", "room", "Kitchen"),
        ("tool_allow = ['label', 'Toy__off']", "name", "toy"),
        ("tool_allow = ['label', 'status']", "name", "status"),
        ("read_only = ['Toy__on']", "name", "Toy"),
        ("tool_deny = ['room:attic__off']", "room", "Attic"),
        ("approve = ['Toy*']", "name", "Toy box"),
        ("devices.Toy.hidden = true", "name", "Toy"),
        ("tool_deny = ['room:hall__off']", "room", "Garden"),
        ("approve = ['Front door__later_firmware']", "name", "-"),
        ("devices.'Front door'.deny = ['off']", "name", "Toy"),
    ];
    let product = Product::new(&[&lock]);
    product.serve().ok("bmahs_label", json!({ "device": "lock", "name": "Front door", "room": "Hall" }));
    let before = listed(&product, "lock");
    for (rule, what, text) in cases {
        product.rewrite_config(rule);
        let mut client = product.serve();
        assert_eq!(client.call("bmahs_label", label("lock", what, text))["reason"], "approval", "{rule}");
        client.ok("bmahs_label", label("lock", "note", "-"));
    }
    product.rewrite_config("");
    assert_eq!(listed(&product, "lock"), before);
}

#[test]
fn promise_7_one_token_cannot_label_a_device_out_of_anothers_rules() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]);
    product.serve().ok("bmahs_label", label("lock", "name", "Garage"));
    let kids = product.token(&["kids", "--deny", "Garage__on"]);
    let guest = product.token(&["guest"]);
    // A gateway that takes no tokens heeds them too.
    assert_eq!(product.serve().call("bmahs_label", label("lock", "name", "Shed"))["reason"], "approval");

    let served = product.http(&[]);
    let [kids, guest] = [kids, guest].map(|token| served.bearer(&token).seeing(1));
    assert_eq!(guest.call("bmahs_label", label("lock", "name", "Shed"))["reason"], "approval");
    assert_eq!(kids.call("bmahs_call", switch_on("lock"))["reason"], "policy");
}

#[test]
fn promise_7_a_rule_that_was_not_known_when_the_label_was_given_is_not_escaped_or_gained() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    client.ok("bmahs_label", json!({ "device": "lock", "name": "Garage", "room": "Yard" }));
    client.ok("bmahs_label", json!({ "device": "lock", "name": "Toy", "room": "Playroom" }));
    let may_switch = |variable: &str, pattern: &str| {
        product.command(&["ctl", "lock", "on"]).env(variable, pattern).output().unwrap().status.success()
    };
    for pattern in ["Garage", "room:yard", "Toy", "room:playroom"] {
        assert!(!may_switch("BMAHS_TOOL_DENY", pattern), "{pattern}");
        assert!(!may_switch("BMAHS_TOOL_ALLOW", pattern), "{pattern}");
    }

    // The operator's word settles it.
    set(&product, &["lock", "--name", "Toy", "--room", "Playroom"]);
    assert!(may_switch("BMAHS_TOOL_DENY", "Garage,room:yard"));
    assert!(may_switch("BMAHS_TOOL_ALLOW", "Toy") && may_switch("BMAHS_TOOL_ALLOW", "room:playroom"));
}

#[test]
fn promise_7_former_names_cannot_be_pushed_out_by_renaming_often() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    for number in 0..=16 {
        client.ok("bmahs_label", label("lock", "name", &format!("Name {number}")));
    }
    assert_eq!(client.call("bmahs_label", label("lock", "name", "One more"))["reason"], "approval");
    assert_eq!(listed(&product, "lock")["former_names"][15], "Name 0");
}

#[test]
fn the_user_of_a_gateway_of_their_own_can_approve_and_the_label_then_grants() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).config("tool_allow = ['label', 'room:kitchen']");
    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": {} }));
    client.await_devices(1);
    let mut params = json!({ "name": "bmahs_label", "arguments": label("lamp", "room", "Kitchen") });
    let question = client.request("tools/call", params.clone())["result"].take();
    let message = question["inputRequests"]["approval"]["params"]["message"].as_str().unwrap();
    assert!(
        message.contains(r#"{"room":"Kitchen"}"#) && message.contains(r#""room:kitchen" in tool_allow"#),
        "{message}"
    );
    assert_eq!(client.call("bmahs_call", switch_on("lamp"))["reason"], "policy");

    params["requestState"] = question["requestState"].clone();
    params["inputResponses"] = json!({ "approval": { "action": "accept", "content": { "approve": true } } });
    assert_eq!(client.request("tools/call", params)["result"]["isError"], false);
    client.ok("bmahs_call", switch_on("lamp"));
}

#[test]
fn promise_7_a_shared_gateway_asks_its_console_and_never_the_client() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]);
    let kids = product.token(&["kids", "--allow", "label,status,room:playroom"]);
    let operator = product.token(&["ann", "--operator"]);
    let served = product.http(&[]);
    let mut eager = Client::spawn(product.command(&["connect", &served.url(), "--token", &kids]))
        .modern(json!({ "elicitation": {} }));
    eager.await_devices(1);
    assert_eq!(eager.call("bmahs_label", label("lock", "room", "Playroom"))["reason"], "approval");

    let console = |route: &str, body: Value| {
        let path = format!("/console/{route}");
        served.bearer(&operator).send("POST", &path, "application/json", &body.to_string()).message().unwrap()
    };
    console("view", json!({}));
    let kids = served.bearer(&kids);
    thread::scope(|scope| {
        scope.spawn(|| kids.ok("bmahs_label", label("lock", "room", "Playroom")));
        let mut question = Value::Null;
        eventually("the console shows the question", || {
            question = console("view", json!({}))["approvals"][0].clone();
            question.is_object()
        });
        assert!(question.to_string().contains("--allow of the token kids"), "{question}");
        console("answer", json!({ "id": question["id"], "approve": true }));
    });
    kids.ok("bmahs_call", switch_on("lock"));
}

#[test]
fn promise_7_a_model_cannot_undo_the_operators_word() {
    let [lamp, fan] = ["lamp", "fan"].map(Mock::new);
    let product =
        Product::new(&[&lamp, &fan]).config("[devices.fan]\nname = 'Big fan'\nroom = 'Attic'\nnote = 'Loud.'");
    set(&product, &["lamp", "--name", "Big lamp", "--room", "Attic", "--note", "Loud."]);
    let mut client = product.serve();
    for device in ["lamp", "fan"] {
        for what in ["name", "room", "note"] {
            for text in ["Other", "-"] {
                client.fails("denied", "bmahs_label", label(device, what, text));
            }
        }
        client.ok("bmahs_label", label(device, "room", "Attic"));
        assert!(listed(&product, device)["by_agent"].is_null());
    }
}

#[test]
fn promise_1_no_label_takes_a_name_that_selects_another_device() {
    let [lamp, fan] = ["lamp", "fan"].map(Mock::new);
    let product = Product::new(&[&lamp, &fan]).config("devices.absent.alias = 'Porch'");
    let mut client = product.serve();
    client.ok("bmahs_label", label("fan", "name", "Café"));
    let look_alikes = ["The  fan", "The\u{2003}fan", "The f\u{200b}an", "\u{feff} Café\u{fe0f}", "ab\u{ad}sent"];
    for taken in ["FAN", "the fan", "CAFE\u{301}", "porch", "absent", "A4:C1:38:0A:1B:2C"].iter().chain(&look_alikes) {
        client.fails("denied", "bmahs_label", label("lamp", "name", taken));
    }
    // Persian needs this character, which does not show.
    assert_eq!(client.ok("bmahs_label", label("lamp", "name", "چراغ\u{200c}ها"))["name"], "چراغ\u{200c}ها");
    assert_eq!(client.ok("bmahs_call", switch_on("چراغها"))["device"], "lamp");
}

#[test]
fn promise_1_no_label_takes_the_name_of_a_device_that_is_away_or_hidden() {
    let [lamp, fan, heater] = ["lamp", "fan", "heater"].map(Mock::new);
    let product = Product::new(&[&lamp, &fan, &heater]).config("devices.fan.hidden = true");
    assert_eq!(product.run(&["ctl", "heater", "on"]).code, 0);

    let product = product.env("BMAHS_STATIC_DEVICES", &[lamp.address(), fan.address()].join(",")).expecting(1);
    let _served = product.http(&[]);
    eventually("the fan is found", || listed(&product, "fan")["name"] == "The fan");
    let mut client = product.serve();
    for taken in ["The heater", "Heater", "The fan"] {
        client.fails("denied", "bmahs_label", label("lamp", "name", taken));
    }
    // The operator knows that the one is gone for good, and why the other is hidden.
    for name in ["The heater", "The fan"] {
        set(&product, &["lamp", "--name", name]);
    }
}

#[test]
fn promise_7_labelling_is_an_action_like_any_other() {
    let lamp = Mock::new("lamp");
    let room = label("lamp", "room", "Hall");
    for (rule, reason) in
        [("tool_deny = ['*__label']", "policy"), ("tool_allow = ['on']", "policy"), ("approve = ['label']", "approval")]
    {
        assert_eq!(Product::new(&[&lamp]).config(rule).serve().call("bmahs_label", room.clone())["reason"], reason);
    }
    let product = Product::new(&[&lamp]);
    let viewer = product.token(&["viewer", "--read-only"]);
    let served = product.http(&[]);
    assert_eq!(served.bearer(&viewer).seeing(1).call("bmahs_label", room.clone())["reason"], "policy");
    product.run(&["pause"]);
    assert_eq!(product.serve().call("bmahs_label", room)["reason"], "paused");
    set(&product, &["lamp", "--room", "Hall"]);
}

#[test]
fn promise_7_a_models_name_cannot_reword_a_question() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]).config("approve = ['lock__off']");
    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": {} }));
    client.await_devices(1);
    client.ok("bmahs_label", label("lock", "name", "Night light"));
    let question = client.request("tools/call", json!({ "name": "lock__off" })).to_string();
    assert!(question.contains("The lock") && !question.contains("Night light"), "{question}");
}
