//! What keeps a peripheral from working that only the operator can mend.

use bmahs_ble_decode::DecodeError;
use bmahs_source::{Trouble, TroubleKind};

use super::Peripheral;

impl Peripheral {
    pub(super) fn find_trouble(&self) -> Option<Trouble> {
        let state = self.state.lock();
        let record = state.record();
        let kind = match state.problem() {
            Some(DecodeError::NeedsKey) => TroubleKind::NeedsKey,
            Some(DecodeError::WrongKey) => TroubleKind::WrongKey,
            // Only the config file makes a device of a peripheral that nothing has been learnt from.
            None if record.last_heard.is_none() && record.description.is_blank() => TroubleKind::NeverHeard,
            _ => return None,
        };
        drop(state);
        let guard = self.central.guard();
        let place = guard.place_of(self.address);
        let advice = match kind {
            TroubleKind::NeedsKey => {
                format!(
                    "This sensor encrypts its readings. The operator must put `key = \"ITS 32 HEX DIGITS\"` {place}."
                )
            }
            TroubleKind::WrongKey => {
                format!("The key does not fit this sensor's packets. The operator must correct `key` {place}.")
            }
            TroubleKind::NeverHeard => format!(
                "Nothing has ever been heard from the address {}, which {} names.",
                self.address,
                guard.file_name()
            ),
        };
        Some(Trouble { kind, advice })
    }
}
