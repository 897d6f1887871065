//! Many calls at once: in order on one device, and in parallel across devices.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Outcome, Status, common};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::Instant;

use crate::{
    agent,
    directory::{DeviceHandle, Recorder},
    failures,
    session::{Args, Intent, Report, Session, Target},
    text,
};

pub const MAX_BATCH: usize = 1000;
/// Each takes a descriptor.
const PARALLEL: usize = 128;
/// Bytes of results. A model is shown only the outcomes of a batch that has far fewer.
const MAX_KEPT: usize = 1 << 20;

/// Unknown devices that get candidates. Each costs a look at every device.
const EXPLAINED: usize = 8;

pub struct Step {
    pub device: String,
    pub action: String,
    pub args: Fields,
}

/// Returns one report for each step, in their order. If an approval is refused, nothing is sent.
pub async fn run(session: &Session, steps: &[Step], context: &Context) -> Result<Vec<Report>, Failure> {
    // By device and not by spelling: one step may give the id, and the next the name.
    let mut spellings: Vec<_> = steps.iter().map(|step| &*step.device).collect();
    spellings.sort_unstable();
    spellings.dedup();
    let resolving: Vec<_> = spellings.iter().map(|wanted| session.locate(wanted, context)).collect();
    let mut explanations = 0..EXPLAINED;
    let explain = |(wanted, located): (_, Result<Option<DeviceHandle>, Failure>)| {
        let missing = || {
            explanations
                .next()
                .map_or_else(|| Failure::bad_arg("No one device has that id or name."), |_| session.not_found(wanted))
        };
        (wanted, located.and_then(|peer| peer.ok_or_else(missing)))
    };
    let peers: HashMap<_, _> = spellings.iter().copied().zip(join_all(resolving).await).map(explain).collect();

    // All at once and first: asking in the middle would have some clients send the whole batch again.
    let is_paused = session.check_pause(context.asked).is_err();
    let mut asked = Vec::new();
    for step in steps {
        // Nobody is asked about a step that will be refused anyway.
        if let Ok(peer) = &peers[&*step.device]
            && session.policy.permits(&peer.id, &step.action)
            && (!is_paused || session.is_read(peer, &step.action))
        {
            asked.push((peer, &*step.action, &step.args));
        }
    }
    let context = &match session.approve(&asked, context).await {
        Ok(approved) => approved,
        Err(refusal) => {
            for step in steps {
                match &peers[&*step.device] {
                    Ok(peer) => refuse_step(session, peer, step, refusal.clone()),
                    Err(failure) => unresolved_step(session, step, failure.clone()),
                };
            }
            return Err(refusal);
        }
    };

    let (mut reports, mut queues) = (Vec::new(), HashMap::<_, (&DeviceHandle, Vec<_>)>::new());
    for (index, step) in steps.iter().enumerate() {
        match &peers[&*step.device] {
            Ok(peer) => queues.entry(&peer.id).or_insert((peer, Vec::new())).1.push((index, step)),
            Err(failure) => reports.push((index, unresolved_step(session, step, failure.clone()))),
        }
    }
    let kept = AtomicUsize::new(0);
    let running: Vec<_> =
        queues.into_values().map(|(peer, queue)| in_order(session, peer, queue, &kept, context)).collect();
    let mut running = stream::iter(running).buffer_unordered(PARALLEL);
    while let Some(done) = running.next().await {
        reports.extend(done);
        context.progress.report(format!("{} of {} calls are done.", reports.len(), steps.len()));
    }
    reports.sort_by_key(|(index, _)| *index);
    Ok(reports.into_iter().map(|(_, report)| report).collect())
}

async fn in_order(
    session: &Session,
    peer: &DeviceHandle,
    queue: Vec<(usize, &Step)>,
    kept: &AtomicUsize,
    context: &Context,
) -> Vec<(usize, Report)> {
    let (mut reports, mut has_failed, mut has_controlled) = (Vec::new(), false, false);
    for (index, step) in queue {
        let context = &Context { deadline: Instant::now() + session.gateway.config.call_timeout, ..context.clone() };
        let refusal = if has_failed {
            Some(failures::own("skipped", "Not sent, because an earlier call to this device failed.").retryable(true))
        } else if has_controlled && is_open_control(session, peer, &step.action) {
            interruption(session, peer, context).await
        } else {
            None
        };
        let mut report = match refusal {
            Some(refusal) => refuse_step(session, peer, step, refusal),
            None => {
                session.call(Target::Resolved(peer), &step.action, Args::Json(&step.args), Intent::Any, context).await
            }
        };
        lighten(&mut report.outcome, kept);
        has_failed |= report.outcome.is_err();
        has_controlled |= is_open_control(session, peer, &step.action);
        reports.push((index, report));
    }
    reports
}

/// Records and reports a step that never reached the call path.
fn refuse_step(session: &Session, peer: &DeviceHandle, step: &Step, refusal: Failure) -> Report {
    let outcome = Err(refusal);
    Recorder::new(peer, &session.owner, &step.action, step.args.clone()).finish(&outcome);
    session.report(peer, &step.action, outcome, Vec::new())
}

fn unresolved_step(session: &Session, step: &Step, failure: Failure) -> Report {
    session.record_refusal(&step.device, &step.action, Args::Json(&step.args), failure)
}

/// Whether `action` is a control of a last-wins device that can say who controlled it last.
fn is_open_control(session: &Session, peer: &DeviceHandle, action: &str) -> bool {
    let Ok(Some(hello)) = peer.entry(|entry| entry.hello.clone()) else { return false };
    let is_control = hello.operation(action).is_some_and(|operation| !session.policy.is_read_only(&peer.id, operation));
    is_control && !common::contains(action) && !hello.is_exclusive() && hello.operation(common::WHO).is_some()
}

/// Nothing stops another agent from stepping in on a last-wins device, and then our sequence no longer holds.
async fn interruption(session: &Session, peer: &DeviceHandle, context: &Context) -> Option<Failure> {
    let context = session.with_owner_check(context.clone());
    let reply = peer.call(&common::who(), None, session.gateway.config.call_timeout, &context).await.ok()?;
    // Some devices take a read for a control, and a person who looks on must not break a batch.
    let is_other = |holder: &String| *holder != *session.owner && !agent::is_viewer(holder);
    let holder = Status::read(&reply.outcome.ok()?).holder.filter(is_other)?;
    let message = "Not sent, because another agent has controlled this device since the previous call.";
    Some(Failure::new(Code::Occupied, message).with("holder", holder))
}

/// Counts an outcome, and once enough has been `kept` leaves it no more than whether and why it failed.
fn lighten(outcome: &mut Outcome, kept: &AtomicUsize) {
    let is_full = kept.load(Relaxed) > MAX_KEPT;
    let (fields, prose) = match outcome {
        Ok(fields) => (fields, 0),
        Err(Failure { message, extra, .. }) => {
            if is_full {
                *message = text::cut(message, 400).into_owned();
            }
            (&mut **extra, message.len())
        }
    };
    if is_full {
        *fields = Fields::new();
    } else {
        kept.fetch_add(prose + text::json_len(fields), Relaxed);
    }
}
