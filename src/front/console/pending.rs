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

use super::{Shared, people::Operator};
use crate::front::{http::Refusal, mcp::MAX_MESSAGE};

const QUICK: Duration = Duration::from_millis(200);
/// A page that has not asked for this long has been closed. Browsers slow a hidden page's timers to one a second.
const ABANDONED: Duration = Duration::from_secs(5);
/// Past this, a request keeps its connection.
const MAX_PENDING: usize = 1024;

#[derive(Default)]
pub(super) struct Pending(Mutex<HashMap<String, Deferred>>);

struct Deferred {
    /// Dropping it does to the handler what a hang-up would.
    handler: AbortOnDropHandle<Response>,
    last_asked: Instant,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Claim {
    ticket: String,
}

pub(super) async fn defer(console: Shared, _: Operator, request: Request, next: Next) -> Response {
    let is_wanted = request.headers().get("prefer").is_some_and(|preference| preference == "respond-async");
    if !is_wanted {
        return next.run(request).await;
    }
    // The body can be read only while the request is open.
    let (parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, MAX_MESSAGE).await else {
        return StatusCode::PAYLOAD_TOO_LARGE.into_response();
    };
    let mut handler = AbortOnDropHandle::new(tokio::spawn(next.run(Request::from_parts(parts, body.into()))));
    if let Ok(finished) = timeout(QUICK, &mut handler).await {
        return response_of(finished);
    }
    if console.pending.0.lock().len() >= MAX_PENDING {
        return response_of(handler.await);
    }
    let ticket = random_hex::<16>();
    console.pending.0.lock().insert(ticket.clone(), Deferred { handler, last_asked: Instant::now() });
    not_yet(&ticket)
}

/// Gives the answer that a ticket stands for, or the ticket again. It never waits.
pub(super) async fn result(console: Shared, _: Operator, Json(Claim { ticket }): Json<Claim>) -> Response {
    let Some(Deferred { handler, .. }) = console.pending.0.lock().remove(&ticket) else {
        let message = "The page was away for too long, so the outcome is not known. Read the device's state.";
        return Refusal::new(StatusCode::NOT_FOUND, "outcome-unknown", message).into_response();
    };
    if handler.is_finished() {
        return response_of(handler.await);
    }
    console.pending.0.lock().insert(ticket.clone(), Deferred { handler, last_asked: Instant::now() });
    not_yet(&ticket)
}

impl Pending {
    /// Cancels what no page is waiting for any more.
    pub fn sweep(&self) {
        self.0.lock().retain(|_, deferred| deferred.last_asked.elapsed() < ABANDONED);
    }
}

fn not_yet(ticket: &str) -> Response {
    (StatusCode::ACCEPTED, Json(fields! { "ticket": ticket })).into_response()
}

fn response_of(finished: Result<Response, JoinError>) -> Response {
    finished.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
