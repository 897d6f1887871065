//! Bonjour, which only locates a device: the rest of its record is often out of date.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use bmahs_device::lan::Lan;
use bmahs_protocol::{Address, Announce, DeviceId, MDNS_SERVICE};
use mdns_sd::{IfKind, ResolvedService, ScopedIp, ServiceDaemon, ServiceEvent};
use tokio::{sync::watch, time::Instant};

use super::dialable;
use crate::{config::Config, gateway::Gateway, registry::MAX_DEVICES};

const MAX_ADDRESSES: usize = 32;

pub(super) async fn browse(gateway: Arc<Gateway>, lan: watch::Receiver<Arc<Lan>>) {
    if let Err(error) = follow(&gateway, lan).await {
        tracing::warn!("no mDNS: {error}");
    }
}

/// A browser on the interfaces that the operator allows.
pub fn daemon(config: &Config) -> mdns_sd::Result<ServiceDaemon> {
    let daemon = ServiceDaemon::new()?;
    daemon.set_ip_check_interval(1)?;
    let only = &config.mcast_if_v4;
    if !only.is_empty() {
        daemon.disable_interface(IfKind::All)?;
        daemon.enable_interface(only.iter().map(|ip| IfKind::Addr((*ip).into())).collect::<Vec<_>>())?;
    }
    Ok(daemon)
}

async fn follow(gateway: &Arc<Gateway>, lan: watch::Receiver<Arc<Lan>>) -> mdns_sd::Result<()> {
    let daemon = daemon(&gateway.config)?;
    let events = daemon.browse(MDNS_SERVICE)?;
    // A removal gives only the instance name.
    let mut records = HashMap::<String, (DeviceId, Vec<Address>)>::new();
    while let Ok(event) = events.recv_async().await {
        match event {
            ServiceEvent::ServiceResolved(service)
                if records.len() < MAX_DEVICES || records.contains_key(&service.fullname) =>
            {
                let txt = service.txt_properties.iter().map(|property| (property.key(), property.val_str()));
                let Some(announce) = Announce::from_txt(txt) else { continue };
                let (id, addresses) = (announce.identity.id.clone(), addresses(&service, &lan.borrow()));
                gateway.update(|registry| registry.mdns_resolved(announce, &addresses, Instant::now()));
                // The registry may still use an address that the record has dropped, until the record goes.
                let (_, earlier) = records.remove(&service.fullname).filter(|(old, _)| *old == id).unzip();
                let earlier = earlier.into_iter().flatten().filter(|address| !addresses.contains(address));
                let remembered = addresses.iter().cloned().chain(earlier).take(MAX_ADDRESSES).collect();
                records.insert(service.fullname, (id, remembered));
            }
            ServiceEvent::ServiceRemoved(_, name) => {
                let Some((id, mut addresses)) = records.remove(&name) else { continue };
                // A device that is renamed has its new record before the old one goes.
                for (_, kept) in records.values().filter(|(other, _)| *other == id) {
                    addresses.retain(|address| !kept.contains(address));
                }
                gateway.update(|registry| registry.mdns_removed(&id, &addresses, Instant::now()));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The record's addresses that we may dial, the likeliest first.
pub fn addresses(service: &ResolvedService, lan: &Lan) -> Vec<Address> {
    let is_loopback =
        |index| lan.interfaces.iter().any(|interface| interface.index == index && interface.is_loopback());
    let dial = |scoped: &ScopedIp| {
        let heard_on = match scoped {
            ScopedIp::V4(v4) => v4.interface_ids().iter().map(|id| id.index).max_by_key(|index| is_loopback(*index))?,
            ScopedIp::V6(v6) => v6.scope_id().index,
            _ => return None,
        };
        // The library does not say who sent a record. Only this machine can speak on loopback.
        let ip = scoped.to_ip_addr();
        dialable(lan, SocketAddr::new(ip, service.port), !ip.is_loopback() || is_loopback(heard_on), heard_on)
    };
    let mut addresses: Vec<_> = service.addresses.iter().filter_map(dial).collect();
    addresses.sort_by_key(|address| address.socket().map(|s| (s.is_ipv6(), !lan.is_on_link(s.ip()), s)));
    addresses
}
