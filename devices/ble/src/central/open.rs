//! Gives a caller its turn with a peripheral, on the link that is up or on a new one.

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, broadcast},
    time::{Instant, sleep, timeout},
};

use super::{
    Central, Connection, LinkOptions, Right,
    link::{LinkTurn, LiveLink},
};
use crate::{
    clock::Time,
    radio::{Claim, Error},
    station::{REQUEST_TIMEOUT, Station},
};

/// An attempt may take this long from when it has a slot, which includes the wait behind other attempts.
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
/// First attempts often fail on a busy band. Connecting changes nothing, so it is safe to repeat.
const MAX_ATTEMPTS: usize = 3;
/// An attempt that timed out is repeated only if the next can end within this, and a slot is waited for no longer.
/// A call usually has 30 s.
const RETRY_WINDOW: Duration = Duration::from_secs(27);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// Another process has this long to let go of the peripheral, which leaves half of a call's time for the call itself.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(15);
const CLAIM_INTERVAL: Duration = Duration::from_millis(100);
/// One subscriber may fall behind by this many notifications.
const NOTIFICATION_BACKLOG: usize = 1024;

/// A caller has this while it is its turn and there is a link.
pub(super) struct LinkedTurn {
    pub turn: LinkTurn,
    pub live: Arc<LiveLink>,
    /// The link was made for this turn.
    pub is_new: bool,
}

/// This process has reserved the peripheral through this station.
#[derive(Clone)]
struct ClaimedStation {
    station: Arc<Station>,
    claim: Arc<dyn Claim>,
    /// The station's radio is paired with the peripheral.
    is_bonded: bool,
}

impl Central {
    /// Waits for the peripheral's turn, and connects unless there is a sound link.
    pub async fn open(self: &Arc<Self>, address: Address, options: LinkOptions) -> Result<Connection, Error> {
        let Ok(turn) = timeout(options.connect_timeout, self.queue(address).lock_owned()).await else {
            return Err(Error::TimedOut("connecting"));
        };
        self.open_in_turn(address, turn, options).await
    }

    /// Connects in a turn that the caller already has, unless there is a sound link.
    pub(super) async fn open_in_turn(
        self: &Arc<Self>,
        address: Address,
        mut turn: LinkTurn,
        options: LinkOptions,
    ) -> Result<Connection, Error> {
        let limit = options.connect_timeout;
        // The first link may be another program's that is about to fall. The second is then our own.
        for _ in 0..2 {
            let linked = match timeout(limit, self.reuse_or_connect(address, turn, limit)).await {
                Ok(outcome) => outcome?,
                Err(_) => return Err(Error::TimedOut("connecting")),
            };
            if options.right == Right::Read || linked.live.stays_up().await {
                return Ok(Connection::new(self.clone(), linked, options));
            }
            turn = linked.turn;
        }
        Err(Error::Lost)
    }

    /// Waits until no other process has the peripheral. It gives up early enough within `limit` to say which has.
    pub(super) async fn claim(
        &self,
        station: &Station,
        address: Address,
        limit: Duration,
    ) -> Result<Arc<dyn Claim>, Error> {
        let deadline = Instant::now() + CLAIM_TIMEOUT.min(limit / 4 * 3);
        let mut was_connected = false;
        loop {
            match station.claim(address).await {
                Ok(claim) => {
                    if was_connected {
                        // We could not hear the peripheral while the other process was connected to it.
                        self.nearby().set_reachable(address, station.id(), Some(Time::now()));
                    }
                    return Ok(claim);
                }
                Err(Error::InUse(_)) if Instant::now() < deadline => {
                    was_connected = was_connected || station.is_connected(address, REQUEST_TIMEOUT).await;
                    sleep(CLAIM_INTERVAL).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn reuse_or_connect(
        self: &Arc<Self>,
        address: Address,
        turn: LinkTurn,
        limit: Duration,
    ) -> Result<LinkedTurn, Error> {
        let began = Instant::now();
        if let Some(live) = turn.clone() {
            if live.is_up().await {
                return Ok(LinkedTurn { turn, live, is_new: false });
            }
            _ = timeout(REQUEST_TIMEOUT * 2, live.closed.cancelled()).await;
        }
        self.ready().await?;
        self.connect(address, turn, limit, began).await
    }

    /// Makes a new link, in several attempts if need be. Each goes through the radio that is best at that moment.
    async fn connect(
        self: &Arc<Self>,
        address: Address,
        mut turn: LinkTurn,
        limit: Duration,
        began: Instant,
    ) -> Result<LinkedTurn, Error> {
        let mut choice = self.begin_choice(address).await?;
        let is_bonded = choice.bonded.is_some();
        // The claim comes before any listening, since the peripheral does not advertise while another process has it.
        let mut claimed = self.claim_station(&self.likeliest_station(&choice), address, is_bonded, limit).await?;
        let mut station = self.find_station(&mut choice).await?;
        let mut last_error = Error::NotHeard;
        let mut failed_attempts = 0;
        let mut has_listened_again = false;
        loop {
            if !Arc::ptr_eq(&station, &claimed.station) {
                // Two adapters of one machine claim under the same name, so the first has to let go.
                drop(claimed);
                claimed = self.claim_station(&station, address, is_bonded, limit).await?;
            }
            let (returned_turn, outcome) = self.attempt(address, turn, claimed.clone()).await?;
            turn = returned_turn;
            match outcome {
                Ok(live) => return Ok(LinkedTurn { turn, live, is_new: true }),
                // The system has forgotten the peripheral, as macOS and Windows do after each failure. That is no
                // attempt, and it must not hide why the last one failed.
                Err(Error::NotHeard) => {
                    if has_listened_again {
                        return Err(last_error);
                    }
                    let Ok(found) = self.find_station(&mut choice).await else { return Err(last_error) };
                    station = found;
                    has_listened_again = true;
                }
                Err(error) => {
                    failed_attempts += 1;
                    choice.failed.push(station.id());
                    let next_would_end = began.elapsed() + station.parameters().accept_timeout;
                    let is_worth_repeating = match error {
                        Error::Failed(_) | Error::Lost => true,
                        Error::TimedOut(_) => next_would_end <= limit.min(RETRY_WINDOW),
                        // The radio has gone, which says nothing of the others.
                        Error::Unavailable(_) => self.has_untried_station(&choice),
                        _ => false,
                    };
                    if failed_attempts == MAX_ATTEMPTS || !is_worth_repeating {
                        return Err(error);
                    }
                    last_error = error;
                    has_listened_again = false;
                    sleep(RETRY_DELAY).await;
                    station = self.best_station(&choice).unwrap_or(station);
                }
            }
        }
    }

    async fn claim_station(
        &self,
        station: &Arc<Station>,
        address: Address,
        is_bonded: bool,
        limit: Duration,
    ) -> Result<ClaimedStation, Error> {
        let claim = self.claim(station, address, limit).await?;
        Ok(ClaimedStation { station: station.clone(), claim, is_bonded })
    }

    /// Waits for a slot, and dials once. It returns the turn beside the outcome, or fails if it could not wait for one.
    async fn attempt(
        self: &Arc<Self>,
        address: Address,
        turn: LinkTurn,
        claimed: ClaimedStation,
    ) -> Result<(LinkTurn, Result<Arc<LiveLink>, Error>), Error> {
        let Ok(slot) = timeout(RETRY_WINDOW, claimed.station.take_slot()).await else {
            return Err(Error::TimedOut(
                "waiting for a free slot: other links take all of the radio's, so nothing was sent",
            ));
        };
        // It is a task of its own, since an attempt that is merely dropped would leave a link that nobody closes.
        let task = self.runtime.spawn(self.clone().dial(address, turn, claimed, slot));
        match timeout(DIAL_TIMEOUT, task).await {
            Ok(Ok(finished)) => Ok(finished),
            Ok(Err(task_failure)) => Err(Error::Failed(task_failure.to_string())),
            Err(_) => Err(Error::TimedOut("waiting to connect")),
        }
    }

    /// Has the station connect. A link that it makes is put in the queue, and gets a task that closes it in the end.
    async fn dial(
        self: Arc<Self>,
        address: Address,
        mut turn: LinkTurn,
        claimed: ClaimedStation,
        slot: OwnedSemaphorePermit,
    ) -> (LinkTurn, Result<Arc<LiveLink>, Error>) {
        let ClaimedStation { station, claim, is_bonded } = claimed;
        let notifications = broadcast::Sender::new(NOTIFICATION_BACKLOG);
        let link = match station.connect(address, is_bonded, notifications.clone()).await {
            Ok(link) => link,
            Err(error) => {
                self.nearby().set_reachable(address, station.id(), None);
                return (turn, Err(error));
            }
        };
        let live = Arc::new(LiveLink::new(address, station, link, notifications));
        *turn = Some(live.clone());
        let queue = OwnedMutexGuard::mutex(&turn).clone();
        self.runtime.spawn(self.clone().supervise(live.clone(), queue, claim, slot));
        (turn, Ok(live))
    }
}
