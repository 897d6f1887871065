//! Decides which members stop being devices.

use std::time::Duration;

use bmahs_ble_decode::Address;
use bmahs_protocol::DeviceId;

use super::{ABSENCE_TIMEOUT, Fleet};
use crate::{clock::Time, device::PeripheralState, record::SETTLED_EXPIRY};

/// What eviction finds a member to be.
enum Standing {
    Chosen,
    Recognised,
    Transient,
    Gone,
}

impl Fleet {
    /// Removes the transient members that have gone. If a newcomer found no room, it removes others that have too.
    pub(super) fn evict_absent(&self, now: Time) {
        let needs_room = std::mem::take(&mut self.membership.lock().was_full);
        let mut unchosen_count = 0;
        let mut transient_count = 0;
        for member in self.members() {
            match member.read_state(|state| self.standing(state, needs_room, now)) {
                Standing::Chosen => {}
                Standing::Recognised => unchosen_count += 1,
                Standing::Transient => {
                    unchosen_count += 1;
                    transient_count += 1;
                }
                Standing::Gone => self.remove(member.address()),
            }
        }
        let mut membership = self.membership.lock();
        membership.unchosen_count = unchosen_count;
        membership.transient_count = transient_count;
    }

    /// Removes the members that nobody chose and nothing recognises any longer.
    pub(super) fn evict_unrecognised(&self) {
        for member in self.members() {
            if !member.read_state(|state| state.is_recognised() || self.is_chosen(state)) {
                self.remove(member.address());
            }
        }
    }

    /// Removes a member, and keeps its next advertisement from bringing it back.
    pub(super) fn forget(&self, address: Address) {
        self.membership.lock().forgotten.insert(address);
        self.remove(address);
    }

    fn standing(&self, state: &PeripheralState, needs_room: bool, now: Time) -> Standing {
        if self.is_chosen(state) {
            return Standing::Chosen;
        }
        let silence = state.record().last_heard.map_or(Duration::MAX, |heard| heard.age(now));
        if state.seems_to_rotate() {
            return if silence > ABSENCE_TIMEOUT { Standing::Gone } else { Standing::Transient };
        }
        let timeout = if state.is_resident() { SETTLED_EXPIRY } else { ABSENCE_TIMEOUT };
        if needs_room && silence > timeout { Standing::Gone } else { Standing::Recognised }
    }

    fn remove(&self, address: Address) {
        let mut membership = self.membership.lock();
        if membership.members.remove(&address).is_some() {
            self.roster.remove(&DeviceId::from_name(&address.device_id()));
        }
    }
}
