//! The adapter's results, read back from their JSON by a caller that may be on the far side of a gateway.
//!
//! Each type has only the keys that the command line uses.

use std::fmt;

use bmahs_protocol::Fields;
use serde::Deserialize;
use serde_json::Value;

use super::brief::legible;
use crate::results::step_label;

/// Every result and every error object has these keys.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub ok: Option<bool>,
    /// An error object has none.
    pub operation: Option<String>,
    pub exit_code: Option<u8>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub details: Details,
    /// A result that failed in part has its error object here.
    pub error: Option<Box<Status>>,
}

#[derive(Default, Deserialize)]
pub struct Details {
    /// These are what the caller may have meant.
    pub candidates: Option<Value>,
}

#[derive(Deserialize)]
pub struct Bytes {
    pub length: usize,
    pub hex: String,
    utf8: String,
}

/// This is the key `decoded`, which has each reading by its name.
#[derive(Deserialize)]
pub struct Readings(Fields);

#[derive(Deserialize)]
pub struct Device {
    pub identifier: String,
    pub name: Option<String>,
    pub rssi: Option<i64>,
    pub service_uuids: Vec<String>,
    /// Only `scan` gives this key and those below it.
    pub id: Option<String>,
    pub given_name: Option<String>,
    pub radio: Option<String>,
    pub recognised: Option<Value>,
    pub encrypted: Option<String>,
    pub decoded: Option<Readings>,
}

#[derive(Deserialize)]
pub struct Scan {
    pub devices: Vec<Device>,
    /// A scan of a capture has none.
    #[serde(default)]
    pub radios: Vec<Radio>,
}

#[derive(Deserialize)]
pub struct Radio {
    pub name: String,
    pub room: Option<String>,
    pub backend: String,
    pub state: String,
    pub problem: Option<String>,
    /// Only a radio that is scanning has these two keys.
    pub free_slots: Option<usize>,
    pub slots: Option<usize>,
}

/// This is one page of a scan, whose peripherals are kept whole to be printed as JSON.
#[derive(Deserialize)]
pub struct ScanPage {
    pub devices: Vec<Value>,
    pub left_out: usize,
}

#[derive(Deserialize)]
pub struct Doctor {
    pub platform: String,
    pub backend: String,
    pub adapter_available: bool,
    pub devices_observed: usize,
    #[serde(default)]
    pub radios: Vec<Radio>,
}

#[derive(Deserialize)]
pub struct Inspection {
    pub device: Device,
    pub mtu: Option<u16>,
    pub profile: Table,
}

#[derive(Deserialize)]
pub struct Table {
    pub services: Vec<Attribute>,
}

/// An attribute is a service, a characteristic or a descriptor.
#[derive(Deserialize)]
pub struct Attribute {
    pub uuid: String,
    pub selector: Option<String>,
    pub properties: Option<Vec<String>>,
    #[serde(default, rename = "characteristics", alias = "descriptors")]
    pub children: Vec<Attribute>,
}

#[derive(Deserialize)]
pub struct Mtu {
    pub mtu: Option<u16>,
    pub max_write_without_response: Option<usize>,
}

#[derive(Deserialize)]
pub struct Read {
    pub data: Bytes,
    pub decoded: Option<Readings>,
}

#[derive(Deserialize)]
pub struct Probe {
    pub reads: Vec<Attempt>,
    pub read_page: ReadPage,
}

#[derive(Deserialize)]
pub struct ReadPage {
    pub remaining_count: usize,
    pub next_offset: Option<usize>,
}

/// An attempt is one read of a probe, or one subscription of an observation.
#[derive(Deserialize)]
pub struct Attempt {
    pub characteristic: String,
    pub selector: Option<String>,
    pub data: Option<Bytes>,
    pub decoded: Option<Readings>,
    pub error: Option<Status>,
}

/// This is the result of `write`, or the start of that of `exchange`.
#[derive(Deserialize)]
pub struct Written {
    #[serde(alias = "write_characteristic")]
    pub characteristic: String,
    pub descriptor: Option<String>,
    pub written: Bytes,
    pub response: bool,
    pub read_back: Option<Bytes>,
    pub decoded: Option<Readings>,
}

#[derive(Deserialize)]
pub struct Notification {
    pub timestamp: String,
    pub characteristic: String,
    pub selector: Option<String>,
    pub data: Bytes,
    pub decoded: Option<Readings>,
}

/// This is the result of `subscribe`, `observe` or `exchange`, without its notifications.
#[derive(Deserialize)]
pub struct Listening {
    #[serde(default)]
    pub sample_duration_seconds: f64,
    /// Only `observe` has these.
    pub subscriptions: Option<Vec<Attempt>>,
    pub notification_count: usize,
    pub dropped: Option<u64>,
    pub cleanup: Option<Cleanup>,
}

#[derive(Deserialize)]
pub struct Cleanup {
    pub errors: Vec<Status>,
}

/// This is one page of a subscription, whose notifications are kept whole to be printed as JSON.
#[derive(Deserialize)]
pub struct NotificationPage {
    pub notifications: Vec<Value>,
    pub subscription: u64,
    pub cursor: u64,
    pub waiting: u64,
    pub dropped: u64,
    pub ended: bool,
}

#[derive(Deserialize)]
pub struct Pairing {
    pub device: Device,
    pub changed: bool,
}

#[derive(Deserialize)]
pub struct Capture {
    pub ok: bool,
    pub status: String,
    pub output: Option<String>,
    /// A peripheral that was never heard leaves this empty.
    pub device: Option<Device>,
    pub read_summary: ReadSummary,
    pub observation: Option<Observed>,
}

#[derive(Deserialize)]
pub struct ReadSummary {
    pub success_count: usize,
    pub failure_count: usize,
}

#[derive(Deserialize)]
pub struct Observed {
    pub notification_count: usize,
}

/// This is the result of a workflow. An error object reads as one without steps.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WorkflowRun {
    pub ok: bool,
    pub name: Option<String>,
    pub steps: Vec<Step>,
    pub not_reached: Vec<String>,
}

/// This is the result of a workflow's step. An error object reads as one without an id.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Step {
    id: Option<String>,
    round: Vec<u32>,
    pub action: String,
    pub ok: bool,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub duration_ms: u64,
    pub notification_count: Option<usize>,
    pub data: Option<Bytes>,
    pub read_back: Option<Bytes>,
    pub decoded: Option<Readings>,
}

impl Status {
    /// Reads these keys of any result or error object.
    pub fn of(result: &Value) -> Self {
        Self::deserialize(result).unwrap_or_default()
    }
}

impl Bytes {
    /// Returns the bytes as text, if that is what they seem to be.
    pub fn text(&self) -> Option<&str> {
        legible(&self.utf8)
    }
}

impl Readings {
    /// Returns the name, the value and the unit of each reading.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value, Option<&str>)> {
        self.0.iter().map(|(name, reading)| (name.as_str(), &reading["value"], reading["unit"].as_str()))
    }
}

impl Step {
    /// Returns its id with its round in each `repeat` around it.
    pub fn label(&self) -> String {
        step_label(self.id.as_deref().unwrap_or("start"), &self.round)
    }
}

impl fmt::Display for Radio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Radio {}", self.name)?;
        if let Some(room) = &self.room {
            write!(f, " ({room})")?;
        }
        write!(f, " is {}", self.state)?;
        match (&self.problem, self.free_slots, self.slots) {
            (Some(problem), ..) => write!(f, ": {problem}"),
            (_, _, Some(0)) => write!(f, ", and cannot connect"),
            (_, Some(free), Some(slots)) => write!(f, ", with {free} of {slots} slots free"),
            _ => Ok(()),
        }
    }
}
