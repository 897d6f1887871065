//! Which profile a peripheral has, and what a change of it does to its readings.

use std::sync::Arc;

use bmahs_ble_decode::{Advertisement, Identity, Sensor, profile::Profile};

use super::State;
use crate::{
    PeripheralSettings,
    profile::Profiles,
    record::{Description, Sort},
};

impl State {
    /// Adopts new settings and profiles, and says whether packets now decode differently.
    pub fn reconfigure(&mut self, settings: PeripheralSettings, profiles: &Profiles) -> bool {
        let rekeyed = settings.key != self.settings.key || settings.address != self.settings.address;
        let layout = self.record.description.layout;
        if rekeyed {
            self.sensor =
                Sensor::restore(settings.key.clone(), self.sensor.memory().clone()).with_address(settings.address);
            self.problem = None;
            self.live = false;
        }
        if settings.profile != self.settings.profile {
            (self.profile, self.spec) = (None, None);
        }
        // The hello also tells of grants, which may have changed.
        (self.settings, self.redescribed) = (settings, true);
        self.rematch(profiles);
        rekeyed || layout != self.record.description.layout
    }

    /// Says whether an earlier advertisement gives it other fields now.
    pub fn reconsider(&mut self, advertisement: &Advertisement, profiles: &Profiles) -> bool {
        let layout = self.record.description.layout;
        self.choose_profile(advertisement, profiles);
        layout != self.record.description.layout
    }

    pub(super) fn rematch(&mut self, profiles: &Profiles) {
        let Description { name, services, service_data, manufacturer_data, .. } = self.record.description.clone();
        let known =
            Advertisement { address: None, local_name: name, service_uuids: services, service_data, manufacturer_data };
        self.choose_profile(&known, profiles);
    }

    pub(super) fn choose_profile(&mut self, advertisement: &Advertisement, profiles: &Profiles) {
        let named = self.settings.profile.as_ref().map(|name| profiles.installed(name));
        let is_sensor = self.record.description.identity.as_ref().is_some_and(Identity::is_sensor);
        let (mut profile, mut spec) = match named.flatten() {
            Some(named) if named.is_spec() => (None, Some(named.clone())),
            named => (named.cloned(), None),
        };
        let mut displaced = None;
        for found in profiles.matching(self.record.address, advertisement, &[&self.profile, &self.spec]) {
            if found.is_spec() {
                spec.get_or_insert_with(|| found.clone());
            } else if is_sensor && found.yields_to_sensors() {
                displaced = Some(found.clone());
            } else if named.is_none_or(|named| named.is_some_and(|it| it.is_spec())) {
                profile.get_or_insert_with(|| found.clone());
            }
        }
        // The stored readings may date from a time when the displaced profile still applied.
        if let (Some(displaced), None, Some(layout)) = (displaced, &profile, self.record.description.layout)
            && displaced.layout() == Some(layout)
        {
            self.record.description.layout = None;
            self.void_readings();
        }
        let pointers = |pair: [&Option<Arc<Profile>>; 2]| pair.map(|one| one.as_ref().map(Arc::as_ptr));
        if pointers([&profile, &spec]) == pointers([&self.profile, &self.spec]) {
            return;
        }
        let description = &mut self.record.description;
        if let Some(profile) = &profile {
            description.service_data = advertisement.service_data.clone();
            description.manufacturer_data = advertisement.manufacturer_data.clone();
            let layout = profile.layout();
            if description.layout.is_some_and(|earlier| Some(earlier) != layout) {
                self.void_readings();
            }
            self.record.description.layout = layout;
        } else if self.profile.is_some() && description.layout.take().is_some() {
            self.void_readings();
        }
        (self.profile, self.spec) = (profile, spec);
        self.describe_again();
    }

    /// Drops readings that other fields decoded, which would otherwise stay for ever under their old names.
    fn void_readings(&mut self) {
        let latest = self.record.facts.of(Sort::Reading).map(|(_, fact)| fact.at).max();
        self.record.description.void_until = self.record.description.void_until.max(latest);
        self.record.facts.forget(Sort::Reading);
    }
}
