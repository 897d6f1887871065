//! Passes each advertisement to its member, and decides which strangers become members.

use std::{collections::hash_map::Entry, sync::Arc};

use bmahs_ble_decode::{profile::Profile, recognise};

use super::{Fleet, FleetMember, polling::PollingTask, search::has_id_or_name};
use crate::{
    central::Heard,
    clock::Time,
    device::{Peripheral, PeripheralState, Update, actions, standard_kind},
    radio::{RadioId, Sighting},
    record::PeripheralRecord,
};

const MAX_TRANSIENT: usize = 16;

impl Fleet {
    /// Scans, and takes in whatever is heard, until the central is closed.
    pub(crate) async fn listen(&self) {
        let listener = |heard| match heard {
            Heard::Packet(sighting) => self.hear(&sighting),
            Heard::Gap(radio) => self.report_gap(radio),
            Heard::Overtaken(address) => {
                if let Some(member) = self.member(address) {
                    member.with_state(|state| state.note_outage(Time::now()));
                    member.report_gap_in_scan();
                }
            }
        };
        self.central.scan(listener).await;
    }

    /// Tells each member whose packets the radio may have lost.
    fn report_gap(&self, radio: RadioId) {
        let now = Time::now();
        for member in self.members() {
            let is_affected = self.central.nearby().has_relied_on(member.address(), radio, now);
            if is_affected {
                member.report_gap_in_scan();
            }
        }
    }

    /// Returns what a profile, a standard service or a decoder says that it is.
    pub fn recognise(&self, sighting: &Sighting) -> Option<String> {
        let advertisement = &sighting.advertisement;
        if let Some(profile) = self.profiles().matching(sighting.address, advertisement, &[]).next() {
            return Some(profile.name.clone());
        }
        if let Some(kind) = standard_kind(&advertisement.service_uuids) {
            return Some(kind.replace('_', " "));
        }
        recognise(advertisement).map(|identity| identity.model.into())
    }

    /// Returns the member that sent this, or else the device that the sender would be.
    pub fn device_for(&self, sighting: &Sighting) -> Arc<Peripheral> {
        if let Some(member) = self.member(sighting.address) {
            return member;
        }
        let (newcomer, _) = self.newcomer(sighting);
        newcomer
    }

    /// Returns the names of the operations that the sender has as a member, or would have.
    pub fn actions_for(&self, sighting: &Sighting) -> Vec<String> {
        self.read_state_for(sighting, |state| actions(state, &self.central.guard()))
    }

    /// Returns the profile that the sender has as a member, or would have.
    pub fn profile_for(&self, sighting: &Sighting) -> Option<Arc<Profile>> {
        self.read_state_for(sighting, |state| state.profile().cloned())
    }

    /// Admits the peripherals that the configuration names, heard or not.
    pub(crate) fn admit_configured(&self) {
        for address in self.configured_addresses() {
            self.membership.lock().forgotten.remove(&address);
            let state = self.new_state(PeripheralRecord::new(address));
            self.admit(self.new_peripheral(state));
        }
    }

    /// Takes in one advertisement. This runs for all of them, so a stranger's must cost next to nothing.
    pub(super) fn hear(&self, sighting: &Sighting) {
        if let Some(member) = self.member(sighting.address) {
            member.hear(sighting);
            return;
        }
        if self.recognise(sighting).is_none() || !self.reserve_place(sighting) {
            return;
        }
        let (newcomer, first_update) = self.newcomer(sighting);
        self.central.note_newcomer();
        self.admit(newcomer.clone());
        // Nobody could hear of a press before the device was on the roster.
        newcomer.publish_button_events(&first_update);
    }

    /// Admits a peripheral from the store if it is chosen, or is still recognised and finds room.
    pub(super) fn admit_stored(&self, record: PeripheralRecord) {
        let state = self.new_state(record);
        let is_chosen = self.is_chosen(&state);
        let mut membership = self.membership.lock();
        membership.forgotten.remove(&state.record().address);
        if !is_chosen {
            if !state.is_recognised() || membership.unchosen_count >= self.max_unchosen {
                return;
            }
            membership.unchosen_count += 1;
        }
        drop(membership);
        self.admit(self.new_peripheral(state));
    }

    /// Makes it a member, unless its address has one already. Returns the member with that address.
    pub(super) fn admit(&self, peripheral: Arc<Peripheral>) -> Arc<Peripheral> {
        // This is held until the roster has the device, so that whoever finds it here can call it there.
        let mut membership = self.membership.lock();
        let place = match membership.members.entry(peripheral.address()) {
            Entry::Occupied(earlier) => return earlier.get().peripheral.clone(),
            Entry::Vacant(place) => place,
        };
        let hosted = peripheral.host();
        let listing = self.listing_of(&peripheral);
        self.roster.add(hosted.clone(), listing.clone());
        let polling = PollingTask::start(&peripheral);
        place.insert(FleetMember { peripheral: peripheral.clone(), hosted, listing, polling });
        peripheral
    }

    /// Counts a recognised stranger as a member, and returns false instead if it is not to become one.
    fn reserve_place(&self, sighting: &Sighting) -> bool {
        let mut membership = self.membership.lock();
        let is_full = membership.unchosen_count >= self.max_unchosen;
        if is_full {
            membership.was_full = true;
        }
        if membership.forgotten.contains(&sighting.address) {
            return false;
        }
        let is_searched_for =
            membership.searches.iter().any(|wanted| has_id_or_name(wanted, sighting.address, sighting.name()));
        let has_too_many_transient = sighting.rotating && membership.transient_count >= MAX_TRANSIENT;
        let is_crowding = membership.unchosen_count >= self.max_unchosen / 2 && is_toothbrush(sighting);
        if !is_searched_for && (is_full || has_too_many_transient || is_crowding || may_be_a_phone(sighting)) {
            return false;
        }
        membership.unchosen_count += 1;
        if sighting.rotating {
            membership.transient_count += 1;
        }
        true
    }

    /// Makes a device that is not a member yet, and returns it with what the sighting told it.
    fn newcomer(&self, sighting: &Sighting) -> (Arc<Peripheral>, Update) {
        let (state, update) = self.first_state(sighting);
        if update.may_repeat {
            self.central.expect_repeat();
        }
        (self.new_peripheral(state), update)
    }

    /// Returns the state that a stranger would start with, and what the sighting told it.
    fn first_state(&self, sighting: &Sighting) -> (PeripheralState, Update) {
        let mut state = self.new_state(PeripheralRecord::new(sighting.address));
        if sighting.rotating {
            state.note_private_address();
        }
        let profiles = self.profiles();
        let remembered = self.central.nearby().get(sighting.address).and_then(|neighbour| neighbour.remembered.clone());
        if let Some(remembered) = remembered {
            state.hear(&remembered, &profiles, Time::now());
        }
        let update = state.hear(sighting, &profiles, Time::now());
        (state, update)
    }

    /// Lets `look` see the state of the member that sent this, or else the state that the sender would start with.
    fn read_state_for<T>(&self, sighting: &Sighting, look: impl FnOnce(&PeripheralState) -> T) -> T {
        if let Some(member) = self.member(sighting.address) {
            return member.read_state(look);
        }
        let (state, _) = self.first_state(sighting);
        look(&state)
    }
}

/// Returns true for a toothbrush. A block of flats has dozens in range, so they leave half of the places to other devices.
fn is_toothbrush(sighting: &Sighting) -> bool {
    recognise(&sighting.advertisement).is_some_and(|identity| identity.kind == "toothbrush")
}

/// Returns true for a beacon from an address that may rotate. Phones send those, from a new address every few minutes.
fn may_be_a_phone(sighting: &Sighting) -> bool {
    // macOS hides addresses, and does not say which of them rotate.
    let may_rotate = sighting.rotating || sighting.address.mac().is_none();
    may_rotate && recognise(&sighting.advertisement).is_some_and(|identity| !identity.is_sensor())
}
