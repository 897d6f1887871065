//! What a peripheral's state gives to the store, and takes from it.

use super::PeripheralState;
use crate::{
    clock::{self, Time},
    profile::Profiles,
    record::{Choice, PeripheralRecord, ValueKind},
};

/// How badly a peripheral needs saving, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    Nothing,
    /// Only numbers and times have changed. They can wait, which spares a small computer's memory card.
    Routine,
    /// Something has changed that may not be said again for hours, such as a door's state.
    Urgent,
}

impl PeripheralState {
    pub(crate) fn unsaved(&self) -> Unsaved {
        self.unsaved
    }

    /// Returns the record to be saved, and counts it as saved from now on.
    pub(crate) fn begin_save(&mut self, is_configured: bool) -> PeripheralRecord {
        self.unsaved = Unsaved::Nothing;
        self.record.description.is_configured = is_configured;
        self.record.clone()
    }

    /// Notes that the record from [`Self::begin_save`] did not reach the disk.
    pub(crate) fn note_save_failed(&mut self) {
        self.unsaved = self.unsaved.max(Unsaved::Routine);
    }

    /// Notes that the store's file was made anew, and so may have lost this record.
    pub(crate) fn note_store_replaced(&mut self) {
        self.unsaved = Unsaved::Urgent;
    }

    /// Adopts a user's choice that has already been saved.
    pub(crate) fn set_saved_choice(&mut self, choice: Choice) {
        self.record.choice = choice;
        self.is_hello_outdated = true;
    }

    /// Takes in what another process saved.
    pub(crate) fn merge(&mut self, stored: PeripheralRecord, profiles: &Profiles, now: Time) {
        let invalid_until = self.record.description.readings_invalid_until;
        for (kind, name, value) in stored.values.iter() {
            let is_invalid = kind == ValueKind::Reading && invalid_until.is_some_and(|until| value.at <= until);
            if !is_invalid {
                self.record.values.merge(kind, name, value.clone(), now);
            }
        }
        self.are_readings_touched = true;
        let ours = &mut self.record.description;
        if let Some(control) = stored.description.unseen_control
            && ours.unseen_control.is_none()
            && !self.record.values.of_kind(ValueKind::Reading).any(|(_, value)| control.shows_at(value.at))
        {
            ours.unseen_control = Some(control);
        }
        ours.outdated_before = ours.outdated_before.max(stored.description.outdated_before);
        ours.is_settled |= stored.description.is_settled;
        if ours.characteristics.is_none() {
            ours.characteristics = stored.description.characteristics;
        }
        self.record.last_heard = self.record.last_heard.max(stored.last_heard);
        self.record.choice = stored.choice;
        self.learn_services(stored.description.services);
        self.match_profile_again(profiles);
        self.is_hello_outdated = true;
    }

    /// If the clock has been set, has the readings saved with their new dates.
    pub(crate) fn follow_clock(&mut self) {
        let start_date = clock::start_date_millis();
        if start_date != self.start_date_millis {
            self.start_date_millis = start_date;
            self.unsaved = Unsaved::Urgent;
        }
    }
}
