//! One call's records in the audit trail.

use std::sync::OnceLock;

use bmahs_protocol::{Fields, Outcome};
use tokio::time::Instant;

use super::Peer;
use crate::audit::{self, CallId};

/// Records how a call ended. If its reply is slow to come, it first records that the call was sent.
pub struct Recorder<'a> {
    peer: &'a Peer,
    owner: &'a str,
    /// The id of the device that the call reaches through `peer`, under which it is then recorded.
    pub subject: Option<String>,
    action: &'a str,
    args: Fields,
    began: Instant,
    /// This is set once the call has been recorded as sent.
    id: OnceLock<CallId>,
}

impl<'a> Recorder<'a> {
    pub fn new(peer: &'a Peer, owner: &'a str, action: &'a str, args: Fields) -> Self {
        Self { peer, owner, subject: None, action, args, began: Instant::now(), id: OnceLock::new() }
    }

    pub fn finish(mut self, outcome: &Outcome) {
        if let Some(audit) = &self.peer.gateway.audit {
            let args = std::mem::take(&mut self.args);
            audit.record_end(self.call(args), self.id.get(), outcome, self.began.elapsed());
        }
    }

    /// Finishes a call that needs no record of its own, unless the trail already says that it was sent.
    pub fn finish_if_begun(self, outcome: &Outcome) {
        if self.id.get().is_some() {
            self.finish(outcome);
        }
    }

    /// Returns the id under which the call was recorded as sent, for a caller who records its end later.
    pub fn suspend(self) -> Option<CallId> {
        self.id.into_inner()
    }

    /// Makes this the recorder of a call that another has suspended.
    pub fn resume(self, id: Option<CallId>) -> Self {
        Self { id: id.map_or_else(OnceLock::new, OnceLock::from), ..self }
    }

    pub(super) fn record_sent(&self) {
        if let Some(audit) = &self.peer.gateway.audit {
            self.id.get_or_init(|| audit.record_sent(self.call(self.args.clone())));
        }
    }

    fn call(&self, args: Fields) -> audit::Call<'_> {
        let device = self.subject.as_deref().unwrap_or(&self.peer.id);
        audit::Call { owner: self.owner, device, action: self.action, args, secrets: self.peer.secrets() }
    }
}
