//! The service's own folder: its copy of the program, and the record of how it was installed.
//!
//! The service runs a copy, because the program may lie in a cache or in a folder of one version, and those vanish.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use bmahs_gateway::{config::expand_home, state};
use serde::{Deserialize, Serialize};

use super::manager::{Job, Result, path_text, remove_if_present};
use crate::{
    config::{
        digest, given_variables,
        location::{self, CONFIG_HOME_VARIABLE, STATE_HOME_VARIABLE},
    },
    front::cli::{CommandEnv, program_copy},
};

/// This is the folder's name, in the user's folder of local data.
pub const FOLDER_NAME: &str = "bmahs-mcp-service";
const RECORD_NAME: &str = "service.json";
const RECORD_VERSION: u32 = 1;
const CONFIG_VARIABLE: &str = "BMAHS_CONFIG";
/// These hold a path, which may start from the shell's working folder.
const PATH_VARIABLES: [&str; 4] = ["BMAHS_STATE_DIR", "BMAHS_CAPTURE_DIR", "BMAHS_HTTP_TLS_CERT", "BMAHS_HTTP_TLS_KEY"];
const PATH_LIST_VARIABLE: &str = "BMAHS_BLE_PROFILES";

pub struct Installation {
    pub folder: PathBuf,
}

/// What the next `service install` has to know of the last.
#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub is_on_lan: bool,
    pub port: Option<u16>,
    /// Without these variables the service would have other settings or another state. Each has a digest of its value.
    variables: BTreeMap<String, String>,
}

impl Installation {
    pub fn of_this_user() -> Result<Self> {
        let data = dirs::data_local_dir().ok_or("there is no home folder to keep the service in")?;
        Ok(Self { folder: data.join(FOLDER_NAME) })
    }

    pub fn program(&self) -> PathBuf {
        program_copy::path_in(&self.folder)
    }

    /// Returns `None` if the service is not installed.
    pub fn record(&self) -> Result<Option<Record>> {
        let path = self.folder.join(RECORD_NAME);
        let unreadable = |why: String| format!("{}: {why}. `bmahs-mcp service uninstall` removes it", path.display());
        let record: Record = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| unreadable(error.to_string()))?,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(unreadable(error.to_string()).into()),
        };
        if record.version != RECORD_VERSION {
            let why = format!("it has version {}, and this program reads only {RECORD_VERSION}", record.version);
            return Err(unreadable(why).into());
        }
        Ok(Some(record))
    }

    pub fn exists(&self) -> bool {
        self.folder.join(RECORD_NAME).exists()
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        Ok(state::save(&self.folder.join(RECORD_NAME), &serde_json::to_vec_pretty(record)?)?)
    }

    pub fn remove(&self) -> Result<()> {
        remove_if_present(&self.program())?;
        remove_if_present(&self.folder.join(RECORD_NAME))?;
        // A folder that holds a log, or anything of the user's, stays.
        let _ = fs::remove_dir(&self.folder);
        Ok(())
    }
}

impl Record {
    pub fn new(is_on_lan: bool, port: Option<u16>, variables: &BTreeMap<String, String>) -> Self {
        let is_needed = |name: &str| match name {
            CONFIG_HOME_VARIABLE => location::moved_config_home().is_some(),
            STATE_HOME_VARIABLE => location::moved_state_home().is_some(),
            _ => true,
        };
        let needed = variables.iter().filter(|(name, _)| is_needed(name));
        let variables = needed.map(|(name, value)| (name.clone(), digest(value))).collect();
        Self { version: RECORD_VERSION, is_on_lan, port, variables }
    }

    pub fn variable_names(&self) -> Vec<&str> {
        self.variables.keys().map(String::as_str).collect()
    }

    /// Says of each variable that differs what the service would do with it, as in "lose BMAHS_TOOL_DENY".
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (name, old) in &earlier.variables {
            match self.variables.get(name) {
                None => changes.push(format!("lose {name}")),
                Some(new) if new != old => changes.push(format!("change {name}")),
                Some(_) => {}
            }
        }
        for name in self.variables.keys().filter(|name| !earlier.variables.contains_key(*name)) {
            changes.push(format!("gain {name}"));
        }
        changes
    }

    pub fn job(&self, program: &Path, variables: BTreeMap<String, String>) -> Result<Job> {
        let mut args = vec!["service".to_owned(), "run".to_owned()];
        if self.is_on_lan {
            args.push("--lan".into());
        }
        if let Some(port) = self.port {
            args.extend(["--port".into(), port.to_string()]);
        }
        Ok(Job { program: path_text(program)?, args, variables })
    }
}

/// Returns the variables that give another process this command's settings and state, whatever its working folder.
pub fn variables_of(env: &CommandEnv) -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for (name, value) in given_variables() {
        // Those of `BMAHS_GATEWAY_` are for the clients of another gateway.
        if name.starts_with("BMAHS_GATEWAY_") || name == CONFIG_VARIABLE {
            continue;
        }
        let mut value = value.trim().to_owned();
        if name.contains(char::is_control) || value.contains(char::is_control) {
            return Err(format!("{name:?} has a line break or another control character").into());
        }
        if PATH_VARIABLES.contains(&name.as_str()) {
            value = whole_path(&value)?;
        } else if name == PATH_LIST_VARIABLE {
            let paths = value.split([',', ';']).map(str::trim).filter(|path| !path.is_empty());
            value = paths.map(whole_path).collect::<Result<Vec<_>>>()?.join(",");
        }
        variables.insert(name, value);
    }
    if let Some(file) = location::unusual_file(&env.config) {
        variables.insert(CONFIG_VARIABLE.into(), path_text(file)?);
    }
    // systemd does not have the variables of a shell, and it may have others.
    if let (Some(config), Some(state)) = (dirs::config_dir(), dirs::state_dir()) {
        variables.insert(CONFIG_HOME_VARIABLE.into(), path_text(config)?);
        variables.insert(STATE_HOME_VARIABLE.into(), path_text(state)?);
    }
    Ok(variables)
}

fn whole_path(text: &str) -> Result<String> {
    path_text(std::path::absolute(expand_home(Path::new(text)))?)
}
