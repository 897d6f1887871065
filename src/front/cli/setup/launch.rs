//! How a client is to start this program, so that it has the settings of the shell that ran `setup`.

use std::{error::Error, path::Path};

use bmahs_gateway::{config::expand_home, text};

use super::{
    McpClient,
    entry::{CA_VARIABLE, CONFIG_FLAG, CONNECT, Entry, TOKEN_VARIABLE},
};
use crate::{
    config::{
        Secret, is_variable_set,
        location::{self, CONFIG_HOME_VARIABLE, STATE_HOME_VARIABLE},
    },
    front::{
        cli::{CommandEnv, program_copy},
        remote::GatewayUrl,
    },
};

pub struct Launch {
    /// This is what all clients have in common. Its command is a whole path, since an app lacks the `PATH` of a shell.
    common: Entry,
    pub gateway: Option<GatewayUrl>,
    pub token: Option<Secret>,
    /// This is true if this user has a policy, and the gateway is on another machine.
    pub leaves_policy_behind: bool,
}

impl Launch {
    pub fn new(env: &CommandEnv, token: Option<Secret>) -> Result<Self, Box<dyn Error>> {
        let mut common = Entry::new(path_for_client(&program_copy::lasting_path()?)?);
        // A flag is passed on even if it names the usual file, since an entry that had one is not replaced without.
        let file = env.config_flag.as_deref().map(expand_home);
        if let Some(file) = file.as_deref().or(location::unusual_file(&env.config)) {
            common.args.extend([CONFIG_FLAG.into(), path_for_client(file)?]);
        }
        // Many clients start a server without the `XDG_` variables, and it would find neither the policy nor the pause.
        if let Some(folder) = location::moved_config_home() {
            common.variables.push((CONFIG_HOME_VARIABLE, path_for_client(&folder)?));
        }
        if env.demo {
            common.args.push("--demo".into());
        }
        if env.gateway.is_some() {
            if let Some(file) = &env.front.gateway_ca {
                common.variables.push((CA_VARIABLE, path_for_client(file)?));
            }
        } else if token.is_some() {
            return Err("--token goes with --gateway URL".into());
        } else if is_variable_set("state_dir") {
            // The client's gateway has to find this shell's state folder, and so its pause.
            common.variables.push(("BMAHS_STATE_DIR", path_for_client(&env.real_state_dir()?)?));
        } else if let Some(folder) = location::moved_state_home() {
            common.variables.push((STATE_HOME_VARIABLE, path_for_client(&folder)?));
        }
        let mut leaves_policy_behind = false;
        if env.gateway.as_ref().is_some_and(|url| !url.is_loopback()) {
            let mut live = env.live.clone();
            live.load_stored(&env.config)?;
            leaves_policy_behind = live.restricts_anything();
        }
        Ok(Self { common, gateway: env.gateway.clone(), token, leaves_policy_behind })
    }

    /// Returns the client's entry, which does not hold the token.
    pub fn entry(&self, client: McpClient) -> Entry {
        let mut entry = self.common.clone();
        if let Some(url) = &self.gateway {
            entry.args.extend([CONNECT.into(), url.to_string(), "--client".into(), client.to_string()]);
        }
        entry
    }

    /// Returns the client's entry, with any token among its variables.
    pub fn entry_with_token(&self, client: McpClient) -> Entry {
        let mut entry = self.entry(client);
        if let Some(token) = &self.token {
            entry.variables.push((TOKEN_VARIABLE, token.expose().into()));
        }
        entry
    }

    /// Returns true if the client gets what this variable says, or something in its place.
    pub fn passes_on(&self, variable: &str) -> bool {
        variable == "BMAHS_CONFIG"
            || (variable == TOKEN_VARIABLE && self.token.is_some())
            || self.common.variables.iter().any(|(name, _)| *name == variable)
    }
}

/// Returns a path as text that means the same to a client, whichever folder that runs in.
pub fn path_for_client(path: &Path) -> Result<String, Box<dyn Error>> {
    let unfit = |why| format!("the path {} {why}; use another", path.display());
    match std::path::absolute(path)?.into_os_string().into_string() {
        Ok(text) if text.contains("${") => Err(unfit("has `${`, which clients take for a variable").into()),
        Ok(text) if text::plain(&text) != text => Err(unfit("has a control character").into()),
        Ok(text) => Ok(text),
        Err(_) => Err(unfit("is not Unicode").into()),
    }
}
