//! What a check takes from the program that runs it, so that it obeys the same operator as any other call.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::lan::Lan;
use bmahs_protocol::{Address, Fields, Hello, Operation, Outcome};
use mdns_sd::{ResolvedService, ServiceDaemon};

#[derive(Clone)]
pub struct CheckConfig {
    /// The check may use multicast at all.
    pub discovery: bool,
    /// It may also browse with mDNS.
    pub bonjour_browse: bool,
    /// It multicasts only on the IPv4 interfaces with these addresses, or on all if there are none.
    pub mcast_if_v4: Vec<Ipv4Addr>,
    /// It looks for an id at these addresses too.
    pub static_devices: Vec<Address>,
    /// It asks for no longer lease than this, in seconds.
    pub max_lease: u32,
    /// A device may take this long over one of its own actions.
    pub call_timeout: Duration,
    pub network: Arc<dyn Network>,
    pub oversight: Arc<dyn Oversight>,
}

/// Decides which of the addresses that devices claim may be dialled, and where to browse.
pub trait Network: Send + Sync {
    /// Returns the address to dial for one that a datagram names, if it may be dialled.
    fn announced(&self, lan: &Lan, claimed: SocketAddr, from: SocketAddr) -> Option<Address>;
    /// Returns the addresses of an mDNS record that may be dialled, the likeliest first.
    fn resolved(&self, lan: &Lan, service: &ResolvedService) -> Vec<Address>;
    /// Starts an mDNS browser with an empty cache.
    fn browser(&self) -> mdns_sd::Result<ServiceDaemon>;
}

/// The operator's pause, policy and audit trail.
pub trait Oversight: Send + Sync {
    fn is_paused(&self) -> bool;
    /// Returns true if the action is neither denied nor in need of approval.
    ///
    /// One approval could not stand for the many calls of a check.
    fn allows(&self, hello: &Hello, action: &str) -> bool;
    /// Returns true if a model would be offered the action.
    fn offers(&self, hello: &Hello, action: &str) -> bool;
    /// Returns true if the operation counts as one that changes nothing.
    fn is_read_only(&self, hello: &Hello, operation: &Operation) -> bool;
    fn record(&self, call: FinishedCall<'_>);
}

/// A request that may have operated the device.
pub struct FinishedCall<'a> {
    pub agent: &'a str,
    pub device: &'a str,
    pub action: &'a str,
    pub args: &'a Fields,
    /// It has the code of a failure, and none of what the device said.
    pub outcome: Outcome,
    pub took: Duration,
}
