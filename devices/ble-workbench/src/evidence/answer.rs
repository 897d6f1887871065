//! A result whose notifications stay in the capture until they are printed, since there may be a million.

use bmahs_ble_decode::Decoded;
use bmahs_protocol::Fields;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Note;
use crate::{
    blea::{self, Bytes, Readings},
    meaning::Meaning,
};

#[derive(Serialize)]
pub struct Answer<'a> {
    #[serde(flatten)]
    pub fields: Fields,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notifications: Option<Vec<Shown<'a>>>,
    /// The results of a workflow's steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<Answer<'a>>>,
}

/// A recorded notification, as a result shows it.
#[derive(Clone, Copy)]
pub struct Shown<'a> {
    pub note: &'a Note,
    pub(super) meaning: Option<&'a Meaning>,
}

impl Answer<'_> {
    pub fn is_ok(&self) -> bool {
        self.fields.get("ok") == Some(&Value::Bool(true))
    }

    /// With no more than `limit` notifications in any list, and a count of the rest.
    pub fn outline(&self, limit: usize) -> Fields {
        let mut fields = self.fields.clone();
        let count = fields.get("notification_count").and_then(Value::as_u64).unwrap_or_default() as usize;
        if let Some(notes) = &self.notifications {
            fields.insert("notifications".into(), json!(notes[..notes.len().min(limit)]));
        }
        if let Some(Value::Array(notes)) = fields.get_mut("notifications").filter(|_| count > limit) {
            notes.truncate(limit);
            fields.insert("left_out".into(), (count - limit).into());
        }
        if let Some(steps) = &self.steps {
            fields.insert("steps".into(), steps.iter().map(|step| step.outline(limit)).collect());
        }
        fields
    }
}

impl From<Fields> for Answer<'_> {
    fn from(fields: Fields) -> Self {
        Self { fields, notifications: None, steps: None }
    }
}

impl Shown<'_> {
    pub fn decoded(&self) -> Option<Decoded> {
        self.meaning?.decode(&self.note.value)
    }
}

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Note { timestamp, characteristic, value, .. } = self.note;
        let decoded = self.decoded();
        let decoded = decoded.as_ref().map(Readings);
        blea::Note { timestamp, characteristic, selector: None, data: Bytes(value), decoded }.serialize(serializer)
    }
}
