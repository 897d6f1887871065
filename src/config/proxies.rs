//! The settings that choose the radios: `adapter`, and `[[ble.proxies]]` with its variable.

use bmahs_ble::radio::esphome::{ProxyAddress, ProxyKey, ProxySettings};
use bmahs_ble_decode::Address;
use bmahs_gateway::config::Setting;
use bmahs_protocol::text::is_active;
use toml::{Table, Value};

/// Each proxy costs a connection, a queue of reports, and a place in the record of every peripheral that it hears.
pub const MAX_PROXIES: usize = 64;
const MAX_LABEL_CHARS: usize = 64;

/// The kind of process that uses the proxies, which decides who gives way to whom.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProxyUser {
    /// It ends with its client or its command.
    #[default]
    Client,
    /// It runs until it is stopped, as the service does.
    Lasting,
    /// It is a command that needs the proxies for a moment, and cannot go through the gateway that has them.
    Borrower,
}

/// The adapters of this machine that are to be used.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Adapters {
    #[default]
    All,
    Only(Vec<Address>),
}

/// The proxies that the settings name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfiguredProxies {
    pub proxies: Vec<NamedProxy>,
    /// The setting is `none`, so those of `ble proxy add` are not used either.
    pub is_none: bool,
}

/// A proxy with what the operator calls it.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedProxy {
    pub settings: ProxySettings,
    pub name: String,
    pub room: Option<String>,
}

impl Setting for Adapters {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::from_items(Vec::from_text(text)?)
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        let mut addresses = Vec::new();
        for item in items.iter().filter(|item| !item.eq_ignore_ascii_case("none")) {
            let address = item.parse::<Address>().map_err(|error| error.to_string())?;
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        Ok(Self::Only(addresses))
    }
}

impl ConfiguredProxies {
    pub const NONE: Self = Self { proxies: Vec::new(), is_none: true };

    fn new(proxies: Vec<NamedProxy>) -> Result<Self, String> {
        if proxies.len() > MAX_PROXIES {
            return Err(format!("there can be {MAX_PROXIES} proxies at most"));
        }
        for (index, proxy) in proxies.iter().enumerate() {
            if proxies[..index].iter().any(|earlier| earlier.settings.address == proxy.settings.address) {
                return Err(format!("the proxy at {} is given twice", proxy.settings.address));
            }
        }
        Ok(Self { proxies, is_none: false })
    }
}

/// No error here repeats a value, since any may be a key in the wrong place.
impl Setting for ConfiguredProxies {
    const IS_SECRET: bool = true;

    fn from_text(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::NONE);
        }
        let items = Vec::<String>::from_text(text)?;
        Self::new(items.iter().map(|item| NamedProxy::from_text(item)).collect::<Result<_, _>>()?)
    }

    fn from_value(value: Value) -> Result<Self, String> {
        let expected = "each proxy has a table of its own, which begins with the line [[ble.proxies]]";
        let items = match value {
            Value::String(text) => return Self::from_text(text.trim()),
            Value::Array(items) => items,
            _ => return Err(expected.into()),
        };
        let mut proxies = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            let proxy = match item {
                Value::Table(table) => NamedProxy::from_table(table),
                Value::String(text) => NamedProxy::from_text(&text),
                _ => Err(expected.into()),
            };
            proxies.push(proxy.map_err(|problem| format!("proxy number {}: {problem}", index + 1))?);
        }
        Self::new(proxies)
    }
}

impl NamedProxy {
    /// Names the proxy after its address.
    pub fn new(address: ProxyAddress, key: Option<ProxyKey>) -> Self {
        Self { name: address.to_string(), room: None, settings: ProxySettings { address, key, mac: None } }
    }

    /// Reads `ADDRESS` or `KEY@ADDRESS`.
    fn from_text(text: &str) -> Result<Self, String> {
        match text.split_once('@') {
            Some((key, address)) => Ok(Self::new(address.parse()?, Some(key.parse()?))),
            None => Ok(Self::new(text.parse()?, None)),
        }
    }

    fn from_table(mut table: Table) -> Result<Self, String> {
        let mut take = |name: &str| match table.remove(name) {
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(format!("put its `{name}` in quotes")),
            None => Ok(None),
        };
        let address = take("address")?;
        let key = take("key")?.map(|text| text.parse()).transpose()?;
        let name = take("name")?.as_deref().map(parse_label).transpose()?;
        let room = take("room")?.as_deref().map(parse_label).transpose()?;
        if let Some(unknown) = table.keys().next() {
            return Err(format!("unknown field `{unknown}`, expected one of `address`, `key`, `name`, `room`"));
        }
        let unnamed = Self::new(address.ok_or("it has no `address`")?.parse()?, key);
        Ok(Self { name: name.unwrap_or(unnamed.name), room, settings: unnamed.settings })
    }
}

/// Reads the name or the room of a proxy.
pub fn parse_label(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.is_empty() || text.chars().count() > MAX_LABEL_CHARS || text.contains(is_active) {
        return Err(format!("a name or a room is one line of 1 to {MAX_LABEL_CHARS} characters"));
    }
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::FullConfig;

    const KEY: &str = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=";

    #[test]
    fn the_file_and_the_variable_say_the_same() {
        let text =
            format!("[[ble.proxies]]\naddress = 'Hall.local'\n[[ble.proxies]]\naddress = '10.0.0.7:9'\nkey = '{KEY}'");
        let in_file = toml::from_str::<FullConfig>(&text).unwrap().ble.live.proxies;
        assert_eq!(in_file, ConfiguredProxies::from_text(&format!("hall.local, {KEY}@10.0.0.7:9")).unwrap());
        assert_eq!(in_file.proxies[0].name, "hall.local:6053");
        assert_eq!(in_file.proxies[1].settings.key, KEY.parse().ok());
        assert!(!format!("{in_file:?}").contains(&KEY[..20]));
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_shown() {
        for (text, words) in [
            (format!("[[ble.proxies]]\naddress = '{KEY}'"), "host name"),
            (format!("[[ble.proxies]]\naddress = 'a'\nkey = '{}'", &KEY[..40]), "44 characters"),
            (format!("[[ble.proxies]]\naddress = 'a'\npsk = '{KEY}'"), "unknown field `psk`"),
            (format!("[[ble.proxies]]\nkey = '{KEY}'"), "no `address`"),
            (format!("[ble.proxies]\naddress = 'a'\nkey = '{KEY}'"), "[[ble.proxies]]"),
            (format!("[ble]\nproxies = ['a@{KEY}']"), "host name"),
            ("[ble]\nproxies = ['a', 'A:6053']".into(), "twice"),
        ] {
            let message = FullConfig::from_text(Path::new("config.toml"), &text).unwrap_err().to_string();
            assert!(message.contains(words) && !message.contains(&KEY[..20]), "{message}");
        }
    }
}
