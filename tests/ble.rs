//! The real binary with the simulated radio.
#![cfg(feature = "ble")]

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

const THERMOMETER: &str = "ble-c2de00000001";
const CURTAIN: &str = "ble-c2de00000005";
const NIGHT_LIGHT: &str = "ble-c2de00000007";
const MOVE: [&str; 5] = ["ctl", CURTAIN, "move", "--arg", "position=30"];
const DIMMER: &str = "---
kind: ble-protocol
name: Dimmer
match: [{ name: night* }]
operations:
  - name: dim
    description: Sets the brightness.
    args: [{ name: level, type: u8, max: 100, description: How bright. }]
    steps:
      - { write: de300002-8f4c-4b6e-a1d7-52c9e03b7a10, value: '{level}' }
      - { read: de300002-8f4c-4b6e-a1d7-52c9e03b7a10, fields: [{ name: now, type: u8 }] }
---
";

type Variables<'a> = &'a [(&'a str, &'a str)];

/// A user with nothing configured or stored yet.
struct User(TempDir);

/// A process that is ended with the test.
struct Running(Child, Lines<BufReader<ChildStdout>>);

impl User {
    fn new() -> Self {
        let user = Self(tempfile::tempdir().unwrap());
        user.write("config.toml", "");
        user
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn command(&self, args: &[&str], variables: Variables) -> Command {
        let (mut command, home) = (Command::new(env!("CARGO_BIN_EXE_bmahs-mcp")), self.0.path());
        std::env::vars()
            .filter(|(name, _)| name.starts_with("BMAHS_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.args(args).current_dir(home).envs([("HOME", home), ("XDG_CONFIG_HOME", home)]);
        command.envs([("BMAHS_DISCOVERY", "off"), ("BMAHS_BLE", "sim"), ("BMAHS_CONFIG", "config.toml")]);
        command.env("BMAHS_STATE_DIR", "state").envs(variables.iter().copied());
        command
    }

    fn run(&self, args: &[&str], variables: Variables) -> Output {
        self.command(args, variables).output().unwrap()
    }

    fn json(&self, args: &[&str], variables: Variables) -> Value {
        let output = self.run(args, variables);
        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(output.status.success(), result["ok"] == true, "{result}");
        result
    }

    fn complaint(&self, args: &[&str], variables: Variables) -> String {
        let output = self.run(args, variables);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn start(&self, args: &[&str], variables: Variables) -> Running {
        let mut child = self.command(args, variables).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Running(child, lines)
    }
}

impl Running {
    fn line(&mut self) -> String {
        self.1.next().expect("a line").unwrap()
    }

    fn send(&mut self, message: Value) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        let mut messages = std::iter::repeat_with(|| serde_json::from_str::<Value>(&self.line()).unwrap());
        messages.find(|message| message["id"] == 1).unwrap()["result"].take()
    }

    fn initialized(mut self) -> Self {
        let client = json!({"name": "test", "version": "1"});
        self.request("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}));
        self.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        self
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let result = self.request("tools/call", json!({"name": tool, "arguments": arguments}));
        serde_json::from_str(result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{tool}: {result}")))
            .unwrap()
    }

    fn tools(&mut self) -> Vec<String> {
        let listed = self.request("tools/list", json!({}));
        listed["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn the_demo_reads_sensors_by_name_and_stores_nothing() {
    let user = User::new();
    let read = |name| user.json(&["--demo", "ctl", name, "read"], &[("BMAHS_BLE", "")])["readings"].take();
    let temperature = &read("bedroom THERMOMETER")["temperature"];
    assert_eq!((&temperature["value"], &temperature["unit"]), (&json!(21.5), &json!("°C")));
    assert_eq!(read("Balcony weather station")["humidity"]["value"], 68.5);
    assert!(!user.0.path().join("state").exists());
}

#[test]
fn a_model_reads_scans_adds_and_cannot_grant_itself_a_write() {
    let user = User::new();
    let mut server = user.start(&["serve"], &[]).initialized();
    assert_eq!(server.call(&format!("{THERMOMETER}__read"), json!({}))["readings"]["battery"]["value"], 93);
    let scan = server.call("ble__scan", json!({"seconds": 0, "name_contains": "night"}));
    assert_eq!(server.call("ble__add", json!({"peripheral": scan["peripherals"][0]["address"]}))["id"], NIGHT_LIGHT);
    assert_eq!(server.call(&format!("{NIGHT_LIGHT}__read"), json!({}))["readings"]["brightness"]["value"], 40);

    let tools = server.tools();
    let write = format!("{NIGHT_LIGHT}__write_brightness");
    assert!(tools.contains(&write) && tools.contains(&"ble__scan".into()), "{tools:?}");
    assert_eq!(server.call(&write, json!({"value": 1}))["code"], "denied");
    assert_eq!(server.call(&write, json!({"value": 1, "allow_write": true}))["code"], "bad-arg");
    for (device, action, args) in [(CURTAIN, "stop", json!({})), ("ble", "forget", json!({"peripheral": CURTAIN}))] {
        assert_eq!(
            server.call("bmahs_read", json!({"device": device, "action": action, "args": args}))["code"],
            "bad-arg"
        );
    }
}

#[test]
fn without_a_radio_the_adapter_says_why_and_has_no_tools() {
    let user = User::new();
    let mut server = user.start(&["serve"], &[("BMAHS_BLE", "off")]).initialized();
    assert!(server.call("ble__scan", json!({}))["error"].as_str().unwrap().contains("turned off"));
    assert!(server.tools().iter().all(|tool| tool.starts_with("bmahs_")));
}

#[test]
fn a_write_needs_a_grant_and_the_peripherals_own_setting_is_the_last_word() {
    let user = User::new();
    let code = |granted| user.json(&MOVE, &[("BMAHS_BLE_ALLOW_WRITES", granted)])["code"].take();
    assert_eq!([code(""), code(THERMOMETER)], ["denied", "denied"]);
    assert_eq!([code("ALL"), code("ble-c2de00000001, C2:DE:00:00:00:05")], [Value::Null, Value::Null]);

    let own =
        |setting: &str| user.write("config.toml", &format!("[ble.peripherals.{CURTAIN}]\nallow_writes = {setting}"));
    for narrow in ["false", "['2a19']"] {
        own(narrow);
        assert_eq!(code("all"), "denied");
    }
    for wide in ["true", "['CBA20002-224D-11E6-9FB8-0002A5D5C51B']"] {
        own(wide);
        assert_eq!(code(""), Value::Null);
    }
}

#[test]
fn adding_and_forgetting_last_from_one_command_to_the_next() {
    let user = User::new();
    assert!(String::from_utf8_lossy(&user.run(&["ble", "scan", "--timeout", "0"], &[]).stdout).contains("Night light"));
    assert_eq!(user.json(&["ctl", NIGHT_LIGHT, "read"], &[])["ok"], false);
    assert!(user.run(&["ble", "add", "c2:de:00:00:00:07", "--name", "Nursery"], &[]).status.success());
    assert_eq!(user.json(&["ctl", "Nursery", "read"], &[])["readings"]["brightness"]["unit"], "%");

    for device in ["Nursery", THERMOMETER] {
        assert_eq!(user.json(&["ble", "forget", device, "--json"], &[])["ok"], true);
        assert_eq!(user.json(&["ctl", device, "read"], &[])["code"], "bad-arg");
    }
    assert!(user.complaint(&["ble", "forget", "Nursery"], &[]).contains("No Bluetooth device"));
}

#[test]
fn a_profile_makes_a_typed_device_and_a_mistake_in_it_stops_start_up() {
    let user = User::new();
    let variables = [("BMAHS_BLE_PROFILES", "dimmer.md"), ("BMAHS_BLE_ALLOW_WRITES", NIGHT_LIGHT)];
    let dim = ["ctl", "Night light", "dim", "--arg", "level=7"];
    user.write("dimmer.md", DIMMER);
    assert_eq!(user.json(&dim, &variables)["now"], 7);
    user.write("dimmer.md", &DIMMER.replace("max:", "maximum:"));
    let complaint = user.complaint(&dim, &variables);
    assert!(complaint.contains("dimmer.md:8: ") && complaint.contains("maximum"), "{complaint}");
}

#[test]
fn a_bad_setting_is_named_and_a_key_is_never_shown() {
    let user = User::new();
    let scan = ["ble", "scan", "--timeout", "0"];
    for (name, value) in
        [("BMAHS_BLE", "maybe"), ("BMAHS_BLE_ALLOW_WRITES", "Study curtain"), ("BMAHS_BLE_ADAPTER", "hci0")]
    {
        assert!(user.complaint(&scan, &[(name, value)]).contains(&format!("{name}: ")));
    }
    let mistakes = [
        ("key = '5ec2e75ec2e7'", "line 2: a key is 32 hex digits"),
        ("kye = '5ec2e75ec2e7'", "line 2: unknown field `kye`"),
        ("read_every = 0.01", "1 second or more"),
        ("profile = 'Kettle'", "\"Kettle\", and there is none"),
        ("[ble.peripherals.'C2:DE:00:00:00:01']", "given twice"),
    ];
    for (line, expected) in mistakes {
        user.write("config.toml", &format!("[ble.peripherals.{THERMOMETER}]\n{line}"));
        let complaint = user.complaint(&scan, &[]);
        assert!(complaint.contains(expected) && !complaint.contains("5ec2e7"), "{complaint}");
    }
}

#[test]
fn decode_answers_each_line() {
    let user = User::new();
    let mut decoder = user.start(&["ble", "decode"], &[]);
    decoder.send(json!({"characteristic": "2a6e", "value": "6608"}));
    decoder.send(json!({"characteristic": "2a6e", "value": "66"}));
    let [good, bad] = [(); 2].map(|()| serde_json::from_str::<Value>(&decoder.line()).unwrap());
    assert_eq!(good["readings"]["temperature"], json!({"value": 21.5, "unit": "°C"}));
    assert!(bad["error"].is_string());
}

#[test]
fn a_bridged_peripheral_is_read_only_unless_the_flag_the_grant_and_the_policy_agree() {
    let user = User::new();
    let granted = ("BMAHS_BLE_ALLOW_WRITES", "all");
    let through = |flags: &[&str], variables: Variables| {
        let mut bridge = user.start(&[&["bridge", "Study curtain", "--via", "Attic_Pi"], flags].concat(), variables);
        let published = bridge.line();
        let (id, address) = published.split_once(' ').unwrap();
        assert_eq!(id, format!("{CURTAIN}-via-attic-pi"));
        let far = [("BMAHS_BLE", "off"), ("BMAHS_STATIC_DEVICES", address)];
        assert_eq!(user.json(&["ctl", id, "read"], &far)["readings"]["battery"]["value"], 80);
        user.json(&["ctl", id, "move", "--arg", "position=30"], &far)
    };
    let lacks_it = |result: Value| result["error"].as_str().unwrap().contains("no action");
    assert!(lacks_it(through(&[], &[granted])));
    assert!(lacks_it(through(&["--allow-control"], &[granted, ("BMAHS_TOOL_DENY", "*__move")])));
    assert_eq!(through(&["--allow-control"], &[])["code"], "denied");
    assert_eq!(through(&["--allow-control"], &[granted])["confirmed"], true);
}

#[test]
fn bridge_publishes_neither_the_adapter_nor_a_lan_device_nor_one_peripheral_twice() {
    let user = User::new();
    assert!(user.complaint(&["bridge", "ble"], &[]).contains("not a Bluetooth peripheral"));
    assert!(user.complaint(&["--demo", "bridge", "demo-light"], &[]).contains("not a Bluetooth peripheral"));
    assert!(user.complaint(&["bridge", CURTAIN, "Study curtain"], &[]).contains("named twice"));
}
