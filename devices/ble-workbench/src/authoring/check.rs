//! Tries a profile on a capture.

use bmahs_ble::radio::{Characteristic, Error, Properties};
use bmahs_ble_decode::{
    Decoded, Field, Selector,
    profile::{Command, Profile, Source, Step},
};
use serde::Serialize;
use serde_json::Value;

use crate::evidence::Recording;

#[derive(Debug, PartialEq, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    /// The part of the profile.
    pub part: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    /// The capture cannot tell.
    Untested,
}

/// An error is a failure.
type Judgement = Result<(Verdict, String), String>;

/// Returns what the capture says of each part of the profile.
pub fn check(profile: &Profile, recording: &Recording) -> Vec<Finding> {
    let advertisement = recording.capture.device.advertisement();
    let mut judged = vec![("match".to_owned(), check_rules(profile, recording))];
    for (payload, fields) in &profile.broadcasts {
        let missing = || Ok((Verdict::Untested, "the captured advertisement has no such data".into()));
        let judgement = payload.of(&advertisement).map_or_else(missing, |data| decode_all(fields, [data].into_iter()));
        judged.push((format!("advertisement {payload}"), judgement));
    }
    let with_table = |judge: &dyn Fn() -> Judgement| match recording.capture.services {
        Some(_) => judge(),
        None => Ok((Verdict::Untested, "the capture has no GATT table".into())),
    };
    for source in &profile.sources {
        judged.push((format!("readings {}", source.characteristic), with_table(&|| check_source(source, recording))));
    }
    for command in &profile.commands {
        judged
            .push((format!("operation {}", command.operation.name), with_table(&|| check_command(command, recording))));
    }
    let finding = |(part, judgement): (String, Judgement)| {
        let (verdict, detail) = judgement.unwrap_or_else(|detail| (Verdict::Fail, detail));
        Finding { verdict, part, detail }
    };
    judged.into_iter().map(finding).collect()
}

fn check_rules(profile: &Profile, recording: &Recording) -> Judgement {
    let device = &recording.capture.device;
    let (address, mut advertisement) = (device.address(), device.advertisement());
    if profile.rules.is_empty() {
        return Ok((Verdict::Untested, "it has no rules, so the configuration must give it to a peripheral".into()));
    } else if profile.matches(address, &advertisement) {
        return Ok((Verdict::Pass, "a rule holds for the advertisement".into()));
    }
    advertisement.service_uuids.extend(recording.table.services.iter().map(|service| service.uuid));
    if profile.matches(address, &advertisement) {
        return Ok((Verdict::Pass, "a rule holds once the GATT table is known, as it is after `ble add`".into()));
    }
    Err(format!("no rule holds for the peripheral, which calls itself {:?}", device.shown_name()))
}

fn check_source(source: &Source, recording: &Recording) -> Judgement {
    let gives = |it: Properties| it.readable() || it.subscribable();
    let handle = find(recording, &source.characteristic, gives, "be read, and does not notify")?.handle;
    let notes =
        recording.capture.notifications.iter().filter(|note| Some(&*note.characteristic) == recording.name_at(handle));
    decode_all(&source.fields, recording.read_at(handle).into_iter().chain(notes.map(|note| &*note.value)))
}

fn check_command(command: &Command, recording: &Recording) -> Judgement {
    let writable = |selector| find(recording, selector, Properties::writable, "be written");
    let notifying = |selector| find(recording, selector, Properties::subscribable, "notify");
    for script in command.script.iter() {
        script.writes.iter().try_for_each(|selector| writable(selector).map(drop))?;
        script.receives.iter().try_for_each(|selector| notifying(selector).map(drop))?;
    }
    // Only reads before the first write can be tried, since a capture writes nothing.
    let (mut tried, mut wrote) = (0, false);
    for step in &command.steps {
        match step {
            Step::Write { characteristic, response, .. } => {
                let (bit, how) = match response {
                    Some(false) => (Properties::WRITE_WITHOUT_RESPONSE, "be written without a response"),
                    Some(true) => (Properties::WRITE, "be written with a response"),
                    None => (Properties::WRITE | Properties::WRITE_WITHOUT_RESPONSE, "be written"),
                };
                find(recording, characteristic, |it| it.any(bit), how)?;
                wrote = true;
            }
            Step::Receive { characteristic, .. } => _ = notifying(characteristic)?,
            Step::Read { characteristic, reply } => {
                let handle = find(recording, characteristic, Properties::readable, "be read")?.handle;
                if let Some(value) = recording.read_at(handle).ok().filter(|_| !wrote) {
                    reply.check(value).map_err(|error| Error::from(error).to_string())?;
                    tried += 1;
                }
            }
            Step::Wait(_) => tried += 1,
        }
    }
    Ok(if command.script.is_none() && tried == command.steps.len() {
        (Verdict::Pass, "the captured values fit".into())
    } else {
        (Verdict::Untested, "its characteristics fit, but the capture cannot show what it does".into())
    })
}

fn find<'a>(
    recording: &'a Recording,
    selector: &Selector,
    able: impl Fn(Properties) -> bool,
    what: &str,
) -> Result<&'a Characteristic, String> {
    let found = recording.table.find(selector).map_err(|error| error.to_string())?;
    if able(found.properties) { Ok(found) } else { Err(format!("characteristic {selector} cannot {what}")) }
}

/// Every value must decode. The detail has the range of each field, for a person to judge.
fn decode_all<'a>(fields: &[Field], values: impl Iterator<Item = &'a [u8]>) -> Judgement {
    let (mut ranges, mut count) = (vec![None::<(Value, Value)>; fields.len()], 0);
    for value in values {
        let shown = || hex::encode(&value[..value.len().min(32)]);
        let decoded =
            Decoded::from_fields(fields, value).map_err(|error| format!("of the value {}: {error}", shown()))?;
        for ((reading, field), range) in decoded.readings.into_iter().zip(fields).zip(&mut ranges) {
            let unbounded = || Field { min: None, max: None, ..field.clone() }.decode(value).unwrap_or_default();
            if reading.value.is_null() && !unbounded().is_null() {
                return Err(format!("`{}` is {} in the value {}, outside its range", field.name, unbounded(), shown()));
            } else if !reading.value.is_null() {
                let (low, high) = range.get_or_insert_with(|| (reading.value.clone(), reading.value.clone()));
                if reading.value.as_f64() < low.as_f64() {
                    *low = reading.value;
                } else if reading.value.as_f64() > high.as_f64() {
                    *high = reading.value;
                }
            }
        }
        count += 1;
    }
    let show = |(field, range): (&Field, Option<(Value, Value)>)| {
        let range = range.map_or("not available".into(), |(low, high)| {
            if low == high { format!("{:.70}", low.to_string()) } else { format!("{low} to {high}") }
        });
        format!("{} {range} {}", field.name, field.unit.as_deref().unwrap_or_default()).trim_end().to_owned()
    };
    let ranges: Vec<_> = fields.iter().zip(ranges).map(show).collect();
    Ok(match count {
        0 => (Verdict::Untested, "the capture has no value of it".into()),
        1 => (Verdict::Pass, ranges.join(", ")),
        _ => (Verdict::Pass, format!("{count} values: {}", ranges.join(", "))),
    })
}
