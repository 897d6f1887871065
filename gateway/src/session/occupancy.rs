//! Occupying and releasing, on request and on the way to a control.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Arg, Call, Code, Failure, Fields, Hello, Operation, Outcome, Token, common, fields, ttl};
use tokio::time::{Instant, sleep};

use super::Session;
use crate::{
    directory::Recorder,
    failures,
    lease::{Lease, Refused, Use},
};

/// Clients give up on a call after a minute.
const MAX_WAIT: u32 = 50;
const POLL: Duration = Duration::from_millis(250);

/// `occupy` as callers see it, whatever the device declares.
pub fn occupy_operation() -> Operation {
    let ttl = "Seconds without a control after which the device is given back. The operator sets a cap.";
    Operation::new(common::OCCUPY, "")
        .arg(Arg::int("ttl", ttl).min(ttl::MIN).optional())
        .arg(Arg::number("wait", "Seconds to wait if another agent holds the device.").range(0..=MAX_WAIT).optional())
}

impl Session {
    pub(super) async fn occupy(
        &self,
        using: &Use<'_>,
        hello: &Hello,
        call: &Call,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        if !hello.is_exclusive() {
            return Ok(needless());
        }
        let config = &self.gateway.config;
        let asked = call.optional::<u64>("ttl")?.unwrap_or(config.auto_occupy_ttl.into());
        let ttl = asked.min(config.max_lease.into()) as u32;
        let wait = call.optional("wait")?.map_or(self.terms.wait, Duration::from_secs_f64);
        let mut result = when_free(wait, context, || using.occupy(ttl, recorder, context)).await?;
        if u64::from(ttl) < asked {
            result.insert("note".into(), format!("The lease was cut to the operator's cap of {ttl} s.").into());
        }
        Ok(result)
    }

    pub(super) async fn release(&self, lease: &Lease, hello: &Hello, recorder: &Recorder<'_>) -> Outcome {
        match lease.release(self.gateway.config.call_timeout, recorder).await {
            // A token that a person typed may be wrong while the device is still held.
            Some(Err(refusal)) if is_not_ours(&refusal) && !self.terms.is_given_tokens => {
                Ok(fields! { "event": "release", "note": "Your lease had already ended." })
            }
            Some(outcome) => outcome,
            // It left while this waited its turn. If it is back, the token has passed to another lease.
            None if lease.peer.link.gone.is_cancelled() => Err(failures::unreachable("the device has left")),
            None if hello.is_exclusive() => {
                Err(failures::own("no-token", "You do not hold this device, so there is nothing to release."))
            }
            None => Ok(needless()),
        }
    }

    pub(super) async fn secure(
        &self,
        using: &Use<'_>,
        cover: Duration,
        refused: Option<&Refused>,
        context: &Context,
    ) -> Result<Option<Token>, Failure> {
        let ttl = self.gateway.config.auto_occupy_ttl;
        Box::pin(when_free(self.terms.wait, context, || using.secure(ttl, cover, refused, context))).await
    }
}

/// Repeats `attempt` for up to `wait` while someone else holds the device.
async fn when_free<T, F>(wait: Duration, context: &Context, attempt: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let end = Instant::now() + wait;
    loop {
        let refusal = match attempt().await {
            Err(refusal) if is_not_ours(&refusal) => refusal,
            settled => return settled,
        };
        let left = end.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(refusal.with("next", "Someone else holds the device. Try later, or occupy it with `wait`."));
        }
        context.progress.report("Waiting for another agent to release the device.");
        context.cancel.run_until_cancelled(sleep(POLL.min(left))).await.ok_or_else(failures::cancelled)?;
    }
}

/// `unauthorized` too, which is the answer where the holder has our agent id, as another `ctl` does.
fn is_not_ours(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Occupied | Code::Unauthorized)
}

fn needless() -> Fields {
    fields! { "occupancy": "last-wins", "note": "This device takes commands from anyone, so nothing was sent." }
}
