//! Giving a lease back: on request, when it is idle or its owner has left, and when its device has left and come back.

use std::{sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Outcome, Status, common, fields};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{AUTOMATIC, Lease, LeaseState};
use crate::directory::{DeviceHandle, Recorder};

/// The release of an idle lease is tried again after this delay, which doubles each time.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A release that failed as its owner left is repeated after these delays. A process that ends with its owner is gone
/// before the first.
const DEPARTURE_RETRY_SECONDS: [u64; 5] = [1, 4, 10, 20, 40];

impl Lease {
    /// Gives the device back because its owner asks, and returns `None` if it is not held. The token is kept until the
    /// device has said that the lease is over.
    pub async fn release(&self, timeout: Duration, recorder: &Recorder<'_>) -> Option<Outcome> {
        self.state.lock().releases_asked += 1;
        self.release_if(timeout, recorder, |_| true).await
    }

    /// Releases the device although no call asked for that, and records `why`. It takes `timeout` at most in all.
    pub async fn give_back(&self, why: &str, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        // Behind an unanswered `occupy` no release is sent, so none is recorded.
        let Ok(_turn) = timeout_at(deadline, self.turn.lock()).await else { return };
        let recorder = self.recorder(common::RELEASE, fields! { AUTOMATIC: why });
        match timeout_at(deadline, Box::pin(self.send_release(timeout, &recorder))).await {
            Ok(Some(outcome)) => recorder.finish(&ok_if_lease_ended(outcome)),
            Ok(None) => {}
            Err(_) => recorder.give_up(),
        }
    }

    /// Tries for another minute or so to give back the lease of an owner that has left, unless the device leaves too.
    /// The owner's leases stay in the table meanwhile, so that no release can end the lease of a namesake.
    pub fn give_back_later(self: &Arc<Self>) {
        let lease = self.clone();
        let owner_leases = self.owner_leases.upgrade();
        let timeout = self.device.directory().config.call_timeout;
        self.device.directory().spawn(async move {
            for seconds in DEPARTURE_RETRY_SECONDS {
                sleep(Duration::from_secs(seconds)).await;
                if lease.has_device_left() {
                    break;
                }
                lease.give_back_if("its owner left", timeout, |_| true).await;
                if !lease.is_held() {
                    break;
                }
            }
            drop(owner_leases);
        });
    }

    /// Gives the device back if `is_due` still holds when the turn comes. Returns true if a release was attempted.
    pub(super) async fn give_back_if(
        &self,
        why: &str,
        timeout: Duration,
        is_due: impl Fn(&LeaseState) -> bool,
    ) -> bool {
        let recorder = self.recorder(common::RELEASE, fields! { AUTOMATIC: why });
        let Some(outcome) = Box::pin(self.release_if(timeout, &recorder, is_due)).await else { return false };
        recorder.finish(&ok_if_lease_ended(outcome));
        true
    }

    async fn release_if(
        &self,
        timeout: Duration,
        recorder: &Recorder<'_>,
        is_due: impl Fn(&LeaseState) -> bool,
    ) -> Option<Outcome> {
        let _turn = self.turn.lock().await;
        if !is_due(&self.state.lock()) {
            return None;
        }
        self.send_release(timeout, recorder).await
    }

    /// Releases the device, and returns `None` if it is not held. The caller must have the turn.
    async fn send_release(&self, timeout: Duration, recorder: &Recorder<'_>) -> Option<Outcome> {
        let token = self.state.lock().hold.as_ref()?.token.clone();
        // It needs a context of its own, because the owner's has been cancelled by the time that the owner leaves.
        let context = Context::new(self.owner.clone(), timeout);
        let reply = self.device.control(&common::release(), token.as_ref(), timeout, recorder, &context).await;
        let outcome = reply.and_then(|reply| reply.outcome);
        if outcome.is_ok() || outcome.as_ref().is_err_and(shows_token_is_useless) {
            self.forget();
            self.changed.notify_one();
        }
        if let Ok(result) = &outcome {
            self.device.set_status(Status { holder: None, until: None, ..Status::read(result) });
        }
        Some(outcome)
    }

    /// Gives the lease back once it has been idle for its `ttl`, and keeps trying until the device has it.
    pub(super) async fn give_back_when_idle(self: Arc<Self>) {
        let timeout = self.device.directory().config.call_timeout;
        let is_idle = |state: &LeaseState| state.idle_deadline().is_some_and(|deadline| deadline <= Instant::now());
        let mut next_try = Instant::now();
        let mut retry_delay = FIRST_RETRY_DELAY;
        while let Some(idle_deadline) = self.next_idle_deadline() {
            tokio::select! {
                biased;
                () = self.device.link.gone.cancelled() => Box::pin(self.wait_for_device_to_return()).await,
                () = self.changed.notified() => {
                    next_try = Instant::now();
                    retry_delay = FIRST_RETRY_DELAY;
                }
                () = sleep_until(idle_deadline.max(next_try)) => {
                    if self.give_back_if("it was idle", timeout, is_idle).await {
                        next_try = Instant::now() + retry_delay;
                        retry_delay = MAX_RETRY_DELAY.min(2 * retry_delay);
                    }
                }
            }
        }
    }

    /// Returns the time for which the idle task should wait. If there is none, the task is noted as ended.
    fn next_idle_deadline(&self) -> Option<Instant> {
        let max_lease = u64::from(self.device.directory().config.max_lease);
        let mut state = self.state.lock();
        // By then the device has ended the lease itself, or it never will.
        if state.running_calls == 0 && state.last_control.elapsed().as_secs() > 2 * max_lease {
            state.hold = None;
        }
        state.has_idle_task = state.hold.is_some();
        state.idle_deadline()
    }

    /// Keeps the token for as long as the device may honour it. A device that has dropped off the list may only be out
    /// of range, and without the token its own holder would be locked out with everyone else.
    async fn wait_for_device_to_return(&self) {
        let directory = self.device.directory();
        let deadline = {
            let state = self.state.lock();
            match &state.hold {
                Some(hold) => hold.expires.max(state.last_control + hold.granted),
                None => Instant::now(),
            }
        };
        let returned_device = || match directory.registry().get(&self.device.id) {
            Some(entry) if entry.hello.is_some() => Some(DeviceHandle::new(directory, entry)),
            _ => None,
        };
        if let Ok(device) = timeout_at(deadline, directory.until(returned_device)).await
            && let Some(leases) = self.owner_leases.upgrade()
        {
            self.pass_to(&leases.get_or_create(&device));
        }
        self.forget();
    }

    /// Hands the token to the lease of the device that has come back, if that says that this owner still holds it.
    pub(super) fn pass_to(&self, successor: &Arc<Self>) {
        let is_still_ours = successor.device.entry(|entry| entry.status.holder.as_deref() == Some(&self.owner));
        if !is_still_ours.unwrap_or(false) || successor.is_held() {
            return;
        }
        let Some(hold) = self.state.lock().hold.take() else { return };
        if let Some(token) = &hold.token {
            successor.device.link.remember(token);
        }
        successor.set_hold(hold);
        let last_control = self.state.lock().last_control;
        successor.state.lock().last_control = last_control;
    }
}

/// Turns the refusal of a clean-up into a success, where it only says that the lease had already ended. A device that
/// ends a lease on time often does so a moment before the gateway gives it back.
pub(crate) fn ok_if_lease_ended(outcome: Outcome) -> Outcome {
    match outcome {
        Err(refusal) if matches!(refusal.code, Code::Unauthorized | Code::Occupied) => Ok(Fields::new()),
        outcome => outcome,
    }
}

/// Returns true if the refusal of a `release` shows that the token is of no more use.
fn shows_token_is_useless(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Unauthorized | Code::Occupied | Code::UnknownAction)
}
