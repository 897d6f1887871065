//! `--lan`: the gateway's own certificate, and the clients that pin it. These gateways listen on loopback alone.

use std::fs;

use super::controls;
use crate::support::*;

const ON_LOOPBACK: [&str; 3] = ["--lan", "--host", "127.0.0.1"];

/// Adds a token, and returns the URL and the token of the `setup` line that is shown.
fn invite(hub: &Product, name: &str) -> (String, String) {
    let ran = hub.run(&["token", "add", name]);
    let line = ran.stderr.lines().find(|line| line.starts_with("bmahs-mcp setup")).expect(&ran.stderr);
    let words = shlex::split(line).unwrap();
    let after = |flag| words[words.iter().position(|word| word == flag).unwrap() + 1].clone();
    assert_eq!(after("--token"), ran.stdout.trim());
    (after("--gateway"), after("--token"))
}

#[test]
fn only_the_pinned_gateway_gets_a_call_and_it_keeps_its_certificate_across_a_restart() {
    let lamp = Mock::new("lamp");
    let hub = Product::new(&[&lamp]);
    let laptop = Product::new(&[]);
    let turn_on = |url: &str, token: &str| laptop.run(&["--gateway", url, "--token", token, "ctl", "lamp", "on"]);
    let served = hub.http(&ON_LOOPBACK);
    let (url, token) = invite(&hub, "laptop");
    assert_eq!(turn_on(&url, &token).code, 0);
    let (unpinned, pin) = url.split_once('#').unwrap();
    assert_ne!(turn_on(unpinned, &token).code, 0);
    drop(served);

    let served = hub.http(&ON_LOOPBACK);
    assert_eq!(turn_on(&format!("https://localhost:{}#{pin}", served.port), &token).code, 0);

    // This one would accept the token, so only the pin keeps the call from it.
    let other = Product::new(&[&lamp]);
    let impostor = other.http(&[&ON_LOOPBACK[..], &["--token", &token]].concat());
    let refused = turn_on(&format!("https://127.0.0.1:{}#{pin}", impostor.port), &token);
    let said = refused.stdout + &refused.stderr;
    assert!(refused.code != 0 && said.contains("not the one that the URL pins"), "{said}");
    assert_eq!(controls(&lamp), ["on", "on"]);
}

#[test]
fn a_fingerprint_that_would_not_be_checked_is_refused() {
    let digits = "ab".repeat(32);
    for (url, reason) in [
        (format!("http://hub.example#sha256={digits}"), "goes with https"),
        (format!("https://hub.example#sha256={}", &digits[2..]), "64 hex digits"),
        (format!("https://hub.example#{digits}"), "`sha256=`"),
    ] {
        let ran = Product::new(&[]).run(&["setup", "cursor", "--gateway", &url]);
        assert!(ran.code == 2 && ran.stderr.contains(reason), "{}", ran.stderr);
    }
}

#[test]
fn the_key_is_private_and_a_damaged_file_is_not_replaced() {
    let hub = Product::new(&[]);
    drop(hub.http(&ON_LOOPBACK));
    let file = hub.state().join("lan.pem");
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::PermissionsExt::mode(&fs::metadata(&file).unwrap().permissions()) & 0o777, 0o600);
    fs::write(&file, "damaged").unwrap();
    let ran = hub.run(&[&["http"][..], &ON_LOOPBACK].concat());
    assert!(ran.code == 1 && ran.stderr.contains("lan.pem"), "{}", ran.stderr);
    assert_eq!(fs::read_to_string(file).unwrap(), "damaged");
}

#[test]
fn a_token_can_be_required_before_there_is_one() {
    let hub = Product::new(&[]).env("BMAHS_HTTP_REQUIRE_TOKEN", "on");
    let served = hub.http(&[]);
    assert_eq!(served.anonymous().status(), 401);
    let added = hub.run(&["token", "add", "desktop"]);
    assert!(!added.stderr.contains("setup"), "other machines cannot reach this gateway");
    assert_eq!(served.bearer(added.stdout.trim()).status(), 200);
}

#[test]
fn an_operators_token_comes_with_a_command_that_works_on_another_machine() {
    let lamp = Mock::new("lamp");
    let hub = Product::new(&[&lamp]);
    let _served = hub.http(&ON_LOOPBACK);
    let added = hub.run(&["token", "add", "ann", "--operator"]);
    let line = added.stderr.lines().find_map(|line| line.strip_prefix("bmahs-mcp ")).expect(&added.stderr);
    let words = shlex::split(line).unwrap();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let laptop = Product::new(&[]).env("BMAHS_GATEWAY_TOKEN", added.stdout.trim());
    eventually("the lamp is listed", || laptop.run(&words).stdout.contains("The lamp"));
}
