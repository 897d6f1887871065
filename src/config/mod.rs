//! The settings. A flag beats a variable, which beats the TOML file.

#[cfg(feature = "ble")]
pub mod ble;
mod declare;
pub mod devices;
mod error;
pub mod http;
mod rules;
mod salvage;
mod secret;
mod setting;

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Reach;
use bmahs_protocol::{Address, ttl};
pub use declare::Key;
use declare::settings;
pub use error::{ConfigError, without_secrets};
use http::{EndpointPath, HostName, PublicUrl};
pub use rules::check_pattern;
pub use salvage::Salvaged;
pub use secret::Secret;
use serde::Deserialize;
pub use setting::{Glob, Setting};
use tracing::level_filters::LevelFilter;

/// The name of the file in [`Config::dir`].
pub const FILE_NAME: &str = "config.toml";

settings! {
    variable_prefix: "";

    /// The top of the file.
    struct File {
        devices: devices::Devices,
        #[cfg(feature = "ble")]
        ble: ble::Ble,
    }

    /// The settings that a process reads once, at its start.
    pub struct Config {
        reloads: false;
        settings {
            agent_id: String = default_agent_id(),
            discovery: bool = true,
            bonjour_browse: bool = true,
            mcast_if_v4: Vec<Ipv4Addr> = Vec::new(),
            query_interval: Duration = Duration::from_secs(300),
            expire_sec: Duration = Duration::from_secs(1800),
            id_conflict_policy: ConflictPolicy = ConflictPolicy::Warn,
            call_timeout: Duration = Duration::from_secs(30),
            auto_occupy: bool = true,
            auto_occupy_ttl: u32 = 120,
            max_lease: u32 = 3600,
            audit: bool = true,
            audit_payloads: bool = false,
            audit_max_mb: u32 = 64,
            max_tools: u32 = 48,
            device_tools: bool = false,
            describe_optional: bool = true,
            arg_coerce: bool = true,
            loop_guard: bool = true,
            loop_guard_max: u32 = 3,
            state_dir: Option<PathBuf> = None,
            capture_dir: Option<PathBuf> = None,
            http_host: String = "127.0.0.1".into(),
            http_port: u16 = 9530,
            http_path: EndpointPath = EndpointPath::default(),
            http_token: Option<Secret> = None,
            http_allow_hosts: Vec<HostName> = Vec::new(),
            http_tls_cert: Option<PathBuf> = None,
            http_tls_key: Option<PathBuf> = None,
            http_oauth: Option<PublicUrl> = None,
            /// How long a session, or an owner that holds nothing, is kept without a request or an open stream.
            http_idle: Duration = Duration::from_secs(600),
            /// For `connect` and `--gateway`: the token to send, and the certificates to trust in place of the system's.
            gateway_token: Option<Secret> = None,
            gateway_ca: Option<PathBuf> = None,
            log_level: LevelFilter = LevelFilter::INFO,
        }
        others {
            /// Where the settings were read from, or would have been if the file existed.
            pub source: Option<Source>,
            /// The state folder that `--demo` has set aside.
            pub real_state: Option<PathBuf>,
            #[cfg(feature = "ble")]
            pub ble: ble::FixedBle,
        }
    }

    /// The settings that a running gateway follows as the file changes.
    pub struct LiveConfig {
        reloads: true;
        settings {
            static_devices: Vec<Address> = Vec::new(),
            tool_allow: Vec<Glob> = Vec::new(),
            tool_deny: Vec<Glob> = Vec::new(),
            /// Operations that change nothing, although their devices do not say so.
            read_only: Vec<Glob> = vec![Glob::literal("status")],
            /// Operations that a person must approve each time.
            approve: Vec<Glob> = Vec::new(),
        }
        others {
            pub devices: devices::Devices,
            #[cfg(feature = "ble")]
            pub ble: ble::LiveBle,
        }
    }
}

/// All that the file and the variables say. A gateway keeps the two parts apart, so that no code can read a setting
/// that reloads from the copy that does not.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "File")]
pub struct FullConfig {
    pub fixed: Config,
    pub live: LiveConfig,
}

#[derive(Clone)]
pub struct Source {
    pub file: PathBuf,
    pub text: String,
    /// Whether it is cut off from the LAN, whatever the file says.
    is_off_lan: bool,
}

impl Source {
    fn new(file: &Path, text: String) -> Self {
        Self { file: file.to_owned(), text, is_off_lan: false }
    }

    /// Returns what the file holds now.
    pub fn read(file: &Path) -> Result<String, ConfigError> {
        std::fs::read_to_string(file).map_err(|error| ConfigError::unreadable(file, &error))
    }
}

/// The text may hold keys.
impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.file.fmt(f)
    }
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

impl From<File> for FullConfig {
    fn from(mut file: File) -> Self {
        let devices = std::mem::take(&mut file.devices);
        #[cfg(feature = "ble")]
        let (fixed_ble, live_ble) = std::mem::take(&mut file.ble).split();
        let (fixed, live) = file.into_parts();
        Self {
            fixed: Config {
                #[cfg(feature = "ble")]
                ble: fixed_ble,
                ..fixed
            },
            live: LiveConfig {
                devices,
                #[cfg(feature = "ble")]
                ble: live_ble,
                ..live
            },
        }
    }
}

impl FullConfig {
    /// Returns the settings at the top of the file.
    pub fn keys() -> impl Iterator<Item = Key> {
        Config::KEYS.iter().chain(LiveConfig::KEYS).copied()
    }

    /// Returns the setting at a path such as `audit` or `ble.radio`. The tables of single devices are none.
    pub fn key(path: &str) -> Option<Key> {
        #[cfg(feature = "ble")]
        if let Some(name) = path.strip_prefix("ble.") {
            return ble::FixedBle::KEYS.iter().chain(ble::LiveBle::KEYS).copied().find(|key| key.name == name);
        }
        Self::keys().find(|key| key.name == path)
    }

    /// Reads `file`, or the one that `BMAHS_CONFIG` names, or the user's if there is one; then the variables.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let Some((file, is_named)) = Self::locate(file)? else { return Self::default().completed() };
        let text = match std::fs::read_to_string(&file) {
            Ok(text) => text,
            Err(error) if !is_named && error.kind() == std::io::ErrorKind::NotFound => String::new(),
            Err(error) => return Err(ConfigError::unreadable(&file, &error)),
        };
        Self::from_source(Source::new(&file, text))
    }

    /// Returns the whole path of the file, and whether a flag or a variable named it.
    fn locate(flag: Option<&Path>) -> Result<Option<(PathBuf, bool)>, ConfigError> {
        let named = match flag {
            Some(file) => Some(setting::at_home(file)),
            None => variable::<PathBuf>("config")?,
        };
        match named {
            Some(file) => {
                let whole = std::path::absolute(&file).map_err(|error| ConfigError::unreadable(&file, &error))?;
                Ok(Some((whole, true)))
            }
            None => Ok(Config::dir().map(|folder| (folder.join(FILE_NAME), false))),
        }
    }

    pub fn from_source(source: Source) -> Result<Self, ConfigError> {
        Self::parse(source)?.completed()
    }

    fn parse(source: Source) -> Result<Self, ConfigError> {
        let mut config: Self = toml::from_str(&source.text).map_err(|error| ConfigError::in_toml(&source, &error))?;
        // Each process has a working folder of its own, and all must agree on where the state and the pause are.
        if let Some(folder) = source.file.parent() {
            config.anchor_paths(folder);
        }
        #[cfg(feature = "ble")]
        {
            config.live.ble.file = Some(source.file.clone());
            for (address, peripheral) in &config.live.ble.peripherals {
                if let Some(name) = &peripheral.name {
                    config.live.devices.name_peripheral(address.device_id(), name);
                }
            }
        }
        config.fixed.source = Some(source);
        Ok(config)
    }

    /// Cuts the gateway off from the network and the real state.
    pub fn confine(&mut self, scratch: &Path) {
        leave_the_lan(&mut self.fixed, &mut self.live);
        self.fixed.state_dir = Some(scratch.to_owned());
    }

    fn completed(mut self) -> Result<Self, ConfigError> {
        if let Some(fault) = self.apply_variables().into_iter().next() {
            return Err(fault);
        }
        self.check_rules()?;
        self.fixed.clamp();
        if self.fixed.is_off_lan() {
            leave_the_lan(&mut self.fixed, &mut self.live);
        }
        Ok(self)
    }

    /// Applies each variable that is sound, and returns what is wrong with the others.
    fn apply_variables(&mut self) -> Vec<ConfigError> {
        let mut faults = Vec::new();
        self.fixed.apply_variables(&mut faults);
        self.live.apply_variables(&mut faults);
        #[cfg(feature = "ble")]
        {
            self.fixed.ble.apply_variables(&mut faults);
            self.live.ble.apply_variables(&mut faults);
        }
        faults
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.fixed.anchor_paths(folder);
        self.live.anchor_paths(folder);
        #[cfg(feature = "ble")]
        {
            self.fixed.ble.anchor_paths(folder);
            self.live.ble.anchor_paths(folder);
        }
    }
}

impl Config {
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

    pub fn is_off_lan(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_off_lan)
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

/// Turns discovery off and drops the static devices, now and at every reload.
pub fn leave_the_lan(fixed: &mut Config, live: &mut LiveConfig) {
    fixed.discovery = false;
    live.static_devices.clear();
    if let Some(source) = &mut fixed.source {
        source.is_off_lan = true;
    }
}

/// The value of `BMAHS_<NAME>`. An empty one counts as unset, since clients' configurations often hold those.
pub fn variable<T: Setting>(name: &str) -> Result<Option<T>, ConfigError> {
    let place = variable_name(name);
    let parsed = match std::env::var(&place) {
        Ok(text) if !text.trim().is_empty() => T::from_text(text.trim()),
        Ok(_) | Err(std::env::VarError::NotPresent) => return Ok(None),
        Err(_) => Err("it is not UTF-8".to_owned()),
    };
    let mut value = parsed.map_err(|problem| ConfigError { place, problem: without_secrets(&problem) })?;
    if let Ok(folder) = std::env::current_dir() {
        value.anchor(&folder);
    }
    Ok(Some(value))
}

pub fn variable_name(key: &str) -> String {
    format!("BMAHS_{}", key.to_ascii_uppercase())
}

pub fn is_variable_set(key: &str) -> bool {
    std::env::var_os(variable_name(key)).is_some_and(|value| !value.to_string_lossy().trim().is_empty())
}

/// The names and values of all `BMAHS_` variables that are set, be they settings or not.
pub fn given_variables() -> impl Iterator<Item = (String, String)> {
    let all = std::env::vars_os().map(|(name, value)| [name, value].map(|it| it.to_string_lossy().into_owned()).into());
    all.filter(|(name, value): &(String, String)| name.starts_with("BMAHS_") && !value.trim().is_empty())
}

/// This machine's short name, fit for an id.
pub fn host_name() -> String {
    let host = gethostname::gethostname().to_string_lossy().to_lowercase();
    bmahs_protocol::DeviceId::from_name(host.split('.').next().unwrap_or_default()).to_string()
}

fn default_agent_id() -> String {
    format!("bmahs-mcp-{}-{}", host_name(), bmahs_device::random_hex::<3>())
}
