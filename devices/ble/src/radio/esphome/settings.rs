//! Where a proxy is, and the key that it wants.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble_decode::Address;
use serde::{Deserialize, Serialize};

const DEFAULT_PORT: u16 = 6053;

#[derive(Clone, Debug, PartialEq)]
pub struct ProxySettings {
    pub address: ProxyAddress,
    /// With a key, the proxy is never spoken to in plaintext.
    pub key: Option<ProxyKey>,
    /// A node with any other network MAC address is refused, since DHCP may have given it the proxy's address.
    pub mac: Option<Address>,
}

/// A proxy's address is a host name or an IP address, with a port unless that is the usual one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProxyAddress(String);

/// This is the `encryption` key of a node's `api`. It cannot be printed or serialised.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ProxyKey(pub(super) [u8; 32]);

impl ProxyAddress {
    /// Returns false for a host name.
    pub fn is_ip(&self) -> bool {
        self.0.parse::<SocketAddr>().is_ok()
    }

    fn parse(text: &str) -> Option<Self> {
        if let Ok(socket) = text.parse::<SocketAddr>() {
            return (socket.port() != 0).then(|| socket.into());
        }
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Some(SocketAddr::new(ip, DEFAULT_PORT).into());
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, DEFAULT_PORT),
        };
        let is_name = !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
        (is_name && port != 0).then(|| Self(format!("{}:{port}", host.to_ascii_lowercase())))
    }
}

impl FromStr for ProxyAddress {
    type Err = String;

    /// The error does not repeat the text, which may be a key that was put in the wrong place.
    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "a proxy's address is a host name or an IP address, with or without a port, \
                        such as kitchen.local or 192.168.1.40:6053";
        Self::parse(text.trim()).ok_or_else(|| expected.to_owned())
    }
}

impl From<SocketAddr> for ProxyAddress {
    fn from(socket: SocketAddr) -> Self {
        Self(socket.to_string())
    }
}

impl TryFrom<String> for ProxyAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ProxyAddress> for String {
    fn from(address: ProxyAddress) -> Self {
        address.0
    }
}

impl fmt::Display for ProxyAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl ProxyKey {
    /// Returns the key as base64, for storing it.
    pub fn expose(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }
}

impl FromStr for ProxyKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A key that is copied from a YAML file often comes with its quotes.
        let bytes = BASE64_STANDARD.decode(text.trim().trim_matches(['"', '\''])).unwrap_or_default();
        match bytes.try_into() {
            Ok(key) => Ok(Self(key)),
            Err(_) => Err("a proxy's key is 44 characters of base64 that end in =, as in its ESPHome configuration"),
        }
    }
}

impl TryFrom<String> for ProxyKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Debug for ProxyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProxyKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=";

    #[test]
    fn an_address_gets_the_usual_port() {
        for (text, whole) in [
            (" Kitchen.local\r\n", "kitchen.local:6053"),
            ("kitchen:7", "kitchen:7"),
            ("10.0.0.7", "10.0.0.7:6053"),
            ("fd00::7", "[fd00::7]:6053"),
            ("[fd00::7]", "[fd00::7]:6053"),
            ("[fe80::1%3]:9", "[fe80::1%3]:9"),
        ] {
            assert_eq!(text.parse::<ProxyAddress>().unwrap().to_string(), whole);
        }
        for text in ["", "a:0", "10.0.0.7:0", "a:65536", "http://a", "a b", KEY] {
            assert!(text.parse::<ProxyAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_key_is_32_bytes_and_does_not_print() {
        let key: ProxyKey = format!(" \"{KEY}\"\n").parse().unwrap();
        assert_eq!(key.expose(), KEY);
        assert_eq!(format!("{key:?}"), "ProxyKey(..)");
        assert!(KEY[4..].parse::<ProxyKey>().is_err());
    }
}
