//! The config file and the variables.

use std::{fs::File, io::Write, process::Stdio};

use crate::support::*;

#[test]
fn a_variable_beats_the_file_however_the_file_was_saved() {
    let lamp = Mock::new("lamp");
    let text = format!(
        "\u{feff}# Mine\r\n\r\nagent_id = 'file'\r\nstatic_devices = [\r\n  \"{}\",\r\n]\r\nauto_occupy = \"Yes\"\r\n",
        lamp.address()
    );
    let product = Product::new(&[]).config(&text).expecting(1);
    product.serve().ok("lamp__on", json!({}));
    product.env("BMAHS_AGENT_ID", "variable").serve().ok("lamp__on", json!({}));
    assert_eq!([&lamp.seen()[0].params["agent"], &lamp.seen()[1].params["agent"]], ["file", "variable"]);
}

#[test]
fn a_bad_setting_stops_start_up_and_names_its_place() {
    let cases = [
        (Product::new(&[]).config("max_tools = 3\n\ntool_denny = ['*']"), ["config.toml, line 3", "tool_denny"]),
        (Product::new(&[]).config("\ncall_timeout = -1"), ["config.toml, line 2", "positive number"]),
        (Product::new(&[]).config("\nmax_tools =\u{a0}3"), ["line 2", "no-break space"]),
        (Product::new(&[]).config("agent_id = “hub”"), ["line 1", "curly quotes"]),
        (Product::new(&[]).config("```toml\nmax_tools = 3\n```"), ["line 1", "Markdown fence"]),
        (Product::new(&[]).config("max_tools = [1]"), ["line 1", "not a list"]),
        (Product::new(&[]).env("BMAHS_MAX_LEASE", "long"), ["BMAHS_MAX_LEASE", "whole number"]),
        (Product::new(&[]).env("BMAHS_AUTO_OCCUPY", "maybe"), ["BMAHS_AUTO_OCCUPY", "on or off"]),
        (Product::new(&[]).env("BMAHS_STATIC_DEVICES", "10.0.0.1"), ["BMAHS_STATIC_DEVICES", "tcp://host:port"]),
        (Product::new(&[]).env("BMAHS_TOOL_DENY", "lamp[__off"), ["BMAHS_TOOL_DENY", "not a pattern"]),
        (Product::new(&[]).env("BMAHS_CONFIG", "absent.toml"), ["absent.toml", "os error 2"]),
    ];
    for (product, said) in cases {
        let ran = product.run(&["--demo", "ctl", "demo-light", "on"]);
        assert!(
            ran.code == 1 && ran.stdout.is_empty() && said.iter().all(|part| ran.stderr.contains(part)),
            "{}",
            ran.stderr
        );
    }
}

#[cfg(unix)]
#[test]
fn a_tilde_is_the_home_folder_in_the_flag_as_in_the_variable() {
    let product = Product::new(&[]).config("tool_deny = ['demo-light']");
    let home = product.home().to_str().unwrap().to_owned();
    let product = product.env("HOME", &home).env("BMAHS_CONFIG", "~/config.toml");
    for flag in [&[][..], &["--config", "~/config.toml"]] {
        assert_eq!(product.run(&[flag, &["--demo", "ctl", "demo-light", "on"]].concat()).json()["ok"], false);
    }
}

#[test]
fn a_relative_path_in_the_file_starts_at_the_file_wherever_a_command_is_run() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_STATE_DIR", "").config("state_dir = 'kept'");
    let mut client = product.serve();
    let elsewhere = tempfile::tempdir().unwrap();
    assert!(product.command(&["pause"]).current_dir(&elsewhere).output().unwrap().status.success());
    assert_eq!(client.call("lamp__on", json!({}))["reason"], "paused");
    assert!(product.home().join("kept/paused").exists());
    assert_eq!(elsewhere.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_file_from_windows_gets_a_message_that_names_the_cure() {
    let product = Product::new(&[]);
    let cases = [
        (utf16("max_tools = 3"), "Save it as UTF-8"),
        (b"# K\xfcche\nmax_tools = 3".to_vec(), "Save it as UTF-8"),
        ([b"max_tools = 3\n", &utf16("audit = false")[2..]].concat(), "Save all of it as UTF-8"),
        (br#"state_dir = "C:\Users\me\state""#.to_vec(), "single quotes"),
        (br#"state_dir = "C:\My files""#.to_vec(), "single quotes"),
        (br#"state_dir = "D:\temp\new""#.to_vec(), "single quotes"),
    ];
    for (bytes, cure) in cases {
        std::fs::write(product.home().join("config.toml"), bytes).unwrap();
        let ran = product.run(&["--demo", "ctl", "demo-light", "on"]);
        assert!(ran.code == 1 && ran.stderr.contains("config.toml") && ran.stderr.contains(cure), "{}", ran.stderr);
    }
}

#[cfg(feature = "ble")]
#[test]
fn a_profile_workflow_or_capture_in_utf_16_gets_the_same_cure() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let file = product.home().join("saved");
    std::fs::write(&file, utf16("name: x")).unwrap();
    let file = file.to_str().unwrap();
    for args in [&["ble", "profile", "check", file][..], &["ble", "run", file], &["ble", "diff", file, file]] {
        let ran = product.run(args);
        let said = ran.stdout + &ran.stderr;
        assert!(ran.code != 0 && said.contains("Save it as UTF-8"), "{args:?}: {said}");
    }
}

#[cfg(feature = "ble")]
#[test]
fn a_mistake_in_the_file_shows_the_address_that_needs_mending() {
    let mistakes = [
        ("[ble.peripherals.'A4:C1:38:00:00:1']", "A4:C1:38:00:00:1"),
        ("static_devices = ['192.168.100.200:99999']", "192.168.100.200:99999"),
        ("[ble.peripherals.'A4:C1:38:00:00:01']\nkey = 5ec2e75ec2e75ec2e75ec2e75ec2e7ab", "in quotes"),
    ];
    for (text, shown) in mistakes {
        let ran = Product::new(&[]).config(text).run(&["doctor", "--seconds", "0.1"]);
        assert!(ran.stdout.contains(shown), "{text}\n{}", ran.stdout);
    }
}

#[test]
fn promise_6_a_mistake_in_the_file_never_shows_a_key() {
    const KEY: &str = "5ec2e75ec2e75ec2e75ec2e75ec2e7ab";
    const TABLE: &str = "[ble.peripherals.'A4:C1:38:00:00:01']";
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let mistakes = [
        format!("[ble.peripherals]\n'A4:C1:38:00:00:01' = '{KEY}'"),
        "[ble.peripherals]\n'A4:C1:38:00:00:01' = 'hush'".to_owned(),
        "[ble.peripherals]\n'A4:C1:38:00:00:01' = 987654".to_owned(),
        format!("[ble]\nperipherals = '{KEY}'"),
        format!("[ble.peripherals.'A4:C1:38:00:00:01={KEY}']"),
        format!("{TABLE}\nkey = 98765498765498765498765498765498"),
        format!("{TABLE}\nkey = {KEY}"),
        format!("{TABLE}\n{KEY} = true"),
        format!("{TABLE}\nread_every = '{KEY}'"),
        format!("{TABLE}\nallow_writes = '{KEY}x'"),
        format!("{TABLE}\nallow_pairing = '987654'"),
        format!("{TABLE}\nprofile = '{KEY}'"),
        format!("[devices]\nlamp = '{KEY}'"),
        "http_token = 98765498765498765498765498765498".to_owned(),
    ];
    for text in mistakes {
        product.rewrite_config(&text);
        let ran = product.run(&["doctor", "--seconds", "0.1"]);
        assert!(ran.code == 1 && ran.stdout.contains("PROBLEM"), "{text}\n{}", ran.stdout);
        let said = (ran.stdout + &ran.stderr).replace(product.home().to_str().unwrap(), "");
        assert!(["5ec2e7", "987654", "hush"].iter().all(|secret| !said.contains(secret)), "{text}\n{said}");
    }
}

#[test]
fn the_log_says_what_in_a_changed_file_has_no_effect() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_APPROVE", "set").config("tool_deny = ['lamb']");
    let log = product.home().join("log");
    let mut command = product.command(&["serve"]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
    let mut gateway = command.spawn().unwrap();
    let logs = |part: &str| eventually(part, || std::fs::read_to_string(&log).unwrap().contains(part));
    logs("\"lamb\" in tool_deny fits no known device");

    std::fs::write(product.home().join("config.toml"), utf16("tool_deny = ['lamp']")).unwrap();
    logs("in PowerShell; it was not reloaded");
    product.rewrite_config("max_tools = 3\napprove = ['on']\n[devices.lump]\nhidden = true");
    logs("max_tools has changed in the file, and takes effect only after a restart");
    logs("approve has changed in the file, but BMAHS_APPROVE beats it");
    logs("[devices.\"lump\"] fits no known device");
    std::fs::remove_file(product.home().join("config.toml")).unwrap();
    logs("(os error 2); it was not reloaded");
    drop(gateway.stdin.take());
    assert!(gateway.wait().unwrap().success());
}

#[test]
fn promise_7_a_slow_save_in_place_never_lifts_a_rule() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).config("tool_deny = ['set']\n[devices.lamp]\ndeny = ['on']\n");
    let log = product.home().join("log");
    let mut command = product.command(&["serve"]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
    let mut logging = command.spawn().unwrap();
    let logs = |part: &str| eventually(part, || std::fs::read_to_string(&log).unwrap().contains(part));
    let mut client = product.serve();
    let mut is_denied = |tool: &str| client.call(tool, json!({}))["reason"] == "policy";
    eventually("the other gateway has read the file", || {
        product.rewrite_config(&format!(
            "tool_deny = ['set']\n[devices.lamp]\ndeny = ['on']\n# {}",
            std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 2
        ));
        std::fs::read_to_string(&log).unwrap().contains("reloaded the policy")
    });

    let mut file = File::create(product.home().join("config.toml")).unwrap();
    logs("is empty (to drop every setting, leave a comment in it");
    assert!(is_denied("lamp__on"));
    // The new denial shows that the first half has been read.
    file.write_all(b"tool_deny = ['set', 'status']\n").unwrap();
    eventually("the first half is read", || is_denied("lamp__status"));
    assert!(is_denied("lamp__on"));
    file.write_all(b"[devices.lamp]\ndeny = ['on', 'off']\n").unwrap();
    eventually("the rest is read", || is_denied("lamp__off"));
    assert!(!lamp.actions().contains(&"on".into()));

    drop(file);
    product.rewrite_config("# none");
    eventually("the rules go", || !is_denied("lamp__on"));
    drop(logging.stdin.take());
    assert!(logging.wait().unwrap().success());
}
