//! Finding the rules whose reach would change if a device had another name or room.

use std::fmt;

use bmahs_protocol::common;

use super::{
    OwnNames, Rights,
    matching::{Effect, NamedDevice},
};
use crate::config::{Glob, LiveConfig, devices::Devices};

/// Compares one device as the settings have it with the same device under other labels.
pub struct Relabelling<'a> {
    settings: &'a LiveConfig,
    before: NamedDevice<'a>,
    after: NamedDevice<'a>,
    actions: &'a [String],
}

/// A rule that would begin or cease to cover the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AffectedRule {
    Pattern {
        list: String,
        pattern: String,
    },
    /// The config file has a table under one of the names.
    Table,
    /// The rules cannot all be checked, for this reason.
    Unknown(&'static str),
}

impl<'a> Relabelling<'a> {
    /// Prepares the comparison of the device `id`, on which a call could run these `actions`.
    pub fn new(
        settings: &'a LiveConfig,
        after: &'a Devices,
        own_names: &'a OwnNames,
        id: &'a str,
        actions: &'a [String],
    ) -> Self {
        Self {
            settings,
            before: NamedDevice::new(&settings.devices, own_names, id, None),
            after: NamedDevice::new(after, own_names, id, None),
            actions,
        }
    }

    /// Returns the affected rules of the settings.
    pub fn in_settings(&self) -> Vec<AffectedRule> {
        let settings = self.settings;
        let mut found = self.in_list("tool_allow", &settings.tool_allow, Effect::Grants);
        found.extend(self.in_list("tool_deny", &settings.tool_deny, Effect::Restricts));
        found.extend(self.in_list("approve", &settings.approve, Effect::Restricts));
        let read_only: Vec<_> = settings.read_only.iter().filter(|glob| glob.names_device()).cloned().collect();
        found.extend(self.in_list("read_only", &read_only, Effect::Grants));

        let before = self.before.tables();
        let after = self.after.tables();
        if before.iter().any(|table| !after.contains(table)) || after.iter().any(|table| !before.contains(table)) {
            found.push(AffectedRule::Table);
        }
        found
    }

    /// Returns the affected patterns of the token `name`.
    pub fn in_token(&self, name: &str, rights: &Rights) -> Vec<AffectedRule> {
        let mut found = self.in_list(&format!("--allow of the token {name}"), &rights.allow, Effect::Grants);
        found.extend(self.in_list(&format!("--deny of the token {name}"), &rights.deny, Effect::Restricts));
        found
    }

    fn in_list(&self, list: &str, globs: &[Glob], effect: Effect) -> Vec<AffectedRule> {
        let mut found = Vec::new();
        for glob in globs {
            if self.is_affected(glob, effect) {
                found.push(AffectedRule::Pattern { list: list.into(), pattern: glob.as_str().into() });
            }
        }
        found
    }

    fn is_affected(&self, glob: &Glob, effect: Effect) -> bool {
        let differs = |glob: &Glob, action: &str| {
            self.before.action(action).fits(glob, effect) != self.after.action(action).fits(glob, effect)
        };
        // The pattern may name an action that only later firmware or another profile will give the device.
        let differs_for_device = differs(&glob.device_part().unwrap_or_else(|| glob.clone()), common::DESCRIBE);
        differs_for_device || self.actions.iter().any(|action| differs(glob, action))
    }
}

impl AffectedRule {
    /// Puts the rules into words, with semicolons between them.
    pub fn list(rules: &[Self]) -> String {
        let texts: Vec<_> = rules.iter().map(Self::to_string).collect();
        texts.join("; ")
    }
}

impl fmt::Display for AffectedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern { list, pattern } => write!(f, "{pattern:?} in {list}"),
            Self::Table => f.write_str("a table of the config file that goes by the name"),
            Self::Unknown(why) => write!(f, "perhaps any rule, since {why}"),
        }
    }
}
