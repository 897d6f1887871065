//! Asks the gateways that this user's agents may use whether they are paused. That takes no token.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use futures_util::future::join_all;
use reqwest::Client;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use crate::{
    config::{FrontConfig, http::HEALTH_PATH},
    front::{
        cli::setup::other_gateways,
        http::{PAUSED_HEADER, crypto},
    },
};

const TIMEOUT: Duration = Duration::from_secs(3);

pub enum GatewayHealth {
    Answered {
        is_paused: bool,
    },
    /// Something listens there and does not say. It may be an older gateway, or one that is stalled.
    Unknown,
}

/// Returns the origin and the answer of whatever listens on `http_port`, at `http_host` or any address of this machine.
pub async fn of_local_gateways(config: &FrontConfig) -> Vec<(String, GatewayHealth)> {
    let mut addresses = Vec::from_iter(addresses(config).await);
    // A gateway that listens everywhere is best named by loopback, where a token may be sent without TLS.
    addresses.sort_by_key(|address| !address.ip().is_loopback());
    let asking = addresses.into_iter().map(|address| async move {
        let is_listening = matches!(timeout(TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_)));
        if is_listening { Some(ask(address).await) } else { None }
    });
    join_all(asking).await.into_iter().flatten().collect()
}

/// Returns the URL and the answer of each gateway to which a client of this user connects.
pub async fn of_clients_gateways() -> Vec<(String, GatewayHealth)> {
    let asking = other_gateways::of_clients().into_iter().map(|url| async move {
        match ask_at(&url.origin()).await {
            Ok(health) => Some((url.to_string(), health)),
            // This machine's own gateway is not running. One elsewhere may only be out of our reach.
            Err(error) if error.is_connect() && url.is_loopback() => None,
            Err(_) => Some((url.to_string(), GatewayHealth::Unknown)),
        }
    });
    join_all(asking).await.into_iter().flatten().collect()
}

async fn addresses(config: &FrontConfig) -> BTreeSet<SocketAddr> {
    let port = config.http_port;
    if port == 0 {
        return BTreeSet::new();
    }
    let mut ips = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    ips.extend(listening_on(port).unwrap_or_else(interface_addresses));
    let mut addresses: BTreeSet<SocketAddr> = ips.into_iter().map(|ip| (ip, port).into()).collect();
    let host = config.http_host.trim_matches(['[', ']']);
    if let Ok(Ok(configured)) = timeout(TIMEOUT, lookup_host((host, port))).await {
        addresses.extend(configured);
    }
    addresses.retain(|address| !address.ip().is_unspecified());
    addresses
}

/// Returns the addresses at which Linux has a listener on the port. Some, such as 127.0.0.2, belong to no interface.
fn listening_on(port: u16) -> Option<Vec<IpAddr>> {
    let v4 = fs::read_to_string("/proc/net/tcp").ok()?;
    let v6 = fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    Some(v4.lines().chain(v6.lines()).filter_map(|row| listener_in(row, port)).collect())
}

/// Reads a row of `/proc/net/tcp` or `tcp6`, and returns its address if it is a listener on the port.
fn listener_in(row: &str, port: u16) -> Option<IpAddr> {
    const LISTENING: &str = "0A";
    let [_, local, _, LISTENING, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let mut bytes = hex::decode(local.strip_suffix(&format!(":{port:04X}"))?).ok()?;
    // Each four bytes are printed as a number in the machine's own byte order.
    if cfg!(target_endian = "little") {
        for word in bytes.chunks_mut(4) {
            word.reverse();
        }
    }
    match <[u8; 4]>::try_from(&*bytes) {
        Ok(v4) => Some(v4.into()),
        Err(_) => Some(<[u8; 16]>::try_from(bytes).ok()?.into()),
    }
}

fn interface_addresses() -> Vec<IpAddr> {
    if_addrs::get_if_addrs().unwrap_or_default().iter().map(if_addrs::Interface::ip).collect()
}

/// Asks with and without TLS, since that gateway has settings of its own. Returns the origin that answered.
async fn ask(address: SocketAddr) -> (String, GatewayHealth) {
    for scheme in ["http", "https"] {
        let origin = format!("{scheme}://{address}");
        if let Ok(health) = ask_at(&origin).await {
            return (origin, health);
        }
    }
    (format!("http://{address}"), GatewayHealth::Unknown)
}

async fn ask_at(origin: &str) -> reqwest::Result<GatewayHealth> {
    let _ = crypto().install_default();
    // Nothing secret is sent, and a certificate is seldom made out to the loopback address.
    let client = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_danger_accept_invalid_certs(true)
        .timeout(TIMEOUT)
        .build()?;
    let response = client.get(format!("{origin}{HEALTH_PATH}")).send().await?;
    Ok(match response.headers().get(PAUSED_HEADER) {
        Some(value) => GatewayHealth::Answered { is_paused: value == "true" },
        None => GatewayHealth::Unknown,
    })
}
