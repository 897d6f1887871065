//! Logging the rules that have no effect, and the devices that need the operator's help.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bmahs_protocol::Hello;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::Gateway;
use crate::{
    config::LiveConfig,
    policy::{OwnNames, unmatched::Known},
    text,
};

/// Most devices have been heard by then, and a command that runs once is over.
const FIRST_REVIEW_DELAY: Duration = Duration::from_secs(8);
/// A new static device or key has had its effect by then.
const REVIEW_DELAY_AFTER_RELOAD: Duration = Duration::from_secs(1);
/// A sleepy sensor may show only after hours that its key is wrong.
const TROUBLE_CHECK_INTERVAL: Duration = Duration::from_secs(60);

impl Gateway {
    /// Returns the hello and the names of each device that has given a hello.
    pub fn described(&self) -> (Vec<Arc<Hello>>, OwnNames) {
        let registry = self.registry();
        let hellos = registry.described_after(0).filter_map(|entry| entry.hello.clone());
        (hellos.collect(), registry.own_names.clone())
    }

    /// Logs the rules that fit no device, after the start and after each reload, and each device's trouble once.
    pub(super) async fn review_settings(self: Arc<Self>) {
        let mut settings = self.settings();
        sleep(FIRST_REVIEW_DELAY).await;
        loop {
            let config = settings.borrow_and_update().clone();
            // A demo and a bridge do not see the house that the rules are about.
            if !self.config.is_off_lan {
                self.log_unmatched(config).await;
            }
            let mut logged = HashSet::new();
            self.log_troubles(&mut logged);
            while timeout(TROUBLE_CHECK_INTERVAL, settings.changed()).await.is_err() {
                self.log_troubles(&mut logged);
            }
            sleep(REVIEW_DELAY_AFTER_RELOAD).await;
        }
    }

    async fn log_unmatched(&self, config: Arc<LiveConfig>) {
        let (hellos, own_names) = self.described();
        // With thousands of devices this takes too long for the thread that serves calls.
        let review = spawn_blocking(move || Known::new(&config, &own_names, &hellos).in_settings());
        for unmatched in review.await.unwrap_or_default() {
            tracing::warn!("{}", text::plain(&unmatched.to_string()));
        }
    }

    /// Logs each trouble that is not in `logged`, and leaves there those that last.
    fn log_troubles(&self, logged: &mut HashSet<String>) {
        let mut present = HashSet::new();
        for entry in self.registry().visible() {
            if let Some(trouble) = entry.trouble() {
                present.insert(format!("{}: {}", entry.id(), trouble.advice));
            }
        }
        for line in present.difference(logged) {
            tracing::warn!("{}", text::plain(line));
        }
        *logged = present;
    }
}
