//! How a peripheral's state learns what the peripheral is: its name, services, format and characteristics.

use std::time::Duration;

use bmahs_ble_decode::{Advertisement, Identity, gatt, recognise};
use uuid::Uuid;

use super::PeripheralState;
use crate::{characteristic::NamedCharacteristic, clock::Time, profile::Profiles, record::ValueKind};

/// A peripheral that keeps changing its name must not keep changing the tool list.
const MIN_RENAME_INTERVAL: Duration = Duration::from_secs(60);
const MAX_SERVICES: usize = 32;
const MAX_NAME_CHARS: usize = 64;

impl PeripheralState {
    /// Takes in a link's table. A table that differs from the last means new firmware.
    pub(crate) fn learn_table(
        &mut self,
        services: impl IntoIterator<Item = Uuid>,
        characteristics: Vec<NamedCharacteristic>,
        profiles: &Profiles,
    ) {
        self.learn_services(services);
        if self.record.description.characteristics.as_ref() != Some(&characteristics) {
            self.record.description.characteristics = Some(characteristics);
            self.record.values.remove_all(ValueKind::DeviceInfo);
            self.note_description_changed();
        }
        self.match_profile_again(profiles);
    }

    pub(super) fn learn_name(&mut self, advertised: &str, now: Time) {
        let known = self.record.description.name.as_deref();
        // This is the usual case, and it is settled without allocating.
        if known == Some(advertised) {
            return;
        }
        let Some(name) = tidy_name(advertised) else { return };
        // Some packets have room for only the start of the name.
        let is_shortened = known.is_some_and(|known| known.starts_with(&name));
        let was_just_renamed = self.last_renamed.is_some_and(|last| last.age(now) < MIN_RENAME_INTERVAL);
        if is_shortened || was_just_renamed {
            return;
        }
        if known.is_some() {
            self.last_renamed = Some(now);
        }
        self.record.description.name = Some(name);
        self.note_description_changed();
    }

    pub(super) fn learn_services(&mut self, services: impl IntoIterator<Item = Uuid>) {
        for service in services {
            let known = &mut self.record.description.services;
            if known.len() < MAX_SERVICES && !known.contains(&service) {
                known.push(service);
                self.note_description_changed();
            }
        }
    }

    /// Takes in the identity that a packet has just shown.
    ///
    /// Some sensors take turns between formats, so only a more specific identity replaces the known one. The first
    /// since this process started need only be as specific, since the stored one may be out of date.
    pub(super) fn learn_identity(&mut self, identity: Identity) {
        let should_adopt = match self.identity() {
            None => true,
            Some(known) if *known == identity => false,
            Some(known) if self.has_advertised_identity => specificity(&identity) > specificity(known),
            Some(known) => specificity(&identity) >= specificity(known),
        };
        self.has_advertised_identity = true;
        if should_adopt {
            self.record.description.identity = Some(identity);
            self.note_description_changed();
        }
    }

    /// Takes in the identity that data of unknown age shows, unless one is known.
    pub(super) fn learn_remembered_identity(&mut self, advertisement: &Advertisement, profiles: &Profiles) {
        if self.identity().is_none()
            && let Some(identity) = recognise(advertisement)
        {
            self.record.description.identity = Some(identity);
            self.match_profile_again(profiles);
            self.note_description_changed();
        }
    }
}

/// Returns the device type of the first standard service that implies one.
pub fn standard_kind(services: &[Uuid]) -> Option<&'static str> {
    services.iter().find_map(|service| gatt::service(*service)?.kind)
}

/// Returns a name without the padding and control characters that firmware leaves in it, unless nothing is left.
pub fn tidy_name(name: &str) -> Option<String> {
    let name: String = name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
    let name = name.trim();
    if name.is_empty() { None } else { Some(name.to_owned()) }
}

/// Ranks an identity by how much its device type tells.
fn specificity(identity: &Identity) -> u8 {
    match &*identity.kind {
        "beacon" => 0,
        "sensor" => 1,
        _ => 2,
    }
}
