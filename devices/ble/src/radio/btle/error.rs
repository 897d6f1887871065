//! What btleplug's errors mean. It passes on most of them as the system's text.

use btleplug::api::CentralState;

use crate::radio::Error;

pub fn no_permission() -> Error {
    Error::Unavailable(
        "the app that started this program has no Bluetooth permission; \
         give it that under Privacy & Security in System Settings, and restart it"
            .into(),
    )
}

/// Classifies a failure to open the system's Bluetooth service.
pub fn from_opening(error: btleplug::Error) -> Error {
    match error {
        btleplug::Error::PermissionDenied => no_permission(),
        other => Error::no_service(other),
    }
}

/// Fails unless the adapter is on. After "Don't Allow", macOS does not tell its state.
pub fn check_state(state: CentralState, system: &str) -> Result<(), Error> {
    match state {
        CentralState::PoweredOn => Ok(()),
        CentralState::Unknown if system == "macos" => Err(no_permission()),
        _ => Err(Error::switched_off()),
    }
}

/// Classifies the error of a read or a subscription, given whether the link is still up. Windows does not say why one
/// failed, and macOS says it in the user's language. Neither changes the peripheral, so a wrong guess does no harm.
pub fn from_harmless_request(error: btleplug::Error, is_up: bool) -> Error {
    match Error::from(error) {
        Error::Failed(message) if is_up => Error::Refused(message),
        Error::Failed(_) => Error::Lost,
        known => known,
    }
}

impl From<btleplug::Error> for Error {
    fn from(error: btleplug::Error) -> Self {
        match error {
            btleplug::Error::DeviceNotFound => Self::NotHeard,
            btleplug::Error::NotConnected => Self::Lost,
            other => from_text(other.to_string()),
        }
    }
}

fn from_text(message: String) -> Error {
    let text = message.to_lowercase();
    let contains_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    if let Some(code) = att_code(&text) {
        Error::from_att(code, message)
    } else if contains_any(&["insufficient"]) && contains_any(&["authentication", "encryption"]) {
        Error::NeedsPairing
    } else if contains_any(&["not connected", "gattcommunicationstatus(1)"]) {
        Error::Lost
    } else if contains_any(&["not permitted", "gattcommunicationstatus(2)", "gattcommunicationstatus(3)"]) {
        // Windows' statuses 1 to 3 are Unreachable, ProtocolError and AccessDenied.
        Error::Refused(message)
    } else {
        Error::Failed(message)
    }
}

/// Finds the peripheral's own error code. Windows puts it at the end of an HRESULT, and macOS in brackets.
fn att_code(text: &str) -> Option<u8> {
    if let Some((_, rest)) = text.split_once("0x806500") {
        return u8::from_str_radix(rest.get(..2)?, 16).ok();
    }
    let (_, rest) = text.split_once("att error ").or_else(|| text.split_once("cbatterrordomain error "))?;
    let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn other(text: &str) -> btleplug::Error {
        btleplug::Error::Other(text.into())
    }

    #[test]
    fn a_write_is_refused_only_if_the_system_says_that_the_peripheral_did_so() {
        let classify = |text| Error::from(other(text));
        assert_eq!(classify("Authentication is insufficient."), Error::NeedsPairing);
        assert_eq!(classify("The operation couldn’t be completed. (ATT error 15.)"), Error::NeedsPairing);
        assert_eq!(classify("Error { code: HRESULT(0x80650005), message: \"…\" }"), Error::NeedsPairing);
        assert!(classify("Error { code: HRESULT(0x80650003), message: \"…\" }").is_refusal());
        assert!(classify("The operation couldn’t be completed. (CBATTErrorDomain error 128.)").is_refusal());
        assert!(classify("Windows UWP threw error on write: GattCommunicationStatus(2)").is_refusal());
        assert_eq!(classify("Windows UWP threw error on write: GattCommunicationStatus(1)"), Error::Lost);
        assert!(!classify("Unbekannter Fehler.").is_refusal());
    }

    #[test]
    fn a_failed_read_on_a_sound_link_is_a_refusal_in_any_language() {
        for text in ["Windows UWP threw error on read: GattReadResult(IUnknown(0x1d2))", "Lesen ist nicht erlaubt."] {
            assert!(from_harmless_request(other(text), true).is_refusal());
            assert_eq!(from_harmless_request(other(text), false), Error::Lost);
        }
    }

    #[test]
    fn a_missing_permission_is_told_from_an_adapter_that_is_off() {
        assert!(no_permission().lacks_permission() && !Error::switched_off().lacks_permission());
        assert_eq!(from_opening(btleplug::Error::PermissionDenied), no_permission());
        assert_eq!(check_state(CentralState::Unknown, "macos"), Err(no_permission()));
        assert_eq!(check_state(CentralState::PoweredOff, "macos"), Err(Error::switched_off()));
        assert_eq!(check_state(CentralState::Unknown, "windows"), Err(Error::switched_off()));
    }
}
