//! The few settings that `pause` needs, from a file that cannot be loaded. A running gateway outlives a mistake in
//! its file, and has to be stoppable meanwhile.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    FullConfig, is_variable_set,
    location::{Location, locate},
};

const STATE_DIR: &str = "state_dir";
const NEEDED_KEYS: [&str; 7] =
    [STATE_DIR, "http_host", "http_port", "gateway_token", "gateway_ca", "audit", "audit_max_mb"];

pub struct Salvaged {
    pub config: FullConfig,
    /// This says why the state folder may be another than the one in `config`.
    pub doubt: Option<String>,
}

impl FullConfig {
    /// Takes each needed setting whose own line or variable is sound, and the deerrors for the rest.
    pub fn salvage(file: Option<&Path>) -> Salvaged {
        let mut salvaged = match locate(file) {
            Ok(Some(location)) => from_file(&location),
            Ok(None) => Salvaged { config: Self::default(), doubt: None },
            Err(error) => Salvaged { config: Self::default(), doubt: Some(error.to_string()) },
        };
        let errors = salvaged.config.apply_variables();
        if is_variable_set(STATE_DIR) {
            let error = errors.iter().find(|error| error.place == super::variable_name(STATE_DIR));
            salvaged.doubt = error.map(ToString::to_string);
        }
        salvaged
    }
}

/// Returns the state folder that `pause` would use with this file.
pub(super) fn state_dir(file: &Path) -> io::Result<PathBuf> {
    FullConfig::salvage(Some(file)).config.fixed.state()
}

/// Tries the lines of each needed setting in turn, and keeps those that can be read.
fn from_file(location: &Location) -> Salvaged {
    let file = &location.file;
    let mut salvaged = Salvaged { config: FullConfig::default(), doubt: None };
    let bytes = match std::fs::read(file) {
        Ok(bytes) => bytes,
        Err(error) if location.may_lack(&error) => return salvaged,
        Err(error) => return Salvaged { doubt: Some(format!("{}: {error}", file.display())), ..salvaged },
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut sound_lines = String::new();
    for key in NEEDED_KEYS {
        let lines: Vec<_> = text.lines().filter(|line| key_of(line) == key).collect();
        let trial = format!("{sound_lines}{}\n", lines.join("\n"));
        match FullConfig::parse(file, &trial) {
            Ok(config) if !trial.contains(char::REPLACEMENT_CHARACTER) => {
                salvaged.config = config;
                sound_lines = trial;
            }
            _ if key == STATE_DIR => {
                salvaged.doubt = Some(format!("{}: its line for {STATE_DIR} cannot be read", file.display()));
            }
            _ => {}
        }
    }
    salvaged
}

/// Returns the word that a line begins with, which is empty for a comment or the head of a table.
fn key_of(line: &str) -> &str {
    let line = line.trim_start().trim_start_matches(['"', '\'']);
    line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default()
}
