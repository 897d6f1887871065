//! Keeps the bridge's radios in step with the adapters, the settings, `ble proxy add` and `remove`, and loans.

use std::{mem, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble::{
    Bridge,
    radio::{
        NamedRadio, RadioLabel,
        esphome::{Proxy, ProxySettings},
    },
};
use bmahs_gateway::{config::Config, polling};
use bmahs_source::{Provider, Roster};
use futures_util::future::join_all;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{adapters::AdapterList, discovery::Locator, reservation::Reservation, stored::StoredProxies};
use crate::config::{
    ble::LiveBle,
    proxies::{ConfiguredProxies, NamedProxy, ProxyUser},
};

const POLL_INTERVAL: Duration = polling::BASE_INTERVAL.saturating_mul(3);

/// This list has the radios that the operator wants.
pub struct RadioList {
    adapters: AdapterList,
    config: Arc<Config>,
    configured: ConfiguredProxies,
    state_dir: Option<PathBuf>,
    stored: StoredProxies,
    /// This says why the stored proxies could not be read the last time.
    store_problem: Option<String>,
    /// The runs of `ble proxy add` up to the one with this number have had their effect.
    last_addition: u64,
    user: ProxyUser,
    in_use: Vec<ProxyInUse>,
}

struct ProxyInUse {
    proxy: NamedProxy,
    radio: Arc<Proxy>,
    reservation: Arc<Reservation>,
}

/// This gives a bridge each change of the list. It is a provider without devices, so that the gateway has it catch up
/// before a command joins.
#[derive(Clone)]
pub struct RadioFollower {
    bridge: Arc<Bridge>,
    list: Arc<Mutex<RadioList>>,
}

impl RadioList {
    pub fn new(adapters: AdapterList, config: &Config, live: &LiveBle) -> Self {
        let state_dir = config.state().ok();
        let stored = state_dir.as_deref().map(StoredProxies::read);
        let mut list = Self {
            adapters,
            config: Arc::new(config.clone()),
            configured: live.proxies.clone(),
            state_dir,
            stored: StoredProxies::default(),
            store_problem: None,
            last_addition: 0,
            user: live.proxy_user,
            in_use: Vec::new(),
        };
        if let Some(outcome) = stored {
            list.take_stored(outcome);
        }
        list.update_proxies();
        list
    }

    pub fn radios(&self) -> Vec<NamedRadio> {
        let mut radios = self.adapters.radios();
        radios.extend(self.in_use.iter().map(|it| NamedRadio { radio: it.radio.clone(), label: it.label() }));
        radios
    }

    /// Takes up what the file holds. If it cannot be read, the earlier proxies stay.
    fn take_stored(&mut self, outcome: std::io::Result<StoredProxies>) {
        match outcome {
            Ok(stored) => {
                self.stored = stored;
                self.store_problem = None;
            }
            Err(error) => {
                let problem = Some(crate::config::without_secrets(&error.to_string()));
                if let Some(new) = &problem
                    && problem != self.store_problem
                {
                    tracing::error!("the proxies of `ble proxy add` cannot be read: {new}");
                }
                self.store_problem = problem;
            }
        }
    }

    /// Makes a radio for each new proxy, and for one that is down and has been added again, since that radio may have
    /// given up. Any other keeps its radio. Returns true if anything changed.
    fn update_proxies(&mut self) -> bool {
        let last_addition = mem::replace(&mut self.last_addition, self.stored.last_addition());
        let mut earlier = mem::take(&mut self.in_use);
        let mut has_changed = false;
        for proxy in self.stored.merged_with(&self.configured) {
            let is_added_again = self.stored.was_added_after(last_addition, &proxy.settings.address);
            let can_stay = |it: &ProxyInUse| it.serves(&proxy) && (!is_added_again || it.radio.is_subscribed());
            let in_use = match earlier.iter().position(can_stay) {
                Some(index) => {
                    has_changed |= earlier[index].proxy != proxy;
                    ProxyInUse { proxy, ..earlier.remove(index) }
                }
                None => {
                    has_changed = true;
                    self.start_using(proxy, self.new_reservation())
                }
            };
            self.in_use.push(in_use);
        }
        for dropped in &earlier {
            dropped.reservation.release();
        }
        has_changed || !earlier.is_empty()
    }

    /// Starts afresh with each proxy that another process wants to borrow, unless a link of ours needs it. Returns true
    /// if there was one.
    async fn lend(&mut self, bridge: &Bridge) -> bool {
        let loans = join_all(self.in_use.iter().map(|proxy| proxy.vacate_if_wanted(bridge))).await;
        for (index, is_lent) in loans.iter().enumerate() {
            if *is_lent {
                self.in_use[index] =
                    self.start_using(self.in_use[index].proxy.clone(), self.new_reservation().after_giving_way());
            }
        }
        loans.contains(&true)
    }

    fn new_reservation(&self) -> Reservation {
        Reservation::new(self.user, self.state_dir.as_deref())
    }

    fn start_using(&self, proxy: NamedProxy, reservation: Reservation) -> ProxyInUse {
        let reservation = Arc::new(reservation);
        let mut radio = Proxy::new(proxy.settings.clone()).reserving(reservation.clone());
        if let Some(state_dir) = &self.state_dir {
            radio = radio.locating(Arc::new(Locator::new(self.config.clone(), state_dir.clone())));
        }
        ProxyInUse { proxy, radio: Arc::new(radio), reservation }
    }
}

impl ProxyInUse {
    /// Returns true if this radio is for that proxy, which may have a new name, or the address that the radio has found.
    fn serves(&self, proxy: &NamedProxy) -> bool {
        let moved = ProxySettings { address: self.radio.address(), ..self.proxy.settings.clone() };
        proxy.settings == self.proxy.settings || proxy.settings == moved
    }

    fn label(&self) -> RadioLabel {
        let NamedProxy { settings, name, room } = &self.proxy;
        // A proxy that is added again under a new address keeps its bonds.
        let key = settings.mac.map_or_else(|| settings.address.to_string(), |mac| mac.to_string());
        RadioLabel { key, name: name.clone(), room: room.clone(), is_optional: false }
    }

    /// Gives up the proxy if another process wants to borrow it and no link of ours needs it. Returns true if so.
    async fn vacate_if_wanted(&self, bridge: &Bridge) -> bool {
        if !self.reservation.is_asked_for() || !bridge.vacate(&self.label().key).await {
            return false;
        }
        tracing::info!(
            "leaving the radio {:?} to a lasting gateway, or to a command that changes a pairing",
            self.proxy.name
        );
        self.reservation.release();
        true
    }
}

impl RadioFollower {
    pub fn new(bridge: Arc<Bridge>, list: RadioList) -> Self {
        Self { bridge, list: Arc::new(Mutex::new(list)) }
    }

    /// Follows the adapters, the stored proxies, and the requests for loans. It never finishes.
    pub async fn run(self) {
        loop {
            polling::next_poll(POLL_INTERVAL).await;
            self.clone().update().await;
        }
    }

    pub async fn set_configured(&self, configured: ConfiguredProxies) {
        self.list.lock().await.configured = configured;
    }

    async fn update(self) {
        let mut list = self.list.lock().await;
        if let Some(state_dir) = list.state_dir.clone()
            && let Ok(outcome) = spawn_blocking(move || StoredProxies::read(&state_dir)).await
        {
            list.take_stored(outcome);
        }
        let changes = [list.lend(&self.bridge).await, list.update_proxies(), list.adapters.update()];
        if changes.contains(&true) {
            self.bridge.set_radios(list.radios()).await;
        }
    }
}

#[async_trait]
impl Provider for RadioFollower {
    fn start(&self, _: Arc<dyn Roster>) {}

    /// The first adapter has to be open to tell of the others, and a command may need those for its only call.
    async fn ready(&self) {
        self.bridge.ready().await;
        self.catch_up().await;
    }

    async fn catch_up(&self) -> bool {
        // The gateway may give up waiting, and a change of radios must not be dropped halfway.
        _ = tokio::spawn(self.clone().update()).await;
        true
    }
}
