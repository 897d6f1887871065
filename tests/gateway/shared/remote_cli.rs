//! `--gateway`: the commands give what they give without one.

use super::{controls, lock};
use crate::support::*;

/// A gateway that knows the devices, and a way to run commands on a machine that knows none.
fn remote(devices: &[&Mock]) -> (Product, Served, impl Fn(&[&str]) -> Ran + use<>) {
    let product = Product::new(devices);
    let served = product.http(&["--token", "sesame"]);
    served.bearer("sesame").seeing(devices.len() as u64);
    let (elsewhere, url) = (Product::new(&[]).env("BMAHS_GATEWAY_TOKEN", "sesame"), served.url());
    (product, served, move |args: &[&str]| {
        elsewhere.run(&[&["--gateway", url.trim_end_matches("/mcp")], args].concat())
    })
}

#[test]
fn ctl_prints_the_same_and_leaves_nothing_held() {
    let (lock, flat) =
        (lock(), Mock::new("flat").flat().operation("say", json!([{ "name": "text", "type": "string" }])));
    let (product, _served, run) = remote(&[&lock, &flat]);
    for args in [
        &["ctl", "The lock", "set", "--arg", "level=7", "--ttl", "20"][..],
        &["ctl", "lock", "set", "--arg", "level=700"],
        &["ctl", "lock", "sett"],
        &["ctl", "lock", "release"],
        &["ctl", "flat", "say", "--arg", "text=007"],
        &["ctl", "lok", "on"],
        &["discover", "--want", "light"],
        &["discover", "--want", "fan"],
    ] {
        let (there, here) = (run(args), product.run(args));
        assert_eq!((there.code, there.stdout), (here.code, here.stdout), "{args:?}: {}", there.stderr);
        assert!(!lock.is_held());
    }
    assert_eq!(controls(&lock), ["occupy", "set", "release"].repeat(2));
    assert_eq!((&lock.seen()[1].params["ttl"], &flat.seen()[1].params["text"]), (&json!(20), &json!("007")));
    assert!(run(&["ctl", "lock"]).stdout.contains("--arg level=..."));
}

#[test]
fn promise_6_a_kept_lease_is_taken_back_without_the_devices_token() {
    let lock = lock();
    let (_product, _served, run) = remote(&[&lock]);
    let kept = run(&["ctl", "lock", "on", "--no-release"]);
    assert!(lock.is_held() && !kept.stdout.contains(&lock.tokens()[0]));
    assert_eq!(run(&["ctl", "lock", "off"]).json()["code"], "occupied");
    let token = format!("token={}", kept.json()["token"].as_str().unwrap());
    assert!(run(&["ctl", "lock", "off", "--arg", &token]).code == 0 && lock.is_held());
    assert!(run(&["ctl", "lock", "release", "--arg", &token]).code == 0 && !lock.is_held());
    // The lease has ended, so the one that this takes is not the user's.
    assert!(run(&["ctl", "lock", "on", "--arg", &token]).code == 0 && !lock.is_held());
}

#[test]
fn promise_2_a_call_that_times_out_is_in_doubt_and_not_repeated() {
    let lamp = Mock::new("lamp").on("on", |_, _| {});
    let (_product, _served, run) = remote(&[&lamp]);
    assert_eq!(run(&["ctl", "lamp", "on", "--timeout", "3"]).json()["code"], "outcome-unknown");
    lamp.await_action("on");
    assert_eq!(controls(&lamp), ["on"]);
}

#[test]
fn discover_reads_every_page() {
    let wordy = |n| Mock::new(&format!("lamp-{n}")).edit(|hello| hello["summary"] = "long ".repeat(120).into());
    let lamps: Vec<_> = (0..70).map(wordy).collect();
    let (_product, _served, run) = remote(&lamps.iter().collect::<Vec<_>>());
    assert_eq!(run(&["discover", "--json"]).json()["count"], 70);
}

#[test]
fn a_refusal_or_a_misplaced_flag_is_explained() {
    let (_product, _served, run) = remote(&[]);
    for (args, cause) in [(&["discover", "--token", "wrong"][..], "valid token"), (&["serve"], "connect URL")] {
        let ran = run(args);
        assert!(ran.code == 1 && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[cfg(feature = "ble")]
#[test]
fn ble_uses_the_gateways_radio() {
    let served = Product::new(&[]).env("BMAHS_BLE", "sim").http(&[]);
    let scan = Product::new(&[]).run(&["ble", "scan", "--timeout", "2", "--json", "--gateway", &served.url()]).json();
    assert!(scan["devices"].as_array().is_some_and(|heard| !heard.is_empty()), "{scan}");
}

#[test]
fn discover_watches_through_the_gateway() {
    let lock = lock();
    let (_product, served, run) = remote(&[&lock]);
    let args = ["discover", "--watch", "--json", "--gateway", &served.url(), "--token", "sesame"];
    let elsewhere = Product::new(&[]);
    let mut watcher = Client::spawn(elsewhere.command(&args));
    assert_eq!(watcher.receive(|event| event["event"] == "arrived")["device"], "lock");
    assert_eq!(run(&["ctl", "lock", "occupy"]).code, 0);
    assert_eq!(watcher.receive(|event| event["event"] == "holder")["device"], "lock");
    drop(served);
    assert_eq!(watcher.exit().0.code(), Some(1));
}
