//! Setting devices up without a file: the command `device`, and the tool `bmahs_label`.

#[cfg(feature = "ble")]
mod ble;
mod labels;

use std::{
    fs,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use crate::support::*;

/// Runs `device set`, which must succeed, and returns the device as it then is.
#[track_caller]
fn set(product: &Product, args: &[&str]) -> Value {
    let result = product.run(&[&["device", "set", "--json"], args].concat()).json();
    assert_eq!(result["ok"], true, "{result}");
    result
}

/// Runs `device set`, which must fail, and returns what it says.
#[track_caller]
fn refusal(product: &Product, args: &[&str]) -> String {
    let ran = product.run(&[&["device", "set"], args].concat());
    assert_eq!(ran.code, 1, "{}", ran.stdout);
    ran.stderr
}

fn listed(product: &Product, id: &str) -> Value {
    let list = product.run(&["device", "list", "--json"]).json();
    list["devices"].as_array().unwrap().iter().find(|device| device["id"] == id).cloned().unwrap_or_default()
}

fn switch_on(device: &str) -> Value {
    json!({ "device": device, "action": "on" })
}

#[test]
fn each_setting_reaches_a_running_gateway_and_can_be_undone() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    set(&product, &["The lamp", "--name", " 阅读灯 ", "--room", "Büro", "--note", "It flickers.", "--read-every", "1"]);
    assert_eq!(client.ok("bmahs_call", switch_on("阅读灯"))["device"], "lamp");
    let found = client.ok("bmahs_devices", json!({ "room": "BÜRO" }))["devices"][0].take();
    assert_eq!([&found["name"], &found["room"], &found["note"]], ["阅读灯", "Büro", "It flickers."]);
    assert_eq!(client.ok("bmahs_describe", json!({ "device": "lamp" }))["name"], "阅读灯");
    assert!(product.run(&["ctl", "lamp"]).stdout.starts_with("阅读灯 (lamp"));
    let reads = || lamp.actions().iter().filter(|action| *action == "status").count();
    let reads_before = reads();
    eventually("it is read unasked", || reads() >= reads_before + 2);

    set(&product, &["阅读灯", "--hidden"]);
    eventually("it is hidden", || client.device("lamp").is_null());
    client.fails("bad-arg", "bmahs_call", switch_on("lamp"));
    assert!(product.run(&["device", "list"]).stdout.contains("hidden; read every 1s"));

    set(&product, &["阅读灯", "--no-hidden", "--no-name", "--no-room", "--no-note", "--no-read-every"]);
    eventually("it is back", || client.device("lamp")["name"] == "The lamp");
    assert_eq!(listed(&product, "lamp"), json!({ "id": "lamp", "name": "The lamp", "type": "light" }));
    assert_eq!(fs::read_to_string(product.home().join("config.toml")).unwrap(), "");
}

#[test]
fn the_config_file_wins_and_the_command_says_so() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).config("[devices.lamp]\nroom = 'Hall'\nhidden = true");
    let said = refusal(&product, &["lamp", "--room", "Attic", "--name", "Big lamp", "--no-hidden"]);
    assert!(said.contains("`room` in") && said.contains("`hidden` in") && !said.contains("`name`"), "{said}");
    assert!(said.contains(product.home().join("config.toml").to_str().unwrap()), "{said}");
    assert_eq!(listed(&product, "lamp")["room"], "Hall");

    product.rewrite_config("");
    let device = listed(&product, "lamp");
    assert_eq!([&device["name"], &device["room"]], ["Big lamp", "Attic"]);
}

#[test]
fn bad_input_changes_nothing() {
    let [lamp, fan] = ["lamp", "fan"].map(Mock::new);
    let product = Product::new(&[&lamp, &fan]);
    let long = "x".repeat(65);
    let mistakes = [
        (["lamp", "--name", " "], "1 to 64 characters"),
        (["lamp", "--name", "\u{200b}\u{3164}"], "not blank"),
        (["lamp", "--room", "\u{2800}"], "not blank"),
        (["lamp", "--room", &long], "1 to 64 characters"),
        (["lamp", "--note", "a\u{1b}[2Jb"], "control characters"),
        (["lamp", "--name", "the FAN"], "selects another device, fan."),
        (["lamp", "--hidden", "--allow-writes"], "Only a Bluetooth peripheral"),
        (["lamp", "--key", "00112233445566778899aabbccddeeff"], "takes no value"),
        (["Big", "lamp", "--hidden"], "put quotes"),
        (["lmap", "--name", "Big lamp"], "lamp (The lamp)"),
    ];
    for (args, expected) in mistakes {
        let said = refusal(&product, &args);
        assert!(said.contains(expected) && !said.contains("00112233"), "{said}");
    }
    for usage in [&["lamp"][..], &["lamp", "--read-every", "0"], &["lamp", "--hidden", "--no-hidden"]] {
        assert_eq!(product.run(&[&["device", "set"], usage].concat()).code, 2, "{usage:?}");
    }
    assert!(!product.state().join("devices.json").exists());
}

#[test]
fn promise_1_the_name_of_a_device_that_is_away_selects_no_other() {
    let lamp = Mock::new("lamp");
    let impostor = Mock::new("impostor").edit(|hello| hello["name"] = "Porch".into());
    let product = Product::new(&[&lamp]);
    set(&product, &["lamp", "--name", "Porch"]);

    let product = product.env("BMAHS_STATIC_DEVICES", &impostor.address());
    product.serve().fails("bad-arg", "bmahs_call", switch_on("Porch"));
    assert_eq!(listed(&product, "lamp")["absent"], true);
    assert_eq!(product.run(&["device", "forget", "lamp"]).code, 0);
    assert_eq!(product.serve().ok("bmahs_call", switch_on("Porch"))["device"], "impostor");
}

#[test]
fn commands_that_run_at_once_lose_nothing() {
    let mocks = ["a", "b", "c"].map(Mock::new);
    let product = Product::new(&mocks.each_ref());
    thread::scope(|scope| {
        for id in ["a", "b", "c"] {
            for flag in ["--room", "--note"] {
                let product = &product;
                scope.spawn(move || set(product, &[id, flag, "Kept"]));
            }
        }
    });
    for id in ["a", "b", "c"] {
        let device = listed(&product, id);
        assert_eq!([&device["room"], &device["note"]], ["Kept", "Kept"]);
    }
}

#[test]
fn a_damaged_file_shows_no_hidden_device_and_is_not_overwritten() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    set(&product, &["lamp", "--hidden"]);
    eventually("it is hidden", || client.device("lamp").is_null());

    let file = product.state().join("devices.json");
    fs::write(&file, "{\"version\": 1, \"devi").unwrap();
    client.await_log("the earlier settings stay in force", 1);
    client.fails("bad-arg", "bmahs_call", switch_on("lamp"));
    assert!(refusal(&product, &["lamp", "--room", "Hall"]).contains("devices.json: it is damaged"));
    assert!(product.run(&["ctl", "lamp", "on"]).stderr.contains("devices.json: it is damaged"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "{\"version\": 1, \"devi");
    assert!(!lamp.actions().contains(&"on".into()));
}

#[test]
fn the_list_of_a_running_gateway_says_that_the_file_is_damaged() {
    let product = Product::new(&[]);
    let _served = product.http(&[]);
    fs::write(product.state().join("devices.json"), "{").unwrap();
    let said = product.run(&["device", "list"]).stderr;
    assert!(said.contains("devices.json: it is damaged") && said.contains("no gateway can start"), "{said}");
}

#[test]
fn a_change_that_could_not_be_read_at_first_takes_effect_later() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    set(&product, &["lamp", "--room", "Hall"]);
    let mut client = product.serve();

    // The file keeps its time and its length, as it does when only the reading of it has failed.
    let file = product.state().join("devices.json");
    let hiding = r#"{"version": 1, "devices": {"lamp": {"hidden": true}}}"#;
    let draft = product.state().join("draft");
    fs::write(&draft, " ".repeat(hiding.len())).unwrap();
    fs::rename(draft, &file).unwrap();
    client.await_log("the earlier settings stay in force", 1);
    let modified = fs::metadata(&file).unwrap().modified().unwrap();
    let mut open = fs::File::options().write(true).open(&file).unwrap();
    open.write_all(hiding.as_bytes()).unwrap();
    open.set_modified(modified).unwrap();
    eventually("it is hidden", || client.device("lamp").is_null());
}

#[test]
fn promise_7_forgetting_lifts_no_limit() {
    let lock = Mock::new("lock");
    let rules = "tool_deny = ['Front door__off', 'room:hall__on', 'room:attic']\ntool_allow = ['on', 'off', 'Shed']";
    let product = Product::new(&[&lock]).config(rules);
    set(&product, &["lock", "--name", "Front door", "--room", "Hall", "--hidden"]);
    let before = listed(&product, "lock");
    let ran = product.run(&["device", "forget", "lock"]);
    let said = ran.stderr;
    assert!(said.contains(r#": "Front door__off" in tool_deny; "room:hall__on" in tool_deny."#), "{said}");
    assert!(said.contains("`bmahs-mcp device set lock --no-hidden --no-name --no-room`"), "{said}");
    assert_eq!((ran.code, listed(&product, "lock")), (1, before));

    set(&product, &["lock", "--no-hidden", "--name", "Shed", "--no-room"]);
    let ran = product.run(&["device", "forget", "lock"]);
    assert!(ran.code == 0 && ran.stderr.contains(r#""Shed" in tool_allow"#), "{}", ran.stderr);
}

#[test]
fn promise_7_through_a_shared_gateway_only_an_operators_token_sets_a_device() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let agent = product.token(&["kids"]);
    let operator = product.token(&["ann", "--operator"]);
    let served = product.http(&[]);
    let url = served.url();
    let laptop = Product::new(&[]);
    let with = |token| ["lamp", "--room", "Hall", "--gateway", &url, "--token", token];

    assert!(refusal(&laptop, &with(&agent)).contains("an operator's token"));
    assert_eq!(set(&laptop, &with(&operator))["room"], "Hall");
    assert_eq!(listed(&product, "lamp")["room"], "Hall");
    assert!(!laptop.state().exists());
    eventually("it is recorded under the operator", || {
        let trail = product.run(&["audit", "--json"]).stdout;
        trail.lines().any(|line| line.contains("-console-ann\"") && line.contains(r#""args":{"room":"Hall"}"#))
    });
}

#[test]
fn identify_names_the_one_whose_value_moves() {
    let level = Arc::new(AtomicU32::new(0));
    let namesake = |id| Mock::new(id).edit(|hello| hello["name"] = "Sensor".into());
    let rising = move |_: &_, wire: &Wire| wire.ok(json!({ "level": level.fetch_add(10, Relaxed) }));
    let mocks = [namesake("a"), namesake("b").on("status", rising), namesake("c"), Mock::new("lamp")];
    let ran = Product::new(&mocks.each_ref()).run(&["device", "identify", "sensor", "--seconds", "6"]);
    assert!(ran.stdout.starts_with("b (Sensor): level went from 0 to 10\n"), "{}{}", ran.stdout, ran.stderr);
    assert!(ran.stdout.ends_with("Of 3 watched, b (Sensor) changed most.\n"), "{}", ran.stdout);
    assert!(mocks[3].actions().is_empty());
}

#[test]
fn identify_names_the_one_that_is_pressed() {
    let press = |_: &_, wire: &Wire| {
        wire.send(&json!({ "jsonrpc": "2.0", "method": "event", "params": { "event": "ring" } }));
        wire.ok(json!({ "level": 1 }));
    };
    let mocks = [Mock::new("a"), Mock::new("b").on("status", press)];
    let ran = Product::new(&mocks.each_ref()).run(&["device", "identify", "--seconds", "6"]);
    assert!(ran.stdout.starts_with("b (The b): sent ring\n") && ran.code == 0, "{}{}", ran.stdout, ran.stderr);
}
