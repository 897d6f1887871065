//! Finding the rules and tables that fit no known device. Such a rule does nothing, and its author should learn that.

use std::{collections::HashSet, fmt, ptr, slice, sync::Arc};

use bmahs_protocol::{Hello, common};

use super::{
    HISTORY_ACTIONS, LABEL, OwnNames, Rights,
    matching::{Action, Effect, NamedDevice},
};
use crate::config::{Glob, LiveConfig, NamedId, devices::Device};

/// A rule or a table that does less than it says.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Unmatched {
    Pattern {
        list: String,
        pattern: String,
        /// It is for any device, as `*__unlock` is, so it may only be a precaution.
        is_general: bool,
    },
    /// A pattern that allows fits the device `id` only by a name or room that the operator has not given it.
    Unvouched {
        list: String,
        pattern: String,
        id: String,
    },
    /// A setting of the program's names an id that no device has.
    Id(NamedId),
    Table {
        key: String,
    },
    /// A pattern in a table fits none of the actions of that table's device.
    Action {
        key: String,
        list: &'static str,
        pattern: String,
    },
    /// A table that is under a device's name has settings that work only under its id.
    NeedsId {
        key: String,
        id: String,
    },
}

/// Holds rules against the devices that are known.
pub struct Known<'a> {
    config: &'a LiveConfig,
    own_names: &'a OwnNames,
    devices: Vec<DescribedDevice<'a>>,
    /// The operations of the adapter count as those of the peripheral that they reach.
    adapter: Option<&'a Hello>,
}

struct DescribedDevice<'a> {
    named: NamedDevice<'a>,
    hello: &'a Hello,
}

impl<'a> Known<'a> {
    pub fn new(config: &'a LiveConfig, own_names: &'a OwnNames, hellos: &'a [Arc<Hello>]) -> Self {
        let mut devices = Vec::new();
        let mut adapter = None;
        for hello in hellos {
            let named = NamedDevice::new(&config.devices, own_names, hello.id(), None);
            devices.push(DescribedDevice { named, hello });
            if config.devices.peripheral_ids().is_adapter(hello.id()) {
                adapter = Some(&**hello);
            }
        }
        Self { config, own_names, devices, adapter }
    }

    /// Returns what is unmatched in the settings.
    pub fn in_settings(&self) -> Vec<Unmatched> {
        let config = self.config;
        let mut found = self.in_list("tool_allow", &config.tool_allow, Effect::Grants);
        found.extend(self.in_list("tool_deny", &config.tool_deny, Effect::Restricts));
        found.extend(self.in_list("approve", &config.approve, Effect::Restricts));
        for (key, table) in config.devices.tables() {
            found.extend(self.in_table(key, table));
        }
        for named in &config.named_ids {
            if !self.devices.iter().any(|device| **device.hello.id() == *named.id) {
                found.push(Unmatched::Id(named.clone()));
            }
        }
        found
    }

    /// Returns what is unmatched in the patterns of the token `name`.
    pub fn in_token(&self, name: &str, rights: &Rights) -> Vec<Unmatched> {
        let mut found = self.in_list(&format!("--allow of the token {name}"), &rights.allow, Effect::Grants);
        found.extend(self.in_list(&format!("--deny of the token {name}"), &rights.deny, Effect::Restricts));
        found
    }

    fn in_list(&self, list: &str, globs: &[Glob], effect: Effect) -> Vec<Unmatched> {
        let mut found = Vec::new();
        for glob in globs {
            if self.devices.iter().any(|device| self.any_action(device, effect, |action| action.fits(glob, effect))) {
                continue;
            }
            let list = list.to_owned();
            let pattern = glob.as_str().to_owned();
            // A bare wildcard allows by no name, whoever gave it.
            let can_allow_by_name = !glob.has_wildcard() || glob.names_device() || glob.is_room();
            found.push(match self.device_with_unvouched_label(glob) {
                Some(id) if effect == Effect::Grants && can_allow_by_name => {
                    Unmatched::Unvouched { list, pattern, id: id.clone() }
                }
                _ => Unmatched::Pattern { is_general: pattern.starts_with("*__"), list, pattern },
            });
        }
        found
    }

    /// Returns a labelled device that the pattern names, but only by a name or room that allows nothing.
    fn device_with_unvouched_label(&self, glob: &Glob) -> Option<&String> {
        let whole_device = glob.device_part().unwrap_or_else(|| glob.clone());
        let devices = &self.config.devices;
        devices.all_stored().devices.keys().find(|id| {
            let device = NamedDevice::new(devices, self.own_names, id, None);
            let describe = device.action(common::DESCRIBE);
            describe.fits(&whole_device, Effect::Restricts) && !describe.fits(&whole_device, Effect::Grants)
        })
    }

    fn in_table(&self, key: &str, table: &Device) -> Vec<Unmatched> {
        let is_this_table = |other: &Device| ptr::eq(other, table);
        let mut devices = Vec::new();
        for device in &self.devices {
            if device.named.tables().iter().copied().any(is_this_table) {
                devices.push(device);
            }
        }
        let Some(first) = devices.first() else { return vec![Unmatched::Table { key: key.into() }] };

        let mut found = Vec::new();
        let is_under_id = devices.iter().any(|device| device.named.table().is_some_and(is_this_table));
        if !is_under_id && table.does_more_than_restrict() {
            found.push(Unmatched::NeedsId { key: key.into(), id: first.hello.id().to_string() });
        }
        for (list, globs) in table.lists() {
            for glob in globs {
                let fits = |action: Action| action.is_in_table_list(slice::from_ref(glob), Effect::Restricts);
                if !devices.iter().any(|device| self.any_action(device, Effect::Restricts, fits)) {
                    found.push(Unmatched::Action { key: key.into(), list, pattern: glob.as_str().into() });
                }
            }
        }
        found
    }

    /// Returns true if `fits` holds for some action that a call could run on the device, or that a rule can withhold.
    fn any_action(&self, device: &DescribedDevice, effect: Effect, fits: impl Fn(Action) -> bool) -> bool {
        let mut names: HashSet<&str> = device.hello.operations.iter().map(|operation| &*operation.name).collect();
        names.extend([common::DESCRIBE, LABEL]);
        if effect == Effect::Restricts {
            names.extend(HISTORY_ACTIONS);
        }
        if let Some(adapter) = self.adapter
            && self.config.devices.peripheral_ids().is_peripheral(device.hello.id())
        {
            names.extend(adapter.operations.iter().map(|operation| &*operation.name));
        }
        names.into_iter().any(|name| fits(device.named.action(name)))
    }
}

impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern { list, pattern, .. } => {
                write!(f, "{pattern:?} in {list} fits no known device or action, so it does nothing")
            }
            Self::Unvouched { list, pattern, id } => write!(
                f,
                "{pattern:?} in {list} allows nothing, since only a name or room that you have given counts there. \
                 Give it with `bmahs-mcp device set {id}` and --name or --room"
            ),
            Self::Id(NamedId { list, id }) => write!(f, "{id} in {list} is no known device"),
            Self::Table { key } => write!(f, "[devices.{key:?}] fits no known device, so it does nothing"),
            Self::Action { key, list, pattern } => {
                write!(
                    f,
                    "{pattern:?} in {list} under [devices.{key:?}] fits no action of that device, so it does nothing"
                )
            }
            Self::NeedsId { key, id } => write!(
                f,
                "[devices.{key:?}] goes by a name, so it can only restrict. Put its other settings \
                 under [devices.{id:?}]"
            ),
        }
    }
}
