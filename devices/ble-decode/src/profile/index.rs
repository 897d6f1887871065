//! Finds the few profiles whose rules may hold for an advertisement, without trying the rules of all.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::Profile;
use crate::Advertisement;

/// This holds the position of each profile in a list, under something that each of its rules needs.
#[derive(Clone, Debug, Default)]
pub struct RuleIndex(BTreeMap<IndexKey, Vec<usize>>);

/// A rule cannot hold for an advertisement that lacks its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum IndexKey {
    /// Every advertisement has this key. It is for rules that offer no other.
    Any,
    /// This is the first letter of the name, in lower case.
    Initial(char),
    Company(u16),
    Service(Uuid),
    ServiceData(Uuid),
}

impl RuleIndex {
    pub fn new<'a>(profiles: impl Iterator<Item = &'a Profile>) -> Self {
        let mut index = Self::default();
        for (position, profile) in profiles.enumerate() {
            for key in profile.rules.iter().flat_map(|rule| rule.index_keys()) {
                let positions = index.0.entry(key).or_default();
                if positions.last() != Some(&position) {
                    positions.push(position);
                }
            }
        }
        index
    }

    /// Returns the positions of the profiles that may match, in no order and perhaps more than once.
    pub fn candidates(&self, advertisement: &Advertisement) -> Vec<usize> {
        let mut candidates = Vec::new();
        let mut look_up = |key| {
            if let Some(positions) = self.0.get(&key) {
                candidates.extend(positions);
            }
        };
        look_up(IndexKey::Any);
        if let Some(initial) = advertisement.local_name.as_deref().and_then(initial) {
            look_up(IndexKey::Initial(initial));
        }
        for company in advertisement.manufacturer_data.keys() {
            look_up(IndexKey::Company(*company));
        }
        for uuid in &advertisement.service_uuids {
            look_up(IndexKey::Service(*uuid));
        }
        for uuid in advertisement.service_data.keys() {
            look_up(IndexKey::ServiceData(*uuid));
        }
        candidates
    }
}

/// Returns the first letter of a name or a pattern, in lower case.
pub(super) fn initial(name: &str) -> Option<char> {
    name.trim_start().chars().next()?.to_lowercase().next()
}
