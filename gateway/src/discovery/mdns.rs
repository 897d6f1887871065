//! This browses Bonjour, which only locates a device. The rest of its record is often out of date.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use bmahs_device::lan::Lan;
use bmahs_protocol::{Address, Announce, DeviceId, MDNS_SERVICE};
use mdns_sd::{IfKind, ResolvedService, ScopedIp, ServiceDaemon, ServiceEvent};
use tokio::{sync::watch, time::Instant};

use super::dialable;
use crate::{config::Config, directory::Directory, registry::MAX_DEVICES};

const MAX_ADDRESSES: usize = 32;

pub(super) async fn browse(directory: Arc<Directory>, lan: watch::Receiver<Arc<Lan>>) {
    if let Err(error) = follow(&directory, lan).await {
        tracing::warn!("no mDNS: {error}");
    }
}

/// Returns a browser on the interfaces that the operator allows.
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

async fn follow(directory: &Arc<Directory>, lan: watch::Receiver<Arc<Lan>>) -> mdns_sd::Result<()> {
    let daemon = daemon(&directory.config)?;
    let events = daemon.browse(MDNS_SERVICE)?;
    let mut records = Records::default();
    while let Ok(event) = events.recv_async().await {
        match event {
            ServiceEvent::ServiceResolved(service) if records.has_room_for(&service.fullname) => {
                let txt = service.txt_properties.iter().map(|property| (property.key(), property.val_str()));
                let Some(announce) = Announce::from_txt(txt) else { continue };
                let id = announce.identity.id.clone();
                let addresses = addresses(&service, &lan.borrow());
                directory.update(|registry| registry.mdns_resolved(announce, &addresses, Instant::now()));
                records.insert(service.fullname, id, addresses);
            }
            ServiceEvent::ServiceRemoved(_, name) => {
                let Some((id, addresses)) = records.remove(&name) else { continue };
                directory.update(|registry| registry.mdns_removed(&id, &addresses, Instant::now()));
            }
            _ => {}
        }
    }
    Ok(())
}

/// These are the records that are live. They are kept because a removal gives only the instance name.
#[derive(Default)]
struct Records {
    ids: HashMap<String, DeviceId>,
    addresses: BTreeMap<(DeviceId, String), Vec<Address>>,
}

impl Records {
    fn has_room_for(&self, name: &str) -> bool {
        self.ids.len() < MAX_DEVICES || self.ids.contains_key(name)
    }

    fn insert(&mut self, name: String, id: DeviceId, mut addresses: Vec<Address>) {
        // The registry may still use an address that the record has dropped, until the record goes.
        if let Some((earlier_id, mut earlier)) = self.take(&name)
            && earlier_id == id
        {
            earlier.retain(|address| !addresses.contains(address));
            addresses.extend(earlier);
        }
        addresses.truncate(MAX_ADDRESSES);
        self.ids.insert(name.clone(), id.clone());
        self.addresses.insert((id, name), addresses);
    }

    /// Removes a record. Returns its device, and the addresses that no other record of that device has.
    fn remove(&mut self, name: &str) -> Option<(DeviceId, Vec<Address>)> {
        let (id, mut addresses) = self.take(name)?;
        // A device that is renamed has its new record before the old one goes.
        for ((other, _), kept) in self.addresses.range((id.clone(), String::new())..) {
            if *other != id {
                break;
            }
            addresses.retain(|address| !kept.contains(address));
        }
        Some((id, addresses))
    }

    fn take(&mut self, name: &str) -> Option<(DeviceId, Vec<Address>)> {
        let (name, id) = self.ids.remove_entry(name)?;
        let addresses = self.addresses.remove(&(id.clone(), name))?;
        Some((id, addresses))
    }
}

/// Returns the record's addresses that we may dial, the likeliest first.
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
        let may_be_from_here = !ip.is_loopback() || is_loopback(heard_on);
        dialable(lan, SocketAddr::new(ip, service.port), may_be_from_here, heard_on)
    };
    let mut addresses: Vec<_> = service.addresses.iter().filter_map(dial).collect();
    addresses
        .sort_by_key(|address| address.socket().map(|socket| (socket.is_ipv6(), !lan.is_on_link(socket.ip()), socket)));
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_goes_takes_only_the_addresses_that_its_device_has_nowhere_else() {
        let at = |host: u8| Address::from(SocketAddr::from(([10, 0, 0, host], 9527)));
        let (mut records, [lamp, other]) = (Records::default(), ["lamp", "other"].map(DeviceId::from_name));
        records.insert("old".into(), lamp.clone(), vec![at(1), at(2)]);
        records.insert("old".into(), lamp.clone(), vec![at(3)]);
        records.insert("new".into(), lamp.clone(), vec![at(2)]);
        records.insert("other".into(), other, vec![at(1)]);
        assert_eq!(records.remove("old"), Some((lamp.clone(), vec![at(3), at(1)])));
        assert_eq!(records.remove("new"), Some((lamp, vec![at(2)])));
        assert_eq!(records.remove("new"), None);
    }
}
