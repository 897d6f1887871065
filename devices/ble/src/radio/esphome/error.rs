//! Why a proxy cannot be used.

use std::io;

use bmahs_ble_decode::Address;

/// Each message follows the proxy's address, and says what to do about it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ProxyError {
    #[error("it cannot be reached ({0})")]
    Unreachable(String),
    #[error("it needs its key, which is under `api: encryption:` in its ESPHome configuration")]
    KeyNeeded,
    #[error("wrong key: give the one under `api: encryption:` in its ESPHome configuration")]
    WrongKey,
    #[error("it has no encryption, but a key was given: set that key on the proxy, or give none")]
    NotEncrypted,
    #[error("it wants an API password, which ESPHome has given up: set an encryption key on it instead")]
    PasswordNeeded,
    #[error("it is an ESPHome node without `bluetooth_proxy`")]
    NotAProxy,
    /// A node with this MAC address answered, and is not the one that was meant.
    #[error("another node ({0}) has that address now: run `bmahs-mcp ble proxy add` with the proxy's present address")]
    OtherNode(Address),
    /// Firmware before 2026.7 ignores a second subscriber, so asking again harms nobody.
    #[error("another program, such as Home Assistant, is using it, and a proxy serves only one")]
    Busy,
    /// Asking again would take the proxy from that program in turn.
    #[error(
        "another program, such as Home Assistant, has taken it over, and a proxy serves only one: \
         free it there, then take it back with `bmahs-mcp ble proxy add` and its address"
    )]
    Taken,
    #[error("its Bluetooth scanner has failed or stopped: restart the proxy")]
    NotScanning,
    #[error("it is no longer in use")]
    Closed,
    #[error("it does not follow the ESPHome protocol ({0})")]
    Protocol(String),
}

impl ProxyError {
    pub(super) fn hung_up() -> Self {
        Self::Unreachable("it closed the connection".into())
    }

    pub(super) fn silent() -> Self {
        Self::Unreachable("it does not answer".into())
    }
}

impl From<io::Error> for ProxyError {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl From<prost::DecodeError> for ProxyError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl From<snow::Error> for ProxyError {
    fn from(error: snow::Error) -> Self {
        Self::Protocol(format!("Noise: {error}"))
    }
}
