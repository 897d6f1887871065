//! Failed requests, and their codes.

use std::fmt;

use serde_json::Value;

use crate::Fields;

/// The result of a request, or its failure.
pub type Outcome = Result<Fields, Failure>;

/// A refused or failed request.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    pub retryable: bool,
    /// Further facts, such as `holder` and `until`. They are boxed to keep every `Result` small.
    pub extra: Box<Fields>,
}

impl Failure {
    /// Returns a failure that is retryable if its code usually is.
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
    /// The device forbids the request, or nobody confirmed it.
    Denied,
    BadState,
    /// The request was sent but never answered, so the device may have acted. This is our extension.
    OutcomeUnknown,
    /// A vendor's or a gateway's own code.
    Other(Box<str>),
}

/// The start of JSON-RPC's range for an implementation's own errors.
const SERVER_ERROR: i64 = -32000;

/// Each code with its name and its JSON-RPC number.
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
    (Code::OutcomeUnknown, "outcome-unknown", SERVER_ERROR),
];

impl Code {
    pub fn from_name(name: &str) -> Self {
        match CODES.iter().find(|(_, known, _)| *known == name) {
            Some((code, _, _)) => code.clone(),
            None => Self::Other(name.into()),
        }
    }

    pub fn from_number(number: i64) -> Self {
        match CODES.iter().find(|(_, _, known)| *known == number) {
            // Any error may have the number `SERVER_ERROR`, so that alone does not mean `outcome-unknown`.
            Some((code, _, _)) if number != SERVER_ERROR => code.clone(),
            _ => Self::unspecified(),
        }
    }

    /// Returns the code of a failure for which the device gave none that we know.
    pub(crate) fn unspecified() -> Self {
        Self::Other("device-error".into())
    }

    pub fn name(&self) -> &str {
        if let Self::Other(name) = self {
            return name;
        }
        CODES.iter().find(|(code, _, _)| code == self).map_or("", |(_, name, _)| name)
    }

    pub fn number(&self) -> i64 {
        CODES.iter().find(|(code, _, _)| code == self).map_or(SERVER_ERROR, |(_, _, number)| *number)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
