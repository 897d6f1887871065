//! Who gets in.

use super::controls;
use crate::support::*;

#[test]
fn beyond_loopback_it_does_not_start_without_a_token() {
    let product = Product::new(&[]);
    for flags in [["--host", "0.0.0.0"], ["--allow-host", "home.example"], ["--oauth", "https://home.example"]] {
        let ran = product.run(&[&["http", "--port", "0"], &flags[..]].concat());
        assert!(ran.code == 1 && ran.stderr.contains("token add"), "{}", ran.stderr);
    }
    // A tunnel that hides behind our own name is not this machine either.
    let served = product.http(&[]);
    assert_eq!(
        (served.anonymous().status(), served.anonymous().with("x-forwarded-for", "203.0.113.7").status()),
        (200, 401)
    );
}

#[test]
fn a_bad_setting_stops_start_up_and_names_its_cause() {
    let product = Product::new(&[]);
    let (taken, nothing) = (product.http(&[]), product.home().join("config.toml"));
    let (port, nothing) = (taken.port.to_string(), nothing.to_str().unwrap());
    for (flags, cause) in [
        (&["--port", &port][..], "cannot listen on"),
        (&["--tls-cert", nothing], "--tls-key"),
        (&["--tls-cert", nothing, "--tls-key", nothing], "PEM private key"),
        (&["--path", "/{x}"], "a path such as"),
        (&["--path", "/health"], "another use"),
        (&["--token", ""], "expected a token"),
        (&["--oauth", "http://home.example"], "https://HOST"),
    ] {
        let ran = product.run(&[&["http"], flags].concat());
        assert!(ran.code != 0 && ran.stderr.contains(cause), "{flags:?}: {}", ran.stderr);
    }
}

#[test]
fn every_request_needs_the_token_but_health_does_not() {
    let served = Product::new(&[]).env("BMAHS_HTTP_TOKEN", "from-variable").http(&["--token", "sesame"]);
    let session = served.bearer("sesame").session();
    let mut refused = served.anonymous().initialize();
    assert_eq!((refused.status, refused.header("www-authenticate")), (401, "Bearer"));
    assert_eq!(refused.message().unwrap()["code"], "unauthorized");
    assert_eq!(served.bearer("from-variable").status(), 401);
    for method in ["GET", "POST", "DELETE"] {
        assert_eq!(session.with("authorization", "Bearer sesam").bare(method, "/mcp").status, 401);
    }
    assert_eq!(session.with("authorization", "bearer  sesame").status(), 200);
    assert_eq!(served.anonymous().bare("GET", "/health").message(), Some(json!({ "ok": true })));
    assert_eq!(session.bare("GET", "/.well-known/oauth-authorization-server").status, 404);
}

#[test]
fn guesses_are_slowed_and_named_tokens_are_not() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["kitchen"]), product.http(&["--token", "sesame"]));
    let statuses: Vec<_> = std::thread::scope(|scope| {
        let guesses: Vec<_> = (0..100).map(|n| served.bearer(&format!("guess-{n}"))).collect();
        let guesses: Vec<_> = guesses.into_iter().map(|guess| scope.spawn(move || guess.status())).collect();
        assert_eq!(served.bearer(&token).status(), 200);
        guesses.into_iter().map(|guess| guess.join().unwrap()).collect()
    });
    assert!(statuses.contains(&429) && statuses.iter().all(|status| [401, 429].contains(status)), "{statuses:?}");
    assert_eq!(served.bearer("sesame").status(), 200);
}

#[test]
fn a_foreign_page_or_name_is_refused_on_every_route() {
    let served = Product::new(&[]).http(&["--token", "sesame", "--allow-host", "home.example"]);
    let (caller, machine) = (served.bearer("sesame"), gethostname::gethostname().into_string().unwrap());
    for host in [&*machine, "home.example", "192.168.1.5:9530"] {
        assert_eq!(caller.with("host", host).status(), 200, "{host}");
    }
    for foreign in [caller.with("host", "evil.example"), caller.with("origin", "https://evil.example")] {
        assert_eq!((foreign.status(), foreign.bare("GET", "/health").status), (403, 403));
    }
}

#[test]
fn the_path_can_be_chosen_and_a_message_is_bounded() {
    let served = Product::new(&[]).env("BMAHS_HTTP_PATH", "devices/mcp").http(&[]);
    let post = |path, body: &str| served.anonymous().send("POST", path, "application/json", body).status;
    assert_eq!(post("/mcp", "{}"), 404);
    assert_eq!(post("/devices/mcp", &" ".repeat((4 << 20) + 1)), 413);
}

#[test]
fn promise_7_a_read_only_token_changes_nothing_by_any_tool() {
    let (lock, lamp) = (super::lock().operation("ui.start", json!([])), Mock::new("lamp"));
    let product = Product::new(&[&lock, &lamp]);
    let (token, served) = (product.token(&["guest", "--read-only"]), product.http(&[]));
    let modern = served.bearer(&token).seeing(2);
    for caller in [modern.session(), modern.with("bmahs-client", "other"), modern] {
        assert_eq!(caller.device_tools().iter().filter(|name| !name.ends_with("__status")).count(), 0);
        caller.ok("lock__status", json!({}));
        for device in ["lock", "lamp"] {
            let mut attempts = vec![
                (format!("{device}__on"), json!({})),
                ("bmahs_occupy".into(), json!({ "device": device })),
                ("bmahs_screenshot".into(), json!({ "device": device })),
            ];
            for action in ["on", "occupy", "ui.start"] {
                let step = json!({ "device": device, "action": action });
                attempts.extend([("bmahs_call".into(), step.clone()), ("bmahs_read".into(), step.clone())]);
                attempts.push(("bmahs_batch".into(), json!({ "calls": [step] })));
            }
            for (tool, arguments) in attempts {
                let reply = caller.begin(&tool, arguments).message().unwrap();
                assert!(reply["result"]["isError"] == true || reply["error"].is_object(), "{tool}: {reply}");
            }
        }
    }
    assert_eq!((controls(&lock), controls(&lamp)), (vec![], vec![]));
}

#[test]
fn promise_7_each_token_sees_and_calls_only_what_it_may() {
    let (lock, lamp) = (super::lock(), Mock::new("lamp"));
    let product = Product::new(&[&lock, &lamp]);
    let (all, lights) = (product.token(&["all"]), product.token(&["lights", "--allow", "lamp", "--deny", "off,set"]));
    let served = product.http(&[]);
    let (all, lights) = (served.bearer(&all).seeing(2).session(), served.bearer(&lights));
    assert_eq!(all.device_tools().len(), 8);
    assert_eq!(lights.device_tools(), ["lamp__on", "lamp__status"]);
    lights.ok("lamp__on", json!({}));
    for (device, action) in [("lamp", "off"), ("lock", "on"), ("lock", "describe")] {
        assert_eq!(lights.call("bmahs_call", json!({ "device": device, "action": action }))["ok"], false);
    }
    // Knowing another's session gives none of its rights.
    let borrowed = all.with("authorization", lights.header("authorization").unwrap());
    assert_eq!((borrowed.status(), borrowed.bare("DELETE", "/mcp").status, all.status()), (404, 404, 200));
    assert_eq!((lock.actions(), controls(&lamp)), (vec![], vec!["on".to_owned()]));
}
