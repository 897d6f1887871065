//! mDNS records that mirror the announces.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Hello, MDNS_SERVICE, Transition};
use mdns_sd::{DaemonEvent, Receiver, ServiceDaemon, ServiceInfo};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A DNS label holds 63 bytes, and a clash adds a suffix such as " (2)".
const MAX_NAME: usize = 56;
/// Lets one version be probed and announced twice before the next. The daemon takes two of its own versions for a
/// clash of names, and a cache flushes only what is over a second old (RFC 6762, section 10.2).
const UPDATE_GAP: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(super) struct Responder(Arc<Shared>);

struct Shared {
    daemon: ServiceDaemon,
    events: Receiver<DaemonEvent>,
    addresses_added: Mutex<usize>,
    /// The daemon settles clashes with other machines, but lets one of our names replace another.
    names: Mutex<HashSet<String>>,
}

/// One device's record. Dropping it withdraws it.
pub(super) struct Record {
    responder: Responder,
    name: String,
    published: Option<Published>,
}

struct Published {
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
        Ok(Self(Arc::new(Shared { daemon, events, addresses_added: Mutex::default(), names: Mutex::default() })))
    }

    pub(super) fn record(&self, hello: &Hello) -> Record {
        let base = &hello.identity.name[..hello.identity.name.floor_char_boundary(MAX_NAME)];
        let mut names = self.0.names.lock();
        let mut candidates = std::iter::once(base.to_owned()).chain((2..).map(|n| format!("{base} ({n})")));
        let name = candidates.find(|name| names.insert(name.to_lowercase())).unwrap_or_default();
        Record { responder: self.clone(), name, published: None }
    }

    /// The daemon learns of a new address later than we do, and does not repeat there what was registered before.
    fn addresses_added(&self) -> usize {
        let mut added = self.0.addresses_added.lock();
        *added += self.0.events.try_iter().filter(|event| matches!(event, DaemonEvent::IpAdd(_))).count();
        *added
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.daemon.shutdown();
    }
}

impl Record {
    /// Registers again if anything differs from what was last registered. A change that comes too soon waits for a
    /// later announce.
    pub(super) fn update(&mut self, hello: &Hello, event: Transition, ips: Vec<IpAddr>, port: u16) {
        let v4 = ips.iter().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(*ip) } else { None });
        let v6 = ips.iter().find_map(|ip| if let IpAddr::V6(ip) = ip { Some(*ip) } else { None });
        let txt = hello.to_txt(event, v4, v6);
        let addresses_added = self.responder.addresses_added();
        let is_current = |old: &Published| old.txt == txt && old.ips == ips && old.addresses_added == addresses_added;
        if ips.is_empty() || self.published.as_ref().is_some_and(|old| is_current(old) || old.at.elapsed() < UPDATE_GAP)
        {
            return;
        }
        let host = format!("{}.local.", hello.id());
        let registered = ServiceInfo::new(MDNS_SERVICE, &self.name, &host, &ips[..], port, &txt[..]).and_then(|info| {
            let fullname = info.get_fullname().to_owned();
            self.responder.0.daemon.register(info).map(|()| fullname)
        });
        match registered {
            Ok(fullname) => {
                self.published = Some(Published { fullname, txt, ips, addresses_added, at: Instant::now() })
            }
            Err(error) => tracing::debug!("no mDNS record for {} yet: {error}", hello.id()),
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.responder.0.names.lock().remove(&self.name.to_lowercase());
        if let Some(published) = &self.published {
            let _ = self.responder.0.daemon.unregister(&published.fullname);
        }
    }
}
