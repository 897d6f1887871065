//! Finding the values in a device's replies and events.

use std::time::Duration;

use bmahs_protocol::{Call, Event, Fields, Hello, Operation, common, secrets::is_secret};
use bmahs_source::{ReportedValue, clock::Time};
use serde_json::Value;

use super::value::is_same_number;
use crate::names::setting_of;

/// These operations tell a device's values. The first that it has is the one that the gateway calls.
pub const READ_ACTIONS: [&str; 2] = ["read", "status"];
/// A read that has this argument is costly to its device, and offers to answer from memory instead.
pub const MAX_AGE: &str = "max_age";
const MAX_NAME_BYTES: usize = 64;
/// These fields belong to the message, or say who holds the device.
const HOUSEKEEPING: [&str; 12] = [
    "ok",
    "action",
    "event",
    "id",
    "agent",
    "protocol",
    "holder",
    "until",
    "busy",
    "lease",
    "packet_id",
    "encryption_counter",
];
/// With one of these texts, `state` or `occupancy` is the protocol's, and says only how the device is held.
const PROTOCOL_STATES: [&str; 5] = ["online", "registered", "managed", "exclusive", "last-wins"];

/// Returns the operation that tells all of a device's values when it is called without arguments.
pub fn read_operation(hello: &Hello) -> Option<&Operation> {
    let mut operations = READ_ACTIONS.into_iter().filter_map(|action| hello.operation(action));
    operations.find(|operation| operation.any_of.is_empty() && operation.args.iter().all(|arg| !arg.required))
}

/// Returns true if a person at the device has to confirm each read. Nobody is shown the values of such a device.
pub fn read_needs_confirmation(hello: &Hello) -> bool {
    READ_ACTIONS.iter().any(|read| hello.security.confirmation(read).is_some())
}

/// Returns the values in a result or an event that came `at` this time. They are its fields, or those of its
/// `readings`. Each is bare, or is an object with its `value` and perhaps its `unit` and `age_s`.
pub(super) fn values_in<'a>(
    message: &'a Fields,
    read: Option<&'a Operation>,
    at: Time,
) -> impl Iterator<Item = ReportedValue<'a>> + Clone {
    let fields = message.get(Event::READINGS).and_then(Value::as_object).unwrap_or(message);
    fields.iter().map(move |(name, field)| {
        let declared = read.and_then(|read| read.returns.iter().find(|declared| declared.name == *name));
        let unit = declared.map_or("", |declared| &declared.unit);
        let bare = ReportedValue { name, unit, value: field, measured: at, is_doubtful: false };
        let Some(value) = field.get("value") else { return bare };
        let seconds = field.get("age_s").and_then(Value::as_f64).unwrap_or_default().max(0.0);
        let age = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let unit = field.get("unit").and_then(Value::as_str).unwrap_or(unit);
        ReportedValue { unit, value, measured: at.earlier_by(age), ..bare }
    })
}

/// Returns the value `on`, if a control's reply gives it only as a `state` of "on" or "off", as Python's lights do.
pub(super) fn switch_state_in(result: &Fields, at: Time) -> Option<ReportedValue<'static>> {
    static ON: Value = Value::Bool(true);
    static OFF: Value = Value::Bool(false);
    let value = match result.get("state")?.as_str()? {
        _ if result.contains_key("on") => return None,
        "on" => &ON,
        "off" => &OFF,
        _ => return None,
    };
    Some(ReportedValue { name: "on", unit: "", value, measured: at, is_doubtful: false })
}

/// Returns true if a field may be kept as a value.
pub(super) fn is_value(name: &str, value: &Value) -> bool {
    let is_protocol_state =
        matches!(name, "state" | "occupancy") && value.as_str().is_some_and(|state| PROTOCOL_STATES.contains(&state));
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !HOUSEKEEPING.contains(&name)
        && !is_protocol_state
        && !is_secret(name, value)
}

/// Returns true if one of these operations can set the value of this name, such as a brightness or a target.
pub(super) fn is_setting(operations: &[Operation], name: &str) -> bool {
    let is_target = name.contains("target") || name.contains("setpoint");
    operations.iter().any(|operation| {
        let action = operation.name.as_str();
        let is_control = !operation.read_only && !READ_ACTIONS.contains(&action) && !common::contains(action);
        let has_argument = operation.args.iter().any(|arg| arg.name == name);
        is_control && (is_target || has_argument || setting_of(action) == name)
    })
}

/// Returns true if a control asked for this value of its reply. Any other may have changed for a reason of its own,
/// as the temperature in a thermostat's reply does.
pub(super) fn asks_for(control: &Call, name: &str, value: &Value) -> bool {
    let action = control.action();
    let verb = action.strip_prefix("turn_").unwrap_or(setting_of(action));
    let is_given = |given: &Value| match (given, value) {
        (Value::Number(given), Value::Number(value)) => is_same_number(given, value),
        _ => given == value,
    };
    if let Some(given) = control.args().get(name) {
        return is_given(given);
    }
    if verb == name && control.args().values().any(is_given) {
        return true;
    }
    match value {
        Value::Bool(state) => switches_to(verb, name, *state),
        Value::String(state) => is_form_of(verb, state),
        _ => false,
    }
}

/// Returns the field of a control's reply that shows the opposite of what the control asked for. Only plain switching is
/// judged: an argument may be a delay, and a cover is still open when it begins to close.
pub(crate) fn contradicted_state(control: &Call, result: &Fields) -> Option<&'static str> {
    let args = control.args();
    let action = control.action();
    let (names, wanted): (&[&'static str], bool) = match action.strip_prefix("turn_").unwrap_or(action) {
        "on" if args.is_empty() => (&["on", "power", "state"], true),
        "off" if args.is_empty() => (&["on", "power", "state"], false),
        "lock" if args.is_empty() => (&["locked"], true),
        "unlock" if args.iter().all(|(name, value)| is_secret(name, value)) => (&["locked"], false),
        "set" if args.len() == 1 => (&["on"], args.get("on")?.as_bool()?),
        _ => return None,
    };
    for name in names {
        let state = match result.get(*name) {
            Some(Value::Bool(state)) => *state,
            Some(Value::String(word)) if word == "on" || word == "off" => word == "on",
            _ => continue,
        };
        return (state != wanted).then_some(name);
    }
    None
}

/// Returns true if an action such as `off` or `unlock` puts the boolean `name` into `state`.
fn switches_to(verb: &str, name: &str, state: bool) -> bool {
    match (verb, name) {
        ("toggle", "on" | "power") => true,
        ("on", "power") => state,
        ("off", "on" | "power") | ("close", "open") => !state,
        _ => match verb.strip_prefix("un") {
            Some(opposite) if is_form_of(opposite, name) => !state,
            _ => state && is_form_of(verb, name),
        },
    }
}

/// Returns true if `word` is `verb`, or a form of it such as `locked` or `playing`.
fn is_form_of(verb: &str, word: &str) -> bool {
    matches!(word.strip_prefix(verb), Some("" | "d" | "ed" | "ing"))
}
