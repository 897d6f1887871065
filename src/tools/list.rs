//! Choosing the device tools that are listed, within the budget.

use std::{collections::HashSet, sync::Arc};

use bmahs_gateway::{
    config::{ConflictPolicy, LiveConfig},
    registry::{Entry, Registry},
    session::Session,
};
use bmahs_protocol::{DeviceId, Operation, common};
use bmahs_source::Priority;

use super::{Tool, description::ToolWriter};
use crate::{ble_ids::ADAPTER, config::ToolConfig};

/// A list is short while it has used less than the budget divided by this.
const SHORT_LIST_DIVISOR: usize = 4;

/// The device tools that one owner is shown.
#[derive(Default)]
pub(super) struct ToolList {
    /// These are sorted by their place, and then by id. The order of arrival is chance, and clients cache prompts by
    /// the order of tools.
    groups: Vec<ToolGroup>,
    /// Unlisted devices up to this serial did not fit, and need no second look until there is more room.
    considered_up_to: u64,
    version: u64,
    /// The list was worked out by these settings.
    settings: Option<Arc<LiveConfig>>,
}

/// A group is all the controls of one device, or all its reads. It is listed whole, or not at all.
struct ToolGroup {
    id: DeviceId,
    /// The device's entry had this serial when the tools were made.
    serial: u64,
    place: Place,
    tools: Arc<[Tool]>,
}

/// Groups get room in the order of their places. The fields are compared from the top.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    section: Section,
    kind: GroupKind,
    priority: Priority,
    rank: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Section {
    Pinned,
    Draft,
    Rest,
}

/// Controls come first, since `bmahs_devices` shows most of what a read would.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GroupKind {
    Controls,
    Reads,
}

/// A group that may get room.
struct Candidate<'a> {
    entry: &'a Entry,
    place: Place,
    /// This is set if the group is in the list now.
    listed: Option<&'a ToolGroup>,
}

/// One working out of the list.
struct Selection<'a> {
    session: &'a Session,
    config: &'a ToolConfig,
    settings: &'a LiveConfig,
    registry: &'a Registry,
    earlier: &'a [ToolGroup],
    /// If this is true, the earlier tools may be out of date although their devices have not changed.
    is_reloaded: bool,
}

impl ToolList {
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.groups.iter().flat_map(|group| group.tools.iter())
    }

    /// Brings the list up to date, and returns a number that differs whenever the list does.
    pub fn update(&mut self, session: &Session, config: &ToolConfig) -> u64 {
        let registry = session.registry();
        let settings = session.policy.settings();
        let is_reloaded = self.settings.as_ref().is_none_or(|earlier| !Arc::ptr_eq(earlier, &settings));
        if !is_reloaded && !self.is_behind(&registry) {
            return self.version;
        }
        let selection =
            Selection { session, config, settings: &settings, registry: &registry, earlier: &self.groups, is_reloaded };
        let mut groups = selection.run(if is_reloaded { 0 } else { self.considered_up_to });
        if !is_reloaded && has_given_up_room(&self.groups, &groups) {
            groups = selection.run(0);
        }

        if !groups.iter().map(|group| &group.tools).eq(self.groups.iter().map(|group| &group.tools)) {
            self.version += 1;
        }
        if let Some(newest) = registry.described_after(self.considered_up_to).last() {
            self.considered_up_to = newest.serial;
        }
        self.groups = groups;
        self.settings = Some(settings);
        self.version
    }

    /// Returns true if a listed device has changed or gone, or another has yet to be considered.
    fn is_behind(&self, registry: &Registry) -> bool {
        let has_changed = |group: &ToolGroup| registry.get(&group.id).is_none_or(|entry| entry.serial != group.serial);
        self.groups.iter().any(has_changed) || registry.described_after(self.considered_up_to).next().is_some()
    }
}

impl<'a> Selection<'a> {
    /// Shares the budget among the devices that are listed and those that have a serial above `after`.
    fn run(&self, after: u64) -> Vec<ToolGroup> {
        let mut candidates = self.candidates(after);
        candidates.sort_unstable_by_key(Candidate::claim);

        let budget = self.config.max_tools as usize;
        let mut room = budget;
        let mut groups = Vec::new();
        let mut left_out = HashSet::new();
        for candidate in candidates {
            if room == 0 {
                break;
            }
            // A device's reads are not listed without its controls, whose descriptions they build on.
            let id = candidate.entry.id();
            if left_out.contains(id) {
                continue;
            }
            let is_short = budget - room < budget / SHORT_LIST_DIVISOR;
            if !is_short && self.adds_only_status(&candidate) {
                continue;
            }
            let count = self.operations(&candidate, candidate.place.kind).take(room + 1).count();
            if count > room {
                left_out.insert(id);
            } else if count > 0 {
                room -= count;
                groups.push(self.group(&candidate));
            }
        }
        groups.sort_by(|left, right| (left.place, &left.id).cmp(&(right.place, &right.id)));
        groups
    }

    fn candidates(&self, after: u64) -> Vec<Candidate<'a>> {
        let listed_ids: HashSet<&DeviceId> = self.earlier.iter().map(|group| &group.id).collect();
        let listed = listed_ids.iter().filter_map(|id| self.registry.get(id));
        let unlisted = self.registry.described_after(after).filter(|entry| !listed_ids.contains(entry.id()));

        let mut candidates = Vec::new();
        for entry in listed.chain(unlisted) {
            let is_listed = listed_ids.contains(entry.id());
            for kind in [GroupKind::Controls, GroupKind::Reads] {
                let is_same = |group: &&ToolGroup| group.id == *entry.id() && group.place.kind == kind;
                let listed = if is_listed { self.earlier.iter().find(is_same) } else { None };
                candidates.push(Candidate { entry, place: self.place(entry, kind), listed });
            }
        }
        candidates
    }

    fn place(&self, entry: &Entry, kind: GroupKind) -> Place {
        let is_pinned = self.settings.devices.get(entry.id()).is_some_and(|table| table.pinned)
            || (self.config.workbench_tools && **entry.id() == *ADAPTER);
        let mut priority = entry.listing.priority;
        if is_pinned || self.settings.devices.has_settings(entry.id()) {
            priority = priority.min(Priority::Chosen);
        }
        let section = match priority {
            _ if is_pinned => Section::Pinned,
            Priority::Draft => Section::Draft,
            Priority::Chosen | Priority::Found => Section::Rest,
        };
        Place { section, kind, priority, rank: entry.listing.rank }
    }

    /// Returns the tool name and the operation of each of a device's controls or reads that is worth listing.
    fn operations(&self, candidate: &Candidate<'a>, kind: GroupKind) -> impl Iterator<Item = (&'a str, &'a Operation)> {
        let session = self.session;
        let entry = candidate.entry;
        let is_pinned = candidate.place.section == Section::Pinned;
        let is_isolated = entry.has_twin() && session.config().id_conflict_policy == ConflictPolicy::Isolate;
        let is_shown = !is_isolated && session.sees(entry);
        offered_tools(session, entry).filter(move |(_, operation)| {
            let is_read = session.policy.is_read_only(entry.id(), operation);
            is_shown
                && is_read == (kind == GroupKind::Reads)
                && !is_screen_stream_method(&operation.name)
                && entry.listing.lists(&operation.name, is_pinned)
        })
    }

    /// Returns true if a group would add only `status` to a device's controls. That is worth its bytes only in a short
    /// list, since `bmahs_devices` shows the same.
    fn adds_only_status(&self, candidate: &Candidate<'a>) -> bool {
        candidate.place.kind == GroupKind::Reads
            && candidate.place.section == Section::Rest
            && self.operations(candidate, GroupKind::Reads).all(|(_, operation)| operation.name == "status")
            && self.operations(candidate, GroupKind::Controls).next().is_some()
    }

    fn group(&self, candidate: &Candidate<'a>) -> ToolGroup {
        let Candidate { entry, place, listed } = *candidate;
        let tools = match listed {
            Some(group) if !self.is_reloaded && group.serial == entry.serial => group.tools.clone(),
            _ => self.write_tools(candidate),
        };
        ToolGroup { id: entry.id().clone(), serial: entry.serial, place, tools }
    }

    fn write_tools(&self, candidate: &Candidate<'a>) -> Arc<[Tool]> {
        let Some(mut writer) = ToolWriter::new(self.session, candidate.entry) else { return Arc::default() };
        let mut write = |kind| {
            let operations = self.operations(candidate, kind);
            operations.map(|(name, operation)| writer.write(name, operation)).collect()
        };
        // The controls are written in any case, so that the reads do not repeat what those have said.
        let controls = write(GroupKind::Controls);
        match candidate.place.kind {
            GroupKind::Controls => controls,
            GroupKind::Reads => write(GroupKind::Reads),
        }
    }
}

impl<'a> Candidate<'a> {
    /// Returns the key by which candidates get room.
    ///
    /// Anyone can make up a device, so of those that nobody chose, a newcomer never takes the room of its like.
    fn claim(&self) -> impl Ord + use<'a> {
        let Place { section, kind, priority, rank } = self.place;
        let is_newcomer = priority == Priority::Found && self.listed.is_none();
        (section, kind, priority, is_newcomer, rank, self.entry.id())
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

/// The address of a screen's stream is hidden too, and `bmahs_screenshot` starts and stops it.
fn is_screen_stream_method(action: &str) -> bool {
    matches!(action, common::UI_START | common::UI_STOP)
}

/// Returns true if a group has gone, shrunk or fallen back, so that one which did not fit before may fit now.
fn has_given_up_room(before: &[ToolGroup], after: &[ToolGroup]) -> bool {
    let is_kept = |old: &ToolGroup| {
        after.iter().any(|new| new.id == old.id && new.place == old.place && new.tools.len() >= old.tools.len())
    };
    !before.iter().all(is_kept)
}
