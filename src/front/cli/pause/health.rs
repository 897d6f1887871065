//! Asking the gateway on this machine's port whether it is paused. That takes no token.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use reqwest::Client;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use crate::{
    config::{Config, http::HEALTH_PATH},
    front::http::{PAUSED_HEADER, crypto},
};

const PATIENCE: Duration = Duration::from_secs(3);

pub enum Health {
    Answered {
        is_paused: bool,
    },
    /// Something listens there and does not say. It may be an older gateway, or one that is stalled.
    Unknown,
}

/// Returns the origin and the answer of whatever listens on `http_port`, at loopback and at `http_host`.
pub async fn of_local_gateways(config: &Config) -> Vec<(String, Health)> {
    let mut found = Vec::new();
    for address in addresses(config).await {
        if let Ok(Ok(_)) = timeout(PATIENCE, TcpStream::connect(address)).await {
            found.push(ask(address).await);
        }
    }
    found
}

async fn addresses(config: &Config) -> BTreeSet<SocketAddr> {
    let port = config.http_port;
    if port == 0 {
        return BTreeSet::new();
    }
    let mut addresses = BTreeSet::from([(Ipv4Addr::LOCALHOST, port).into()]);
    let host = config.http_host.trim_matches(['[', ']']);
    if let Ok(Ok(configured)) = timeout(PATIENCE, lookup_host((host, port))).await {
        for address in configured {
            if !address.ip().is_unspecified() {
                addresses.insert(address);
            } else if address.is_ipv6() {
                addresses.insert((Ipv6Addr::LOCALHOST, port).into());
            }
        }
    }
    addresses
}

/// Tries with and without TLS, since that gateway has settings of its own.
async fn ask(address: SocketAddr) -> (String, Health) {
    for scheme in ["http", "https"] {
        let origin = format!("{scheme}://{address}");
        if let Ok(health) = ask_at(&origin).await {
            return (origin, health);
        }
    }
    (format!("http://{address}"), Health::Unknown)
}

async fn ask_at(origin: &str) -> reqwest::Result<Health> {
    let _ = crypto().install_default();
    // Nothing secret is sent, and a certificate is seldom made out to the loopback address.
    let client = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_danger_accept_invalid_certs(true)
        .timeout(PATIENCE)
        .build()?;
    let response = client.get(format!("{origin}{HEALTH_PATH}")).send().await?;
    Ok(match response.headers().get(PAUSED_HEADER) {
        Some(value) => Health::Answered { is_paused: value == "true" },
        None => Health::Unknown,
    })
}
