//! Which peripherals are devices, and keeping them on the roster.

mod disk;
mod reload;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bmahs_ble_decode::{Address, recognise};
use bmahs_protocol::{DeviceId, fold};
use bmahs_source::{Listing, Roster};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    PeripheralSettings, SOURCE, Settings,
    central::{Central, Status},
    clock::Time,
    device::{Peripheral, Shared, State, standard_kind},
    radio::{Error, Report, Sighting},
    record::{LONG_GONE, Record},
    store::{SharedStore, Store},
};

/// Devices with rotating addresses. Each returns as a new one every quarter of an hour.
const MAX_TRANSIENT: usize = 16;
/// The silence after which a transient device is dropped, and a passer-by may be when room is needed.
const GONE: Duration = Duration::from_secs(15 * 60);
/// A command that runs once is over by then, and so does not poll.
const FIRST_POLL: Duration = Duration::from_secs(15);

pub struct Fleet {
    pub central: Arc<Central>,
    shared: Arc<Shared>,
    configured: Mutex<HashMap<Address, PeripheralSettings>>,
    reloading: tokio::sync::Mutex<()>,
    limit: usize,
    search: Duration,
    roster: Arc<dyn Roster>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    members: HashMap<Address, Member>,
    forgotten: HashSet<Address>,
    /// What callers are waiting for, which is let in past any limit.
    sought: Vec<Arc<str>>,
    /// Members that nobody chose, and the transient among them. Counted now and then, not for each advertisement.
    unchosen: usize,
    transient: usize,
    turned_away: bool,
}

struct Member {
    peripheral: Arc<Peripheral>,
    _polling: Option<AbortOnDropHandle<()>>,
}

impl Fleet {
    pub fn new(central: Arc<Central>, settings: Settings, roster: Arc<dyn Roster>) -> Self {
        let store = settings.store.map(|path| Store::new(path, settings.max_devices));
        Self {
            central,
            shared: Arc::new(Shared {
                profiles: Mutex::new(Arc::new(settings.profiles)),
                store: SharedStore::new(store),
                past: settings.past,
            }),
            configured: Mutex::new(settings.peripherals),
            reloading: Default::default(),
            limit: settings.max_devices,
            search: settings.search,
            roster,
            inner: Mutex::default(),
        }
    }

    pub fn member(&self, address: Address) -> Option<Arc<Peripheral>> {
        self.inner.lock().members.get(&address).map(|member| member.peripheral.clone())
    }

    pub fn members(&self) -> Vec<Arc<Peripheral>> {
        self.inner.lock().members.values().map(|member| member.peripheral.clone()).collect()
    }

    pub fn is_forgotten(&self, address: Address) -> bool {
        self.inner.lock().forgotten.contains(&address)
    }

    /// What a profile, a decoder or a standard service says that it is.
    pub fn recognise(&self, sighting: &Sighting) -> Option<String> {
        let advertisement = &sighting.advertisement;
        (self.profiles().matching(sighting.address, advertisement, &[]).next().map(|profile| profile.name.clone()))
            .or_else(|| standard_kind(&advertisement.service_uuids).map(|kind| kind.replace('_', " ")))
            .or_else(|| recognise(advertisement).map(|identity| identity.model.into()))
    }

    /// Takes what the scan has to say.
    pub fn take(&self, report: Report) {
        match report {
            Report::Sighting(sighting) => self.hear(&sighting),
            Report::Gap => {
                for member in self.members() {
                    member.report_gap_in_scan();
                }
            }
        }
    }

    /// Runs for every advertisement, so a stranger's must cost next to nothing.
    fn hear(&self, sighting: &Sighting) {
        if let Some(member) = self.member(sighting.address) {
            return member.hear(sighting);
        }
        if self.recognise(sighting).is_none() {
            return;
        }
        let mut inner = self.inner.lock();
        let sought = inner.sought.iter().any(|wanted| is_wanted(wanted, sighting.address, sighting.name()));
        let full = inner.unchosen >= self.limit;
        inner.turned_away |= full;
        // Phones send beacons, from a new address every few minutes. macOS does not say which addresses rotate.
        let may_rotate = sighting.rotating || sighting.address.mac().is_none();
        let passing = (sighting.rotating && inner.transient >= MAX_TRANSIENT)
            || (may_rotate && recognise(&sighting.advertisement).is_some_and(|it| !it.is_sensor()));
        if inner.forgotten.contains(&sighting.address) || (!sought && (full || passing)) {
            return;
        }
        inner.unchosen += 1;
        inner.transient += usize::from(sighting.rotating);
        drop(inner);
        let newcomer = self.newcomer(sighting);
        self.central.note_newcomer();
        self.admit(newcomer.clone());
        newcomer.publish_events();
    }

    /// The member, or else what it would be.
    pub fn device_for(&self, sighting: &Sighting) -> Arc<Peripheral> {
        self.member(sighting.address).unwrap_or_else(|| self.newcomer(sighting))
    }

    /// A device that is not on the roster yet.
    fn newcomer(&self, sighting: &Sighting) -> Arc<Peripheral> {
        let peripheral = self.peripheral(Record::new(sighting.address));
        peripheral.with_state(|state| state.rotating = sighting.rotating);
        let remembered = self.central.nearby().get(sighting.address).and_then(|it| it.remembered.clone());
        if let Some(remembered) = remembered {
            peripheral.hear(&remembered);
        }
        peripheral.hear(sighting);
        peripheral
    }

    /// Listens until a device has that id or name.
    pub async fn look_for(&self, wanted: &str) {
        let _seeking = Seeking::new(self, wanted);
        let stranger = || {
            let nearby = self.central.nearby();
            let mut sightings = nearby.iter().map(|neighbour| &neighbour.sighting);
            sightings.find(|it| is_wanted(wanted, it.address, it.name()) && self.member(it.address).is_none()).cloned()
        };
        // It may have been turned away for lack of room.
        if let Some(sighting) = stranger() {
            self.hear(&sighting);
        }

        // Most unknown names are slips, or meant for the LAN. They wait only while the scan is young.
        let limit = match &*self.central.status().borrow() {
            _ if wanted.parse::<Address>().is_ok() => self.search,
            Status::Scanning(since) => self.search.saturating_sub(since.elapsed()),
            Status::Down(Error::Failed(_)) => self.search,
            _ => Duration::ZERO,
        };
        let find = || self.members().into_iter().find(|member| is_wanted(wanted, member.address(), &member.name()));
        let found = if limit.is_zero() { find() } else { self.central.listen_until(limit, find).await.ok() };
        if found.is_none()
            && let Some(Sighting { address, .. }) = stranger()
        {
            tracing::warn!("{wanted:?} is nearby, but is not a device; `bmahs-mcp ble add {address}` makes it one");
        }
    }

    /// Adds the peripherals that the operator names, heard or not.
    pub fn admit_configured(&self) {
        let configured: Vec<_> = self.configured.lock().keys().copied().collect();
        for address in configured {
            self.inner.lock().forgotten.remove(&address);
            self.admit(self.peripheral(Record::new(address)));
        }
    }

    pub fn is_configured(&self, address: Address) -> bool {
        self.configured.lock().contains_key(&address)
    }

    /// Drops transient devices that have gone; and, if a newcomer found no room, others that have.
    pub fn tidy(&self, now: Time) {
        let crowded = std::mem::take(&mut self.inner.lock().turned_away);
        let (mut unchosen, mut transient) = (0, 0);
        for member in self.members() {
            let standing = member.with_state(|state| {
                let silence = state.record.heard.map_or(Duration::MAX, |heard| heard.age(now));
                let patience = if state.record.description.settled || state.is_sleepy() { LONG_GONE } else { GONE };
                let transient = self.is_transient(state);
                let gone = if transient { silence > GONE } else { crowded && silence > patience };
                (!self.is_chosen(state)).then_some((transient, gone))
            });
            match standing {
                Some((_, true)) => self.remove(member.address()),
                Some((is_transient, false)) => {
                    (unchosen, transient) = (unchosen + 1, transient + usize::from(is_transient))
                }
                None => {}
            }
        }
        let mut inner = self.inner.lock();
        (inner.unchosen, inner.transient) = (unchosen, transient);
    }

    fn settings_of(&self, address: Address) -> PeripheralSettings {
        self.configured.lock().get(&address).cloned().unwrap_or_default()
    }

    fn is_chosen(&self, state: &State) -> bool {
        state.record.is_added() || self.is_configured(state.record.address)
    }

    fn is_transient(&self, state: &State) -> bool {
        state.seems_to_rotate() && !self.is_chosen(state)
    }

    fn peripheral(&self, record: Record) -> Arc<Peripheral> {
        let settings = self.settings_of(record.address);
        Peripheral::new(State::new(record, settings, &self.profiles()), self.central.clone(), self.shared.clone())
    }

    /// Returns the member with that address, which is an earlier one if there is one.
    fn admit(&self, peripheral: Arc<Peripheral>) -> Arc<Peripheral> {
        // Held until the roster has it, so that whoever finds it here can call it there.
        let mut inner = self.inner.lock();
        let member = inner.members.entry(peripheral.address()).or_insert_with(|| {
            let transient = peripheral.with_state(|state| self.is_transient(state));
            let hosted = peripheral.host();
            let minor = transient || hosted.host.hello().identity.kind == "beacon";
            self.roster.add(hosted, Listing { source: SOURCE, rank: if minor { 3 } else { 2 }, only: None });
            Member::new(peripheral)
        });
        member.peripheral.clone()
    }

    fn forget(&self, address: Address) {
        self.inner.lock().forgotten.insert(address);
        self.remove(address);
    }

    fn remove(&self, address: Address) {
        let mut inner = self.inner.lock();
        if inner.members.remove(&address).is_some() {
            self.roster.remove(&DeviceId::from_name(&address.device_id()));
        }
    }
}

impl Member {
    fn new(peripheral: Arc<Peripheral>) -> Self {
        let polling = peripheral.with_state(|state| state.settings.read_every).map(|every| {
            let peripheral = peripheral.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::time::sleep(FIRST_POLL.min(every)).await;
                peripheral.poll(every).await;
            }))
        });
        Self { peripheral, _polling: polling }
    }
}

/// The gateway's rule: the id, or the whole name.
fn is_wanted(wanted: &str, address: Address, name: &str) -> bool {
    wanted.parse() == Ok(address) || (!name.is_empty() && fold(wanted) == fold(name))
}

/// An entry in `sought`, for as long as a caller waits.
struct Seeking<'a>(&'a Fleet, Arc<str>);

impl<'a> Seeking<'a> {
    fn new(fleet: &'a Fleet, wanted: &str) -> Self {
        let wanted: Arc<str> = wanted.into();
        fleet.inner.lock().sought.push(wanted.clone());
        Self(fleet, wanted)
    }
}

impl Drop for Seeking<'_> {
    fn drop(&mut self) {
        self.0.inner.lock().sought.retain(|other| !Arc::ptr_eq(other, &self.1));
    }
}
