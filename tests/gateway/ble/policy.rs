//! Promise 7 for Bluetooth peripherals: rules by address and by name, hidden readings, and `bridge`.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use super::{CURTAIN, THERMOMETER, simulated, start};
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
fn a_refused_write_names_the_file_and_the_lines_that_grant_it() {
    let product = simulated();
    let refusal = product.run(&["ctl", CURTAIN, "stop"]).json();
    let message = refusal["error"].as_str().unwrap();
    assert!(message.contains(product.home().join("config.toml").to_str().unwrap()), "{message}");
    let quoted: Vec<_> = message.split('`').collect();
    product.rewrite_config(&format!("{}\n{}", quoted[3], quoted[1]));
    let mut client = product.serve();
    client.ok("bmahs_read", json!({ "device": CURTAIN, "action": "read" }));
    client.ok("bmahs_call", json!({ "device": CURTAIN, "action": "stop" }));
}

#[test]
fn a_bridge_follows_the_policy_in_its_events_and_its_hello() {
    const STRAP: &str = "ble-c2de00000004";
    let product = simulated();
    let (_bridge, mut lines) = start(&product, &["bridge", STRAP, THERMOMETER], &[]);
    let mut published = [lines.next().unwrap(), lines.next().unwrap()];
    published.sort();
    let [mut allowed, mut denied] = published.each_ref().map(|line| Neighbour::connect(line).unwrap().0);
    denied.ask("who", json!({}));
    assert_eq!(denied.next().unwrap()["method"], "event");

    product.rewrite_config(&format!("devices.{STRAP}.deny = ['read']"));
    let offers = |action: &str| {
        let (_, hello) = Neighbour::connect(&published[1]).unwrap();
        hello["params"]["operations"].as_array().unwrap().iter().any(|operation| operation["name"] == action)
    };
    eventually("the hello has no read", || !offers("read"));
    assert!(!offers("watch"));
    denied.ask("who", json!({}));
    // The strap's numbers make an event every five seconds, and this takes longer.
    let (watched, _) = allowed.ask("watch", json!({ "seconds": 7 }));
    assert!(watched["result"]["updates"].is_array(), "{watched}");
    assert_eq!(denied.ask("who", json!({})).1, [] as [Value; 0]);

    product.rewrite_config(&format!("devices.{STRAP}.hidden = true"));
    eventually("it is withdrawn", || Neighbour::connect(&published[1]).is_none());
    product.rewrite_config("");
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
        assert!(reply["error"]["message"].as_str().unwrap().contains("the bridge's config file"), "{reply}");
    }
    let owners = || {
        let trail = product.run(&["audit", "--json"]).stdout;
        trail.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["owner"].take()).collect::<Vec<_>>()
    };
    eventually("both calls are recorded", || owners().len() == 2);
    assert_eq!(owners(), ["lan:attic", "lan:bmahs-mcp-cli"]);
}
