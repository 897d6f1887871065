//! The interfaces, and whether multicast works on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::{
    lan::{Interface, Lan, Multicast, Outlet},
    random_hex, unix_time,
};
use bmahs_protocol::{Datagram, Fields, GROUP_V4, GROUP_V6, PORT, Query};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{Cause, Finding, Status, Topic, mdns};
use crate::{config::Config, discovery};

const ANNOUNCE: &str = r#"{"version":1,"protocol":"bmahs/1.2","kind":"announce","id":"my-lamp","type":"light","control":"tcp://192.168.1.20:9527"}"#;
/// An IPv6 address cannot send for its first second or two, so a probe is repeated.
const PROBES: u32 = 4;
/// Anyone can send, so only this many senders are remembered.
const MAX_SENDERS: usize = 32;

/// What was heard on the groups.
#[derive(Default)]
struct Heard {
    /// The ids of our own probes.
    echoes: BTreeSet<String>,
    machines: BTreeSet<IpAddr>,
    ignored: BTreeMap<IpAddr, String>,
}

/// Each interface, and whether discovery can use it. Nothing is sent.
pub fn interfaces(lan: &Lan, config: &Config) -> Vec<Finding> {
    let (down, only) = (down_interfaces(), &config.mcast_if_v4);
    let mut findings = Vec::new();
    let (mut has_network, mut has_address) = (false, false);
    for interface in lan.interfaces.iter().filter(|it| !it.is_loopback() && !it.nets.is_empty()) {
        let (name, is_named) = (&interface.name, only.iter().any(|ip| has(interface, *ip)));
        let nets = interface.nets.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let left_out = |why| Topic::Interfaces.note(Cause::InterfaceLeftOut, format_args!("{name} ({nets}) {why}"));
        if down.contains_key(&interface.index) {
            continue;
        } else if !is_named && !only.is_empty() {
            findings.push(left_out("is left out by mcast_if_v4"));
        } else if !is_named && !interface.is_lan {
            findings.push(left_out("is a tunnel, and is left out"));
        } else {
            has_network = true;
            has_address |= interface.ips().any(|ip| !is_link_local(ip));
            findings.push(Topic::Interfaces.ok(format_args!("{name} is up, with {nets}")));
        }
    }
    // A machine often has a bridge or a socket that is not in use.
    let status = if has_network || !config.discovery { Status::Note } else { Status::Problem };
    for name in down.values() {
        findings.push(Topic::Interfaces.fault(status, Cause::InterfaceDown, format_args!("{name} is down")));
    }
    for absent in only.iter().filter(|ip| !lan.is_own((**ip).into())) {
        let message = format_args!("mcast_if_v4 names {absent}, which no interface has");
        findings.push(Topic::Interfaces.problem(Cause::AddressAbsent, message));
    }
    if !has_network {
        let message = "No interface can carry multicast to other machines";
        findings.push(Topic::Interfaces.fault(status, Cause::NoNetwork, message));
    } else if !has_address {
        findings.push(Topic::Interfaces.note(Cause::NoAddress, "This machine has only link-local addresses"));
    }
    findings
}

/// Joins the groups as the gateway does, sends a probe on each, and listens for `span`.
pub async fn listen(lan: watch::Receiver<Arc<Lan>>, config: &Config, span: Duration) -> Vec<Finding> {
    let (mut multicast, down) = (Multicast::join(lan.clone(), config.mcast_if_v4.clone()), down_interfaces());
    let mut findings: Vec<_> = multicast.refusals().iter().map(refusal).collect();
    let (run, outlets) = (random_hex::<4>(), multicast.outlets().borrow().clone());
    let live = outlets.iter().filter(|outlet| !down.contains_key(&outlet.interface.index));
    let mut probes: Vec<_> = live.zip(0..).map(|(outlet, n)| (outlet, format!("doctor-{run}-{n}"), Ok(()))).collect();

    let (mut heard, start) = (Heard::default(), Instant::now());
    for round in 1..=PROBES {
        for (outlet, id, sent) in probes.iter_mut().filter(|(_, id, _)| !heard.echoes.contains(id)) {
            // No device has this type, so none answers.
            *sent = outlet.try_send(&Query { sender: id.clone(), want: "doctor".into() }.to_bytes(unix_time()));
        }
        while let Ok((bytes, from)) = timeout_at(start + span * round / PROBES, multicast.next_bytes()).await {
            let datagram = Datagram::parse(bytes);
            match datagram {
                Some(Datagram::Query(query)) if probes.iter().any(|(_, id, _)| *id == query.sender) => {
                    heard.echoes.insert(query.sender);
                }
                _ => heard.add(datagram, bytes, from, &lan.borrow()),
            }
        }
    }
    findings.extend(probes.iter().map(|(outlet, id, sent)| verdict(outlet, heard.echoes.contains(id), sent)));
    findings.extend(heard.findings());
    findings.extend(mdns::check(config).await);
    findings
}

/// Says why these bytes were not taken for a datagram.
fn flaw(bytes: &[u8]) -> String {
    let Ok(fields) = serde_json::from_slice::<Fields>(bytes) else { return "it is not a JSON object".into() };
    let needed = [("version", "v"), ("protocol", "proto"), ("kind", "kind"), ("id", "id")];
    for (key, older_key) in needed {
        if !fields.contains_key(key) && !fields.contains_key(older_key) {
            return format!("it has no `{key}`");
        }
    }
    "its `version`, `protocol`, `kind` or `id` has a value that cannot be used".into()
}

impl Heard {
    fn add(&mut self, datagram: Option<Datagram>, bytes: &[u8], from: SocketAddr, lan: &Lan) {
        if self.machines.len() < MAX_SENDERS && !lan.is_own(from.ip()) && !from.ip().is_unspecified() {
            self.machines.insert(from.ip());
        }
        let why = match datagram {
            None => format!(
                "sends something that is not a BMAHS 1.x datagram: {}. An announce is like {ANNOUNCE}",
                flaw(bytes)
            ),
            Some(Datagram::Announce(announce)) => match (&announce.control, &announce.identity.id) {
                (Some(at), _) if at.socket().and_then(|at| discovery::announced(lan, at, from)).is_some() => return,
                (Some(at), id) => format!("announces {id:?} at {at}, which is no neighbour's address"),
                (None, id) => format!("announces {id:?} without an address"),
            },
            Some(_) => return,
        };
        if self.ignored.len() < MAX_SENDERS {
            self.ignored.insert(from.ip(), why);
        }
    }

    fn findings(&self) -> impl Iterator<Item = Finding> {
        let machines = self.machines.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let more = if self.machines.len() == MAX_SENDERS { ", and perhaps more" } else { "" };
        let others = (!machines.is_empty()).then(|| Topic::Multicast.ok(format_args!("Heard from {machines}{more}")));
        let ignored = |(ip, why)| Topic::Multicast.problem(Cause::AnnounceIgnored, format_args!("{ip} {why}"));
        others.into_iter().chain(self.ignored.iter().map(ignored))
    }
}

fn refusal((interface, ip, error): &(Interface, IpAddr, io::Error)) -> Finding {
    let cause = if error.kind() == io::ErrorKind::AddrInUse { Cause::PortTaken } else { Cause::CannotJoin };
    let message = format_args!("{}: cannot join {}: {error}", interface.name, group(*ip));
    Topic::Multicast.fault(weight(interface, *ip), cause, message)
}

/// A datagram that loops back passes this machine's firewall on Linux, as one from the LAN does.
fn verdict(outlet: &Outlet, came_back: bool, sent: &io::Result<()>) -> Finding {
    let joined = format!("{}: joined {}", outlet.interface.name, group(outlet.ip));
    let fault =
        |cause, what| Topic::Multicast.fault(weight(&outlet.interface, outlet.ip), cause, joined.clone() + what);
    match sent {
        _ if came_back => Topic::Multicast.ok(format_args!("{joined}, and what is sent comes back")),
        Ok(()) => fault(Cause::NoEcho, ", but what is sent does not come back"),
        Err(error) => fault(Cause::CannotSend, &format!(", but cannot send: {error}")),
    }
}

/// Devices speak IPv4 where there is any, and loopback serves only those on this machine.
fn weight(interface: &Interface, ip: IpAddr) -> Status {
    let is_the_only_way = || interface.ipv4().is_none() && !interface.ips().all(is_link_local);
    let is_spare = ip.is_loopback() || (ip.is_ipv6() && !is_the_only_way());
    if is_spare { Status::Note } else { Status::Problem }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

fn group(ip: IpAddr) -> SocketAddr {
    SocketAddr::new(if ip.is_ipv4() { GROUP_V4.into() } else { GROUP_V6.into() }, PORT)
}

fn has(interface: &Interface, wanted: Ipv4Addr) -> bool {
    interface.ips().any(|ip| ip == wanted)
}

/// By index, those that have an address but are switched off or have no carrier. [`Lan`] does not tell.
fn down_interfaces() -> BTreeMap<u32, String> {
    let addresses = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    addresses.filter(|it| !it.is_oper_up()).filter_map(|it| Some((it.index?, it.name))).collect()
}
