//! What a call came to, in the form that every front end shows.

use bmahs_protocol::{DeviceId, Failure, Fields, Outcome, Repair};
use serde_json::Value;

/// The keys that we set. A device's field of the same name gets a prefix.
const OURS: [&str; 5] = ["ok", "action", "device", "coerced", "directive"];

#[derive(Clone, Debug)]
pub struct Report {
    pub action: String,
    pub device: Option<DeviceId>,
    /// Its secrets are hidden already.
    pub outcome: Outcome,
    pub repairs: Vec<Repair>,
}

impl Report {
    /// For an action that concerns no one device, or never found its own.
    pub fn new(action: &str, outcome: Outcome) -> Self {
        Self { action: action.to_owned(), device: None, outcome, repairs: Vec::new() }
    }

    pub fn into_fields(self) -> Fields {
        let mut fields = Fields::with_capacity(8);
        fields.insert("ok".into(), self.outcome.is_ok().into());
        fields.insert("action".into(), self.action.into());
        if let Some(device) = self.device {
            fields.insert("device".into(), (*device).into());
        }
        let own = self.outcome.unwrap_or_else(|Failure { code, message, retryable, extra }| {
            fields.insert("code".into(), code.name().into());
            fields.insert("error".into(), message.into());
            fields.insert("retryable".into(), retryable.into());
            *extra
        });
        for (mut key, value) in own {
            while OURS.contains(&&*key) || fields.contains_key(&key) {
                key.insert_str(0, "result_");
            }
            fields.insert(key, value);
        }
        if !self.repairs.is_empty() {
            fields.insert("coerced".into(), serde_json::to_value(self.repairs).unwrap_or(Value::Null));
        }
        fields
    }
}
