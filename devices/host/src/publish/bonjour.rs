//! mDNS records that mirror the announces.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use bmahs_protocol::{Hello, MDNS_SERVICE, Transition};
use mdns_sd::{ServiceDaemon, ServiceInfo};
use parking_lot::Mutex;

/// A DNS label holds 63 bytes, and a clash adds a suffix such as " (2)".
const MAX_NAME: usize = 56;

#[derive(Clone)]
pub(super) struct Responder(Arc<Shared>);

struct Shared {
    daemon: ServiceDaemon,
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
}

impl Responder {
    pub(super) fn start() -> mdns_sd::Result<Self> {
        Ok(Self(Arc::new(Shared { daemon: ServiceDaemon::new()?, names: Mutex::default() })))
    }

    pub(super) fn record(&self, hello: &Hello) -> Record {
        let base = &hello.identity.name[..hello.identity.name.floor_char_boundary(MAX_NAME)];
        let mut names = self.0.names.lock();
        let mut candidates = std::iter::once(base.to_owned()).chain((2..).map(|n| format!("{base} ({n})")));
        let name = candidates.find(|name| names.insert(name.to_lowercase())).unwrap_or_default();
        Record { responder: self.clone(), name, published: None }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.daemon.shutdown();
    }
}

impl Record {
    /// Registers again if anything differs from what was last registered.
    pub(super) fn update(&mut self, hello: &Hello, event: Transition, ips: Vec<IpAddr>, port: u16) {
        let v4 = ips.iter().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(*ip) } else { None });
        let v6 = ips.iter().find_map(|ip| if let IpAddr::V6(ip) = ip { Some(*ip) } else { None });
        let txt = hello.to_txt(event, v4, v6);
        if ips.is_empty() || self.published.as_ref().is_some_and(|old| old.txt == txt && old.ips == ips) {
            return;
        }
        let host = format!("{}.local.", hello.id());
        let registered = ServiceInfo::new(MDNS_SERVICE, &self.name, &host, &ips[..], port, &txt[..]).and_then(|info| {
            let fullname = info.get_fullname().to_owned();
            self.responder.0.daemon.register(info).map(|()| fullname)
        });
        match registered {
            Ok(fullname) => self.published = Some(Published { fullname, txt, ips }),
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
