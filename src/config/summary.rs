//! Telling whether two processes would run the same gateway.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{FullConfig, LiveConfig, ToolConfig, user_dir, variable_name};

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
    pub fn of(config: &mut FullConfig) -> Self {
        let mut summary = Self::default();
        summary.add("the config file", &config.fixed.source.as_ref().map(|source| canonical(&source.file)));
        summary.add("the config folder", &user_dir());
        summary.add("the state folder", &config.fixed.state().ok().as_deref().map(canonical));
        summary.follow_reload(&config.live);
        // A relative path in this variable depends on the working folder.
        #[cfg(feature = "ble")]
        if super::is_variable_set("ble_profiles") {
            summary.add("the folders of profiles", &config.ble.live.profiles);
        }

        let mut fields = config.fixed.fields();
        fields.extend(config.live.fields());
        #[cfg(feature = "ble")]
        fields.extend(super::table::Table::fields(&mut config.ble));
        for field in fields {
            let name = variable_name(field.key.variable);
            if field.key.reloads {
                summary.add(&name, &std::env::var(&name).unwrap_or_default().trim());
            } else if !SKIPPED.contains(&field.key.variable) {
                summary.add(&name, &field.value);
            }
        }
        summary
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

    fn add(&mut self, name: &str, value: &dyn std::fmt::Debug) {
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

pub(super) fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

/// Resolves the links in a path, unless its file does not exist.
fn canonical(path: &std::path::Path) -> std::path::PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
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
