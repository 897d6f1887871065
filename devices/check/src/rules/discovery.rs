//! When a device announces.
//!
//! An announce does not say what caused it, datagrams get lost, and other agents query too. So nothing is concluded
//! from one trial, and a trial that another query disturbed is not counted.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bmahs_device::random_hex;
use bmahs_protocol::{Announce, Fields, fields};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    air::{Air, Heard, Log},
    point::{Judged, Miss, Point, Said, ensure, points},
    probe::Probe,
    shape::Read,
};

points! {
    2 Must IPV4_GROUP "Join 239.255.42.42 on port 5354, and send announces there, also as answers to queries."
    2 Should IPV6_GROUP "Join ff02::4242 too, and announce there."
    3 Must DUAL_STACK "Accept control connections on the IPv6 address too, if there is one."
    3 Must PERIOD "Announce every `hb` seconds, by default every 5, and no more often unless something happens."
    4 Must ANSWERS "Announce when a query's `want` is `*`, `bmahs`, or a list with the type, whatever its case and \
        spaces."
    4 Must JITTER "Wait a random 20 to 120 ms before answering a query."
    4 Must IGNORES_OTHER_TYPES "Do not answer a query for other types."
    4 Must IGNORES_OTHER_VERSIONS "Drop a datagram whose `version` is not 1."
    4 Must ONCE_A_SECOND "Answer one sender at most once within a second."
}

const QUERIED: &[&Point] = &[ANSWERS, JITTER, IGNORES_OTHER_TYPES, IGNORES_OTHER_VERSIONS, ONCE_A_SECOND];
/// How long an answer may take. Several of these fit between two heartbeats.
const ANSWER: Duration = Duration::from_millis(900);
/// How long a silence has to last to be no answer, and to be no start-up burst.
const SILENCE: Duration = Duration::from_millis(350);
const LATE: Duration = Duration::from_millis(300);
const MAX_TRIALS: usize = 8;

struct Trial {
    said: Vec<Said>,
    /// How soon an announce followed, if one did.
    delay: Option<Duration>,
}

pub async fn examine(probe: &Probe) {
    let Some(air) = probe.given(&[&[IPV4_GROUP, IPV6_GROUP], QUERIED].concat(), find(probe).await) else { return };
    let kind = &probe.hello.identity.kind;
    let Some(()) = probe.given(&[&[IPV6_GROUP], QUERIED].concat(), quiet(air).await) else { return };

    let mut delays = Vec::new();
    for want in ["*".into(), "bmahs".into(), format!("bmahs-check , {}", kind.to_uppercase())] {
        let trials = decide(2, 3, async || trial(probe, air, &sender(probe), &want, Fields::new(), ANSWER).await).await;
        let Some((is_answered, trials)) = probe.given(&[ANSWERS], trials) else { continue };
        delays.extend(trials.iter().filter_map(|trial| trial.delay).filter(|_| is_answered));
        probe.judge(ANSWERS, &evidence(&trials), || {
            ensure!(is_answered, "Queries for {want:?} went unanswered.");
            Ok(())
        });
    }
    let most = delays.iter().max().ok_or_else(|| Miss::unseen("No query was answered."));
    let Some(most) = probe.given(&QUERIED[1..], most) else { return ipv6(probe, air).await };
    // The network and a busy machine add to a delay, so a long one has to come again and again.
    let is_late = *most > LATE && is_always_late(probe, air).await;
    probe.judge(JITTER, &[], || {
        ensure!(*most >= Duration::from_millis(18), "Every answer came within {} ms.", most.as_millis() + 1);
        ensure!(!is_late, "Its answers take over {} ms.", LATE.as_millis());
        Ok(())
    });
    if is_late {
        probe.skip(&QUERIED[2..], Miss::unseen("Its answers come too late to tell which query each belongs to."));
        return ipv6(probe, air).await;
    }

    let unwanted = [
        (IGNORES_OTHER_TYPES, "bmahs-check-no-such-type", Fields::new(), "for another type"),
        (IGNORES_OTHER_VERSIONS, kind, fields! { "version": 2 }, "with `version` 2"),
    ];
    for (point, want, changes, what) in unwanted {
        let trials =
            decide(3, 1, async || trial(probe, air, &sender(probe), want, changes.clone(), SILENCE).await).await;
        expect_silence(probe, point, trials, &format!("Queries {what} were answered."));
    }
    let repeats = decide(2, 1, async || repeat(probe, air).await).await;
    expect_silence(probe, ONCE_A_SECOND, repeats, "Two queries of one sender within a second were both answered.");
    ipv6(probe, air).await;
}

pub async fn dual_stack(probe: &Probe) {
    let address = || {
        let (air, port) = (probe.on_air()?, probe.peer().port());
        let claim = |heard: &Arc<Heard>| match heard.from {
            SocketAddr::V6(from) => air.dialable(SocketAddr::new((*from.ip()).into(), port), heard),
            SocketAddr::V4(_) => {
                air.dialable((heard.fields.text("ipv6").parse::<Ipv6Addr>().ok()?, port).into(), heard)
            }
        };
        let address = air.read(|log| log.heard.iter().filter(|heard| heard.is("announce")).find_map(claim));
        let address = address.and_then(|address| address.socket()).filter(|_| air.reaches(probe.peer().ip(), true));
        address.ok_or_else(|| Miss::unseen("No IPv6 address of the device is known and within reach."))
    };
    let Some(address) = probe.given(&[DUAL_STACK], address()) else { return };
    let wire = probe.dial(address).await;
    probe.judge(DUAL_STACK, wire.as_ref().map_or(&[], |wire| &wire.said), || {
        wire.as_ref().map(drop).map_err(Miss::clone)
    });
    if let Ok(wire) = wire {
        wire.hang_up().await;
    }
}

pub async fn period(probe: &Probe) {
    let Some(air) = probe.given(&[PERIOD], probe.slow().and_then(|()| probe.on_air())) else { return };
    let start = Instant::now();
    let declared = air.read(|log| log.heard.iter().rev().find_map(|heard| heard.fields.at("hb").as_f64()));
    let declared = declared.map_or(Announce::HEARTBEAT, |hb| Duration::from_secs_f64(hb.clamp(5.0, 1800.0)));
    (probe.plan.say)(&format!("Waiting for two heartbeats, {} s apart...", declared.as_secs()));
    // One may be lost.
    let (longest, shortest) = (declared * 2 + Duration::from_secs(2), Announce::HEARTBEAT.mul_f64(0.8));
    let (mut last, mut early, mut late) = (None::<Arc<Heard>>, 0, 0);
    while start.elapsed() < declared * 8 {
        let Some(heard) = air.announce(last.as_ref().map_or(start, |last| last.at), longest).await else {
            let fault = format!("No announce came for {} s.", longest.as_secs());
            return probe.fault(PERIOD, &[], fault);
        };
        let Some(before) = last.replace(heard.clone()) else { continue };
        let same = |key| before.fields.at(key) == heard.fields.at(key);
        if !(same("holder") && same("busy")) || is_provoked(probe, air, &before) || is_provoked(probe, air, &heard) {
            continue;
        }
        let gap = heard.at - before.at;
        early += usize::from(gap < shortest);
        late += usize::from(gap > declared.mul_f64(1.3));
        // A change of address or a lease that runs out causes a few announces that nothing here foresees.
        if (shortest..=declared.mul_f64(1.3)).contains(&gap) || early == 5 || late == 2 {
            probe.judge(PERIOD, &[before.said.clone(), heard.said.clone()], || {
                let (gap, declared) = (gap.as_secs_f64(), declared.as_secs());
                ensure!(early < 5 && late < 2, "Its announces are {gap:.1} s apart, with a period of {declared} s.");
                Ok(())
            });
            return;
        }
    }
    probe.skip(&[PERIOD], Miss::unseen("Queries or changes kept causing announces."));
}

/// Waits for a first announce, and from then on counts only its sender's.
async fn find(probe: &Probe) -> Judged<&Air> {
    let Some(air) = &probe.air else { return probe.on_air() };
    let (peer, start) = (probe.peer().ip().to_canonical(), Instant::now());
    let first = |log: &Log| {
        let announces = log.heard.iter().filter(|heard| heard.is("announce") && heard.from.is_ipv4());
        announces.min_by_key(|heard| heard.from.ip() != peer).cloned()
    };
    // A device that cannot be heard from here is not worth the whole wait.
    let is_near = air.reaches(peer, false);
    let (patience, mut asked) = (if is_near { probe.plan.patience + ANSWER } else { ANSWER }, Vec::new());
    while start.elapsed() < patience {
        asked = vec![air.ask(false, &sender(probe), &probe.hello.identity.kind, Fields::new())];
        if let Some(heard) = air.until(ANSWER, first).await {
            probe.pass(IPV4_GROUP, heard.evidence());
            air.count_only(heard.from.ip());
            return Ok(air);
        }
    }
    if is_near {
        let fault = "No announce arrived, although the device is on this link. A firewall here would look the same.";
        probe.fault(IPV4_GROUP, &asked, fault);
    }
    Err(Miss::unseen(if is_near {
        "None of its announces was heard."
    } else {
        "It is not on an IPv4 link of this machine."
    }))
}

async fn ipv6(probe: &Probe, air: &Air) {
    if !air.reaches(probe.peer().ip(), true) {
        return probe.skip(&[IPV6_GROUP], Miss::unseen("This machine has no IPv6 on the device's link."));
    }
    let mut said = Vec::new();
    for _ in 0..2 {
        let start = Instant::now();
        said = vec![air.ask(true, &sender(probe), &probe.hello.identity.kind, Fields::new())];
        let answer = |log: &Log| log.heard.iter().find(|heard| heard.at > start && heard.from.is_ipv6()).cloned();
        if let Some(heard) = air.until(ANSWER, answer).await {
            return probe.pass(IPV6_GROUP, &[&said, heard.evidence()].concat());
        }
    }
    probe.fault(IPV6_GROUP, &said, "Queries to the IPv6 group got no announce there.");
}

async fn quiet(air: &Air) -> Judged {
    for _ in 0..3 * MAX_TRIALS {
        if air.announce(Instant::now(), SILENCE).await.is_none() {
            return Ok(());
        }
    }
    Err(Miss::unseen("It announces so often that an answer cannot be told from the rest."))
}

/// But for once, which may have been a heartbeat.
async fn is_always_late(probe: &Probe, air: &Air) -> bool {
    let mut prompt = 0;
    for _ in 0..5 {
        // A late answer to the query before must not pass for a prompt one to this.
        sleep(ANSWER - LATE).await;
        let trial = trial(probe, air, &sender(probe), &probe.hello.identity.kind, Fields::new(), LATE).await;
        prompt += usize::from(trial.is_none_or(|trial| trial.delay.is_some()));
        if prompt == 2 {
            return false;
        }
    }
    true
}

/// Repeats a trial until that many were `answered`, or that many `unanswered`. Says whether it was the former.
async fn decide(
    answered: usize,
    unanswered: usize,
    mut trial: impl AsyncFnMut() -> Option<Trial>,
) -> Judged<(bool, Vec<Trial>)> {
    let mut trials = Vec::new();
    for _ in 0..MAX_TRIALS {
        trials.extend(trial().await);
        let hits = trials.iter().filter(|trial| trial.delay.is_some()).count();
        if hits == answered || trials.len() - hits == unanswered {
            return Ok((hits == answered, trials));
        }
    }
    Err(Miss::unseen("Other agents' queries kept getting in the way."))
}

/// `None` if somebody else's query may have caused the announce.
async fn trial(probe: &Probe, air: &Air, sender: &str, want: &str, changes: Fields, window: Duration) -> Option<Trial> {
    let start = Instant::now();
    let mut said = vec![air.ask(false, sender, want, changes)];
    let heard = air.announce(start, window).await;
    let is_disturbed = air.read(|log| {
        let mut recent = log.queries.iter().filter(|(at, _)| *at + SILENCE > start);
        recent.any(|(_, query)| !probe.is_ours(&query.sender) && query.wants(&probe.hello.identity.kind))
    });
    if heard.is_some() && is_disturbed {
        sleep(SILENCE).await;
        return None;
    }
    said.extend(heard.iter().map(|heard| heard.said.clone()));
    Some(Trial { said, delay: heard.map(|heard| heard.at - start) })
}

/// Two queries of one sender, on either side of the turn of a second, where counting whole seconds goes wrong.
async fn repeat(probe: &Probe, air: &Air) -> Option<Trial> {
    let millis = u64::from(UNIX_EPOCH.elapsed().unwrap_or_default().subsec_millis());
    sleep(Duration::from_millis((1850 - millis) % 1000)).await;
    let (sender, kind, start) = (sender(probe), &probe.hello.identity.kind, Instant::now());
    let first = trial(probe, air, &sender, kind, Fields::new(), SILENCE).await.filter(|first| first.delay.is_some())?;
    sleep_until(start + Duration::from_millis(200)).await;
    let second = trial(probe, air, &sender, kind, Fields::new(), SILENCE).await?;
    let is_in_time = second.delay.is_none() || start.elapsed() < Duration::from_secs(1);
    is_in_time.then(|| Trial { said: [first.said, second.said].concat(), ..second })
}

fn expect_silence(probe: &Probe, point: &'static Point, trials: Judged<(bool, Vec<Trial>)>, fault: &str) {
    if let Some((is_answered, trials)) = probe.given(&[point], trials) {
        probe.judge(point, &evidence(&trials), || if is_answered { Err(Miss::broken(fault)) } else { Ok(()) });
    }
}

fn is_provoked(probe: &Probe, air: &Air, heard: &Heard) -> bool {
    let is_just_before = |at: &Instant| *at <= heard.at && *at + ANSWER > heard.at;
    probe.history.lock().stirred.iter().any(is_just_before)
        || air.read(|log| log.queries.iter().any(|(at, q)| is_just_before(at) && q.wants(&probe.hello.identity.kind)))
}

fn evidence(trials: &[Trial]) -> Vec<Said> {
    trials.last().map(|trial| trial.said.clone()).unwrap_or_default()
}

/// A new one each time, since a device answers each only once a second.
fn sender(probe: &Probe) -> String {
    format!("{}-{}", probe.agents[0], random_hex::<3>())
}
