//! The local socket: `serve` and the commands go through a gateway that runs with the same state folder.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use super::{controls, last_agent, lock};
use crate::support::*;

const LIST_CHANGED: &str = "notifications/tools/list_changed";
const OWN_GATEWAY: &str = "gateway of its own";

/// Starts a gateway that admits nobody over HTTP, and waits until it knows this many devices.
fn start(product: &Product, devices: u64) -> Served {
    let served = product.http(&["--token", "sesame"]);
    served.bearer("sesame").seeing(devices);
    served
}

fn serve(product: &Product, is_modern: bool, capabilities: Value) -> Client {
    let mut client = Client::spawn(product.command(&["serve"]));
    if is_modern {
        client = client.modern(capabilities);
    } else {
        client.initialize("2025-11-25", capabilities);
    }
    client.await_devices(1);
    client
}

/// Returns true if a new `ctl` uses the connection that a gateway has, and opens none of its own.
fn is_joined(product: &Product, lamp: &Mock) -> bool {
    let (before, _) = lamp.connections();
    assert_eq!(product.run(&["ctl", "lamp", "on"]).code, 0);
    lamp.connections().0 == before
}

fn post_to_console(served: &Served, key: &str, route: &str, body: Value) -> Value {
    let path = format!("/console/{route}");
    served.bearer(key).send("POST", &path, "application/json", &body.to_string()).message().unwrap()
}

#[test]
fn commands_print_what_they_print_alone_and_open_no_connection() {
    let lock = lock();
    let flat = Mock::new("flat").flat().operation("say", json!([{ "name": "text", "type": "string" }]));
    let flat = flat.on("status", |_, wire| wire.ok(json!({ "log": "x".repeat(200_000) })));
    let product = Product::new(&[&lock, &flat]);
    let commands = [
        &["ctl", "The lock", "set", "--arg", "level=7", "--ttl", "20"][..],
        &["ctl", "lock", "set", "--arg", "level=700"],
        &["ctl", "lock", "sett"],
        &["ctl", "lock", "release"],
        &["ctl", "lock"],
        &["ctl", "flat", "say", "--arg", "text=007"],
        &["ctl", "flat", "status"],
        &["ctl", "lok", "on"],
        &["ctl", "lok"],
        &["discover", "--want", "fan"],
    ];
    let run_all = || {
        let outputs = commands.map(|args| product.run(args)).map(|ran| (ran.code, ran.stdout, ran.stderr));
        let audit = product.run(&["audit", "--json", "--limit", "1000"]).stdout;
        let records = audit.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let deeds: Vec<_> = records.map(|it| json!([it["owner"], it["device"], it["action"], it["args"]])).collect();
        (outputs, deeds)
    };
    let (alone, deeds) = run_all();
    assert!(deeds.iter().any(|deed| deed[0] == "bmahs-mcp-cli"));

    let _served = start(&product, 2);
    let (joined, all_deeds) = run_all();
    assert!(joined == alone, "{joined:.300?}\n{alone:.300?}");
    assert_eq!(all_deeds[deeds.len()..], deeds);
    assert!(!lock.had_two_connections() && !lock.is_held());
    let occupies = lock.seen().into_iter().filter(|seen| seen.action == "occupy");
    assert_eq!(occupies.map(|seen| seen.params["ttl"].clone()).collect::<Vec<_>>(), [20, 20]);
    assert_eq!(product.run(&["discover", "--json"]).json()["count"], 2);
}

#[test]
fn a_kept_lease_has_the_devices_token_and_outlasts_the_gateway() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = start(&product, 1);
    assert_eq!(product.run(&["ctl", "lock", "on", "--no-release"]).json()["token"], lock.tokens()[0]);
    let token = format!("token={}", lock.tokens()[0]);
    assert_eq!(product.run(&["ctl", "lock", "off", "--arg", &token]).code, 0);
    served.stop("TERM");
    assert!(lock.is_held());
    assert_eq!(product.run(&["ctl", "lock", "release", "--arg", &token]).code, 0);
    assert!(!lock.is_held());
}

#[test]
fn a_commands_timeout_holds_for_its_call_and_for_its_occupy() {
    let lamp = Mock::new("lamp").on("on", |_, _| {});
    let lock = lock().on("occupy", |_, _| {});
    let product = Product::new(&[&lamp, &lock]).config("call_timeout = 3600");
    let _served = start(&product, 2);
    assert_eq!(product.run(&["ctl", "lamp", "on", "--timeout", "1"]).json()["code"], "outcome-unknown");
    assert_eq!(product.run(&["ctl", "lock", "on", "--timeout", "1"]).json()["reason"], "unreachable");
}

#[test]
fn promise_5_a_killed_client_loses_its_lease_and_its_waiting_call() {
    for is_modern in [false, true] {
        let lock = lock();
        let product = Product::new(&[&lock]);
        let _served = start(&product, 1);
        let mut holder = serve(&product, is_modern, json!({}));
        holder.ok("lock__on", json!({}));
        let holders_agent = last_agent(&lock);

        let mut waiter = serve(&product, is_modern, json!({}));
        waiter.fails("occupied", "lock__off", json!({}));
        let asked = lock.seen().len();
        let mut command = product.command(&["ctl", "lock", "off", "--wait", "600"]).spawn().unwrap();
        eventually("the command asks for the lock", || lock.seen().len() > asked);
        command.kill().unwrap();
        command.wait().unwrap();
        assert!(lock.is_held() && last_agent(&lock) != holders_agent);
        // This is checked now, since a release that meets another's `occupy` opens a second connection on purpose.
        assert!(!lock.had_two_connections());

        // Idleness would end the lease only after two minutes, which is longer than any test waits.
        signal(holder.process(), "KILL");
        waiter.ok("bmahs_occupy", json!({ "device": "lock", "wait": 30 }));
        waiter.ok("lock__set", json!({ "level": 1 }));
        waiter.close_input();
        assert!(waiter.exit().0.success() && !lock.is_held());
        assert!(!controls(&lock).contains(&"off".to_owned()));
    }
}

#[test]
fn an_interrupted_command_says_that_nothing_was_sent() {
    let lock = lock();
    lock.set_holder(Some("another"));
    let product = Product::new(&[&lock]);
    let _served = start(&product, 1);
    let command = product.command(&["ctl", "lock", "on", "--wait", "600"]).stdout(Stdio::piped()).spawn().unwrap();
    lock.await_action("occupy");
    signal(command.id(), "INT");
    let output = command.wait_with_output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &result["reason"]), (Some(130), &json!("cancelled")));
}

#[test]
fn promise_2_a_client_outlives_a_restart_and_never_sends_a_call_again() {
    for is_modern in [false, true] {
        let lamp = Mock::new("lamp").on("on", |_, _| {}).on("off", |_, _| {});
        let product = Product::new(&[&lamp]);
        let served = start(&product, 1);
        let mut client = serve(&product, is_modern, json!({}));
        if is_modern {
            client.send("subscriptions/listen", json!({ "notifications": { "toolsListChanged": true } }));
            client.notification("notifications/subscriptions/acknowledged");
        }
        let call = client.begin("lamp__on", json!({}));
        lamp.await_action("on");
        let command = product.command(&["ctl", "lamp", "off"]).stdout(Stdio::piped()).spawn().unwrap();
        lamp.await_action("off");
        drop(served);
        assert_eq!(client.finish(call)["code"], "outcome-unknown");
        let printed: Value = serde_json::from_slice(&command.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!([&printed["code"], &printed["device"], &printed["action"]], ["outcome-unknown", "lamp", "off"]);

        client.inbox.clear();
        let _served = start(&product, 1);
        client.notification(LIST_CHANGED);
        client.ok("lamp__set", json!({ "level": 5 }));
        assert_eq!(controls(&lamp), ["on", "off", "set"]);
        client.close_input();
        assert!(!client.exit().1.contains(OWN_GATEWAY));
    }
}

#[test]
fn promise_7_a_client_whose_gateway_stays_away_runs_its_own_with_the_newest_denials() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = start(&product, 1);
    let mut client = serve(&product, false, json!({}));
    served.stop("TERM");
    product.rewrite_config("tool_deny = ['off']");
    eventually("it has a gateway", || client.call("bmahs_devices", json!({}))["total"] == 1);
    assert_eq!(client.call("bmahs_call", json!({ "device": "lock", "action": "off" }))["reason"], "policy");
    client.ok("lock__on", json!({}));
    client.close_input();
    assert!(client.exit().1.contains(OWN_GATEWAY));
    assert_eq!(controls(&lock), ["occupy", "on", "release"]);
    assert!(product.run(&["audit"]).stdout.contains("release"));
}

#[test]
fn promise_7_a_client_keeps_its_last_good_settings_when_the_file_is_lost() {
    for (text, is_restarted) in [(Some(""), true), (None, false), (Some("tool_deny = ["), false)] {
        let lamp = Mock::new("lamp");
        let product = Product::new(&[&lamp]).config("tool_deny = ['on']");
        let served = start(&product, 1);
        let mut client = serve(&product, false, json!({}));
        product.rewrite_config("tool_deny = ['on', 'off']");
        client.await_log("reloaded the policy", 1);
        match text {
            Some(text) => product.rewrite_config(text),
            None => fs::remove_file(product.home().join("config.toml")).unwrap(),
        }
        served.stop("TERM");
        let _restarted = is_restarted.then(|| start(&product, 1));
        eventually("it has a gateway", || client.call("bmahs_devices", json!({}))["total"] == 1);
        for action in ["on", "off"] {
            let refusal = client.call("bmahs_call", json!({ "device": "lamp", "action": action }));
            assert_eq!(refusal["reason"], "policy", "{text:?}");
        }
        client.ok("lamp__set", json!({ "level": 1 }));
        assert_eq!(controls(&lamp), ["set"]);
    }
}

#[test]
fn a_typed_token_is_a_secret_only_if_the_device_gave_it() {
    let echo = |seen: &Seen, wire: &Wire| wire.ok(json!({ "token": seen.params["token"] }));
    let lamp = Mock::new("lamp").on("off", echo);
    let lock = lock();
    let product = Product::new(&[&lamp, &lock]);
    let real = product.run(&["ctl", "lock", "on", "--no-release"]).json()["token"].as_str().unwrap().to_owned();
    let text = format!("living-room-door is open, {real}");
    let say = move |_: &Seen, wire: &Wire| wire.ok(json!({ "text": text }));
    let _lamp = lamp.on("set", say.clone());
    let _lock = lock.on("status", say);
    let _served = start(&product, 2);
    for word in ["open", "lamp", "living-room-door"] {
        let token = format!("token={word}");
        for [device, action] in [["lamp", "on"], ["lamp", "off"], ["lock", "release"], ["lock", "status"]] {
            product.run(&["ctl", device, action, "--arg", &token]);
        }
    }
    assert_eq!(product.run(&["ctl", "lock", "off", "--arg", &format!("token={real}")]).code, 0);

    let mut client = product.serve();
    assert_eq!(client.ok("lamp__set", json!({ "level": 1 }))["text"], format!("living-room-door is open, {real}"));
    assert_eq!(client.ok("lock__status", json!({}))["text"], "living-room-door is open, [hidden]");
    assert_eq!(client.device("lamp")["id"], "lamp");
}

#[test]
fn promise_5_one_command_never_takes_the_lease_of_another() {
    // This device gives a new token to whoever has its holder's agent id.
    let lock = lock().on("on", |_, _| {});
    let product = Product::new(&[&lock]);
    let _served = start(&product, 1);
    let mut first = product.command(&["ctl", "lock", "on"]).stdout(Stdio::null()).spawn().unwrap();
    lock.await_action("on");
    assert_eq!(product.run(&["ctl", "lock", "off"]).json()["code"], "occupied");
    assert_eq!(controls(&lock), ["occupy", "on"]);

    let mut second = product.command(&["ctl", "lock", "off", "--wait", "30"]).stdout(Stdio::null()).spawn().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(second.wait().unwrap().success());
    assert_eq!(controls(&lock), ["occupy", "on", "release", "occupy", "off", "release"]);
}

#[test]
fn a_gateway_that_dies_leaves_no_question_open_and_only_an_answered_call_in_doubt() {
    for is_over_http in [false, true] {
        let lamp = Mock::new("lamp").on("on", |_, _| {});
        let product = Product::new(&[&lamp]).config("approve = ['on', 'off']");
        let served = product.http(&[]);
        let url = served.url();
        let args = if is_over_http { vec!["connect", &url] } else { vec!["serve"] };
        let mut client = Client::spawn(product.command(&args));
        client.initialize("2025-11-25", json!({ "elicitation": {} }));
        client.await_devices(1);
        let is_question = |message: &Value| message["method"] == "elicitation/create";

        let answered = client.begin("bmahs_call", json!({ "device": "lamp", "action": "on" }));
        let question = client.receive(is_question)["id"].take();
        let yes = json!({ "action": "accept", "content": { "approve": true } });
        client.write(&json!({ "jsonrpc": "2.0", "id": question, "result": yes }));
        lamp.await_action("on");
        let unanswered = client.begin("lamp__off", json!({}));
        let question = client.receive(is_question)["id"].take();
        let calls = json!([{ "device": "lamp", "action": "status" }, { "device": "lamp", "action": "off" }]);
        let rule = json!({ "action": "add", "name": "Off", "when": { "in": "1s" }, "calls": calls });
        let of_several = [client.begin("bmahs_batch", json!({ "calls": calls })), client.begin("bmahs_rules", rule)];
        for _ in of_several {
            client.receive(is_question);
        }
        drop(served);

        let summary = |result: Value| json!([result["device"], result["action"], result["code"], result["reason"]]);
        assert_eq!(summary(client.finish(answered)), json!(["lamp", "on", "outcome-unknown", null]));
        assert_eq!(summary(client.finish(unanswered)), json!(["lamp", "off", "gateway", "unreachable"]));
        for call in of_several {
            assert_eq!(client.finish(call)["reason"], "unreachable");
        }
        client.receive(|message| {
            message["method"] == "notifications/cancelled" && message["params"]["requestId"] == question
        });
        assert_eq!(controls(&lamp), ["on"]);
    }
}

#[test]
fn promise_7_a_clients_own_deny_list_holds() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let _served = start(&product, 1);
    let other_file = product.home().join("strict.toml");
    fs::write(&other_file, "[devices.lamp]\ndeny = ['on']").unwrap();
    let by_file = product.run(&["ctl", "lamp", "on", "--config", other_file.to_str().unwrap()]);
    // The gateway has not read this change yet, or has.
    product.rewrite_config("tool_deny = ['off']");
    assert_eq!(product.run(&["ctl", "lamp", "off"]).json()["reason"], "policy");

    let product = product.env("BMAHS_TOOL_DENY", "on");
    let by_variable = product.run(&["ctl", "lamp", "on"]);
    for (ran, difference) in [(by_file, "the config file"), (by_variable, "BMAHS_TOOL_DENY")] {
        assert_eq!(ran.json()["reason"], "policy");
        assert!(ran.stderr.contains(OWN_GATEWAY) && ran.stderr.contains(difference), "{}", ran.stderr);
    }
    let mut client = product.serve();
    assert_eq!(client.call("bmahs_call", json!({ "device": "lamp", "action": "on" }))["reason"], "policy");
    assert!(controls(&lamp).is_empty());
}

#[test]
fn only_settings_that_change_the_gateway_keep_a_client_away() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let _served = start(&product, 1);
    product.rewrite_config("tool_deny = ['off']");
    eventually("the gateway has the same file", || is_joined(&product, &lamp));

    let product = product.env("BMAHS_MAX_TOOLS", "0").env("BMAHS_AGENT_ID", "editor").env("BMAHS_AUDIT", "on");
    let mut clients = [product.serve(), product.serve()];
    for (client, agent) in clients.iter_mut().zip(["editor", "editor-2"]) {
        assert!(client.device_tools().is_empty());
        client.ok("lamp__on", json!({}));
        assert_eq!(last_agent(&lamp), agent);
    }

    let ran = product.env("BMAHS_MAX_LEASE", "500").run(&["ctl", "lamp", "on"]);
    assert!(ran.code == 0 && ran.stderr.contains("other settings (BMAHS_MAX_LEASE)"), "{}", ran.stderr);
}

#[test]
fn another_build_runs_its_own_gateway_and_still_gets_a_link() {
    let product = Product::new(&[]);
    let _served = start(&product, 0);
    let other_build = product.home().join("other-build");
    let script = r#"cp "$0" "$1" && echo >>"$1" && "$1" discover --seconds 1; "$1" console"#;
    let ours = product.command(&[]);
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script]).arg(ours.get_program()).arg(other_build).env_clear().env("PATH", "/usr/bin:/bin");
    let output = shell.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("another build"), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("#code="), "{output:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_build_of_the_same_size_is_told_from_a_copy() {
    let product = Product::new(&[]);
    let _served = start(&product, 0);
    let ours = product.command(&[]);
    // The tenth byte of an ELF file is padding, and stands here for the id of the build that follows it.
    let script = r#"cp "$0" "$1" && "$1" discover --seconds 1 2>&1; echo changed;
        printf x | dd of="$1" bs=1 seek=9 conv=notrunc && "$1" discover --seconds 1 2>&1"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script]).arg(ours.get_program()).arg(product.home().join("copy"));
    shell.env_clear().env("PATH", "/usr/bin:/bin");
    let output = shell.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let (by_copy, by_other) = printed.split_once("changed").unwrap();
    assert!(!by_copy.is_empty() && !by_copy.contains(OWN_GATEWAY) && by_other.contains("another build"), "{output:?}");
}

#[test]
fn a_demo_and_a_real_gateway_never_meet() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let _demo = product.http(&["--demo"]);
    assert_eq!(product.run(&["ctl", "demo-light", "on"]).json()["code"], "bad-arg");
    assert_eq!(product.run(&["console"]).code, 1);
    let _served = start(&product, 1);
    assert_eq!(product.run(&["--demo", "ctl", "lamp", "on"]).json()["code"], "bad-arg");
    assert_eq!(product.demo().call("bmahs_call", json!({ "device": "lamp", "action": "on" }))["code"], "bad-arg");
    assert!(controls(&lamp).is_empty());
}

#[test]
fn the_socket_is_private_and_survives_a_long_path_a_kill_and_a_second_gateway() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let state = product.home().join("long".repeat(50));
    let product = product.env("BMAHS_STATE_DIR", state.to_str().unwrap());
    drop(start(&product, 1));
    assert_eq!(fs::metadata(state.join("gateway.sock")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(product.run(&["ctl", "lamp", "on"]).stderr, "");

    let first = start(&product, 1);
    let second = start(&product, 1);
    let has_socket = |served: &Served| product.run(&["console"]).stdout.contains(&format!(":{}/", served.port));
    assert!(has_socket(&first));
    first.stop("TERM");
    eventually("the second gateway takes the socket", || has_socket(&second));
    eventually("a command goes through it", || is_joined(&product, &lamp));
    second.stop("TERM");
    assert!(!state.join("gateway.sock").exists());
}

#[test]
fn a_state_folder_may_be_new_and_behind_a_link() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let link = product.home().join("link");
    std::os::unix::fs::symlink(product.home(), &link).unwrap();
    let product = product.env("BMAHS_STATE_DIR", link.join("new/state").to_str().unwrap());
    let _served = start(&product, 1);
    assert!(is_joined(&product, &lamp));
}

#[test]
fn a_malformed_request_is_answered() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let _served = start(&product, 1);
    let mut client = serve(&product, false, json!({}));
    for id in [json!(true), json!(null), json!(1.5), json!([1])] {
        client.write(&json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": "lamp__on" } }));
        assert_eq!(client.receive(|message| message.get("error").is_some())["error"]["code"], -32600, "{id}");
    }
    assert!(controls(&lamp).is_empty());
}

#[test]
fn the_console_gets_a_new_link_and_shows_a_clients_lease_and_question() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let without = product.run(&["console"]);
    assert!(without.code == 1 && without.stderr.contains("bmahs-mcp http"), "{}", without.stderr);

    let served = start(&product, 1);
    let link = product.run(&["console"]).stdout;
    let code = link.trim().strip_prefix(&format!("http://127.0.0.1:{}/#code=", served.port)).unwrap();
    let key = post_to_console(&served, code, "sign-in", json!({}))["key"].as_str().unwrap().to_owned();
    let view = || post_to_console(&served, &key, "view", json!({}));

    let mut client = serve(&product, false, json!({}));
    client.ok("lock__on", json!({}));
    assert_eq!(view()["devices"][0]["holder"]["agent_id"], last_agent(&lock));
    let call = client.begin("lock__off", json!({}));
    eventually("the console has the question", || view()["approvals"][0].is_object());
    post_to_console(&served, &key, "answer", json!({ "id": view()["approvals"][0]["id"], "approve": true }));
    assert_eq!(client.finish(call)["ok"], true);
}

#[test]
fn questions_progress_and_cancellation_pass_through() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let _served = start(&product, 1);
    let mut client = serve(&product, false, json!({ "elicitation": {} }));
    let params = json!({ "name": "lock__off", "_meta": { "progressToken": "p" } });
    for is_cancelled in [true, false] {
        let call = client.send("tools/call", params.clone());
        let question = client.receive(|message| message["method"] == "elicitation/create")["id"].take();
        assert_eq!(client.notification("notifications/progress")["progressToken"], "p");
        if is_cancelled {
            client.cancel(call);
            eventually("the call ends", || client.ok("bmahs_audit", json!({})).to_string().contains("cancelled"));
        }
        let yes = json!({ "action": "accept", "content": { "approve": true } });
        client.write(&json!({ "jsonrpc": "2.0", "id": question, "result": yes }));
        if !is_cancelled {
            assert_eq!(client.finish(call)["ok"], true);
        }
    }
    assert_eq!(controls(&lock), ["occupy", "off"]);
}

#[test]
fn a_watch_begins_with_what_is_there_and_outlives_a_restart() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = start(&product, 1);
    assert_eq!(product.run(&["ctl", "lock", "on"]).code, 0);
    let mut watcher = Client::spawn(product.command(&["discover", "--watch", "--json"]));
    assert_eq!(watcher.receive(|_| true)["event"], "arrived");
    served.stop("TERM");
    let _served = start(&product, 1);
    // The changes of holder from before the watch never come.
    assert_eq!(watcher.receive(|_| true)["event"], "missed");
    assert_eq!(watcher.receive(|event| event["event"] == "arrived")["device"], "lock");
    signal(watcher.process(), "INT");
    assert!(watcher.exit().0.success());
}

#[cfg(target_os = "linux")]
#[test]
fn a_call_whose_client_died_while_the_gateway_stood_still_is_never_sent() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = start(&product, 1);
    let mut client = serve(&product, false, json!({}));
    signal(served.process(), "STOP");
    client.begin("lamp__on", json!({}));
    // This waits for the gateway in vain, which also lets the client pass its call on.
    let alone = product.run(&["ctl", "lamp", "set", "--arg", "level=1"]);
    assert!(alone.code == 0 && alone.stderr.contains("does not answer"), "{}", alone.stderr);
    signal(client.process(), "KILL");
    client.exit();
    signal(served.process(), "CONT");
    served.bearer("sesame").ok("lamp__off", json!({}));
    assert_eq!(controls(&lamp), ["set", "off"]);
}
