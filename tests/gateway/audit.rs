//! The audit trail.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use crate::support::*;

fn trail(product: &Product, filters: &[&str]) -> Vec<Value> {
    let ran = product.run(&[&["audit", "--json"], filters].concat());
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn column(records: &[Value], key: &str) -> Vec<String> {
    records.iter().map(|record| record[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn every_front_end_and_every_ending_is_recorded() {
    let lamp = Mock::new("lamp").on("status", |_, _| {});
    let product = Product::new(&[&lamp]).env("BMAHS_AGENT_ID", "gateway-kids").env("BMAHS_TOOL_DENY", "off");
    product.run(&["ctl", "lamp", "set", "--arg", "level=5"]);
    let mut client = product.serve();
    client.call("lamp__off", json!({}));
    client.call("bmahs_call", json!({ "device": "lump", "action": "on" }));
    client.ok("bmahs_batch", json!({ "calls": [{ "device": "lamp", "action": "on" }] }));
    assert_eq!(
        column(client.ok("bmahs_audit", json!({ "limit": 2 }))["calls"].as_array().unwrap(), "device"),
        ["lump", "lamp"]
    );
    assert_eq!(client.ok("bmahs_audit", json!({}))["count"], 3);
    client.begin("lamp__status", json!({}));
    lamp.await_action("status");
    client.close_input();
    client.exit();

    let all = trail(&product, &[]);
    assert_eq!(column(&all, "outcome"), ["ok", "gateway", "bad-arg", "ok", "outcome-unknown"]);
    assert_eq!(
        (&all[0]["owner"], &all[0]["args"], &all[1]["reason"]),
        (&json!("bmahs-mcp-cli"), &json!({ "level": 5 }), &json!("policy"))
    );
    assert!(all[0]["v"] == 1 && all[0]["duration_ms"].is_f64());
    assert_eq!(
        column(&trail(&product, &["--owner", "kids", "--device", "la*", "--failed"]), "action"),
        ["off", "status"]
    );
    assert_eq!(column(&trail(&product, &["--since", "1h", "-n", "1", "--action", "o*"]), "outcome"), ["ok"]);
    assert!(trail(&product, &["--since", "2999-01-01"]).is_empty());
    assert!(product.run(&["audit"]).stdout.contains(r#"bmahs-mcp-cli  lamp set {"level":5}  ok"#));
}

#[test]
fn what_the_gateway_does_by_itself_is_recorded_with_its_reason() {
    let house = House::new("1.2");
    let product = house.product();
    let mut client = product.serve();
    let connect = |via| json!({ "action": "connect", "from": "demo-microphone", "to": ["demo-speaker"], "via": via });
    client.ok("demo-lock__lock", json!({}));
    client.ok("demo-lock__lock", json!({}));
    client.ok("bmahs_stream", connect("join"));
    client.ok("bmahs_stream", json!({ "action": "stop" }));
    client.ok("bmahs_stream", connect("relay"));
    client.close_input();
    client.exit();

    let story = |device| {
        let line = |record: &Value| format!("{} {}", record["action"], record["args"]["automatic"]).replace('"', "");
        trail(&product, &["--device", device]).iter().map(line).collect::<Vec<_>>()
    };
    assert_eq!(story("demo-lock"), ["occupy a call needs it", "lock null", "lock null", "release its owner left"]);
    assert_eq!(
        story("demo-speaker"),
        ["stream.join null", "stream.stop null", "stream.accept null", "stream.stop its owner left"]
    );
    assert_eq!(
        story("demo-microphone"),
        ["stream.start null", "stream.stop null", "stream.start null", "stream.stop nothing reads it any more"]
    );
}

#[test]
fn promise_6_secrets_and_raw_payloads_are_not_recorded() {
    let names = ["pin", "door_code", "wifi_password", "hex", "settings", "note"];
    let lock = Mock::new("ble-lock").operation("open", names.map(|name| json!({ "name": name })).into());
    let product = Product::new(&[&lock]);
    let values = ["0123", "5566", "hunter22", "c0ffee", r#"{"api_key":"k-998877"}"#, "0123 again"];
    let args: Vec<_> = names.iter().zip(values).map(|(name, value)| format!("--arg={name}={value}")).collect();
    let command = [vec!["ctl", "ble-lock", "open"], args.iter().map(String::as_str).collect()].concat();
    assert_eq!(product.run(&command).code, 0);
    let hidden = "[hidden]";
    let expected = json!({
        "pin": hidden, "door_code": hidden, "wifi_password": hidden, "hex": hidden, "settings": { "api_key": hidden }, "note": "[hidden] again"
    });
    assert_eq!(trail(&product, &[])[0]["args"], expected);
    #[cfg(unix)]
    for path in [product.state(), product.state().join("audit-000001.jsonl")] {
        assert_eq!(std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o077, 0);
    }
    let product = product.env("BMAHS_AUDIT_PAYLOADS", "on");
    product.run(&command);
    assert_eq!(trail(&product, &[])[1]["args"]["hex"], "c0ffee");
}

#[test]
fn several_processes_share_a_trail_that_rotates_stays_bounded_and_can_be_followed() {
    let lamp =
        Mock::new("lamp").exclusive().operation("say", json!([{ "name": "n", "type": "int" }, { "name": "words" }]));
    let lamp = lamp
        .on("occupy", |_, wire| wire.ok(json!({ "token": "shared-token" })))
        .on("say", |_, wire| wire.ok(json!({})));
    let product = Product::new(&[&lamp]).env("BMAHS_AUDIT_MAX_MB", "1");
    product.run(&["ctl", "lamp", "who"]);
    let mut follower = product.command(&["audit", "--follow", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    followed.next().unwrap().unwrap();
    let say = |from: u64| {
        let calls = (from..from + 200)
            .map(|n| json!({ "device": "lamp", "action": "say", "args": { "n": n, "words": "x".repeat(1000) } }));
        let mut client = product.serve();
        client.ok("bmahs_batch", json!({ "calls": calls.collect::<Vec<_>>() }));
        client.close_input();
        client.exit();
    };
    std::thread::scope(|scope| {
        for from in [0, 200, 400] {
            scope.spawn(move || say(from));
        }
    });
    let number = |record: Value| record["args"]["n"].as_u64().unwrap();
    let records = followed.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut numbers: Vec<_> = records.filter(|record| record["action"] == "say").take(600).map(number).collect();
    follower.kill().unwrap();
    follower.wait().unwrap();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..600));

    for from in [600, 800, 1000] {
        say(from);
    }
    let files = std::fs::read_dir(product.state()).unwrap().map(Result::unwrap);
    let trail_files = files.filter(|file| file.file_name().to_string_lossy().starts_with("audit-"));
    let bytes: u64 = trail_files.map(|file| file.metadata().unwrap().len()).sum();
    assert!((700_000..=1 << 20).contains(&bytes), "{bytes}");
    assert!(trail(&product, &["-n", "600", "--action", "say"]).into_iter().map(number).eq(600..1200));
}

#[test]
fn a_torn_line_or_an_unwritable_folder_stops_nothing() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    std::fs::write(product.state(), "not a folder").unwrap();
    let ran = product.run(&["ctl", "lamp", "on"]);
    assert!(ran.code == 0 && ran.stderr.contains("cannot write the audit trail"), "{}", ran.stderr);

    std::fs::remove_file(product.state()).unwrap();
    std::fs::create_dir(product.state()).unwrap();
    std::fs::write(product.state().join("audit-000001.jsonl"), r#"{"v":1,"ti"#).unwrap();
    product.run(&["ctl", "lamp", "off"]);
    let product = product.env("BMAHS_AUDIT", "off");
    product.run(&["ctl", "lamp", "on"]);
    assert_eq!(column(&trail(&product, &[]), "action"), ["off"]);
}

fn store(product: &Product, number: u8, lines: &str) {
    std::fs::create_dir_all(product.state()).unwrap();
    std::fs::write(product.state().join(format!("audit-00000{number}.jsonl")), lines).unwrap();
}

#[test]
fn a_control_that_has_no_reply_when_the_gateway_is_killed_is_in_the_trail() {
    let lamp = Mock::new("lamp").on("set", |_, _| {});
    let product = Product::new(&[&lamp]);
    let mut ctl = product.command(&["ctl", "lamp", "set", "--arg", "level=5"]).spawn().unwrap();
    eventually("it is recorded", || !trail(&product, &[]).is_empty());
    ctl.kill().unwrap();
    ctl.wait().unwrap();
    let records = trail(&product, &["--failed"]);
    assert_eq!(column(&records, "outcome"), ["sent"]);
    assert_eq!(records[0]["args"], json!({ "level": 5 }));
    assert!(product.run(&["audit"]).stdout.contains("sent  no reply is recorded"));
}

#[test]
fn a_slow_control_shows_once_when_it_has_ended_and_a_queued_one_is_not_called_sent() {
    let (sender, wires) = std::sync::mpsc::channel();
    let lamp = Mock::new("lamp").flat().on("on", move |_, wire| sender.send(wire.clone()).unwrap());
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    let slow = client.begin("lamp__on", json!({}));
    let wire = wires.recv_timeout(PATIENCE).unwrap();
    let queued = client.begin("lamp__off", json!({}));
    eventually("it is recorded", || !trail(&product, &[]).is_empty());
    assert_eq!(column(&trail(&product, &[]), "action"), ["on"]);
    wire.ok(json!({}));
    client.finish(slow);
    client.finish(queued);
    assert_eq!(column(client.ok("bmahs_audit", json!({}))["calls"].as_array().unwrap(), "outcome"), ["ok", "ok"]);
    assert_eq!(column(&trail(&product, &[]), "outcome"), ["ok", "ok"]);
    assert!(trail(&product, &["--failed"]).is_empty());
}

#[test]
fn calls_that_never_reach_a_device_are_recorded() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_TOOL_DENY", "off,ui.start");
    product.run(&["ctl", "nosuch", "on"]);
    let mut client = product.serve();
    let calls = ["off", "on"].map(|action| json!({ "device": "lamp", "action": action }));
    client.call("bmahs_batch", json!({ "calls": calls }));
    client.call("bmahs_batch", json!({ "calls": [5] }));
    client.call("bmahs_call", json!({ "device": "lamp" }));
    client.call("bmahs_screenshot", json!({ "device": "nosuch" }));
    client.call("bmahs_screenshot", json!({ "device": "lamp" }));
    client.call("bmahs_stream", json!({ "action": "record", "from": "nosuch" }));
    client.request("tools/call", json!({ "name": "lamp__explode" }));
    client.close_input();
    client.exit();
    let line =
        |record: &Value| format!("{} {} {}", record["device"], record["action"], record["outcome"]).replace('"', "");
    let expected = [
        "nosuch on bad-arg",
        "lamp off gateway",
        "lamp on skipped",
        "* batch bad-arg",
        "lamp call bad-arg",
        "nosuch screenshot bad-arg",
        "lamp screenshot gateway",
        "nosuch stream record bad-arg",
        "lamp explode bad-arg",
    ];
    assert_eq!(trail(&product, &[]).iter().map(line).collect::<Vec<_>>(), expected);
}

#[test]
fn records_that_the_disk_refused_are_counted_beyond_the_process() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let obstacle = product.state().join("audit-000001.jsonl");
    std::fs::create_dir_all(&obstacle).unwrap();
    let mut client = product.serve();
    for _ in 0..3 {
        client.ok("lamp__on", json!({}));
    }
    client.close_input();
    let (_, log) = client.exit();
    assert!(log.contains("3 audit records could not be written"), "{log}");

    std::fs::remove_dir(obstacle).unwrap();
    assert!(product.run(&["audit"]).stderr.contains("3 more records were lost"));
    product.run(&["ctl", "lamp", "off"]);
    let records = trail(&product, &["--device", "lamp"]);
    assert_eq!((records.len(), &records[0]["lost"], &records[1]["action"]), (2, &json!(3), &json!("off")));
    assert_eq!(product.run(&["audit"]).stderr, "");
}

#[test]
fn a_trail_of_the_first_release_is_read_whole_and_its_damage_is_counted() {
    let stored = include_str!("stored/audit-v1.jsonl");
    let expected: Vec<Value> = stored.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let product = Product::new(&[]);
    store(&product, 1, &format!("\0\0\0\n{stored}{{\"v\":1,\"ti\n"));
    for filters in [&[][..], &["-n", "100"]] {
        assert_eq!(trail(&product, filters), expected);
        assert!(product.run(&[&["audit"], filters].concat()).stderr.contains("2 damaged lines"));
    }
    assert_eq!(product.serve().ok("bmahs_audit", json!({}))["damaged_lines"], 2);
}

#[test]
fn a_record_from_before_the_clock_was_set_is_as_recent_as_the_next() {
    let line = |(year, action)| {
        format!("{}\n", json!({ "v": 1, "time": format!("{year}-01-01T00:00:09.000Z"), "action": action }))
    };
    let records = [(1970, "early"), (2026, "old"), (1970, "after the restart"), (2028, "new")];
    let product = Product::new(&[]);
    store(&product, 1, &records.map(line).concat());
    assert_eq!(column(&trail(&product, &["--since", "2027-01-01"]), "action"), ["after the restart", "new"]);
}

#[test]
fn only_the_config_file_can_make_the_shared_trail_smaller() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_AUDIT_MAX_MB", "1");
    let lines = include_str!("stored/audit-v1.jsonl").repeat(200);
    for number in 1..=8 {
        store(&product, number, &lines);
    }
    let oldest = product.state().join("audit-000001.jsonl");
    product.run(&["ctl", "lamp", "on"]);
    assert!(oldest.exists());
    assert_eq!(column(&trail(&product, &["-n", "1"]), "device"), ["lamp"]);
    product.rewrite_config("audit_max_mb = 1");
    product.run(&["ctl", "lamp", "on"]);
    assert!(!oldest.exists());
}

#[test]
fn giving_back_a_lease_that_has_just_ended_is_no_failure() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    client.ok("lock__on", json!({}));
    lock.set_holder(None);
    client.close_input();
    client.exit();
    assert_eq!(column(&trail(&product, &["--action", "release"]), "outcome"), ["ok"]);
}
