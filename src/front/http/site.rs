//! The names that we answer to. A web page must not reach the gateway, from its own site or by DNS rebinding.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use url::{Host, Url};

use super::{HEALTH, Refusal};
use crate::{
    config::{Config, Setting},
    text,
};

/// What home routers and mDNS put after a machine's name. Nobody can register a name under these.
const LAN_SUFFIXES: [&str; 7] = ["", ".local", ".lan", ".home", ".home.arpa", ".internal", ".localdomain"];

pub(super) struct Site {
    own: Vec<String>,
    /// The operator's names. A proxy may stand behind one, with another port or `Host`.
    given: Vec<String>,
}

/// A DNS name in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct HostName(String);

/// Where the world reaches the gateway: an origin, with HTTPS unless it is this machine.
#[derive(Clone, Debug, PartialEq)]
pub struct PublicUrl(Url);

/// The path of the MCP endpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointPath(String);

pub(super) async fn check(State(site): State<Arc<Site>>, request: Request, next: Next) -> Result<Response, Refusal> {
    site.admit(request.headers()).map_err(|why| Refusal::new(StatusCode::FORBIDDEN, "forbidden", why))?;
    Ok(next.run(request).await)
}

impl Site {
    pub fn new(config: &Config) -> Self {
        Self::of(&gethostname::gethostname().to_string_lossy(), config)
    }

    fn of(machine: &str, config: &Config) -> Self {
        let machine = normal(machine);
        let short = machine.split('.').next().unwrap_or_default();
        let mut own = LAN_SUFFIXES.map(|suffix| format!("{short}{suffix}")).to_vec();
        own.extend(["localhost".into(), "host.docker.internal".into(), normal(&config.http_host), machine]);
        let public = config.http_oauth.iter().filter_map(|url| url.0.domain().map(normal));
        Self { own, given: config.http_allow_hosts.iter().map(|name| name.0.clone()).chain(public).collect() }
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), String> {
        let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = host.ok_or("The request has no valid Host header.")?;
        let name = normal(host.host());
        // Rebinding needs a name, so any address will do: behind NAT or in a container we would not know ours.
        if name.parse::<IpAddr>().is_err() && !self.own.contains(&name) && !self.given.contains(&name) {
            let name = text::cut(&name, 100);
            return Err(format!(
                "This gateway does not answer to {name}. Its operator can add that with --allow-host."
            ));
        }
        let is_ours = |origin: &Authority| {
            let name = normal(origin.host());
            let is_here = name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            *origin == host
                || self.given.contains(&name)
                || (is_here && host.port().is_some() && origin.port() == host.port())
        };
        let mut origins = headers.get_all(header::ORIGIN).iter().map(|origin| Uri::try_from(origin.as_bytes()).ok());
        if origins.all(|origin| origin.is_some_and(|uri| uri.scheme().and(uri.authority()).is_some_and(is_ours))) {
            Ok(())
        } else {
            Err("A page of another site may not use this gateway.".into())
        }
    }
}

impl Setting for HostName {
    fn from_text(text: &str) -> Result<Self, String> {
        match Host::parse(text) {
            Ok(host) if !text.contains('*') => Ok(Self(normal(&host.to_string()))),
            _ => Err(format!("expected one host's name, without a scheme or port, not {text:?}")),
        }
    }
}

impl PublicUrl {
    /// With no slash at its end.
    pub(super) fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }
}

impl Setting for PublicUrl {
    fn from_text(text: &str) -> Result<Self, String> {
        let is_bare = |url: &Url| url.as_str() == url.origin().ascii_serialization() + "/";
        let url = Url::parse(text).ok().filter(|url| is_bare(url) && (url.scheme() == "https" || is_loopback(url)));
        url.map(Self).ok_or_else(|| format!("expected https://HOST with no path, not {text:?}"))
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
        if path == HEALTH || path.starts_with("/oauth/") || path.starts_with("/.well-known/") {
            return Err(format!("{path} has another use"));
        }
        Ok(Self(path))
    }
}

/// Whether this is plain HTTP that stays on the machine.
pub(super) fn is_loopback(url: &Url) -> bool {
    url.scheme() == "http"
        && match url.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(ip)) => ip.is_loopback(),
            Some(Host::Ipv6(ip)) => ip.is_loopback(),
            None => false,
        }
}

fn normal(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(host: &str, origin: Option<&str>) -> bool {
        let config = Config { http_allow_hosts: Setting::from_text("Home.Example").unwrap(), ..Config::default() };
        let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
        headers.extend(origin.map(|origin| (header::ORIGIN, origin.parse().unwrap())));
        Site::of("Pi.fritz.box", &config).admit(&headers).is_ok()
    }

    #[test]
    fn the_machines_own_names_and_any_address_are_ours() {
        for host in ["pi", "PI.local.:9530", "pi.fritz.box", "localhost:1", "[::1]:2", "192.168.1.5", "home.example"] {
            assert!(admits(host, None), "{host}");
        }
        for host in ["evil.example", "pi.evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "a b"] {
            assert!(!admits(host, None), "{host}");
        }
    }

    #[test]
    fn only_our_own_pages_may_call() {
        for origin in ["http://pi:9530", "http://localhost:9530", "https://home.example"] {
            assert!(admits("pi:9530", Some(origin)), "{origin}");
        }
        for origin in ["null", "pi:9530", "http://pi:80", "http://localhost:3000", "http://203.0.113.7:9530"] {
            assert!(!admits("pi:9530", Some(origin)), "{origin}");
        }
    }
}
