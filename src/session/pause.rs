//! Holding controls back while the operator has paused agents.

use std::time::Duration;

use bmahs_protocol::{Failure, GatewayReason};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Session;
use crate::pause;

/// How often a waiting control or a running stream looks for a pause.
pub(super) const PAUSE_POLL: Duration = Duration::from_millis(200);

impl Session {
    pub(crate) fn is_paused(&self) -> bool {
        !self.terms.is_operator && self.gateway.pause.is_on()
    }

    /// Runs a control unless agents are paused, and cancels it if they come to be. It may be waiting for a person, a
    /// lease or its turn, or have many steps to go. This only ends the wait: the last check is what holds it back.
    pub(super) async fn unless_paused<T>(
        &self,
        cancel: &CancellationToken,
        control: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        if self.is_paused() {
            return Err(pause::refusal());
        }
        let mut control = std::pin::pin!(control);
        while !cancel.is_cancelled() {
            tokio::select! {
                biased;
                outcome = &mut control => return outcome,
                () = sleep(PAUSE_POLL) => {}
            }
            if self.is_paused() {
                cancel.cancel();
                let is_unsent = |failure: &Failure| failure.gateway_reason() == Some(GatewayReason::Cancelled);
                return control.await.map_err(|failure| if is_unsent(&failure) { pause::refusal() } else { failure });
            }
        }
        control.await
    }
}
