//! The steps of the call path that reach the device: lease, and send.

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Hello, Outcome, Status, Token, common};
use serde_json::Value;
use tokio::time::Instant;

use super::{Session, call::Request};
use crate::{
    directory::{DeviceHandle, Recorder},
    failures,
    lease::{Lease, Use, send_with_token},
};

impl Session {
    /// Keeps the lease in use while the request is sent. Each write on the way makes the last check of `context`.
    pub(super) async fn lease_and_send(
        &self,
        lease: &Arc<Lease>,
        request: &Request,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        let Request { peer, hello, call, plan, .. } = request;
        let is_control = !request.is_read;
        let using = if is_control { lease.begin() } else { lease.begin_read() };
        let outcome = match &plan.subject {
            _ if call.action() == common::OCCUPY => Box::pin(self.occupy(&using, hello, call, recorder, context)).await,
            Some(subject) if is_control => {
                let sending = self.send(lease, &using, request, recorder, context);
                Box::pin(self.holding(subject, plan, context, sending)).await
            }
            _ => self.send(lease, &using, request, recorder, context).await,
        };
        if is_control {
            *self.last_control.lock() = Instant::now();
        }
        using.finish(is_control && !is_stopped(&outcome, context)).await;
        match outcome {
            Ok(result) if common::is_query(call.action()) => Ok(self.queried(peer, hello, call.action(), result)),
            Err(lost) if request.is_read && lost.code == Code::OutcomeUnknown => Err(lost.retryable(true)),
            outcome => outcome,
        }
    }

    async fn send(
        &self,
        lease: &Arc<Lease>,
        using: &Use<'_>,
        request: &Request,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        let Request { peer, hello, call, plan, .. } = request;
        let config = &self.gateway.config;
        let is_query = common::is_query(call.action());
        let confirmation = hello.security.confirmation(call.action());
        let cover = confirmation.unwrap_or_default() + plan.lasts;
        // Occupying locks others out, so an owner who may only read does not do it even for a read.
        let may_occupy = hello.is_exclusive()
            && !is_query
            && !self.policy.rights.read_only
            && (config.auto_occupy || lease.is_held());

        let token = if is_query {
            None
        } else if request.is_read || !hello.is_exclusive() {
            lease.token()
        } else if may_occupy {
            self.secure(using, cover, None, context).await?
        } else {
            return Err(failures::unoccupied());
        };
        if confirmation.is_some() {
            context.progress.report("Waiting for a person to confirm at the device.");
        }
        let wait = cover + config.call_timeout;
        let send = |token: Option<Token>| async move {
            let mut reply = if request.is_read {
                peer.call(call, token.as_ref(), wait, context).await?
            } else {
                peer.control(call, token.as_ref(), wait, recorder, context).await?
            };
            if let Some(issued) = reply.token.take()
                && token.as_ref() != Some(&issued)
            {
                lease.adopt(issued, config.auto_occupy_ttl);
            }
            Ok(reply)
        };
        let occupy = |refused| async move { self.secure(using, cover, Some(&refused), context).await };
        let (reply, _) = send_with_token(token, may_occupy, send, occupy).await?;
        reply.outcome
    }

    /// Learns from a common method's result, and leaves out of it the operations that policy denies.
    fn queried(&self, peer: &DeviceHandle, hello: &Hello, action: &str, mut result: Fields) -> Fields {
        if action != common::INFO {
            peer.set_status(Status::read(&result));
        }
        let name = |item: &Value| item.get("name").unwrap_or(item).as_str().unwrap_or_default().to_owned();
        for (key, value) in &mut result {
            let Some(items) = value.as_array_mut() else { continue };
            if matches!(&**key, "operations" | "ops") && items.iter().any(|item| hello.operation(&name(item)).is_none())
            {
                self.gateway.directory.update(|registry| registry.reread(&peer.id));
            }
            if matches!(&**key, "operations" | "ops" | "capabilities" | "caps") {
                items.retain(|item| self.policy.offers(hello, &name(item)));
            }
        }
        result
    }
}

/// Returns true if the call was cancelled or held back. A lease that was taken only for it is then given back at once.
pub(super) fn is_stopped<T>(outcome: &Result<T, Failure>, context: &Context) -> bool {
    context.cancel.is_cancelled() || outcome.as_ref().is_err_and(failures::is_withheld)
}
