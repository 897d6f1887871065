//! How a device in the gateway's process tells the gateway its values.

use std::time::Duration;

use serde_json::Value;

use crate::clock::Time;

/// The gateway's store of values, as one device sees it. It may be called from any thread.
pub trait ValueSink: Send + Sync {
    /// Takes all the values that the device has now. One that the report lacks is gone.
    ///
    /// This never calls the device, so the device may hold its own lock meanwhile.
    fn report(&self, report: &ValueReport<'_>);
}

/// All the values that a device has at one moment.
#[derive(Clone, Debug, Default)]
pub struct ValueReport<'a> {
    pub values: Vec<ReportedValue<'a>>,
    /// If the device reports by itself, a value holds for this long. After that the device counts as silent.
    pub lifetime: Option<Duration>,
    /// The device reports each change as it happens.
    pub announces_changes: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct ReportedValue<'a> {
    pub name: &'a str,
    /// This is empty if the value has no unit.
    pub unit: &'a str,
    pub value: &'a Value,
    /// A report that repeats this time repeats the measurement, and is no new one.
    pub measured: Time,
    /// The device has a reason to think that the value has changed since it was measured.
    pub is_doubtful: bool,
}
