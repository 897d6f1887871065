//! Who may pair, which radio has the bond, and unpairing. Pairing itself needs a link, and is
//! [`Connection::pair`](super::Connection::pair).

use std::{io, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use tokio::{task::spawn_blocking, time::timeout};

use super::{Central, Sent, Status, choice::QUESTION_TIMEOUT};
use crate::{BondStore, radio::Error, station::Station};

impl Central {
    /// Fails unless the guard allows pairing with the peripheral, and some radio can pair.
    pub fn may_pair(&self, address: Address) -> Result<(), Error> {
        self.guard().check_pairing(address)?;
        let stations = self.expected_stations();
        let capable = stations.iter().find(|station| station.can_pair().is_ok());
        capable.unwrap_or(&stations[0]).can_pair()
    }

    /// Unpairs in the peripheral's turn, if the guard allows it, and returns true if there was a bond. The radio that
    /// has the bond need not hear the peripheral now.
    pub async fn unpair(&self, address: Address, limit: Duration, sent: &Sent) -> Result<bool, Error> {
        self.may_pair(address)?;
        let turn = self.queue(address).lock_owned().await;
        let station = match self.bonded_station(address).await? {
            Some(station) => station,
            // A lone adapter has not been asked yet.
            None => match &self.expected_stations()[..] {
                [only] if only.has_bond(address, limit).await? => only.clone(),
                _ => return Ok(false),
            },
        };
        // Unpairing ends any link, so no other process may be using one. A link of our own has the claim already.
        let _claim = match &*turn {
            Some(live) if !live.is_retired() => None,
            _ => Some(self.claim(&station, address, limit).await?),
        };
        sent.check_next()?;
        let had_bond = station.unpair(address, limit).await?;
        if self.stored_bond(address).await.is_some() {
            self.store_bond(address, None).await?;
        }
        // The system drops its link with the bond, and must hear the peripheral again.
        if let Some(live) = &*turn
            && live.station.id() == station.id()
        {
            live.retire();
        }
        self.nearby().set_reachable(address, station.id(), None);
        Ok(had_bond)
    }

    /// Returns the station that is paired with the peripheral, once that is ready. Fails if it is down.
    pub(super) async fn bonded_station(&self, address: Address) -> Result<Option<Arc<Station>>, Error> {
        let Some(station) = self.find_bond(address).await else { return Ok(None) };
        match station.ready().await {
            Ok(_) => Ok(Some(station)),
            Err(error) => Err(Error::out_of_reach_of_bond(&station.label().name, &error.cause())),
        }
    }

    /// Returns the station that is paired with the peripheral. A lone adapter is not asked, since there is no choice.
    async fn find_bond(&self, address: Address) -> Option<Arc<Station>> {
        // A bond with a proxy that has been removed binds the peripheral no longer.
        if let Some(keys) = self.stored_bond(address).await {
            let has_key =
                |station: &&Arc<Station>| station.bond_keys().iter().any(|own| keys.split(' ').any(|key| key == own));
            let find = || self.stations().iter().find(has_key).cloned();
            if find().is_none() {
                self.all_started().await;
            }
            if let Some(station) = find() {
                return Some(station);
            }
        }
        // An adapter can tell of its bonds only once it has been opened.
        let is_opening = |station: &Arc<Station>| station.lists_bonds() && station.status() == Status::Starting;
        if self.stations().len() > 1 {
            _ = timeout(QUESTION_TIMEOUT, self.until_status(|| !self.stations().iter().any(is_opening))).await;
        }
        if self.expected_stations().len() == 1 {
            return None;
        }
        self.first_to_confirm(|station, limit| async move { station.has_bond(address, limit).await == Ok(true) }).await
    }

    /// Stores a bond that has just been made, unless its radio keeps a list. Returns false if it was stored already.
    pub(super) async fn note_bond(&self, address: Address, station: &Station) -> Result<bool, Error> {
        if station.lists_bonds() {
            return Ok(true);
        }
        let key = Some(station.bond_keys().join(" "));
        if self.stored_bond(address).await == key {
            return Ok(false);
        }
        self.store_bond(address, key).await?;
        Ok(true)
    }

    async fn stored_bond(&self, address: Address) -> Option<String> {
        // An adapter keeps its own list, and its calls are spared the look at a file.
        if self.stations().iter().all(|station| station.lists_bonds()) {
            return None;
        }
        match self.with_bonds(move |bonds| bonds.get(address)).await {
            Ok(radio) => radio,
            Err(error) => {
                tracing::warn!("it is not known which proxy {address} is paired with: {error}");
                None
            }
        }
    }

    async fn store_bond(&self, address: Address, radio: Option<String>) -> Result<(), Error> {
        let stored = self.with_bonds(move |bonds| bonds.set(address, radio)).await;
        stored.map_err(|error| Error::Failed(format!("the pairing has changed, but that could not be stored: {error}")))
    }

    async fn with_bonds<T: Send + 'static>(
        &self,
        action: impl FnOnce(&dyn BondStore) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let bonds = self.bonds.clone();
        spawn_blocking(move || action(&*bonds)).await?
    }
}
