//! The gateway's settings. The program reads them from its file and its variables, and hands them over.
//!
//! [`Config`] and [`LiveConfig`] are two types, so that no code can read a setting that reloads from a copy that does
//! not.

mod declare;
pub mod devices;
mod glob;
mod setting;
pub mod stored;

use std::{
    fmt, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Reach;
use bmahs_protocol::{Address, DeviceId, ttl};
pub use declare::{Field, Key};
pub use setting::{AnySetting, BACKSLASH_HINT, Interval, Setting, expand_home, from_toml};

pub use self::glob::Glob;
use crate::settings;

settings! {
    /// The settings that a gateway is given once, at its start.
    pub struct Config {
        variable_prefix: "";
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
            /// This is false if history is kept only in memory.
            history: bool = true,
            /// This is true if each device's own `describe` is offered, wherever its operations are listed.
            device_tools: bool = false,
            arg_coerce: bool = true,
            state_dir: Option<PathBuf> = None,
            capture_dir: Option<PathBuf> = None,
        }
        others {
            /// The settings were read from here, or would have been if the file existed.
            source: Option<ConfigSource>,
            /// This is the state folder that `--demo` has set aside.
            real_state: Option<PathBuf>,
            /// This is true if the gateway is cut off from the LAN, whatever the file says.
            is_off_lan: bool,
            /// This is true if some devices are simulated, so that history is kept apart from that of the real house.
            is_simulation: bool,
        }
    }
}

settings! {
    /// The settings that a running gateway follows as the file changes.
    pub struct LiveConfig {
        variable_prefix: "";
        reloads: true;
        settings {
            static_devices: Vec<Address> = Vec::new(),
            tool_allow: Vec<Glob> = Vec::new(),
            tool_deny: Vec<Glob> = Vec::new(),
            /// These operations change nothing, although their devices do not say so.
            read_only: Vec<Glob> = vec![Glob::literal("status")],
            /// A person must approve each call of these operations.
            approve: Vec<Glob> = Vec::new(),
        }
        others {
            devices: devices::Devices,
            /// The program's own settings name these devices. Any that is not found is reported, as a rule would be.
            named_ids: Vec<NamedId>,
            /// This tells the text of the file from which these were read from any other text.
            file_digest: String,
        }
    }
}

impl LiveConfig {
    /// Returns true if these settings deny or hide anything, or have it wait for approval.
    pub fn restricts_anything(&self) -> bool {
        let has_patterns = [&self.tool_allow, &self.tool_deny, &self.approve].iter().any(|list| !list.is_empty());
        let mut tables = self.devices.tables().map(|(_, table)| table);
        has_patterns
            || tables.any(|table| table.hidden || !table.deny.is_empty() || !table.approve.is_empty())
            || self.devices.all_stored().devices.values().any(|device| device.hidden)
    }
}

/// The config file, and the text that it held when it was read.
#[derive(Clone)]
pub struct ConfigSource {
    pub file: PathBuf,
    pub text: String,
    /// Returns the state folder that the file names now, even if it has a mistake elsewhere. A pause is written there.
    pub read_state_dir: fn(&Path) -> io::Result<PathBuf>,
}

/// A device's id, with the words for the list of settings in which the operator wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedId {
    pub list: String,
    pub id: String,
}

/// Says what to do while two devices claim one id. In every case the first keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictPolicy {
    Warn,
    /// Refuse to control it.
    Isolate,
    /// Say nothing.
    Off,
}

impl Config {
    /// Returns the defaults for a gateway that uses no network and keeps its state in `scratch`, as in a test.
    pub fn confined(scratch: &Path) -> Self {
        Self { discovery: false, is_off_lan: true, state_dir: Some(scratch.to_owned()), ..Self::default() }
    }

    /// Returns the folder for what the gateway stores. It may not exist yet.
    pub fn state(&self) -> io::Result<PathBuf> {
        if let Some(folder) = &self.state_dir {
            return Ok(folder.clone());
        }
        match dirs::state_dir().or_else(dirs::data_local_dir) {
            Some(folder) => Ok(folder.join("bmahs-mcp")),
            None => Err(io::Error::other("this user has no home directory; set BMAHS_STATE_DIR")),
        }
    }

    /// Returns the folder for screenshots, clips and captures. It may not exist yet.
    pub fn captures(&self) -> io::Result<PathBuf> {
        match &self.capture_dir {
            Some(folder) => Ok(folder.clone()),
            None => Ok(self.state()?.join("captures")),
        }
    }

    /// Returns who may find the devices that this process publishes.
    pub fn reach(&self) -> Reach {
        if self.discovery { Reach::Lan { only_v4: self.mcast_if_v4.clone() } } else { Reach::Loopback }
    }

    /// Brings each setting within the bounds of the Python gateway, except that the cap on leases is never raised.
    pub fn clamp(&mut self) {
        self.mcast_if_v4.retain(|ip| !ip.is_unspecified());
        self.query_interval = self.query_interval.max(Duration::from_secs(30));
        self.expire_sec = self.expire_sec.max(Duration::from_secs(60));
        self.max_lease = self.max_lease.clamp(ttl::MIN, ttl::MAX_FINITE);
        self.auto_occupy_ttl = self.auto_occupy_ttl.clamp(ttl::MIN, self.max_lease);
    }
}

/// Only the file's name is shown, since the text may hold keys.
impl fmt::Debug for ConfigSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}

impl Setting for ConflictPolicy {
    fn from_text(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "warn" => Ok(Self::Warn),
            "isolate" => Ok(Self::Isolate),
            "off" => Ok(Self::Off),
            _ => Err(format!("expected warn, isolate or off, not {text:?}")),
        }
    }
}

/// Returns this machine's short name, in a form that is fit for an id.
pub fn host_name() -> String {
    let full_name = gethostname::gethostname().to_string_lossy().to_lowercase();
    let short_name = full_name.split('.').next().unwrap_or_default();
    DeviceId::from_name(short_name).to_string()
}

fn default_agent_id() -> String {
    format!("bmahs-mcp-{}-{}", host_name(), bmahs_device::random_hex::<3>())
}
