//! Moving, stopping and starting, which only a person can cause.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Fields, common::WHO};
use tokio::time::{Instant, sleep, timeout};

use super::{bonjour, media, screen};
use crate::{
    ManualStep,
    connection::RawConnection,
    json::ReadFields,
    listener::{DiscoveryLog, Listener, MdnsRecord, ReceivedDatagram},
    monitor::StreamMonitor,
    point::{CheckResult, NotPassed, Point, TranscriptLine, ensure, points},
    probe::{Probe, PublicMessage},
};

points! {
    5 Must FOLLOWS_ADDRESS "On a new address, announce it under the same id and with no goodbye, and name it in the \
        hello and the Bonjour record."
    6 Must GOODBYES "On exit, send two goodbyes, with `state` and `event` both `offline`."
    6 Should GOODBYE_GAP "Leave about 0.3 seconds between the goodbyes."
    6 Must ENDS_STREAMS "On exit, close every stream."
    3 Must LISTENS_FIRST "Listen on the control port before the first announce."
    3 Must BURST "At start, announce three times, about 0.3 seconds apart."
    1 Must KEEPS_ID "Keep the same `id` after a restart."
    15 Must FORGETS_HOLDER "Start with no holder."
}

/// The user gets this long for each step.
const USER_TIMEOUT: Duration = Duration::from_secs(120);
/// This is long enough for all the datagrams of a start or an exit, and too short for two heartbeats.
const BURST_WINDOW: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const START_POINTS: &[&Point] = &[LISTENS_FIRST, BURST, KEEPS_ID, FORGETS_HOLDER];

pub async fn follow_move(probe: &Probe) {
    if !probe.plan.manual_steps.contains(&ManualStep::Move) {
        return probe.skip(&[FOLLOWS_ADDRESS], NotPassed::untested("Needs --await move."));
    }
    let Some(listener) = probe.require(&[FOLLOWS_ADDRESS], probe.active_listener()) else { return };
    let start = Instant::now();
    let old_ips: Vec<_> = listener.read(|log| log.datagrams.iter().map(|datagram| datagram.from.ip()).collect());
    (probe.plan.tell_user)("Give the device another IPv4 address now, and leave it running.");
    let from_new_address = |log: &DiscoveryLog| {
        log.announces().find(|announce| announce.from.is_ipv4() && !old_ips.contains(&announce.from.ip())).cloned()
    };
    let Some(first) = listener.wait_for(USER_TIMEOUT, from_new_address).await else {
        return probe.skip(&[FOLLOWS_ADDRESS], NotPassed::untested("No announce came from a new address."));
    };

    // The system changes a datagram's source by itself. The device gets a few seconds to notice.
    let timeout = probe.plan.timeout * 2;
    let ip = first.from.ip();
    listener.count_only(ip);
    let names_new_ip = |fields: &Fields| fields.socket("control").is_some_and(|control| control.ip() == ip);
    let updated =
        |log: &DiscoveryLog| log.since(start, "announce").find(|announce| names_new_ip(&announce.fields)).cloned();
    let is_announced = listener.wait_for(timeout, updated).await.is_some();
    probe.history.lock().address.set_ip(ip);
    let hello = probe.reconnect().await;
    let has_new_ip =
        |record: &MdnsRecord| record.addresses.iter().any(|at| at.socket().is_some_and(|at| at.ip() == ip));
    let is_record_stale = bonjour::listener_with_record(probe).is_ok()
        && matches!(listener.wait_for_record(timeout, has_new_ip).await, Ok(None));
    probe.judge(FOLLOWS_ADDRESS, first.transcript(), || {
        ensure!(is_announced, "Announces come from {ip}, but name another address.");
        let has_left =
            listener.read(|log| log.datagrams.iter().any(|datagram| datagram.at > start && datagram.is("goodbye")));
        ensure!(!has_left, "It said goodbye.");
        let hello = hello?.fields;
        ensure!(!hello.has("control") || names_new_ip(&hello), "The hello names another address.");
        ensure!(!is_record_stale, "The Bonjour record lacks the new address.");
        Ok(())
    });
}

pub async fn follow_restart(probe: &Probe) {
    let mut points = [START_POINTS, &[GOODBYES, GOODBYE_GAP]].concat();
    if screen::has_screen(probe).is_ok() || !probe.endpoints().is_empty() {
        points.push(ENDS_STREAMS);
    } else {
        probe.skip(&[ENDS_STREAMS], NotPassed::not_applicable("It has no streams."));
    }
    if !probe.plan.manual_steps.contains(&ManualStep::Restart) {
        return probe.skip(&points, NotPassed::untested("Needs --await restart."));
    }
    let mut streams = Vec::new();
    for opened in [screen::open_viewer(probe).await, media::open_first_endpoint(probe).await] {
        match opened {
            Ok(stream) => streams.push(stream),
            Err(NotPassed::NotApplicable(_)) => {}
            Err(why) => probe.skip(&[ENDS_STREAMS], why),
        }
    }
    let held = become_holder(probe).await;

    let start = Instant::now();
    (probe.plan.tell_user)("Stop the device now, as its user would.");
    if timeout(USER_TIMEOUT, wait_for_exit(probe, start)).await.is_err() {
        return probe.skip(&points, NotPassed::untested("The device was not stopped."));
    }
    judge_exit(probe, start, &streams).await;

    let start = Instant::now();
    (probe.plan.tell_user)("Start the device again now.");
    let Ok(is_same_device) = timeout(USER_TIMEOUT, examine_start(probe, start)).await else {
        return probe.skip(START_POINTS, NotPassed::untested("The device did not come back."));
    };
    if !is_same_device {
        return;
    }
    let who = probe.query(WHO).await;
    let has_forgotten = probe.judge(FORGETS_HOLDER, &who.transcript, || {
        let is_held = probe.is_ours(who.result_or_skip()?.text("holder"));
        held.map_err(NotPassed::into_skip)?;
        ensure!(!is_held, "The holder from before the restart is still there.");
        Ok(())
    });
    let mut leases = probe.leases.lock();
    leases.stop_requests.clear();
    if has_forgotten {
        leases.forget_tokens();
    }
}

/// Becomes the holder for longer than the restart may take.
async fn become_holder(probe: &Probe) -> CheckResult {
    probe.ensure_held(USER_TIMEOUT * 2).await?;
    if !probe.hello.is_exclusive() {
        probe.send(probe.plain_control()?.by(&probe.agent)).await.result_or_skip()?;
    }
    Ok(())
}

/// Finishes at a goodbye, or when the control port has closed.
async fn wait_for_exit(probe: &Probe, start: Instant) {
    let goodbye = async {
        let listener = probe.active_listener().ok()?;
        listener.wait_for(USER_TIMEOUT, |log| log.since(start, "goodbye").next().cloned()).await
    };
    tokio::select! {
        Some(_) = goodbye => {}
        () = wait_for_closed_port(probe) => {}
    }
}

async fn wait_for_closed_port(probe: &Probe) {
    let mut open = probe.connection.lock().await.take();
    loop {
        if let Some(mut connection) = open {
            connection.closed().await;
            sleep(POLL_INTERVAL).await;
        }
        // The device may only have closed a connection that was idle.
        let Ok(connection) = probe.dial(probe.address()).await else { return };
        open = Some(connection);
    }
}

async fn judge_exit(probe: &Probe, start: Instant, streams: &[StreamMonitor]) {
    for stream in streams {
        screen::expect_end(probe, ENDS_STREAMS, stream, "the device stopped").await;
    }
    let Some(listener) = probe.require(&[GOODBYES, GOODBYE_GAP], probe.active_listener()) else { return };
    let goodbyes = wait_for_burst(probe, listener, start, "goodbye", 2).await;
    let transcript = transcript_of(&goodbyes);
    probe.judge(GOODBYES, &transcript, || {
        ensure!(goodbyes.len() >= 2, "It stopped with {} of 2 goodbyes.", goodbyes.len());
        goodbyes[0].fields.expect_one_of("a goodbye", "state", &["offline"])?;
        goodbyes[0].fields.expect_one_of("a goodbye", "event", &["offline"])
    });
    probe.judge(GOODBYE_GAP, &transcript, || {
        let [first, second, ..] = &*goodbyes else { return Err(NotPassed::untested("There were no two goodbyes.")) };
        let gap = (second.at - first.at).as_millis();
        ensure!((120..1500).contains(&gap), "The goodbyes were {gap} ms apart.");
        Ok(())
    });
}

/// Waits until the device is back, and judges its start. Returns false if a device with another id is there instead.
async fn examine_start(probe: &Probe, start: Instant) -> bool {
    let old_address = probe.address();
    let announced = async {
        let listener = probe.active_listener().ok()?;
        let first = listener.wait_for_announce(start, USER_TIMEOUT).await?;
        Some((listener, first))
    };
    let (listener, first) = tokio::select! {
        Some(announced) = announced => announced,
        hello = poll_for_hello(probe, old_address) => return judge_unannounced_start(probe, &hello),
    };
    probe.pass(KEEPS_ID, first.transcript());
    let announced_address = listener.control_address(&first).and_then(|control| control.socket());
    probe.history.lock().address = announced_address.unwrap_or(old_address);
    let hello = probe.reconnect().await;
    probe.judge(LISTENS_FIRST, first.transcript(), || hello.map(drop));
    let burst = wait_for_burst(probe, listener, start, "announce", 3).await;
    probe.judge(BURST, &transcript_of(&burst), || {
        ensure!(burst.len() >= 3, "It started with {} of 3 announces.", burst.len());
        Ok(())
    });
    true
}

/// Dials `address` again and again until a hello comes, and returns it once an announce is overdue.
async fn poll_for_hello(probe: &Probe, address: SocketAddr) -> PublicMessage {
    loop {
        sleep(POLL_INTERVAL).await;
        let hello = match RawConnection::dial(&address.into(), probe.plan.timeout).await {
            Ok(connection) => PublicMessage::hello(&connection),
            Err(_) => continue,
        };
        if hello.fields.has("id") {
            if probe.active_listener().is_ok() {
                // Its first announce may still be on its way.
                sleep(probe.plan.timeout).await;
            }
            return hello;
        }
    }
}

/// Judges a device that answers at its old address, but was not heard. Returns true if it has kept its id.
fn judge_unannounced_start(probe: &Probe, hello: &PublicMessage) -> bool {
    let is_same = probe.judge(KEEPS_ID, &hello.transcript, || {
        ensure!(hello.fields.text("id") == &**probe.hello.id(), "It came back as {}.", hello.fields.at("id"));
        Ok(())
    });
    match probe.active_listener() {
        Ok(_) if is_same => probe.fault(BURST, &[], "It came back with no announce."),
        Ok(_) => probe.skip(START_POINTS, NotPassed::untested("It came back under another id.")),
        Err(why) => probe.skip(&[LISTENS_FIRST, BURST], why),
    }
    is_same
}

/// Returns the first `count` datagrams of one kind that came close together, or else the most that did.
async fn wait_for_burst(
    probe: &Probe,
    listener: &Listener,
    start: Instant,
    kind: &str,
    count: usize,
) -> Vec<Arc<ReceivedDatagram>> {
    let longest_burst = |log: &DiscoveryLog| {
        let mut longest = Vec::new();
        for first in log.since(start, kind) {
            let window = first.at..first.at + BURST_WINDOW;
            let in_window = log.since(start, kind).filter(|datagram| window.contains(&datagram.at));
            let burst: Vec<_> = in_window.take(count).cloned().collect();
            if burst.len() > longest.len() {
                longest = burst;
            }
        }
        longest
    };
    let whole_burst = |log: &DiscoveryLog| Some(longest_burst(log)).filter(|burst| burst.len() == count);
    listener.wait_for(probe.plan.timeout, whole_burst).await.unwrap_or_else(|| listener.read(longest_burst))
}

fn transcript_of(datagrams: &[Arc<ReceivedDatagram>]) -> Vec<TranscriptLine> {
    datagrams.iter().map(|datagram| datagram.line.clone()).collect()
}
