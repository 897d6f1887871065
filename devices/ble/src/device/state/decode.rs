//! From an advertisement to readings, by the built-in decoders and by the peripheral's profile.

use std::time::Duration;

use bmahs_ble_decode::{Advertisement, DecodeError, Decoded, Reading};

use super::{State, Unsaved};
use crate::{clock::Time, record::Control};

impl State {
    /// Returns what an advertisement that was heard `at` says. If it is refused, `problem` says why.
    pub fn decode(&mut self, advertisement: &Advertisement, at: Time) -> Decoded {
        let mut decoded = Decoded::default();
        if let Some(heard) = self.sensor.decode(advertisement, at.into()) {
            self.learn_identity(heard.identity);
            self.record.description.memory = self.sensor.memory().clone();
            match heard.outcome {
                Ok(outcome) => decoded = outcome,
                Err(error) => self.problem = Some(error),
            }
        }
        let by_profile = self.decode_by_profile(advertisement, at);
        // A profile reads plain bytes, which anyone could send in the name of a sensor that has a key.
        if self.settings.key.is_none() {
            for reading in by_profile {
                decoded.readings.retain(|earlier| earlier.name != reading.name);
                decoded.readings.push(reading);
            }
        } else if !by_profile.is_empty() && self.record.description.identity.is_none() {
            self.problem = Some(DecodeError::Plaintext);
        }
        if !decoded.is_empty() {
            self.live = true;
            self.problem = None;
        }
        decoded
    }

    /// Notes that a control has just ended, which leaves the readings out of date.
    pub fn note_control(&mut self, delay: Duration) {
        self.controlled = Some(Time::now());
        if self.advertises_by_profile() {
            self.record.description.unseen_control = Some(Control { ended: Time::now(), delay });
            self.unsaved = Unsaved::News;
        }
    }

    /// Returns the last control, if the advertised readings date from before it.
    pub fn unseen_control(&self) -> Option<Control> {
        if self.advertises_by_profile() { self.record.description.unseen_control } else { None }
    }

    /// Returns true if it advertises its state from before the last control for as long as it has a link. That may
    /// be another program's, which we do not end.
    pub(super) fn shows_control_only_unconnected(&self) -> bool {
        self.unseen_control().is_some_and(|control| !control.delay.is_zero())
    }

    fn advertises_by_profile(&self) -> bool {
        let has_fields = self.profile.as_ref().is_some_and(|profile| profile.advertised_fields().next().is_some());
        has_fields && self.settings.key.is_none()
    }

    fn decode_by_profile(&mut self, advertisement: &Advertisement, at: Time) -> Vec<Reading> {
        let Some(profile) = &self.profile else { return Vec::new() };
        if self.record.description.unseen_control.is_some_and(|control| !control.shows_at(at)) {
            return Vec::new();
        }
        let readings = profile.decode(advertisement);
        if !readings.is_empty() && self.record.description.unseen_control.take().is_some() {
            self.unsaved = Unsaved::News;
        }
        readings
    }
}
