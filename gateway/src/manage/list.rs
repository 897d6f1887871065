//! Devices with their settings, as the operator sees them. Whatever is empty or usual is left out.

use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use crate::{
    config::{
        devices::Devices,
        stored::{Author, StoredDevice},
    },
    registry::Entry,
    session::Session,
};

pub(super) fn all(session: &Session) -> Fields {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let registry = session.registry();
    let mut ids = devices.ids();
    // A table that only restricts may go by a name, and so stand for no further device.
    ids.retain(|id| devices.is_known_id(id));
    ids.extend(registry.visible().map(|entry| entry.id().to_string()));
    // The adapter is nothing to set up, but the operator must see what was said of it all the same.
    ids.retain(|id| !devices.peripheral_ids().is_adapter(id) || devices.stored(id).is_some());
    let listed: Vec<_> = ids.iter().map(|id| describe(session, devices, id, registry.get(id))).collect();
    let mut result = fields! { "devices": listed };
    if let Some(fault) = session.gateway.stored_fault() {
        let note = format!("{fault}. These are the earlier settings, and no gateway can start until it is mended.");
        result.insert("notes".into(), [note].into());
    }
    result
}

/// Returns one device with its settings. Only the operator may be shown them.
pub fn one(session: &Session, id: &str) -> Fields {
    describe(session, &session.policy.settings().devices, id, session.registry().get(id))
}

fn describe(session: &Session, devices: &Devices, id: &str, entry: Option<&Entry>) -> Fields {
    let mut shown = fields! { "id": id, "name": devices.name(id) };
    if let Some(entry) = entry {
        let identity = entry.identity();
        let name_key = if devices.name(id).is_some() { "own_name" } else { "name" };
        let mut reported = fields! { "type": identity.kind };
        reported.insert(name_key.into(), identity.name.clone().into());
        entry.secrets().hide(&mut reported);
        shown.extend(reported);
    }
    let stored = devices.stored(id).cloned().unwrap_or_default();
    shown.extend(fields! {
        "room": devices.room(id),
        "note": devices.note(id),
        "has_key": stored.key.is_some() || devices.radio_table(id).is_some_and(|table| table.has_key),
        "allow_writes": devices.peripheral_ids().is_local_peripheral(id) && devices.allows_writes(id),
        "read_every": devices.read_every(id).map(|interval| interval.as_secs()),
        "hidden": session.policy.is_hidden(id),
        "absent": entry.is_none(),
        "fault": entry.and_then(|entry| entry.fault.clone().or_else(|| Some(entry.trouble()?.advice))),
        "by_agent": given_by_agent(devices, id, &stored),
        "has_imported_name": stored.name.author == Author::Imported && devices.name_in_file(id).is_none(),
        "former_names": stored.name.former,
        "former_rooms": stored.room.former,
    });
    shown.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)) && *value != Value::Array(Vec::new()));
    shown
}

/// Returns which of the labels in force an agent gave without the operator's approval.
fn given_by_agent(devices: &Devices, id: &str, stored: &StoredDevice) -> Vec<&'static str> {
    let labels = [
        ("name", &stored.name, devices.name(id)),
        ("room", &stored.room, devices.room(id)),
        ("note", &stored.note, devices.note(id)),
    ];
    let mut given = Vec::new();
    for (what, label, in_force) in labels {
        if label.author == Author::Agent && in_force.is_some() && label.text.as_deref() == in_force {
            given.push(what);
        }
    }
    given
}
