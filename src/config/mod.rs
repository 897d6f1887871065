//! Settings, built once: a flag beats a variable, which beats the TOML file.

#[cfg(feature = "ble")]
pub mod ble;
mod setting;

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Reach;
use bmahs_protocol::{Address, ttl};
use serde::Deserialize;
pub use setting::{Glob, Setting};
use tracing::level_filters::LevelFilter;

/// Declares each setting once. Its name is the TOML key, and in upper case after `BMAHS_` the variable.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $($(#[$doc])* #[serde(deserialize_with = "setting::from_toml")] pub $name: $type,)*
            #[cfg(feature = "ble")]
            pub ble: ble::Ble,
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)* #[cfg(feature = "ble")] ble: ble::Ble::default() }
            }
        }

        impl Config {
            fn apply_variables(&mut self) -> Result<(), ConfigError> {
                $(if let Some(value) = variable(stringify!($name))? {
                    self.$name = value;
                })*
                #[cfg(feature = "ble")]
                self.ble.apply_variables()?;
                Ok(())
            }
        }
    };
}

settings! {
    agent_id: String = default_agent_id(),
    discovery: bool = true,
    bonjour_browse: bool = true,
    mcast_if_v4: Vec<Ipv4Addr> = Vec::new(),
    static_devices: Vec<Address> = Vec::new(),
    query_interval: Duration = Duration::from_secs(300),
    expire_sec: Duration = Duration::from_secs(1800),
    id_conflict_policy: ConflictPolicy = ConflictPolicy::Warn,
    call_timeout: Duration = Duration::from_secs(30),
    auto_occupy: bool = true,
    auto_occupy_ttl: u32 = 120,
    max_lease: u32 = 3600,
    tool_allow: Vec<Glob> = Vec::new(),
    tool_deny: Vec<Glob> = Vec::new(),
    /// Operations that change nothing, although their devices do not say so.
    read_only: Vec<Glob> = vec![Glob::literal("status")],
    max_tools: u32 = 48,
    device_tools: bool = false,
    describe_optional: bool = true,
    arg_coerce: bool = true,
    loop_guard: bool = true,
    loop_guard_max: u32 = 3,
    state_dir: Option<PathBuf> = None,
    capture_dir: Option<PathBuf> = None,
    log_level: LevelFilter = LevelFilter::INFO,
}

/// What to do while two devices claim one id. In every case the first keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictPolicy {
    Warn,
    /// Refuse to control it.
    Isolate,
    /// Say nothing.
    Off,
}

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    pub place: String,
    pub problem: String,
}

impl Config {
    /// Reads `file`, or the one that `BMAHS_CONFIG` names, or the user's if there is one; then the variables.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let named = match file {
            Some(file) => Some(file.to_owned()),
            None => variable("config")?,
        };
        let file = named.or_else(|| Some(Self::dir()?.join("config.toml")).filter(|file| file.exists()));
        let mut config = file.as_deref().map(Self::read).transpose()?.unwrap_or_default();
        config.apply_variables()?;
        config.clamp();
        Ok(config)
    }

    /// The user's folder of configuration.
    pub fn dir() -> Option<PathBuf> {
        Some(dirs::config_dir()?.join("bmahs-mcp"))
    }

    /// The folder for what the gateway stores. It may not exist yet.
    pub fn state(&self) -> std::io::Result<PathBuf> {
        let usual = || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("bmahs-mcp"));
        let dir = self.state_dir.clone().or_else(usual);
        dir.ok_or_else(|| std::io::Error::other("this user has no home directory; set BMAHS_STATE_DIR"))
    }

    pub fn captures(&self) -> std::io::Result<PathBuf> {
        self.capture_dir.clone().map_or_else(|| Ok(self.state()?.join("captures")), Ok)
    }

    /// Who may find the devices that this process publishes.
    pub fn reach(&self) -> Reach {
        if self.discovery { Reach::Lan { only_v4: self.mcast_if_v4.clone() } } else { Reach::Loopback }
    }

    /// Cuts the gateway off from the network and the real state.
    pub fn confine(&mut self, scratch: &Path) {
        self.leave_the_lan();
        self.state_dir = Some(scratch.to_owned());
    }

    pub fn leave_the_lan(&mut self) {
        self.discovery = false;
        self.static_devices.clear();
    }

    fn read(file: &Path) -> Result<Self, ConfigError> {
        let place = file.display().to_string();
        let text = std::fs::read_to_string(file);
        let text = text.map_err(|error| ConfigError { place: place.clone(), problem: error.to_string() })?;
        // The library's own report quotes the line, which may hold a key.
        toml::from_str(&text).map_err(|error| {
            let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|b| *b == b'\n').count() + 1;
            ConfigError { place: format!("{place}, line {line}"), problem: error.message().to_owned() }
        })
    }

    /// The bounds of the Python gateway, except that the cap on leases is never raised.
    fn clamp(&mut self) {
        self.mcast_if_v4.retain(|ip| !ip.is_unspecified());
        self.query_interval = self.query_interval.max(Duration::from_secs(30));
        self.expire_sec = self.expire_sec.max(Duration::from_secs(60));
        self.max_lease = self.max_lease.clamp(ttl::MIN, ttl::MAX_FINITE);
        self.auto_occupy_ttl = self.auto_occupy_ttl.clamp(ttl::MIN, self.max_lease);
        self.loop_guard_max = self.loop_guard_max.max(2);
    }
}

/// The value of `BMAHS_<NAME>`. An empty one counts as unset, since clients' configurations often hold those.
pub fn variable<T: Setting>(name: &str) -> Result<Option<T>, ConfigError> {
    let name = format!("BMAHS_{}", name.to_ascii_uppercase());
    let parsed = match std::env::var(&name) {
        Ok(text) if !text.trim().is_empty() => T::from_text(text.trim()).map(Some),
        Ok(_) | Err(std::env::VarError::NotPresent) => Ok(None),
        Err(_) => Err("it is not UTF-8".to_owned()),
    };
    parsed.map_err(|problem| ConfigError { place: name, problem })
}

/// This machine's short name, fit for an id.
pub fn host_name() -> String {
    let host = gethostname::gethostname().to_string_lossy().to_lowercase();
    bmahs_protocol::DeviceId::from_name(host.split('.').next().unwrap_or_default()).to_string()
}

fn default_agent_id() -> String {
    format!("bmahs-mcp-{}-{}", host_name(), bmahs_device::random_hex::<3>())
}
