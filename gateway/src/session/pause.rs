//! Holding back the controls that were asked for before or during a pause.

use bmahs_device::Context;
use bmahs_protocol::{Failure, GatewayReason};
use tokio::time::{Instant, sleep};

use super::Session;
use crate::pause;

impl Session {
    /// Fails if agents are paused, or have been since a control was `asked` for.
    pub(crate) fn check_pause(&self, asked: Instant) -> Result<(), Failure> {
        if self.terms.is_operator { Ok(()) } else { self.gateway.pause.check(asked) }
    }

    /// Runs a control unless agents are paused, and cancels it if they come to be. It may be waiting for a person, a
    /// lease or its turn, or have many steps to go. This only ends the wait: the last check is what holds it back.
    pub(super) async fn unless_paused<T>(
        &self,
        context: &Context,
        control: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        // Looking at the files costs several system calls, and the last check looks anyway.
        if !self.terms.is_operator {
            self.gateway.pause.check_as_last_seen(context.asked)?;
        }
        self.until_paused(context, || true, control).await
    }

    /// Runs `work`, and cancels `context` if a pause comes and the work then turns out to be for a control.
    pub(super) async fn until_paused<T>(
        &self,
        context: &Context,
        is_control: impl Fn() -> bool,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut work = std::pin::pin!(work);
        while !context.cancel.is_cancelled() {
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                () = sleep(pause::POLL) => {}
            }
            if let Err(refusal) = self.check_pause(context.asked)
                && is_control()
            {
                context.cancel.cancel();
                let is_unsent = |failure: &Failure| failure.gateway_reason() == Some(GatewayReason::Cancelled);
                return work.await.map_err(|failure| if is_unsent(&failure) { refusal } else { failure });
            }
        }
        work.await
    }
}
