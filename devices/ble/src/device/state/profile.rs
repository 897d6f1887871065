//! Which profile a peripheral has, and what a change of it does to its readings.

use std::sync::Arc;

use bmahs_ble_decode::{Advertisement, Identity, Sensor, profile::Profile};

use super::PeripheralState;
use crate::{PeripheralSettings, profile::Profiles, record::ValueKind};

/// The profiles that apply to a peripheral.
#[derive(Default)]
struct ProfileMatch {
    profile: Option<Arc<Profile>>,
    spec: Option<Arc<Profile>>,
    /// This one's rules hold, but it gives way because the peripheral is a known sensor.
    displaced: Option<Arc<Profile>>,
}

impl PeripheralState {
    /// Adopts new settings and profiles. Returns true if packets now decode differently.
    pub(crate) fn reconfigure(&mut self, settings: PeripheralSettings, profiles: &Profiles) -> bool {
        let layout_before = self.record.description.layout;
        let is_rekeyed = settings.key != self.settings.key || settings.address != self.settings.address;
        if is_rekeyed {
            let memory = self.sensor.memory().clone();
            self.sensor = Sensor::restore(settings.key.clone(), memory).with_address(settings.address);
            self.problem = None;
            self.has_advertised_readings = false;
        }
        if settings.profile != self.settings.profile {
            self.profile = None;
            self.spec = None;
        }
        self.settings = settings;
        // The hello also tells of grants, which may have changed.
        self.is_hello_outdated = true;
        self.match_profile_again(profiles);
        is_rekeyed || layout_before != self.record.description.layout
    }

    /// Matches profiles against an earlier advertisement. Returns true if that gives it other fields than before.
    pub fn reconsider(&mut self, advertisement: &Advertisement, profiles: &Profiles) -> bool {
        let layout_before = self.record.description.layout;
        self.match_profile(advertisement, profiles);
        layout_before != self.record.description.layout
    }

    /// Matches profiles against what the record has kept of the peripheral's advertisements.
    pub(super) fn match_profile_again(&mut self, profiles: &Profiles) {
        let description = &self.record.description;
        let advertisement = Advertisement {
            address: None,
            local_name: description.name.clone(),
            service_uuids: description.services.clone(),
            service_data: description.service_data.clone(),
            manufacturer_data: description.manufacturer_data.clone(),
        };
        self.match_profile(&advertisement, profiles);
    }

    /// Adopts the profile and the spec that fit an advertisement best.
    pub(super) fn match_profile(&mut self, advertisement: &Advertisement, profiles: &Profiles) {
        let ProfileMatch { profile, spec, displaced } = self.find_match(advertisement, profiles);
        // The stored readings may date from a time when the displaced profile still applied.
        if profile.is_none()
            && let Some(displaced) = displaced
            && self.record.description.layout.is_some_and(|layout| displaced.layout_fingerprint() == Some(layout))
        {
            self.set_layout(None);
        }
        if is_same(profile.as_ref(), self.profile()) && is_same(spec.as_ref(), self.spec()) {
            return;
        }
        if let Some(profile) = &profile {
            self.record.description.service_data = advertisement.service_data.clone();
            self.record.description.manufacturer_data = advertisement.manufacturer_data.clone();
            self.set_layout(profile.layout_fingerprint());
        } else if self.profile.is_some() {
            self.set_layout(None);
        }
        self.profile = profile;
        self.spec = spec;
        self.note_description_changed();
    }

    fn find_match(&self, advertisement: &Advertisement, profiles: &Profiles) -> ProfileMatch {
        let mut best = ProfileMatch::default();
        // A profile that the operator names overrules the match rules, even while there is none of that name.
        let mut may_match_by_rules = true;
        if let Some(name) = &self.settings.profile {
            match profiles.installed(name) {
                Some(named) if named.is_spec() => best.spec = Some(named.clone()),
                named => {
                    best.profile = named.cloned();
                    may_match_by_rules = false;
                }
            }
        }
        let is_sensor = self.identity().is_some_and(Identity::is_sensor);
        for candidate in profiles.matching(self.record.address, advertisement, &[&self.profile, &self.spec]) {
            if candidate.is_spec() {
                best.spec.get_or_insert_with(|| candidate.clone());
            } else if is_sensor && candidate.yields_to_sensors() {
                best.displaced = Some(candidate.clone());
            } else if may_match_by_rules {
                best.profile.get_or_insert_with(|| candidate.clone());
            }
        }
        best
    }

    /// Notes which fields decode it now. Readings that other fields decoded are dropped, since they would otherwise
    /// stay for ever under their old names.
    fn set_layout(&mut self, layout: Option<u32>) {
        let description = &mut self.record.description;
        if description.layout.is_some() && description.layout != layout {
            let latest = self.record.values.of_kind(ValueKind::Reading).map(|(_, reading)| reading.at).max();
            description.readings_invalid_until = description.readings_invalid_until.max(latest);
            self.record.values.remove_all(ValueKind::Reading);
            self.are_readings_touched = true;
        }
        description.layout = layout;
    }
}

/// Compares by identity, which is enough because a profile is loaded anew only when its text has changed.
fn is_same(one: Option<&Arc<Profile>>, other: Option<&Arc<Profile>>) -> bool {
    one.map(Arc::as_ptr) == other.map(Arc::as_ptr)
}
