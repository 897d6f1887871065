//! How a peripheral describes itself as a BMAHS device.

use bmahs_ble_decode::{
    Field, Type, gatt,
    profile::{Profile, argument_for},
    uuid16,
};
use bmahs_protocol::{Arg, Hello, Kind, Operation};
use hashlink::LinkedHashMap;

use super::{
    history,
    state::{Route, State},
    watch,
};
use crate::{guard::Guard, point::Point, record::Sort};

pub const READ: &str = "read";
pub const WATCH: &str = "watch";
pub const MANUAL: &str = "manual";
/// An announce has little room.
const SUMMARISED: usize = 5;
const LIKELY: usize = 2;

pub fn hello(state: &State, guard: &Guard) -> Hello {
    let description = &state.record.description;
    let (profile, identity) = (state.profile.as_deref(), description.identity.as_ref());
    let sensor_kind = identity.filter(|_| state.route() == Route::Advertisements).map(|identity| &*identity.kind);
    let kind = profile.map(|profile| &*profile.kind).or(sensor_kind).or(state.standard_kind()).unwrap_or("peripheral");
    let about = state.record.facts.of(Sort::About).find(|(name, _)| name.starts_with("model"));
    let model =
        about.and_then(|(_, fact)| super::tidy_name(fact.value.as_str()?)).or(advertised_model(state).map(Into::into));

    let readings = readings(state);
    let summary = profile.map(|profile| profile.summary.clone()).unwrap_or_else(|| {
        let names = readings.keys().filter(|name| *name != "packet_id").take(SUMMARISED).map(String::as_str);
        let (verb, names) = match readings.is_empty() {
            false => ("reports", names.collect()),
            true => ("may report", likely_readings(state)),
        };
        let reports = if names.is_empty() {
            String::new()
        } else {
            format!(" that {verb} {}", names.join(", ").replace('_', " "))
        };
        format!("A Bluetooth LE {}{reports}.", kind.replace('_', " "))
    });

    let mut operations = Vec::new();
    if profile.is_none_or(|profile| profile.commands.is_empty())
        || profile.is_some_and(Profile::is_read_over_link)
        || state.standard_kind().is_some()
        || state.route() == Route::Advertisements
        || !readings.is_empty()
    {
        operations.extend([read(state, &readings), watch(state)]);
    }
    operations.extend(history::operation(state));
    operations.extend(profile.iter().flat_map(|profile| &profile.commands).map(|command| command.operation.clone()));
    if !manual(state).is_empty() {
        let manual = Operation::new(MANUAL, "Returns notes on using this kind of device.").result("The notes.");
        operations.push(manual.returns(Arg::string("text", "Markdown.")).read_only());
    }
    operations.extend(writable(state).map(write));

    let id = state.record.address.device_id();
    let constraint: String =
        match (operations.iter().all(|operation| operation.read_only), guard.check_peripheral(state.record.address)) {
            (true, _) => "It needs no occupying. Each reading says how old it is.".into(),
            (false, _) if profile.is_some_and(|profile| profile.is_draft()) => {
                "Its operations are from a draft that nobody has checked. Controls need the grant of raw writes.".into()
            }
            (false, Ok(())) => {
                "Each control is sent once; after outcome-unknown, read or ask before repeating it.".into()
            }
            (false, Err(_)) => "Controls are refused until the operator grants writes to it.".into(),
        };
    let mut hello = Hello::new(&id, kind, name(state), summary);
    hello.security.notes = "Reached over Bluetooth LE. No control is sent to it without the operator's grant.".into();
    hello.model(model.unwrap_or_default()).constraint(constraint).operations(operations)
}

/// The notes of its profile and of its spec.
pub fn manual(state: &State) -> String {
    let notes = state.profile.iter().chain(&state.spec).map(|profile| &*profile.manual);
    notes.filter(|notes| !notes.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// The characteristics that have an operation named by [`write_action`].
pub fn writable(state: &State) -> impl Iterator<Item = &Point> {
    let points = state.record.description.points.iter().flatten();
    points.filter(|point| state.is_raw() && point.properties.writable())
}

pub fn write_action(point: &Point) -> String {
    format!("write_{}", point.name)
}

/// The layout of the argument of a point's write operation.
pub fn write_field(point: &Point) -> Field {
    let field = point.field();
    Field { name: if field.kind == Type::Hex { "hex" } else { "value" }.into(), ..field }
}

/// The operator's name for it, or a user's, or its own, or else its model and the end of its address.
pub fn name(state: &State) -> String {
    match state.settings.name.as_deref().or(state.given_name()) {
        Some(name) => name.to_owned(),
        None => own_name(state),
    }
}

/// Returns what it is called when nobody has given it a name.
pub fn own_name(state: &State) -> String {
    state.record.description.name.clone().unwrap_or_else(|| {
        let id = state.record.address.device_id().to_uppercase();
        format!("{} {}", advertised_model(state).unwrap_or("Bluetooth peripheral"), &id[id.len() - 4..])
    })
}

fn advertised_model(state: &State) -> Option<&str> {
    let decoded = state.record.description.identity.as_ref().map(|identity| &*identity.model);
    state.profile.as_deref().map(|profile| &*profile.name).or(decoded)
}

/// The name and unit of each reading that it has given, or is known to have.
fn readings(state: &State) -> LinkedHashMap<String, Option<String>> {
    let facts = &state.record.facts;
    let given =
        facts.of(Sort::Reading).chain(facts.of(Sort::Event)).map(|(name, fact)| (name.into(), fact.unit.clone()));
    let fields = state.profile.iter().flat_map(|profile| profile.reading_fields());
    let declared = fields.map(|field| (field.name.to_string(), field.unit.as_deref().map(Into::into)));
    // Of a standard characteristic only the first is certain: the rest depend on its flags.
    let linked = state.points().filter(|point| !point.about && state.route() == Route::Link);
    let linked = linked.filter_map(|point| point.readings().into_iter().next());
    let mut readings = LinkedHashMap::new();
    for (name, unit) in given.chain(declared).chain(linked) {
        readings.replace(name, unit);
    }
    readings
}

/// Before the first link only its services are known. Each lists its commonest characteristics first.
fn likely_readings(state: &State) -> Vec<&'static str> {
    let services = state.record.description.services.iter().filter_map(|uuid| gatt::service(*uuid));
    let characteristics = services.filter(|service| service.kind.is_some()).flat_map(|service| service.characteristics);
    characteristics
        .filter_map(|short| Some(gatt::characteristic(uuid16(*short))?.readings().first()?.0))
        .take(LIKELY)
        .collect()
}

fn read(state: &State, readings: &LinkedHashMap<String, Option<String>>) -> Operation {
    let with_unit = |(name, unit): (&String, &Option<String>)| match unit {
        Some(unit) => format!("{name} ({unit})"),
        None => name.clone(),
    };
    let mut list: Vec<_> = readings.iter().map(with_unit).collect();
    if list.is_empty() {
        list.extend(likely_readings(state).into_iter().map(|name| format!("perhaps {name}")));
    }
    let list = if list.is_empty() { String::new() } else { format!(": {}", list.join(", ")) };
    let operation = match state.route() {
        Route::Advertisements => Operation::new(READ, format!("Returns its latest readings at once{list}.")),
        Route::Link => Operation::new(READ, format!("Connects and returns its readings{list}.")).arg(
            Arg::number("max_age", "Readings up to this old will do, and spare it a connection.")
                .unit("s")
                .min(0)
                .optional(),
        ),
    };
    operation
        .result("A null value means that the sensor has none. Check age_s: a sensor may sleep for hours.")
        .returns(Arg::new("readings", Kind::Object, "Each name, with its `value`, `unit` and `age_s`."))
        .returns(Arg::string("note", "Why some readings are old or missing, if any are."))
        .read_only()
}

fn watch(state: &State) -> Operation {
    let source = if state.route() == Route::Link { "notifications" } else { "readings and events" };
    Operation::new(WATCH, format!("Collects its {source} for some seconds."))
        .arg(
            Arg::number("seconds", "How long to listen.")
                .unit("s")
                .range(0.1..=watch::LONGEST)
                .defaults_to(watch::USUAL),
        )
        .arg(Arg::int("count", "Stop after this many updates.").range(1..=watch::MOST).optional())
        .result("What came, oldest first. An empty list means that nothing did.")
        .returns(Arg::new("updates", Kind::Array, "Each has `after_s`, and `readings` or `events`."))
        .read_only()
}

fn write(point: &Point) -> Operation {
    let field = write_field(point);
    let meaning = if field.kind == Type::Hex { "The bytes, two hex digits each." } else { "The new value." };
    let text = format!("Writes to characteristic {}. No profile says what that does.", point.selector);
    Operation::new(write_action(point), text)
        .arg(argument_for(&field, meaning))
        .result("It was sent once.")
        .returns(Arg::bool("confirmed", "Whether the peripheral acknowledged it."))
}
