//! The gateways to which this user's clients connect by a URL. A command at this shell does not reach those by itself.

use std::fs;

use bmahs_gateway::config::Setting;
use clap::ValueEnum;
use serde_json::Value;

use super::{McpClient, SERVER_NAME, old_entry::Flags};
use crate::front::remote::GatewayUrl;

/// Returns each gateway that the entry in a client's usual file names.
pub fn of_clients() -> Vec<GatewayUrl> {
    let mut urls: Vec<_> = McpClient::value_variants().iter().filter_map(|client| of_client(*client)).collect();
    urls.sort();
    urls.dedup();
    urls.iter().filter_map(|url| GatewayUrl::from_text(url).ok()).collect()
}

fn of_client(client: McpClient) -> Option<String> {
    let text = fs::read_to_string(client.file()?).ok()?;
    let file = client.syntax().read(&text).ok()?;
    let entry = file.get(client.servers_key())?.get(SERVER_NAME)?;
    if let Some(url) = entry["url"].as_str() {
        return Some(url.to_owned());
    }
    let args: Vec<_> = entry["args"].as_array()?.iter().filter_map(Value::as_str).collect();
    Flags::parse(&args)?.gateway
}
