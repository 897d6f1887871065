//! `check`, as far as it needs no multicast.

mod description;
mod device;
mod faults;
mod streams;

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
};

use device::{Device, TOKEN};

use crate::support::*;

const CALL: &str = "--allow-call=set:level=7";

fn start(device: &Device, flags: &[&str]) -> (Child, Product) {
    let product = Product::new(&[]);
    let address = format!("tcp://{}", device.address);
    let mut command = product.command(&[&["check", &address, "--json"], flags].concat());
    (command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(), product)
}

/// Returns the exit status and the report. It restarts the device when the check asks for that.
fn finish(device: &Device, (mut child, _product): (Child, Product)) -> (i32, Value) {
    let prompts = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let output = std::thread::scope(|scope| {
        scope.spawn(|| {
            for prompt in prompts {
                match prompt.split(' ').next() {
                    Some("Stop") => device.switch_off(),
                    Some("Start") => device.switch_on(),
                    _ => assert!(prompt.starts_with("Waiting"), "{prompt}"),
                }
            }
        });
        child.wait_with_output().unwrap()
    });
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!text.contains(TOKEN), "{text}");
    let others = text.replace(&format!("tcp://{}", device.address), "");
    assert!(!others.contains("tcp://127.0.0.1"), "{text}");
    (output.status.code().unwrap(), serde_json::from_str(&text).unwrap())
}

/// Returns the points that have this verdict, such as "D9 labels", in the report's order.
fn points(report: &Value, verdict: &str) -> Vec<String> {
    let mut found = Vec::new();
    for rule in report["rules"].as_array().unwrap() {
        let points = rule["points"].as_array().unwrap().iter().filter(|point| point["verdict"] == verdict);
        found.extend(
            points.map(|point| format!("{} {}", rule["id"].as_str().unwrap(), point["name"].as_str().unwrap())),
        );
    }
    found
}

fn verdict(report: &Value, rule: usize) -> &str {
    report["rules"][rule - 1]["verdict"].as_str().unwrap()
}

#[test]
fn without_a_flag_nothing_is_operated_and_nothing_unseen_passes() {
    for is_exclusive in [true, false] {
        let device = Device::start(is_exclusive, "");
        let (code, report) = finish(&device, start(&device, &[]));
        assert_eq!((code, &report["ok"]), (0, &json!(true)), "{report:#}");
        assert_eq!(device.state().done, [""; 0]);
        assert_eq!(device.state().holder, None);
        let with = |wanted| (1..=24).filter(|rule| verdict(&report, *rule) == wanted).collect::<Vec<_>>();
        assert_eq!(with("pass"), if is_exclusive { vec![8, 9, 12, 14] } else { vec![8, 9, 10, 12, 14] });
        assert_eq!(with("not-applicable"), if is_exclusive { vec![16] } else { vec![17, 21] });
        for point in report["rules"].as_array().unwrap().iter().flat_map(|rule| rule["points"].as_array().unwrap()) {
            let reasons = point["reasons"].as_array().unwrap();
            assert_eq!(reasons.is_empty(), point["verdict"] == "pass", "{point}");
            assert!(!reasons.contains(&json!("The check ended before this.")), "{point}");
        }
    }
}

#[test]
fn each_flag_allows_only_what_it_names() {
    let cases: [(_, &[_]); 4] = [
        ("--allow-occupy", &[]),
        (CALL, &["set"]),
        ("--allow-screen", &["ui.start", "ui.stop"]),
        ("--allow-streams", &["stream.start", "stream.stop"]),
    ];
    let started = cases.map(|(flag, allowed)| {
        let device = Device::start(true, "");
        (start(&device, &[flag]), device, allowed)
    });
    for (running, device, allowed) in started {
        assert_eq!(finish(&device, running).0, 0);
        let mut done = device.state().done.clone();
        done.retain(|method| method != "occupy" && method != "release");
        done.sort();
        done.dedup();
        assert_eq!(done, allowed);
    }
}

#[test]
fn a_device_that_another_agent_holds_is_left_alone() {
    let device = Device::start(true, "takeover");
    device.occupy_as("neighbour");
    let (code, report) = finish(&device, start(&device, &[CALL, "--allow-screen", "--allow-streams", "--slow"]));
    assert_eq!((code, verdict(&report, 17)), (0, "partial"), "{report:#}");
    assert_eq!(device.state().done, [""; 0]);
    assert_eq!(device.state().holder.as_deref(), Some("neighbour"));
}

#[test]
fn a_wrong_permission_stops_the_check_before_anything_is_sent() {
    let device = Device::start(true, "");
    let address = format!("tcp://{}", device.address);
    let product = Product::new(&[]).env("BMAHS_TOOL_DENY", "*__unlock");
    let cases = [
        ("sett", "no such action"),
        ("set", "`level` is required"),
        ("set:level=101", "from 0 to 100"),
        ("ui.start", "--allow-screen"),
        ("unlock:person=approves", "configuration denies"),
    ];
    for (call, complaint) in cases {
        let ran = product.run(&["check", &address, "--allow-call", call]);
        assert!(ran.code == 1 && ran.stderr.contains(complaint), "{}", ran.stderr);
    }
    assert_eq!(device.state().done, [""; 0]);
    assert!(product.run(&["check", "gadget"]).stderr.contains("no device with the id \"gadget\""));
    assert!(product.run(&["check", "127.0.0.1:1"]).stderr.contains("tcp://host:port"));
}

#[cfg(unix)]
#[test]
fn an_interrupted_check_gives_the_device_back() {
    // While the token is on its way, while a stream is open, and while a person is asked.
    let cases = [
        ("slow to grant", "--allow-occupy", "occupy"),
        ("", "--allow-streams", "stream.start"),
        ("", "--allow-call=unlock:person=absent", "release"),
    ];
    for (fault, flag, moment) in cases {
        let device = Device::start(true, fault);
        let running = start(&device, &[flag, "--slow"]);
        eventually(moment, || {
            let state = device.state();
            state.holder.is_some() && state.done.iter().any(|method| method == moment)
        });
        signal(running.0.id(), "INT");
        let (code, report) = finish(&device, running);
        assert_eq!((code, &report["interrupted"], &report["left_held"]), (130, &json!(true), &Value::Null));
        assert_eq!(points(&report, "fail"), [""; 0]);
        assert!(points(&report, "untested").contains(&"D17 expires".into()));
        assert_eq!(device.state().holder, None);
        eventually("the streams end", || device.state().streams.is_empty());
    }
}

#[test]
fn a_device_that_stays_held_is_reported() {
    let device = Device::start(true, "never releases");
    let (code, report) = finish(&device, start(&device, &["--allow-occupy"]));
    assert!(code == 1 && report["left_held"].is_string(), "{report:#}");
}

#[test]
fn a_fault_is_shown_with_its_exchange_and_fix_and_stays_text() {
    let device = Device::start(false, "stack trace");
    let product = Product::new(&[]);
    let file = product.home().join("report.xml");
    let ran = product.run(&["check", &format!("tcp://{}", device.address), "--junit", file.to_str().unwrap()]);
    assert_eq!(ran.code, 1);
    let rows: Vec<_> = ran.stdout.lines().skip_while(|row| !row.starts_with("D12  FAIL")).map(str::trim).collect();
    assert_eq!(rows[1], "no-internals (must): FAIL");
    let labelled = |label| rows.iter().find(|row| row.starts_with(label)).unwrap();
    assert!(labelled("seen").contains("Traceback") && labelled("received").contains("Traceback"), "{}", ran.stdout);
    assert!(labelled("sent").contains("not JSON") && labelled("fix").contains("Keep stack traces"), "{}", ran.stdout);
    assert_eq!(ran.stdout.lines().filter(|row| row.starts_with('D')).count(), 24);

    let xml = std::fs::read_to_string(file).unwrap();
    for text in [&ran.stdout, &xml] {
        assert!(!text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'));
    }
    assert_eq!((xml.matches("<testsuite ").count(), xml.matches("</failure>").count()), (24, 1));
    assert!(!xml.contains('\u{ffff}') && xml.contains("<skipped message=\"Not tested. Discovery is turned off"));
}

#[test]
fn the_demo_devices_are_found_by_id() {
    let ran = Product::new(&[]).run(&["--demo", "check", "demo-lock", "--allow-call", "lock", "--json"]);
    let report = ran.json();
    assert_eq!((ran.code, points(&report, "warn")), (0, vec![]), "{report:#}");
    assert!(points(&report, "pass").contains(&"D17 first-control".into()));
}

#[test]
fn what_a_device_or_its_dialect_lacks_is_not_applicable_whatever_the_flags() {
    let report = Product::new(&[]).run(&["--demo", "check", "demo-switch", "--json"]).json();
    assert_eq!([16, 20, 21, 22, 23].map(|rule| verdict(&report, rule)), ["not-applicable"; 5]);
    let exempt = points(&report, "not-applicable");
    for point in ["D6 ends-streams", "D9 pipelining", "D15 no-register", "D17 says-occupied", "D19 stream-addresses"] {
        assert!(exempt.contains(&point.into()), "{point}");
    }
}

#[test]
fn what_it_operates_is_audited() {
    let device = Device::start(false, "");
    let product = Product::new(&[]);
    assert_eq!(product.run(&["check", &format!("tcp://{}", device.address), CALL]).code, 0);
    let trail = product.run(&["audit", "--json"]).stdout;
    let records: Vec<Value> = trail.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let done = records.iter().filter(|record| record["action"] == "set" && record["outcome"] == "ok");
    assert!(records.iter().all(|record| record["owner"].as_str().unwrap().starts_with("bmahs-mcp-check-")), "{trail}");
    assert_eq!(done.count(), device.state().done.len());
}
