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

use super::{Capture, Cleanup, Kind, Read, RecordedError, SCHEMA, Subscribed, canonical};
use crate::{blea::is_bytes, results::RecordedNotification};

/// A GATT table of 65,535 attributes fits.
const MAX_LINE: usize = 16 << 20;
pub const MAX_EVENTS: u64 = 5_000_000;
const SOURCE_KEYS: [&str; 5] = ["blea_version", "platform", "python", "bleak_version", "backend"];

pub fn read(mut input: impl BufRead) -> Result<Capture, Flaw> {
    let mut reader = Reader::default();
    let mut line = String::new();
    for number in 1.. {
        line.clear();
        let length = input.by_ref().take(MAX_LINE as u64 + 1).read_line(&mut line);
        let length = length.map_err(|error| (Some(number), bmahs_ble::text::unreadable(&error)))?;
        if length == 0 {
            break;
        }
        if length > MAX_LINE {
            return Err((Some(number), format!("the line is longer than {} MiB", MAX_LINE >> 20)));
        }
        let text = line.trim_start_matches('\u{feff}').trim_ascii();
        reader.add_line(text).map_err(|message| (Some(number), message))?;
    }
    reader.finish().map_err(|message| (None, message))
}

/// This has BLEA's four spellings of some bytes, of which `hex` is enough.
#[derive(Deserialize)]
pub(super) struct EncodedBytes<'a> {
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

/// This has what every line has, and all of a notification. Notifications are nearly all of a large file, so they are
/// parsed only once.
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
    data: Option<LineData<'a>>,
}

#[derive(Deserialize)]
struct LineData<'a> {
    #[serde(borrow)]
    characteristic: Option<Text<'a>>,
    #[serde(borrow)]
    value: Option<EncodedBytes<'a>>,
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

impl EncodedBytes<'_> {
    /// Returns the bytes, if every spelling that is given agrees.
    pub(super) fn bytes(&self) -> Result<Vec<u8>, String> {
        let mut bytes = vec![0; self.hex.0.len() / 2];
        hex::decode_to_slice(&*self.hex.0, &mut bytes).map_err(|_| "a value's `hex` is not pairs of hex digits")?;
        let disagrees = |key| Err(format!("a value's `{key}` disagrees with its `hex`"));
        if self.length.is_some_and(|length| length != bytes.len()) {
            return disagrees("length");
        }
        if self.base64.as_ref().is_some_and(|text| text.0 != BASE64_STANDARD.encode(&bytes)) {
            return disagrees("base64");
        }
        if self.utf8.as_ref().is_some_and(|text| text.0 != String::from_utf8_lossy(&bytes)) {
            return disagrees("utf8");
        }
        Ok(bytes)
    }
}

impl Line<'_> {
    /// Returns the characteristic of a read or a notification, and its value if it has one.
    fn characteristic_and_value(&self) -> Result<(&str, Option<Vec<u8>>), String> {
        match &self.data {
            Some(LineData { characteristic: Some(name), value }) if !name.0.is_empty() => {
                Ok((&*name.0, value.as_ref().map(EncodedBytes::bytes).transpose()?))
            }
            _ => Err("`data.characteristic` is missing".to_owned()),
        }
    }
}

impl Reader {
    fn add_line(&mut self, text: &str) -> Result<(), String> {
        if text.is_empty() {
            return Ok(());
        }
        let line: Line = serde_json::from_str(text).map_err(|error| error.to_string().replace("line 1 ", ""))?;
        let at = self.check_envelope(&line)?;
        if line.kind == Kind::Notification {
            let (name, value) = line.characteristic_and_value()?;
            let characteristic = self.intern(name);
            let value = value.ok_or("`data.value` is missing")?.into();
            let timestamp = (*line.timestamp.0).into();
            self.capture.notifications.push(RecordedNotification { at, timestamp, characteristic, value });
            return Ok(());
        }
        let event: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        check_bytes(&event)?;
        match line.kind {
            Kind::Manifest => check_manifest(&event)?,
            Kind::Advertisement => self.capture.device = part(&event, "/device")?,
            Kind::Profile => self.capture.services = Some(part(&event, "/data/services")?),
            Kind::Read => {
                let (name, value) = line.characteristic_and_value()?;
                let is_ok: bool = part(&event, "/data/ok")?;
                let outcome =
                    if is_ok { Ok(value.ok_or("`data.value` is missing")?) } else { Err(part(&event, "/data/error")?) };
                self.capture.reads.push(Read { characteristic: canonical(name), outcome });
            }
            Kind::Error => self.capture.errors.push(part::<RecordedError>(&event, "/data")?),
            Kind::Summary => self.add_summary(part(&event, "/data")?)?,
            Kind::Notification => {}
        }
        Ok(())
    }

    /// Counts a line and checks the keys that every line has. Returns its time.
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
        match line.timestamp.0.parse() {
            Ok(at) if line.timestamp.0.ends_with('Z') => Ok(at),
            _ => Err("`timestamp` must be a UTC time such as 2026-01-31T12:00:00.000Z".into()),
        }
    }

    /// Returns the canonical name of a characteristic, which all its notifications share.
    fn intern(&mut self, spelling: &str) -> Arc<str> {
        if let Some(name) = self.names.get(spelling) {
            return name.clone();
        }
        self.names.entry(spelling.into()).or_insert(canonical(spelling).into()).clone()
    }

    fn add_summary(&mut self, summary: Summary) -> Result<(), String> {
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
            self.capture.subscriptions = subscriptions;
            self.capture.cleanup = cleanup;
        }
        self.capture.status = summary.status;
        self.ended = true;
        Ok(())
    }

    fn finish(self) -> Result<Capture, String> {
        let count = |kind| self.counts.get(&kind).copied().unwrap_or(0);
        if self.events == 0 {
            return Err("it is empty".into());
        }
        if !self.ended {
            return Err("it has no summary, so the capture did not finish or the file was cut".into());
        }
        if count(Kind::Advertisement) == 0 {
            return Err("it has no advertisement, so its peripheral was never heard".into());
        }
        if count(Kind::Advertisement) > 1 || count(Kind::Profile) > 1 {
            return Err("it must have one advertisement, and one profile at most".into());
        }
        Ok(self.capture)
    }
}

/// Reads the part of an event that a JSON Pointer names.
fn part<T: DeserializeOwned>(event: &Value, pointer: &str) -> Result<T, String> {
    let name = pointer[1..].replace('/', ".");
    let value = event.pointer(pointer).ok_or_else(|| format!("`{name}` is missing"))?;
    T::deserialize(value).map_err(|error| format!("in `{name}`: {error}"))
}

fn check_manifest(event: &Value) -> Result<(), String> {
    for key in SOURCE_KEYS {
        part::<Value>(event, &format!("/source/{key}"))?;
    }
    part::<serde_json::Map<_, _>>(event, "/data/parameters")?;
    if !part::<bool>(event, "/data/read_only")? {
        return Err("`data.read_only` must be true".into());
    }
    Ok(())
}

/// Checks that the spellings agree, for all bytes anywhere in `value`.
fn check_bytes(value: &Value) -> Result<(), String> {
    match value {
        Value::Object(_) if is_bytes(value) => {
            EncodedBytes::deserialize(value).map_err(|error| error.to_string())?.bytes().map(drop)
        }
        Value::Object(members) => members.values().try_for_each(check_bytes),
        Value::Array(items) => items.iter().try_for_each(check_bytes),
        _ => Ok(()),
    }
}
