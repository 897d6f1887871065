//! How a peripheral's state takes in readings and events, and decides which are worth reporting.

use std::time::Duration;

use bmahs_ble_decode::{Decoded, PACKET_ID, Reading};

use super::{PeripheralState, Unsaved};
use crate::{
    clock::Time,
    device::Update,
    profile::Profiles,
    radio::Sighting,
    record::{TimedValue, ValueKind},
};

/// What was heard longer ago than this is kept with its age, but is no event.
const MAX_EVENT_AGE: Duration = Duration::from_secs(10);
/// A peripheral that has been heard for this long is taken to live here.
const SETTLES_AFTER: Duration = Duration::from_secs(600);
/// Numbers drift all the time, and would crowd every other event out if they were reported more often than this.
const MIN_REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// A reading holds for this long unless the next comes sooner.
const READING_LIFETIME: Duration = Duration::from_secs(300);
/// A sleepy sensor speaks only of changes, so its readings hold for much longer.
const SLEEPY_READING_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// How much a packet has changed, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ChangeLevel {
    Nothing,
    /// A number has changed, as numbers do all the time.
    Drift,
    /// A state has changed, or there was an event.
    Urgent,
}

impl PeripheralState {
    /// Takes in an advertisement.
    pub(crate) fn hear(&mut self, sighting: &Sighting, profiles: &Profiles, now: Time) -> Update {
        let advertisement = &sighting.advertisement;
        if let Some(name) = &advertisement.local_name {
            self.learn_name(name, now);
        }
        self.learn_services(advertisement.service_uuids.iter().copied());
        self.match_profile(advertisement, profiles);
        let Some(at) = sighting.at else {
            // Data of unknown age gives no reading, but it shows what the peripheral is.
            self.learn_remembered_identity(advertisement, profiles);
            return Update::default();
        };
        let first_heard = *self.first_heard.get_or_insert(at);
        if first_heard.age(at) >= SETTLES_AFTER {
            self.record.description.is_settled = true;
        }
        self.note_heard(at, now);
        if !sighting.has_data() || (sighting.connected && self.shows_control_only_unconnected()) {
            return Update::default();
        }
        let decoded = self.decode(advertisement, at);
        let mut update = self.learn(ValueKind::Reading, decoded, at, now);
        update.may_repeat =
            update.is_change && self.is_sleepy_plain_bthome() && update.decoded.reading(PACKET_ID).is_none();
        update
    }

    /// Takes in what was heard `at`. The readings are kept as `kind`, and the events always as events.
    pub(crate) fn learn(&mut self, kind: ValueKind, decoded: Decoded, at: Time, now: Time) -> Update {
        self.follow_clock();
        let count_before = self.record.values.count();
        let mut change = ChangeLevel::Nothing;
        for reading in &decoded.readings {
            change = change.max(self.learn_reading(kind, reading, at, now));
        }
        for event in &decoded.events {
            self.record.values.merge(ValueKind::Event, &event.name, TimedValue::from_event(event, at), now);
            change = ChangeLevel::Urgent;
        }
        if !decoded.is_empty() {
            self.note_heard(at, now);
        }
        if self.record.values.count() > count_before {
            self.note_description_changed();
        }
        if change == ChangeLevel::Urgent || (change == ChangeLevel::Drift && self.is_sleepy()) {
            self.unsaved = Unsaved::Urgent;
        }

        let is_device_info = kind == ValueKind::DeviceInfo;
        let is_notable =
            !is_device_info && !decoded.is_empty() && (change == ChangeLevel::Urgent || self.is_report_due(now));
        if is_notable {
            self.last_reported = Some(now);
            self.has_unreported_change = false;
        }
        Update {
            decoded,
            is_device_info,
            is_change: change != ChangeLevel::Nothing,
            is_notable,
            is_old: at.age(now) >= MAX_EVENT_AGE,
            may_repeat: false,
        }
    }

    /// Returns how long a reading holds, unless the next comes sooner.
    pub(crate) fn reading_lifetime(&self) -> Duration {
        if self.is_sleepy() {
            SLEEPY_READING_LIFETIME
        } else {
            READING_LIFETIME.max(self.polled_reading_lifetime().unwrap_or_default())
        }
    }

    /// Returns how long a reading is current if the operator has it polled. That is longer than the interval,
    /// because the next read takes time itself, and is not late until it has had that.
    pub(crate) fn polled_reading_lifetime(&self) -> Option<Duration> {
        self.settings.read_every.map(|interval| interval + interval / 2)
    }

    fn learn_reading(&mut self, kind: ValueKind, reading: &Reading, at: Time, now: Time) -> ChangeLevel {
        if kind == ValueKind::Reading {
            self.are_readings_touched = true;
        }
        let is_change = self.record.values.merge(kind, &reading.name, TimedValue::from_reading(reading, at), now);
        if !is_change {
            return ChangeLevel::Nothing;
        }
        if reading.name != PACKET_ID {
            self.has_unreported_change = true;
        }
        if kind == ValueKind::DeviceInfo {
            self.is_hello_outdated = true;
        }
        if reading.value.is_number() || reading.value.is_array() { ChangeLevel::Drift } else { ChangeLevel::Urgent }
    }

    fn is_report_due(&self, now: Time) -> bool {
        let was_just_reported = self.last_reported.is_some_and(|last| last.age(now) < MIN_REPORT_INTERVAL);
        self.has_unreported_change && (self.is_sleepy() || !was_just_reported)
    }

    fn is_sleepy_plain_bthome(&self) -> bool {
        self.identity().is_some_and(|identity| identity.sleepy && identity.format == "bthome_v2" && !identity.encrypted)
    }

    fn note_heard(&mut self, at: Time, now: Time) {
        // A time in the future was stored before the clock was set back.
        if self.record.last_heard.is_none_or(|last| last <= at || last > now) {
            self.record.last_heard = Some(at);
        }
        self.unsaved = self.unsaved.max(Unsaved::Routine);
    }
}
