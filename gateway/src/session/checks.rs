//! Deciding whether a call may be sent: by policy, the pause, revocation and cancellation.
//!
//! A call may wait minutes for a person, a lease, a connection or its turn. So everything that let it begin is decided
//! again just before each write. That is the last check.

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, GatewayReason, Hello, common};
use bmahs_source::Plan;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Intent, Session, approval_needed_meanwhile,
    call::{BoundCall, operation_of},
};
use crate::{config::ConflictPolicy, directory::DeviceHandle, failures, pause};

/// Policy.
impl Session {
    /// Applies the part of policy that needs no hello.
    pub(crate) fn check_permitted(&self, id: &str, action: &str) -> Result<(), Failure> {
        if self.policy.permits(id, action) { Ok(()) } else { Err(failures::forbidden(action)) }
    }

    /// Applies policy to an operation of the device that gave `hello`.
    pub(super) fn check_operation(
        &self,
        device: &DeviceHandle,
        hello: &Hello,
        action: &str,
        is_read: bool,
        intent: Intent,
    ) -> Result<(), Failure> {
        let is_release = action == common::RELEASE;
        if !is_release && hello.security.denies(action) {
            return Err(Failure::new(Code::Denied, format!("The device's own security boundary denies `{action}`.")));
        }
        if !is_release && !self.policy.offers(hello, action) {
            return Err(failures::forbidden(action));
        }
        if !intent.allows_controls() && !is_read {
            let message = format!("`{action}` may change the device, so it is no read. Use bmahs_call.");
            return Err(Failure::bad_arg(message));
        }
        let isolates_twins = self.config().id_conflict_policy == ConflictPolicy::Isolate;
        if isolates_twins && !is_read && !is_release && device.entry(|entry| entry.has_twin())? {
            let message = "Two devices claim this id. Neither is controlled until one is renamed.";
            return Err(Failure::gateway(GatewayReason::Conflict, message));
        }
        Ok(())
    }

    /// Applies the policy of whatever else the call would reach.
    pub(super) fn check_plan(&self, plan: &Plan, action: &str, is_read: bool) -> Result<(), Failure> {
        if let Some((id, equivalent)) = &plan.equivalent_to {
            self.check_equivalent(id, equivalent, plan, is_read)?;
        }
        if let Some(subject) = &plan.subject {
            self.check_subject(subject, action)?;
        }
        Ok(())
    }

    /// Returns true if the operator wants a person to approve this call, on its device or on the subject of its plan.
    pub(super) fn needs_approval(&self, bound: &BoundCall) -> bool {
        if !self.policy.may_ask() {
            return false;
        }
        let action = bound.call.action();
        let latest_hello = latest_hello(&bound.device);
        self.policy.needs_approval(&bound.device.id, action)
            || latest_hello.is_some_and(|hello| self.policy.needs_approval_as_read(&hello, action))
            || bound.plan.subject.as_ref().is_some_and(|subject| self.subject_needs_approval(subject, action))
    }

    /// Returns true if the device's latest hello and the operator's settings make `action` a read.
    pub(crate) fn is_read(&self, device: &DeviceHandle, action: &str) -> bool {
        let Some(hello) = latest_hello(device) else { return false };
        operation_of(&hello, action).is_some_and(|operation| self.policy.is_read_only(&device.id, &operation))
    }

    /// Returns true if `action` is a control by the device's latest hello. A call may be waiting for the next hello.
    pub(super) fn is_known_control(&self, device: &DeviceHandle, action: &str) -> bool {
        latest_hello(device).is_some() && action != common::RELEASE && !self.is_read(device, action)
    }

    /// Fails if agents are paused, or have been since a control was `asked` for.
    pub(crate) fn check_pause(&self, asked: Instant) -> Result<(), Failure> {
        if self.options.is_operator { Ok(()) } else { self.gateway.pause.check(asked) }
    }
}

/// The last check.
impl Session {
    /// Returns a context in which nothing is written unless the call could also begin at that moment.
    pub(super) fn with_last_check(&self, bound: &Arc<BoundCall>, context: Context) -> Context {
        let bound = bound.clone();
        let asked = context.asked;
        self.with_check(context, move |session| session.last_check(&bound, asked))
    }

    /// Returns a context in which nothing is written once the owner's token has been revoked or the call cancelled.
    pub(crate) fn with_owner_check(&self, context: Context) -> Context {
        self.with_check(context, |_| Ok(()))
    }

    /// Returns a context in which nothing is written once the owner's token has been revoked, `check` fails or the
    /// call has been cancelled.
    pub(crate) fn with_check(
        &self,
        mut context: Context,
        check: impl Fn(&Self) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Context {
        // A device in this process may keep a context after its call, and must not keep the session with it.
        let session = self.this.clone();
        let cancel = context.cancel.clone();
        context.last_check = context.last_check.and(move || {
            let session = session.upgrade().ok_or_else(failures::cancelled)?;
            session.options.credential.check()?;
            check(&session)?;
            if cancel.is_cancelled() { Err(failures::cancelled()) } else { Ok(()) }
        });
        context
    }

    /// Replaces a cancellation with the revocation that caused it, if one did. Calling again would then be of no use.
    pub(super) fn blame_revocation(&self, failure: Failure) -> Failure {
        if is_cancellation(&failure)
            && let Err(revoked) = self.options.credential.check()
        {
            return revoked;
        }
        failure
    }

    fn last_check(&self, bound: &BoundCall, asked: Instant) -> Result<(), Failure> {
        let device = &bound.device;
        let action = bound.call.action();
        // The link has dialled by now, so this is the hello of the connection that will carry the call.
        let (hello, replaced_at) = device.entry(|entry| (entry.hello.clone(), entry.replaced_at))?;
        if replaced_at.is_some_and(|replaced_at| replaced_at > asked) {
            return Err(device_changed("Another device may have its id now. Look at it before you call again."));
        }
        let hello = hello.unwrap_or_else(|| bound.hello.clone());
        let Some(operation) = operation_of(&hello, action) else {
            return Err(device_changed(&format!("It no longer has `{action}`.")));
        };
        let is_read = self.policy.is_read_only(&device.id, &operation);
        self.check_operation(device, &hello, action, is_read, bound.intent)?;
        self.check_plan(&bound.plan, action, is_read)?;
        if !bound.is_approved && self.needs_approval(bound) {
            return Err(approval_needed_meanwhile());
        }
        if !is_read {
            self.check_pause(asked)?;
        }

        if Arc::ptr_eq(&hello, &bound.hello) || action == common::OCCUPY {
            return Ok(());
        }
        if let Err(misfit) = operation.bind(bound.call.args()) {
            return Err(device_changed(&misfit.message));
        }
        // The call's time limit and lease were chosen by the earlier hello, and would not cover a longer wait.
        if hello.security.confirmation(action) > bound.hello.security.confirmation(action) {
            return Err(device_changed("It now waits for a person to confirm this.").retryable(true));
        }
        Ok(())
    }
}

/// Cancels a control when agents come to be paused. The control may be waiting for a person, a lease or its turn, or
/// have many steps to go. This only ends the wait: the last check is what holds the control back.
pub(super) struct PauseWatch<'a> {
    session: &'a Session,
    asked: Instant,
    cancel: CancellationToken,
    /// This is unset until the call is bound, since only its hello tells a control from a read.
    is_pausable: OnceLock<bool>,
}

impl<'a> PauseWatch<'a> {
    pub fn new(session: &'a Session, context: &Context) -> Self {
        Self { session, asked: context.asked, cancel: context.cancel.child_token(), is_pausable: OnceLock::new() }
    }

    /// Returns a copy of `context` that a pause cancels too.
    pub fn context(&self, context: &Context) -> Context {
        Context { cancel: self.cancel.clone(), ..context.clone() }
    }

    /// Settles whether a pause stops this call. Fails if it does, and one has been seen already.
    pub fn set_pausable(&self, is_pausable: bool) -> Result<(), Failure> {
        let _ = self.is_pausable.set(is_pausable);
        if !is_pausable || self.session.options.is_operator {
            return Ok(());
        }
        // Looking at the files costs several system calls, and the last check looks anyway.
        self.session.gateway.pause.check_as_last_seen(self.asked)
    }

    /// Runs `work` to its end. Until [`set_pausable`](Self::set_pausable) has been called, `seems_pausable` decides.
    pub async fn run<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
        seems_pausable: impl Fn() -> bool,
    ) -> Result<T, Failure> {
        let refusal = tokio::select! {
            biased;
            outcome = &mut work => return outcome,
            refusal = self.until_paused(seems_pausable) => refusal,
        };
        self.cancel.cancel();
        // The work is not dropped, because only it can say whether something was sent.
        match work.await {
            Err(failure) if is_cancellation(&failure) => Err(refusal),
            outcome => outcome,
        }
    }

    /// Returns the refusal once a pause stops the call. It never finishes for a call that none can stop.
    async fn until_paused(&self, seems_pausable: impl Fn() -> bool) -> Failure {
        while self.is_pausable.get() != Some(&false) && !self.cancel.is_cancelled() {
            sleep(pause::POLL).await;
            let is_pausable = self.is_pausable.get().copied().unwrap_or_else(&seems_pausable);
            if is_pausable && let Err(refusal) = self.session.check_pause(self.asked) {
                return refusal;
            }
        }
        std::future::pending().await
    }
}

/// Returns the hello that the device gave last, unless it has left or has given none.
fn latest_hello(device: &DeviceHandle) -> Option<Arc<Hello>> {
    device.entry(|entry| entry.hello.clone()).ok()?
}

fn is_cancellation(failure: &Failure) -> bool {
    failure.gateway_reason() == Some(GatewayReason::Cancelled)
}

fn device_changed(how: &str) -> Failure {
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
        owner::Owner,
        session::{CallArgs, CallTarget, Intent, SessionOptions},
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
        let session = Owner::new(&gateway, "ann", SessionOptions::default()).session;
        let context = session.context(Progress::default());
        let args = Fields::new();
        let opening = session.call(CallTarget::Named("curtain"), "open", CallArgs::Json(&args), Intent::Any, &context);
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
