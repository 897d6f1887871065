//! The leases of all owners.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_protocol::DeviceId;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Leases;

/// How long the operator waits for a device to answer a release.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(1100);

#[derive(Default)]
pub struct LeaseTable {
    owners: Mutex<Vec<Weak<Leases>>>,
}

impl LeaseTable {
    /// Returns the leases of a new owner. They stay in the table until they are dropped.
    pub fn add_owner(&self, owner: Arc<str>) -> Arc<Leases> {
        let leases = Leases::new(owner);
        let mut owners = self.owners.lock();
        owners.retain(|leases| leases.strong_count() > 0);
        owners.push(Arc::downgrade(&leases));
        leases
    }

    /// Returns the devices that are held, each with its holder and the time until it is given back as idle.
    pub fn holders(&self) -> HashMap<DeviceId, (Arc<str>, Duration)> {
        let mut holders = HashMap::new();
        for leases in self.owners() {
            for lease in leases.all() {
                if !lease.peer.link.gone.is_cancelled()
                    && let Some(time_left) = lease.time_left()
                {
                    holders.insert(lease.peer.id.clone(), (lease.owner.clone(), time_left));
                }
            }
        }
        holders
    }

    /// Gives back every owner's lease on a device, because the operator asked for it.
    pub async fn release_all(&self, id: &str) {
        let leases: Vec<_> = self.owners().iter().filter_map(|leases| leases.get(id)).collect();
        join_all(leases.iter().map(|lease| lease.give_back("the operator asked for it", RELEASE_TIMEOUT))).await;
    }

    fn owners(&self) -> Vec<Arc<Leases>> {
        self.owners.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
