//! What differs between two captures, in BLEA's paths and counts.

use std::{path::Path, thread};

use bmahs_protocol::{Fields, fields};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Attribute, Capture, Note, SCHEMA, is_bytes, numbered};
use crate::{
    blea::{self, Bytes, tally},
    problem::{Problem, Reason},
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    /// In dBm; 5 unless given.
    pub rssi_tolerance: Option<f64>,
    pub strict_rssi: bool,
    pub allow_different_devices: bool,
    pub fail_on_change: bool,
}

/// BLEA's result. It borrows the notifications, since a million may differ.
#[derive(Serialize)]
pub struct Diff<'a> {
    #[serde(flatten)]
    pub head: Fields,
    pub changes: Changes<'a>,
    pub exit_code: u8,
}

#[derive(Default, Serialize)]
pub struct Changes<'a> {
    pub added: Vec<Change<'a>>,
    pub removed: Vec<Change<'a>>,
    pub changed: Vec<Change<'a>>,
    #[serde(skip)]
    pub unchanged: usize,
}

#[derive(Serialize)]
pub struct Change<'a> {
    /// A JSON Pointer.
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Side<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Side<'a>>,
    #[serde(flatten)]
    rssi: Option<Box<Fields>>,
}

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
        let second = scope.spawn(|| Capture::load(after));
        Ok([Capture::load(before)?, second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?])
    })
}

pub fn diff<'a>(before: &'a Capture, after: &'a Capture, rules: Rules) -> Result<Diff<'a>, Problem> {
    let tolerance = if rules.strict_rssi { 0.0 } else { rules.rssi_tolerance.unwrap_or(RSSI_TOLERANCE) };
    if !(0.0..f64::INFINITY).contains(&tolerance) {
        return Err(Problem::config("The RSSI tolerance must be a number, 0 or more."));
    }
    let (old, new) = (&before.device, &after.device);
    let same_device = old.identifier.to_lowercase() == new.identifier.to_lowercase();
    if !same_device && !rules.allow_different_devices {
        let message = "These are captures of different devices. To compare them anyway, allow different devices.";
        return Err(Problem::config(message)
            .with("before_identifier", &*old.identifier)
            .with("after_identifier", &*new.identifier));
    }

    let mut changes = Changes::default();
    changes
        .leaf(same_device, || ("/device/identifier".into(), Side::Text(&old.identifier), Side::Text(&new.identifier)));
    let delta = old.rssi.zip(new.rssi).map(|(old, new)| f64::from(new) - f64::from(old));
    let near = delta.map_or(old.rssi == new.rssi, |delta| delta.abs() <= tolerance);
    changes.leaf(near, || ("/advertisement/rssi".into(), side(old.rssi.into()), side(new.rssi.into())));
    if let Some(change) = changes.changed.last_mut().filter(|_| !near) {
        change.rssi = Some(Box::new(fields! { "delta_dbm": delta, "tolerance_dbm": tolerance }));
    }
    changes.compare("", &tree(before), &tree(after));
    changes.compare_notifications(&before.notifications, &after.notifications);
    changes.lists().into_iter().for_each(|list| list.sort_by(|a, b| a.path.cmp(&b.path)));

    let [added, removed, changed] = changes.lists().map(|list| list.len());
    let differences = added + removed + changed;
    let about = |it: &Capture| json!({ "path": it.path.to_string_lossy(), "capture_id": it.id, "identifier": it.device.identifier });
    let head = fields! {
        "ok": true,
        "operation": "diff",
        "diff_schema_version": SCHEMA,
        "schema_version": SCHEMA,
        "status": if differences > 0 { "changed" } else { "identical" },
        "has_changes": differences > 0,
        "before": about(before),
        "after": about(after),
        "policy": fields! {
            "rssi_tolerance_dbm": tolerance,
            "strict_rssi": rules.strict_rssi,
            "allow_different_devices": rules.allow_different_devices,
            "ignored_fields": IGNORED,
        },
        "summary": fields! {
            "added": added,
            "removed": removed,
            "changed": changed,
            "unchanged": changes.unchanged,
            "total": differences + changes.unchanged,
        },
    };
    let exit_code =
        if rules.fail_on_change && differences > 0 { Problem::new(Reason::AssertionFailed, "").exit_code() } else { 0 };
    Ok(Diff { head, changes, exit_code })
}

impl<'a> Changes<'a> {
    pub fn lists(&mut self) -> [&mut Vec<Change<'a>>; 3] {
        [&mut self.added, &mut self.removed, &mut self.changed]
    }

    fn record(&mut self, path: String, before: Option<Side<'a>>, after: Option<Side<'a>>) {
        let list = match (&before, &after) {
            (None, _) => &mut self.added,
            (_, None) => &mut self.removed,
            _ => &mut self.changed,
        };
        list.push(Change { path, before, after, rssi: None });
    }

    fn leaf(&mut self, equal: bool, change: impl FnOnce() -> (String, Side<'a>, Side<'a>)) {
        if equal {
            self.unchanged += 1;
        } else {
            let (path, before, after) = change();
            self.record(path, Some(before), Some(after));
        }
    }

    fn compare(&mut self, path: &str, before: &Value, after: &Value) {
        let (Some(old), Some(new), false) = (before.as_object(), after.as_object(), is_bytes(before)) else {
            return self.leaf(before == after, || (path.into(), side(before.clone()), side(after.clone())));
        };
        for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
            let path = format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
            match (old.get(key), new.get(key)) {
                (Some(old), Some(new)) => self.compare(&path, old, new),
                (old, new) => self.record(path, old.cloned().map(side), new.cloned().map(side)),
            }
        }
    }

    fn compare_notifications(&mut self, before: &'a [Note], after: &'a [Note]) {
        let whole =
            |note: &'a Note| Side::Notification { characteristic: &note.characteristic, value: Bytes(&note.value) };
        for index in 0..before.len().max(after.len()) {
            let path = |leaf| format!("/notifications/sequence/{index}{leaf}");
            let (old, new) = match (before.get(index), after.get(index)) {
                (Some(old), Some(new)) => (old, new),
                (old, new) => {
                    self.record(path(""), old.map(whole), new.map(whole));
                    continue;
                }
            };
            let names = || (path("/characteristic"), Side::Text(&old.characteristic), Side::Text(&new.characteristic));
            self.leaf(old.characteristic == new.characteristic, names);
            let values = || (path("/value"), Side::Bytes(Bytes(&old.value)), Side::Bytes(Bytes(&new.value)));
            self.leaf(old.value == new.value, values);
        }
    }
}

fn side<'a>(value: Value) -> Side<'a> {
    Side::Json(Box::new(value))
}

/// All that is compared, but for the identifier, the RSSI and the notifications themselves.
fn tree(capture: &Capture) -> Value {
    let device = blea::device(&capture.device.advertiser());
    let names = numbered(capture.reads.iter().map(|read| &*read.characteristic));
    let reads = names.into_iter().zip(&capture.reads).map(|(key, read)| {
        let name = &read.characteristic;
        let entry = match &read.outcome {
            Ok(value) => json!({ "characteristic": name, "ok": true, "value": Bytes(value) }),
            Err(error) => {
                let error = json!({ "reason": error.reason(), "exit_code": error.exit_code() });
                json!({ "characteristic": name, "ok": false, "error": error })
            }
        };
        (key, entry)
    });
    let errors = capture.errors.iter().enumerate().map(|(index, it)| {
        let (reason, exit_code) = (it.error.reason(), it.error.exit_code());
        let entry = json!({ "operation": it.operation, "characteristic": it.characteristic, "reason": reason, "exit_code": exit_code });
        (index.to_string(), entry)
    });
    let counts = tally(capture.notifications.iter().map(|note| &*note.characteristic));
    json!({
        "advertisement": {
            "name": device["name"],
            "local_name": device["local_name"],
            "tx_power": device["tx_power"],
            "service_uuids": set(&capture.device.service_uuids),
            "manufacturer_data": device["manufacturer_data"],
            "service_data": device["service_data"],
        },
        "profile": { "services": attributes(capture.services.as_deref().unwrap_or_default(), 0) },
        "reads": reads.collect::<Fields>(),
        "notifications": { "count": capture.notifications.len(), "counts": counts },
        "errors": errors.collect::<Fields>(),
    })
}

fn attributes(list: &[Attribute], depth: u8) -> Fields {
    let mut list: Vec<_> = list.iter().collect();
    list.sort_by_key(|it| it.handle);
    let entry = |it: &&Attribute| {
        let mut entry = fields! {
            "uuid": it.uuid, "uuid_namespace": it.uuid_namespace, "handle": it.handle, "description": it.description,
        };
        entry.extend(match depth {
            0 => fields! { "characteristics": attributes(&it.characteristics, 1) },
            1 => fields! { "properties": set(&it.properties), "descriptors": attributes(&it.descriptors, 2) },
            _ => Fields::new(),
        });
        Value::from(entry)
    };
    numbered(list.iter().map(|it| &*it.uuid)).into_iter().zip(list.iter().map(entry)).collect()
}

fn set(members: &[String]) -> Fields {
    members.iter().map(|member| (member.clone(), true.into())).collect()
}
