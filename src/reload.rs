//! Following the config file while the gateway runs, and logging whatever in it has no effect.

use std::{
    collections::{BTreeSet, HashSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::Hello;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::Gateway;
use crate::{
    config::{self, FullConfig, LiveConfig, Source},
    policy::{OwnNames, unmatched::Known},
    text,
};

const POLL: Duration = Duration::from_millis(500);
/// How long any change must have stood before it is read.
const STEADY: Duration = Duration::from_millis(150);
/// How long a file that lacks a setting must have stood. It may be the first half of a save that is still going on.
const STEADY_WITH_LESS: Duration = Duration::from_secs(3);
/// Most devices have been heard by then, and a command that runs once is over.
const FIRST_REVIEW: Duration = Duration::from_secs(8);
/// A new static device or key has had its effect by then.
const REVIEW_AFTER_RELOAD: Duration = Duration::from_secs(1);
/// A sleepy sensor may show only after hours that its key is wrong.
const TROUBLES_EVERY: Duration = Duration::from_secs(60);

impl Gateway {
    /// Returns the settings that reload, as they were last read.
    pub fn settings(&self) -> watch::Receiver<Arc<LiveConfig>> {
        self.settings.subscribe()
    }

    /// Puts new settings in force, as a change of the config file does.
    pub fn apply_settings(&self, settings: LiveConfig) {
        self.settings.send_replace(Arc::new(settings));
        self.directory.wake();
    }

    pub(super) async fn follow_config(self: Arc<Self>) {
        if let Some(source) = self.config.source.clone() {
            tokio::join!(self.reload_when_changed(source), self.review_settings());
        }
    }

    /// Returns the hello and the names of each device that has given a hello.
    pub(crate) fn described(&self) -> (Vec<Arc<Hello>>, OwnNames) {
        let registry = self.registry();
        let hellos = registry.described_after(0).filter_map(|entry| entry.hello.clone());
        (hellos.collect(), registry.own_names.clone())
    }

    async fn reload_when_changed(&self, mut source: Source) {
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
            // `pause` reads the file as it is now, even with a mistake in it.
            let file = source.file.clone();
            if let Ok(Ok(folder)) = spawn_blocking(move || FullConfig::salvage(Some(&file)).config.fixed.state()).await
            {
                self.pause.also_obey(&folder);
            }
            let loaded = match latest {
                // A save in place begins by emptying the file, and may take any time to go on.
                Ok(text) if is_blank(&text) && !is_blank(&in_force) => Err(format!(
                    "{} is empty (to drop every setting, leave a comment in it, such as `# none`)",
                    source.file.display()
                )),
                Ok(text) => {
                    source.text = text;
                    FullConfig::from_source(source.clone()).map_err(|error| error.to_string())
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
                    self.apply_settings(config.live);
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

    /// Adds the patterns that deny or ask for approval to those in force. They can do no harm, so they need not wait.
    fn add_restrictions(&self, from: &LiveConfig) {
        let mut settings = LiveConfig::clone(&self.settings.borrow());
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
            self.apply_settings(settings);
        }
    }

    /// Logs the rules that fit no device, after the start and after each reload, and each device's trouble once.
    async fn review_settings(&self) {
        let mut settings = self.settings();
        sleep(FIRST_REVIEW).await;
        loop {
            let config = settings.borrow_and_update().clone();
            // A demo and a bridge do not see the house that the rules are about.
            if !self.config.is_off_lan() {
                self.log_unmatched(config).await;
            }
            let mut logged = HashSet::new();
            loop {
                self.log_troubles(&mut logged);
                if timeout(TROUBLES_EVERY, settings.changed()).await.is_ok() {
                    break;
                }
            }
            sleep(REVIEW_AFTER_RELOAD).await;
        }
    }

    async fn log_unmatched(&self, config: Arc<LiveConfig>) {
        let (hellos, own_names) = self.described();
        // With thousands of devices this takes too long for the thread that serves calls.
        let review = spawn_blocking(move || Known::new(&config, &own_names, &hellos).in_settings());
        for unmatched in review.await.unwrap_or_default() {
            tracing::warn!("{}", text::plain(&unmatched.to_string()));
        }
    }

    fn log_troubles(&self, logged: &mut HashSet<String>) {
        let mut present = HashSet::new();
        for entry in self.registry().visible() {
            if let Some(trouble) = entry.trouble() {
                present.insert(format!("{}: {}", entry.id(), trouble.advice));
            }
        }
        for line in present.difference(logged) {
            tracing::warn!("{}", text::plain(line));
        }
        *logged = present;
    }
}

/// Logs that the file was reloaded, and each change since the text `before` that has no effect.
fn log_reload(before: &str, source: &Source) {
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
    match spawn_blocking(move || Source::read(&file)).await {
        Ok(read) => read.map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    }
}

/// Returns true if the file keeps the text of `source` for [`STEADY_WITH_LESS`].
async fn stays_the_same(source: &Source) -> bool {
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
