//! What only an operator may do: answer a question, take a device back, pause. Each goes into the audit trail.

use axum::{Json, response::Response};
use bmahs_protocol::{Failure, Fields, Outcome, fields};
use bmahs_source::Verdict;
use serde::Deserialize;

use super::{
    Console, Shared,
    calls::{self, Of, seen_through},
    people::Operator,
};
use crate::{failures, session::Report};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Answer {
    id: u64,
    approve: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pause {
    paused: bool,
}

pub(super) async fn answer(console: Shared, operator: Operator, Json(answer): Json<Answer>) -> Response {
    let (action, verdict) = if answer.approve { ("approve", Verdict::Approved) } else { ("refuse", Verdict::Refused) };
    let question = console.desk.answer(answer.id, verdict);
    // Only who asked: the call has a record of its own, from which more is hidden than from a question.
    let asker = question.map(|question| fields! { "agent": question.asker });
    console.done(&operator, action, asker.ok_or_else(|| Failure::bad_arg("That call is no longer waiting.")))
}

pub(super) async fn release(console: Shared, operator: Operator, Json(Of { device, .. }): Json<Of>) -> Response {
    seen_through(async move {
        let holder = || console.gateway.leases.holders().remove(&*device).map(|(owner, _)| owner);
        let outcome = async {
            let elsewhere = "No client of this gateway holds the device. Another program's lease has to run out.";
            let agent = holder().ok_or_else(|| failures::own("no-token", elsewhere))?;
            console.gateway.leases.release_all(&device).await;
            match holder() {
                None => Ok(fields! { "device": device, "agent": agent }),
                Some(_) => Err(failures::own("held", "The device did not answer, or was occupied again at once.")),
            }
        };
        console.done(&operator, "release", outcome.await)
    })
    .await
}

pub(super) async fn pause(console: Shared, operator: Operator, Json(Pause { paused }): Json<Pause>) -> Response {
    let pause = &console.gateway.pause;
    let (action, changed, otherwise) = match paused {
        true => ("pause", pause.set(), "Only this gateway is paused, and only until it stops"),
        false => ("resume", pause.lift(), "Agents are still paused"),
    };
    let failed = |error| failures::own("state", format!("{otherwise}: {error}."));
    console.done(&operator, action, changed.map(|()| Fields::new()).map_err(failed))
}

impl Console {
    fn done(&self, operator: &Operator, action: &str, outcome: Outcome) -> Response {
        if let (Some(audit), Ok(args)) = (&self.gateway.directory.audit, &outcome) {
            audit.deed(&operator.session.owner, action, args.clone());
        }
        calls::answer(Report::new(action, outcome.map(|_| Fields::new())))
    }
}
