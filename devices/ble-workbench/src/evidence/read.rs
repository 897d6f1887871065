//! Reads and checks an evidence file, in one pass.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    io::{BufRead, Read as _},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble_decode::yaml::Flaw;
use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use uuid::Uuid;

use super::{Capture, Cleanup, Incident, Kind, Note, Read, SCHEMA, Subscribed, canonical};

/// A GATT table of 65,535 attributes fits.
const MAX_LINE: usize = 16 << 20;
pub const MAX_EVENTS: u64 = 5_000_000;
const SOURCE_KEYS: [&str; 5] = ["blea_version", "platform", "python", "bleak_version", "backend"];

pub fn read(mut input: impl BufRead) -> Result<Capture, Flaw> {
    let (mut reader, mut line) = (Reader::default(), String::new());
    for number in 1.. {
        line.clear();
        let length = input.by_ref().take(MAX_LINE as u64 + 1).read_line(&mut line);
        let taken = match length.map_err(|error| (Some(number), bmahs_ble::text::unreadable(&error)))? {
            0 => break,
            1..=MAX_LINE => reader.take(line.trim_start_matches('\u{feff}').trim_ascii()),
            _ => Err(format!("the line is longer than {} MiB", MAX_LINE >> 20)),
        };
        taken.map_err(|message| (Some(number), message))?;
    }
    reader.finish().map_err(|message| (None, message))
}

/// BLEA's four spellings of some bytes, of which `hex` is enough.
#[derive(Deserialize)]
pub(super) struct Spelt<'a> {
    #[serde(borrow)]
    hex: Text<'a>,
    length: Option<usize>,
    #[serde(borrow)]
    base64: Option<Text<'a>>,
    #[serde(borrow)]
    utf8: Option<Text<'a>>,
}

/// Serde borrows a `Cow` only where it is a field of its own.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// What every line has, and all of a notification. Those are nearly all of a large file, so they are parsed only once.
#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    schema_version: Text<'a>,
    #[serde(borrow)]
    capture_id: Text<'a>,
    sequence: u64,
    #[serde(borrow)]
    timestamp: Text<'a>,
    kind: Kind,
    #[serde(borrow)]
    data: Option<Datum<'a>>,
}

#[derive(Deserialize)]
struct Datum<'a> {
    #[serde(borrow)]
    characteristic: Option<Text<'a>>,
    #[serde(borrow)]
    value: Option<Spelt<'a>>,
}

#[derive(Deserialize)]
struct Summary {
    status: String,
    complete: bool,
    event_count: u64,
    event_counts: BTreeMap<Kind, u64>,
    observation: Option<Observation>,
}

#[derive(Deserialize)]
struct Observation {
    #[serde(default)]
    subscriptions: Vec<Subscribed>,
    cleanup: Option<Cleanup>,
}

#[derive(Default)]
struct Reader {
    capture: Capture,
    events: u64,
    counts: BTreeMap<Kind, u64>,
    /// Each spelling of a characteristic is worked out once.
    names: HashMap<Box<str>, Arc<str>>,
    ended: bool,
}

impl Spelt<'_> {
    pub(super) fn bytes(&self) -> Result<Vec<u8>, String> {
        let mut bytes = vec![0; self.hex.0.len() / 2];
        hex::decode_to_slice(&*self.hex.0, &mut bytes).map_err(|_| "a value's `hex` is not pairs of hex digits")?;
        let odd = if self.length.is_some_and(|length| length != bytes.len()) {
            "length"
        } else if self.base64.as_ref().is_some_and(|text| text.0 != BASE64_STANDARD.encode(&bytes)) {
            "base64"
        } else if self.utf8.as_ref().is_some_and(|text| text.0 != String::from_utf8_lossy(&bytes)) {
            "utf8"
        } else {
            return Ok(bytes);
        };
        Err(format!("a value's `{odd}` disagrees with its `hex`"))
    }
}

impl Reader {
    fn take(&mut self, text: &str) -> Result<(), String> {
        if text.is_empty() {
            return Ok(());
        }
        let line: Line = serde_json::from_str(text).map_err(|error| error.to_string().replace("line 1 ", ""))?;
        let at = self.check_envelope(&line)?;
        let datum = || match &line.data {
            Some(Datum { characteristic: Some(name), value }) if !name.0.is_empty() => {
                Ok((&*name.0, value.as_ref().map(Spelt::bytes).transpose()?))
            }
            _ => Err("`data.characteristic` is missing".to_owned()),
        };
        if line.kind == Kind::Notification {
            let (name, value) = datum()?;
            let (characteristic, value) = (self.name(name), value.ok_or("`data.value` is missing")?.into());
            self.capture.notifications.push(Note { at, timestamp: (*line.timestamp.0).into(), characteristic, value });
            return Ok(());
        }
        let event: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        check_bytes(&event)?;
        match line.kind {
            Kind::Manifest => check_manifest(&event)?,
            Kind::Advertisement => self.capture.device = part(&event, "/device")?,
            Kind::Profile => self.capture.services = Some(part(&event, "/data/services")?),
            Kind::Read => {
                let (name, value) = datum()?;
                let outcome = match part(&event, "/data/ok")? {
                    true => Ok(value.ok_or("`data.value` is missing")?),
                    false => Err(part(&event, "/data/error")?),
                };
                self.capture.reads.push(Read { characteristic: canonical(name), outcome });
            }
            Kind::Error => self.capture.errors.push(part::<Incident>(&event, "/data")?),
            Kind::Summary => self.end(part(&event, "/data")?)?,
            Kind::Notification => {}
        }
        Ok(())
    }

    fn check_envelope(&mut self, line: &Line) -> Result<Timestamp, String> {
        self.events += 1;
        *self.counts.entry(line.kind).or_default() += 1;
        if line.schema_version.0 != SCHEMA {
            return Err(format!("`schema_version` is {:?}, and only {SCHEMA:?} is known", line.schema_version.0));
        }
        if line.sequence != self.events {
            return Err(format!("`sequence` is {} where {} is due", line.sequence, self.events));
        }
        if self.events > MAX_EVENTS {
            return Err(format!("a capture may have {MAX_EVENTS} events at most"));
        }
        if self.ended || (line.kind == Kind::Manifest) != (self.events == 1) {
            return Err("the manifest must be the first event, and the summary the last".into());
        }
        if self.events == 1 {
            Uuid::parse_str(&line.capture_id.0).map_err(|_| "`capture_id` is not a UUID")?;
            self.capture.id = line.capture_id.0.to_string();
        } else if line.capture_id.0 != self.capture.id {
            return Err("`capture_id` is not that of the first line".into());
        }
        let at = line.timestamp.0.parse().ok().filter(|_| line.timestamp.0.ends_with('Z'));
        at.ok_or_else(|| "`timestamp` must be a UTC time such as 2026-01-31T12:00:00.000Z".into())
    }

    fn name(&mut self, spelling: &str) -> Arc<str> {
        if let Some(name) = self.names.get(spelling) {
            return name.clone();
        }
        self.names.entry(spelling.into()).or_insert(canonical(spelling).into()).clone()
    }

    fn end(&mut self, summary: Summary) -> Result<(), String> {
        if !["complete", "complete_with_failures", "failed"].contains(&&*summary.status) || !summary.complete {
            return Err("the summary needs `complete: true` and a known `status`".into());
        }
        if summary.event_count != self.events || summary.event_counts != self.counts {
            return Err("the summary's counts are not those of the file".into());
        }
        if let Some(Observation { subscriptions, cleanup }) = summary.observation {
            if subscriptions.iter().any(|it| !it.ok && it.error.is_none()) {
                return Err("a failed subscription has no `error`".into());
            }
            if cleanup.as_ref().is_some_and(|cleanup| !cleanup.adds_up()) {
                return Err("the counts in `cleanup` do not add up".into());
            }
            (self.capture.subscriptions, self.capture.cleanup) = (subscriptions, cleanup);
        }
        (self.capture.status, self.ended) = (summary.status, true);
        Ok(())
    }

    fn finish(self) -> Result<Capture, String> {
        let count = |kind| self.counts.get(&kind).copied().unwrap_or(0);
        match (count(Kind::Advertisement), count(Kind::Profile)) {
            _ if self.events == 0 => Err("it is empty".into()),
            _ if !self.ended => Err("it has no summary, so the capture did not finish or the file was cut".into()),
            (0, _) => Err("it has no advertisement, so its peripheral was never heard".into()),
            (1, 0 | 1) => Ok(self.capture),
            _ => Err("it must have one advertisement, and one profile at most".into()),
        }
    }
}

fn part<T: DeserializeOwned>(event: &Value, pointer: &str) -> Result<T, String> {
    let name = pointer[1..].replace('/', ".");
    let value = event.pointer(pointer).ok_or_else(|| format!("`{name}` is missing"))?;
    T::deserialize(value).map_err(|error| format!("in `{name}`: {error}"))
}

fn check_manifest(event: &Value) -> Result<(), String> {
    SOURCE_KEYS.iter().try_for_each(|key| part::<Value>(event, &format!("/source/{key}")).map(drop))?;
    part::<serde_json::Map<_, _>>(event, "/data/parameters")?;
    part::<bool>(event, "/data/read_only")?.then_some(()).ok_or_else(|| "`data.read_only` must be true".into())
}

fn check_bytes(value: &Value) -> Result<(), String> {
    match value {
        Value::Object(_) if super::is_bytes(value) => {
            Spelt::deserialize(value).map_err(|error| error.to_string())?.bytes().map(drop)
        }
        Value::Object(members) => members.values().try_for_each(check_bytes),
        Value::Array(items) => items.iter().try_for_each(check_bytes),
        _ => Ok(()),
    }
}
