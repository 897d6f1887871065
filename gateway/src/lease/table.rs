//! The leases of all owners, and of each.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_protocol::DeviceId;
use bmahs_source::Actor;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Lease;
use crate::directory::DeviceHandle;

/// The operator waits this long for a device to answer a release.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(1100);

#[derive(Default)]
pub struct LeaseTable {
    owners: AllOwners,
}

type AllOwners = Arc<Mutex<Vec<Weak<OwnerLeases>>>>;

/// One owner's leases. There is one for each device that the owner has called, held or not.
pub(crate) struct OwnerLeases {
    owner: Arc<str>,
    /// The owner waits this long for the reply to an `occupy`.
    pub(super) call_timeout: Duration,
    by_device: Mutex<HashMap<DeviceId, Arc<Lease>>>,
    all_owners: AllOwners,
}

impl LeaseTable {
    /// Returns the devices that are held, each with its holder and the time until it is given back as idle.
    pub fn holders(&self) -> HashMap<DeviceId, (Arc<str>, Duration)> {
        let mut holders = HashMap::new();
        for leases in self.owners() {
            for lease in leases.all() {
                if !lease.has_device_left()
                    && let Some(idle_deadline) = lease.state.lock().idle_deadline()
                {
                    let time_left = idle_deadline.saturating_duration_since(Instant::now());
                    holders.insert(lease.device.id.clone(), (lease.owner.clone(), time_left));
                }
            }
        }
        holders
    }

    /// Returns for each device who has used it, among the owners that are still in the table.
    pub fn actors(&self) -> HashMap<DeviceId, Vec<Arc<Actor>>> {
        let mut actors = HashMap::<_, Vec<_>>::new();
        for leases in self.owners() {
            for lease in leases.all() {
                if let Some(actor) = &*lease.actor.lock() {
                    actors.entry(lease.device.id.clone()).or_default().push(actor.clone());
                }
            }
        }
        actors
    }

    /// Gives back every owner's lease on a device, because the operator asked for it.
    pub async fn release_all(&self, id: &str) {
        let leases: Vec<_> = self.owners().iter().filter_map(|leases| leases.get(id)).collect();
        join_all(leases.iter().map(|lease| lease.give_back("the operator asked for it", RELEASE_TIMEOUT))).await;
    }

    /// Gives back the lease that `owner` has on a device, unless a call is using it.
    pub(crate) async fn release_if_unused(&self, owner: &str, id: &str) {
        for leases in self.owners() {
            if *leases.owner == *owner
                && let Some(lease) = leases.get(id)
                && lease.is_held()
            {
                lease
                    .give_back_if("a rule of its owner needed it", RELEASE_TIMEOUT, |state| state.running_calls == 0)
                    .await;
            }
        }
    }

    /// Returns the leases of a new owner. They stay in the table until they are dropped.
    pub(crate) fn add_owner(&self, owner: Arc<str>, call_timeout: Duration) -> Arc<OwnerLeases> {
        let leases =
            Arc::new(OwnerLeases { owner, call_timeout, by_device: Mutex::default(), all_owners: self.owners.clone() });
        let mut owners = self.owners.lock();
        owners.retain(|leases| leases.strong_count() > 0);
        owners.push(Arc::downgrade(&leases));
        leases
    }

    fn owners(&self) -> Vec<Arc<OwnerLeases>> {
        self.owners.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl OwnerLeases {
    /// Returns the lease on `device`. A device that has left and come back has another link, and gets another lease.
    pub fn get_or_create(self: &Arc<Self>, device: &DeviceHandle) -> Arc<Lease> {
        let mut leases = self.by_device.lock();
        if let Some(lease) = leases.get(&device.id)
            && Arc::ptr_eq(&lease.device.link, &device.link)
        {
            return lease.clone();
        }
        // Clearing up only when the map would have to grow keeps the cost of a call flat.
        if leases.len() == leases.capacity() {
            leases.retain(|_, lease| lease.is_held() || !lease.has_device_left());
        }
        let lease = Lease::new(device.clone(), self.owner.clone(), Arc::downgrade(self));
        if lease.has_device_left() {
            return lease;
        }
        let earlier = leases.insert(device.id.clone(), lease.clone());
        drop(leases);
        if let Some(earlier) = earlier {
            earlier.pass_to(&lease);
        }
        lease
    }

    pub fn get(&self, id: &str) -> Option<Arc<Lease>> {
        self.by_device.lock().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.by_device.lock().values().cloned().collect()
    }

    /// Returns true if another owner with the same agent id has claimed the device. All runs of `ctl` have one id.
    pub(super) fn has_namesake_on(self: &Arc<Self>, id: &str) -> bool {
        let owners: Vec<_> = self.all_owners.lock().iter().filter_map(Weak::upgrade).collect();
        let mut namesakes = owners.iter().filter(|other| other.owner == self.owner && !Arc::ptr_eq(other, self));
        namesakes.any(|other| other.get(id).is_some_and(|lease| lease.is_claimed()))
    }

    pub fn any_is_held(&self) -> bool {
        self.by_device.lock().values().any(|lease| lease.is_held())
    }
}
