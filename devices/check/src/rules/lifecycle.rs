//! Moving, stopping and starting, which only a person can cause.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{Address, common::WHO};
use tokio::time::{Instant, sleep, timeout};

use super::{bonjour, media, screen};
use crate::{
    Chore,
    air::{Air, Heard, Log, Record},
    point::{Judged, Miss, Point, Said, ensure, points},
    probe::{Probe, Shown},
    shape::Read,
    tap::Tap,
    wire::Wire,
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

/// How long a person gets for each step.
const PERSON: Duration = Duration::from_secs(120);
/// Long enough for all the datagrams of a start or an exit, and too short for two heartbeats.
const VOLLEY: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(250);
const STARTED: &[&Point] = &[LISTENS_FIRST, BURST, KEEPS_ID, FORGETS_HOLDER];

pub async fn follow_move(probe: &Probe) {
    let asked = asked(probe, Chore::Move, "Needs --await move.").and_then(|()| probe.on_air());
    let Some(air) = probe.given(&[FOLLOWS_ADDRESS], asked) else { return };
    let (start, known) =
        (Instant::now(), air.read(|log| Vec::from_iter(log.heard.iter().map(|heard| heard.from.ip()))));
    (probe.plan.say)("Give the device another IPv4 address now, and leave it running.");
    let is_new =
        |heard: &&Arc<Heard>| heard.is("announce") && heard.from.is_ipv4() && !known.contains(&heard.from.ip());
    let heard = air.until(PERSON, |log| log.heard.iter().find(is_new).cloned()).await;
    let heard = heard.ok_or_else(|| Miss::unseen("No announce came from a new address."));
    let Some(heard) = probe.given(&[FOLLOWS_ADDRESS], heard) else { return };

    // The system changes a datagram's source by itself. The device gets a few seconds to notice.
    let ip = heard.from.ip();
    air.count_only(ip);
    let names_it = |text: &str| text.parse::<Address>().ok().and_then(|at| at.socket()).filter(|at| at.ip() == ip);
    let control = |log: &Log| log.since(start, "announce").find_map(|heard| names_it(heard.fields.text("control")));
    let control = air.until(probe.plan.patience * 2, control).await;
    probe.history.lock().peer.set_ip(ip);
    let hello = probe.reconnect().await;
    let has_it = |record: &Record| record.addresses.iter().any(|at| at.socket().is_some_and(|at| at.ip() == ip));
    let is_registered =
        bonjour::registered(probe).is_err() || !matches!(air.record(probe.plan.patience * 2, has_it).await, Ok(None));
    probe.judge(FOLLOWS_ADDRESS, heard.evidence(), || {
        ensure!(control.is_some(), "Announces come from {ip}, but name another address.");
        let has_left = air.read(|log| log.heard.iter().any(|heard| heard.at > start && heard.is("goodbye")));
        ensure!(!has_left, "It said goodbye.");
        let Shown { fields, .. } = hello?;
        ensure!(
            !fields.has("control") || names_it(fields.text("control")).is_some(),
            "The hello names another address."
        );
        ensure!(is_registered, "The Bonjour record lacks the new address.");
        Ok(())
    });
}

pub async fn follow_restart(probe: &Probe) {
    let has_streams = screen::has_screen(probe).is_ok() || !probe.endpoints().is_empty();
    let mut points = [STARTED, &[GOODBYES, GOODBYE_GAP]].concat();
    match has_streams {
        true => points.push(ENDS_STREAMS),
        false => probe.skip(&[ENDS_STREAMS], Miss::exempt("It has no streams.")),
    }
    let Some(()) = probe.given(&points, asked(probe, Chore::Restart, "Needs --await restart.")) else { return };
    let streams = [screen::watch(probe).await, media::watch(probe).await];
    let streams = streams.into_iter().filter(|tap| !matches!(tap, Err(Miss::Exempt(_))));
    let streams: Vec<_> = streams.filter_map(|tap| probe.given(&[ENDS_STREAMS], tap)).collect();
    let held = take(probe).await;

    let start = Instant::now();
    (probe.plan.say)("Stop the device now, as its user would.");
    let stopped = timeout(PERSON, stopped(probe, start)).await.map_err(|_| Miss::unseen("The device was not stopped."));
    let Some(()) = probe.given(&points, stopped) else { return };
    judge_exit(probe, start, &streams).await;

    let start = Instant::now();
    (probe.plan.say)("Start the device again now.");
    let started =
        timeout(PERSON, started(probe, start)).await.map_err(|_| Miss::unseen("The device did not come back."));
    let Some(true) = probe.given(STARTED, started) else { return };
    let who = probe.query(WHO).await;
    let has_forgotten = probe.judge(FORGETS_HOLDER, &who.said, || {
        let is_held = probe.is_ours(who.granted()?.text("holder"));
        held.map_err(Miss::excused)?;
        ensure!(!is_held, "The holder from before the restart is still there.");
        Ok(())
    });
    let mut leases = probe.leases.lock();
    leases.stops.clear();
    if has_forgotten {
        leases.forget();
    }
}

fn asked(probe: &Probe, chore: Chore, otherwise: &str) -> Judged {
    if probe.plan.chores.contains(&chore) { Ok(()) } else { Err(Miss::unseen(otherwise)) }
}

/// Becomes the holder for longer than the restart may take.
async fn take(probe: &Probe) -> Judged {
    probe.hold(PERSON * 2).await?;
    if !probe.hello.is_exclusive() {
        probe.ask(probe.control()?.by(&probe.agents[0])).await.granted()?;
    }
    Ok(())
}

/// Finishes at a goodbye, or when the control port has closed.
async fn stopped(probe: &Probe, start: Instant) {
    let goodbye =
        async { probe.on_air().ok()?.until(PERSON, |log| log.since(start, "goodbye").next().map(drop)).await };
    let closed = async {
        let mut wire = probe.wire.lock().await.take();
        loop {
            if let Some(mut wire) = wire {
                wire.closed().await;
                sleep(POLL).await;
            }
            // It may only have closed a connection that was idle.
            wire = Some(probe.dial(probe.peer()).await.ok()?);
        }
    };
    tokio::select! { Some(()) = goodbye => {} None::<()> = closed => {} }
}

async fn judge_exit(probe: &Probe, start: Instant, streams: &[Tap]) {
    for stream in streams {
        screen::expect_end(probe, ENDS_STREAMS, stream, "the device stopped").await;
    }
    let Some(air) = probe.given(&[GOODBYES, GOODBYE_GAP], probe.on_air()) else { return };
    let goodbyes = volley(probe, air, start, "goodbye", 2).await;
    let said = evidence(&goodbyes);
    probe.judge(GOODBYES, &said, || {
        ensure!(goodbyes.len() >= 2, "It stopped with {} of 2 goodbyes.", goodbyes.len());
        ["state", "event"]
            .into_iter()
            .try_for_each(|key| goodbyes[0].fields.expect_one_of("a goodbye", key, &["offline"]))
    });
    probe.judge(GOODBYE_GAP, &said, || {
        let [first, second, ..] = &*goodbyes else { return Err(Miss::unseen("There were no two goodbyes.")) };
        let gap = (second.at - first.at).as_millis();
        ensure!((120..1500).contains(&gap), "The goodbyes were {gap} ms apart.");
        Ok(())
    });
}

/// Finishes when the device is back. False if another id is there instead.
async fn started(probe: &Probe, start: Instant) -> bool {
    let old = probe.peer();
    let announced = async {
        let air = probe.on_air().ok()?;
        Some((air, air.announce(start, PERSON).await?))
    };
    let answering = async {
        loop {
            sleep(POLL).await;
            if let Ok(wire) = Wire::dial(&old.into(), probe.plan.patience).await.map(|wire| Shown::hello(&wire))
                && wire.fields.has("id")
            {
                // Its first announce may still be on its way.
                sleep(if probe.on_air().is_ok() { probe.plan.patience } else { Duration::ZERO }).await;
                return wire;
            }
        }
    };
    let (air, first) = tokio::select! {
        Some(announced) = announced => announced,
        hello = answering => {
            let is_same = probe.judge(KEEPS_ID, &hello.said, || {
                ensure!(hello.fields.text("id") == &**probe.hello.id(), "It came back as {}.", hello.fields.at("id"));
                Ok(())
            });
            match probe.on_air() {
                Ok(_) if is_same => probe.fault(BURST, &[], "It came back with no announce."),
                Ok(_) => probe.skip(STARTED, Miss::unseen("It came back under another id.")),
                Err(miss) => probe.skip(&[LISTENS_FIRST, BURST], miss),
            }
            return is_same;
        }
    };
    probe.pass(KEEPS_ID, first.evidence());
    probe.history.lock().peer = air.control(&first).and_then(|control| control.socket()).unwrap_or(old);
    let hello = probe.reconnect().await;
    probe.judge(LISTENS_FIRST, first.evidence(), || hello.map(drop));
    let burst = volley(probe, air, start, "announce", 3).await;
    probe.judge(BURST, &evidence(&burst), || {
        ensure!(burst.len() >= 3, "It started with {} of 3 announces.", burst.len());
        Ok(())
    });
    true
}

/// The first `count` datagrams of one kind that came close together, or else the most that did.
async fn volley(probe: &Probe, air: &Air, start: Instant, kind: &str, count: usize) -> Vec<Arc<Heard>> {
    let most = |log: &Log| {
        let with_followers = |first: &Arc<Heard>| {
            let near = log.since(start, kind).filter(|heard| (first.at..first.at + VOLLEY).contains(&heard.at));
            near.take(count).cloned().collect::<Vec<_>>()
        };
        log.since(start, kind).rev().map(with_followers).max_by_key(Vec::len).unwrap_or_default()
    };
    air.until(probe.plan.patience, |log| (most(log).len() == count).then_some(())).await;
    air.read(most)
}

fn evidence(datagrams: &[Arc<Heard>]) -> Vec<Said> {
    datagrams.iter().map(|heard| heard.said.clone()).collect()
}
