//! Writes a capture as it is taken. The file gets its name only once it is whole.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use bmahs_ble_decode::Address;
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json, ser::Formatter};
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::{Folder, Kind, SCHEMA, files::EXTENSION, redact::Redactor};
use crate::{blea, problem::Problem};

/// These parameters are what was asked for, as the manifest records it.
#[derive(Clone, Debug, Serialize)]
pub struct Parameters {
    pub selector: String,
    pub service_uuid: Option<String>,
    pub max_reads: usize,
    pub read_offset: usize,
    pub observe_duration: f64,
    pub timeout: f64,
    pub redact_identifiers: bool,
}

/// This tells of a capture that ran to its end.
#[derive(Default)]
pub struct Completed {
    /// The peripheral has this many readable characteristics.
    pub(crate) readable: usize,
    /// This is what the summary says of the subscriptions, if they began.
    pub(crate) observation: Option<Fields>,
}

/// This tells at which stage a capture ended early, and why.
pub struct Aborted {
    pub stage: &'static str,
    pub problem: Problem,
}

/// A writer saves the events of one capture.
pub struct Writer {
    path: PathBuf,
    may_replace: bool,
    file: BufWriter<NamedTempFile>,
    /// This keeps the first error, after which nothing more is written.
    written: io::Result<()>,
    id: Uuid,
    counts: BTreeMap<Kind, u64>,
    redactor: Option<Redactor>,
    parameters: Parameters,
    device: Value,
    successful_reads: usize,
    failed_reads: usize,
    failures: Vec<Value>,
}

/// BLEA's reader ends a line at a raw U+2028, among others, so all beyond ASCII is escaped.
struct Ascii;

impl Writer {
    /// Fails now, before any time is spent, if the file could not be saved. `address` is what redaction removes.
    pub fn start(
        path: &Path,
        may_replace: bool,
        parameters: Parameters,
        backend: &str,
        address: Option<Address>,
    ) -> Result<Self, Problem> {
        let path = std::path::absolute(path).map_err(|error| unsaved(path, &error))?;
        if !Folder::Captures.holds(&path.to_string_lossy()) {
            return Err(Problem::config(format!("The name of a capture must end in {EXTENSION}.")));
        }
        if path.is_dir() || (!may_replace && path.symlink_metadata().is_ok()) {
            return Err(Problem::config("That name is taken, and a capture is never overwritten. Choose another."));
        }
        let file = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => unsaved(&path, &"its folder does not exist"),
            kind => unsaved(&path, &kind),
        })?;
        let mut writer = Self {
            path,
            may_replace,
            file: BufWriter::new(file),
            written: Ok(()),
            id: Uuid::new_v4(),
            counts: BTreeMap::new(),
            redactor: parameters.redact_identifiers.then(|| Redactor::new(address)),
            parameters,
            device: Value::Null,
            successful_reads: 0,
            failed_reads: 0,
            failures: Vec::new(),
        };
        let source = json!({
            "blea_version": null,
            "platform": format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
            "python": null,
            "bleak_version": null,
            "backend": backend,
            "program": concat!("bmahs-mcp ", env!("CARGO_PKG_VERSION")),
        });
        let data = json!({ "parameters": writer.parameters, "read_only": true });
        writer.add(Kind::Manifest, fields! { "source": source, "data": data });
        Ok(writer)
    }

    pub(crate) fn advertisement(&mut self, device: Fields) {
        self.device = json!(device);
        self.add(Kind::Advertisement, fields! { "device": device });
    }

    pub(crate) fn profile(&mut self, profile: Fields) {
        let mut profile = Value::from(profile);
        sort_attributes(&mut profile);
        self.add(Kind::Profile, fields! { "data": profile });
    }

    pub(crate) fn read(&mut self, name: &str, outcome: Result<&Value, &Problem>) {
        let data = match outcome {
            Ok(value) => {
                self.successful_reads += 1;
                json!({ "characteristic": name, "ok": true, "value": value })
            }
            Err(error) => {
                self.failed_reads += 1;
                self.failures.push(json!({ "operation": "read", "characteristic": name, "ok": false, "error": error }));
                json!({ "characteristic": name, "ok": false, "error": error })
            }
        };
        self.add(Kind::Read, fields! { "data": data });
    }

    pub(crate) fn notification(&mut self, timestamp: &Value, name: &str, value: &Value) {
        let data = json!({ "characteristic": name, "value": value });
        self.add(Kind::Notification, fields! { "timestamp": timestamp, "data": data });
    }

    /// Records that an operation failed. `error` is written as BLEA's error object.
    pub(crate) fn error(&mut self, operation: &str, name: Option<&str>, error: impl Serialize) {
        let mut data = fields! { "operation": operation, "error": error };
        if let Some(name) = name {
            data.insert("characteristic".into(), name.into());
        }
        self.failures.push(data.clone().into());
        self.add(Kind::Error, fields! { "data": data });
    }

    /// Saves the file, and returns the result of `capture`.
    pub fn finish(mut self, outcome: Result<Completed, Aborted>) -> Result<Fields, Problem> {
        let mut fatal = None;
        let completed = match outcome {
            Ok(completed) => completed,
            Err(Aborted { stage, problem }) => {
                self.error(stage, None, &problem);
                fatal = Some(problem);
                Completed::default()
            }
        };
        let summary = self.add_summary(completed, fatal.is_some());

        let mut result = fields! { "ok": true, "operation": "capture", "capture_id": self.id, "device": self.device };
        result.extend(summary);
        result.extend(fields! {
            "operation_timeout_seconds": self.parameters.timeout,
            "timeout_scope": "per_backend_operation",
            "exit_code": 0,
        });
        if let Some(problem) = &fatal {
            blea::put_failure(&mut result, problem);
        }
        self.redact(&mut result);
        let path = self.path.clone();
        let is_saved = self.save(fatal.is_none()).map_err(|error| unsaved(&path, &error))?;
        result.insert("output".into(), is_saved.then(|| path.to_string_lossy()).into());
        Ok(result)
    }

    /// Writes the last event, and returns the part of it that the result of `capture` repeats.
    fn add_summary(&mut self, completed: Completed, was_aborted: bool) -> Fields {
        let attempted = self.successful_reads + self.failed_reads;
        let reads = fields! {
            "attempted_count": attempted,
            "success_count": self.successful_reads,
            "failure_count": self.failed_reads,
        };
        let end = self.parameters.read_offset + attempted;
        let remaining = completed.readable.saturating_sub(end);
        let mut page = fields! { "offset": self.parameters.read_offset, "limit": self.parameters.max_reads };
        page.extend(reads.clone());
        page.extend(fields! {
            "remaining_count": remaining,
            "next_offset": (remaining > 0).then_some(end),
            "has_more": remaining > 0,
        });

        let status = if was_aborted {
            "failed"
        } else if self.failures.is_empty() {
            "complete"
        } else {
            "complete_with_failures"
        };
        let mut counts = self.counts.clone();
        counts.insert(Kind::Summary, 1);
        let repeated = fields! {
            "status": status,
            "event_count": counts.values().sum::<u64>(),
            "read_page": page,
            "read_summary": reads,
            "observation": completed.observation,
        };
        let mut summary = fields! {
            "complete": true,
            "event_counts": counts,
            "failure_count": self.failures.len(),
            "failures": self.failures,
        };
        summary.extend(repeated.clone());
        self.add(Kind::Summary, fields! { "data": summary });
        repeated
    }

    fn redact(&self, fields: &mut Fields) {
        if let Some(redactor) = &self.redactor {
            redactor.scrub_fields(fields);
        }
    }

    fn add(&mut self, kind: Kind, mut event: Fields) {
        self.redact(&mut event);
        *self.counts.entry(kind).or_default() += 1;
        let sequence: u64 = self.counts.values().sum();
        event.entry("timestamp").or_insert_with(|| blea::timestamp(Timestamp::now()).into());
        event.extend(fields! { "schema_version": SCHEMA, "capture_id": self.id, "sequence": sequence, "kind": kind });
        let mut event = Value::from(event);
        event.sort_all_objects();
        if self.written.is_ok() {
            let written = event.serialize(&mut serde_json::Serializer::with_formatter(&mut self.file, Ascii));
            self.written = written.map_err(io::Error::from).and_then(|()| self.file.write_all(b"\n"));
        }
    }

    /// Returns true if the file was saved. A capture that failed does not replace an earlier one, which may be good.
    fn save(self, succeeded: bool) -> io::Result<bool> {
        self.written?;
        let file = self.file.into_inner()?;
        file.as_file().sync_all()?;
        let saved =
            if self.may_replace && succeeded { file.persist(&self.path) } else { file.persist_noclobber(&self.path) };
        match saved {
            Ok(_) => Ok(true),
            Err(failure) if !succeeded && failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(failure) => Err(failure.error),
        }
    }
}

impl Formatter for Ascii {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        for unit in fragment.encode_utf16() {
            match unit {
                0..0x7f => writer.write_all(&[unit as u8])?,
                _ => write!(writer, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

fn sort_attributes(owner: &mut Value) {
    for key in ["services", "characteristics", "descriptors"] {
        if let Some(Value::Array(list)) = owner.get_mut(key) {
            list.sort_by_cached_key(|it| (it["uuid"].to_string(), it["handle"].as_u64()));
            for attribute in list {
                sort_attributes(attribute);
            }
        }
    }
}

fn unsaved(path: &Path, why: &dyn std::fmt::Display) -> Problem {
    Problem::config(format!("The capture cannot be saved as {}: {why}.", path.display()))
        .with("path", path.to_string_lossy())
}
