//! `ble proxy add`.

use std::{error::Error, process::ExitCode};

use bmahs_ble::radio::esphome::{NodeInfo, ProxyError, ProxySettings, probe};
use bmahs_gateway::{
    state::Store,
    text::{fold, plain},
};
use bmahs_protocol::fields;
use serde::de::IgnoredAny;

use super::{Format, result, settings_place, show, state_dir};
use crate::{
    ble::stored::{StoredProxies, StoredProxy},
    config::{
        ble::Radio,
        proxies::{MAX_PROXIES, NamedProxy, parse_label},
    },
    front::cli::{CommandEnv, Exit, ask, output},
};

const WARNING: &str = "A proxy serves only one program. If Home Assistant uses this one for Bluetooth, the gateway \
                       will take it away, and Home Assistant will not notice. Disable the proxy's Bluetooth entry \
                       there first; its other entities keep working.";

#[derive(clap::Args)]
#[command(override_usage = "bmahs-mcp ble proxy add [OPTIONS] <ADDRESS>")]
pub struct Add {
    /// Its host name or IP address, with a port unless that is 6053
    address: String,
    /// These are taken only to be refused. clap would quote them, and one may be a key.
    #[arg(hide = true)]
    stray_words: Vec<String>,
    /// What to call it [default: what it calls itself]
    #[arg(long, value_parser = parse_label)]
    name: Option<String>,
    /// The room that it is in [default: the area in its configuration]
    #[arg(long, value_parser = parse_label)]
    room: Option<String>,
    /// Do not ask before taking it from Home Assistant
    #[arg(long)]
    yes: bool,
}

impl Add {
    pub async fn run(self, env: &CommandEnv, format: Format) -> Exit {
        if !self.stray_words.is_empty() {
            return Err("Give only the address. A key is asked for or read from a pipe, since other users can see \
                        a command line."
                .into());
        }
        let address = self.address.parse()?;
        let state_dir = state_dir(env)?;
        if let Some(named) = env.ble.live.proxies.proxies.iter().find(|proxy| proxy.settings.address == address) {
            return self.take_back(env, named, format).await;
        }
        let stored = StoredProxies::read(&state_dir)?.proxies;
        let key = stored.iter().rfind(|proxy| proxy.address == address).and_then(|proxy| proxy.key.clone());
        let mut settings = ProxySettings { address, key, mac: None };
        let node = greet(&mut settings).await?;

        self.confirm().await?;
        let earlier = stored.into_iter().find(|proxy| proxy.mac == node.mac);
        let proxy = self.describe(settings, &node, earlier);
        let displaced = Store::new(&state_dir).update(|stored| put(stored, proxy.clone()))?;
        if let Some(name) = displaced {
            output::note(format_args!(
                "The proxy {:?} had this address, and is looked for elsewhere. If it is gone, remove it by its name.",
                plain(&name)
            ));
        }
        Ok(finish(env, &proxy.into(), &node, format))
    }

    /// Lets a running gateway use a proxy of the settings again, after another program has had it.
    async fn take_back(self, env: &CommandEnv, proxy: &NamedProxy, format: Format) -> Exit {
        if self.name.is_some() || self.room.is_some() {
            return Err(format!("That proxy is named in {} already. Change it there.", settings_place(env)).into());
        }
        let node = require_proxy(&proxy.settings, probe(&proxy.settings).await)?;
        self.confirm().await?;
        Store::new(&state_dir(env)?).update(|stored: &mut StoredProxies| {
            stored.note_addition(proxy.settings.address.clone());
            Ok(())
        })?;
        Ok(finish(env, proxy, &node, format))
    }

    /// Warns even of a proxy that was added before, since Home Assistant may have taken it meanwhile.
    async fn confirm(&self) -> Result<(), &'static str> {
        output::note(WARNING);
        if !self.yes && ask::is_at_terminal() && !ask::yes_or_no("Add it?").await {
            return Err("It was not added.");
        }
        Ok(())
    }

    /// Takes the name and the room from the flags, or else from an earlier `add`, or else from the node.
    fn describe(self, settings: ProxySettings, node: &NodeInfo, earlier: Option<StoredProxy>) -> StoredProxy {
        let (usual_name, usual_room) = match earlier {
            Some(earlier) => (earlier.name, earlier.room),
            None => {
                let own_name = parse_label(&node.friendly_name).or_else(|_| parse_label(&node.name));
                (own_name.unwrap_or_else(|_| settings.address.to_string()), parse_label(&node.area).ok())
            }
        };
        StoredProxy {
            address: settings.address,
            key: settings.key,
            mac: node.mac,
            name: self.name.unwrap_or(usual_name),
            room: self.room.or(usual_room),
        }
    }
}

/// Asks the node what it is, and puts the key that it wants into `settings`. Fails unless it is a proxy.
async fn greet(settings: &mut ProxySettings) -> Result<NodeInfo, Box<dyn Error>> {
    let mut outcome = probe(settings).await;
    match &outcome {
        Err(reason @ (ProxyError::KeyNeeded | ProxyError::WrongKey)) => {
            output::note(format_args!("The proxy at {}: {reason}.", settings.address));
            settings.key = Some(ask::key("proxy")?.parse()?);
            outcome = probe(settings).await;
        }
        // Whoever answers in the proxy's place could say this too, so the key is not simply dropped.
        Err(ProxyError::NotEncrypted) => {
            return Err("It had a key, and now has no encryption. If that is meant, remove it and add it again.".into());
        }
        _ => {}
    }
    require_proxy(settings, outcome)
}

fn require_proxy(settings: &ProxySettings, outcome: Result<NodeInfo, ProxyError>) -> Result<NodeInfo, Box<dyn Error>> {
    let problem = match outcome {
        Ok(node) if node.is_proxy() => return Ok(node),
        Ok(_) => ProxyError::NotAProxy,
        Err(error) => error,
    };
    Err(format!("The proxy at {} was not added: {problem}.", settings.address).into())
}

/// Stores the proxy, in place of any that is the same node or had both its address and its name. Returns the name of
/// one that had only its address. That is kept with its key, since DHCP may merely have moved it.
fn put(stored: &mut StoredProxies, proxy: StoredProxy) -> Result<Option<String>, String> {
    let is_replaced = |other: &StoredProxy| other.address == proxy.address && fold(&other.name) == fold(&proxy.name);
    stored.proxies.retain(|other| other.mac != proxy.mac && !is_replaced(other));
    if stored.proxies.iter().any(|other| fold(&other.name) == fold(&proxy.name)) {
        return Err(format!("Another proxy is named {:?}. Give this one a name with --name.", plain(&proxy.name)));
    }
    if stored.proxies.len() >= MAX_PROXIES {
        return Err(format!("There can be {MAX_PROXIES} proxies at most."));
    }
    let displaced = stored.proxies.iter().find(|other| other.address == proxy.address).map(|other| other.name.clone());
    stored.note_addition(proxy.address.clone());
    stored.proxies.push(proxy);
    Ok(displaced)
}

fn finish(env: &CommandEnv, proxy: &NamedProxy, node: &NodeInfo, format: Format) -> ExitCode {
    let details = fields! { "address": proxy.settings.address, "name": proxy.name, "room": proxy.room };
    format.finish(&result("proxy_add", details), |_: IgnoredAny| show_added(env, proxy, node))
}

fn show_added(env: &CommandEnv, proxy: &NamedProxy, node: &NodeInfo) {
    show::line(format!("Added {} at {}.", proxy.name, proxy.settings.address));
    if !node.can_connect() {
        show::line("It only listens, so it serves sensors that advertise. To connect, it needs `active: true`.");
    }
    if env.ble.fixed.radio.kind != Radio::Auto {
        show::line("It is not used until BMAHS_BLE, or `radio` under [ble], is `auto`.");
    } else if env.ble.live.proxies.is_none {
        show::line(format!("It is not used while the proxies are `none` in {}.", settings_place(env)));
    } else {
        show::line("A running gateway takes it up at once. `bmahs-mcp ble scan` shows what it hears.");
    }
}
