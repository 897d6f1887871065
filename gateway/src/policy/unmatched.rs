//! Finding the rules and tables that fit no known device. Such a rule does nothing, and its author should learn that.

use std::{collections::HashSet, fmt, ptr, sync::Arc};

use bmahs_protocol::{Hello, common};

use super::{
    OwnNames,
    subject::{Effect, Subject},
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

/// The devices to hold rules against.
pub struct Known<'a> {
    config: &'a LiveConfig,
    devices: Vec<(Subject<'a>, &'a Hello)>,
    /// The Bluetooth adapter, whose operations count as those of the peripheral that they reach.
    adapter: Option<&'a Hello>,
}

impl<'a> Known<'a> {
    pub fn new(config: &'a LiveConfig, own_names: &'a OwnNames, hellos: &'a [Arc<Hello>]) -> Self {
        let subject = |hello: &'a Hello| Subject::new(&config.devices, own_names, hello.id(), None);
        let devices = hellos.iter().map(|hello| (subject(hello), &**hello)).collect();
        let adapter =
            hellos.iter().find(|hello| config.devices.peripheral_ids().is_adapter(hello.id())).map(|hello| &**hello);
        Self { config, devices, adapter }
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
            if !self.devices.iter().any(|(_, hello)| **hello.id() == *named.id) {
                found.push(Unmatched::Id(named.clone()));
            }
        }
        found
    }

    /// Returns what is unmatched in the patterns of the token `name`.
    pub fn in_token(&self, name: &str, rights: &super::Rights) -> Vec<Unmatched> {
        let mut found = self.in_list(&format!("--allow of the token {name}"), &rights.allow, Effect::Grants);
        found.extend(self.in_list(&format!("--deny of the token {name}"), &rights.deny, Effect::Restricts));
        found
    }

    fn in_list(&self, list: &str, globs: &[Glob], effect: Effect) -> Vec<Unmatched> {
        let mut found = Vec::new();
        for glob in globs {
            let fits = |(subject, hello): &(Subject, &'a Hello)| {
                self.actions(hello).any(|action| subject.action(action).fits(glob, effect))
            };
            if !self.devices.iter().any(fits) {
                let is_general = glob.as_str().starts_with("*__");
                found.push(Unmatched::Pattern { list: list.into(), pattern: glob.as_str().into(), is_general });
            }
        }
        found
    }

    fn in_table(&self, key: &str, table: &Device) -> Vec<Unmatched> {
        let is_this = |other: &&Device| ptr::eq(*other, table);
        let devices: Vec<_> = self.devices.iter().filter(|(subject, _)| subject.tables().iter().any(is_this)).collect();
        let Some((_, first)) = devices.first() else { return vec![Unmatched::Table { key: key.into() }] };

        let mut found = Vec::new();
        let is_under_id = devices.iter().any(|(subject, _)| subject.table().as_ref().is_some_and(is_this));
        if !is_under_id && table.does_more_than_restrict() {
            found.push(Unmatched::NeedsId { key: key.into(), id: first.id().to_string() });
        }
        for (list, globs) in table.lists() {
            for glob in globs {
                let fits = |(subject, hello): &&(Subject, &'a Hello)| {
                    let one = std::slice::from_ref(glob);
                    self.actions(hello).any(|action| subject.action(action).is_in_table_list(one, Effect::Restricts))
                };
                if !devices.iter().any(fits) {
                    found.push(Unmatched::Action { key: key.into(), list, pattern: glob.as_str().into() });
                }
            }
        }
        found
    }

    fn actions(&self, hello: &'a Hello) -> impl Iterator<Item = &'a str> + use<'a> {
        let mut actions: HashSet<&str> = hello.operations.iter().map(|operation| &*operation.name).collect();
        actions.insert(common::DESCRIBE);
        if let Some(adapter) = self.adapter
            && self.config.devices.peripheral_ids().is_peripheral(hello.id())
        {
            actions.extend(adapter.operations.iter().map(|operation| &*operation.name));
        }
        actions.into_iter()
    }
}

impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern { list, pattern, .. } => {
                write!(f, "{pattern:?} in {list} fits no known device or action, so it does nothing")
            }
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
                "[devices.{key:?}] goes by a name, so it can only restrict. Put alias, room, pinned and read_only \
                 under [devices.{id:?}]"
            ),
        }
    }
}
