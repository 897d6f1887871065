//! Putting a [`Host`] on the network.

mod announce;
mod mdns;
mod server;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use bmahs_protocol::{Address, Datagram, Query};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::TcpListener,
    sync::{broadcast, watch},
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use crate::{
    Device, Host,
    lan::{Lan, Multicast, Outlets},
    stop_signal,
};

/// Serves one device on a free port until SIGINT or SIGTERM, then says goodbye. It prints the id and the address.
/// With `BMAHS_DISCOVERY=off` it listens on loopback alone, and announces nothing.
pub async fn run(device: impl Device) -> io::Result<()> {
    let stop = stop_signal()?;
    let is_discovery_off = std::env::var("BMAHS_DISCOVERY").is_ok_and(|value| Reach::is_off(&value));
    let reach = if is_discovery_off { Reach::Loopback } else { Reach::Lan { only_v4: Vec::new() } };
    let publisher = Publisher::start(reach).await?;
    let host = Host::new(device);
    let (address, _) = publisher.publish(host.clone(), 0)?;
    println!("{} {address}", host.hello().id());
    stop.await;
    publisher.stop().await;
    Ok(())
}

/// Who can find and call published devices.
#[derive(Clone, Debug)]
pub enum Reach {
    /// Programs on this machine that know the port.
    Loopback,
    /// Whoever is told the port, at this address of this machine. Nothing is announced.
    At(IpAddr),
    /// The LAN, by multicast and mDNS. `only_v4`, unless empty, picks the interfaces to announce on.
    Lan { only_v4: Vec<Ipv4Addr> },
}

/// Gives each of any number of devices a port, an announce cycle and an mDNS record.
pub struct Publisher {
    /// Where it listens if it has no network.
    ip: IpAddr,
    network: Option<Network>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

struct Network {
    lan: watch::Receiver<Arc<Lan>>,
    outlets: Outlets,
    queries: broadcast::Sender<Arc<Query>>,
    mdns: Option<mdns::Responder>,
    _receiving: AbortOnDropHandle<()>,
}

impl Reach {
    /// Returns true if a switch such as `BMAHS_DISCOVERY` says no.
    pub fn is_off(switch: &str) -> bool {
        ["off", "0", "false", "no"].iter().any(|off| switch.trim().eq_ignore_ascii_case(off))
    }
}

impl Publisher {
    pub async fn start(reach: Reach) -> io::Result<Self> {
        let loopback = Ipv4Addr::LOCALHOST.into();
        let (ip, network) = match reach {
            Reach::Loopback => (loopback, None),
            Reach::At(ip) => (ip, None),
            Reach::Lan { only_v4 } => (loopback, Some(Network::join(only_v4).await?)),
        };
        Ok(Self { ip, network, tasks: TaskTracker::new(), stop: CancellationToken::new() })
    }

    /// Listens on `port` (0 for a free one), then announces. Cancel the token to withdraw this one device for good.
    pub fn publish(&self, host: Arc<Host>, port: u16) -> io::Result<(Address, CancellationToken)> {
        let listener = match self.network {
            None => listen(self.ip, port)?,
            // A machine may have no IPv6 at all.
            Some(_) => {
                listen(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port))?
            }
        };
        let mut address = SocketAddr::from((self.ip, listener.local_addr()?.port()));
        let stop = self.stop.child_token();
        let lan = self.network.as_ref().map(|network| network.lan.clone());
        self.tasks.spawn(server::serve(host.clone(), listener, lan, stop.clone()));
        if let Some(network) = &self.network {
            let announcer = announce::Announcer::new(host, address.port(), network);
            address = announcer.address().unwrap_or(address);
            self.tasks.spawn(announcer.run(stop.clone()));
        }
        Ok((address.into(), stop))
    }

    /// Withdraws every device, and waits for the goodbyes.
    pub async fn stop(self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Network {
    async fn join(only_v4: Vec<Ipv4Addr>) -> io::Result<Self> {
        let lan = Lan::watch().await?;
        let multicast = Multicast::join(lan.clone(), only_v4);
        let outlets = multicast.outlets();
        let queries = broadcast::Sender::new(64);
        let receiving = AbortOnDropHandle::new(tokio::spawn(forward_queries(multicast, queries.clone())));
        let mdns = match mdns::Responder::start() {
            Ok(responder) => Some(responder),
            Err(error) => {
                tracing::warn!("no mDNS: {error}");
                None
            }
        };
        Ok(Self { lan, outlets, queries, mdns, _receiving: receiving })
    }
}

async fn forward_queries(mut multicast: Multicast, queries: broadcast::Sender<Arc<Query>>) {
    loop {
        if let (Datagram::Query(query), _) = multicast.next().await {
            let _ = queries.send(Arc::new(query));
        }
    }
}

fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    let address = SocketAddr::from((ip, port));
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // On Windows this option would let another program take the port over.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    TcpListener::from_std(socket.into())
}
