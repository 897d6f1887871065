//! The `history` operation, which the gateway answers from the history of all devices.

use bmahs_ble_decode::{PACKET_ID, Reading, Type};
use bmahs_protocol::{Call, Code, Failure, Outcome};
pub use bmahs_source::history::{ACTION as NAME, operation};
use serde_json::Value;

use super::{Peripheral, PeripheralState};
use crate::record::ValueKind;

/// Returns true if it gives numbers or states, which are all that the operation shows.
pub fn is_offered(state: &PeripheralState) -> bool {
    let is_beacon = state.identity().is_some_and(|identity| !identity.is_sensor());
    // A reading that is not available just now is null.
    let has_numbers = state.values().of_kind(ValueKind::Reading).any(|(name, reading)| {
        name != PACKET_ID && matches!(reading.value, Value::Null | Value::Bool(_) | Value::Number(_))
    });
    let declares_numbers = state
        .profile()
        .is_some_and(|profile| profile.reading_fields().any(|field| !matches!(field.kind, Type::Utf8 | Type::Hex)));
    (!is_beacon && has_numbers) || state.standard_kind().is_some() || declares_numbers
}

impl Peripheral {
    pub(super) async fn history(&self, call: &Call) -> Outcome {
        let Some(history) = &self.resources.history else {
            return Err(Failure::new(Code::InternalError, "No gateway keeps a history of this peripheral."));
        };
        let mut result = history.answer(&self.address.device_id(), call).await?;
        for (name, reading) in result.get_mut("readings").and_then(Value::as_object_mut).into_iter().flatten() {
            if reading.get("unit").is_none() && Reading::is_true_when_open(name) {
                reading["means"] = "1 is open, 0 is closed".into();
            }
        }
        Ok(result)
    }
}
