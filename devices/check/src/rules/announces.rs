//! The form of every datagram that the device has sent.

use std::net::{IpAddr, Ipv6Addr};

use bmahs_protocol::{Address, Dialect, MAX_DATAGRAM};

use super::{description, security};
use crate::{
    air::Heard,
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*},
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
    let Some(air) = probe.given(POINTS, probe.on_air()) else { return };
    for heard in air.read(|log| log.heard.clone()) {
        probe.judge(DATAGRAMS, heard.evidence(), || datagram(probe, &heard));
        if heard.is("announce") {
            announce(probe, &heard);
        }
    }
}

fn datagram(probe: &Probe, heard: &Heard) -> Judged {
    let fields = &heard.fields;
    ensure!(heard.flaw.is_none(), "A datagram {}.", heard.flaw.unwrap_or_default());
    ensure!(heard.size <= MAX_DATAGRAM, "A datagram has {} bytes.", heard.size);
    ensure!(!heard.has_short_keys || probe.dialect() == Dialect::Legacy, "A datagram has the legacy short keys.");
    ensure!(fields.keys().all(|key| !key.contains(char::is_uppercase)), "A datagram has a key with capitals.");
    ensure!(fields.at("version") == 1, "`version` is {}.", fields.at("version"));
    ensure!(fields.text("protocol").starts_with("bmahs"), "`protocol` is {}.", fields.at("protocol"));
    ensure!(fields.at("timestamp").is_number(), "`timestamp` is {}.", fields.at("timestamp"));
    fields.expect_one_of("a datagram", "kind", &["announce", "query", "goodbye"])
}

fn announce(probe: &Probe, heard: &Heard) {
    const PLACE: &str = "an announce";
    let (fields, said, has_modes) = (&heard.fields, heard.evidence(), probe.dialect() >= Dialect::V1_1);
    probe.judge(description::SAME_IDENTITY, said, || description::same_identity(probe, PLACE, fields));
    security::judge_mode(probe, PLACE, fields, said);
    probe.judge(ANNOUNCE_FIELDS, said, || {
        let mut wanted = ["type", "service", "name", "control", "state"].map(|key| (key, Text)).to_vec();
        wanted.extend([("port", Whole), ("capabilities", Texts), ("security", Object)]);
        wanted.extend((probe.dialect() > Dialect::Legacy).then_some(("busy", Flag)));
        fields.expect(PLACE, &wanted)
    });
    probe.judge(ANNOUNCE_EXTRAS, said, || {
        // Without IPv4, or without any network, there is no address to give.
        let has_ip = heard.from.is_ipv4() && !is_alone(heard);
        let wanted = ["summary", "model", "event", "ip"].map(|key| (key, Text));
        let room = probe.hello.identity.summary.len() + 100;
        if heard.size + room > MAX_DATAGRAM { Ok(()) } else { fields.expect(PLACE, &wanted[..3 + usize::from(has_ip)]) }
    });
    probe.judge(ADDRESSES, said, || addresses(heard));
    probe.judge(HB, said, || {
        let hb = fields.at("hb");
        ensure!(hb.is_null() || hb.as_f64().is_some_and(|seconds| seconds >= 5.0), "`hb` is {hb}.");
        Ok(())
    });
    probe.judge(ANNOUNCED_SECURITY, said, || {
        let (security, keys) = (fields.at("security"), ["scope", "auth", "occupancy"]);
        security.expect("an announce's `security`", &keys.map(|key| (key, Text))[..2 + usize::from(has_modes)])?;
        for (key, value) in security.as_object().into_iter().flatten() {
            ensure!(keys.contains(&key.as_str()), "An announce's `security` also has `{key}`.");
            let declared = probe.greeting.fields.at("security").at(key);
            ensure!(declared == value, "`{key}` is {declared} in the hello, but {value} in an announce.");
        }
        Ok(())
    });
}

fn addresses(heard: &Heard) -> Judged {
    if is_alone(heard) {
        return Err(Miss::unseen("Its machine has no network, so it has no LAN address to announce."));
    }
    let fields = &heard.fields;
    let control = fields.text("control").parse::<Address>().ok().and_then(|control| control.socket());
    let control = control.ok_or_else(|| Miss::Broken(format!("`control` is {}.", fields.at("control"))))?;
    ensure!(
        fields.at("port") == control.port(),
        "`port` is {}, but `control` has {}.",
        fields.at("port"),
        control.port()
    );
    ensure!(!fields.text("control").contains('%'), "`control` has a zone.");
    let given = [
        ("ip", fields.text("ip").parse().ok()),
        ("ipv6", fields.text("ipv6").parse::<Ipv6Addr>().ok().map(IpAddr::V6)),
    ];
    let given = given.into_iter().filter(|(key, _)| !fields.text(key).is_empty());
    for (key, ip) in given.chain([("control", Some(control.ip()))]) {
        ensure!(ip.is_some_and(|ip| !ip.is_loopback() && !ip.is_unspecified()), "`{key}` is {}.", fields.at(key));
    }
    Ok(())
}

fn is_alone(heard: &Heard) -> bool {
    heard.from.ip().is_loopback() || heard.from.ip().is_unspecified()
}
