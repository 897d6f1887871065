use std::fmt;

use serde_json::Value;

use crate::Fields;

/// What a request comes to.
pub type Outcome = Result<Fields, Failure>;

/// A refused or failed request.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    pub retryable: bool,
    /// Further facts, such as `holder` and `until`. Boxed to keep every `Result` small.
    pub extra: Box<Fields>,
}

impl Failure {
    /// A failure that is retryable if its code usually is.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let retryable = matches!(code, Code::Occupied | Code::Offline | Code::Busy);
        Self { code, message: message.into(), retryable, extra: Box::default() }
    }

    pub fn bad_arg(message: impl Into<String>) -> Self {
        Self::new(Code::BadArg, message)
    }

    pub fn retryable(mut self, retryable: bool) -> Self {
        self.retryable = retryable;
        self
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.extra.insert(key.to_owned(), value.into());
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Code {
    ParseError,
    InvalidRequest,
    UnknownAction,
    BadArg,
    InternalError,
    /// Another agent holds the device.
    Occupied,
    Offline,
    Busy,
    /// The token is missing, stale or another agent's. The request was not carried out.
    Unauthorized,
    /// Forbidden by the device, or not confirmed.
    Denied,
    BadState,
    /// Sent but never answered: the device may have acted. Our extension.
    OutcomeUnknown,
    /// A vendor's or a gateway's own code.
    Other(Box<str>),
}

/// The start of JSON-RPC's range for an implementation's own errors.
const OTHER: i64 = -32000;

static CODES: [(Code, &str, i64); 12] = [
    (Code::ParseError, "parse-error", -32700),
    (Code::InvalidRequest, "invalid-request", -32600),
    (Code::UnknownAction, "unknown-action", -32601),
    (Code::BadArg, "bad-arg", -32602),
    (Code::InternalError, "internal-error", -32603),
    (Code::Occupied, "occupied", -32001),
    (Code::Offline, "offline", -32002),
    (Code::Busy, "busy", -32003),
    (Code::Unauthorized, "unauthorized", -32004),
    (Code::Denied, "denied", -32005),
    (Code::BadState, "bad-state", -32006),
    (Code::OutcomeUnknown, "outcome-unknown", OTHER),
];

impl Code {
    pub fn from_name(name: &str) -> Self {
        CODES.iter().find(|row| row.1 == name).map_or_else(|| Self::Other(name.into()), |row| row.0.clone())
    }

    pub fn from_number(number: i64) -> Self {
        let known = CODES.iter().find(|row| row.2 == number && number != OTHER);
        known.map_or_else(|| Self::Other("device-error".into()), |row| row.0.clone())
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Other(name) => name,
            known => CODES.iter().find(|row| row.0 == *known).map_or("", |row| row.1),
        }
    }

    pub fn number(&self) -> i64 {
        CODES.iter().find(|row| row.0 == *self).map_or(OTHER, |row| row.2)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
