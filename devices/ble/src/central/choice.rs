//! Chooses the radio through which to reach a peripheral.

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{Central, SEARCH_TIMEOUT};
use crate::{radio::Error, station::Station};

/// A radio that has not heard a peripheral for this long does not dial it, since dialling holds up all others.
const REACHABLE_FOR: Duration = Duration::from_secs(60);

/// Radios are compared by these fields in this order, and the greatest is chosen.
#[derive(PartialEq, PartialOrd)]
struct Suitability {
    is_scanning: bool,
    has_free_slot: bool,
    rssi: Option<i16>,
}

impl Central {
    /// Returns true if any program has a link to the peripheral through any of the radios.
    pub async fn is_connected(&self, address: Address) -> bool {
        self.connected_station(address).await.is_some()
    }

    /// Returns the station through which to dial, and listens for the peripheral first if none has heard it lately.
    pub(super) async fn find_station(&self, address: Address) -> Result<&Arc<Station>, Error> {
        if let Some(station) = self.best_station(address) {
            return Ok(station);
        }
        // A peripheral that is connected does not advertise.
        if let Some(station) = self.connected_station(address).await {
            return Ok(station);
        }
        self.listen_until(SEARCH_TIMEOUT, || self.best_station(address)).await
    }

    /// Returns the most suitable of the stations that have heard the peripheral lately. Of equals it takes the first.
    pub(super) fn best_station(&self, address: Address) -> Option<&Arc<Station>> {
        let nearby = self.nearby();
        let neighbour = nearby.get(address)?;
        let mut best = None;
        for station in &self.stations {
            let Some(reception) = neighbour.reception(station.id()) else { continue };
            if reception.reachable_at.is_none_or(|at| at.elapsed() >= REACHABLE_FOR) {
                continue;
            }
            let suitability = Suitability {
                is_scanning: station.status().since().is_some(),
                has_free_slot: station.has_free_slot(),
                rssi: reception.rssi,
            };
            if best.as_ref().is_none_or(|(_, best_so_far)| suitability > *best_so_far) {
                best = Some((station, suitability));
            }
        }
        best.map(|(station, _)| station)
    }

    /// Returns the station that will most likely dial the peripheral, without waiting for any to hear it.
    pub(super) fn likeliest_station(&self, address: Address) -> &Arc<Station> {
        if let Some(station) = self.best_station(address) {
            return station;
        }
        let scanning = self.stations.iter().find(|station| station.status().since().is_some());
        scanning.unwrap_or(&self.stations[0])
    }

    /// Asks all radios at once, and returns the first that says that it has a link to the peripheral.
    async fn connected_station(&self, address: Address) -> Option<&Arc<Station>> {
        let mut answers = FuturesUnordered::new();
        for station in &self.stations {
            answers.push(async move { (station, station.is_connected(address).await) });
        }
        while let Some((station, is_connected)) = answers.next().await {
            if is_connected {
                return Some(station);
            }
        }
        None
    }
}
