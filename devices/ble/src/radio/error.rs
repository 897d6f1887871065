//! Why a radio did not do something.

use std::fmt::Display;

use bmahs_ble_decode::Address;

use super::{Handle, Passkey};

/// Each message can be shown to a person or a model as it is.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// There is no adapter to use just now.
    #[error("Bluetooth is not available: {0}")]
    Unavailable(String),
    #[error("the peripheral was not heard: it may be asleep, out of range, or connected to another machine")]
    NotHeard,
    /// Another process of this program has the peripheral. This is its id, if that is known.
    #[error(
        "another bmahs-mcp on this machine{} is using the peripheral, and nothing was sent: \
         try again when it is done, or share one gateway among your clients",
        .0.map(|id| format!(" (process {id})")).unwrap_or_default()
    )]
    InUse(Option<u32>),
    #[error("the link to the peripheral was lost")]
    Lost,
    #[error("no answer in time while {0}")]
    TimedOut(&'static str),
    /// The peripheral said that it needs pairing, and did nothing.
    #[error(
        "the peripheral needs pairing: pair with it, by `ble pair` or in the system's Bluetooth settings, then try again"
    )]
    NeedsPairing,
    /// A new link stalled on a read, which is what systems do while they wait for someone to approve a pairing.
    #[error(
        "the peripheral connected but withheld the value, so it most likely needs pairing: \
         pair with it, by `ble pair` or in the system's Bluetooth settings, then try again"
    )]
    Withheld,
    #[error("pairing failed: {0}")]
    PairingRefused(&'static str),
    /// This system does not let a program do that.
    #[error("{0}")]
    Unsupported(&'static str),
    /// The peripheral said no, and did nothing.
    #[error("the peripheral refused: {0}")]
    Refused(String),
    /// The peripheral's answer makes no sense.
    #[error("{0}")]
    Unexpected(String),
    /// The GATT table lacks what was asked for, or has it more than once.
    #[error("{0}")]
    NoSuchAttribute(String),
    /// The value does not fit the write. It was not sent.
    #[error("{0}")]
    Unfit(String),
    /// The operator has not granted this write. Nothing was sent.
    #[error("{0}")]
    Denied(String),
    /// The gateway's last check refused the call. Nothing was sent.
    #[error("{}", .0.message)]
    Stopped(Box<bmahs_protocol::Failure>),
    /// The gateway's last check refused the rest of the call.
    #[error("the call was stopped after an earlier write, and the rest of it was not sent")]
    Interrupted,
    /// A write was sent and never confirmed. It must not be sent again.
    #[error("the write may or may not have been carried out, and was not repeated: {0}")]
    OutcomeUnknown(Box<Error>),
    /// A capture recorded this failure, or has no answer. The link is sound.
    #[error("{}", .0.message)]
    Replayed(Box<bmahs_protocol::Failure>),
    #[error("Bluetooth failed: {0}")]
    Failed(String),
}

impl Error {
    /// Returns true if the peripheral answered with a refusal, so that the link is sound and the request had no effect.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::NeedsPairing | Self::Replayed(_))
    }

    /// Returns true if the peripheral refused because it has not authorized us. Systems say that only in words.
    pub fn is_not_authorized(&self) -> bool {
        matches!(self, Self::Refused(why) if why.to_lowercase().contains("not authorized"))
    }

    /// Returns true if the system does not let this program use Bluetooth. Some systems say that only in words.
    pub fn lacks_permission(&self) -> bool {
        matches!(self, Self::Unavailable(why) if why.contains("permission"))
    }

    pub(super) fn pin_refused(passkey: Option<Passkey>) -> Self {
        Self::PairingRefused(match passkey {
            Some(_) => "the peripheral did not accept the PIN",
            None => {
                "the peripheral wants a PIN, which the operator gives with --pin-env or as `pin` in the configuration"
            }
        })
    }

    /// Returns the message as it is said of one radio among others, which may well be available.
    pub fn cause(&self) -> String {
        match self {
            Self::Unavailable(cause) => cause.clone(),
            other => other.to_string(),
        }
    }

    /// Says that the radio which has the bond cannot reach the peripheral, and that no other is tried.
    pub(crate) fn out_of_reach_of_bond(radio: &str, cause: &str) -> Self {
        Self::Unavailable(format!(
            "the peripheral is paired with the radio {radio:?}, so no other is used, and {cause}"
        ))
    }

    pub fn no_handle(handle: Handle) -> Self {
        Self::NoSuchAttribute(format!("the peripheral has no such attribute at handle {handle}"))
    }

    /// Classifies the code of a peripheral's error response (Core specification, volume 3, part F, 3.4.1.1).
    pub(super) fn from_att(code: u8, message: String) -> Self {
        match code {
            // The link's authentication, its key size or its encryption is insufficient.
            0x05 | 0x0c | 0x0f => Self::NeedsPairing,
            _ => Self::Refused(message),
        }
    }

    pub(super) fn no_service(cause: impl Display) -> Self {
        Self::Unavailable(format!("the system's Bluetooth service does not answer ({cause})"))
    }

    pub(super) fn no_adapter(wanted: Option<Address>) -> Self {
        let which = wanted.map(|address| format!(" with the address {address}")).unwrap_or_default();
        Self::Unavailable(format!("this machine has no adapter{which}"))
    }

    pub(super) fn switched_off() -> Self {
        Self::Unavailable("the adapter is switched off or gone".into())
    }
}
