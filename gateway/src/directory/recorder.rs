//! A recorder writes one call's records in the audit trail.

use std::sync::{Arc, OnceLock};

use bmahs_protocol::{Fields, Outcome};
use bmahs_source::Actor;
use tokio::time::Instant;

use super::DeviceHandle;
use crate::{
    audit::{self, CallId},
    client::{CallError, Interruption},
    failures,
};

/// This records how a call ended. If its reply is slow to come, it first records that the call was sent.
pub struct Recorder<'a> {
    device: &'a DeviceHandle,
    owner: &'a str,
    actor: Option<Arc<Actor>>,
    /// If the call reaches another device through `device`, this is its id, and the call is recorded under it.
    pub subject: Option<String>,
    action: &'a str,
    args: Fields,
    began: Instant,
    /// This is set once the call has been recorded as sent.
    id: OnceLock<CallId>,
}

impl<'a> Recorder<'a> {
    pub fn new(
        device: &'a DeviceHandle,
        owner: &'a str,
        actor: Option<Arc<Actor>>,
        action: &'a str,
        args: Fields,
    ) -> Self {
        Self { device, owner, actor, subject: None, action, args, began: Instant::now(), id: OnceLock::new() }
    }

    pub fn finish(mut self, outcome: &Outcome) {
        self.record_end(outcome);
    }

    /// Finishes a call whose reply nobody waits for any longer.
    pub fn give_up(mut self) {
        self.record_end(&unanswered());
    }

    /// Finishes a call that needs no record of its own, unless the trail already says that it was sent.
    pub fn finish_if_begun(self, outcome: &Outcome) {
        if self.id.get().is_some() {
            self.finish(outcome);
        }
    }

    /// Returns the id under which the call was recorded as sent, for a caller who records its end later.
    pub fn suspend(mut self) -> Option<CallId> {
        self.id.take()
    }

    /// Makes this the recorder of a call that another has suspended.
    pub fn resume(mut self, id: Option<CallId>) -> Self {
        self.id = id.map_or_else(OnceLock::new, OnceLock::from);
        self
    }

    pub(super) fn record_sent(&self) {
        if let Some(audit) = &self.device.directory.audit {
            self.id.get_or_init(|| audit.record_sent(self.call(self.args.clone())));
        }
    }

    fn record_end(&mut self, outcome: &Outcome) {
        let id = self.id.take();
        let args = std::mem::take(&mut self.args);
        if let Some(audit) = &self.device.directory.audit {
            audit.record_end(self.call(args), id.as_ref(), outcome, self.began.elapsed());
        }
    }

    fn call(&self, args: Fields) -> audit::Call<'_> {
        let id = self.subject.as_deref().unwrap_or(&self.device.id);
        let actor = self.actor.as_deref();
        audit::Call { owner: self.owner, actor, device: id, action: self.action, args, secrets: self.device.secrets() }
    }
}

/// A renewal is dropped when its stream ends. Only a process that was killed may leave a `sent` record without an end.
impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        if self.id.get().is_some() {
            self.record_end(&unanswered());
        }
    }
}

fn unanswered() -> Outcome {
    Err(failures::from_call(CallError::Unanswered(Interruption::Timeout)))
}
