//! What one peripheral has told us. Nothing here uses a radio.

mod decode;
mod description;
mod profile;
mod saving;
mod values;

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::{DecodeError, Identity, Sensor, profile::Profile};

pub use description::{standard_kind, tidy_name};
pub use saving::Unsaved;

use crate::{
    PeripheralSettings,
    characteristic::NamedCharacteristic,
    clock::{self, Time},
    profile::Profiles,
    record::{Choice, LatestValues, PeripheralRecord, ValueKind},
};

/// The Bluetooth specification lets a private address last this long at most.
const MAX_PRIVATE_ADDRESS_LIFETIME: Duration = Duration::from_secs(3600);

/// All that is known of one peripheral. It notes for itself what has to be saved, and when its hello has changed.
pub struct PeripheralState {
    record: PeripheralRecord,
    settings: PeripheralSettings,
    profile: Option<Arc<Profile>>,
    /// A spec is a profile that has only notes for the model to read.
    spec: Option<Arc<Profile>>,
    /// This says why the last advertisement gave no readings.
    problem: Option<DecodeError>,
    sensor: Sensor,
    /// The saved readings are dated by this start of the process, which moves when the clock is set.
    start_date_millis: i64,

    /// Its address is of the private kind, which an owner replaces every few minutes.
    has_private_address: bool,
    /// An advertisement has given readings since this process started.
    has_advertised_readings: bool,
    /// An advertisement has shown its format since this process started.
    has_advertised_identity: bool,
    first_heard: Option<Time>,
    last_renamed: Option<Time>,
    last_controlled: Option<Time>,
    /// Its radio was last found down at this time, or the machine to have slept.
    last_outage: Option<Time>,
    /// This is when an update was last found worth an event.
    last_reported: Option<Time>,
    has_unreported_change: bool,

    unsaved: Unsaved,
    /// Something that the hello is made from has changed.
    is_hello_outdated: bool,
    /// A reading has been measured, dropped or put in doubt.
    are_readings_touched: bool,
}

/// Where a peripheral's readings come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Advertisements,
    Link,
}

impl PeripheralState {
    pub fn new(record: PeripheralRecord, settings: PeripheralSettings, profiles: &Profiles) -> Self {
        let memory = record.description.memory.clone();
        let mut state = Self {
            sensor: Sensor::restore(settings.key.clone(), memory).with_address(settings.address),
            record,
            settings,
            profile: None,
            spec: None,
            problem: None,
            start_date_millis: clock::start_date_millis(),
            has_private_address: false,
            has_advertised_readings: false,
            has_advertised_identity: false,
            first_heard: None,
            last_renamed: None,
            last_controlled: None,
            last_outage: None,
            last_reported: None,
            has_unreported_change: false,
            unsaved: Unsaved::Nothing,
            is_hello_outdated: false,
            are_readings_touched: false,
        };
        state.match_profile_again(profiles);
        state.unsaved = Unsaved::Nothing;
        state
    }

    pub fn record(&self) -> &PeripheralRecord {
        &self.record
    }

    pub fn settings(&self) -> &PeripheralSettings {
        &self.settings
    }

    pub fn profile(&self) -> Option<&Arc<Profile>> {
        self.profile.as_ref()
    }

    pub fn spec(&self) -> Option<&Arc<Profile>> {
        self.spec.as_ref()
    }

    /// Returns why the last advertisement gave no readings.
    pub fn problem(&self) -> Option<&DecodeError> {
        self.problem.as_ref()
    }

    /// Returns what a built-in decoder takes it for.
    pub fn identity(&self) -> Option<&Identity> {
        self.record.description.identity.as_ref()
    }

    pub(crate) fn values(&self) -> &LatestValues {
        &self.record.values
    }

    /// Returns true if an advertisement has given readings since this process started.
    pub(crate) fn has_advertised_readings(&self) -> bool {
        self.has_advertised_readings
    }

    /// Returns when this process last sent it a control.
    pub(crate) fn last_controlled(&self) -> Option<Time> {
        self.last_controlled
    }

    pub(crate) fn route(&self) -> Route {
        let has_gatt = self.standard_kind().is_some() || self.has_been_linked();
        // Many products send a beacon on the side, and have their readings in GATT.
        let has_decoder = self.identity().is_some_and(|identity| identity.is_sensor() || !has_gatt);
        match &self.profile {
            Some(profile) if profile.is_read_over_link() => Route::Link,
            Some(profile) if profile.advertised_fields().next().is_some() => Route::Advertisements,
            // If it has a key, that is for its scripts and not for its advertisements.
            Some(profile) if !has_decoder && profile.has_scripts() => Route::Link,
            _ if has_decoder || self.settings.key.is_some() => Route::Advertisements,
            _ => Route::Link,
        }
    }

    /// Returns true if every characteristic is offered, understood or not. That takes a user's `add`.
    pub(crate) fn is_raw(&self) -> bool {
        self.record.is_added() && self.profile.is_none() && self.route() == Route::Link
    }

    /// Returns true if its GATT table has ever been read.
    pub(crate) fn has_been_linked(&self) -> bool {
        self.record.description.characteristics.is_some()
    }

    /// Returns the product's characteristics as the last link showed them.
    pub(crate) fn characteristics(&self) -> &[NamedCharacteristic] {
        self.record.description.characteristics.as_deref().unwrap_or_default()
    }

    /// Returns the characteristics that give it readings, beside those of its profile.
    pub(crate) fn reading_characteristics(&self) -> impl Iterator<Item = &NamedCharacteristic> {
        let is_raw = self.is_raw();
        self.characteristics().iter().filter(move |characteristic| {
            let properties = characteristic.properties;
            let mut profile_sources = self.profile.iter().flat_map(|profile| &profile.sources);
            (is_raw || characteristic.is_understood())
                && (properties.readable() || properties.subscribable())
                && profile_sources.all(|source| source.characteristic.uuid != characteristic.selector.uuid)
        })
    }

    /// Returns the device type that one of its standard services implies.
    pub(crate) fn standard_kind(&self) -> Option<&'static str> {
        standard_kind(&self.record.description.services)
    }

    /// Returns true if it speaks only when something happens.
    pub(crate) fn is_sleepy(&self) -> bool {
        self.identity().is_some_and(|identity| identity.sleepy)
    }

    /// Returns true if it lives here, or is so quiet that we cannot tell. Any other is taken for a passer-by.
    pub(crate) fn is_resident(&self) -> bool {
        self.record.description.is_settled || self.is_sleepy()
    }

    /// Returns true if a user chose it, or if it lives here under an address that lasts.
    pub(crate) fn is_worth_a_history(&self) -> bool {
        let is_chosen = self.record.is_added() || self.record.description.is_configured;
        is_chosen || (self.is_resident() && !self.seems_to_rotate())
    }

    /// Returns true if a profile, a decoder or a standard service tells what it is. That is false for one that was
    /// saved because of a profile which is now gone.
    pub(crate) fn is_recognised(&self) -> bool {
        self.profile.is_some() || self.spec.is_some() || self.identity().is_some() || self.standard_kind().is_some()
    }

    /// Returns true if its address will probably be replaced. Some sensors have a fixed one that only looks private.
    pub fn seems_to_rotate(&self) -> bool {
        let has_lasted = match (self.first_heard, self.record.last_heard) {
            (Some(first), Some(last)) => first.age(last) > MAX_PRIVATE_ADDRESS_LIFETIME,
            _ => false,
        };
        self.has_private_address && !has_lasted && !self.is_sleepy()
    }

    /// Returns the name that an earlier version stored with `add`, until the gateway has taken it over.
    pub fn given_name(&self) -> Option<&str> {
        match &self.record.choice {
            Choice::Added { name, .. } => name.as_deref(),
            _ => None,
        }
    }

    pub(crate) fn note_private_address(&mut self) {
        self.has_private_address = true;
    }

    /// Notes that it could not be heard just now.
    pub(crate) fn note_outage(&mut self, now: Time) {
        let is_sure = |at| !self.may_have_changed_since(at);
        if self.is_sleepy() && self.values().of_kind(ValueKind::Reading).any(|(_, reading)| is_sure(reading.at)) {
            self.are_readings_touched = true;
        }
        self.last_outage = Some(now);
    }

    /// Returns true if it speaks only of changes, and may have done so unheard after `at`.
    pub(crate) fn may_have_changed_since(&self, at: Time) -> bool {
        self.is_sleepy() && (at.is_restored() || self.last_outage.is_some_and(|outage| outage > at))
    }

    /// Notes that someone uses it, so it is no passer-by.
    pub(crate) fn settle(&mut self) {
        if !self.record.description.is_settled {
            self.record.description.is_settled = true;
            self.unsaved = Unsaved::Urgent;
        }
    }

    /// Returns true once after something that the hello is made from has changed.
    pub(super) fn take_hello_outdated(&mut self) -> bool {
        std::mem::take(&mut self.is_hello_outdated)
    }

    /// Returns true once after a reading has been measured, dropped or put in doubt.
    pub(super) fn take_readings_touched(&mut self) -> bool {
        std::mem::take(&mut self.are_readings_touched)
    }

    fn note_description_changed(&mut self) {
        self.is_hello_outdated = true;
        self.unsaved = Unsaved::Urgent;
    }
}
