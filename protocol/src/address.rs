//! The addresses of control and stream ports.

use std::{fmt, net::SocketAddr, str::FromStr, sync::Arc};

use crate::Malformed;

/// Where a control or stream port is: `tcp://host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Ip(SocketAddr),
    /// A host name, which only an operator may give.
    Name(Arc<str>, u16),
}

impl Address {
    pub fn socket(&self) -> Option<SocketAddr> {
        match self {
            Self::Ip(socket) => Some(*socket),
            Self::Name(..) => None,
        }
    }

    /// Returns where to dial a stream at this address, if it is on the host whose control port is `control`.
    pub fn on_host(&self, mut control: SocketAddr) -> Option<SocketAddr> {
        let stream = self.socket()?;
        let is_same_host = stream.ip() == control.ip().to_canonical() || stream.ip().is_unspecified();
        if !is_same_host {
            return None;
        }
        control.set_port(stream.port());
        Some(control)
    }

    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        let authority = rest.split('/').next()?;
        let (host, port) = authority.rsplit_once(':')?;
        let port: u16 = port.parse().ok()?;
        if port == 0 || !scheme.eq_ignore_ascii_case("tcp") {
            return None;
        }
        if let Ok(socket) = authority.parse::<SocketAddr>() {
            return Some(socket.into());
        }
        let is_name = !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
        is_name.then(|| Self::Name(host.into(), port))
    }
}

impl From<SocketAddr> for Address {
    fn from(mut socket: SocketAddr) -> Self {
        // A dual-stack listener reports IPv4 peers in their mapped form.
        socket.set_ip(socket.ip().to_canonical());
        Self::Ip(socket)
    }
}

impl FromStr for Address {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        Self::parse(text).ok_or_else(|| Malformed::new("an address has the form tcp://host:port or tcp://[ipv6]:port"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(socket) => write!(f, "tcp://{socket}"),
            Self::Name(host, port) => write!(f, "tcp://{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_round_trip() {
        for text in ["tcp://10.0.0.7:9527", "tcp://[fd00::7]:1", "tcp://[fe80::1%3]:9", "tcp://lamp.local:65535"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!("TCP://[::ffff:10.0.0.7]:5/".parse::<Address>().unwrap().to_string(), "tcp://10.0.0.7:5");
    }

    #[test]
    fn other_forms_are_refused() {
        for text in ["10.0.0.7:1", "http://a:1", "tcp://a", "tcp://a:0", "tcp://a:65536", "tcp://::1:5", "tcp://u@a:1"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
