//! Telling the gateway a peripheral's readings.

use bmahs_source::{ReportedValue, ValueReport};

use super::{PeripheralState, Route};
use crate::record::ValueKind;

/// Returns all of its readings, as the gateway's store of values takes them.
pub(super) fn value_report(state: &PeripheralState) -> ValueReport<'_> {
    let has_unseen_control = state.unseen_control().is_some();
    let mut values = Vec::new();
    for (name, reading) in state.values().of_kind(ValueKind::Reading) {
        // A sensor that speaks only of changes may have had one while this process was not running.
        let may_have_missed_change = state.is_sleepy() && reading.at.is_restored();
        values.push(ReportedValue {
            name,
            unit: reading.unit.as_deref().unwrap_or_default(),
            value: &reading.value,
            measured: reading.at,
            is_doubtful: has_unseen_control || may_have_missed_change,
        });
    }
    let reports_unasked = state.route() == Route::Advertisements || state.polled_reading_lifetime().is_some();
    ValueReport { values, lifetime: reports_unasked.then(|| state.reading_lifetime()) }
}
