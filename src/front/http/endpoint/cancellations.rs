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

use crate::access::Hash;

const MAX_EARLY: usize = 256;
const EARLY_KEPT_FOR: Duration = Duration::from_secs(30);
/// A client that uses an id again may have read the earlier reply before we have closed that request.
const CLOSING: Duration = Duration::from_millis(250);

/// The open requests of one owner's sessions.
#[derive(Clone, Default)]
pub struct Cancellations(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    open: HashMap<Hash, Tokens>,
    /// Cancellations that matched no request, with when each came. MCP forbids using an id twice in a session, so
    /// one that only came too late does no harm.
    early: VecDeque<(Hash, Instant)>,
}

#[derive(Clone, Default)]
struct Tokens {
    abandoned: CancellationToken,
    closed: CancellationToken,
}

/// A request that is being answered. Dropping it cancels the request.
pub(super) struct OpenRequest {
    pub abandoned: CancellationToken,
    pub id: Arc<IdInUse>,
}

/// Keeps other requests from having an id. rmcp sends a reply to whichever request had its id last, so the handler
/// holds this too: it may outlast a client that has hung up.
pub(super) struct IdInUse {
    key: Hash,
    all: Cancellations,
}

impl Cancellations {
    /// Returns `None` if an unfinished request of the session has that id.
    pub(super) async fn open(&self, session: &str, id: &Value) -> Option<OpenRequest> {
        let key = key(session, id);
        let earlier = self.0.lock().open.get(&key).cloned();
        if let Some(earlier) = earlier {
            timeout(CLOSING, earlier.closed.cancelled()).await.ok()?;
        }
        let mut state = self.0.lock();
        if state.open.contains_key(&key) {
            return None;
        }
        let tokens = Tokens::default();
        let abandoned = tokens.abandoned.clone();
        state.early.retain(|(_, came)| came.elapsed() < EARLY_KEPT_FOR);
        if let Some(index) = state.early.iter().position(|(cancelled, _)| *cancelled == key) {
            state.early.remove(index);
            abandoned.cancel();
        }
        state.open.insert(key, tokens);
        Some(OpenRequest { abandoned, id: Arc::new(IdInUse { key, all: self.clone() }) })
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
        if let Some(request) = self.all.0.lock().open.remove(&self.key) {
            request.closed.cancel();
        }
    }
}

/// It is a hash because an id may be of any length.
fn key(session: &str, id: &Value) -> Hash {
    Hash::of(format!("{session} {id}"))
}
