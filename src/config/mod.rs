//! Settings, built once: a flag beats a variable, which beats the TOML file.

#[cfg(feature = "ble")]
pub mod ble;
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

/// Declares each setting once. Its name is the TOML key, and in upper case after `BMAHS_` the variable.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $($(#[$doc])* #[serde(deserialize_with = "setting::from_toml")] pub $name: $type,)*
            pub devices: devices::Devices,
            /// Where it was read from, or would have been if the file existed.
            #[serde(skip)]
            pub source: Option<Source>,
            /// The state folder that `--demo` has set aside.
            #[serde(skip)]
            pub real_state: Option<PathBuf>,
            #[cfg(feature = "ble")]
            pub ble: ble::Ble,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($name: $default,)*
                    devices: devices::Devices::default(),
                    source: None,
                    real_state: None,
                    #[cfg(feature = "ble")]
                    ble: ble::Ble::default(),
                }
            }
        }

        impl Config {
            pub fn keys() -> impl Iterator<Item = Key> {
                [$(Key { name: stringify!($name), is_secret: <$type as Setting>::IS_SECRET },)*].into_iter()
            }

            /// Applies each variable that is sound, and returns what is wrong with the others.
            fn apply_variables(&mut self) -> Vec<ConfigError> {
                let mut faults = Vec::new();
                $(faults.extend(apply_variable(stringify!($name), &mut self.$name).err());)*
                #[cfg(feature = "ble")]
                faults.extend(self.ble.apply_variables().err());
                faults
            }

            fn anchor_paths(&mut self, folder: &Path) {
                $(self.$name.anchor(folder);)*
                #[cfg(feature = "ble")]
                self.ble.anchor_paths(folder);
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
    /// Operations that a person must approve each time.
    approve: Vec<Glob> = Vec::new(),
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

/// A setting outside the tables.
pub struct Key {
    pub name: &'static str,
    pub is_secret: bool,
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

impl Config {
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
            None => Ok(Self::dir().map(|folder| (folder.join(FILE_NAME), false))),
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
            config.ble.file = Some(source.file.clone());
            for (address, peripheral) in &config.ble.peripherals {
                if let Some(name) = &peripheral.name {
                    config.devices.name_peripheral(address.device_id(), name);
                }
            }
        }
        config.source = Some(source);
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

    pub fn is_off_lan(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_off_lan)
    }

    pub fn leave_the_lan(&mut self) {
        self.discovery = false;
        self.static_devices.clear();
        self.source.iter_mut().for_each(|source| source.is_off_lan = true);
    }

    fn completed(mut self) -> Result<Self, ConfigError> {
        if let Some(fault) = self.apply_variables().into_iter().next() {
            return Err(fault);
        }
        self.check_rules()?;
        self.clamp();
        if self.is_off_lan() {
            self.leave_the_lan();
        }
        Ok(self)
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

/// Replaces `setting` with the value of its variable, if that is set.
fn apply_variable<T: Setting>(name: &str, setting: &mut T) -> Result<(), ConfigError> {
    if let Some(value) = variable(name)? {
        *setting = value;
    }
    Ok(())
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
