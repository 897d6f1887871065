//! One radio and its devices, as a source of devices for the gateway.

use std::{collections::HashMap, io, sync::Arc, thread, time::Duration};

use bmahs_ble_decode::Address;
use bmahs_device::async_trait;
use bmahs_protocol::{DeviceId, Failure};
use bmahs_source::{Hosted, Listing, Provider, Roster};
use tokio::{
    runtime,
    sync::SetOnce,
    time::{Instant, sleep},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    PeripheralSettings, SOURCE, Settings,
    central::{Central, SEARCH},
    clock::Time,
    device::Unsaved,
    fleet::Fleet,
    guard::Guard,
    profile::Places,
    radio::Radio,
};

/// How often news is saved, and what other processes saved is taken in.
const SYNC_EVERY: Duration = Duration::from_secs(2);
const SAVE_NUMBERS_EVERY: Duration = Duration::from_secs(60);
const SAVE_HISTORY_EVERY: Duration = Duration::from_secs(300);
const PROFILES_EVERY: Duration = Duration::from_millis(500);
/// A longer wait between two rounds means that the machine slept.
const LONGEST_ROUND: Duration = Duration::from_secs(60);

/// The device that stands for the adapter itself, beside the peripherals.
pub trait AdapterDevice: Send + Sync {
    /// Makes the device, which reaches the radio and the peripherals through `fleet`.
    fn host(&self, fleet: Arc<Fleet>) -> Hosted;
    /// Returns the operations that are tools of their own while the radio scans.
    fn listed(&self) -> &'static [&'static str];
}

pub struct Bridge {
    adapter: Option<Arc<dyn AdapterDevice>>,
    central: Arc<Central>,
    settings: Settings,
    runtime: runtime::Handle,
    /// Set once the devices known from the start are on the roster.
    fleet: Arc<SetOnce<Arc<Fleet>>>,
    dropped: CancellationToken,
    _drop: DropGuard,
}

impl Bridge {
    /// Gives the radio a thread of its own, so that neither a busy band nor a blocked system call holds up the caller.
    pub fn new(radio: Arc<dyn Radio>, settings: Settings) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let bridge = Self::on_runtime(radio, settings, runtime.handle().clone());
        let dropped = bridge.dropped.clone();
        thread::Builder::new().name("ble".into()).spawn(move || runtime.block_on(dropped.cancelled()))?;
        Ok(bridge)
    }

    /// Runs on the given runtime, such as a test's with its clock paused.
    pub fn on_runtime(radio: Arc<dyn Radio>, settings: Settings, runtime: runtime::Handle) -> Self {
        let central = Central::new(radio, settings.guard.clone(), runtime.clone());
        let dropped = CancellationToken::new();
        Self {
            adapter: None,
            central,
            settings,
            runtime,
            fleet: Arc::default(),
            _drop: dropped.clone().drop_guard(),
            dropped,
        }
    }

    /// Offers the adapter as a device too. Without this, only peripherals are devices.
    pub fn with_adapter(self, adapter: impl AdapterDevice + 'static) -> Self {
        Self { adapter: Some(Arc::new(adapter)), ..self }
    }

    /// Takes up the operator's new grants, settings for single peripherals, and places of profiles.
    pub async fn reconfigure(&self, guard: Guard, peripherals: HashMap<Address, PeripheralSettings>, places: Places) {
        self.central.set_guard(guard);
        Complaints::default().note(self.fleet.wait().await.reconfigure(peripherals, places).await);
    }
}

#[async_trait]
impl Provider for Bridge {
    fn start(&self, roster: Arc<dyn Roster>) {
        let (central, settings, loaded) = (self.central.clone(), self.settings.clone(), self.fleet.clone());
        let adapter = self.adapter.clone();
        self.runtime.spawn(self.dropped.clone().run_until_cancelled_owned(async move {
            let fleet = Arc::new(Fleet::new(central.clone(), settings, roster.clone()));
            let adapter = adapter.map(|adapter| (adapter.host(fleet.clone()), adapter.listed()));
            let list_adapter = |is_scanning| {
                if let Some((host, listed)) = &adapter {
                    let only = if is_scanning { *listed } else { &[] };
                    roster.add(host.clone(), Listing { source: SOURCE, rank: 1, only: Some(only) });
                }
            };
            let mut complaints = Complaints::default();
            complaints.note(fleet.load().await);
            fleet.admit_configured();
            list_adapter(false);

            let follow_radio = async {
                let (mut status, mut listed) = (central.status(), false);
                while status.changed().await.is_ok() {
                    let scanning = status.borrow_and_update().since().is_some();
                    if std::mem::replace(&mut listed, scanning) != scanning {
                        list_adapter(scanning);
                    }
                    _ = loaded.set(fleet.clone());
                }
            };
            tokio::select! {
                biased;
                () = follow_radio => {}
                () = central.scan(|report| fleet.take(report)) => {}
                () = keep_house(&fleet, complaints) => {}
                () = follow_profiles(&fleet) => {}
            }
        }));
    }

    async fn ready(&self) {
        self.fleet.wait().await;
    }

    async fn look_for(&self, wanted: &str) {
        _ = tokio::time::timeout(SEARCH + SYNC_EVERY, async {
            let fleet = self.fleet.wait().await;
            // It may have been added a moment ago, by another process.
            _ = fleet.load().await;
            fleet.follow_profiles().await;
            fleet.look_for(wanted).await;
        })
        .await;
    }

    async fn all_found(&self) {
        // With a real radio, another peripheral may be heard at any time.
        if !self.settings.search.is_zero() && self.central.ready().await.is_ok() {
            std::future::pending().await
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

    async fn stop(&self) {
        let save = async {
            if let Some(fleet) = self.fleet.get() {
                Complaints::default().note(fleet.save(Unsaved::Numbers).await.and(fleet.save_history().await));
            }
        };
        tokio::join!(self.central.close(), save);
    }
}

async fn keep_house(fleet: &Fleet, mut complaints: Complaints) {
    let (mut saved, mut history_saved) = (Instant::now(), Instant::now());
    let (mut last, mut listening_since) = (Time::now(), Time::now());
    loop {
        sleep(SYNC_EVERY).await;
        let now = Time::now();
        let round = std::mem::replace(&mut last, now).age(now);
        if round > LONGEST_ROUND || fleet.central.fault().is_some() {
            listening_since = now;
        }
        fleet.members().iter().for_each(|member| member.with_state(|state| state.hold(round, listening_since, now)));
        let everything = saved.elapsed() >= SAVE_NUMBERS_EVERY;
        if everything {
            saved = Instant::now();
        }
        complaints.note(fleet.load().await);
        fleet.tidy(Time::now());
        complaints.note(fleet.save(if everything { Unsaved::Numbers } else { Unsaved::News }).await);
        if everything && history_saved.elapsed() >= SAVE_HISTORY_EVERY {
            history_saved = saved;
            complaints.note(fleet.save_history().await);
        }
    }
}

async fn follow_profiles(fleet: &Fleet) {
    loop {
        sleep(PROFILES_EVERY).await;
        fleet.follow_profiles().await;
    }
}

/// A store that fails costs only the memory of past runs, so it is reported once and the bridge goes on.
#[derive(Default)]
struct Complaints(Option<String>);

impl Complaints {
    fn note(&mut self, outcome: Result<(), impl ToString>) {
        if let Err(error) = outcome.map_err(|error| error.to_string())
            && self.0.as_ref() != Some(&error)
        {
            tracing::warn!("Bluetooth readings are not being kept: {error}");
            self.0 = Some(error);
        }
    }
}
