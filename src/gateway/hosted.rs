//! Devices inside this process.

use std::sync::{Arc, Weak};

use bmahs_device::{Host, Listing, Roster, follow};
use bmahs_protocol::DeviceId;
use futures_util::{StreamExt, future::join_all};
use tokio::time::Instant;

use super::Gateway;
use crate::{link::Peer, registry::Route};

pub(super) struct Hosted(pub Weak<Gateway>);

impl Roster for Hosted {
    fn add(&self, host: Arc<Host>, listing: Listing) {
        let Some(gateway) = self.0.upgrade() else { return };
        let (mut changes, mut events, id) = (host.changes(), follow(host.events()), host.hello().id().clone());
        let peer = gateway.update(|registry| {
            let is_new = !registry.get(&id).is_some_and(|entry| entry.is_hosted_by(&host));
            registry.host(host.clone(), listing, Instant::now());
            registry.get(&id).filter(|_| is_new).map(|entry| Peer::new(&gateway, entry))
        });
        let Some(peer) = peer else { return };
        gateway.clone().spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    () = peer.link.gone.cancelled() => return,
                    Ok(()) = changes.changed() => gateway.update(|registry| registry.rehost(&host, Instant::now())),
                    Some(event) = events.next() => gateway.record(&peer, event),
                }
            }
        });
    }

    fn remove(&self, id: &DeviceId) {
        let Some(gateway) = self.0.upgrade() else { return };
        gateway.update(|registry| {
            if registry.get(id).is_some_and(|entry| entry.address().is_none()) {
                registry.remove(id, "removed");
            }
        });
    }
}

impl Gateway {
    /// Tells those of `devices` that are in this process that `owner` has left.
    pub(crate) async fn owner_left(&self, owner: &str, devices: Vec<DeviceId>) {
        let host = |id: DeviceId| match &self.registry().get(&id)?.route {
            Route::Local(host) => Some(host.clone()),
            Route::Tcp(_) => None,
        };
        let hosts: Vec<_> = devices.into_iter().filter_map(host).collect();
        join_all(hosts.iter().map(|host| host.owner_left(owner))).await;
    }
}
