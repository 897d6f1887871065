//! What the page asks of one device. It all goes through an operator's session, as an agent's calls do.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use bmahs_device::{Context, Progress};
use bmahs_gateway::{
    directory::DeviceHandle,
    failures,
    session::{CallArgs, CallReport, CallTarget, Intent, Session},
    wait::{self, EventFilter},
};
use bmahs_protocol::{Code, Failure, Fields, fields};
use bmahs_source::clock::Time;
use serde::Deserialize;

use super::logins::Operator;
use crate::{access::Sha256Hash, front::stall};

const MAX_RECENT_CALLS: usize = 1024;
/// A page gets two views a second. A press that comes this long after its page's last has been held up on the way.
const MAX_VIEW_AGE: Duration = Duration::from_secs(20);
const EVENTS_TIMEOUT: Duration = Duration::from_secs(20);

/// Remembers the `once` values of the latest calls.
#[derive(Default)]
pub(super) struct RecentCalls(VecDeque<Sha256Hash>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CallRequest {
    device: String,
    action: String,
    /// The values are text as it was typed, so that a browser's idea of numbers rounds nothing.
    #[serde(default)]
    args: BTreeMap<String, String>,
    /// This random text marks a call that a person asked for. Without it, the call is the page's own read.
    once: Option<String>,
    /// This is the time of the view that the person saw, in milliseconds since 1970.
    view_time: Option<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DeviceRequest {
    pub device: String,
    cursor: Option<String>,
}

pub(super) async fn call(operator: Operator, Json(request): Json<CallRequest>) -> Response {
    let CallRequest { device, action, args, once, view_time } = request;
    if let Some(once) = &once
        && let Err(failure) = operator.recent_calls.lock().admit(once)
    {
        return respond(CallReport::new(&action, Err(failure)));
    }
    // A person does one thing at a time. A lease that outlasted it would only lock agents and other people out.
    let (session, intent) = match once {
        Some(_) => (operator.owner.session, Intent::AnyWithoutKeeping),
        None => (operator.viewer, Intent::OnlyRead),
    };
    let args = Vec::from_iter(args);
    let device = match check_in_time(view_time).and_then(|()| find_device(&session, &device)) {
        Ok(device) => device,
        Err(failure) => return respond(session.record_refusal(&device, &action, CallArgs::Text(&args), failure)),
    };
    cancel_on_hang_up(session.context(Progress::default()), |context| async move {
        respond(session.call(CallTarget::Resolved(&device), &action, CallArgs::Text(&args), intent, &context).await)
    })
    .await
}

/// Waits for a device's next events, which makes a LAN device send them.
pub(super) async fn events(operator: Operator, Json(request): Json<DeviceRequest>) -> Response {
    if let Err(failure) = find_device(&operator.viewer, &request.device) {
        return respond(CallReport::new("events", Err(failure)));
    }
    let wanted = EventFilter { devices: vec![request.device], ..EventFilter::default() };
    let context = operator.viewer.context(Progress::default());
    let page = wait::events(&operator.viewer, &wanted, request.cursor.as_deref(), EVENTS_TIMEOUT, &context).await;
    respond(CallReport::new("events", page.map(|page| fields! { "events": page.events, "cursor": page.cursor })))
}

/// Returns the device with exactly this id. A page can outlast its device, whose id may be another device's name.
pub(super) fn find_device(session: &Session, id: &str) -> Result<DeviceHandle, Failure> {
    let is_seen = session.registry().get(id).is_some_and(|entry| session.sees(entry));
    match session.gateway.directory.handle(id) {
        Some(device) if is_seen => Ok(device),
        _ => Err(failures::unreachable("the device has left")),
    }
}

/// Refuses a press that has waited out a stall of the gateway or the network. The person has long given up on it.
pub(super) fn check_in_time(view_time: Option<i64>) -> Result<(), Failure> {
    let oldest = Time::now().millis() - MAX_VIEW_AGE.as_millis() as i64;
    if view_time.is_some_and(|time| time < oldest) {
        return Err(failures::own("late", "The press reached the gateway too late, so nothing was done."));
    }
    Ok(())
}

impl RecentCalls {
    /// Remembers a call, and refuses one that has come before. A browser sends a request again by itself if its
    /// connection breaks before the reply.
    pub fn admit(&mut self, once: &str) -> Result<(), Failure> {
        let once = Sha256Hash::of(once);
        if self.0.contains(&once) {
            let message = "This request came twice, and was sent only the first time. Read the device's state.";
            return Err(Failure::new(Code::OutcomeUnknown, message));
        }
        self.0.push_front(once);
        self.0.truncate(MAX_RECENT_CALLS);
        Ok(())
    }
}

pub(super) fn respond(report: CallReport) -> Response {
    Json::<Fields>(report.into_fields()).into_response()
}

/// Runs a call, and cancels it if its page goes away first.
pub(super) async fn cancel_on_hang_up<F>(context: Context, call: impl FnOnce(Context) -> F) -> Response
where
    F: Future<Output = Response> + Send + 'static,
{
    let cancel_on_drop = context.cancel.clone().drop_guard();
    let response = run_to_completion(stall::guard(call(context))).await;
    cancel_on_drop.disarm();
    response
}

/// Runs `work` in a task, since a handler is dropped when its page is closed, and a call must never be.
pub(super) async fn run_to_completion(work: impl Future<Output = Response> + Send + 'static) -> Response {
    tokio::spawn(work).await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
