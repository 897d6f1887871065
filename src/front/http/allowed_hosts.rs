//! The names that we answer to. A web page must not reach the gateway, from its own site or by DNS rebinding.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use bmahs_gateway::text;

use super::HttpError;
use crate::config::{FrontConfig, http::normalize_host};

/// Home routers and mDNS put these after a machine's name. Nobody can register a name under them.
const LAN_SUFFIXES: [&str; 7] = ["", ".local", ".lan", ".home", ".home.arpa", ".internal", ".localdomain"];

pub(super) struct AllowedHosts {
    own: Vec<String>,
    /// The operator gave these names. A proxy may stand behind one, with another port or `Host`.
    configured: Vec<String>,
}

pub(super) async fn check(
    State(hosts): State<Arc<AllowedHosts>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    hosts
        .check_headers(request.headers())
        .map_err(|reason| HttpError::new(StatusCode::FORBIDDEN, "forbidden", reason))?;
    Ok(next.run(request).await)
}

impl AllowedHosts {
    pub fn new(config: &FrontConfig) -> Self {
        Self::for_machine(&gethostname::gethostname().to_string_lossy(), config)
    }

    fn for_machine(machine: &str, config: &FrontConfig) -> Self {
        let machine = normalize_host(machine);
        let short = machine.split('.').next().unwrap_or_default();
        let mut own = LAN_SUFFIXES.map(|suffix| format!("{short}{suffix}")).to_vec();
        own.extend(["localhost".into(), "host.docker.internal".into(), normalize_host(&config.http_host), machine]);
        let public = config.http_oauth.iter().filter_map(|url| url.domain());
        Self {
            own,
            configured: config.http_allow_hosts.iter().map(|name| name.as_str().to_owned()).chain(public).collect(),
        }
    }

    fn check_headers(&self, headers: &HeaderMap) -> Result<(), String> {
        let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = host.ok_or("The request has no valid Host header.")?;
        let name = normalize_host(host.host());
        // Rebinding needs a name, so any address will do: behind NAT or in a container we would not know ours.
        let is_address = name.parse::<IpAddr>().is_ok();
        if !is_address && !self.own.contains(&name) && !self.configured.contains(&name) {
            let name = text::cut(&name, 100);
            return Err(format!(
                "This gateway does not answer to {name}. Its operator can add that with --allow-host."
            ));
        }
        for origin in headers.get_all(header::ORIGIN) {
            if !self.is_own_origin(origin, &host) {
                return Err("A page of another site may not use this gateway.".into());
            }
        }
        Ok(())
    }

    fn is_own_origin(&self, origin: &HeaderValue, host: &Authority) -> bool {
        let Ok(uri) = Uri::try_from(origin.as_bytes()) else { return false };
        let (Some(_), Some(origin)) = (uri.scheme(), uri.authority()) else { return false };
        let name = normalize_host(origin.host());
        let is_loopback = name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let has_same_port = host.port().is_some() && origin.port() == host.port();
        origin == host || self.configured.contains(&name) || (is_loopback && has_same_port)
    }
}

#[cfg(test)]
mod tests {
    use bmahs_gateway::config::Setting;

    use super::*;

    fn admits(host: &str, origin: Option<&str>) -> bool {
        let config =
            FrontConfig { http_allow_hosts: Setting::from_text("Home.Example").unwrap(), ..FrontConfig::default() };
        let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
        headers.extend(origin.map(|origin| (header::ORIGIN, origin.parse().unwrap())));
        AllowedHosts::for_machine("Pi.fritz.box", &config).check_headers(&headers).is_ok()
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
