//! Failures, with the reason and exit status that BLEA gives them.

use bmahs_ble::{radio::Error, text::sentence};
use bmahs_protocol::{Code, Failure};
use serde_json::Value;

/// A reason is one of BLEA's kinds of failure.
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

/// A problem is a failure whose `extra` has `reason` and `exit_code` beside its details.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Problem(pub(crate) Failure);

impl Reason {
    const ALL: [Self; 10] = [
        Self::GuardDenied,
        Self::Paused,
        Self::AssertionFailed,
        Self::DeviceUnavailable,
        Self::ReplayMiss,
        Self::Timeout,
        Self::ProtocolError,
        Self::ConfigError,
        Self::UnexpectedError,
        Self::PermissionDenied,
    ];

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.name() == name)
    }

    /// Returns its name in BLEA's JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::GuardDenied => "guard_denied",
            Self::Paused => "paused",
            Self::AssertionFailed => "assertion_failed",
            Self::DeviceUnavailable => "device_unavailable",
            Self::ReplayMiss => "replay_miss",
            Self::Timeout => "timeout",
            Self::ProtocolError => "protocol_error",
            Self::ConfigError => "config_error",
            Self::UnexpectedError => "unexpected_error",
            Self::PermissionDenied => "permission_denied",
        }
    }

    pub(crate) fn exit_code(self) -> u8 {
        match self {
            Self::GuardDenied | Self::Paused => 2,
            Self::AssertionFailed => 3,
            Self::DeviceUnavailable | Self::ReplayMiss => 4,
            Self::Timeout => 5,
            Self::ProtocolError => 6,
            Self::ConfigError | Self::UnexpectedError => 7,
            Self::PermissionDenied => 8,
        }
    }

    /// Returns the code that a model sees.
    fn code(self) -> Code {
        Code::from_name(match self {
            Self::GuardDenied | Self::Paused => "denied",
            Self::AssertionFailed => "assertion-failed",
            Self::DeviceUnavailable | Self::Timeout => "offline",
            Self::ReplayMiss | Self::ProtocolError => "device-error",
            Self::ConfigError => "bad-arg",
            Self::UnexpectedError => "internal-error",
            Self::PermissionDenied => "needs-pairing",
        })
    }

    /// Classifies a failure that came from elsewhere, such as the gateway's policy.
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
        Self::tagged(Failure::new(reason.code(), message), reason)
    }

    /// Reports that the caller asked for something that makes no sense.
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(Reason::ConfigError, message)
    }

    /// Does as [`Problem::config`], from an error that is not a sentence yet.
    pub(crate) fn invalid(error: impl std::fmt::Display) -> Self {
        Self::config(sentence(error))
    }

    /// Reports that the caller lacks a grant.
    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(Reason::GuardDenied, message)
    }

    /// Adds a detail.
    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        Self(self.0.with(key, value))
    }

    /// Replaces the message.
    pub(crate) fn with_message(self, message: String) -> Self {
        Self(Failure { message, ..self.0 })
    }

    /// Returns the name of the reason. A capture may hold one that is no [`Reason`].
    pub fn reason(&self) -> &str {
        self.0.extra.get("reason").and_then(Value::as_str).unwrap_or_default()
    }

    /// Returns a detail that was added with [`Problem::with`].
    pub(crate) fn detail(&self, key: &str) -> Option<&Value> {
        self.0.extra.get(key)
    }

    /// Returns the exit status, which is never 0.
    pub fn exit_code(&self) -> u8 {
        match self.0.extra.get("exit_code").and_then(Value::as_u64) {
            Some(code @ 1..=255) => code as u8,
            _ => Reason::UnexpectedError.exit_code(),
        }
    }

    fn tagged(failure: Failure, reason: Reason) -> Self {
        Self(failure.with("reason", reason.name()).with("exit_code", reason.exit_code()))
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
