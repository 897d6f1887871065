//! `ble` through the local socket. Each gateway simulates a house of its own, so a value shows whose radio was used.

use std::{fs, process::Command};

use crate::support::*;

const LIGHT: &str = "ble-c2de00000007";
const LEVEL: &str = "de300002-8f4c-4b6e-a1d7-52c9e03b7a10";

fn simulated(config: &str) -> Product {
    Product::new(&[]).env("BMAHS_BLE", "sim").config(config)
}

/// Runs a command in the home folder, which is not the gateway's working folder, and checks that it joined.
#[track_caller]
fn ble(product: &Product, line: &str) -> Value {
    let args: Vec<_> = ["ble", "--json"].into_iter().chain(line.split_whitespace()).collect();
    let output = product.command(&args).current_dir(product.home()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn write(hex: &str) -> String {
    format!("write --device {LIGHT} --characteristic {LEVEL} --hex {hex} --allow-write --confirm-device {LIGHT}")
}

fn level(product: &Product) -> Value {
    ble(product, &format!("read --device {LIGHT} --characteristic {LEVEL}"))["data"]["hex"].take()
}

#[test]
fn promise_7_a_commands_grant_uses_the_gateways_radio_and_is_nobody_elses() {
    let product = simulated("");
    let served = product.http(&[]);
    assert_eq!(ble(&product, &write("07"))["ok"], true);
    assert_eq!(level(&product), "07");

    let args = json!({ "peripheral": LIGHT, "characteristic": LEVEL, "hex": "08" });
    product.serve().fails("denied", "ble__write", args.clone());
    assert_eq!(served.anonymous().call("ble__write", args)["code"], "denied");
    // Only a command has the tool by which commands are carried out.
    let as_command = json!({ "name": "bmahs/command", "arguments": { "request": "devices", "types": "*" } });
    assert_eq!(product.serve().request("tools/call", as_command)["error"]["code"], -32602);
    assert_eq!(level(&product), "07");
}

#[test]
fn promise_7_a_commands_grant_lifts_no_ban() {
    for ban in ["allow_writes = false", "allow_raw_writes = false", "allow_writes = ['2a19']"] {
        let product = simulated(&format!("[ble.peripherals.{LIGHT}]\n{ban}"));
        let _served = product.http(&[]);
        assert_eq!(ble(&product, &write("07"))["reason"], "guard_denied", "{ban}");
    }
}

#[test]
fn files_are_where_the_command_was_run() {
    let product = simulated("");
    let _served = product.http(&[]);
    let captured = ble(&product, &format!("capture --device {LIGHT} --observe-duration 0 --output light.blea.jsonl"));
    assert!(captured["ok"] == true && product.home().join("light.blea.jsonl").is_file(), "{captured}");
    assert_eq!(ble(&product, "profile new --capture light.blea.jsonl")["ok"], true);

    let workflow = format!(
        "name: Dim\ndevice: {LIGHT}\npolicy: {{ allow_write: true, confirm_device: {LIGHT} }}\nsteps:\n\
         - {{ id: look, action: advertisement }}\n\
         - {{ id: dim, action: write, characteristic: {LEVEL}, value: {{ hex: '09' }}, dangerous: true, requires: [look] }}"
    );
    fs::write(product.home().join("dim.yaml"), workflow).unwrap();
    assert_eq!(ble(&product, "run dim.yaml --allow-write")["ok"], true);
    assert_eq!(level(&product), "09");
}

#[test]
fn a_pipe_is_read_once_and_by_the_command() {
    let product = simulated("");
    let served = product.http(&[]);
    let workflow = format!("name: Look\ndevice: {LIGHT}\nsteps:\n- {{ id: look, action: inspect }}");
    fs::write(product.home().join("look.yaml"), workflow).unwrap();
    ble(&product, &format!("capture --device {LIGHT} --observe-duration 0 --output light.blea.jsonl"));
    let ours = product.command(&[]);
    for script in [
        r#"mkfifo pipe; cat look.yaml >pipe & "$0" ble run pipe"#,
        r#"cat look.yaml | "$0" ble run /dev/stdin"#,
        r#"ln -s /dev/stdin in.yaml; "$0" ble run in.yaml <look.yaml"#,
        r#"cat look.yaml | "$0" ble run in.yaml"#,
        r#"cat light.blea.jsonl >pipe & "$0" ble profile new --capture pipe"#,
        r#""$0" ble profile new --capture in.yaml <light.blea.jsonl"#,
    ] {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(ours.get_program()).current_dir(product.home());
        shell.env_clear().env("PATH", "/usr/bin:/bin");
        let output = shell.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
        let has_joined = !String::from_utf8_lossy(&output.stderr).contains("gateway of its own");
        assert!(output.status.success() && has_joined, "{script}: {output:?}");
    }
    assert!(served.stop("TERM").success());
}

#[test]
fn a_command_has_the_profiles_as_they_are_now() {
    let product = simulated("[ble]\nallow_writes = ['all']");
    let profile = |operation: &str| {
        let head = "kind: ble-protocol\nname: Lamp\nmatch: [{ name: Night* }]\noperations:";
        format!("---\n{head}\n- name: dim\n  description: Dims.\n  {operation}\n---\n")
    };
    let writing = |hex: &str| profile(&format!("steps: [{{ write: {LEVEL}, value: '{hex}' }}]"));
    let _served = product.http(&[]);
    let draft = profile(&format!("read_only: true\n  script: return {{ level = hex(read('{LEVEL}')) }}"));
    fs::write(product.home().join("draft.md"), draft).unwrap();
    assert_eq!(ble(&product, "profile save draft.md")["ok"], true);
    assert_eq!(product.run(&["ctl", LIGHT, "dim"]).code, 1);
    let installed = ble(&product, "profile install Lamp");
    let file = installed["file"].as_str().unwrap();
    assert_eq!(product.run(&["ctl", LIGHT, "dim"]).json()["ok"], true);

    for hex in ["0a", "14", "1e"] {
        fs::write(file, writing(hex)).unwrap();
        assert_eq!(product.run(&["ctl", LIGHT, "dim"]).json()["ok"], true);
        assert_eq!(level(&product), hex);
    }
    fs::write(file, writing("28").replace("steps", "stepz")).unwrap();
    let refused = product.run(&["ctl", LIGHT, "dim"]);
    assert!(refused.code == 1 && refused.stderr.contains("stepz"), "{}", refused.stderr);
}

#[test]
fn a_subscription_from_before_a_restart_is_no_other() {
    let product = simulated("");
    let served = product.http(&[]);
    let mut client = product.serve();
    let args = json!({ "peripheral": LIGHT, "characteristic": LEVEL, "background": true });
    let old = client.ok("ble__subscribe", args.clone())["subscription"].take();
    served.stop("TERM");
    let _served = product.http(&[]);
    let new = client.ok("ble__subscribe", args)["subscription"].take();
    client.ok("ble__notifications", json!({ "subscription": new, "cursor": 0 }));
    let refusal = client.call("ble__notifications", json!({ "subscription": old, "cursor": 0 }));
    assert!(refusal["error"].as_str().unwrap().contains("no subscription"), "{refusal}");
}

#[test]
fn one_commands_end_leaves_anothers_subscription_alone() {
    let product = simulated("");
    let _served = product.http(&[]);
    let args = ["ble", "subscribe", "--device", "Heart rate strap", "--characteristic", "2a37", "--jsonl"];
    let mut listener = Client::spawn(product.command(&[&args[..], &["--duration", "60", "--count", "4"]].concat()));
    listener.receive(|line| line["type"] == "notification");
    level(&product);
    let result = listener.receive(|line| line["type"] == "result");
    assert_eq!((&result["ok"], &result["notification_count"]), (&json!(true), &json!(4)), "{result}");
}

#[test]
fn a_client_of_bluetooth_alone_never_gets_the_gateways_devices() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = product.http(&[]);
    served.anonymous().seeing(1);
    let mut client = Client::spawn(product.command(&["ble", "mcp"]));
    client.initialize("2025-11-25", json!({}));
    client.fails("bad-arg", "bmahs_call", json!({ "device": "lamp", "action": "on" }));
    client.await_log("gateway of its own", 1);
}
