//! Makes and ends the links of one radio, one attempt at a time and within its slots.

use std::{future::pending, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use tokio::{
    sync::{MutexGuard, OwnedSemaphorePermit, broadcast},
    time::{sleep, timeout},
};

use super::{REQUEST_TIMEOUT, Station, Status};
use crate::radio::{Error, Link, Notification, Slots};

/// A wait for a slot, or for a peripheral to accept, looks again after this.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SLOT_RELEASE_DELAY: Duration = Duration::from_millis(20);

impl Station {
    /// Returns how many links the radio can hold, and how many more it can take now.
    pub fn slots(&self) -> Slots {
        let own_limit = self.parameters.link_slots;
        let taken = own_limit - self.link_slots.available_permits();
        // The radio counts the links of other programs too, but not our attempts that have yet to reach it.
        let told = self.radio.slots().unwrap_or(Slots { free: own_limit, limit: own_limit });
        let limit = told.limit.min(own_limit);
        Slots { free: told.free.min(limit.saturating_sub(taken)), limit }
    }

    /// Returns false for a radio that only listens.
    pub fn can_connect(&self) -> bool {
        self.slots().limit > 0
    }

    /// Waits for a free slot, and meanwhile asks idle links to give up theirs.
    pub async fn take_slot(&self) -> OwnedSemaphorePermit {
        loop {
            if self.slots().free > 0
                && let Ok(slot) = self.link_slots.clone().try_acquire_owned()
            {
                return slot;
            }
            sleep(POLL_INTERVAL).await;
            if self.slots().free == 0 {
                self.slot_wanted.notify_waiters();
                // An idle link closes at once, and its slot should not wait a whole round.
                sleep(SLOT_RELEASE_DELAY).await;
            }
        }
    }

    /// Asks idle links to close, and returns true once the radio has none. Returns false after `limit`.
    pub async fn close_idle_links(&self, limit: Duration) -> bool {
        let closing = async {
            while self.link_slots.available_permits() < self.parameters.link_slots {
                self.slot_wanted.notify_waiters();
                sleep(POLL_INTERVAL).await;
            }
        };
        timeout(limit, closing).await.is_ok()
    }

    /// Ends the scan and every link, and leaves the radio as it was found.
    pub async fn shut_down(&self) {
        self.closing.cancel();
        self.set_status(Status::Down(not_in_use()));
        let all_slots = self.link_slots.acquire_many(self.parameters.link_slots as u32);
        _ = timeout(REQUEST_TIMEOUT, all_slots).await;
        let radio = self.radio.clone();
        let request = async move {
            radio.close().await;
            Ok(())
        };
        _ = self.call(REQUEST_TIMEOUT, "closing the radio", request).await;
    }

    /// Returns when a caller is waiting for a slot.
    pub async fn slot_wanted(&self) {
        self.slot_wanted.notified().await;
    }

    /// Makes one attempt to connect, and leaves no link behind if that fails. It must be run to its end.
    pub async fn connect(
        &self,
        address: Address,
        is_bonded: bool,
        notifications: broadcast::Sender<Notification>,
    ) -> Result<Arc<dyn Link>, Error> {
        let mut dial_guard = Some(self.dial_lock.lock().await);
        let attempt = self.attempt(address, is_bonded, notifications, &mut dial_guard);
        let outcome = tokio::select! {
            biased;
            () = self.closing.cancelled() => Err(not_in_use()),
            outcome = attempt => outcome,
            // Another radio can then be tried in the time that is left.
            error = self.goes_down() => Err(error),
        };
        if outcome.is_err() {
            self.disconnect(address).await;
        }
        outcome
    }

    /// Finishes when the radio is next found to be down.
    async fn goes_down(&self) -> Error {
        let mut status = self.status.subscribe();
        loop {
            _ = status.changed().await;
            if let Status::Down(error) = &*status.borrow_and_update() {
                return Error::Unavailable(error.cause());
            }
        }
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

    /// Waits until an unanswered write can no longer arrive after the next one, which may go through another radio.
    pub async fn outwait_writes(&self, address: Address) {
        let radio = self.radio.clone();
        let request = async move {
            radio.outwait_writes(address).await;
            Ok(())
        };
        _ = self.call(REQUEST_TIMEOUT * 2, "ending a write", request).await;
    }

    /// Connects with the scan paused. A slow attempt gives way in two stages: first it lets the scan go on, and once
    /// the peripheral has accepted, it drops `dial_guard` so that the next attempt can begin.
    async fn attempt(
        &self,
        address: Address,
        is_bonded: bool,
        notifications: broadcast::Sender<Notification>,
        dial_guard: &mut Option<MutexGuard<'_, ()>>,
    ) -> Result<Arc<dyn Link>, Error> {
        let scan_pause = self.pause_scan().await;
        let radio = self.radio.clone();
        let request = async move {
            let link = radio.connect(address, notifications).await?;
            if is_bonded {
                radio.resume_bond(address).await?;
            }
            Ok(link)
        };
        let give_way = async {
            sleep(self.parameters.max_scan_pause).await;
            drop(scan_pause);
            while !self.is_connected(address, REQUEST_TIMEOUT).await {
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

fn not_in_use() -> Error {
    Error::Unavailable("this program is stopping, or no longer uses that radio".into())
}
