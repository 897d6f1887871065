//! The tools `bmahs_devices` and `bmahs_refresh`, which list devices a page at a time.

use bmahs_gateway::{
    config::ConflictPolicy,
    registry::{Entry, Registry},
    session::{CallReport, Session},
    text::{cut, json_len},
};
use bmahs_protocol::{Arg, Call, Direction, Endpoint, Failure, Fields, Occupancy, Operation, fields};
use serde_json::Value;
use tokio::time::Instant;

use super::{DeviceFilter, list::offered_tools};

const DEFAULT_LIMIT: usize = 50;
/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 56_000;
const MAX_TOOL_NAMES: usize = 64;
const MAX_ENDPOINTS: usize = 16;

/// Turns a device into its item in a page.
type ShowEntry = fn(&Session, &Entry) -> Fields;

pub(super) fn list_operation() -> Operation {
    Operation::new("bmahs_devices", "Lists the devices nearby, with their state, holder and tool names.")
        .arg(Arg::string("type", "Only this type, such as light.").optional())
        .arg(Arg::string("room", "Only this room, as the operator names it.").optional())
        .arg(Arg::string("query", "Words to find in the id, name, summary or actions.").optional())
        .arg(Arg::int("limit", "How many to list.").range(1..=1000).defaults_to(DEFAULT_LIMIT))
        .arg(offset_arg())
        .read_only()
}

pub(super) fn refresh_operation() -> Operation {
    let about = "Searches again and re-reads what each device can do. Use it when a device is missing.";
    Operation::new("bmahs_refresh", about).read_only()
}

pub(super) fn offset_arg() -> Arg {
    Arg::int("offset", "How many to skip.").min(0).optional()
}

pub(super) async fn list(session: &Session, call: &Call) -> Result<CallReport, Failure> {
    let types: String = call.optional("type")?.unwrap_or_default();
    let query: String = call.optional("query")?.unwrap_or_default();
    let room: String = call.optional("room")?.unwrap_or_default();
    let filter = DeviceFilter::new(&types, &query).in_room(&room);
    let offset = call.optional("offset")?.unwrap_or(0);
    let limit = call.optional("limit")?.unwrap_or(DEFAULT_LIMIT);
    session.settled().await;
    Ok(CallReport::new("devices", Ok(page(session, &filter, offset, limit, describe_entry))))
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

/// Returns the first page of all the devices that the owner may know of.
pub(super) fn first_page(session: &Session, show: ShowEntry) -> Fields {
    page(session, &DeviceFilter::default(), 0, DEFAULT_LIMIT, show)
}

/// Returns up to `limit` of the matching devices, from `offset` on.
fn page(session: &Session, filter: &DeviceFilter, offset: usize, limit: usize, show: ShowEntry) -> Fields {
    let registry = session.registry();
    let (entries, total) = filter.page(session, &registry, offset, limit);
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

    let mut page = fields! { "count": devices.len(), "total": total, "omitted": total - devices.len() };
    let next_offset = offset.saturating_add(devices.len());
    let note = if total == 0 {
        note_on_no_match(session, filter, &registry)
    } else if next_offset < total {
        page.insert("next_offset".into(), next_offset.into());
        format!("{} more match. Narrow with `type` or `query`, or pass `offset`: {next_offset}.", total - next_offset)
    } else {
        "Each of `tool_names` can be called even if it is not listed, and bmahs_call reaches every action.".to_owned()
    };
    page.insert("note".into(), note.into());
    page.insert("devices".into(), devices.into());
    page
}

fn note_on_no_match(session: &Session, filter: &DeviceFilter, registry: &Registry) -> String {
    let known = session.visible(registry).count();
    if known == 0 {
        return "No device has been found. The user can learn why by running `bmahs-mcp doctor` on this machine."
            .to_owned();
    }
    let note = format!("None of the {known} known devices matches.");
    match filter.note_on_rooms(session, registry) {
        Some(on_rooms) => format!("{note} {on_rooms}"),
        None => note,
    }
}

/// Returns just enough of a device to choose it by.
pub(super) fn name_entry(_: &Session, entry: &Entry) -> Fields {
    let identity = entry.identity();
    let mut fields = fields! { "id": identity.id, "name": identity.name, "type": identity.kind };
    hide_secrets_and_shorten(entry, &mut fields);
    fields
}

/// Returns one device, with the fields of the Python gateway.
pub fn describe_entry(session: &Session, entry: &Entry) -> Fields {
    let mut fields = reported_fields(session, entry);
    hide_secrets_and_shorten(entry, &mut fields);

    // The rest comes from the operator and the gateway, and is shown whole.
    if let Some(table) = session.policy.settings().devices.get(entry.id()) {
        if let Some(room) = table.room.as_deref() {
            fields.insert("room".into(), room.into());
        }
        if !table.alias.is_empty() {
            fields.insert("aliases".into(), table.alias.clone().into());
        }
    }
    let is_conflict = shows_conflict(session, entry);
    let mut claimants = Vec::new();
    if is_conflict {
        claimants.extend(entry.address().into_iter().chain(entry.twins()).map(ToString::to_string));
    }
    fields.extend(fields! {
        "control": entry.address().map(ToString::to_string).unwrap_or_default(),
        "id_conflict": is_conflict,
        "conflict_controls": claimants,
    });
    fields
}

/// Returns true if a second device claims this one's id, and the operator has not turned that warning off.
pub(super) fn shows_conflict(session: &Session, entry: &Entry) -> bool {
    entry.has_twin() && session.config().id_conflict_policy != ConflictPolicy::Off
}

/// Returns the fields that may hold the device's own words.
fn reported_fields(session: &Session, entry: &Entry) -> Fields {
    let identity = entry.identity();
    let status = &entry.status;
    let fault = match &entry.fault {
        Some(fault) => Some(fault.clone()),
        None => entry.trouble().map(|trouble| trouble.advice),
    };
    let protocol = if identity.protocol.is_empty() { None } else { Some(&identity.protocol) };
    // Some devices never set `busy`.
    let is_busy = status.busy || (identity.occupancy == Occupancy::Exclusive && status.holder.is_some());
    let tool_names: Vec<_> = offered_tools(session, entry).take(MAX_TOOL_NAMES).map(|(name, _)| name).collect();
    let mut fields = fields! {
        "id": identity.id,
        "name": identity.name,
        "summary": identity.summary,
        "type": identity.kind,
        "service": identity.service,
        "protocol": protocol,
        "occupancy": identity.occupancy.name(),
        "state": status.state,
        "online": status.is_online() && fault.is_none(),
        "busy": is_busy,
        "holder": status.holder,
        "until": status.until,
        "occupied_by_gateway": session.holds(&identity.id),
        "model": identity.model,
        "last_seen_age_sec": entry.last_seen.elapsed().as_secs(),
        "source": entry.source(),
        "ops_ready": entry.hello.is_some(),
        "tool_names": tool_names,
        "hint": entry.hello.as_ref().map_or("", |hello| &hello.constraint),
    };
    if let Some(fault) = fault {
        fields.insert("fault".into(), fault.into());
    }
    if let Some(hello) = &entry.hello
        && !hello.endpoints.is_empty()
    {
        fields.insert("endpoints".into(), hello.endpoints.iter().take(MAX_ENDPOINTS).map(endpoint_label).collect());
    }
    fields
}

fn endpoint_label(endpoint: &Endpoint) -> String {
    let role = if endpoint.direction == Direction::Output { "source" } else { "sink" };
    format!("{}: {} {role}", cut(&endpoint.id, 80), cut(&endpoint.kind, 20))
}

/// Hides the device's secrets, and cuts each text so short that one wordy device cannot fill a page.
fn hide_secrets_and_shorten(entry: &Entry, fields: &mut Fields) {
    entry.secrets().hide(fields);
    for value in fields.values_mut() {
        if let Value::String(text) = value {
            *text = cut(text, 600).into_owned();
        }
    }
}
