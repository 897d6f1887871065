//! The tools `bmahs_devices` and `bmahs_refresh`, which list devices a page at a time.

use std::{collections::BTreeSet, time::Duration};

use bmahs_gateway::{
    look::{self, Look},
    registry::{Entry, Registry},
    rules::Rules,
    session::{CallReport, Session},
    text::{cut, json_len},
};
use bmahs_protocol::{Arg, Call, DeviceId, Failure, Fields, Operation, fields, fold};
use bmahs_source::clock::Time;
use tokio::time::Instant;

use super::{
    DeviceFilter,
    detail::{describe_entry, hide_secrets_and_shorten},
    glance::glance,
};

const DEFAULT_LIMIT: usize = 50;
/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 56_000;
/// Older values are read anew, unless the caller says otherwise. Someone may have used a switch on the wall.
pub(crate) const DEFAULT_MAX_AGE: Duration = Duration::from_secs(5);
/// One list has this many devices read at most. No page has room for many more.
const MAX_READS: usize = 256;
/// A list names this many rooms, types or readings at most.
const MAX_NAMES: usize = 50;

/// Turns a device into its item in a page.
type ShowEntry = fn(&Session, &Entry) -> Fields;

/// Which part of which devices a caller wants.
struct PageRequest {
    filter: DeviceFilter,
    offset: usize,
    limit: usize,
}

pub(super) fn list_operation() -> Operation {
    let about = "Shows the house: each device with its current values, actions and problems, such as a low battery.";
    Operation::new("bmahs_devices", about)
        .arg(Arg::string("type", "").optional())
        .arg(Arg::string("room", "").optional())
        .arg(Arg::string("query", "Words to find. An exact id also wakes a Bluetooth device.").optional())
        .arg(Arg::string("reading", "Only devices that have it.").optional())
        .arg(Arg::number("max_age", "Seconds. Older values are read anew.").min(0).optional())
        .arg(Arg::bool("detail", "").optional())
        .arg(Arg::int("limit", "").range(1..=1000).defaults_to(DEFAULT_LIMIT))
        .arg(offset_arg())
        .read_only()
}

pub(super) fn refresh_operation() -> Operation {
    Operation::new("bmahs_refresh", "Searches again for devices. Use it when one is missing.").read_only()
}

pub(super) fn offset_arg() -> Arg {
    Arg::int("offset", "").min(0).optional()
}

pub(super) async fn list(session: &Session, call: &Call) -> Result<CallReport, Failure> {
    let text = |name| call.optional::<String>(name).map(Option::unwrap_or_default);
    let query = text("query")?;
    let request = PageRequest {
        filter: DeviceFilter::new(&text("type")?, &query).in_room(&text("room")?).with_reading(&text("reading")?),
        offset: call.optional("offset")?.unwrap_or(0),
        limit: call.optional("limit")?.unwrap_or(DEFAULT_LIMIT),
    };
    let max_age =
        call.optional("max_age")?.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    let is_detailed = call.optional("detail")?.unwrap_or(false);
    session.settled().await;
    // A control may change other devices than its own, as a tap on a panel does.
    let default_max_age = DEFAULT_MAX_AGE.min(session.last_control().elapsed());
    let page = match max_age {
        // A program that follows the list of devices does not ask for their values by that.
        None if is_detailed => detailed_page(session, &request),
        _ => look_at_page(session, &request, &query, max_age.unwrap_or(default_max_age), is_detailed).await,
    };
    Ok(CallReport::new("devices", Ok(page)))
}

pub(super) async fn refresh(session: &Session) -> CallReport {
    let began = Instant::now();
    session.refresh().await;
    let mut result = {
        let registry = session.registry();
        let refreshed = session.visible(&registry).filter(|entry| entry.is_current() && entry.last_seen >= began);
        let failed = session.visible(&registry).filter(|entry| entry.fault.is_some());
        fields! { "refreshed": refreshed.count(), "refresh_failures": failed.count() }
    };
    result.extend(first_page(session, describe_entry));
    CallReport::new("refresh", Ok(result))
}

/// Has the stale ones read among the first devices that pass `filter`.
pub(crate) async fn look_at_all(session: &Session, filter: &DeviceFilter) {
    let first = ids_of(&filter.page(session, &session.registry(), 0, MAX_READS).0);
    Look::new(session, DEFAULT_MAX_AGE).refresh(&first).await;
}

/// Returns the first page of all the devices that the owner may know of.
pub(super) fn first_page(session: &Session, show: ShowEntry) -> Fields {
    let request = PageRequest { filter: DeviceFilter::default(), offset: 0, limit: DEFAULT_LIMIT };
    let registry = session.registry();
    let (entries, total) = request.select(session, &registry);
    with_omitted(page(session, &registry, &request, &entries, total, show))
}

/// Returns just enough of a device to choose it by.
pub(super) fn name_entry(session: &Session, entry: &Entry) -> Fields {
    let identity = entry.identity();
    let settings = session.policy.settings();
    let mut fields =
        fields! { "id": identity.id, "name": settings.devices.shown_name(identity), "type": identity.kind };
    hide_secrets_and_shorten(entry, &mut fields);
    fields
}

impl PageRequest {
    /// Returns the devices of the page, and the number of all that match.
    fn select<'a>(&self, session: &Session, registry: &'a Registry) -> (Vec<&'a Entry>, usize) {
        self.filter.page(session, registry, self.offset, self.limit)
    }
}

fn detailed_page(session: &Session, request: &PageRequest) -> Fields {
    let registry = session.registry();
    let (entries, total) = request.select(session, &registry);
    with_omitted(page(session, &registry, request, &entries, total, describe_entry))
}

/// Has the stale devices of a page read, and returns the page.
async fn look_at_page(
    session: &Session,
    request: &PageRequest,
    query: &str,
    max_age: Duration,
    is_detailed: bool,
) -> Fields {
    let mut look = Look::new(session, max_age);
    let (mut ids, mut total) = select_ids(session, request);
    if let Some(id) = only_named(session, &ids, query) {
        look = look.naming(id);
    }
    let mut wanted = ids[..ids.len().min(MAX_READS)].to_vec();
    let mut unread = Vec::new();
    if request.filter.asks_for_reading() {
        unread = ids_of(&request.filter.unread(session, &session.registry()));
    }
    // Only a read shows whether these have the reading. In a house they are few, and all are read.
    let reads_unread = (1..=DEFAULT_LIMIT).contains(&unread.len());
    if reads_unread {
        wanted.extend(unread.iter().cloned());
    }
    look.refresh(&wanted).await;
    if reads_unread {
        (ids, total) = select_ids(session, request);
        unread = ids_of(&request.filter.unread(session, &session.registry()));
    }

    let problems = match Rules::of(&session.gateway) {
        Ok(rules) => rules.problems(session).await,
        Err(_) => Vec::new(),
    };
    let registry = session.registry();
    // A device may have left, or been hidden, while the others were read.
    let entries: Vec<_> = ids.iter().filter_map(|id| registry.get(id)).filter(|entry| session.sees(entry)).collect();
    let total = total - (ids.len() - entries.len());
    let mut result = fields! { "now": Time::now().to_local_string() };
    let rooms = rooms(session, &registry);
    if !rooms.is_empty() {
        result.insert("rooms".into(), rooms.into());
    }
    if !problems.is_empty() {
        result.extend(fields! { "problems": problems, "to_clear": "Tell the user, then list with bmahs_rules." });
    }
    if !unread.is_empty() {
        let ids = &unread[..unread.len().min(10)];
        result.extend(fields! { "never_read": ids, "never_read_count": unread.len() });
    }
    result.extend(page(
        session,
        &registry,
        request,
        &entries,
        total,
        if is_detailed { describe_entry } else { glance },
    ));
    if is_detailed { with_omitted(result) } else { result }
}

fn select_ids(session: &Session, request: &PageRequest) -> (Vec<DeviceId>, usize) {
    let registry = session.registry();
    let (entries, total) = request.select(session, &registry);
    (ids_of(&entries), total)
}

fn ids_of(entries: &[&Entry]) -> Vec<DeviceId> {
    entries.iter().map(|entry| entry.id().clone()).collect()
}

/// Returns the device among `ids` whose whole id or name is `query`, if there is exactly one.
fn only_named(session: &Session, ids: &[DeviceId], query: &str) -> Option<DeviceId> {
    let query = fold(query);
    if query.is_empty() {
        return None;
    }
    let settings = session.policy.settings();
    let registry = session.registry();
    let mut named = ids
        .iter()
        .filter_map(|id| registry.get(id))
        .filter(|entry| fold(entry.id()) == query || fold(settings.devices.shown_name(entry.identity())) == query);
    let first = named.next()?;
    if named.next().is_none() { Some(first.id().clone()) } else { None }
}

/// Shows as many of `entries` as fit, and says how to get the rest.
fn page(
    session: &Session,
    registry: &Registry,
    request: &PageRequest,
    entries: &[&Entry],
    total: usize,
    show: ShowEntry,
) -> Fields {
    let mut devices = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        let device = show(session, entry);
        bytes += json_len(&device);
        if bytes > PAGE_BYTES && !devices.is_empty() {
            break;
        }
        devices.push(device);
    }

    let mut page = fields! { "count": devices.len(), "total": total };
    let next_offset = request.offset.saturating_add(devices.len());
    if total == 0 {
        page.insert("note".into(), note_on_no_match(session, &request.filter, registry).into());
    } else if next_offset < total {
        let more = total - next_offset;
        let note = format!("{more} more match. Narrow with `type` or `query`, or pass `offset`: {next_offset}.");
        page.extend(fields! { "next_offset": next_offset, "note": note });
    }
    page.insert("devices".into(), devices.into());
    page
}

/// Adds the number of matching devices that are not on the page, which a page of full records has.
fn with_omitted(mut page: Fields) -> Fields {
    let number = |key| page[key].as_u64().unwrap_or_default();
    let omitted = number("total") - number("count");
    page.insert("omitted".into(), omitted.into());
    page
}

/// Returns a note that says what there is to ask for.
fn note_on_no_match(session: &Session, filter: &DeviceFilter, registry: &Registry) -> String {
    let known = session.visible(registry).count();
    if known == 0 {
        return "No device has been found. The user can learn why by running `bmahs-mcp doctor` on this machine."
            .to_owned();
    }
    let mut note = format!("None of the {known} known devices matches.");
    if filter.has_several_words() {
        note.push_str(" One device must have every word of `query`, and values are not searched. Try without it.");
    }
    match rooms(session, registry) {
        rooms if rooms.is_empty() => note.push_str(" No rooms are set, so look for a place with `query`."),
        rooms => note.push_str(&format!(" The rooms are: {}.", rooms.join(", "))),
    }
    let types: BTreeSet<_> = session.visible(registry).map(|entry| entry.identity().kind.as_str()).collect();
    note.push_str(&format!(" The types are: {}.", first_names(types).join(", ")));
    if filter.asks_for_reading() {
        let readings = reading_names(session, registry);
        if !readings.is_empty() {
            note.push_str(&format!(" The readings are: {}.", readings.join(", ")));
        }
    }
    note
}

fn rooms(session: &Session, registry: &Registry) -> Vec<String> {
    let settings = session.policy.settings();
    let mut rooms = BTreeSet::new();
    for entry in registry.visible() {
        if let Some(room) = settings.devices.room(entry.id())
            && !rooms.contains(room)
            && session.sees(entry)
        {
            rooms.insert(room);
        }
    }
    first_names(rooms)
}

fn reading_names(session: &Session, registry: &Registry) -> Vec<String> {
    let mut names = BTreeSet::new();
    for entry in registry.visible() {
        let values = session.gateway.directory.values.of(entry.id());
        let has_new = values.all().iter().any(|value| !names.contains(value.name()));
        if has_new && names.len() < MAX_NAMES && look::may_see_values(session, entry) {
            names.extend(values.all().iter().map(|value| value.name().to_owned()));
        }
    }
    first_names(names.iter().map(String::as_str))
}

fn first_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    names.into_iter().take(MAX_NAMES).map(|name| cut(name, 80).into_owned()).collect()
}
