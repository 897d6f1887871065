//! Asking devices whether another program still holds them. One that does not announce itself never says so unasked.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_device::Progress;
use bmahs_gateway::{
    registry::Entry,
    session::{CallArgs, CallTarget, Intent, Session},
};
use bmahs_protocol::{DeviceId, Fields, Hello, common};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::calls::find_device;

/// A check that is older than this counts for nothing, and is forgotten.
const MAX_CHECK_AGE: Duration = Duration::from_secs(60);

/// Remembers when each device was last asked.
#[derive(Default)]
pub(super) struct HolderChecks(Mutex<HashMap<DeviceId, Instant>>);

impl HolderChecks {
    /// Asks a device that counts as held who holds it, unless it has been asked within `max_age`. It does not wait.
    pub fn check_if_due(&self, viewer: &Arc<Session>, id: &str, max_age: Duration) {
        let Ok(device) = find_device(viewer, id) else { return };
        if !device.entry(is_held).unwrap_or(false) {
            return;
        }
        let mut checked_at = self.0.lock();
        if checked_at.get(id).is_some_and(|time| time.elapsed() < max_age) {
            return;
        }
        checked_at.retain(|_, time| time.elapsed() < MAX_CHECK_AGE);
        checked_at.insert(device.id.clone(), Instant::now());

        let viewer = viewer.clone();
        tokio::spawn(async move {
            let context = viewer.context(Progress::default());
            let target = CallTarget::Resolved(&device);
            viewer.call(target, common::WHO, CallArgs::Json(&Fields::new()), Intent::Look, &context).await;
        });
    }
}

fn is_held(entry: &Entry) -> bool {
    entry.status.holder.is_some() && entry.hello.as_deref().is_some_and(Hello::is_exclusive)
}
