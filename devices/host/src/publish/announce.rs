//! One device's announces, answers to queries, and goodbye.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Announce, Query};
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{Network, mdns::MdnsRecord};
use crate::{
    Host,
    lan::{Outlet, Outlets},
    unix_time,
};

/// This many announces are sent in quick succession at the start, and after the interfaces change.
const BURST: u8 = 3;
const BURST_GAP: Duration = Duration::from_millis(300);
/// Changes that follow each other faster than this share an announce.
const CHANGE_GAP: Duration = Duration::from_millis(20);
/// One sender's queries are answered no more often than this.
const ANSWER_GAP: Duration = Duration::from_secs(1);
const MAX_QUERY_SENDERS: usize = 256;

pub(super) struct Announcer {
    host: Arc<Host>,
    port: u16,
    outlets: Outlets,
    queries: broadcast::Receiver<Arc<Query>>,
    /// When each sender of a query was last answered.
    last_answered: HashMap<String, Instant>,
    record: Option<MdnsRecord>,
}

impl Announcer {
    pub(super) fn new(host: Arc<Host>, port: u16, network: &Network) -> Self {
        let record = network.mdns.as_ref().map(|mdns| mdns.record(&host.hello()));
        let outlets = network.outlets.clone();
        let queries = network.queries.subscribe();
        Self { host, port, outlets, queries, last_answered: HashMap::new(), record }
    }

    /// Returns one of the addresses that it announces, which is IPv4 if any is.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.outlets().iter().map(|outlet| self.control(outlet)).min_by_key(SocketAddr::is_ipv6)
    }

    pub(super) async fn run(mut self, stop: CancellationToken) {
        let mut changes = self.host.changes();
        let identity = self.host.hello().identity;
        let mut burst_left = BURST;
        let mut next_announce = Instant::now();
        let mut last_announce = Instant::now();
        self.outlets.mark_unchanged();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                () = sleep_until(next_announce) => {
                    self.announce();
                    burst_left = burst_left.saturating_sub(1);
                    let gap = if burst_left > 0 { BURST_GAP } else { Announce::HEARTBEAT };
                    last_announce = Instant::now();
                    next_announce = last_announce + gap;
                }
                Ok(()) = changes.changed() => next_announce = next_announce.min(last_announce + CHANGE_GAP),
                Ok(()) = self.outlets.changed() => {
                    // A new interface may drop what is sent in its first moments.
                    burst_left = BURST;
                    next_announce = Instant::now();
                }
                query = self.queries.recv() => match query {
                    Ok(query) => {
                        let is_for_us = query.sender != *identity.id && query.wants(&identity.kind);
                        if is_for_us && self.may_answer(&query) {
                            let jitter = Duration::from_millis(fastrand::u64(20..=120));
                            next_announce = next_announce.min(Instant::now() + jitter);
                        }
                    }
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => break,
                },
            }
        }
        self.record = None;
        self.say_goodbye();
        sleep(BURST_GAP).await;
        self.say_goodbye();
    }

    /// Returns true if the query's sender may be answered now, and then counts it as answered.
    fn may_answer(&mut self, query: &Query) -> bool {
        self.last_answered.retain(|_, answered| answered.elapsed() < ANSWER_GAP);
        let allowed = self.last_answered.len() < MAX_QUERY_SENDERS && !self.last_answered.contains_key(&query.sender);
        if allowed {
            self.last_answered.insert(query.sender.clone(), Instant::now());
        }
        allowed
    }

    fn announce(&mut self) {
        let hello = self.host.hello();
        let event = self.host.transition();
        let outlets = self.outlets();
        for outlet in &outlets {
            let ipv6 = outlet.interface.ipv6().filter(|ip| !ip.is_loopback());
            outlet.send(&hello.to_announce(event, self.control(outlet), ipv6, unix_time()));
        }
        if let Some(record) = &mut self.record {
            let ips: Vec<_> = outlets.iter().map(|outlet| outlet.ip).filter(|ip| !ip.is_loopback()).collect();
            record.update(&hello, event, ips, self.port);
        }
    }

    fn say_goodbye(&self) {
        let hello = self.host.hello();
        for outlet in self.outlets() {
            outlet.send(&hello.to_goodbye(self.control(&outlet), unix_time()));
        }
    }

    /// Returns the outlets to announce on. Loopback is used only on a machine that has no network.
    fn outlets(&self) -> Vec<Arc<Outlet>> {
        let mut outlets = self.outlets.borrow().clone();
        if outlets.iter().any(|outlet| !outlet.ip.is_loopback()) {
            outlets.retain(|outlet| !outlet.ip.is_loopback());
        }
        outlets
    }

    /// Returns the control address to announce on an outlet. An IPv4 address is preferred, even in the IPv6 group.
    fn control(&self, outlet: &Outlet) -> SocketAddr {
        if outlet.ip.is_ipv6()
            && let Some(ipv4) = outlet.interface.ipv4()
        {
            return SocketAddr::from((ipv4, self.port));
        }
        SocketAddr::from((outlet.ip, self.port))
    }
}
