//! What becomes of a lease while no call uses it.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Lease, State};
use crate::directory::DeviceHandle;

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(60);

impl Lease {
    /// Gives the lease back once it has been idle for its `ttl`, and keeps trying until the device has it.
    pub(super) async fn watch(self: Arc<Self>) {
        let config = &self.peer.directory().config;
        let (mut not_before, mut pause) = (Instant::now(), FIRST_RETRY);
        loop {
            let due_at = {
                let mut state = self.state.lock();
                // By then the device has ended the lease itself, or it never will.
                if state.running == 0 && state.last_control.elapsed().as_secs() > 2 * u64::from(config.max_lease) {
                    state.held = None;
                }
                state.is_watched = state.held.is_some();
                let Some(due_at) = state.due() else { return };
                due_at
            };
            tokio::select! {
                biased;
                () = self.peer.link.gone.cancelled() => Box::pin(self.await_return()).await,
                () = self.changed.notified() => (not_before, pause) = (Instant::now(), FIRST_RETRY),
                () = sleep_until(due_at.max(not_before)) => {
                    let is_due = |state: &State| state.due().is_some_and(|due| due <= Instant::now());
                    if self.give_back_if("it was idle", config.call_timeout, is_due).await {
                        (not_before, pause) = (Instant::now() + pause, LAST_RETRY.min(2 * pause));
                    }
                }
            }
        }
    }

    /// Hands the token on, if the device that has come back says that this owner still holds it.
    pub(super) fn pass_to(&self, heir: &Arc<Self>) {
        let is_ours = heir.peer.entry(|entry| entry.status.holder.as_deref() == Some(&self.owner)).unwrap_or(false);
        let Some(held) = self.state.lock().held.take_if(|_| is_ours && !heir.is_held()) else { return };
        held.token.iter().for_each(|token| heir.peer.link.remember(token));
        heir.hold(held);
        let last_control = self.state.lock().last_control;
        heir.state.lock().last_control = last_control;
    }

    /// A device that has dropped off the list may only be out of range. Without the token its own holder would be
    /// locked out with everyone else, so that is kept for as long as the device may honour it.
    async fn await_return(&self) {
        let directory = self.peer.directory();
        let ends = {
            let state = self.state.lock();
            state.held.as_ref().map_or_else(Instant::now, |held| held.ends.max(state.last_control + held.granted))
        };
        let is_back = || {
            let registry = directory.registry();
            registry
                .get(&self.peer.id)
                .filter(|entry| entry.hello.is_some())
                .map(|entry| DeviceHandle::new(directory, entry))
        };
        if let Ok(peer) = timeout_at(ends, directory.until(is_back)).await
            && let Some(leases) = self.leases.upgrade()
        {
            self.pass_to(&leases.of(&peer));
        }
        self.forget();
    }
}
