//! Which peripherals are devices, and keeping them on the roster and on disk.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use bmahs_device::{Listing, Roster};
use bmahs_protocol::DeviceId;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    PeripheralSettings, SOURCE, Settings,
    central::{Central, Status},
    decode::recognise,
    device::{Peripheral, State, Unsaved, standard_kind},
    profile::Profiles,
    radio::{Address, Error, Sighting},
    record::{Choice, Record, Time},
    store::{Store, StoreError},
};

/// Devices with rotating addresses. Each returns as a new one every quarter of an hour.
const MAX_TRANSIENT: usize = 16;
/// The silence after which a transient device is dropped, and a passer-by may be when room is needed.
const GONE: Duration = Duration::from_secs(15 * 60);
/// The same for a device that has settled here.
const LONG_GONE: Duration = Duration::from_secs(30 * 24 * 3600);
/// A command that runs once is over by then, and so does not poll.
const FIRST_POLL: Duration = Duration::from_secs(15);

pub struct Fleet {
    pub central: Arc<Central>,
    own_profiles: Profiles,
    profiles: OnceLock<Arc<Profiles>>,
    configured: Mutex<HashMap<Address, PeripheralSettings>>,
    limit: usize,
    search: Duration,
    roster: Arc<dyn Roster>,
    /// Held while a change to the store is made here too, so that the two never disagree.
    store: Arc<tokio::sync::Mutex<Option<Store>>>,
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
            own_profiles: settings.profiles,
            profiles: OnceLock::new(),
            configured: Mutex::new(settings.peripherals),
            limit: settings.max_devices,
            search: settings.search,
            roster,
            store: Arc::new(store.into()),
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
        (self.profiles().choose(sighting.address, advertisement, None).map(|profile| profile.name.clone()))
            .or_else(|| standard_kind(&advertisement.service_uuids).map(|kind| kind.replace('_', " ")))
            .or_else(|| recognise(advertisement).map(|identity| identity.model.into()))
    }

    /// Runs for every advertisement, so a stranger's must cost next to nothing.
    pub fn hear(&self, sighting: &Sighting, news: bool) {
        if let Some(member) = self.member(sighting.address) {
            return member.hear(sighting, news);
        }
        if self.recognise(sighting).is_none() {
            return;
        }
        let mut inner = self.inner.lock();
        let sought = inner.sought.iter().any(|wanted| is_wanted(wanted, sighting.address, sighting.name()));
        let full = inner.unchosen >= self.limit;
        inner.turned_away |= full;
        // Phones send beacons, from a new address every few minutes.
        let passing = sighting.rotating
            && (inner.transient >= MAX_TRANSIENT
                || recognise(&sighting.advertisement).is_some_and(|it| it.kind == "beacon"));
        if inner.forgotten.contains(&sighting.address) || (!sought && (full || passing)) {
            return;
        }
        inner.unchosen += 1;
        inner.transient += usize::from(sighting.rotating);
        drop(inner);
        self.admit(self.newcomer(sighting));
    }

    /// A device that is not on the roster yet.
    pub fn newcomer(&self, sighting: &Sighting) -> Arc<Peripheral> {
        let peripheral = self.peripheral(Record::new(sighting.address));
        peripheral.with_state(|state| state.rotating = sighting.rotating);
        peripheral.hear(sighting, true);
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
        stranger().inspect(|sighting| self.hear(sighting, true));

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

    /// Makes a user's choice take effect, once it is safe on disk.
    pub async fn choose(&self, peripheral: Arc<Peripheral>, choice: Choice) -> Result<(), StoreError> {
        let address = peripheral.address();
        let record = match choice {
            Choice::Forgotten => Record { choice: Choice::Forgotten, ..Record::new(address) },
            _ => Record { choice: choice.clone(), ..peripheral.with_state(|state| state.record.clone()) },
        };
        let (_store, saved) = self.with_store(move |store| store.choose(&record)).await;
        saved?;
        if choice == Choice::Forgotten {
            self.forget(address);
        } else {
            self.inner.lock().forgotten.remove(&address);
            self.admit(peripheral).with_state(|state| (state.record.choice, state.redescribed) = (choice, true));
        }
        Ok(())
    }

    /// Takes in what is on disk, or what other processes have put there since the last call.
    pub async fn load(&self) -> Result<(), StoreError> {
        let configured: Vec<_> = self.configured.lock().keys().copied().collect();
        let changes = move |store: &mut Store| {
            let mut records = store.changes()?;
            let overruled =
                |record: &mut Record| record.choice == Choice::Forgotten && configured.contains(&record.address);
            if records.extract_if(.., overruled).count() > 0 {
                store.recall(&configured)?;
            }
            Ok(records)
        };
        let (_store, records) = self.with_store(changes).await;
        let mut records = records?;
        records.sort_by_key(|record| std::cmp::Reverse((record.description.settled, record.heard)));
        for record in records {
            let address = record.address;
            if record.choice == Choice::Forgotten {
                self.forget(address);
            } else if let Some(member) = self.member(address) {
                member.with_state(|state| state.merge(record, self.profiles(), Time::now()));
            } else {
                let peripheral = self.peripheral(record);
                let (chosen, known) = peripheral.with_state(|state| (self.is_chosen(state), state.is_recognised()));
                let mut inner = self.inner.lock();
                inner.forgotten.remove(&address);
                if chosen || (known && inner.unchosen < self.limit) {
                    inner.unchosen += usize::from(!chosen);
                    drop(inner);
                    self.admit(peripheral);
                }
            }
        }
        Ok(())
    }

    /// Adds the peripherals that the operator names and that have never been heard.
    pub fn admit_configured(&self) {
        let configured: Vec<_> = self.configured.lock().keys().copied().collect();
        for address in configured {
            self.inner.lock().forgotten.remove(&address);
            self.admit(self.peripheral(Record::new(address)));
        }
    }

    /// Follows a change in the operator's settings. Hellos are made anew, since they also tell of grants.
    pub async fn reconfigure(&self, peripherals: HashMap<Address, PeripheralSettings>) -> Result<(), StoreError> {
        let pinned = peripherals.values().filter_map(|settings| settings.profile.as_ref());
        for name in pinned.filter(|name| self.profiles().named(name).is_none()) {
            tracing::error!("there is no profile {name:?}; new profiles are read at the next start");
        }
        *self.configured.lock() = peripherals.clone();
        for member in self.members() {
            let (address, settings) =
                (member.address(), peripherals.get(&member.address()).cloned().unwrap_or_default());
            let (rescheduled, stays) = member.with_state(|state| {
                let rescheduled = state.settings.read_every != settings.read_every;
                state.reconfigure(settings, self.profiles());
                (rescheduled, self.is_chosen(state) || state.is_recognised())
            });
            if !stays {
                self.remove(address);
            } else if rescheduled {
                self.inner.lock().members.entry(address).and_modify(|entry| *entry = Member::new(member));
            }
        }
        let recalled: Vec<_> =
            self.inner.lock().forgotten.iter().filter(|it| peripherals.contains_key(it)).copied().collect();
        let (_store, outcome) =
            self.with_store(move |store| if recalled.is_empty() { Ok(()) } else { store.recall(&recalled) }).await;
        self.admit_configured();
        outcome
    }

    pub fn is_configured(&self, address: Address) -> bool {
        self.configured.lock().contains_key(&address)
    }

    /// Saves every device that has at least that much unsaved.
    pub async fn save(&self, at_least: Unsaved) -> Result<(), StoreError> {
        let take = |state: &mut State| {
            let due = state.unsaved >= at_least && !self.is_transient(state);
            due.then(|| {
                state.unsaved = Unsaved::Nothing;
                state.record.clone()
            })
        };
        let (members, records): (Vec<_>, Vec<_>) = self
            .members()
            .into_iter()
            .filter_map(|member| member.with_state(take).map(|record| (member, record)))
            .unzip();
        // Taken even with nothing to save, so that a save under way has ended when this one returns.
        let (_store, saved) =
            self.with_store(move |store| if records.is_empty() { Ok(()) } else { store.save(&records) }).await;
        saved.inspect_err(|_| {
            members
                .iter()
                .for_each(|member| member.with_state(|state| state.unsaved = state.unsaved.max(Unsaved::Numbers)));
        })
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

    /// The shipped ones are parsed when first needed, which on a machine without Bluetooth is never.
    fn profiles(&self) -> &Arc<Profiles> {
        self.profiles.get_or_init(|| Arc::new(self.own_profiles.clone().with_shipped()))
    }

    fn is_chosen(&self, state: &State) -> bool {
        state.record.is_added() || self.is_configured(state.record.address)
    }

    fn is_transient(&self, state: &State) -> bool {
        state.seems_to_rotate() && !self.is_chosen(state)
    }

    fn peripheral(&self, record: Record) -> Arc<Peripheral> {
        let settings = self.configured.lock().get(&record.address).cloned().unwrap_or_default();
        Peripheral::new(State::new(record, settings, self.profiles()), self.central.clone(), self.profiles().clone())
    }

    /// Returns the member with that address, which is an earlier one if there is one.
    fn admit(&self, peripheral: Arc<Peripheral>) -> Arc<Peripheral> {
        // Held until the roster has it, so that whoever finds it here can call it there.
        let mut inner = self.inner.lock();
        let member = inner.members.entry(peripheral.address()).or_insert_with(|| {
            let transient = peripheral.with_state(|state| self.is_transient(state));
            let host = peripheral.host();
            let minor = transient || host.hello().identity.kind == "beacon";
            self.roster.add(host, Listing { source: SOURCE, rank: if minor { 3 } else { 2 }, only: None });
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

    /// Does blocking work away from the radio's thread, and hands back the lock still held.
    async fn with_store<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> (OwnedMutexGuard<Option<Store>>, Result<T, StoreError>) {
        let mut store = self.store.clone().lock_owned().await;
        if store.is_none() {
            return (store, Ok(T::default()));
        }
        let task = tokio::task::spawn_blocking(move || {
            let result = store.as_mut().map_or(Ok(T::default()), work);
            (store, result)
        });
        task.await.expect("the store does not panic")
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

/// The gateway's rule: the exact id, or the exact name but for case and outer spaces.
pub fn is_wanted(wanted: &str, address: Address, name: &str) -> bool {
    let folded = |text: &'_ str| text.trim().to_lowercase();
    wanted.parse() == Ok(address) || (!name.is_empty() && folded(wanted) == folded(name))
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
