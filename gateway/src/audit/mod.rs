//! The record of who did what: JSON Lines in the state directory, shared by every process of this user.

mod files;
mod latest;
mod lost;
mod query;

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bmahs_protocol::secrets::{HIDDEN, Secrets, is_pin};
use bmahs_protocol::{Failure, Fields, GatewayReason, Outcome};
pub use latest::{Latest, Place};
pub use lost::unrecorded;
use parking_lot::Mutex;
pub use query::{Query, Tail};
use serde::Serialize;
use serde_json::Value;
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use crate::{PeripheralIds, config::Config, text::cut};

const FORMAT: u32 = 1;
const OK: &str = "ok";
/// The outcome of a control that has had no reply yet.
const SENT: &str = "sent";
/// Calls within this time share one write, which is kind to an SD card and keeps the disk out of a call's way.
const GATHER: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// What is kept in memory while the disk refuses it.
const MAX_UNWRITTEN: usize = 8 << 20;
const MAX_ARGS: usize = 4096;

pub struct Audit {
    dir: PathBuf,
    limit: files::Limit,
    with_payloads: bool,
    peripheral_ids: &'static dyn PeripheralIds,
    unwritten: Mutex<Unwritten>,
    /// Keeps this process's records in order. It holds whether the last write failed.
    writing: tokio::sync::Mutex<bool>,
    wake: Notify,
}

#[derive(Default)]
struct Unwritten {
    lines: Vec<u8>,
    lost: u64,
}

/// What was asked for.
pub struct Call<'a> {
    pub owner: &'a str,
    /// Its id, or what was asked for if that selected none.
    pub device: &'a str,
    pub action: &'a str,
    pub args: Fields,
    pub secrets: Secrets,
}

/// Ties the record that a control was sent to the later record of how it ended.
#[derive(Serialize)]
pub struct CallId(String);

#[derive(Serialize)]
struct Record<'a> {
    v: u32,
    time: String,
    owner: &'a str,
    device: &'a str,
    action: &'a str,
    args: Value,
    /// `ok`, `sent`, or the failure's code.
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
            limit: limit(config),
            with_payloads: config.audit_payloads,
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
        let call = Call { owner, device: "*", action, args, secrets: Secrets::default() };
        self.record(call, &Ok(Fields::new()), Duration::ZERO);
    }

    /// Writes records soon after they are made. It never finishes.
    pub async fn keep_writing(self: Arc<Self>) {
        loop {
            self.wake.notified().await;
            sleep(GATHER).await;
            while !self.flush().await {
                sleep(RETRY).await;
            }
        }
    }

    /// Writes what has been recorded, and says whether that worked. A failure stops no call.
    pub async fn flush(self: &Arc<Self>) -> bool {
        let audit = self.clone();
        // A task of its own, so that a caller who is cancelled does not leave a write half accounted for.
        tokio::spawn(async move {
            let mut has_failed = audit.writing.lock().await;
            let mut taken = std::mem::take(&mut *audit.unwritten.lock());
            if taken.lines.is_empty() && taken.lost == 0 {
                return true;
            }
            let writer = audit.clone();
            let writing = spawn_blocking(move || (writer.write(&mut taken), taken));
            let Ok((written, rest)) = writing.await else { return false };
            let mut unwritten = audit.unwritten.lock();
            unwritten.lines.splice(0..0, rest.lines);
            unwritten.lost += rest.lost;
            drop(unwritten);
            if let (Err(error), false) = (&written, std::mem::replace(&mut *has_failed, written.is_err())) {
                tracing::error!("cannot write the audit trail in {}: {error}", audit.dir.display());
            }
            written.is_ok()
        })
        .await
        .unwrap_or(false)
    }

    /// Writes what has been recorded, as the process ends. What cannot be written is counted, in the log and for the
    /// next process.
    pub async fn close(self: &Arc<Self>) {
        if self.flush().await {
            return;
        }
        let Unwritten { lines, lost } = std::mem::take(&mut *self.unwritten.lock());
        let count = lost + memchr::memchr_iter(b'\n', &lines).count() as u64;
        match lost::leave_count(&self.dir, count) {
            Ok(()) => tracing::error!("{count} audit records could not be written, and are lost"),
            Err(error) => tracing::error!("{count} audit records are lost, and the trail cannot say so: {error}"),
        }
    }

    /// Returns the last `most` records that match, oldest first, and the number of damaged lines among them.
    pub async fn recent(self: &Arc<Self>, query: Query, most: usize) -> io::Result<(Vec<Fields>, u64)> {
        self.flush().await;
        let dir = self.dir.clone();
        spawn_blocking(move || {
            let mut tail = Tail::open(&dir)?;
            let records = tail.last(&query, most)?;
            Ok((records, tail.damaged))
        })
        .await?
    }

    /// The newest of the records after `place`, by any process.
    pub async fn latest(self: &Arc<Self>, place: Place) -> io::Result<Latest> {
        self.flush().await;
        let dir = self.dir.clone();
        spawn_blocking(move || Latest::read(&dir, place)).await?
    }

    /// Takes out of `unwritten` what it has written.
    fn write(&self, unwritten: &mut Unwritten) -> io::Result<()> {
        let writer = files::Writer::lock(&self.dir, self.limit)?;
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

    fn push(&self, call: Call<'_>, id: Option<&CallId>, end: Option<(&Outcome, Duration)>) {
        let Call { owner, device, action, args, mut secrets } = call;
        let args = self.cleaned(device, args, &mut secrets);
        let (outcome, reason) = match end {
            None => (SENT.into(), None),
            Some((Ok(_), _)) => (OK.into(), None),
            Some((Err(failure), _)) => (code_of(failure, &secrets), failure.gateway_reason().map(GatewayReason::name)),
        };
        let record = Record {
            v: FORMAT,
            time: now(),
            owner,
            device: &cut(device, 255),
            action: &cut(action, 255),
            args,
            outcome: &cut(&outcome, 64),
            reason,
            duration_ms: end.map(|(_, duration)| duration.as_micros() as f64 / 1000.0),
            call: id,
        };
        let mut unwritten = self.unwritten.lock();
        if unwritten.lines.len() > MAX_UNWRITTEN {
            unwritten.lost += 1;
        } else if serde_json::to_writer(&mut unwritten.lines, &record).is_ok() {
            unwritten.lines.push(b'\n');
        }
        self.wake.notify_one();
    }

    fn cleaned(&self, device: &str, mut args: Fields, secrets: &mut Secrets) -> Value {
        if args.is_empty() {
            return args.into();
        }
        let takes_payloads = self.peripheral_ids.is_adapter(device) || self.peripheral_ids.is_peripheral(device);
        for (name, value) in &mut args {
            let is_payload = takes_payloads
                && !self.with_payloads
                && self.peripheral_ids.is_payload(name)
                && !value.is_number()
                && !value.is_boolean();
            if is_payload {
                *value = HIDDEN.into();
            }
        }
        secrets.hide(&mut args);
        for (name, value) in &mut args {
            hide_pins(name, value);
        }
        let args = Value::from(args);
        match args.to_string() {
            json if json.len() > MAX_ARGS => cut(&json, MAX_ARGS).into(),
            _ => args,
        }
    }
}

/// Hides more than in a result, where `code` is a status. A caller who sends one is opening something, and the
/// arguments of a refused call may have any shape.
fn hide_pins(name: &str, value: &mut Value) {
    let lower = name.to_ascii_lowercase();
    let is_for_pin = lower.ends_with("code") || (lower.ends_with("pin") && !lower.ends_with("spin"));
    if is_for_pin && may_hold_pin(value) {
        *value = HIDDEN.into();
        return;
    }
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                hide_pins(name, value);
            }
        }
        Value::Array(items) => {
            for item in items {
                hide_pins(name, item);
            }
        }
        _ => {}
    }
}

/// Returns true if `value` has as many digits as a PIN, however they are wrapped or spread.
fn may_hold_pin(value: &Value) -> bool {
    is_pin(&value.to_string().matches(|c: char| c.is_ascii_digit()).collect::<String>().into())
}

/// All of a user's processes share the trail and the config file. A variable or a default is only this process's, so
/// it may not make the trail smaller.
fn limit(config: &Config) -> files::Limit {
    let file = config.source.as_ref().and_then(|source| source.text.parse::<toml::Table>().ok());
    let in_file = file.and_then(|file| file.get("audit_max_mb")?.as_integer());
    files::Limit {
        bytes: u64::from(config.audit_max_mb.max(1)) << 20,
        may_shrink: in_file == Some(config.audit_max_mb.into()),
    }
}

/// A device's own code could be anything, such as a secret or one of the trail's own words.
fn code_of(failure: &Failure, secrets: &Secrets) -> String {
    let mut code = match failure.code.name() {
        OK | SENT => "device-error".to_owned(),
        code => code.to_owned(),
    };
    secrets.hide_in_text(&mut code);
    code
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}
