//! Promise 8: one bad device harms only itself.

use crate::support::*;

#[test]
fn promise_8_bad_hellos_fail_with_their_reason_and_delay_nobody() {
    let crowded = (0..512).fold(Mock::new("crowded"), |mock, n| mock.operation(&format!("op{n}"), json!([])));
    let bad = [
        (Mock::new("x").greeting("SSH-2.0-OpenSSH\r\n"), "not a JSON object"),
        (Mock::new("x").greeting("{\"hello\":1}\n"), "not a BMAHS hello"),
        (Mock::new("x").greeting(vec![b'x'; 2 << 20]), "over 1 MiB"),
        (Mock::new("x").greeting(format!("{{\"a\":{}\n", "[".repeat(200))), "recursion limit"),
        (Mock::new("x").edit(|hello| hello["protocol"] = "bmahs/2.0".into()), "another major version"),
        (Mock::new("x\n"), "the id must be"),
        (crowded, "the limit is 512"),
    ];
    let (silent, lamp) = (Mock::new("silent").greeting(""), Mock::new("lamp"));
    let all: Vec<_> = bad.iter().map(|(mock, _)| mock).chain([&silent, &lamp]).collect();
    let mut client = Product::new(&all).expecting(1).serve();
    client.ok("lamp__on", json!({}));
    eventually("each is tried twice", || bad.iter().all(|(mock, _)| mock.connections().0 > 1));
    assert_eq!(client.ok("bmahs_devices", json!({}))["total"], 1);
    client.close_input();
    let log = client.exit().1;
    for (mock, reason) in &bad {
        assert!(log.lines().any(|line| line.contains(&mock.address()) && line.contains(reason)), "{reason}: {log}");
    }
}

#[test]
fn promise_8_huge_hellos_are_refused_once_they_have_had_their_share_of_memory() {
    // Each is under 1 MiB on the wire, and some 30 MB in memory.
    let huge = |n: usize| {
        let choices = json!([{ "name": "n", "type": "int", "enum": vec![n; 500_000] }]);
        Mock::new(&format!("huge-{n}")).operation("pick", choices)
    };
    let lamp = Mock::new("lamp");
    let mut addresses = vec![lamp.address()];
    let config = |addresses: &[String]| format!("static_devices = {}", json!(addresses));
    let product = Product::new(&[]).config(&config(&addresses)).expecting(1);
    let mut client = product.serve();
    // They come one at a time, or on a busy machine the last would time out while the others are parsed.
    for n in 0..4 {
        addresses.push(huge(n).address());
        product.rewrite_config(&config(&addresses));
        client.await_devices(addresses.len());
    }
    let one_too_many = huge(4);
    addresses.push(one_too_many.address());
    product.rewrite_config(&config(&addresses));
    eventually("it is tried again", || one_too_many.connections().0 > 1);
    client.ok("lamp__on", json!({}));
    assert_eq!(client.ok("bmahs_devices", json!({}))["total"], 5);
    client.close_input();
    assert!(client.exit().1.contains("does not fit in the memory left for hellos"));
}

#[test]
fn promise_8_a_flooding_or_stuck_device_holds_up_no_other() {
    let event = b"{\"jsonrpc\":\"2.0\",\"method\":\"event\",\"params\":{\"event\":\"x\"}}\n".repeat(100);
    let flood = Mock::new("flood").on("on", move |_, wire| while wire.raw(&event) {});
    let huge = Mock::new("huge").on("on", |_, wire| wire.ok(json!({ "x": "x".repeat(1 << 20) })));
    let (stuck, lamp) = (Mock::new("stuck").on("on", |_, _| {}), Mock::new("lamp"));
    let mut client = Product::new(&[&flood, &huge, &stuck, &lamp]).env("BMAHS_CALL_TIMEOUT", "600").serve();
    client.begin("flood__on", json!({}));
    client.begin("stuck__on", json!({}));
    flood.await_action("on");
    assert!(client.fails("outcome-unknown", "huge__on", json!({}))["error"].as_str().unwrap().contains("over 1 MiB"));
    client.ok("huge__off", json!({}));
    for _ in 0..20 {
        client.ok("lamp__on", json!({}));
    }
}

#[test]
fn promise_8_no_declaration_yields_a_schema_outside_the_portable_subset() {
    fn check(schema: &Value) {
        for (keyword, value) in schema.as_object().unwrap() {
            match &**keyword {
                "type" => assert!(
                    ["object", "array", "string", "integer", "number", "boolean"].contains(&value.as_str().unwrap())
                ),
                "description" => assert!(value.as_str().unwrap().len() < 2000),
                "minimum" | "maximum" => assert!(value.is_number()),
                "enum" => assert!(schema["type"] == "string" && value.as_array().unwrap().iter().all(Value::is_string)),
                "required" => assert!(
                    value
                        .as_array()
                        .unwrap()
                        .iter()
                        .all(|name| schema["properties"][name.as_str().unwrap()].is_object())
                ),
                "items" => check(value),
                "additionalProperties" => assert!(*value == true && schema["type"] == "object"),
                "properties" => {
                    for (name, property) in value.as_object().unwrap() {
                        assert!(
                            name.len() <= 64 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b)),
                            "{name}"
                        );
                        check(property);
                    }
                }
                other => panic!("{other}"),
            }
        }
        assert_eq!(schema["type"] == "array", schema.get("items").is_some());
    }
    let mut rng = fastrand::Rng::with_seed(7);
    let names = ["a", "A", "a b", "a-b", "a_b", "$ref", "名", "", "__proto__", &"n".repeat(200)].map(Value::from);
    let kinds = json!(["int", "float", "array", "object", "bool", "string", "anyOf", ["int", "null"], null]);
    let junk = json!([null, 1, -1.5, "x", "x".repeat(5000), true, [], [1, "a", null], ["a", "a"], {}, [[]]]);
    let mut pick = |from: &Value| rng.choice(from.as_array().unwrap()).unwrap().clone();
    let mut lamp = Mock::new(&"灯".repeat(60)).edit(|hello| hello["summary"] = "长".repeat(9000).into());
    for n in 0..40 {
        let mut arg = || {
            let mut arg = json!({ "name": pick(&json!(names)), "type": pick(&kinds) });
            for key in ["required", "min", "max", "enum", "default", "example", "unit", "description"] {
                arg[key] = pick(&junk);
            }
            arg
        };
        let args = json!([arg(), arg(), arg(), arg()]);
        lamp = lamp.operation(&format!("{}{}", names[n % 10].as_str().unwrap(), n / 10), args);
    }
    let mut client = Product::new(&[&lamp]).serve();
    let (tools, mut distinct) = (client.tools(), std::collections::HashSet::new());
    assert_eq!(client.device_tools().len(), 43);
    for tool in tools.iter().chain(&Product::new(&[]).demo().tools()[tools.len() - 43..]) {
        let name = tool["name"].as_str().unwrap();
        assert!(name.len() <= 46 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b)), "{name}");
        assert!(distinct.insert(name.to_lowercase().replace('-', "_")), "{name}");
        assert!((1..=2000).contains(&tool["description"].as_str().unwrap().len()));
        check(&tool["inputSchema"]);
    }
}

#[test]
fn a_large_result_is_cut_to_valid_json_for_a_model_but_not_for_ctl() {
    let lamp = Mock::new("lamp").on("status", |_, wire| wire.ok(json!({ "log": "灯".repeat(200_000), "level": 3 })));
    let product = Product::new(&[&lamp]);
    let result = product.serve().ok("lamp__status", json!({}));
    assert!(result.to_string().len() <= 64 << 10 && result["level"] == 3 && result["truncated"].is_string());
    assert_eq!(product.run(&["ctl", "lamp", "status"]).json()["log"].as_str().unwrap().len(), 600_000);
}
