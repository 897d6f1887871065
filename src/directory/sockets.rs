//! How many control connections there may be, within the process's limit on descriptors.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_IDLE: usize = 4096;
/// For reading hellos and for batches, however many connections are idle.
const BUSY: usize = 384;
/// For files, discovery and clients.
const OTHERS: usize = 96;
/// A connection that only read a hello is kept for the first call, if there are no more than these.
const SPARE: usize = 64;

pub struct Sockets {
    room: Arc<Semaphore>,
    most: usize,
}

impl Sockets {
    /// Raises the soft limit as far as it needs.
    pub(super) fn new() -> Self {
        let limit = rlimit::increase_nofile_limit((MAX_IDLE + BUSY + OTHERS) as u64).unwrap_or(1024);
        let most = (limit.min(1 << 20) as usize).saturating_sub(OTHERS).max(32);
        Self { room: Arc::new(Semaphore::new(most)), most }
    }

    /// Waits until one more may be opened. It counts until the permit is dropped.
    pub(super) async fn permit(&self) -> OwnedSemaphorePermit {
        self.room.clone().acquire_owned().await.expect("it is never closed")
    }

    pub fn open(&self) -> usize {
        self.most - self.room.available_permits()
    }

    /// Whether a connection should be closed as soon as its call is answered.
    pub fn are_short(&self) -> bool {
        self.open() > self.most_idle()
    }

    pub fn are_spare(&self) -> bool {
        self.open() <= SPARE.min(self.most_idle())
    }

    fn most_idle(&self) -> usize {
        self.most.saturating_sub(BUSY).clamp(16, MAX_IDLE)
    }
}
