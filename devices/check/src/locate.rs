//! Finds the device and connects to it.
//!
//! The gateway's registry cannot do this. It would drop an announce that is wrong, and keep a connection of its own.

use std::{sync::Arc, time::Duration};

use bmahs_device::{lan::Lan, random_hex};
use bmahs_protocol::{Address, Fields};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    CheckConfig, CheckPlan,
    connection::RawConnection,
    listener::{DiscoveryLog, Family, Listener},
    plan::AGENT_PREFIX,
};

const QUERY_INTERVAL: Duration = Duration::from_secs(1);

pub struct LocatedDevice {
    pub connection: RawConnection,
    /// This is `None` if the user gave an address.
    pub expected_id: Option<String>,
    pub lan: watch::Receiver<Arc<Lan>>,
    pub listener: Option<Listener>,
}

/// Connects to the device that `wanted` names, by its id or by its address.
pub async fn find(wanted: &str, plan: &CheckPlan, config: &CheckConfig) -> Result<LocatedDevice, String> {
    let wanted = wanted.trim();
    let lan = Lan::watch().await.map_err(|error| error.to_string())?;
    let listen = |id: &str| if config.discovery { Some(Listener::start(id, lan.clone(), config)) } else { None };
    if wanted.contains(':') {
        let address = wanted.parse::<Address>().map_err(|error| error.0)?;
        let connection = dial(&address, plan.timeout).await?;
        let listener = connection.device_id().and_then(listen);
        return Ok(LocatedDevice { connection, expected_id: None, lan, listener });
    }

    let listener = listen(wanted);
    let connection = tokio::select! {
        Some(connection) = find_static(wanted, &config.static_devices, plan.timeout) => connection,
        Some(address) = find_by_query(listener.as_ref(), plan.timeout) => dial(&address, plan.timeout).await?,
        Some(address) = find_by_bonjour(listener.as_ref(), plan.timeout), if config.bonjour_browse => {
            dial(&address, plan.timeout).await?
        }
        else => return Err(format!(
            "no device with the id {wanted:?} was found. `discover` lists the ids; an address such as \
             tcp://192.168.1.20:9527 works without discovery"
        )),
    };
    Ok(LocatedDevice { connection, expected_id: Some(wanted.to_owned()), lan, listener })
}

async fn dial(address: &Address, timeout: Duration) -> Result<RawConnection, String> {
    RawConnection::dial(address, timeout).await.map_err(|error| format!("cannot connect to {address}: {error}"))
}

async fn find_static(id: &str, addresses: &[Address], timeout: Duration) -> Option<RawConnection> {
    let mut dials: FuturesUnordered<_> = addresses.iter().map(|address| dial(address, timeout)).collect();
    while let Some(dialled) = dials.next().await {
        if let Ok(connection) = dialled
            && connection.device_id() == Some(id)
        {
            return Some(connection);
        }
    }
    None
}

async fn find_by_query(listener: Option<&Listener>, timeout: Duration) -> Option<Address> {
    let listener = listener?;
    let start = Instant::now();
    let newest_address =
        |log: &DiscoveryLog| log.announces().rev().find_map(|announce| listener.control_address(announce));
    while start.elapsed() < timeout {
        let sender = format!("{AGENT_PREFIX}-{}", random_hex::<4>());
        for family in [Family::V4, Family::V6] {
            listener.send_query(family, &sender, "*", Fields::new());
        }
        if let Some(address) = listener.wait_for(QUERY_INTERVAL, newest_address).await {
            return Some(address);
        }
    }
    None
}

async fn find_by_bonjour(listener: Option<&Listener>, timeout: Duration) -> Option<Address> {
    let listener = listener?;
    // An announce names the address that the device prefers, so the queries get a head start.
    sleep(QUERY_INTERVAL).await;
    match listener.wait_for_record(timeout, |record| !record.addresses.is_empty()).await {
        Ok(Some(record)) => record.addresses.first().cloned(),
        _ => None,
    }
}
