//! The settings in force, and the folder of state.

use std::{collections::BTreeMap, io, path::PathBuf};

use super::{Cause, Finding, Topic};
use crate::{
    access::{Store, Tokens},
    config::{Config, FullConfig, Key, given_variables, variable_name},
    pause::Pause,
    state, text,
};

/// Each setting that the operator has given, as it was written, and where.
pub fn in_force(config: &Config) -> Vec<Finding> {
    let (mut findings, mut variables) = (Vec::new(), BTreeMap::from_iter(given_variables()));
    let mut file = toml::Table::new();
    match &config.source {
        Some(source) if source.file.exists() => {
            findings.push(Topic::Settings.ok(format_args!("The file is {}", source.file.display())));
            file = toml::from_str(&source.text).unwrap_or_default();
        }
        Some(source) => {
            findings.push(Topic::Settings.ok(format_args!("There is no {}", source.file.display())));
            let misnamed = source.file.with_added_extension("txt");
            if misnamed.exists() {
                let message = format_args!("{} is not read", misnamed.display());
                findings.push(Topic::Settings.problem(Cause::FileNotRead, message));
            }
        }
        None => {}
    }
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
    findings.extend(tables(&file));
    findings.extend(variables.into_keys().filter(|name| name != "BMAHS_CONFIG").map(|name| other_variable(&name)));
    findings
}

/// Whether the gateway can write its folder, and read the tokens there.
pub fn state(config: &Config) -> Finding {
    let usable = config.state().and_then(|dir| {
        let written = state::create_dir(&dir).and_then(|()| tempfile::tempfile_in(&dir));
        written.map_err(|error| io::Error::other(format!("{} cannot be written: {error}", dir.display())))?;
        Store::<Tokens>::new(&dir).read().map(|_| dir)
    });
    match usable {
        Ok(dir) if Pause::new(config).is_on() => {
            Topic::State.note(Cause::Paused, format_args!("It is kept in {}, and agents are paused", dir.display()))
        }
        Ok(dir) => Topic::State.ok(format_args!("It is kept in {}", dir.display())),
        Err(error) => Topic::State.problem(Cause::StateUnusable, error),
    }
}

/// Names each store of Bluetooth readings that was found damaged, and was moved out of the way.
pub fn set_aside(config: &Config) -> Vec<Finding> {
    let Ok(files) = config.state().and_then(std::fs::read_dir) else { return Vec::new() };
    let mut damaged = Vec::new();
    for file in files.flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        let is_journal = ["-wal", "-shm", "-journal"].iter().any(|end| name.ends_with(end));
        if name.starts_with("ble.sqlite.damaged") && !is_journal {
            damaged.push(file.path());
        }
    }
    damaged.sort();
    let finding = |file: &PathBuf| {
        let message = format_args!("ble.sqlite was damaged, and was set aside as {}", file.display());
        Topic::State.problem(Cause::StoreSetAside, message)
    };
    damaged.iter().map(finding).collect()
}

/// The tables of single devices are only counted, since they hold keys and PINs.
fn tables(file: &toml::Table) -> impl Iterator<Item = Finding> {
    let ble = file.get("ble").and_then(toml::Value::as_table).into_iter().flatten();
    let devices = file.get("devices").map(|tables| ("devices".to_owned(), tables));
    ble.map(|(key, value)| (format!("ble.{key}"), value)).chain(devices).map(|(key, value)| {
        Topic::Settings.ok(match value.as_table() {
            Some(tables) => format!("{key}: {} described (from the file)", tables.len()),
            None => format!("{key} = {value} (from the file)"),
        })
    })
}

/// Its value is not shown: it may be a secret under a misspelt name.
fn other_variable(name: &str) -> Finding {
    if cfg!(feature = "ble") && (name == "BMAHS_BLE" || name.starts_with("BMAHS_BLE_")) {
        return Topic::Settings.ok(format_args!("{name} is set"));
    }
    let keys = FullConfig::keys().map(|key| ([key.name], key.name));
    let nearest = text::nearest(name.trim_start_matches("BMAHS_"), keys, 1).concat().to_ascii_uppercase();
    Topic::Settings.note(Cause::UnknownVariable, format_args!("{name} is no setting. The nearest is BMAHS_{nearest}"))
}
