//! Promises 5 and 12: leases are finite, single and given back, and small devices are treated gently.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::sleep,
    time::Duration,
};

use crate::{last_check::holding_back, support::*};

fn lock() -> Mock {
    Mock::new("lock").exclusive()
}

#[test]
fn promise_5_and_12_racing_calls_share_one_lease_and_one_connection() {
    for lock in [lock(), lock().flat()] {
        let mut client = Product::new(&[&lock]).serve();
        let calls: Vec<_> = (0..50).map(|_| client.begin("lock__on", json!({}))).collect();
        for call in calls {
            assert_eq!(client.finish(call)["ok"], true);
        }
        assert_eq!((lock.tokens().len(), lock.actions().len()), (1, 51));
        assert_eq!(lock.connections().0, 1);
    }
}

#[test]
fn promise_5_a_lease_is_never_longer_than_the_cap() {
    let lock = lock();
    let product = Product::new(&[&lock]).env("BMAHS_MAX_LEASE", "40");
    let mut client = product.serve();
    client.fails("bad-arg", "bmahs_occupy", json!({ "device": "lock", "ttl": 9 }));
    client.ok("lock__on", json!({}));
    client.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 9999 }));
    client.ok("bmahs_call", json!({ "device": "lock", "action": "occupy", "args": { "ttl": 9999 } }));
    client.ok("bmahs_release", json!({ "device": "lock" }));
    client.fails("no-token", "bmahs_release", json!({ "device": "lock" }));
    assert_eq!(product.run(&["ctl", "lock", "on", "--ttl", "9999"]).code, 0);
    let lengths: Vec<_> = lock.seen().iter().filter_map(|seen| seen.params["ttl"].as_u64()).collect();
    assert_eq!((lengths, lock.is_held()), (vec![40; 4], false));
}

#[test]
fn promise_5_and_12_an_idle_lease_is_given_back_and_an_idle_connection_closed() {
    let (lock, lamp) = (lock(), Mock::new("lamp"));
    let mut client = Product::new(&[&lock, &lamp]).env("BMAHS_AUTO_OCCUPY_TTL", "10").serve();
    client.ok("lock__on", json!({}));
    client.ok("lamp__on", json!({}));
    assert_eq!(client.device("lock")["occupied_by_gateway"], true);
    eventually("the lease is given back, although it is read", || {
        sleep(Duration::from_millis(200));
        client.ok("bmahs_read", json!({ "device": "lock", "action": "who" }))["holder"].is_null()
    });
    eventually("the connection closes", || lamp.connections().1 == 0);
    assert_eq!(
        lock.actions().into_iter().filter(|action| action != "who").collect::<Vec<_>>(),
        ["occupy", "on", "release"]
    );
    assert_eq!((lamp.actions().len(), lamp.connections().0), (1, 1));
}

#[test]
fn promise_5_a_lease_in_use_is_renewed_with_the_newest_token() {
    let lock = lock();
    let mut client = Product::new(&[&lock]).serve();
    client.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 10 }));
    eventually("a renewal", || {
        sleep(Duration::from_millis(300));
        client.ok("lock__on", json!({}));
        lock.tokens().len() == 2
    });
    let seen = lock.seen();
    let [.., renewal, last] = &seen[..] else { panic!() };
    assert_eq!((&renewal.params["ttl"], &last.params["token"]), (&json!(10), &json!(lock.tokens()[1])));
}

#[test]
fn a_lease_that_a_person_confirmed_is_not_renewed_before_it_has_to_be() {
    let lock = lock().edit(|hello| hello["security"]["confirm"] = json!(["occupy"]));
    let mut client = Product::new(&[&lock]).serve();
    client.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 20 }));
    // Any other lease is renewed once a quarter of it has passed.
    sleep(Duration::from_secs(6));
    client.ok("lock__on", json!({}));
    assert_eq!(lock.actions(), ["occupy", "on"]);
}

#[cfg(unix)]
#[test]
fn promise_5_leases_are_given_back_at_exit_even_behind_a_stuck_call() {
    for (ending, lock) in [("EOF", lock()), ("INT", lock().flat()), ("TERM", lock())] {
        let lock = lock.on("off", |_, _| sleep(PATIENCE));
        let mut client = Product::new(&[&lock]).serve();
        client.begin("lock__off", json!({}));
        lock.await_action("off");
        if ending == "EOF" {
            client.close_input();
        } else {
            signal(client.process(), ending);
        }
        assert!(client.exit().0.success(), "{ending}");
        assert_eq!(lock.actions(), ["occupy", "off", "release"], "{ending}");
    }
}

#[test]
fn promise_5_a_release_does_not_wait_behind_a_stuck_call() {
    let lock = lock().flat().on("off", |_, _| sleep(2 * PATIENCE));
    let mut client = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "100").serve();
    client.begin("lock__off", json!({}));
    lock.await_action("off");
    client.ok("bmahs_release", json!({ "device": "lock" }));
    assert!(!lock.is_held());
}

#[test]
fn promise_5_a_release_that_was_not_delivered_keeps_its_token() {
    let is_deaf = AtomicBool::new(true);
    let lock = lock().script(move |seen, wire| {
        (seen.action == "release" && is_deaf.swap(false, SeqCst)).then(|| wire.close()).is_some()
    });
    let mut client = Product::new(&[&lock]).serve();
    client.ok("lock__on", json!({}));
    client.fails("outcome-unknown", "bmahs_release", json!({ "device": "lock" }));
    client.ok("bmahs_release", json!({ "device": "lock" }));
    assert!(!lock.is_held());
}

#[test]
fn promise_5_a_lease_taken_for_a_cancelled_call_is_given_back() {
    let may_answer = Arc::new(AtomicBool::new(false));
    let gate = may_answer.clone();
    let lock = lock().script(move |_, _| {
        eventually("the test lets it answer", || gate.load(SeqCst));
        false
    });
    let mut client = Product::new(&[&lock]).serve();
    let call = client.begin("lock__on", json!({}));
    lock.await_action("occupy");
    client.cancel(call);
    client.request("ping", json!({}));
    may_answer.store(true, SeqCst);
    lock.await_action("release");
    assert_eq!(lock.actions(), ["occupy", "release"]);
}

#[test]
fn promise_5_a_read_takes_no_lease_unless_it_must_and_then_keeps_none() {
    let open = Mock::new("open").exclusive();
    let guarded = Mock::new("guarded").exclusive().script(|seen, wire| {
        (seen.action == "status" && seen.params["token"].is_null())
            .then(|| wire.refuse("unauthorized", "No.", json!({})))
            .is_some()
    });
    let grabby = Mock::new("grabby").exclusive().on("status", |_, wire| wire.ok(json!({ "token": "unasked" })));
    let mut client = Product::new(&[&open, &guarded, &grabby]).serve();
    for id in ["open", "guarded", "grabby"] {
        client.ok("bmahs_read", json!({ "device": id, "action": "status" }));
    }
    assert_eq!(open.actions(), ["status"]);
    assert_eq!(guarded.actions(), ["status", "occupy", "status", "release"]);
    assert_eq!((&*grabby.seen()[1].action, &grabby.seen()[1].params["token"]), ("release", &json!("unasked")));
}

#[test]
fn a_held_device_names_its_holder_and_can_be_waited_for() {
    let lock = lock();
    lock.set_holder(Some("neighbour"));
    let mut client = Product::new(&[&lock]).serve();
    assert_eq!(client.fails("occupied", "lock__on", json!({}))["holder"], "neighbour");
    assert_eq!((&client.device("lock")["holder"], lock.actions()), (&json!("neighbour"), vec!["occupy".to_owned()]));
    let waiting = client.begin("bmahs_occupy", json!({ "device": "lock", "wait": 30 }));
    eventually("it tries again", || lock.actions().len() > 2);
    lock.set_holder(None);
    assert_eq!(client.finish(waiting)["ok"], true);
    client.fails("bad-arg", "bmahs_occupy", json!({ "device": "lock", "wait": 51 }));
}

#[test]
fn calls_that_wait_longer_than_the_timeout_still_take_turns_to_occupy() {
    // A refusal takes longer than the pause between two tries, so each call always finds the other one trying.
    let lock = lock().on("occupy", |_, wire| {
        sleep(Duration::from_millis(300));
        wire.refuse("occupied", "Taken.", json!({ "holder": "neighbour" }));
    });
    let mut client = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "2").serve();
    let calls = [(); 2].map(|()| client.begin("bmahs_occupy", json!({ "device": "lock", "wait": 5 })));
    for call in calls {
        assert_eq!(client.finish(call)["code"], "occupied");
    }
}

#[test]
fn a_second_call_waits_as_long_as_a_person_may_take_to_confirm_the_first_calls_occupy() {
    let lock = lock().edit(|hello| hello["security"]["confirm"] = json!(["occupy"])).script(|seen, _| {
        if seen.action == "occupy" {
            sleep(Duration::from_secs(5));
        }
        false
    });
    let mut client = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "2").serve();
    let calls = [(); 2].map(|()| client.begin("lock__on", json!({})));
    for call in calls {
        assert_eq!(client.finish(call)["ok"], true);
    }
    assert_eq!(lock.actions(), ["occupy", "on", "on"]);
}

#[test]
fn promise_5_a_call_that_a_release_overtakes_does_not_keep_the_device() {
    let (lock, wires) = holding_back(lock().flat(), "off");
    let mut client = Product::new(&[&lock]).serve();
    let slow = client.begin("lock__off", json!({}));
    let slow_wire = wires.recv_timeout(PATIENCE).unwrap();
    let queued = client.begin("lock__on", json!({}));
    client.ok("bmahs_release", json!({ "device": "lock" }));
    slow_wire.ok(json!({}));
    assert_eq!((&client.finish(slow)["ok"], &client.finish(queued)["ok"]), (&json!(true), &json!(true)));
    assert!(!lock.is_held(), "{:?}", lock.actions());
}

#[test]
fn promise_3_an_occupy_that_succeeds_after_a_release_keeps_the_device() {
    let lock = lock();
    lock.set_holder(Some("neighbour"));
    let mut client = Product::new(&[&lock]).serve();
    let waiting = client.begin("bmahs_occupy", json!({ "device": "lock", "wait": 30 }));
    lock.await_action("occupy");
    assert_eq!(client.call("bmahs_release", json!({ "device": "lock" }))["ok"], false);
    lock.set_holder(None);
    assert_eq!(client.finish(waiting)["ok"], true);
    assert!(lock.is_held());
}

#[test]
fn a_last_wins_device_is_never_occupied() {
    let lamp = Mock::new("lamp").operation("occupy", json!([])).operation("release", json!([]));
    let mut client = Product::new(&[&lamp]).env("BMAHS_AGENT_ID", "me").serve();
    assert_eq!(client.ok("bmahs_occupy", json!({ "device": "lamp" }))["occupancy"], "last-wins");
    client.ok("lamp__on", json!({}));
    client.ok("bmahs_release", json!({ "device": "lamp" }));
    assert_eq!((lamp.actions().len(), &lamp.seen()[0].params), (1, &json!({ "agent": "me" })));
}

#[test]
fn without_auto_occupy_a_control_needs_an_explicit_lease() {
    let lock = lock();
    let mut client = Product::new(&[&lock]).env("BMAHS_AUTO_OCCUPY", "no").serve();
    client.fails("no-token", "lock__on", json!({}));
    client.ok("bmahs_occupy", json!({ "device": "lock" }));
    client.ok("lock__on", json!({}));
    assert_eq!(lock.actions(), ["occupy", "on"]);
}

#[test]
fn promise_5_a_batch_gives_back_the_leases_that_it_took_and_no_others() {
    let step = |action| json!({ "device": "lock", "action": action });
    let lock = lock();
    let mut client = Product::new(&[&lock]).serve();
    client.ok("bmahs_batch", json!({ "calls": [step("on"), step("status"), step("off")] }));
    assert_eq!(lock.actions(), ["occupy", "on", "status", "off", "release"]);
    assert_eq!(client.call("bmahs_batch", json!({ "calls": [step("on"), step("set")] }))["failed"], 1);
    assert!(!lock.is_held());

    for keeping in [json!({ "calls": [step("on")], "keep": true }), json!({ "calls": [step("occupy"), step("on")] })] {
        client.ok("bmahs_batch", keeping);
        client.ok("bmahs_batch", json!({ "calls": [step("off")] }));
        assert!(lock.is_held());
        client.ok("bmahs_release", json!({ "device": "lock" }));
    }
}

#[test]
fn a_batch_does_not_wait_long_for_a_release() {
    let lock = lock().on("release", |_, _| {});
    let mut client = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "600").serve();
    client.ok("bmahs_batch", json!({ "calls": [{ "device": "lock", "action": "on" }] }));
    assert_eq!(lock.actions(), ["occupy", "on", "release"]);
}

#[test]
fn a_batch_gives_back_a_screen_that_it_tapped() {
    let mut client = Product::new(&[]).demo();
    let tap = json!({ "device": "demo-panel", "action": "tap", "args": { "x": 1, "y": 1 } });
    client.ok("bmahs_batch", json!({ "calls": [tap] }));
    client.fails("no-token", "bmahs_release", json!({ "device": "demo-panel" }));
}

#[test]
fn promise_5_a_device_that_is_hidden_is_given_back() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    client.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 600 }));
    product.rewrite_config("[devices.lock]\nhidden = true");
    eventually("the lease is given back", || lock.actions() == ["occupy", "release"]);
}

#[test]
fn promise_5_a_running_gateway_repeats_a_release_that_failed_as_its_owner_left() {
    let is_deaf = AtomicBool::new(true);
    let lock = lock().script(move |seen, wire| {
        (seen.action == "release" && is_deaf.swap(false, SeqCst)).then(|| wire.close()).is_some()
    });
    let product = Product::new(&[&lock]);
    let served = product.http(&[]);
    let owner = served.anonymous().seeing(1).session();
    owner.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 3600 }));
    owner.bare("DELETE", "/mcp");
    eventually("it is given back", || !lock.is_held());
    assert_eq!(lock.actions(), ["occupy", "release", "release"]);
}

#[test]
fn promise_5_a_renewal_that_outlasts_its_owner_is_given_back() {
    let lock = lock().script(|seen, _| {
        if seen.action == "occupy" && seen.params["ttl"] == 3600 {
            sleep(Duration::from_secs(3));
        }
        false
    });
    let product = Product::new(&[&lock]);
    let served = product.http(&[]);
    let owner = served.anonymous().seeing(1).session();
    owner.ok("lock__on", json!({}));
    let renewal = json!({ "name": "bmahs_occupy", "arguments": { "device": "lock", "ttl": 3600 } });
    let _waiting = owner.start_request(json!("renewal"), "tools/call", renewal);
    eventually("the renewal has been sent", || lock.actions().len() == 3);
    owner.bare("DELETE", "/mcp");
    eventually("it is given back", || !lock.is_held());
    assert_eq!(lock.actions(), ["occupy", "on", "occupy", "release"]);
}
