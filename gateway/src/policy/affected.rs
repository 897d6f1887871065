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
        restricts: bool,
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
                found.push(AffectedRule::Pattern {
                    list: list.into(),
                    pattern: glob.as_str().into(),
                    restricts: effect == Effect::Restricts,
                });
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
    /// Returns false for a rule that only allows.
    pub fn may_restrict(&self) -> bool {
        !matches!(self, Self::Pattern { restricts: false, .. })
    }

    /// Puts the rules into words, with semicolons between them.
    pub fn list(rules: &[Self]) -> String {
        let texts: Vec<_> = rules.iter().map(Self::to_string).collect();
        texts.join("; ")
    }
}

impl fmt::Display for AffectedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern { list, pattern, .. } => write!(f, "{pattern:?} in {list}"),
            Self::Table => f.write_str("a table of the config file that goes by the name"),
            Self::Unknown(why) => write!(f, "perhaps any rule, since {why}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::watch;

    use super::*;
    use crate::{
        change::{DeviceChange, Edit},
        config::{
            Setting,
            stored::{Author, StoredDevices},
        },
        policy::Policy,
    };

    const ID: &str = "lock";
    const ACTIONS: [&str; 2] = ["on", "off"];
    const TEXTS: [&str; 5] = ["Hall", "hall door", "on", "Toy__off", "[x]"];
    const PATTERNS: [&str; 11] = [
        "Hall",
        "hall*",
        "* door",
        "on",
        "Toy__off",
        "[x]__on",
        "room:hall",
        "room:*__off",
        "room:[x]",
        "*__off",
        "h*n",
    ];

    fn random_patterns(random: &mut fastrand::Rng) -> Vec<Glob> {
        (0..random.usize(..3)).map(|_| Glob::from_text(random.choice(PATTERNS).unwrap()).unwrap()).collect()
    }

    fn random_edit(random: &mut fastrand::Rng) -> Edit<String> {
        match random.u8(..4) {
            0 => Edit::Keep,
            1 => Edit::Remove,
            _ => Edit::Set(random.choice(TEXTS).unwrap().to_owned()),
        }
    }

    fn changed(settings: &LiveConfig, change: &DeviceChange, author: Author) -> LiveConfig {
        let mut stored = StoredDevices::clone(settings.devices.all_stored());
        stored.put(ID, change.applied_to(stored.devices.get(ID), author));
        let mut changed = settings.clone();
        changed.devices.set_stored(Arc::new(stored));
        changed
    }

    /// Returns whether the device is seen, and for each action whether it is permitted and whether it runs unasked.
    fn rights_under(settings: &LiveConfig, token: &Rights) -> Vec<bool> {
        let policy = Policy::new(watch::channel(Arc::new(settings.clone())).1, OwnNames::default(), token.clone());
        let mut rights = vec![policy.sees(ID, ACTIONS)];
        for action in ACTIONS {
            rights.extend([policy.permits(ID, action), !policy.needs_approval(ID, action)]);
        }
        rights
    }

    #[test]
    fn promise_7_an_agents_label_widens_no_right_and_one_that_affects_no_rule_changes_none() {
        let actions = ACTIONS.map(String::from);
        let own_names = OwnNames::default();
        let mut unaffected = 0;
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let token = Rights { read_only: false, allow: random_patterns(random), deny: random_patterns(random) };
            let mut settings = LiveConfig { approve: random_patterns(random), ..LiveConfig::default() };
            for _ in 0..6 {
                let change =
                    DeviceChange { name: random_edit(random), room: random_edit(random), ..Default::default() };
                let by_agent = changed(&settings, &change, Author::Agent);
                let approved = changed(&settings, &change, Author::ApprovedAgent);
                let before = rights_under(&settings, &token);
                let after = rights_under(&by_agent, &token);
                assert!(before.iter().zip(&after).all(|(had, has)| *had || !has), "seed {seed}: {change:?}");

                let relabelling = Relabelling::new(&settings, &approved.devices, &own_names, ID, &actions);
                if relabelling.in_settings().is_empty() && relabelling.in_token("kids", &token).is_empty() {
                    assert_eq!(rights_under(&approved, &token), before, "seed {seed}: {change:?}");
                    unaffected += 1;
                }
                settings = if random.bool() { by_agent } else { approved };
            }
        }
        assert!((300..1500).contains(&unaffected), "{unaffected} of 1800 changes affected no rule");
    }
}
