//! The BMAHS multicast groups, joined on each interface as it comes and goes.

use std::{
    future::poll_fn,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bmahs_protocol::{Datagram, GROUP_V4, GROUP_V6, PORT};
use socket2::{Domain, Socket, Type};
use tokio::{io::ReadBuf, net::UdpSocket, sync::watch};

use super::{Interface, Lan};

/// Room for the burst in which thousands of devices answer one query. The system may grant less.
const RECEIVE_BUFFER: usize = 8 << 20;
/// This is above the specification's 1400 bytes, which devices with long Chinese summaries exceed.
const MAX_RECEIVED: usize = 9000;

/// Receives from the groups. [`Outlets`] send to them.
pub struct Multicast {
    lan: watch::Receiver<Arc<Lan>>,
    only_v4: Vec<Ipv4Addr>,
    memberships: Vec<Membership>,
    refusals: Vec<(Interface, IpAddr, io::Error)>,
    /// The index of the membership that was polled last. They take turns, so that a flooded interface starves no other.
    turn: usize,
    outlets: watch::Sender<Vec<Arc<Outlet>>>,
    buffer: Box<[u8]>,
}

/// The sockets that send to the groups. The list changes with the interfaces.
pub type Outlets = watch::Receiver<Vec<Arc<Outlet>>>;

/// Sends to one group on one interface.
pub struct Outlet {
    pub interface: Interface,
    /// The interface's address in the group's family.
    pub ip: IpAddr,
    socket: Socket,
}

/// One group that has been joined on one interface.
struct Membership {
    outlet: Arc<Outlet>,
    socket: UdpSocket,
}

impl Multicast {
    /// Joins on loopback and every LAN interface. With `only_v4`, IPv4 is joined at those addresses alone.
    pub fn join(lan: watch::Receiver<Arc<Lan>>, only_v4: Vec<Ipv4Addr>) -> Self {
        let mut multicast = Self {
            lan,
            only_v4,
            memberships: Vec::new(),
            refusals: Vec::new(),
            turn: 0,
            outlets: watch::Sender::default(),
            buffer: vec![0; MAX_RECEIVED].into(),
        };
        multicast.rejoin();
        multicast
    }

    pub fn outlets(&self) -> Outlets {
        self.outlets.subscribe()
    }

    /// Returns where a group could not be joined, and why.
    pub fn refusals(&self) -> &[(Interface, IpAddr, io::Error)] {
        &self.refusals
    }

    /// Returns the next valid datagram from this machine or a neighbour, and its sender. While it waits, it joins and
    /// leaves the groups as interfaces come and go.
    pub async fn next(&mut self) -> (Datagram, SocketAddr) {
        loop {
            let (bytes, from) = self.next_bytes().await;
            if let Some(datagram) = Datagram::parse(bytes) {
                return (datagram, from);
            }
        }
    }

    /// Does what [`next`](Self::next) does, but returns a datagram's bytes whether they are valid or not.
    pub async fn next_bytes(&mut self) -> (&[u8], SocketAddr) {
        loop {
            let Self { lan, memberships, turn, buffer, .. } = self;
            let mut received = ReadBuf::new(buffer);
            let receiving = poll_fn(|cx| {
                for _ in 0..memberships.len() {
                    *turn = (*turn + 1) % memberships.len();
                    if let Poll::Ready(from) = memberships[*turn].socket.poll_recv_from(cx, &mut received) {
                        return Poll::Ready(from);
                    }
                }
                Poll::Pending
            });
            let from = tokio::select! {
                from = receiving => from,
                Ok(()) = lan.changed() => {
                    self.rejoin();
                    continue;
                }
            };
            if let Ok(from) = from
                && memberships[*turn].accepts(from, &lan.borrow())
            {
                let length = received.filled().len();
                return (&self.buffer[..length], from);
            }
        }
    }

    /// Lets datagrams queue up for a while without waking the thread, as they would even with nobody reading.
    /// It must not be cancelled, or the groups are left.
    pub async fn pause(&mut self, length: Duration) {
        let mut paused = Vec::with_capacity(self.memberships.len());
        for Membership { outlet, socket } in self.memberships.drain(..) {
            paused.push((outlet, socket.into_std()));
        }
        tokio::time::sleep(length).await;
        let count = paused.len();
        for (outlet, socket) in paused {
            if let Ok(socket) = socket.and_then(UdpSocket::from_std) {
                self.memberships.push(Membership { outlet, socket });
            }
        }
        if self.memberships.len() < count {
            self.rejoin();
        }
    }

    fn rejoin(&mut self) {
        let lan = self.lan.borrow_and_update().clone();
        // The old memberships end only after the new ones have begun, so that no datagram is missed.
        let mut old = std::mem::take(&mut self.memberships);
        self.refusals.clear();
        for interface in &lan.interfaces {
            for ip in self.addresses_to_join(interface) {
                let existing = old.iter().position(|old| old.outlet.interface == *interface && old.outlet.ip == ip);
                if let Some(index) = existing {
                    self.memberships.push(old.swap_remove(index));
                    continue;
                }
                match Membership::join(interface, ip) {
                    Ok(membership) => self.memberships.push(membership),
                    Err(error) => {
                        tracing::warn!("no multicast on {} ({ip}): {error}", interface.name);
                        self.refusals.push((interface.clone(), ip, error));
                    }
                }
            }
        }
        self.outlets.send_replace(self.memberships.iter().map(|membership| membership.outlet.clone()).collect());
    }

    /// Returns the addresses of an interface at which a group is to be joined, one at most for each family.
    fn addresses_to_join(&self, interface: &Interface) -> Vec<IpAddr> {
        let ipv4 = if !self.only_v4.is_empty() {
            let chosen = self.only_v4.iter().copied().find(|wanted| interface.ips().any(|ip| ip == *wanted));
            // An interface that the operator left out is left out for IPv6 too.
            if chosen.is_none() {
                return Vec::new();
            }
            chosen
        } else if interface.is_lan || interface.is_loopback() {
            interface.ipv4()
        } else {
            None
        };
        let mut addresses = Vec::new();
        if let Some(ipv4) = ipv4 {
            addresses.push(ipv4.into());
        }
        if interface.is_lan
            && let Some(ipv6) = interface.ipv6()
        {
            addresses.push(ipv6.into());
        }
        addresses
    }
}

impl Outlet {
    /// Sends to the group. Discovery repeats itself, so a failure is only logged.
    pub fn send(&self, datagram: &[u8]) {
        if let Err(error) = self.try_send(datagram) {
            tracing::debug!("cannot multicast on {} ({}): {error}", self.interface.name, self.ip);
        }
    }

    pub fn try_send(&self, datagram: &[u8]) -> io::Result<()> {
        let group = match self.ip {
            IpAddr::V4(_) => SocketAddr::from((GROUP_V4, PORT)),
            IpAddr::V6(_) => SocketAddrV6::new(GROUP_V6, PORT, 0, self.interface.index).into(),
        };
        self.socket.send_to(datagram, &group.into())?;
        Ok(())
    }
}

impl Membership {
    /// Joins the group with a socket of its own, because Linux allows one socket only 20 memberships.
    fn join(interface: &Interface, ip: IpAddr) -> io::Result<Self> {
        let open = || -> io::Result<Socket> {
            let socket = Socket::new(Domain::for_address((ip, 0).into()), Type::DGRAM, None)?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        let receiver = open()?;
        let sender = open()?;
        receiver.set_reuse_address(true)?;
        #[cfg(unix)]
        receiver.set_reuse_port(true)?;
        let _ = receiver.set_recv_buffer_size(RECEIVE_BUFFER);
        match ip {
            IpAddr::V4(ip) => {
                #[cfg(target_os = "linux")]
                receiver.set_multicast_all_v4(false)?;
                receiver.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)).into())?;
                receiver.join_multicast_v4(&GROUP_V4, &ip)?;
                sender.set_multicast_if_v4(&ip)?;
                sender.set_multicast_ttl_v4(2)?;
            }
            IpAddr::V6(_) => {
                receiver.set_only_v6(true)?;
                receiver.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)).into())?;
                receiver.join_multicast_v6(&GROUP_V6, interface.index)?;
                sender.set_multicast_if_v6(interface.index)?;
                sender.set_multicast_hops_v6(1)?;
            }
        }
        let outlet = Arc::new(Outlet { interface: interface.clone(), ip, socket: sender });
        Ok(Self { outlet, socket: UdpSocket::from_std(receiver.into())? })
    }

    /// Returns true if a datagram that this socket received from `sender` is to be read.
    fn accepts(&self, sender: SocketAddr, lan: &Lan) -> bool {
        // Linux gives a copy to every IPv6 socket, so each takes only what came in on its own interface.
        if let SocketAddr::V6(sender) = sender
            && sender.scope_id() != 0
        {
            return sender.scope_id() == self.outlet.interface.index;
        }
        // The port also takes unicast, which could come from anywhere.
        let ip = sender.ip();
        lan.is_neighbour(ip) || lan.is_own(ip) || ip.is_unspecified()
    }
}
