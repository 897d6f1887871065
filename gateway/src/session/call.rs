//! The call path: resolve, policy, bind, approve, lease, last check, send, audit, hide secrets.

use std::{borrow::Cow, sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{
    Call, Code, Failure, Fields, GatewayReason, Hello, Operation, Outcome, Repair, common,
    secrets::{HIDDEN, Secrets, is_secret},
};
use bmahs_source::{ContextExt, Plan};
use serde_json::Value;

use super::{Report, Session, screen};
use crate::{
    audit,
    config::ConflictPolicy,
    directory::{DeviceHandle, QUICK_TIMEOUT, Recorder},
    failures, names, text,
};

/// The device that a call is for.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// An id, a name or an alias, as the caller gave it.
    Named(&'a str),
    /// A device that was resolved earlier, for a caller whose calls must all reach the same one.
    Resolved(&'a DeviceHandle),
}

#[derive(Clone, Copy)]
pub enum Args<'a> {
    Json(&'a Fields),
    /// As a device tool's schema names them.
    Tool(&'a Fields),
    /// From the command line, to be given their declared types.
    Text(&'a [(String, String)]),
}

/// What the caller has agreed to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Any,
    OnlyRead,
}

/// A call that policy has admitted, with arguments that fit `hello`.
#[derive(Clone)]
pub(super) struct Request {
    pub peer: DeviceHandle,
    pub hello: Arc<Hello>,
    pub call: Call,
    pub intent: Intent,
    pub is_read: bool,
    /// What a device in this process says that the call would do.
    pub plan: Plan,
    /// This is true once a person has approved it.
    pub is_approved: bool,
}

impl Session {
    /// Takes a call along the whole path. Every call ends in a report and in the audit trail, whatever refuses it.
    pub async fn call(
        &self,
        target: Target<'_>,
        action: &str,
        args: Args<'_>,
        intent: Intent,
        context: &Context,
    ) -> Report {
        // Resolve.
        let peer = match target {
            Target::Resolved(peer) => Cow::Borrowed(peer),
            Target::Named(wanted) => match self.resolve(wanted, context).await {
                Ok(peer) => Cow::Owned(peer),
                Err(failure) => return self.record_refusal(wanted, action, args, failure),
            },
        };

        // Policy, bind, approve, lease, last check, send, and audit.
        let mut repairs = Vec::new();
        let outcome = self.perform(&peer, action, args, intent, &mut repairs, context).await;

        // Hide secrets.
        self.report(&peer, action, outcome, repairs)
    }

    /// Records and reports a call that was refused before it entered the path, or because it selected no device.
    pub fn record_refusal(&self, wanted: &str, action: &str, args: Args<'_>, failure: Failure) -> Report {
        let outcome = Err(self.with_cause(failure));
        if let Some(audit) = &self.gateway.directory.audit {
            let args = args.to_fields();
            let call = audit::Call { owner: &self.owner, device: wanted, action, args, secrets: Secrets::default() };
            audit.record(call, &outcome, Duration::ZERO);
        }
        Report::new(action, outcome)
    }

    /// The one way in which a device's words become a report.
    pub fn report(&self, peer: &DeviceHandle, action: &str, mut outcome: Outcome, mut repairs: Vec<Repair>) -> Report {
        let mut secrets = peer.secrets();
        match &mut outcome {
            Ok(result) => secrets.hide(result),
            Err(failure) => {
                secrets.hide(&mut failure.extra);
                secrets.hide_in_text(&mut failure.message);
                if let Code::Other(code) = &mut failure.code {
                    let mut name = code.to_string();
                    secrets.hide_in_text(&mut name);
                    *code = name.into();
                }
            }
        }
        for repair in repairs.iter_mut().filter(|repair| is_secret(&repair.arg, &repair.to)) {
            (repair.from, repair.to) = (HIDDEN.into(), HIDDEN.into());
        }
        Report { action: action.to_owned(), device: Some(peer.id.clone()), outcome, repairs }
    }

    /// Takes a call from policy to audit. The outcome still holds the device's secrets.
    pub(super) async fn perform(
        &self,
        peer: &DeviceHandle,
        action: &str,
        args: Args<'_>,
        intent: Intent,
        repairs: &mut Vec<Repair>,
        context: &Context,
    ) -> Outcome {
        let _running = self.calls.token();
        let mut recorder = Recorder::new(peer, &context.owner, action, args.to_fields());
        let steps = async {
            // Policy, and bind.
            let waiting = Context { cancel: context.cancel.child_token(), ..context.clone() };
            let mut context = waiting.clone();
            let request = {
                let binding = std::pin::pin!(async {
                    let mut request = self.bind(peer, action, args, intent, repairs, &context).await?;
                    request.plan = self.plan(peer, &request.call, &mut context).await?;
                    Ok(request)
                });
                self.until_paused(&waiting, || self.is_known_control(peer, action), binding).await?
            };
            recorder.subject = context.scope().subject.clone();
            self.admit_plan(&request.plan, action, request.is_read)?;

            // Giving a device back is never wrong, so nothing can hold that up.
            if action == common::RELEASE {
                commit(&context);
                return Box::pin(self.release(&self.leases.of(peer), &request.hello, &recorder)).await;
            }
            let is_control = !request.is_read;
            let rest = std::pin::pin!(self.approve_and_send(request, &recorder, context));
            if is_control { self.unless_paused(&waiting, rest).await } else { rest.await }
        };
        let outcome = steps.await.map_err(|failure| self.with_cause(failure));
        // Audit.
        recorder.finish(&outcome);
        outcome
    }

    /// Returns true if `action` is a control by the device's last hello. A call may be waiting for the next.
    fn is_known_control(&self, peer: &DeviceHandle, action: &str) -> bool {
        let is_known = peer.entry(|entry| entry.hello.is_some()).unwrap_or(false);
        is_known && action != common::RELEASE && !self.is_read(peer, action)
    }

    async fn bind(
        &self,
        peer: &DeviceHandle,
        action: &str,
        args: Args<'_>,
        intent: Intent,
        repairs: &mut Vec<Repair>,
        context: &Context,
    ) -> Result<Request, Failure> {
        if !self.policy.permits(&peer.id, action) {
            return Err(failures::forbidden(action));
        }
        let hello = self.hello_for(peer, action, context).await?;
        let operation = operation_of(&hello, action).ok_or_else(|| self.unknown_action(&hello, action))?;
        let is_read = self.policy.is_read_only(&peer.id, &operation);
        self.admit(peer, &hello, action, is_read, intent)?;

        let repairs = self.gateway.config.arg_coerce.then_some(repairs);
        let call = match args {
            Args::Json(args) => operation.bind_with(args, repairs),
            Args::Tool(args) => operation.bind_with(&names::declared_names(&operation, args), repairs),
            Args::Text(args) => operation.bind_with(&operation.typed(args), repairs),
        }?;
        call.fits(hello.dialect.envelope())?;
        Ok(Request { peer: peer.clone(), hello, call, intent, is_read, plan: Plan::default(), is_approved: false })
    }

    async fn approve_and_send(&self, mut request: Request, recorder: &Recorder<'_>, context: Context) -> Outcome {
        // Approve.
        if self.needs_approval(&request.peer, &request.plan, request.call.action()) {
            if !request.is_read {
                self.check_pause(context.asked)?;
            }
            Box::pin(self.approve_request(&request, &context)).await?;
            request.is_approved = true;
        }

        // From here on the context carries the last check, which the link makes just before each write.
        let mut request = Arc::new(request);
        let mut context = self.with_last_check(&request, context);
        let lease = self.leases.of(&request.peer);

        // A join operates its source too, and a touch must be aimed at the frame that the screen shows now.
        if request.call.action() == common::STREAM_JOIN {
            context = Box::pin(self.streams().admit_join(&request.call, context)).await?;
        }
        let mut _screen = None;
        if let Some(touch) = screen::touch(&request.hello, request.call.action()) {
            let (call, screen) = Box::pin(self.screens().aim(&lease, touch, &request.call, &context)).await?;
            request = Arc::new(Request { call, ..(*request).clone() });
            context = self.with_last_check(&request, context);
            _screen = Some(screen);
        }

        // Lease, last check, and send.
        if !request.is_read {
            commit(&context);
        }
        self.lease_and_send(&lease, &request, recorder, &context).await
    }

    /// The current hello, read again if it lacks `action`: the firmware may be newer than the connection.
    async fn hello_for(&self, peer: &DeviceHandle, action: &str, context: &Context) -> Result<Arc<Hello>, Failure> {
        if action == common::RELEASE
            && let Some(known) = peer.entry(|entry| entry.hello.clone())?
        {
            return Ok(known);
        }
        if action == common::DESCRIBE {
            // One that stays unheard is described as far as it is known.
            context.cancel.run_until_cancelled(Box::pin(self.gateway.directory.identify(&peer.id))).await;
        }
        let hello = peer.hello(&context.cancel).await?;
        if common::contains(action) || hello.operation(action).is_some() {
            return Ok(hello);
        }
        context.cancel.run_until_cancelled(Box::pin(peer.reread(QUICK_TIMEOUT))).await;
        context.cancel.run_until_cancelled(Box::pin(self.gateway.directory.identify(&peer.id))).await.transpose()?;
        peer.hello(&context.cancel).await
    }

    /// Applies policy to an operation of the device that gave `hello`.
    pub(super) fn admit(
        &self,
        peer: &DeviceHandle,
        hello: &Hello,
        action: &str,
        is_read: bool,
        intent: Intent,
    ) -> Result<(), Failure> {
        if action != common::RELEASE && hello.security.denies(action) {
            return Err(Failure::new(Code::Denied, format!("The device's own security boundary denies `{action}`.")));
        }
        if action != common::RELEASE && !self.policy.offers(hello, action) {
            return Err(failures::forbidden(action));
        }
        if intent == Intent::OnlyRead && !is_read {
            return Err(Failure::bad_arg(format!(
                "`{action}` may change the device, so it is no read. Use bmahs_call."
            )));
        }
        let isolates = self.gateway.config.id_conflict_policy == ConflictPolicy::Isolate;
        if isolates && !is_read && action != common::RELEASE && peer.entry(|entry| entry.has_twin())? {
            return Err(Failure::gateway(
                GatewayReason::Conflict,
                "Two devices claim this id. Neither is controlled until one is renamed.",
            ));
        }
        Ok(())
    }

    fn unknown_action(&self, hello: &Hello, action: &str) -> Failure {
        let offered = hello.operations.iter().map(|operation| &*operation.name);
        let offered = offered.filter(|name| self.policy.offers(hello, name)).map(|name| ([name], name));
        let message = format!(
            "The device has no action {:?}. Use a candidate only if it is what you mean.",
            text::cut(action, 80)
        );
        Failure::bad_arg(message).with("candidates", text::nearest(action, offered, 24))
    }
}

impl Args<'_> {
    /// Returns the arguments as the audit trail keeps them.
    fn to_fields(self) -> Fields {
        match self {
            Self::Json(args) | Self::Tool(args) => args.clone(),
            Self::Text(args) => args.iter().map(|(name, text)| (name.clone(), as_typed(text))).collect(),
        }
    }
}

/// Returns the operation that a caller means by `action`.
pub(super) fn operation_of<'a>(hello: &'a Hello, action: &str) -> Option<Cow<'a, Operation>> {
    match hello.operation(action) {
        _ if action == common::OCCUPY => Some(Cow::Owned(super::occupy_operation())),
        Some(operation) => Some(Cow::Borrowed(operation)),
        // Every device must have these, whether it lists them or not.
        None if common::contains(action) && action != common::REGISTER => Some(Cow::Owned(Operation::new(action, ""))),
        None => None,
    }
}

/// Tells the front end that the call can no longer be put off and repeated.
fn commit(context: &Context) {
    if let Some(approver) = context.approver() {
        approver.commit();
    }
}

/// Command-line text as JSON if it is that, so that a secret inside an object is found.
fn as_typed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
