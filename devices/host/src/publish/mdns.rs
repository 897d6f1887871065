//! mDNS records that mirror the announces.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Hello, MDNS_SERVICE, Transition};
use mdns_sd::{DaemonEvent, Receiver, ServiceDaemon, ServiceInfo};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::lan::{as_ipv4, as_ipv6};

/// A DNS label holds 63 bytes, and a clash adds a suffix such as " (2)".
const MAX_NAME: usize = 56;
/// This gap lets one version of a record be probed and announced twice before the next. The daemon takes two of its own
/// versions for a clash of names, and a cache flushes only what is over a second old (RFC 6762, section 10.2).
const UPDATE_GAP: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(super) struct Responder(Arc<ResponderInner>);

struct ResponderInner {
    daemon: ServiceDaemon,
    events: Receiver<DaemonEvent>,
    addresses_added: Mutex<usize>,
    /// The names in use. The daemon settles clashes with other machines, but lets one of our names replace another.
    names: Mutex<HashSet<String>>,
}

/// One device's record. Dropping it withdraws it.
pub(super) struct MdnsRecord {
    responder: Responder,
    name: String,
    registration: Option<Registration>,
}

struct Registration {
    fullname: String,
    txt: Vec<(&'static str, String)>,
    ips: Vec<IpAddr>,
    addresses_added: usize,
    at: Instant,
}

impl Responder {
    pub(super) fn start() -> mdns_sd::Result<Self> {
        let daemon = ServiceDaemon::new()?;
        daemon.set_ip_check_interval(1)?;
        let events = daemon.monitor()?;
        Ok(Self(Arc::new(ResponderInner {
            daemon,
            events,
            addresses_added: Mutex::default(),
            names: Mutex::default(),
        })))
    }

    /// Returns a record for a device, under a name that no other device of this process has.
    pub(super) fn record(&self, hello: &Hello) -> MdnsRecord {
        let base = &hello.identity.name[..hello.identity.name.floor_char_boundary(MAX_NAME)];
        let mut names = self.0.names.lock();
        let mut name = base.to_owned();
        let mut number = 1;
        while !names.insert(name.to_lowercase()) {
            number += 1;
            name = format!("{base} ({number})");
        }
        MdnsRecord { responder: self.clone(), name, registration: None }
    }

    /// Returns how many new addresses the daemon has learnt of. It learns of each later than we do, and does not repeat
    /// there what was registered before, so a record must be registered again when this count changes.
    fn addresses_added(&self) -> usize {
        let mut added = self.0.addresses_added.lock();
        *added += self.0.events.try_iter().filter(|event| matches!(event, DaemonEvent::IpAdd(_))).count();
        *added
    }

    /// Registers a service, and returns its full name.
    fn register(&self, info: ServiceInfo) -> mdns_sd::Result<String> {
        let fullname = info.get_fullname().to_owned();
        self.0.daemon.register(info)?;
        Ok(fullname)
    }
}

impl Drop for ResponderInner {
    fn drop(&mut self) {
        let _ = self.daemon.shutdown();
    }
}

impl MdnsRecord {
    /// Registers again if anything differs from what was last registered. A change that comes too soon waits for a
    /// later announce.
    pub(super) fn update(&mut self, hello: &Hello, event: Transition, ips: Vec<IpAddr>, port: u16) {
        let ipv4 = ips.iter().copied().find_map(as_ipv4);
        let ipv6 = ips.iter().copied().find_map(as_ipv6);
        let txt = hello.to_txt(event, ipv4, ipv6);
        let addresses_added = self.responder.addresses_added();
        if ips.is_empty() {
            return;
        }
        if let Some(old) = &self.registration {
            let is_current = old.txt == txt && old.ips == ips && old.addresses_added == addresses_added;
            if is_current || old.at.elapsed() < UPDATE_GAP {
                return;
            }
        }
        let host = format!("{}.local.", hello.id());
        let info = ServiceInfo::new(MDNS_SERVICE, &self.name, &host, &ips[..], port, &txt[..]);
        match info.and_then(|info| self.responder.register(info)) {
            Ok(fullname) => {
                self.registration = Some(Registration { fullname, txt, ips, addresses_added, at: Instant::now() });
            }
            Err(error) => tracing::debug!("no mDNS record for {} yet: {error}", hello.id()),
        }
    }
}

impl Drop for MdnsRecord {
    fn drop(&mut self) {
        self.responder.0.names.lock().remove(&self.name.to_lowercase());
        if let Some(registration) = &self.registration {
            let _ = self.responder.0.daemon.unregister(&registration.fullname);
        }
    }
}
