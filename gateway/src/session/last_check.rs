//! The last check. A call may wait minutes for a person, a lease, a connection or its turn, so everything that let it
//! begin is decided again just before each write.

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Failure, GatewayReason, Hello, common};
use tokio::time::Instant;

use super::{
    Session, approval,
    call::{Request, operation_of},
};
use crate::failures;

impl Session {
    /// Returns a context in which nothing is written unless `request` could also begin at that moment.
    pub(super) fn with_last_check(&self, request: &Arc<Request>, context: Context) -> Context {
        let request = request.clone();
        let asked = context.asked;
        self.guarded(context, move |session| session.check_request(&request, asked))
    }

    /// A revocation cancels its owner's calls. They are told of the revocation, since calling again is of no use.
    pub(super) fn with_cause(&self, failure: Failure) -> Failure {
        if failure.gateway_reason() == Some(GatewayReason::Cancelled)
            && let Err(revoked) = self.terms.credential.check()
        {
            return revoked;
        }
        failure
    }

    /// Returns a context in which nothing is written once the owner's token has been revoked or the call cancelled.
    pub(crate) fn with_owner_check(&self, context: Context) -> Context {
        self.guarded(context, |_| Ok(()))
    }

    /// Returns a context in which nothing is written once the owner's token has been revoked, `check` fails or the
    /// call has been cancelled.
    pub(crate) fn guarded(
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

    fn check_request(&self, request: &Request, asked: Instant) -> Result<(), Failure> {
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
        if !is_read {
            self.check_pause(asked)?;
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use bmahs_device::{Device, Host, Progress, async_trait};
    use bmahs_protocol::{Call, Code, Fields, Operation, Outcome};
    use bmahs_source::{Listing, Provider, Roster};
    use tokio::sync::Notify;

    use super::*;
    use crate::{
        config::{Config, Glob, LiveConfig, Setting},
        gateway::Gateway,
        session::{Args, Intent, SessionOptions, Target},
    };

    /// A device in this process that waits for its turn before it acts, as a Bluetooth peripheral does.
    #[derive(Clone, Default)]
    struct Curtain {
        waiting: Arc<Notify>,
        turn: Arc<Notify>,
        has_moved: Arc<AtomicBool>,
    }

    #[async_trait]
    impl Device for Curtain {
        fn hello(&self) -> Hello {
            Hello::new("curtain", "cover", "Curtain", "For a test.").operations([Operation::new("open", "Opens.")])
        }

        async fn call(&self, _: Call, context: Context) -> Outcome {
            self.waiting.notify_one();
            let turn = context.cancel.run_until_cancelled(self.turn.notified()).await;
            turn.ok_or_else(|| Failure::new(Code::Offline, "Nothing was written."))?;
            context.may_send()?;
            self.has_moved.store(true, Relaxed);
            Ok(Fields::new())
        }
    }

    impl Provider for Curtain {
        fn start(&self, roster: Arc<dyn Roster>) {
            roster.add(Host::new(self.clone()).into(), Listing::default());
        }
    }

    /// Runs `meanwhile` while the curtain waits, and returns the reason why it did not open.
    async fn refusal(meanwhile: impl FnOnce(&Gateway, &Curtain)) -> String {
        let scratch = tempfile::tempdir().unwrap();
        let curtain = Curtain::default();
        let gateway =
            Gateway::start(Config::confined(scratch.path()), LiveConfig::default(), vec![Arc::new(curtain.clone())]);
        let session = Session::new(&gateway, "ann", SessionOptions::default());
        let context = session.context(Progress::default());
        let args = Fields::new();
        let opening = session.call(Target::Named("curtain"), "open", Args::Json(&args), Intent::Any, &context);
        let interfering = async {
            curtain.waiting.notified().await;
            meanwhile(&gateway, &curtain);
        };
        let (report, ()) = tokio::join!(opening, interfering);
        assert!(!curtain.has_moved.load(Relaxed));
        report.outcome.unwrap_err().extra["reason"].as_str().unwrap().to_owned()
    }

    #[tokio::test(start_paused = true)]
    async fn promise_7_a_device_that_waits_in_this_process_heeds_a_denial() {
        let reason = refusal(|gateway, curtain| {
            gateway.apply_settings(LiveConfig {
                tool_deny: vec![Glob::from_text("open").unwrap()],
                ..LiveConfig::default()
            });
            curtain.turn.notify_one();
        });
        assert_eq!(reason.await, "policy");
    }

    #[tokio::test(start_paused = true)]
    async fn promise_7_a_pause_stops_it_at_its_turn_or_before_and_nothing_is_called_sent() {
        for gets_its_turn in [true, false] {
            let reason = refusal(|gateway, curtain| {
                gateway.pause.set().unwrap();
                if gets_its_turn {
                    curtain.turn.notify_one();
                }
            });
            assert_eq!(reason.await, "paused");
        }
    }
}
