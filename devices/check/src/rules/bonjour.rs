//! The mDNS record.

use bmahs_protocol::Dialect;

use crate::{
    json::{JsonType::Text, ReadFields},
    listener::{Family, Listener, MdnsRecord},
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    7 Should REGISTERED "Register `_bmahs._tcp.local.` over mDNS."
    7 Must TXT_FIELDS "Put `txtvers` 1, `protocol`, `type`, `service`, `id`, `name`, `capabilities`, `security`, \
        `state` and `busy` (0 or 1) in the TXT record."
    7 Must TXT_MATCHES "Give the same values in the TXT record as everywhere else, and the control port in the SRV \
        record."
    7 Should RECORD_NAMES "Name the instance after the device's `name`, and the host `<id>.local.`."
}

const PLACE: &str = "the TXT record";

pub async fn examine(probe: &Probe) {
    let Some(listener) = probe.require(POINTS, browsing_listener(probe)) else { return };
    let ip = probe.address().ip().to_canonical();
    let is_on_link = listener.reaches(ip, Family::of(ip));
    let timeout = if is_on_link { probe.plan.timeout.mul_f64(0.7) } else { probe.plan.timeout / 5 };
    let Some(record) = probe.require(POINTS, listener.wait_for_record(timeout, |_| true).await) else { return };
    if let Some(record) = record {
        probe.pass(REGISTERED, record.transcript());
        return judge(probe, &record);
    }
    if is_on_link {
        probe.fault(REGISTERED, &[], "No record with its id was found.");
    } else {
        probe.skip(&[REGISTERED], NotPassed::untested("It is not on a link of this machine."));
    }
    probe.skip_on_error(&[TXT_FIELDS, TXT_MATCHES, RECORD_NAMES], listener_with_record(probe));
}

/// Returns the listener, if it has seen a Bonjour record of the device.
pub(super) fn listener_with_record(probe: &Probe) -> CheckResult<&Listener> {
    let listener = browsing_listener(probe)?;
    if listener.read(|log| !log.records.is_empty()) {
        Ok(listener)
    } else if probe.active_listener().is_ok() {
        Err(NotPassed::not_applicable("It has no Bonjour record."))
    } else {
        Err(NotPassed::untested("No Bonjour record was heard."))
    }
}

fn browsing_listener(probe: &Probe) -> CheckResult<&Listener> {
    match &probe.listener {
        Some(listener) if probe.config.bonjour_browse => Ok(listener),
        Some(_) => Err(NotPassed::untested("Bonjour is turned off on this machine.")),
        None => probe.active_listener(),
    }
}

fn judge(probe: &Probe, record: &MdnsRecord) {
    let txt = &record.txt;
    let transcript = record.transcript();
    probe.judge(TXT_FIELDS, transcript, || {
        let keys = ["protocol", "type", "service", "id", "name", "capabilities", "security", "state"];
        txt.expect(PLACE, &keys.map(|key| (key, Text)))?;
        txt.expect_one_of(PLACE, "txtvers", &["1"])?;
        txt.expect_one_of(PLACE, "busy", &["0", "1"])
    });
    probe.judge(TXT_MATCHES, transcript, || {
        expect_same_as_hello(probe, record)?;
        expect_same_as_announce(probe, record)
    });
    probe.judge(RECORD_NAMES, transcript, || {
        // A name may have been cut to fit a label, or given a suffix to be unique.
        let name = probe.raw_hello.fields.text("name");
        let instance = record.instance.replace('\\', "");
        ensure!(instance.starts_with(&name[..name.floor_char_boundary(40)]), "The instance is named {instance:?}.");
        let host = format!("{}.local.", probe.hello.id());
        ensure!(record.host.eq_ignore_ascii_case(&host), "The host is named {:?}.", record.host);
        Ok(())
    });
}

fn expect_same_as_hello(probe: &Probe, record: &MdnsRecord) -> CheckResult {
    let hello = &probe.raw_hello.fields;
    for key in ["protocol", "type", "service", "id", "name"] {
        let given = record.txt.text(key);
        let expected = hello.text(key);
        // An entry of a TXT record holds only 255 bytes.
        let is_cut = given.len() > 240 && expected.starts_with(given);
        let is_same = given.is_empty() || expected.is_empty() || given == expected || is_cut;
        ensure!(is_same, "`{key}` is {expected:?} in the hello, but {given:?} in {PLACE}.");
    }

    let security = hello.at("security");
    let mut parts = vec![security.text("scope"), security.text("auth")];
    if probe.dialect() >= Dialect::V1_1 {
        parts.push(security.text("occupancy"));
    }
    let given = record.txt.text("security");
    let expected = parts.join(",");
    ensure!(given.is_empty() || given == expected, "`security` is {given:?} in {PLACE}, not {expected:?}.");

    for tag in record.txt.text("capabilities").split(',').map(str::trim) {
        ensure!(tag.is_empty() || hello.lists("capabilities", tag), "Only {PLACE} has the capability `{tag}`.");
    }
    Ok(())
}

fn expect_same_as_announce(probe: &Probe, record: &MdnsRecord) -> CheckResult {
    let newest = probe.listener.as_ref().and_then(|listener| listener.read(|log| log.datagrams.back().cloned()));
    let announced = newest.map(|datagram| datagram.fields.clone()).unwrap_or_default();
    let port = announced.at("port").as_u64().unwrap_or(probe.address().port().into());
    ensure!(port == u64::from(record.port), "The SRV record has the port {}, not {port}.", record.port);
    if let Some(period) = announced.at("hb").as_f64()
        && period > 5.0
    {
        ensure!(record.txt.text("hb").parse() == Ok(period), "`hb` in {PLACE} is not the announced one.");
    }
    Ok(())
}
