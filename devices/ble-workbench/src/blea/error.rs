//! Writes and reads BLEA's error object.

use bmahs_protocol::{Code, Fields, fields};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use crate::problem::{Problem, Reason};

impl Problem {
    /// Writes BLEA's error object.
    pub fn to_fields(&self) -> Fields {
        let mut details = (*self.0.extra).clone();
        details.retain(|key, _| !matches!(&**key, "reason" | "exit_code"));
        if self.0.code == Code::OutcomeUnknown {
            details.insert("outcome_unknown".into(), true.into());
        }
        fields! {
            "ok": false,
            "reason": self.reason(),
            "message": self.0.message,
            "details": details,
            "exit_code": self.exit_code(),
        }
    }

    /// Reads BLEA's error object, keeping a reason and an exit status that we do not know.
    pub fn from_fields(error: &Fields) -> Self {
        let text = |key| error.get(key).and_then(Value::as_str);
        let reason = match text("reason").and_then(Reason::from_name) {
            Some(Reason::UnexpectedError) | None => Reason::ProtocolError,
            Some(reason) => reason,
        };
        let Self(mut failure) = Self::new(reason, text("message").unwrap_or("It failed: see `result`."));
        if let Some(Value::Object(details)) = error.get("details") {
            failure.extra.extend(details.clone());
        }
        for key in ["reason", "exit_code"] {
            if let Some(value) = error.get(key) {
                failure.extra.insert(key.into(), value.clone());
            }
        }
        if failure.extra.shift_remove("outcome_unknown").is_some() {
            failure.code = Code::OutcomeUnknown;
            failure.retryable = false;
        }
        Self(failure)
    }
}

/// Returns what went wrong in a result that is not `ok`: its `error`, or the first of its `steps` that failed.
pub(crate) fn failure_in(result: &Fields) -> Option<Problem> {
    if result.get("ok") != Some(&Value::Bool(false)) {
        return None;
    }
    let steps = result.get("steps").and_then(Value::as_array).into_iter().flatten();
    let failed = steps.filter(|step| step["ok"] == false).find_map(Value::as_object).unwrap_or(result);
    Some(Problem::from_fields(failed.get("error").and_then(Value::as_object).unwrap_or(failed)))
}

/// Marks a result as failed. It still shows what it got.
pub fn put_failure(result: &mut Fields, problem: &Problem) {
    result.extend(fields! { "ok": false, "error": problem, "exit_code": problem.exit_code() });
}

impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_fields().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Problem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let error = Fields::deserialize(deserializer)?;
        let has_text = |key| error.get(key).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        if has_text("reason") && has_text("message") && error.get("exit_code").is_some_and(Value::is_i64) {
            return Ok(Self::from_fields(&error));
        }
        Err(D::Error::custom("an error needs a `reason`, a `message` and a whole `exit_code`"))
    }
}
