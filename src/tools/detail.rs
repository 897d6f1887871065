//! The full record of one device.

use bmahs_gateway::{config::ConflictPolicy, look, registry::Entry, session::Session, text::cut};
use bmahs_protocol::{Direction, Endpoint, Fields, Occupancy, fields};
use serde_json::Value;

use super::{list::offered_tools, values::ShownValues};

const MAX_TOOL_NAMES: usize = 64;
const MAX_ENDPOINTS: usize = 16;

/// Returns one device, with the fields of the Python gateway and with its values.
pub fn describe_entry(session: &Session, entry: &Entry) -> Fields {
    let mut fields = reported_fields(session, entry);
    let values = ShownValues::new(session, entry);
    if !values.stored().all().is_empty() {
        fields.insert("values".into(), values.detailed().into());
    }
    let mut problems = Vec::from_iter(read_problem(session, entry, &values));
    problems.extend(values.problems());
    if !problems.is_empty() {
        fields.insert("problems".into(), problems.into());
    }
    hide_secrets_and_shorten(entry, &mut fields);

    // The rest comes from the operator and the gateway, and is shown whole.
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let id = entry.id();
    for (key, text) in [("name", devices.name(id)), ("room", devices.room(id)), ("note", devices.note(id))] {
        if let Some(text) = text {
            fields.insert(key.into(), text.into());
        }
    }
    if let Some(table) = devices.get(id)
        && !table.alias.is_empty()
    {
        fields.insert("aliases".into(), table.alias.clone().into());
    }
    if let Some(heard_by) = entry.heard_by() {
        fields.insert("heard_by".into(), serde_json::json!(heard_by));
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

/// Returns why the device's values are older than a read should have left them.
pub(super) fn read_problem(session: &Session, entry: &Entry, values: &ShownValues) -> Option<String> {
    if let Some(failure) = values.stored().failure() {
        return Some(format!("could not be read: {}", failure.message));
    }
    let is_being_read = session.gateway.directory.running_reads.contains(entry.id());
    if is_being_read && look::may_see_values(session, entry) {
        return Some("has not answered the latest read yet".to_owned());
    }
    None
}

/// Returns true if a second device claims this one's id, and the operator has not turned that warning off.
pub(crate) fn shows_conflict(session: &Session, entry: &Entry) -> bool {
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
    let endpoints = endpoint_labels(entry);
    if !endpoints.is_empty() {
        fields.insert("endpoints".into(), endpoints.into());
    }
    fields
}

pub(super) fn endpoint_labels(entry: &Entry) -> Vec<String> {
    let endpoints = entry.hello.iter().flat_map(|hello| &hello.endpoints);
    endpoints.take(MAX_ENDPOINTS).map(endpoint_label).collect()
}

fn endpoint_label(endpoint: &Endpoint) -> String {
    let role = if endpoint.direction == Direction::Output { "source" } else { "sink" };
    format!("{}: {} {role}", cut(&endpoint.id, 80), cut(&endpoint.kind, 20))
}

/// Hides the device's secrets, and cuts each text so short that one wordy device cannot fill a page.
pub(super) fn hide_secrets_and_shorten(entry: &Entry, fields: &mut Fields) {
    entry.secrets().hide(fields);
    for value in fields.values_mut() {
        if let Value::String(text) = value {
            *text = cut(text, 600).into_owned();
        }
    }
}
