//! A link while it lasts. It is closed when it is idle, in doubt, or wanted by another process.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, broadcast, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::Central;
use crate::{
    clock::Time,
    radio::{Claim, Handle, Link, Notification},
    station::{REQUEST_TIMEOUT, Station},
};

/// A waiting caller asks the system this often whether the link still stands. That sends nothing to the peripheral.
pub const LINK_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// An unused link is closed after this, since it drains a battery and locks out the maker's app.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A link's task looks this often whether the link is still needed.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A process that waits for a peripheral asks again within this, so we do not take it back sooner.
const HANDOVER_DELAY: Duration = Duration::from_millis(300);

/// Callers of one peripheral take their turns here, in the order in which they came. It holds the latest link.
pub type LinkQueue = tokio::sync::Mutex<Option<Arc<LiveLink>>>;
pub type LinkTurn = OwnedMutexGuard<Option<Arc<LiveLink>>>;

/// A link is shared by one caller after another, and by any number of subscribers.
pub struct LiveLink {
    pub address: Address,
    /// Every request on the link goes through the station that made it.
    pub station: Arc<Station>,
    pub link: Arc<dyn Link>,
    pub made_at: Instant,
    pub last_used: Mutex<Instant>,
    /// The peripheral last showed at this moment that it hears us.
    pub last_answered: Mutex<Instant>,
    pub holds: watch::Sender<Holds>,
    /// This counts the subscribers of each characteristic that is switched on. One whose last subscriber has left
    /// stays here with zero until it has been switched off.
    pub subscribers: Mutex<HashMap<Handle, usize>>,
    pub notifications: broadcast::Sender<Notification>,
    /// This is cancelled once the link must not be used any more.
    pub retired: CancellationToken,
    /// This is cancelled once the link has ended, and a new one may be made.
    pub closed: CancellationToken,
}

/// This keeps count of the [`Hold`](super::Hold)s on a link.
#[derive(Default)]
pub struct Holds {
    pub count: usize,
    /// A holder last said at this moment that it was done with the link.
    pub released_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum CloseReason {
    Unneeded,
    InDoubt,
    WantedElsewhere,
}

impl LiveLink {
    pub fn new(
        address: Address,
        station: Arc<Station>,
        link: Arc<dyn Link>,
        notifications: broadcast::Sender<Notification>,
    ) -> Self {
        let now = Instant::now();
        Self {
            address,
            station,
            link,
            made_at: now,
            last_used: Mutex::new(now),
            last_answered: Mutex::new(now),
            holds: watch::Sender::default(),
            subscribers: Mutex::default(),
            notifications,
            retired: CancellationToken::new(),
            closed: CancellationToken::new(),
        }
    }

    /// Takes the link out of use. Its task then closes it.
    pub fn retire(&self) {
        self.retired.cancel();
    }

    pub fn is_retired(&self) -> bool {
        self.retired.is_cancelled()
    }

    pub fn has_subscribers(&self) -> bool {
        self.subscribers.lock().values().any(|count| *count > 0)
    }

    pub fn is_held(&self) -> bool {
        self.holds.borrow().count > 0
    }

    /// Asks the system whether the link stands, and retires it if it does not.
    pub async fn is_up(&self) -> bool {
        if self.is_retired() {
            return false;
        }
        let link = self.link.clone();
        let answer = self.station.call(REQUEST_TIMEOUT, "checking the link", async move { link.is_up().await }).await;
        if answer != Ok(true) {
            self.retire();
        }
        !self.is_retired()
    }

    /// Watches the link for as long as it may be falling unnoticed, and returns true if it is still up after that.
    pub async fn stays_up(&self) -> bool {
        while self.made_at.elapsed() < self.link.settle_time() {
            sleep(LINK_CHECK_INTERVAL).await;
            if !self.is_up().await {
                return false;
            }
        }
        true
    }

    /// Returns true if nobody holds the link, and it was released or has not been used for a while.
    fn is_idle(&self) -> bool {
        let last_used = *self.last_used.lock();
        let was_released = self.holds.borrow().released_at.is_some_and(|released_at| released_at >= last_used);
        !self.is_held() && (was_released || last_used.elapsed() >= IDLE_TIMEOUT)
    }

    /// Retires the link once nobody needs it. That happens in a turn of its own, so never under a caller.
    async fn retire_when_unneeded(&self, queue: &LinkQueue, claim: &dyn Claim) -> CloseReason {
        let mut holds = self.holds.subscribe();
        loop {
            let is_slot_wanted = tokio::select! {
                () = self.station.slot_wanted() => true,
                _ = holds.changed() => false,
                () = sleep(POLL_INTERVAL) => false,
            };
            if claim.is_wanted() {
                // The other process queues behind the callers that are here now, and ahead of later ones.
                let _turn = queue.lock().await;
                if !self.has_subscribers() && !self.is_held() {
                    // Closing the link switches off the notifications that are still waiting to be switched off.
                    self.subscribers.lock().clear();
                    self.retire();
                    return CloseReason::WantedElsewhere;
                }
            }
            if let Ok(_turn) = queue.try_lock()
                && self.subscribers.lock().is_empty()
                && (is_slot_wanted || self.is_idle())
            {
                self.retire();
                return CloseReason::Unneeded;
            }
        }
    }

    /// Waits for a link that failed while it may have been falling, so that a second try does not join it again.
    async fn wait_for_fall(&self) {
        let settle_time = self.link.settle_time();
        while self.made_at.elapsed() < settle_time && self.station.is_connected(self.address, REQUEST_TIMEOUT).await {
            sleep(POLL_INTERVAL).await;
        }
    }
}

impl Central {
    /// Closes the link when its time has come, and only then gives up the claim and the radio's slot.
    pub(super) async fn supervise(
        self: Arc<Self>,
        live: Arc<LiveLink>,
        queue: Arc<LinkQueue>,
        claim: Arc<dyn Claim>,
        slot: OwnedSemaphorePermit,
    ) {
        let reason = tokio::select! {
            biased;
            () = live.retired.cancelled() => CloseReason::InDoubt,
            () = live.station.closing.cancelled() => CloseReason::Unneeded,
            reason = live.retire_when_unneeded(&queue, &*claim) => reason,
        };
        live.retire();
        // At exit there is no next write, and the radio still has to be left as it was found.
        let outwait_writes = self.closing.run_until_cancelled(live.station.outwait_writes(live.address));
        tokio::join!(live.station.disconnect(live.address), outwait_writes);
        let reachable_at = if reason == CloseReason::InDoubt {
            live.station.closing.run_until_cancelled(live.wait_for_fall()).await;
            None
        } else {
            Some(Time::now())
        };
        self.nearby().set_reachable(live.address, live.station.id(), reachable_at);
        drop(claim);
        drop(slot);
        if reason == CloseReason::WantedElsewhere {
            sleep(HANDOVER_DELAY).await;
        }
        live.closed.cancel();
    }
}
