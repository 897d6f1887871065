//! Reports the settings in force, and checks the state folder.

use std::{collections::BTreeMap, io, path::PathBuf};

use bmahs_gateway::{
    config::{Config, Key},
    pause::Pause,
    state, text,
};

use super::{Cause, Finding, Topic};
use crate::{
    access::{Store, Tokens},
    config::{FullConfig, given_variables, variable_name},
};

/// Lists each setting that the operator has given, as it was written, and says where it was given.
pub fn in_force(config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut file = toml::Table::new();
    if let Some(source) = &config.source {
        if source.file.exists() {
            findings.push(Topic::Settings.ok(format_args!("The file is {}", source.file.display())));
            file = toml::from_str(&source.text).unwrap_or_default();
        } else {
            findings.push(Topic::Settings.ok(format_args!("There is no {}", source.file.display())));
            let misnamed = source.file.with_added_extension("txt");
            if misnamed.exists() {
                let message = format_args!("{} is not read", misnamed.display());
                findings.push(Topic::Settings.problem(Cause::FileNotRead, message));
            }
        }
    }
    let mut variables = BTreeMap::from_iter(given_variables());
    for Key { name, is_secret, .. } in FullConfig::keys() {
        let variable = variable_name(name);
        let (value, place) = match (variables.remove(&variable), file.get(name)) {
            (Some(value), Some(_)) => (value, variable + ", which beats the file"),
            (Some(value), None) => (value, variable),
            (None, Some(value)) => (value.to_string(), "the file".into()),
            (None, None) => continue,
        };
        let value = if is_secret { "[hidden]" } else { &text::cut(&value, 400) };
        findings.push(Topic::Settings.ok(format_args!("{name} = {value} (from {place})")));
    }
    if let Some(toml::Value::Table(ble)) = file.get("ble") {
        for (key, value) in ble {
            findings.push(table_entry(&format!("ble.{key}"), value));
        }
    }
    if let Some(devices) = file.get("devices") {
        findings.push(table_entry("devices", devices));
    }
    for name in variables.keys().filter(|name| *name != "BMAHS_CONFIG") {
        findings.push(other_variable(name));
    }
    findings
}

/// Checks that the gateway can write its state folder, and read the tokens there.
pub fn check_state(config: &Config) -> Finding {
    match usable_state_dir(config) {
        Ok(dir) if Pause::new(config).is_on() => {
            Topic::State.note(Cause::Paused, format_args!("It is kept in {}, and agents are paused", dir.display()))
        }
        Ok(dir) => Topic::State.ok(format_args!("It is kept in {}", dir.display())),
        Err(error) => Topic::State.problem(Cause::StateUnusable, error),
    }
}

/// Names each SQLite file that was found damaged, and was moved out of the way.
pub fn damaged_stores(config: &Config) -> Vec<Finding> {
    let Ok(files) = config.state().and_then(std::fs::read_dir) else { return Vec::new() };
    let mut damaged = Vec::new();
    for file in files.flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        let is_journal = ["-wal", "-shm", "-journal"].iter().any(|end| name.ends_with(end));
        if ["ble.sqlite.damaged", "history.sqlite.damaged"].iter().any(|start| name.starts_with(start)) && !is_journal {
            damaged.push(file.path());
        }
    }
    damaged.sort();
    let finding = |file: &PathBuf| {
        let message = format_args!("A file was damaged, and was set aside as {}", file.display());
        Topic::State.problem(Cause::StoreSetAside, message)
    };
    damaged.iter().map(finding).collect()
}

fn usable_state_dir(config: &Config) -> io::Result<PathBuf> {
    let dir = config.state()?;
    let unwritable = |error| io::Error::other(format!("{} cannot be written: {error}", dir.display()));
    state::create_dir(&dir).map_err(unwritable)?;
    tempfile::tempfile_in(&dir).map_err(unwritable)?;
    Store::<Tokens>::new(&dir).read()?;
    Ok(dir)
}

/// Reports one entry of the file. Proxies and the tables of single devices are not shown, since they hold keys and PINs.
fn table_entry(key: &str, value: &toml::Value) -> Finding {
    if key == "ble.proxies" {
        return Topic::Settings.ok(format_args!("{key} is set (from the file)"));
    }
    match value.as_table() {
        Some(tables) => Topic::Settings.ok(format_args!("{key}: {} described (from the file)", tables.len())),
        None => Topic::Settings.ok(format_args!("{key} = {value} (from the file)")),
    }
}

/// Reports a variable that is no top-level setting. Its value is not shown: it may be a secret under a misspelt name.
fn other_variable(name: &str) -> Finding {
    if cfg!(feature = "ble") && (name == "BMAHS_BLE" || name.starts_with("BMAHS_BLE_")) {
        return Topic::Settings.ok(format_args!("{name} is set"));
    }
    let keys = FullConfig::keys().map(|key| ([key.name], key.name));
    let nearest = text::nearest(name.trim_start_matches("BMAHS_"), keys, 1).concat().to_ascii_uppercase();
    Topic::Settings.note(Cause::UnknownVariable, format_args!("{name} is no setting. The nearest is BMAHS_{nearest}"))
}
