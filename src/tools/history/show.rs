//! An answer of history, in few bytes.

use std::collections::BTreeSet;

use bmahs_gateway::{
    history::{Answer, Cause, DeviceCurve, DeviceEntry, Entry, Kind, Timing, figures},
    meaning::meaning,
    session::Session,
};
use bmahs_protocol::{DeviceId, Fields, fields};
use bmahs_source::{Actor, Origin, clock::Time, history::Summary};
use serde_json::{Value, json};

use super::select::Selection;

/// Only this many curves come with their points. The others have their extremes and their mean.
const MAX_CURVES_WITH_POINTS: usize = 6;

pub(super) fn answer(
    session: &Session,
    caller: &Actor,
    selection: &Selection,
    answer: &Answer,
    is_overview: bool,
) -> Fields {
    let mut curves: Vec<_> = answer.curves.iter().collect();
    if is_overview {
        curves.retain(|shown| varies(shown));
    }
    let entries = || answer.earlier_entries.iter().chain(&answer.entries);
    let mut shown: BTreeSet<&DeviceId> = curves.iter().map(|it| &it.device).collect();
    shown.extend(entries().map(|it| &it.device));
    if selection.is_named {
        shown.extend(selection.names.keys());
    }
    let names: Fields = shown.iter().map(|id| (id.to_string(), selection.names[*id].clone().into())).collect();
    let mut result = fields! { "devices": names };
    let absent: Vec<_> = shown.iter().filter(|id| session.gateway.registry().get(id).is_none()).collect();
    if !absent.is_empty() {
        result.insert("absent".into(), json!(absent));
    }

    // With one device, its id is not repeated.
    let about = |device: &DeviceId| {
        if shown.len() > 1 {
            fields! { "device": device }
        } else {
            Fields::new()
        }
    };
    let has_points = !is_overview && curves.iter().filter(|shown| varies(shown)).count() <= MAX_CURVES_WITH_POINTS;
    let numbers: Vec<_> = curves.iter().map(|it| curve(session, about(&it.device), it, has_points)).collect();
    let timeline =
        |entries: &[DeviceEntry]| entries.iter().map(|it| entry(session, caller, about(&it.device), it)).collect();
    for (key, list) in
        [("numbers", numbers), ("before", timeline(&answer.earlier_entries)), ("timeline", timeline(&answer.entries))]
    {
        if !list.is_empty() {
            result.insert(key.into(), list.into());
        }
    }
    result
}

fn varies(shown: &DeviceCurve) -> bool {
    shown.curve.whole.min < shown.curve.whole.max
}

fn curve(session: &Session, mut fields: Fields, shown: &DeviceCurve, has_points: bool) -> Fields {
    let DeviceCurve { name, curve, .. } = shown;
    fields.insert("reading".into(), name.name.clone().into());
    if name.is_state {
        let word = state_value(session, &shown.device, &name.name, true.into());
        fields.insert("unit".into(), format!("share of the time {}", word.as_str().unwrap_or("true")).into());
    } else if !name.unit.is_empty() {
        fields.insert("unit".into(), name.unit.clone().into());
    }
    // Without this, a value that was read once would pass for that of the whole span.
    if let Some(recorded) = &curve.recorded {
        let end = Time::from(recorded.end.saturating_mul(1000)).min(Time::now());
        fields.insert("recorded_only".into(), json!([period_time(recorded.start), end.to_local_string()]));
    }
    let [min, mean, max] = figures(&curve.whole);
    if !varies(shown) {
        fields.insert("value".into(), number(min));
        return fields;
    }
    fields.extend(fields! {
        "min": number(min),
        "min_at": period_time(curve.min_at),
        "mean": number(mean),
        "max": number(max),
        "max_at": period_time(curve.max_at),
    });
    if has_points {
        let points = curve.points.0.iter().map(|(start, summary)| {
            // Each mean gets as many digits as that of the whole span.
            let [_, mean, _] = figures(&Summary { mean: summary.mean, ..curve.whole });
            json!([period_time(*start), number(mean)])
        });
        fields.insert("means".into(), points.collect());
    }
    fields
}

fn entry(session: &Session, caller: &Actor, device: Fields, shown: &DeviceEntry) -> Fields {
    let DeviceEntry { topic, entry, .. } = shown;
    let mut fields = fields! { "time": entry.at.to_local_string() };
    fields.extend(device);
    let value: Value = serde_json::from_str(&entry.value).unwrap_or_default();
    if topic.kind == Kind::State {
        fields.extend(
            fields! { "reading": topic.name, "value": state_value(session, &shown.device, &topic.name, value) },
        );
    } else {
        fields.insert(topic.kind.name().into(), topic.name.clone().into());
        if value.as_object().is_none_or(|fields| !fields.is_empty()) {
            let key = if topic.kind == Kind::Control { "args" } else { "data" };
            fields.insert(key.into(), value);
        }
    }
    let is_own = session.gateway.directory.history.is_own(entry);
    fields.extend(match &entry.cause {
        Cause::Device => fields! { "reported_by": "device" },
        // Every command has the same agent id, so an earlier one is not the caller.
        Cause::Actor(actor) if is_own && **actor == *caller && caller.origin == Origin::Mcp => fields! { "by": "you" },
        Cause::Actor(actor) => actor_fields(actor),
    });
    fields.extend(qualifiers(entry));
    fields
}

/// Returns who acted. A client's own word has a key to itself, so that it cannot pass for a token, a rule or the operator.
pub(super) fn actor_fields(actor: &Actor) -> Fields {
    let mut fields = fields! { "by": actor.describe() };
    for (key, text) in [("calls_itself", &actor.client_name), ("rule", &actor.rule)] {
        if let Some(text) = text {
            fields.insert(key.into(), text.clone().into());
        }
    }
    fields
}

/// Returns whatever is unusual about an entry.
pub(super) fn qualifiers(entry: &Entry) -> Fields {
    let mut fields = match entry.timing {
        Timing::Exact => Fields::new(),
        Timing::After(time) => fields! { "changed_sometime_after": time.to_local_string() },
        Timing::FirstSeen => fields! { "first_seen": true },
    };
    if entry.timing != Timing::Exact && entry.cause != Cause::Device {
        fields.insert("may_have_been_so_already".into(), true.into());
    }
    if let Some(outcome) = &entry.outcome {
        fields.insert("outcome".into(), (**outcome).into());
    }
    if entry.skipped > 0 {
        fields.insert("earlier_not_kept".into(), entry.skipped.into());
    }
    fields
}

/// Returns a state as the list of devices shows it, where a door is open or closed.
fn state_value(session: &Session, device: &str, name: &str, value: Value) -> Value {
    state_meaning(session, device, name, &value).map_or(value, Value::from)
}

/// Returns the words for a state, if its name alone leaves open what true means.
pub(crate) fn state_meaning(session: &Session, device: &str, name: &str, value: &Value) -> Option<String> {
    let state = value.as_bool()?;
    let registry = session.registry();
    let entry = registry.get(device);
    let hello = entry.and_then(|entry| entry.hello.as_deref());
    let mut words = meaning(session, device, hello, name, state)?.into_owned();
    if let Some(entry) = entry {
        entry.secrets().hide_in_text(&mut words);
    }
    Some(words)
}

/// Returns a number without the `.0` of a whole one.
pub(super) fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value.abs() < 1e15 { (value as i64).into() } else { value.into() }
}

pub(super) fn period_time(seconds: i64) -> String {
    Time::from(seconds.saturating_mul(1000)).to_local_string()
}
