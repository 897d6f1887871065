//! `bmahs_history` and the command `history`.

use std::sync::{Arc, Mutex};

use crate::support::*;

/// Returns a lamp that reports its state, and that state, which a test may change as a wall switch would.
fn lamp(id: &str) -> (Mock, Arc<Mutex<Value>>) {
    let state = Arc::new(Mutex::new(json!({ "on": false, "level": 10 })));
    let shared = state.clone();
    let mock = Mock::new(id).script(move |request, wire| {
        let mut state = shared.lock().unwrap();
        match &*request.action {
            "on" | "off" => state["on"] = (request.action == "on").into(),
            "set" => state["level"] = request.params["level"].clone(),
            "status" => {}
            _ => return false,
        }
        wire.ok(state.clone());
        true
    });
    (mock, state)
}

/// Returns the entries of a result without their times.
fn timeline(result: &Value) -> Value {
    let mut entries = result["timeline"].as_array().cloned().unwrap_or_default();
    for entry in &mut entries {
        let time = entry.as_object_mut().unwrap().shift_remove("time").unwrap();
        assert_eq!(time.as_str().unwrap().len(), "2027-01-31T22:00:00+01:00".len(), "{time}");
    }
    entries.into()
}

fn stop(mut client: Client) {
    client.close_input();
    assert!(client.exit().0.success());
}

#[test]
fn a_change_names_its_client_or_says_that_the_device_reported_it_and_outlasts_a_restart() {
    let (mock, state) = lamp("lamp");
    let product = Product::new(&[&mock]).env("BMAHS_AGENT_ID", "ann");
    let mut ann = product.serve();
    ann.ok("lamp__status", json!({}));
    ann.ok("lamp__on", json!({}));
    state.lock().unwrap()["on"] = false.into();
    ann.ok("lamp__set", json!({ "level": 30 }));
    let expected = json!([
        { "reading": "on", "value": false, "reported_by": "device", "first_seen": true },
        { "reading": "level", "value": 10, "reported_by": "device", "first_seen": true },
        { "reading": "level", "value": 30, "by": "you" },
        { "control": "on", "by": "you" },
        { "reading": "on", "value": true, "by": "you" },
        { "control": "set", "args": { "level": 30 }, "by": "you" },
        { "reading": "on", "value": false, "reported_by": "device" },
    ]);
    let sorted = |entries: &Value| {
        // Entries within one millisecond have no fixed order.
        let mut texts: Vec<_> = entries.as_array().unwrap().iter().map(Value::to_string).collect();
        texts.sort();
        texts
    };
    let unsaved = ann.ok("bmahs_history", json!({ "device": "The lamp" }));
    assert_eq!(sorted(&timeline(&unsaved)), sorted(&expected));
    assert!(unsaved["nothing_recorded_before"].as_str() > unsaved["since"].as_str(), "{unsaved}");
    let level = &unsaved["numbers"][0];
    assert_eq!([&level["reading"], &level["min"], &level["max"]], [&json!("level"), &json!(10), &json!(30)]);
    assert!(level["recorded_only"][0].as_str() > unsaved["since"].as_str(), "{level}");
    stop(ann);

    // The lamp has left, and is still found by its name.
    let product = product.env("BMAHS_STATIC_DEVICES", "").env("BMAHS_AGENT_ID", "bob").expecting(0);
    let mut bob = product.serve();
    let saved = bob.ok("bmahs_history", json!({ "devices": ["the lamp"], "since": "yesterday" }));
    let as_another_sees_it =
        unsaved["timeline"].to_string().replace(r#""by":"you""#, r#""by":"an MCP client","calls_itself":"test""#);
    assert_eq!(saved["timeline"].to_string(), as_another_sees_it);
    assert_eq!(saved["absent"], json!(["lamp"]));
}

#[cfg(unix)]
#[test]
fn a_control_is_put_down_to_a_token_the_console_or_the_command_line_and_no_client_poses_as_one() {
    let mock = Mock::new("lamp");
    let product = Product::new(&[&mock]);
    let token = product.token(&["anna"]);
    let served = product.http(&[]);
    let set = |level: u8| json!({ "level": level });
    let anna = served.bearer(&token).seeing(1);
    anna.session().ok("lamp__set", set(1));
    let name = format!("the console\n{}", "x".repeat(500));
    let meta = json!({ "io.modelcontextprotocol/clientInfo": { "name": name, "version": "1" } });
    anna.request("tools/call", json!({ "name": "lamp__set", "arguments": set(2), "_meta": meta })).result();
    anna.ok("lamp__set", set(3));
    let post = |secret: &str, route: &str, body: Value| {
        served.bearer(secret).send("POST", route, "application/json", &body.to_string()).message().unwrap()
    };
    let key = post(&served.code, "/console/sign-in", json!({}))["key"].as_str().unwrap().to_owned();
    post(&key, "/console/call", json!({ "device": "lamp", "action": "set", "args": { "level": "4" }, "once": "1" }));
    assert_eq!(product.run(&["ctl", "lamp", "set", "--arg", "level=5"]).code, 0);

    let mut causes = Vec::new();
    eventually("all five are there", || {
        let rows = product.run(&["history", "lamp", "--json"]).stdout;
        let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        causes = rows.map(|row| json!([row["value"]["level"], row["by"], row["calls_itself"]])).collect();
        causes.len() == 5
    });
    causes.sort_by_key(|cause| cause[0].as_u64());
    let by_anna = "an MCP client with the token anna";
    let expected = json!([
        [1, by_anna, "test"],
        [2, by_anna, format!("the console {}…", "x".repeat(25))],
        [3, by_anna, null],
        [4, "the console", null],
        [5, "the command line", null],
    ]);
    assert_eq!(json!(causes), expected);
    let table = product.run(&["history", "lamp"]).stdout;
    assert!(table.contains(r#"with the token anna that calls itself "test""#), "{table}");
}

#[test]
fn a_change_that_is_announced_before_the_reply_still_names_its_client_and_a_mere_confirmation_does_not() {
    let mock = Mock::new("lamp").on("status", |_, wire| wire.ok(json!({ "on": false })));
    let mock = mock.on("off", |_, wire| wire.ok(json!({ "on": false }))).on("on", |_, wire| {
        let event = json!({ "event": "readings", "readings": { "on": true } });
        wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": event }));
        wire.ok(json!({ "on": true }));
    });
    let mut client = Product::new(&[&mock]).serve();
    for tool in ["lamp__status", "lamp__off", "lamp__on"] {
        client.ok(tool, json!({}));
    }
    let mut states = timeline(&client.ok("bmahs_history", json!({ "device": "lamp" })));
    states.as_array_mut().unwrap().retain(|entry| entry["reading"] == "on");
    let expected = json!([
        { "reading": "on", "value": false, "reported_by": "device", "first_seen": true },
        { "reading": "on", "value": true, "by": "you" },
    ]);
    assert_eq!(states, expected);
}

#[test]
fn two_gateways_with_one_state_folder_and_one_agent_id_each_get_the_credit_for_their_own_changes() {
    let (mock, _) = lamp("lamp");
    let product = Product::new(&[&mock]).env("BMAHS_AGENT_ID", "desk");
    let [mut ann, mut bob] = [(); 2].map(|()| product.serve());
    ann.ok("lamp__status", json!({}));
    bob.ok("lamp__status", json!({}));
    for _ in 0..2 {
        ann.ok("lamp__on", json!({}));
        // These give each control a millisecond of its own.
        ann.ok("bmahs_history", json!({}));
        bob.ok("lamp__off", json!({}));
        bob.ok("bmahs_history", json!({}));
    }
    ann.ok("lamp__status", json!({}));
    stop(bob);
    let entries = timeline(&ann.ok("bmahs_history", json!({ "device": "lamp", "reading": "on" })));
    let states = entries.as_array().unwrap().iter().filter(|entry| entry["reading"] == "on");
    let causes: Vec<_> = states.map(|entry| json!([entry["value"], entry["by"]])).collect();
    let other = "an MCP client";
    assert_eq!(json!(causes), json!([[false, null], [true, "you"], [false, other], [true, "you"], [false, other]]));
}

#[test]
fn a_setting_that_is_changed_at_the_wall_is_on_the_timeline_and_a_measured_number_is_not() {
    let (mock, state) = lamp("lamp");
    let mut client = Product::new(&[&mock]).serve();
    for (level, watts) in [(10, 1), (70, 6)] {
        *state.lock().unwrap() = json!({ "level": level, "watts": watts });
        client.ok("lamp__status", json!({}));
    }
    let expected = json!([
        { "reading": "level", "value": 10, "reported_by": "device", "first_seen": true },
        { "reading": "level", "value": 70, "reported_by": "device" },
    ]);
    assert_eq!(timeline(&client.ok("bmahs_history", json!({}))), expected);
}

#[test]
fn the_time_since_the_last_gateway_stopped_is_said_to_be_unwatched() {
    let (mock, _) = lamp("lamp");
    let product = Product::new(&[&mock]).config("[devices.lamp]\nread_every = 1");
    let mut client = product.serve();
    let mut watching = Value::Null;
    eventually("it has been watched for the last while", || {
        watching = client.ok("bmahs_history", json!({ "device": "lamp", "since": "8s" }));
        watching["before"].is_array() && watching["not_watched"].is_null()
    });
    stop(client);

    product.rewrite_config("");
    let mut client = product.serve();
    let mut spell = Value::Null;
    eventually("the gap is told", || {
        spell = client.ok("bmahs_history", json!({ "since": watching["since"] }))["not_watched"][0].clone();
        spell.is_array()
    });
    assert!(spell[0].as_str() > watching["since"].as_str(), "{spell} after {watching}");
    assert!(product.run(&["history", "lamp"]).stderr.contains("Not watched: "));
    assert!(product.run(&["history", "lamp", "--csv"]).stdout.contains(",lamp,The lamp,watched,"));
}

#[test]
fn promise_6_no_code_or_password_that_a_device_repeats_is_in_the_history_the_rules_or_the_audit_trail() {
    let args = json!([{ "name": "pin", "type": "int" }, { "name": "door_code", "type": "int" }, { "name": "url", "type": "string" }]);
    let url = "rtsp://ann:sesame@cam/live";
    let mock = Mock::new("lock").operation("program", args);
    let mock = mock.on("status", move |_, wire| wire.ok(json!({ "door_code": 471108, "source": url, "locked": true })));
    let product = Product::new(&[&mock]);
    let mut client = product.serve();
    let args = json!({ "pin": 739, "door_code": 471108, "url": url });
    client.ok("lock__program", args.clone());
    client.ok("lock__status", json!({}));
    let calls = json!([{ "device": "lock", "action": "program", "args": args }]);
    client.ok("bmahs_rules", json!({ "action": "add", "name": "reset", "calls": calls }));
    let rules = client.ok("bmahs_rules", json!({ "action": "list" })).to_string().replace('\\', "");
    stop(client);
    for shown in [rules, product.run(&["history", "--json"]).stdout, product.run(&["audit", "--json"]).stdout] {
        assert!(
            shown.contains(r#""pin":"[hidden]""#) && !shown.contains("471108") && !shown.contains("sesame"),
            "{shown}"
        );
    }
}

#[test]
fn promise_7_a_read_that_a_person_confirmed_for_one_client_reaches_no_other_by_the_history() {
    let (mock, _) = lamp("safe");
    let mock = mock.edit(|hello| hello["security"]["confirm"] = json!(["status"]));
    let product = Product::new(&[&mock]);
    assert_eq!(product.run(&["ctl", "safe", "status"]).code, 0);
    assert_eq!(product.serve().call("bmahs_history", json!({ "device": "safe" }))["ok"], false);
    let product = product.env("BMAHS_STATIC_DEVICES", "");
    assert_eq!(product.run(&["history", "--json"]).stdout, "");
}

#[test]
fn a_control_is_not_credited_for_certain_with_a_value_that_was_not_known_just_before() {
    let (mock, _) = lamp("lamp");
    let product = Product::new(&[&mock]);
    let mut client = product.serve();
    client.ok("lamp__on", json!({}));
    client.ok("lamp__status", json!({}));
    eventually("the value is old", || client.device("lamp")["values"]["on"]["age_s"].as_u64() > Some(3));
    client.ok("lamp__off", json!({}));
    let entries = timeline(&client.ok("bmahs_history", json!({ "device": "lamp", "reading": "on" })));
    let off = entries.as_array().unwrap().iter().find(|entry| entry["value"] == false).unwrap();
    assert_eq!((&off["by"], &off["may_have_been_so_already"]), (&json!("you"), &json!(true)));
    assert!(off["changed_sometime_after"].is_string(), "{off}");
}

#[test]
fn promise_6_free_text_that_a_device_repeats_as_a_state_is_not_kept_and_one_word_finds_the_device() {
    let mock = Mock::new("hall-panel").edit(|hello| hello["name"] = "Hall screen".into());
    let mock = mock.operation("show", json!([{ "name": "message", "type": "string" }]));
    let mock = mock.on("status", |_, wire| wire.ok(json!({ "message": "alarm code 4711", "mode": "day" })));
    let mut client = Product::new(&[&mock]).serve();
    client.ok("hall-panel__status", json!({}));
    let shown = client.ok("bmahs_history", json!({ "device": "screen" })).to_string();
    assert!(shown.contains("[hidden]") && shown.contains("day") && !shown.contains("alarm"), "{shown}");
}

#[test]
fn a_control_is_recorded_only_if_it_may_have_acted() {
    let mock = Mock::new("lamp").script(|request, wire| {
        match &*request.action {
            "on" => wire.close(),
            "off" => wire.refuse("denied", "No.", json!({})),
            _ => return false,
        }
        true
    });
    let mut client = Product::new(&[&mock]).env("BMAHS_AGENT_ID", "ann").serve();
    client.fails("denied", "lamp__off", json!({}));
    client.fails("bad-arg", "lamp__set", json!({ "level": 101 }));
    client.fails("outcome-unknown", "lamp__on", json!({}));
    let house = client.ok("bmahs_history", json!({}));
    assert_eq!(timeline(&house), json!([{ "control": "on", "by": "you", "outcome": "outcome-unknown" }]));
}

#[test]
fn promise_6_no_pin_or_free_text_enters_the_history() {
    let args = json!([{ "name": "pin", "type": "string" }, { "name": "note", "type": "string" }]);
    let mock = Mock::new("lock").operation("unlock", args);
    let product = Product::new(&[&mock]);
    let mut client = product.serve();
    client.ok("lock__unlock", json!({ "pin": "471108", "note": "sesame" }));
    let shown = client.ok("bmahs_history", json!({ "device": "lock" }));
    assert_eq!(shown["timeline"][0]["args"], json!({ "pin": "[hidden]", "note": "[hidden]" }));
    stop(client);
    let file = String::from_utf8_lossy(&std::fs::read(product.state().join("history.sqlite")).unwrap()).into_owned();
    assert!(file.contains("unlock") && !file.contains("471108") && !file.contains("sesame"));
}

#[test]
fn promise_7_whoever_may_not_read_a_device_sees_none_of_its_history_even_after_it_has_left() {
    let rules = [
        "tool_deny = ['safe__status']",
        "approve = ['safe__status']",
        "tool_deny = ['safe__history']",
        "tool_deny = ['safe__bmahs_history']",
        "tool_deny = ['The safe']",
        "[devices.safe]\nhidden = true",
        "tool_deny = ['room:vault']\n[devices.safe]\nroom = 'Vault'",
    ];
    let (safe, _) = lamp("safe");
    let (porch, _) = lamp("porch");
    let mut product = Product::new(&[&safe, &porch]);
    for device in ["safe", "porch"] {
        assert_eq!(product.run(&["ctl", device, "status"]).code, 0);
        assert_eq!(product.run(&["ctl", device, "on"]).code, 0);
    }
    for addresses in [safe.address(), String::new()] {
        product = product.env("BMAHS_STATIC_DEVICES", &addresses).expecting(0);
        for rule in rules {
            product.rewrite_config(rule);
            let mut client = Client::spawn(product.command(&["serve"]));
            client.initialize("2025-11-25", json!({}));
            for args in [json!({}), json!({ "reading": "level" })] {
                assert_eq!(client.ok("bmahs_history", args)["devices"], json!({ "porch": "The porch" }), "{rule}");
            }
            for name in ["safe", "The safe", "Vault"] {
                assert_eq!(client.call("bmahs_history", json!({ "device": name }))["ok"], false, "{rule}: {name}");
            }
            assert_eq!(client.call("bmahs_history_export", json!({ "device": "porch" }))["ok"], false);
        }
    }
}

#[test]
fn promise_8_a_flood_of_controls_is_counted_and_not_kept() {
    let mock = Mock::new("lamp");
    let product = Product::new(&[&mock]);
    let mut client = product.serve();
    let calls = vec![json!({ "device": "lamp", "action": "on" }); 300];
    client.ok("bmahs_batch", json!({ "calls": calls }));
    let result = client.ok("bmahs_history", json!({ "device": "lamp" }));
    assert_eq!(result["timeline"].as_array().unwrap().len(), 50);
    assert!(result["note"].as_str().unwrap().contains("older entries are left out"), "{result}");
    stop(client);
    let stored = product.run(&["history", "--json"]).stdout;
    let rows: Vec<Value> = stored.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let not_kept: u64 = rows.iter().filter_map(|row| row["earlier_not_kept"].as_u64()).sum();
    assert!(not_kept > 0 && rows.len() as u64 + not_kept == 300, "{not_kept} and {}", rows.len());
}

#[test]
fn a_question_that_cannot_be_answered_says_why() {
    let (mock, _) = lamp("lamp");
    let mut client = Product::new(&[&mock]).serve();
    client.ok("lamp__status", json!({}));
    for (args, words) in [
        (json!({ "since": "a while ago" }), "such as 12h"),
        (json!({ "since": "tomorrow" }), "in the past"),
        (json!({ "device": "lamb" }), "lamp (The lamp)"),
        (json!({ "device": "lamp", "reading": "levl" }), r#"["level","on"]"#),
    ] {
        let failure = client.fails("bad-arg", "bmahs_history", args).to_string();
        assert!(failure.contains(words), "{failure}");
    }
    let tool = client.tools().into_iter().find(|tool| tool["name"] == "bmahs_history").unwrap();
    assert!(tool["annotations"]["readOnlyHint"] == true && tool.to_string().len() <= 800, "{}", tool.to_string().len());
}

#[test]
fn no_file_is_made_without_need_by_a_demo_or_against_the_setting() {
    let mock = Mock::new("lamp");
    let product = Product::new(&[&mock]);
    assert_eq!(product.run(&["history"]).code, 0);
    assert_eq!(product.run(&["--demo", "ctl", "demo-light", "status"]).code, 0);
    product.rewrite_config("history = false");
    let mut client = product.serve();
    client.ok("lamp__on", json!({}));
    assert_eq!(client.ok("bmahs_history", json!({}))["timeline"][0]["control"], "on");
    stop(client);
    assert!(!product.state().join("history.sqlite").exists());
}

#[test]
fn the_operators_forget_erases_a_devices_history() {
    let mock = Mock::new("lamp");
    let product = Product::new(&[&mock]);
    assert_eq!(product.run(&["ctl", "lamp", "on"]).code, 0);
    assert_eq!(product.run(&["history", "--json"]).stdout.lines().count(), 1);
    assert_eq!(product.run(&["device", "forget", "lamp"]).code, 0);
    assert_eq!(product.run(&["history", "--json"]).stdout, "");
}

#[test]
fn the_operator_can_erase_the_history_of_a_device_that_has_left() {
    let mocks = ["lamp", "porch"].map(Mock::new);
    let product = Product::new(&mocks.each_ref());
    for id in ["lamp", "porch"] {
        assert_eq!(product.run(&["ctl", id, "on"]).code, 0);
    }
    let product = product.env("BMAHS_STATIC_DEVICES", "");
    for (name, rows_left) in [("lamp", 1), ("the porch", 0)] {
        let ran = product.run(&["device", "forget", name]);
        assert!(ran.code == 0 && !ran.stderr.contains("Check the address"), "{}{}", ran.stdout, ran.stderr);
        assert_eq!(product.run(&["history", "--json"]).stdout.lines().count(), rows_left);
    }
    let file = std::fs::read(product.state().join("history.sqlite")).unwrap();
    assert!(!String::from_utf8_lossy(&file).contains("The porch"));
}

#[test]
fn forgetting_by_the_name_of_a_device_that_has_left_does_not_take_its_namesake() {
    let [old, new] = ["old", "new"].map(|id| Mock::new(id).edit(|hello| hello["name"] = "Lamp".into()));
    let product = Product::new(&[&old]);
    assert_eq!(product.run(&["ctl", "old", "on"]).code, 0);
    let product = product.env("BMAHS_STATIC_DEVICES", &new.address());
    let ran = product.run(&["device", "forget", "Lamp"]);
    assert!(ran.code == 1 && ran.stderr.ends_with("old\nnew\n"), "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn a_rule_that_withholds_only_the_history_is_not_said_to_do_nothing() {
    let rules =
        "tool_deny = ['safe__history', 'safe__bmahs_history', 'safe__typo']\n[devices.safe]\ndeny = ['history']";
    let mut client = Product::new(&[&Mock::new("safe")]).config(rules).serve();
    client.await_log("safe__typo", 1);
    client.close_input();
    let (_, log) = client.exit();
    assert_eq!(log.matches("does nothing").count(), 1, "{log}");
}

#[cfg(unix)]
#[test]
fn the_command_sees_what_a_running_gateway_has_not_saved_yet() {
    let (mock, _) = lamp("lamp");
    let product = Product::new(&[&mock]);
    let _served = product.http(&[]);
    assert_eq!(product.run(&["ctl", "lamp", "status"]).code, 0);
    let csv = product.run(&["history", "lamp", "--csv", "--reading", "level"]).stdout;
    assert!(csv.contains(",lamp,The lamp,number,level,10,,10,10,300,"), "{csv}");
}

#[test]
fn a_damaged_file_stops_nothing_and_is_mentioned() {
    let mock = Mock::new("lamp");
    let product = Product::new(&[&mock]);
    std::fs::create_dir_all(product.state()).unwrap();
    std::fs::write(product.state().join("history.sqlite"), "not a database").unwrap();
    assert_eq!(product.run(&["ctl", "lamp", "on"]).code, 0);
    let ran = product.run(&["history", "lamp"]);
    assert!(ran.stdout.contains("control on") && ran.stderr.contains("found damaged"), "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn promise_9_the_command_prints_a_devices_text_as_text() {
    let (mock, state) = lamp("lamp");
    state.lock().unwrap()["mode"] = "=cmd|' /C calc'!A0\u{1b}[2J".into();
    let product = Product::new(&[&mock]);
    for action in ["status", "on"] {
        assert_eq!(product.run(&["ctl", "lamp", action]).code, 0);
    }
    let [table, csv, json] = [&[][..], &["--csv"], &["--json"]].map(|flags| {
        let ran = product.run(&[&["history", "lamp"], flags].concat());
        assert!(ran.code == 0 && !ran.stdout.contains('\u{1b}'), "{}{}", ran.stdout, ran.stderr);
        ran.stdout
    });
    assert!(table.lines().any(|line| line.contains("control on") && line.ends_with("the command line")), "{table}");
    assert!(csv.starts_with("time,device,device_name,kind,name,value,") && csv.contains(",state,mode,'=cmd"), "{csv}");

    let rows: Vec<Value> = json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len() + 1, csv.lines().count());
    assert!(rows.iter().any(|row| row["value"] == state.lock().unwrap()["mode"]), "{json}");
    for seconds in [300, 3600, 21600] {
        assert!(rows.iter().any(|row| row["name"] == "level" && row["value"] == 10 && row["seconds"] == seconds));
    }
    let unknown = product.run(&["history", "lamb", "--csv"]);
    assert_eq!((unknown.code, &*unknown.stdout), (1, ""));
}

#[cfg(feature = "ble")]
#[test]
fn one_call_says_why_the_demos_bedroom_was_cold() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim").env("TZ", "UTC0");
    let mut client = product.demo();
    let house = client.ok("bmahs_history", json!({ "since": "yesterday", "until": "yesterday" }));
    let id_of =
        |name: &str| house["devices"].as_object().unwrap().iter().find(|(_, it)| *it == name).unwrap().0.clone();
    let is_bedroom = |it: &&Value| it["device"] == id_of("Bedroom thermometer") && it["reading"] == "temperature";
    let bedroom = house["numbers"].as_array().unwrap().iter().find(is_bedroom).unwrap();
    assert!(bedroom["min"].as_f64().unwrap() < 16.0 && bedroom["min_at"].as_str().unwrap().contains("T03:"), "{house}");
    let door: Vec<_> =
        house["timeline"].as_array().unwrap().iter().map(|it| &it["time"].as_str().unwrap()[11..]).collect();
    assert_eq!(door, ["02:00:00+00:00", "03:30:00+00:00"]);
    assert_eq!(house["timeline"][0]["value"], "open");
    assert!(house.to_string().len() < 2000, "{house}");
}
