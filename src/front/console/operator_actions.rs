//! What only an operator may do: answer a question, take a device back, set one up, pause. Each goes into the audit trail.

use axum::{Json, response::Response};
use bmahs_device::Progress;
use bmahs_gateway::{
    failures, manage,
    session::{CallReport, Session},
};
use bmahs_protocol::{Failure, Fields, Outcome, fields};
use bmahs_source::{Question, Verdict};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Console, ConsoleState,
    agents::{DeviceUsers, describe_actor},
    calls::{DeviceRequest, check_in_time, respond, run_to_completion},
    logins::Operator,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AnswerRequest {
    id: u64,
    approve: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PauseRequest {
    paused: bool,
    /// This is the time of the view that the person saw. A pause holds however late it comes.
    view_time: Option<i64>,
}

pub(super) async fn answer(console: ConsoleState, operator: Operator, Json(request): Json<AnswerRequest>) -> Response {
    let (action, verdict) = if request.approve { ("approve", Verdict::Approved) } else { ("refuse", Verdict::Refused) };
    let outcome = match console.approvals.answer(request.id, verdict) {
        Some(question) => Ok(describe_answered(&question)),
        None => Err(Failure::bad_arg("That call is no longer waiting.")),
    };
    console.audit_and_respond(&operator, action, outcome)
}

pub(super) async fn release(console: ConsoleState, operator: Operator, Json(request): Json<DeviceRequest>) -> Response {
    run_to_completion(async move {
        let outcome = console.release(&request.device).await;
        console.audit_and_respond(&operator, "release", outcome)
    })
    .await
}

pub(super) async fn device(operator: Operator, Json(request): Json<manage::DeviceRequest>) -> Response {
    run_to_completion(async move {
        let session = &operator.owner.session;
        if let manage::DeviceRequest::Set { device, .. } | manage::DeviceRequest::Forget { device } = &request
            && let Err(failure) = check_exact_id(session, device)
        {
            return respond(CallReport::new("device", Err(failure)));
        }
        let context = session.context(Progress::default());
        respond(manage::serve(session, request, &context).await)
    })
    .await
}

pub(super) async fn pause(console: ConsoleState, operator: Operator, Json(request): Json<PauseRequest>) -> Response {
    if !request.paused
        && let Err(failure) = check_in_time(request.view_time)
    {
        return respond(CallReport::new("resume", Err(failure)));
    }
    let pause = &console.gateway.pause;
    let (action, stored, effect_of_failure) = if request.paused {
        ("pause", pause.set(), "Only this gateway is paused, and only until it stops")
    } else {
        ("resume", pause.lift(), "Agents are still paused")
    };
    // A pause holds in this gateway even if it cannot be stored, so the trail must have it.
    if request.paused && stored.is_err() {
        console.audit(&operator, action, fields! { "only_this_gateway": true });
    }
    let outcome = match stored {
        Ok(()) => Ok(Fields::new()),
        Err(error) => Err(failures::own("state", format!("{effect_of_failure}: {error}."))),
    };
    console.audit_and_respond(&operator, action, outcome)
}

/// Refuses an id that is neither on the list nor among the stored ones. It would be taken for another device's name.
fn check_exact_id(session: &Session, id: &str) -> Result<(), Failure> {
    let settings = session.policy.settings();
    if settings.devices.stored(id).is_some() || session.gateway.directory.handle(id).is_some() {
        return Ok(());
    }
    if settings.devices.get(id).is_some() || settings.devices.is_known_id(id) {
        return Err(Failure::bad_arg("This device is not here, and its settings are in the config file. Edit that."));
    }
    Err(Failure::bad_arg("This device has left, so nothing was changed."))
}

/// Returns what the audit trail keeps of a question. It has no arguments, since each call has a record of its own, from
/// which more is hidden than from a question.
fn describe_answered(question: &Question) -> Fields {
    let mut fields = Fields::new();
    if let Some(asker) = &question.asker {
        fields = describe_agent(&describe_actor(asker));
    }
    if let Some(first) = question.calls.first() {
        fields.extend(fields! { "device": first.device, "action": first.action, "calls": question.calls.len() });
    }
    fields
}

/// Returns the arguments by which the audit trail says to which agent an operator did something.
fn describe_agent(actor: &Value) -> Fields {
    let mut fields = fields! {
        "agent": actor["agent_id"],
        "token_name": actor["token_name"],
        "client_name": actor["client_name"],
    };
    fields.retain(|_, value| !value.is_null());
    fields
}

impl Console {
    /// Takes a device from whichever owner of this gateway holds it.
    async fn release(&self, device: &str) -> Outcome {
        let leases = &self.gateway.leases;
        let Some((holder, _)) = DeviceUsers::of(&self.gateway).holder(device) else {
            let message = "No client of this gateway holds the device. Another program's lease has to run out.";
            return Err(failures::own("no-token", message));
        };
        leases.release_all(device).await;
        if leases.holders().contains_key(device) {
            return Err(failures::own("held", "The device did not answer, or was occupied again at once."));
        }
        let mut fields = fields! { "device": device };
        fields.extend(describe_agent(&holder));
        Ok(fields)
    }

    /// Records an action that succeeded, with the fields of its outcome as the arguments. The page gets none of them.
    fn audit_and_respond(&self, operator: &Operator, action: &str, outcome: Outcome) -> Response {
        if let Ok(args) = &outcome {
            self.audit(operator, action, args.clone());
        }
        respond(CallReport::new(action, outcome.map(|_| Fields::new())))
    }

    fn audit(&self, operator: &Operator, action: &str, args: Fields) {
        if let Some(audit) = &self.gateway.directory.audit {
            audit.deed(&operator.owner.session.owner, action, args);
        }
    }
}
