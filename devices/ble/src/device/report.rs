//! Telling the gateway a peripheral's readings.

use bmahs_source::{ReportedValue, ValueReport};

use super::{PeripheralState, Route};
use crate::record::ValueKind;

/// Returns all of its readings, as the gateway's store of values takes them.
pub(super) fn value_report(state: &PeripheralState) -> ValueReport<'_> {
    let has_unseen_control = state.unseen_control().is_some();
    let mut values = Vec::new();
    for (name, reading) in state.values().of_kind(ValueKind::Reading) {
        values.push(ReportedValue {
            name,
            unit: reading.unit.as_deref().unwrap_or_default(),
            value: &reading.value,
            measured: reading.at,
            is_doubtful: has_unseen_control
                || state.is_outdated(reading.at)
                || state.may_have_changed_since(reading.at),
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

    fn door(sleepy: bool, at: Time) -> PeripheralState {
        let mut record = PeripheralRecord::new(Address::Mac([0xc2, 0, 0, 0, 0, 1]));
        let kind = "contact_sensor".into();
        record.description.identity =
            Some(Identity { format: "bthome_v2".into(), model: "Door".into(), kind, sleepy, encrypted: false });
        record.values.merge(ValueKind::Reading, "door", TimedValue { value: false.into(), unit: None, at }, at);
        PeripheralState::new(record, PeripheralSettings::default(), &Profiles::default())
    }

    /// Returns whether a door's state is doubtful, and how long it holds.
    fn report_of_door(sleepy: bool, at: Time) -> (bool, Option<Duration>) {
        let state = door(sleepy, at);
        let report = value_report(&state);
        (report.values[0].is_doubtful, report.lifetime)
    }

    #[test]
    fn a_state_from_before_an_outage_is_doubtful_if_its_sensor_speaks_only_of_changes() {
        let now = Time::now();
        for (sleepy, seconds_ago, is_doubtful) in [(true, 1, true), (true, 3, false), (false, 1, false)] {
            let mut state = door(sleepy, now.earlier_by(Duration::from_secs(2)));
            state.take_readings_touched();
            state.note_outage(now.earlier_by(Duration::from_secs(seconds_ago)));
            assert_eq!(value_report(&state).values[0].is_doubtful, is_doubtful);
            assert_eq!(state.take_readings_touched(), sleepy);
        }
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
