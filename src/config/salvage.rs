//! The few settings that `pause` needs, from a file that cannot be loaded. A running gateway outlives a mistake in
//! its file, and has to be stoppable meanwhile.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{FullConfig, Location, is_variable_set, locate};

const STATE_DIR: &str = "state_dir";
const NEEDED: [&str; 7] = [STATE_DIR, "http_host", "http_port", "gateway_token", "gateway_ca", "audit", "audit_max_mb"];

pub struct Salvaged {
    pub config: FullConfig,
    /// Why the state folder may be another than the one in `config`.
    pub doubt: Option<String>,
}

impl FullConfig {
    /// Takes each needed setting whose own line or variable is sound, and the defaults for the rest.
    pub fn salvage(file: Option<&Path>) -> Salvaged {
        let mut salvaged = match locate(file) {
            Ok(Some(location)) => from_file(&location),
            Ok(None) => Salvaged { config: Self::default(), doubt: None },
            Err(error) => Salvaged { config: Self::default(), doubt: Some(error.to_string()) },
        };
        let faults = salvaged.config.apply_variables();
        if is_variable_set(STATE_DIR) {
            let fault = faults.iter().find(|fault| fault.place == super::variable_name(STATE_DIR));
            salvaged.doubt = fault.map(ToString::to_string);
        }
        salvaged
    }
}

/// Returns the state folder that `pause` would use with this file.
pub(super) fn state_dir(file: &Path) -> io::Result<PathBuf> {
    FullConfig::salvage(Some(file)).config.fixed.state()
}

fn from_file(location: &Location) -> Salvaged {
    let file = &location.file;
    let mut salvaged = Salvaged { config: FullConfig::default(), doubt: None };
    let bytes = match std::fs::read(file) {
        Ok(bytes) => bytes,
        Err(error) if location.may_lack(&error) => return salvaged,
        Err(error) => return Salvaged { doubt: Some(format!("{}: {error}", file.display())), ..salvaged },
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut kept = String::new();
    for key in NEEDED {
        let lines: Vec<_> = text.lines().filter(|line| key_of(line) == key).collect();
        let trial = format!("{kept}{}\n", lines.join("\n"));
        match FullConfig::parse(file, &trial) {
            Ok(config) if !trial.contains(char::REPLACEMENT_CHARACTER) => {
                salvaged.config = config;
                kept = trial;
            }
            _ if key == STATE_DIR => {
                salvaged.doubt = Some(format!("{}: its line for {STATE_DIR} cannot be read", file.display()));
            }
            _ => {}
        }
    }
    salvaged
}

/// Returns the first word of a line that is no comment.
fn key_of(line: &str) -> &str {
    let line = line.trim_start().trim_start_matches(['"', '\'']);
    line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default()
}
