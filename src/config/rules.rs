//! Refusing the patterns that can never match, whatever devices turn up. Each would be a rule that fails in silence.

use std::net::SocketAddr;

use bmahs_gateway::{
    config::{
        Glob,
        devices::{Device, Devices},
    },
    text::fold,
};
use bmahs_protocol::common;

use super::{ConfigError, FullConfig};

const NETWORK_ADDRESS_ADVICE: &str = "a device on the LAN is named by its id, which `bmahs-mcp discover` shows, and not by \
                               its network address";

impl FullConfig {
    pub(super) fn check_rules(&self) -> Result<(), ConfigError> {
        let lists = [
            ("tool_allow", &self.live.tool_allow),
            ("tool_deny", &self.live.tool_deny),
            ("approve", &self.live.approve),
            ("read_only", &self.live.read_only),
        ];
        for (list, globs) in lists {
            for glob in globs {
                check_pattern(list, glob, &self.live.devices)
                    .map_err(|problem| ConfigError { place: self.place_of(list), problem })?;
            }
        }
        for (key, table) in self.live.devices.tables() {
            check_table(key, table, &self.live.devices)
                .map_err(|problem| ConfigError { place: self.place_in_file(&format!("[devices.{key:?}]")), problem })?;
        }
        Ok(())
    }

    /// Returns where the setting `key` was given, for an error.
    fn place_of(&self, key: &str) -> String {
        if super::is_variable_set(key) { super::variable_name(key) } else { self.place_in_file(key) }
    }

    fn place_in_file(&self, what: &str) -> String {
        match &self.fixed.source {
            Some(source) => format!("{}, {what}", source.file.display()),
            None => what.to_owned(),
        }
    }
}

/// Refuses a pattern that can never match in the list of that name. The error says how to mend it.
pub fn check_pattern(list: &str, glob: &Glob, devices: &Devices) -> Result<(), String> {
    let pattern = glob.as_str();
    let device = pattern.split_once("__").map_or(pattern, |(device, _)| device);
    let action = pattern.rsplit_once("__").map_or(pattern, |(_, action)| action).to_ascii_lowercase();
    let why = if pattern.is_empty() {
        "it is empty"
    } else if has_list_separator(pattern) && !devices.has_name_with_comma_in(pattern) {
        "each pattern needs quotes of its own, as in [\"a\", \"b\"]. For a comma within a name, write [,]"
    } else if pattern.starts_with("__") && !pattern.starts_with("___") {
        "no device comes before the `__`. For every device, write `*__`"
    } else if pattern.ends_with("__") && !pattern.ends_with("___") {
        "no action comes after the `__`. For every action, write `__*`"
    } else if glob.is_room() && device == Glob::room_name("") {
        "it names no room"
    } else if is_network_address(device) {
        NETWORK_ADDRESS_ADVICE
    } else if list.ends_with("deny") && action == common::RELEASE {
        "a device can always be released"
    } else if list.ends_with("deny") && action.trim_matches('*') == common::OCCUPY {
        return Err(format!(
            "{pattern:?} cannot hold: a control takes its own lease. Deny the device's own operations instead, or \
             shorten leases with max_lease"
        ));
    } else if list == "approve" && common::contains(&action) {
        "only a device's own operations can wait for approval. Name those instead"
    } else {
        return Ok(());
    };
    Err(format!("{pattern:?} can never match: {why}"))
}

fn check_table(key: &str, table: &Device, devices: &Devices) -> Result<(), String> {
    if key.is_empty() {
        return Err("it names no device".into());
    }
    if is_network_address(key) {
        return Err(NETWORK_ADDRESS_ADVICE.into());
    }
    let names = folded_names(key, table, devices);
    for (list, globs) in table.lists() {
        for glob in globs {
            check_pattern(list, glob, devices)?;
            let is_for_others = match glob.as_str().rsplit_once("__") {
                Some((device, _)) => !names.contains(&fold(device)),
                None => glob.is_room(),
            };
            if is_for_others {
                let general = if list == "deny" { "tool_deny" } else { list };
                return Err(format!(
                    "{:?} in {list} is in this device's table, where only its own actions can be named. Give the \
                     action alone. For a rule about other devices, put `{general} = [...]` at the top of the file, \
                     above the first [table]",
                    glob.as_str()
                ));
            }
        }
    }
    Ok(())
}

/// Returns each name by which a pattern in this table can mean the table's own device.
fn folded_names(key: &str, table: &Device, devices: &Devices) -> Vec<String> {
    let mut names = vec![fold(key)];
    if let Some(id) = devices.peripheral_ids().id_for(key) {
        names.push(fold(&id));
        names.extend(devices.name_in_file(&id).map(fold));
    }
    names.extend(table.alias.iter().chain(&table.name).map(|name| fold(name)));
    names
}

/// Returns true if the text has a separator of lists outside a set such as `[,]`.
fn has_list_separator(pattern: &str) -> bool {
    let mut is_in_set = false;
    for c in pattern.chars() {
        match c {
            '[' => is_in_set = true,
            ']' => is_in_set = false,
            ',' | ';' if !is_in_set => return true,
            _ => {}
        }
    }
    false
}

fn is_network_address(text: &str) -> bool {
    text.starts_with("tcp://") || text.parse::<SocketAddr>().is_ok()
}
