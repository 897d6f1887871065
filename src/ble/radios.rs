//! Keeps the bridge's radios in step with the settings, with `ble proxy add` and `remove`, and with loans.

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble::{
    Bridge,
    radio::{NamedRadio, Radio, RadioLabel, esphome::Proxy},
};
use bmahs_source::{Provider, Roster};
use futures_util::future::join_all;
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

use super::{reservation::Reservation, stored::StoredProxies};
use crate::config::proxies::{ConfiguredProxies, NamedProxy};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// This list has the radios that the operator wants.
pub struct RadioList {
    adapters: Vec<NamedRadio>,
    configured: ConfiguredProxies,
    state_dir: Option<PathBuf>,
    stored: StoredProxies,
    /// This says why the stored proxies could not be read the last time.
    store_problem: Option<String>,
    is_borrower: bool,
    in_use: Vec<ProxyInUse>,
}

struct ProxyInUse {
    proxy: NamedProxy,
    radio: Arc<dyn Radio>,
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
    pub fn new(
        adapters: Vec<NamedRadio>,
        configured: ConfiguredProxies,
        state_dir: Option<PathBuf>,
        is_borrower: bool,
    ) -> Self {
        let stored = state_dir.as_deref().map(StoredProxies::read);
        let mut list = Self {
            adapters,
            configured,
            state_dir,
            stored: StoredProxies::default(),
            store_problem: None,
            is_borrower,
            in_use: Vec::new(),
        };
        if let Some(outcome) = stored {
            list.take_stored(outcome);
        }
        list.update_proxies();
        list
    }

    pub fn radios(&self) -> Vec<NamedRadio> {
        let mut radios = self.adapters.clone();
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

    /// Makes a radio for each new proxy, and keeps that of one which is only renamed. Returns true if anything changed.
    fn update_proxies(&mut self) -> bool {
        let wanted = self.stored.merged_with(&self.configured);
        if wanted.iter().eq(self.in_use.iter().map(|it| &it.proxy)) {
            return false;
        }
        let mut earlier = std::mem::take(&mut self.in_use);
        for proxy in wanted {
            let in_use = match earlier.iter().position(|it| it.proxy.settings == proxy.settings) {
                Some(index) => ProxyInUse { proxy, ..earlier.swap_remove(index) },
                None => ProxyInUse::new(proxy, Reservation::new(self.is_borrower)),
            };
            self.in_use.push(in_use);
        }
        for dropped in earlier {
            dropped.reservation.release();
        }
        true
    }
}

impl ProxyInUse {
    fn new(proxy: NamedProxy, reservation: Reservation) -> Self {
        let reservation = Arc::new(reservation);
        let radio = Arc::new(Proxy::new(proxy.settings.clone()).reserving(reservation.clone()));
        Self { proxy, radio, reservation }
    }

    fn label(&self) -> RadioLabel {
        let NamedProxy { settings, name, room } = &self.proxy;
        // A proxy that is added again under a new address keeps its bonds.
        let key = settings.mac.map_or_else(|| settings.address.to_string(), |mac| mac.to_string());
        RadioLabel { key, name: name.clone(), room: room.clone(), is_optional: false }
    }

    /// Starts afresh if another process wants to borrow the proxy and no link of ours needs it. Returns true if so.
    async fn lend_if_wanted(&mut self, bridge: &Bridge) -> bool {
        if !self.reservation.is_loan_wanted() || !bridge.vacate(&self.label().key).await {
            return false;
        }
        tracing::info!("lending the radio {:?} to a command that changes a pairing", self.proxy.name);
        self.reservation.release();
        *self = Self::new(self.proxy.clone(), Reservation::after_loan());
        true
    }
}

impl RadioFollower {
    pub fn new(bridge: Arc<Bridge>, list: RadioList) -> Self {
        Self { bridge, list: Arc::new(Mutex::new(list)) }
    }

    /// Follows the stored proxies, and the requests for loans. It never finishes.
    pub async fn run(self) {
        loop {
            sleep(POLL_INTERVAL).await;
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
        let loans = join_all(list.in_use.iter_mut().map(|proxy| proxy.lend_if_wanted(&self.bridge))).await;
        if list.update_proxies() || loans.contains(&true) {
            self.bridge.set_radios(list.radios()).await;
        }
    }
}

#[async_trait]
impl Provider for RadioFollower {
    fn start(&self, _: Arc<dyn Roster>) {}

    async fn catch_up(&self) -> bool {
        // The gateway may give up waiting, and a change of radios must not be dropped halfway.
        _ = tokio::spawn(self.clone().update()).await;
        true
    }
}
