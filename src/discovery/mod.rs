//! Turns multicast, mDNS and the operator's static entries into sightings.

pub mod mdns;
mod multicast;
mod statics;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_device::lan::Lan;
use bmahs_protocol::Address;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::gateway::Gateway;

const TICK: Duration = Duration::from_secs(1);

pub fn start(gateway: &Arc<Gateway>) {
    gateway.spawn(statics::follow(gateway.clone(), gateway.first_attempts.token()));
    gateway.spawn(listen(gateway.clone()));
}

async fn listen(gateway: Arc<Gateway>) {
    if gateway.config.discovery {
        match Lan::watch().await {
            Ok(lan) => {
                multicast::start(&gateway, lan.clone());
                gateway.spawn(doubt_lost_networks(gateway.clone(), lan.clone()));
                if gateway.config.bonjour_browse {
                    gateway.spawn(mdns::browse(gateway.clone(), lan));
                }
            }
            Err(error) => tracing::warn!("only static devices can be found: {error}"),
        }
    }
    gateway.begin_round();
    loop {
        sleep(TICK).await;
        gateway.update(|registry| registry.tick(Instant::now()));
    }
}

/// Nothing closes a connection whose network has gone, and the next control would be lost in it.
async fn doubt_lost_networks(gateway: Arc<Gateway>, mut lan: watch::Receiver<Arc<Lan>>) {
    let mut before = lan.borrow_and_update().clone();
    while lan.changed().await.is_ok() {
        let now = lan.borrow_and_update().clone();
        let lost: Vec<_> = before.nets().filter(|net| !now.is_own(net.addr())).collect();
        let was_there = |socket: SocketAddr| lost.iter().any(|net| net.contains(&socket.ip()));
        gateway.update(|registry| registry.reread_where(|address| address.socket().is_some_and(was_there)));
        before = now;
    }
}

/// The address to dial for one that a datagram `from` someone names.
pub fn announced(lan: &Lan, claimed: SocketAddr, from: SocketAddr) -> Option<Address> {
    // Linux sends from 0.0.0.0 where loopback is the only interface.
    let is_from_here = lan.is_own(from.ip()) || (from.ip().is_unspecified() && !lan.has_network());
    dialable(lan, claimed, is_from_here, if let SocketAddr::V6(from) = from { from.scope_id() } else { 0 })
}

/// The address to dial for a claim, if it is in the neighbourhood. Anyone can send a claim, and must not be able
/// to aim us at the internet or at this machine's private ports.
fn dialable(lan: &Lan, claimed: SocketAddr, is_from_here: bool, interface: u32) -> Option<Address> {
    let mut socket = Address::from(claimed).socket()?;
    if let SocketAddr::V6(socket) = &mut socket {
        // A link-local address means nothing without the interface on which it was heard.
        let is_link_local = socket.ip().is_unicast_link_local();
        socket.set_scope_id(if is_link_local { Some(interface).filter(|index| *index != 0)? } else { 0 });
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
