//! Matching the cancellations in sessions with their requests, of which only one at a time may have an id.
//!
//! The two travel on different connections, so a cancellation may reach rmcp first, and rmcp then ignores it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::access::Sha256Hash;

const MAX_EARLY: usize = 256;
const EARLY_LIFETIME: Duration = Duration::from_secs(30);
/// A client that uses an id again may have read the earlier reply before we have closed that request.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Tracks the open requests of one owner's sessions.
#[derive(Clone, Default)]
pub struct Cancellations(Arc<Mutex<RequestTable>>);

#[derive(Default)]
struct RequestTable {
    open: HashMap<Sha256Hash, RequestSignals>,
    /// These cancellations matched no request, and each has the time at which it came. MCP forbids using an id twice in
    /// a session, so one that only came too late does no harm.
    early: VecDeque<(Sha256Hash, Instant)>,
}

#[derive(Clone, Default)]
struct RequestSignals {
    abandoned: CancellationToken,
    closed: CancellationToken,
}

/// Stands for a request that is being answered. Dropping it cancels the request.
pub(super) struct OpenRequest {
    pub abandoned: CancellationToken,
    pub id: Arc<IdInUse>,
}

/// Keeps other requests from having an id. rmcp sends a reply to whichever request had its id last, so the handler
/// holds this too: it may outlast a client that has hung up.
pub(super) struct IdInUse {
    key: Sha256Hash,
    cancellations: Cancellations,
}

impl Cancellations {
    /// Registers a request. Returns `None` if an unfinished request of the session has that id.
    pub(super) async fn open(&self, session: &str, id: &Value) -> Option<OpenRequest> {
        let key = key(session, id);
        let earlier = self.0.lock().open.get(&key).cloned();
        if let Some(earlier) = earlier {
            timeout(CLOSE_TIMEOUT, earlier.closed.cancelled()).await.ok()?;
        }
        let mut state = self.0.lock();
        if state.open.contains_key(&key) {
            return None;
        }
        let signals = RequestSignals::default();
        let abandoned = signals.abandoned.clone();
        state.early.retain(|(_, came)| came.elapsed() < EARLY_LIFETIME);
        if let Some(index) = state.early.iter().position(|(cancelled, _)| *cancelled == key) {
            state.early.remove(index);
            abandoned.cancel();
        }
        state.open.insert(key, signals);
        Some(OpenRequest { abandoned, id: Arc::new(IdInUse { key, cancellations: self.clone() }) })
    }

    pub(super) fn cancel(&self, session: &str, id: &Value) {
        let key = key(session, id);
        let mut state = self.0.lock();
        if let Some(request) = state.open.get(&key) {
            request.abandoned.cancel();
        } else {
            state.early.truncate(MAX_EARLY - 1);
            state.early.push_front((key, Instant::now()));
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.abandoned.cancel();
    }
}

impl Drop for IdInUse {
    fn drop(&mut self) {
        if let Some(request) = self.cancellations.0.lock().open.remove(&self.key) {
            request.closed.cancel();
        }
    }
}

/// Returns the key of a request, which is a hash because an id may be of any length.
fn key(session: &str, id: &Value) -> Sha256Hash {
    Sha256Hash::of(format!("{session} {id}"))
}
