//! Tries a profile on a capture.

use bmahs_ble::radio::{Characteristic, Error, Properties};
use bmahs_ble_decode::{
    Decoded, Field, Selector,
    profile::{Command, Profile, Source, Step},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::evidence::Recording;

/// A finding is what a capture says of one part of a profile.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub part: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    /// The capture cannot tell.
    Untested,
}

/// A judgement is a verdict with its detail. An error is the detail of a failure.
type Judgement = Result<(Verdict, String), String>;

/// This has the lowest and the highest value that a field has had.
struct Extremes {
    low: Value,
    high: Value,
}

impl Finding {
    fn new(part: String, judgement: Judgement) -> Self {
        match judgement {
            Ok((verdict, detail)) => Self { verdict, part, detail },
            Err(detail) => Self { verdict: Verdict::Fail, part, detail },
        }
    }
}

/// Returns what the capture says of each part of the profile.
pub fn check(profile: &Profile, recording: &Recording) -> Vec<Finding> {
    let advertisement = recording.capture.device.advertisement();
    let mut findings = vec![Finding::new("match".into(), check_rules(profile, recording))];
    for (payload, fields) in &profile.broadcasts {
        let judgement = match payload.of(&advertisement) {
            Some(data) => decode_all(fields, [data]),
            None => Ok((Verdict::Untested, "the captured advertisement has no such data".into())),
        };
        findings.push(Finding::new(format!("advertisement {payload}"), judgement));
    }
    let has_table = recording.capture.services.is_some();
    let no_table = || Ok((Verdict::Untested, "the capture has no GATT table".into()));
    for source in &profile.sources {
        let judgement = if has_table { check_source(source, recording) } else { no_table() };
        findings.push(Finding::new(format!("readings {}", source.characteristic), judgement));
    }
    for command in &profile.commands {
        let judgement = if has_table { check_command(command, recording) } else { no_table() };
        findings.push(Finding::new(format!("operation {}", command.operation.name), judgement));
    }
    findings
}

fn check_rules(profile: &Profile, recording: &Recording) -> Judgement {
    let device = &recording.capture.device;
    let address = device.address();
    let mut advertisement = device.advertisement();
    if profile.rules.is_empty() {
        return Ok((Verdict::Untested, "it has no rules, so the configuration must give it to a peripheral".into()));
    }
    if profile.matches(address, &advertisement) {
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
    let read = recording.read_at(handle).ok();
    decode_all(&source.fields, read.into_iter().chain(recording.notified_at(handle)))
}

fn check_command(command: &Command, recording: &Recording) -> Judgement {
    let writable = |selector: &Selector| find(recording, selector, Properties::writable, "be written");
    let notifying = |selector: &Selector| find(recording, selector, Properties::subscribable, "notify");
    if let Some(script) = &command.script {
        let is_present = |selector: &Selector| find(recording, selector, |_| true, "be found").is_ok();
        for alternatives in &script.writes {
            writable(&alternatives.choose(is_present))?;
        }
        for alternatives in &script.receives {
            notifying(&alternatives.choose(is_present))?;
        }
        for abort in &script.on_abort {
            writable(&abort.write)?;
        }
    }
    // Only reads before the first write can be tried, since a capture writes nothing.
    let mut tried = 0;
    let mut wrote = false;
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
                if !wrote && let Ok(value) = recording.read_at(handle) {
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

/// Returns the characteristic, if its properties allow what the profile does with it.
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
fn decode_all<'a>(fields: &[Field], values: impl IntoIterator<Item = &'a [u8]>) -> Judgement {
    let mut ranges: Vec<Option<Extremes>> = fields.iter().map(|_| None).collect();
    let mut count = 0;
    for value in values {
        let shown = || hex::encode(&value[..value.len().min(32)]);
        let decoded =
            Decoded::from_fields(fields, value).map_err(|error| format!("of the value {}: {error}", shown()))?;
        for ((reading, field), range) in decoded.readings.into_iter().zip(fields).zip(&mut ranges) {
            if !reading.value.is_null() {
                widen(range, reading.value);
                continue;
            }
            let unbounded = Field { min: None, max: None, ..field.clone() }.decode(value).unwrap_or_default();
            if !unbounded.is_null() {
                return Err(format!("`{}` is {unbounded} in the value {}, outside its range", field.name, shown()));
            }
        }
        count += 1;
    }
    let ranges: Vec<_> = fields.iter().zip(ranges).map(|(field, range)| describe_range(field, range)).collect();
    Ok(match count {
        0 => (Verdict::Untested, "the capture has no value of it".into()),
        1 => (Verdict::Pass, ranges.join(", ")),
        _ => (Verdict::Pass, format!("{count} values: {}", ranges.join(", "))),
    })
}

fn widen(range: &mut Option<Extremes>, value: Value) {
    match range {
        None => *range = Some(Extremes { low: value.clone(), high: value }),
        Some(range) if value.as_f64() < range.low.as_f64() => range.low = value,
        Some(range) if value.as_f64() > range.high.as_f64() => range.high = value,
        Some(_) => {}
    }
}

fn describe_range(field: &Field, range: Option<Extremes>) -> String {
    let range = match range {
        None => "not available".into(),
        Some(Extremes { low, high }) if low == high => format!("{:.70}", low.to_string()),
        Some(Extremes { low, high }) => format!("{low} to {high}"),
    };
    let unit = field.unit.as_deref().unwrap_or_default();
    format!("{} {range} {unit}", field.name).trim_end().to_owned()
}
