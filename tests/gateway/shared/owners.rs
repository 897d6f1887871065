//! Whose a lease is over HTTP, and when it ends.

use std::thread;

use super::{controls, last_agent, lock};
use crate::support::*;

/// Whether `second` may use the lock that `first` has taken.
fn share(first: &Caller, second: &Caller) -> bool {
    first.ok("lock__on", json!({}));
    let result = second.call("lock__off", json!({}));
    first.ok("bmahs_release", json!({ "device": "lock" }));
    assert!(result["ok"] == true || result["code"] == "occupied", "{result}");
    result["ok"] == true
}

#[test]
fn a_lease_belongs_to_the_named_token_the_client_or_the_session() {
    let lock = lock();
    let product = Product::new(&[&lock]).env("BMAHS_AGENT_ID", "hub");
    let (ada, bob, served) = (product.token(&["ada"]), product.token(&["bob"]), product.http(&["--token", "all"]));
    let (ada, bob, shared) = (served.bearer(&ada).seeing(1), served.bearer(&bob), served.bearer("all"));
    let named = |caller: &Caller, name| caller.with("bmahs-client", name);

    assert!(!share(&shared.session(), &shared.session()));
    assert_eq!(last_agent(&lock), "hub-s1");
    assert!(share(&shared, &shared) && !share(&shared, &shared.session()));
    assert!(share(&ada.session(), &ada.session()) && share(&ada.session(), &ada) && !share(&ada, &bob));
    assert!(share(&named(&shared, "x").session(), &named(&shared, "x")));
    assert!(!share(&named(&ada, "x"), &named(&ada, "y")) && !share(&named(&ada, "x"), &ada));
    assert!(!share(&named(&ada, "x"), &named(&bob, "x")));
    assert_eq!(last_agent(&lock), "hub--ada--x");
    assert_eq!((named(&ada, "a b").status(), named(&ada.session(), "late").status()), (400, 400));
}

#[test]
fn two_clients_contending_for_one_device_never_interleave() {
    let lock = lock();
    let served = Product::new(&[&lock]).http(&[]);
    let modern = served.anonymous().seeing(1);
    thread::scope(|scope| {
        for caller in [modern.session(), modern.clone()] {
            scope.spawn(move || {
                for _ in 0..10 {
                    caller.ok("bmahs_occupy", json!({ "device": "lock", "wait": 35 }));
                    caller.ok("lock__on", json!({}));
                    caller.ok("lock__off", json!({}));
                    caller.ok("bmahs_release", json!({ "device": "lock" }));
                }
            });
        }
    });
    let acts: Vec<_> = lock.seen().into_iter().filter(|seen| seen.action != "occupy").collect();
    assert_eq!(acts.len(), 60);
    for turn in acts.chunks(3) {
        assert_eq!(turn.iter().map(|seen| &*seen.action).collect::<Vec<_>>(), ["on", "off", "release"]);
        assert!(turn.iter().all(|seen| seen.params["agent"] == turn[0].params["agent"]));
    }
}

#[test]
fn promise_5_delete_gives_back_the_leases_of_the_owner_that_it_ends() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let (ada, served) = (product.token(&["ada"]), product.http(&["--token", "all"]));
    let (ada, shared) = (served.bearer(&ada).seeing(1), served.bearer("all"));
    for leaver in [shared.session(), ada.with("bmahs-client", "x")] {
        leaver.ok("lock__on", json!({}));
        assert_eq!(leaver.bare("DELETE", "/mcp").status, 204);
        eventually("the lease is given back", || !lock.is_held());
    }
    // A client that opens a session for each call keeps its token's lease between them.
    for session in [ada.session(), ada.session()] {
        session.ok("lock__on", json!({}));
        assert_eq!((session.bare("DELETE", "/mcp").status, session.status()), (204, 404));
    }
    assert_eq!(controls(&lock)[6..], ["occupy", "on", "on"]);
}

#[cfg(unix)]
#[test]
fn promise_5_a_signal_stops_it_with_streams_open_and_gives_everything_back() {
    for signal in ["INT", "TERM"] {
        let (lock, slow) = (lock(), Mock::new("slow").on("on", |_, _| {}));
        let served = Product::new(&[&lock, &slow]).http(&[]);
        let session = served.anonymous().seeing(2).session();
        session.ok("lock__on", json!({}));
        let (mut stream, _pending) = (session.bare("GET", "/mcp"), session.begin("slow__on", json!({})));
        slow.await_action("on");
        assert!(served.stop(signal).success() && !lock.is_held());
        while stream.message().is_some() {}
    }
}

#[test]
fn an_idle_session_is_forgotten_unless_it_listens_or_holds_a_device() {
    let lock = lock();
    let served = Product::new(&[&lock]).env("BMAHS_HTTP_IDLE", "3").http(&[]);
    let caller = served.anonymous().seeing(1);
    let holder = caller.session();
    holder.ok("lock__on", json!({}));
    let listener = caller.session();
    let _stream = listener.bare("GET", "/mcp");
    for idle in [caller.session(), caller.with("bmahs-client", "x").session()] {
        // Looking keeps it alive, so look more seldom than the limit.
        eventually("the session is forgotten", || {
            thread::sleep(std::time::Duration::from_secs(4));
            idle.status() == 404
        });
    }
    assert_eq!((holder.status(), listener.status(), lock.is_held()), (200, 200, true));
}

#[test]
fn past_the_limit_a_session_is_refused_until_one_ends() {
    let served = Product::new(&[]).http(&[]);
    let (caller, first) = (served.anonymous(), served.anonymous().session());
    for _ in 1..1024 {
        assert_eq!(caller.initialize().status, 200);
    }
    let mut refused = caller.initialize();
    assert!(refused.status == 503 && refused.text().contains("1024 sessions"));
    assert_eq!((caller.status(), first.bare("DELETE", "/mcp").status, caller.initialize().status), (200, 204, 200));
}

#[test]
fn promise_10_every_listener_hears_that_the_list_has_changed() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let (token, served) = (product.token(&["ada"]), product.http(&["--token", "all"]));
    let (ada, subscription) =
        (served.bearer(&token).seeing(1), json!({ "notifications": { "toolsListChanged": true } }));
    let sessions = [ada.session(), ada.session(), served.bearer("all").session()];
    let mut streams: Vec<_> = sessions.iter().map(|session| session.bare("GET", "/mcp")).collect();
    streams.push(ada.request("subscriptions/listen", subscription));
    for session in &sessions {
        assert_eq!(session.device_tools().len(), 4);
    }

    lamp.operation("blink", json!([]));
    ada.ok("bmahs_refresh", json!({}));
    for mut stream in streams {
        while stream.message().unwrap()["method"] != "notifications/tools/list_changed" {}
    }
}

#[test]
fn many_clients_at_once_each_reach_their_own_device() {
    let locks: Vec<_> = (0..40).map(|n| Mock::new(&format!("lock-{n}")).exclusive()).collect();
    let served = Product::new(&locks.iter().collect::<Vec<_>>()).http(&[]);
    let caller = &served.anonymous().seeing(40);
    thread::scope(|scope| {
        for n in 0..locks.len() {
            scope.spawn(move || {
                let session = caller.session();
                for _ in 0..5 {
                    session.ok(&format!("lock-{n}__set"), json!({ "level": n }));
                }
            });
        }
    });
    for (n, lock) in locks.iter().enumerate() {
        assert_eq!(lock.seen().iter().filter(|seen| seen.params["level"] == n).count(), 5);
    }
}
