//! Turns an advertisement into readings, by the built-in decoders and by the peripheral's profile.

use std::time::Duration;

use bmahs_ble_decode::{Advertisement, DecodeError, Decoded, Identity};

use super::{PeripheralState, Route, Unsaved};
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
        let by_profile = self.profile.as_ref().map(|profile| profile.decode(advertisement)).unwrap_or_default();
        // A profile reads plain bytes, which anyone could send in the name of a sensor that has a key.
        if self.settings.key.is_none() {
            for reading in by_profile {
                decoded.put(reading);
            }
        } else if !by_profile.is_empty() && self.identity().is_none() {
            self.problem = Some(DecodeError::Plaintext);
        }
        if let Some(control) = self.unseen_control() {
            if !control.shows_at(at) {
                decoded.readings.clear();
            } else if !decoded.readings.is_empty() {
                self.record.description.unseen_control = None;
                self.unsaved = Unsaved::Urgent;
            }
        }
        if !decoded.is_empty() {
            self.has_advertised_readings = true;
            self.problem = None;
        }
        decoded
    }

    /// Notes that a control has just ended. That leaves the readings out of date, unless it has shown its effect and
    /// nothing older is still to be advertised.
    pub(crate) fn note_control(&mut self, delay: Duration, has_shown_effect: bool) {
        self.last_controlled = Some(Time::now());
        if !has_shown_effect {
            self.record.description.outdated_before = self.last_controlled;
        }
        let is_up_to_date = has_shown_effect && delay.is_zero();
        if self.advertises_state() && !is_up_to_date {
            self.record.description.unseen_control = Some(SentControl { ended: Time::now(), delay });
            self.are_readings_touched = true;
            self.unsaved = Unsaved::Urgent;
        }
    }

    /// Notes that a motion begins, during which the readings are out of date.
    pub(crate) fn note_motion(&mut self) {
        self.last_controlled = Some(Time::now());
        self.record.description.outdated_before = self.last_controlled;
        self.are_readings_touched = true;
    }

    /// Returns true if a reading from that time may have been changed by a control since.
    pub(crate) fn is_outdated(&self, at: Time) -> bool {
        self.record.description.outdated_before.is_some_and(|limit| at < limit)
    }

    /// Returns the last control, if the advertised readings date from before it.
    pub(crate) fn unseen_control(&self) -> Option<SentControl> {
        self.record.description.unseen_control.filter(|_| self.advertises_state())
    }

    /// Returns true if it advertises its state from before the last control for as long as it has a link. That link
    /// may be another program's, which we do not end.
    pub(super) fn shows_control_only_unconnected(&self) -> bool {
        self.unseen_control().is_some_and(|control| !control.delay.is_zero())
    }

    /// Returns true if it has a profile, and that or a built-in decoder takes readings from its advertisements.
    fn advertises_state(&self) -> bool {
        let Some(profile) = &self.profile else { return false };
        if profile.advertised_fields().next().is_some() {
            return self.settings.key.is_none();
        }
        self.route() == Route::Advertisements && self.identity().is_some_and(Identity::is_sensor)
    }
}
