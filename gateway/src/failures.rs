//! The gateway's own failures. Each says what happened to the device, and what to do next.

use std::io::ErrorKind;

use bmahs_protocol::{Address, Code, Failure, Fields, GatewayReason};

use crate::client::{CallError, DialError, Interruption};

/// Returns a failure with a code that the protocol does not list.
pub fn own(code: &str, message: impl Into<String>) -> Failure {
    Failure::new(Code::Other(code.into()), message)
}

pub fn forbidden(action: &str) -> Failure {
    Failure::gateway(
        GatewayReason::Policy,
        format!("`{action}` is not allowed on this device. Only the operator can change that."),
    )
}

pub fn unoccupied() -> Failure {
    own("no-token", "This device is exclusive. Call bmahs_occupy first.")
}

pub fn cancelled() -> Failure {
    Failure::gateway(GatewayReason::Cancelled, "The call was cancelled before anything was sent.").retryable(true)
}

/// Returns the failure of an `occupy` that was stopped while the device decided.
pub fn undone_occupy() -> Failure {
    let message = "The call was cancelled while the device decided, so the device is given back.";
    Failure::gateway(GatewayReason::Cancelled, message).retryable(true)
}

/// Returns the failure of a change that could not be stored. Only the log names the file.
pub fn unsaved(error: std::io::Error) -> Failure {
    tracing::error!("{}", crate::text::plain(&error.to_string()));
    own("state", "That could not be saved, so nothing has changed. The gateway's log says why.")
}

pub fn revoked() -> Failure {
    Failure::gateway(
        GatewayReason::Revoked,
        "Your token is no longer accepted, so nothing was sent. Only the operator can give you another.",
    )
}

/// Returns true if the gateway held the call back because its caller may not make it, or no longer wants it.
pub fn is_withheld(failure: &Failure) -> bool {
    failure.gateway_reason().is_some_and(|reason| reason != GatewayReason::Unreachable)
}

pub fn unreachable(why: impl std::fmt::Display) -> Failure {
    Failure::gateway(GatewayReason::Unreachable, format!("The action was not sent: {why}.")).retryable(true)
}

/// Returns the failure of a call that got no reply, which says whether the call was sent.
pub fn from_call(error: CallError) -> Failure {
    match error {
        CallError::Unfit(failure) | CallError::Withheld(failure) => failure,
        CallError::NotSent(Interruption::Cancelled) => cancelled(),
        CallError::NotSent(Interruption::Timeout) => unreachable("the device is still busy with earlier calls"),
        CallError::NotSent(Interruption::Broken(why)) => unreachable(why),
        CallError::Unanswered(why) => Failure::new(
            Code::OutcomeUnknown,
            format!(
                "The action was sent, but {why}. It may have been carried out: read the device's state before you repeat it."
            ),
        ),
    }
}

/// Returns the failure of a control whose reply has, in the field `name`, the opposite of what was asked for.
pub fn contradicted(name: &str, result: Fields) -> Failure {
    let message = format!(
        "The device accepted the action, but answered that `{name}` is {}. It may be slow, or may not have obeyed: \
         read its state before you repeat the action.",
        result[name]
    );
    Failure::new(Code::OutcomeUnknown, message).with("answer", result)
}

/// Says why `address` gave no hello, with the likely cause.
pub fn explain(address: &Address, error: &DialError) -> String {
    let DialError::Connect(cause) = error else { return format!("{address} is not a working BMAHS device: {error}") };
    let likely_cause = match cause.kind() {
        ErrorKind::ConnectionRefused => {
            "The host is up but nothing listens there: the device has stopped or is restarting"
        }
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::PermissionDenied
            if cfg!(target_os = "macos") =>
        {
            "Unless the device is off, the app that launched this gateway lacks the Local Network permission \
             (System Settings > Privacy & Security > Local Network)"
        }
        ErrorKind::HostUnreachable => "The device is probably switched off, or has left the network",
        ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown => "This machine has no route to that network",
        ErrorKind::PermissionDenied => "A firewall on this machine forbids the connection",
        ErrorKind::TimedOut => "The device is off or asleep, or a firewall or Wi-Fi client isolation drops the packets",
        _ => "Check the address, and this machine's network",
    };
    format!("cannot connect to {address}: {cause}. {likely_cause}")
}
