//! What must not be shown to everyone, and who can reach the device.

use bmahs_protocol::{Address, Fields, common, secrets::is_secret};

use crate::{
    json::{ReadFields, all_strings, is_secret_field},
    point::{NotPassed, Point, TranscriptLine, ensure, points},
    probe::{Probe, ProbeHistory},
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

/// Notes that everything public has been read while a secret was live, since only then does its absence show anything.
///
/// The point passes unless [`review`] finds the secret in what was read.
pub(super) fn pass_unless_leaked(probe: &Probe, point: &'static Point) {
    probe.pass(point, &[]);
    probe.skip_on_error(&[point], probe.active_listener());
}

pub fn review(probe: &Probe) {
    let history = probe.history.lock();
    for message in &history.public_messages {
        judge_secrets(probe, &history.secrets, &message.place, &message.fields, &message.transcript);
    }
    if let Some(listener) = probe.require(&[DISCOVERY_DATA], probe.active_listener()) {
        listener.read(|log| {
            let datagrams =
                log.datagrams.iter().map(|datagram| ("a datagram", &datagram.fields, datagram.transcript()));
            let records = log.records.iter().map(|record| ("the TXT record", &record.txt, record.transcript()));
            for (place, fields, transcript) in datagrams.chain(records) {
                judge_secrets(probe, &history.secrets, place, fields, transcript);
                judge_discovery_data(probe, place, fields, transcript);
            }
        });
    }
    judge_addresses(probe, &history);
}

fn judge_addresses(probe: &Probe, history: &ProbeHistory) {
    if probe.hello.security.scope == "wan" {
        return probe.skip(&[LAN_ADDRESS, NOWHERE_ELSE], NotPassed::not_applicable("Its scope is `wan`."));
    }
    let controls = history.public_messages.iter().filter_map(|message| message.fields.socket("control"));
    let streams = history.secrets.iter().filter_map(|secret| secret.parse::<Address>().ok()?.socket());
    for address in controls.chain(streams).chain([history.address]) {
        let ip = address.ip().to_canonical();
        probe.judge(LAN_ADDRESS, &probe.raw_hello.transcript, || {
            ensure!(
                ip.is_loopback() || probe.lan.borrow().is_neighbour(ip),
                "{ip} is neither private nor on this link."
            );
            Ok(())
        });
    }
    probe.skip(&[NOWHERE_ELSE], NotPassed::untested("That cannot be seen from inside the network."));
}

fn judge_secrets(probe: &Probe, secrets: &[String], place: &str, fields: &Fields, transcript: &[TranscriptLine]) {
    let mut fields = fields.clone();
    // Declarations may show examples of tokens and addresses.
    fields.remove("operations");
    for (key, text) in all_strings(&fields) {
        let Some(secret) = leaked_secret(secrets, key, text) else { continue };
        if secret.contains("://") {
            probe.fault(STREAM_ADDRESSES, transcript, format!("In {place}, `{key}` holds a stream's address."));
        } else {
            probe.fault(TOKENS, transcript, format!("In {place}, `{key}` holds a token."));
        }
    }
}

/// Returns the secret in a field's `text`: one of the `known` ones, or else one that the field's name gives away.
fn leaked_secret<'a>(known: &'a [String], key: &str, text: &'a str) -> Option<&'a str> {
    // A stream may share the control port, or its address may begin like the control address.
    if key == "control" {
        return None;
    }
    for secret in known {
        if text == secret || (secret.len() >= 8 && text.contains(secret)) {
            return Some(secret);
        }
    }
    if is_secret_field(key, text) { Some(text) } else { None }
}

fn judge_discovery_data(probe: &Probe, place: &str, fields: &Fields, transcript: &[TranscriptLine]) {
    probe.judge(DISCOVERY_DATA, transcript, || {
        for (key, value) in fields.iter().filter(|(key, _)| !DISCOVERY_KEYS.contains(&key.as_str())) {
            let own = probe.hello.operations.iter().filter(|operation| !common::contains(&operation.name));
            let is_reading = own.flat_map(|operation| &operation.returns).any(|field| field.name == *key);
            let is_private = ACCOUNT_KEYS.contains(&key.as_str()) || is_secret(key, value);
            ensure!(!is_reading && !is_private, "There is `{key}` in {place}.");
        }
        Ok(())
    });
}
