//! Media sessions. What an output sends is thrown away, and nothing is ever sent to an input.

use std::{net::SocketAddr, time::Duration};

use bmahs_protocol::{Dialect, Fields, common::WHO};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::{
    endpoints::{self, has_endpoints},
    join,
    methods::least_arguments,
    privacy, screen, status,
};
use crate::{
    answer::{Answer, Ask},
    endpoint::{self, is_output},
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*},
    tap::Tap,
};

points! {
    22 Must OPENS "Answer an endpoint's opening method with the address `stream`, and a `format` with `mode`, `media`, \
        and for audio `sample_rate`, `channels`, `bits`, `signed` and `endian`."
    22 Must CONNECTS "Start the payload as soon as a client connects, with no handshake (1.0: after the token's)."
    22 Must LISTS_SESSIONS "List each session in `who` under `streams`, with `id`, `endpoint`, `agent` (1.0: `holder`) \
        and `since`."
    22 Must VOID_AFTER_STOP "Void a session's address when the session ends."
    22 Must VOID_IF_UNUSED "Void an address that nobody connects to within 10 seconds."
    23 Must OUTLIVES_CONTROL "Keep a session when a control connection closes, and through other controls."
    23 Must RELEASE "Keep a session on `release`, or close it if the endpoint says `close_on_release`."
    23 Must SESSION_LIMIT "Serve `max_sessions` sessions at once. For one more, close an old one, or with `preempt` \
        false answer `busy`."
    23 Must STOPS "Close a session when its opener stops it."
}

const UNUSED: Duration = Duration::from_secs(12);
const MAX_SESSIONS: u64 = 8;

pub struct Unused {
    session: Session,
    since: Instant,
}

struct Session {
    opened: Answer,
    address: SocketAddr,
    stop: Ask,
    is_output: bool,
}

pub async fn examine(probe: &Probe) {
    if screen::has_screen(probe).is_err() {
        probe.given(&[privacy::STREAM_ADDRESSES], has_endpoints(probe).map_err(|_| Miss::exempt("It has no streams.")));
    }
    if !probe.endpoints().iter().any(|endpoint| join::is_offered(probe, endpoint)) {
        probe.skip(join::POINTS, Miss::exempt("It has no input with `stream.join`."));
    }
    let Some(()) = probe.given(POINTS, has_endpoints(probe)) else { return };
    let mut live = [POINTS, &[privacy::STREAM_ADDRESSES]].concat();
    live.retain(|point| *point != VOID_IF_UNUSED);
    if !probe.hello.is_exclusive() {
        live.retain(|point| *point != RELEASE);
        probe.skip(&[RELEASE], Miss::exempt("The device is last-wins."));
    }
    for endpoint in probe.endpoints() {
        let format = one_session(probe, endpoint).await;
        probe.stop().await;
        if probe.given(&live, format.clone()).is_some() {
            probe.given(&[VOID_AFTER_STOP], after_stop(probe, endpoint).await);
            probe.given(&[SESSION_LIMIT], crowd(probe, endpoint).await);
            probe.stop().await;
        }
        if join::is_offered(probe, endpoint) {
            probe.given(join::POINTS, async { join::examine(probe, endpoint, &format?).await }.await);
            probe.stop().await;
        }
    }
    probe.let_go().await;
}

/// Opens a session that nobody will connect to.
pub async fn leave_unused(probe: &Probe) -> Option<Unused> {
    let opening = async {
        has_endpoints(probe)?;
        if probe.dialect() < Dialect::V1_2 {
            return Err(Miss::exempt("Only 1.2 has this timeout."));
        }
        probe.slow()?;
        // The lease ends meanwhile, which must not be what voids it.
        let endpoint = probe.endpoints().iter().find(|endpoint| endpoint.at("close_on_release") != true);
        open(probe, endpoint.ok_or_else(|| Miss::unseen("Every endpoint closes with the lease."))?, 0).await
    };
    let session = probe.given(&[VOID_IF_UNUSED], opening.await)?;
    (probe.plan.say)("Waiting for an unused stream to time out...");
    Some(Unused { session, since: Instant::now() })
}

pub async fn expect_void(probe: &Probe, unused: Option<Unused>) {
    let Some(Unused { session, since }) = unused else { return };
    sleep_until(since + UNUSED).await;
    let is_void = is_void(probe, &session).await;
    probe.judge(VOID_IF_UNUSED, &session.opened.said, || {
        ensure!(is_void, "The address still served after {} s.", UNUSED.as_secs());
        Ok(())
    });
    if probe.hold(Duration::ZERO).await.is_ok() {
        probe.stop().await;
    }
    probe.let_go().await;
}

/// A live session on the first endpoint.
pub(super) async fn watch(probe: &Probe) -> Judged<Tap> {
    has_endpoints(probe)?;
    connect(probe, &open(probe, &probe.endpoints()[0], 0).await?).await
}

/// Returns the format that the session had.
async fn one_session(probe: &Probe, endpoint: &Value) -> Judged<Value> {
    let session = open(probe, endpoint, 0).await?;
    let (said, id) = (&session.opened.said, endpoint.text("id"));
    let tap = connect(probe, &session).await;
    let has_flowed = match &tap {
        Ok(tap) if session.is_output => tap.flows(probe.plan.patience).await,
        _ => true,
    };
    probe.judge(CONNECTS, said, || {
        tap.as_ref().map_err(Miss::clone)?;
        match endpoint.text("kind") {
            _ if has_flowed => Ok(()),
            "audio" | "video" => Err(Miss::Broken(format!("Nothing came from `{id}` after connecting."))),
            _ => Err(Miss::Unseen(format!("`{id}` had nothing to send."))),
        }
    });
    let tap = tap?;

    let who = probe.query(WHO).await;
    probe.judge(LISTS_SESSIONS, &who.said, || {
        let listed = who.granted()?.list("streams").iter().find(|stream| stream.text("endpoint") == id);
        let listed = listed.ok_or_else(|| Miss::Broken(format!("`who` lists no session of `{id}`.")))?;
        let opener = if probe.dialect() < Dialect::V1_1 { "holder" } else { "agent" };
        ensure!(listed.has("id") && listed.has("since"), "A session in `who` lacks `id` or `since`.");
        listed.expect("a session in `who`", &[(opener, Text)])
    });
    // This also closes the control connection.
    status::expect_holder(probe, Some(&probe.agents[0])).await;
    privacy::note_shown(probe, privacy::STREAM_ADDRESSES);
    let outlives = async |cause: &str| -> Judged {
        ensure!(tap.stays_open().await, "The session of `{id}` closed after {cause}.");
        Ok(())
    };
    let survived = outlives("the control connection closed").await;
    probe.judge(OUTLIVES_CONTROL, said, || survived.clone());
    survived?;
    if let Some(control) = probe.given(&[OUTLIVES_CONTROL], probe.control()) {
        // On a last-wins device this changes the holder too.
        let ask = if probe.hello.is_exclusive() { probe.as_holder(control) } else { control.by(&probe.agents[1]) };
        let (done, survived) = (probe.ask(ask).await, outlives("another control").await);
        probe.judge(OUTLIVES_CONTROL, &done.said, || done.granted().and(survived.clone()));
        survived?;
    }

    stop(probe, &session.stop).await;
    screen::expect_end(probe, STOPS, &tap, &format!("`{}`", session.stop.action)).await;
    drop(tap);
    if probe.hello.is_exclusive() {
        probe.given(&[RELEASE], release(probe, endpoint).await);
    }
    Ok(session.opened.granted()?.at("format").clone())
}

async fn release(probe: &Probe, endpoint: &Value) -> Judged {
    let session = open(probe, endpoint, 0).await?;
    let tap = connect(probe, &session).await?;
    probe.let_go().await;
    if endpoint.at("close_on_release") == true {
        screen::expect_end(probe, RELEASE, &tap, "`release`").await;
    } else {
        let is_open = tap.stays_open().await;
        probe.judge(RELEASE, &session.opened.said, || {
            ensure!(is_open, "The session of `{}` closed on `release`.", endpoint.text("id"));
            Ok(())
        });
    }
    probe.hold(Duration::ZERO).await
}

async fn after_stop(probe: &Probe, endpoint: &Value) -> Judged {
    let session = open(probe, endpoint, 0).await?;
    let stopped = stop(probe, &session.stop).await;
    stopped.granted()?;
    let is_void = is_void(probe, &session).await;
    probe.judge(VOID_AFTER_STOP, &[&session.opened.said[..], &stopped.said].concat(), || {
        ensure!(is_void, "The address still served after {}.", stopped.name());
        Ok(())
    });
    Ok(())
}

async fn crowd(probe: &Probe, endpoint: &Value) -> Judged {
    let (id, most) = (endpoint.text("id"), endpoint.at("max_sessions").as_u64().unwrap_or(1));
    if !(1..=MAX_SESSIONS).contains(&most) {
        return Err(Miss::Unseen(format!("`{id}` allows {most} sessions; at most {MAX_SESSIONS} are tried.")));
    }
    let mut taps = Vec::new();
    for number in 0..most {
        let (answer, stop) = ask_to_open(probe, endpoint, number).await?;
        if answer.code().is_some_and(|code| code == "busy") {
            let fault = format!("`{id}` was busy with {number} of {most} sessions.");
            probe.fault(SESSION_LIMIT, &answer.said, fault);
            return Ok(());
        }
        taps.push(connect(probe, &Session::new(probe, endpoint, answer, stop)?).await?);
    }
    let count_open = async || {
        let open = futures_util::future::join_all(taps.iter().map(Tap::stays_open)).await;
        open.into_iter().filter(|is_open| *is_open).count() as u64
    };
    let before = count_open().await;
    let (extra, stop) = ask_to_open(probe, endpoint, most).await?;
    let newcomer = match Session::new(probe, endpoint, extra.clone(), stop) {
        Ok(session) => connect(probe, &session).await.ok(),
        Err(_) => None,
    };
    if newcomer.is_some() {
        let closing = taps.iter().map(|tap| Box::pin(tap.closes(probe.plan.patience)));
        futures_util::future::select_all(closing).await;
    }
    let after = count_open().await;
    probe.judge(SESSION_LIMIT, &extra.said, || {
        ensure!(before == most, "Only {before} of {most} sessions of `{id}` stayed open.");
        let is_refusable =
            endpoint.at("preempt") == false || (probe.dialect() < Dialect::V1_2 && extra.code().is_some());
        if is_refusable {
            extra.expect_refusal(&format!("A session beyond the {most} of `{id}`"), &["busy"])?;
            ensure!(after == most, "A session of `{id}` was closed for one that was refused.");
        } else {
            extra.result()?;
            ensure!(after == most - 1, "With one more session of `{id}`, {after} of the {most} old ones stayed open.");
        }
        Ok(())
    });
    Ok(())
}

async fn open(probe: &Probe, endpoint: &Value, number: u64) -> Judged<Session> {
    let (answer, stop) = ask_to_open(probe, endpoint, number).await?;
    if answer.code().is_some_and(|code| matches!(&*code, "busy" | "denied" | "offline" | "bad-arg")) {
        answer.granted()?;
    }
    probe.judge(OPENS, &answer.said, || {
        let result = answer.result()?;
        result.expect(&answer.name(), &[("stream", Text), ("format", Object)])?;
        endpoints::expect_format(endpoint, result.at("format"))?;
        probe.stream_address(result, "stream").map(drop)
    });
    Session::new(probe, endpoint, answer, stop)
}

async fn ask_to_open(probe: &Probe, endpoint: &Value, number: u64) -> Judged<(Answer, Ask)> {
    begin(probe, endpoint, endpoint::open(endpoint), None, number).await
}

/// Also returns the request that stops the session, which is on record from before the session can exist.
pub(super) async fn begin(
    probe: &Probe,
    endpoint: &Value,
    method: &str,
    peer: Option<Value>,
    number: u64,
) -> Judged<(Answer, Ask)> {
    if !probe.plan.may_stream {
        return Err(Miss::unseen("Needs --allow-streams."));
    }
    // A device may let one agent replace its own session, but an exclusive one serves no other agent.
    let is_holder = number == 0 || probe.hello.is_exclusive();
    let agent = if is_holder { probe.agents[0].clone() } else { format!("{}{number}", probe.agents[1]) };
    let request = |action: &str, known: &Fields| {
        let operation =
            probe.hello.operation(action).ok_or_else(|| Miss::Broken(format!("`{action}` is not listed.")))?;
        // The specification leaves these arguments open, so only those that are declared are sent.
        let declared = operation.args.iter().filter_map(|arg| Some((arg.name.clone(), known.get(&arg.name)?.clone())));
        Judged::Ok(Ask { args: least_arguments(operation, declared.collect())?, ..Ask::new(action) }.by(&agent))
    };
    let mut known = bmahs_protocol::fields! { "endpoint": endpoint.at("id") };
    let stop = request(endpoint::close(endpoint), &known);
    known.extend(endpoints::media(endpoint).first().map(|media| ("media".into(), (*media).into())));
    known.extend(peer.map(|peer| ("peer".into(), peer)));
    let mut ask = request(method, &known)?;
    // An argument may only be a scalar, so a device has an excuse for not declaring this one.
    ask.args.extend(known.remove_entry("peer"));
    probe.hold(probe.hello.security.confirmation(&ask.action).unwrap_or_default()).await?;

    let recorded = probe.leases.lock().stops.len();
    probe.leases.lock().stops.extend(stop.clone());
    let answer = probe.ask(ask.token(probe.token().as_deref())).await;
    if answer.message.is_ok() {
        probe.leases.lock().stops.truncate(recorded);
    }
    let Ok(result) = answer.result() else { return Ok((answer, Ask::default())) };
    // The result may name the session, under the name that stopping it takes.
    let named = result.iter().filter(|(key, _)| matches!(key.as_str(), "id" | "session" | "session_id" | "stream_id"));
    known.extend(named.map(|(key, value)| (key.clone(), value.clone())));
    known.remove("media");
    let stop = request(endpoint::close(endpoint), &known).or(stop)?;
    probe.leases.lock().stops.push(stop.clone());
    Ok((answer, stop))
}

async fn connect(probe: &Probe, session: &Session) -> Judged<Tap> {
    let stream = match probe.dialect() < Dialect::V1_1 {
        true => screen::shake(probe, session.address, probe.token().as_deref()).await.ok(),
        false => probe.dial_stream(session.address, None).await,
    };
    let tap = Tap::new(stream.ok_or_else(|| Miss::broken("The stream's address did not accept the connection."))?);
    ensure!(tap.stays_open().await, "The stream closed as soon as it was connected.");
    Ok(tap)
}

pub(super) async fn stop(probe: &Probe, stop: &Ask) -> Answer {
    let answer = probe.ask(stop.clone().token(probe.token().as_deref())).await;
    probe.leases.lock().stops.retain(|open| open != stop);
    answer
}

/// A port that is shared between sessions may accept a connection, as long as it hangs up without any payload.
async fn is_void(probe: &Probe, session: &Session) -> bool {
    let token = probe.token().filter(|_| probe.dialect() < Dialect::V1_1);
    let stream = match token {
        Some(token) => screen::shake(probe, session.address, Some(&token)).await.ok(),
        None => probe.dial_stream(session.address, None).await,
    };
    let Some(tap) = stream.map(Tap::new) else { return true };
    !(session.is_output && tap.flows(probe.plan.patience).await) && tap.closes(probe.plan.patience).await
}

impl Session {
    fn new(probe: &Probe, endpoint: &Value, opened: Answer, stop: Ask) -> Judged<Self> {
        let address = probe.stream_address(opened.granted()?, "stream")?;
        Ok(Self { opened, address, stop, is_output: is_output(endpoint) })
    }
}
