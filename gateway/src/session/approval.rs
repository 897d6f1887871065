//! Asking a person about the operations that the operator wants approved.

use std::{pin::pin, sync::Arc};

use bmahs_device::{Context, async_trait};
use bmahs_protocol::{DeviceId, Failure, Fields, GatewayReason};
use bmahs_source::{Approver, ContextExt, ProposedCall, Question, Subject, Verdict};

use super::{Session, call::BoundCall, checks::PauseWatch};
use crate::{directory::DeviceHandle, failures, text};

/// Nobody can approve what they cannot read through.
const MAX_QUESTION_BYTES: usize = 4000;

/// A call that has not entered the path yet, as a person would be asked about it.
#[derive(Clone, Copy)]
pub(crate) struct PlannedCall<'a> {
    pub device: &'a DeviceHandle,
    pub action: &'a str,
    pub args: &'a Fields,
}

/// Answers for the operations that a person has already approved in this request.
#[derive(Debug)]
struct PriorApproval {
    /// Each is a device and one of its actions.
    operations: Vec<(DeviceId, String)>,
    front_end: Option<Arc<dyn Approver>>,
}

impl Session {
    /// Asks about one call on its way along the path. Fails unless the person approves.
    pub(super) async fn approve(&self, bound: &BoundCall, context: &Context) -> Result<(), Failure> {
        if !bound.is_read {
            self.check_pause(context.asked)?;
        }
        let asked_about = bound.clone();
        let context = self.with_check(context.clone(), move |session| {
            let BoundCall { device, hello, call, plan, is_read, intent, .. } = &asked_about;
            session.check_operation(device, hello, call.action(), *is_read, *intent)?;
            session.check_plan(plan, call.action(), *is_read)
        });
        let call = PlannedCall { device: &bound.device, action: bound.call.action(), args: bound.call.args() };
        let question = match &bound.plan.subject {
            Some(subject) => self.question_about_subject(call, subject),
            None => self.question_about(&[call]),
        };
        self.ask(&question, &context).await
    }

    /// Asks once about all of `calls` that need approval, before any is sent. A pause withdraws a question about a
    /// control. Returns a context that lets exactly those operations through, and asks about no others.
    pub(crate) async fn approve_in_advance(
        &self,
        mut calls: Vec<PlannedCall<'_>>,
        context: &Context,
    ) -> Result<Context, Failure> {
        calls.retain(|call| self.policy.needs_approval(&call.device.id, call.action));
        let operations = calls.iter().map(|call| (call.device.id.clone(), call.action.to_owned())).collect();
        let approval = Arc::new(PriorApproval { operations, front_end: context.approver().clone() });
        if !calls.is_empty() {
            let question = self.question_about(&calls);
            let pause_watch = PauseWatch::new(self, context);
            pause_watch.set_pausable(calls.iter().any(|call| !self.is_read(call.device, call.action)))?;
            let asked_about = approval.clone();
            let context = self.with_check(pause_watch.context(context), move |session| {
                for (device, action) in &asked_about.operations {
                    session.check_permitted(device, action)?;
                }
                Ok(())
            });
            pause_watch.run(pin!(self.ask(&question, &context)), || true).await?;
        }
        Ok(context.clone().with_approver(Some(approval)))
    }

    /// Puts the question, and withdraws it if the settings change so that the last check of `context` fails.
    pub(crate) async fn ask(&self, question: &Question, context: &Context) -> Result<(), Failure> {
        if question.text.len() > MAX_QUESTION_BYTES {
            return Err(refusal("This needs a person's approval, and is too long to show them. Send less at a time."));
        }
        let verdict = match context.approver() {
            Some(approver) => {
                context.progress.report("Waiting for a person to approve.");
                let question = Box::new(Question { asker: Some(self.actor(context).clone()), ..question.clone() });
                tokio::select! {
                    biased;
                    () = context.cancel.cancelled() => return Err(self.blame_revocation(failures::cancelled())),
                    refusal = self.until_refused(context) => return Err(refusal),
                    verdict = approver.ask(&question) => verdict,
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

    /// Makes the last check now and after each change of the settings, and returns its first refusal.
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

    pub(crate) fn question_about(&self, calls: &[PlannedCall<'_>]) -> Question {
        let mut lines = Vec::new();
        let mut proposed = Vec::new();
        for call in calls {
            lines.push(self.describe_call(call));
            proposed.push(ProposedCall {
                device: call.device.id.to_string(),
                action: call.action.to_owned(),
                args: call.args.clone(),
                subject: None,
            });
        }
        self.question(proposed, &lines.join("\n"))
    }

    /// Returns one question, whether the operator asks for it on the subject or on the device that reaches it.
    fn question_about_subject(&self, call: PlannedCall<'_>, subject: &Subject) -> Question {
        let PlannedCall { device, action, args } = call;
        let guarded_id = if self.subject_needs_approval(subject, action) { &*subject.id } else { &*device.id };
        let proposed = ProposedCall {
            device: guarded_id.to_owned(),
            action: action.to_owned(),
            args: args.clone(),
            subject: Some(subject.id.clone()),
        };
        let known_name = self.name_for_question(&subject.id);
        let name = text::cut(if known_name.is_empty() { &subject.name } else { &known_name }, 80);
        let shown_args = text::json(&call.args_without_secrets(), false);
        let line = format!("{action:?} on {} ({name:?}), through {}, with {shown_args}", subject.id, device.id);
        self.question(vec![proposed], &text::plain(&line))
    }

    /// Returns what a question calls a device. An agent's label is left out, since it could pass a lock off as a lamp.
    pub(super) fn name_for_question(&self, id: &str) -> String {
        if let Some(name) = self.policy.settings().devices.operators_name(id) {
            return name.to_owned();
        }
        self.registry().get(id).map(|entry| entry.identity().name.clone()).unwrap_or_default()
    }

    /// Returns this owner's question about `calls`, which `description` puts into words.
    pub(super) fn question(&self, calls: Vec<ProposedCall>, description: &str) -> Question {
        let text = format!("{} asks to run:\n{description}", text::plain(&self.owner));
        Question { text, asker: None, description: description.to_owned(), calls }
    }

    /// Puts a call into one line. The id comes before the name and the rest is quoted, so that neither a device nor a
    /// model can reword the question.
    fn describe_call(&self, call: &PlannedCall<'_>) -> String {
        let device = call.device;
        let settings = self.policy.settings();
        let alias = settings.devices.get(&device.id).and_then(|table| table.alias.first().cloned());
        let name = match alias {
            Some(alias) if settings.devices.name_in_file(&device.id).is_none() => alias,
            _ => self.name_for_question(&device.id),
        };
        let mut line = format!("{:?} on {} ({:?})", call.action, device.id, text::cut(&name, 80));
        let args = call.args_without_secrets();
        if !args.is_empty() {
            line += " with ";
            line += &text::json(&args, false);
        }
        text::plain(&line).into_owned()
    }
}

impl PlannedCall<'_> {
    fn args_without_secrets(&self) -> Fields {
        let mut args = self.args.clone();
        self.device.secrets().hide(&mut args);
        args
    }
}

#[async_trait]
impl Approver for PriorApproval {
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

/// Returns the refusal of a call that came to need approval while it was waiting for something else.
pub(crate) fn approval_needed_meanwhile() -> Failure {
    refusal("This has come to need a person's approval, so nothing was sent. Call again, and they will be asked.")
        .retryable(true)
}

fn refusal(message: &str) -> Failure {
    Failure::gateway(GatewayReason::Approval, message)
}
