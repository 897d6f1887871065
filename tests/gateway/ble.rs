//! Bluetooth LE, with the simulated radio.

mod policy;
mod proxies;

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Output, Stdio},
};

use crate::support::*;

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

/// A process that is ended with the test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn simulated() -> Product {
    Product::new(&[]).env("BMAHS_BLE", "sim")
}

fn run(product: &Product, args: &[&str], variables: Variables) -> Output {
    product.command(args).envs(variables.iter().copied()).output().unwrap()
}

fn result(product: &Product, args: &[&str], variables: Variables) -> Value {
    let output = run(product, args, variables);
    let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), result["ok"] == true, "{result}");
    result
}

fn complaint(product: &Product, args: &[&str], variables: Variables) -> String {
    let output = run(product, args, variables);
    assert!(matches!(output.status.code(), Some(1 | 7)), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// The process, and its lines of output.
fn start(product: &Product, args: &[&str], variables: Variables) -> (Running, impl Iterator<Item = String> + use<>) {
    let mut command = product.command(args);
    let mut child =
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    (Running(child), lines)
}

#[test]
fn the_demo_reads_sensors_by_name_and_stores_nothing() {
    let product = simulated();
    let read = |name| result(&product, &["--demo", "ctl", name, "read"], &[("BMAHS_BLE", "")])["readings"].take();
    let temperature = &read("bedroom THERMOMETER")["temperature"];
    assert_eq!((&temperature["value"], &temperature["unit"]), (&json!(21.5), &json!("°C")));
    assert_eq!(read("Balcony weather station")["humidity"]["value"], 68.5);
    assert!(!product.state().exists());
}

#[test]
fn a_model_reads_scans_adds_and_cannot_grant_itself_a_write() {
    let product = simulated();
    let mut server = product.serve();
    assert_eq!(server.call(&format!("{THERMOMETER}__read"), json!({}))["readings"]["battery"]["value"], 93);
    let scan = server.call("ble__scan", json!({"seconds": 0, "name_contains": "night"}));
    assert_eq!(server.call("ble__add", json!({"peripheral": scan["peripherals"][0]["address"]}))["id"], NIGHT_LIGHT);
    assert_eq!(server.call(&format!("{NIGHT_LIGHT}__read"), json!({}))["readings"]["brightness"]["value"], 40);

    let tools = server.device_tools();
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
    let product = simulated();
    let mut server = product.env("BMAHS_BLE", "off").serve();
    assert!(server.call("ble__scan", json!({}))["error"].as_str().unwrap().contains("turned off"));
    assert!(server.device_tools().is_empty());
}

#[test]
fn a_write_needs_a_grant_and_the_peripherals_own_setting_is_the_last_word() {
    let product = simulated();
    let code = |granted| result(&product, &MOVE, &[("BMAHS_BLE_ALLOW_WRITES", granted)])["code"].take();
    assert_eq!([code(""), code(THERMOMETER)], ["denied", "denied"]);
    assert_eq!([code("ALL"), code("ble-c2de00000001, C2:DE:00:00:00:05")], [Value::Null, Value::Null]);

    let own = |setting: &str| product.rewrite_config(&format!("[ble.peripherals.{CURTAIN}]\nallow_writes = {setting}"));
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
    let product = simulated();
    assert!(
        String::from_utf8_lossy(&run(&product, &["ble", "scan", "--timeout", "0"], &[]).stdout).contains("Night light")
    );
    assert_eq!(result(&product, &["ctl", NIGHT_LIGHT, "read"], &[])["ok"], false);
    assert!(run(&product, &["ble", "add", "c2:de:00:00:00:07", "--name", "Nursery"], &[]).status.success());
    assert_eq!(result(&product, &["ctl", "Nursery", "read"], &[])["readings"]["brightness"]["unit"], "%");

    for device in ["Nursery", THERMOMETER] {
        assert_eq!(result(&product, &["ble", "forget", device, "--json"], &[])["ok"], true);
        assert_eq!(result(&product, &["ctl", device, "read"], &[])["code"], "bad-arg");
    }
    assert!(complaint(&product, &["ble", "forget", "Nursery"], &[]).contains("No Bluetooth device"));
}

#[test]
fn a_profile_makes_a_typed_device_and_a_mistake_in_it_stops_start_up() {
    let product = simulated();
    let file = product.home().join("dimmer.md");
    let variables = [("BMAHS_BLE_PROFILES", file.to_str().unwrap()), ("BMAHS_BLE_ALLOW_WRITES", NIGHT_LIGHT)];
    let dim = ["ctl", "Night light", "dim", "--arg", "level=7"];
    std::fs::write(&file, DIMMER).unwrap();
    assert_eq!(result(&product, &dim, &variables)["now"], 7);
    std::fs::write(&file, DIMMER.replace("max:", "maximum:")).unwrap();
    let said = complaint(&product, &dim, &variables);
    assert!(said.contains("dimmer.md:8: ") && said.contains("maximum"), "{said}");
}

#[test]
fn a_bad_setting_is_named_and_a_key_is_never_shown() {
    let product = simulated();
    let scan = ["ble", "scan", "--timeout", "0"];
    for (name, value) in
        [("BMAHS_BLE", "maybe"), ("BMAHS_BLE_ALLOW_WRITES", "Study curtain"), ("BMAHS_BLE_ADAPTER", "hci0")]
    {
        assert!(complaint(&product, &scan, &[(name, value)]).contains(&format!("{name}: ")));
    }
    let mistakes = [
        ("key = '5ec2e75ec2e7'", "line 2: a key is 32 hex digits"),
        ("kye = '5ec2e75ec2e7'", "line 2: unknown field `kye`"),
        ("read_every = 0.01", "1 second or more"),
        ("profile = 'Kettle'", "\"Kettle\", and there is none"),
        ("[ble.peripherals.'C2:DE:00:00:00:01']", "given twice"),
    ];
    for (line, expected) in mistakes {
        product.rewrite_config(&format!("[ble.peripherals.{THERMOMETER}]\n{line}"));
        let said = complaint(&product, &scan, &[]);
        assert!(said.contains(expected) && !said.contains("5ec2e7"), "{said}");
    }
}

#[test]
fn the_demo_can_say_why_the_bedroom_was_cold() {
    let product = simulated().env("TZ", "UTC0");
    let mut client = product.demo();
    let mut history = |device: &str| {
        client.ok("bmahs_read", json!({"device": device, "action": "history", "args": {"since": "30h"}}))
    };
    let (bedroom, door) = (history("Bedroom thermometer"), history("Back door"));
    let coldest = bedroom["readings"]["temperature"]["min"].clone();
    assert!(coldest.as_f64().unwrap() < 16.0 && bedroom["step_s"] == 3600, "{bedroom}");
    let points = |result: &Value, name: &str| result["readings"][name]["points"].as_array().unwrap().clone();
    let when = points(&bedroom, "temperature").into_iter().find(|point| point[1] == coldest).unwrap()[0].clone();
    assert!(when.as_str().unwrap().contains("T03:"), "{when}");
    let at_two = |point: &Value| point[0].as_str().unwrap().contains("T02:00");
    assert!(points(&door, "door").iter().any(|point| at_two(point) && point[2] == 1.0), "{door}");
}

#[test]
fn decode_answers_each_line() {
    let product = simulated();
    let (decoder, mut lines) = start(&product, &["ble", "decode"], &[]);
    let [good, bad] = ["6608", "66"].map(|value| {
        writeln!(decoder.0.stdin.as_ref().unwrap(), "{}", json!({"characteristic": "2a6e", "value": value})).unwrap();
        serde_json::from_str::<Value>(&lines.next().unwrap()).unwrap()
    });
    assert_eq!(good["readings"]["temperature"], json!({"value": 21.5, "unit": "°C"}));
    assert!(bad["error"].is_string());
}

#[test]
fn a_bridged_peripheral_is_read_only_unless_the_flag_the_grant_and_the_policy_agree() {
    let product = simulated();
    let granted = ("BMAHS_BLE_ALLOW_WRITES", "all");
    let through = |flags: &[&str], variables: Variables| {
        let (_bridge, mut lines) =
            start(&product, &[&["bridge", "Study curtain", "--via", "Attic_Pi"], flags].concat(), variables);
        let published = lines.next().unwrap();
        let (id, address) = published.split_once(' ').unwrap();
        assert_eq!(id, format!("{CURTAIN}-via-attic-pi"));
        let far = [("BMAHS_BLE", "off"), ("BMAHS_STATIC_DEVICES", address)];
        assert_eq!(result(&product, &["ctl", id, "read"], &far)["readings"]["battery"]["value"], 80);
        result(&product, &["ctl", id, "move", "--arg", "position=30"], &far)
    };
    let lacks_it = |result: Value| result["error"].as_str().unwrap().contains("no action");
    assert!(lacks_it(through(&[], &[granted])));
    assert!(lacks_it(through(&["--allow-control"], &[granted, ("BMAHS_TOOL_DENY", "*__move")])));
    assert_eq!(through(&["--allow-control"], &[])["code"], "denied");
    assert_eq!(through(&["--allow-control"], &[granted])["confirmed"], true);
}

#[test]
fn bridge_publishes_neither_the_adapter_nor_a_lan_device_nor_one_peripheral_twice() {
    let product = simulated();
    assert!(complaint(&product, &["bridge", "ble"], &[]).contains("not a Bluetooth peripheral"));
    assert!(complaint(&product, &["--demo", "bridge", "demo-light"], &[]).contains("not a Bluetooth peripheral"));
    assert!(complaint(&product, &["bridge", CURTAIN, "Study curtain"], &[]).contains("named twice"));
}

#[test]
fn a_running_gateway_follows_keys_names_and_grants_in_the_file() {
    let product = simulated();
    let mut client = product.serve();
    let (read, stop) = (format!("{THERMOMETER}__read"), format!("{CURTAIN}__stop"));
    client.fails("denied", &stop, json!({}));

    let key = "00112233445566778899aabbccddeeff";
    let table = format!("[ble.peripherals.{THERMOMETER}]\nname = 'Cellar'\nkey = '{key}'");
    product.rewrite_config(&format!("ble.allow_writes = ['{CURTAIN}']\n{table}"));
    eventually("the key refuses plaintext", || client.call(&read, json!({})).to_string().contains("unencrypted"));
    eventually("it has its new name", || client.device(THERMOMETER)["name"] == "Cellar");
    client.ok(&stop, json!({}));

    product.rewrite_config("# none");
    eventually("it has its own name", || client.device(THERMOMETER)["name"] == "Bedroom thermometer");
    client.fails("denied", &stop, json!({}));
    // A key follows the file a moment after a name does.
    eventually("the key is dropped", || !client.call(&read, json!({})).to_string().contains("unencrypted"));
    assert_eq!(client.ok(&read, json!({}))["note"], Value::Null);
}

#[test]
fn only_the_operator_can_undo_the_operators_name() {
    let product = simulated();
    let rename = |name| result(&product, &["ble", "add", THERMOMETER, "--name", name, "--json"], &[]);
    rename("Nursery");
    let mut client = product.serve();
    let attempts = [
        ("add", json!({ "peripheral": THERMOMETER, "name": "Attic" })),
        ("forget", json!({ "peripheral": THERMOMETER })),
    ];
    for (action, args) in attempts {
        let refusal = client.fails("denied", "bmahs_call", json!({ "device": "ble", "action": action, "args": args }));
        assert!(refusal["error"].as_str().unwrap().contains("only the operator"), "{refusal}");
    }
    assert_eq!(rename("Attic")["name"], "Attic");
    assert_eq!(result(&product, &["ble", "forget", THERMOMETER, "--json"], &[])["ok"], true);
}

#[test]
fn a_paused_ble_command_says_so() {
    let product = simulated();
    product.run(&["pause"]);
    let refusal = result(&product, &["ble", "add", NIGHT_LIGHT, "--json"], &[]);
    assert_eq!((&refusal["reason"], &refusal["exit_code"]), (&json!("paused"), &json!(2)), "{refusal}");
}

#[test]
fn a_damaged_store_is_set_aside_and_the_user_is_told() {
    let product = simulated();
    result(&product, &["ble", "add", THERMOMETER, "--name", "Nursery", "--json"], &[]);
    let file = product.state().join("ble-sim.sqlite");
    let bytes = std::fs::read(&file).unwrap();
    std::fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    let ran = product.run(&["ble", "add", THERMOMETER]);
    assert!(ran.code == 0 && ran.stdout.contains("Added Nursery"), "{}", ran.stderr);
    assert!(ran.stderr.contains("ble-sim.sqlite.damaged-"), "{}", ran.stderr);
}

#[test]
fn decode_uses_the_configured_key_and_address_of_a_peripheral_on_macos() {
    const ID: &str = "0A1B2C3D-0000-4000-8000-000000000001";
    let table = format!("[ble.peripherals.{ID}]\nkey = '000102030405060708090a0b0c0d0e0f'\n");
    let decode = |config: &str| {
        let product = Product::new(&[]).config(config);
        let mut command = product.command(&["ble", "decode"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = json!({ "address": ID, "service_data": { "fcd2": "41d73601000000e6a00109" } });
        writeln!(child.stdin.take().unwrap(), "{line}").unwrap();
        serde_json::from_slice::<Value>(&child.wait_with_output().unwrap().stdout).unwrap()
    };
    assert!(decode(&table)["error"].as_str().unwrap().contains("`address`"));
    assert_eq!(decode(&format!("{table}address = '02:11:22:33:44:55'"))["readings"]["battery"]["value"], 80);

    let misplaced = simulated().config(&format!("[ble.peripherals.{THERMOMETER}]\naddress = '02:11:22:33:44:55'"));
    assert!(complaint(&misplaced, &["ble", "scan"], &[]).contains("cannot have another `address`"));
}

// Only on Linux can a test move the folder in which profiles are installed.
#[cfg(target_os = "linux")]
#[test]
fn a_query_is_a_read_only_once_the_operator_has_installed_it() {
    const BOARD: &str = "ble-c2de00000006";
    let text = "---
kind: ble-protocol
name: Asked
match: [{ name: night* }, { name: workbench* }]
operations:
  - name: status
    description: Asks.
    read_only: true
    steps:
      - { write: 6e400002-b5a3-f393-e0a9-e50e24dcca9e, value: '07' }
      - { receive: 6e400003-b5a3-f393-e0a9-e50e24dcca9e, keep: true, fields: [{ name: echo, type: u8 }] }
---
";
    let product = simulated().env("BMAHS_BLE_ALLOW_WRITES", NIGHT_LIGHT);
    let mut client = product.serve();
    client.ok("bmahs_call", json!({ "device": "ble", "action": "profile_save", "args": { "text": text } }));
    let refusal = client.call("bmahs_read", json!({ "device": NIGHT_LIGHT, "action": "status" }));
    assert!(refusal["ok"] == false && refusal["error"].as_str().unwrap().contains("This writes"), "{refusal}");

    assert_eq!(product.run(&["ble", "profile", "install", "Asked"]).code, 0);
    product.run(&["pause"]);
    let mut client = product.serve();
    for action in ["status", "read"] {
        let result = client.ok("bmahs_read", json!({ "device": BOARD, "action": action }));
        assert_eq!(result["readings"]["echo"]["value"], 7, "{result}");
    }
}
