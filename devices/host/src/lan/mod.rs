//! This machine's networks, and multicast on them.

mod multicast;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;
pub use multicast::{Multicast, Outlet, Outlets};
use tokio::sync::watch;

/// The interfaces that are up, at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lan {
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub nets: Vec<IpNet>,
    /// This is false for loopback and for tunnels, which have no hardware address.
    pub is_lan: bool,
}

impl Lan {
    /// Returns a channel that holds the current interfaces. It follows their changes for as long as anyone watches.
    pub async fn watch() -> io::Result<watch::Receiver<Arc<Self>>> {
        let watcher = netwatcher::watch_interfaces_async::<netwatcher::async_adapter::Tokio>();
        let mut watcher = watcher.map_err(|error| io::Error::other(format!("cannot list interfaces: {error}")))?;
        let (sender, receiver) = watch::channel(Self::from_update(watcher.changed().await));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    update = watcher.changed() => {
                        sender.send_replace(Self::from_update(update));
                    }
                    () = sender.closed() => return,
                }
            }
        });
        Ok(receiver)
    }

    /// Returns true if `ip` is one of this machine's.
    pub fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.nets().any(|net| net.addr() == ip)
    }

    /// Returns true if `ip` is a private or on-link unicast address. Loopback is not.
    pub fn is_neighbour(&self, ip: IpAddr) -> bool {
        let private = match ip {
            IpAddr::V4(ip) => ip.is_private(),
            IpAddr::V6(ip) => ip.is_unique_local() || ip.is_unicast_link_local(),
        };
        if ip.is_loopback() || ip.is_multicast() || ip.is_unspecified() {
            return false;
        }
        // 169.254.0.0/16 counts only where we have such an address too: cloud metadata services live there.
        private || self.is_on_link(ip)
    }

    pub fn is_on_link(&self, ip: IpAddr) -> bool {
        self.nets().any(|net| net.prefix_len() > 0 && net.contains(&ip))
    }

    /// Returns true if any LAN interface has an IPv4 address.
    pub fn has_network(&self) -> bool {
        self.interfaces.iter().any(|interface| interface.is_lan && interface.ipv4().is_some())
    }

    /// Returns each address of this machine, with the length of its network's prefix.
    pub fn nets(&self) -> impl Iterator<Item = &IpNet> {
        self.interfaces.iter().flat_map(|interface| &interface.nets)
    }

    fn from_update(update: netwatcher::Update) -> Arc<Self> {
        let convert = |interface: netwatcher::Interface| Interface {
            index: interface.index,
            nets: interface.ips.iter().filter_map(|ip| IpNet::new(ip.ip, ip.prefix_len).ok()).collect(),
            is_lan: interface.hw_addr.contains(|c| !matches!(c, '0' | ':')),
            name: interface.name,
        };
        let mut interfaces: Vec<_> = update.interfaces.into_values().map(convert).collect();
        interfaces.sort_by_key(|interface| interface.index);
        Arc::new(Self { interfaces })
    }
}

impl Interface {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.nets.iter().map(IpNet::addr)
    }

    pub fn is_loopback(&self) -> bool {
        self.ips().any(|ip| ip.is_loopback())
    }

    /// Returns its best IPv4 address, which is a link-local one only if there is no other.
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        self.ips().filter_map(as_ipv4).min_by_key(Ipv4Addr::is_link_local)
    }

    /// Returns its best IPv6 address, which is a link-local one only if there is no other.
    pub fn ipv6(&self) -> Option<Ipv6Addr> {
        self.ips().filter_map(as_ipv6).min_by_key(|ip| (ip.is_unicast_link_local(), !ip.is_unique_local()))
    }
}

pub(crate) fn as_ipv4(ip: IpAddr) -> Option<Ipv4Addr> {
    match ip {
        IpAddr::V4(ip) => Some(ip),
        IpAddr::V6(_) => None,
    }
}

pub(crate) fn as_ipv6(ip: IpAddr) -> Option<Ipv6Addr> {
    match ip {
        IpAddr::V4(_) => None,
        IpAddr::V6(ip) => Some(ip),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_private_or_on_link() {
        let nets = ["127.0.0.1/8", "203.0.113.5/24", "2001:db8:1::5/64"].map(|net| net.parse().unwrap());
        let lan =
            Lan { interfaces: vec![Interface { index: 1, name: "eth0".into(), nets: nets.into(), is_lan: true }] };
        for near in ["10.9.8.7", "192.168.0.1", "203.0.113.99", "fd00::1", "fe80::1", "2001:db8:1::9"] {
            assert!(lan.is_neighbour(near.parse().unwrap()), "{near}");
        }
        for far in ["127.0.0.1", "0.0.0.0", "::", "::1", "198.51.100.1", "169.254.1.1", "224.0.0.1", "2001:db8:2::9"] {
            assert!(!lan.is_neighbour(far.parse().unwrap()), "{far}");
        }
    }
}
