//! Checks whether mDNS has its port and its groups.

use bmahs_gateway::{config::Config, discovery};
use mdns_sd::{DaemonStatus, RunningState};

use super::{Cause, Finding, Topic};

/// Checks mDNS on each interface. One way to find devices is enough, so nothing here is more than a note.
pub(super) async fn check(config: &Config) -> Vec<Finding> {
    if !config.bonjour_browse {
        return vec![Topic::Mdns.note(Cause::MdnsOff, "It is turned off")];
    }
    let state = match daemon_state(config).await {
        Ok(state) => state,
        Err(error) => return vec![Topic::Mdns.note(Cause::PortTaken, format_args!("It cannot start: {error}"))],
    };
    let mut findings = Vec::new();
    if let Some(error) = state.ipv4_socket().bind_error() {
        findings.push(Topic::Mdns.note(Cause::PortTaken, format_args!("It has no IPv4 socket: {error}")));
    }
    for interface in state.enabled_intfs() {
        let name = interface.name();
        for (family, membership) in [("IPv4", interface.ipv4()), ("IPv6", interface.ipv6())] {
            let Some(membership) = membership else { continue };
            findings.push(match membership.join_error() {
                None => Topic::Mdns.ok(format_args!("{name}: joined over {family}")),
                Some(error) => Topic::Mdns.note(Cause::CannotJoin, format_args!("{name}, over {family}: {error}")),
            });
        }
    }
    findings
}

async fn daemon_state(config: &Config) -> Result<RunningState, Box<dyn std::error::Error>> {
    let daemon = discovery::mdns::daemon(config)?;
    let status = daemon.status()?.recv_async().await?;
    daemon.shutdown()?;
    if let DaemonStatus::Running(state) = status { Ok(state) } else { Err("it has stopped".into()) }
}
