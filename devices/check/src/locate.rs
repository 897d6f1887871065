//! Finding the device. The registry would drop an announce that is wrong, and keep a connection of its own.

use std::{sync::Arc, time::Duration};

use bmahs_device::{lan::Lan, random_hex};
use bmahs_protocol::{Address, Fields};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    Config, Plan,
    air::{Air, Log},
    plan::AGENT,
    shape::Read,
    wire::Wire,
};

const QUERY_GAP: Duration = Duration::from_secs(1);

pub struct Found {
    pub wire: Wire,
    /// The id that was asked for, unless it was an address.
    pub id: Option<String>,
    pub lan: watch::Receiver<Arc<Lan>>,
    pub air: Option<Air>,
}

pub async fn find(wanted: &str, plan: &Plan, config: &Config) -> Result<Found, String> {
    let (wanted, lan) = (wanted.trim(), Lan::watch().await.map_err(|error| error.to_string())?);
    let listen = |id: &str| config.discovery.then(|| Air::listen(id, lan.clone(), config));
    let dial = async |address: &Address| {
        Wire::dial(address, plan.patience).await.map_err(|error| format!("cannot connect to {address}: {error}"))
    };
    if wanted.contains(':') {
        let wire = dial(&wanted.parse::<Address>().map_err(|error| error.0)?).await?;
        let air = wire.greeting.as_ref().ok().and_then(|greeting| listen(greeting.fields.text("id")));
        return Ok(Found { wire, id: None, lan, air });
    }

    let air = listen(wanted);
    let among_statics = async {
        let mut dials: FuturesUnordered<_> = config.static_devices.iter().map(dial).collect();
        while let Some(wire) = dials.next().await {
            if wire.as_ref().is_ok_and(|wire| wire.greeting.as_ref().is_ok_and(|g| g.fields.text("id") == wanted)) {
                return wire.ok();
            }
        }
        None
    };
    let by_bonjour = async {
        let air = air.as_ref().filter(|_| config.bonjour_browse)?;
        // An announce names the address that the device prefers, so it gets a start.
        sleep(QUERY_GAP).await;
        let record = air.record(plan.patience, |record| !record.addresses.is_empty()).await.ok()??;
        record.addresses.first().cloned()
    };
    let wire = tokio::select! {
        Some(wire) = among_statics => wire,
        Some(address) = search(air.as_ref(), plan.patience) => dial(&address).await?,
        Some(address) = by_bonjour => dial(&address).await?,
        else => return Err(format!(
            "no device with the id {wanted:?} was found. `discover` lists the ids; an address such as \
             tcp://192.168.1.20:9527 works without discovery"
        )),
    };
    Ok(Found { wire, id: Some(wanted.to_owned()), lan, air })
}

async fn search(air: Option<&Air>, patience: Duration) -> Option<Address> {
    let (air, start) = (air?, Instant::now());
    let address = |log: &Log| log.heard.iter().rev().filter(|heard| heard.is("announce")).find_map(|h| air.control(h));
    while start.elapsed() < patience {
        let sender = format!("{AGENT}-{}", random_hex::<4>());
        [false, true].into_iter().for_each(|is_ipv6| _ = air.ask(is_ipv6, &sender, "*", Fields::new()));
        if let Some(address) = air.until(QUERY_GAP, address).await {
            return Some(address);
        }
    }
    None
}
