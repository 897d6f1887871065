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
    ValueReport {
        values,
        lifetime: reports_unasked.then(|| state.reading_lifetime()),
        announces_changes: state.is_sleepy(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bmahs_ble_decode::{Address, Identity};

    use super::*;
    use crate::{
        PeripheralSettings,
        clock::Time,
        profile::Profiles,
        record::{PeripheralRecord, TimedValue},
    };

    /// Returns whether a door's state is doubtful, and how long it holds.
    fn report_of_door(sleepy: bool, at: Time) -> (bool, Option<Duration>) {
        let mut record = PeripheralRecord::new(Address::Mac([0xc2, 0, 0, 0, 0, 1]));
        let kind = "contact_sensor".into();
        record.description.identity =
            Some(Identity { format: "bthome_v2".into(), model: "Door".into(), kind, sleepy, encrypted: false });
        record.values.merge(ValueKind::Reading, "door", TimedValue { value: false.into(), unit: None, at }, at);
        let state = PeripheralState::new(record, PeripheralSettings::default(), &Profiles::default());
        let report = value_report(&state);
        (report.values[0].is_doubtful, report.lifetime)
    }

    #[test]
    fn a_saved_state_is_doubtful_if_its_sensor_speaks_only_of_changes() {
        let now = Time::now();
        let saved = Time::from(now.millis());
        let day = Some(Duration::from_secs(24 * 3600));
        assert_eq!(report_of_door(true, now), (false, day));
        assert_eq!(report_of_door(true, saved), (true, day));
        assert_eq!(report_of_door(false, saved), (false, Some(Duration::from_secs(300))));
    }
}
