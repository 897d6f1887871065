//! The call path. To follow a call, read `Session::call_path`.

use std::{borrow::Cow, pin::pin, sync::Arc};

use bmahs_device::Context;
use bmahs_protocol::{Call, DeviceId, Failure, Fields, Hello, Operation, Outcome, Repair, common};
use bmahs_source::{Access, Actor, ContextExt, Plan};
use serde_json::Value;

use super::{CallReport, Session, checks::PauseWatch, hooks::ScreenLock, occupy_operation, send::LeaseGuards};
use crate::{
    directory::{DeviceHandle, QUICK_TIMEOUT, Recorder, SentCall},
    failures,
    lease::Lease,
    names, text,
    values::Request,
};

/// The refusal of an unknown action suggests this many others at most.
const MAX_CANDIDATES: usize = 24;

/// The device that a call is for.
#[derive(Clone, Copy)]
pub enum CallTarget<'a> {
    /// An id, a name or an alias, as the caller gave it.
    Named(&'a str),
    /// A device that was resolved earlier, for a caller whose calls must all reach the same one.
    Resolved(&'a DeviceHandle),
}

/// A call's arguments, in the form in which its front end got them.
#[derive(Clone, Copy)]
pub enum CallArgs<'a> {
    /// These have the names that the device declared.
    Json(&'a Fields),
    /// These have the names that the schema of the device's tool gives them.
    Tool(&'a Fields),
    /// These were typed as text, and still have to be given their declared types.
    Text(&'a [(String, String)]),
}

/// What the caller has agreed to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Any,
    /// The caller allows any action, but wants no device to stay occupied because of it.
    AnyWithoutKeeping,
    OnlyRead,
    /// The call is a read for a [`Look`](crate::look::Look). It occupies nothing, asks nobody, and is not audited.
    Look,
}

/// A call whose arguments fit `hello`.
#[derive(Clone)]
pub(super) struct BoundCall {
    pub device: DeviceHandle,
    pub hello: Arc<Hello>,
    pub call: Call,
    pub intent: Intent,
    /// A call that is no read is a control.
    pub is_read: bool,
    /// A device in this process says here what the call would do.
    pub plan: Plan,
    /// This is true once a person has approved the call.
    pub is_approved: bool,
}

/// A call that the path would let through as far as its approval.
pub(crate) struct CheckedCall {
    /// These have been given their declared types.
    pub args: Fields,
    pub repairs: Vec<Repair>,
    /// The call would reach the device with this id through its own.
    pub subject: Option<String>,
    pub needs_approval: bool,
}

/// Who gets the report of a call.
#[derive(Clone, Copy)]
enum Recipient {
    FrontEnd,
    /// The gateway itself does, and it needs the device's secrets.
    Gateway,
}

impl Session {
    /// Makes a call. Every call ends in a report, and all but a look's in the audit trail, whatever refuses it.
    pub fn call(
        &self,
        target: CallTarget<'_>,
        action: &str,
        args: CallArgs<'_>,
        intent: Intent,
        context: &Context,
    ) -> impl Future<Output = CallReport> {
        self.call_path(target, action, args, intent, Recipient::FrontEnd, context)
    }

    /// Makes a call whose outcome keeps its secrets, such as the address of a stream. No front end may be given that.
    pub(crate) async fn call_with_secrets(
        &self,
        device: &DeviceHandle,
        action: &str,
        args: &Fields,
        intent: Intent,
        context: &Context,
    ) -> Outcome {
        let target = CallTarget::Resolved(device);
        self.call_path(target, action, CallArgs::Json(args), intent, Recipient::Gateway, context).await.outcome
    }

    /// Takes a call through every step: resolve, policy, bind, approve, lease, last check, send, audit, hide secrets.
    async fn call_path(
        &self,
        target: CallTarget<'_>,
        action: &str,
        args: CallArgs<'_>,
        intent: Intent,
        recipient: Recipient,
        context: &Context,
    ) -> CallReport {
        // Resolve.
        let device = match target {
            CallTarget::Resolved(device) => Cow::Borrowed(device),
            CallTarget::Named(name) => match self.resolve(name, context).await {
                Ok(device) => Cow::Owned(device),
                Err(failure) => return self.record_refusal(name, action, args, failure),
            },
        };

        let _running = self.running_calls.token();
        let actor = self.actor(context);
        let mut recorder = Recorder::new(&device, &context.owner, Some(actor.clone()), action, args.to_fields());
        let mut repairs = Vec::new();
        let mut sent = None;
        let pause_watch = PauseWatch::new(self, context);
        // Any of these steps may refuse the call. It then goes straight on to the audit trail.
        let steps = async {
            let mut context = pause_watch.context(context);

            // Policy. What depends on the hello is checked in the next step, since getting one means dialling.
            self.check_permitted(&device.id, action)?;

            // Bind.
            let hello = self.hello_for(&device, action, &context).await?;
            let mut bound = self.bind(&device, hello, action, args, intent, &mut repairs)?;
            bound.plan = self.plan(&bound, &mut context).await?;
            recorder.subject = context.scope().subject.clone();
            self.check_plan(&bound.plan, action, bound.is_read)?;

            // Giving a device back is never wrong, so no later step may hold it up.
            if action == common::RELEASE {
                pause_watch.set_pausable(false)?;
                commit(&context);
                return Box::pin(self.release(&bound, &recorder)).await;
            }
            pause_watch.set_pausable(!bound.is_read)?;

            // Approve.
            if self.needs_approval(&bound) {
                Box::pin(self.approve(&bound, &context)).await?;
                bound.is_approved = true;
            }

            // The context carries the last check from here on, since the lease and the hooks may write too.
            let mut bound = Arc::new(bound);
            context = self.with_last_check(&bound, context);
            let lease = self.lease_on(&device);
            lease.note_caller(actor, bound.is_read);
            let _screen_lock = self.run_media_hooks(&mut bound, &lease, &mut context).await?;
            if !bound.is_read {
                commit(&context);
            }

            // Lease.
            let mut guards = LeaseGuards::new(lease, &bound);
            let outcome = match self.lease(&mut guards, &bound, &context).await {
                // Last check, and send. The link makes the check after its own waits, just before it writes.
                Ok(leased) => {
                    sent = Some((bound.clone(), device.begin_request()));
                    self.send(&guards, leased, &bound, &recorder, &context).await
                }
                Err(failure) => Err(failure),
            };
            self.finish_call(guards, &bound, outcome, &context).await
        };
        let outcome = pause_watch.run(pin!(steps), || self.is_known_control(&device, action)).await;
        let outcome = outcome.map_err(|failure| self.blame_revocation(failure));

        // Audit.
        if intent != Intent::Look {
            recorder.finish(&outcome);
        }

        // Hide secrets.
        let report = match recipient {
            Recipient::FrontEnd => CallReport::without_secrets(&device, action, outcome, repairs),
            Recipient::Gateway => CallReport::new(action, outcome),
        };
        // The reply to a read may repeat a token that a person gave, which is not known to be a secret.
        if let Some((bound, request)) = sent
            && !(bound.is_read && self.options.is_given_tokens)
        {
            keep_values(&bound, request, &report, recipient, actor);
        }
        report
    }

    /// Takes a call through the steps policy and bind, and sends nothing. A rule's calls are checked so when it is added.
    pub(crate) async fn check_call(
        &self,
        device: &DeviceHandle,
        action: &str,
        args: &Fields,
        context: &Context,
    ) -> Result<CheckedCall, Failure> {
        self.check_permitted(&device.id, action)?;
        let hello = self.hello_for(device, action, context).await?;
        let mut repairs = Vec::new();
        let mut bound = self.bind(device, hello, action, CallArgs::Json(args), Intent::Any, &mut repairs)?;
        bound.plan = self.plan(&bound, &mut context.clone()).await?;
        self.check_plan(&bound.plan, action, bound.is_read)?;
        Ok(CheckedCall {
            args: bound.call.args().clone(),
            repairs: CallReport::without_secrets(device, action, Ok(Fields::new()), repairs).repairs,
            needs_approval: self.needs_approval(&bound),
            subject: bound.plan.subject.map(|subject| subject.id),
        })
    }

    /// Returns the current hello. If that lacks `action` it is read again, since the firmware may be newer.
    async fn hello_for(&self, device: &DeviceHandle, action: &str, context: &Context) -> Result<Arc<Hello>, Failure> {
        if action == common::RELEASE
            && let Some(known) = device.entry(|entry| entry.hello.clone())?
        {
            return Ok(known);
        }
        let cancel = &context.cancel;
        let identify = || Box::pin(self.gateway.directory.identify(&device.id));
        if action == common::DESCRIBE {
            // A peripheral that stays unheard is described as far as it is known.
            cancel.run_until_cancelled(identify()).await;
        }
        let hello = device.hello(cancel).await?;
        if common::contains(action) || hello.operation(action).is_some() {
            return Ok(hello);
        }
        cancel.run_until_cancelled(Box::pin(device.reread(QUICK_TIMEOUT))).await;
        if let Some(Err(failure)) = cancel.run_until_cancelled(identify()).await {
            return Err(failure);
        }
        device.hello(cancel).await
    }

    /// Finds the operation in `hello`, applies policy to it, and checks the arguments against it.
    fn bind(
        &self,
        device: &DeviceHandle,
        hello: Arc<Hello>,
        action: &str,
        args: CallArgs<'_>,
        intent: Intent,
        repairs: &mut Vec<Repair>,
    ) -> Result<BoundCall, Failure> {
        let Some(operation) = operation_of(&hello, action) else {
            return Err(self.unknown_action(&hello, action));
        };
        let is_read = self.policy.is_read_only(&device.id, &operation);
        self.check_operation(device, &hello, action, is_read, intent)?;

        let repairs = if self.config().arg_coerce { Some(repairs) } else { None };
        let call = match args {
            CallArgs::Json(args) => operation.bind_with(args, repairs)?,
            CallArgs::Tool(args) => operation.bind_with(&names::declared_names(&operation, args), repairs)?,
            CallArgs::Text(args) => operation.bind_with(&operation.typed(args), repairs)?,
        };
        call.fits(hello.dialect.envelope())?;
        Ok(BoundCall {
            device: device.clone(),
            hello,
            call,
            intent,
            is_read,
            plan: Plan::default(),
            is_approved: false,
        })
    }

    fn unknown_action(&self, hello: &Hello, action: &str) -> Failure {
        let names = hello.operations.iter().map(|operation| &*operation.name);
        let offered = names.filter(|name| self.policy.offers(hello, name));
        let candidates = text::nearest(action, offered.map(|name| ([name], name)), MAX_CANDIDATES);
        let shown = text::cut(action, 80);
        let message = format!("The device has no action {shown:?}. Use a candidate only if it is what you mean.");
        Failure::bad_arg(message).with("candidates", candidates)
    }

    /// Asks a device in this process what the call would do, and limits `context` to the subject that it names.
    async fn plan(&self, bound: &BoundCall, context: &mut Context) -> Result<Plan, Failure> {
        let Some(local_device) = bound.device.entry(|entry| entry.device.clone())? else {
            return Ok(Plan::default());
        };
        let scope = context.scope_mut();
        scope.visibility = Some(Arc::new(self.policy.clone()));
        scope.labels = Some(self.this.clone());
        scope.subject = None;
        scope.is_operator |= self.options.is_operator;
        let plan = match context.cancel.run_until_cancelled(local_device.plan(&bound.call, context)).await {
            Some(plan) => plan?,
            None => return Err(failures::cancelled()),
        };
        context.scope_mut().subject = plan.subject.as_ref().map(|subject| subject.id.clone());
        Ok(plan)
    }

    /// Has a join admitted by the policy of its source, and a touch aimed at the frame that the screen shows now.
    /// It leaves any other call as it is.
    async fn run_media_hooks(
        &self,
        bound: &mut Arc<BoundCall>,
        lease: &Arc<Lease>,
        context: &mut Context,
    ) -> Result<Option<ScreenLock>, Failure> {
        if bound.call.action() == common::STREAM_JOIN {
            *context = self.hooks.admit_join(self, &bound.call, context).await?;
        }
        let Some(operation) = touch_operation(&bound.hello, bound.call.action()) else {
            return Ok(None);
        };
        // Starting a screen's stream is a control, even if the operator has declared the touch a read.
        let intent = if bound.intent.allows_controls() { bound.intent } else { Intent::Any };
        let aimed = self.hooks.aim_touch(self, lease, operation, &bound.call, intent, context).await?;
        *bound = Arc::new(BoundCall { call: aimed.call, ..BoundCall::clone(bound) });
        *context = self.with_last_check(bound, context.clone());
        Ok(Some(aimed.screen_lock))
    }
}

impl Intent {
    pub(super) fn allows_controls(self) -> bool {
        match self {
            Self::Any | Self::AnyWithoutKeeping => true,
            Self::OnlyRead | Self::Look => false,
        }
    }
}

impl CallArgs<'_> {
    /// Returns the arguments as the audit trail keeps them.
    pub(super) fn to_fields(self) -> Fields {
        match self {
            Self::Json(args) | Self::Tool(args) => args.clone(),
            Self::Text(args) => args.iter().map(|(name, text)| (name.clone(), json_or_text(text))).collect(),
        }
    }
}

/// Returns the operation that a caller means by `action`.
pub(super) fn operation_of<'a>(hello: &'a Hello, action: &str) -> Option<Cow<'a, Operation>> {
    if action == common::OCCUPY {
        return Some(Cow::Owned(occupy_operation()));
    }
    if let Some(operation) = hello.operation(action) {
        return Some(Cow::Borrowed(operation));
    }
    // Every device must have these, whether it lists them or not.
    if common::contains(action) && action != common::REGISTER {
        return Some(Cow::Owned(Operation::new(action, "")));
    }
    None
}

/// Returns the operation of `action`, if that touches a screen which a screenshot can show.
fn touch_operation<'a>(hello: &'a Hello, action: &str) -> Option<&'a Operation> {
    let is_touch = matches!(action, common::TAP | common::SWIPE) && hello.operation(common::UI_START).is_some();
    if is_touch { hello.operation(action) } else { None }
}

/// Gives the store of values what a call has told.
fn keep_values(bound: &BoundCall, request: Request, report: &CallReport, recipient: Recipient, actor: &Arc<Actor>) {
    let subject = bound.plan.subject.as_ref().map(|subject| subject.id.as_str());
    let BoundCall { device, hello, call, is_read, .. } = bound;
    let sent = SentCall { hello, call, actor, is_read: *is_read, subject, request };
    if let Some(target) = controlled_device(bound) {
        device.record_control(&sent, report.outcome.as_ref(), &target);
    }
    match (&report.outcome, recipient) {
        // This result still has its secrets.
        (Ok(_), Recipient::Gateway) => device.record_reply(&sent, Ok(&Fields::new())),
        (outcome, _) => device.record_reply(&sent, outcome.as_ref()),
    }
}

/// Returns the device in whose history a call belongs. A call that only keeps or forgets another device is in none.
fn controlled_device(bound: &BoundCall) -> Option<Cow<'_, DeviceId>> {
    if bound.is_read || common::contains(bound.call.action()) {
        return None;
    }
    match &bound.plan.subject {
        None => Some(Cow::Borrowed(&bound.device.id)),
        Some(subject) if subject.access == Access::RawWrites => DeviceId::parse(&subject.id).ok().map(Cow::Owned),
        Some(_) => None,
    }
}

/// Tells the front end that the call can no longer be put off and repeated.
pub(crate) fn commit(context: &Context) {
    if let Some(approver) = context.approver() {
        approver.commit();
    }
}

/// Reads typed text as JSON if it is that, so that a secret inside an object is found.
fn json_or_text(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
