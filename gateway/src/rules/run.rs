//! Carrying out a rule's calls once, and recording how that went.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bmahs_device::{Context, Progress};
use bmahs_protocol::{DeviceId, Failure, Fields, GatewayReason, fields, secrets::Secrets};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::timeout;

use super::{
    Rules,
    queue::Place,
    rule::{KnownDevice, Rule, RuleState, Run, RunOutcome},
    schedule::MAX_LATENESS_MS,
};
use crate::{
    batch::{self, BatchStep, MAX_PARALLEL_DEVICES, TakenLeases},
    directory::DeviceHandle,
    failures,
    gateway::Gateway,
    history::{Cause, Description, Entry, Kind},
    session::{CallReport, Session, approval_needed_meanwhile},
    text,
};

/// A device that is not on the list is looked for this long. The gateway may have only just started.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
/// A timed run waits this long for a device that someone holds, which outlasts a lease of the usual length.
const TIMED_WAIT: Duration = Duration::from_secs(150);
/// A trigger's calls answer something that has just happened, and would only puzzle people minutes later.
const TRIGGERED_WAIT: Duration = Duration::from_secs(10);
const MAX_WHY_BYTES: usize = 400;
pub(super) const TOO_LATE: &str =
    "It was not run in time. No gateway was running, the machine was asleep, or its clock was set.";

pub(super) struct FailedCall {
    /// This is its place among the rule's calls.
    index: usize,
    failure: Failure,
}

impl Rules {
    /// Runs a rule that was due `lateness` milliseconds ago. The caller has made sure that nobody else does.
    pub(super) async fn run_due(&self, gateway: &Arc<Gateway>, rule: &Rule, lateness: i64, places: Vec<Place>) -> Run {
        let due = self.options.clock.now().date - lateness;
        let (outcome, why) = if lateness > MAX_LATENESS_MS {
            (RunOutcome::Missed, TOO_LATE.to_owned())
        } else if was_paused_since(gateway, due, due + lateness) {
            (RunOutcome::Missed, "The operator had paused all control.".to_owned())
        } else {
            match self.call_as_maker(gateway, rule, lateness, places).await {
                Ok(failed) => judge(rule, &failed),
                Err(refusal) => judge_refusal(&refusal),
            }
        };
        Run::new(due, outcome, why)
    }

    /// Keeps a run's outcome with the rule, and tells the history and the log of one that went wrong.
    pub(super) async fn record(&self, gateway: &Gateway, rule: &Rule, run: Run) {
        report(gateway, rule, &run);
        self.save_state(rule, |state| state.note(run)).await;
    }

    /// Changes a rule's stored state. A failure only goes to the log, so that a full disk stops no trigger.
    pub(super) async fn save_state(&self, rule: &Rule, change: impl FnOnce(&mut RuleState) + Send + 'static) {
        if let Err(error) = self.store.update(&rule.id, |rule| change(&mut rule.state)).await {
            tracing::error!("the state of the rule {:?} cannot be saved: {error}", rule.name);
        }
    }

    /// Returns the calls that failed, in their order.
    async fn call_as_maker(
        &self,
        gateway: &Arc<Gateway>,
        rule: &Rule,
        lateness: i64,
        places: Vec<Place>,
    ) -> Result<Vec<FailedCall>, Failure> {
        let watched = rule.when.watched_device();
        let wait = if watched.is_some() { TRIGGERED_WAIT } else { TIMED_WAIT };
        let session = rule.open_session(gateway, &self.options, wait)?;
        if let Some(id) = watched
            && !rule.may_be_watched_by(&session, id)
        {
            return Err(Failure::gateway(GatewayReason::Policy, format!("Its maker may no longer read {id}.")));
        }
        if rule.calls.iter().any(|call| !call.is_approved && session.policy.needs_approval(&call.device, &call.action))
        {
            return Err(approval_needed_meanwhile());
        }
        let context = self.context_of_run(&session, rule, lateness);
        let calls: Vec<_> = places.into_iter().map(|place| call_in_turn(&session, rule, place, &context)).collect();
        let outcomes: Vec<_> = stream::iter(calls).buffer_unordered(MAX_PARALLEL_DEVICES).collect().await;
        session.close().await;
        let mut failed = Vec::new();
        for outcome in outcomes {
            failed.extend(outcome?);
        }
        failed.sort_by_key(|call| call.index);
        Ok(failed)
    }

    /// Returns a context in which nothing is sent once the rule has been cancelled, or the run has become too late.
    fn context_of_run(&self, session: &Session, rule: &Rule, lateness: i64) -> Context {
        let mut context = session.context(Progress::default());
        context.cancel = self.stopping.child_token();
        let clock = self.options.clock.clone();
        let last_uptime = clock.now().uptime - lateness + MAX_LATENESS_MS;
        let store = self.store.clone();
        let id = rule.id.clone();
        context.last_check = context.last_check.and(move || {
            if clock.now().uptime > last_uptime {
                Err(failures::unreachable("it had become more than five minutes late"))
            } else if store.contains(&id) {
                Ok(())
            } else {
                Err(failures::cancelled())
            }
        });
        context
    }
}

/// Makes a rule's calls to one device, as a batch of their own, so that no other device holds them up.
async fn call_in_turn(
    session: &Session,
    rule: &Rule,
    mut place: Place,
    context: &Context,
) -> Result<Vec<FailedCall>, Failure> {
    if !ends_earlier_runs(session, rule, &place.device) {
        place.reached().await;
    }
    // "On now, and off in a minute" must not find the device held by the maker's own first call.
    session.gateway.leases.release_if_unused(&rule.maker.agent_id, &place.device).await;
    let mut indices = Vec::new();
    let mut steps = Vec::new();
    for (index, call) in rule.calls.iter().enumerate().filter(|(_, call)| call.device == place.device) {
        indices.push(index);
        steps.push(call.step());
    }
    let reports = call_by_id(session, &steps, &Context { asked: place.asked, ..context.clone() }).await?;
    Ok(failures_among(indices, &reports))
}

/// Returns true if the rule's first call to the device stops whatever the runs ahead of it have it do.
fn ends_earlier_runs(session: &Session, rule: &Rule, id: &str) -> bool {
    let Some(first) = rule.calls.iter().find(|call| call.device == id) else { return false };
    let device = session.registry().get(id).and_then(|entry| entry.device.clone());
    device.is_some_and(|device| device.ends_earlier_calls(&first.action))
}

/// Returns the calls that failed. `indices` says which of the rule's calls each report is for.
pub(super) fn failures_among(indices: impl IntoIterator<Item = usize>, reports: &[CallReport]) -> Vec<FailedCall> {
    let mut failed = Vec::new();
    for (index, report) in indices.into_iter().zip(reports) {
        if let Err(failure) = &report.outcome {
            failed.push(FailedCall { index, failure: failure.clone() });
        }
    }
    failed
}

/// Runs a batch in which each device is given by its exact id. No name or alias can stand in for one that is away.
pub(super) async fn call_by_id(
    session: &Session,
    steps: &[BatchStep],
    context: &Context,
) -> Result<Vec<CallReport>, Failure> {
    let mut ids: Vec<_> = steps.iter().map(|step| step.device.as_str()).collect();
    ids.sort_unstable();
    ids.dedup();
    let found = join_all(ids.iter().map(|id| find(session, id, context))).await;
    let devices = ids.into_iter().zip(found).collect();
    batch::run_resolved(session, steps, &devices, TakenLeases::GiveBack, context).await
}

async fn find(session: &Session, id: &str, context: &Context) -> Result<DeviceHandle, Failure> {
    let gateway = &session.gateway;
    if let Some(device) = gateway.directory.handle(id) {
        return Ok(device);
    }
    let arriving = timeout(SEARCH_TIMEOUT, session.until(|| gateway.directory.handle(id)));
    let asking = async {
        gateway.discovery.look_for(id, Duration::ZERO).await;
        context.cancel.cancelled().await;
    };
    tokio::select! {
        arrived = arriving => arrived.map_err(|_| failures::unreachable("the device is not on the list")),
        () = asking => Err(failures::cancelled()),
    }
}

/// Returns the outcome of a run, and why it went wrong if it did.
pub(super) fn judge(rule: &Rule, failed: &[FailedCall]) -> (RunOutcome, String) {
    let Some(FailedCall { index, failure }) = failed.first() else { return (RunOutcome::Ok, String::new()) };
    let call = &rule.calls[*index];
    let mut why = format!("{:?} on {} ended `{}`: {}", call.action, call.device, failure.code.name(), failure.message);
    if rule.calls.len() > 1 {
        why = format!("{} of {} calls failed. {why}", failed.len(), rule.calls.len());
    }
    // A device may quote the argument that it refuses.
    let mut secrets = Secrets::default();
    secrets.hide(&mut call.args.clone());
    secrets.hide_in_text(&mut why);
    let is_all_paused = failed.len() == rule.calls.len() && failure.gateway_reason() == Some(GatewayReason::Paused);
    let outcome = if is_all_paused { RunOutcome::Missed } else { RunOutcome::Failed };
    (outcome, text::brief(&why, MAX_WHY_BYTES))
}

/// Does what [`judge`] does, for a run that was refused as a whole.
pub(super) fn judge_refusal(refusal: &Failure) -> (RunOutcome, String) {
    match refusal.gateway_reason() {
        Some(GatewayReason::Revoked) => (RunOutcome::SwitchedOff, "Its maker's token has been revoked.".to_owned()),
        Some(GatewayReason::Approval) => {
            (RunOutcome::Failed, "A call of it now needs a person's approval. Cancel it, and add it again.".to_owned())
        }
        _ => (RunOutcome::Failed, text::brief(&refusal.message, MAX_WHY_BYTES)),
    }
}

/// Tells the history and the log of a run that went wrong. One that went well shows there by its calls.
pub(super) fn report(gateway: &Gateway, rule: &Rule, run: &Run) {
    if !run.outcome.is_problem() {
        return;
    }
    tracing::warn!("rule {:?}: {}. {}", rule.name, run.outcome.name(), run.why);
    // Whoever may read one device sees its history, and why a run failed may tell of another.
    let data = if run.outcome == RunOutcome::Failed {
        Fields::new()
    } else {
        fields! { "why": run.why }
    };
    let cause = Cause::Actor(Arc::new(rule.actor()));
    let entry = Entry {
        outcome: Some(run.outcome.name().into()),
        ..Entry::new(run.at.into(), text::json(&data, false), cause)
    };
    for id in rule.called_devices().into_iter().flat_map(DeviceId::parse) {
        let history = &gateway.directory.history.unsaved;
        history.record(&id, Kind::Run, &rule.name, entry.clone());
        let is_away = gateway.registry().get(&id).is_none_or(|listed| listed.hello.is_none());
        if is_away && let Some(KnownDevice { names, actions }) = rule.devices.get(&*id) {
            history.describe(&id, || {
                Some(Description { names: names.clone(), actions: actions.clone(), ..Description::default() })
            });
        }
    }
}

/// Returns true if a pause is on, or has been lifted between these two dates.
fn was_paused_since(gateway: &Gateway, due: i64, now: i64) -> bool {
    let date_of = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    gateway.pause.is_on()
        || gateway.pause.last_lifted().is_some_and(|lifted| (due + 1..=now).contains(&date_of(lifted)))
}
