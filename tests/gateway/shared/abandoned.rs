//! A client that has died or given up has nothing sent later, and leaves nothing behind.

use std::{collections::HashSet, sync::mpsc, thread, time::Duration};

use super::{controls, lock};
use crate::support::*;

/// A batch of two controls, of which the device answers the first only when told to.
struct HeldBatch {
    device: Mock,
    replies: mpsc::Receiver<Wire>,
}

impl HeldBatch {
    fn new(device: Mock) -> Self {
        let (sender, replies) = mpsc::channel();
        Self { device: device.on("on", move |_, wire| sender.send(wire.clone()).unwrap()), replies }
    }

    fn arguments() -> Value {
        json!({ "calls": [{ "device": "lock", "action": "on" }, { "device": "lock", "action": "off" }] })
    }

    fn first_call(&self) -> Wire {
        self.replies.recv_timeout(PATIENCE).unwrap()
    }
}

/// The ways to a gateway from standard input.
fn piped_clients(product: &Product, served: &Served) -> [Client; 3] {
    let connect = || Client::spawn(product.command(&["connect", &served.url()]));
    let mut legacy = connect();
    legacy.initialize("2025-11-25", json!({}));
    // A setting that differs keeps `serve` from going through the gateway.
    let mut direct = product.command(&["serve"]);
    direct.env("BMAHS_MAX_LEASE", "500");
    let mut direct = Client::spawn(direct);
    direct.initialize("2025-11-25", json!({}));
    let mut clients = [direct, legacy, connect().modern(json!({}))];
    for client in &mut clients {
        client.await_devices(1);
    }
    clients
}

/// Waits until the trail has this many records of the action, by which time those calls have ended.
#[track_caller]
fn await_records(product: &Product, action: &str, count: usize) {
    eventually("the call is recorded", || {
        let trail = product.run(&["audit", "--json"]).stdout;
        trail.lines().filter(|line| serde_json::from_str::<Value>(line).unwrap()["action"] == action).count() == count
    });
}

/// Keeps a process from running while `meanwhile` runs, and for long enough to count as a stall.
#[cfg(unix)]
fn stall(process: u32, meanwhile: impl FnOnce()) {
    signal(process, "STOP");
    meanwhile();
    thread::sleep(Duration::from_millis(700));
    signal(process, "CONT");
}

/// What has reached a socket of a gateway that is stopped.
#[cfg(target_os = "linux")]
#[derive(Clone, Copy, Debug)]
enum Arrival {
    Request,
    HangUp,
}

/// Runs `send`, and waits until the kernel shows that on one more of the gateway's connections.
#[cfg(target_os = "linux")]
fn await_arrival<T>(served: &Served, arrival: Arrival, send: impl FnOnce() -> T) -> T {
    const ESTABLISHED: &str = "01";
    const CLOSE_WAIT: &str = "08";
    let own_address = format!(":{:04X}", served.port);
    let peers = || {
        let mut peers = HashSet::new();
        for row in std::fs::read_to_string("/proc/net/tcp").unwrap().lines() {
            let [_, local, peer, state, queues, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            let has_arrived = match arrival {
                Arrival::Request => state == ESTABLISHED && !queues.ends_with(":00000000"),
                Arrival::HangUp => state == CLOSE_WAIT,
            };
            if has_arrived && local.ends_with(&own_address) {
                peers.insert(peer.to_owned());
            }
        }
        peers
    };
    let before = peers();
    let sent = send();
    eventually(&format!("{arrival:?} arrives"), || !peers().is_subset(&before));
    sent
}

#[cfg(unix)]
#[test]
fn promise_5_a_killed_connect_has_its_batch_stopped_and_its_lease_given_back() {
    for is_modern in [false, true] {
        let batch = HeldBatch::new(lock());
        let product = Product::new(&[&batch.device]);
        let served = product.http(&[]);
        let [_, legacy, modern] = piped_clients(&product, &served);
        let mut client = if is_modern { modern } else { legacy };
        client.begin("bmahs_batch", HeldBatch::arguments());
        let first = batch.first_call();
        signal(client.process(), "KILL");
        await_records(&product, "on", 1);
        first.ok(json!({}));
        eventually("the lease is given back", || !batch.device.is_held());
        assert_eq!(controls(&batch.device), ["occupy", "on", "release"]);
    }
}

#[cfg(unix)]
#[test]
fn a_connect_that_is_alive_keeps_its_lease_when_another_dies() {
    let (kept, lost) = (lock(), Mock::new("other").exclusive());
    let product = Product::new(&[&kept, &lost]);
    let served = product.http(&[]);
    let [_, mut living, mut dying] = piped_clients(&product, &served);
    living.await_devices(2);
    living.ok("lock__on", json!({}));
    dying.ok("other__on", json!({}));
    signal(dying.process(), "KILL");
    eventually("the lease is given back", || !lost.is_held());
    living.ok("lock__off", json!({}));
    assert_eq!(controls(&kept), ["occupy", "on", "off"]);
}

#[test]
fn promise_5_a_killed_ctl_has_its_lease_given_back_by_the_gateway() {
    let batch = HeldBatch::new(lock());
    let product = Product::new(&[&batch.device]);
    let served = product.http(&[]);
    served.anonymous().seeing(1);
    let mut ctl = product.command(&["--gateway", &served.url(), "ctl", "lock", "on"]).spawn().unwrap();
    batch.first_call();
    ctl.kill().unwrap();
    ctl.wait().unwrap();
    eventually("the lease is given back", || !batch.device.is_held());
}

#[cfg(unix)]
#[test]
fn a_ctl_that_is_ended_while_it_is_suspended_sends_nothing_more() {
    let (sender, replies) = mpsc::channel();
    let lock = lock().on("occupy", move |_, wire| sender.send(wire.clone()).unwrap());
    let product = Product::new(&[&lock]);
    let mut ctl = product.command(&["ctl", "lock", "on"]).spawn().unwrap();
    let occupying = replies.recv_timeout(PATIENCE).unwrap();
    stall(ctl.id(), || {
        occupying.ok(json!({ "token": "secret", "lease": 60 }));
        signal(ctl.id(), "TERM");
    });
    assert_eq!(ctl.wait().unwrap().code(), Some(130));
    assert!(!lock.actions().contains(&"on".into()), "{:?}", lock.actions());
}

#[test]
fn promise_2_a_session_client_that_hangs_up_takes_its_question_with_it() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['on']");
    let (token, served) = (product.token(&["ann", "--operator"]), product.http(&["--token", "sesame"]));
    let questions = || {
        let view = served.bearer(&token).send("POST", "/console/view", "application/json", "{}").message().unwrap();
        view["approvals"].as_array().unwrap().len()
    };
    let session = served.bearer("sesame").seeing(1).session();
    assert_eq!(questions(), 0);
    let call = session.begin("lock__on", json!({}));
    eventually("the question is shown", || questions() == 1);
    drop(call);
    eventually("the question goes", || questions() == 0);
    assert!(lock.actions().is_empty());
    session.ok("lock__off", json!({}));
}

#[test]
fn a_cancellation_that_overtakes_its_request_still_cancels_it_and_no_other() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let (token, served) = (product.token(&["ada"]), product.http(&[]));
    let ada = served.bearer(&token).seeing(1);
    let (session, other) = (ada.session(), ada.session());
    let call = |name| json!({ "jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": { "name": name } });
    session.post(&json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 7 } }));
    assert_eq!(other.post(&call("lock__off")).result()["ok"], true);
    assert_eq!(session.post(&call("lock__on")).result()["reason"], "cancelled");
    assert_eq!(controls(&lock), ["occupy", "off"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_call_that_is_given_up_during_a_stall_is_never_sent() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = product.http(&[]);
    let sessionless = served.anonymous().seeing(1);
    let session = sessionless.session();
    let [mut direct, mut legacy, mut modern] = piped_clients(&product, &served);
    // The level says by which route a call came.
    let set = |level: u32| json!({ "name": "lamp__set", "arguments": { "level": level } });
    stall(direct.process(), || {
        let call = direct.send("tools/call", set(1));
        direct.cancel(call);
    });
    // `connect` passes a cancellation on by hanging up.
    let give_up = |client: &mut Client, level| {
        let call = await_arrival(&served, Arrival::Request, || client.send("tools/call", set(level)));
        await_arrival(&served, Arrival::HangUp, || client.cancel(call));
    };
    for round in 0..3 {
        let mut kept_open = Vec::new();
        stall(served.process(), || {
            give_up(&mut modern, 2);
            // This one comes second, since it sends a notice too, which would be taken for the other's request.
            give_up(&mut legacy, 3);
            drop(session.start_request(json!(format!("a{round}")), "tools/call", set(4)));
            drop(sessionless.start_request(json!(round), "tools/call", set(5)));
            kept_open.push(session.start_request(json!(round), "tools/call", set(6)));
            let params = json!({ "requestId": round });
            let notice = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params });
            kept_open.push(session.start("POST", "/mcp", "application/json", &notice.to_string()));
        });
        // It is held back like the others and began after them, so they have had their turn when it is answered.
        session.ok("lamp__off", json!({}));
    }
    direct.ok("lamp__off", json!({}));
    assert_eq!(controls(&lamp), ["off"; 4], "{:?}", lamp.seen());
}

#[cfg(target_os = "linux")]
#[test]
fn a_batch_that_is_cancelled_during_a_stall_goes_no_further() {
    let batch = HeldBatch::new(Mock::new("lock"));
    let product = Product::new(&[&batch.device]);
    let served = product.http(&[]);
    for (index, mut client) in piped_clients(&product, &served).into_iter().enumerate() {
        let call = client.begin("bmahs_batch", HeldBatch::arguments());
        let first = batch.first_call();
        let is_direct = index == 0;
        stall(if is_direct { client.process() } else { served.process() }, || {
            first.ok(json!({}));
            if is_direct {
                client.cancel(call);
            } else {
                await_arrival(&served, Arrival::HangUp, || client.cancel(call));
            }
        });
        await_records(&product, "on", index + 1);
        client.ok("lock__set", json!({ "level": 1 }));
    }
    assert_eq!(controls(&batch.device), ["on", "set"].repeat(3));
}

#[test]
fn a_request_with_the_id_of_an_unfinished_one_is_refused_and_the_first_keeps_its_reply() {
    let held = HeldBatch::new(Mock::new("lock"));
    let product = Product::new(&[&held.device]);
    let served = product.http(&[]);
    let call = |name| json!({ "jsonrpc": "2.0", "id": 900, "method": "tools/call", "params": { "name": name } });
    for mut client in piped_clients(&product, &served) {
        let first = client.begin("lock__on", json!({}));
        let wire = held.first_call();
        let mut second = call("lock__off");
        second["id"] = first.into();
        client.write(&second);
        assert_eq!(client.reply(first)["error"]["code"], -32600);
        wire.ok(json!({}));
        assert_eq!(client.finish(first)["action"], "on");
    }

    let session = served.anonymous().session();
    let mut first = session.post(&call("lock__on"));
    let wire = held.first_call();
    let refusal = session.post(&call("lock__off")).message().unwrap();
    assert_eq!((&refusal["id"], &refusal["error"]["code"]), (&json!(900), &json!(-32600)));
    wire.ok(json!({}));
    assert_eq!(first.result()["action"], "on");
    assert_eq!(controls(&held.device), ["on"; 4]);
    // A script may well give every request the same id, one after the other.
    for _ in 0..20 {
        assert_eq!(session.post(&call("lock__off")).result()["action"], "off");
    }
}
