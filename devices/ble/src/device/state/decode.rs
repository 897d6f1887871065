//! From an advertisement to readings, by the built-in decoders and by the peripheral's profile.

use super::State;
use crate::{
    clock::Time,
    decode::{Advertisement, DecodeError, Decoded},
};

impl State {
    /// Returns what the advertisement says. If it is refused, `problem` says why.
    pub fn decode(&mut self, advertisement: &Advertisement, now: Time) -> Decoded {
        let mut decoded = Decoded::default();
        if let Some(heard) = self.sensor.decode(advertisement, now.into()) {
            self.learn_identity(heard.identity);
            self.record.description.memory = self.sensor.memory().clone();
            match heard.outcome {
                Ok(outcome) => decoded = outcome,
                Err(error) => self.problem = Some(error),
            }
        }
        let by_profile = self.profile.as_ref().map(|profile| profile.decode(advertisement)).unwrap_or_default();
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
}
