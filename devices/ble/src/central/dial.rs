//! Makes links on demand.

use std::{future::pending, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use tokio::{
    sync::{MutexGuard, OwnedMutexGuard, OwnedSemaphorePermit, broadcast},
    time::{Instant, sleep, timeout},
};

use super::{
    Central, Connection, LinkOptions, REQUEST, Right, SEARCH, Sent,
    keep::{Live, Queue, Turn},
};
use crate::{
    clock::Time,
    radio::{Claim, Error, Link, Notification},
};

/// For the peripheral to accept. Another program's scan can hide it for 10 s.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(12);
/// For connecting and reading the GATT table, which takes a slow sensor over 10 s.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The scan stops for no longer than this, so that a peripheral which does not answer deafens us to no other.
const QUIET: Duration = Duration::from_secs(3);
/// For everything from the turn to dial until there is a link.
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
/// First attempts often fail on a busy band. Connecting changes nothing, so it is safe to repeat.
const ATTEMPTS: usize = 3;
/// An attempt that timed out is repeated only if the next can end within this. A call usually has 30 s.
const RETRY_WITHIN: Duration = Duration::from_secs(27);
const PAUSE: Duration = Duration::from_millis(250);
/// For another process to let go of the peripheral. It leaves half of a call's time for the call itself.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(15);
const CLAIM_EVERY: Duration = Duration::from_millis(100);
/// A peripheral not heard for this long is listened for before it is dialled, since dialling holds up all others.
const RECENT: Duration = Duration::from_secs(60);
/// Notifications that one subscriber may fall behind by.
const NOTIFICATIONS: usize = 1024;

impl Central {
    /// Waits for the peripheral's turn, and connects unless there is a sound link.
    pub async fn open(self: &Arc<Self>, address: Address, terms: LinkOptions) -> Result<Connection, Error> {
        let turn = timeout(terms.connecting, self.queue(address).lock_owned()).await;
        self.attach(address, turn.map_err(|_| Error::TimedOut("connecting"))?, terms).await
    }

    pub(super) async fn attach(
        self: &Arc<Self>,
        address: Address,
        mut turn: Turn,
        terms: LinkOptions,
    ) -> Result<Connection, Error> {
        for _ in 0..2 {
            let (linked, live, fresh) = timeout(terms.connecting, self.link(address, turn, terms.connecting))
                .await
                .map_err(|_| Error::TimedOut("connecting"))??;
            if terms.right == Right::Read || self.stays_up(&live).await {
                return Ok(Connection::new(self.clone(), live, linked, fresh, terms));
            }
            turn = linked;
        }
        Err(Error::Lost)
    }

    pub fn may_pair(&self, address: Address) -> Result<(), Error> {
        self.guard().check_pairing(address)?;
        self.radio.can_pair()
    }

    /// Unpairs in the peripheral's turn, if the guard allows it, and says whether that changed anything.
    pub async fn unpair(&self, address: Address, limit: Duration, sent: &Sent) -> Result<bool, Error> {
        self.may_pair(address)?;
        let turn = self.queue(address).lock_owned().await;
        // Unpairing ends any link, so no other process may be using one.
        let has_claim = turn.as_ref().is_some_and(|live| !live.retired.is_cancelled());
        let _claim = if has_claim { None } else { Some(self.claim(address, limit).await?) };
        sent.check_next()?;
        let radio = self.radio.clone();
        let changed = self.bounded(limit, "unpairing", async move { radio.unpair(address).await }).await?;
        if changed {
            // The system drops its link with it, and must hear it again.
            if let Some(live) = &*turn {
                live.retired.cancel();
            }
            self.nearby().set_reachable(address, None);
        }
        Ok(changed)
    }

    /// The link that is up, or else a new one; and whether it is new.
    async fn link(
        self: &Arc<Self>,
        address: Address,
        mut turn: Turn,
        limit: Duration,
    ) -> Result<(Turn, Arc<Live>, bool), Error> {
        let began = Instant::now();
        if let Some(live) = turn.clone() {
            if self.is_up(&live).await {
                return Ok((turn, live, false));
            }
            _ = timeout(REQUEST * 2, live.closed.cancelled()).await;
        }
        self.ready().await?;
        let claim = self.claim(address, limit).await?;
        self.await_reachable(address).await?;

        let mut failure = Error::NotHeard;
        let mut attempts = 0;
        let mut has_listened_again = false;
        loop {
            let slot = timeout(RETRY_WITHIN, self.room()).await.map_err(|_| Error::TimedOut("waiting to connect"))?;
            // Its own task, since an attempt that is merely dropped would leave a link that nobody closes.
            let attempt = self.keepers.spawn_on(self.clone().dial(address, turn, claim.clone(), slot), &self.runtime);
            let finished = timeout(DIAL_TIMEOUT, attempt).await.map_err(|_| Error::TimedOut("waiting to connect"))?;
            let (returned, outcome) = finished.map_err(|error| Error::Failed(error.to_string()))?;
            turn = returned;
            match outcome {
                Ok(live) => return Ok((turn, live, true)),
                // The system has forgotten the peripheral, as macOS and Windows do after each failure. That is no
                // attempt, and it must not hide why the last one failed.
                Err(Error::NotHeard) => {
                    if has_listened_again || self.await_reachable(address).await.is_err() {
                        return Err(failure);
                    }
                    has_listened_again = true;
                }
                Err(error) => {
                    attempts += 1;
                    if attempts == ATTEMPTS || !is_worth_repeating(&error, limit.min(RETRY_WITHIN), began) {
                        return Err(error);
                    }
                    failure = error;
                    has_listened_again = false;
                    sleep(PAUSE).await;
                }
            }
        }
    }

    /// Waits until no other process has the peripheral. It gives up early enough within `limit` to say which has.
    async fn claim(&self, address: Address, limit: Duration) -> Result<Arc<dyn Claim>, Error> {
        let end = Instant::now() + CLAIM_TIMEOUT.min(limit / 4 * 3);
        let mut was_connected = false;
        loop {
            let radio = self.radio.clone();
            match self.bounded(REQUEST, "connecting", async move { radio.claim(address).await }).await {
                Err(Error::InUse(_)) if Instant::now() < end => {
                    was_connected = was_connected || self.is_connected(address).await;
                }
                Ok(claim) if was_connected => {
                    // We could not hear it while the other process was connected.
                    self.nearby().set_reachable(address, Some(Time::now()));
                    return Ok(claim);
                }
                outcome => return outcome,
            }
            sleep(CLAIM_EVERY).await;
        }
    }

    fn queue(&self, address: Address) -> Arc<Queue> {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(&address).and_then(|queue| queue.upgrade()).unwrap_or_default();
        queues.insert(address, Arc::downgrade(&queue));
        queue
    }

    async fn await_reachable(&self, address: Address) -> Result<(), Error> {
        let recent = || self.nearby().get(address)?.reachable.filter(|when| when.elapsed() < RECENT);
        // A peripheral that is connected does not advertise.
        if recent().is_some() || self.is_connected(address).await {
            return Ok(());
        }
        self.listen_until(SEARCH, recent).await.map(drop)
    }

    pub async fn is_connected(&self, address: Address) -> bool {
        let radio = self.radio.clone();
        self.bounded(REQUEST, "checking the link", async move { radio.is_connected(address).await }).await == Ok(true)
    }

    /// Makes one attempt. A link that it makes gets a task that closes it in the end.
    async fn dial(
        self: Arc<Self>,
        address: Address,
        mut turn: Turn,
        claim: Arc<dyn Claim>,
        slot: OwnedSemaphorePermit,
    ) -> (Turn, Result<Arc<Live>, Error>) {
        let notifications = broadcast::Sender::new(NOTIFICATIONS);
        let mut alone = Some(self.dialling.lock().await);
        let attempt = self.attempt(address, notifications.clone(), &mut alone);
        let stopping = || Err(Error::Unavailable("this program is stopping".into()));
        let link = match self.closing.run_until_cancelled(attempt).await.unwrap_or_else(stopping) {
            Ok(link) => link,
            Err(error) => {
                self.disconnect(address).await;
                self.nearby().set_reachable(address, None);
                return (turn, Err(error));
            }
        };
        let live = Arc::new(Live::new(address, link, notifications));
        *turn = Some(live.clone());
        let queue = OwnedMutexGuard::mutex(&turn).clone();
        self.keepers.spawn(self.clone().keep(live.clone(), queue, claim, slot));
        (turn, Ok(live))
    }

    async fn room(&self) -> OwnedSemaphorePermit {
        loop {
            if let Ok(Ok(permit)) = timeout(PAUSE, self.links.clone().acquire_owned()).await {
                return permit;
            }
            self.crowded.notify_waiters();
        }
    }

    /// A slow attempt gives way by stages: first the scan goes on, then, once there is a link, the next attempt.
    async fn attempt(
        &self,
        address: Address,
        notify: broadcast::Sender<Notification>,
        alone: &mut Option<MutexGuard<'_, ()>>,
    ) -> Result<Arc<dyn Link>, Error> {
        let quiet = self.hush().await;
        let radio = self.radio.clone();
        let give_way = async {
            sleep(QUIET).await;
            drop(quiet);
            while !self.is_connected(address).await {
                sleep(PAUSE).await;
            }
            *alone = None;
        };
        let unanswered = async {
            if timeout(ACCEPT_TIMEOUT, give_way).await.is_ok() {
                pending().await
            }
        };
        tokio::select! {
            outcome = self.bounded(CONNECT_TIMEOUT, "connecting", async move { radio.connect(address, notify).await }) => outcome,
            () = unanswered => Err(Error::TimedOut("connecting")),
        }
    }
}

fn is_worth_repeating(error: &Error, limit: Duration, began: Instant) -> bool {
    match error {
        Error::Failed(_) | Error::Lost => true,
        Error::TimedOut(_) => began.elapsed() + ACCEPT_TIMEOUT <= limit,
        _ => false,
    }
}
