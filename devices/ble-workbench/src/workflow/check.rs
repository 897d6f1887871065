//! Assertions on what a step saw.

use std::{borrow::Cow, fmt, iter};

use bmahs_ble_decode::{Decoded, Field, brief_uuid};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    blea::Readings,
    evidence::{Answer, Device},
    meaning::Meaning,
};

#[derive(Debug)]
pub enum Check {
    Value(Pattern),
    MinLength(usize),
    Services(usize),
    /// How many there are, or how many fit the pattern.
    Notifications(Count, Option<Pattern>),
    Final(Vec<Pattern>),
    Cleanup(&'static str, Value),
    /// Every value that has this reading is in range, and at least one has it.
    Reading(String, Range),
    Name(String),
    Rssi(Range),
    Service(Uuid),
    Maker(u16, Vec<Pattern>),
    ServiceData(Uuid, Vec<Pattern>),
}

#[derive(Debug)]
pub enum Pattern {
    Text(String),
    TextContains(String),
    TextEnds(String),
    Hex(Vec<u8>),
    HexContains(Vec<u8>),
}

#[derive(Clone, Copy, Debug)]
pub enum Count {
    Exactly(usize),
    AtLeast(usize),
    AtMost(usize),
}

#[derive(Debug)]
pub enum Range {
    Between(Option<f64>, Option<f64>),
    Equals(String),
}

/// What a step saw, taken from its result.
pub struct Seen<'a> {
    answer: &'a Answer<'a>,
    value: Option<Vec<u8>>,
    notifications: Option<Vec<Cow<'a, [u8]>>>,
}

impl<'a> Seen<'a> {
    pub fn new(answer: &'a Answer) -> Self {
        let result = &answer.fields;
        let bytes = |value: &Value| hex::decode(value["hex"].as_str()?).ok();
        let recorded =
            answer.notifications.as_ref().map(|notes| notes.iter().map(|it| (*it.note.value).into()).collect());
        let live = result.get("notifications").and_then(Value::as_array);
        let live = live.map(|notes| notes.iter().filter_map(|note| Some(bytes(&note["data"])?.into())).collect());
        Self {
            answer,
            value: result.get("data").or(result.get("read_back")).and_then(bytes),
            notifications: recorded.or(live),
        }
    }

    /// What is wrong by the first check that fails. `fields`, if there are any, replace the known layout.
    pub fn judge(&self, checks: &[Check], fields: &[Field]) -> Result<(), String> {
        checks.iter().try_for_each(|check| self.meets(check, fields))
    }

    fn meets(&self, check: &Check, fields: &[Field]) -> Result<(), String> {
        let value = self.value.as_deref().unwrap_or_default();
        let notes = self.notifications.as_deref().unwrap_or_default();
        let device =
            || self.answer.fields.get("device").and_then(|it| Device::deserialize(it).ok()).ok_or("nothing was heard");
        let part = |key, part| self.answer.fields.get(key).map_or(&Value::Null, |whole| &whole[part]);
        match check {
            Check::Value(pattern) => fit("the value", Some(value), std::slice::from_ref(pattern)),
            Check::MinLength(least) => Count::AtLeast(*least).check("bytes", value.len()),
            Check::Services(least) => Count::AtLeast(*least)
                .check("services", part("profile", "service_count").as_u64().unwrap_or(0) as usize),
            Check::Notifications(count, None) => count.check("notifications", notes.len()),
            Check::Notifications(count, Some(pattern)) => {
                let fitting = notes.iter().filter(|note| pattern.fits(note)).count();
                count.check(&format!("notifications {pattern}"), fitting)
            }
            Check::Final(patterns) => fit("the last notification", notes.last().map(|note| &**note), patterns),
            Check::Cleanup(key, wanted) => {
                let found = part("cleanup", key);
                expect(found == wanted, format_args!("cleanup's {key} to be {wanted}"), found)
            }
            Check::Reading(name, range) => self.reading(name, range, fields),
            Check::Name(name) => {
                let found = device()?.shown_name().to_owned();
                expect(found == *name, format_args!("the name {name:?}"), format_args!("{found:?}"))
            }
            Check::Rssi(range) => range.check("rssi", &device()?.rssi.into()),
            Check::Service(uuid) => {
                let found = device()?.advertisement().service_uuids;
                let brief: Vec<_> = found.iter().copied().map(brief_uuid).collect();
                expect(found.contains(uuid), format_args!("the service {}", brief_uuid(*uuid)), format!("{brief:?}"))
            }
            Check::Maker(id, patterns) => {
                let found = device()?.advertisement().manufacturer_data.remove(id);
                fit(&format!("the manufacturer data of {id:#06x}"), found.as_deref(), patterns)
            }
            Check::ServiceData(uuid, patterns) => {
                let found = device()?.advertisement().service_data.remove(uuid);
                fit(&format!("the service data of {}", brief_uuid(*uuid)), found.as_deref(), patterns)
            }
        }
    }

    fn reading(&self, name: &str, range: &Range, fields: &[Field]) -> Result<(), String> {
        let (mut found, mut others) = (false, Vec::new());
        for decoded in self.decoded(fields) {
            let Value::Object(readings) = decoded else {
                return Err(format!("expected a reading named {name}, but a value could not be decoded"));
            };
            match readings.get(name) {
                Some(reading) => found = range.check(name, &reading["value"]).map(|()| true)?,
                None => others = readings.into_iter().map(|(name, _)| name).collect(),
            }
        }
        expect(found, format_args!("a reading named {name}"), format_args!("{others:?}"))
    }

    /// Of each notification if the step takes any, since what an exchange reads back is only its own command.
    fn decoded<'s>(&'s self, fields: &'s [Field]) -> Box<dyn Iterator<Item = Value> + 's> {
        let (result, layout) = (&self.answer.fields, Meaning::Profile(fields.into()));
        let as_json = |decoded: Option<Decoded>| json!(decoded.as_ref().map(Readings));
        match (&self.notifications, &self.answer.notifications, result.get("notifications").and_then(Value::as_array)) {
            (Some(notes), ..) if !fields.is_empty() => {
                Box::new(notes.iter().map(move |note| as_json(layout.decode(note))))
            }
            _ if !fields.is_empty() => Box::new(self.value.iter().map(move |value| as_json(layout.decode(value)))),
            (_, Some(recorded), _) => Box::new(recorded.iter().map(move |shown| as_json(shown.decoded()))),
            (.., Some(live)) => Box::new(live.iter().map(|note| note["decoded"].clone())),
            _ => Box::new(iter::once(json!(result.get("decoded")))),
        }
    }
}

impl Pattern {
    fn fits(&self, value: &[u8]) -> bool {
        let text = || String::from_utf8_lossy(value);
        match self {
            Self::Text(whole) => text() == *whole,
            Self::TextContains(part) => text().contains(part),
            Self::TextEnds(end) => text().ends_with(end),
            Self::Hex(whole) => value == whole,
            Self::HexContains(part) => memchr::memmem::find(value, part).is_some(),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(whole) => write!(f, "to be {whole:?}"),
            Self::TextContains(part) => write!(f, "to contain {part:?}"),
            Self::TextEnds(end) => write!(f, "to end with {end:?}"),
            Self::Hex(whole) => write!(f, "to be {}", hex::encode(whole)),
            Self::HexContains(part) => write!(f, "to contain {}", hex::encode(part)),
        }
    }
}

impl Count {
    fn check(self, what: &str, found: usize) -> Result<(), String> {
        match self {
            Self::Exactly(count) => expect(found == count, format_args!("{count} {what}"), found),
            Self::AtLeast(count) => expect(found >= count, format_args!("at least {count} {what}"), found),
            Self::AtMost(count) => expect(found <= count, format_args!("at most {count} {what}"), found),
        }
    }
}

impl Range {
    fn check(&self, name: &str, found: &Value) -> Result<(), String> {
        let number = found.as_f64();
        match self {
            Self::Between(min, max) => {
                let bound = |bound: &Option<f64>, words, holds: fn(f64, f64) -> bool| {
                    let Some(bound) = *bound else { return Ok(()) };
                    let holds = number.is_some_and(|number| holds(number, bound));
                    expect(holds, format_args!("{name} to be {words} {bound}"), found)
                };
                bound(min, "at least", |number, min| number >= min)?;
                bound(max, "at most", |number, max| number <= max)
            }
            Self::Equals(wanted) => {
                let equal = match found {
                    Value::String(text) => text == wanted,
                    Value::Number(_) => wanted.parse().ok() == number,
                    _ => serde_json::from_str::<Value>(wanted).is_ok_and(|wanted| wanted == *found),
                };
                expect(equal, format_args!("{name} to be {wanted}"), found)
            }
        }
    }
}

fn fit(what: &str, value: Option<&[u8]>, patterns: &[Pattern]) -> Result<(), String> {
    let value = value.ok_or_else(|| format!("expected {what}, but there is none"))?;
    patterns.iter().find(|pattern| !pattern.fits(value)).map_or(Ok(()), |pattern| {
        let found = match pattern {
            Pattern::Hex(_) | Pattern::HexContains(_) => hex::encode(value),
            _ => format!("{:?}", String::from_utf8_lossy(value)),
        };
        expect(false, format_args!("{what} {pattern}"), found)
    })
}

fn expect(holds: bool, wanted: impl fmt::Display, found: impl fmt::Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("expected {wanted}, but got {found}")) }
}
