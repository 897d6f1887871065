//! `ble proxy list`.

use std::{collections::BTreeMap, error::Error, time::Duration};

use bmahs_ble::radio::esphome::{NodeInfo, ProxyError, probe};
use bmahs_device::lan::Lan;
use bmahs_gateway::{
    config::{Config, Setting},
    discovery::mdns,
};
use bmahs_protocol::fields;
use futures_util::future::join_all;
use mdns_sd::ServiceEvent;
use serde::{Serialize, de::IgnoredAny};
use tokio::time::{Instant, timeout_at};

use super::{Format, result, show, state_dir};
use crate::{
    ble::stored::StoredProxies,
    config::proxies::{NamedProxy, parse_label},
    front::cli::{CommandEnv, Exit, output},
};

const MDNS_SERVICE: &str = "_esphomelib._tcp.local.";
/// Anyone on the network can announce nodes, and each costs a connection.
const MAX_FOUND: usize = 200;

#[derive(clap::Args)]
pub struct List {
    /// How long to look on the network
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = Duration::from_text)]
    timeout: Duration,
}

#[derive(Serialize)]
struct Row {
    address: String,
    name: String,
    room: Option<String>,
    /// The operator has added it, or the settings name it.
    added: bool,
    /// This is unknown unless the node has answered.
    is_proxy: Option<bool>,
    version: Option<String>,
    free_slots: Option<usize>,
    slots: Option<usize>,
    problem: Option<String>,
}

impl List {
    pub async fn run(self, env: &CommandEnv, format: Format) -> Exit {
        let added = StoredProxies::read(&state_dir(env)?)?.merged_with(&env.ble.live.proxies);
        let (answers, found) = tokio::join!(ask_all(&added), browse(&env.config, self.timeout));
        let mut found = found.unwrap_or_else(|error| {
            output::note(format_args!("The network was not searched: {error}."));
            Vec::new()
        });
        let mut rows = Vec::new();
        for (proxy, answer) in added.into_iter().zip(answers) {
            let mac = answer.as_ref().ok().map(|node| node.mac);
            found.retain(|other| {
                let is_same_node = mac.is_some() && other.settings.mac == mac;
                other.settings.address != proxy.settings.address && !is_same_node
            });
            rows.push(Row::new(proxy, answer, true));
        }
        let answers = ask_all(&found).await;
        rows.extend(found.into_iter().zip(answers).map(|(proxy, answer)| Row::new(proxy, answer, false)));
        Ok(format.finish(&result("proxy_list", fields! { "proxies": rows }), |_: IgnoredAny| show_rows(&rows)))
    }
}

impl Row {
    fn new(proxy: NamedProxy, answer: Result<NodeInfo, ProxyError>, added: bool) -> Self {
        let node = answer.as_ref().ok();
        let slots = node.and_then(|node| node.slots);
        let own_room = if added { None } else { node.and_then(|node| parse_label(&node.area).ok()) };
        Self {
            address: proxy.settings.address.to_string(),
            name: proxy.name,
            room: proxy.room.or(own_room),
            added,
            is_proxy: node.map(NodeInfo::is_proxy),
            version: node.map(|node| node.version.clone()),
            free_slots: slots.map(|slots| slots.free),
            slots: slots.map(|slots| slots.limit),
            problem: answer.as_ref().err().map(ToString::to_string),
        }
    }

    fn summary(&self) -> String {
        if let Some(problem) = &self.problem {
            return problem.clone();
        }
        match (self.is_proxy, self.free_slots, self.slots) {
            (Some(false), ..) => "no Bluetooth proxy".into(),
            (_, _, Some(0)) => "a proxy that only listens".into(),
            (_, Some(free), Some(slots)) => format!("a proxy with {free} of {slots} slots free"),
            _ => "a proxy".into(),
        }
    }
}

async fn ask_all(proxies: &[NamedProxy]) -> Vec<Result<NodeInfo, ProxyError>> {
    join_all(proxies.iter().map(|proxy| probe(&proxy.settings))).await
}

/// Returns the ESPHome nodes that answer mDNS within `duration`. Their records do not say which are proxies.
async fn browse(config: &Config, duration: Duration) -> Result<Vec<NamedProxy>, Box<dyn Error>> {
    if !config.discovery || !config.bonjour_browse {
        return Err("discovery or mDNS is turned off".into());
    }
    let end = Instant::now() + duration;
    let lan = Lan::watch().await?;
    let daemon = mdns::daemon(config)?;
    let events = daemon.browse(MDNS_SERVICE)?;
    let mut found = BTreeMap::new();
    while found.len() < MAX_FOUND
        && let Ok(Ok(event)) = timeout_at(end, events.recv_async()).await
    {
        let ServiceEvent::ServiceResolved(service) = event else { continue };
        let addresses = mdns::addresses(&service, &lan.borrow());
        let Some(socket) = addresses.first().and_then(|address| address.socket()) else { continue };
        let mut node = NamedProxy::new(socket.into(), None);
        node.settings.mac = service.get_property_val_str("mac").and_then(|mac| mac.parse().ok());
        let instance = service.fullname.trim_end_matches(MDNS_SERVICE).trim_end_matches('.');
        if let Ok(name) = parse_label(service.get_property_val_str("friendly_name").unwrap_or(instance)) {
            node.name = name;
        }
        found.insert(service.fullname, node);
    }
    daemon.shutdown()?;
    Ok(found.into_values().collect())
}

fn show_rows(rows: &[Row]) {
    if rows.is_empty() {
        output::note("No proxy was found. If you know its address, run `bmahs-mcp ble proxy add ADDRESS`.");
        return;
    }
    let cells = |row: &Row| {
        let added = if row.added { "yes" } else { "no" };
        let room = show::or_dash(row.room.as_ref());
        [row.address.clone(), row.name.clone(), room, added.into(), show::or_dash(row.version.as_ref()), row.summary()]
    };
    output::table(["ADDRESS", "NAME", "ROOM", "ADDED", "ESPHOME", "STATE"], rows.iter().map(cells));
}
