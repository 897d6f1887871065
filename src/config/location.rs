//! Where the config file and the state are, and what another process needs in order to find the same.

use std::{
    io,
    path::{Path, PathBuf},
};

use bmahs_gateway::config::{Config, expand_home};

use super::{ConfigError, variables::apply_variable};

/// This is the name of the file in [`user_dir`].
pub const FILE_NAME: &str = "config.toml";
pub const CONFIG_HOME_VARIABLE: &str = "XDG_CONFIG_HOME";
pub const STATE_HOME_VARIABLE: &str = "XDG_STATE_HOME";

/// Returns the user's folder of configuration.
pub fn user_dir() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("bmahs-mcp"))
}

/// Where the config file is to be read from.
pub(super) struct Location {
    pub file: PathBuf,
    /// This is true if a flag or a variable named the file.
    is_named: bool,
}

impl Location {
    /// Returns true if the error only says that the user has no file in the usual place.
    pub fn may_lack(&self, error: &io::Error) -> bool {
        !self.is_named && error.kind() == io::ErrorKind::NotFound
    }
}

/// Finds the file that `flag` or `BMAHS_CONFIG` names, or else the usual one. A user with no home folder has none.
pub(super) fn locate(flag: Option<&Path>) -> Result<Option<Location>, ConfigError> {
    let mut named = flag.map(expand_home);
    if named.is_none() {
        apply_variable("config", &mut named)?;
    }
    match named {
        Some(file) => {
            let file = std::path::absolute(&file).map_err(|error| ConfigError::unreadable(&file, &error))?;
            Ok(Some(Location { file, is_named: true }))
        }
        None => Ok(user_dir().map(|folder| Location { file: folder.join(FILE_NAME), is_named: false })),
    }
}

/// Returns the file that `config` was read from, unless that is the one in [`user_dir`].
pub fn unusual_file(config: &Config) -> Option<&Path> {
    let file = &config.source.as_ref()?.file;
    let is_usual = user_dir().is_some_and(|folder| folder.join(FILE_NAME) == *file);
    if is_usual { None } else { Some(file) }
}

/// Returns the folder that [`CONFIG_HOME_VARIABLE`] names, if a process without that variable would use another.
pub fn moved_config_home() -> Option<PathBuf> {
    if_moved(dirs::config_dir(), ".config")
}

/// Returns the folder that [`STATE_HOME_VARIABLE`] names, if a process without that variable would use another.
pub fn moved_state_home() -> Option<PathBuf> {
    if_moved(dirs::state_dir(), ".local/state")
}

fn if_moved(folder: Option<PathBuf>, in_home: &str) -> Option<PathBuf> {
    let usual = dirs::home_dir().map(|home| home.join(in_home));
    if cfg!(any(windows, target_os = "macos")) || folder == usual { None } else { folder }
}
