//! The radios and their devices, as a source of devices for the gateway.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, OnceLock, Weak},
    thread,
    time::Instant,
};

use bmahs_ble_decode::{Address, Key};
use bmahs_device::async_trait;
use bmahs_protocol::{Code, DeviceId, Failure};
use bmahs_source::{Hosted, KeptName, KeyTrial, Listing, Priority, Provider, Roster, history::Archive};
use parking_lot::Mutex;
use tokio::{runtime, sync::SetOnce, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    PeripheralSettings, SOURCE, Settings,
    central::{Central, SEARCH_TIMEOUT, Status},
    fleet::{Fleet, StoreWarnings},
    guard::Guard,
    pacing::Pacing,
    profile::ProfilePaths,
    radio::{NamedRadio, Radio},
    record::Choice,
    store::StoreArchive,
};

/// This is the device that stands for the adapter itself, beside the peripherals.
pub trait AdapterDevice: Send + Sync {
    /// Makes the device, which reaches the radio and the peripherals through `fleet`.
    fn host(&self, fleet: Arc<Fleet>) -> Hosted;
    /// Returns the operations that are tools of their own while the radio scans, if the adapter is pinned. The first
    /// is one in any case.
    fn listed(&self) -> &'static [&'static str];
}

/// A bridge runs the radios, and keeps the peripherals that they hear on the gateway's roster.
pub struct Bridge {
    adapter: Option<Arc<dyn AdapterDevice>>,
    central: Arc<Central>,
    settings: Settings,
    runtime: runtime::Handle,
    /// This is set once the devices known from the start are on the roster.
    fleet: Arc<SetOnce<Arc<Fleet>>>,
    /// This is cancelled when the bridge is dropped, which ends its task and its thread.
    dropped: CancellationToken,
    _cancel_on_drop: DropGuard,
}

impl Bridge {
    /// Gives the radios a thread of their own, so that neither a busy band nor a blocked system call holds up the caller.
    pub fn new(radios: Vec<NamedRadio>, settings: Settings) -> io::Result<Self> {
        let central = Arc::new(OnceLock::new());
        let runtime = paced_runtime(central.clone())?;
        let bridge = Self::with_radios(radios, settings, runtime.handle().clone());
        _ = central.set(Arc::downgrade(&bridge.central));
        let dropped = bridge.dropped.clone();
        thread::Builder::new().name("ble".into()).spawn(move || runtime.block_on(dropped.cancelled()))?;
        Ok(bridge)
    }

    /// Runs one adapter on the given runtime, such as a test's with its clock paused.
    pub fn on_runtime(radio: Arc<dyn Radio>, settings: Settings, runtime: runtime::Handle) -> Self {
        Self::with_radios(vec![NamedRadio::adapter(radio)], settings, runtime)
    }

    /// Runs several radios on the given runtime.
    pub fn with_radios(radios: Vec<NamedRadio>, settings: Settings, runtime: runtime::Handle) -> Self {
        let central = Central::new(radios, settings.guard.clone(), settings.bonds.clone(), runtime.clone());
        let dropped = CancellationToken::new();
        Self {
            adapter: None,
            central,
            settings,
            runtime,
            fleet: Arc::default(),
            _cancel_on_drop: dropped.clone().drop_guard(),
            dropped,
        }
    }

    /// Offers the adapter as a device too. Without this, only peripherals are devices.
    pub fn with_adapter(self, adapter: impl AdapterDevice + 'static) -> Self {
        Self { adapter: Some(Arc::new(adapter)), ..self }
    }

    /// Makes these the radios. One that is left out has let go of everything when this returns.
    pub async fn set_radios(&self, radios: Vec<NamedRadio>) {
        self.central.set_radios(radios).await;
    }

    /// Closes the idle links of the radio with that key. Returns false if it is down, or has a link that is in use.
    pub async fn vacate(&self, key: &str) -> bool {
        self.central.vacate(key).await
    }

    /// Takes up the operator's new grants, settings for single peripherals, and paths of profiles.
    pub async fn reconfigure(
        &self,
        guard: Guard,
        peripherals: HashMap<Address, PeripheralSettings>,
        paths: ProfilePaths,
    ) {
        self.central.set_guard(guard);
        let fleet = self.fleet.wait().await;
        StoreWarnings::default().report(fleet.reconfigure(peripherals, paths).await);
    }
}

#[async_trait]
impl Provider for Bridge {
    fn start(&self, roster: Arc<dyn Roster>) {
        let task = run(self.central.clone(), self.settings.clone(), self.adapter.clone(), roster, self.fleet.clone());
        self.runtime.spawn(self.dropped.clone().run_until_cancelled_owned(task));
    }

    async fn ready(&self) {
        self.fleet.wait().await;
    }

    async fn catch_up(&self) -> bool {
        // A radio may be slow to start, and is waited for only if there is something to take up.
        if self.fleet.get().is_none() && !self.settings.profiles.is_stale() {
            return true;
        }
        let fleet = self.fleet.wait().await;
        fleet.follow_profiles().await;
        fleet.has_sound_profiles()
    }

    async fn look_for(&self, wanted: &str) {
        let search = async {
            let fleet = self.fleet.wait().await;
            // It may have been added a moment ago, by another process.
            _ = fleet.load().await;
            fleet.follow_profiles().await;
            fleet.look_for(wanted).await;
        };
        _ = timeout(SEARCH_TIMEOUT + Fleet::SYNC_INTERVAL, search).await;
    }

    async fn all_found(&self) {
        // With a real radio, another peripheral may be heard at any time.
        if !self.settings.search.is_zero() && self.central.ready().await.is_ok() {
            std::future::pending::<()>().await;
        }
    }

    async fn identify(&self, id: &DeviceId) -> Result<(), Failure> {
        let Ok(address) = id.parse() else { return Ok(()) };
        match self.fleet.wait().await.member(address) {
            Some(member) => member.await_recognition().await,
            None => Ok(()),
        }
    }

    async fn namesakes_heard(&self) {
        self.central.namesakes_heard(self.settings.search).await;
    }

    async fn try_key(&self, id: &str, key: &str) -> Result<Option<KeyTrial>, Failure> {
        let Some(address) = Address::from_device_id(id) else { return Ok(None) };
        let key = key.parse::<Key>().map_err(|error| Failure::bad_arg(format!("That is no key: {error}.")))?;
        self.fleet.wait().await.try_key(address, key).await.map(Some)
    }

    async fn forget(&self, id: &str) -> Result<bool, Failure> {
        let Some(address) = Address::from_device_id(id) else { return Ok(false) };
        match self.fleet.wait().await.erase(address).await {
            // With no store, as when the radio is off, nothing has been erased and nothing will be remembered.
            // A demo has a past in place of a store, and all else that it knew was in memory.
            Ok(()) => Ok(self.settings.store.is_some() || self.settings.past.is_some()),
            Err(error) => Err(Failure::new(Code::BadState, format!("Its readings could not be erased: {error}"))),
        }
    }

    async fn kept_names(&self) -> Vec<KeptName> {
        let mut names = Vec::new();
        for member in self.fleet.wait().await.members() {
            let choice = member.read_state(|state| state.record().choice.clone());
            if let Choice::Added { name: Some(name), is_named_by_agent } = choice {
                names.push(KeptName { id: member.address().device_id(), name, is_by_agent: is_named_by_agent });
            }
        }
        names
    }

    async fn drop_kept_name(&self, id: &str) {
        let fleet = self.fleet.wait().await;
        if let Some(member) = Address::from_device_id(id).and_then(|address| fleet.member(address)) {
            let unnamed = Choice::Added { name: None, is_named_by_agent: false };
            StoreWarnings::default().report(fleet.choose(member, unnamed).await);
        }
    }

    fn archive(&self) -> Option<Arc<dyn Archive>> {
        if let Some(past) = &self.settings.past {
            return Some(Arc::new(past.clone()));
        }
        Some(Arc::new(StoreArchive(self.settings.store.clone()?)))
    }

    async fn stop(&self) {
        let save = async {
            if let Some(fleet) = self.fleet.get() {
                fleet.save_everything().await;
            }
        };
        tokio::join!(self.central.close(), save);
    }
}

/// Makes the runtime for the radios' thread. The central needs that runtime, and so comes later.
fn paced_runtime(central: Arc<OnceLock<Weak<Central>>>) -> io::Result<runtime::Runtime> {
    let pacing = Arc::new(Mutex::new(Pacing::new(Instant::now())));
    let begin_work = {
        let pacing = pacing.clone();
        move || pacing.lock().begin_work(Instant::now())
    };
    let end_work = move || {
        let can_pause = || central.get().and_then(Weak::upgrade).is_some_and(|central| central.can_be_paced());
        let pause = pacing.lock().end_work(Instant::now(), can_pause);
        thread::sleep(pause);
    };
    runtime::Builder::new_current_thread().enable_all().on_thread_unpark(begin_work).on_thread_park(end_work).build()
}

/// Loads the known devices, then scans and keeps the roster up to date until the central is closed.
async fn run(
    central: Arc<Central>,
    settings: Settings,
    adapter: Option<Arc<dyn AdapterDevice>>,
    roster: Arc<dyn Roster>,
    loaded: Arc<SetOnce<Arc<Fleet>>>,
) {
    let fleet = Arc::new(Fleet::new(central.clone(), settings, roster.clone()));
    let adapter = adapter.map(|adapter| (adapter.host(fleet.clone()), adapter.listed()));
    let list_adapter = |is_scanning| {
        if let Some((hosted, listed)) = &adapter {
            let only = if is_scanning { *listed } else { &[] };
            let only_if_pinned = listed.get(1..).unwrap_or_default();
            let listing =
                Listing { source: SOURCE, priority: Priority::Chosen, rank: 1, only: Some(only), only_if_pinned };
            roster.add(hosted.clone(), listing);
        }
    };
    let mut warnings = StoreWarnings::default();
    warnings.report(fleet.load().await);
    fleet.admit_configured();
    list_adapter(false);

    let mut status_updates = central.status_updates();
    let follow_status = async {
        let mut was_scanning = false;
        while status_updates.changed().await.is_ok() {
            let status = central.overall_status();
            let is_scanning = status.since().is_some();
            if is_scanning != was_scanning {
                list_adapter(is_scanning);
                was_scanning = is_scanning;
            }
            if status != Status::Starting {
                _ = loaded.set(fleet.clone());
            }
        }
    };
    tokio::select! {
        biased;
        () = follow_status => {}
        () = fleet.listen() => {}
        () = fleet.run_upkeep(warnings) => {}
        () = fleet.watch_profiles() => {}
    }
}
