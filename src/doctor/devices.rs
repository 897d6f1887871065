//! The devices: each that the operator names, and all that a gateway finds.

use std::{collections::BTreeMap, io::ErrorKind};

use bmahs_device::{
    TroubleKind,
    client::{Connection, DialError},
};
use bmahs_protocol::Address;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::{Cause, Finding, Status, Topic};
use crate::{link::HELLO_TIMEOUT, registry::Entry, session::Session};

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
        gateway.first_attempts.wait().await;
        gateway.until(|| gateway.registry().is_settled().then_some(())).await;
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
