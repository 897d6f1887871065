//! A rule can do only what its maker could do at that moment.

use super::*;

#[test]
fn promise_7_a_caller_sees_runs_and_cancels_only_rules_that_it_could_make() {
    let lamp = Mock::new("lamp");
    let lock = Mock::new("lock");
    let product = Product::new(&[&lamp, &lock]);
    let parent_token = product.token(&["parent"]);
    let kids_token = product.token(&["kids", "--deny", "lock__*"]);
    let served = product.http(&[]);
    let parent = served.bearer(&parent_token).seeing(2);
    let kids = served.bearer(&kids_token);
    let when_locked = json!({ "device": "lock", "reading": "level", "above": 5 });
    parent.ok(TOOL, adding("night", json!({ "cron": "0 23 * * *" }), &[call("lamp", "off"), call("lock", "on")]));
    parent.ok(TOOL, adding("spy", when_locked.clone(), &[call("lamp", "on")]));
    parent.ok(TOOL, adding("dark", json!({}), &[call("lamp", "off")]));

    let seen = kids.ok(TOOL, json!({ "action": "list" }))["rules"].clone();
    assert!(seen.as_array().unwrap().len() == 1 && seen[0]["name"] == "dark", "{seen}");
    for refused in [
        named("run", "night"),
        named("cancel", "night"),
        named("cancel", "spy"),
        adding("mine", soon(), &[call("lock", "off")]),
        adding("mine", when_locked, &[call("lamp", "on")]),
    ] {
        assert_eq!(kids.call(TOOL, refused)["ok"], false);
    }
    assert_eq!(product.run(&["rules", "list", "--json"]).json()["rules"].as_array().unwrap().len(), 3);
    assert_eq!(count(&lock, "on") + count(&lock, "off"), 0);
}

#[test]
fn promise_7_a_tokens_rule_runs_in_any_gateway_until_the_token_is_revoked() {
    for (is_revoked, outcome, runs) in [(false, "ok", 1), (true, "switched-off", 0)] {
        let lamp = Mock::new("lamp");
        let product = Product::new(&[&lamp]);
        let token = product.token(&["guest"]);
        let served = product.http(&[]);
        served.bearer(&token).seeing(1).ok(TOOL, adding("dawn", json!({ "in": "1h" }), &[call("lamp", "on")]));
        drop(served);
        if is_revoked {
            product.run(&["token", "revoke", "guest"]);
            // A new token of the same name is another maker.
            product.token(&["guest"]);
        }
        make_due(&product, 0);
        assert_eq!(last_run(&mut product.serve(), "dawn")["outcome"], outcome);
        assert_eq!(count(&lamp, "on"), runs);
    }
}

#[test]
fn promise_7_a_clients_own_deny_list_holds_in_a_gateway_that_lacks_it() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut add = product.command(&["rules", "add", "dawn", "--in", "1h", "--call", "lamp on"]);
    assert!(add.env("BMAHS_TOOL_DENY", "room:nursery__*").output().unwrap().status.success());
    product.rewrite_config("devices.lamp.room = 'nursery'");
    make_due(&product, 0);
    assert_eq!(last_run(&mut product.serve(), "dawn")["outcome"], "failed");
    assert!(lamp.actions().is_empty());
}

#[test]
fn promise_1_a_rule_does_not_follow_a_name_or_an_alias_to_another_device() {
    let lamp = Mock::new("lamp");
    let heater = Mock::new("heater");
    let product = Product::new(&[&lamp, &heater]).config("devices.lamp.alias = ['desk']");
    assert_eq!(product.run(&["rules", "add", "dawn", "--in", "1h", "--call", "desk on"]).code, 0);
    product.rewrite_config("devices.heater.alias = ['desk', 'lamp']");
    make_due(&product, 0);
    assert_eq!(last_run(&mut product.serve(), "dawn")["outcome"], "ok");
    assert_eq!((count(&lamp, "on"), count(&heater, "on")), (1, 0));
}

#[test]
fn promise_7_approval_is_given_when_a_rule_is_added_and_covers_no_run_on_request() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]).config("approve = ['lock__off']");
    let rule = adding("open", soon(), &[call("lock", "off")]);
    let mut unattended = product.serve();
    assert_eq!(unattended.fails("gateway", TOOL, rule.clone())["reason"], "approval");

    let mut client = Client::spawn(product.command(&[]));
    client.initialize("2025-06-18", json!({ "elicitation": {} }));
    client.await_devices(1);
    let adding = client.begin(TOOL, rule);
    let question = client.receive(|message| message["method"] == "elicitation/create");
    let text = question["params"]["message"].as_str().unwrap();
    assert!(text.contains(r#""off" on lock"#) && text.contains("It runs once"), "{text}");
    let yes = json!({ "action": "accept", "content": { "approve": true } });
    client.write(&json!({ "jsonrpc": "2.0", "id": question["id"], "result": yes }));
    assert_eq!(client.finish(adding)["ok"], true);
    assert_eq!(last_run(&mut client, "open")["outcome"], "ok");
    assert_eq!(unattended.fails("gateway", TOOL, named("run", "open"))["reason"], "approval");
    assert_eq!(lock.actions(), ["off"]);
}

#[test]
fn promise_7_a_call_that_has_come_to_need_approval_is_not_made() {
    let lock = Mock::new("lock");
    let product = Product::new(&[&lock]);
    assert_eq!(product.run(&["rules", "add", "open", "--in", "1h", "--call", "lock off"]).code, 0);
    product.rewrite_config("approve = ['lock__off']");
    make_due(&product, 0);
    assert!(last_run(&mut product.serve(), "open")["why"].as_str().unwrap().contains("approval"));
    assert!(lock.actions().is_empty());
}

#[test]
fn a_guest_who_lists_the_rules_hides_no_problem_from_the_operator() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    product.run(&["rules", "add", "dawn", "--in", "1h", "--call", "lamp on"]);
    make_due(&product, 3600);
    let token = product.token(&["guest", "--allow", "lamp"]);
    let served = product.http(&[]);
    let guest = served.bearer(&token).seeing(1);
    let has_problem = |list: Value| list["rules"][0]["problem"].is_object();
    eventually("the guest sees it", || has_problem(guest.ok(TOOL, json!({ "action": "list" }))));
    let operator_sees = || has_problem(product.run(&["rules", "list", "--json"]).json());
    assert!(operator_sees() && !operator_sees());
}
