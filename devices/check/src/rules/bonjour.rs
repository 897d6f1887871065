//! The mDNS record.

use bmahs_protocol::Dialect;
use serde_json::Value;

use crate::{
    air::{Air, Record},
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::{Read, Shape::Text},
};

points! {
    7 Should REGISTERED "Register `_bmahs._tcp.local.` over mDNS."
    7 Must TXT_FIELDS "Put `txtvers` 1, `protocol`, `type`, `service`, `id`, `name`, `capabilities`, `security`, \
        `state` and `busy` (0 or 1) in the TXT record."
    7 Must TXT_MATCHES "Give the same values in the TXT record as everywhere else, and the control port in the SRV \
        record."
    7 Should RECORD_NAMES "Name the instance after the device's `name`, and the host `<id>.local.`."
}

pub async fn examine(probe: &Probe) {
    let Some(air) = probe.given(POINTS, browsing(probe)) else { return };
    let is_near = air.reaches(probe.peer().ip().to_canonical(), probe.peer().ip().to_canonical().is_ipv6());
    let patience = if is_near { probe.plan.patience.mul_f64(0.7) } else { probe.plan.patience / 5 };
    let Some(record) = probe.given(POINTS, air.record(patience, |_| true).await) else { return };
    probe.judge(REGISTERED, record.as_ref().map_or(&[], |record| record.evidence()), || match record {
        Some(_) => Ok(()),
        None if is_near => Err(Miss::broken("No record with its id was found.")),
        None => Err(Miss::unseen("It is not on a link of this machine.")),
    });
    match record {
        Some(record) => judge(probe, &record),
        None => _ = probe.given(&POINTS[1..], registered(probe)),
    }
}

/// The air, if the device has a record there.
pub(super) fn registered(probe: &Probe) -> Judged<&Air> {
    let air = browsing(probe)?;
    match (air.read(|log| log.records.is_empty()), probe.on_air()) {
        (false, _) => Ok(air),
        (true, Ok(_)) => Err(Miss::exempt("It has no Bonjour record.")),
        (true, Err(_)) => Err(Miss::unseen("No Bonjour record was heard.")),
    }
}

fn browsing(probe: &Probe) -> Judged<&Air> {
    match &probe.air {
        Some(air) if probe.config.bonjour_browse => Ok(air),
        Some(_) => Err(Miss::unseen("Bonjour is turned off on this machine.")),
        None => probe.on_air(),
    }
}

fn judge(probe: &Probe, record: &Record) {
    const PLACE: &str = "the TXT record";
    let (txt, said, hello) = (&record.txt, record.evidence(), &probe.greeting.fields);
    probe.judge(TXT_FIELDS, said, || {
        let keys = ["protocol", "type", "service", "id", "name", "capabilities", "security", "state"];
        txt.expect(PLACE, &keys.map(|key| (key, Text)))?;
        txt.expect_one_of(PLACE, "txtvers", &["1"])?;
        txt.expect_one_of(PLACE, "busy", &["0", "1"])
    });
    probe.judge(TXT_MATCHES, said, || {
        for key in ["protocol", "type", "service", "id", "name"] {
            let (given, right) = (txt.text(key), hello.text(key));
            // An entry holds 255 bytes.
            let is_cut = given.len() > 240 && right.starts_with(given);
            let is_same = given.is_empty() || right.is_empty() || given == right || is_cut;
            ensure!(is_same, "`{key}` is {right:?} in the hello, but {given:?} in {PLACE}.");
        }
        let parts = ["scope", "auth", "occupancy"].map(|key| hello.at("security").text(key));
        let (given, right) =
            (txt.text("security"), parts[..if probe.dialect() < Dialect::V1_1 { 2 } else { 3 }].join(","));
        ensure!(given.is_empty() || given == right, "`security` is {given:?} in {PLACE}, not {right:?}.");
        for tag in txt.text("capabilities").split(',').map(str::trim).filter(|tag| !tag.is_empty()) {
            ensure!(hello.lists("capabilities", tag), "Only {PLACE} has the capability `{tag}`.");
        }
        let announced = probe.air.iter().find_map(|air| air.read(|log| log.heard.back().cloned()));
        let announced = |key| announced.as_ref().map_or(Value::Null, |heard| heard.fields.at(key).clone());
        let port = announced("port").as_u64().unwrap_or(probe.peer().port().into());
        ensure!(port == u64::from(record.port), "The SRV record has the port {}, not {port}.", record.port);
        let period = announced("hb").as_f64().filter(|hb| *hb > 5.0);
        ensure!(period.is_none() || period == txt.text("hb").parse().ok(), "`hb` in {PLACE} is not the announced one.");
        Ok(())
    });
    probe.judge(RECORD_NAMES, said, || {
        // A name may have been cut to fit a label, or given a suffix to be unique.
        let (name, instance) = (hello.text("name"), record.instance.replace('\\', ""));
        ensure!(instance.starts_with(&name[..name.floor_char_boundary(40)]), "The instance is named {instance:?}.");
        let host = format!("{}.local.", probe.hello.id());
        ensure!(record.host.eq_ignore_ascii_case(&host), "The host is named {:?}.", record.host);
        Ok(())
    });
}
