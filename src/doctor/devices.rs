//! Checks each device that the operator names, and all that a gateway finds.

use std::{collections::BTreeMap, io::ErrorKind};

use bmahs_gateway::client::{Connection, DialError};
use bmahs_gateway::{Gateway, directory::HELLO_TIMEOUT, registry::Entry, session::Session};
use bmahs_protocol::{Address, Operation, common};
use bmahs_source::TroubleKind;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::{Cause, Finding, Severity, Topic};
use crate::config::command_prefix;

const MAX_CONCURRENT_DIALS: usize = 64;
/// The report shows at most this many devices with each kind of trouble, since anyone can make devices up.
const MAX_SHOWN: usize = 20;

/// Reads the hello at each address.
pub async fn check_static(addresses: &[Address]) -> Vec<Finding> {
    stream::iter(addresses).map(dial).buffered(MAX_CONCURRENT_DIALS).collect().await
}

/// Reports what is wrong with the devices that the gateway knows, and how many it has.
///
/// `if_none` is how much it matters if there is no device at all.
pub async fn check_found(gateway: &Gateway, session: &Session, if_none: Severity) -> Vec<Finding> {
    let settled = async {
        session.settled().await;
        gateway.discovery.statics_tried().await;
        gateway.directory.settled().await;
    };
    let _ = timeout(HELLO_TIMEOUT, settled).await;
    let registry = gateway.registry();
    let mut entries: Vec<_> = registry.visible().collect();
    #[cfg(feature = "ble")]
    entries.retain(|entry| **entry.id() != *bmahs_ble::ADAPTER_ID);
    entries.sort_by_key(|entry| entry.id());

    let mut findings = Vec::new();
    for check in [check_hello, check_conflict, check_usable, check_granted, check_visible] {
        let mut troubles = entries.iter().filter_map(|entry| check(session, entry));
        findings.extend(troubles.by_ref().take(MAX_SHOWN));
        let more = troubles.count();
        if more > 0 {
            findings.push(Topic::Devices.ok(format_args!("{more} more like these are not shown")));
        }
    }
    if entries.is_empty() {
        findings.push(Topic::Devices.with_severity(if_none, Cause::NoDevice, "None was found"));
    } else if gateway.config.discovery && entries.iter().all(|entry| entry.address().is_none()) {
        findings.push(Topic::Devices.note(Cause::NoDevice, "None was found on the LAN"));
    }
    let counts = count_by_source(session, &entries);
    if !counts.is_empty() {
        findings.push(Topic::Devices.ok(format_args!("Found: {}", counts.join(", "))));
    }
    findings
}

/// Says for each source how many devices it has found that have answered and are not hidden.
fn count_by_source(session: &Session, entries: &[&Entry]) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for entry in entries {
        let is_never_heard = entry.trouble().is_some_and(|trouble| trouble.kind == TroubleKind::NeverHeard);
        if entry.hello.is_some() && session.sees(entry) && !is_never_heard {
            *counts.entry(entry.source()).or_default() += 1;
        }
    }
    counts.iter().map(|(source, count)| format!("{count} by {source}")).collect()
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

fn check_hello(_: &Session, entry: &Entry) -> Option<Finding> {
    let fault = match &entry.fault {
        Some(fault) => fault.clone(),
        None if entry.hello.is_none() => format!("{} has given no hello so far", entry.address()?),
        None => return None,
    };
    Some(Topic::Devices.problem(Cause::NoHello, format_args!("{:?}: {fault}", entry.id())))
}

fn check_conflict(_: &Session, entry: &Entry) -> Option<Finding> {
    let first = entry.address()?;
    let twin = entry.twins().next()?;
    let id = entry.id();
    Some(Topic::Devices.problem(Cause::IdConflict, format_args!("{first} and {twin} both claim the id {id:?}")))
}

fn check_usable(session: &Session, entry: &Entry) -> Option<Finding> {
    if !session.sees(entry) {
        return None;
    }
    let trouble = entry.trouble()?;
    let cause = match trouble.kind {
        TroubleKind::NeedsKey => Cause::NeedsKey,
        TroubleKind::WrongKey => Cause::WrongKey,
        TroubleKind::NeverHeard => Cause::NeverHeard,
        // The radio has a finding of its own.
        TroubleKind::RadioDown => return None,
    };
    let settings = session.policy.settings();
    let name = settings.devices.shown_name(entry.identity());
    let message = format_args!("{:?} ({name:?}): {}", entry.id(), trouble.advice);
    Some(Topic::Devices.problem(cause, message))
}

/// Notes a peripheral whose controls would be refused, unless the config file says that they are to be.
fn check_granted(session: &Session, entry: &Entry) -> Option<Finding> {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let id = entry.id();
    let hello = entry.hello.as_ref()?;
    let is_control = |operation: &Operation| {
        !operation.read_only && !common::contains(&operation.name) && session.policy.offers(hello, &operation.name)
    };
    let is_in_range = entry.address().is_none() && devices.peripheral_ids().is_peripheral(id);
    let is_settled =
        devices.allows_writes(id) || devices.radio_table(id).is_some_and(|table| table.allow_writes.is_some());
    if !is_in_range || is_settled || !hello.operations.iter().any(is_control) {
        return None;
    }
    let name = devices.shown_name(entry.identity());
    let command = format!("{}bmahs-mcp device set {id} --allow-writes", command_prefix(session.config()));
    let message = format_args!("{id:?} ({name:?}) can only be read. To control it, run `{command}`");
    Some(Topic::Devices.note(Cause::NoGrant, message))
}

fn check_visible(session: &Session, entry: &Entry) -> Option<Finding> {
    if session.sees(entry) {
        return None;
    }
    Some(Topic::Devices.note(Cause::Hidden, format_args!("{:?} is hidden by your policy", entry.id())))
}

#[cfg(all(test, feature = "ble"))]
mod tests {
    use std::{sync::Arc, time::Duration};

    use bmahs_ble::{
        Bridge, PeripheralSettings, Settings,
        radio::sim::{Peripheral, Sim},
    };
    use bmahs_ble_decode::{Address, uuid16};
    use bmahs_gateway::{config::Config, owner::Owner, session::SessionOptions};

    use super::*;
    use crate::{config::FullConfig, tools::describe_entry};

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
        let session = Owner::new(&gateway, "ann", SessionOptions::default()).session;
        tokio::time::sleep(Duration::from_secs(3)).await;

        let findings = serde_json::to_value(check_found(&gateway, &session, Severity::Problem).await).unwrap();
        let causes: Vec<_> = findings.as_array().unwrap().iter().map(|finding| finding["cause"].as_str()).collect();
        assert_eq!(causes, [Some("needs-key"), Some("wrong-key"), Some("never-heard"), None]);
        assert_eq!(findings[3]["message"], "Found: 3 by ble");

        let registry = gateway.registry();
        let shown = |address: Address| describe_entry(&session, registry.get(&address.device_id()).unwrap());
        assert_eq!(
            [keyless, miskeyed, mistyped, plain].map(|it| shown(it)["online"] == true),
            [false, false, false, true]
        );
        assert!(shown(keyless)["fault"].as_str().unwrap().contains("`bmahs-mcp device set ble-a40000000001 --key`"));
    }
}
