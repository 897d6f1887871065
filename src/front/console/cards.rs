//! One device as the page shows it.

use axum::{Json, response::Response};
use bmahs_device::unix_time;
use bmahs_gateway::{
    agent, look,
    names::setting_of,
    registry::Entry,
    session::{CallReport, Session},
    text,
    values::{DeviceValues, StoredValue},
};
use bmahs_protocol::{Arg, Dialect, Fields, Hello, Kind, Operation, Outcome, common, fields};
use bmahs_source::{TroubleKind, clock::Time};
use serde::Serialize;
use serde_json::Value;

use super::{
    agents::DeviceUsers,
    calls::{DeviceRequest, find_device, respond},
    logins::Operator,
};
use crate::tools::{ShownValues, describe_entry, has_low_battery, shows_conflict};

/// A card has at most this many quick actions. The other operations are on the device's own page.
const MAX_QUICK_ACTIONS: usize = 4;
const MAX_TEXT: usize = 600;
// A card acts on one touch, and its slider on each arrow key. So it offers only these, and no `factory_reset` or
// `dispense`.
const BUTTON_ACTIONS: [&str; 11] =
    ["on", "off", "toggle", "lock", "unlock", "open", "close", "stop", "play", "pause", "press"];
const SLIDER_SETTINGS: [&str; 6] = ["brightness", "level", "position", "target", "temperature", "volume"];
/// A value with one of these names is an alarm while it is true.
const ALARMS: [&str; 10] =
    ["alarm", "smoke", "co", "carbon_monoxide", "gas", "gas_detected", "leak", "wet", "tamper", "problem"];
/// Devices also say so with one of these words, or with the kind of alarm.
const SOUNDING: [&str; 6] = ["true", "on", "yes", "detected", "triggered", "fire"];

/// What a person should see to.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Need {
    Conflict,
    Key,
    WrongKey,
    NeverHeard,
    RadioDown,
    Missing,
    NotAnswering,
    Alarm,
    Silent,
    LowBattery,
}

pub(super) fn card(session: &Session, entry: &Entry, users: &DeviceUsers) -> Fields {
    let mut card = describe_entry(session, entry);
    card.shift_remove("tool_names");
    for (key, value) in &mut card {
        // The page sends the id back, so that has to stay exact.
        if key != "id"
            && let Value::String(text) = value
        {
            *text = text::plain(text).into_owned();
        }
    }
    let settings = session.policy.settings();
    let peripheral_ids = settings.devices.peripheral_ids();
    let lease = users.holder(entry.id());
    let reported_holder = card.get("holder").and_then(Value::as_str).map(|id| users.describe(entry.id(), id));
    let time_left = match &lease {
        Some((_, left)) => Some(left.as_secs()),
        None => entry.status.until.map(|until| until.saturating_sub(unix_time())),
    };
    card.extend(fields! {
        "serial": entry.serial,
        "need": need(session, entry),
        "is_peripheral": peripheral_ids.is_peripheral(entry.id()),
        "is_local_peripheral": peripheral_ids.is_local_peripheral(entry.id()),
        "holder": reported_holder,
        "holder_is_viewer": entry.status.holder.as_deref().is_some_and(agent::is_viewer),
        "held_by": lease.map(|(owner, _)| owner),
        "time_left": time_left,
    });
    card.extend(values(session, entry));
    if let Some(hello) = &entry.hello {
        let mut abilities = abilities(session, hello);
        entry.secrets().hide(&mut abilities);
        card.extend(abilities);
    }
    card
}

/// Returns the card of a device of which there is nothing but its settings.
pub(super) fn missing_card(session: &Session, id: &str) -> Fields {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    fields! {
        "id": id,
        "name": text::plain(devices.name(id).unwrap_or(id)),
        "room": devices.room(id).map(text::plain),
        "note": devices.note(id).map(text::plain),
        "type": "",
        "summary": "Check that it has power and is in reach. If it is gone for good, forget it.",
        "need": Need::Missing,
        "is_gone": true,
        "is_local_peripheral": devices.peripheral_ids().is_local_peripheral(id),
        "values": [],
    }
}

pub(super) fn need(session: &Session, entry: &Entry) -> Option<Need> {
    if shows_conflict(session, entry) {
        return Some(Need::Conflict);
    }
    if let Some(trouble) = entry.trouble() {
        return Some(match trouble.kind {
            TroubleKind::NeedsKey => Need::Key,
            TroubleKind::WrongKey => Need::WrongKey,
            TroubleKind::NeverHeard => Need::NeverHeard,
            TroubleKind::RadioDown => Need::RadioDown,
        });
    }
    if entry.fault.is_some() || !entry.status.is_online() {
        return Some(Need::NotAnswering);
    }
    let need = session.gateway.directory.values.with(entry.id(), |values| {
        if values.is_silent(Time::now()) {
            Some(Need::Silent)
        } else if values.all().iter().any(is_sounding) {
            Some(Need::Alarm)
        } else if has_low_battery(values) {
            Some(Need::LowBattery)
        } else {
            None
        }
    });
    if need.is_some() && look::may_see_values(session, entry) { need } else { None }
}

/// Returns true if a value says that an alarm is sounding. Other numbers and texts may be a meter's or a clock's.
pub(super) fn is_alarm(name: &str, value: &Value) -> bool {
    ALARMS.contains(&name)
        && match value {
            Value::String(word) => ALARMS.iter().chain(&SOUNDING).any(|known| known.eq_ignore_ascii_case(word)),
            _ => *value == true || *value == 1,
        }
}

/// Returns true if the device may have an alarm to tell of, as it may until it has been read.
pub(super) fn may_alarm(session: &Session, id: &str) -> bool {
    let has_alarm = |values: &DeviceValues| values.all().iter().any(|stored| ALARMS.contains(&stored.name()));
    session
        .gateway
        .directory
        .values
        .with(id, |values| has_alarm(values) || (!values.is_complete() && values.failure().is_none()))
}

/// Adds the device's own name to one that an agent gave, which could otherwise disguise what has been done to it.
pub(super) fn name_in_feed(session: &Session, id: &str, name: &str) -> String {
    let settings = session.policy.settings();
    let is_agents = settings.devices.name(id).is_some() && settings.devices.operators_name(id).is_none();
    if !is_agents {
        return name.to_owned();
    }
    let registry = session.registry();
    let Some(entry) = registry.get(id) else { return format!("{name} ({id})") };
    let mut own_name = entry.identity().name.clone();
    entry.secrets().hide_in_text(&mut own_name);
    format!("{name} ({})", text::cut(&own_name, MAX_TEXT))
}

fn is_sounding(stored: &StoredValue) -> bool {
    ALARMS.contains(&stored.name()) && stored.unit().is_empty() && is_alarm(stored.name(), &stored.value.to_json())
}

/// Returns the part of a card that has the device's values, and says how reading them goes.
fn values(session: &Session, entry: &Entry) -> Fields {
    let shown = ShownValues::new(session, entry);
    let mut values = Vec::new();
    for stored in shown.stored().all() {
        let mut value = shown.describe(stored);
        value.extend(
            fields! { "name": stored.name(), "measured": stored.measured.millis(), "is_alarm": is_sounding(stored) },
        );
        values.push(value);
    }
    let mut fields = fields! {
        "values": values,
        "read_error": shown.stored().failure().map(|failure| &failure.message),
        "is_being_read": session.gateway.directory.running_reads.contains(entry.id()),
    };
    entry.secrets().hide(&mut fields);
    fields
}

/// Returns all the operations that a device's forms are made from.
pub(super) async fn operations(operator: Operator, Json(request): Json<DeviceRequest>) -> Response {
    respond(CallReport::new("operations", list_operations(&operator.owner.session, &request.device)))
}

fn list_operations(session: &Session, id: &str) -> Outcome {
    let device = find_device(session, id)?;
    let mut operations = Vec::new();
    if let Some(hello) = device.entry(|entry| entry.hello.clone())? {
        for operation in offered(session, &hello) {
            let mut described = operation.to_fields(Dialect::default());
            described.extend(fields! {
                "read_only": session.policy.is_read_only(&device.id, operation),
                "needs_approval": session.policy.needs_approval(&device.id, &operation.name),
                "needs_confirmation": hello.security.confirmation(&operation.name).is_some(),
            });
            operations.push(described);
        }
    }
    let mut listed = fields! { "operations": operations };
    device.secrets().hide(&mut listed);
    Ok(listed)
}

/// Returns the part of a card that says what the page can do with the device.
fn abilities(session: &Session, hello: &Hello) -> Fields {
    let is_read = |operation: &Operation| session.policy.is_read_only(hello.id(), operation);
    let quick_actions: Vec<_> = offered(session, hello)
        .filter(|operation| is_quick_action(operation) && !is_read(operation))
        .take(MAX_QUICK_ACTIONS)
        .map(describe_quick_action)
        .collect();
    fields! {
        "has_screen": hello.operation(common::UI_START).is_some() && session.policy.offers(hello, common::UI_START),
        "has_controls": offered(session, hello).any(|operation| !is_read(operation)),
        "quick": quick_actions,
    }
}

/// Returns a device's own operations, less those whose results are stream addresses, which nobody is shown.
fn offered<'a>(session: &'a Session, hello: &'a Hello) -> impl Iterator<Item = &'a Operation> {
    hello.operations.iter().filter(|Operation { name, .. }| {
        !common::contains(name)
            && !hello.is_stream_method(name)
            && !matches!(name.as_str(), common::UI_START | common::UI_STOP)
            && session.policy.offers(hello, name)
    })
}

/// Returns true if an operation belongs on the card, as a button or a slider.
fn is_quick_action(operation: &Operation) -> bool {
    if !operation.any_of.is_empty() {
        return false;
    }
    let required: Vec<_> = operation.args.iter().filter(|arg| arg.required).collect();
    match required.as_slice() {
        [] => BUTTON_ACTIONS.contains(&operation.name.as_str()),
        [only] => suits_slider(&operation.name, only),
        _ => false,
    }
}

fn suits_slider(action: &str, arg: &Arg) -> bool {
    let setting = match action {
        "set" | "move" => arg.name.as_str(),
        _ => setting_of(action),
    };
    let is_range = matches!(arg.kind, Kind::Int | Kind::Number) && arg.min.is_some() && arg.max.is_some();
    SLIDER_SETTINGS.contains(&setting) && is_range && arg.choices.is_empty() && arg.name.len() <= MAX_TEXT
}

fn describe_quick_action(Operation { name, description, args, .. }: &Operation) -> Fields {
    let arg = args.iter().find(|arg| arg.required).map(|Arg { name, kind, min, max, unit, .. }| {
        fields! { "name": name, "type": kind.name(), "min": min, "max": max, "unit": text::brief(unit, 20) }
    });
    fields! { "name": name, "description": text::brief(description, MAX_TEXT), "arg": arg }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_card_offers_only_what_is_harmless_to_touch_or_repeat() {
        let ranged = |name: &str, arg: &str| Operation::new(name, "").arg(Arg::int(arg, "").range(0..=9));
        assert!(
            [Operation::new("off", ""), ranged("set_volume", "n"), ranged("move", "position")]
                .iter()
                .all(is_quick_action)
        );
        assert!(
            ![Operation::new("factory_reset", ""), ranged("dispense", "volume"), ranged("move", "steps")]
                .iter()
                .any(is_quick_action)
        );
    }

    #[test]
    fn an_alarm_is_known_in_its_usual_forms_and_a_clock_or_a_meter_is_none() {
        for (name, value) in [("smoke", json!(true)), ("leak", json!(1)), ("alarm", json!("Smoke"))] {
            assert!(is_alarm(name, &value), "{name}");
        }
        for (name, value) in
            [("alarm", json!("07:00")), ("alarm", json!("off")), ("gas", json!(812)), ("on", json!(true))]
        {
            assert!(!is_alarm(name, &value), "{name}");
        }
    }
}
