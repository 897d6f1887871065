//! Listens for a peripheral that a caller names and that is not a member yet.

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use bmahs_protocol::fold;

use super::Fleet;
use crate::{
    central::Status,
    device::Peripheral,
    radio::{Error, Sighting},
};

/// Keeps an id or name among the fleet's searches for as long as a caller waits.
struct SearchGuard<'a> {
    fleet: &'a Fleet,
    wanted: Arc<str>,
}

impl Fleet {
    /// Listens until a member has that id or name, or until it is no longer worth waiting.
    pub(crate) async fn look_for(&self, wanted: &str) {
        let _guard = SearchGuard::new(self, wanted);
        // It may have been turned away for lack of room.
        if let Some(sighting) = self.find_stranger(wanted) {
            self.hear(&sighting);
        }

        let timeout = self.search_timeout_for(wanted);
        let is_found = if timeout.is_zero() {
            self.find_member(wanted).is_some()
        } else {
            self.central.listen_until(timeout, || self.find_member(wanted)).await.is_ok()
        };
        if !is_found && let Some(Sighting { address, .. }) = self.find_stranger(wanted) {
            tracing::warn!("{wanted:?} is nearby, but is not a device; `bmahs-mcp ble add {address}` makes it one");
        }
    }

    fn search_timeout_for(&self, wanted: &str) -> Duration {
        if wanted.parse::<Address>().is_ok() {
            return self.search_timeout;
        }
        // Most unknown names are slips, or meant for the LAN. They wait only while the scan is young.
        match self.central.overall_status() {
            Status::Scanning(since) => self.search_timeout.saturating_sub(since.elapsed()),
            Status::Down(Error::Failed(_)) => self.search_timeout,
            _ => Duration::ZERO,
        }
    }

    fn find_member(&self, wanted: &str) -> Option<Arc<Peripheral>> {
        self.members().into_iter().find(|member| has_id_or_name(wanted, member.address(), &member.name()))
    }

    /// Returns the sighting of a peripheral nearby that has that id or name and is not a member.
    fn find_stranger(&self, wanted: &str) -> Option<Sighting> {
        for neighbour in self.central.nearby().iter() {
            let sighting = &neighbour.sighting;
            if has_id_or_name(wanted, sighting.address, sighting.name()) && self.member(sighting.address).is_none() {
                return Some(sighting.clone());
            }
        }
        None
    }
}

/// Applies the gateway's rule for selecting a device: `wanted` is its id, or its whole name.
pub(super) fn has_id_or_name(wanted: &str, address: Address, name: &str) -> bool {
    wanted.parse() == Ok(address) || (!name.is_empty() && fold(wanted) == fold(name))
}

impl<'a> SearchGuard<'a> {
    fn new(fleet: &'a Fleet, wanted: &str) -> Self {
        let wanted: Arc<str> = wanted.into();
        fleet.membership.lock().searches.push(wanted.clone());
        Self { fleet, wanted }
    }
}

impl Drop for SearchGuard<'_> {
    fn drop(&mut self) {
        self.fleet.membership.lock().searches.retain(|other| !Arc::ptr_eq(other, &self.wanted));
    }
}
