//! One device at a glance. Whatever is empty or usual is left out, since a model pays for every byte.

use bmahs_gateway::{
    look::{self, ReadCost},
    registry::Entry,
    session::Session,
};
use bmahs_protocol::{Fields, Operation, common, fields};

use super::{
    detail::{endpoint_labels, hide_secrets_and_shorten, read_problem, shows_conflict},
    list::offered_tools,
    values::ShownValues,
};

const MAX_ACTIONS: usize = 24;
/// Every sensor has these, and the list itself or `bmahs_history` tells the same.
const SENSOR_ACTIONS: [&str; 2] = ["watch", "history"];

pub(super) fn glance(session: &Session, entry: &Entry) -> Fields {
    let settings = session.policy.settings();
    let identity = entry.identity();
    let id = entry.id();
    let values = ShownValues::new(session, entry);
    let mut fields = fields! { "id": id, "name": settings.devices.shown_name(identity), "type": identity.kind };
    if let Some(room) = settings.devices.room(id) {
        fields.insert("room".into(), room.into());
    }
    if let Some(table) = settings.devices.get(id) {
        insert_list(&mut fields, "aliases", table.alias.clone());
    }
    if let Some(note) = settings.devices.note(id) {
        fields.insert("note".into(), note.into());
    }
    if !values.stored().all().is_empty() {
        fields.insert("values".into(), values.brief().into());
    } else if let Some(why) = why_no_values(session, entry) {
        fields.insert("no_values".into(), why.into());
    }
    if let Some(ages) = values.ages() {
        fields.insert("age_s".into(), ages);
    }
    insert_list(&mut fields, "actions", actions(session, entry));
    insert_list(&mut fields, "endpoints", endpoint_labels(entry));
    insert_list(&mut fields, "problems", problems(session, entry, &values));
    if let Some(holder) = holder(session, entry) {
        fields.insert("held_by".into(), holder.into());
    }
    if shows_conflict(session, entry) {
        fields.insert("id_conflict".into(), true.into());
    }
    hide_secrets_and_shorten(entry, &mut fields);
    fields
}

/// Returns why a device has no values, where the list does not read it.
fn why_no_values(session: &Session, entry: &Entry) -> Option<&'static str> {
    match ReadCost::of(entry, look::permitted_read(session, entry)?) {
        ReadCost::Wakes => Some("`query` its id to wake it"),
        ReadCost::Pointless => Some("none heard yet"),
        ReadCost::Cheap => None,
    }
}

/// Returns the device's own actions, each with the arguments that it needs. Its read is among them only if the list does
/// not make that read by itself.
fn actions(session: &Session, entry: &Entry) -> Vec<String> {
    let read = look::permitted_read(session, entry);
    let is_covered = |name: &str| {
        read.is_some_and(|read| {
            (name == read.name && ReadCost::of(entry, read) != ReadCost::Wakes) || SENSOR_ACTIONS.contains(&name)
        })
    };
    let mut actions = Vec::new();
    for (_, operation) in offered_tools(session, entry) {
        let name = operation.name.as_str();
        let is_listed = entry.listing.only.is_none_or(|only| only.contains(&name));
        if is_listed && !common::contains(name) && name != common::UI_STOP && !is_covered(name) {
            actions.push(signature(operation));
        }
    }
    if actions.len() > MAX_ACTIONS {
        let more = actions.len() - MAX_ACTIONS;
        actions.truncate(MAX_ACTIONS);
        actions.push(format!("and {more} more"));
    }
    actions
}

fn signature(operation: &Operation) -> String {
    let required: Vec<_> = operation.args.iter().filter(|arg| arg.required).map(|arg| arg.name.as_str()).collect();
    let signature = if required.is_empty() {
        operation.name.clone()
    } else {
        format!("{}({})", operation.name, required.join(", "))
    };
    bmahs_gateway::text::cut(&signature, 120).into_owned()
}

fn problems(session: &Session, entry: &Entry, values: &ShownValues) -> Vec<String> {
    let mut problems = Vec::new();
    if entry.fault.is_some() || !entry.status.is_online() {
        problems.push("not answering".to_owned());
    } else if let Some(trouble) = entry.trouble() {
        problems.push(trouble.advice);
    } else if entry.hello.is_none() {
        problems.push("has not answered yet".to_owned());
    } else {
        problems.extend(read_problem(session, entry, values));
    }
    problems.extend(values.problems());
    problems
}

/// Returns who holds an exclusive device. On any other, a holder keeps nobody out.
fn holder<'a>(session: &Session, entry: &'a Entry) -> Option<&'a str> {
    if !entry.hello.as_ref()?.is_exclusive() {
        return None;
    }
    if session.holds(entry.id()) { Some("you") } else { entry.status.holder.as_deref() }
}

fn insert_list(fields: &mut Fields, key: &str, list: Vec<String>) {
    if !list.is_empty() {
        fields.insert(key.into(), list.into());
    }
}
