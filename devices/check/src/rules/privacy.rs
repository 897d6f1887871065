//! What must not be shown to everyone, and who can reach the device.

use bmahs_protocol::{Address, Fields, common, secrets::is_secret};

use crate::{
    point::{Miss, Point, Said, ensure, points},
    probe::Probe,
    shape::{Read, leaves},
};

points! {
    19 Must TOKENS "Put a token in no announce, TXT record or hello, and in no result of `who`, `info` or `describe`."
    19 Must STREAM_ADDRESSES "Give a stream's address only in the result that opens it."
    19 Must DISCOVERY_DATA "Keep readings, settings and accounts out of announces and TXT records."
    24 Should LAN_ADDRESS "With the scope `lan`, name and use only addresses of the local network."
    24 Should NOWHERE_ELSE "With the scope `lan`, accept no connection from any other network."
}

const DISCOVERY_KEYS: [&str; 24] = [
    "version",
    "txtvers",
    "protocol",
    "kind",
    "timestamp",
    "id",
    "type",
    "service",
    "name",
    "summary",
    "model",
    "ip",
    "ipv6",
    "control",
    "port",
    "capabilities",
    "security",
    "state",
    "busy",
    "event",
    "occupancy",
    "holder",
    "until",
    "hb",
];
const ACCOUNT_KEYS: [&str; 7] = ["account", "user", "username", "owner", "email", "phone", "ssid"];

/// Everything has been read while a secret was live. Only then does its absence show anything.
pub(super) fn note_shown(probe: &Probe, point: &'static Point) {
    probe.pass(point, &[]);
    probe.given(&[point], probe.on_air());
}

pub fn review(probe: &Probe) {
    let history = probe.history.lock();
    for shown in &history.shown {
        judge_secrets(probe, &history.secrets, &shown.place, &shown.fields, &shown.said);
    }
    if let Some(air) = probe.given(&[DISCOVERY_DATA], probe.on_air()) {
        air.read(|log| {
            let datagrams = log.heard.iter().map(|heard| ("a datagram", &heard.fields, heard.evidence()));
            let records = log.records.iter().map(|record| ("the TXT record", &record.txt, record.evidence()));
            for (place, fields, said) in datagrams.chain(records) {
                judge_secrets(probe, &history.secrets, place, fields, said);
                judge_data(probe, place, fields, said);
            }
        });
    }

    if probe.hello.security.scope == "wan" {
        return probe.skip(&[LAN_ADDRESS, NOWHERE_ELSE], Miss::exempt("Its scope is `wan`."));
    }
    let named =
        history.shown.iter().map(|shown| shown.fields.text("control")).chain(history.secrets.iter().map(|s| &**s));
    let named = named.filter_map(|text| text.parse::<Address>().ok()?.socket());
    for ip in named.chain([history.peer]).map(|socket| socket.ip().to_canonical()) {
        probe.judge(LAN_ADDRESS, &probe.greeting.said, || {
            ensure!(
                ip.is_loopback() || probe.lan.borrow().is_neighbour(ip),
                "{ip} is neither private nor on this link."
            );
            Ok(())
        });
    }
    probe.skip(&[NOWHERE_ELSE], Miss::unseen("That cannot be seen from inside the network."));
}

fn judge_secrets(probe: &Probe, secrets: &[String], place: &str, fields: &Fields, said: &[Said]) {
    let mut fields = fields.clone();
    // Declarations may show examples of both.
    fields.remove("operations");
    for (key, text) in leaves(&fields).into_iter().filter_map(|(key, value)| Some((key, value.as_str()?))) {
        let is_in = |secret: &&String| text == *secret || (secret.len() >= 8 && text.contains(*secret));
        // A stream may share its port with control, or begin like it.
        let Some(secret) = secrets.iter().find(is_in).filter(|_| key != "control").map(String::as_str).or_else(|| {
            (key == "token" && !text.is_empty() || matches!(key, "ui" | "stream") && text.contains("://"))
                .then_some(text)
        }) else {
            continue;
        };
        let (point, what) =
            if secret.contains("://") { (STREAM_ADDRESSES, "a stream's address") } else { (TOKENS, "a token") };
        probe.fault(point, said, format!("In {place}, `{key}` holds {what}."));
    }
}

fn judge_data(probe: &Probe, place: &str, fields: &Fields, said: &[Said]) {
    probe.judge(DISCOVERY_DATA, said, || {
        for (key, value) in fields.iter().filter(|(key, _)| !DISCOVERY_KEYS.contains(&key.as_str())) {
            let own = probe.hello.operations.iter().filter(|operation| !common::contains(&operation.name));
            let is_reading = own.flat_map(|operation| &operation.returns).any(|field| field.name == *key);
            let is_private = ACCOUNT_KEYS.contains(&key.as_str()) || is_secret(key, value);
            ensure!(!is_reading && !is_private, "There is `{key}` in {place}.");
        }
        Ok(())
    });
}
