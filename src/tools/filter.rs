//! Choosing devices by type, room, reading and words.

use std::ops::Range;

use bmahs_gateway::{
    config::LiveConfig,
    look,
    registry::{Entry, Registry, TypeFilter},
    session::Session,
    values::read_operation,
};
use bmahs_protocol::{Event, Operation, fold};
use bmahs_source::Priority;

use super::{
    list::is_offered,
    values::{has_low_battery, is_reading_meant},
};

const MAX_WORDS: usize = 32;

#[derive(Default)]
pub struct DeviceFilter {
    types: TypeFilter,
    room: Option<String>,
    /// This is in lower case, and must be in the name of one of the device's values.
    reading: Option<String>,
    /// Each of these must be in the device's id, names, room, note, type, summary, model, actions or readings.
    words: Vec<String>,
}

/// Returns zero for a device of the network, and for one that someone has chosen or labelled.
fn stranger_rank(settings: &LiveConfig, entry: &Entry) -> u8 {
    let is_found = entry.listing.rank > 0 && entry.listing.priority == Priority::Found;
    if is_found && settings.devices.stored(entry.id()).is_none() { entry.listing.rank } else { 0 }
}

impl DeviceFilter {
    /// Makes a filter of a list of `types` with commas, in which `*` and `bmahs` mean all, and the words of `query`.
    pub fn new(types: &str, query: &str) -> Self {
        let words = query.split_whitespace().take(MAX_WORDS).map(search_stem).collect();
        Self { types: TypeFilter::new(types), room: None, reading: None, words }
    }

    /// Limits the filter to one room. An empty `room` means any.
    pub fn in_room(mut self, room: &str) -> Self {
        let room = fold(room);
        self.room = if room.is_empty() { None } else { Some(room) };
        self
    }

    /// Limits the filter to devices that have this reading. An empty `reading` means any.
    pub(super) fn with_reading(mut self, reading: &str) -> Self {
        let reading = reading.trim().to_lowercase().replace(' ', "_");
        self.reading = if reading.is_empty() { None } else { Some(reading) };
        self
    }

    pub(super) fn asks_for_reading(&self) -> bool {
        self.reading.is_some() || self.words.iter().any(|word| word == "battery")
    }

    pub(super) fn has_several_words(&self) -> bool {
        self.words.len() > 1
    }

    /// Returns the devices that pass all of the filter but its reading, and that might have that without our knowing.
    pub(super) fn unread<'a>(&self, session: &Session, registry: &'a Registry) -> Vec<&'a Entry> {
        let settings = session.policy.settings();
        let store = &session.gateway.directory.values;
        // A search for "low battery" cannot match a device whose battery is unknown.
        let words = self.words.iter().filter(|word| !matches!(word.as_str(), "low" | "battery")).cloned().collect();
        let rest = Self { types: self.types.clone(), room: self.room.clone(), reading: None, words };
        let mut unread = Vec::new();
        for entry in registry.visible() {
            let read = entry.hello.as_deref().and_then(read_operation);
            if read.is_some_and(|read| !declares_values(read))
                && !store.with(entry.id(), |values| values.is_complete())
                && rest.admits(session, &settings, entry)
                && look::permitted_read(session, entry).is_some()
            {
                unread.push(entry);
            }
        }
        unread
    }

    /// Returns the matching devices by id. Those that may be a neighbour's come later, and those that never gave a hello
    /// last, since anyone can make them up.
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
        for entry in registry.visible() {
            // Whoever may see a device's reading may also know of the device.
            let is_shown = match &self.reading {
                Some(reading) => has_reading(session, entry, reading),
                None => session.sees(entry),
            };
            if is_shown && self.admits(session, &settings, entry) {
                let sort_key = (entry.hello.is_none(), stranger_rank(&settings, entry), &**entry.id());
                matching.push((sort_key, entry));
            }
        }
        let total = matching.len();
        let page = offset.min(total)..offset.saturating_add(limit).min(total);
        sort_range(&mut matching, page.clone());
        (matching[page].iter().map(|(_, entry)| *entry).collect(), total)
    }

    /// Applies all of the filter but its reading.
    fn admits(&self, session: &Session, settings: &LiveConfig, entry: &Entry) -> bool {
        let identity = entry.identity();
        let devices = &settings.devices;
        let id = entry.id();
        if !self.types.admits(&identity.kind) {
            return false;
        }
        if self.room.is_some() && self.room != devices.room(id).map(fold) {
            return false;
        }
        if self.words.is_empty() {
            return true;
        }
        let mut texts = vec![&**id, &identity.name, &identity.kind, &identity.summary, &identity.model];
        texts.extend([devices.name(id), devices.room(id), devices.note(id)].into_iter().flatten());
        if let Some(table) = devices.get(id) {
            texts.extend(table.alias.iter().map(String::as_str));
        }
        let text = texts.join("\n").to_lowercase();
        self.words.iter().all(|word| {
            text.contains(word) || has_action_with(session, entry, word) || has_value_for(session, entry, word)
        })
    }
}

/// Returns a word in lower case and without the ending of a plural. Words match as parts of others, so both forms do.
fn search_stem(word: &str) -> String {
    let word = word.to_lowercase();
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| word.ends_with(ending));
    let ending = if word == "batteries" {
        // The singular has a meaning of its own in a search.
        return "battery".to_owned();
    } else if word.len() <= 3 || ends_in(&["ss", "us", "is"]) {
        ""
    } else if word.len() > 6 && ends_in(&["ies"]) {
        "ies"
    } else if ends_in(&["ches", "shes", "sses", "xes"]) {
        "es"
    } else {
        "s"
    };
    word.strip_suffix(ending).unwrap_or(&word).to_owned()
}

/// Returns true if the owner may see a value of the device that `wanted` means, or the device declares one.
fn has_reading(session: &Session, entry: &Entry, wanted: &str) -> bool {
    let store = &session.gateway.directory.values;
    let is_known =
        store.with(entry.id(), |values| values.all().iter().any(|value| is_reading_meant(value.name(), wanted)));
    let is_declared = || {
        let read = entry.hello.as_deref().and_then(read_operation);
        read.is_some_and(|read| {
            declares_values(read) && read.returns.iter().any(|field| is_reading_meant(&field.name, wanted))
        })
    };
    (is_known || is_declared()) && look::may_see_values(session, entry)
}

/// Returns true if a read names its values in its declaration, and does not only wrap them in `readings`.
fn declares_values(read: &Operation) -> bool {
    !read.returns.is_empty() && read.returns.iter().all(|field| field.name != Event::READINGS)
}

/// Returns true if a word of a query fits one of the device's values.
fn has_value_for(session: &Session, entry: &Entry, word: &str) -> bool {
    // A search for "low battery" is not for every device that has a `battery_low`.
    if word == "low" {
        return session.gateway.directory.values.with(entry.id(), has_low_battery)
            && look::may_see_values(session, entry);
    }
    has_reading(session, entry, word)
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
