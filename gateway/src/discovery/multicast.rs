//! This hears announces and goodbyes, and sends our own queries.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_device::{
    lan::{Lan, Multicast, Outlets},
    random_hex, unix_time,
};
use bmahs_protocol::{Datagram, Query};
use futures_util::FutureExt;
use tokio::{
    sync::watch,
    task::coop,
    time::{Instant, sleep},
};

use super::{Discovery, announced, pacing::Pacing};
use crate::{directory::Directory, registry::Sighting};

/// Devices answer one sender at most once a second.
const QUERY_GAP: Duration = Duration::from_millis(1100);

pub(super) fn start(discovery: &Arc<Discovery>, lan: watch::Receiver<Arc<Lan>>) {
    let directory = &discovery.directory;
    let only_v4 = directory.config.mcast_if_v4.clone();
    for absent in only_v4.iter().filter(|ip| !lan.borrow().is_own((**ip).into())) {
        tracing::warn!("BMAHS_MCAST_IF_V4 names {absent}, which no interface has at the moment");
    }
    let multicast = Multicast::join(lan.clone(), only_v4);
    directory.spawn(ask(discovery.clone(), multicast.outlets()));
    directory.spawn(listen(discovery.clone(), multicast, lan));
}

async fn listen(discovery: Arc<Discovery>, mut multicast: Multicast, lan: watch::Receiver<Arc<Lan>>) {
    let mut parser = CachingParser::default();
    let mut pacing = Pacing::new(Instant::now());
    let mut count: u32 = 0;
    loop {
        let mut next = Some(multicast.next_bytes().await);
        while let Some((bytes, from)) = next {
            if let Some(datagram) = parser.parse(bytes) {
                hear(&discovery.directory, datagram, from, &lan.borrow());
            }
            count = count.saturating_add(1);
            next = multicast.next_bytes().now_or_never();
        }
        // tokio makes a task yield after so many reads, although more datagrams may be waiting.
        if !coop::has_budget_remaining() {
            continue;
        }
        let last_query = *discovery.last_query.borrow();
        if let Some(pause) = pacing.pause_after(count, last_query, Instant::now()) {
            multicast.pause(pause).await;
        }
        count = 0;
    }
}

/// This remembers the last datagram. Many devices repeat their announce after each command, and parsing it costs half
/// a call.
#[derive(Default)]
struct CachingParser {
    bytes: Vec<u8>,
    datagram: Option<Datagram>,
}

impl CachingParser {
    fn parse(&mut self, bytes: &[u8]) -> Option<&Datagram> {
        if self.bytes != bytes {
            bytes.clone_into(&mut self.bytes);
            self.datagram = Datagram::parse(bytes);
        }
        self.datagram.as_ref()
    }
}

/// Takes in a datagram that was sent to the group, on a machine whose networks are `lan`.
pub fn hear(directory: &Arc<Directory>, datagram: &Datagram, from: SocketAddr, lan: &Lan) {
    match datagram {
        Datagram::Announce(announce) => {
            let Some(address) = announce.control.as_ref().and_then(|at| announced(lan, at.socket()?, from)) else {
                tracing::debug!("{:?} announces no address that we may dial", announce.identity.id);
                return;
            };
            let sighting = Sighting { announce, address, sender: Some(from) };
            directory.update(|registry| registry.observe(sighting, Instant::now()));
        }
        Datagram::Goodbye(goodbye) => {
            directory.update(|registry| registry.goodbye(goodbye, from.ip(), Instant::now()));
        }
        Datagram::Query(_) => {}
    }
}

/// Queries at the start, when the interfaces change, when asked to, and now and then.
async fn ask(discovery: Arc<Discovery>, mut outlets: Outlets) {
    let config = &discovery.directory.config;
    // Each process asks under an id of its own, or a device that has just answered one run of `ctl` would ignore
    // the next.
    let query = Query { sender: format!("{}-{}", config.agent_id, random_hex::<3>()), want: "*".into() };
    // A datagram may be lost, and an interface that has just come up drops them for a second or two.
    let mut repeats: u32 = 1;
    loop {
        let datagram = query.to_bytes(unix_time());
        for outlet in outlets.borrow_and_update().iter() {
            outlet.send(&datagram);
        }
        discovery.last_query.send_replace(Instant::now());
        let next = async {
            sleep(QUERY_GAP).await;
            if repeats == 0 {
                tokio::select! {
                    () = discovery.query.notified() => {}
                    () = sleep(config.query_interval) => {}
                }
            }
        };
        repeats = tokio::select! {
            () = next => repeats.saturating_sub(1),
            Ok(()) = outlets.changed() => {
                // Changes come in bursts.
                sleep(Duration::from_millis(50)).await;
                3
            }
        };
    }
}
