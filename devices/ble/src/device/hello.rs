//! How a peripheral describes itself as a BMAHS device.

use bmahs_ble_decode::{Field, PACKET_ID, Type, gatt, profile::argument_for, uuid16};
use bmahs_protocol::{Arg, Hello, Operation, common};
use hashlink::LinkedHashMap;

use super::{PeripheralState, Route, history, read, tidy_name, watch};
use crate::{characteristic::NamedCharacteristic, guard::Guard, record::ValueKind};

pub const MANUAL: &str = "manual";
/// The summary names no more readings than this, because an announce has little room.
const MAX_READINGS_IN_SUMMARY: usize = 5;
const MAX_LIKELY_READINGS: usize = 2;

/// The unit of each reading, by the reading's name.
type ReadingUnits = LinkedHashMap<String, Option<String>>;

pub fn hello(state: &PeripheralState, guard: &Guard) -> Hello {
    let kind = device_kind(state);
    let readings = known_readings(state);
    let summary = match state.profile() {
        Some(profile) => profile.summary.clone(),
        None => summary(state, kind, &readings),
    };
    let operations = operations(state, &readings);
    let constraint = constraint(state, &operations, guard);
    let mut hello = Hello::new(&state.record().address.device_id(), kind, name(state), summary);
    hello.security.notes = "Controls over Bluetooth need the operator's grant.".into();
    hello.model(model(state)).constraint(constraint).operations(operations)
}

/// Returns the names of its own operations, without those that every device has.
pub fn actions(state: &PeripheralState, guard: &Guard) -> Vec<String> {
    let hello = hello(state, guard);
    let names = hello.operations.iter().map(|operation| operation.name.clone());
    names.filter(|name| !common::contains(name)).collect()
}

/// Returns its own name, unless it has one from an earlier version's `add` that the gateway has not taken over yet.
pub fn name(state: &PeripheralState) -> String {
    match state.given_name() {
        Some(name) => name.to_owned(),
        None => own_name(state),
    }
}

/// Returns the name that it advertises, or else its model and the end of its address.
pub fn own_name(state: &PeripheralState) -> String {
    if let Some(name) = &state.record().description.name {
        return name.clone();
    }
    let id = state.record().address.device_id().to_uppercase();
    format!("{} {}", advertised_model(state).unwrap_or("Bluetooth peripheral"), &id[id.len() - 4..])
}

/// Returns the notes of its profile and of its spec.
pub fn manual(state: &PeripheralState) -> String {
    let profiles = [state.profile(), state.spec()].into_iter().flatten();
    let notes: Vec<&str> = profiles.map(|profile| &*profile.manual).filter(|notes| !notes.is_empty()).collect();
    notes.join("\n\n")
}

/// Returns the characteristics that have an operation named by [`write_action`].
pub fn writable_characteristics(state: &PeripheralState) -> impl Iterator<Item = &NamedCharacteristic> {
    let offered = if state.is_raw() { state.characteristics() } else { &[] };
    offered.iter().filter(|characteristic| characteristic.properties.writable())
}

pub fn write_action(characteristic: &NamedCharacteristic) -> String {
    format!("write_{}", characteristic.name)
}

/// Returns the layout of the argument of a characteristic's write operation.
pub fn write_field(characteristic: &NamedCharacteristic) -> Field {
    let field = characteristic.field();
    let name = if field.kind == Type::Hex { "hex" } else { "value" };
    Field { name: name.into(), ..field }
}

pub fn device_kind(state: &PeripheralState) -> &str {
    if let Some(profile) = state.profile() {
        return &profile.kind;
    }
    match state.identity() {
        Some(identity) if state.route() == Route::Advertisements => &identity.kind,
        _ => state.standard_kind().unwrap_or("peripheral"),
    }
}

/// Returns the model that its device information states, or else the one that its advertisements imply.
fn model(state: &PeripheralState) -> String {
    let stated = state.values().of_kind(ValueKind::DeviceInfo).find(|(name, _)| name.starts_with("model"));
    if let Some((_, stated)) = stated
        && let Some(model) = stated.value.as_str().and_then(tidy_name)
    {
        return model;
    }
    advertised_model(state).unwrap_or_default().to_owned()
}

fn advertised_model(state: &PeripheralState) -> Option<&str> {
    match state.profile() {
        Some(profile) => Some(&profile.name),
        None => Some(&state.identity()?.model),
    }
}

fn summary(state: &PeripheralState, kind: &str, readings: &ReadingUnits) -> String {
    let kind = kind.replace('_', " ");
    let names = if readings.is_empty() {
        likely_readings(state)
    } else {
        let names = readings.keys().map(String::as_str);
        names.filter(|name| *name != PACKET_ID).take(MAX_READINGS_IN_SUMMARY).collect()
    };
    if names.is_empty() {
        return format!("A Bluetooth LE {kind}.");
    }
    let verb = if readings.is_empty() { "may report" } else { "reports" };
    format!("A Bluetooth LE {kind} that {verb} {}.", names.join(", ").replace('_', " "))
}

fn operations(state: &PeripheralState, readings: &ReadingUnits) -> Vec<Operation> {
    let mut operations = Vec::new();
    if !readings.is_empty() || may_have_readings(state) {
        operations.push(read::operation(state.route(), &reading_list(state, readings)));
        operations.push(watch::operation(state.route()));
    }
    if history::is_offered(state) {
        operations.push(history::operation());
    }
    if let Some(profile) = state.profile() {
        operations.extend(profile.commands.iter().map(|command| command.operation.clone()));
    }
    if !manual(state).is_empty() {
        operations.push(manual_operation());
    }
    operations.extend(writable_characteristics(state).map(write_operation));
    operations
}

/// Returns false for a peripheral whose profile has only operations, and that shows no sign of readings.
fn may_have_readings(state: &PeripheralState) -> bool {
    let Some(profile) = state.profile() else { return true };
    profile.commands.is_empty()
        || profile.is_read_over_link()
        || state.standard_kind().is_some()
        || state.route() == Route::Advertisements
}

fn constraint(state: &PeripheralState, operations: &[Operation], guard: &Guard) -> &'static str {
    if operations.iter().all(|operation| operation.read_only) {
        "Each reading says how old it is."
    } else if state.profile().is_some_and(|profile| profile.is_draft()) {
        "Its operations are from a draft that nobody has checked. Controls need the grant of raw writes."
    } else if guard.check_peripheral(state.record().address).is_ok() {
        "Each control is sent only once."
    } else {
        "Controls are refused until the operator grants writes to it."
    }
}

/// Returns each reading that it has given, or is known to have.
fn known_readings(state: &PeripheralState) -> ReadingUnits {
    let mut readings = ReadingUnits::new();
    for kind in [ValueKind::Reading, ValueKind::Event] {
        for (name, value) in state.values().of_kind(kind) {
            readings.replace(name.to_owned(), value.unit.clone());
        }
    }
    if let Some(profile) = state.profile() {
        for field in profile.reading_fields() {
            readings.replace(field.name.to_string(), field.unit.as_deref().map(str::to_owned));
        }
    }
    if state.route() == Route::Link {
        for characteristic in state.reading_characteristics() {
            if !characteristic.is_device_info
                && let Some((name, unit)) = characteristic.main_reading()
            {
                readings.replace(name, unit);
            }
        }
    }
    readings
}

/// Guesses at its readings from its services, which are all that is known before the first link. Each service lists
/// its commonest characteristics first.
fn likely_readings(state: &PeripheralState) -> Vec<&'static str> {
    let services = state.record().description.services.iter().filter_map(|uuid| gatt::service(*uuid));
    let characteristics = services.filter(|service| service.kind.is_some()).flat_map(|service| service.characteristics);
    let mut names = Vec::new();
    for short_uuid in characteristics {
        if let Some(characteristic) = gatt::characteristic(uuid16(*short_uuid))
            && let Some((name, _)) = characteristic.readings().first()
        {
            names.push(*name);
        }
    }
    names.truncate(MAX_LIKELY_READINGS);
    names
}

/// Returns how the description of `read` names each reading.
fn reading_list(state: &PeripheralState, readings: &ReadingUnits) -> Vec<String> {
    if readings.is_empty() {
        return likely_readings(state).into_iter().map(|name| format!("perhaps {name}")).collect();
    }
    let with_unit = |(name, unit): (&String, &Option<String>)| match unit {
        Some(unit) => format!("{name} ({unit})"),
        None => name.clone(),
    };
    readings.iter().map(with_unit).collect()
}

fn manual_operation() -> Operation {
    Operation::new(MANUAL, "Returns notes on using this kind of device.")
        .result("The notes.")
        .returns(Arg::string("text", "Markdown."))
        .read_only()
}

fn write_operation(characteristic: &NamedCharacteristic) -> Operation {
    let field = write_field(characteristic);
    let meaning = if field.kind == Type::Hex { "The bytes, two hex digits each." } else { "The new value." };
    let description = format!("Writes to characteristic {}. No profile says what that does.", characteristic.selector);
    Operation::new(write_action(characteristic), description)
        .arg(argument_for(&field, meaning))
        .result("It was sent once.")
        .returns(Arg::bool("confirmed", "Whether the peripheral acknowledged it."))
}
