//! Following the config file while the gateway runs, and logging each change in it that has no effect.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc, time::Duration};

use bmahs_gateway::{
    Gateway,
    config::{ConfigSource, LiveConfig},
    text,
};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::config::{self, ConfigError, FullConfig};

const POLL: Duration = Duration::from_millis(500);
/// How long any change must have stood before it is read.
const STEADY: Duration = Duration::from_millis(150);
/// How long a file that lacks a setting must have stood. It may be the first half of a save that is still going on.
const STEADY_WITH_LESS: Duration = Duration::from_secs(3);
/// Hands each part of the program its settings as the file changes.
pub struct Reloader {
    pub gateway: Arc<Gateway>,
    #[cfg(feature = "ble")]
    pub ble: tokio::sync::watch::Sender<config::ble::LiveBle>,
}

impl Reloader {
    /// Follows the file that the gateway's settings came from. It never finishes, unless there is no such file.
    pub async fn run(self) {
        let Some(mut source) = self.gateway.config.source.clone() else { return };
        let mut last_read = Ok(source.text.clone());
        let mut in_force = source.text.clone();
        loop {
            sleep(POLL).await;
            let latest = read(&source.file).await;
            if latest == last_read {
                continue;
            }
            // Some editors remove the file while they save.
            sleep(STEADY).await;
            if read(&source.file).await != latest {
                continue;
            }
            last_read = latest.clone();
            let loaded = match latest {
                // A save in place begins by emptying the file, and may take any time to go on.
                Ok(text) if is_blank(&text) && !is_blank(&in_force) => Err(format!(
                    "{} is empty (to drop every setting, leave a comment in it, such as `# none`)",
                    source.file.display()
                )),
                Ok(text) => {
                    source.text = text;
                    FullConfig::from_text(&source.file, &source.text).map_err(|error| error.to_string())
                }
                // Most users have no file, and an empty one that goes changes nothing.
                Err(_) if source.text.is_empty() && !source.file.exists() => continue,
                Err(error) => Err(error),
            };
            match loaded {
                Ok(config) => {
                    if lacks_a_key(&table(&in_force), &table(&source.text)) {
                        self.add_restrictions(&config.live);
                        if !stays_the_same(&source).await {
                            // Whatever the file holds next is a change, even if it is this text again.
                            last_read = Err(String::new());
                            continue;
                        }
                    }
                    self.apply(config);
                    log_reload(&in_force, &source);
                    in_force.clone_from(&source.text);
                }
                Err(error) => {
                    tracing::error!(
                        "{}; it was not reloaded, and the earlier settings stay in force",
                        text::plain(&error)
                    );
                }
            }
        }
    }

    fn apply(&self, mut config: FullConfig) {
        if self.gateway.config.is_off_lan {
            config.live.static_devices.clear();
        }
        self.gateway.apply_settings(config.live);
        #[cfg(feature = "ble")]
        self.ble.send_replace(config.ble.live);
    }

    /// Adds the patterns that deny or ask for approval to those in force. They can do no harm, so they need not wait.
    fn add_restrictions(&self, from: &LiveConfig) {
        let mut settings = LiveConfig::clone(&self.gateway.settings().borrow());
        let mut is_changed = false;
        for (list, new) in [(&mut settings.tool_deny, &from.tool_deny), (&mut settings.approve, &from.approve)] {
            for glob in new {
                if !list.contains(glob) {
                    list.push(glob.clone());
                    is_changed = true;
                }
            }
        }
        if is_changed {
            self.gateway.apply_settings(settings);
        }
    }
}

/// Logs that the file was reloaded, and each change since the text `before` that has no effect.
fn log_reload(before: &str, source: &ConfigSource) {
    tracing::info!("reloaded the policy, static devices, and BLE keys and grants from {}", source.file.display());
    for path in changed_keys(before, &source.text) {
        // The tables of single devices have no variables, and they all reload.
        let Some(key) = FullConfig::key(&path) else { continue };
        if config::is_variable_set(key.variable) {
            tracing::warn!("{path} has changed in the file, but {} beats it", config::variable_name(key.variable));
        } else if !key.reloads {
            tracing::warn!("{path} has changed in the file, and takes effect only after a restart");
        }
    }
}

async fn read(file: &Path) -> Result<String, String> {
    let file = file.to_owned();
    match spawn_blocking(move || fs::read_to_string(&file).map_err(|error| ConfigError::unreadable(&file, &error)))
        .await
    {
        Ok(read) => read.map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    }
}

/// Returns true if the file keeps the text of `source` for [`STEADY_WITH_LESS`].
async fn stays_the_same(source: &ConfigSource) -> bool {
    let end = Instant::now() + STEADY_WITH_LESS;
    while Instant::now() < end {
        sleep(STEADY).await;
        if read(&source.file).await.as_ref() != Ok(&source.text) {
            return false;
        }
    }
    true
}

fn is_blank(text: &str) -> bool {
    text.trim_start_matches('\u{feff}').trim().is_empty()
}

fn table(text: &str) -> toml::Table {
    text.parse().unwrap_or_default()
}

/// Returns true if `after` lacks a key of `before`, at any depth. A file that is cut short within a list or a string
/// is no TOML, so this is how a half-written one that loads differs from the whole.
fn lacks_a_key(before: &toml::Table, after: &toml::Table) -> bool {
    before.iter().any(|(key, value)| match (value, after.get(key)) {
        (toml::Value::Table(before), Some(toml::Value::Table(after))) => lacks_a_key(before, after),
        (_, kept) => kept.is_none(),
    })
}

/// Returns the keys whose values differ between two versions of the file. Those under `[ble]` start with `ble.`.
fn changed_keys(before: &str, after: &str) -> BTreeSet<String> {
    let flatten = |text: &str| {
        let mut table = table(text);
        if let Some(toml::Value::Table(ble)) = table.remove("ble") {
            table.extend(ble.into_iter().map(|(key, value)| (format!("ble.{key}"), value)));
        }
        table
    };
    let before = flatten(before);
    let after = flatten(after);
    before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key)).cloned().collect()
}
