//! Rules through restarts, several gateways, and damage.

use std::fs;

use super::*;

fn product_with_timer(lamp: &Mock) -> Product {
    let product = Product::new(&[lamp]);
    assert_eq!(product.run(&["rules", "add", "dawn", "--in", "1h", "--call", "lamp on"]).code, 0);
    product
}

#[test]
fn a_run_that_fell_into_a_restart_is_made_up_only_within_five_minutes() {
    for (seconds_ago, outcome, runs) in [(120, "ok", 1), (301, "missed", 0)] {
        let lamp = Mock::new("lamp");
        let product = product_with_timer(&lamp);
        make_due(&product, seconds_ago);
        let mut client = product.serve();
        assert_eq!(last_run(&mut client, "dawn")["outcome"], outcome);
        assert_eq!(count(&lamp, "on"), runs);
        let timeline = client.ok("bmahs_history", json!({ "device": "lamp" }))["timeline"].to_string();
        assert_eq!(timeline.contains(r#""outcome":"missed""#), outcome == "missed", "{timeline}");
    }
}

#[test]
fn a_run_that_is_missed_while_its_device_is_away_is_in_its_history_when_it_is_back() {
    let lamp = Mock::new("lamp");
    let product = product_with_timer(&lamp);
    make_due(&product, 400);
    let mut command = product.command(&["serve"]);
    command.env("BMAHS_STATIC_DEVICES", "");
    let mut client = Client::spawn(command);
    client.initialize("2025-11-25", json!({}));
    last_run(&mut client, "dawn");
    client.close_input();
    client.exit();
    let history = product.serve().ok("bmahs_history", json!({ "device": "lamp" }));
    assert_eq!(history["timeline"][0]["outcome"], "missed", "{history}");
}

#[test]
fn promise_7_a_run_that_was_due_in_a_pause_is_missed_even_if_the_pause_is_over() {
    for is_over in [false, true] {
        let lamp = Mock::new("lamp");
        let product = product_with_timer(&lamp);
        product.run(&["pause"]);
        make_due(&product, 0);
        if is_over {
            product.run(&["resume"]);
        }
        let run = last_run(&mut product.serve(), "dawn");
        assert!(run["outcome"] == "missed" && run["why"].as_str().unwrap().contains("paused"), "{run}");
        assert!(lamp.actions().is_empty());
    }
}

#[cfg(unix)]
#[test]
fn promise_2_a_run_whose_gateway_is_killed_is_not_repeated_by_another() {
    let lamp = Mock::new("lamp").on("on", |_, _| {});
    let product = product_with_timer(&lamp);
    make_due(&product, 0);
    let first = product.serve();
    lamp.await_action("on");
    let mut second = product.serve();
    signal(first.process(), "KILL");
    let run = last_run(&mut second, "dawn");
    assert!(run["why"].as_str().unwrap().contains("may or may not"), "{run}");
    assert_eq!(count(&lamp, "on"), 1);
}

#[test]
fn promise_2_three_gateways_run_each_timer_once() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut clients = [product.serve(), product.serve(), product.serve()];
    for level in 0..9 {
        let set = json!({ "device": "lamp", "action": "set", "args": { "level": level } });
        clients[level % 3].ok(TOOL, adding(&format!("timer {level}"), json!({ "in": "400ms" }), &[set]));
    }
    for level in 0..9 {
        assert_eq!(last_run(&mut clients[0], &format!("timer {level}"))["outcome"], "ok");
    }
    assert_eq!(count(&lamp, "set"), 9);
}

#[test]
fn a_lasting_gateway_takes_the_rules_over_from_one_that_ends_with_its_client() {
    let lamp = Mock::new("lamp");
    // The client's gateway cannot reach the lamp, so a run shows who has made it.
    let product = product_with_timer(&lamp);
    let mut command = product.command(&["serve"]);
    command.env("BMAHS_STATIC_DEVICES", "");
    let mut client = Client::spawn(command);
    client.initialize("2025-11-25", json!({}));
    let _served = product.http(&[]);
    let mut number = 0;
    eventually("the client knows of the lasting gateway", || {
        number += 1;
        let alert = json!({ "device": "notify", "action": "send", "args": { "text": "Hello." } });
        let added = client.ok(TOOL, adding(&format!("alert {number}"), json!({ "in": "1h" }), &[alert]));
        !added["note"].to_string().contains("service install")
    });
    assert_eq!(product.run(&["rules", "add", "now", "--in", "50ms", "--call", "lamp off"]).code, 0);
    assert_eq!(last_run(&mut client, "now")["outcome"], "ok");
    assert_eq!(lamp.actions(), ["off"]);
}

#[test]
fn a_damaged_or_newer_file_costs_only_its_own_rule_and_is_kept() {
    let lamp = Mock::new("lamp");
    let product = product_with_timer(&lamp);
    make_due(&product, 0);
    let sound = rule_files(&product).remove(0);
    let text = fs::read_to_string(&sound).unwrap();
    let folder = product.state().join("rules");
    fs::write(&sound, format!("\u{feff}{text}\r\n")).unwrap();
    fs::write(folder.join("aa.json"), &text[..text.len() / 2]).unwrap();
    fs::write(folder.join("bb.json"), text.replace(r#""version":1"#, r#""version":2"#)).unwrap();
    fs::write(folder.join("aa (copy).json"), &text).unwrap();

    let mut client = product.serve();
    assert_eq!(last_run(&mut client, "dawn")["outcome"], "ok");
    let problems = client.ok("bmahs_devices", json!({}))["problems"].to_string();
    assert!(problems.contains("damaged at line") && problems.contains("version 2"), "{problems}");
    assert_eq!(count(&lamp, "on"), 1);
    client.fails("bad-arg", TOOL, named("cancel", "aa"));
    assert_eq!(product.run(&["rules", "cancel", "aa"]).code, 0);
    assert!(!folder.join("aa.json").exists() && folder.join("bb.json").exists());
}

#[test]
fn the_rule_after_the_thousandth_is_refused_and_a_models_list_still_fits() {
    let lamp = Mock::new("lamp");
    let product = product_with_timer(&lamp);
    let text = fs::read_to_string(&rule_files(&product)[0]).unwrap();
    for number in 0..998 {
        let file = product.state().join(format!("rules/{number:x}.json"));
        fs::write(file, text.replace("dawn", &format!("dawn {number}"))).unwrap();
    }
    let mut client = product.serve();
    client.ok(TOOL, adding("last", json!({}), &[call("lamp", "on")]));
    let refusal = client.fails("bad-arg", TOOL, adding("surplus", json!({}), &[call("lamp", "on")]));
    assert!(refusal["error"].as_str().unwrap().contains("1000"));
    assert!(client.ok(TOOL, json!({ "action": "list" }))["note"].as_str().unwrap().contains("of 1000"));
    assert_eq!(product.run(&["rules", "list", "--json"]).json()["rules"].as_array().unwrap().len(), 1000);
}

#[test]
fn promise_6_a_pin_reaches_its_device_and_a_private_file_and_nothing_else() {
    let lock = Mock::new("lock").operation("unlock", json!([{ "name": "pin", "type": "string" }]));
    let lock =
        lock.on("unlock", |seen, wire| wire.refuse("denied", &format!("{} is wrong", seen.params["pin"]), json!({})));
    let product = Product::new(&[&lock]).env("BMAHS_LOG_LEVEL", "debug");
    let mut client = product.serve();
    let unlock = json!({ "device": "lock", "action": "unlock", "args": { "pin": "98765432" } });
    client.ok(TOOL, adding("cleaner", soon(), &[unlock]));
    assert_eq!(last_run(&mut client, "cleaner")["outcome"], "failed");
    assert!(lock.seen().iter().any(|seen| seen.params["pin"] == "98765432"));
    client.close_input();
    let (_, log) = client.exit();
    for shown in [&client.transcript, &log, &product.run(&["rules", "list"]).stdout, &product.run(&["audit"]).stdout] {
        assert!(shown.contains("cleaner") && !shown.contains("98765432"), "{shown}");
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(fs::metadata(&rule_files(&product)[0]).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn runs_that_a_restart_has_made_due_together_keep_their_order() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    for level in 1..=5 {
        let name = level.to_string();
        assert_eq!(
            product.run(&["rules", "add", &name, "--in", "1h", "--call", &format!("lamp set level={level}")]).code,
            0
        );
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    for file in rule_files(&product) {
        edit_file(&file, |rule| set_date(rule, now - 1000 * rule["calls"][0]["args"]["level"].as_u64().unwrap()));
    }
    last_run(&mut product.serve(), "1");
    let levels: Vec<_> = lamp.seen().iter().map(|seen| seen.params["level"].clone()).collect();
    assert_eq!(levels, [5, 4, 3, 2, 1]);
}

#[test]
fn a_file_that_is_mended_in_place_runs_again() {
    let lamp = Mock::new("lamp");
    let product = product_with_timer(&lamp);
    make_due(&product, 0);
    let file = &rule_files(&product)[0];
    let sound = std::fs::read(file).unwrap();
    std::fs::write(file, "{").unwrap();
    let mut client = product.serve();
    assert!(client.ok(TOOL, json!({ "action": "list" }))["damaged"].is_array());
    std::fs::write(file, sound).unwrap();
    lamp.await_action("on");
}

#[cfg(feature = "ble")]
#[test]
fn a_gateway_with_bluetooth_alone_leaves_the_rules_to_another() {
    let lamp = Mock::new("lamp");
    let product = product_with_timer(&lamp).env("BMAHS_BLE", "sim");
    make_due(&product, 0);
    let mut partial = Client::spawn(product.command(&["ble", "mcp"])).modern(json!({}));
    // A change has a gateway that runs rules look at all of them before it answers.
    partial.ok(
        TOOL,
        adding("scene", json!({}), &[json!({ "device": "notify", "action": "send", "args": { "text": "a" } })]),
    );
    let _served = product.http(&[]);
    lamp.await_action("on");
}
