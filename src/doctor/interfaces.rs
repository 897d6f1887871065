//! Checks which of this machine's network interfaces discovery can use.

use std::{collections::BTreeMap, net::IpAddr};

use bmahs_device::lan::Lan;
use bmahs_gateway::config::Config;

use super::{Cause, Finding, Severity, Topic};

/// Reports on each interface. Nothing is sent.
pub fn check(lan: &Lan, config: &Config) -> Vec<Finding> {
    let down = down_interfaces();
    let chosen = &config.mcast_if_v4;
    let mut findings = Vec::new();
    let mut has_network = false;
    let mut has_address = false;
    for interface in &lan.interfaces {
        if interface.is_loopback() || interface.nets.is_empty() || down.contains_key(&interface.index) {
            continue;
        }
        let name = &interface.name;
        let nets = interface.nets.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let is_chosen = interface.ips().any(|ip| chosen.iter().any(|chosen| ip == *chosen));
        let left_out = |why| Topic::Interfaces.note(Cause::InterfaceLeftOut, format_args!("{name} ({nets}) {why}"));
        if !is_chosen && !chosen.is_empty() {
            findings.push(left_out("is left out by mcast_if_v4"));
        } else if !is_chosen && !interface.is_lan {
            findings.push(left_out("is a tunnel, and is left out"));
        } else {
            has_network = true;
            has_address |= interface.ips().any(|ip| !is_link_local(ip));
            findings.push(Topic::Interfaces.ok(format_args!("{name} is up, with {nets}")));
        }
    }
    // A machine often has a bridge or a socket that is not in use.
    let severity = if has_network || !config.discovery { Severity::Note } else { Severity::Problem };
    for name in down.values() {
        findings.push(Topic::Interfaces.with_severity(severity, Cause::InterfaceDown, format_args!("{name} is down")));
    }
    for absent in chosen.iter().filter(|ip| !lan.is_own((**ip).into())) {
        let message = format_args!("mcast_if_v4 names {absent}, which no interface has");
        findings.push(Topic::Interfaces.problem(Cause::AddressAbsent, message));
    }
    if !has_network {
        let message = "No interface can carry multicast to other machines";
        findings.push(Topic::Interfaces.with_severity(severity, Cause::NoNetwork, message));
    } else if !has_address {
        findings.push(Topic::Interfaces.note(Cause::NoAddress, "This machine has only link-local addresses"));
    }
    findings
}

/// Returns the index and name of each interface that has an address, but is switched off or has no carrier.
///
/// [`Lan`] does not tell which those are.
pub(super) fn down_interfaces() -> BTreeMap<u32, String> {
    let mut down = BTreeMap::new();
    for interface in if_addrs::get_if_addrs().unwrap_or_default() {
        if !interface.is_oper_up()
            && let Some(index) = interface.index
        {
            down.insert(index, interface.name);
        }
    }
    down
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
