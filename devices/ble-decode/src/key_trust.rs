//! Decides when to believe a key that no packet authenticates.
//!
//! A wrong key turns a packet into noise, and noise is sometimes made of possible values. It is very seldom made of
//! ordinary ones, so readings are held back until chance cannot explain how ordinary they are.

use crate::DecodeError;

/// A key is believed once noise would have looked as ordinary with at most this chance. One packet mostly shows that.
const MAX_CHANCE: f64 = 1e-6;
/// A wrong key gets another try with every packet, so one that has given impossible values must do far better.
const MAX_CHANCE_AFTER_REFUTATION: f64 = 1e-18;

#[derive(Clone, Debug)]
pub struct KeyTrust {
    /// This is the chance that noise looks as ordinary as the packets since the last impossible one.
    chance: f64,
    /// These are the numbers of the packets that have lowered the chance, since a repeat proves nothing more.
    counted: Vec<Option<u32>>,
    was_refuted: bool,
}

impl KeyTrust {
    /// Notes that the key has given impossible values.
    pub fn refute(&mut self) {
        *self = Self { was_refuted: true, ..Self::default() };
    }

    /// Counts a packet that noise would resemble with that `chance`, and fails while the key is still in doubt.
    pub fn admit(&mut self, sequence: Option<u32>, chance: f64) -> Result<(), DecodeError> {
        if !self.is_proven() && chance < 1.0 && !self.counted.contains(&sequence) {
            self.counted.push(sequence);
            self.chance *= chance;
        }
        if self.is_proven() {
            Ok(())
        } else if self.was_refuted {
            Err(DecodeError::WrongKey)
        } else {
            Err(DecodeError::UnprovenKey)
        }
    }

    fn is_proven(&self) -> bool {
        self.chance <= if self.was_refuted { MAX_CHANCE_AFTER_REFUTATION } else { MAX_CHANCE }
    }
}

impl Default for KeyTrust {
    fn default() -> Self {
        Self { chance: 1.0, counted: Vec::new(), was_refuted: false }
    }
}
