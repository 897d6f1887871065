//! `ble proxy`: finding ESPHome proxies, and choosing those to use. Nothing here subscribes to one.

mod add;
mod list;

use std::{error::Error, path::PathBuf};

use bmahs_ble::radio::esphome::ProxyAddress;
use bmahs_gateway::{state::Store, text::fold};
use bmahs_protocol::{Fields, fields};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{front::Format, show};
use crate::{
    ble::stored::StoredProxies,
    config::{is_variable_set, variable_name},
    front::cli::{CommandEnv, Exit},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the proxies in use and those on the network. This takes none from Home Assistant
    List(list::List),
    /// Use a proxy from now on, or take it back from another program. If it has a key, that is asked for or read from standard input
    Add(add::Add),
    /// Stop using a proxy, and forget its key
    Remove {
        /// Its name or address
        proxy: String,
    },
}

impl Command {
    pub async fn run(self, env: &CommandEnv, format: Format) -> Exit {
        if env.gateway.is_some() {
            return Err("Run `ble proxy` on the gateway's own machine. `ble doctor` shows its radios from here.".into());
        }
        match self {
            Self::List(list) => list.run(env, format).await,
            Self::Add(add) => add.run(env, format).await,
            Self::Remove { proxy } => remove(env, &proxy, format),
        }
    }
}

fn remove(env: &CommandEnv, wanted: &str, format: Format) -> Exit {
    let wanted_address = wanted.parse::<ProxyAddress>().ok();
    let is_wanted =
        |name: &str, address: &ProxyAddress| fold(name) == fold(wanted) || wanted_address.as_ref() == Some(address);
    let configured = &env.ble.live.proxies.proxies;
    let is_configured = configured.iter().any(|proxy| is_wanted(&proxy.name, &proxy.settings.address));
    let removed = Store::new(&state_dir(env)?).update(|stored: &mut StoredProxies| {
        if stored.proxies.iter().filter(|proxy| wanted_address.as_ref() == Some(&proxy.address)).count() > 1 {
            return Err("Several proxies have had that address. Give the name of the one to remove.".into());
        }
        match stored.proxies.iter().position(|proxy| is_wanted(&proxy.name, &proxy.address)) {
            Some(index) => Ok(stored.proxies.remove(index)),
            None if is_configured => Err(format!("That proxy is named in {}. Remove it there.", settings_place(env))),
            None => Err("No proxy has that name or address. `bmahs-mcp ble proxy list` shows them.".into()),
        }
    })?;
    let sequel = if configured.iter().any(|proxy| proxy.settings.address == removed.address) {
        format!("It stays in use, since {} names it too.", settings_place(env))
    } else {
        "A running gateway lets go of it within seconds. If Home Assistant is to use it, reload its ESPHome entry there."
            .to_owned()
    };
    let result = result("proxy_remove", fields! { "address": removed.address, "name": removed.name });
    Ok(format.finish(&result, |_: IgnoredAny| _ = show::line(format!("Removed {}. {sequel}", removed.name))))
}

fn state_dir(env: &CommandEnv) -> Result<PathBuf, Box<dyn Error>> {
    if env.demo {
        return Err("The demo has a simulated radio, and uses no proxy.".into());
    }
    Ok(env.config.state()?)
}

/// Returns where the proxies of the settings are written.
fn settings_place(env: &CommandEnv) -> String {
    match &env.ble.live.file {
        Some(file) if !is_variable_set("ble_proxies") => file.display().to_string(),
        _ => variable_name("ble_proxies"),
    }
}

/// Returns a result in the shape that every `ble` subcommand gives.
fn result(operation: &str, details: Fields) -> Value {
    let mut result = fields! { "ok": true, "operation": operation };
    result.extend(details);
    result.insert("exit_code".into(), 0.into());
    result.into()
}
