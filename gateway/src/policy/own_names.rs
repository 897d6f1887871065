//! What each device calls itself. A rule may use such a name to restrict a device, and never to allow it anything.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, OnceLock, Weak},
};

use bmahs_protocol::DeviceId;
use bmahs_source::LocalDevice;
use parking_lot::RwLock;

use crate::{PeripheralIds, text};

/// Nobody types a longer name into a rule, and a device must not fill the memory with one.
const MAX_NAME_BYTES: usize = 256;

/// The registry writes this table and every policy reads it. It has a lock of its own, because policy is consulted
/// both with and without the registry's lock, and from the radio's thread.
#[derive(Clone, Default)]
pub struct OwnNames {
    table: Arc<RwLock<HashMap<DeviceId, OwnName>>>,
    /// In a bridge, the published ids end in this.
    via: Arc<OnceLock<String>>,
}

struct OwnName {
    name: Box<str>,
    /// A device in this process may have names beside the one in its hello, which change without a new hello.
    device: Option<Weak<dyn LocalDevice>>,
}

impl OwnNames {
    pub fn set(&self, id: &DeviceId, name: &str, device: Option<&Arc<dyn LocalDevice>>) {
        let name = text::cut(name.trim(), MAX_NAME_BYTES).into();
        self.table.write().insert(id.clone(), OwnName { name, device: device.map(Arc::downgrade) });
    }

    /// Returns all that the device with this id calls itself.
    pub(super) fn of(&self, id: &str, peripheral_ids: &dyn PeripheralIds) -> Vec<String> {
        let table = self.table.read();
        let Some(entry) = table.get(id) else { return Vec::new() };
        let mut names = vec![entry.name.to_string()];
        let device = entry.device.as_ref().and_then(Weak::upgrade);
        // The device takes locks of its own.
        drop(table);
        if let Some(device) = device {
            names.extend(device.other_names());
        }
        if let Some(via) = self.via.get()
            && peripheral_ids.is_peripheral(id)
        {
            names.push(published_id(id, via).to_string());
        }
        names
    }

    /// Makes the id under which a bridge publishes each peripheral one of its names.
    pub fn publish_via(&self, via: &str) {
        self.via.get_or_init(|| via.to_owned());
    }

    /// Returns the ids of the devices that have `name` as their id or their name.
    pub(super) fn ids_called(&self, name: &str) -> Vec<DeviceId> {
        let name = text::fold(name);
        let mut ids = Vec::new();
        for (id, entry) in self.table.read().iter() {
            if text::fold(id) == name || text::fold(&entry.name) == name {
                ids.push(id.clone());
            }
        }
        ids
    }

    /// Returns the number of devices that have a name here.
    pub fn count(&self) -> usize {
        self.table.read().len()
    }

    pub fn retain(&self, is_kept: impl Fn(&DeviceId) -> bool) {
        self.table.write().retain(|id, _| is_kept(id));
    }
}

/// Returns the id under which a bridge publishes a peripheral.
pub fn published_id(id: &str, via: &str) -> DeviceId {
    DeviceId::from_name(&format!("{id}-via-{via}"))
}

impl fmt::Debug for OwnNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnNames").finish_non_exhaustive()
    }
}
