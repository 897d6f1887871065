//! Chooses the radio through which to reach a peripheral.

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{Central, SEARCH_TIMEOUT, Status};
use crate::{
    radio::{Error, RadioId},
    station::{REQUEST_TIMEOUT, Station},
};

/// A radio that has not heard a peripheral for this long does not dial it, since dialling holds up all others.
const REACHABLE_FOR: Duration = Duration::from_secs(60);
/// Once one radio has heard a peripheral for the first time, the others have this long to hear it too.
const COMPARISON_DELAY: Duration = Duration::from_millis(1200);
/// One of several radios has this long to answer a question, so that a hung one does not hold up the others.
pub(super) const QUESTION_TIMEOUT: Duration = Duration::from_secs(1);

/// This is what one call has learnt about the ways to a peripheral.
pub(super) struct RadioChoice {
    pub address: Address,
    /// The peripheral is paired with this radio, so no other will do.
    pub bonded: Option<Arc<Station>>,
    /// These radios have failed the call, and are tried again only if there is no other.
    pub failed: Vec<RadioId>,
}

/// Radios are compared by these fields in this order, and the greatest is chosen.
#[derive(PartialEq, PartialOrd)]
struct Suitability {
    is_scanning: bool,
    has_not_failed: bool,
    has_free_slot: bool,
    rssi: Option<f32>,
}

impl Central {
    /// Returns true if any program has a link to the peripheral through any of the radios.
    pub async fn is_connected(&self, address: Address) -> bool {
        self.connected_station(address).await.is_some()
    }

    /// Begins the choice for a call. Fails if the peripheral is paired with a radio that is down.
    pub(super) async fn begin_choice(&self, address: Address) -> Result<RadioChoice, Error> {
        let bonded = self.bonded_station(address).await?;
        Ok(RadioChoice { address, bonded, failed: Vec::new() })
    }

    /// Returns the station through which to dial, and listens for the peripheral first if none has heard it lately.
    pub(super) async fn find_station(&self, choice: &mut RadioChoice) -> Result<Arc<Station>, Error> {
        if self.best_station(choice).is_none() {
            // A peripheral that is connected does not advertise.
            if let Some(station) = self.connected_station(choice.address).await {
                return Ok(station);
            }
            let search = self.listen_until(SEARCH_TIMEOUT, || self.best_station(choice)).await;
            search.map_err(|error| self.explain_search(choice, error))?;
        }
        self.await_comparison(choice).await;
        loop {
            let station = self.best_station(choice).ok_or(Error::NotHeard)?;
            // A radio that has only just hung still looks the best, and would use up the call's time.
            choice.failed.push(station.id());
            if !self.has_untried_station(choice) || station.check(QUESTION_TIMEOUT).await.is_ok() {
                choice.failed.pop();
                return Ok(station);
            }
        }
    }

    /// Returns the most suitable of the stations that have heard the peripheral lately. Of equals it takes the first.
    pub(super) fn best_station(&self, choice: &RadioChoice) -> Option<Arc<Station>> {
        let stations = self.stations();
        let nearby = self.nearby();
        let receptions = &nearby.get(choice.address)?.receptions;
        let mut best = None;
        for station in stations.iter().filter(|station| choice.allows(station)) {
            let Some(reception) = receptions.get(station.id()) else { continue };
            if reception.reachable_at.is_none_or(|at| at.elapsed() >= REACHABLE_FOR) {
                continue;
            }
            let suitability = Suitability {
                is_scanning: station.is_scanning(),
                has_not_failed: !choice.failed.contains(&station.id()),
                has_free_slot: station.slots().free > 0,
                rssi: reception.smoothed_rssi,
            };
            if best.as_ref().is_none_or(|(_, best_so_far)| suitability > *best_so_far) {
                best = Some((station, suitability));
            }
        }
        best.map(|(station, _)| station.clone())
    }

    /// Returns true if a radio that has not failed the call could dial the peripheral now.
    pub(super) fn has_untried_station(&self, choice: &RadioChoice) -> bool {
        self.best_station(choice).is_some_and(|station| station.is_scanning() && !choice.failed.contains(&station.id()))
    }

    /// Returns the station that will most likely dial the peripheral, without waiting for any to hear it.
    pub(super) fn likeliest_station(&self, choice: &RadioChoice) -> Arc<Station> {
        if let Some(station) = self.best_station(choice).or_else(|| choice.bonded.clone()) {
            return station;
        }
        let stations = self.stations();
        stations.iter().find(|station| station.is_scanning()).unwrap_or(&stations[0]).clone()
    }

    /// Asks all radios that are up at once, and returns the first to say yes. `ask` is given the time that each has.
    pub(super) async fn first_to_confirm<F>(&self, ask: impl Fn(Arc<Station>, Duration) -> F) -> Option<Arc<Station>>
    where
        F: Future<Output = bool>,
    {
        let mut stations = self.expected_stations();
        let limit = if stations.len() == 1 {
            REQUEST_TIMEOUT
        } else {
            stations.retain(|station| station.is_scanning());
            QUESTION_TIMEOUT
        };
        let mut answers = FuturesUnordered::new();
        for station in stations {
            let answer = ask(station.clone(), limit);
            answers.push(async move { (station, answer.await) });
        }
        while let Some((station, is_yes)) = answers.next().await {
            if is_yes {
                return Some(station);
            }
        }
        None
    }

    async fn connected_station(&self, address: Address) -> Option<Arc<Station>> {
        self.first_to_confirm(|station, limit| async move { station.is_connected(address, limit).await }).await
    }

    /// Waits briefly if the peripheral is new, since the first radio to hear it need not be the nearest.
    async fn await_comparison(&self, choice: &RadioChoice) {
        let Some(first_heard) = self.nearby().get(choice.address).map(|neighbour| neighbour.first_reported) else {
            return;
        };
        let have_all_heard = || {
            let stations = self.stations();
            let nearby = self.nearby();
            let receptions = &nearby.get(choice.address)?.receptions;
            let is_awaited = |station: &Arc<Station>| {
                let is_down = matches!(station.status(), Status::Down(_));
                choice.allows(station) && !is_down && receptions.get(station.id()).is_none()
            };
            if stations.iter().any(is_awaited) { None } else { Some(()) }
        };
        let time_left = COMPARISON_DELAY.saturating_sub(first_heard.elapsed());
        if !time_left.is_zero() {
            _ = self.listen_until(time_left, have_all_heard).await;
        }
    }

    /// Says why no radio was found for a peripheral that may well be heard.
    fn explain_search(&self, choice: &RadioChoice, error: Error) -> Error {
        let is_heard = self.nearby().get(choice.address).is_some_and(|it| it.was_heard_within(SEARCH_TIMEOUT));
        if error != Error::NotHeard {
            return error;
        }
        if !is_heard {
            return self.fault_for(choice.address).unwrap_or(error);
        }
        if let Some(station) = &choice.bonded {
            return Error::out_of_reach_of_bond(&station.label().name, "it does not hear the peripheral");
        }
        if self.stations().iter().any(|station| !station.can_connect()) {
            return Error::Unsupported("the peripheral is heard only by a proxy that listens and cannot connect");
        }
        error
    }
}

impl RadioChoice {
    fn allows(&self, station: &Station) -> bool {
        station.can_connect() && self.bonded.as_ref().is_none_or(|bonded| bonded.id() == station.id())
    }
}
