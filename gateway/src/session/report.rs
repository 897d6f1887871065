//! How a call ended, in the form that every front end shows.

use std::time::Duration;

use bmahs_protocol::{
    Code, DeviceId, Failure, Fields, Outcome, Repair,
    secrets::{HIDDEN, Secrets, is_secret},
};
use serde_json::Value;

use super::{CallArgs, Session};
use crate::{audit, directory::DeviceHandle};

/// The gateway sets these keys. A device's field of the same name gets a prefix.
const RESERVED_KEYS: [&str; 5] = ["ok", "action", "device", "coerced", "directive"];

#[derive(Clone, Debug)]
pub struct CallReport {
    pub action: String,
    pub device: Option<DeviceId>,
    /// The device's secrets are hidden in this already.
    pub outcome: Outcome,
    pub repairs: Vec<Repair>,
}

impl CallReport {
    /// Reports an action that concerns no single device, or that never found its device.
    pub fn new(action: &str, outcome: Outcome) -> Self {
        Self { action: action.to_owned(), device: None, outcome, repairs: Vec::new() }
    }

    /// Reports what a device said, with its secrets hidden. This is the only way in which its words become a report.
    pub(crate) fn without_secrets(
        device: &DeviceHandle,
        action: &str,
        mut outcome: Outcome,
        mut repairs: Vec<Repair>,
    ) -> Self {
        let mut secrets = device.secrets();
        match &mut outcome {
            Ok(result) => secrets.hide(result),
            Err(failure) => hide_in_failure(&mut secrets, failure),
        }
        for repair in &mut repairs {
            // A PIN such as "0042" is too short for one once it has been made a number.
            if is_secret(&repair.arg, &repair.to) || is_secret(&repair.arg, &repair.from) {
                repair.from = HIDDEN.into();
                repair.to = HIDDEN.into();
            }
        }
        Self { action: action.to_owned(), device: Some(device.id.clone()), outcome, repairs }
    }

    pub fn into_fields(self) -> Fields {
        let mut fields = Fields::with_capacity(8);
        fields.insert("ok".into(), self.outcome.is_ok().into());
        fields.insert("action".into(), self.action.into());
        if let Some(device) = self.device {
            fields.insert("device".into(), (*device).into());
        }
        let details = match self.outcome {
            Ok(result) => result,
            Err(Failure { code, message, retryable, extra }) => {
                fields.insert("code".into(), code.name().into());
                fields.insert("error".into(), message.into());
                fields.insert("retryable".into(), retryable.into());
                *extra
            }
        };
        for (mut key, value) in details {
            while RESERVED_KEYS.contains(&key.as_str()) || fields.contains_key(&key) {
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

impl Session {
    /// Records and reports a call that was refused before it entered the path, or because it selected no device.
    pub fn record_refusal(&self, device: &str, action: &str, args: CallArgs<'_>, failure: Failure) -> CallReport {
        self.record(device, action, args.to_fields(), Err(failure))
    }

    /// Records and reports something that this owner did, or tried to do, without calling the device.
    pub(crate) fn record(&self, device: &str, action: &str, args: Fields, outcome: Outcome) -> CallReport {
        let outcome = outcome.map_err(|failure| self.blame_revocation(failure));
        if let Some(audit) = &self.gateway.directory.audit {
            let call = audit::Call {
                owner: &self.owner,
                actor: Some(&self.actor),
                device,
                action,
                args,
                secrets: Secrets::default(),
            };
            audit.record(call, &outcome, Duration::ZERO);
        }
        CallReport::new(action, outcome)
    }
}

/// Hides secrets in every part of a failure that a device can word.
pub(crate) fn hide_in_failure(secrets: &mut Secrets, failure: &mut Failure) {
    secrets.hide(&mut failure.extra);
    secrets.hide_in_text(&mut failure.message);
    if let Code::Other(code) = &mut failure.code {
        let mut name = code.to_string();
        secrets.hide_in_text(&mut name);
        *code = name.into();
    }
}
