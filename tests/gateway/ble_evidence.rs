//! Captures and workflows through the command line and over MCP, on the simulated house.

use std::fs;

use crate::support::{Client, Product, Ran, Value, json};

const LIGHT: &str = "C2:DE:00:00:00:07";
const DIM: &str = "name: Dim
device: name:Night light
vars: { level: '32' }
policy: { allow_write: true, confirm_device: 'C2:DE:00:00:00:07' }
steps:
  - { id: before, action: read, characteristic: &it de300002-8f4c-4b6e-a1d7-52c9e03b7a10 }
  - id: dim
    action: write
    characteristic: *it
    value: { hex: '${level}' }
    read_back: true
    dangerous: true
    requires: [before]
    expect: { equals_hex: '${level}' }
";

fn house() -> Product {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    fs::create_dir_all(product.home().join("bmahs-mcp/workflows")).unwrap();
    fs::write(product.home().join("bmahs-mcp/workflows/dim.yaml"), DIM).unwrap();
    product
}

/// `~` stands for the product's home.
fn ble(product: &Product, line: &str) -> Ran {
    let words: Vec<_> = line.split(' ').map(|word| word.replace('~', product.home().to_str().unwrap())).collect();
    product.run(&["ble"].into_iter().chain(words.iter().map(String::as_str)).collect::<Vec<_>>())
}

fn call(client: &mut Client, action: &str, args: Value) -> Value {
    client.call("bmahs_call", json!({"device": "ble", "action": action, "args": args}))
}

#[test]
fn a_workflow_writes_only_with_the_flag_and_always_leaves_a_report() {
    let product = house();
    let run = |flags: &str| ble(&product, &format!("run ~/bmahs-mcp/workflows/dim.yaml --junit ~/report.xml {flags}"));
    let report = || fs::read_to_string(product.home().join("report.xml")).unwrap();
    let passed = run("--allow-write --var level=11 --json");
    assert_eq!((passed.code, &passed.json()["steps"][1]["read_back"]["hex"]), (0, &json!("11")));
    assert!(report().contains(r#"tests="2" failures="0" errors="0""#));
    let refused = run("--var level=11");
    assert!(refused.code == 2 && refused.stdout.contains("[FAIL] dim (write)"), "{}", refused.stdout);
    assert_eq!(run("--allow-write --var levle=11").code, 7);
    assert!(report().contains(r#"tests="1" failures="0" errors="1""#) && report().contains("levle"));
    assert_eq!(ble(&product, "run ~/bmahs-mcp/workflows/dim.yaml --junit ~/bmahs-mcp/workflows/dim.yaml").code, 7);
    assert_eq!(fs::read_to_string(product.home().join("bmahs-mcp/workflows/dim.yaml")).unwrap(), DIM);
}

#[test]
#[cfg(target_os = "linux")] // Elsewhere the configuration directory cannot be moved.
fn over_mcp_a_workflow_gains_no_right_by_its_own_policy() {
    let run = |product: Product| {
        let mut client = product.serve();
        let result = call(&mut client, "run", json!({"workflow": "dim"}));
        let read = json!({"peripheral": LIGHT, "characteristic": "de300002-8f4c-4b6e-a1d7-52c9e03b7a10"});
        (result["ok"].clone(), call(&mut client, "read", read)["data"]["hex"].clone())
    };
    let (refused, granted) = ((json!(false), json!("28")), || house().env("BMAHS_BLE_ALLOW_RAW_WRITES", "all"));
    assert_eq!(run(house()), refused);
    let writable = || house().env("BMAHS_BLE_ALLOW_WRITES", "all");
    assert_eq!(run(writable()).0, true);
    assert_eq!(run(writable().env("BMAHS_BLE_ALLOW_RAW_WRITES", "none")), refused);
    assert_eq!(run(granted().env("BMAHS_TOOL_DENY", "ble-c2de00000007__watch")), refused);
    assert_eq!(run(granted()), (json!(true), json!("32")));
}

#[test]
fn a_redacted_capture_is_compared_replayed_and_served() {
    let product = house();
    let taken = ble(
        &product,
        &format!("capture --device {LIGHT} --output ~/a.blea.jsonl --observe-duration 0 --redact-identifiers --json"),
    );
    assert_eq!((taken.code, &taken.json()["device"]["identifier"]), (0, &json!("redacted:device-1")));
    let file = product.home().join("a.blea.jsonl");
    assert!(!fs::read_to_string(&file).unwrap().contains(LIGHT) && !taken.stdout.contains(LIGHT));
    assert!(ble(&product, "diff ~/a.blea.jsonl ~/a.blea.jsonl --fail-on-change").stdout.starts_with("Diff: identical"));
    let probed = ble(&product, "replay ~/a.blea.jsonl probe --json").json();
    assert_eq!(probed["reads"][0]["decoded"]["value"], json!({"value": 40, "unit": "%"}));
    assert_eq!(ble(&product, "replay ~/a.blea.jsonl run ~/bmahs-mcp/workflows/dim.yaml").code, 2);

    let mut served = Client::spawn(product.command(&["ble", "replay", file.to_str().unwrap(), "mcp"]));
    served.initialize("2025-11-25", json!({}));
    let behind = Product::new(&[]).env("BMAHS_BLE", &format!("replay:{}", file.display()));
    for mut client in [served, behind.serve()] {
        let id = call(&mut client, "add", json!({"peripheral": "Night light"}))["id"].clone();
        let read = client.ok("bmahs_call", json!({"device": id, "action": "read"}));
        assert_eq!(read["readings"]["brightness"]["value"], 40);
        assert_eq!(call(&mut client, "diff", json!({"before": file, "after": file}))["code"], "bad-arg");
    }
}

#[test]
fn a_capture_of_nothing_says_so_and_names_nobody() {
    let product = house();
    for device in ["name:Nobody", "C2:DE:00:00:00:99"] {
        let ran = ble(
            &product,
            &format!("capture --device {device} --output ~/a.blea.jsonl --timeout 0.1 --redact-identifiers --json"),
        );
        assert_eq!((ran.code, &ran.json()["status"]), (4, &json!("failed")), "{}", ran.stdout);
        let file = product.home().join("a.blea.jsonl");
        assert!(!fs::read_to_string(&file).unwrap().contains("C2:DE"));
        fs::remove_file(file).unwrap();
    }
}

#[test]
fn a_model_captures_compares_and_replays_by_name() {
    let product = house();
    let mut client = product.serve();
    for (file, peripheral) in [("light", LIGHT), ("strap", "Heart rate strap")] {
        assert_eq!(
            call(&mut client, "capture", json!({"peripheral": peripheral, "file": file, "seconds": 0}))["ok"],
            true
        );
    }
    let diff = call(
        &mut client,
        "diff",
        json!({"before": "light", "after": "strap", "allow_different_devices": true, "limit": 1}),
    );
    assert!(
        diff["summary"]["added"].as_u64() > Some(1) && diff["changes"]["added"].as_array().unwrap().len() == 1,
        "{diff}"
    );
    let read = call(&mut client, "replay", json!({"file": "strap", "operation": "read", "characteristic": "2a19"}));
    assert_eq!(read["decoded"]["battery"]["value"], 87);
}
