//! Rules, through the tool and the command line.

mod notify;
mod rights;
mod storage;
mod triggers;

use crate::support::*;

const TOOL: &str = "bmahs_rules";

fn call(device: &str, action: &str) -> Value {
    json!({ "device": device, "action": action })
}

fn adding(name: &str, when: Value, calls: &[Value]) -> Value {
    json!({ "action": "add", "name": name, "when": when, "calls": calls })
}

fn named(action: &str, name: &str) -> Value {
    json!({ "action": action, "name": name })
}

fn soon() -> Value {
    json!({ "in": "50ms" })
}

fn list(client: &mut Client) -> Vec<Value> {
    client.ok(TOOL, json!({ "action": "list" }))["rules"].as_array().unwrap().clone()
}

/// Waits until the rule has ended a run, and returns that run.
#[track_caller]
fn last_run(client: &mut Client, name: &str) -> Value {
    let mut last = Value::Null;
    eventually("the rule has run", || {
        last = list(client).iter().find(|rule| rule["name"] == name).unwrap()["last"].clone();
        !last.is_null() && last["outcome"] != "running"
    });
    last
}

fn count(device: &Mock, action: &str) -> usize {
    device.actions().iter().filter(|seen| *seen == action).count()
}

/// Changes the file of the only rule, while no gateway runs.
fn edit_stored_rule(product: &Product, edit: impl FnOnce(&mut Value)) {
    let [file] = &rule_files(product)[..] else { panic!("there is not exactly one rule") };
    edit_file(file, edit);
}

fn edit_file(file: &std::path::Path, edit: impl FnOnce(&mut Value)) {
    let mut rule = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    edit(&mut rule);
    std::fs::write(file, rule.to_string()).unwrap();
}

/// Makes the only rule a timer that was due this many seconds ago.
fn make_due(product: &Product, seconds_ago: u64) {
    let due = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 - seconds_ago * 1000;
    edit_stored_rule(product, |rule| set_date(rule, due));
}

fn set_date(rule: &mut Value, due: u64) {
    rule["when"] = json!({ "at": due });
    rule["state"]["next"] = due.into();
}

fn rule_files(product: &Product) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(product.state().join("rules")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "json")).collect()
}

#[test]
fn a_timer_runs_under_its_makers_name_and_gives_the_device_back() {
    let socket = Mock::new("socket").exclusive();
    let product = Product::new(&[&socket]).env("BMAHS_AGENT_ID", "ann");
    let mut client = product.serve();
    // The maker's own lease must not stand in the way.
    client.ok("socket__on", json!({}));
    let added = client.ok(TOOL, adding("socket off", soon(), &[call("The socket", "off")]));
    assert_eq!(added["calls"], json!(["socket off"]));
    assert!(added["next"].is_string() && added["note"].as_str().unwrap().contains("service install"), "{added}");
    assert_eq!(last_run(&mut client, "socket off")["outcome"], "ok");
    assert_eq!(socket.actions(), ["occupy", "on", "release", "occupy", "off", "release"]);
    let off = socket.seen().into_iter().find(|seen| seen.action == "off").unwrap();
    assert_eq!(off.params["agent"], "ann--rule:socket off");
    let timeline = client.ok("bmahs_history", json!({ "device": "socket" }))["timeline"].to_string();
    assert!(timeline.contains(r#""by":"an MCP client","calls_itself":"test","rule":"socket off""#), "{timeline}");
    eventually("it is audited", || product.run(&["audit"]).stdout.contains("ann--rule:socket off"));
}

#[test]
fn a_rule_that_could_not_work_is_refused_at_once_and_nothing_is_stored() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    let on = [call("lamp", "on")];
    for bad in [
        adding("a", soon(), &[call("lamb", "on")]),
        adding("a", soon(), &[call("lamp", "onn")]),
        adding("a", soon(), &[json!({ "device": "lamp", "action": "set", "args": { "level": 500 } })]),
        adding("a", soon(), &[]),
        adding("a", soon(), &vec![call("lamp", "on"); 1001]),
        adding("", soon(), &on),
        adding("a\u{1b}[2J", soon(), &on),
        adding("a", json!({ "cron": "0 0 30 2 *" }), &on),
        adding("a", json!({ "device": "lamp", "reading": "levle", "above": 1 }), &on),
        adding("a", json!({ "device": "lamp", "reading": "level", "equals": "high" }), &on),
        json!({ "action": "run", "name": "a", "when": soon() }),
    ] {
        client.fails("bad-arg", TOOL, bad);
    }
    assert!(list(&mut client).is_empty() && count(&lamp, "on") == 0);
    assert!(!product.state().join("rules").exists());
}

#[test]
fn a_scene_runs_only_on_request_and_keeps_its_name_to_itself() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let added = product.run(&["rules", "add", "Film night", "--call", "lamp on", "--call", "'The lamp' set level=30"]);
    assert!(added.stdout.contains(r#"lamp set {"level":30}"#), "{}{}", added.stdout, added.stderr);
    assert_eq!(product.run(&["rules", "add", "film NIGHT", "--call", "lamp off"]).code, 1);
    assert!(lamp.actions().is_empty());

    assert_eq!(product.serve().ok(TOOL, named("run", "film night"))["count"], 2);
    assert_eq!(lamp.actions(), ["on", "who", "set"]);
    assert_eq!(product.run(&["rules", "list", "--json"]).json()["rules"][0]["last"]["outcome"], "ok");
    assert_eq!(product.run(&["rules", "cancel", "Film night"]).code, 0);
    assert_eq!(product.run(&["rules", "list"]).stdout.trim(), "There are no rules.");
}

#[test]
fn a_failed_run_is_not_retried_and_is_a_problem_until_it_has_been_seen() {
    let lamp = Mock::new("lamp").on("on", |_, wire| wire.close());
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    client.ok(TOOL, adding("dawn", soon(), &[call("lamp", "on")]));
    let problems = |client: &mut Client| client.ok("bmahs_devices", json!({}))["problems"].clone();
    eventually("it is a problem", || problems(&mut client).to_string().contains("outcome-unknown"));
    drop(client);

    let mut client = product.serve();
    assert!(problems(&mut client)[0].as_str().unwrap().starts_with(r#"The rule "dawn": failed"#));
    assert_eq!(list(&mut client)[0]["problem"]["outcome"], "failed");
    assert!(problems(&mut client).is_null());
    assert_eq!(count(&lamp, "on"), 1);
}

#[test]
fn the_tool_is_defined_in_1300_bytes() {
    let tools = Product::new(&[]).serve().tools();
    let bytes = tools.iter().find(|tool| tool["name"] == TOOL).unwrap().to_string().len();
    assert!(bytes <= 1300, "{bytes} bytes");
}
