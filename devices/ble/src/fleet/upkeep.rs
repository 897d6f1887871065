//! What the fleet does at intervals: noticing outages, evicting, and following the store and the profiles.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Fleet;
use crate::{
    clock::Time,
    device::{PeripheralState, Unsaved},
    store::StoreError,
};

const ROUTINE_SAVE_INTERVAL: Duration = Duration::from_secs(60);
const PROFILE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A longer wait between two rounds means that the machine slept.
const MAX_ROUND_LENGTH: Duration = Duration::from_secs(60);

/// Logs a failure of the store unless it is the same as the last. A store that fails costs only the memory of past
/// runs, so the bridge goes on.
#[derive(Default)]
pub(crate) struct StoreWarnings {
    last: Option<String>,
}

impl Fleet {
    /// Urgent changes are saved this often, and what other processes saved is taken in.
    pub(crate) const SYNC_INTERVAL: Duration = Duration::from_secs(2);

    /// Does a round of upkeep at each [`Self::SYNC_INTERVAL`], for ever.
    pub(crate) async fn run_upkeep(&self, mut warnings: StoreWarnings) {
        let mut last_routine_save = Instant::now();
        let mut last_round = Time::now();
        loop {
            sleep(Self::SYNC_INTERVAL).await;
            let now = Time::now();
            let round_length = last_round.age(now);
            last_round = now;
            let has_slept = round_length > MAX_ROUND_LENGTH;
            for member in self.members() {
                member.with_state(PeripheralState::follow_clock);
                let had_outage = has_slept || self.central.fault_for(member.address()).is_some();
                if !had_outage {
                    continue;
                }
                member.with_state(|state| state.note_outage(now));
                if let Some(history) = &self.resources.history {
                    history.note_outage(&member.address().device_id());
                }
            }

            let is_routine_save_due = last_routine_save.elapsed() >= ROUTINE_SAVE_INTERVAL;
            if is_routine_save_due {
                last_routine_save = Instant::now();
            }
            warnings.report(self.load().await);
            self.evict_absent(Time::now());
            self.update_listings();
            warnings.report(self.save(if is_routine_save_due { Unsaved::Routine } else { Unsaved::Urgent }).await);
        }
    }

    /// Looks for changes to the profile files, for ever.
    pub(crate) async fn watch_profiles(&self) {
        loop {
            sleep(PROFILE_CHECK_INTERVAL).await;
            self.follow_profiles().await;
        }
    }

    /// Saves all that is unsaved, as the process ends.
    pub(crate) async fn save_everything(&self) {
        StoreWarnings::default().report(self.save(Unsaved::Routine).await);
    }
}

impl StoreWarnings {
    pub fn report(&mut self, outcome: Result<(), StoreError>) {
        let Err(error) = outcome else { return };
        let message = error.to_string();
        if self.last.as_ref() != Some(&message) {
            tracing::warn!("Bluetooth readings are not being kept: {message}");
            self.last = Some(message);
        }
    }
}
