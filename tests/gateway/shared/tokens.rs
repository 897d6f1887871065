//! `token`, and what it does to a running gateway.

use std::fs;

use super::{last_agent, lock};
use crate::support::*;

fn names(product: &Product) -> Vec<String> {
    let list = product.run(&["token", "list", "--json"]).json();
    list["tokens"].as_array().unwrap().iter().map(|token| token["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_token_is_shown_once_and_stored_hashed_and_private() {
    let product = Product::new(&[]);
    let token = product.token(&["kitchen", "--read-only", "--allow", "room:kitchen", "--deny", "*__off"]);
    let (file, listed) = (product.state().join("tokens.json"), product.run(&["token", "list"]).stdout);
    assert!(["kitchen", "read-only", "room:kitchen", "*__off"].iter().all(|word| listed.contains(word)), "{listed}");
    assert!(!(listed + &fs::read_to_string(&file).unwrap()).contains(&token[6..]));
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(file).unwrap()) & 0o077, 0);
}

#[test]
fn promise_7_a_device_that_has_left_is_known_only_to_those_who_could_use_it() {
    let (fan, lamp) = (Mock::new("fan").operation("spin", json!([])), Mock::new("lamp"));
    let listed = format!("static_devices = {:?}", [fan.address(), lamp.address()]);
    let product = Product::new(&[]).config(&listed);
    let (all, narrow) = (product.token(&["all"]), product.token(&["narrow", "--allow", "*__spin"]));
    let served = product.http(&[]);
    let (all, narrow) = (served.bearer(&all).seeing(2), served.bearer(&narrow).seeing(1));
    product.rewrite_config("# none");
    let past = json!({ "cursor": "0", "seconds": 0 });
    eventually("both have left", || all.ok("bmahs_wait", past.clone())["count"] == 4);

    let events = narrow.ok("bmahs_wait", past)["events"].take();
    assert_eq!(events.as_array().unwrap().iter().map(|event| &event["device"]).collect::<Vec<_>>(), ["fan", "fan"]);
    let knows = |id| narrow.call("bmahs_wait", json!({ "device": id, "seconds": 0 }))["ok"] == true;
    assert_eq!([knows("fan"), knows("lamp")], [true, false]);
}

#[test]
fn a_mistake_makes_no_token_and_does_not_close_the_gateway() {
    let product = Product::new(&[]);
    for args in [
        &["add", "a b"][..],
        &["add", "a--b"],
        &["add", "a", "--allow", ""],
        &["add", "a", "--deny", "["],
        &["revoke", "a"],
        &["add", "a", "--demo"],
    ] {
        let ran = product.run(&[&["token"], args].concat());
        assert!(ran.code != 0 && ran.stdout.is_empty(), "{args:?}");
    }
    assert_eq!(product.http(&[]).anonymous().status(), 200);
    product.token(&["a"]);
    assert_eq!((product.run(&["token", "add", "A"]).code, names(&product).len()), (1, 1));
}

#[test]
fn processes_that_add_at_once_lose_nothing() {
    let product = &Product::new(&[]);
    std::thread::scope(|scope| {
        for n in 0..16 {
            scope.spawn(move || product.token(&[&format!("t{n}")]));
        }
    });
    assert_eq!(names(product).len(), 16);
}

#[test]
fn the_first_token_ends_open_access_for_good() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = product.http(&[]);
    let open = served.anonymous().seeing(1).session();
    open.ok("lock__on", json!({}));
    let token = product.token(&["first"]);
    assert_eq!((open.status(), served.bearer(&token).status()), (401, 200));
    eventually("the open session's lease is given back", || !lock.is_held());
    assert_eq!(product.run(&["token", "revoke", "first"]).code, 0);
    for served in [served, product.http(&[])] {
        assert_eq!((served.anonymous().status(), served.bearer(&token).status()), (401, 401));
    }
}

#[test]
fn promise_5_revoking_ends_that_owners_streams_sessions_and_leases() {
    let (lock, gate) = (lock(), Mock::new("gate").exclusive());
    let product = Product::new(&[&lock, &gate]).env("BMAHS_AGENT_ID", "hub");
    let (ada, bob, served) = (product.token(&["ada"]), product.token(&["bob"]), product.http(&[]));
    let (session, bob) = (served.bearer(&ada).seeing(2).session(), served.bearer(&bob));
    let subscription = json!({ "notifications": { "toolsListChanged": true } });
    let streams = [session.bare("GET", "/mcp"), served.bearer(&ada).request("subscriptions/listen", subscription)];
    session.ok("lock__on", json!({}));
    bob.ok("gate__on", json!({}));
    assert_eq!(last_agent(&lock), "hub--ada");

    assert_eq!(product.run(&["token", "revoke", "ada"]).code, 0);
    assert_eq!(session.status(), 401);
    for mut stream in streams {
        assert_eq!(stream.status, 200);
        while stream.message().is_some() {}
    }
    eventually("the lease is given back", || !lock.is_held());
    assert!(gate.is_held());
    // The name can be used again, and inherits nothing.
    assert_eq!(session.with("authorization", &format!("Bearer {}", product.token(&["ada"]))).status(), 404);
}

#[test]
fn a_damaged_or_newer_file_lets_nobody_in_and_is_left_alone() {
    let product = Product::new(&[]);
    let (token, served, file) = (product.token(&["ada"]), product.http(&[]), product.state().join("tokens.json"));
    let good = fs::read_to_string(&file).unwrap();
    for (bad, cause) in [("", "damaged"), (&good[..40], "damaged"), (r#"{"version":2,"tokens":{}}"#, "version 2")] {
        fs::write(&file, bad).unwrap();
        assert_eq!((served.bearer(&token).status(), served.anonymous().status()), (503, 503));
        for command in [&["token", "add", "bob"][..], &["http", "--port", "0"]] {
            let ran = product.run(command);
            assert!(
                ran.code == 1 && ran.stderr.contains("tokens.json") && ran.stderr.contains(cause),
                "{}",
                ran.stderr
            );
        }
        assert_eq!(fs::read_to_string(&file).unwrap(), bad);
    }
    fs::write(&file, format!("\u{feff}{}", good.replace('\n', "\r\n"))).unwrap();
    assert_eq!(served.bearer(&token).status(), 200);
}

#[cfg(unix)]
#[test]
fn a_demo_gateway_asks_for_the_real_tokens() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ada"]), product.http(&["--demo"]));
    assert_eq!(served.anonymous().status(), 401);
    served.bearer(&token).ok("demo-light__on", json!({}));
    assert!(served.stop("TERM").success());
}

#[cfg(unix)]
#[test]
fn promise_6_the_audit_trail_names_the_token_and_never_holds_it() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_AGENT_ID", "hub");
    let (token, served) = (product.token(&["ada"]), product.http(&[]));
    served.bearer(&token).seeing(1).session().ok("lamp__on", json!({}));
    assert!(served.stop("TERM").success());
    let trail = product.run(&["audit", "--json"]).stdout;
    assert!(trail.contains("hub--ada") && !trail.contains(&token), "{trail}");
}

#[test]
fn a_draft_that_a_killed_command_left_is_gone_after_the_next() {
    let product = Product::new(&[]);
    product.token(&["first"]);
    std::fs::write(product.state().join("tokens.json.new"), "half of a file ".repeat(1000)).unwrap();
    product.token(&["second"]);
    let mut files: Vec<_> = product.state().read_dir().unwrap().map(|file| file.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["tokens.json", "tokens.lock"]);
    assert_eq!(product.run(&["token", "list", "--json"]).json()["tokens"].as_array().unwrap().len(), 2);
}

#[test]
fn a_pattern_is_not_split_inside_a_name_or_a_room() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    assert_eq!(product.run(&["device", "set", "lamp", "--name", "Lamp, kids", "--room", "Loft; left"]).code, 0);
    for pattern in ["Lamp, kids", "unlock,room:loft; left"] {
        let ran = product.run(&["token", "add", "kids", "--deny", pattern]);
        assert!(ran.code == 1 && ran.stderr.contains("Write ?"), "{}", ran.stderr);
    }
    let kids = product.token(&["kids", "--deny", "room:Loft? left"]);
    let other = product.token(&["other"]);
    let served = product.http(&[]);
    served.bearer(&other).seeing(1);
    assert_eq!(served.bearer(&kids).call("bmahs_call", json!({ "device": "lamp", "action": "on" }))["ok"], false);
}
