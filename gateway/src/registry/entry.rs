//! An entry holds what is known of one device.

use std::{
    hash::BuildHasher,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::Host;
use bmahs_protocol::{Address, DeviceId, Hello, Identity, Operation, Status, secrets::Secrets};
use bmahs_source::{Listing, LocalDevice, Trouble};
use tokio::time::Instant;

use super::memory::outline;
use crate::history::Description;
use crate::link::Link;

pub struct Entry {
    /// This is the latest hello. Its status is kept apart, in [`status`](Self::status).
    pub hello: Option<Arc<Hello>>,
    pub status: Status,
    pub route: Route,
    /// This is set for a device in this process that has more to tell than its hello does.
    pub device: Option<Arc<dyn LocalDevice>>,
    pub listing: Listing,
    pub link: Arc<Link>,
    pub last_seen: Instant,
    /// This says why the last attempt to read the hello failed.
    pub fault: Option<String>,
    /// A hello last showed then that the id may now be another device's, at the address in use.
    pub replaced_at: Option<Instant>,
    /// This changes whenever the device's tools do.
    pub serial: u64,
    /// This is what the device announced. It is kept only until there is a hello.
    pub(super) announced: Option<Box<Identity>>,
    /// There is one name for each operation. It is empty for an operation that has no tool.
    pub(super) tool_names: Vec<Box<str>>,
    pub(super) fingerprints: Fingerprints,
    /// The device is forgotten when it has been silent for this long.
    pub(super) lifetime: Duration,
    /// The next announce of the address in use should have come by then.
    pub(super) overdue: Option<Instant>,
    pub(super) in_mdns: bool,
    pub(super) is_static: bool,
    /// Its announces come from these addresses. The latest is first.
    pub(super) senders: Vec<SocketAddr>,
    /// The address in use was last announced from here.
    pub(super) own_sender: Option<IpAddr>,
    pub(super) rivals: Vec<Rival>,
    pub(super) hello_state: HelloState,
}

#[derive(Clone)]
pub enum Route {
    Tcp(Address),
    Local(Arc<Host>),
}

/// These are hashes of the identity that was last announced for one address. The two ways of announcing give different
/// parts of it, so each is compared only with itself.
#[derive(Default)]
pub(super) struct Fingerprints {
    pub multicast: Option<u64>,
    pub mdns: Option<u64>,
}

/// This says whether the hello needs reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HelloState {
    Current,
    /// A read is waiting or running. `again` is set if what the device announces has changed meanwhile.
    Queued {
        failures: u32,
        again: bool,
    },
    /// The latest read failed, or was put off, at this time.
    Failed {
        failures: u32,
        at: Instant,
    },
}

/// A rival is another address at which the device's id has been claimed.
pub(super) struct Rival {
    pub address: Address,
    pub kind: RivalKind,
    pub sender: Option<IpAddr>,
    /// The claim is forgotten then. One from mDNS has no heartbeat, and so no such time.
    pub expires: Option<Instant>,
    /// The address was last announced then.
    pub heard: Option<Instant>,
    pub fingerprints: Fingerprints,
    /// A twin gave this in its hello. It is empty if there was none.
    pub instance: String,
    /// This many checks in a row have found no hello for the id there.
    pub failures: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RivalKind {
    Unchecked,
    /// The device's mDNS record lists the address. It is tried only if the address in use fails.
    Spare,
    /// The same device answers there too.
    Alias,
    /// Another device with the same id answers there.
    Twin,
    /// The address gave no hello for this id when it was tried, at this time.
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
            replaced_at: None,
            serial: 0,
            announced: Some(Box::new(outline(identity))),
            tool_names: Vec::new(),
            fingerprints: Fingerprints::default(),
            lifetime: Duration::from_secs(60),
            overdue: None,
            in_mdns: false,
            is_static: false,
            senders: Vec::with_capacity(1),
            own_sender: None,
            rivals: Vec::new(),
            hello_state: HelloState::Current,
        }
    }

    pub fn id(&self) -> &DeviceId {
        &self.identity().id
    }

    pub fn identity(&self) -> &Identity {
        match &self.hello {
            Some(hello) => &hello.identity,
            None => self.announced.as_deref().expect("an entry is announced or described"),
        }
    }

    pub fn address(&self) -> Option<&Address> {
        match &self.route {
            Route::Tcp(address) => Some(address),
            Route::Local(_) => None,
        }
    }

    /// Returns what the operator has to mend before a device in this process can work.
    pub fn trouble(&self) -> Option<Trouble> {
        self.device.as_ref()?.trouble()
    }

    /// Returns the radio that hears a device in this process best.
    pub fn heard_by(&self) -> Option<bmahs_source::HeardBy> {
        self.device.as_ref()?.heard_by()
    }

    /// Returns true if the device belongs in a list. A source can keep a device callable and yet out of every list.
    pub fn is_visible(&self) -> bool {
        self.listing.only != Some(&[])
    }

    /// Returns true if the device has a hello that is neither in doubt nor waiting to be read again.
    pub fn is_current(&self) -> bool {
        self.hello.is_some() && self.fault.is_none() && self.hello_state == HelloState::Current
    }

    /// Returns the word for how the device was found.
    pub fn source(&self) -> &'static str {
        match self.route {
            Route::Local(_) => self.listing.source,
            Route::Tcp(_) if self.is_static => "static",
            Route::Tcp(_) if self.in_mdns => "bonjour",
            Route::Tcp(_) => "multicast",
        }
    }

    /// Returns each operation that has a tool, with the tool's name.
    pub fn tools(&self) -> impl Iterator<Item = (&str, &Operation)> {
        let operations = self.hello.iter().flat_map(|hello| hello.operations.iter());
        self.tool_names.iter().map(|name| &**name).zip(operations).filter(|(name, _)| !name.is_empty())
    }

    /// Returns the addresses of other devices that answer to its id.
    pub fn twins(&self) -> impl Iterator<Item = &Address> {
        self.rivals.iter().filter(|rival| rival.kind == RivalKind::Twin).map(|rival| &rival.address)
    }

    pub fn has_twin(&self) -> bool {
        self.twins().next().is_some()
    }

    /// Returns true if the device has been heard of at an address that has not been tried yet.
    pub fn may_be_moving(&self) -> bool {
        self.rivals.iter().any(|rival| rival.kind == RivalKind::Unchecked)
    }

    /// Returns what must be hidden in the device's text. Its own control addresses are no secret.
    pub fn secrets(&self) -> Secrets {
        let claimed = self.hello.as_ref().and_then(|hello| hello.control.as_ref());
        self.link.secrets().except(self.address().into_iter().chain(claimed).cloned())
    }

    /// Returns what history keeps of the device, once its hello has been read.
    pub fn history_description(&self) -> Option<Description> {
        Some(Description::new(self.hello.as_ref()?, &self.secrets(), self.device.as_ref()))
    }

    pub fn is_hosted_by(&self, host: &Arc<Host>) -> bool {
        matches!(&self.route, Route::Local(own) if Arc::ptr_eq(own, host))
    }

    /// Notes the identity that was announced for `address`. Returns true if it differs from what was known.
    pub(super) fn note_announced(&mut self, identity: &Identity, address: &Address, is_multicast: bool) -> bool {
        let fingerprints = if self.address() == Some(address) {
            &mut self.fingerprints
        } else if let Some(rival) = self.rival(address) {
            &mut rival.fingerprints
        } else {
            return self.lacks_capability_of(identity);
        };
        let known = if is_multicast { &mut fingerprints.multicast } else { &mut fingerprints.mdns };
        // A collision could only hide a change from us, so a quick hash will do.
        let fingerprint = foldhash::quality::FixedState::default().hash_one(identity);
        match known.replace(fingerprint) {
            Some(last) => last != fingerprint,
            // This is the first from that source, and we may have read the device's hello long ago.
            None => self.lacks_capability_of(identity),
        }
    }

    /// Makes the next announce count as a change, at any address and by either way of announcing.
    pub(super) fn invalidate_fingerprints(&mut self) {
        self.fingerprints.invalidate();
        for rival in &mut self.rivals {
            rival.fingerprints.invalidate();
        }
    }

    fn lacks_capability_of(&self, announced: &Identity) -> bool {
        let Some(hello) = &self.hello else { return false };
        announced.capabilities.iter().any(|name| !hello.identity.capabilities.contains(name))
    }

    /// Returns the twin that gave `hello`, wherever that was read, if its `instance` tells.
    pub(super) fn twin_that_gave(&mut self, hello: &Hello) -> Option<&mut Rival> {
        if hello.instance.is_empty() {
            return None;
        }
        self.rivals.iter_mut().find(|rival| rival.kind == RivalKind::Twin && rival.instance == hello.instance)
    }

    pub(super) fn rival(&mut self, address: &Address) -> Option<&mut Rival> {
        self.rivals.iter_mut().find(|rival| rival.address == *address)
    }
}

impl Rival {
    pub fn new(address: Address, kind: RivalKind) -> Self {
        Self {
            address,
            kind,
            sender: None,
            expires: None,
            heard: None,
            fingerprints: Fingerprints::default(),
            instance: String::new(),
            failures: 0,
        }
    }
}

impl HelloState {
    /// After this many failures a hello is read again only once its device has been heard from.
    pub(super) const UNPROMPTED_RETRIES: u32 = 3;

    /// Returns true if a failed read may be tried again. The delay starts at a quarter of a second, and doubles up to
    /// about a minute.
    pub(super) fn is_due(self, now: Instant) -> bool {
        let Self::Failed { failures, at } = self else { return false };
        let delay = Duration::from_millis(125 << failures.min(9));
        now >= at + delay
    }

    /// Has the next failed read tried again within two seconds, since the failures so far were of a device that was away.
    pub(super) fn shorten_delay(&mut self) {
        if let Self::Failed { failures, .. } | Self::Queued { failures, .. } = self {
            *failures = (*failures).min(Self::UNPROMPTED_RETRIES);
        }
    }
}

impl Fingerprints {
    fn invalidate(&mut self) {
        for fingerprint in [&mut self.multicast, &mut self.mdns].into_iter().flatten() {
            *fingerprint = 0;
        }
    }
}
