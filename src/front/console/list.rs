//! Which devices get a card, and in what order.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bmahs_gateway::{
    registry::{Entry, Registry},
    session::Session,
    text::fold,
};
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;

use super::{
    agents::DeviceUsers,
    cards::{Need, card, missing_card, need},
};
use crate::{ble_ids::ADAPTER, notify, tools::DeviceFilter};

pub(super) const PAGE_SIZE: usize = 60;
const MAX_TYPES: usize = 100;
const MAX_TYPE_NAME: usize = 80;
/// A number in a name is compared as if it had this many digits.
const SORTED_DIGITS: usize = 12;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListRequest {
    query: String,
    #[serde(rename = "type")]
    kind: String,
    offset: usize,
    /// These devices are on the page now. They keep their places, so that no card moves under a finger.
    pub shown: Vec<String>,
}

/// Returns one page of cards, and the card of the device whose details are `open`.
pub(super) fn devices(session: &Session, request: &ListRequest, open: Option<&str>) -> Fields {
    let users = DeviceUsers::of(&session.gateway);
    let registry = session.registry();
    let find = |id: &str| registry.get(id).filter(|entry| entry.is_visible() && session.sees(entry));
    let missing = missing_devices(session, &registry);
    let card_of = |id: &str| match find(id) {
        Some(entry) => Some(card(session, entry, &users)),
        None => missing.contains(id).then(|| missing_card(session, id)),
    };

    let mut matching = DeviceFilter::new(&request.kind, &request.query).apply(session, &registry);
    matching.retain(|entry| has_card(entry.id()));
    let matching_missing: Vec<_> = missing.iter().filter(|id| matches_missing(session, id, request)).collect();
    let total = matching_missing.len() + matching.len();

    // The cards that are shown come first, and the next matches fill what is left of the page.
    let shown = &request.shown[..request.shown.len().min(PAGE_SIZE)];
    let mut page: Vec<_> = shown.iter().map(String::as_str).collect();
    let shown_ids: HashSet<_> = page.iter().copied().collect();
    if shown_ids.len() < PAGE_SIZE {
        sort_for_display(session, &mut matching, &fold(&request.query));
        let ids = matching_missing.iter().map(|id| id.as_str()).chain(matching.iter().map(|entry| &**entry.id()));
        let others = ids.skip(request.offset).filter(|id| !shown_ids.contains(id));
        page.extend(others.take(PAGE_SIZE - shown_ids.len()));
    }

    let mut type_counts = BTreeMap::<_, usize>::new();
    for entry in session.visible(&registry) {
        if has_card(entry.id()) {
            *type_counts.entry(&entry.identity().kind).or_default() += 1;
        }
    }
    let known = missing.len() + type_counts.values().sum::<usize>();
    let types: Vec<_> =
        type_counts.into_iter().filter(|(kind, _)| kind.len() <= MAX_TYPE_NAME).take(MAX_TYPES).collect();
    fields! {
        "devices": page.into_iter().filter_map(card_of).collect::<Vec<_>>(),
        "open": open.and_then(card_of),
        "total": total,
        "known": known,
        "page": PAGE_SIZE,
        "types": types,
        "has_bluetooth": find(ADAPTER).is_some(),
    }
}

/// Returns false for the gateway's own devices. The page shows the Bluetooth adapter as its list of what is nearby, and
/// the notifier as messages in the feed.
fn has_card(id: &str) -> bool {
    id != ADAPTER && id != notify::ID
}

/// Returns the devices that have been given a name or a room, and are not here. Somebody expects those to be.
fn missing_devices(session: &Session, registry: &Registry) -> BTreeSet<String> {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let mut ids = devices.ids();
    ids.retain(|id| {
        let is_labelled = devices.name(id).is_some() || devices.room(id).is_some();
        is_labelled && registry.get(id).is_none() && has_card(id) && !session.policy.is_hidden(id)
    });
    ids
}

/// Returns true if a missing device fits the search. Its type is not known.
fn matches_missing(session: &Session, id: &str, request: &ListRequest) -> bool {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let text = fold(&[id, devices.name(id).unwrap_or_default(), devices.room(id).unwrap_or_default()].join(" "));
    request.kind.is_empty() && request.query.split_whitespace().all(|word| text.contains(&fold(word)))
}

/// Puts first a device whose name is the whole `query`, then alarms, and then the others that need something.
/// The rest go by room.
fn sort_for_display(session: &Session, entries: &mut [&Entry], query: &str) {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    entries.sort_by_cached_key(|&entry| {
        let name = fold(devices.shown_name(entry.identity()));
        let is_sought = !query.is_empty() && (name == query || fold(entry.id()) == query);
        // Anyone can make up a device that never gives a hello, so those must not push the others off the page.
        let is_identified = entry.hello.is_some();
        let need = need(session, entry).filter(|_| is_identified);
        let room = devices.room(entry.id()).map(|room| natural_key(&fold(room)));
        let is_pinned = devices.get(entry.id()).is_some_and(|table| table.pinned);
        let group = (!is_sought, !matches!(need, Some(Need::Alarm)), need.is_none(), room.is_none(), room);
        (group, !is_identified, !is_pinned, entry.listing.rank, natural_key(&name))
    });
}

/// Returns a text that sorts as `name` should, with "lamp 2" before "lamp 10".
fn natural_key(name: &str) -> String {
    let mut key = String::new();
    let mut rest = name;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        key.push_str(&rest[..start]);
        rest = &rest[start..];
        let end = rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len());
        key.push_str(&format!("{:0>SORTED_DIGITS$}", &rest[..end]));
        rest = &rest[end..];
    }
    key + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_sort_by_their_value() {
        let mut names = ["lamp 198", "lamp 20", "lämp", "lamp 2b", "lamp 2", "lamp"];
        names.sort_by_key(|name| natural_key(name));
        assert_eq!(names, ["lamp", "lamp 2", "lamp 2b", "lamp 20", "lamp 198", "lämp"]);
    }
}
