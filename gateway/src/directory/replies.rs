//! This takes the values out of a device's replies.

use std::sync::Arc;

use bmahs_protocol::{Call, Code, DeviceId, Failure, Fields, Hello, common};
use bmahs_source::{Actor, clock::Time};

use super::DeviceHandle;
use crate::{
    history::{Description, Entry, Kind, redact},
    values::{Cause, Control, MAX_AGE, Request, read_needs_confirmation, read_operation},
};

/// A call that was handed to its device's link.
pub struct SentCall<'a> {
    pub hello: &'a Hello,
    pub call: &'a Call,
    pub actor: &'a Arc<Actor>,
    pub is_read: bool,
    /// This is the id of another device, if the call acts on that through this one.
    pub subject: Option<&'a str>,
    pub request: Request,
}

impl DeviceHandle {
    /// Notes that a call is about to be sent, so that its reply can be ranked against others.
    pub fn begin_request(&self) -> Request {
        self.directory.values.begin_request(Time::now())
    }

    /// Learns what the end of a call tells of the device's values. Its secrets must have been hidden.
    pub fn record_reply(&self, sent: &SentCall<'_>, outcome: Result<&Fields, &Failure>) {
        let SentCall { hello, call, actor, is_read, subject, request } = *sent;
        if self.link.gone.is_cancelled() || common::contains(call.action()) {
            return;
        }
        let values = &self.directory.values;
        if !is_read && let Some(subject) = subject.and_then(|id| self.directory.handle(id)) {
            values.doubt(&subject.id);
        }
        match outcome {
            // A person at the device has let this caller know, and nobody else.
            _ if read_needs_confirmation(hello) => {}
            Ok(result) if is_full_read(hello, call) => values.record_read(hello, request, result),
            _ if is_read => {}
            Ok(result) => values.record_control(hello, request, &Control { actor, call, result }, Time::now()),
            Err(failure) if may_have_acted(failure) => values.record_unknown_outcome(hello),
            Err(_) => {}
        }
    }

    /// Puts a control on the timeline if it was, or may have been, carried out.
    pub fn record_control(&self, sent: &SentCall<'_>, outcome: Result<&Fields, &Failure>, target: &DeviceId) {
        let outcome = match outcome {
            Ok(_) => None,
            Err(failure) if failure.code == Code::OutcomeUnknown => Some(failure.code.name().into()),
            Err(failure) if may_have_acted(failure) => Some("failed".into()),
            Err(_) => return,
        };
        let arguments = redact::arguments(sent.hello, sent.call);
        let entry = Entry { outcome, ..Entry::new(sent.request.sent(), arguments, Cause::Actor(sent.actor.clone())) };
        let history = &self.directory.history.unsaved;
        history.record(target, Kind::Control, sent.call.action(), entry);
        if self.link.gone.is_cancelled() && *target == self.id {
            // The registry can no longer describe it.
            history.describe(target, || Some(Description::new(sent.hello, &self.secrets(), None)));
        }
    }
}

/// Returns true if the call asks for all of the device's values. With arguments of the caller's own, a read may be for
/// some of them, or for those of another channel.
fn is_full_read(hello: &Hello, call: &Call) -> bool {
    let Some(read) = read_operation(hello) else { return false };
    let is_default =
        |name: &str, value| read.args.iter().any(|arg| arg.name == name && arg.default.as_ref() == Some(value));
    read.name == call.action() && call.args().iter().all(|(name, value)| name == MAX_AGE || is_default(name, value))
}

/// Returns true unless the failure says that nothing was done. A maker's own code, such as `jammed`, does not say so.
fn may_have_acted(failure: &Failure) -> bool {
    failure.gateway_reason().is_none()
        && matches!(failure.code, Code::OutcomeUnknown | Code::InternalError | Code::Other(_))
}
