//! All of one owner's leases.

use std::{collections::HashMap, sync::Arc};

use bmahs_protocol::DeviceId;
use parking_lot::Mutex;

use super::Lease;
use crate::directory::DeviceHandle;

/// One for each device that the owner has called, held or not.
pub struct Leases {
    owner: Arc<str>,
    by_device: Mutex<HashMap<DeviceId, Arc<Lease>>>,
}

impl Leases {
    pub(super) fn new(owner: Arc<str>) -> Arc<Self> {
        Arc::new(Self { owner, by_device: Mutex::default() })
    }

    /// A device that has left and come back is another peer, and gets another lease.
    pub fn of(self: &Arc<Self>, peer: &DeviceHandle) -> Arc<Lease> {
        let mut leases = self.by_device.lock();
        if let Some(lease) = leases.get(&peer.id).filter(|lease| Arc::ptr_eq(&lease.peer.link, &peer.link)) {
            return lease.clone();
        }
        if leases.len() == leases.capacity() {
            leases.retain(|_, lease| lease.is_held() || !lease.peer.link.gone.is_cancelled());
        }
        let lease = Lease::new(peer.clone(), self.owner.clone(), Arc::downgrade(self));
        let earlier = if peer.link.gone.is_cancelled() { None } else { leases.insert(peer.id.clone(), lease.clone()) };
        drop(leases);
        earlier.inspect(|earlier| earlier.pass_to(&lease));
        lease
    }

    pub fn get(&self, id: &str) -> Option<Arc<Lease>> {
        self.by_device.lock().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.by_device.lock().values().cloned().collect()
    }

    pub fn any_is_held(&self) -> bool {
        self.by_device.lock().values().any(|lease| lease.is_held())
    }
}
