//! Keys, grants and names of Bluetooth peripherals, with the simulated radio.

use std::{
    fs,
    io::Write,
    process::{Command, Output, Stdio},
};

use super::{listed, refusal, set};
use crate::support::*;

const THERMOMETER: &str = "ble-c2de00000001";
const CURTAIN: &str = "ble-c2de00000005";
const KEY: &str = "000102030405060708090a0b0c0d0e0f";

fn simulated() -> Product {
    Product::new(&[]).env("BMAHS_BLE", "sim")
}

fn run_with_input(mut command: Command, input: &[u8]) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

#[cfg(unix)]
#[test]
fn a_refused_write_gives_the_command_that_grants_it_and_that_grants_no_raw_write() {
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("Ann's $HOME; state");
    let product = simulated().env("BMAHS_STATE_DIR", state.to_str().unwrap());
    let mut client = product.serve();
    let stop = json!({ "device": CURTAIN, "action": "stop" });
    let message = client.fails("denied", "bmahs_call", stop.clone())["error"].as_str().unwrap().to_owned();
    let command = message.split('`').nth(1).unwrap();
    client.await_log(command, 1);
    let findings = product.run(&["doctor", "--seconds", "1", "--json"]).stdout;
    assert!(findings.contains(json!(command).to_string().trim_matches('"')), "{findings}");

    // This is the operator's own shell, which knows nothing of the gateway's state folder.
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_bmahs-mcp"));
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).env_clear().env("PATH", program.parent().unwrap()).env("HOME", folder.path());
    let done = shell.env("BMAHS_DISCOVERY", "off").env("BMAHS_BLE", "off").output().unwrap();
    assert!(done.status.success(), "{done:?}");
    eventually("the write is granted", || client.call("bmahs_call", stop.clone())["ok"] == true);

    let raw = json!({ "peripheral": CURTAIN, "characteristic": "cba20002-224d-11e6-9fb8-0002a5d5c51b", "hex": "57" });
    client.fails("denied", "ble__write", raw);
    client.fails("denied", "ble__pair", json!({ "peripheral": CURTAIN }));
    set(&product, &[CURTAIN, "--no-allow-writes"]);
    eventually("the grant is gone", || client.call("bmahs_call", stop.clone())["code"] == "denied");
}

#[test]
fn a_grant_or_a_ban_elsewhere_is_named() {
    let table = r#"[ble.peripherals."C2:DE:00:00:00:05"]"#;
    let product = simulated().config(&format!("{table}\nallow_writes = false"));
    assert!(refusal(&product, &[CURTAIN, "--allow-writes"]).contains("`allow_writes` in"));
    let refused = product.run(&["ctl", CURTAIN, "stop"]).json();
    let advice = format!("removing `allow_writes` in the table `{table}`");
    assert!(refused["error"].as_str().unwrap().contains(&advice), "{refused}");
    product.rewrite_config(table);
    assert_eq!(product.run(&["ctl", CURTAIN, "stop"]).code, 0);

    let product = simulated().env("BMAHS_BLE_ALLOW_WRITES", "all");
    assert!(refusal(&product, &[CURTAIN, "--no-allow-writes"]).contains("allowed by BMAHS_BLE_ALLOW_WRITES"));
}

#[test]
fn promise_6_a_key_is_stored_privately_and_used_but_never_shown() {
    let product = simulated().env("BMAHS_LOG_LEVEL", "trace");
    let set_key = |device: &str, input: &[u8]| {
        let done = run_with_input(product.command(&["device", "set", device, "--key", "--json"]), input);
        let said = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        assert!(!said.contains(&KEY[4..20]), "{said}");
        (done.status.success(), said)
    };
    let refused =
        [(THERMOMETER, KEY, "not encrypted"), (THERMOMETER, &KEY[1..], "32 hex digits"), (THERMOMETER, "\n", "no key")];
    for (device, input, expected) in refused {
        let (is_set, said) = set_key(device, input.as_bytes());
        assert!(!is_set && said.contains(expected), "{said}");
    }
    let (is_set, said) = set_key("02:11:22:33:44:55", &utf16(&format!("{}\r\n", KEY.to_uppercase())));
    assert!(is_set && said.contains("has not been tried"), "{said}");

    let packet = json!({ "address": "02:11:22:33:44:55", "service_data": { "fcd2": "41d73601000000e6a00109" } });
    let decoded = run_with_input(product.command(&["ble", "decode"]), packet.to_string().as_bytes());
    assert_eq!(serde_json::from_slice::<Value>(&decoded.stdout).unwrap()["readings"]["battery"]["value"], 80);
    assert_eq!(
        listed(&product, "ble-021122334455"),
        json!({ "id": "ble-021122334455", "has_key": true, "absent": true })
    );
    let trail = product.run(&["audit", "--json"]).stdout.to_lowercase();
    assert!(trail.contains(r#"{"key":"[hidden]"}"#) && !trail.contains(&KEY[4..20]), "{trail}");
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(fs::metadata(product.state().join("devices.json")).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_name_shows_in_a_scan_and_selects_for_the_workbench() {
    let product = simulated();
    let mut client = product.serve();
    client.ok("bmahs_label", json!({ "device": THERMOMETER, "name": "Nursery" }));
    let scan = client.ok("ble__scan", json!({ "seconds": 0, "name_contains": "nurs" }))["peripherals"][0].take();
    assert_eq!([&scan["name"], &scan["given_name"]], ["Bedroom thermometer", "Nursery"]);
    assert!(product.run(&["ble", "scan", "--timeout", "0"]).stdout.contains("Nursery"));

    // It keeps its labels when a model forgets it, and so cannot come back free of a rule.
    assert_eq!(client.ok("ble__forget", json!({ "peripheral": "nursery" }))["id"], THERMOMETER);
    assert_eq!(client.ok("ble__add", json!({ "peripheral": THERMOMETER }))["name"], "Nursery");
}

#[test]
fn a_forgotten_peripheral_loses_its_settings_and_stays_away() {
    let product = simulated();
    let mut client = product.serve();
    set(&product, &[THERMOMETER, "--name", "Nursery", "--read-every", "10m"]);
    client.fails("denied", "ble__forget", json!({ "peripheral": THERMOMETER }));
    assert_eq!(product.run(&["device", "forget", "Nursery"]).stdout, format!("Forgot {THERMOMETER} (Nursery).\n"));
    eventually("the running gateway drops it", || client.device(THERMOMETER).is_null());
    assert!(listed(&product, THERMOMETER).is_null());

    let without_radio = product.env("BMAHS_BLE", "off").run(&["device", "forget", CURTAIN]);
    assert!(without_radio.code == 1 && without_radio.stderr.contains("not erased"), "{}", without_radio.stderr);
}

#[test]
fn a_name_that_the_first_release_stored_is_taken_over_and_grants_no_more_than_it_did() {
    let product = simulated();
    fs::create_dir(product.state()).unwrap();
    let released = include_bytes!("../../../devices/ble/tests/data/ble-format-1.sqlite");
    fs::write(product.state().join("ble-sim.sqlite"), released).unwrap();
    let mut client = product.serve();
    client.fails("denied", "bmahs_label", json!({ "device": THERMOMETER, "name": "Attic" }));
    assert_eq!(client.ok("bmahs_read", json!({ "device": "Nursery", "action": "read" }))["device"], THERMOMETER);

    let read = |variable| product.command(&["ctl", THERMOMETER, "read"]).env(variable, "Nursery").output().unwrap();
    assert!(!read("BMAHS_TOOL_DENY").status.success() && !read("BMAHS_TOOL_ALLOW").status.success());
    let mut doctor = product.command(&["doctor", "--seconds", "1", "--json"]);
    let findings = String::from_utf8(doctor.env("BMAHS_TOOL_ALLOW", "Nursery").output().unwrap().stdout).unwrap();
    assert!(findings.contains(&format!("`bmahs-mcp device set {THERMOMETER}`")), "{findings}");
    assert!(product.run(&["device", "list"]).stdout.contains("no rule allows by its old name until you set it"));
    set(&product, &[THERMOMETER, "--name", "Nursery"]);
    assert!(read("BMAHS_TOOL_ALLOW").status.success());
    set(&product, &[THERMOMETER, "--no-name"]);
    assert_eq!(listed(&product, THERMOMETER)["name"], "Bedroom thermometer");
}

#[test]
fn the_adapter_is_listed_once_it_has_settings() {
    let product = simulated();
    assert!(listed(&product, "ble").is_null());
    product.serve().ok("bmahs_label", json!({ "device": "ble", "note": "Every model reads this." }));
    assert_eq!(listed(&product, "ble")["by_agent"], json!(["note"]));
}
