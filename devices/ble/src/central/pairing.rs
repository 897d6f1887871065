//! Who may pair, and unpairing. Pairing itself needs a link, and is [`Connection::pair`](super::Connection::pair).

use std::time::Duration;

use bmahs_ble_decode::Address;

use super::{Central, Sent};
use crate::radio::Error;

impl Central {
    /// Fails unless the guard allows pairing with the peripheral, and some radio can pair.
    pub fn may_pair(&self, address: Address) -> Result<(), Error> {
        self.guard().check_pairing(address)?;
        let capable = self.stations.iter().find(|station| station.can_pair().is_ok());
        capable.unwrap_or(&self.stations[0]).can_pair()
    }

    /// Unpairs in the peripheral's turn, if the guard allows it, and returns true if there was a bond. A bond belongs
    /// to the radio that made it, which need not hear the peripheral now, so every radio that can pair is asked.
    pub async fn unpair(&self, address: Address, limit: Duration, sent: &Sent) -> Result<bool, Error> {
        self.may_pair(address)?;
        let turn = self.queue(address).lock_owned().await;
        let mut had_bond = false;
        for station in self.stations.iter().filter(|station| station.can_pair().is_ok()) {
            // Unpairing ends any link, so no other process may be using one. A link of our own has the claim already.
            let _claim = match &*turn {
                Some(live) if !live.is_retired() => None,
                _ => Some(self.claim(station, address, limit).await?),
            };
            sent.check_next()?;
            if !station.unpair(address, limit).await? {
                continue;
            }
            had_bond = true;
            // The system drops its link with the bond, and must hear the peripheral again.
            if let Some(live) = &*turn
                && live.station.id() == station.id()
            {
                live.retire();
            }
            self.nearby().set_reachable(address, station.id(), None);
        }
        Ok(had_bond)
    }
}
