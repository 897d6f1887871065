//! How a command's calls treat leases, whichever gateway carries them.

use std::time::Duration;

use bmahs_gateway::config::Config;
use bmahs_protocol::common;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CallerOptions {
    /// A lease lasts this many seconds, or else as long as the settings say.
    pub ttl: Option<u32>,
    /// A control waits this long for a device that someone else holds.
    pub wait: Duration,
    pub timeout: Option<Duration>,
    /// The lease is to outlast the command.
    pub keep: bool,
    /// An earlier command printed this when it kept its lease.
    pub token: Option<String>,
    /// A device that is not known yet may take this long to turn up.
    pub search_timeout: Duration,
    /// The command may have links and subscriptions, which the Bluetooth adapter keeps under its agent id.
    pub needs_own_id: bool,
    /// The command names files by their paths.
    pub takes_paths: bool,
    /// `--allow-write` grants raw writes to the peripheral with this id.
    pub raw_write_grant: Option<String>,
}

/// What becomes of the lease that a command holds after its call.
#[derive(Clone, Copy, PartialEq)]
pub enum LeaseFate {
    /// It outlasts the command, which prints the token for it.
    HandedOver,
    /// It outlasts the command, and the user has its token already.
    LeftWithUser,
    Released,
}

impl CallerOptions {
    /// Changes the settings that a command's flags stand for. A command always occupies by itself.
    pub fn apply_to(&self, config: &mut Config) {
        config.auto_occupy = true;
        config.auto_occupy_ttl = self.ttl.unwrap_or(config.auto_occupy_ttl).min(config.max_lease);
        config.call_timeout = self.timeout.unwrap_or(config.call_timeout);
    }

    /// Returns true if the user wants to keep the lease that `action` takes.
    pub fn keeps_lease(&self, action: &str) -> bool {
        self.keep || action == common::OCCUPY
    }
}

impl LeaseFate {
    /// Decides the fate of a lease, from whether it is to be kept and whether it is the one that the user brought.
    ///
    /// A lease that the user brought stays theirs. One that replaced it, because it had ended, does not.
    pub fn of(is_to_keep: bool, is_users_own: bool) -> Self {
        if is_to_keep {
            Self::HandedOver
        } else if is_users_own {
            Self::LeftWithUser
        } else {
            Self::Released
        }
    }
}
