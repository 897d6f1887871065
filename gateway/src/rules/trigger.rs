//! Checking a new rule's trigger against its device, and telling its maker how it will be watched.

use std::{collections::BTreeSet, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Event, Failure, GatewayReason, Hello, Kind};
use jiff::SignedDuration;
use serde_json::Value;

use super::{
    crossing::Side,
    rule::{Condition, EventTrigger, ReadingTrigger, When},
    watch,
};
use crate::{
    directory::DeviceHandle,
    journal::Happening,
    look,
    meaning::meaning,
    registry::Entry,
    session::Session,
    text::{self, fold},
    values::{CompactValue, read_operation},
};

const MAX_CANDIDATES: usize = 24;
/// A value that is older than this is read anew.
const MAX_AGE: Duration = Duration::from_secs(2);

/// Refuses a trigger that could never fire, or whose device the owner may not read. It fixes the device by its id.
pub(super) async fn check(session: &Session, when: &mut When, context: &Context) -> Result<(), Failure> {
    let Some(name) = when.watched_device() else { return Ok(()) };
    let device = session.resolve(name, context).await?;
    let hello = device.hello(&context.cancel).await?;
    if !device.entry(|entry| look::may_see_values(session, entry))? {
        let message = "You may not read this device, so no rule of yours can watch it.";
        return Err(Failure::gateway(GatewayReason::Policy, message));
    }
    match when {
        When::Reading(trigger) => {
            let is_readable = |entry: &Entry| entry.device.is_some() || look::permitted_read(session, entry).is_some();
            if !hello.notifies && !device.entry(is_readable)? {
                let message = "The device has no events and no read-only `status`, so no rule can follow its readings.";
                return Err(Failure::bad_arg(message));
            }
            trigger.device = device.id.to_string();
            watch::refresh(session, &device.id, MAX_AGE).await;
            check_reading(session, &device, &hello, trigger)
        }
        When::Event(trigger) if !hello.notifies || trigger.event == Event::READINGS => {
            Err(Failure::bad_arg("The device sends no such event. Give a `reading` with above, below or equals."))
        }
        When::Event(trigger) => {
            trigger.device = device.id.to_string();
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Returns what the maker should know of a trigger that has just begun to be watched.
pub(super) async fn notes(session: &Session, when: &When) -> Vec<String> {
    let Some(id) = when.watched_id() else { return Vec::new() };
    match when {
        When::Reading(trigger) => {
            watch::refresh(session, &id, MAX_AGE).await;
            reading_notes(session, trigger)
        }
        When::Event(trigger) => event_note(session, trigger).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// Refuses a reading that the device lacks, or a condition that it could never meet. It gives `equals` the reading's type.
fn check_reading(
    session: &Session,
    device: &DeviceHandle,
    hello: &Hello,
    trigger: &mut ReadingTrigger,
) -> Result<(), Failure> {
    let values = session.gateway.directory.values.of(&device.id);
    let declared = read_operation(hello).map(|read| &read.returns[..]).unwrap_or_default();
    let mut names: BTreeSet<_> = values.all().iter().map(|value| value.name().to_owned()).collect();
    names.extend(declared.iter().map(|field| field.name.clone()));
    if let Some(local_device) = device.entry(|entry| entry.device.clone())? {
        names.extend(local_device.readings());
    }
    if !names.contains(&trigger.reading) {
        let message = format!(
            "The device has no reading {:?} so far. Use a candidate only if it is what you mean.",
            trigger.reading
        );
        let named = names.iter().map(|name| ([name.as_str()], text::brief(name, 80)));
        return Err(
            Failure::bad_arg(message).with("candidates", text::nearest(&trigger.reading, named, MAX_CANDIDATES))
        );
    }

    // The list of devices shows a door as open or closed, and a caller will say the same.
    if let Condition::Equals(wanted) = &mut trigger.condition
        && let Some(word) = wanted.as_str().map(fold)
    {
        for state in [true, false] {
            if meaning(session, &device.id, Some(hello), &trigger.reading, state)
                .is_some_and(|shown| fold(&shown) == word)
            {
                *wanted = state.into();
            }
        }
    }

    let kind = match values.get(&trigger.reading).map(|stored| &stored.value) {
        Some(CompactValue::Bool(_)) => Some(Kind::Bool),
        Some(CompactValue::Number(_)) => Some(Kind::Number),
        Some(CompactValue::Text(_)) => Some(Kind::String),
        Some(CompactValue::Structure(_)) => Some(Kind::Object),
        Some(CompactValue::Null) | None => {
            declared.iter().find(|field| field.name == trigger.reading).map(|field| field.kind)
        }
    };
    match kind {
        Some(kind) => fit_condition(&mut trigger.condition, kind).map_err(Failure::bad_arg),
        None => Ok(()),
    }
}

/// Gives the value of `equals` the type of the reading, if that loses nothing. Fails if the condition could never hold.
fn fit_condition(condition: &mut Condition, kind: Kind) -> Result<(), &'static str> {
    let Condition::Equals(wanted) = condition else {
        let is_number = matches!(kind, Kind::Int | Kind::Number);
        return if is_number { Ok(()) } else { Err("That reading is no number. Use `equals`.") };
    };
    if kind == Kind::String {
        return if wanted.is_string() { Ok(()) } else { Err("That reading is a text, so `equals` must be one.") };
    }
    if let Value::String(text) = wanted
        && let Ok(meant) = serde_json::from_str(&text.to_lowercase())
    {
        *wanted = meant;
    }
    match kind {
        Kind::Bool if !wanted.is_boolean() => Err("That reading is true or false, so `equals` must be one of those."),
        Kind::Int | Kind::Number if !wanted.is_number() => Err("That reading is a number, so `equals` must be one."),
        _ => Ok(()),
    }
}

fn reading_notes(session: &Session, trigger: &ReadingTrigger) -> Vec<String> {
    let value = watch::usable_value(session, &trigger.device, &trigger.reading);
    let state = value.and_then(|value| Some((trigger.condition.side_of(&value)?, value.value.to_json())));
    let mut notes = vec![match state {
        Some((Side::Holds, value)) => format!(
            "The condition already holds, with {}. The rule runs only after it has ceased to, and holds again.",
            text::json(&value, false)
        ),
        Some((_, value)) => format!("The value is now {}.", text::json(&value, false)),
        None => "The value is not known now. The rule runs when it is seen to change.".to_owned(),
    }];
    let registry = session.registry();
    let readable = registry.get(&trigger.device).filter(|entry| look::permitted_read(session, entry).is_some());
    if let Some(interval) = readable.and_then(watch::read_interval) {
        notes.push(format!("The device is read every {:#}.", SignedDuration::from_secs(interval.as_secs() as i64)));
    }
    notes
}

/// No hello declares events, so a name can only be compared with those that the device has sent lately.
fn event_note(session: &Session, trigger: &EventTrigger) -> Option<String> {
    let registry = session.registry();
    let mut names = BTreeSet::new();
    for (_, record) in registry.journal.from(0) {
        if record.event == Happening::Reported && *record.device == *trigger.device {
            names.extend(super::events::event_names(&record.fields()).map(str::to_owned));
        }
    }
    if names.iter().any(|name| fold(name) == fold(&trigger.event)) {
        return None;
    }
    let mut note = "The device has not been heard to send that event, so its name could not be checked.".to_owned();
    if !names.is_empty() {
        let names: Vec<_> = names.into_iter().take(MAX_CANDIDATES).collect();
        note += &format!(" It has sent {}.", text::json(&names, false));
    }
    Some(note)
}
