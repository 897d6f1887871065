//! Which devices' tools are listed, within the budget.

use std::sync::Arc;

use bmahs_protocol::{DeviceId, Hello, Operation, common};

use super::{Tool, schema};
use crate::{
    config::{ConflictPolicy, LiveConfig, ToolConfig},
    registry::Entry,
    session::Session,
};

#[derive(Default)]
pub(super) struct Shelf {
    places: Vec<Place>,
    /// Devices up to this serial did not fit, and need no second look until there is more room.
    considered: u64,
    version: u64,
    /// What the places were worked out by.
    settings: Option<Arc<LiveConfig>>,
}

#[derive(Clone)]
struct Place {
    device: DeviceId,
    serial: u64,
    tools: Arc<[Tool]>,
}

impl Shelf {
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.places.iter().flat_map(|place| place.tools.iter())
    }

    /// Brings the list up to date, and returns a number that differs whenever the list does.
    pub fn restock(&mut self, session: &Session, config: &ToolConfig) -> u64 {
        let (registry, settings) = (session.gateway.registry(), session.policy.settings());
        let is_reloaded = self.settings.replace(settings.clone()).is_none_or(|old| !Arc::ptr_eq(&old, &settings));
        let is_stale =
            |place: &Place| is_reloaded || registry.get(&place.device).is_none_or(|entry| entry.serial != place.serial);
        if !is_reloaded
            && !self.places.iter().any(is_stale)
            && registry.described_after(self.considered).next().is_none()
        {
            return self.version;
        }
        let (budget, before) = (config.max_tools as usize, self.places.clone());
        let is_pinned = |id: &str| settings.devices.get(id).is_some_and(|table| table.pinned);

        // A listed device keeps its place, unless it has gone or has outgrown the room.
        self.places.retain(|place| registry.get(&place.device).is_some());
        let mut room = budget - count(&self.places);
        self.places.retain_mut(|place| {
            let Some(entry) = registry.get(&place.device).filter(|_| is_stale(place)) else { return true };
            room += place.tools.len();
            Place::within(room, entry, session).map(|new| (room, *place) = (room - new.tools.len(), new)).is_some()
        });
        if is_reloaded || budget - room < count(&before) {
            self.considered = 0;
        }

        let mut waiting: Vec<_> = registry.described_after(self.considered).collect();
        self.considered = waiting.last().map_or(self.considered, |entry| entry.serial);
        waiting.sort_by_cached_key(|entry| (!is_pinned(entry.id()), entry.listing.rank));
        let mut newcomers = Vec::new();
        for entry in waiting {
            // Only a pinned device takes another's place, and that of the last to have come.
            let yielding = self.places.iter().filter(|place| is_pinned(entry.id()) && !is_pinned(&place.device));
            let most = room + yielding.map(|place| place.tools.len()).sum::<usize>();
            let is_new = most > 0 && self.places.iter().all(|place| place.device != *entry.id());
            let Some(place) = is_new.then(|| Place::within(most, entry, session)).flatten() else { continue };
            while room < place.tools.len()
                && let Some(last) = self.places.iter().rposition(|place| !is_pinned(&place.device))
            {
                room += self.places.remove(last).tools.len();
            }
            room -= place.tools.len();
            newcomers.push((entry.listing.rank, place));
        }
        // The order of one crowd's arrival is chance, and clients cache prompts by the order of tools.
        newcomers.sort_by(|a, b| (a.0, &a.1.device).cmp(&(b.0, &b.1.device)));
        self.places.extend(newcomers.into_iter().map(|(_, place)| place));
        self.places.sort_by_cached_key(|place| !is_pinned(&place.device));
        self.version +=
            u64::from(!self.places.iter().map(|place| &place.tools).eq(before.iter().map(|place| &place.tools)));
        self.version
    }
}

impl Place {
    /// All of a device's tools, if it has any and they fit in `room`.
    fn within(room: usize, entry: &Entry, session: &Session) -> Option<Self> {
        let hello = entry.hello.as_ref().filter(|_| session.sees(entry))?;
        if entry.has_twin() && session.gateway.config.id_conflict_policy == ConflictPolicy::Isolate {
            return None;
        }
        let is_listed = |(_, operation): &(&str, &Operation)| {
            entry.listing.only.is_none_or(|only| only.contains(&&*operation.name))
        };
        let listed: Vec<_> = offered(session, entry).filter(is_listed).take(room + 1).collect();
        let tool = |(name, operation)| schema::device_tool(session, entry, hello, name, operation);
        (1..=room).contains(&listed.len()).then(|| Self {
            device: entry.id().clone(),
            serial: entry.serial,
            tools: listed.into_iter().map(tool).collect(),
        })
    }
}

fn count(places: &[Place]) -> usize {
    places.iter().map(|place| place.tools.len()).sum()
}

/// The tools of a device that this session may be told of.
pub(super) fn offered<'a>(session: &'a Session, entry: &'a Entry) -> impl Iterator<Item = (&'a str, &'a Operation)> {
    entry.tools().filter(|(_, operation)| is_offered(session, entry, &operation.name))
}

pub(super) fn is_offered(session: &Session, entry: &Entry, action: &str) -> bool {
    // A stream's address is hidden, so only `bmahs_stream` can do anything with one.
    let is_usable = |hello: &Arc<Hello>| !hello.is_stream_method(action) && session.policy.offers(hello, action);
    (session.gateway.config.device_tools || action != common::DESCRIBE) && entry.hello.as_ref().is_some_and(is_usable)
}
