//! Promise 7: only the operator grants.

use crate::support::*;

/// Every way in which `action` could reach the device must be refused.
fn assert_refused_everywhere(product: &Product, client: &mut Client, id: &str, action: &str) {
    let call = json!({ "device": id, "action": action });
    assert_eq!(client.fails("gateway", &format!("{id}__{action}"), json!({}))["reason"], "policy");
    client.fails("gateway", "bmahs_call", call.clone());
    client.fails("gateway", "bmahs_read", call.clone());
    assert_eq!(client.fails("batch", "bmahs_batch", json!({ "calls": [call] }))["results"][0]["reason"], "policy");
    assert_eq!(product.run(&["ctl", id, action]).json()["reason"], "policy");
}

#[test]
fn promise_7_what_is_denied_is_neither_listed_nor_callable() {
    for pattern in ["off", "lamp__off", "*__o[f]?", "LAMP__OFF", "x; off"] {
        let lamp = Mock::new("lamp");
        let product = Product::new(&[&lamp]).env("BMAHS_TOOL_DENY", pattern).env("BMAHS_TOOL_ALLOW", "lamp__*");
        let mut client = product.serve();
        assert_refused_everywhere(&product, &mut client, "lamp", "off");
        assert!(lamp.actions().is_empty());
        assert_eq!(client.device_tools(), ["lamp__on", "lamp__set", "lamp__status"]);
        let told = [
            client.device("lamp"),
            client.ok("bmahs_describe", json!({})),
            client.call("bmahs_call", json!({ "device": "lamp", "action": "of" })),
        ];
        assert!(!json!(told).to_string().contains("off"), "{told:?}");
        assert!(!product.run(&["ctl", "lamp"]).stdout.contains("off"));
    }
}

#[test]
fn promise_7_an_allow_list_hides_the_rest_and_lets_nothing_else_be_occupied() {
    let (lock, safe) = (Mock::new("lock").exclusive(), Mock::new("safe").exclusive().operation("ui.start", json!([])));
    let product = Product::new(&[&lock, &safe]).env("BMAHS_TOOL_ALLOW", "lock__on").expecting(1);
    let mut client = product.serve();
    eventually("both are read", || {
        lock.connections().0 > 0
            && client.call("bmahs_read", json!({ "device": "safe", "action": "who" }))["ok"] == true
    });
    assert_eq!(client.device_tools(), ["lock__on"]);
    assert_refused_everywhere(&product, &mut client, "safe", "on");
    client.fails("gateway", "bmahs_occupy", json!({ "device": "safe" }));
    client.fails("gateway", "bmahs_screenshot", json!({ "device": "safe" }));
    client.ok("lock__on", json!({}));
    client.ok("bmahs_release", json!({ "device": "lock" }));
    assert_eq!(safe.actions(), ["who"]);
}

#[test]
fn promise_7_bmahs_read_runs_only_what_is_read_only() {
    let lamp = Mock::new("lamp")
        .exclusive()
        .operation("peek", json!([]))
        .edit(|hello| hello["operations"][4]["read_only"] = true.into());
    let mut client = Product::new(&[&lamp]).env("BMAHS_READ_ONLY", "lamp__peek").serve();
    for action in ["on", "status", "occupy", "release"] {
        client.fails("bad-arg", "bmahs_read", json!({ "device": "lamp", "action": action }));
    }
    assert!(lamp.actions().is_empty());
    let reads = client.tools().into_iter().filter(|tool| tool["annotations"]["readOnlyHint"] == true);
    let reads: Vec<_> =
        reads.map(|tool| tool["name"].as_str().unwrap().to_owned()).filter(|name| name.starts_with("lamp")).collect();
    assert_eq!(reads, ["lamp__off", "lamp__peek"]);
}

#[test]
fn a_method_that_the_devices_own_boundary_denies_is_not_offered() {
    let lamp = Mock::new("lamp").operation("exec", json!([])).edit(|hello| hello["security"]["deny"] = json!(["exec"]));
    let mut client = Product::new(&[&lamp]).serve();
    client.fails("denied", "lamp__exec", json!({}));
    assert!(!client.device_tools().contains(&"lamp__exec".to_owned()) && lamp.actions().is_empty());
}
