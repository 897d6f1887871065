//! Tells the gateway how each member should appear among the tools.

use bmahs_source::{Listing, Priority};

use super::Fleet;
use crate::{
    SOURCE,
    device::{Peripheral, device_kind},
};

/// Devices of a lower rank are listed first.
const USUAL_RANK: u8 = 2;
/// Beacons, toothbrushes and transient devices have this rank, since most are someone else's.
const MINOR_RANK: u8 = 3;
/// Nearly every peripheral has these reads, and the gateway's own tools show the same for all devices at once.
const COMMON_READS: &[&str] = &["read", "watch", "history", "manual"];
/// Whoever saves a draft wants to see what it reads.
const COMMON_READS_OF_DRAFT: &[&str] = &["watch", "history", "manual"];

impl Fleet {
    pub(super) fn listing_of(&self, peripheral: &Peripheral) -> Listing {
        peripheral.read_state(|state| {
            let is_minor = matches!(device_kind(state), "beacon" | "toothbrush");
            let (priority, only_if_pinned) = if state.profile().is_some_and(|profile| profile.is_draft()) {
                (Priority::Draft, COMMON_READS_OF_DRAFT)
            } else if self.is_chosen(state) {
                (Priority::Chosen, COMMON_READS)
            } else {
                (Priority::Found, COMMON_READS)
            };
            let rank = if is_minor || self.is_transient(state) { MINOR_RANK } else { USUAL_RANK };
            Listing { source: SOURCE, priority, rank, only: None, only_if_pinned }
        })
    }

    /// Gives the roster each listing that has changed, as it does when a member is chosen or gets a draft.
    pub(super) fn update_listings(&self) {
        for member in self.membership.lock().members.values_mut() {
            let listing = self.listing_of(&member.peripheral);
            if listing != member.listing {
                member.listing = listing.clone();
                self.roster.add(member.hosted.clone(), listing);
            }
        }
    }
}
