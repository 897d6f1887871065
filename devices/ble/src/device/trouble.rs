//! What keeps a peripheral from working that only the operator can mend.

use bmahs_ble_decode::DecodeError;
use bmahs_source::{Trouble, TroubleKind};

use super::Peripheral;
use crate::text::sentence;

impl Peripheral {
    pub(super) fn find_trouble(&self) -> Option<Trouble> {
        let state = self.state.lock();
        let record = state.record();
        let is_encrypted = state.identity().is_some_and(|identity| identity.encrypted);
        let kind = match state.problem() {
            Some(DecodeError::NeedsKey) => TroubleKind::NeedsKey,
            Some(DecodeError::WrongKey) => TroubleKind::WrongKey,
            Some(DecodeError::Plaintext) if !is_encrypted => TroubleKind::WrongKey,
            // Only the operator's settings make a device of a peripheral that nothing has been learnt from.
            None if record.last_heard.is_none() && record.description.is_blank() => TroubleKind::NeverHeard,
            // Any other sensor shows it by falling silent, but silence is what this one usually has to say.
            _ if state.is_sleepy() => TroubleKind::RadioDown,
            _ => return None,
        };
        let is_key_needless = state.problem() == Some(&DecodeError::Plaintext);
        let is_key_in_file = state.settings().is_key_in_file;
        drop(state);
        let guard = self.central.guard();
        let command = || guard.set_command(self.address, "--key");
        let advice = match kind {
            TroubleKind::NeedsKey => {
                format!("This sensor encrypts its readings. The operator must give its key, with {}.", command())
            }
            TroubleKind::WrongKey if is_key_needless => {
                "It has been given a key, but its packets are unencrypted, so they are refused. The operator must remove \
                 the key, or switch its encryption on.".to_owned()
            }
            TroubleKind::WrongKey if is_key_in_file => {
                let place = guard.place_of(self.address);
                format!("The key does not fit this sensor's packets. The operator must correct `key` {place}.")
            }
            TroubleKind::WrongKey => {
                format!(
                    "The key does not fit this sensor's packets. The operator must give the right one, with {}.",
                    command()
                )
            }
            TroubleKind::RadioDown => {
                let cause = self.central.fault_for(self.address)?.cause();
                format!("It cannot be heard, so it may have changed unnoticed. {}", sentence(cause))
            }
            TroubleKind::NeverHeard => format!(
                "Nothing has ever been heard from the address {}, which was given in {} or to `bmahs-mcp device set`.",
                self.address,
                guard.file_name()
            ),
        };
        Some(Trouble { kind, advice })
    }
}
