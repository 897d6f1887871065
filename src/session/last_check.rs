//! The last check. A call may wait minutes for a person, a lease, a connection or its turn, so everything that let it
//! begin is decided again just before each write.

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Failure, Hello, common};

use super::{
    Session, approval,
    call::{Request, operation_of},
};
use crate::{failures, pause};

impl Session {
    /// Returns a context in which nothing is written unless `request` could also begin at that moment.
    pub(super) fn with_last_check(&self, request: &Arc<Request>, context: Context) -> Context {
        let request = request.clone();
        self.guarded(context, move |session| session.check_request(&request))
    }

    /// Returns a context in which nothing is written once the owner's token has been revoked, `check` fails or the
    /// call has been cancelled.
    pub(super) fn guarded(
        &self,
        mut context: Context,
        check: impl Fn(&Self) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Context {
        // A device in this process may keep a context after its call, and must not keep the session with it.
        let session = self.this.clone();
        let cancel = context.cancel.clone();
        context.last_check = context.last_check.and(move || {
            let session = session.upgrade().ok_or_else(failures::cancelled)?;
            session.terms.credential.check()?;
            check(&session)?;
            if cancel.is_cancelled() { Err(failures::cancelled()) } else { Ok(()) }
        });
        context
    }

    fn check_request(&self, request: &Request) -> Result<(), Failure> {
        let Request { peer, call, plan, .. } = request;
        let action = call.action();
        // The link has dialled by now, so this is the hello of the connection that will carry the call.
        let hello = peer.entry(|entry| entry.hello.clone())?.unwrap_or_else(|| request.hello.clone());
        let Some(operation) = operation_of(&hello, action) else {
            return Err(changed(&format!("It no longer has `{action}`.")));
        };
        let is_read = self.policy.is_read_only(&peer.id, &operation);
        self.admit(peer, &hello, action, is_read, request.intent)?;
        self.admit_plan(plan, action, is_read)?;
        if !request.is_approved && self.needs_approval(peer, plan, action) {
            return Err(approval::needed_meanwhile());
        }
        if !is_read && self.is_paused() {
            return Err(pause::refusal());
        }
        if !Arc::ptr_eq(&hello, &request.hello) && action != common::OCCUPY {
            operation.bind(call.args()).map_err(|misfit| changed(&misfit.message))?;
            check_confirmation(&request.hello, &hello, action)?;
        }
        Ok(())
    }
}

/// The call's time limit and lease were chosen by the earlier hello, and would not cover a longer wait for a person.
fn check_confirmation(earlier: &Hello, now: &Hello, action: &str) -> Result<(), Failure> {
    if now.security.confirmation(action) > earlier.security.confirmation(action) {
        return Err(changed("It now waits for a person to confirm this.").retryable(true));
    }
    Ok(())
}

fn changed(how: &str) -> Failure {
    Failure::bad_arg(format!("The device has changed since this call began, so nothing was sent. {how}"))
}
