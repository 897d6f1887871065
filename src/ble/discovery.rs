//! Finding ESPHome nodes by mDNS.

use std::{error::Error, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble::radio::esphome::{Locate, ProxyAddress};
use bmahs_ble_decode::Address;
use bmahs_device::lan::Lan;
use bmahs_gateway::{config::Config, discovery::mdns, state::Store};
use mdns_sd::{Receiver, ServiceDaemon, ServiceEvent};
use parking_lot::Mutex;
use tokio::{sync::watch, task::spawn_blocking, time::Instant};

use super::stored::StoredProxies;
use crate::config::proxies::{NamedProxy, parse_label};

const MDNS_SERVICE: &str = "_esphomelib._tcp.local.";
/// A proxy that is down is tried again for each call, and most of those should not wait for a search as well.
const MIN_SEARCH_INTERVAL: Duration = Duration::from_secs(15);

/// A browser asks the network for ESPHome nodes until it is dropped.
pub struct NodeBrowser {
    daemon: ServiceDaemon,
    events: Receiver<ServiceEvent>,
    lan: watch::Receiver<Arc<Lan>>,
}

/// This finds one stored proxy when it has moved, and stores its new address.
pub struct Locator {
    config: Arc<Config>,
    state_dir: PathBuf,
    last_search: Mutex<Option<Instant>>,
}

impl NodeBrowser {
    pub async fn start(config: &Config) -> Result<Self, Box<dyn Error + Send + Sync>> {
        if !config.discovery || !config.bonjour_browse {
            return Err("discovery or mDNS is turned off".into());
        }
        let lan = Lan::watch().await?;
        let daemon = mdns::daemon(config)?;
        let events = daemon.browse(MDNS_SERVICE)?;
        Ok(Self { daemon, events, lan })
    }

    /// Returns the name of the next record, and its node. A record does not say whether that is a proxy.
    pub async fn next(&self) -> Option<(String, NamedProxy)> {
        loop {
            let ServiceEvent::ServiceResolved(service) = self.events.recv_async().await.ok()? else { continue };
            let addresses = mdns::addresses(&service, &self.lan.borrow());
            let Some(socket) = addresses.first().and_then(|address| address.socket()) else { continue };
            let mut node = NamedProxy::new(socket.into(), None);
            node.settings.mac = service.get_property_val_str("mac").and_then(|mac| mac.parse().ok());
            let instance = service.fullname.trim_end_matches(MDNS_SERVICE).trim_end_matches('.');
            if let Ok(name) = parse_label(service.get_property_val_str("friendly_name").unwrap_or(instance)) {
                node.name = name;
            }
            return Some((service.fullname, node));
        }
    }
}

impl Drop for NodeBrowser {
    fn drop(&mut self) {
        _ = self.daemon.shutdown();
    }
}

impl Locator {
    pub fn new(config: Arc<Config>, state_dir: PathBuf) -> Self {
        Self { config, state_dir, last_search: Mutex::default() }
    }

    /// Returns true if the network may be searched now, and then counts it as searched.
    fn take_turn(&self) -> bool {
        let mut last_search = self.last_search.lock();
        if last_search.is_some_and(|at| at.elapsed() < MIN_SEARCH_INTERVAL) {
            return false;
        }
        *last_search = Some(Instant::now());
        true
    }
}

#[async_trait]
impl Locate for Locator {
    async fn locate(&self, mac: Address) -> Option<ProxyAddress> {
        if !self.take_turn() {
            return None;
        }
        let browser = NodeBrowser::start(&self.config).await.ok()?;
        loop {
            let (_, node) = browser.next().await?;
            if node.settings.mac == Some(mac) {
                return Some(node.settings.address);
            }
        }
    }

    async fn note_move(&self, mac: Address, from: ProxyAddress, to: ProxyAddress) {
        tracing::info!("the proxy at {from} has moved to {to}");
        let store = Store::new(&self.state_dir);
        let change = move |stored: &mut StoredProxies| {
            // The operator may have given it yet another address meanwhile.
            if let Some(proxy) = stored.proxies.iter_mut().find(|proxy| proxy.mac == mac && proxy.address == from) {
                proxy.address = to;
            }
            Ok(())
        };
        if let Ok(Err(error)) = spawn_blocking(move || store.update(change)).await {
            tracing::warn!("the proxy's new address could not be stored: {error}");
        }
    }
}
