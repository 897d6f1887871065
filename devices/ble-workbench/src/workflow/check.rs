//! Assertions on the output of a step.

use std::fmt;

use bmahs_ble_decode::{Decoded, Field, brief_uuid, parse_uuid};
use bmahs_protocol::Fields;
use serde_json::Value;
use uuid::Uuid;

use crate::{
    blea,
    decode::Decoder,
    results::{Advertiser, Notification, Output},
};

#[derive(Debug)]
pub enum Check {
    Value(Pattern),
    MinLength(usize),
    MinServices(usize),
    /// This counts all notifications, or those that match the pattern.
    Notifications(Count, Option<Pattern>),
    LastNotification(Vec<Pattern>),
    /// This compares one key of BLEA's `cleanup` object.
    Cleanup(&'static str, Value),
    /// Every value that has this reading is in range, and at least one has it.
    Reading(String, Range),
    Advertisement(AdvertisementCheck),
}

#[derive(Debug)]
pub enum AdvertisementCheck {
    Name(String),
    Rssi(Range),
    Service(Uuid),
    ManufacturerData(u16, Vec<Pattern>),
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

/// Returns what is wrong by the first check that fails. `fields`, if there are any, replace the known layout.
pub fn first_mismatch(output: &Output, checks: &[Check], fields: &[Field]) -> Option<String> {
    let notifications = notification_values(output);
    checks.iter().find_map(|check| check.verify(output, notifications.as_deref(), fields).err())
}

impl Check {
    fn verify(&self, output: &Output, notifications: Option<&[&[u8]]>, fields: &[Field]) -> Result<(), String> {
        let value = single_value(output).unwrap_or_default();
        let values = notifications.unwrap_or_default();
        match self {
            Self::Value(pattern) => expect_match("the value", Some(value), std::slice::from_ref(pattern)),
            Self::MinLength(least) => Count::AtLeast(*least).check("bytes", value.len()),
            Self::MinServices(least) => {
                let found = match output {
                    Output::Inspection(inspection) => inspection.body.table.totals.services,
                    _ => 0,
                };
                Count::AtLeast(*least).check("services", found)
            }
            Self::Notifications(count, None) => count.check("notifications", values.len()),
            Self::Notifications(count, Some(pattern)) => {
                let matching = values.iter().filter(|value| pattern.matches(value)).count();
                count.check(&format!("notifications {pattern}"), matching)
            }
            Self::LastNotification(patterns) => expect_match("the last notification", values.last().copied(), patterns),
            Self::Cleanup(key, wanted) => {
                let cleanup = output.ending().map(|ending| blea::cleanup(&ending.cleanup)).unwrap_or_default();
                let found = cleanup.get(*key).unwrap_or(&Value::Null);
                expect(found == wanted, format_args!("cleanup's {key} to be {wanted}"), found)
            }
            Self::Reading(name, range) if fields.is_empty() => expect_reading(name, range, known_readings(output)),
            Self::Reading(name, range) => {
                let decoder = Decoder::Profile(fields.into());
                let decode = |value| decoder.decode(value);
                match notifications {
                    Some(values) => expect_reading(name, range, values.iter().copied().map(decode)),
                    None => expect_reading(name, range, single_value(output).map(decode)),
                }
            }
            Self::Advertisement(check) => match output {
                Output::Advertisement(device, _) => check.verify(device),
                _ => Err("nothing was heard".into()),
            },
        }
    }
}

impl AdvertisementCheck {
    fn verify(&self, device: &Advertiser) -> Result<(), String> {
        match self {
            Self::Name(name) => {
                let found = device.local_name.as_deref().or(device.name.as_deref()).unwrap_or_default();
                expect(found == name, format_args!("the name {name:?}"), format_args!("{found:?}"))
            }
            Self::Rssi(range) => range.check("rssi", &device.rssi.into()),
            Self::Service(uuid) => {
                let found: Vec<Uuid> = device.service_uuids.iter().filter_map(|text| parse_uuid(text)).collect();
                let brief: Vec<_> = found.iter().copied().map(brief_uuid).collect();
                expect(found.contains(uuid), format_args!("the service {}", brief_uuid(*uuid)), format!("{brief:?}"))
            }
            Self::ManufacturerData(id, patterns) => {
                let found = device.manufacturer_data.get(id).map(Vec::as_slice);
                expect_match(&format!("the manufacturer data of {id:#06x}"), found, patterns)
            }
            Self::ServiceData(uuid, patterns) => {
                let found = device.service_data.get(&uuid.to_string()).map(Vec::as_slice);
                expect_match(&format!("the service data of {}", brief_uuid(*uuid)), found, patterns)
            }
        }
    }
}

/// Returns the value that the step read, read back or waited for.
fn single_value<'o>(output: &'o Output) -> Option<&'o [u8]> {
    match output {
        Output::Read(read) => Some(&read.body.data.bytes),
        Output::Notification(notification) => Some(&notification.data.bytes),
        Output::ReplayedNotification(replayed) => Some(&replayed.recorded.value),
        _ => Some(&output.read_back()?.as_ref().ok()?.bytes),
    }
}

fn live_notifications<'o>(output: &'o Output) -> Option<&'o [Notification]> {
    match output {
        Output::Subscription(collected) => Some(&collected.notifications),
        Output::Exchange(collected) => Some(&collected.notifications),
        _ => None,
    }
}

/// Returns the value of each notification, if the step collects any.
fn notification_values<'o>(output: &'o Output) -> Option<Vec<&'o [u8]>> {
    if let Output::ReplayedSubscription(_, notifications) = output {
        return Some(notifications.iter().map(|replayed| &*replayed.recorded.value).collect());
    }
    Some(live_notifications(output)?.iter().map(|notification| notification.data.bytes.as_slice()).collect())
}

/// Decodes each value by its known layout. What an exchange reads back is only its own command, so that is left out.
fn known_readings<'o>(output: &'o Output) -> Box<dyn Iterator<Item = Option<Decoded>> + 'o> {
    if let Some(notifications) = live_notifications(output) {
        return Box::new(notifications.iter().map(|notification| notification.data.decoded.clone()));
    }
    let decoded = match output {
        Output::ReplayedSubscription(_, notifications) => {
            return Box::new(notifications.iter().map(|replayed| replayed.decoded()));
        }
        Output::Read(read) => read.body.data.decoded.clone(),
        Output::Notification(notification) => notification.data.decoded.clone(),
        Output::ReplayedNotification(replayed) => replayed.decoded(),
        Output::Advertisement(_, decoded) => decoded.clone(),
        _ => match output.read_back() {
            Some(Ok(data)) => data.decoded.clone(),
            _ => None,
        },
    };
    Box::new(std::iter::once(decoded))
}

fn expect_reading(name: &str, range: &Range, values: impl IntoIterator<Item = Option<Decoded>>) -> Result<(), String> {
    let mut is_found = false;
    let mut other_names = Vec::new();
    for decoded in values {
        let Some(decoded) = decoded else {
            return Err(format!("expected a reading named {name}, but a value could not be decoded"));
        };
        let readings = by_name(decoded);
        match readings.get(name) {
            Some(value) => {
                range.check(name, value)?;
                is_found = true;
            }
            None => other_names = readings.keys().cloned().collect(),
        }
    }
    expect(is_found, format_args!("a reading named {name}"), format_args!("{other_names:?}"))
}

/// Returns the value of each reading and each event.
fn by_name(decoded: Decoded) -> Fields {
    let mut values = Fields::new();
    for reading in decoded.readings {
        values.insert(reading.name.into(), reading.value);
    }
    for event in decoded.events {
        values.insert(event.name.into(), event.event.into());
    }
    values
}

impl Pattern {
    fn matches(&self, value: &[u8]) -> bool {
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
                if let Some(min) = *min {
                    let holds = number.is_some_and(|number| number >= min);
                    expect(holds, format_args!("{name} to be at least {min}"), found)?;
                }
                if let Some(max) = *max {
                    let holds = number.is_some_and(|number| number <= max);
                    expect(holds, format_args!("{name} to be at most {max}"), found)?;
                }
                Ok(())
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

fn expect_match(what: &str, value: Option<&[u8]>, patterns: &[Pattern]) -> Result<(), String> {
    let value = value.ok_or_else(|| format!("expected {what}, but there is none"))?;
    let Some(pattern) = patterns.iter().find(|pattern| !pattern.matches(value)) else { return Ok(()) };
    let found = match pattern {
        Pattern::Hex(_) | Pattern::HexContains(_) => hex::encode(value),
        _ => format!("{:?}", String::from_utf8_lossy(value)),
    };
    Err(format!("expected {what} {pattern}, but got {found}"))
}

fn expect(holds: bool, wanted: impl fmt::Display, found: impl fmt::Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("expected {wanted}, but got {found}")) }
}
