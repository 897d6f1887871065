//! Runs a task for each member that the operator has read at an interval.

use std::{sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::Fleet;
use crate::device::Peripheral;

/// A command that runs once is over by then, and so does not poll.
const FIRST_POLL_DELAY: Duration = Duration::from_secs(15);

/// Reads a peripheral at its interval until this is dropped.
pub(super) struct PollingTask {
    _task: AbortOnDropHandle<()>,
}

impl PollingTask {
    /// Starts polling, if the peripheral's settings ask for that.
    pub fn start(peripheral: &Arc<Peripheral>) -> Option<Self> {
        let interval = peripheral.read_state(|state| state.settings().read_every)?;
        let peripheral = peripheral.clone();
        let task = tokio::spawn(async move {
            tokio::time::sleep(FIRST_POLL_DELAY.min(interval)).await;
            peripheral.poll(interval).await;
        });
        Some(Self { _task: AbortOnDropHandle::new(task) })
    }
}

impl Fleet {
    /// Makes a member's polling follow a change of its interval.
    pub(super) fn restart_polling(&self, peripheral: &Peripheral) {
        if let Some(member) = self.membership.lock().members.get_mut(&peripheral.address()) {
            member.polling = PollingTask::start(&member.peripheral);
        }
    }
}
