//! Following the config file while the gateway runs, and logging each change in it that has no effect.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bmahs_gateway::{
    Gateway,
    config::{ConfigSource, Glob, LiveConfig},
    polling, text,
};
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::config::{self, ConfigError, FullConfig};

const POLL_INTERVAL: Duration = polling::BASE_INTERVAL.saturating_mul(2);
/// Any change must have stood this long before it is read. Some editors remove the file while they save.
const SETTLE_TIME: Duration = Duration::from_millis(150);
/// A file that has lost a setting must have stood this long. It may be the first half of a save that is still going on.
const SETTLE_TIME_AFTER_REMOVAL: Duration = Duration::from_secs(3);

/// Hands each part of the program its settings as the file changes.
pub struct Reloader {
    pub gateway: Arc<Gateway>,
    #[cfg(feature = "ble")]
    pub ble: tokio::sync::watch::Sender<config::ble::LiveBle>,
}

/// The file's text, or why it could not be read.
type FileContent = Result<String, String>;

/// Takes the changes of the file that are to come into force.
trait Follower {
    fn apply(&self, config: FullConfig);

    /// Adds the patterns that deny or ask for approval to those in force. They can do no harm, so they need not wait.
    fn add_restrictions(&self, from: &LiveConfig);
}

/// Follows the file for a process that goes through another's gateway. If that process needs a gateway of its own, it
/// then has the settings that it would have had alone.
pub struct KeptSettings {
    file: PathBuf,
    in_force: Mutex<String>,
    /// This has the restrictions of later texts, which have not come into force as a whole.
    restrictions: Mutex<LiveConfig>,
}

impl Reloader {
    /// Follows the file that the gateway's settings came from. It never finishes, unless there is no such file.
    pub async fn run(self) {
        if let Some(ConfigSource { file, text, .. }) = &self.gateway.config.source {
            follow(file, text.clone(), &self).await;
        }
    }
}

impl KeptSettings {
    pub fn new(source: &ConfigSource) -> Self {
        Self { file: source.file.clone(), in_force: Mutex::new(source.text.clone()), restrictions: Mutex::default() }
    }

    /// Follows the file. It never finishes.
    pub async fn run(&self) {
        let text = self.in_force.lock().clone();
        follow(&self.file, text, self).await;
    }

    /// Returns the settings that a running gateway must have. They are the file's, unless that is gone, empty or wrong.
    pub fn for_joining(&self) -> Result<FullConfig, ConfigError> {
        match self.read_if_sound() {
            Some((_, config)) => Ok(config),
            None => FullConfig::from_text(&self.file, &self.in_force.lock()),
        }
    }

    /// Returns the settings to start a gateway with. A file that has only just lost a key may be half saved, so it
    /// gives only its restrictions. That gateway takes up the rest once the file has settled.
    pub fn for_starting(&self) -> Result<FullConfig, ConfigError> {
        let in_force = self.in_force.lock().clone();
        let mut config = FullConfig::from_text(&self.file, &in_force)?;
        if let Some((text, newer)) = self.read_if_sound() {
            if !lacks_a_key(&parse_table(&in_force), &parse_table(&text)) {
                return Ok(newer);
            }
            self.add_restrictions(&newer.live);
        }
        add_restrictions(&mut config.live, &self.restrictions.lock());
        Ok(config)
    }

    fn read_if_sound(&self) -> Option<(String, FullConfig)> {
        let text = fs::read_to_string(&self.file).ok()?;
        if is_blank(&text) && !is_blank(&self.in_force.lock()) {
            return None;
        }
        let config = FullConfig::from_text(&self.file, &text).ok()?;
        Some((text, config))
    }
}

impl Follower for KeptSettings {
    fn apply(&self, config: FullConfig) {
        if let Some(source) = config.fixed.source {
            *self.in_force.lock() = source.text;
            *self.restrictions.lock() = LiveConfig::default();
        }
    }

    fn add_restrictions(&self, from: &LiveConfig) {
        add_restrictions(&mut self.restrictions.lock(), from);
    }
}

impl Follower for Reloader {
    fn apply(&self, mut config: FullConfig) {
        if self.gateway.config.is_off_lan {
            config.live.static_devices.clear();
        }
        self.gateway.apply_settings(config.live);
        #[cfg(feature = "ble")]
        self.ble.send_replace(config.ble.live);
    }

    fn add_restrictions(&self, from: &LiveConfig) {
        let mut settings = LiveConfig::clone(&self.gateway.settings().borrow());
        if add_restrictions(&mut settings, from) {
            self.gateway.apply_settings(settings);
        }
    }
}

/// Gives `follower` each change of the file, which held `text` at first. It never finishes.
async fn follow(file: &Path, text: String, follower: &impl Follower) {
    let mut in_force = text.clone();
    // This is the last text that was loaded, or that was refused for a mistake in it.
    let mut last_tried = text.clone();
    let mut last_read = Some(Ok(text));
    loop {
        let content = next_change(file, last_read.as_ref()).await;
        last_read = Some(content.clone());
        let text = match content {
            Ok(text) => text,
            // Most users have no file, and an empty one that goes changes nothing.
            Err(_) if last_tried.is_empty() && !file.exists() => continue,
            Err(error) => {
                log_not_reloaded(&error);
                continue;
            }
        };
        // A save in place begins by emptying the file, and may take any time to go on.
        if is_blank(&text) && !is_blank(&in_force) {
            let file = file.display();
            log_not_reloaded(&format!(
                "{file} is empty (to drop every setting, leave a comment in it, such as `# none`)"
            ));
            continue;
        }
        last_tried.clone_from(&text);
        let config = match FullConfig::from_text(file, &text) {
            Ok(config) => config,
            Err(error) => {
                log_not_reloaded(&error.to_string());
                continue;
            }
        };
        if lacks_a_key(&parse_table(&in_force), &parse_table(&text)) {
            follower.add_restrictions(&config.live);
            if !stays_the_same(file, &text).await {
                // Whatever the file holds next is a change, even if it is this text again.
                last_read = None;
                continue;
            }
        }
        follower.apply(config);
        log_reload(file, &in_force, &text);
        in_force = text;
    }
}

/// Adds to `settings` the patterns of `from` that deny or ask for approval, and returns true if it lacked any.
fn add_restrictions(settings: &mut LiveConfig, from: &LiveConfig) -> bool {
    let has_new_denial = add_missing(&mut settings.tool_deny, &from.tool_deny);
    let has_new_approval = add_missing(&mut settings.approve, &from.approve);
    has_new_denial || has_new_approval
}

/// Adds to `list` each of the `patterns` that it lacks, and returns true if there was any.
fn add_missing(list: &mut Vec<Glob>, patterns: &[Glob]) -> bool {
    let length_before = list.len();
    for pattern in patterns {
        if !list.contains(pattern) {
            list.push(pattern.clone());
        }
    }
    list.len() > length_before
}

/// Waits until the file differs from what was `last_read` and has settled, and returns what it holds then.
async fn next_change(file: &Path, last_read: Option<&FileContent>) -> FileContent {
    loop {
        polling::next_poll(POLL_INTERVAL).await;
        let content = read(file).await;
        if last_read != Some(&content) {
            sleep(SETTLE_TIME).await;
            if read(file).await == content {
                return content;
            }
        }
    }
}

/// Returns true if the file keeps this text for [`SETTLE_TIME_AFTER_REMOVAL`].
async fn stays_the_same(file: &Path, text: &str) -> bool {
    let end = Instant::now() + SETTLE_TIME_AFTER_REMOVAL;
    while Instant::now() < end {
        sleep(SETTLE_TIME).await;
        if read(file).await.as_deref() != Ok(text) {
            return false;
        }
    }
    true
}

async fn read(file: &Path) -> FileContent {
    let owned = file.to_owned();
    match spawn_blocking(move || fs::read_to_string(owned)).await {
        Ok(Ok(text)) => Ok(text),
        Ok(Err(error)) => Err(ConfigError::unreadable(file, &error).to_string()),
        Err(error) => Err(error.to_string()),
    }
}

fn log_not_reloaded(problem: &str) {
    tracing::error!("{}; it was not reloaded, and the earlier settings stay in force", text::plain(problem));
}

/// Logs that the file was reloaded, and each change from the text `before` to the text `after` that has no effect.
fn log_reload(file: &Path, before: &str, after: &str) {
    tracing::info!("reloaded the policy, static devices, and BLE keys and grants from {}", file.display());
    for path in changed_keys(before, after) {
        // The tables of single devices have no variables, and they all reload.
        let Some(key) = FullConfig::key(&path) else { continue };
        if config::is_variable_set(key.variable) {
            tracing::warn!("{path} has changed in the file, but {} beats it", config::variable_name(key.variable));
        } else if !key.reloads {
            tracing::warn!("{path} has changed in the file, and takes effect only after a restart");
        }
    }
}

fn is_blank(text: &str) -> bool {
    text.trim_start_matches('\u{feff}').trim().is_empty()
}

fn parse_table(text: &str) -> toml::Table {
    text.parse().unwrap_or_default()
}

/// Returns true if `after` lacks a key of `before`, at any depth. A file that is cut short within a list or a string
/// is no TOML, so this is how a half-written one that loads differs from the whole.
fn lacks_a_key(before: &toml::Table, after: &toml::Table) -> bool {
    before.iter().any(|(key, value)| match (value, after.get(key)) {
        (toml::Value::Table(before), Some(toml::Value::Table(after))) => lacks_a_key(before, after),
        (_, Some(_)) => false,
        (_, None) => true,
    })
}

/// Returns the keys whose values differ between two versions of the file. Those under `[ble]` start with `ble.`.
fn changed_keys(before: &str, after: &str) -> BTreeSet<String> {
    let before = flattened(before);
    let after = flattened(after);
    before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key)).cloned().collect()
}

/// Returns the top of the file, with each key of `[ble]` moved there as `ble.KEY`.
fn flattened(text: &str) -> toml::Table {
    let mut table = parse_table(text);
    if let Some(toml::Value::Table(ble)) = table.remove("ble") {
        for (key, value) in ble {
            table.insert(format!("ble.{key}"), value);
        }
    }
    table
}
