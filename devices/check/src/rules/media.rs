//! Media sessions. What an output sends is thrown away, and nothing is ever sent to an input.

use std::{net::SocketAddr, time::Duration};

use bmahs_protocol::{Dialect, Fields, common::WHO, fields};
use futures_util::future::{join_all, select_all};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::{
    endpoints::{self, has_endpoints},
    join,
    methods::minimal_arguments,
    privacy, screen, status,
};
use crate::{
    endpoint::{close_method, is_output, open_method},
    exchange::{Exchange, RawRequest},
    json::{
        JsonType::{Object, Text},
        ReadFields,
    },
    monitor::StreamMonitor,
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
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

/// An address that nobody connects to has to be void after 10 seconds. The check allows two more.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(12);
const MAX_SESSIONS: u64 = 8;

pub struct UnusedSession {
    session: MediaSession,
    since: Instant,
}

struct MediaSession {
    opening: Exchange,
    address: SocketAddr,
    stop: RawRequest,
    is_output: bool,
}

/// The exchange that asked for a session, and the request that would stop that session.
pub(super) struct SessionRequest {
    pub opening: Exchange,
    pub stop: RawRequest,
}

pub async fn examine(probe: &Probe) {
    if screen::has_screen(probe).is_err() && probe.endpoints().is_empty() {
        probe.skip(&[privacy::STREAM_ADDRESSES], NotPassed::not_applicable("It has no streams."));
    }
    if !probe.endpoints().iter().any(|endpoint| join::is_offered(probe, endpoint)) {
        probe.skip(join::POINTS, NotPassed::not_applicable("It has no input with `stream.join`."));
    }
    if let Err(why) = has_endpoints(probe) {
        return probe.skip(POINTS, why);
    }
    let mut session_points = [POINTS, &[privacy::STREAM_ADDRESSES]].concat();
    session_points.retain(|point| *point != VOID_IF_UNUSED);
    if !probe.hello.is_exclusive() {
        session_points.retain(|point| *point != RELEASE);
        probe.skip(&[RELEASE], NotPassed::not_applicable("The device is last-wins."));
    }
    for endpoint in probe.endpoints() {
        let format = examine_session(probe, endpoint).await;
        probe.stop_streams().await;
        if let Err(why) = &format {
            probe.skip(&session_points, why.clone());
        } else {
            probe.skip_on_error(&[VOID_AFTER_STOP], examine_stopped_address(probe, endpoint).await);
            probe.skip_on_error(&[SESSION_LIMIT], examine_session_limit(probe, endpoint).await);
            probe.stop_streams().await;
        }
        if join::is_offered(probe, endpoint) {
            if let Some(format) = probe.require(join::POINTS, format) {
                probe.skip_on_error(join::POINTS, join::examine(probe, endpoint, &format).await);
            }
            probe.stop_streams().await;
        }
    }
    probe.release_all().await;
}

/// Opens a session that nobody will connect to.
pub async fn open_unused(probe: &Probe) -> Option<UnusedSession> {
    let opening = async {
        has_endpoints(probe)?;
        if probe.dialect() < Dialect::V1_2 {
            return Err(NotPassed::not_applicable("Only 1.2 has this timeout."));
        }
        probe.may_wait()?;
        // The lease ends meanwhile, which must not be what voids it.
        let endpoint = probe.endpoints().iter().find(|endpoint| endpoint.at("close_on_release") != true);
        let endpoint = endpoint.ok_or_else(|| NotPassed::untested("Every endpoint closes with the lease."))?;
        open(probe, endpoint).await
    };
    let session = probe.require(&[VOID_IF_UNUSED], opening.await)?;
    (probe.plan.tell_user)("Waiting for an unused stream to time out...");
    Some(UnusedSession { session, since: Instant::now() })
}

pub async fn expect_void(probe: &Probe, unused: UnusedSession) {
    let UnusedSession { session, since } = unused;
    sleep_until(since + UNUSED_TIMEOUT).await;
    let is_void = is_void(probe, &session).await;
    probe.judge(VOID_IF_UNUSED, &session.opening.transcript, || {
        ensure!(is_void, "The address still served after {} s.", UNUSED_TIMEOUT.as_secs());
        Ok(())
    });
    if probe.ensure_held(Duration::ZERO).await.is_ok() {
        probe.stop_streams().await;
    }
    probe.release_all().await;
}

/// Opens a session on the first endpoint, and connects to it.
pub(super) async fn open_first_endpoint(probe: &Probe) -> CheckResult<StreamMonitor> {
    has_endpoints(probe)?;
    let session = open(probe, &probe.endpoints()[0]).await?;
    connect(probe, &session).await
}

/// Follows one session from its opening to its end, and returns the format that it had.
async fn examine_session(probe: &Probe, endpoint: &Value) -> CheckResult<Value> {
    let id = endpoint.text("id");
    let session = open(probe, endpoint).await?;
    let transcript = &session.opening.transcript;
    let connected = connect(probe, &session).await;
    let has_data = match &connected {
        Ok(monitor) if session.is_output => monitor.has_data_within(probe.plan.timeout).await,
        _ => true,
    };
    probe.judge(CONNECTS, transcript, || {
        connected.as_ref()?;
        if has_data {
            return Ok(());
        }
        match endpoint.text("kind") {
            "audio" | "video" => Err(NotPassed::Fault(format!("Nothing came from `{id}` after connecting."))),
            _ => Err(NotPassed::Untested(format!("`{id}` had nothing to send."))),
        }
    });
    let monitor = connected?;

    examine_listing(probe, id).await;
    // This also closes the control connection.
    status::expect_holder(probe, Some(&probe.agent)).await;
    privacy::pass_unless_leaked(probe, privacy::STREAM_ADDRESSES);
    let expect_open = async |cause: &str| -> CheckResult {
        ensure!(monitor.stays_open().await, "The session of `{id}` closed after {cause}.");
        Ok(())
    };
    let survived = expect_open("the control connection closed").await;
    probe.judge(OUTLIVES_CONTROL, transcript, || survived.clone());
    survived?;
    if let Some(control) = probe.require(&[OUTLIVES_CONTROL], probe.plain_control()) {
        let done = if probe.hello.is_exclusive() {
            probe.send_as_holder(control).await
        } else {
            // On a last-wins device this changes the holder too.
            probe.send(control.by(&probe.rival)).await
        };
        let survived = expect_open("another control").await;
        probe.judge(OUTLIVES_CONTROL, &done.transcript, || done.result_or_skip().and(survived.clone()));
        survived?;
    }

    stop(probe, &session.stop).await;
    screen::expect_end(probe, STOPS, &monitor, &format!("`{}`", session.stop.action)).await;
    drop(monitor);
    if probe.hello.is_exclusive() {
        probe.skip_on_error(&[RELEASE], examine_release(probe, endpoint).await);
    }
    Ok(session.opening.result_or_skip()?.at("format").clone())
}

/// Judges how `who` lists the open session of the endpoint `id`.
async fn examine_listing(probe: &Probe, id: &str) {
    let who = probe.query(WHO).await;
    probe.judge(LISTS_SESSIONS, &who.transcript, || {
        let listed = who.result_or_skip()?.list("streams").iter().find(|stream| stream.text("endpoint") == id);
        let listed = listed.ok_or_else(|| NotPassed::Fault(format!("`who` lists no session of `{id}`.")))?;
        let opener = if probe.dialect() < Dialect::V1_1 { "holder" } else { "agent" };
        ensure!(listed.has("id") && listed.has("since"), "A session in `who` lacks `id` or `since`.");
        listed.expect("a session in `who`", &[(opener, Text)])
    });
}

async fn examine_release(probe: &Probe, endpoint: &Value) -> CheckResult {
    let session = open(probe, endpoint).await?;
    let monitor = connect(probe, &session).await?;
    probe.release_all().await;
    if endpoint.at("close_on_release") == true {
        screen::expect_end(probe, RELEASE, &monitor, "`release`").await;
    } else {
        let is_open = monitor.stays_open().await;
        probe.judge(RELEASE, &session.opening.transcript, || {
            ensure!(is_open, "The session of `{}` closed on `release`.", endpoint.text("id"));
            Ok(())
        });
    }
    probe.ensure_held(Duration::ZERO).await
}

async fn examine_stopped_address(probe: &Probe, endpoint: &Value) -> CheckResult {
    let session = open(probe, endpoint).await?;
    let stopped = stop(probe, &session.stop).await;
    stopped.result_or_skip()?;
    let is_void = is_void(probe, &session).await;
    probe.judge(VOID_AFTER_STOP, &session.opening.transcript_with(&stopped), || {
        ensure!(is_void, "The address still served after {}.", stopped.name());
        Ok(())
    });
    Ok(())
}

/// Opens as many sessions as the endpoint allows, and then one more.
async fn examine_session_limit(probe: &Probe, endpoint: &Value) -> CheckResult {
    let id = endpoint.text("id");
    let limit = endpoint.at("max_sessions").as_u64().unwrap_or(1);
    if !(1..=MAX_SESSIONS).contains(&limit) {
        return Err(NotPassed::Untested(format!("`{id}` allows {limit} sessions; at most {MAX_SESSIONS} are tried.")));
    }
    let mut monitors = Vec::new();
    for number in 0..limit {
        let request = request_session(probe, endpoint, open_method(endpoint), None, number).await?;
        if request.opening.is_refused_as(&["busy"]) {
            let fault = format!("`{id}` was busy with {number} of {limit} sessions.");
            probe.fault(SESSION_LIMIT, &request.opening.transcript, fault);
            return Ok(());
        }
        let session = MediaSession::new(probe, endpoint, request)?;
        monitors.push(connect(probe, &session).await?);
    }
    let before = count_open(&monitors).await;
    let request = request_session(probe, endpoint, open_method(endpoint), None, limit).await?;
    let extra = request.opening.clone();
    let newcomer = match MediaSession::new(probe, endpoint, request) {
        Ok(session) => connect(probe, &session).await.ok(),
        Err(_) => None,
    };
    if newcomer.is_some() {
        // One of the old sessions should close now.
        select_all(monitors.iter().map(|monitor| Box::pin(monitor.closes_within(probe.plan.timeout)))).await;
    }
    let after = count_open(&monitors).await;
    probe.judge(SESSION_LIMIT, &extra.transcript, || {
        ensure!(before == limit, "Only {before} of {limit} sessions of `{id}` stayed open.");
        // Before 1.2, a device may refuse without having declared that it does.
        let may_refuse = probe.dialect() < Dialect::V1_2;
        if endpoint.at("preempt") == false || (may_refuse && extra.code().is_some()) {
            extra.expect_refusal(&format!("A session beyond the {limit} of `{id}`"), &["busy"])?;
            ensure!(after == limit, "A session of `{id}` was closed for one that was refused.");
        } else {
            extra.result()?;
            ensure!(
                after == limit - 1,
                "With one more session of `{id}`, {after} of the {limit} old ones stayed open."
            );
        }
        Ok(())
    });
    Ok(())
}

async fn count_open(monitors: &[StreamMonitor]) -> u64 {
    let are_open = join_all(monitors.iter().map(StreamMonitor::stays_open)).await;
    are_open.into_iter().filter(|is_open| *is_open).count() as u64
}

/// Opens a session as the main agent, and judges the reply.
async fn open(probe: &Probe, endpoint: &Value) -> CheckResult<MediaSession> {
    let request = request_session(probe, endpoint, open_method(endpoint), None, 0).await?;
    let opening = &request.opening;
    // A device may have good reasons for these refusals, so they are no fault.
    if opening.is_refused_as(&["busy", "denied", "offline", "bad-arg"]) {
        opening.result_or_skip()?;
    }
    probe.judge(OPENS, &opening.transcript, || {
        let result = opening.result()?;
        result.expect(&opening.name(), &[("stream", Text), ("format", Object)])?;
        endpoints::expect_format(endpoint, result.at("format"))?;
        probe.stream_address(result, "stream").map(drop)
    });
    MediaSession::new(probe, endpoint, request)
}

/// Asks for a session on `endpoint` with `method`. `number` counts the check's sessions that are open there already.
///
/// The request that stops the session is kept for the clean-up from before the session can exist.
pub(super) async fn request_session(
    probe: &Probe,
    endpoint: &Value,
    method: &str,
    peer: Option<Value>,
    number: u64,
) -> CheckResult<SessionRequest> {
    if !probe.plan.may_stream {
        return Err(NotPassed::untested("Needs --allow-streams."));
    }
    // A device may let one agent replace its own session, but an exclusive one serves no other agent.
    let is_holder = number == 0 || probe.hello.is_exclusive();
    let agent = if is_holder { probe.agent.clone() } else { format!("{}{number}", probe.rival) };
    let mut stop_values = fields! { "endpoint": endpoint.at("id") };
    let early_stop = stream_request(probe, &agent, close_method(endpoint), &stop_values);

    let mut open_values = stop_values.clone();
    if let Some(media) = endpoints::media_types(endpoint).first() {
        open_values.insert("media".into(), (*media).into());
    }
    if let Some(peer) = &peer {
        open_values.insert("peer".into(), peer.clone());
    }
    let mut request = stream_request(probe, &agent, method, &open_values)?;
    // An argument may only be a scalar, so a device has an excuse for not declaring this one.
    if let Some(peer) = peer {
        request = request.with_arg("peer", peer);
    }
    probe.ensure_held(probe.hello.security.confirmation(method).unwrap_or_default()).await?;

    let earlier_stops = probe.leases.lock().stop_requests.len();
    if let Ok(stop) = &early_stop {
        probe.leases.lock().stop_requests.push(stop.clone());
    }
    let opening = probe.send_with_token(request).await;
    if opening.reply.is_ok() {
        probe.leases.lock().stop_requests.truncate(earlier_stops);
    }
    let Ok(result) = opening.result() else { return Ok(SessionRequest { opening, stop: RawRequest::default() }) };
    // The result may name the session, under the name that stopping it takes.
    for key in ["id", "session", "session_id", "stream_id"] {
        if let Some(value) = result.get(key) {
            stop_values.insert(key.into(), value.clone());
        }
    }
    let stop = stream_request(probe, &agent, close_method(endpoint), &stop_values).or(early_stop)?;
    probe.leases.lock().stop_requests.push(stop.clone());
    Ok(SessionRequest { opening, stop })
}

/// Makes a request for a stream's method.
///
/// The specification leaves the arguments of these methods open, so only the `values` that are declared are sent.
fn stream_request(probe: &Probe, agent: &str, action: &str, values: &Fields) -> CheckResult<RawRequest> {
    let operation =
        probe.hello.operation(action).ok_or_else(|| NotPassed::Fault(format!("`{action}` is not listed.")))?;
    let mut declared = Fields::new();
    for arg in &operation.args {
        if let Some(value) = values.get(&arg.name) {
            declared.insert(arg.name.clone(), value.clone());
        }
    }
    let args = minimal_arguments(operation, declared)?;
    Ok(RawRequest { args, ..RawRequest::new(action).by(agent) })
}

async fn connect(probe: &Probe, session: &MediaSession) -> CheckResult<StreamMonitor> {
    let stream = if probe.dialect() < Dialect::V1_1 {
        screen::handshake(probe, session.address).await.ok()
    } else {
        probe.dial_stream(session.address, None).await
    };
    let monitor = StreamMonitor::new(
        stream.ok_or_else(|| NotPassed::fault("The stream's address did not accept the connection."))?,
    );
    ensure!(monitor.stays_open().await, "The stream closed as soon as it was connected.");
    Ok(monitor)
}

pub(super) async fn stop(probe: &Probe, stop: &RawRequest) -> Exchange {
    let exchange = probe.send_with_token(stop.clone()).await;
    probe.leases.lock().stop_requests.retain(|open| open != stop);
    exchange
}

/// Returns true if the session's address no longer serves.
///
/// A port that is shared between sessions may accept a connection, as long as it hangs up without any payload.
async fn is_void(probe: &Probe, session: &MediaSession) -> bool {
    let stream = if probe.dialect() < Dialect::V1_1 && probe.token().is_some() {
        screen::handshake(probe, session.address).await.ok()
    } else {
        probe.dial_stream(session.address, None).await
    };
    let Some(stream) = stream else { return true };
    let monitor = StreamMonitor::new(stream);
    if session.is_output && monitor.has_data_within(probe.plan.timeout).await {
        return false;
    }
    monitor.closes_within(probe.plan.timeout).await
}

impl MediaSession {
    fn new(probe: &Probe, endpoint: &Value, request: SessionRequest) -> CheckResult<Self> {
        let SessionRequest { opening, stop } = request;
        let address = probe.stream_address(opening.result_or_skip()?, "stream")?;
        Ok(Self { opening, address, stop, is_output: is_output(endpoint) })
    }
}
