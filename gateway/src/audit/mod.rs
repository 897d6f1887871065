//! The record of who did what: JSON Lines in the state directory, shared by every process of this user.

mod files;
mod latest;
mod lost;
mod query;
mod redact;

use std::{io, mem, path::PathBuf, sync::Arc, time::Duration};

use bmahs_protocol::{Fields, GatewayReason, Outcome, secrets::Secrets};
use bmahs_source::{Actor, Origin};
use jiff::Timestamp;
pub use latest::{Latest, Place};
pub use lost::unrecorded;
use parking_lot::Mutex;
pub use query::{Query, Tail, is_notable};
pub(crate) use redact::{hide_pins, without_secrets};
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use crate::{PeripheralIds, config::Config, text::cut};

const FORMAT_VERSION: u32 = 1;
const OK: &str = "ok";
/// This is the outcome of a control that has had no reply yet.
const SENT: &str = "sent";
/// Calls within this time share one write, which is kind to an SD card and keeps the disk out of a call's way.
const BATCH_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// This much is kept in memory while the disk refuses it. Further records are only counted.
const MAX_UNWRITTEN_BYTES: usize = 8 << 20;
const MAX_NAME_BYTES: usize = 255;
const MAX_CODE_BYTES: usize = 64;

pub struct Audit {
    dir: PathBuf,
    limit: files::SizeLimit,
    keeps_payloads: bool,
    peripheral_ids: &'static dyn PeripheralIds,
    unwritten: Mutex<Unwritten>,
    /// This lock keeps the process's records in order. It holds true if the last write failed, which is logged once.
    writing: tokio::sync::Mutex<bool>,
    wake: Notify,
}

#[derive(Default)]
struct Unwritten {
    lines: Vec<u8>,
    /// This many records were dropped, because too many were waiting.
    lost: u64,
}

/// A call as its owner asked for it.
pub struct Call<'a> {
    pub owner: &'a str,
    /// This has the names by which a person knows the owner.
    pub actor: Option<&'a Actor>,
    /// This is its id, or what was asked for if that selected none.
    pub device: &'a str,
    pub action: &'a str,
    pub args: Fields,
    pub secrets: Secrets,
}

/// Ties the record that a control was sent to the later record of how it ended.
#[derive(Serialize)]
pub struct CallId(String);

#[derive(Serialize)]
struct AuditRecord<'a> {
    v: u32,
    time: String,
    owner: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client_name: Option<&'a str>,
    device: &'a str,
    action: &'a str,
    args: Box<RawValue>,
    /// This is `ok`, `sent`, or the failure's code.
    outcome: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<&'a CallId>,
}

impl Audit {
    pub fn new(config: &Config, peripheral_ids: &'static dyn PeripheralIds) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            dir: config.state()?,
            limit: size_limit(config),
            keeps_payloads: config.audit_payloads,
            peripheral_ids,
            unwritten: Mutex::default(),
            writing: false.into(),
            wake: Notify::new(),
        }))
    }

    /// Records a call that has ended.
    pub fn record(&self, call: Call<'_>, outcome: &Outcome, duration: Duration) {
        self.record_end(call, None, outcome, duration);
    }

    /// Records that a control was sent and has no reply yet. Its end must be recorded with the id that this returns.
    pub fn record_sent(&self, call: Call<'_>) -> CallId {
        let id = CallId(format!("{:016x}", fastrand::u64(..)));
        self.push(call, Some(&id), None);
        id
    }

    /// Records a call that has ended. It has an `id` if it was recorded as sent.
    pub fn record_end(&self, call: Call<'_>, id: Option<&CallId>, outcome: &Outcome, duration: Duration) {
        self.push(call, id, Some((outcome, duration)));
    }

    /// Records what the operator did to the gateway itself, and so to no one device.
    pub fn deed(&self, owner: &str, action: &str, args: Fields) {
        let call = Call { owner, actor: None, device: "*", action, args, secrets: Secrets::default() };
        self.record(call, &Ok(Fields::new()), Duration::ZERO);
    }

    /// Writes records soon after they are made. It never finishes.
    pub async fn keep_writing(self: Arc<Self>) {
        loop {
            self.wake.notified().await;
            sleep(BATCH_DELAY).await;
            while !self.flush().await {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// Writes what has been recorded, and returns true if that worked. A failure stops no call.
    pub async fn flush(self: &Arc<Self>) -> bool {
        // It is a task of its own, so that a caller who is cancelled does not leave a write half accounted for.
        tokio::spawn(self.clone().write_unwritten()).await.unwrap_or(false)
    }

    async fn write_unwritten(self: Arc<Self>) -> bool {
        let mut has_last_write_failed = self.writing.lock().await;
        let mut batch = mem::take(&mut *self.unwritten.lock());
        if batch.lines.is_empty() && batch.lost == 0 {
            return true;
        }
        let audit = self.clone();
        let writing = spawn_blocking(move || {
            let outcome = audit.write(&mut batch);
            (outcome, batch)
        });
        let Ok((outcome, rest)) = writing.await else { return false };
        self.unwritten.lock().put_back(rest);
        if let Err(error) = &outcome
            && !*has_last_write_failed
        {
            tracing::error!("cannot write the audit trail in {}: {error}", self.dir.display());
        }
        *has_last_write_failed = outcome.is_err();
        outcome.is_ok()
    }

    /// Writes what has been recorded, as the process ends. What cannot be written is counted, in the log and for the
    /// next process.
    pub async fn close(self: &Arc<Self>) {
        if self.flush().await {
            return;
        }
        let Unwritten { lines, lost } = mem::take(&mut *self.unwritten.lock());
        let count = lost + memchr::memchr_iter(b'\n', &lines).count() as u64;
        match lost::leave_count(&self.dir, count) {
            Ok(()) => tracing::error!("{count} audit records could not be written, and are lost"),
            Err(error) => tracing::error!("{count} audit records are lost, and the trail cannot say so: {error}"),
        }
    }

    /// Returns the last `limit` records that match, oldest first, and the number of damaged lines among them.
    pub async fn recent(self: &Arc<Self>, query: Query, limit: usize) -> io::Result<(Vec<Fields>, u64)> {
        self.flush().await;
        let dir = self.dir.clone();
        spawn_blocking(move || {
            let mut tail = Tail::open(&dir)?;
            let records = tail.last(&query, limit)?;
            Ok((records, tail.damaged))
        })
        .await?
    }

    /// Returns the newest of the records after `place`, by any process. Without a place it looks further back, and
    /// returns only the notable ones.
    pub async fn latest(self: &Arc<Self>, place: Option<Place>) -> io::Result<Latest> {
        self.flush().await;
        let dir = self.dir.clone();
        spawn_blocking(move || Latest::read(&dir, place)).await?
    }

    /// Appends to the trail, and takes out of `unwritten` what has been written.
    fn write(&self, unwritten: &mut Unwritten) -> io::Result<()> {
        let writer = files::TrailWriter::lock(&self.dir, self.limit)?;
        for (count, file) in lost::counts(&self.dir) {
            writer.append(&mut lost::record(count))?;
            std::fs::remove_file(file)?;
        }
        writer.append(&mut unwritten.lines)?;
        if unwritten.lost > 0 {
            writer.append(&mut lost::record(unwritten.lost))?;
            unwritten.lost = 0;
        }
        Ok(())
    }

    /// Adds a record to those that wait to be written. A control that has only been sent has no `end` yet.
    fn push(&self, call: Call<'_>, id: Option<&CallId>, end: Option<(&Outcome, Duration)>) {
        let Call { owner, actor, device, action, mut args, mut secrets } = call;
        // The id of an operator says who that is. The id of an agent may be only a serial number.
        let agent = actor.filter(|actor| matches!(actor.origin, Origin::Mcp | Origin::Lan));
        if !self.keeps_payloads {
            redact::hide_payloads(self.peripheral_ids, device, &mut args);
        }
        let args = redact::recorded_args(args, &mut secrets);
        let (outcome, reason) = match end {
            None => (SENT.into(), None),
            Some((Ok(_), _)) => (OK.into(), None),
            Some((Err(failure), _)) => (redact::recorded_code(failure, &secrets), failure.gateway_reason()),
        };
        let record = AuditRecord {
            v: FORMAT_VERSION,
            time: now(),
            owner,
            token_name: agent.and_then(|agent| agent.token_name.as_deref()),
            client_name: agent.and_then(|agent| agent.client_name.as_deref()),
            device: &cut(device, MAX_NAME_BYTES),
            action: &cut(action, MAX_NAME_BYTES),
            args,
            outcome: &cut(&outcome, MAX_CODE_BYTES),
            reason: reason.map(GatewayReason::name),
            duration_ms: end.map(|(_, duration)| duration.as_micros() as f64 / 1000.0),
            call: id,
        };
        let mut unwritten = self.unwritten.lock();
        if unwritten.lines.len() > MAX_UNWRITTEN_BYTES {
            unwritten.lost += 1;
        } else if serde_json::to_writer(&mut unwritten.lines, &record).is_ok() {
            unwritten.lines.push(b'\n');
        }
        self.wake.notify_one();
    }
}

impl Unwritten {
    /// Puts the part of a batch that could not be written before what has been recorded since.
    fn put_back(&mut self, rest: Self) {
        self.lines.splice(0..0, rest.lines);
        self.lost += rest.lost;
    }
}

/// Returns how large the trail may be.
///
/// All of a user's processes share the trail and the config file. A variable or a default is only this process's, so
/// it may not make the trail smaller.
fn size_limit(config: &Config) -> files::SizeLimit {
    files::SizeLimit {
        bytes: u64::from(config.audit_max_mb.max(1)) << 20,
        may_shrink: megabytes_in_file(config) == Some(config.audit_max_mb.into()),
    }
}

fn megabytes_in_file(config: &Config) -> Option<i64> {
    let file: toml::Table = config.source.as_ref()?.text.parse().ok()?;
    file.get("audit_max_mb")?.as_integer()
}

fn now() -> String {
    format!("{:.3}", Timestamp::now())
}
