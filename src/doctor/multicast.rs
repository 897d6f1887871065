//! Checks whether multicast works on each interface, and what other machines send to the groups.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::{
    lan::{Interface, Lan, Multicast, Outlet},
    random_hex, unix_time,
};
use bmahs_gateway::{config::Config, discovery};
use bmahs_protocol::{Announce, Datagram, Fields, GROUP_V4, GROUP_V6, PORT, Query};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{
    Cause, Finding, Severity, Topic,
    interfaces::{down_interfaces, is_link_local},
    mdns,
};

const EXAMPLE_ANNOUNCE: &str = r#"{"version":1,"protocol":"bmahs/1.2","kind":"announce","id":"my-lamp","type":"light","control":"tcp://192.168.1.20:9527"}"#;
/// An IPv6 address cannot send for its first second or two, so a probe is sent up to this many times.
const PROBE_ROUNDS: u32 = 4;
/// Anyone can send, so only this many senders are remembered.
const MAX_SENDERS: usize = 32;

/// A query that the doctor sends through one outlet, to see whether it comes back.
struct EchoProbe<'a> {
    outlet: &'a Outlet,
    sender_id: String,
    last_send: io::Result<()>,
    has_returned: bool,
}

/// What the groups have carried, apart from the doctor's own probes.
#[derive(Default)]
struct GroupTraffic {
    /// These other machines have sent something.
    machines: BTreeSet<IpAddr>,
    /// A gateway would ignore what these senders send, for these reasons.
    ignored: BTreeMap<IpAddr, String>,
}

/// Joins the groups as the gateway does, sends a probe to each, and listens for `duration`.
pub async fn check(lan: watch::Receiver<Arc<Lan>>, config: &Config, duration: Duration) -> Vec<Finding> {
    let mut multicast = Multicast::join(lan.clone(), config.mcast_if_v4.clone());
    let mut findings = Vec::new();
    for (interface, ip, error) in multicast.refusals().iter() {
        findings.push(cannot_join(interface, *ip, error));
    }
    let down = down_interfaces();
    let run_id = random_hex::<4>();
    let outlets = multicast.outlets().borrow().clone();
    let mut probes = Vec::new();
    for outlet in outlets.iter().filter(|outlet| !down.contains_key(&outlet.interface.index)) {
        let sender_id = format!("doctor-{run_id}-{}", probes.len());
        probes.push(EchoProbe { outlet, sender_id, last_send: Ok(()), has_returned: false });
    }

    let mut traffic = GroupTraffic::default();
    let start = Instant::now();
    for round in 1..=PROBE_ROUNDS {
        for probe in probes.iter_mut().filter(|probe| !probe.has_returned) {
            probe.send();
        }
        let round_end = start + duration * round / PROBE_ROUNDS;
        while let Ok((bytes, from)) = timeout_at(round_end, multicast.next_bytes()).await {
            let datagram = Datagram::parse(bytes);
            if let Some(Datagram::Query(query)) = &datagram
                && let Some(probe) = probes.iter_mut().find(|probe| probe.sender_id == query.sender)
            {
                probe.has_returned = true;
            } else {
                traffic.add(datagram, bytes, from, &lan.borrow());
            }
        }
    }
    findings.extend(probes.iter().map(EchoProbe::finding));
    findings.extend(traffic.findings());
    findings.extend(mdns::check(config).await);
    findings
}

impl EchoProbe<'_> {
    fn send(&mut self) {
        // No device has this type, so none answers.
        let query = Query { sender: self.sender_id.clone(), want: "doctor".into() };
        self.last_send = self.outlet.try_send(&query.to_bytes(unix_time()));
    }

    /// Says what became of the probe.
    ///
    /// On Linux, a datagram that loops back passes the firewall as one from the LAN does.
    fn finding(&self) -> Finding {
        let Outlet { interface, ip, .. } = self.outlet;
        let joined = format!("{}: joined {}", interface.name, group_address(*ip));
        if self.has_returned {
            return Topic::Multicast.ok(format_args!("{joined}, and what is sent comes back"));
        }
        let (cause, message) = match &self.last_send {
            Ok(()) => (Cause::NoEcho, format!("{joined}, but what is sent does not come back")),
            Err(error) => (Cause::CannotSend, format!("{joined}, but cannot send: {error}")),
        };
        Topic::Multicast.with_severity(severity_of_failure(interface, *ip), cause, message)
    }
}

impl GroupTraffic {
    fn add(&mut self, datagram: Option<Datagram>, bytes: &[u8], from: SocketAddr, lan: &Lan) {
        if self.machines.len() < MAX_SENDERS && !lan.is_own(from.ip()) && !from.ip().is_unspecified() {
            self.machines.insert(from.ip());
        }
        let why_ignored = match datagram {
            Some(Datagram::Announce(announce)) => why_not_dialled(&announce, from, lan),
            Some(_) => None,
            None => Some(format!(
                "sends something that is not a BMAHS 1.x datagram: {}. An announce is like {EXAMPLE_ANNOUNCE}",
                why_unreadable(bytes)
            )),
        };
        if self.ignored.len() < MAX_SENDERS
            && let Some(why) = why_ignored
        {
            self.ignored.insert(from.ip(), why);
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        if !self.machines.is_empty() {
            let machines = self.machines.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let more = if self.machines.len() == MAX_SENDERS { ", and perhaps more" } else { "" };
            findings.push(Topic::Multicast.ok(format_args!("Heard from {machines}{more}")));
        }
        for (ip, why) in &self.ignored {
            findings.push(Topic::Multicast.problem(Cause::AnnounceIgnored, format_args!("{ip} {why}")));
        }
        findings
    }
}

/// Says why a gateway would not dial the device of an announce, if it would not.
fn why_not_dialled(announce: &Announce, from: SocketAddr, lan: &Lan) -> Option<String> {
    let id = &announce.identity.id;
    let Some(control) = &announce.control else { return Some(format!("announces {id:?} without an address")) };
    match control.socket() {
        Some(claimed) if discovery::announced(lan, claimed, from).is_some() => None,
        _ => Some(format!("announces {id:?} at {control}, which is no neighbour's address")),
    }
}

/// Says why these bytes were not taken for a datagram.
fn why_unreadable(bytes: &[u8]) -> String {
    let Ok(fields) = serde_json::from_slice::<Fields>(bytes) else { return "it is not a JSON object".into() };
    let needed = [("version", "v"), ("protocol", "proto"), ("kind", "kind"), ("id", "id")];
    for (key, older_key) in needed {
        if !fields.contains_key(key) && !fields.contains_key(older_key) {
            return format!("it has no `{key}`");
        }
    }
    "its `version`, `protocol`, `kind` or `id` has a value that cannot be used".into()
}

fn cannot_join(interface: &Interface, ip: IpAddr, error: &io::Error) -> Finding {
    let cause = if error.kind() == io::ErrorKind::AddrInUse { Cause::PortTaken } else { Cause::CannotJoin };
    let message = format_args!("{}: cannot join {}: {error}", interface.name, group_address(ip));
    Topic::Multicast.with_severity(severity_of_failure(interface, ip), cause, message)
}

/// Returns how much it matters that multicast fails from the address `ip`.
///
/// Devices speak IPv4 where there is any, and loopback serves only those on this machine.
fn severity_of_failure(interface: &Interface, ip: IpAddr) -> Severity {
    let needs_ipv6 = interface.ipv4().is_none() && !interface.ips().all(is_link_local);
    let is_spare = ip.is_loopback() || (ip.is_ipv6() && !needs_ipv6);
    if is_spare { Severity::Note } else { Severity::Problem }
}

fn group_address(ip: IpAddr) -> SocketAddr {
    SocketAddr::new(if ip.is_ipv4() { GROUP_V4.into() } else { GROUP_V6.into() }, PORT)
}
