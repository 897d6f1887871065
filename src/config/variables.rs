//! The environment variables that start with `BMAHS_`.
//!
//! An empty one counts as unset, since the configurations of MCP clients often hold those.

use std::env;

use bmahs_gateway::config::{AnySetting, Config};

use super::{ConfigError, without_secrets};
use crate::shell;

const PREFIX: &str = "BMAHS_";

/// Returns the name of the variable for `key`, such as `BMAHS_AUDIT`.
pub fn variable_name(key: &str) -> String {
    format!("{PREFIX}{}", key.to_ascii_uppercase())
}

pub fn is_variable_set(key: &str) -> bool {
    env::var_os(variable_name(key)).is_some_and(|value| !value.to_string_lossy().trim().is_empty())
}

/// Returns the names and values of all `BMAHS_` variables that are set, be they settings or not.
pub fn given_variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
        .filter(|(name, value)| name.starts_with(PREFIX) && !value.trim().is_empty())
}

/// Returns what a shell's command needs before it in order to reach this state folder, if that is not the usual one.
pub fn command_prefix(config: &Config) -> String {
    let Some(folder) = &config.state_dir else { return String::new() };
    shell::assignment("BMAHS_STATE_DIR", &folder.to_string_lossy())
}

/// Gives `setting` the value of the variable for `key`, if that is set. Its paths start from the working folder.
pub(super) fn apply_variable(key: &str, setting: &mut dyn AnySetting) -> Result<(), ConfigError> {
    let name = variable_name(key);
    let outcome = match env::var(&name) {
        Ok(text) if !text.trim().is_empty() => setting.set_from_text(text.trim()),
        Ok(_) | Err(env::VarError::NotPresent) => return Ok(()),
        Err(env::VarError::NotUnicode(_)) => Err("it is not UTF-8".to_owned()),
    };
    outcome.map_err(|problem| ConfigError { place: name, problem: without_secrets(&problem) })?;
    if let Ok(folder) = env::current_dir() {
        setting.anchor_paths(&folder);
    }
    Ok(())
}
