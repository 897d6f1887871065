//! The calls `occupy` and `release`, when an owner asks for them.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Arg, Fields, Operation, Outcome, common, fields, ttl};

use super::{
    Session,
    call::BoundCall,
    send::{is_held_by_another, retry_while_held},
};
use crate::{directory::Recorder, failures, lease::CallGuard};

/// Clients give up on a call after a minute.
const MAX_WAIT_SECONDS: u32 = 50;

/// Returns `occupy` as callers see it, whatever the device declares.
pub fn occupy_operation() -> Operation {
    let about_ttl = "Idle seconds until it is given back.";
    let about_wait = "Seconds to wait for its holder.";
    Operation::new(common::OCCUPY, "")
        .arg(Arg::int("ttl", about_ttl).min(ttl::MIN).optional())
        .arg(Arg::number("wait", about_wait).range(0..=MAX_WAIT_SECONDS).optional())
}

impl Session {
    pub(super) async fn occupy(
        &self,
        guard: &CallGuard,
        bound: &BoundCall,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        if !bound.hello.is_exclusive() {
            return Ok(last_wins_result());
        }
        let config = self.config();
        let asked_ttl = bound.call.optional::<u64>("ttl")?.unwrap_or(config.auto_occupy_ttl.into());
        let ttl = asked_ttl.min(config.max_lease.into()) as u32;
        let wait = match bound.call.optional("wait")? {
            Some(seconds) => Duration::from_secs_f64(seconds),
            None => self.options.wait,
        };
        let mut result = retry_while_held(wait, context, || guard.occupy(ttl, recorder, context)).await?;
        if u64::from(ttl) < asked_ttl {
            result.insert("note".into(), format!("The lease was cut to the operator's cap of {ttl} s.").into());
        }
        Ok(result)
    }

    pub(super) async fn release(&self, bound: &BoundCall, recorder: &Recorder<'_>) -> Outcome {
        let lease = self.lease_on(&bound.device);
        match lease.release(self.config().call_timeout, recorder).await {
            // A token that a person typed may be wrong while the device is still held.
            Some(Err(refusal)) if is_held_by_another(&refusal) && !self.options.is_given_tokens => {
                Ok(fields! { "event": "release", "note": "Your lease had already ended." })
            }
            Some(outcome) => outcome,
            // The device left while this waited its turn. If it is back, the token has passed to another lease.
            None if lease.has_device_left() => Err(failures::unreachable("the device has left")),
            None if bound.hello.is_exclusive() => {
                Err(failures::own("no-token", "You do not hold this device, so there is nothing to release."))
            }
            None => Ok(last_wins_result()),
        }
    }
}

/// Returns the result of `occupy` or `release` on a device that needs neither.
fn last_wins_result() -> Fields {
    fields! { "occupancy": "last-wins", "note": "This device takes commands from anyone, so nothing was sent." }
}
