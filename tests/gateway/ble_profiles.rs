//! Making, saving and following Bluetooth profiles, with the simulated radio.

use std::fs;

use crate::support::*;

const LIGHT: &str = "ble-c2de00000007";
const DIM: &str = "ble-c2de00000007__dim";
const PEEK: &str = "ble-c2de00000007__peek";
const RAW: &str = "ble.allow_raw_writes = ['all']";
const DIMMER: &str = "---
kind: ble-protocol
name: Dimmer
match: [{ name: night* }]
readings:
  - characteristic: de300002-8f4c-4b6e-a1d7-52c9e03b7a10
    fields: [{ name: level, type: u8 }]
operations:
  - name: dim
    description: Sets the brightness.
    args: [{ name: level, type: u8, default: 7, description: How bright. }]
    steps: [{ write: de300002-8f4c-4b6e-a1d7-52c9e03b7a10, value: '{level}' }]
  - name: peek
    description: Reads the brightness.
    steps: [{ read: de300002-8f4c-4b6e-a1d7-52c9e03b7a10, fields: [{ name: now, type: u8 }] }]
  - name: compute
    description: Runs a script.
    script: return 6 * 7
---
";
/// As ble-mcp-server has them, with keys of its author's own.
const SPEC: &str = "---
kind: ble-protocol
name: \"Echo Protocol\"
version: \"2.1 beta\"
type: Dev Board
revised: 2026-03-01
device_name_contains: \"echo\"
service_uuids:
  - \"0000180a-...\"
---

# Commands

Send PING for a reply.
A ping has no CRC.
Send nothing else.
";

fn simulated() -> Product {
    Product::new(&[]).env("BMAHS_BLE", "sim")
}

fn adapter(action: &str, args: Value) -> Value {
    json!({ "device": "ble", "action": action, "args": args })
}

/// Saves it in the configuration directory, as an editor would.
fn install(product: &Product, text: &str) {
    let (folder, new) = (product.home().join("bmahs-mcp/profiles"), product.home().join("new"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(&new, text).unwrap();
    fs::rename(new, folder.join("mine.md")).unwrap();
}

fn drafted(product: &Product) -> Client {
    let mut client = product.serve();
    assert_eq!(client.ok("ble__profile_save", json!({ "text": DIMMER }))["devices"], json!([LIGHT]));
    client
}

#[test]
fn a_model_makes_an_unknown_peripheral_into_a_typed_device() {
    let product = simulated().env("BMAHS_BLE_ALLOW_RAW_WRITES", LIGHT);
    let mut client = product.serve();
    let heard = client.ok("ble__scan", json!({ "seconds": 0, "name_contains": "night" })).to_string();
    assert!(heard.contains("C2:DE:00:00:00:07") && client.device(LIGHT).is_null(), "{heard}");
    let light = json!({ "peripheral": "C2:DE:00:00:00:07" });
    assert!(client.ok("ble__inspect", light.clone()).to_string().contains("de300002-8f4c"));

    let sketch = client.ok("bmahs_read", adapter("profile_new", light));
    let text = sketch["text"].as_str().unwrap().replace("name: value, type: u8,", "name: value, type: u8, max: 100,");
    let tool = format!("{LIGHT}__set_brightness");
    assert!(!client.device_tools().contains(&tool));
    client.inbox.clear();
    client.ok("ble__profile_save", json!({ "text": text }));
    client.notification("notifications/tools/list_changed");
    let listed = client.tools().into_iter().find(|it| it["name"] == tool).unwrap();
    assert_eq!(listed["inputSchema"]["properties"]["value"]["maximum"], 100);

    client.fails("bad-arg", &tool, json!({ "value": 101 }));
    assert_eq!(client.ok(&tool, json!({ "value": 65 }))["confirmed"], true);
    let brightness = &client.ok(&format!("{LIGHT}__read"), json!({}))["readings"]["brightness"];
    assert_eq!((&brightness["value"], &brightness["unit"]), (&json!(65), &json!("%")));
    drop(client);
    assert!(product.run(&["ctl", LIGHT]).stdout.contains("set_brightness"));
}

#[test]
fn a_saved_draft_is_listed_even_if_the_list_is_full() {
    let lamps = [Mock::new("a"), Mock::new("b")];
    let product = Product::new(&[&lamps[0], &lamps[1]]).env("BMAHS_BLE", "sim").env("BMAHS_MAX_TOOLS", "6");
    let mut client = product.expecting(0).serve();
    let full = ["a__on", "a__off", "a__set", "b__on", "b__off", "b__set"];
    eventually("the lamps fill the list", || client.device_tools() == full);
    let sketch = client.ok("bmahs_read", adapter("profile_new", json!({ "peripheral": "C2:DE:00:00:00:07" })));
    client.ok("ble__profile_save", json!({ "text": sketch["text"] }));
    assert_eq!(client.device_tools()[..2], [format!("{LIGHT}__set_brightness"), format!("{LIGHT}__read")]);
}

#[test]
fn a_draft_writes_only_where_a_raw_write_could() {
    let refusals = [
        ("ble.allow_writes = ['all']\nble.allow_raw_writes = 'none'".to_owned(), "denied"),
        (format!("[ble.peripherals.{LIGHT}]\nallow_raw_writes = ['2a00']"), "denied"),
        (format!("{RAW}\ntool_deny = ['ble__write']"), "gateway"),
        (format!("{RAW}\napprove = ['ble__write']"), "gateway"),
        (format!("{RAW}\ntool_deny = ['{LIGHT}__write_*']"), "gateway"),
        // The draft chose the name, so the operator's list does not vouch for it.
        (format!("{RAW}\nread_only = ['d*']"), "gateway"),
    ];
    for (config, code) in refusals {
        let product = simulated().config(&config);
        let mut client = drafted(&product);
        let refusal = client.call(DIM, json!({}));
        assert_eq!((&refusal["code"], &client.ok(PEEK, json!({}))["now"]), (&json!(code), &json!(40)), "{config}");
    }
}

#[test]
fn a_draft_is_read_only_only_if_its_steps_are_and_reads_nothing_that_is_denied() {
    let product = simulated().config(RAW);
    let mut client = drafted(&product);
    let read = |client: &mut Client, action| {
        client.call("bmahs_read", json!({ "device": LIGHT, "action": action }))["ok"] == true
    };
    assert_eq!(["peek", "dim", "compute"].map(|action| read(&mut client, action)), [true, false, false]);
    assert_eq!(client.call("bmahs_read", adapter("profile_save", json!({ "text": DIMMER })))["ok"], false);
    product.rewrite_config(&format!("tool_deny = ['{LIGHT}__read']"));
    eventually("the denial holds for the draft too", || !read(&mut client, "peek"));
}

#[test]
fn a_draft_s_script_runs_once_the_operator_has_installed_it() {
    let product = simulated().config(&format!("{RAW}\nble.allow_writes = ['all']"));
    let (mut client, compute) = (drafted(&product), format!("{LIGHT}__compute"));
    client.fails("denied", &compute, json!({}));
    if cfg!(target_os = "linux") {
        assert_eq!(product.run(&["ble", "profile", "show", "dimmer"]).stdout, DIMMER);
        assert_eq!(product.run(&["ble", "profile", "install", "dimmer"]).code, 0);
        eventually("the script runs", || client.call(&compute, json!({}))["value"] == 42);
        client.fails("bad-arg", "bmahs_call", adapter("profile_discard", json!({ "name": "Dimmer" })));
    }
}

#[test]
fn a_draft_shadows_nothing_and_its_newest_version_counts() {
    let product = simulated();
    let mut client = drafted(&product);
    let save =
        |client: &mut Client, from, to| client.call("ble__profile_save", json!({ "text": DIMMER.replace(from, to) }));
    assert!(
        save(&mut client, "name: Dimmer", "name: switchbot curtain")["error"].as_str().unwrap().contains("installed")
    );
    assert_eq!(save(&mut client, "type: u8 }]\noper", "type: u9 }]\noper")["line"], 7);
    let devices = save(&mut client, "night*", "'*'")["devices"].to_string();
    assert!(["01", "02", "05", "06"].iter().all(|known| !devices.contains(&format!("000{known}"))), "{devices}");

    assert_eq!(client.ok(&format!("{LIGHT}__read"), json!({}))["readings"]["level"]["value"], 40);
    save(&mut client, "[{ name: level, type: u8 }]", "[{ name: share, type: u8, scale: 0.01 }]");
    let readings = client.ok(&format!("{LIGHT}__read"), json!({}))["readings"].clone();
    assert_eq!((&readings["share"]["value"], &readings["level"]), (&json!(0.4), &Value::Null));
    assert_eq!(fs::read_dir(product.state().join("drafts-sim")).unwrap().count(), 3);

    client.ok("bmahs_call", adapter("profile_discard", json!({ "name": "dimmer" })));
    assert!(client.device(LIGHT).is_null());
}

#[test]
fn a_running_gateway_follows_profile_files_and_outlives_a_mistake() {
    let product = simulated();
    let folder = product.home().join("bmahs-mcp/profiles");
    fs::create_dir_all(&folder).unwrap();
    let product = product.env("BMAHS_BLE_PROFILES", folder.to_str().unwrap());
    let mut client = product.serve();
    let has = |client: &mut Client, tool: &str| client.device_tools().iter().any(|it| it == tool);
    install(&product, DIMMER);
    eventually("its tools come", || has(&mut client, DIM));

    install(&product, &DIMMER.replace("name: dim", "nmae: dim"));
    let listed = client.ok("bmahs_read", adapter("profiles", json!({})));
    assert!(listed["faults"][0].as_str().unwrap().contains("mine.md:9: "), "{listed}");
    assert!(has(&mut client, DIM));

    install(&product, &DIMMER.replace("name: dim", "name: fade"));
    eventually("its tools change", || has(&mut client, &format!("{LIGHT}__fade")) && !has(&mut client, DIM));
    fs::remove_file(folder.join("mine.md")).unwrap();
    eventually("the device goes", || client.device(LIGHT).is_null());
}

#[test]
fn a_spec_loads_unchanged_adds_a_manual_and_can_be_searched() {
    let product = simulated();
    let file = product.home().join("echo.md");
    fs::write(&file, SPEC).unwrap();
    let product = product.env("BMAHS_BLE_PROFILES", file.to_str().unwrap());
    let mut client = product.serve();
    let manual = client.ok("ble-c2de00000006__manual", json!({}))["text"].to_string();
    assert!(manual.contains("Send PING") && manual.contains("`send` adds no line ending"), "{manual}");
    assert_eq!(client.ok("bmahs_read", adapter("profile_read", json!({ "name": "echo protocol" })))["text"], SPEC);

    let found =
        client.ok("bmahs_read", adapter("profile_search", json!({ "query": "crc PING", "name": "Echo Protocol" })));
    let ranks: Vec<_> = found["results"].as_array().unwrap().iter().map(|hit| [&hit["line"], &hit["score"]]).collect();
    assert_eq!(json!(ranks), json!([[15, 2], [14, 1]]));
    assert_eq!(
        found["results"][0]["context"],
        "14: Send PING for a reply.\n15: A ping has no CRC.\n16: Send nothing else."
    );

    let long = format!("{SPEC}{}", "A line of a long manual.\n".repeat(5000));
    fs::write(&file, &long).unwrap();
    assert!(product.run(&["ble", "profile", "show", "Echo Protocol"]).stdout == long);
}

#[test]
fn a_profile_is_sketched_from_a_capture_and_checked_against_it() {
    let product = simulated();
    let [capture, file] =
        ["light.blea.jsonl", "light.md"].map(|name| product.home().join(name).to_str().unwrap().to_owned());
    let captured = product.run(&["ble", "capture", "--device", LIGHT, "--output", &capture, "--observe-duration", "0"]);
    assert_eq!(captured.code, 0, "{}", captured.stderr);
    let sketch = product.run(&["ble", "profile", "new", "--capture", &capture]).stdout;
    assert_eq!(sketch, product.run(&["ble", "profile", "new", "--device", LIGHT]).stdout);

    let check = |text: &str| {
        fs::write(&file, text).unwrap();
        let ran = product.run(&["ble", "profile", "check", &file, "--capture", &capture, "--json"]);
        (ran.code, ran.json())
    };
    let (code, result) = check(&sketch);
    let verdicts: Vec<_> = result["findings"].as_array().unwrap().iter().map(|it| &it["verdict"]).collect();
    assert_eq!((code, json!(verdicts)), (0, json!(["pass", "pass", "untested"])));
    assert_eq!(result["findings"][1]["detail"], "brightness 40 %");
    for (right, wrong, status, words) in [
        ("\"brightness\", type: u8", "brightness, type: u16", 3, "shorter"),
        ("\"brightness\", type: u8", "brightness, type: u8, max: 10", 3, "is 40 in the value 28"),
        ("{ name: \"Night light\"", "{ name: Day*", 3, "no rule holds"),
        ("write: \"de300002", "write: \"de300009", 3, "no characteristic"),
        ("value: \"{value}\" }", "value: \"{value}\", response: false }", 3, "without a response"),
        ("type: peripheral", "typo: peripheral", 7, "light.md:5: "),
    ] {
        let (code, result) = check(&sketch.replacen(right, wrong, 1));
        assert!(code == status && result.to_string().contains(words), "{wrong}: {result}");
    }
    product.serve().fails("bad-arg", "bmahs_read", adapter("profile_new", json!({ "capture": capture })));
}
