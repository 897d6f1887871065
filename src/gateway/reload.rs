//! Following the config file while the gateway runs.

use std::{path::Path, sync::Arc, time::Duration};

use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use super::Gateway;
use crate::config::Config;

const POLL: Duration = Duration::from_millis(500);
/// An editor may empty the file before it writes, and an empty file denies nothing.
const STEADY: Duration = Duration::from_millis(150);

impl Gateway {
    /// The configuration as last read. `config` stays as it was at the start, for what cannot change.
    pub fn settings(&self) -> watch::Receiver<Arc<Config>> {
        self.settings.subscribe()
    }

    pub(super) async fn follow_config(self: Arc<Self>) {
        let Some(mut source) = self.config.source.clone() else { return };
        loop {
            sleep(POLL).await;
            // A file that has gone changes nothing: some editors remove it while they save.
            let Some(text) = read(&source.file).await.filter(|text| *text != source.text) else { continue };
            sleep(STEADY).await;
            if read(&source.file).await.as_ref() != Some(&text) {
                continue;
            }
            source.text = text;
            match Config::from_source(source.clone()) {
                Ok(config) => {
                    self.settings.send_replace(Arc::new(config));
                    self.changed.send_replace(());
                    tracing::info!(
                        "reloaded the policy, static devices, and BLE keys and grants from {}",
                        source.file.display()
                    );
                }
                Err(error) => {
                    tracing::error!("{}; the earlier settings stay in force", crate::text::plain(&error.to_string()))
                }
            }
        }
    }
}

async fn read(file: &Path) -> Option<String> {
    let file = file.to_owned();
    spawn_blocking(|| std::fs::read_to_string(file)).await.ok()?.ok()
}
