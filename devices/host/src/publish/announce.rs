//! One device's announces, answers to queries, and goodbye.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::{Announce, Query};
use tokio::{
    sync::broadcast,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{Network, bonjour::Record};
use crate::{
    Host,
    lan::{Outlet, Outlets},
    unix_time,
};

const BURST: u8 = 3;
const BURST_GAP: Duration = Duration::from_millis(300);
/// Changes that follow each other faster than this share an announce.
const CHANGE_GAP: Duration = Duration::from_millis(20);
const ANSWER_GAP: Duration = Duration::from_secs(1);
const MAX_ASKERS: usize = 256;

pub(super) struct Announcer {
    host: Arc<Host>,
    port: u16,
    outlets: Outlets,
    queries: broadcast::Receiver<Arc<Query>>,
    /// When each sender of a query was last answered.
    askers: HashMap<String, Instant>,
    record: Option<Record>,
}

impl Announcer {
    pub(super) fn new(host: Arc<Host>, port: u16, network: &Network) -> Self {
        let record = network.bonjour.as_ref().map(|bonjour| bonjour.record(&host.hello()));
        let (outlets, queries) = (network.outlets.clone(), network.queries.subscribe());
        Self { host, port, outlets, queries, askers: HashMap::new(), record }
    }

    /// One of the addresses that it announces.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.outlets().iter().map(|outlet| self.control(outlet)).min_by_key(SocketAddr::is_ipv6)
    }

    pub(super) async fn run(mut self, stop: CancellationToken) {
        let (mut changes, hello) = (self.host.changes(), self.host.hello());
        let (mut burst, mut next, mut last) = (BURST, Instant::now(), Instant::now());
        self.outlets.mark_unchanged();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                () = sleep_until(next) => {
                    self.announce();
                    burst = burst.saturating_sub(1);
                    last = Instant::now();
                    next = last + if burst > 0 { BURST_GAP } else { Announce::HEARTBEAT };
                }
                Ok(()) = changes.changed() => next = next.min(last + CHANGE_GAP),
                // A new interface may drop what is sent in its first moments.
                Ok(()) = self.outlets.changed() => (burst, next) = (BURST, Instant::now()),
                query = self.queries.recv() => match query {
                    Ok(query) if query.sender != **hello.id() && query.wants(&hello.identity.kind) && self.may_answer(&query) => {
                        next = next.min(Instant::now() + Duration::from_millis(fastrand::u64(20..=120)));
                    }
                    Err(broadcast::error::RecvError::Closed) => break,
                    _ => {}
                },
            }
        }
        self.record = None;
        self.say_goodbye();
        sleep(BURST_GAP).await;
        self.say_goodbye();
    }

    fn may_answer(&mut self, query: &Query) -> bool {
        self.askers.retain(|_, answered| answered.elapsed() < ANSWER_GAP);
        let allowed = self.askers.len() < MAX_ASKERS && !self.askers.contains_key(&query.sender);
        if allowed {
            self.askers.insert(query.sender.clone(), Instant::now());
        }
        allowed
    }

    fn announce(&mut self) {
        let (hello, event, outlets) = (self.host.hello(), self.host.transition(), self.outlets());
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

    /// Loopback serves only a machine with no network, where it is the one way to be found.
    fn outlets(&self) -> Vec<Arc<Outlet>> {
        let mut outlets = self.outlets.borrow().clone();
        if outlets.iter().any(|outlet| !outlet.ip.is_loopback()) {
            outlets.retain(|outlet| !outlet.ip.is_loopback());
        }
        outlets
    }

    /// IPv4 is preferred, in both groups.
    fn control(&self, outlet: &Outlet) -> SocketAddr {
        let v4 = outlet.interface.ipv4().filter(|_| outlet.ip.is_ipv6());
        (v4.map_or(outlet.ip, IpAddr::from), self.port).into()
    }
}
