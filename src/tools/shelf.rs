//! Which devices' tools are listed, within the budget.

use bmahs_protocol::{DeviceId, Operation, common};

use super::{Tool, schema};
use crate::{config::ConflictPolicy, registry::Entry, session::Session};

#[derive(Default)]
pub(super) struct Shelf {
    places: Vec<Place>,
    /// Devices up to this serial did not fit, and need no second look until there is more room.
    considered: u64,
    version: u64,
}

struct Place {
    device: DeviceId,
    serial: u64,
    tools: Vec<Tool>,
}

impl Shelf {
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.places.iter().flat_map(|place| &place.tools)
    }

    /// Brings the list up to date, and returns a number that differs whenever the list does.
    pub fn restock(&mut self, session: &Session) -> u64 {
        let registry = session.gateway.registry();
        let budget = session.gateway.config.max_tools as usize;
        let (listed, before) = (self.places.len(), self.tools().count());
        let mut is_changed = false;

        // A listed device keeps its place, unless it has gone or has outgrown the room.
        self.places.retain(|place| registry.get(&place.device).is_some());
        let mut room = budget - self.tools().count();
        self.places.retain_mut(|place| {
            let Some(entry) = registry.get(&place.device).filter(|entry| entry.serial != place.serial) else {
                return true;
            };
            room += place.tools.len();
            let Some(new) = Place::within(room, entry, session) else { return false };
            room -= new.tools.len();
            is_changed |= new.tools != place.tools;
            *place = new;
            true
        });
        is_changed |= self.places.len() != listed;
        if budget - room < before {
            self.considered = 0;
        }

        let mut waiting: Vec<_> = registry.described_after(self.considered).collect();
        self.considered = waiting.last().map_or(self.considered, |entry| entry.serial);
        waiting.sort_by_key(|entry| entry.listing.rank);
        let mut newcomers = Vec::new();
        for entry in waiting {
            if room > 0
                && self.places.iter().all(|place| place.device != *entry.id())
                && let Some(place) = Place::within(room, entry, session)
            {
                room -= place.tools.len();
                newcomers.push((entry.listing.rank, place));
            }
        }
        // The order of one crowd's arrival is chance, and clients cache prompts by the order of tools.
        newcomers.sort_by(|a, b| (a.0, &a.1.device).cmp(&(b.0, &b.1.device)));
        is_changed |= !newcomers.is_empty();
        self.places.extend(newcomers.into_iter().map(|(_, place)| place));
        self.version += u64::from(is_changed);
        self.version
    }
}

impl Place {
    /// All of a device's tools, if it has any and they fit in `room`.
    fn within(room: usize, entry: &Entry, session: &Session) -> Option<Self> {
        let (hello, config) = (entry.hello.as_ref()?, &session.gateway.config);
        let has_twin = entry.has_twin() && config.id_conflict_policy != ConflictPolicy::Off;
        if has_twin && config.id_conflict_policy == ConflictPolicy::Isolate {
            return None;
        }
        let is_listed = |(_, operation): &(&str, &Operation)| {
            entry.listing.only.is_none_or(|only| only.contains(&&*operation.name))
        };
        let listed: Vec<_> = offered(session, entry).filter(is_listed).take(room + 1).collect();
        if !(1..=room).contains(&listed.len()) {
            return None;
        }
        let secrets = entry.secrets();
        let tool = |(name, operation)| {
            schema::device_tool(
                name,
                hello,
                operation,
                session.policy.is_read_only(entry.id(), operation),
                has_twin,
                &secrets,
            )
        };
        Some(Self { device: entry.id().clone(), serial: entry.serial, tools: listed.into_iter().map(tool).collect() })
    }
}

/// The tools of a device that this session may be told of.
pub(super) fn offered<'a>(session: &'a Session, entry: &'a Entry) -> impl Iterator<Item = (&'a str, &'a Operation)> {
    entry.tools().filter(|(_, operation)| {
        (session.gateway.config.device_tools || operation.name != common::DESCRIBE)
            && entry.hello.as_ref().is_some_and(|hello| session.policy.offers(hello, &operation.name))
    })
}
