//! The names that we answer to. A web page must not reach the gateway, from its own site or by DNS rebinding.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::Response,
};

use super::Refusal;
use crate::{
    config::{FrontConfig, http::normalize_host},
    text,
};

/// What home routers and mDNS put after a machine's name. Nobody can register a name under these.
const LAN_SUFFIXES: [&str; 7] = ["", ".local", ".lan", ".home", ".home.arpa", ".internal", ".localdomain"];

pub(super) struct Site {
    own: Vec<String>,
    /// The operator's names. A proxy may stand behind one, with another port or `Host`.
    given: Vec<String>,
}

pub(super) async fn check(State(site): State<Arc<Site>>, request: Request, next: Next) -> Result<Response, Refusal> {
    site.admit(request.headers()).map_err(|why| Refusal::new(StatusCode::FORBIDDEN, "forbidden", why))?;
    Ok(next.run(request).await)
}

impl Site {
    pub fn new(config: &FrontConfig) -> Self {
        Self::of(&gethostname::gethostname().to_string_lossy(), config)
    }

    fn of(machine: &str, config: &FrontConfig) -> Self {
        let machine = normalize_host(machine);
        let short = machine.split('.').next().unwrap_or_default();
        let mut own = LAN_SUFFIXES.map(|suffix| format!("{short}{suffix}")).to_vec();
        own.extend(["localhost".into(), "host.docker.internal".into(), normalize_host(&config.http_host), machine]);
        let public = config.http_oauth.iter().filter_map(|url| url.domain());
        Self { own, given: config.http_allow_hosts.iter().map(|name| name.as_str().to_owned()).chain(public).collect() }
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), String> {
        let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = host.ok_or("The request has no valid Host header.")?;
        let name = normalize_host(host.host());
        // Rebinding needs a name, so any address will do: behind NAT or in a container we would not know ours.
        if name.parse::<IpAddr>().is_err() && !self.own.contains(&name) && !self.given.contains(&name) {
            let name = text::cut(&name, 100);
            return Err(format!(
                "This gateway does not answer to {name}. Its operator can add that with --allow-host."
            ));
        }
        let is_ours = |origin: &Authority| {
            let name = normalize_host(origin.host());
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Setting;

    fn admits(host: &str, origin: Option<&str>) -> bool {
        let config =
            FrontConfig { http_allow_hosts: Setting::from_text("Home.Example").unwrap(), ..FrontConfig::default() };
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
