//! A result whose notifications stay in the capture until they are printed, since there may be a million.

use std::time::Duration;

use bmahs_protocol::Fields;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Bytes, NotificationJson, Readings, put_counts, put_duration};
use crate::results::ReplayedNotification;

/// A document is a result in BLEA's shape that is ready to be serialized.
#[derive(Serialize)]
pub struct Document<'a> {
    #[serde(flatten)]
    pub fields: Fields,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notifications: Option<Vec<ReplayedNotification<'a>>>,
    /// These are the results of a workflow's steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) steps: Option<Vec<Document<'a>>>,
}

impl<'a> Document<'a> {
    /// Completes the result of a replayed `subscribe` or `observe`.
    pub(crate) fn with_notifications(mut fields: Fields, notifications: Vec<ReplayedNotification<'a>>) -> Self {
        put_counts(&mut fields, notifications.iter().map(|replayed| &*replayed.recorded.characteristic));
        Self { fields, notifications: Some(notifications), steps: None }
    }

    /// Returns the exit status of the command that prints it.
    pub fn exit_code(&self) -> u8 {
        let code = self.fields.get("exit_code").and_then(Value::as_u64);
        code.and_then(|code| code.try_into().ok()).unwrap_or(1)
    }

    /// Sets how long the command took. A workflow's result does not say that.
    pub fn set_duration(&mut self, took: Duration) {
        if self.fields.contains_key("duration_ms") {
            put_duration(&mut self.fields, took);
        }
    }

    /// Returns the peripherals of a `scan`. Any other result has none.
    pub fn devices(&self) -> &[Value] {
        match self.fields.get("devices") {
            Some(Value::Array(devices)) => devices,
            _ => &[],
        }
    }

    /// Copies it with no more than `limit` notifications in any list, and a count of the rest.
    pub fn truncated(&self, limit: usize) -> Fields {
        let mut fields = self.fields.clone();
        let count = fields.get("notification_count").and_then(Value::as_u64).unwrap_or_default() as usize;
        if let Some(notifications) = &self.notifications {
            fields.insert("notifications".into(), json!(notifications[..notifications.len().min(limit)]));
        }
        if count > limit
            && let Some(Value::Array(notifications)) = fields.get_mut("notifications")
        {
            notifications.truncate(limit);
            fields.insert("left_out".into(), (count - limit).into());
        }
        if let Some(steps) = &self.steps {
            fields.insert("steps".into(), steps.iter().map(|step| step.truncated(limit)).collect());
        }
        fields
    }

    /// Takes out of a workflow's steps what each of them repeats.
    pub(crate) fn shorten_steps(&mut self) {
        for step in self.steps.iter_mut().flatten() {
            // A step without an operation has `device` only if that is what it asked for.
            if step.fields.contains_key("operation") {
                step.fields.shift_remove("device");
            }
            for key in ["session_id", "profile", "cleanup"] {
                step.fields.shift_remove(key);
            }
        }
    }
}

impl From<Fields> for Document<'_> {
    fn from(fields: Fields) -> Self {
        Self { fields, notifications: None, steps: None }
    }
}

impl Serialize for ReplayedNotification<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let decoded = self.decoded();
        let notification = NotificationJson {
            timestamp: &self.recorded.timestamp,
            characteristic: &self.recorded.characteristic,
            selector: None,
            data: Bytes(&self.recorded.value),
            decoded: decoded.as_ref().map(Readings),
        };
        notification.serialize(serializer)
    }
}
