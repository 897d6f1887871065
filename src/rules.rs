//! From the settings and the tokens to a gateway's rules.

use std::{io, path::Path, sync::Arc};

use bmahs_gateway::{
    config::Config,
    failures,
    policy::Rights,
    rules::{Credentials, Role, RulesOptions, SystemClock},
    state::Store,
};
use bmahs_protocol::Failure;

use crate::{
    access::{CredentialKind, CredentialStore, GrantSource},
    config::{FrontConfig, variable_name},
};

/// The tokens of the state folder, as one gateway's settings let it check them.
struct StoredCredentials {
    store: CredentialStore,
    role: Role,
}

/// `tokens_dir` is the folder of the named tokens.
pub fn options(config: &Config, front: &FrontConfig, tokens_dir: &Path, role: Role) -> io::Result<RulesOptions> {
    // A gateway that has Bluetooth alone would take the turn of a rule for the LAN, and fail it.
    let is_partial = config.is_off_lan && config.real_state.is_none();
    let role = if is_partial { Role::Command } else { role };
    let grants = match &front.http_oauth {
        Some(url) => Some(GrantSource { file: Store::new(&config.state()?), audience: url.resource(&front.http_path) }),
        None => None,
    };
    let store = CredentialStore::new(front.http_token.as_ref(), Store::new(tokens_dir), grants);
    let file = config.source.as_ref().map(|source| &source.file);
    let lists = ["tool_allow", "tool_deny"].map(|setting| std::env::var(variable_name(setting)).unwrap_or_default());
    Ok(RulesOptions {
        role,
        clock: Arc::new(SystemClock::default()),
        credentials: Arc::new(StoredCredentials { store, role }),
        settings_origin: format!("{file:?} {lists:?}"),
        blocks_on_files: false,
    })
}

impl Credentials for StoredCredentials {
    fn rights(&self, credential_id: &str) -> Result<Rights, Failure> {
        let credentials = self.store.current().map_err(failures::unreachable)?;
        let Some((kind, id)) = CredentialKind::parse_stored_id(credential_id) else { return Err(failures::revoked()) };
        match credentials.by_id(&id) {
            Some(credential) => Ok(credential.rights.clone()),
            None if kind == CredentialKind::Named || self.role == Role::Lasting => Err(failures::revoked()),
            // The shared token and the public URL may have been given only to the shared gateway.
            None => Err(failures::unreachable("only the shared gateway can check the token of the rule's maker")),
        }
    }
}
