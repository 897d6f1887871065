//! Promise 7 for Bluetooth peripherals: rules by address and by name, hidden readings, and `bridge`.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use super::{CURTAIN, NIGHT_LIGHT, THERMOMETER, simulated, start};
use crate::support::*;

/// A caller on the LAN, at the address that `bridge` has printed.
struct Neighbour(BufReader<TcpStream>);

impl Neighbour {
    /// Returns the connection and the hello.
    fn connect(published: &str) -> Option<(Self, Value)> {
        let stream = TcpStream::connect(published.split_once("tcp://").unwrap().1).ok()?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut neighbour = Self(BufReader::new(stream));
        let hello = neighbour.next()?;
        Some((neighbour, hello))
    }

    fn next(&mut self) -> Option<Value> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }

    /// Returns the reply, and the events that came before it.
    fn ask(&mut self, method: &str, params: Value) -> (Value, Vec<Value>) {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        writeln!(self.0.get_mut(), "{request}").unwrap();
        let mut events = Vec::new();
        loop {
            let message = self.next().unwrap();
            if message["id"] == 1 {
                return (message, events);
            }
            events.push(message);
        }
    }
}

#[test]
fn a_peripheral_is_denied_by_its_address_or_the_operators_name() {
    let rules = [
        "tool_deny = ['C2:DE:00:00:00:05']",
        "tool_deny = ['c2-de-00-00-00-05__stop']",
        "tool_deny = ['C2:DE:*']",
        "tool_deny = ['Blind']",
        "approve = ['blind__stop']",
        "devices.'C2:DE:00:00:00:05'.hidden = true",
        "devices.C2DE00000005.deny = ['stop']",
        "devices.Blind.hidden = true",
        "tool_allow = ['C2:DE:00:00:00:01']",
    ];
    let stops = |rule: &str| {
        let table = format!("[ble.peripherals.{CURTAIN}]\nname = 'Blind'\nallow_writes = true");
        let mut client = simulated().config(&format!("{rule}\n{table}")).serve();
        eventually("the house is heard", || !client.device(THERMOMETER).is_null());
        client.call("bmahs_read", json!({ "device": CURTAIN, "action": "read" }));
        client.call("bmahs_call", json!({ "device": CURTAIN, "action": "stop" }))["ok"] == true
    };
    for rule in rules {
        assert!(!stops(rule), "{rule}");
    }
    for rule in ["", "tool_allow = ['C2:DE:00:00:00:05']", "tool_allow = ['Blind']"] {
        assert!(stops(rule), "{rule}");
    }
}

#[test]
fn a_bridge_follows_the_policy_in_its_events_and_its_hello() {
    const STRAP: &str = "ble-c2de00000004";
    const WEATHER: &str = "ble-c2de00000003";
    let product = simulated();
    let (_bridge, mut lines) = start(&product, &["bridge", THERMOMETER, STRAP, WEATHER], &[]);
    let mut published = [(); 3].map(|()| lines.next().unwrap());
    published.sort();
    let [thermometer, mut weather, mut strap] = published.each_ref().map(|line| Neighbour::connect(line).unwrap().0);
    strap.ask("who", json!({}));
    assert_eq!(strap.next().unwrap()["method"], "event");

    product.rewrite_config(&format!("tool_deny = ['{STRAP}__read', '{THERMOMETER}__read']"));
    let offers = |action: &str| {
        let (_, hello) = Neighbour::connect(&published[2]).unwrap();
        hello["params"]["operations"].as_array().unwrap().iter().any(|operation| operation["name"] == action)
    };
    eventually("the hello has no read", || !offers("read"));
    assert!(!offers("watch"));
    let mut denied = [thermometer, strap];
    for neighbour in &mut denied {
        neighbour.ask("who", json!({}));
    }
    // All three change at least every ten seconds, so the other two have had news by the end of this watch.
    let (watched, _) = weather.ask("watch", json!({ "seconds": 12 }));
    assert!(!watched["result"]["updates"].as_array().unwrap().is_empty(), "{watched}");
    for neighbour in &mut denied {
        assert_eq!(neighbour.ask("who", json!({})).1, [] as [Value; 0]);
    }

    product.rewrite_config(&format!("devices.{STRAP}.hidden = true"));
    eventually("it is withdrawn", || Neighbour::connect(&published[2]).is_none());
    product.rewrite_config("# none");
    let again = lines.next().unwrap();
    assert!(again.starts_with(STRAP) && Neighbour::connect(&again).is_some());
}

#[test]
fn a_bridge_audits_each_caller_as_itself_and_shows_it_no_path() {
    let product = simulated();
    let (_bridge, mut lines) = start(&product, &["bridge", CURTAIN, "--allow-control"], &[]);
    let (mut neighbour, _) = Neighbour::connect(&lines.next().unwrap()).unwrap();
    for agent in ["attic", "bmahs-mcp-cli"] {
        let (reply, _) = neighbour.ask("stop", json!({ "agent": agent }));
        assert!(reply["error"]["message"].as_str().unwrap().contains("`bmahs-mcp device set "), "{reply}");
    }
    let owners = || {
        let trail = product.run(&["audit", "--json"]).stdout;
        trail.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["owner"].take()).collect::<Vec<_>>()
    };
    eventually("both calls are recorded", || owners().len() == 2);
    assert_eq!(owners(), ["lan:attic", "lan:bmahs-mcp-cli"]);
}

#[test]
fn a_peripheral_is_restricted_by_the_name_that_it_advertises_whatever_else_it_is_called() {
    let table = format!("[ble.peripherals.{CURTAIN}]\nname = 'Blind'\nallow_writes = true");
    let product = simulated().config(&format!("tool_deny = ['Study curtain__stop', 'Night light']\n{table}"));
    let mut client = product.serve();
    client.ok("bmahs_read", json!({ "device": CURTAIN, "action": "read" }));
    assert_eq!(client.call("bmahs_call", json!({ "device": "Blind", "action": "stop" }))["reason"], "policy");
    let raw = json!({ "peripheral": CURTAIN, "characteristic": "cba20002-224d-11e6-9fb8-0002a5d5c51b", "hex": "57" });
    assert_eq!(client.call("ble__write", raw)["reason"], "policy");
    // The night light is no device, so only the adapter knows its name.
    let probed = product.run(&["ctl", "ble", "probe", "--arg", &format!("peripheral={NIGHT_LIGHT}")]).json();
    assert_eq!(probed["reason"], "policy", "{probed}");

    let mut client = simulated().config("devices.'Night light'.hidden = true").serve();
    let scan = client.ok("ble__scan", json!({ "seconds": 1 })).to_string();
    assert!(scan.contains("Study curtain") && !scan.contains("Night light"), "{scan}");
    assert_eq!(client.call("ble__inspect", json!({ "peripheral": NIGHT_LIGHT }))["ok"], false);
}

#[test]
fn denying_read_hides_the_readings_by_every_route() {
    let product = simulated();
    let mut client = product.serve();
    let on = |action: &str, args: Value| json!({ "device": "ble", "action": action, "args": args });
    let reply = "cba20003-224d-11e6-9fb8-0002a5d5c51b";
    let subscribe = json!({ "peripheral": CURTAIN, "characteristic": reply, "background": true });
    let subscription = client.ok("ble__subscribe", subscribe)["subscription"].clone();
    let looks = [
        on("scan", json!({ "seconds": 0, "name_contains": "curtain" })),
        on("scan", json!({ "seconds": 0, "name_contains": "curtain", "full": true })),
        on("inspect", json!({ "peripheral": CURTAIN, "full": true })),
    ];
    let reads = [
        json!({ "device": CURTAIN, "action": "read" }),
        json!({ "device": CURTAIN, "action": "watch", "args": { "seconds": 0.1 } }),
        json!({ "device": CURTAIN, "action": "history" }),
        on("notifications", json!({ "subscription": subscription, "cursor": 0 })),
    ];
    for is_denied in [false, true] {
        if is_denied {
            product.rewrite_config("tool_deny = ['ble-*__read']");
            eventually("read is denied", || client.call("bmahs_call", reads[0].clone())["ok"] == false);
        }
        for read in &reads {
            assert_eq!(client.call("bmahs_call", read.clone())["ok"], !is_denied, "{read}");
        }
        for look in &looks {
            let shown = client.ok("bmahs_call", look.clone()).to_string();
            assert!(shown.contains("Study curtain"), "{shown}");
            assert_eq!(shown.contains("63c050"), !is_denied, "{shown}");
            assert!(!is_denied || !shown.contains("battery"), "{shown}");
        }
    }
    assert!(client.device_tools().iter().all(|tool| !tool.ends_with("__watch") && !tool.ends_with("__history")));
    let wait = json!({ "cursor": "0", "seconds": 0, "kinds": ["readings", "reported"] });
    let events = client.ok("bmahs_wait", wait)["events"].take();
    assert!(events.as_array().unwrap().iter().all(|event| event["event"] == "missed"), "{events}");
}

#[test]
fn a_read_that_needs_approval_needs_it_as_a_watch_too() {
    let mut client = simulated().config("approve = ['Bedroom thermometer__read']").serve();
    for action in ["read", "watch", "history"] {
        assert_eq!(client.call("bmahs_read", json!({ "device": THERMOMETER, "action": action }))["reason"], "approval");
    }
}

#[test]
fn promise_7_an_agent_cannot_take_away_the_name_that_a_rule_goes_by() {
    let product = simulated();
    let adapter = |action: &str, args: Value| json!({ "device": "ble", "action": action, "args": args });
    let name = |name: &str| adapter("add", json!({ "peripheral": CURTAIN, "name": name }));
    product.serve().ok("bmahs_call", name("Garage door"));
    let rules = [
        "approve = ['Garage door__move']",
        "tool_deny = ['garage door__st*']",
        "tool_deny = ['Garage *stop']",
        "devices.'Garage door'.deny = ['move']",
    ];
    for rule in rules {
        product.rewrite_config(rule);
        let mut client = product.serve();
        client.ok("bmahs_read", json!({ "device": CURTAIN, "action": "read" }));
        let refusal = client.fails("denied", "bmahs_call", name("Something else"));
        assert!(refusal["error"].as_str().unwrap().contains("has not approved"), "{rule}: {refusal}");
        client.ok("bmahs_call", adapter("forget", json!({ "peripheral": CURTAIN })));
        assert_eq!(client.ok("bmahs_call", adapter("add", json!({ "peripheral": CURTAIN })))["name"], "Garage door");
    }
    product.rewrite_config("approve = ['*__move']");
    product.serve().ok("bmahs_call", name("Something else"));
}

#[test]
fn promise_7_readings_that_need_approval_come_by_no_event_or_scan() {
    let events = |product: &Product| {
        let mut client = product.serve();
        let wanted = json!({ "device": "ble-c2de00000004", "kinds": ["readings"], "cursor": "0", "seconds": 3 });
        let scan = client.ok("ble__scan", json!({ "seconds": 0, "name_contains": "bedroom" }));
        let events = client.ok("bmahs_wait", wanted)["events"].to_string();
        [events.contains("heart_rate"), scan.to_string().contains("temperature")]
    };
    assert_eq!(events(&simulated()), [true, true]);
    assert_eq!(events(&simulated().config("approve = ['*__read']")), [false, false]);
}

#[test]
fn a_bridge_follows_a_rule_on_the_id_that_it_publishes() {
    let rules = format!("tool_deny = ['{CURTAIN}-via-pi__stop']\ndevices.{CURTAIN}-via-pi.deny = ['move']");
    let product = simulated().config(&format!("{rules}\nble.allow_writes = ['{CURTAIN}']"));
    for (via, is_allowed) in [("pi", false), ("attic", true)] {
        let (_bridge, mut lines) = start(&product, &["bridge", CURTAIN, "--allow-control", "--via", via], &[]);
        let (mut neighbour, hello) = Neighbour::connect(&lines.next().unwrap()).unwrap();
        let operations = hello["params"]["operations"].as_array().unwrap();
        assert_eq!(operations.iter().any(|operation| operation["name"] == "move"), is_allowed, "{hello}");
        let (reply, _) = neighbour.ask("stop", json!({ "agent": "hub" }));
        assert_eq!(reply["error"].is_null(), is_allowed, "{reply}");
    }
}

#[test]
fn promise_1_an_agent_cannot_give_a_peripheral_a_name_that_selects_another_device() {
    let mut client = simulated().config("devices.absent.alias = 'Porch'").serve();
    client.ok("bmahs_read", json!({ "device": THERMOMETER, "action": "read" }));
    let name =
        |name: &str| json!({ "device": "ble", "action": "add", "args": { "peripheral": CURTAIN, "name": name } });
    for taken in ["bedroom THERMOMETER", THERMOMETER, "C2:DE:00:00:00:01", "Porch", "ble"] {
        client.fails("denied", "bmahs_call", name(taken));
    }
    for free in ["Blind", "Blind", "blind"] {
        client.ok("bmahs_call", name(free));
    }
}
