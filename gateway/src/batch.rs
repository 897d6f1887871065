//! Many calls at once: in order on one device, and in parallel across devices.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Code, DeviceId, Failure, Fields, Outcome, Status, common};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::{Instant, timeout};

use crate::{
    agent,
    directory::{DeviceHandle, Recorder},
    failures,
    lease::CallGuard,
    session::{CallArgs, CallReport, CallTarget, Intent, PlannedCall, Session},
    text,
};

pub const MAX_BATCH: usize = 1000;
/// Each device that is being called takes a descriptor.
pub(crate) const MAX_PARALLEL_DEVICES: usize = 128;
/// Results beyond this are dropped. A model is shown only the outcomes even of a batch that has far fewer bytes.
const MAX_RESULT_BYTES: usize = 1 << 20;
/// Only this many unknown devices get candidates, since those cost a look at every device.
const MAX_EXPLAINED_MISSES: usize = 8;
/// A batch waits this long for a device to answer its release. The release goes on after that.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// What becomes of the leases that a batch's controls take. A lease that the owner had before, or that a step `occupy`
/// asks for, is kept either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TakenLeases {
    /// Each device is given back after its last step.
    GiveBack,
    Keep,
}

pub struct BatchStep {
    pub device: String,
    pub action: String,
    pub args: Fields,
}

/// The device that each name in a batch selects, or why it selects none.
type ResolvedNames<'a> = HashMap<&'a str, Result<DeviceHandle, Failure>>;

/// The steps for one device, each with its index in the batch.
struct DeviceQueue<'a> {
    device: &'a DeviceHandle,
    steps: Vec<(usize, &'a BatchStep)>,
}

/// Returns one report for each step, in their order. If an approval is refused, nothing is sent.
pub async fn run(
    session: &Session,
    steps: &[BatchStep],
    leases: TakenLeases,
    context: &Context,
) -> Result<Vec<CallReport>, Failure> {
    let devices = resolve_all(session, steps, context).await;
    run_resolved(session, steps, &devices, leases, context).await
}

/// Does what [`run`] does, for a caller who has found the device of each step itself.
pub(crate) async fn run_resolved(
    session: &Session,
    steps: &[BatchStep],
    devices: &ResolvedNames<'_>,
    leases: TakenLeases,
    context: &Context,
) -> Result<Vec<CallReport>, Failure> {
    let context = approve_all(session, steps, devices, context).await?;

    // The queues go by device and not by spelling: one step may give the id, and the next the name.
    let mut queues = HashMap::<&DeviceId, DeviceQueue>::new();
    let mut reports = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        match &devices[step.device.as_str()] {
            Ok(device) => {
                let queue = queues.entry(&device.id).or_insert(DeviceQueue { device, steps: Vec::new() });
                queue.steps.push((index, step));
            }
            Err(failure) => reports.push((index, refuse_unresolved_step(session, step, failure.clone()))),
        }
    }
    let result_bytes = AtomicUsize::new(0);
    let runs: Vec<_> =
        queues.into_values().map(|queue| run_queue(session, queue, leases, &result_bytes, &context)).collect();
    let mut running = stream::iter(runs).buffer_unordered(MAX_PARALLEL_DEVICES);
    while let Some(done) = running.next().await {
        reports.extend(done);
        context.progress.report(format!("{} of {} calls are done.", reports.len(), steps.len()));
    }
    reports.sort_by_key(|(index, _)| *index);
    Ok(reports.into_iter().map(|(_, report)| report).collect())
}

async fn resolve_all<'a>(session: &Session, steps: &'a [BatchStep], context: &Context) -> ResolvedNames<'a> {
    let mut names: Vec<_> = steps.iter().map(|step| step.device.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let resolving: Vec<_> = names.iter().map(|name| session.try_resolve(name, context)).collect();
    let results = join_all(resolving).await;

    let mut devices = HashMap::new();
    let mut explained_misses = 0;
    for (name, result) in names.into_iter().zip(results) {
        let device = match result {
            Ok(Some(device)) => Ok(device),
            Ok(None) if explained_misses < MAX_EXPLAINED_MISSES => {
                explained_misses += 1;
                Err(session.not_found(name))
            }
            Ok(None) => Err(Failure::bad_arg("No one device has that id or name.")),
            Err(failure) => Err(failure),
        };
        devices.insert(name, device);
    }
    devices
}

/// Asks about all the steps at once and first, since asking in the middle would have some clients send the whole batch
/// again. Returns the context in which to run them. A refusal is recorded for every step.
async fn approve_all(
    session: &Session,
    steps: &[BatchStep],
    devices: &ResolvedNames<'_>,
    context: &Context,
) -> Result<Context, Failure> {
    let is_paused = session.check_pause(context.asked).is_err();
    let mut calls = Vec::new();
    for step in steps {
        // Nobody is asked about a step that will be refused anyway.
        if let Ok(device) = &devices[step.device.as_str()]
            && session.policy.permits(&device.id, &step.action)
            && (!is_paused || session.is_read(device, &step.action))
        {
            calls.push(PlannedCall { device, action: &step.action, args: &step.args });
        }
    }
    let approved = session.approve_in_advance(calls, context).await;
    if let Err(refusal) = &approved {
        for step in steps {
            match &devices[step.device.as_str()] {
                Ok(device) => refuse_step(session, device, step, refusal.clone(), context),
                Err(failure) => refuse_unresolved_step(session, step, failure.clone()),
            };
        }
    }
    approved
}

/// Runs one device's steps in order. After a failure it skips the rest.
async fn run_queue(
    session: &Session,
    queue: DeviceQueue<'_>,
    leases: TakenLeases,
    result_bytes: &AtomicUsize,
    context: &Context,
) -> Vec<(usize, CallReport)> {
    let device = queue.device;
    let intent = match leases {
        TakenLeases::GiveBack => Intent::AnyWithoutKeeping,
        TakenLeases::Keep => Intent::Any,
    };
    // The queue counts as one long call, so that the device is not given back between two steps.
    let guard = session.lease_on(device).begin_read();
    let mut reports = Vec::new();
    let mut has_failed = false;
    let mut has_controlled = false;
    for (index, step) in queue.steps {
        let context = &Context { deadline: Instant::now() + session.config().call_timeout, ..context.clone() };
        let refusal = if has_failed {
            Some(failures::own("skipped", "Not sent, because an earlier call to this device failed.").retryable(true))
        } else if has_controlled && is_last_wins_control(session, device, &step.action) {
            detect_interruption(session, device, context).await
        } else {
            None
        };
        let mut report = match refusal {
            Some(refusal) => refuse_step(session, device, step, refusal, context),
            None => {
                let args = CallArgs::Json(&step.args);
                session.call(CallTarget::Resolved(device), &step.action, args, intent, context).await
            }
        };
        limit_result_size(&mut report.outcome, result_bytes);
        has_failed |= report.outcome.is_err();
        has_controlled |= is_last_wins_control(session, device, &step.action);
        reports.push((index, report));
    }
    give_back_unless_kept(session, guard).await;
    reports
}

/// Ends a queue's use of its lease. A device that has fallen silent does not hold up the batch's results.
async fn give_back_unless_kept(session: &Session, guard: CallGuard) {
    let mut finishing = Box::pin(guard.finish(false));
    if timeout(RELEASE_WAIT, &mut finishing).await.is_err() {
        session.spawn(finishing);
    }
}

/// Records and reports a step that never reached the call path.
fn refuse_step(
    session: &Session,
    device: &DeviceHandle,
    step: &BatchStep,
    refusal: Failure,
    context: &Context,
) -> CallReport {
    let outcome = Err(refusal);
    let actor = session.actor(context).clone();
    Recorder::new(device, &session.owner, Some(actor), &step.action, step.args.clone()).finish(&outcome);
    CallReport::without_secrets(device, &step.action, outcome, Vec::new())
}

fn refuse_unresolved_step(session: &Session, step: &BatchStep, failure: Failure) -> CallReport {
    session.record_refusal(&step.device, &step.action, CallArgs::Json(&step.args), failure)
}

/// Returns true if `action` is a control of a last-wins device that can say who controlled it last.
fn is_last_wins_control(session: &Session, device: &DeviceHandle, action: &str) -> bool {
    let Ok(Some(hello)) = device.entry(|entry| entry.hello.clone()) else { return false };
    let Some(operation) = hello.operation(action) else { return false };
    let is_control = !common::contains(action) && !session.policy.is_read_only(&device.id, operation);
    is_control && !hello.is_exclusive() && hello.operation(common::WHO).is_some()
}

/// Returns a refusal if another agent has controlled the device since our previous step. Nothing stops that on a
/// last-wins device, and our sequence then no longer holds.
async fn detect_interruption(session: &Session, device: &DeviceHandle, context: &Context) -> Option<Failure> {
    let context = session.with_owner_check(context.clone());
    let reply = device.call(&common::who(), None, session.config().call_timeout, &context).await.ok()?;
    let holder = Status::read(&reply.outcome.ok()?).holder?;
    // Some devices take a read for a control, and a person who looks on must not break a batch.
    if holder == *session.owner || agent::is_viewer(&holder) {
        return None;
    }
    let message = "Not sent, because another agent has controlled this device since the previous call.";
    Some(Failure::new(Code::Occupied, message).with("holder", holder))
}

/// Adds an outcome's size to `result_bytes`. Once that is over the limit, an outcome keeps only whether and why it failed.
fn limit_result_size(outcome: &mut Outcome, result_bytes: &AtomicUsize) {
    if result_bytes.load(Relaxed) <= MAX_RESULT_BYTES {
        let size = match outcome {
            Ok(result) => text::json_len(result),
            Err(failure) => failure.message.len() + text::json_len(&failure.extra),
        };
        result_bytes.fetch_add(size, Relaxed);
        return;
    }
    match outcome {
        Ok(result) => *result = Fields::new(),
        Err(failure) => {
            failure.message = text::cut(&failure.message, 400).into_owned();
            *failure.extra = Fields::new();
        }
    }
}
