//! The links and subscriptions that each owner keeps between calls. No owner can see or end another's.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bmahs_ble::central::Hold;
use bmahs_ble_decode::Address;
use bmahs_protocol::{Code, Failure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::{ListenLimit, Listening, feed::Feed};
use crate::problem::Problem;

/// After this long without a call, an owner's link to a peripheral is closed and its subscriptions there are dropped.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_LINKS_PER_OWNER: usize = 3;
const MAX_FEEDS_PER_OWNER: usize = 10;
/// All owners together may subscribe to this many peripherals, which leaves the adapter one link for everything else.
const MAX_SUBSCRIBED_PERIPHERALS: usize = 4;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Owners(Mutex<State>);

struct State {
    by_owner: HashMap<Arc<str>, BTreeMap<Address, KeptLink>>,
    last_feed_id: u64,
    /// The task that closes idle links is running.
    is_sweeping: bool,
}

impl Default for State {
    fn default() -> Self {
        // A client outlives a restart, and the id that it kept must not come to mean another subscription.
        Self { by_owner: HashMap::new(), last_feed_id: fastrand::u64(..1_000_000_000), is_sweeping: false }
    }
}

/// This is what one owner keeps of one peripheral.
struct KeptLink {
    hold: Option<Hold>,
    last_used: Instant,
    /// The link is not the one that the owner had, so the peripheral may have forgotten things.
    reconnected: bool,
    feeds: Vec<Arc<Feed>>,
}

/// This is an item of the result of `connections`.
#[derive(Serialize)]
pub struct LinkStatus {
    pub peripheral: Address,
    connected: bool,
    idle_s: u64,
    subscriptions: Vec<FeedStatus>,
}

#[derive(Serialize)]
struct FeedStatus {
    subscription: u64,
    received: u64,
    ended: bool,
}

impl Owners {
    /// Makes sure that the owner may have a link to `address`. Returns true if it has one already.
    pub fn make_room(&self, owner: &str, address: Address) -> Result<bool, Problem> {
        let mut state = self.0.lock();
        let Some(links) = state.by_owner.get_mut(owner) else { return Ok(false) };
        if links.get(&address).is_some_and(KeptLink::is_up) {
            return Ok(true);
        }
        if links.values().filter(|link| link.is_up()).count() < MAX_LINKS_PER_OWNER {
            return Ok(false);
        }
        let spare = links.values_mut().filter(|link| link.is_up() && !link.is_subscribed());
        let Some(oldest) = spare.min_by_key(|link| link.last_used) else {
            return Err(busy(format!(
                "You have subscriptions on {MAX_LINKS_PER_OWNER} peripherals, which is the limit. Disconnect one."
            )));
        };
        if let Some(hold) = oldest.hold.take() {
            tokio::spawn(hold.release());
        }
        oldest.reconnected = true;
        Ok(false)
    }

    /// Keeps a link for the owner's next call.
    pub fn keep(self: &Arc<Self>, owner: &Arc<str>, address: Address, hold: Hold) {
        let mut state = self.0.lock();
        let link = state.link_or_new(owner, address);
        if link.hold.as_ref().is_some_and(|old| old.linked_at() != hold.linked_at()) {
            link.reconnected = true;
        }
        link.hold = Some(hold);
        link.last_used = Instant::now();
        if !state.is_sweeping {
            state.is_sweeping = true;
            tokio::spawn(self.clone().sweep());
        }
    }

    /// Returns true, once, if the owner's link was replaced by a new one.
    pub fn take_reconnected(&self, owner: &str, address: Address) -> bool {
        let mut state = self.0.lock();
        match state.by_owner.get_mut(owner).and_then(|links| links.get_mut(&address)) {
            Some(link) => std::mem::take(&mut link.reconnected),
            None => false,
        }
    }

    /// Refuses a subscription that would pass a limit. An exchange must ask before it writes.
    pub fn check_feed_limits(&self, owner: &str, address: Address) -> Result<(), Problem> {
        let state = self.0.lock();
        if state.feeds(owner).filter(|feed| !feed.has_ended()).count() >= MAX_FEEDS_PER_OWNER {
            return Err(busy(format!(
                "You have {MAX_FEEDS_PER_OWNER} subscriptions, which is the limit. End one first."
            )));
        }
        let mut others = HashSet::new();
        for (other, link) in state.by_owner.values().flatten() {
            if *other != address && link.is_subscribed() {
                others.insert(other);
            }
        }
        if others.len() >= MAX_SUBSCRIBED_PERIPHERALS {
            return Err(busy(format!(
                "The adapter has subscriptions on {MAX_SUBSCRIBED_PERIPHERALS} peripherals, which is its limit."
            )));
        }
        Ok(())
    }

    /// Starts a feed. Of the owner's feeds that have ended, only the newest stay to be read.
    pub fn add_feed(&self, owner: &Arc<str>, address: Address, listening: Listening, limit: ListenLimit) -> Arc<Feed> {
        let mut state = self.0.lock();
        state.last_feed_id += 1;
        let feed = Feed::start(state.last_feed_id, address, listening, limit);
        state.link_or_new(owner, address).feeds.push(feed.clone());

        let mut ended: Vec<_> = state.feeds(owner).filter(|feed| feed.has_ended()).map(|feed| feed.id).collect();
        ended.sort_unstable();
        let oldest = &ended[..ended.len().saturating_sub(MAX_FEEDS_PER_OWNER)];
        for link in state.links_mut(owner) {
            link.feeds.retain(|feed| !oldest.contains(&feed.id));
        }
        feed
    }

    /// Returns one of the owner's feeds. Asking for it counts as a use of its link.
    pub fn feed(&self, owner: &str, id: u64) -> Result<Arc<Feed>, Problem> {
        let mut state = self.0.lock();
        for link in state.links_mut(owner) {
            if let Some(feed) = link.feeds.iter().find(|feed| feed.id == id) {
                link.last_used = Instant::now();
                return Ok(feed.clone());
            }
        }
        let idle = IDLE_TIMEOUT.as_secs();
        Err(Problem::config(format!("You have no subscription {id}. One is dropped after {idle} s without a call.")))
    }

    /// Returns true if anyone but `owner` keeps a link to the peripheral.
    pub fn is_shared(&self, owner: &str, address: Address) -> bool {
        let state = self.0.lock();
        let mut others = state.by_owner.iter().filter(|(other, _)| other.as_ref() != owner);
        others.any(|(_, links)| links.get(&address).is_some_and(KeptLink::is_up))
    }

    pub fn list(&self, owner: &str) -> Vec<LinkStatus> {
        let state = self.0.lock();
        let Some(links) = state.by_owner.get(owner) else { return Vec::new() };
        links.iter().map(|(address, link)| link.status(*address)).collect()
    }

    /// Closes the owner's link to a peripheral and its subscriptions there. Returns true if it had any of them.
    pub async fn disconnect(&self, owner: &str, address: Address) -> bool {
        let link = self.0.lock().by_owner.get_mut(owner).and_then(|links| links.remove(&address));
        let Some(link) = link else { return false };
        link.close().await;
        true
    }

    /// The links close in the background, since the system takes longer over that than a leaving owner has.
    pub fn leave(&self, owner: &str) {
        let links = self.0.lock().by_owner.remove(owner).unwrap_or_default();
        tokio::spawn(join_all(links.into_values().map(KeptLink::close)));
    }

    /// Closes idle links, for as long as anyone keeps one.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let mut state = self.0.lock();
            for links in state.by_owner.values_mut() {
                for (_, link) in links.extract_if(.., |_, link| link.last_used.elapsed() >= IDLE_TIMEOUT) {
                    tokio::spawn(link.close());
                }
            }
            state.by_owner.retain(|_, links| !links.is_empty());
            if state.by_owner.is_empty() {
                state.is_sweeping = false;
                return;
            }
        }
    }
}

impl State {
    fn link_or_new(&mut self, owner: &Arc<str>, address: Address) -> &mut KeptLink {
        let new = || KeptLink { hold: None, last_used: Instant::now(), reconnected: false, feeds: Vec::new() };
        self.by_owner.entry(owner.clone()).or_default().entry(address).or_insert_with(new)
    }

    fn links_mut(&mut self, owner: &str) -> impl Iterator<Item = &mut KeptLink> {
        self.by_owner.get_mut(owner).into_iter().flat_map(BTreeMap::values_mut)
    }

    fn feeds(&self, owner: &str) -> impl Iterator<Item = &Arc<Feed>> {
        self.by_owner.get(owner).into_iter().flat_map(BTreeMap::values).flat_map(|link| &link.feeds)
    }
}

impl KeptLink {
    fn is_up(&self) -> bool {
        self.hold.as_ref().is_some_and(Hold::is_up)
    }

    fn is_subscribed(&self) -> bool {
        self.feeds.iter().any(|feed| !feed.has_ended())
    }

    fn status(&self, peripheral: Address) -> LinkStatus {
        let mut subscriptions = Vec::new();
        for feed in &self.feeds {
            subscriptions.push(FeedStatus {
                subscription: feed.id,
                received: feed.received(),
                ended: feed.has_ended(),
            });
        }
        LinkStatus { peripheral, connected: self.is_up(), idle_s: self.last_used.elapsed().as_secs(), subscriptions }
    }

    async fn close(self) {
        join_all(self.feeds.iter().map(|feed| feed.stop())).await;
        if let Some(hold) = self.hold {
            hold.release().await;
        }
    }
}

fn busy(message: String) -> Problem {
    Failure::new(Code::Busy, message).into()
}
