//! Why a gateway, and not a device, failed a call. This is our extension.

use serde_json::Value;

use crate::{Code, Failure};

/// The Python gateway has this one code for all its own failures, so the field `reason` tells them apart.
const CODE: &str = "gateway";
const FIELD: &str = "reason";

/// Why a gateway did not send a call. It travels in a [`Failure`], so it survives a bridge or a shared gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GatewayReason {
    /// The operator's settings or the caller's rights forbid the call.
    Policy,
    /// The call needs a person's approval, and did not get it.
    Approval,
    /// The operator has paused all control.
    Paused,
    /// The token that the caller came with is no longer accepted.
    Revoked,
    /// The caller stopped waiting.
    Cancelled,
    /// Two devices claim the id.
    Conflict,
    /// The device, or a shared gateway, could not be reached.
    Unreachable,
    /// A shared gateway turned the request away.
    Refused,
}

impl GatewayReason {
    const ALL: [Self; 8] = [
        Self::Policy,
        Self::Approval,
        Self::Paused,
        Self::Revoked,
        Self::Cancelled,
        Self::Conflict,
        Self::Unreachable,
        Self::Refused,
    ];

    /// Returns the word that results and the audit trail show.
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Approval => "approval",
            Self::Paused => "paused",
            Self::Revoked => "revoked",
            Self::Cancelled => "cancelled",
            Self::Conflict => "conflict",
            Self::Unreachable => "unreachable",
            Self::Refused => "refused",
        }
    }
}

impl Failure {
    /// Returns a gateway's own failure.
    pub fn gateway(reason: GatewayReason, message: impl Into<String>) -> Self {
        Self::new(Code::Other(CODE.into()), message).with(FIELD, reason.name())
    }

    /// Returns the reason, if this is a gateway's own failure.
    pub fn gateway_reason(&self) -> Option<GatewayReason> {
        if self.code.name() != CODE {
            return None;
        }
        let name = self.extra.get(FIELD).and_then(Value::as_str)?;
        GatewayReason::ALL.into_iter().find(|reason| reason.name() == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gateways_failure_has_a_gateways_reason() {
        for reason in GatewayReason::ALL {
            assert_eq!(Failure::gateway(reason, "").gateway_reason(), Some(reason));
            assert_eq!(Failure::bad_arg("").with(FIELD, reason.name()).gateway_reason(), None);
        }
    }
}
