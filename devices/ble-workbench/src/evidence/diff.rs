//! What differs between two captures, in BLEA's paths and counts.

use std::{path::Path, thread};

use bmahs_protocol::{Fields, fields};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Attribute, Capture, SCHEMA, numbered};
use crate::{
    blea::{self, Bytes, is_bytes, tally},
    problem::{Problem, Reason},
    results::RecordedNotification,
};

const RSSI_TOLERANCE: f64 = 5.0;
const IGNORED: [&str; 11] = [
    "capture_id",
    "timestamp",
    "source.blea_version",
    "source.platform",
    "source.python",
    "source.bleak_version",
    "source.backend",
    "manifest.data.parameters",
    "summary.data",
    "notification.timestamp",
    "observe.sample_duration_seconds",
];

/// These options say what counts as a change, and what follows from one.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiffOptions {
    /// It is in dBm, and is 5 unless given.
    pub rssi_tolerance: Option<f64>,
    pub strict_rssi: bool,
    pub allow_different_devices: bool,
    pub fail_on_change: bool,
}

/// This is BLEA's result. It borrows the notifications, since a million may differ.
#[derive(Serialize)]
pub struct Diff<'a> {
    /// This has the status, and says what was compared and how.
    #[serde(flatten)]
    pub(crate) preamble: Fields,
    pub summary: ChangeCounts,
    pub changes: Changes<'a>,
    pub exit_code: u8,
}

#[derive(Clone, Copy, Serialize)]
pub struct ChangeCounts {
    pub added: usize,
    pub removed: usize,
    pub changed: usize,
    pub unchanged: usize,
    total: usize,
}

#[derive(Default, Serialize)]
pub struct Changes<'a> {
    pub added: Vec<Change<'a>>,
    pub removed: Vec<Change<'a>>,
    pub changed: Vec<Change<'a>>,
    #[serde(skip)]
    unchanged: usize,
}

#[derive(Serialize)]
pub struct Change<'a> {
    /// This is a JSON Pointer.
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Side<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Side<'a>>,
    #[serde(flatten)]
    rssi: Option<Box<Fields>>,
}

/// A side is what one of the two captures has at a path.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Side<'a> {
    Json(Box<Value>),
    Text(&'a str),
    Bytes(Bytes<'a>),
    Notification { characteristic: &'a str, value: Bytes<'a> },
}

/// Reads two captures side by side.
pub fn load_both(before: &Path, after: &Path) -> Result<[Capture; 2], Problem> {
    thread::scope(|scope| {
        let thread = scope.spawn(|| Capture::load(after));
        let before = Capture::load(before)?;
        let after = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok([before, after])
    })
}

/// Compares two captures.
pub fn diff<'a>(before: &'a Capture, after: &'a Capture, options: DiffOptions) -> Result<Diff<'a>, Problem> {
    let tolerance = if options.strict_rssi { 0.0 } else { options.rssi_tolerance.unwrap_or(RSSI_TOLERANCE) };
    if !(0.0..f64::INFINITY).contains(&tolerance) {
        return Err(Problem::config("The RSSI tolerance must be a number, 0 or more."));
    }
    let old = &before.device;
    let new = &after.device;
    let same_device = old.identifier.to_lowercase() == new.identifier.to_lowercase();
    if !same_device && !options.allow_different_devices {
        let message = "These are captures of different devices. To compare them anyway, allow different devices.";
        return Err(Problem::config(message)
            .with("before_identifier", &*old.identifier)
            .with("after_identifier", &*new.identifier));
    }

    let mut changes = Changes::default();
    if same_device {
        changes.unchanged += 1;
    } else {
        changes.record(
            "/device/identifier".into(),
            Some(Side::Text(&old.identifier)),
            Some(Side::Text(&new.identifier)),
        );
    }
    changes.compare_rssi(old.rssi, new.rssi, tolerance);
    changes.compare("", &tree(before), &tree(after));
    changes.compare_notifications(&before.notifications, &after.notifications);
    for list in changes.lists() {
        list.sort_by(|a, b| a.path.cmp(&b.path));
    }

    let summary = changes.counts();
    let preamble = fields! {
        "ok": true,
        "operation": "diff",
        "diff_schema_version": SCHEMA,
        "schema_version": SCHEMA,
        "status": summary.status(),
        "has_changes": summary.has_changes(),
        "before": describe(before),
        "after": describe(after),
        "policy": fields! {
            "rssi_tolerance_dbm": tolerance,
            "strict_rssi": options.strict_rssi,
            "allow_different_devices": options.allow_different_devices,
            "ignored_fields": IGNORED,
        },
    };
    let exit_code =
        if options.fail_on_change && summary.has_changes() { Reason::AssertionFailed.exit_code() } else { 0 };
    Ok(Diff { preamble, summary, changes, exit_code })
}

fn describe(capture: &Capture) -> Fields {
    fields! {
        "path": capture.path.to_string_lossy(),
        "capture_id": capture.id,
        "identifier": capture.device.identifier,
    }
}

impl ChangeCounts {
    /// Returns BLEA's word for the whole comparison.
    pub fn status(&self) -> &'static str {
        if self.has_changes() { "changed" } else { "identical" }
    }

    fn has_changes(&self) -> bool {
        self.total > self.unchanged
    }
}

impl<'a> Changes<'a> {
    /// Returns the lists of what was added, removed and changed.
    pub fn lists(&mut self) -> [&mut Vec<Change<'a>>; 3] {
        [&mut self.added, &mut self.removed, &mut self.changed]
    }

    fn counts(&self) -> ChangeCounts {
        ChangeCounts {
            added: self.added.len(),
            removed: self.removed.len(),
            changed: self.changed.len(),
            unchanged: self.unchanged,
            total: self.added.len() + self.removed.len() + self.changed.len() + self.unchanged,
        }
    }

    fn record(&mut self, path: String, before: Option<Side<'a>>, after: Option<Side<'a>>) {
        let list = match (&before, &after) {
            (None, _) => &mut self.added,
            (_, None) => &mut self.removed,
            _ => &mut self.changed,
        };
        list.push(Change { path, before, after, rssi: None });
    }

    fn compare_rssi(&mut self, before: Option<i16>, after: Option<i16>, tolerance: f64) {
        let delta = before.zip(after).map(|(before, after)| f64::from(after) - f64::from(before));
        let is_near = match delta {
            Some(delta) => delta.abs() <= tolerance,
            None => before == after,
        };
        if is_near {
            self.unchanged += 1;
            return;
        }
        self.changed.push(Change {
            path: "/advertisement/rssi".into(),
            before: Some(side(before.into())),
            after: Some(side(after.into())),
            rssi: Some(Box::new(fields! { "delta_dbm": delta, "tolerance_dbm": tolerance })),
        });
    }

    fn compare(&mut self, path: &str, before: &Value, after: &Value) {
        if let (Value::Object(old), Value::Object(new)) = (before, after)
            && !is_bytes(before)
        {
            self.compare_objects(path, old, new);
        } else if before == after {
            self.unchanged += 1;
        } else {
            self.record(path.into(), Some(side(before.clone())), Some(side(after.clone())));
        }
    }

    fn compare_objects(&mut self, path: &str, old: &Fields, new: &Fields) {
        for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
            let path = format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
            match (old.get(key), new.get(key)) {
                (Some(old), Some(new)) => self.compare(&path, old, new),
                (old, new) => self.record(path, old.cloned().map(side), new.cloned().map(side)),
            }
        }
    }

    fn compare_notifications(&mut self, before: &'a [RecordedNotification], after: &'a [RecordedNotification]) {
        for index in 0..before.len().max(after.len()) {
            let path = |leaf| format!("/notifications/sequence/{index}{leaf}");
            let (Some(old), Some(new)) = (before.get(index), after.get(index)) else {
                self.record(
                    path(""),
                    before.get(index).map(notification_side),
                    after.get(index).map(notification_side),
                );
                continue;
            };
            if old.characteristic == new.characteristic {
                self.unchanged += 1;
            } else {
                self.record(
                    path("/characteristic"),
                    Some(Side::Text(&old.characteristic)),
                    Some(Side::Text(&new.characteristic)),
                );
            }
            if old.value == new.value {
                self.unchanged += 1;
            } else {
                self.record(path("/value"), Some(Side::Bytes(Bytes(&old.value))), Some(Side::Bytes(Bytes(&new.value))));
            }
        }
    }
}

fn side<'a>(value: Value) -> Side<'a> {
    Side::Json(Box::new(value))
}

fn notification_side(notification: &RecordedNotification) -> Side<'_> {
    Side::Notification { characteristic: &notification.characteristic, value: Bytes(&notification.value) }
}

/// Returns all that is compared, but for the identifier, the RSSI and the notifications themselves.
fn tree(capture: &Capture) -> Value {
    let device = blea::device(&capture.device.advertiser());
    let counts = tally(capture.notifications.iter().map(|notification| &*notification.characteristic));
    json!({
        "advertisement": {
            "name": device["name"],
            "local_name": device["local_name"],
            "tx_power": device["tx_power"],
            "service_uuids": set(&capture.device.service_uuids),
            "manufacturer_data": device["manufacturer_data"],
            "service_data": device["service_data"],
        },
        "profile": { "services": attributes(capture.services.as_deref().unwrap_or_default(), Level::Service) },
        "reads": reads(capture),
        "notifications": { "count": capture.notifications.len(), "counts": counts },
        "errors": errors(capture),
    })
}

fn reads(capture: &Capture) -> Fields {
    let keys = numbered(capture.reads.iter().map(|read| read.characteristic.as_str()));
    let mut entries = Fields::new();
    for (key, read) in keys.into_iter().zip(&capture.reads) {
        let mut entry = json!({ "characteristic": read.characteristic, "ok": read.outcome.is_ok() });
        match &read.outcome {
            Ok(value) => entry["value"] = blea::bytes(value),
            Err(error) => entry["error"] = json!({ "reason": error.reason(), "exit_code": error.exit_code() }),
        }
        entries.insert(key, entry);
    }
    entries
}

fn errors(capture: &Capture) -> Fields {
    let mut entries = Fields::new();
    for (index, recorded) in capture.errors.iter().enumerate() {
        let entry = json!({
            "operation": recorded.operation,
            "characteristic": recorded.characteristic,
            "reason": recorded.error.reason(),
            "exit_code": recorded.error.exit_code(),
        });
        entries.insert(index.to_string(), entry);
    }
    entries
}

#[derive(Clone, Copy)]
enum Level {
    Service,
    Characteristic,
    Descriptor,
}

fn attributes(list: &[Attribute], level: Level) -> Fields {
    let mut list: Vec<_> = list.iter().collect();
    list.sort_by_key(|attribute| attribute.handle);
    let keys = numbered(list.iter().map(|attribute| attribute.uuid.as_str()));
    let mut entries = Fields::new();
    for (key, attribute) in keys.into_iter().zip(list) {
        let mut entry = json!({
            "uuid": attribute.uuid,
            "uuid_namespace": attribute.uuid_namespace,
            "handle": attribute.handle,
            "description": attribute.description,
        });
        match level {
            Level::Service => {
                entry["characteristics"] = attributes(&attribute.characteristics, Level::Characteristic).into();
            }
            Level::Characteristic => {
                entry["properties"] = set(&attribute.properties).into();
                entry["descriptors"] = attributes(&attribute.descriptors, Level::Descriptor).into();
            }
            Level::Descriptor => {}
        }
        entries.insert(key, entry);
    }
    entries
}

/// Writes a list as an object, so that its order does not count as a change.
fn set(members: &[String]) -> Fields {
    members.iter().map(|member| (member.clone(), true.into())).collect()
}
