//! How another machine reaches the gateway that runs here.

use std::{net::Ipv4Addr, path::Path, time::Duration};

use clap::ValueEnum;
use if_addrs::Interface;
use tokio::{net::lookup_host, time::timeout};
use url::{Host, Url};

use super::setup::McpClient;
use crate::{
    config::Secret,
    front::{certificate, socket},
    shell,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Where other machines find a gateway that serves its own certificate.
pub struct Invitation {
    /// This pins the certificate.
    url: Url,
    /// The URL may work with one of these hosts instead.
    other_hosts: Vec<String>,
}

impl Invitation {
    /// Returns `None` unless a gateway with its own certificate runs with this state folder.
    pub async fn of_running_gateway(state_dir: &Path) -> Option<Self> {
        let gateway = socket::status(state_dir).await.ok()??;
        let mut url = Url::parse(&gateway.mcp_url).ok()?;
        // Only the gateway's own certificate is pinned. Any other may be renewed, and has names of its own.
        url.fragment()?;
        let mut other_hosts = Vec::new();
        if url.host() == Some(Host::Ipv4(Ipv4Addr::UNSPECIFIED)) {
            other_hosts = own_hosts().await;
            url.set_host(Some(&other_hosts.remove(0))).ok()?;
        }
        Some(Self { url, other_hosts })
    }

    /// Returns the `setup` command for the token called `name`, with how to use it.
    pub fn for_client(&self, name: &str, token: &Secret) -> String {
        let command =
            shell::join(&["bmahs-mcp", "setup", "--apply", "--gateway", self.url.as_str(), "--token", token.expose()]);
        let text = match McpClient::from_str(name, true) {
            Ok(client) => format!("On the other machine, run:\n\n{command} {client}"),
            Err(_) => {
                let clients: Vec<_> = McpClient::value_variants().iter().map(McpClient::to_string).collect();
                let clients = clients.join(" ");
                format!("On the other machine, run:\n\n{command} CLIENT\n\nFor CLIENT, put one or more of: {clients}.")
            }
        };
        self.with_other_hosts(text)
    }

    /// Returns a command that an operator's token can run on another machine, with how to use it.
    pub fn for_operator(&self) -> String {
        let command = shell::join(&["bmahs-mcp", "--gateway", self.url.as_str(), "device", "list"]);
        self.with_other_hosts(format!(
            "On another machine, put it in BMAHS_GATEWAY_TOKEN and run, for example:\n\n{command}"
        ))
    }

    fn with_other_hosts(&self, text: String) -> String {
        if self.other_hosts.is_empty() {
            return text;
        }
        let host = self.url.host_str().unwrap_or_default();
        format!("{text}\n\nIf it cannot reach {host}, put another: {}.", self.other_hosts.join(" "))
    }
}

/// Returns the names and addresses of this machine, the likeliest to work first. There is at least one.
async fn own_hosts() -> Vec<String> {
    let addresses = lan_addresses(if_addrs::get_if_addrs().unwrap_or_default());
    let mut hosts: Vec<_> = addresses.iter().map(Ipv4Addr::to_string).collect();
    // A name outlasts a new address from the router. That it leads here shows that the machine answers to it.
    if let Some(name) = certificate::mdns_name()
        && let Ok(Ok(mut found)) = timeout(LOOKUP_TIMEOUT, lookup_host((name.clone(), 0))).await
        && found.any(|socket| addresses.iter().any(|address| socket.ip() == *address))
    {
        hosts.insert(0, name);
    }
    if hosts.is_empty() {
        hosts.push(certificate::mdns_name().unwrap_or_else(|| "localhost".into()));
    }
    hosts
}

fn lan_addresses(mut interfaces: Vec<Interface>) -> Vec<Ipv4Addr> {
    // A point-to-point interface is most likely a VPN.
    interfaces.sort_by_key(Interface::is_p2p);
    let mut addresses = Vec::new();
    for interface in interfaces {
        if let std::net::IpAddr::V4(address) = interface.ip()
            && interface.is_oper_up()
            && !address.is_loopback()
            && !address.is_link_local()
        {
            addresses.push(address);
        }
    }
    addresses.sort_by_key(rank);
    addresses
}

/// Orders addresses by how likely they are to be on a home's network. Docker's bridges are in 172.16.0.0/12.
fn rank(address: &Ipv4Addr) -> u8 {
    match address.octets() {
        [192, 168, ..] => 0,
        [10, ..] => 1,
        _ if address.is_private() => 2,
        _ => 3,
    }
}
