//! Matching the cancellations in sessions with their requests.
//!
//! The two travel on different connections, so a cancellation may reach rmcp first, and rmcp then ignores it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::access::Hash;

const MAX_EARLY: usize = 256;
const EARLY_KEPT_FOR: Duration = Duration::from_secs(30);

/// The open requests of one owner's sessions.
#[derive(Clone, Default)]
pub struct Cancellations(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    open: HashMap<Hash, CancellationToken>,
    /// Cancellations that matched no request, with when each came. MCP forbids using an id twice in a session, so
    /// one that only came too late does no harm.
    early: VecDeque<(Hash, Instant)>,
}

/// A request that is being answered. Dropping it cancels the request.
pub(super) struct OpenRequest {
    pub abandoned: CancellationToken,
    key: Hash,
    all: Cancellations,
}

impl Cancellations {
    pub(super) fn open(&self, session: &str, id: &Value) -> OpenRequest {
        let key = key(session, id);
        let abandoned = CancellationToken::new();
        let mut state = self.0.lock();
        state.early.retain(|(_, came)| came.elapsed() < EARLY_KEPT_FOR);
        if let Some(index) = state.early.iter().position(|(cancelled, _)| *cancelled == key) {
            state.early.remove(index);
            abandoned.cancel();
        }
        state.open.insert(key, abandoned.clone());
        OpenRequest { abandoned, key, all: self.clone() }
    }

    pub(super) fn cancel(&self, session: &str, id: &Value) {
        let key = key(session, id);
        let mut state = self.0.lock();
        if let Some(abandoned) = state.open.get(&key) {
            abandoned.cancel();
        } else {
            state.early.truncate(MAX_EARLY - 1);
            state.early.push_front((key, Instant::now()));
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.abandoned.cancel();
        self.all.0.lock().open.remove(&self.key);
    }
}

/// It is a hash because an id may be of any length.
fn key(session: &str, id: &Value) -> Hash {
    Hash::of(format!("{session} {id}"))
}
