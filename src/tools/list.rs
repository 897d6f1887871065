//! Choosing the devices whose tools are listed, within the budget.

use std::sync::Arc;

use bmahs_gateway::{
    config::{ConflictPolicy, LiveConfig},
    registry::{Entry, Registry},
    session::Session,
};
use bmahs_protocol::{DeviceId, Operation, common};

use super::{Tool, schema};
use crate::config::ToolConfig;

/// The device tools that one owner is shown. A device is listed with all its tools, or not at all.
#[derive(Default)]
pub(super) struct ToolList {
    devices: Vec<ListedDevice>,
    /// Unlisted devices up to this serial did not fit, and need no second look until there is more room.
    considered_up_to: u64,
    version: u64,
    /// The list was worked out by these settings.
    settings: Option<Arc<LiveConfig>>,
}

#[derive(Clone)]
struct ListedDevice {
    id: DeviceId,
    /// The device's entry had this serial when its tools were made.
    serial: u64,
    tools: Arc<[Tool]>,
}

impl ToolList {
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.devices.iter().flat_map(|device| device.tools.iter())
    }

    /// Brings the list up to date, and returns a number that differs whenever the list does.
    pub fn update(&mut self, session: &Session, config: &ToolConfig) -> u64 {
        let registry = session.registry();
        let settings = session.policy.settings();
        let is_reloaded = self.settings.as_ref().is_none_or(|earlier| !Arc::ptr_eq(earlier, &settings));
        if !is_reloaded && !self.is_behind(&registry) {
            return self.version;
        }
        self.settings = Some(settings.clone());
        let budget = config.max_tools as usize;
        let before = self.devices.clone();

        self.update_listed(session, &registry, budget, is_reloaded);
        if is_reloaded || tool_count(&self.devices) < tool_count(&before) {
            self.considered_up_to = 0;
        }
        self.add_unlisted(session, &registry, &settings, budget);
        self.devices.sort_by_cached_key(|device| !is_pinned(&settings, &device.id));

        let tools_before = before.iter().map(|device| &device.tools);
        if !self.devices.iter().map(|device| &device.tools).eq(tools_before) {
            self.version += 1;
        }
        self.version
    }

    /// Returns true if a listed device has changed or gone, or another has yet to be considered.
    fn is_behind(&self, registry: &Registry) -> bool {
        let has_changed =
            |device: &ListedDevice| registry.get(&device.id).is_none_or(|entry| entry.serial != device.serial);
        self.devices.iter().any(has_changed) || registry.described_after(self.considered_up_to).next().is_some()
    }

    /// Makes the tools of changed devices anew. A device keeps its place, unless it has gone or no longer fits.
    fn update_listed(&mut self, session: &Session, registry: &Registry, budget: usize, is_reloaded: bool) {
        self.devices.retain(|device| registry.get(&device.id).is_some());
        let mut room = budget - tool_count(&self.devices);
        for mut device in std::mem::take(&mut self.devices) {
            if let Some(entry) = registry.get(&device.id)
                && (is_reloaded || entry.serial != device.serial)
            {
                room += device.tools.len();
                let Some(updated) = ListedDevice::new(session, entry, room) else { continue };
                room -= updated.tools.len();
                device = updated;
            }
            self.devices.push(device);
        }
    }

    /// Lists as many as fit of the devices that have not been considered, the pinned ones first.
    fn add_unlisted(&mut self, session: &Session, registry: &Registry, settings: &LiveConfig, budget: usize) {
        let mut candidates: Vec<_> = registry.described_after(self.considered_up_to).collect();
        if let Some(newest) = candidates.last() {
            self.considered_up_to = newest.serial;
        }
        candidates.sort_by_cached_key(|entry| (!is_pinned(settings, entry.id()), entry.listing.rank));

        let is_unpinned = |device: &ListedDevice| !is_pinned(settings, &device.id);
        let mut room = budget - tool_count(&self.devices);
        let mut added = Vec::new();
        for entry in candidates {
            // Only a pinned device takes the place of others, beginning with the last to have come.
            let mut most_tools = room;
            if is_pinned(settings, entry.id()) {
                most_tools += tool_count(self.devices.iter().filter(|device| is_unpinned(device)));
            }
            if most_tools == 0 || self.devices.iter().any(|device| device.id == *entry.id()) {
                continue;
            }
            let Some(device) = ListedDevice::new(session, entry, most_tools) else { continue };
            while room < device.tools.len()
                && let Some(last) = self.devices.iter().rposition(is_unpinned)
            {
                room += self.devices.remove(last).tools.len();
            }
            room -= device.tools.len();
            added.push((entry.listing.rank, device));
        }
        // The order of one crowd's arrival is chance, and clients cache prompts by the order of tools.
        added.sort_by_cached_key(|(rank, device)| (*rank, device.id.clone()));
        self.devices.extend(added.into_iter().map(|(_, device)| device));
    }
}

impl ListedDevice {
    /// Makes a device's tools. Returns `None` if it has none to list, or more than `most_tools`.
    fn new(session: &Session, entry: &Entry, most_tools: usize) -> Option<Self> {
        let hello = entry.hello.as_ref()?;
        let is_isolated = entry.has_twin() && session.config().id_conflict_policy == ConflictPolicy::Isolate;
        if is_isolated || !session.sees(entry) {
            return None;
        }
        let mut listed = Vec::new();
        for (name, operation) in offered_tools(session, entry) {
            if entry.listing.only.is_none_or(|only| only.contains(&operation.name.as_str())) {
                listed.push((name, operation));
            }
            if listed.len() > most_tools {
                return None;
            }
        }
        if listed.is_empty() {
            return None;
        }
        let tools = listed.iter().map(|(name, operation)| schema::device_tool(session, entry, hello, name, operation));
        Some(Self { id: entry.id().clone(), serial: entry.serial, tools: tools.collect() })
    }
}

/// Returns the name and the operation of each of a device's tools that this owner may be told of.
pub(super) fn offered_tools<'a>(
    session: &'a Session,
    entry: &'a Entry,
) -> impl Iterator<Item = (&'a str, &'a Operation)> {
    entry.tools().filter(|(_, operation)| is_offered(session, entry, &operation.name))
}

pub(super) fn is_offered(session: &Session, entry: &Entry, action: &str) -> bool {
    if action == common::DESCRIBE && !session.config().device_tools {
        return false;
    }
    let Some(hello) = &entry.hello else { return false };
    // A stream's address is hidden, so only `bmahs_stream` can do anything with one.
    !hello.is_stream_method(action) && session.policy.offers(hello, action)
}

fn is_pinned(settings: &LiveConfig, id: &str) -> bool {
    settings.devices.get(id).is_some_and(|table| table.pinned)
}

fn tool_count<'a>(devices: impl IntoIterator<Item = &'a ListedDevice>) -> usize {
    devices.into_iter().map(|device| device.tools.len()).sum()
}
