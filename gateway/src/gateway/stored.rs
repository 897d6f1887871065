//! Keeping the settings in step with `devices.json`, which every process of this state folder may change.

use std::{convert::Infallible, fs, io, sync::Arc, time::Duration};

use bmahs_source::{KeptName, Provider};
use tokio::{task::spawn_blocking, time::timeout};

use super::Gateway;
use crate::{
    config::{
        Config, LiveConfig,
        stored::{Author, StoredDevices},
    },
    polling,
    state::{FileStamp, Store},
    text,
};

/// A gateway follows another process's change within this time.
pub(crate) const STORED_POLL_INTERVAL: Duration = polling::BASE_INTERVAL;
/// A change waits no longer than this for a source of devices to start, and hand over the names that it has kept.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// What came of the last reading of the file, which then had this stamp or did not exist.
pub(super) enum StoredReading {
    InForce(Option<FileStamp>),
    /// The file is tried again, since a lack of descriptors or of a permission passes without a change to its stamp.
    Failed(Option<FileStamp>, String),
}

impl LiveConfig {
    /// Takes in what is stored of single devices. It fails on a damaged file, in which a device may have been hidden.
    pub fn load_stored(&mut self, config: &Config) -> io::Result<()> {
        let Ok(folder) = config.state() else { return Ok(()) };
        // Nothing can be stored where a file is in the folder's way.
        if fs::metadata(folder.join(".")).is_err_and(|error| error.kind() == io::ErrorKind::NotADirectory) {
            return Ok(());
        }
        if let Some(stored) = Store::<StoredDevices>::new(&folder).read()? {
            self.devices.set_stored(Arc::new(stored));
        }
        Ok(())
    }
}

impl Gateway {
    /// Changes the file under its lock, and puts the result in force. It writes nothing if `change` fails.
    pub(crate) async fn update_stored<T: Send + 'static, E: Send + 'static>(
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

    /// Reads the file again if it has changed. While it cannot be read, the earlier settings stay in force.
    pub(crate) fn reload_stored(&self) {
        let Ok(folder) = self.config.state() else { return };
        let store = Store::<StoredDevices>::new(&folder);
        // The lock is held to the end, so that an earlier reading cannot replace a later one.
        let mut last_reading = self.stored_reading.lock();
        let Ok(stamp) = store.stamp() else { return };
        if matches!(*last_reading, Some(StoredReading::InForce(known)) if known == stamp) {
            return;
        }
        match store.read() {
            Ok(stored) => {
                self.apply_stored(stored.unwrap_or_default());
                *last_reading = Some(StoredReading::InForce(stamp));
            }
            Err(error) => {
                let fault = text::plain(&error.to_string()).into_owned();
                if !matches!(*last_reading, Some(StoredReading::Failed(known, _)) if known == stamp) {
                    tracing::error!("{fault}; the earlier settings stay in force");
                }
                *last_reading = Some(StoredReading::Failed(stamp, fault));
            }
        }
    }

    /// Returns why the file could not be read, if it could not the last time.
    pub(crate) fn stored_fault(&self) -> Option<String> {
        match &*self.stored_reading.lock() {
            Some(StoredReading::Failed(_, fault)) => Some(fault.clone()),
            _ => None,
        }
    }

    /// Brings the settings up to date, before a change that is decided by them.
    pub(crate) async fn update_from_stored(self: &Arc<Self>) {
        let _ = timeout(IMPORT_TIMEOUT, self.import_names()).await;
        self.reload_stored();
    }

    /// Moves the names that the sources of devices kept in earlier versions into the file. It does that only once.
    pub(super) async fn import_names(self: &Arc<Self>) {
        let importing = async || {
            for provider in &self.directory.providers {
                if let Err(error) = self.import_from(&**provider).await {
                    tracing::warn!("the names of devices stay where they are: {}", text::plain(&error.to_string()));
                }
            }
        };
        self.imported.get_or_init(importing).await;
    }

    async fn import_from(self: &Arc<Self>, provider: &dyn Provider) -> io::Result<()> {
        let names = provider.kept_names().await;
        if names.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = names.iter().map(|kept| kept.id.clone()).collect();
        let import = move |stored: &mut StoredDevices| {
            for KeptName { id, name, is_by_agent } in names {
                let label = &mut stored.devices.entry(id).or_default().name;
                if !label.is_operators() {
                    *label = label.replaced(Some(&name), if is_by_agent { Author::Agent } else { Author::Imported });
                }
            }
            Ok::<_, Infallible>(())
        };
        let Ok(()) = self.update_stored(import).await?;
        for id in ids {
            provider.drop_kept_name(&id).await;
        }
        Ok(())
    }

    /// Follows the changes that other processes make. It never finishes.
    pub(super) async fn follow_stored(self: Arc<Self>) {
        loop {
            polling::next_poll(STORED_POLL_INTERVAL).await;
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
