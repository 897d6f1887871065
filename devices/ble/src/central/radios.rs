//! The list of radios, which may change while the program runs.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{Central, Status};
use crate::{
    radio::{Absent, NamedRadio, RadioId, RadioLabel, Slots},
    station::Station,
};

/// Idle links have this long to close, when their radio is wanted elsewhere.
const VACATE_TIMEOUT: Duration = Duration::from_secs(2);

/// A radio is in this state just now.
#[derive(Clone, Debug)]
pub struct RadioState {
    pub label: RadioLabel,
    pub backend: &'static str,
    pub status: Status,
    pub slots: Slots,
}

impl Central {
    /// Returns the state of each radio, except for an adapter that nobody misses.
    pub fn radios(&self) -> Vec<RadioState> {
        let mut states = Vec::new();
        for station in self.expected_stations() {
            states.push(RadioState {
                label: station.label(),
                backend: station.backend(),
                status: station.status(),
                slots: station.slots(),
            });
        }
        states
    }

    /// Waits until the first attempt to open each radio has ended.
    pub async fn all_started(&self) {
        self.until_status(|| self.expected_stations().iter().all(|station| station.status() != Status::Starting)).await;
    }

    /// Waits until a condition on the radios' statuses holds.
    pub(super) async fn until_status(&self, condition: impl Fn() -> bool) {
        let mut updates = self.status_updates();
        while !condition() {
            _ = updates.changed().await;
        }
    }

    /// Returns what the operator calls a radio, unless it is the only one and has no name of its own.
    pub fn label_of(&self, radio: RadioId) -> Option<RadioLabel> {
        let stations = self.stations();
        let label = stations.iter().find(|station| station.id() == radio)?.label();
        if stations.len() == 1 && label.is_optional { None } else { Some(label) }
    }

    /// Returns the name of what drives the first radio.
    pub fn backend(&self) -> &'static str {
        self.expected_stations()[0].backend()
    }

    /// Makes these the radios. One that is already in use goes on undisturbed, under its new label.
    pub(crate) async fn set_radios(&self, radios: Vec<NamedRadio>) {
        let _one_at_a_time = self.radios_lock.lock().await;
        let stations = self.stations();
        let leaving = stations.iter().filter(|station| !radios.iter().any(|named| station.drives(&named.radio)));
        // They let go first, since a newcomer may be the same proxy with another key.
        join_all(leaving.map(|station| station.shut_down())).await;
        self.install(radios);
    }

    /// Closes the idle links of the radio with that key. Returns false if it is down, or has a link that is in use.
    pub(crate) async fn vacate(&self, key: &str) -> bool {
        match self.station_with_key(key) {
            Some(station) => station.is_scanning() && station.close_idle_links(VACATE_TIMEOUT).await,
            None => false,
        }
    }

    /// Replaces the list of stations, and gives each new radio a station.
    pub(super) fn install(&self, mut radios: Vec<NamedRadio>) {
        if radios.is_empty() {
            radios.push(NamedRadio::adapter(Arc::new(Absent("there is no adapter to use, and no proxy"))));
        }
        let earlier = self.stations();
        let mut stations = Vec::new();
        for named in radios {
            if let Some(station) = earlier.iter().find(|station| station.drives(&named.radio)) {
                station.set_label(named.label);
                stations.push(station.clone());
                continue;
            }
            let id = self.nearby().id_of_radio(&named.label.key);
            let closing = self.closing.child_token();
            stations.push(Arc::new(Station::new(
                id,
                named,
                self.runtime.clone(),
                closing,
                self.status_updates.clone(),
            )));
        }
        self.stations.send_replace(stations.into());
        self.status_updates.send_replace(());
    }

    /// Returns a station for each radio. There is at least one.
    pub(super) fn stations(&self) -> Arc<[Arc<Station>]> {
        self.stations.borrow().clone()
    }

    /// Returns the stations whose faults matter. There is at least one.
    pub(super) fn expected_stations(&self) -> Vec<Arc<Station>> {
        self.stations().iter().filter(|station| self.is_expected(station)).cloned().collect()
    }

    /// Returns false for an adapter that a machine with proxies has never had.
    pub(super) fn is_expected(&self, station: &Station) -> bool {
        station.is_expected() || !self.stations.borrow().iter().any(|other| other.is_expected())
    }

    fn station_with_key(&self, key: &str) -> Option<Arc<Station>> {
        self.stations().iter().find(|station| station.label().key == key).cloned()
    }
}
