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
    json::ReadFields,
    listener::{DiscoveryLog, Family, Listener, ReceivedDatagram},
    point::{CheckResult, NotPassed, Point, TranscriptLine, ensure, points},
    probe::Probe,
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

/// These points are judged by sending queries.
const QUERY_POINTS: &[&Point] = &[ANSWERS, JITTER, IGNORES_OTHER_TYPES, IGNORES_OTHER_VERSIONS, ONCE_A_SECOND];
/// These points demand that a query goes unanswered.
const SILENCE_POINTS: &[&Point] = &[IGNORES_OTHER_TYPES, IGNORES_OTHER_VERSIONS, ONCE_A_SECOND];
/// An answer to a query may take this long. Several such waits fit between two heartbeats.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(900);
/// A silence of this length shows that no answer is coming, and that a start-up burst is over.
const SILENCE_TIME: Duration = Duration::from_millis(350);
/// An answer that takes longer than this is late.
const LATE_ANSWER: Duration = Duration::from_millis(300);
const MAX_TRIALS: usize = 8;

/// One query, and the announce that followed it if one did.
struct Trial {
    transcript: Vec<TranscriptLine>,
    /// The announce came this long after the query.
    delay: Option<Duration>,
}

/// Repeated trials end at whichever of these counts is reached first.
struct StopAt {
    answered: usize,
    unanswered: usize,
}

/// What repeated trials have shown.
struct TrialSeries {
    is_answered: bool,
    trials: Vec<Trial>,
}

impl TrialSeries {
    fn transcript(&self) -> &[TranscriptLine] {
        self.trials.last().map_or(&[], |trial| &trial.transcript)
    }
}

pub async fn examine(probe: &Probe) {
    let heard = wait_for_first_announce(probe).await;
    let Some(listener) = probe.require(&[&[IPV4_GROUP, IPV6_GROUP], QUERY_POINTS].concat(), heard) else { return };
    if let Err(why) = wait_for_silence(listener).await {
        return probe.skip(&[&[IPV6_GROUP], QUERY_POINTS].concat(), why);
    }
    examine_queries(probe, listener).await;
    examine_ipv6_group(probe, listener).await;
}

pub async fn examine_dual_stack(probe: &Probe) {
    let Some(address) = probe.require(&[DUAL_STACK], ipv6_control_address(probe)) else { return };
    match probe.dial(address).await {
        Ok(connection) => {
            probe.pass(DUAL_STACK, &connection.hello_transcript);
            connection.close().await;
        }
        Err(why) => {
            probe.judge(DUAL_STACK, &[], || Err(why));
        }
    }
}

pub async fn examine_period(probe: &Probe) {
    if let Err(why) = probe.may_wait() {
        return probe.skip(&[PERIOD], why);
    }
    let Some(listener) = probe.require(&[PERIOD], probe.active_listener()) else { return };
    let start = Instant::now();
    let hb = listener.read(|log| log.datagrams.iter().rev().find_map(|datagram| datagram.fields.at("hb").as_f64()));
    let period = hb.map_or(Announce::HEARTBEAT, |hb| Duration::from_secs_f64(hb.clamp(5.0, 1800.0)));
    (probe.plan.tell_user)(&format!("Waiting for two heartbeats, {} s apart...", period.as_secs()));
    let shortest_gap = Announce::HEARTBEAT.mul_f64(0.8);
    let longest_gap = period.mul_f64(1.3);
    // One heartbeat may be lost.
    let timeout = period * 2 + Duration::from_secs(2);
    let mut previous: Option<Arc<ReceivedDatagram>> = None;
    let mut early_gaps = 0;
    let mut late_gaps = 0;
    while start.elapsed() < period * 8 {
        let since = previous.as_ref().map_or(start, |previous| previous.at);
        let Some(after) = listener.wait_for_announce(since, timeout).await else {
            return probe.fault(PERIOD, &[], format!("No announce came for {} s.", timeout.as_secs()));
        };
        let Some(before) = previous.replace(after.clone()) else { continue };
        let has_changed = ["holder", "busy"].iter().any(|key| before.fields.at(key) != after.fields.at(key));
        if has_changed || is_provoked(probe, listener, &before) || is_provoked(probe, listener, &after) {
            continue;
        }
        let gap = after.at - before.at;
        let transcript = [before.line.clone(), after.line.clone()];
        if gap < shortest_gap {
            early_gaps += 1;
        } else if gap > longest_gap {
            late_gaps += 1;
        } else {
            return probe.pass(PERIOD, &transcript);
        }
        // A change of address or a lease that runs out causes a few announces that nothing here foresees.
        if early_gaps == 5 || late_gaps == 2 {
            let gap = gap.as_secs_f64();
            let fault = format!("Its announces are {gap:.1} s apart, with a period of {} s.", period.as_secs());
            return probe.fault(PERIOD, &transcript, fault);
        }
    }
    probe.skip(&[PERIOD], NotPassed::untested("Queries or changes kept causing announces."));
}

async fn examine_queries(probe: &Probe, listener: &Listener) {
    let Some(longest_delay) = examine_answers(probe, listener).await else {
        return probe.skip(&[&[JITTER], SILENCE_POINTS].concat(), NotPassed::untested("No query was answered."));
    };
    // The network and a busy machine add to a delay, so a long one has to come again and again.
    let is_late = longest_delay > LATE_ANSWER && is_always_late(probe, listener).await;
    probe.judge(JITTER, &[], || {
        let millis = longest_delay.as_millis();
        ensure!(millis >= 18, "Every answer came within {} ms.", millis + 1);
        ensure!(!is_late, "Its answers take over {} ms.", LATE_ANSWER.as_millis());
        Ok(())
    });
    if is_late {
        let why = NotPassed::untested("Its answers come too late to tell which query each belongs to.");
        return probe.skip(SILENCE_POINTS, why);
    }

    let unwanted = [
        (IGNORES_OTHER_TYPES, "bmahs-check-no-such-type", Fields::new(), "for another type"),
        (IGNORES_OTHER_VERSIONS, &probe.hello.identity.kind, fields! { "version": 2 }, "with `version` 2"),
    ];
    for (point, want, overrides, what) in unwanted {
        let trial =
            async || run_trial(probe, listener, &new_sender(probe), want, overrides.clone(), SILENCE_TIME).await;
        let series = repeat_trial(StopAt { answered: 3, unanswered: 1 }, trial).await;
        expect_silence(probe, point, series, &format!("Queries {what} were answered."));
    }
    let series = repeat_trial(StopAt { answered: 2, unanswered: 1 }, async || query_twice(probe, listener).await).await;
    expect_silence(probe, ONCE_A_SECOND, series, "Two queries of one sender within a second were both answered.");
}

/// Sends each kind of query that has to be answered, and returns the longest delay of an answer.
async fn examine_answers(probe: &Probe, listener: &Listener) -> Option<Duration> {
    let list_with_type = format!("bmahs-check , {}", probe.hello.identity.kind.to_uppercase());
    let mut delays = Vec::new();
    for want in ["*", "bmahs", &list_with_type] {
        let trial = async || run_trial(probe, listener, &new_sender(probe), want, Fields::new(), ANSWER_TIMEOUT).await;
        let series = repeat_trial(StopAt { answered: 2, unanswered: 3 }, trial).await;
        let Some(series) = probe.require(&[ANSWERS], series) else { continue };
        if series.is_answered {
            delays.extend(series.trials.iter().filter_map(|trial| trial.delay));
            probe.pass(ANSWERS, series.transcript());
        } else {
            probe.fault(ANSWERS, series.transcript(), format!("Queries for {want:?} went unanswered."));
        }
    }
    delays.into_iter().max()
}

fn ipv6_control_address(probe: &Probe) -> CheckResult<SocketAddr> {
    let listener = probe.active_listener()?;
    let known = probe.address();
    let dialable_ipv6 = |announce: &Arc<ReceivedDatagram>| {
        let ip = match announce.from {
            SocketAddr::V6(from) => *from.ip(),
            SocketAddr::V4(_) => announce.fields.text("ipv6").parse::<Ipv6Addr>().ok()?,
        };
        listener.dialable(SocketAddr::new(ip.into(), known.port()), announce)
    };
    let address = listener.read(|log| log.announces().find_map(dialable_ipv6));
    match address.and_then(|address| address.socket()) {
        Some(address) if listener.reaches(known.ip(), Family::V6) => Ok(address),
        _ => Err(NotPassed::untested("No IPv6 address of the device is known and within reach.")),
    }
}

/// Waits for a first announce, and from then on counts only those of its sender.
async fn wait_for_first_announce(probe: &Probe) -> CheckResult<&Listener> {
    let Some(listener) = &probe.listener else { return probe.active_listener() };
    let device_ip = probe.address().ip().to_canonical();
    let start = Instant::now();
    // An announce from the address under test is preferred to one from another of the device's networks.
    let best_announce = |log: &DiscoveryLog| {
        let announces = log.announces().filter(|announce| announce.from.is_ipv4());
        announces.min_by_key(|announce| announce.from.ip() != device_ip).cloned()
    };
    // A device that cannot be heard from here is not worth the whole wait.
    let is_on_link = listener.reaches(device_ip, Family::V4);
    let timeout = if is_on_link { probe.plan.timeout + ANSWER_TIMEOUT } else { ANSWER_TIMEOUT };
    let mut last_query = Vec::new();
    while start.elapsed() < timeout {
        last_query =
            vec![listener.send_query(Family::V4, &new_sender(probe), &probe.hello.identity.kind, Fields::new())];
        if let Some(announce) = listener.wait_for(ANSWER_TIMEOUT, best_announce).await {
            probe.pass(IPV4_GROUP, announce.transcript());
            listener.count_only(announce.from.ip());
            return Ok(listener);
        }
    }
    if !is_on_link {
        return Err(NotPassed::untested("It is not on an IPv4 link of this machine."));
    }
    let fault = "No announce arrived, although the device is on this link. A firewall here would look the same.";
    probe.fault(IPV4_GROUP, &last_query, fault);
    Err(NotPassed::untested("None of its announces was heard."))
}

async fn examine_ipv6_group(probe: &Probe, listener: &Listener) {
    if !listener.reaches(probe.address().ip(), Family::V6) {
        return probe.skip(&[IPV6_GROUP], NotPassed::untested("This machine has no IPv6 on the device's link."));
    }
    let mut transcript = Vec::new();
    for _ in 0..2 {
        let start = Instant::now();
        transcript =
            vec![listener.send_query(Family::V6, &new_sender(probe), &probe.hello.identity.kind, Fields::new())];
        let answer = |log: &DiscoveryLog| {
            log.datagrams.iter().find(|datagram| datagram.at > start && datagram.from.is_ipv6()).cloned()
        };
        if let Some(answer) = listener.wait_for(ANSWER_TIMEOUT, answer).await {
            transcript.push(answer.line.clone());
            return probe.pass(IPV6_GROUP, &transcript);
        }
    }
    probe.fault(IPV6_GROUP, &transcript, "Queries to the IPv6 group got no announce there.");
}

async fn wait_for_silence(listener: &Listener) -> CheckResult {
    for _ in 0..3 * MAX_TRIALS {
        if listener.wait_for_announce(Instant::now(), SILENCE_TIME).await.is_none() {
            return Ok(());
        }
    }
    Err(NotPassed::untested("It announces so often that an answer cannot be told from the rest."))
}

/// Returns true if every answer is late, except for one, which may have been a heartbeat.
async fn is_always_late(probe: &Probe, listener: &Listener) -> bool {
    let mut prompt_answers = 0;
    for _ in 0..5 {
        // A late answer to the query before must not pass for a prompt one to this.
        sleep(ANSWER_TIMEOUT - LATE_ANSWER).await;
        let kind = &probe.hello.identity.kind;
        let trial = run_trial(probe, listener, &new_sender(probe), kind, Fields::new(), LATE_ANSWER).await;
        if trial.is_none_or(|trial| trial.delay.is_some()) {
            prompt_answers += 1;
        }
        if prompt_answers == 2 {
            return false;
        }
    }
    true
}

async fn repeat_trial(stop_at: StopAt, mut trial: impl AsyncFnMut() -> Option<Trial>) -> CheckResult<TrialSeries> {
    let mut trials = Vec::new();
    for _ in 0..MAX_TRIALS {
        let Some(undisturbed) = trial().await else { continue };
        trials.push(undisturbed);
        let answered = trials.iter().filter(|trial| trial.delay.is_some()).count();
        let unanswered = trials.len() - answered;
        if answered == stop_at.answered || unanswered == stop_at.unanswered {
            return Ok(TrialSeries { is_answered: answered == stop_at.answered, trials });
        }
    }
    Err(NotPassed::untested("Other agents' queries kept getting in the way."))
}

/// Sends one query and waits for an announce. Returns `None` if somebody else's query may have caused the announce.
async fn run_trial(
    probe: &Probe,
    listener: &Listener,
    sender: &str,
    want: &str,
    overrides: Fields,
    timeout: Duration,
) -> Option<Trial> {
    let start = Instant::now();
    let query = listener.send_query(Family::V4, sender, want, overrides);
    let Some(announce) = listener.wait_for_announce(start, timeout).await else {
        return Some(Trial { transcript: vec![query], delay: None });
    };
    let is_disturbed = listener.read(|log| {
        let mut recent = log.queries.iter().filter(|(at, _)| *at + SILENCE_TIME > start);
        recent.any(|(_, query)| !probe.is_ours(&query.sender) && query.wants(&probe.hello.identity.kind))
    });
    if is_disturbed {
        sleep(SILENCE_TIME).await;
        return None;
    }
    Some(Trial { transcript: vec![query, announce.line.clone()], delay: Some(announce.at - start) })
}

/// Sends two queries as one sender, and returns the trial of the second if the first was answered.
///
/// They fall on either side of the turn of a second, where a device that counts whole seconds goes wrong.
async fn query_twice(probe: &Probe, listener: &Listener) -> Option<Trial> {
    // The first query goes out 850 ms into a second.
    let millis = u64::from(UNIX_EPOCH.elapsed().unwrap_or_default().subsec_millis());
    sleep(Duration::from_millis((1850 - millis) % 1000)).await;
    let sender = new_sender(probe);
    let kind = &probe.hello.identity.kind;
    let start = Instant::now();
    let first = run_trial(probe, listener, &sender, kind, Fields::new(), SILENCE_TIME).await;
    let first = first.filter(|first| first.delay.is_some())?;
    sleep_until(start + Duration::from_millis(200)).await;
    let second = run_trial(probe, listener, &sender, kind, Fields::new(), SILENCE_TIME).await?;
    // After a whole second, the device may answer again.
    if second.delay.is_some() && start.elapsed() >= Duration::from_secs(1) {
        return None;
    }
    Some(Trial { transcript: [first.transcript, second.transcript].concat(), delay: second.delay })
}

fn expect_silence(probe: &Probe, point: &'static Point, series: CheckResult<TrialSeries>, fault: &str) {
    match series {
        Ok(series) if series.is_answered => probe.fault(point, series.transcript(), fault),
        Ok(series) => probe.pass(point, series.transcript()),
        Err(why) => probe.skip(&[point], why),
    }
}

/// Returns true if a control or a query just before `announce` may have caused it.
fn is_provoked(probe: &Probe, listener: &Listener, announce: &ReceivedDatagram) -> bool {
    let is_just_before = |at: &Instant| *at <= announce.at && *at + ANSWER_TIMEOUT > announce.at;
    let follows_control = probe.history.lock().control_times.iter().any(is_just_before);
    let kind = &probe.hello.identity.kind;
    let follows_query =
        listener.read(|log| log.queries.iter().any(|(at, query)| is_just_before(at) && query.wants(kind)));
    follows_control || follows_query
}

/// Returns a sender id that has not been used, since a device answers each sender only once a second.
fn new_sender(probe: &Probe) -> String {
    format!("{}-{}", probe.agent, random_hex::<3>())
}
