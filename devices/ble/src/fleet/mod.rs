//! Which peripherals are devices, and keeping them on the roster.
//!
//! A peripheral that is a device is a *member*. It is *chosen* if a user added it or the configuration names it, and
//! otherwise it became a member by being recognised. One that is not chosen is *transient* if its address rotates,
//! since it then returns as a new one every quarter of an hour.

mod admission;
mod disk;
mod eviction;
mod key;
mod listing;
mod polling;
mod reload;
mod search;
mod upkeep;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bmahs_ble_decode::Address;
use bmahs_source::{Hosted, Listing, Roster};
use parking_lot::Mutex;

use self::polling::PollingTask;
pub(crate) use self::upkeep::StoreWarnings;
use crate::{
    PeripheralSettings, Settings,
    central::Central,
    device::{FleetResources, Peripheral, PeripheralState},
    record::PeripheralRecord,
    store::{SharedStore, Store},
};

/// A peripheral that has been silent for this long is taken to have left, unless it is known to live here.
const ABSENCE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The peripherals that are devices.
pub struct Fleet {
    pub central: Arc<Central>,
    resources: Arc<FleetResources>,
    roster: Arc<dyn Roster>,
    membership: Mutex<Membership>,
    /// These are the peripherals that the configuration names.
    configured: Mutex<HashMap<Address, PeripheralSettings>>,
    /// Only one change of the profiles is made at a time.
    profiles_lock: tokio::sync::Mutex<()>,
    /// No more than this many peripherals become members merely by being recognised.
    max_unchosen: usize,
    /// A call for an unknown id or name listens this long for it.
    search_timeout: Duration,
}

#[derive(Default)]
struct Membership {
    members: HashMap<Address, FleetMember>,
    forgotten: HashSet<Address>,
    /// Callers are waiting for these ids and names, which are let in past any limit.
    searches: Vec<Arc<str>>,
    /// Both counts are made anew at each eviction, and not for each advertisement.
    unchosen_count: usize,
    transient_count: usize,
    /// A newcomer has found no room since the last eviction.
    was_full: bool,
}

struct FleetMember {
    peripheral: Arc<Peripheral>,
    hosted: Hosted,
    /// The roster was last given this.
    listing: Listing,
    polling: Option<PollingTask>,
}

impl Fleet {
    pub(crate) fn new(central: Arc<Central>, settings: Settings, roster: Arc<dyn Roster>) -> Self {
        let store = settings.store.map(|path| Store::new(path, settings.max_devices));
        let resources = FleetResources {
            profiles: Mutex::new(Arc::new(settings.profiles)),
            has_store: store.is_some(),
            store: SharedStore::new(store),
            history: roster.history(),
        };
        Self {
            central,
            resources: Arc::new(resources),
            roster,
            membership: Mutex::default(),
            configured: Mutex::new(settings.peripherals),
            profiles_lock: tokio::sync::Mutex::default(),
            max_unchosen: settings.max_devices,
            search_timeout: settings.search,
        }
    }

    pub fn member(&self, address: Address) -> Option<Arc<Peripheral>> {
        self.membership.lock().members.get(&address).map(|member| member.peripheral.clone())
    }

    pub fn members(&self) -> Vec<Arc<Peripheral>> {
        self.membership.lock().members.values().map(|member| member.peripheral.clone()).collect()
    }

    pub fn is_forgotten(&self, address: Address) -> bool {
        self.membership.lock().forgotten.contains(&address)
    }

    pub fn is_configured(&self, address: Address) -> bool {
        self.configured.lock().contains_key(&address)
    }

    fn configured_addresses(&self) -> Vec<Address> {
        self.configured.lock().keys().copied().collect()
    }

    fn settings_of(&self, address: Address) -> PeripheralSettings {
        self.configured.lock().get(&address).cloned().unwrap_or_default()
    }

    fn is_chosen(&self, state: &PeripheralState) -> bool {
        state.record().is_added() || self.is_configured(state.record().address)
    }

    fn is_transient(&self, state: &PeripheralState) -> bool {
        state.seems_to_rotate() && !self.is_chosen(state)
    }

    fn new_state(&self, record: PeripheralRecord) -> PeripheralState {
        let settings = self.settings_of(record.address);
        PeripheralState::new(record, settings, &self.profiles())
    }

    /// Makes a device, which is not a member until it is admitted.
    fn new_peripheral(&self, state: PeripheralState) -> Arc<Peripheral> {
        Peripheral::new(state, self.central.clone(), self.resources.clone())
    }
}
