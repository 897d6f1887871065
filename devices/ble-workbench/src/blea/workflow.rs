//! Writes the result of a workflow.

use bmahs_protocol::fields;
use serde_json::{Value, json};

use super::{Document, collected, device, millis, notification, object, put_decoded, result};
use crate::results::{Output, StepOutcome, StepResult, WorkflowRun};

/// Writes the result of `run`.
pub fn workflow<'a>(run: &WorkflowRun<'a>) -> Document<'a> {
    let mut fields = fields! {
        "ok": true,
        "operation": "workflow",
        "name": run.name,
        "device": device(&run.device),
        "failed_step": null,
        "exit_code": 0,
    };
    for step in &run.steps {
        if let Some(problem) = step.outcome.problem() {
            fields.extend(fields! { "ok": false, "failed_step": step.id, "exit_code": problem.exit_code() });
            break;
        }
    }
    if !run.not_reached.is_empty() {
        fields.insert("not_reached".into(), json!(run.not_reached));
    }
    let steps = run.steps.iter().map(|result| step(result, &run.session)).collect();
    Document { fields, notifications: None, steps: Some(steps) }
}

fn step<'a>(step: &StepResult<'a>, session: &str) -> Document<'a> {
    let mut fields = fields! { "id": step.id, "action": step.action };
    if !step.rounds.is_empty() {
        fields.insert("round".into(), json!(step.rounds));
    }
    let mut notifications = None;
    if let StepOutcome::Ran { output, .. } = &step.outcome {
        let document = self::output(output);
        fields.extend(document.fields);
        notifications = document.notifications;
    }
    if let Some(Value::String(operation)) = fields.get_mut("operation") {
        operation.insert_str(0, "session_");
        fields.insert("session_id".into(), session.into());
    }
    // A step has its error at the top and its own duration, and a link that fell is an error of its own.
    for key in ["error", "duration_ms", "reconnected"] {
        fields.shift_remove(key);
    }
    if let Some(problem) = step.outcome.problem() {
        fields.extend(problem.to_fields());
    }
    match &step.outcome {
        StepOutcome::Blocked(missing) => fields.extend(fields! { "missing": missing }),
        StepOutcome::Ran { mismatch: Some(_), .. } => _ = fields.shift_remove("details"),
        _ => {}
    }
    if let Some(took) = step.took {
        fields.insert("duration_ms".into(), millis(took).into());
    }
    Document { fields, notifications, steps: None }
}

fn output<'a>(output: &Output<'a>) -> Document<'a> {
    let mut fields = fields! { "ok": true, "exit_code": 0 };
    match output {
        Output::Nothing => {}
        Output::Inspection(inspection) => fields = result(inspection),
        Output::Read(read) => fields = result(read),
        Output::Write(write) => fields = result(write),
        Output::Subscription(subscription) => fields = collected(subscription),
        Output::Exchange(exchange) => fields = collected(exchange),
        Output::Notification(live) => fields.extend(notification(live)),
        Output::ReplayedNotification(replayed) => fields.extend(object(replayed)),
        Output::Advertisement(advertiser, decoded) => {
            fields.insert("device".into(), device(advertiser).into());
            put_decoded(&mut fields, decoded.as_ref());
        }
        Output::ReplayedSubscription(start, notifications) => {
            return Document::with_notifications(result(start), notifications.clone());
        }
    }
    fields.into()
}
