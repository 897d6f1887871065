//! Answering slow requests later, so that they do not hold a browser's connections.
//!
//! A browser opens six connections to a server, for all of its tabs. If six calls to silent devices took them all, the
//! pause would wait in the browser. So a request that says `Prefer: respond-async` (RFC 7240) and is not answered
//! quickly gets status 202 and a ticket, with which the page then asks for the answer.

use std::{collections::HashMap, time::Duration};

use axum::{
    Json,
    extract::Request,
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
};
use bmahs_device::random_hex;
use bmahs_protocol::fields;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{
    task::JoinError,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{ConsoleState, logins::Operator};
use crate::front::{http::HttpError, mcp::MAX_MESSAGE};

/// A request that is answered within this time needs no ticket.
const DEFER_AFTER: Duration = Duration::from_millis(200);
/// A page that has not asked for this long has been closed. Browsers slow a hidden page's timers to one a second.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(5);
/// Past this, a request keeps its connection.
const MAX_DEFERRED: usize = 1024;

#[derive(Default)]
pub(super) struct DeferredRequests(Mutex<HashMap<String, DeferredRequest>>);

struct DeferredRequest {
    /// Dropping it does to the handler what a hang-up would.
    handler: AbortOnDropHandle<Response>,
    last_asked: Instant,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PollRequest {
    ticket: String,
}

pub(super) async fn defer(console: ConsoleState, _: Operator, request: Request, next: Next) -> Response {
    let prefers_async = request.headers().get("prefer").is_some_and(|preference| preference == "respond-async");
    if !prefers_async {
        return next.run(request).await;
    }
    // The body can be read only while the request is open.
    let (parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, MAX_MESSAGE).await else {
        return StatusCode::PAYLOAD_TOO_LARGE.into_response();
    };
    let mut handler = AbortOnDropHandle::new(tokio::spawn(next.run(Request::from_parts(parts, body.into()))));
    if let Ok(finished) = timeout(DEFER_AFTER, &mut handler).await {
        return response_of(finished);
    }
    if console.deferred.0.lock().len() >= MAX_DEFERRED {
        return response_of(handler.await);
    }
    let ticket = random_hex::<16>();
    console.deferred.keep(ticket, handler)
}

/// Gives the answer that a ticket stands for, or the ticket again. It never waits.
pub(super) async fn poll_result(
    console: ConsoleState,
    _: Operator,
    Json(PollRequest { ticket }): Json<PollRequest>,
) -> Response {
    let Some(DeferredRequest { handler, .. }) = console.deferred.0.lock().remove(&ticket) else {
        let message = "The page was away for too long, so the outcome is not known. Read the device's state.";
        return HttpError::new(StatusCode::NOT_FOUND, "outcome-unknown", message).into_response();
    };
    if handler.is_finished() {
        return response_of(handler.await);
    }
    console.deferred.keep(ticket, handler)
}

impl DeferredRequests {
    /// Keeps an unfinished request under its ticket, and returns the response that gives the ticket to the page.
    fn keep(&self, ticket: String, handler: AbortOnDropHandle<Response>) -> Response {
        let response = (StatusCode::ACCEPTED, Json(fields! { "ticket": ticket })).into_response();
        self.0.lock().insert(ticket, DeferredRequest { handler, last_asked: Instant::now() });
        response
    }

    /// Cancels what no page is waiting for any more.
    pub fn sweep(&self) {
        self.0.lock().retain(|_, request| request.last_asked.elapsed() < ABANDON_TIMEOUT);
    }
}

fn response_of(finished: Result<Response, JoinError>) -> Response {
    finished.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
