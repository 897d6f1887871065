//! `doctor`, as far as loopback goes. The interop suite gives it networks that are really broken.

use std::net::TcpListener;

use crate::support::*;

/// Its findings as `STATUS CAUSE: MESSAGE`, once the JSON has been held against the text and the exit status.
fn findings(product: &Product, args: &[&str]) -> String {
    let run = |more: &[&str]| product.run(&[&["doctor", "--seconds", "0.1"], args, more].concat());
    let text = run(&[]);
    let json = run(&["--json"]);
    let report = json.json();
    for finding in report["findings"].as_array().unwrap() {
        let remedy = finding["remedy"].as_str().unwrap_or_default();
        assert!(text.stdout.contains(remedy), "{}", text.stdout);
        assert_eq!(finding["status"] == "ok", remedy.is_empty(), "{finding}");
    }
    let lines = summary(&report);
    let is_well = !lines.lines().any(|line| line.starts_with("problem"));
    assert_eq!((report["ok"] == true, json.code, text.code), (is_well, (!is_well).into(), (!is_well).into()));
    assert_eq!(text.stderr + &json.stderr, "");
    lines
}

/// Returns a line for each finding of a report.
fn summary(report: &Value) -> String {
    let mut lines = String::new();
    for finding in report["findings"].as_array().unwrap() {
        let [status, cause, message] =
            ["status", "cause", "message"].map(|key| finding[key].as_str().unwrap_or_default());
        lines += &format!("{status} {cause}: {message}\n");
    }
    lines
}

#[track_caller]
fn assert_says(findings: &str, parts: &[&str]) {
    for part in parts {
        assert!(findings.contains(part), "{part:?} is not in:\n{findings}");
    }
}

#[test]
fn each_static_device_gets_its_own_diagnosis() {
    let (lamp, web) = (Mock::new("lamp"), Mock::new("web").greeting("HTTP/1.1 400 \x1b[2J\r\n"));
    let hidden = Mock::new("safe");
    // Port 1 is below those that other tests are given.
    let addresses = [lamp.address(), web.address(), hidden.address(), "tcp://127.0.0.1:1".into()].join(",");
    let product = Product::new(&[]).env("BMAHS_STATIC_DEVICES", &addresses).config("devices.safe.hidden = true");
    let said = findings(&product, &["--dial"]);
    assert_says(&said, &[&format!("ok : {} is \"lamp\"", lamp.address()), "Found: 1 by static"]);
    assert_says(&said, &[&format!("problem not-a-device: {}", web.address()), "note hidden: \"safe\""]);
    assert_says(&said, &["problem not-listening: tcp://127.0.0.1:1"]);
    assert!(!said.contains('\x1b') && lamp.actions().is_empty() && !lamp.had_two_connections());
}

#[test]
fn with_discovery_off_a_demo_or_bad_settings_nothing_is_dialled() {
    let device = TcpListener::bind("127.0.0.1:0").unwrap();
    let product = Product::new(&[]).env("BMAHS_STATIC_DEVICES", &format!("tcp://{}", device.local_addr().unwrap()));
    assert_says(&findings(&product, &[]), &["note discovery-off", "note not-dialled", "note no-device"]);
    assert_says(&findings(&product, &["--demo", "--dial"]), &["note demo", "by demo"]);
    let said = findings(&product.config("\n\ntool_denny = ['*']"), &["--dial"]);
    assert_says(&said, &["problem bad-settings", "config.toml, line 3", "tool_denny"]);
    device.set_nonblocking(true).unwrap();
    assert_eq!(device.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn the_settings_in_force_are_shown_with_their_places_and_without_secrets() {
    let mut file = "\u{feff}max_tools = 5\r\nmax_lease = 99\r\nhttp_token = 'hush1'\r\n".to_owned();
    if cfg!(feature = "ble") {
        file += "[ble.peripherals.'A4:C1:38:00:00:01']\nkey = 'abcdabcdabcdabcdabcdabcdabcdabcd'\npin = '987654'\n";
    }
    let product = Product::new(&[]).config(&file).env("BMAHS_MAX_TOOLS", "7").env("BMAHS_GATEWAY_TOKEN", "hush2");
    let said = findings(&product.env("BMAHS_HTTP_TOKN", "hush3").env("BMAHS_BLE_PIN", "hush4"), &["--token", "hush5"]);
    assert_says(&said, &["max_tools = 7 (from BMAHS_MAX_TOOLS, which beats", "max_lease = 99 (from the file)"]);
    assert_says(&said, &["http_token = [hidden]", "BMAHS_HTTP_TOKN is no setting. The nearest is BMAHS_HTTP_TOKEN"]);
    assert!(["hush", "abcdabcd", "987654"].iter().all(|secret| !said.contains(secret)), "{said}");
}

#[test]
fn a_state_folder_that_cannot_be_used_is_a_problem() {
    let product = Product::new(&[]);
    std::fs::write(product.state(), "").unwrap();
    assert_says(&findings(&product, &[]), &["problem state-unusable", "cannot be written"]);
}

#[test]
fn a_pause_is_noted() {
    let product = Product::new(&[]);
    product.run(&["pause"]);
    assert_says(&findings(&product, &[]), &["note paused"]);
}

#[test]
fn a_shared_gateway_is_asked_with_the_token() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let (token, blind) = (product.token(&["me"]), product.token(&["blind", "--allow", "nothing"]));
    let served = product.http(&[]);
    served.bearer(&token).seeing(1);
    let ask = |token: &str| findings(&product, &["--gateway", &served.url(), "--token", token]);
    assert_eq!(ask(&token), "ok : It answers. Devices that it shows you: 1\n");
    assert_says(&ask(&blind), &["problem gateway-empty"]);
    assert_says(&ask("wrong"), &["problem gateway-unreachable", "valid token"]);
}

#[test]
fn an_empty_list_points_to_it() {
    let product = Product::new(&[]);
    assert_says(&product.run(&["discover"]).stderr, &["bmahs-mcp doctor"]);
    assert_says(&product.serve().ok("bmahs_devices", json!({}))["note"].to_string(), &["bmahs-mcp doctor"]);
}

#[cfg(feature = "ble")]
#[test]
fn the_radio_is_tried() {
    let with = |radio| Product::new(&[]).env("BMAHS_BLE", radio);
    assert_says(&findings(&with("off"), &[]), &["note bluetooth-off"]);
    assert_says(&findings(&with("sim"), &[]), &["The adapter works"]);
    // What it hears meanwhile differs from run to run, so this is one run, and not the two that `findings` compares.
    let denied = with("sim").env("BMAHS_TOOL_DENY", "ble__*").run(&["doctor", "--seconds", "0.1", "--json"]);
    assert_says(&summary(&denied.json()), &["note hidden: Your policy"]);
    let broken = with("sim").env("BMAHS_BLE_PROFILES", "absent.md");
    assert_says(&findings(&broken, &[]), &["problem bad-settings", "absent.md"]);
}

#[cfg(all(feature = "ble", target_os = "linux"))]
#[test]
fn bluetooth_that_is_missing_is_a_problem_only_if_it_is_wanted() {
    let product = Product::new(&[]).env("BMAHS_BLE", "auto");
    let no_bus = format!("unix:path={}/no-bus", product.home().display());
    let product = product.env("DBUS_SYSTEM_BUS_ADDRESS", &no_bus);
    assert_says(&findings(&product, &[]), &["note no-bluetooth-service"]);
    let product = product.env("BMAHS_BLE_ADAPTER", "00:11:22:33:44:55");
    assert_says(&findings(&product, &[]), &["problem no-bluetooth-service"]);
}

#[test]
fn each_rule_and_table_that_does_nothing_is_named() {
    let door = Mock::new("door").edit(|hello| hello["name"] = "Front door".into());
    let config = "tool_deny = ['dor', 'door__off', '*__factory_reset', 'room:hal']\n\
        [devices.'Front door']\nroom = 'Hall'\n[devices.lamb]\nhidden = true\n[devices.door]\napprove = ['unlock', 'on']";
    let product = Product::new(&[&door]).config(config);
    product.token(&["kids", "--deny", "door__of,door__set"]);
    let said = findings(&product, &["--dial"]);
    let expected = [
        "problem unmatched-rule: \"dor\" in tool_deny",
        "note unmatched-rule: \"*__factory_reset\" in tool_deny",
        "problem unmatched-rule: \"room:hal\"",
        "problem unmatched-rule: [devices.\"Front door\"] goes by a name",
        "problem unmatched-rule: [devices.\"lamb\"] fits no known device",
        "problem unmatched-rule: \"unlock\" in approve under [devices.\"door\"]",
        "problem unmatched-rule: \"door__of\" in --deny of the token kids",
    ];
    assert_says(&said, &expected);
    assert_eq!(said.matches("unmatched-rule").count(), expected.len(), "{said}");
    // Without --dial the door is not looked for, so no rule can be called wrong.
    assert!(!findings(&product, &[]).contains("problem"));
}

#[test]
fn a_store_that_was_set_aside_and_a_misnamed_file_are_problems() {
    let product = Product::new(&[]).env("BMAHS_CONFIG", "");
    std::fs::create_dir(product.state()).unwrap();
    std::fs::write(product.state().join("ble.sqlite.damaged-1"), "").unwrap();
    assert_says(&findings(&product, &[]), &["problem store-set-aside", "ble.sqlite.damaged-1"]);
    if cfg!(target_os = "linux") {
        std::fs::create_dir(product.home().join("bmahs-mcp")).unwrap();
        std::fs::write(product.home().join("bmahs-mcp/config.toml.txt"), "").unwrap();
        assert_says(&findings(&product, &[]), &["problem file-not-read", "config.toml.txt"]);
    }
    if cfg!(feature = "ble") {
        std::fs::write(product.state().join("kettle.md.txt"), "").unwrap();
        let folder = product.state().to_str().unwrap().to_owned();
        let said = findings(&product.env("BMAHS_BLE", "sim").env("BMAHS_BLE_PROFILES", &folder), &[]);
        assert_says(&said, &["kettle.md.txt: not read as a profile"]);
    }
}
