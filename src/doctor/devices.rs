//! The devices: each that the operator names, and all that a gateway finds.

use std::{collections::BTreeMap, io::ErrorKind};

use bmahs_device::client::{Connection, DialError};
use bmahs_protocol::Address;
use bmahs_source::TroubleKind;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::{Cause, Finding, Status, Topic};
use crate::{directory::HELLO_TIMEOUT, registry::Entry, session::Session};

const DIALS_AT_ONCE: usize = 64;
/// Of each kind of trouble, since anyone can make devices up.
const MAX_SHOWN: usize = 20;

/// Reads the hello at each address.
pub async fn statics(addresses: &[Address]) -> Vec<Finding> {
    stream::iter(addresses).map(dial).buffered(DIALS_AT_ONCE).collect().await
}

/// What is wrong with the devices that the gateway knows, and how many it has. `if_none` is what having none means.
pub async fn found(session: &Session, if_none: Status) -> Vec<Finding> {
    let gateway = &session.gateway;
    let _ = timeout(HELLO_TIMEOUT, async {
        session.settled().await;
        gateway.discovery.statics_tried().await;
        gateway.directory.settled().await;
    })
    .await;
    let registry = gateway.registry();
    let mut entries: Vec<_> = registry.visible().collect();
    #[cfg(feature = "ble")]
    entries.retain(|entry| **entry.id() != *bmahs_ble::ADAPTER_ID);
    entries.sort_by_key(|entry| entry.id());
    let mut findings = Vec::new();
    for trouble in [no_hello, conflict, unusable, hidden] {
        let mut troubles = entries.iter().filter_map(|entry| trouble(session, entry));
        findings.extend(troubles.by_ref().take(MAX_SHOWN));
        let more = troubles.count();
        findings.extend((more > 0).then(|| Topic::Devices.ok(format_args!("{more} more like these are not shown"))));
    }
    let mut sources = BTreeMap::<_, usize>::new();
    for entry in entries.iter().filter(|entry| entry.hello.is_some() && session.sees(entry)) {
        if entry.trouble().is_some_and(|trouble| trouble.kind == TroubleKind::NeverHeard) {
            continue;
        }
        *sources.entry(entry.source()).or_default() += 1;
    }
    let counts: Vec<_> = sources.iter().map(|(source, count)| format!("{count} by {source}")).collect();
    if entries.is_empty() {
        findings.push(Topic::Devices.fault(if_none, Cause::NoDevice, "None was found"));
    } else if gateway.config.discovery && entries.iter().all(|entry| entry.address().is_none()) {
        findings.push(Topic::Devices.note(Cause::NoDevice, "None was found on the LAN"));
    }
    findings.extend((!counts.is_empty()).then(|| Topic::Devices.ok(format_args!("Found: {}", counts.join(", ")))));
    findings
}

async fn dial(address: &Address) -> Finding {
    let (cause, error) = match Connection::dial(address, HELLO_TIMEOUT, |_, _| ()).await {
        Ok((connection, hello)) => {
            // The gateway dials next, and a small device may take one connection only.
            connection.close();
            connection.closed().await;
            return Topic::Static.ok(format_args!("{address} is {:?}", hello.id()));
        }
        Err(DialError::Connect(error)) => {
            let cause = match error.kind() {
                ErrorKind::ConnectionRefused => Cause::NotListening,
                ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Cause::Unreachable,
                ErrorKind::PermissionDenied | ErrorKind::NetworkDown => Cause::Unreachable,
                // A failed look-up has no kind of its own.
                _ if address.socket().is_none() => Cause::UnknownHost,
                _ => Cause::Unreachable,
            };
            (cause, error.to_string())
        }
        Err(error) => (Cause::NotADevice, error.to_string()),
    };
    Topic::Static.problem(cause, format_args!("{address}: {error}"))
}

fn no_hello(_: &Session, entry: &Entry) -> Option<Finding> {
    let silence = || Some(format!("{} has given no hello so far", entry.address().filter(|_| entry.hello.is_none())?));
    let fault = entry.fault.clone().or_else(silence)?;
    Some(Topic::Devices.problem(Cause::NoHello, format_args!("{:?}: {fault}", entry.id())))
}

fn conflict(_: &Session, entry: &Entry) -> Option<Finding> {
    let (id, first, twin) = (entry.id(), entry.address()?, entry.twins().next()?);
    Some(Topic::Devices.problem(Cause::IdConflict, format_args!("{first} and {twin} both claim the id {id:?}")))
}

fn unusable(session: &Session, entry: &Entry) -> Option<Finding> {
    let trouble = entry.trouble()?;
    let cause = match trouble.kind {
        TroubleKind::NeedsKey => Cause::NeedsKey,
        TroubleKind::WrongKey => Cause::WrongKey,
        TroubleKind::NeverHeard => Cause::NeverHeard,
    };
    let message = format_args!("{:?} ({:?}): {}", entry.id(), entry.identity().name, trouble.advice);
    session.sees(entry).then(|| Topic::Devices.problem(cause, message))
}

fn hidden(session: &Session, entry: &Entry) -> Option<Finding> {
    let note = || Topic::Devices.note(Cause::Hidden, format_args!("{:?} is hidden by your policy", entry.id()));
    (!session.sees(entry)).then(note)
}

#[cfg(all(test, feature = "ble"))]
mod tests {
    use std::{sync::Arc, time::Duration};

    use bmahs_ble::{
        Bridge, PeripheralSettings, Settings,
        radio::sim::{Peripheral, Sim},
    };
    use bmahs_ble_decode::{Address, uuid16};

    use super::*;
    use crate::{
        config::{Config, FullConfig},
        gateway::Gateway,
        session::SessionOptions,
        tools::describe_entry,
    };

    #[tokio::test(start_paused = true)]
    async fn a_missing_key_a_wrong_key_and_a_mistyped_address_do_not_pass_for_fine() {
        let [keyless, miskeyed, mistyped, plain] = [1, 2, 3, 4].map(|last| Address::Mac([0xa4, 0, 0, 0, 0, last]));
        let encrypted = hex::decode("41a47266c95f730011223378237214").unwrap();
        let sim = Sim::default();
        for (address, packet) in [(keyless, &encrypted[..]), (miskeyed, &encrypted), (plain, &[0x40, 0x01, 93])] {
            sim.add(Peripheral::new(address, "Sensor").service_data(uuid16(0xfcd2), packet));
        }
        let wrong_key = PeripheralSettings { key: "00".repeat(16).parse().ok(), ..PeripheralSettings::default() };
        let peripherals = [(miskeyed, wrong_key), (mistyped, PeripheralSettings::default())].into();
        let settings = Settings { peripherals, ..Settings::default() };
        let bridge = Bridge::on_runtime(Arc::new(sim), settings, tokio::runtime::Handle::current());
        let scratch = tempfile::tempdir().unwrap();
        let gateway =
            Gateway::start(Config::confined(scratch.path()), FullConfig::default().live, vec![Arc::new(bridge)]);
        let session = Session::new(&gateway, "ann", SessionOptions::default());
        tokio::time::sleep(Duration::from_secs(3)).await;

        let findings = serde_json::to_value(found(&session, Status::Problem).await).unwrap();
        let causes: Vec<_> = findings.as_array().unwrap().iter().map(|finding| finding["cause"].as_str()).collect();
        assert_eq!(causes, [Some("needs-key"), Some("wrong-key"), Some("never-heard"), None]);
        assert_eq!(findings[3]["message"], "Found: 3 by ble");

        let registry = session.gateway.registry();
        let shown = |address: Address| describe_entry(&session, registry.get(&address.device_id()).unwrap());
        assert_eq!(
            [keyless, miskeyed, mistyped, plain].map(|it| shown(it)["online"] == true),
            [false, false, false, true]
        );
        assert!(shown(keyless)["fault"].as_str().unwrap().contains("[ble.peripherals.ble-a40000000001]"));
    }
}
