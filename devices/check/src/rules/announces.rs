//! The form of every datagram that the device has sent.

use std::net::{IpAddr, Ipv6Addr};

use bmahs_protocol::{Dialect, MAX_DATAGRAM};
use serde_json::Value;

use super::{description, security};
use crate::{
    json::{
        JsonType::{Bool, Object, Text, Texts, Unsigned},
        ReadFields,
    },
    listener::ReceivedDatagram,
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    2 Must DATAGRAMS "Send one JSON object of at most 1400 bytes in each datagram: UTF-8 without a byte order mark, \
        lower-case keys, `version` 1, `protocol`, `timestamp`, and the `kind` announce, query or goodbye."
    2 Must ANNOUNCE_FIELDS "Put `type`, `service`, `name`, `control`, `port`, `capabilities`, `security`, `state` and \
        `busy` in each announce."
    2 Should ANNOUNCE_EXTRAS "Put `summary`, `model`, `ip` and `event` in each announce that has room for them."
    2 Must ADDRESSES "Announce a LAN address, never loopback and with no zone, and the same port in `control` and \
        `port`."
    3 Must HB "Declare a period above 5 seconds as the number `hb`, and never one below."
    13 Must ANNOUNCED_SECURITY "Announce only `scope`, `auth` and, from 1.1 on, `occupancy` as `security`."
}

pub fn review(probe: &Probe) {
    let Some(listener) = probe.require(POINTS, probe.active_listener()) else { return };
    for datagram in listener.read(|log| log.datagrams.clone()) {
        probe.judge(DATAGRAMS, datagram.transcript(), || expect_well_formed(probe, &datagram));
        if datagram.is("announce") {
            judge_announce(probe, &datagram);
        }
    }
}

fn expect_well_formed(probe: &Probe, datagram: &ReceivedDatagram) -> CheckResult {
    let fields = &datagram.fields;
    ensure!(datagram.flaw.is_none(), "A datagram {}.", datagram.flaw.unwrap_or_default());
    ensure!(datagram.size <= MAX_DATAGRAM, "A datagram has {} bytes.", datagram.size);
    ensure!(!datagram.has_short_keys || probe.dialect() == Dialect::Legacy, "A datagram has the legacy short keys.");
    ensure!(fields.keys().all(|key| !key.contains(char::is_uppercase)), "A datagram has a key with capitals.");
    ensure!(fields.at("version") == 1, "`version` is {}.", fields.at("version"));
    ensure!(fields.text("protocol").starts_with("bmahs"), "`protocol` is {}.", fields.at("protocol"));
    ensure!(fields.at("timestamp").is_number(), "`timestamp` is {}.", fields.at("timestamp"));
    fields.expect_one_of("a datagram", "kind", &["announce", "query", "goodbye"])
}

fn judge_announce(probe: &Probe, announce: &ReceivedDatagram) {
    const PLACE: &str = "an announce";
    let fields = &announce.fields;
    let transcript = announce.transcript();
    probe.judge(description::SAME_IDENTITY, transcript, || description::same_identity(probe, PLACE, fields));
    security::judge_mode(probe, PLACE, fields, transcript);
    probe.judge(ANNOUNCE_FIELDS, transcript, || {
        let mut wanted = ["type", "service", "name", "control", "state"].map(|key| (key, Text)).to_vec();
        wanted.extend([("port", Unsigned), ("capabilities", Texts), ("security", Object)]);
        if probe.dialect() > Dialect::Legacy {
            wanted.push(("busy", Bool));
        }
        fields.expect(PLACE, &wanted)
    });
    probe.judge(ANNOUNCE_EXTRAS, transcript, || {
        let size_of_extras = probe.hello.identity.summary.len() + 100;
        if announce.size + size_of_extras > MAX_DATAGRAM {
            return Ok(());
        }
        let mut wanted = vec![("summary", Text), ("model", Text), ("event", Text)];
        // Without IPv4, or without any network, there is no address to give.
        if announce.from.is_ipv4() && !has_no_network(announce) {
            wanted.push(("ip", Text));
        }
        fields.expect(PLACE, &wanted)
    });
    probe.judge(ADDRESSES, transcript, || expect_lan_addresses(announce));
    probe.judge(HB, transcript, || {
        let hb = fields.at("hb");
        ensure!(hb.is_null() || hb.as_f64().is_some_and(|seconds| seconds >= 5.0), "`hb` is {hb}.");
        Ok(())
    });
    probe.judge(ANNOUNCED_SECURITY, transcript, || expect_brief_security(probe, fields.at("security")));
}

fn expect_brief_security(probe: &Probe, security: &Value) -> CheckResult {
    let mut wanted = vec![("scope", Text), ("auth", Text)];
    if probe.dialect() >= Dialect::V1_1 {
        wanted.push(("occupancy", Text));
    }
    security.expect("an announce's `security`", &wanted)?;
    for (key, value) in security.as_object().into_iter().flatten() {
        ensure!(matches!(key.as_str(), "scope" | "auth" | "occupancy"), "An announce's `security` also has `{key}`.");
        let declared = probe.raw_hello.fields.at("security").at(key);
        ensure!(declared == value, "`{key}` is {declared} in the hello, but {value} in an announce.");
    }
    Ok(())
}

fn expect_lan_addresses(announce: &ReceivedDatagram) -> CheckResult {
    if has_no_network(announce) {
        return Err(NotPassed::untested("Its machine has no network, so it has no LAN address to announce."));
    }
    let fields = &announce.fields;
    let Some(control) = fields.socket("control") else {
        return Err(NotPassed::Fault(format!("`control` is {}.", fields.at("control"))));
    };
    let port = fields.at("port");
    ensure!(port == control.port(), "`port` is {port}, but `control` has {}.", control.port());
    ensure!(!fields.text("control").contains('%'), "`control` has a zone.");
    let addresses = [
        ("ip", fields.text("ip").parse().ok()),
        ("ipv6", fields.text("ipv6").parse::<Ipv6Addr>().ok().map(IpAddr::V6)),
        ("control", Some(control.ip())),
    ];
    for (key, ip) in addresses {
        if !fields.text(key).is_empty() {
            ensure!(ip.is_some_and(|ip| !ip.is_loopback() && !ip.is_unspecified()), "`{key}` is {}.", fields.at(key));
        }
    }
    Ok(())
}

fn has_no_network(datagram: &ReceivedDatagram) -> bool {
    datagram.from.ip().is_loopback() || datagram.from.ip().is_unspecified()
}
