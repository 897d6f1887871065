//! Failures, with the reason and exit status that BLEA gives them.

use bmahs_ble::{radio::Error, text::sentence};
use bmahs_protocol::{Code, Failure, Fields, fields};
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    GuardDenied,
    Paused,
    AssertionFailed,
    DeviceUnavailable,
    ReplayMiss,
    Timeout,
    ProtocolError,
    ConfigError,
    UnexpectedError,
    PermissionDenied,
}

/// A failure whose `extra` has `reason` and `exit_code` beside its details.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Problem(Failure);

impl Reason {
    /// Its name, its exit status, and the code that a model sees.
    fn parts(self) -> (&'static str, u8, &'static str) {
        match self {
            Self::GuardDenied => ("guard_denied", 2, "denied"),
            Self::Paused => ("paused", 2, "denied"),
            Self::AssertionFailed => ("assertion_failed", 3, "assertion-failed"),
            Self::DeviceUnavailable => ("device_unavailable", 4, "offline"),
            Self::ReplayMiss => ("replay_miss", 4, "device-error"),
            Self::Timeout => ("timeout", 5, "offline"),
            Self::ProtocolError => ("protocol_error", 6, "device-error"),
            Self::ConfigError => ("config_error", 7, "bad-arg"),
            Self::UnexpectedError => ("unexpected_error", 7, "internal-error"),
            Self::PermissionDenied => ("permission_denied", 8, "needs-pairing"),
        }
    }

    /// For a failure that came from elsewhere, such as the gateway's policy.
    fn of(failure: &Failure) -> Self {
        let cause = failure.extra.get("reason").and_then(Value::as_str);
        match (failure.code.name(), cause) {
            ("denied" | "no-token", _) | ("gateway", Some("policy" | "approval")) => Self::GuardDenied,
            ("gateway", Some("paused")) => Self::Paused,
            ("bad-arg" | "unknown-action", _) => Self::ConfigError,
            ("offline" | "occupied" | "busy", _) | ("gateway", Some("unreachable")) => Self::DeviceUnavailable,
            ("outcome-unknown", _) => Self::Timeout,
            ("device-error", _) => Self::ProtocolError,
            ("needs-pairing" | "unauthorized", _) => Self::PermissionDenied,
            _ => Self::UnexpectedError,
        }
    }
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self::tagged(Failure::new(Code::from_name(reason.parts().2), message), reason)
    }

    /// The caller asked for something that makes no sense.
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(Reason::ConfigError, message)
    }

    /// As [`Problem::config`], from an error that is not a sentence yet.
    pub fn mistake(error: impl std::fmt::Display) -> Self {
        Self::config(sentence(error))
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(Reason::GuardDenied, message)
    }

    /// Adds a detail.
    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        Self(self.0.with(key, value))
    }

    /// The same failure in other words.
    pub fn saying(self, message: String) -> Self {
        Self(Failure { message, ..self.0 })
    }

    pub fn reason(&self) -> &str {
        self.0.extra.get("reason").and_then(Value::as_str).unwrap_or_default()
    }

    /// Returns a detail that was added with [`Problem::with`].
    pub fn detail(&self, key: &str) -> Option<&Value> {
        self.0.extra.get(key)
    }

    pub fn exit_code(&self) -> u8 {
        let code = self.0.extra.get("exit_code").and_then(Value::as_u64).and_then(|code| code.try_into().ok());
        code.filter(|code| *code != 0).unwrap_or(Reason::UnexpectedError.parts().1)
    }

    /// BLEA's error object.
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
        use Reason::*;
        let text = |key| error.get(key).and_then(Value::as_str);
        let known = [
            GuardDenied,
            Paused,
            AssertionFailed,
            DeviceUnavailable,
            ReplayMiss,
            Timeout,
            ConfigError,
            PermissionDenied,
        ];
        let reason = known.into_iter().find(|reason| Some(reason.parts().0) == text("reason")).unwrap_or(ProtocolError);
        let Self(mut failure) = Self::new(reason, text("message").unwrap_or("It failed: see `result`."));
        failure.extra.extend(error.get("details").and_then(Value::as_object).cloned().unwrap_or_default());
        failure
            .extra
            .extend(["reason", "exit_code"].into_iter().filter_map(|key| Some((key.into(), error.get(key)?.clone()))));
        if failure.extra.shift_remove("outcome_unknown").is_some() {
            (failure.code, failure.retryable) = (Code::OutcomeUnknown, false);
        }
        Self(failure)
    }

    /// What went wrong in a result that is not `ok`: its `error`, or the first of its `steps` that failed.
    pub(crate) fn within(result: &Fields) -> Self {
        let steps = result.get("steps").and_then(Value::as_array).into_iter().flatten();
        let failed = steps.filter(|step| step["ok"] == false).find_map(Value::as_object).unwrap_or(result);
        Self::from_fields(failed.get("error").and_then(Value::as_object).unwrap_or(failed))
    }

    /// Makes `result` one that failed with this, and still shows what it got.
    pub fn fail(&self, result: &mut Fields) {
        result.extend(fields! { "ok": false, "error": self.to_fields(), "exit_code": self.exit_code() });
    }

    fn tagged(failure: Failure, reason: Reason) -> Self {
        let (name, exit_code, _) = reason.parts();
        Self(failure.with("reason", name).with("exit_code", exit_code))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let reason = match &error {
            Error::TimedOut(_) => Reason::Timeout,
            Error::OutcomeUnknown(cause) if matches!(**cause, Error::TimedOut(_)) => Reason::Timeout,
            Error::Lost | Error::Failed(_) | Error::OutcomeUnknown(_) => Reason::ProtocolError,
            Error::Refused(_) if error.is_not_authorized() => Reason::PermissionDenied,
            Error::Unavailable(_) if error.lacks_permission() => {
                return Self::tagged(Failure::new(Code::Offline, sentence(error)), Reason::PermissionDenied);
            }
            _ => return Failure::from(error).into(),
        };
        Self::tagged(error.into(), reason)
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        if failure.extra.contains_key("exit_code") {
            return Self(failure);
        }
        let reason = Reason::of(&failure);
        Self::tagged(failure, reason)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        problem.0
    }
}

impl Serialize for Problem {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_fields().serialize(serializer)
    }
}
