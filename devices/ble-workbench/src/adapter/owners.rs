//! The links and subscriptions that each owner keeps between calls. No owner can see or end another's.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bmahs_ble::central::Hold;
use bmahs_ble_decode::Address;
use bmahs_protocol::{Code, Failure, Fields, fields};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Listening, Span, feed::Feed};
use crate::problem::Problem;

/// After this long without a call, an owner's link to a peripheral is closed and its subscriptions there are dropped.
pub const IDLE: Duration = Duration::from_secs(120);
const LINKS: usize = 3;
const FEEDS: usize = 10;
/// Peripherals that all owners together may subscribe to, which leaves the adapter one link for everything else.
const SUBSCRIBED: usize = 4;
const SWEEP_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Owners(Mutex<State>);

#[derive(Default)]
struct State {
    desks: HashMap<Arc<str>, Desk>,
    last_feed: u64,
    is_swept: bool,
}

/// What one owner keeps.
type Desk = BTreeMap<Address, Kept>;

struct Kept {
    hold: Option<Hold>,
    used: Instant,
    /// The link is not the one that the owner had, so the peripheral may have forgotten things.
    relinked: bool,
    feeds: Vec<Arc<Feed>>,
}

impl Owners {
    /// Makes sure that the owner may have a link to `address`, and says whether it has one already.
    pub fn make_room(&self, owner: &str, address: Address) -> Result<bool, Problem> {
        let mut state = self.0.lock();
        let Some(desk) = state.desks.get_mut(owner) else { return Ok(false) };
        if desk.get(&address).is_some_and(Kept::is_linked) {
            return Ok(true);
        }
        if desk.values().filter(|kept| kept.is_linked()).count() >= LINKS {
            let spare = desk.values_mut().filter(|kept| kept.is_linked() && !kept.is_subscribed());
            let message = format!("You have subscriptions on {LINKS} peripherals, which is the limit. Disconnect one.");
            let oldest = spare.min_by_key(|kept| kept.used).ok_or_else(|| limit(message))?;
            tokio::spawn(join_all(oldest.hold.take().map(Hold::release)));
            oldest.relinked = true;
        }
        Ok(false)
    }

    pub fn keep(self: &Arc<Self>, owner: &Arc<str>, address: Address, hold: Hold) {
        let mut state = self.0.lock();
        let kept = state.kept(owner, address);
        kept.relinked |= kept.hold.as_ref().is_some_and(|old| old.linked_at() != hold.linked_at());
        (kept.hold, kept.used) = (Some(hold), Instant::now());
        if !std::mem::replace(&mut state.is_swept, true) {
            tokio::spawn(self.clone().sweep());
        }
    }

    pub fn take_relinked(&self, owner: &str, address: Address) -> bool {
        let mut state = self.0.lock();
        let kept = state.desks.get_mut(owner).and_then(|desk| desk.get_mut(&address));
        kept.is_some_and(|kept| std::mem::take(&mut kept.relinked))
    }

    /// Refuses a subscription that would pass a limit. An exchange must ask before it writes.
    pub fn check_feed(&self, owner: &str, address: Address) -> Result<(), Problem> {
        let state = self.0.lock();
        let own = state.desks.get(owner).into_iter().flat_map(Desk::values).flat_map(|kept| &kept.feeds);
        if own.filter(|feed| !feed.has_ended()).count() >= FEEDS {
            return Err(limit(format!("You have {FEEDS} subscriptions, which is the limit. End one first.")));
        }
        let subscribed =
            state.desks.values().flatten().filter(|(other, kept)| **other != address && kept.is_subscribed());
        if subscribed.map(|(other, _)| other).collect::<HashSet<_>>().len() >= SUBSCRIBED {
            return Err(limit(format!(
                "The adapter has subscriptions on {SUBSCRIBED} peripherals, which is its limit."
            )));
        }
        Ok(())
    }

    /// Of the feeds that have ended, only the newest stay to be read.
    pub fn add_feed(&self, owner: &Arc<str>, address: Address, listening: Listening, span: Span) -> Arc<Feed> {
        let mut state = self.0.lock();
        state.last_feed += 1;
        let feed = Feed::start(state.last_feed, address, listening, span);
        state.kept(owner, address).feeds.push(feed.clone());
        let desk = state.desks.entry(owner.clone()).or_default();
        let ended = desk.values().flat_map(|kept| &kept.feeds).filter(|feed| feed.has_ended());
        let mut ended: Vec<_> = ended.map(|feed| feed.id).collect();
        ended.sort_unstable();
        ended.truncate(ended.len().saturating_sub(FEEDS));
        desk.values_mut().for_each(|kept| kept.feeds.retain(|feed| !ended.contains(&feed.id)));
        feed
    }

    /// Asking for it counts as a use of its link.
    pub fn feed(&self, owner: &str, id: u64) -> Result<Arc<Feed>, Problem> {
        let mut state = self.0.lock();
        let found = state.desks.get_mut(owner).into_iter().flat_map(Desk::values_mut).find_map(|kept| {
            let feed = kept.feeds.iter().find(|feed| feed.id == id)?.clone();
            kept.used = Instant::now();
            Some(feed)
        });
        found.ok_or_else(|| {
            let idle = IDLE.as_secs();
            Problem::config(format!("You have no subscription {id}. One is dropped after {idle} s without a call."))
        })
    }

    /// Whether anyone but `owner` keeps a link to the peripheral.
    pub fn is_shared(&self, owner: &str, address: Address) -> bool {
        let state = self.0.lock();
        state.desks.iter().any(|(other, desk)| **other != *owner && desk.get(&address).is_some_and(Kept::is_linked))
    }

    pub fn list(&self, owner: &str) -> Vec<(Address, Fields)> {
        let state = self.0.lock();
        let show = |(address, kept): (&Address, &Kept)| {
            let feeds = kept.feeds.iter();
            let feeds =
                feeds.map(|it| fields! { "subscription": it.id, "received": it.received(), "ended": it.has_ended() });
            let shown = fields! {
                "peripheral": address,
                "connected": kept.is_linked(),
                "idle_s": kept.used.elapsed().as_secs(),
                "subscriptions": feeds.collect::<Vec<_>>(),
            };
            (*address, shown)
        };
        state.desks.get(owner).into_iter().flatten().map(show).collect()
    }

    /// Says whether the owner had anything there.
    pub async fn disconnect(&self, owner: &str, address: Address) -> bool {
        let kept = self.0.lock().desks.get_mut(owner).and_then(|desk| desk.remove(&address));
        !join_all(kept.map(Kept::close)).await.is_empty()
    }

    /// The links close in the background, since the system takes longer over that than a leaving owner has.
    pub fn leave(&self, owner: &str) {
        let desk = self.0.lock().desks.remove(owner).unwrap_or_default();
        tokio::spawn(join_all(desk.into_values().map(Kept::close)));
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(SWEEP_EVERY).await;
            let mut state = self.0.lock();
            for desk in state.desks.values_mut() {
                for (_, kept) in desk.extract_if(.., |_, kept| kept.used.elapsed() >= IDLE) {
                    tokio::spawn(kept.close());
                }
            }
            state.desks.retain(|_, desk| !desk.is_empty());
            state.is_swept = !state.desks.is_empty();
            if !state.is_swept {
                return;
            }
        }
    }
}

impl State {
    fn kept(&mut self, owner: &Arc<str>, address: Address) -> &mut Kept {
        let new = || Kept { hold: None, used: Instant::now(), relinked: false, feeds: Vec::new() };
        self.desks.entry(owner.clone()).or_default().entry(address).or_insert_with(new)
    }
}

impl Kept {
    fn is_linked(&self) -> bool {
        self.hold.as_ref().is_some_and(Hold::is_up)
    }

    fn is_subscribed(&self) -> bool {
        self.feeds.iter().any(|feed| !feed.has_ended())
    }

    async fn close(self) {
        join_all(self.feeds.iter().map(|feed| feed.stop())).await;
        join_all(self.hold.map(Hold::release)).await;
    }
}

fn limit(message: String) -> Problem {
    Failure::new(Code::Busy, message).into()
}
