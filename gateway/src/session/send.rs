//! The steps of the call path that reach the device: lease, and send.

use std::{sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Outcome, Reply, Status, Token, common};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Intent, Session, call::BoundCall};
use crate::{
    directory::Recorder,
    failures,
    lease::{CallGuard, Lease, RefusedToken, send_with_token},
    values::contradicted_state,
};

/// A call that waits for a device that someone else holds tries again this often.
const OCCUPY_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A shorter token that a person gives may be a word, which a device that checks nothing would accept too.
const MIN_GIVEN_TOKEN: usize = 12;

/// Keeps the leases of one call from being given back while it runs.
pub(super) struct LeaseGuards {
    device: CallGuard,
    /// This is set if the call controls a second device through the first.
    subject: Option<CallGuard>,
}

/// What the lease step hands to the send step.
#[derive(Default)]
pub(super) struct Leased {
    token: Option<Token>,
    /// This is true if the call may occupy the device anew, should that refuse the token.
    may_occupy: bool,
}

impl LeaseGuards {
    pub fn new(lease: Arc<Lease>, bound: &BoundCall) -> Self {
        let device = if bound.is_read { lease.begin_read() } else { lease.begin_control() };
        Self { device, subject: None }
    }
}

impl Session {
    /// Gets the token that the call needs. For a control of an exclusive device, that may mean occupying it.
    pub(super) async fn lease(
        &self,
        guards: &mut LeaseGuards,
        bound: &BoundCall,
        context: &Context,
    ) -> Result<Leased, Failure> {
        let action = bound.call.action();
        if action == common::OCCUPY {
            return Ok(Leased::default());
        }
        if !bound.is_read
            && let Some(subject) = &bound.plan.subject
        {
            guards.subject = Box::pin(self.lease_subject(subject, bound.plan.lasts, context)).await?;
        }
        if common::is_query(action) {
            return Ok(Leased::default());
        }

        let lease = guards.device.lease();
        let is_exclusive = bound.hello.is_exclusive();
        // Occupying locks others out, so an owner who may only read does not do it even for a read.
        let only_looks = self.policy.rights.read_only || bound.intent == Intent::Look;
        let may_occupy = is_exclusive && !only_looks && (self.config().auto_occupy || lease.is_held());
        let token = if bound.is_read || !is_exclusive {
            lease.token()
        } else if may_occupy {
            self.ensure_token(&guards.device, extra_time(bound), None, context).await?
        } else {
            return Err(failures::unoccupied());
        };
        Ok(Leased { token, may_occupy })
    }

    /// Sends the call. Each write on the way makes the last check of `context`.
    pub(super) async fn send(
        &self,
        guards: &LeaseGuards,
        leased: Leased,
        bound: &BoundCall,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        let BoundCall { device, hello, call, .. } = bound;
        let guard = &guards.device;
        if call.action() == common::OCCUPY {
            return Box::pin(self.occupy(guard, bound, recorder, context)).await;
        }
        if hello.security.confirmation(call.action()).is_some() {
            context.progress.report("Waiting for a person to confirm at the device.");
        }
        let extra_time = extra_time(bound);
        let timeout = self.config().call_timeout + extra_time;
        let send_once = |token: Option<Token>| async move {
            let mut reply = if bound.is_read {
                device.call(call, token.as_ref(), timeout, context).await?
            } else {
                device.control(call, token.as_ref(), timeout, recorder, context).await?
            };
            if self.options.is_given_tokens
                && let Some(token) = &token
                && has_accepted(bound, token, &reply)
            {
                device.link.remember(token);
            }
            if let Some(issued) = reply.token.take()
                && token.as_ref() != Some(&issued)
            {
                guard.lease().adopt(issued, self.config().auto_occupy_ttl);
            }
            Ok(reply)
        };
        let occupy_anew = |refused| async move { self.ensure_token(guard, extra_time, Some(&refused), context).await };
        let (reply, _) = send_with_token(leased.token, leased.may_occupy, send_once, occupy_anew).await?;
        let result = reply.outcome?;
        match contradicted_state(call, &result) {
            Some(name) => Err(failures::contradicted(name, result)),
            None => Ok(result),
        }
    }

    /// Ends the call's use of its leases, and returns the outcome that its caller gets.
    pub(super) async fn finish_call(
        &self,
        guards: LeaseGuards,
        bound: &BoundCall,
        outcome: Outcome,
        context: &Context,
    ) -> Outcome {
        let is_control = !bound.is_read;
        let is_occupy = bound.call.action() == common::OCCUPY;
        // A release does not wait for earlier controls. One of those may occupy the device anew, but must not keep it.
        let wants_lease = is_occupy || (bound.intent != Intent::AnyWithoutKeeping && !guards.device.is_overtaken());
        let may_keep = wants_lease && !was_stopped(&outcome, context);
        if let Some(subject) = guards.subject {
            let may_keep_subject = may_keep && !subject.is_overtaken();
            Box::pin(subject.finish(may_keep_subject)).await;
        }
        if is_control {
            *self.last_control.lock() = Instant::now();
        }
        let lease = guards.device.lease().clone();
        guards.device.finish(is_control && may_keep).await;
        match outcome {
            Ok(_) if is_occupy && bound.hello.is_exclusive() && !lease.is_kept() => Err(failures::undone_occupy()),
            Ok(result) if common::is_query(bound.call.action()) => Ok(self.handle_query_result(bound, result)),
            // Repeating a read does no harm.
            Err(failure) if bound.is_read && failure.code == Code::OutcomeUnknown => Err(failure.retryable(true)),
            outcome => outcome,
        }
    }

    /// Returns a token that stays valid for `valid_for`, and is not the `refused` one. If someone else holds the
    /// device, this waits as long as the session's options say.
    pub(crate) async fn ensure_token(
        &self,
        guard: &CallGuard,
        valid_for: Duration,
        refused: Option<&RefusedToken>,
        context: &Context,
    ) -> Result<Option<Token>, Failure> {
        let ttl = self.config().auto_occupy_ttl;
        let attempt = || guard.ensure_token(ttl, valid_for, refused, context);
        Box::pin(retry_while_held(self.options.wait, context, attempt)).await
    }

    /// Learns from the result of a common method, and leaves out of it the operations that policy denies.
    fn handle_query_result(&self, bound: &BoundCall, mut result: Fields) -> Fields {
        let BoundCall { device, hello, call, .. } = bound;
        if call.action() != common::INFO {
            device.set_status(Status::read(&result));
        }
        for (key, value) in &mut result {
            let Some(items) = value.as_array_mut() else { continue };
            let lists_operations = matches!(key.as_str(), "operations" | "ops");
            if lists_operations && items.iter().any(|item| hello.operation(operation_name(item)).is_none()) {
                self.gateway.directory.update(|registry| registry.reread(&device.id));
            }
            if lists_operations || matches!(key.as_str(), "capabilities" | "caps") {
                items.retain(|item| self.policy.offers(hello, operation_name(item)));
            }
        }
        result
    }
}

/// Repeats `attempt` for up to `wait` while someone else holds the device.
pub(super) async fn retry_while_held<T, F>(
    wait: Duration,
    context: &Context,
    attempt: impl Fn() -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let deadline = Instant::now() + wait;
    loop {
        let refusal = match attempt().await {
            Err(refusal) if is_held_by_another(&refusal) => refusal,
            outcome => return outcome,
        };
        let time_left = deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Err(refusal.with("next", "Someone else holds the device. Try later, or occupy it with `wait`."));
        }
        context.progress.report("Waiting for another agent to release the device.");
        let delay = OCCUPY_RETRY_INTERVAL.min(time_left);
        if context.cancel.run_until_cancelled(sleep(delay)).await.is_none() {
            return Err(failures::cancelled());
        }
    }
}

/// Counts `unauthorized` too. A device answers that if its holder has our agent id, as another `ctl` does.
pub(super) fn is_held_by_another(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Occupied | Code::Unauthorized)
}

/// Returns true if the reply shows that the device once issued this token, which a person gave us. Only then does it
/// become a secret, since a secret is hidden in everyone's results.
fn has_accepted(bound: &BoundCall, token: &Token, reply: &Reply) -> bool {
    let needs_token = bound.hello.is_exclusive() && !bound.is_read;
    let is_replaced = reply.token.as_ref().is_some_and(|issued| issued != token);
    needs_token && reply.outcome.is_ok() && !is_replaced && token.expose().len() >= MIN_GIVEN_TOKEN
}

/// Returns how much longer than a usual call this one may take, for a person at the device or by its plan.
fn extra_time(bound: &BoundCall) -> Duration {
    let confirmation = bound.hello.security.confirmation(bound.call.action());
    confirmation.unwrap_or_default() + bound.plan.lasts
}

/// Returns true if the call was cancelled or held back. A lease that was taken only for it is then given back at once.
fn was_stopped(outcome: &Outcome, context: &Context) -> bool {
    context.cancel.is_cancelled() || outcome.as_ref().is_err_and(failures::is_withheld)
}

/// Returns the name of a listed operation, which is either an object or only a name.
fn operation_name(item: &Value) -> &str {
    item.get("name").unwrap_or(item).as_str().unwrap_or_default()
}
