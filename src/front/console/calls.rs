//! What the page asks of one device. It all goes through an operator's session, as an agent's calls do.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bmahs_device::{Context, Progress};
use bmahs_protocol::{Code, Failure, Fields, fields};
use serde::Deserialize;

use super::people::Operator;
use crate::{
    access::Hash,
    front::stall,
    session::{Args, Intent, Report, Target},
    wait::{self, Wanted},
};

const REMEMBERED: usize = 1024;
const WAIT: Duration = Duration::from_secs(20);

/// The latest calls' `once` values.
#[derive(Default)]
pub(super) struct Sent(VecDeque<Hash>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Call {
    device: String,
    action: String,
    /// As typed, so that a browser's idea of numbers rounds nothing.
    #[serde(default)]
    args: BTreeMap<String, String>,
    /// A random text that marks what a person asked for. Without it, this is the page's own read.
    once: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Of {
    pub device: String,
    cursor: Option<String>,
}

pub(super) async fn call(operator: Operator, Json(call): Json<Call>) -> Response {
    let Call { device, action, args, once } = call;
    let (session, intent) = match once {
        // A browser sends a request again by itself if its connection breaks before the reply.
        Some(once) if !operator.sent.lock().is_new(&once) => {
            let message = "This request came twice, and was sent only the first time. Read the device's state.";
            return answer(Report::new(&action, Err(Failure::new(Code::OutcomeUnknown, message))));
        }
        Some(_) => (operator.session, Intent::Any),
        None => (operator.onlooker, Intent::OnlyRead),
    };
    let args = Vec::from_iter(args);
    while_wanted(session.context(Progress::default()), |context| async move {
        answer(session.call(Target::Named(&device), &action, Args::Text(&args), intent, &context).await)
    })
    .await
}

/// The current frame as a JPEG, or a failure as JSON.
pub(super) async fn screen(Operator { session, .. }: Operator, Json(of): Json<Of>) -> Response {
    while_wanted(session.context(Progress::default()), |context| async move {
        let looking = async {
            let peer = session.resolve(&of.device, &context).await;
            session.screens().glance(&peer.map_err(|failure| Report::new("screen", Err(failure)))?, &context).await
        };
        looking.await.map_or_else(answer, |jpeg| ([(header::CONTENT_TYPE, "image/jpeg")], jpeg).into_response())
    })
    .await
}

/// Waits for a device's next events, which makes a LAN device send them.
pub(super) async fn events(Operator { onlooker, .. }: Operator, Json(Of { device, cursor }): Json<Of>) -> Response {
    let (wanted, context) =
        (Wanted { devices: vec![device], ..Wanted::default() }, onlooker.context(Progress::default()));
    let page = wait::events(&onlooker, &wanted, cursor.as_deref(), WAIT, &context).await;
    answer(Report::new("events", page.map(|page| fields! { "events": page.events, "cursor": page.cursor })))
}

impl Sent {
    fn is_new(&mut self, once: &str) -> bool {
        let once = Hash::of(once);
        let is_new = !self.0.contains(&once);
        self.0.push_front(once);
        self.0.truncate(REMEMBERED);
        is_new
    }
}

pub(super) fn answer(report: Report) -> Response {
    Json::<Fields>(report.into_fields()).into_response()
}

/// Runs a call, and cancels it if its page goes away first.
async fn while_wanted<F>(context: Context, call: impl FnOnce(Context) -> F) -> Response
where
    F: Future<Output = Response> + Send + 'static,
{
    let hang_up = context.cancel.clone().drop_guard();
    let response = seen_through(stall::guard(call(context))).await;
    hang_up.disarm();
    response
}

/// In a task, since a handler is dropped when its page is closed, and a call must never be.
pub(super) async fn seen_through(work: impl Future<Output = Response> + Send + 'static) -> Response {
    tokio::spawn(work).await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
