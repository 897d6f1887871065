//! Operations that the operator wants a person to approve.

use std::sync::Arc;

use bmahs_device::{Context, async_trait};
use bmahs_protocol::{DeviceId, Failure, Fields, GatewayReason};
use bmahs_source::{Approver, ContextExt, Plan, ProposedCall, Question, Verdict};

use super::{
    Session,
    call::{Request, operation_of},
};
use crate::{directory::DeviceHandle, failures, text};

/// Nobody can approve what they cannot read through.
const MAX_QUESTION: usize = 4000;

impl Session {
    /// Returns true if the operator wants a person to approve this call, on its device or on the subject of its plan.
    pub(super) fn needs_approval(&self, peer: &DeviceHandle, plan: &Plan, action: &str) -> bool {
        if !self.policy.may_ask() {
            return false;
        }
        let hello = peer.entry(|entry| entry.hello.clone()).ok().flatten();
        self.policy.needs_approval(&peer.id, action)
            || hello.is_some_and(|hello| self.policy.needs_approval_as_read(&hello, action))
            || plan.subject.as_ref().is_some_and(|subject| self.subject_needs_approval(subject, action))
    }

    pub(super) async fn approve_request(&self, request: &Request, context: &Context) -> Result<(), Failure> {
        let Request { peer, call, plan, .. } = request;
        let asked_about = request.clone();
        let context = &self.guarded(context.clone(), move |session| {
            let Request { peer, hello, call, plan, is_read, intent, .. } = &asked_about;
            session.admit(peer, hello, call.action(), *is_read, *intent)?;
            session.admit_plan(plan, call.action(), *is_read)
        });
        match &plan.subject {
            Some(subject) => self.approve_subject(peer, subject, call, context).await,
            None => self.ask(&self.question(&[(peer, call.action(), call.args())]), context).await,
        }
    }

    /// Asks once for all of `calls` that need approval, before any is sent. A question about a control ends with a
    /// pause. The context that this returns lets exactly those operations through, and asks for no others.
    pub async fn approve(
        &self,
        calls: &[(&DeviceHandle, &str, &Fields)],
        context: &Context,
    ) -> Result<Context, Failure> {
        let mut calls = calls.to_vec();
        calls.retain(|(peer, action, _)| self.policy.needs_approval(&peer.id, action));
        if !calls.is_empty() {
            let question = self.question(&calls);
            let context = Context { cancel: context.cancel.child_token(), ..context.clone() };
            let operations: Vec<_> =
                calls.iter().map(|(peer, action, _)| (peer.id.clone(), action.to_string())).collect();
            let context = self.guarded(context, move |session| {
                match operations.iter().find(|(device, action)| !session.policy.permits(device, action)) {
                    Some((_, action)) => Err(failures::forbidden(action)),
                    None => Ok(()),
                }
            });
            let asking = self.ask(&question, &context);
            if calls.iter().all(|(peer, action, _)| self.is_read(peer, action)) {
                asking.await?;
            } else {
                self.unless_paused(&context, asking).await?;
            }
        }
        let operations = calls.iter().map(|(peer, action, _)| (peer.id.clone(), action.to_string())).collect();
        let approved = Approved { operations, front_end: context.approver().clone() };
        Ok(context.clone().with_approver(Some(Arc::new(approved))))
    }

    /// Returns true if the device's last hello and the operator's settings make `action` a read.
    pub fn is_read(&self, peer: &DeviceHandle, action: &str) -> bool {
        let Ok(Some(hello)) = peer.entry(|entry| entry.hello.clone()) else { return false };
        operation_of(&hello, action).is_some_and(|operation| self.policy.is_read_only(&peer.id, &operation))
    }

    pub(super) fn question(&self, calls: &[(&DeviceHandle, &str, &Fields)]) -> Question {
        let mut lines = Vec::new();
        let mut proposed = Vec::new();
        for &(peer, action, args) in calls {
            lines.push(self.line(peer, action, args));
            proposed.push(ProposedCall {
                device: peer.id.to_string(),
                action: action.to_owned(),
                args: args.clone(),
                subject: None,
            });
        }
        self.question_about(proposed, &lines.join("\n"))
    }

    /// Returns this owner's question about `calls`, which `description` puts into words.
    pub(super) fn question_about(&self, calls: Vec<ProposedCall>, description: &str) -> Question {
        let text = format!("{} asks to run:\n{description}", text::plain(&self.owner));
        Question { text, asker: Some(self.owner.clone()), description: description.to_owned(), calls }
    }

    /// Puts the question, and withdraws it if the settings change so that the last check of `context` fails.
    pub(super) async fn ask(&self, question: &Question, context: &Context) -> Result<(), Failure> {
        if question.text.len() > MAX_QUESTION {
            return Err(refusal("This needs a person's approval, and is too long to show them. Send less at a time."));
        }
        let verdict = match context.approver() {
            Some(approver) => {
                context.progress.report("Waiting for a person to approve.");
                tokio::select! {
                    biased;
                    () = context.cancel.cancelled() => return Err(self.with_cause(failures::cancelled())),
                    refusal = self.until_refused(context) => return Err(refusal),
                    verdict = approver.ask(question) => verdict,
                }
            }
            None => Verdict::Unanswered,
        };
        match verdict {
            Verdict::Approved => Ok(()),
            Verdict::Refused => {
                Err(refusal("The person who was asked did not approve, so nothing was sent. Do not ask again."))
            }
            Verdict::Unanswered => Err(refusal(
                "This needs a person's approval, and nobody gave it, in this client or in the console of a shared gateway. \
                 Nothing was sent.",
            )),
        }
    }

    async fn until_refused(&self, context: &Context) -> Failure {
        let mut settings = self.gateway.settings();
        loop {
            if let Err(refusal) = context.last_check.check() {
                return refusal;
            }
            if settings.changed().await.is_err() {
                return failures::cancelled();
            }
        }
    }

    /// The id comes first and the rest is quoted, so that neither a device nor a model can reword the question.
    fn line(&self, peer: &DeviceHandle, action: &str, args: &Fields) -> String {
        let alias = self.policy.settings().devices.get(&peer.id).and_then(|table| table.alias.first().cloned());
        let name = alias.or_else(|| peer.entry(|entry| entry.identity().name.clone()).ok()).unwrap_or_default();
        let (mut args, mut secrets) = (args.clone(), peer.secrets());
        secrets.hide(&mut args);
        let args = if args.is_empty() { String::new() } else { format!(" with {}", text::json(&args, false)) };
        text::plain(&format!("{action:?} on {} ({:?}){args}", peer.id, text::cut(&name, 80))).into_owned()
    }
}

/// Answers for operations that a person has already approved in this request.
#[derive(Debug)]
struct Approved {
    /// Each is a device and one of its actions.
    operations: Vec<(DeviceId, String)>,
    front_end: Option<Arc<dyn Approver>>,
}

#[async_trait]
impl Approver for Approved {
    async fn ask(&self, question: &Question) -> Verdict {
        let is_covered = |call: &ProposedCall| {
            self.operations.iter().any(|(device, action)| **device == *call.device && *action == call.action)
        };
        if question.calls.iter().all(is_covered) { Verdict::Approved } else { Verdict::Unanswered }
    }

    fn commit(&self) {
        if let Some(approver) = &self.front_end {
            approver.commit();
        }
    }
}

/// The operator asked for approval of a call while it was waiting for something else.
pub(super) fn needed_meanwhile() -> Failure {
    refusal("This has come to need a person's approval, so nothing was sent. Call again, and they will be asked.")
        .retryable(true)
}

fn refusal(message: &str) -> Failure {
    Failure::gateway(GatewayReason::Approval, message)
}
