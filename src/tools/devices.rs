//! The list of devices, filtered and paged.

use std::collections::BTreeSet;

use bmahs_protocol::{Direction, Endpoint, Fields, Occupancy, fields};
use serde_json::Value;

use super::shelf::{is_offered, offered};
use crate::{
    config::{ConflictPolicy, LiveConfig},
    registry::{Entry, Registry, TypeFilter},
    session::Session,
    text::{cut, fold, json_len},
};

pub(super) const PAGE: usize = 50;
/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 56_000;
const MAX_TOOL_NAMES: usize = 64;
const MAX_ENDPOINTS: usize = 16;
const MAX_ROOMS: usize = 50;

#[derive(Default)]
pub struct Filter {
    types: TypeFilter,
    room: Option<String>,
    /// All of these, in the id, name, aliases, room, type, summary, model or actions.
    words: Vec<String>,
}

impl Filter {
    /// `kinds` is a comma list, in which `*` and `bmahs` mean all.
    pub fn new(kinds: &str, query: &str) -> Self {
        let words = query.split_whitespace().take(32).map(str::to_lowercase).collect();
        Self { types: TypeFilter::new(kinds), room: None, words }
    }

    pub fn in_room(self, room: &str) -> Self {
        Self { room: Some(fold(room)).filter(|room| !room.is_empty()), ..self }
    }

    /// The matching devices by id. Those that never gave a hello come last, since anyone can make them up.
    pub fn apply<'a>(&self, session: &Session, registry: &'a Registry) -> Vec<&'a Entry> {
        self.some(session, registry, 0, usize::MAX).0
    }

    /// Up to `limit` of those from `offset` on, and how many there are.
    fn some<'a>(
        &self,
        session: &Session,
        registry: &'a Registry,
        offset: usize,
        limit: usize,
    ) -> (Vec<&'a Entry>, usize) {
        let settings = session.policy.settings();
        let matching = session.visible(registry).filter(|entry| self.admits(session, &settings, entry));
        let mut matching: Vec<_> = matching.map(|entry| ((entry.hello.is_none(), &**entry.id()), entry)).collect();
        let total = matching.len();
        // Only the page is sorted.
        let (start, end) = (offset.min(total), offset.saturating_add(limit).min(total));
        for (bound, within) in [(end, total), (start, end)].into_iter().filter(|(bound, within)| bound < within) {
            matching[..within].select_nth_unstable_by_key(bound, |(key, _)| *key);
        }
        matching[start..end].sort_unstable_by_key(|(key, _)| *key);
        (matching[start..end].iter().map(|(_, entry)| *entry).collect(), total)
    }

    /// Returns a sentence on which rooms there are, if the filter asks for another. It begins with a space.
    fn note_on_rooms(&self, session: &Session, registry: &Registry) -> String {
        let Some(wanted) = &self.room else { return String::new() };
        let settings = session.policy.settings();
        let tables = session.visible(registry).filter_map(|entry| settings.devices.get(entry.id()));
        let rooms: BTreeSet<_> = tables.filter_map(|table| table.room.as_deref()).collect();
        if rooms.is_empty() {
            " The operator has set no rooms, so look for the word with `query` instead.".to_owned()
        } else if rooms.iter().any(|room| fold(room) == *wanted) {
            String::new()
        } else {
            format!(" The rooms are: {}.", Vec::from_iter(rooms.into_iter().take(MAX_ROOMS)).join(", "))
        }
    }

    fn admits(&self, session: &Session, settings: &LiveConfig, entry: &Entry) -> bool {
        let (identity, table) = (entry.identity(), settings.devices.get(entry.id()));
        let room = table.and_then(|table| table.room.as_deref());
        if !self.types.admits(&identity.kind) || (self.room.is_some() && self.room != room.map(fold)) {
            return false;
        }
        if self.words.is_empty() {
            return true;
        }
        let mut texts = vec![&*identity.id, &identity.name, &identity.kind, &identity.summary, &identity.model];
        texts.extend(room.into_iter().chain(table.into_iter().flat_map(|table| &table.alias).map(String::as_str)));
        let text = texts.join("\n").to_lowercase();
        // Policy costs more than the comparison, so it is asked last.
        let has_action = |word: &str| {
            let mut actions = entry.tools().map(|(_, operation)| &operation.name);
            actions.any(|action| action.to_lowercase().contains(word) && is_offered(session, entry, action))
        };
        self.words.iter().all(|word| text.contains(word) || has_action(word))
    }
}

/// Up to `limit` of the matching devices, from `offset` on, each as `show` gives it.
pub(super) fn page(
    session: &Session,
    filter: &Filter,
    offset: usize,
    limit: usize,
    show: fn(&Session, &Entry) -> Fields,
) -> Fields {
    let registry = session.gateway.registry();
    let (matching, total) = filter.some(session, &registry, offset, limit);
    let mut bytes = 0;
    let fits = |device: &Fields| {
        let is_first = bytes == 0;
        bytes += json_len(device);
        is_first || bytes <= PAGE_BYTES
    };
    let devices: Vec<_> = matching.iter().map(|entry| show(session, entry)).take_while(fits).collect();
    let next = offset.saturating_add(devices.len());
    let note = match (total == 0).then(|| session.visible(&registry).count()) {
        Some(0) => {
            "No device has been found. The user can learn why by running `bmahs-mcp doctor` on this machine.".to_owned()
        }
        Some(known) => {
            format!("None of the {known} known devices matches.{}", filter.note_on_rooms(session, &registry))
        }
        None if next < total => {
            format!("{} more match. Narrow with `type` or `query`, or pass `offset`: {next}.", total - next)
        }
        None => "Each of `tool_names` can be called even if it is not listed, and bmahs_call reaches every action."
            .to_owned(),
    };
    let mut page = fields! { "count": devices.len(), "total": total, "omitted": total - devices.len() };
    page.extend((next < total).then(|| ("next_offset".to_owned(), next.into())));
    page.extend([("note".to_owned(), note.into()), ("devices".to_owned(), devices.into())]);
    page
}

/// Enough to choose by.
pub(super) fn name_entry(_: &Session, entry: &Entry) -> Fields {
    let identity = entry.identity();
    safe(entry, fields! { "id": identity.id, "name": identity.name, "type": identity.kind })
}

/// One device, with the fields of the Python gateway.
pub fn describe_entry(session: &Session, entry: &Entry) -> Fields {
    let (identity, status) = (entry.identity(), &entry.status);
    let fault = entry.fault.clone().or_else(|| Some(entry.trouble()?.advice));
    let mut fields = fields! {
        "id": identity.id,
        "name": identity.name,
        "summary": identity.summary,
        "type": identity.kind,
        "service": identity.service,
        "protocol": Some(&identity.protocol).filter(|label| !label.is_empty()),
        "occupancy": identity.occupancy.name(),
        "state": status.state,
        "online": status.is_online() && fault.is_none(),
        // Some devices never set `busy`.
        "busy": status.busy || (identity.occupancy == Occupancy::Exclusive && status.holder.is_some()),
        "holder": status.holder,
        "until": status.until,
        "occupied_by_gateway": session.holds(&identity.id),
        "model": identity.model,
        "last_seen_age_sec": entry.last_seen.elapsed().as_secs(),
        "source": entry.source(),
        "ops_ready": entry.hello.is_some(),
        "tool_names": offered(session, entry).take(MAX_TOOL_NAMES).map(|(name, _)| name).collect::<Vec<_>>(),
        "hint": entry.hello.as_ref().map_or("", |hello| &hello.constraint),
    };
    fields.extend(fault.map(|fault| ("fault".to_owned(), fault.into())));
    let endpoints: Vec<_> =
        entry.hello.iter().flat_map(|hello| &hello.endpoints).take(MAX_ENDPOINTS).map(label).collect();
    fields.extend((!endpoints.is_empty()).then(|| ("endpoints".to_owned(), endpoints.into())));
    let mut fields = safe(entry, fields);
    if let Some(table) = session.policy.settings().devices.get(entry.id()) {
        fields.extend(table.room.as_deref().map(|room| ("room".to_owned(), room.into())));
        fields.extend((!table.alias.is_empty()).then(|| ("aliases".to_owned(), table.alias.clone().into())));
    }

    let is_conflict = entry.has_twin() && session.gateway.config.id_conflict_policy != ConflictPolicy::Off;
    let claimants = entry.address().into_iter().chain(entry.twins()).filter(|_| is_conflict);
    fields.extend(fields! {
        "control": entry.address().map(ToString::to_string).unwrap_or_default(),
        "id_conflict": is_conflict,
        "conflict_controls": claimants.map(ToString::to_string).collect::<Vec<_>>(),
    });
    fields
}

fn label(Endpoint { id, kind, direction, .. }: &Endpoint) -> String {
    format!("{}: {} {}", cut(id, 80), cut(kind, 20), if *direction == Direction::Output { "source" } else { "sink" })
}

/// Without secrets, and so short that one wordy device cannot fill a page.
fn safe(entry: &Entry, mut fields: Fields) -> Fields {
    entry.secrets().hide(&mut fields);
    for value in fields.values_mut() {
        if let Value::String(text) = value {
            *text = cut(text, 600).into_owned();
        }
    }
    fields
}
