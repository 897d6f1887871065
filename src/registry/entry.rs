//! What is known of one device.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::Host;
use bmahs_protocol::{Address, DeviceId, Hello, Identity, Operation, Status, secrets::Secrets};
use bmahs_source::{Listing, LocalDevice, Trouble};
use tokio::time::Instant;

use super::memory::outline;
use crate::link::Link;

pub struct Entry {
    /// The latest, less its status, which is in [`status`](Self::status).
    pub hello: Option<Arc<Hello>>,
    pub status: Status,
    pub route: Route,
    /// A device in this process, if it has more to tell than its hello does.
    pub device: Option<Arc<dyn LocalDevice>>,
    pub listing: Listing,
    pub link: Arc<Link>,
    pub last_seen: Instant,
    /// Why the last attempt to read its hello failed.
    pub fault: Option<String>,
    /// Changes whenever its tools do.
    pub serial: u64,
    /// What it announced, until there is a hello.
    pub(super) announced: Option<Box<Identity>>,
    /// One name for each operation; empty for those that have no tool.
    pub(super) tool_names: Vec<Box<str>>,
    /// A hash of its last announced identity, from each of multicast and mDNS.
    pub(super) fingerprints: [Option<u64>; 2],
    pub(super) lifetime: Duration,
    /// When the next announce of the address in use should have come.
    pub(super) overdue: Option<Instant>,
    pub(super) in_mdns: bool,
    pub(super) is_static: bool,
    /// Where its announces come from, the latest first.
    pub(super) senders: Vec<SocketAddr>,
    /// Other addresses that claim its id.
    pub(super) rivals: Vec<Rival>,
    pub(super) reading: Reading,
}

#[derive(Clone)]
pub enum Route {
    Tcp(Address),
    Local(Arc<Host>),
}

/// Whether the hello needs reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    Current,
    /// `again` is set if what it announces changed meanwhile.
    Queued {
        failures: u32,
        again: bool,
    },
    Failed {
        failures: u32,
        at: Instant,
    },
}

pub(super) struct Rival {
    pub address: Address,
    pub standing: Standing,
    pub sender: Option<IpAddr>,
    /// When it will be forgotten. An mDNS record has no heartbeat.
    pub expires: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Unchecked,
    /// Listed in its mDNS record, and tried only if the address in use fails.
    Spare,
    /// The same device, by another of its addresses.
    Alias,
    /// Another device with the same id.
    Twin,
    /// It gave no hello for this id then.
    Absent(Instant),
}

impl Entry {
    pub(super) fn new(identity: &Identity, route: Route, now: Instant) -> Self {
        Self {
            hello: None,
            status: Status::default(),
            route,
            device: None,
            listing: Listing::default(),
            link: Arc::default(),
            last_seen: now,
            fault: None,
            serial: 0,
            announced: Some(Box::new(outline(identity))),
            tool_names: Vec::new(),
            fingerprints: [None; 2],
            lifetime: Duration::from_secs(60),
            overdue: None,
            in_mdns: false,
            is_static: false,
            senders: Vec::new(),
            rivals: Vec::new(),
            reading: Reading::Current,
        }
    }

    pub fn id(&self) -> &DeviceId {
        &self.identity().id
    }

    pub fn identity(&self) -> &Identity {
        let described = self.hello.as_ref().map(|hello| &hello.identity);
        described.or(self.announced.as_deref()).expect("an entry is announced or described")
    }

    pub fn address(&self) -> Option<&Address> {
        if let Route::Tcp(address) = &self.route { Some(address) } else { None }
    }

    /// Returns what the operator has to mend before a device in this process can work.
    pub fn trouble(&self) -> Option<Trouble> {
        self.device.as_ref()?.trouble()
    }

    /// Whether it belongs in a list. The BLE adapter without a radio does not.
    pub fn is_visible(&self) -> bool {
        self.listing.only != Some(&[])
    }

    /// Whether it has a hello that is neither in doubt nor waiting to be read again.
    pub fn is_current(&self) -> bool {
        self.hello.is_some() && self.fault.is_none() && self.reading == Reading::Current
    }

    pub fn source(&self) -> &'static str {
        match self.route {
            Route::Local(_) => self.listing.source,
            Route::Tcp(_) if self.is_static => "static",
            Route::Tcp(_) if self.in_mdns => "bonjour",
            Route::Tcp(_) => "multicast",
        }
    }

    /// Each operation that has a tool, with the tool's name.
    pub fn tools(&self) -> impl Iterator<Item = (&str, &Operation)> {
        let operations = self.hello.iter().flat_map(|hello| hello.operations.iter());
        self.tool_names.iter().map(|name| &**name).zip(operations).filter(|(name, _)| !name.is_empty())
    }

    /// The addresses of other devices that answer to its id.
    pub fn twins(&self) -> impl Iterator<Item = &Address> {
        self.rivals.iter().filter(|rival| rival.standing == Standing::Twin).map(|rival| &rival.address)
    }

    pub fn has_twin(&self) -> bool {
        self.twins().next().is_some()
    }

    /// Whether it has been heard of at an address that has not been tried yet.
    pub fn may_be_moving(&self) -> bool {
        self.rivals.iter().any(|rival| rival.standing == Standing::Unchecked)
    }

    pub fn secrets(&self) -> Secrets {
        let claimed = self.hello.as_ref().and_then(|hello| hello.control.as_ref());
        self.link.secrets().except(self.address().into_iter().chain(claimed).cloned())
    }

    pub fn is_hosted_by(&self, host: &Arc<Host>) -> bool {
        matches!(&self.route, Route::Local(own) if Arc::ptr_eq(own, host))
    }

    pub(super) fn rival(&mut self, address: &Address) -> Option<&mut Rival> {
        self.rivals.iter_mut().find(|rival| rival.address == *address)
    }
}

impl Reading {
    /// Whether a failed read may be tried again: after a quarter of a second at first, and a minute at most.
    pub(super) fn is_due(self, now: Instant) -> bool {
        matches!(self, Self::Failed { failures, at } if now >= at + Duration::from_millis(125 << failures.min(9)))
    }
}
