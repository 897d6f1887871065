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

/// What was asked for, as the manifest records it.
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

pub struct Writer {
    path: PathBuf,
    may_replace: bool,
    file: BufWriter<NamedTempFile>,
    /// The first error, after which nothing more is written.
    written: io::Result<()>,
    id: Uuid,
    counts: BTreeMap<Kind, u64>,
    redactor: Option<Redactor>,
    parameters: Parameters,
    device: Value,
    reads: [usize; 2],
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
            reads: [0; 2],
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

    pub fn advertisement(&mut self, device: Fields) {
        self.device = json!(device);
        self.add(Kind::Advertisement, fields! { "device": device });
    }

    pub fn profile(&mut self, profile: Fields) {
        let mut profile = Value::from(profile);
        sort_attributes(&mut profile);
        self.add(Kind::Profile, fields! { "data": profile });
    }

    pub fn read(&mut self, name: &str, outcome: Result<&Value, &Problem>) {
        self.reads[usize::from(outcome.is_err())] += 1;
        let data = match outcome {
            Ok(value) => json!({ "characteristic": name, "ok": true, "value": value }),
            Err(error) => {
                self.failures.push(json!({ "operation": "read", "characteristic": name, "ok": false, "error": error }));
                json!({ "characteristic": name, "ok": false, "error": error })
            }
        };
        self.add(Kind::Read, fields! { "data": data });
    }

    pub fn notification(&mut self, timestamp: &Value, name: &str, value: &Value) {
        self.add(
            Kind::Notification,
            fields! { "timestamp": timestamp, "data": { "characteristic": name, "value": value } },
        );
    }

    /// `error` is BLEA's error object.
    pub fn error(&mut self, operation: &str, name: Option<&str>, error: impl Serialize) {
        let mut data = fields! { "operation": operation, "error": error };
        data.extend(name.map(|name| ("characteristic".to_owned(), name.into())));
        self.failures.push(data.clone().into());
        self.add(Kind::Error, fields! { "data": data });
    }

    /// Saves the file, and gives the result of `capture`. `outcome` is the number of readable characteristics and what
    /// was observed, or else the stage at which the capture ended and why.
    pub fn finish(mut self, outcome: Result<(usize, Option<Fields>), (&str, Problem)>) -> Result<Fields, Problem> {
        let fatal = outcome.as_ref().err().map(|(stage, problem)| {
            self.error(stage, None, problem);
            problem.clone()
        });
        let (readable, observation) = outcome.unwrap_or_default();
        let ([successes, failures], Parameters { read_offset, max_reads, timeout, .. }) =
            (self.reads, self.parameters.clone());
        let end = read_offset + successes + failures;
        let remaining = readable.saturating_sub(end);
        let reads =
            fields! { "attempted_count": successes + failures, "success_count": successes, "failure_count": failures };
        let mut page = fields! { "offset": read_offset, "limit": max_reads };
        page.extend(reads.clone());
        page.extend(fields! { "remaining_count": remaining, "next_offset": (remaining > 0).then_some(end), "has_more": remaining > 0 });
        let status = match (&fatal, &self.failures[..]) {
            (Some(_), _) => "failed",
            (None, []) => "complete",
            (None, _) => "complete_with_failures",
        };
        let mut counts = self.counts.clone();
        counts.insert(Kind::Summary, 1);
        let events: u64 = counts.values().sum();
        let both = fields! { "status": status, "event_count": events, "read_page": page, "read_summary": reads, "observation": observation };
        let mut summary = fields! { "complete": true, "event_counts": counts, "failure_count": self.failures.len(), "failures": self.failures };
        summary.extend(both.clone());
        self.add(Kind::Summary, fields! { "data": summary });

        let mut result = fields! { "ok": true, "operation": "capture", "capture_id": self.id, "device": self.device };
        result.extend(both);
        result.extend(
            fields! { "operation_timeout_seconds": timeout, "timeout_scope": "per_backend_operation", "exit_code": 0 },
        );
        fatal.iter().for_each(|problem| problem.fail(&mut result));
        self.redactor.iter().for_each(|redactor| redactor.scrub_fields(&mut result));
        let path = self.path.clone();
        let is_saved = self.save(fatal.is_none()).map_err(|error| unsaved(&path, &error))?;
        result.insert("output".into(), is_saved.then(|| path.to_string_lossy()).into());
        Ok(result)
    }

    fn add(&mut self, kind: Kind, mut event: Fields) {
        self.redactor.iter().for_each(|redactor| redactor.scrub_fields(&mut event));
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

    /// A capture that failed does not take the place of an earlier one, which may be good.
    fn save(self, succeeded: bool) -> io::Result<bool> {
        self.written?;
        let file = self.file.into_inner()?;
        file.as_file().sync_all()?;
        let saved =
            if self.may_replace && succeeded { file.persist(&self.path) } else { file.persist_noclobber(&self.path) };
        match saved {
            Err(failure) if !succeeded && failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            saved => saved.map(|_| true).map_err(|failure| failure.error),
        }
    }
}

impl Formatter for Ascii {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        fragment.encode_utf16().try_for_each(|unit| match unit {
            0..0x7f => writer.write_all(&[unit as u8]),
            _ => write!(writer, "\\u{unit:04x}"),
        })
    }
}

fn sort_attributes(owner: &mut Value) {
    for key in ["services", "characteristics", "descriptors"] {
        if let Some(Value::Array(list)) = owner.get_mut(key) {
            list.sort_by_cached_key(|it| (it["uuid"].to_string(), it["handle"].as_u64()));
            list.iter_mut().for_each(sort_attributes);
        }
    }
}

fn unsaved(path: &Path, why: &dyn std::fmt::Display) -> Problem {
    Problem::config(format!("The capture cannot be saved as {}: {why}.", path.display()))
        .with("path", path.to_string_lossy())
}
