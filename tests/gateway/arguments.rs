//! Promise 4: arguments are checked before anything is sent.

use crate::support::*;

#[test]
fn promise_4_bad_arguments_send_nothing_by_any_route() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let bad = [
        json!({}),
        json!({ "level": 101 }),
        json!({ "level": 1.5 }),
        json!({ "level": "high" }),
        json!({ "level": 1, "speed": 1 }),
        json!({ "level": 1, "action": "off" }),
        json!({ "level": 1, "agent": "x" }),
        json!({ "level": 1, "token": "x" }),
    ];
    for args in bad {
        let call = json!({ "device": "lock", "action": "set", "args": args });
        client.fails("bad-arg", "lock__set", args);
        client.fails("bad-arg", "bmahs_call", call.clone());
        assert_eq!(client.fails("batch", "bmahs_batch", json!({ "calls": [call] }))["results"][0]["code"], "bad-arg");
    }
    client.fails("bad-arg", "bmahs_call", json!({ "device": "lock", "action": "set", "level": 1 }));
    assert_eq!(product.run(&["ctl", "lock", "set", "--arg", "level=101"]).json()["code"], "bad-arg");
    assert!(lock.actions().is_empty());
}

#[test]
fn promise_4_lossless_repairs_are_made_and_reported() {
    let lamp = Mock::new("lamp");
    let mut client = Product::new(&[&lamp]).serve();
    let result =
        client.ok("bmahs_call", json!({ "device": { "id": "lamp" }, "action": "set", "args": [{ "level": "80" }] }));
    let repairs = result["coerced"].as_array().unwrap();
    assert_eq!(repairs.iter().map(|repair| &repair["arg"]).collect::<Vec<_>>(), ["device", "args", "level"]);
    assert_eq!((&repairs[2]["from"], &repairs[2]["to"]), (&json!("80"), &json!(80)));
    assert_eq!(lamp.seen()[0].params["level"], 80);

    Product::new(&[&lamp]).env("BMAHS_ARG_COERCE", "0").serve().fails("bad-arg", "lamp__set", json!({ "level": "80" }));
}

#[test]
fn an_empty_text_leaves_out_an_optional_argument_that_it_does_not_fit() {
    let declared = json!([
        { "name": "seconds", "type": "int" },
        { "name": "loud", "type": "bool" },
        { "name": "mode", "type": "string", "enum": ["a", "b"] },
        { "name": "label", "type": "string" },
    ]);
    let lamp = Mock::new("lamp").operation("blink", declared);
    let mut client = Product::new(&[&lamp]).serve();
    let result = client.ok("lamp__blink", json!({ "seconds": "", "loud": "", "mode": "", "label": "" }));
    assert_eq!(result["coerced"].as_array().unwrap().len(), 3);
    let sent = &lamp.seen()[0].params;
    assert_eq!(*sent, json!({ "agent": sent["agent"], "label": "" }));

    client.fails("bad-arg", "lamp__set", json!({ "level": "" }));
    client.ok("bmahs_call", json!({ "device": "lamp", "action": "on", "args": "" }));
    client.ok("bmahs_devices", json!({ "limit": "", "offset": "" }));
    client.ok("bmahs_wait", json!({ "devices": "", "kinds": "", "seconds": 0 }));
}

#[test]
fn the_schema_of_an_object_says_that_it_takes_any_properties() {
    let lamp = Mock::new("lamp").operation("scene", json!([{ "name": "colours", "type": "object" }]));
    let tools = Product::new(&[&lamp]).serve().tools();
    for (name, path) in [
        ("bmahs_call", "/properties/args"),
        ("bmahs_read", "/properties/args"),
        ("bmahs_batch", "/properties/calls/items/properties/args"),
        ("lamp__scene", "/properties/colours"),
    ] {
        let tool = tools.iter().find(|tool| tool["name"] == name).unwrap();
        assert_eq!(tool["inputSchema"].pointer(path).unwrap()["additionalProperties"], true, "{name}");
    }
}

#[test]
fn promise_4_an_argument_named_action_never_replaces_the_method() {
    let declare =
        |mock: Mock| mock.operation("press", json!([{ "name": "action", "type": "string" }, { "name": "token" }]));
    let (new, old) = (declare(Mock::new("new")), declare(Mock::new("old").flat().exclusive()));
    let mut client = Product::new(&[&new, &old]).serve();
    client.ok("new__press", json!({ "action": "off" }));
    client.fails("bad-arg", "old__press", json!({ "action": "off" }));
    client.fails("bad-arg", "new__press", json!({ "token": "mine" }));
    assert_eq!((new.actions(), &new.seen()[0].params["action"]), (vec!["press".to_owned()], &json!("off")));
    assert!(old.actions().is_empty());
}

#[test]
fn an_awkward_argument_name_gets_a_stand_in_that_maps_back() {
    let lamp = Mock::new("lamp").operation("dim", json!([{ "name": "亮度 %", "type": "int", "required": true }]));
    let mut client = Product::new(&[&lamp]).serve();
    let tool = client.tools().into_iter().find(|tool| tool["name"] == "lamp__dim").unwrap();
    let stand_in = tool["inputSchema"]["required"][0].as_str().unwrap();
    assert!(stand_in.is_ascii());
    client.ok("lamp__dim", json!({ stand_in: 5 }));
    assert_eq!(lamp.seen()[0].params["亮度 %"], 5);
}

#[test]
fn bare_argument_names_are_completed_from_describe() {
    let full =
        json!({ "id": "old", "ops": [{ "name": "set", "args": [{ "name": "level", "type": "int", "max": 9 }] }] });
    let hello = json!({ "ok": true, "action": "hello", "id": "old", "ops": [{ "name": "describe" }, { "name": "set", "args": ["level"] }] });
    let old =
        Mock::new("old").flat().greeting(format!("{hello}\n")).on("describe", move |_, wire| wire.ok(full.clone()));
    let mut client = Product::new(&[&old]).serve();
    assert_eq!(
        client.fails("bad-arg", "old__set", json!({ "level": 10 }))["error"],
        "`level` must be an integer of 9 or less."
    );
}

#[test]
fn a_repeated_failure_is_told_to_stop_but_never_blocked() {
    let lamp = Mock::new("lamp").on("on", |_, wire| wire.refuse("busy", "Hot.", json!({})));
    let mut client = Product::new(&[&lamp]).serve();
    let [first, second, third] = [(); 3].map(|()| client.fails("busy", "lamp__on", json!({})));
    assert_eq!((&first["repeat_count"], &second["repeat_count"]), (&Value::Null, &json!(2)));
    assert_eq!((&second["directive"], &third["directive"]), (&Value::Null, &json!("stop")));
    client.ok("lamp__off", json!({}));
    assert_eq!(client.fails("busy", "lamp__on", json!({}))["error"], "Hot.");
    assert_eq!(lamp.actions().len(), 5);
}

#[test]
fn an_empty_optional_text_is_left_out_of_a_fixed_tool_unless_that_would_stop_every_stream() {
    let mut client = Product::new(&[]).demo();
    client.ok("bmahs_wait", json!({ "cursor": "", "device": "", "name": "", "reading": "", "seconds": 0 }));
    client.ok("bmahs_describe", json!({ "device": "demo-light", "action": "" }));
    eventually("the call is listed", || client.ok("bmahs_audit", json!({ "device": "" }))["count"] != 0);
    let connect = json!({ "action": "connect", "from": "demo-microphone", "to": ["demo-speaker"], "id": "" });
    client.ok("bmahs_stream", connect);
    client.call("bmahs_stream", json!({ "action": "stop", "id": "" }));
    assert_eq!(client.ok("bmahs_stream", json!({ "action": "list", "from": "", "id": "" }))["count"], 1);
}
