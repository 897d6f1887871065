//! Promises 6 and 9: secrets stay inside, and a device's text stays text.

use crate::support::*;

#[test]
fn promise_6_a_token_reaches_no_model_log_or_file_wherever_the_device_puts_it() {
    let lock = Mock::new("lock")
        .exclusive()
        .on("on", |seen, wire| {
            let token = seen.params["token"].as_str().unwrap();
            wire.ok(json!({ "note": format!("lease {token}!"), "deep": [{ token: [token] }], "ui": "tcp://127.0.0.1:9531" }));
        })
        .on("off", |seen, wire| {
            let token = seen.params["token"].as_str().unwrap();
            wire.refuse(token, &format!("{token} is no good for tcp://127.0.0.1:9531"), json!({ "echo": seen.params }));
        })
        .on("status", |seen, wire| _ = wire.raw(format!("{}\n", seen.params["token"]).as_bytes()));
    let product = Product::new(&[&lock]).env("BMAHS_LOG_LEVEL", "trace");
    let mut client = product.serve();
    client.ok("bmahs_occupy", json!({ "device": "lock" }));
    let token = lock.tokens().remove(0);
    let lock = lock.edit(|hello| (hello["summary"], hello["holder"]) = (token.clone().into(), token.clone().into()));
    assert_eq!(client.ok("lock__on", json!({}))["note"], "lease [hidden]!");
    client.fails("[hidden]", "lock__off", json!({}));
    client.fails("outcome-unknown", "lock__status", json!({}));
    client.ok("bmahs_refresh", json!({}));
    client.ok("bmahs_describe", json!({ "device": "lock" }));
    client.ok("bmahs_batch", json!({ "calls": [{ "device": "lock", "action": "on" }] }));
    client.tools();
    client.close_input();
    let files = std::fs::read_dir(product.state()).into_iter().flatten().flatten();
    let log = client.exit().1;
    let stored: String = files.filter_map(|file| std::fs::read_to_string(file.path()).ok()).collect();
    let everything = [client.transcript.clone(), log, stored, product.run(&["ctl", "lock", "on"]).stdout].concat();
    for secret in lock.tokens().iter().map(String::as_str).chain([":9531"]) {
        assert!(!everything.contains(secret), "{secret} in {everything}");
    }
}

#[test]
fn promise_6_a_pin_is_sent_but_not_echoed() {
    let lock = Mock::new("lock").operation("open", json!([{ "name": "pin", "type": "string" }]));
    let lock = lock.on("open", |seen, wire| wire.ok(json!({ "pin": seen.params["pin"] })));
    let mut client = Product::new(&[&lock]).env("BMAHS_LOG_LEVEL", "trace").serve();
    client.ok("lock__open", json!({ "pin": 918_273 }));
    client.close_input();
    assert_eq!(lock.seen()[0].params["pin"], "918273");
    assert!(!(client.exit().1 + &client.transcript).contains("918273"));
}

#[test]
fn promise_6_a_pin_with_leading_zeros_and_a_password_under_a_chinese_name_are_hidden() {
    let lock = Mock::new("lock").operation("open", json!([{ "name": "pin", "type": "int" }]));
    let lock = lock.on("open", |_, wire| wire.ok(json!({ "无线密码": "hunter22" })));
    let result = Product::new(&[&lock]).serve().ok("lock__open", json!({ "pin": "0042" }));
    assert_eq!((&result["coerced"][0]["from"], &result["无线密码"]), (&json!("[hidden]"), &json!("[hidden]")));
}

#[test]
fn promise_9_a_devices_text_cannot_drive_a_terminal() {
    const EVIL: &str = "a\u{1b}[2J\u{9b}1m\u{202e}\r\nb\u{7f}";
    let lamp =
        Mock::new("lamp").operation(EVIL, json!([{ "name": EVIL, "unit": EVIL, "enum": [EVIL], "description": EVIL }]));
    let lamp = lamp.on("on", |_, wire| wire.ok(json!({ EVIL: EVIL }))).edit(|hello| {
        for key in ["name", "summary", "type", "state", "holder"] {
            hello[key] = EVIL.into();
        }
    });
    let product = Product::new(&[&lamp]).env("BMAHS_LOG_LEVEL", "debug");
    for args in [
        &["discover"][..],
        &["discover", "--json"],
        &["ctl", "lamp"],
        &["ctl", "lamp", "on"],
        &["ctl", "x", "on"],
        &["ctl", "lamp", "x"],
    ] {
        let ran = product.run(args);
        let output = ran.stdout + &ran.stderr;
        assert!(output.contains("[2J"), "{args:?}: {output}");
        assert!(!output.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{args:?}: {output:?}");
    }
    assert_eq!(product.run(&["discover"]).stdout.lines().count(), 2);
    assert_eq!(product.run(&["ctl", "lamp", "on"]).json()[EVIL], EVIL);
}

#[test]
fn promise_6_a_pin_of_any_shape_stays_out_of_the_audit_trail() {
    let lock = Mock::new("lock").operation("open", json!([{ "name": "pin", "type": "string" }]));
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let pins = [json!(["4823"]), json!([4, 8, 2, 3]), json!({ "value": 4823 }), json!("48 23"), json!(4823.0)];
    for pin in &pins {
        client.call("lock__open", json!({ "pin": pin, "more": [{ "door_code": pin }], "gpio_pin": 13 }));
    }
    client.close_input();
    client.exit();
    let trail = product.run(&["audit", "--json"]).stdout;
    assert_eq!(trail.lines().count(), pins.len());
    for line in trail.lines() {
        let args = &serde_json::from_str::<Value>(line).unwrap()["args"];
        assert_eq!(*args, json!({ "pin": "[hidden]", "more": [{ "door_code": "[hidden]" }], "gpio_pin": 13 }));
    }
}
