//! Choosing devices by type, room and words.

use std::{collections::BTreeSet, ops::Range};

use bmahs_gateway::{
    config::LiveConfig,
    registry::{Entry, Registry, TypeFilter},
    session::Session,
};
use bmahs_protocol::fold;

use super::list::is_offered;

const MAX_WORDS: usize = 32;
const MAX_NAMED_ROOMS: usize = 50;

#[derive(Default)]
pub struct DeviceFilter {
    types: TypeFilter,
    room: Option<String>,
    /// Each of these must be in the device's id, name, aliases, room, type, summary, model or actions.
    words: Vec<String>,
}

impl DeviceFilter {
    /// Makes a filter of a list of `types` with commas, in which `*` and `bmahs` mean all, and the words of `query`.
    pub fn new(types: &str, query: &str) -> Self {
        let words = query.split_whitespace().take(MAX_WORDS).map(str::to_lowercase).collect();
        Self { types: TypeFilter::new(types), room: None, words }
    }

    /// Limits the filter to one room. An empty `room` means any.
    pub fn in_room(mut self, room: &str) -> Self {
        let room = fold(room);
        self.room = if room.is_empty() { None } else { Some(room) };
        self
    }

    /// Returns the matching devices by id. Those that never gave a hello come last, since anyone can make them up.
    pub fn apply<'a>(&self, session: &Session, registry: &'a Registry) -> Vec<&'a Entry> {
        let (entries, _) = self.page(session, registry, 0, usize::MAX);
        entries
    }

    /// Returns up to `limit` of the matching devices from `offset` on, and the number of all that match.
    pub(super) fn page<'a>(
        &self,
        session: &Session,
        registry: &'a Registry,
        offset: usize,
        limit: usize,
    ) -> (Vec<&'a Entry>, usize) {
        let settings = session.policy.settings();
        let mut matching = Vec::new();
        for entry in session.visible(registry) {
            if self.admits(session, &settings, entry) {
                let sort_key = (entry.hello.is_none(), &**entry.id());
                matching.push((sort_key, entry));
            }
        }
        let total = matching.len();
        let page = offset.min(total)..offset.saturating_add(limit).min(total);
        sort_range(&mut matching, page.clone());
        (matching[page].iter().map(|(_, entry)| *entry).collect(), total)
    }

    /// Returns a sentence on which rooms there are, if the filter asks for one that no device is in.
    pub(super) fn note_on_rooms(&self, session: &Session, registry: &Registry) -> Option<String> {
        let wanted = self.room.as_ref()?;
        let settings = session.policy.settings();
        let tables = session.visible(registry).filter_map(|entry| settings.devices.get(entry.id()));
        let rooms: BTreeSet<_> = tables.filter_map(|table| table.room.as_deref()).collect();
        if rooms.is_empty() {
            return Some("The operator has set no rooms, so look for the word with `query` instead.".to_owned());
        }
        if rooms.iter().any(|room| fold(room) == *wanted) {
            return None;
        }
        let named: Vec<_> = rooms.into_iter().take(MAX_NAMED_ROOMS).collect();
        Some(format!("The rooms are: {}.", named.join(", ")))
    }

    fn admits(&self, session: &Session, settings: &LiveConfig, entry: &Entry) -> bool {
        let identity = entry.identity();
        let table = settings.devices.get(entry.id());
        let room = table.and_then(|table| table.room.as_deref());
        if !self.types.admits(&identity.kind) {
            return false;
        }
        if self.room.is_some() && self.room != room.map(fold) {
            return false;
        }
        if self.words.is_empty() {
            return true;
        }
        let mut texts = vec![&*identity.id, &identity.name, &identity.kind, &identity.summary, &identity.model];
        texts.extend(room);
        if let Some(table) = table {
            texts.extend(table.alias.iter().map(String::as_str));
        }
        let text = texts.join("\n").to_lowercase();
        self.words.iter().all(|word| text.contains(word) || has_action_with(session, entry, word))
    }
}

/// Returns true if the device offers this owner an action whose name holds `word`.
fn has_action_with(session: &Session, entry: &Entry, word: &str) -> bool {
    let mut actions = entry.tools().map(|(_, operation)| &operation.name);
    // Policy costs more than the comparison, so it is asked last.
    actions.any(|action| action.to_lowercase().contains(word) && is_offered(session, entry, action))
}

/// Puts into `range` the items that a full sort would put there, in order. It costs less, since it sorts no others.
fn sort_range<K: Ord + Copy, T>(items: &mut [(K, T)], range: Range<usize>) {
    if range.is_empty() {
        return;
    }
    if range.end < items.len() {
        items.select_nth_unstable_by_key(range.end, |(key, _)| *key);
    }
    items[..range.end].select_nth_unstable_by_key(range.start, |(key, _)| *key);
    items[range].sort_unstable_by_key(|(key, _)| *key);
}
