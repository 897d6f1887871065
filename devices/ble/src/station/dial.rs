//! Makes and ends the links of one radio, one attempt at a time and within its slots.

use std::{future::pending, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use tokio::{
    sync::{MutexGuard, OwnedSemaphorePermit, broadcast},
    time::{sleep, timeout},
};

use super::{REQUEST_TIMEOUT, Station};
use crate::radio::{Error, Link, Notification};

/// A wait for a slot, or for a peripheral to accept, looks again after this.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl Station {
    pub fn has_free_slot(&self) -> bool {
        self.link_slots.available_permits() > 0
    }

    /// Waits for a free slot, and meanwhile asks idle links to give up theirs.
    pub async fn take_slot(&self) -> OwnedSemaphorePermit {
        loop {
            if let Ok(Ok(slot)) = timeout(POLL_INTERVAL, self.link_slots.clone().acquire_owned()).await {
                return slot;
            }
            self.slot_wanted.notify_waiters();
        }
    }

    /// Returns when a caller is waiting for a slot.
    pub async fn slot_wanted(&self) {
        self.slot_wanted.notified().await;
    }

    /// Makes one attempt to connect, and leaves no link behind if that fails. It must be run to its end.
    pub async fn connect(
        &self,
        address: Address,
        notifications: broadcast::Sender<Notification>,
    ) -> Result<Arc<dyn Link>, Error> {
        let mut dial_guard = Some(self.dial_lock.lock().await);
        let attempt = self.attempt(address, notifications, &mut dial_guard);
        let outcome = match self.closing.run_until_cancelled(attempt).await {
            Some(outcome) => outcome,
            None => Err(Error::Unavailable("this program is stopping".into())),
        };
        if outcome.is_err() {
            self.disconnect(address).await;
        }
        outcome
    }

    /// Ends our link to the peripheral, or our attempt to make one.
    pub async fn disconnect(&self, address: Address) {
        let radio = self.radio.clone();
        let request = async move { radio.disconnect(address).await };
        let exiting = async {
            self.closing.cancelled().await;
            sleep(self.parameters.exit_timeout).await;
        };
        tokio::select! {
            biased;
            outcome = self.call(REQUEST_TIMEOUT, "disconnecting", request) => {
                if let Err(error) = outcome {
                    tracing::debug!("disconnecting from {address}: {error}");
                }
            }
            () = exiting => {}
        }
    }

    /// Connects with the scan paused. A slow attempt gives way in two stages: first it lets the scan go on, and once
    /// the peripheral has accepted, it drops `dial_guard` so that the next attempt can begin.
    async fn attempt(
        &self,
        address: Address,
        notifications: broadcast::Sender<Notification>,
        dial_guard: &mut Option<MutexGuard<'_, ()>>,
    ) -> Result<Arc<dyn Link>, Error> {
        let scan_pause = self.pause_scan().await;
        let radio = self.radio.clone();
        let request = async move { radio.connect(address, notifications).await };
        let give_way = async {
            sleep(self.parameters.max_scan_pause).await;
            drop(scan_pause);
            while !self.is_connected(address).await {
                sleep(POLL_INTERVAL).await;
            }
            *dial_guard = None;
        };
        let never_accepted = async {
            if timeout(self.parameters.accept_timeout, give_way).await.is_ok() {
                pending::<()>().await;
            }
        };
        tokio::select! {
            outcome = self.call(self.parameters.connect_timeout, "connecting", request) => outcome,
            () = never_accepted => Err(Error::TimedOut("connecting")),
        }
    }
}
