//! This keeps the number of control connections within the process's limit on descriptors.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_IDLE: usize = 4096;
/// This many are left for reading hellos and for batches, however many connections are idle.
const RESERVED_FOR_WORK: usize = 384;
/// This many descriptors are left for files, discovery and clients.
const RESERVED_FOR_OTHERS: usize = 96;
/// A connection that only read a hello is kept for the first call, if there are no more than these.
const MAX_SPARE: usize = 64;

pub struct Sockets {
    permits: Arc<Semaphore>,
    max_open: usize,
}

impl Sockets {
    /// Raises the soft limit as far as it needs.
    pub(super) fn new() -> Self {
        let limit =
            rlimit::increase_nofile_limit((MAX_IDLE + RESERVED_FOR_WORK + RESERVED_FOR_OTHERS) as u64).unwrap_or(1024);
        let max_open = (limit.min(1 << 20) as usize).saturating_sub(RESERVED_FOR_OTHERS).max(32);
        Self { permits: Arc::new(Semaphore::new(max_open)), max_open }
    }

    /// Waits until one more may be opened. It counts until the permit is dropped.
    pub(super) async fn permit(&self) -> OwnedSemaphorePermit {
        self.permits.clone().acquire_owned().await.expect("it is never closed")
    }

    pub fn open(&self) -> usize {
        self.max_open - self.permits.available_permits()
    }

    /// Returns true if a connection should be closed as soon as its call is answered.
    pub fn are_short(&self) -> bool {
        self.open() > self.max_idle()
    }

    /// Returns true if a connection that has only read a hello may stay open.
    pub fn are_spare(&self) -> bool {
        self.open() <= MAX_SPARE.min(self.max_idle())
    }

    fn max_idle(&self) -> usize {
        self.max_open.saturating_sub(RESERVED_FOR_WORK).clamp(16, MAX_IDLE)
    }
}
