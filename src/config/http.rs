//! The values of the settings that are URLs, or parts of one.

use url::{Host, Url};

use bmahs_gateway::config::Setting;

/// A shared gateway says at this path that it is up. The MCP endpoint cannot be put there.
pub const HEALTH_PATH: &str = "/health";

/// A DNS name in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct HostName(String);

/// The origin at which the world reaches the gateway. It has HTTPS, unless it is this machine.
#[derive(Clone, Debug, PartialEq)]
pub struct PublicUrl(Url);

/// The path of the MCP endpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointPath(String);

/// The address to which the device `notify` posts. Whoever knows it can usually read the messages, so it is a secret.
#[derive(Clone, PartialEq)]
pub struct NotifyUrl(Url);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Setting for HostName {
    fn from_text(text: &str) -> Result<Self, String> {
        match Host::parse(text) {
            Ok(host) if !text.contains('*') => Ok(Self(normalize_host(&host.to_string()))),
            _ => Err(format!("expected one host's name, without a scheme or port, not {text:?}")),
        }
    }
}

impl PublicUrl {
    /// Returns the origin, with no slash at its end.
    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    /// Returns the URL of the MCP endpoint, for which OAuth grants are made.
    pub fn resource(&self, path: &EndpointPath) -> String {
        self.origin() + path.as_str().trim_end_matches('/')
    }

    /// Returns the host's name, unless the host is given as an address.
    pub fn domain(&self) -> Option<String> {
        self.0.domain().map(normalize_host)
    }
}

impl Setting for PublicUrl {
    fn from_text(text: &str) -> Result<Self, String> {
        let is_only_origin = |url: &Url| url.as_str() == url.origin().ascii_serialization() + "/";
        match Url::parse(text) {
            Ok(url) if is_only_origin(&url) && (url.scheme() == "https" || is_loopback(&url)) => Ok(Self(url)),
            _ => Err(format!("expected https://HOST with no path, not {text:?}")),
        }
    }
}

impl EndpointPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for EndpointPath {
    fn default() -> Self {
        Self("/mcp".into())
    }
}

impl Setting for EndpointPath {
    fn from_text(text: &str) -> Result<Self, String> {
        let path = format!("/{}", text.trim_matches('/'));
        if !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte)) {
            return Err(format!("expected a path such as /mcp, not {text:?}"));
        }
        if path == HEALTH_PATH || path.starts_with("/oauth/") || path.starts_with("/.well-known/") {
            return Err(format!("{path} has another use"));
        }
        Ok(Self(path))
    }
}

/// Returns true if this is plain HTTP that stays on the machine.
pub fn is_loopback(url: &Url) -> bool {
    if url.scheme() != "http" {
        return false;
    }
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        None => false,
    }
}

/// Returns the form in which hosts are compared: in lower case, without brackets or a final dot.
pub fn normalize_host(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

impl NotifyUrl {
    pub fn expose(&self) -> &Url {
        &self.0
    }
}

impl Setting for NotifyUrl {
    const IS_SECRET: bool = true;

    fn from_text(text: &str) -> Result<Self, String> {
        match Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err("expected an http or https URL, such as https://ntfy.sh/TOPIC".into()),
        }
    }
}

impl std::fmt::Debug for NotifyUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("NotifyUrl")
    }
}
