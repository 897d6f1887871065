//! A link while it lasts: it is closed when it is idle, in doubt, or wanted by another process.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, broadcast, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{CHECK_EVERY, Central, REQUEST, hold::Holds};
use crate::{
    clock::Time,
    radio::{Claim, Handle, Link, Notification},
};

/// A held link drains a battery, and locks out the maker's app.
const IDLE: Duration = Duration::from_secs(10);
/// How often to look whether a link is still needed.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A process that waits for a peripheral asks again within this, so we do not take it back sooner.
const HANDOVER: Duration = Duration::from_millis(300);
/// BlueZ ends a link up to 3 s after it is asked to, and meanwhile shows it as sound.
const SETTLE: Duration = Duration::from_millis(3500);
/// At exit the request to disconnect has only to reach the system. BlueZ takes 2 s to answer it.
const EXIT_TIMEOUT: Duration = Duration::from_millis(50);

/// Callers of one peripheral take their turns here, in the order they came.
pub type Queue = tokio::sync::Mutex<Option<Arc<Live>>>;
pub type Turn = OwnedMutexGuard<Option<Arc<Live>>>;

/// A link, shared by one caller after another and by any number of subscribers.
pub struct Live {
    pub address: Address,
    pub link: Arc<dyn Link>,
    pub made: Instant,
    pub used: Mutex<Instant>,
    /// When the peripheral last showed that it hears us.
    pub answered: Mutex<Instant>,
    pub holds: watch::Sender<Holds>,
    /// For each characteristic that is switched on; zero until it has been switched off.
    pub subscribers: Mutex<HashMap<Handle, usize>>,
    pub notifications: broadcast::Sender<Notification>,
    /// Cancelled once it must not be used any more.
    pub retired: CancellationToken,
    pub closed: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
enum CloseReason {
    Unneeded,
    InDoubt,
    WantedElsewhere,
}

impl Live {
    pub(super) fn new(address: Address, link: Arc<dyn Link>, notifications: broadcast::Sender<Notification>) -> Self {
        Self {
            address,
            link,
            made: Instant::now(),
            used: Mutex::new(Instant::now()),
            answered: Mutex::new(Instant::now()),
            holds: watch::Sender::default(),
            subscribers: Mutex::default(),
            notifications,
            retired: CancellationToken::new(),
            closed: CancellationToken::new(),
        }
    }

    pub(super) fn has_subscribers(&self) -> bool {
        self.subscribers.lock().values().any(|count| *count > 0)
    }
}

impl Central {
    /// Asks the system, and retires a link that is down.
    pub(super) async fn is_up(&self, live: &Live) -> bool {
        let link = live.link.clone();
        if !live.retired.is_cancelled()
            && self.bounded(REQUEST, "checking the link", async move { link.is_up().await }).await != Ok(true)
        {
            live.retired.cancel();
        }
        !live.retired.is_cancelled()
    }

    /// A link that we found open may be that of a command which has just exited. This waits to see whether it falls.
    pub(super) async fn stays_up(&self, live: &Live) -> bool {
        while live.link.is_borrowed() && live.made.elapsed() < SETTLE {
            sleep(CHECK_EVERY).await;
            if !self.is_up(live).await {
                return false;
            }
        }
        true
    }

    /// Closes the link when its time has come, and only then gives up the claim and the adapter's slot.
    pub(super) async fn keep(
        self: Arc<Self>,
        live: Arc<Live>,
        queue: Arc<Queue>,
        claim: Arc<dyn Claim>,
        slot: OwnedSemaphorePermit,
    ) {
        let reason = tokio::select! {
            biased;
            () = live.retired.cancelled() => CloseReason::InDoubt,
            () = self.closing.cancelled() => CloseReason::Unneeded,
            reason = self.retire_when_unneeded(&live, &queue, &*claim) => reason,
        };
        live.retired.cancel();
        self.disconnect(live.address).await;
        if reason == CloseReason::InDoubt && live.link.is_borrowed() {
            self.closing.run_until_cancelled(self.await_fall(&live)).await;
        }
        self.nearby().set_reachable(live.address, (reason != CloseReason::InDoubt).then(Time::now));
        drop((claim, slot));
        if reason == CloseReason::WantedElsewhere {
            sleep(HANDOVER).await;
        }
        live.closed.cancel();
    }

    pub(super) async fn disconnect(&self, address: Address) {
        let radio = self.radio.clone();
        let exiting = async {
            self.closing.cancelled().await;
            sleep(EXIT_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            outcome = self.bounded(REQUEST, "disconnecting", async move { radio.disconnect(address).await }) => {
                if let Err(error) = outcome {
                    tracing::debug!("disconnecting from {address}: {error}");
                }
            }
            () = exiting => {}
        }
    }

    /// A link is retired in a turn of its own, so never under a caller.
    async fn retire_when_unneeded(&self, live: &Live, queue: &Queue, claim: &dyn Claim) -> CloseReason {
        let mut holds = live.holds.subscribe();
        loop {
            let is_crowded = tokio::select! {
                () = self.crowded.notified() => true,
                _ = holds.changed() => false,
                () = sleep(POLL_EVERY) => false,
            };
            if claim.is_wanted() {
                // The other process queues behind the callers that are here now, and ahead of later ones.
                let _turn = queue.lock().await;
                if !live.has_subscribers() && !live.is_held() {
                    // Closing the link switches off what is still waiting to be.
                    live.subscribers.lock().clear();
                    live.retired.cancel();
                    return CloseReason::WantedElsewhere;
                }
            }
            if let Ok(_turn) = queue.try_lock()
                && live.subscribers.lock().is_empty()
                && (is_crowded || live.is_idle(IDLE))
            {
                live.retired.cancel();
                return CloseReason::Unneeded;
            }
        }
    }

    /// A borrowed link that failed may be about to fall, and a second try must not join it again.
    async fn await_fall(&self, live: &Live) {
        while live.made.elapsed() < SETTLE && self.is_connected(live.address).await {
            sleep(POLL_EVERY).await;
        }
    }
}
