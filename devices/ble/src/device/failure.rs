//! The radio's errors as a caller sees them.

use bmahs_protocol::{Code, Failure};

use crate::{radio::Error, text::sentence};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Unavailable(_) | Error::NotHeard | Error::Lost | Error::TimedOut(_) | Error::Failed(_) => {
                Code::Offline
            }
            Error::InUse(_) => Code::Busy,
            Error::Unsupported(_) | Error::Unfit(_) => Code::BadArg,
            Error::NeedsPairing | Error::Withheld | Error::PairingRefused(_) => Code::from_name("needs-pairing"),
            Error::Refused(_) | Error::Unexpected(_) | Error::NoSuchAttribute(_) => Code::from_name("device-error"),
            Error::Replayed(failure) | Error::Stopped(failure) => return *failure,
            Error::Denied(_) => Code::Denied,
            Error::OutcomeUnknown(_) | Error::Interrupted => Code::OutcomeUnknown,
        };
        Self::new(code, sentence(error))
    }
}
