//! The reads that are under way for looks, so that all who look at a device share one.

use std::{collections::HashMap, sync::Arc};

use bmahs_protocol::DeviceId;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct RunningReads(Arc<Mutex<HashMap<DeviceId, RunningRead>>>);

#[derive(Clone)]
pub struct RunningRead {
    pub began: Instant,
    /// This is cancelled when the read has ended, and the store has its result.
    pub ended: CancellationToken,
}

/// A device counts as being read until this is dropped.
pub struct ReadGuard {
    reads: RunningReads,
    id: DeviceId,
}

impl RunningReads {
    pub fn contains(&self, id: &str) -> bool {
        self.0.lock().contains_key(id)
    }

    /// Returns the read of a device that is under way. If there was none, the caller also gets a guard, and must make
    /// that read.
    pub fn join(&self, id: &DeviceId) -> (RunningRead, Option<ReadGuard>) {
        let mut reads = self.0.lock();
        if let Some(running) = reads.get(id) {
            return (running.clone(), None);
        }
        let read = RunningRead { began: Instant::now(), ended: CancellationToken::new() };
        reads.insert(id.clone(), read.clone());
        (read, Some(ReadGuard { reads: self.clone(), id: id.clone() }))
    }
}

impl Drop for ReadGuard {
    fn drop(&mut self) {
        if let Some(read) = self.reads.0.lock().remove(&self.id) {
            read.ended.cancel();
        }
    }
}
