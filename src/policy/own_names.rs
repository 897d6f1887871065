//! What each device calls itself. A rule may use such a name to restrict a device, and never to allow it anything.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
};

use bmahs_protocol::DeviceId;
use bmahs_source::LocalDevice;
use parking_lot::RwLock;

use crate::text;

/// Nobody types a longer name into a rule, and a device must not fill the memory with one.
const MAX_NAME: usize = 256;

/// The registry writes this table and every policy reads it. It has a lock of its own, because policy is consulted
/// both with and without the registry's lock, and from the radio's thread.
#[derive(Clone, Default)]
pub struct OwnNames(Arc<RwLock<HashMap<DeviceId, Named>>>);

struct Named {
    name: Box<str>,
    /// A device in this process may have names beside the one in its hello, which change without a new hello.
    device: Option<Weak<dyn LocalDevice>>,
}

impl OwnNames {
    pub fn set(&self, id: &DeviceId, name: &str, device: Option<&Arc<dyn LocalDevice>>) {
        let name = text::cut(name.trim(), MAX_NAME).into();
        self.0.write().insert(id.clone(), Named { name, device: device.map(Arc::downgrade) });
    }

    pub fn of(&self, id: &str) -> Vec<String> {
        let (name, device) = match self.0.read().get(id) {
            Some(named) => (named.name.to_string(), named.device.as_ref().and_then(Weak::upgrade)),
            None => return Vec::new(),
        };
        let mut names = vec![name];
        if let Some(device) = device {
            names.extend(device.other_names());
        }
        names
    }

    /// Returns the number of devices that have a name here.
    pub fn count(&self) -> usize {
        self.0.read().len()
    }

    pub fn retain(&self, is_kept: impl Fn(&DeviceId) -> bool) {
        self.0.write().retain(|id, _| is_kept(id));
    }
}

impl fmt::Debug for OwnNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnNames").finish_non_exhaustive()
    }
}
