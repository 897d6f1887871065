//! `ble proxy list`.

use std::{collections::BTreeMap, error::Error, time::Duration};

use bmahs_ble::radio::esphome::{NodeInfo, ProxyAddress, ProxyError, ProxySettings, probe};
use bmahs_gateway::config::{Config, Setting};
use bmahs_protocol::fields;
use futures_util::future::join_all;
use serde::{Serialize, de::IgnoredAny};
use tokio::time::{Instant, timeout_at};

use super::{Format, result, show, state_dir};
use crate::{
    ble::{discovery::NodeBrowser, stored::StoredProxies},
    config::proxies::{NamedProxy, parse_label},
    front::cli::{CommandEnv, Exit, output},
};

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
        for (mut proxy, mut answer) in added.into_iter().zip(answers) {
            if answer.is_err()
                && let Some((address, node)) = find_moved(&proxy, &found).await
            {
                proxy.settings.address = address;
                answer = Ok(node);
            }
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

/// Returns where a stored proxy answers now, if the network has it at another address. A gateway follows it there.
async fn find_moved(proxy: &NamedProxy, found: &[NamedProxy]) -> Option<(ProxyAddress, NodeInfo)> {
    let stored = &proxy.settings;
    if stored.mac.is_none() || !stored.address.is_ip() {
        return None;
    }
    let moved = found.iter().find(|node| node.settings.mac == stored.mac && node.settings.address != stored.address)?;
    let settings = ProxySettings { address: moved.settings.address.clone(), ..stored.clone() };
    let node = probe(&settings).await.ok()?;
    Some((settings.address, node))
}

/// Returns the ESPHome nodes that answer mDNS within `duration`.
async fn browse(config: &Config, duration: Duration) -> Result<Vec<NamedProxy>, Box<dyn Error + Send + Sync>> {
    let end = Instant::now() + duration;
    let browser = NodeBrowser::start(config).await?;
    let mut found = BTreeMap::new();
    while found.len() < MAX_FOUND
        && let Ok(Some((record, node))) = timeout_at(end, browser.next()).await
    {
        found.insert(record, node);
    }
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
