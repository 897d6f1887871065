//! Turns an advertisement into readings, by the built-in decoders and by the peripheral's profile.

use std::time::Duration;

use bmahs_ble_decode::{Advertisement, DecodeError, Decoded, Reading};

use super::{PeripheralState, Unsaved};
use crate::{clock::Time, record::SentControl};

impl PeripheralState {
    /// Returns what an advertisement that was heard `at` says. If it is refused, [`Self::problem`] says why.
    pub fn decode(&mut self, advertisement: &Advertisement, at: Time) -> Decoded {
        let mut decoded = Decoded::default();
        if let Some(recognised) = self.sensor.decode(advertisement, at.into()) {
            self.learn_identity(recognised.identity);
            self.record.description.memory = self.sensor.memory().clone();
            match recognised.outcome {
                Ok(outcome) => decoded = outcome,
                Err(error) => self.problem = Some(error),
            }
        }
        let by_profile = self.decode_by_profile(advertisement, at);
        // A profile reads plain bytes, which anyone could send in the name of a sensor that has a key.
        if self.settings.key.is_none() {
            for reading in by_profile {
                decoded.put(reading);
            }
        } else if !by_profile.is_empty() && self.identity().is_none() {
            self.problem = Some(DecodeError::Plaintext);
        }
        if !decoded.is_empty() {
            self.has_advertised_readings = true;
            self.problem = None;
        }
        decoded
    }

    /// Notes that a control has just ended, which leaves the readings out of date.
    pub(crate) fn note_control(&mut self, delay: Duration) {
        self.last_controlled = Some(Time::now());
        if self.advertises_by_profile() {
            self.record.description.unseen_control = Some(SentControl { ended: Time::now(), delay });
            self.are_readings_touched = true;
            self.unsaved = Unsaved::Urgent;
        }
    }

    /// Returns the last control, if the advertised readings date from before it.
    pub(crate) fn unseen_control(&self) -> Option<SentControl> {
        if self.advertises_by_profile() { self.record.description.unseen_control } else { None }
    }

    /// Returns true if it advertises its state from before the last control for as long as it has a link. That link
    /// may be another program's, which we do not end.
    pub(super) fn shows_control_only_unconnected(&self) -> bool {
        self.unseen_control().is_some_and(|control| !control.delay.is_zero())
    }

    fn advertises_by_profile(&self) -> bool {
        let has_fields = self.profile.as_ref().is_some_and(|profile| profile.advertised_fields().next().is_some());
        has_fields && self.settings.key.is_none()
    }

    fn decode_by_profile(&mut self, advertisement: &Advertisement, at: Time) -> Vec<Reading> {
        let Some(profile) = &self.profile else { return Vec::new() };
        let unseen_control = self.record.description.unseen_control;
        if unseen_control.is_some_and(|control| !control.shows_at(at)) {
            return Vec::new();
        }
        let readings = profile.decode(advertisement);
        if unseen_control.is_some() && !readings.is_empty() {
            self.record.description.unseen_control = None;
            self.unsaved = Unsaved::Urgent;
        }
        readings
    }
}
