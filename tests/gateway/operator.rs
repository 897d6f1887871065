//! What the operator says of devices in the config file, and changing it while the gateway runs.

use crate::support::*;

#[test]
fn promise_1_an_alias_selects_its_device_and_no_impostor() {
    let (lamp, impostor) = (Mock::new("lamp-7"), Mock::new("x").edit(|hello| hello["name"] = "Porch".into()));
    let (oven, namesake) = (Mock::new("oven"), Mock::new("cooker"));
    let config = "[devices.LAMP-7]\nalias = 'Porch'\n[devices.absent]\nalias = ['The x', 'The oven']\n[devices.oven]\nalias = 'cooker'";
    let mut client = Product::new(&[&lamp, &impostor, &oven, &namesake]).config(config).serve();
    assert_eq!(client.ok("bmahs_call", json!({ "device": " porch", "action": "on" }))["device"], "lamp-7");
    for unclear in ["The oven", "cooker"] {
        client.fails("bad-arg", "bmahs_call", json!({ "device": unclear, "action": "on" }));
    }
    assert_eq!([&lamp, &impostor, &oven, &namesake].map(|device| device.actions().len()), [1, 0, 0, 0]);
}

#[test]
fn rooms_and_aliases_serve_filters_and_rights() {
    let (a, b, c) = (Mock::new("a"), Mock::new("b"), Mock::new("c"));
    let config = "tool_deny = ['room:nursery', 'room:kitchen__set', 'kettle__off']\n\
        [devices.a]\nroom = 'Kitchen'\nalias = 'Kettle'\n[devices.b]\nroom = 'Nursery'\n[devices.c]\ndeny = 'o*'\nread_only = 'set'";
    let mut client = Product::new(&[&a, &b, &c]).config(config).serve();
    assert_eq!(client.device_tools(), ["a__on", "a__status", "c__status", "c__set"]);
    let kitchen = client.ok("bmahs_devices", json!({ "room": "kitchen" }));
    assert_eq!((&kitchen["count"], &kitchen["devices"][0]["aliases"]), (&json!(1), &json!(["Kettle"])));
    assert_eq!(client.ok("bmahs_devices", json!({ "query": "kettle" }))["devices"][0]["room"], "Kitchen");
    client.fails("gateway", "a__off", json!({}));
    client.ok("bmahs_read", json!({ "device": "c", "action": "set", "args": { "level": 1 } }));
}

#[test]
fn promise_7_a_rule_holds_however_its_letters_were_typed() {
    let devices = ["a", "b", "c", "d", "e"].map(Mock::new);
    let config = "tool_deny = ['room:Ku\u{308}che', 'room:КУХНЯ__*', 'Éclairage\u{a0}du bas', 'ΦΩΣ*__*']\n\
        [devices]\na.room = 'küche'\nb.room = 'Кухня'\nc.alias = 'éclairage du bas'\nd.alias = 'φωσφόρος'\n\
        e = { room = 'Kuche', alias = 'Be\u{301}be\u{301}' }";
    let mut client = Product::new(&devices.each_ref()).config(config).expecting(1).serve();
    for device in ["a", "b", "c", "d"] {
        assert_eq!(client.call("bmahs_call", json!({ "device": device, "action": "on" }))["ok"], false, "{device}");
    }
    client.ok("bmahs_call", json!({ "device": "BÉBÉ", "action": "on" }));
    assert_eq!(devices.map(|device| device.actions().contains(&"on".into())), [false, false, false, false, true]);
}

#[test]
fn promise_7_a_hidden_device_does_not_exist_for_any_front_end() {
    let (safe, lamp) = (Mock::new("safe"), Mock::new("lamp"));
    let namesake = Mock::new("box").edit(|hello| hello["name"] = "safe".into());
    let product = Product::new(&[&safe, &lamp, &namesake]).config("[devices.safe]\nhidden = true").expecting(1);
    let mut client = product.serve();
    client.ok("bmahs_refresh", json!({}));
    assert_eq!(client.ok("bmahs_devices", json!({}))["total"], 1);
    assert!(client.device_tools().iter().all(|tool| tool.starts_with("lamp")));
    assert_eq!(
        client.fails("bad-arg", "bmahs_call", json!({ "device": "safe", "action": "on" }))["candidates"],
        json!(["lamp (The lamp)"])
    );
    client.fails("bad-arg", "bmahs_describe", json!({ "device": "The safe" }));
    assert_eq!(client.request("tools/call", json!({ "name": "safe__on" }))["error"]["code"], -32602);
    assert_eq!(
        (product.run(&["ctl", "safe", "on"]).code, &product.run(&["discover", "--json"]).json()["count"]),
        (1, &json!(1))
    );
    assert!(safe.actions().is_empty() && namesake.actions().is_empty());
}

#[test]
fn a_pinned_device_is_listed_first_whenever_it_comes() {
    let (a, b, z) = (Mock::new("a"), Mock::new("b"), Mock::new("z"));
    let config = |devices: &[&Mock]| {
        format!(
            "max_tools = 8\nstatic_devices = {}\n[devices.z]\npinned = true",
            json!(devices.iter().map(|d| d.address()).collect::<Vec<_>>())
        )
    };
    let product = Product::new(&[]).config(&config(&[&a, &b])).expecting(2);
    let mut client = product.serve();
    assert_eq!(client.device_tools()[3], "b__on");
    product.rewrite_config(&config(&[&a, &b, &z]));
    client.await_devices(3);
    let listed = client.device_tools();
    assert_eq!((listed.len(), &*listed[0]), (7, "z__on"));
}

#[test]
fn policy_and_static_devices_change_without_a_restart() {
    let lock = Mock::new("lock").exclusive();
    let statics = format!("static_devices = ['{}']\n", lock.address());
    let product = Product::new(&[]).config(&statics).expecting(1);
    let mut client = product.serve();
    client.ok("lock__off", json!({}));
    client.tools();

    product.rewrite_config(&format!("{statics}tool_deny = 'off'"));
    client.notification("notifications/tools/list_changed");
    eventually("the tool goes", || !client.device_tools().contains(&"lock__off".to_owned()));
    client.fails("gateway", "lock__off", json!({}));

    // Neither a mistake nor a missing file lifts the ban.
    product.rewrite_config(&format!("{statics}tool_denny = 'off'"));
    client.await_log("it was not reloaded", 1);
    std::fs::remove_file(product.home().join("config.toml")).unwrap();
    client.await_log("it was not reloaded", 2);
    client.fails("gateway", "lock__off", json!({}));

    product.rewrite_config("# none");
    eventually("the device goes", || client.device("lock").is_null());
    assert_eq!(lock.actions(), ["occupy", "off", "release"]);
}

#[test]
fn a_mistake_in_a_devices_table_stops_start_up() {
    let cases =
        [("[devices.a]\nhiden = true", "hiden"), ("[devices.a]\nalias = 'x'\n[devices.b]\nalias = 'X'", "given twice")];
    for (config, said) in cases {
        let ran = Product::new(&[]).config(config).run(&["--demo", "discover"]);
        assert!(ran.code == 1 && ran.stderr.contains(said), "{}", ran.stderr);
    }
}

#[test]
fn promise_7_a_rule_that_can_never_match_stops_start_up() {
    let cases = [
        ("tool_deny = ['*__unlock, *__open']", "quotes of its own"),
        ("approve = ['unlock; open']", "quotes of its own"),
        ("[devices.lamp]\nroom = 'Hall'\napprove = ['*__unlock']", "put `approve = [...]` at the top"),
        ("[devices.lamp]\ndeny = ['door__unlock']", "put `tool_deny = [...]` at the top"),
        ("[devices.lamp]\ndeny = ['room:hall']", "at the top"),
        ("[devices.lamp]\ntool_deny = ['on']", "above the first [table]"),
        ("tool_deny = ['']", "it is empty"),
        ("tool_deny = ['room: ']", "names no room"),
        ("tool_deny = ['__unlock']", "write `*__`"),
        ("tool_deny = ['door__']", "write `__*`"),
        ("tool_deny = ['tcp://10.0.0.5:9527']", "named by its id"),
        ("[devices.'10.0.0.5:9527']\nhidden = true", "named by its id"),
        ("tool_deny = ['*__release']", "always be released"),
        ("tool_deny = ['occupy']", "takes its own lease"),
        ("[devices.door]\ndeny = ['*occupy*']", "takes its own lease"),
        ("approve = ['door__occupy']", "own operations"),
    ];
    for (config, said) in cases {
        let ran = Product::new(&[]).config(config).run(&["--demo", "ctl", "demo-light", "on"]);
        assert!(ran.code == 1 && ran.stderr.contains(said), "{config}: {}", ran.stderr);
    }
    let ran = Product::new(&[]).run(&["token", "add", "kids", "--deny", "door__"]);
    assert!(ran.code == 1 && ran.stdout.is_empty() && ran.stderr.contains("can never match"), "{}", ran.stderr);
}

#[test]
fn promise_7_a_rule_holds_with_stray_spaces_a_tool_name_or_a_comma_in_an_alias() {
    let rules = [
        "tool_deny = ['room: hall']",
        "tool_deny = [' Room : hall __ on ']",
        "tool_deny = ['door __ on']",
        "tool_deny = ['Door, front']",
        "tool_deny = ['Door [1]__on']",
        "devices.'Door, front'.deny = ['on']",
        "devices.door.deny = ['door__on']",
        "devices.door.approve = ['Door, front__o*']",
    ];
    let door = Mock::new("door");
    for rule in rules {
        let config = format!("{rule}\ndevices.door.room = 'Hall'\ndevices.door.alias = ['Door, front', 'Door [1]']");
        let result = Product::new(&[&door]).config(&config).run(&["ctl", "door", "on"]).json();
        assert_eq!(result["code"], "gateway", "{rule}");
    }
    assert!(door.actions().is_empty());
}

#[test]
fn a_room_that_no_device_has_is_answered_with_those_there_are() {
    let (lamp, safe) = (Mock::new("lamp"), Mock::new("safe"));
    let note = |config: &str| {
        let config = format!("{config}\ndevices.safe = {{ room = 'Vault', hidden = true }}");
        let mut client = Product::new(&[&lamp, &safe]).config(&config).expecting(1).serve();
        client.ok("bmahs_devices", json!({ "room": "kitchen" }))["note"].as_str().unwrap().to_owned()
    };
    assert!(note("").contains("No rooms are set"));
    assert!(note("devices.lamp.room = 'Hall'").contains("The rooms are: Hall."));
}

/// A door whose hello calls it "Front door".
fn front_door() -> Mock {
    Mock::new("door").edit(|hello| hello["name"] = "Front door".into())
}

#[test]
fn promise_7_the_name_that_a_device_gives_itself_restricts_it() {
    let rules = [
        "tool_deny = ['Front door']",
        "tool_deny = ['front DOOR__on']",
        "tool_deny = ['Front d*']",
        "devices.'Front door'.deny = ['on']",
        "devices.'Front door'.hidden = true",
        "devices.'Front door'.room = 'Hall'\ntool_deny = ['room:hall']",
        "approve = ['Front door__on']",
        "devices.'Front door'.approve = ['on']",
    ];
    let (door, lamp) = (front_door(), Mock::new("lamp"));
    for rule in rules {
        let product = Product::new(&[&door, &lamp]).config(rule).expecting(if rule.contains("hidden") { 1 } else { 2 });
        let mut client = product.serve();
        client.ok("lamp__on", json!({}));
        for device in ["door", "Front door"] {
            assert_eq!(client.call("bmahs_call", json!({ "device": device, "action": "on" }))["ok"], false, "{rule}");
        }
        assert_eq!(product.run(&["ctl", "door", "on"]).code, 1, "{rule}");
        assert_eq!(client.device_tools().contains(&"door__on".into()), rule.contains("approve"), "{rule}");
    }
    assert!(!door.actions().contains(&"on".into()));
}

#[test]
fn promise_7_the_name_that_a_device_gives_itself_grants_it_nothing() {
    let door = front_door();
    let read = json!({ "device": "door", "action": "on" });
    for rule in ["read_only = ['Front door__on']", "devices.'Front door'.read_only = ['on']"] {
        Product::new(&[&door]).config(rule).serve().fails("bad-arg", "bmahs_read", read.clone());
    }
    for rule in
        ["tool_allow = ['Front door', 'Front*__*']", "tool_allow = ['room:hall']\ndevices.'Front door'.room = 'Hall'"]
    {
        assert_eq!(Product::new(&[&door]).config(rule).run(&["ctl", "door", "on"]).json()["reason"], "policy");
    }
    assert!(door.actions().is_empty());
    // Nor is a pattern for actions taken for one for names.
    Product::new(&[&door]).config("tool_deny = ['*__fr*']").serve().ok("door__on", json!({}));
}

#[test]
fn promise_7_a_tokens_patterns_take_a_devices_own_name_only_to_deny() {
    let (door, lamp) = (front_door(), Mock::new("lamp"));
    let product = Product::new(&[&door, &lamp]);
    let all = product.token(&["all"]);
    let tokens = [product.token(&["a", "--deny", "Front door"]), product.token(&["b", "--allow", "Front door,lamp"])];
    let served = product.http(&[]);
    served.bearer(&all).seeing(2);
    for token in tokens {
        let run = |args: &[&str]| product.run(&[args, &["--gateway", &served.url(), "--token", &token]].concat());
        assert_eq!(run(&["discover", "--json"]).json()["count"], 1);
        assert_eq!([run(&["ctl", "door", "on"]).code, run(&["ctl", "lamp", "on"]).code], [1, 0]);
    }
    assert!(door.actions().is_empty());
}

#[test]
fn promise_7_a_device_that_is_hidden_by_name_stays_so_in_events_after_it_has_left() {
    let (door, lamp) = (front_door(), Mock::new("lamp"));
    let hidden = "devices.'Front door'.hidden = true";
    let statics = format!("static_devices = ['{}', '{}']", door.address(), lamp.address());
    let product = Product::new(&[]).config(&statics).expecting(2);
    let mut client = product.serve();
    product.rewrite_config(hidden);
    eventually("both have left", || client.device("lamp").is_null());
    let events = client.ok("bmahs_wait", json!({ "cursor": "0", "seconds": 0 }))["events"].to_string();
    assert!(events.contains("lamp") && !events.contains("door"), "{events}");
}

#[test]
fn promise_7_a_wildcard_restricts_by_a_name_as_by_an_id_and_grants_nothing_by_it() {
    let lamp = Mock::new("esp-77a1").edit(|hello| hello["name"] = "Nursery lamp [2]".into());
    let switches = |rule: &str| {
        let product = Product::new(&[&lamp]).config(&format!("{rule}\n[devices.esp-77a1]\nroom = 'Hall [1]'"));
        product.run(&["ctl", "esp-77a1", "on"]).json()["ok"] == true
    };
    let rules = [
        "tool_deny = ['*lamp*']",
        "approve = ['*lamp*']",
        "tool_deny = ['Nursery*']",
        "tool_deny = ['Nursery lamp [2]__*n']",
        "tool_deny = ['room:Hall [1]']",
        "tool_deny = ['room:Hall [1]__*n']",
        "tool_allow = ['*lamp*']",
    ];
    for rule in rules {
        assert!(!switches(rule), "{rule}");
    }
    for rule in ["tool_deny = ['*door*']", "tool_deny = ['*__nurs*']", "tool_deny = ['room:Hall [1]__off']"] {
        assert!(switches(rule), "{rule}");
    }
}
