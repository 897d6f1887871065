//! Telling whether two processes would run the same gateway.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::Debug,
    path::{Path, PathBuf},
};

use bmahs_gateway::config::{Config, Field, LiveConfig};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{ToolConfig, user_dir, variable_name};

const FILE_TEXT: &str = "the text of the config file";
/// Each owner brings its own agent id. The state folder is compared once its links have been resolved.
const SKIPPED: [&str; 2] = ["agent_id", "state_dir"];

/// Holds a digest of everything that decides what a gateway does, each under the name that a user knows it by.
///
/// A setting that is fixed at the start is summed up by its value. One that reloads is summed up by where it comes
/// from, which is its variable or the file, so that two processes which agree now also agree after the file changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SettingsSummary(BTreeMap<String, String>);

impl SettingsSummary {
    pub fn new(config: &Config, live: &LiveConfig) -> Self {
        let mut summary = Self::default();
        summary.add("the config file", &config.source.as_ref().map(|source| &source.file));
        summary.add("the config folder", &user_dir());
        summary.add("the state folder", &config.state().ok().as_deref().map(resolve_links));
        // In the file it is part of the text.
        let notify_url = variable_name("notify_url");
        summary.add(&notify_url, &std::env::var(&notify_url).unwrap_or_default().trim());
        summary.follow_reload(live);
        summary.add_fields(config.clone().fields());
        summary.add_fields(LiveConfig::default().fields());
        summary
    }

    #[cfg(feature = "ble")]
    pub fn with_ble(mut self, ble: &super::ble::BleConfig) -> Self {
        self.add_fields(super::table::Table::fields(&mut ble.clone()));
        // A relative path in this variable depends on the working folder.
        if super::is_variable_set("ble_profiles") {
            self.add("the folders of profiles", &ble.live.profiles);
        }
        self
    }

    /// Takes in the text of the file from which `live` was read.
    pub fn follow_reload(&mut self, live: &LiveConfig) {
        self.0.insert(FILE_TEXT.to_owned(), live.file_digest.clone());
    }

    /// Returns the name of each thing in which the two differ.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let names: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        names.into_iter().filter(|name| self.0.get(*name) != other.0.get(*name)).cloned().collect()
    }

    fn add_fields(&mut self, fields: Vec<Field<'_>>) {
        for field in fields {
            let name = variable_name(field.key.variable);
            if field.key.reloads {
                self.add(&name, &env::var(&name).unwrap_or_default().trim());
            } else if !SKIPPED.contains(&field.key.variable) {
                self.add(&name, &field.value);
            }
        }
    }

    fn add(&mut self, name: &str, value: &dyn Debug) {
        self.0.insert(name.to_owned(), digest(&format!("{value:?}")));
    }
}

impl ToolConfig {
    /// Returns each setting's name and value, in the form that [`from_texts`](Self::from_texts) reads.
    pub fn to_texts(&self) -> Vec<(String, String)> {
        let mut copy = self.clone();
        copy.fields().iter().map(|field| (field.key.name.to_owned(), format!("{:?}", field.value))).collect()
    }

    pub fn from_texts(texts: &[(String, String)]) -> Self {
        let mut config = Self::default();
        for field in config.fields() {
            if let Some((_, text)) = texts.iter().find(|(name, _)| name == field.key.name)
                && let Err(problem) = field.value.set_from_text(text)
            {
                tracing::warn!("a client's {} is ignored: {problem}", field.key.name);
            }
        }
        config
    }
}

pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

/// Resolves the links in a path as far as it exists. A gateway may start before its state folder has been made.
fn resolve_links(path: &Path) -> PathBuf {
    if let Ok(resolved) = path.canonicalize() {
        return resolved;
    }
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve_links(parent).join(name),
        _ => path.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_of_the_tools_can_be_read_from_its_text() {
        let changed = ToolConfig { max_tools: 7, loop_guard: false, ..ToolConfig::default() };
        let texts = changed.to_texts();
        assert_eq!(ToolConfig::from_texts(&texts).to_texts(), texts);
        for (field, (name, text)) in ToolConfig::default().fields().into_iter().zip(&texts) {
            assert_eq!(field.value.set_from_text(text), Ok(()), "{name}");
        }
    }
}
