//! Discovery turns multicast, mDNS and the operator's static entries into sightings.

pub mod mdns;
mod multicast;
mod pacing;
mod statics;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_device::lan::Lan;
use bmahs_protocol::Address;
use futures_util::future::join_all;
pub use multicast::hear;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::task::TaskTracker;

use crate::{config::LiveConfig, directory::Directory, lease::LeaseTable};

/// Nothing waits longer than this for the first round of discovery.
pub const FIRST_ROUND: Duration = Duration::from_millis(290);
/// Devices answer a query within 120 ms, and this leaves room for the network.
pub const ANSWERS_IN: Duration = Duration::from_millis(180);
const TICK: Duration = Duration::from_secs(1);

/// The search for devices goes on in the background. These methods wait for what it finds.
pub struct Discovery {
    directory: Arc<Directory>,
    /// This is set when the search has begun, which on a busy machine may be well after the start.
    began: watch::Sender<Option<Instant>>,
    /// This tracks the first attempt at each static device.
    first_attempts: TaskTracker,
    /// This asks for a query to be sent.
    query: Notify,
    /// The latest query was sent at this time. Until the first, this is the time of the start.
    last_query: watch::Sender<Instant>,
}

impl Discovery {
    /// Returns at once. The leases on a static device are given back when the operator takes it out of `settings`.
    pub fn start(
        directory: &Arc<Directory>,
        settings: watch::Receiver<Arc<LiveConfig>>,
        leases: Arc<LeaseTable>,
    ) -> Arc<Self> {
        let discovery = Arc::new(Self {
            directory: directory.clone(),
            began: watch::Sender::new(None),
            first_attempts: TaskTracker::new(),
            query: Notify::new(),
            last_query: watch::Sender::new(Instant::now()),
        });
        directory.spawn(statics::follow(discovery.clone(), settings, leases, discovery.first_attempts.token()));
        directory.spawn(discovery.clone().listen());
        discovery.first_attempts.close();
        discovery
    }

    /// Waits until devices have had `listen` to answer and their hellos are read, or the first round is over.
    pub async fn first_round(&self, listen: Duration) {
        let began = self.began().await;
        if began.elapsed() >= FIRST_ROUND {
            return;
        }
        let round = async {
            join_all(self.directory.providers.iter().map(|provider| provider.ready())).await;
            self.first_attempts.wait().await;
            if self.directory.config.discovery {
                sleep_until(began + listen).await;
            }
            self.directory.settled().await;
        };
        let _ = timeout_at(began + FIRST_ROUND, round).await;
    }

    /// Looks for a device that is not known, on the LAN until `search` after the start, and with every provider.
    pub async fn look_for(&self, wanted: &str, search: Duration) {
        let end = self.began().await + search;
        let on_lan = async {
            self.query.notify_one();
            if self.directory.config.discovery {
                sleep_until(end).await;
            }
            let _ = timeout_at(end, self.first_attempts.wait()).await;
        };
        tokio::join!(on_lan, join_all(self.directory.providers.iter().map(|provider| provider.look_for(wanted))));
    }

    /// Waits until each static device has been tried once.
    pub async fn statics_tried(&self) {
        self.first_attempts.wait().await;
    }

    /// Waits until no provider expects any more devices.
    pub async fn all_found(&self) {
        join_all(self.directory.providers.iter().map(|provider| provider.all_found())).await;
    }

    /// Waits until every provider would know of a second device with some name.
    pub async fn namesakes_heard(&self) {
        join_all(self.directory.providers.iter().map(|provider| provider.namesakes_heard())).await;
    }

    /// Queries, and reads every hello again. It waits for that only a few seconds, and the rest goes on afterwards.
    pub async fn refresh(&self) {
        self.first_round(ANSWERS_IN).await;
        self.directory.update(|registry| registry.reread_all());
        let refreshing = async {
            if self.directory.config.discovery {
                let mut last_query = self.last_query.subscribe();
                self.query.notify_one();
                let _ = last_query.changed().await;
                sleep(ANSWERS_IN).await;
            }
            self.directory.settled().await;
        };
        let _ = timeout(Duration::from_secs(3), refreshing).await;
    }

    async fn began(&self) -> Instant {
        let mut began = self.began.subscribe();
        match began.wait_for(Option::is_some).await.as_deref() {
            Ok(Some(began)) => *began,
            _ => Instant::now(),
        }
    }

    async fn listen(self: Arc<Self>) {
        let directory = &self.directory;
        if directory.config.discovery {
            match Lan::watch().await {
                Ok(lan) => {
                    multicast::start(&self, lan.clone());
                    directory.spawn(doubt_lost_networks(directory.clone(), lan.clone()));
                    if directory.config.bonjour_browse {
                        directory.spawn(mdns::browse(directory.clone(), lan));
                    }
                }
                Err(error) => tracing::warn!("only static devices can be found: {error}"),
            }
        }
        self.began.send_replace(Some(Instant::now()));
        loop {
            sleep(TICK).await;
            directory.update(|registry| registry.tick(Instant::now()));
        }
    }
}

/// Has the devices on a network that has gone dialled again. Nothing else closes their connections, and the next
/// control would be lost in one.
async fn doubt_lost_networks(directory: Arc<Directory>, mut lan: watch::Receiver<Arc<Lan>>) {
    let mut before = lan.borrow_and_update().clone();
    while lan.changed().await.is_ok() {
        let now = lan.borrow_and_update().clone();
        let lost: Vec<_> = before.nets().filter(|net| !now.is_own(net.addr())).collect();
        let was_there = |socket: SocketAddr| lost.iter().any(|net| net.contains(&socket.ip()));
        directory.update(|registry| registry.reread_where(|address| address.socket().is_some_and(was_there)));
        before = now;
    }
}

/// Returns the address to dial for the one that is `claimed` in a datagram, if we may dial it.
pub fn announced(lan: &Lan, claimed: SocketAddr, from: SocketAddr) -> Option<Address> {
    // Linux sends from 0.0.0.0 where loopback is the only interface.
    let is_from_here = lan.is_own(from.ip()) || (from.ip().is_unspecified() && !lan.has_network());
    let interface = match from {
        SocketAddr::V6(from) => from.scope_id(),
        SocketAddr::V4(_) => 0,
    };
    dialable(lan, claimed, is_from_here, interface)
}

/// Returns the address to dial for a claim, if it is in the neighbourhood. Anyone can send a claim, and must not be
/// able to aim us at the internet or at this machine's private ports.
fn dialable(lan: &Lan, claimed: SocketAddr, is_from_here: bool, interface: u32) -> Option<Address> {
    let mut socket = Address::from(claimed).socket()?;
    if let SocketAddr::V6(socket) = &mut socket {
        // A link-local address means nothing without the interface on which it was heard.
        let is_link_local = socket.ip().is_unicast_link_local();
        if is_link_local && interface == 0 {
            return None;
        }
        socket.set_scope_id(if is_link_local { interface } else { 0 });
    }
    let is_near = if lan.is_own(socket.ip()) { is_from_here } else { lan.is_neighbour(socket.ip()) };
    is_near.then_some(Address::Ip(socket))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn promise_11_only_the_neighbourhood_is_dialled() {
        let dial = |claimed: &str, is_from_here| {
            dialable(&Lan::default(), claimed.parse().unwrap(), is_from_here, 3).map(|address| address.to_string())
        };
        assert_eq!(dial("192.168.1.9:9527", false).as_deref(), Some("tcp://192.168.1.9:9527"));
        assert_eq!(dial("[fe80::9%7]:9527", false).as_deref(), Some("tcp://[fe80::9%3]:9527"));
        assert_eq!(dial("127.0.0.1:9527", true).as_deref(), Some("tcp://127.0.0.1:9527"));
        for far in ["127.0.0.1:22", "[::1]:22", "[::ffff:127.0.0.1]:22", "0.0.0.0:22", "198.51.100.7:80"] {
            assert_eq!(dial(far, false), None, "{far}");
        }
    }
}
