//! Keeping the settings in step with `devices.json`, which every process of this state folder may change.

use std::{io, sync::Arc, time::Duration};

use tokio::{task::spawn_blocking, time::sleep};

use super::Gateway;
use crate::{
    config::{Config, LiveConfig, stored::StoredDevices},
    state::Store,
    text,
};

/// A gateway follows another process's change within this time.
pub const STORED_POLL_INTERVAL: Duration = Duration::from_millis(250);

impl LiveConfig {
    /// Takes in what is stored of single devices. It fails on a damaged file, in which a device may have been hidden.
    pub fn load_stored(&mut self, config: &Config) -> io::Result<()> {
        if let Ok(folder) = config.state()
            && let Some(stored) = Store::<StoredDevices>::new(&folder).read()?
        {
            self.devices.set_stored(Arc::new(stored));
        }
        Ok(())
    }
}

impl Gateway {
    /// Changes the file under its lock, and puts the result in force. It writes nothing if `change` fails.
    pub async fn update_stored<T: Send + 'static, E: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut StoredDevices) -> Result<T, E> + Send + 'static,
    ) -> io::Result<Result<T, E>> {
        let gateway = self.clone();
        let updating = spawn_blocking(move || {
            let outcome = Store::new(&gateway.config.state()?).try_update(change);
            gateway.reload_stored();
            outcome
        });
        updating.await?
    }

    /// Reads the file again if it has changed. If it cannot be read, the earlier settings stay in force.
    pub fn reload_stored(&self) {
        let Ok(folder) = self.config.state() else { return };
        let store = Store::<StoredDevices>::new(&folder);
        // The lock is held to the end, so that an earlier reading cannot replace a later one.
        let mut last_stamp = self.stored_stamp.lock();
        let Ok(stamp) = store.stamp() else { return };
        if last_stamp.replace(stamp) == Some(stamp) {
            return;
        }
        match store.read() {
            Ok(stored) => self.apply_stored(stored.unwrap_or_default()),
            Err(error) => tracing::error!("{}; the earlier settings stay in force", text::plain(&error.to_string())),
        }
    }

    /// Follows the changes that other processes make. It never finishes.
    pub(super) async fn follow_stored(self: Arc<Self>) {
        loop {
            sleep(STORED_POLL_INTERVAL).await;
            self.reload_stored();
        }
    }

    fn apply_stored(&self, stored: StoredDevices) {
        let is_changed = self.settings.send_if_modified(|settings| {
            if **settings.devices.all_stored() == stored {
                return false;
            }
            let mut changed = LiveConfig::clone(settings);
            changed.devices.set_stored(Arc::new(stored));
            *settings = Arc::new(changed);
            true
        });
        if is_changed {
            self.directory.wake();
        }
    }
}
