//! Reading the settings. A flag beats a variable, which beats the TOML file.
//!
//! The gateway declares its own settings, and the program declares the rest here. They all share one file.

#[cfg(feature = "ble")]
pub mod ble;
mod error;
pub mod http;
pub mod location;
#[cfg(feature = "ble")]
pub mod proxies;
mod rules;
mod salvage;
mod secret;
mod summary;
mod table;
mod variables;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_gateway::{
    config::{Config, ConfigSource, Field, Key, LiveConfig, devices::Devices},
    settings,
};
pub use error::{ConfigError, without_secrets};
use http::{EndpointPath, HostName, NotifyUrl, PublicUrl};
use location::locate;
pub use location::{FILE_NAME, user_dir};
pub use rules::check_pattern;
pub use salvage::Salvaged;
pub use secret::Secret;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, MapAccess},
};
pub use summary::{SettingsSummary, digest};
use table::{Table, TableReader};
use tracing::level_filters::LevelFilter;
use variables::apply_variable;
pub use variables::{command_prefix, given_variables, is_variable_set, variable_name};

use crate::ble_ids::BleIds;

settings! {
    /// The settings of the MCP tools.
    pub struct ToolConfig {
        variable_prefix: "";
        reloads: false;
        settings {
            max_tools: u32 = 48,
            /// This pins the Bluetooth adapter for one client.
            workbench_tools: bool = false,
            describe_optional: bool = true,
            loop_guard: bool = true,
            loop_guard_max: u32 = 3,
        }
    }
}

settings! {
    /// The settings of the shared gateway, of its clients and of the log.
    pub struct FrontConfig {
        variable_prefix: "";
        reloads: false;
        settings {
            http_host: String = "127.0.0.1".into(),
            http_port: u16 = 9530,
            http_path: EndpointPath = EndpointPath::default(),
            http_token: Option<Secret> = None,
            /// This is true if nobody is let in without a token, even before the first has been made.
            http_require_token: bool = false,
            http_allow_hosts: Vec<HostName> = Vec::new(),
            http_tls_cert: Option<PathBuf> = None,
            http_tls_key: Option<PathBuf> = None,
            http_oauth: Option<PublicUrl> = None,
            /// A session, or an owner that holds nothing, is kept this long without a request or an open stream.
            http_idle: Duration = Duration::from_secs(600),
            /// `connect` and `--gateway` send this token.
            gateway_token: Option<Secret> = None,
            /// `connect` and `--gateway` trust the certificates in this file in place of the system's.
            gateway_ca: Option<PathBuf> = None,
            notify_url: Option<NotifyUrl> = None,
            log_level: LevelFilter = LevelFilter::INFO,
        }
    }
}

/// All that the file and the variables say.
#[derive(Clone, Debug)]
pub struct FullConfig {
    pub fixed: Config,
    pub live: LiveConfig,
    pub tools: ToolConfig,
    pub front: FrontConfig,
    #[cfg(feature = "ble")]
    pub ble: ble::BleConfig,
}

impl FullConfig {
    /// Returns the settings at the top of the file.
    pub fn keys() -> impl Iterator<Item = Key> {
        Self::default().keys_of_fields().into_iter()
    }

    /// Returns the setting at a path such as `audit` or `ble.radio`. The tables of single devices are no settings.
    pub fn key(path: &str) -> Option<Key> {
        #[cfg(feature = "ble")]
        if let Some(name) = path.strip_prefix("ble.") {
            return ble::BleConfig::default().keys_of_fields().into_iter().find(|key| key.name == name);
        }
        Self::keys().find(|key| key.name == path)
    }

    /// Reads `file`, or the one that `BMAHS_CONFIG` names, or the user's if there is one; and then the variables.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(location) = locate(file)? else { return Self::default().complete() };
        let text = match fs::read_to_string(&location.file) {
            Ok(text) => text,
            Err(error) if location.may_lack(&error) => String::new(),
            Err(error) => return Err(ConfigError::unreadable(&location.file, &error)),
        };
        Self::from_text(&location.file, &text)
    }

    /// Reads the `text` that `file` holds, and then the variables.
    pub fn from_text(file: &Path, text: &str) -> Result<Self, ConfigError> {
        Self::parse(file, text)?.complete()
    }

    fn parse(file: &Path, text: &str) -> Result<Self, ConfigError> {
        let mut config: Self = toml::from_str(text).map_err(|error| ConfigError::in_toml(file, text, &error))?;
        // Each process has a working folder of its own, and all must agree on where the state and the pause are.
        if let Some(folder) = file.parent() {
            for field in config.all_fields() {
                field.value.anchor_paths(folder);
            }
        }
        #[cfg(feature = "ble")]
        {
            config.ble.live.file = Some(file.to_owned());
        }
        let source = ConfigSource { file: file.to_owned(), text: text.to_owned(), read_state_dir: salvage::state_dir };
        config.fixed.source = Some(source);
        config.live.file_digest = digest(text);
        Ok(config)
    }

    /// Applies the variables, checks the rules and brings the numbers within their bounds.
    fn complete(mut self) -> Result<Self, ConfigError> {
        if let Some(error) = self.apply_variables().into_iter().next() {
            return Err(error);
        }
        #[cfg(feature = "ble")]
        self.ble.live.tell_gateway(&mut self.live);
        self.check_rules()?;
        self.fixed.clamp();
        self.tools.loop_guard_max = self.tools.loop_guard_max.max(2);
        Ok(self)
    }

    /// Applies each variable that is sound, and returns what is wrong with the others.
    fn apply_variables(&mut self) -> Vec<ConfigError> {
        let mut errors = Vec::new();
        for field in self.all_fields() {
            if let Err(error) = apply_variable(field.key.variable, field.value) {
                errors.push(error);
            }
        }
        errors
    }

    /// Lends the settings at the top of the file, and those of its tables.
    fn all_fields(&mut self) -> Vec<Field<'_>> {
        let parts = [
            self.fixed.fields(),
            self.tools.fields(),
            self.front.fields(),
            self.live.fields(),
            #[cfg(feature = "ble")]
            self.ble.fields(),
        ];
        parts.into_iter().flatten().collect()
    }
}

impl Default for FullConfig {
    fn default() -> Self {
        Self {
            fixed: Config::default(),
            live: LiveConfig { devices: Devices::new(&BleIds), ..LiveConfig::default() },
            tools: ToolConfig::default(),
            front: FrontConfig::default(),
            #[cfg(feature = "ble")]
            ble: ble::BleConfig::default(),
        }
    }
}

impl Table for FullConfig {
    const NESTED: &[&str] = &[
        "devices",
        #[cfg(feature = "ble")]
        "ble",
    ];

    fn fields(&mut self) -> Vec<Field<'_>> {
        let parts = [self.fixed.fields(), self.tools.fields(), self.front.fields(), self.live.fields()];
        parts.into_iter().flatten().collect()
    }

    fn read_nested<'de, A: MapAccess<'de>>(&mut self, name: &str, map: &mut A) -> Result<(), A::Error> {
        match name {
            "devices" => map.next_value_seed(&mut self.live.devices),
            #[cfg(feature = "ble")]
            "ble" => map.next_value_seed(TableReader(&mut self.ble)),
            _ => unreachable!("{name} is not in NESTED"),
        }
    }
}

impl<'de> Deserialize<'de> for FullConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut config = Self::default();
        TableReader(&mut config).deserialize(deserializer)?;
        Ok(config)
    }
}
