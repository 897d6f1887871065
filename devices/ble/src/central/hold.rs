//! Keeping a link open between one caller's turns, for a peripheral that remembers things only while it is connected.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::dial::Live;

/// The link stays until every hold on it is dropped, unless the adapter runs out of links.
pub struct Hold(Arc<Live>);

#[derive(Default)]
pub struct Holds {
    count: usize,
    /// When the last holder said that it was done with the link.
    released: Option<Instant>,
}

impl Hold {
    pub(super) fn new(live: Arc<Live>) -> Self {
        live.holds.send_modify(|holds| holds.count += 1);
        Self(live)
    }

    pub fn is_up(&self) -> bool {
        !self.0.retired.is_cancelled()
    }

    /// When the link was made, which tells one link from the next.
    pub fn linked_at(&self) -> Instant {
        self.0.made
    }

    /// Ends the link now, unless someone else has a use for it. It is not cut under them.
    pub async fn release(self) {
        let live = self.0.clone();
        live.holds.send_modify(|holds| holds.released = Some(Instant::now()));
        drop(self);
        if live.holds.borrow().count == 0 && live.subscribers.lock().values().all(|count| *count == 0) {
            _ = tokio::time::timeout(super::REQUEST, live.closed.cancelled()).await;
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds.send_modify(|holds| holds.count -= 1);
    }
}

impl Live {
    /// How much longer the link is to be kept, when an unheld one is kept for `idle` after its last use.
    pub(super) fn spare_in(&self, idle: Duration) -> Duration {
        let (holds, used) = (self.holds.borrow(), *self.used.lock());
        match holds.released {
            _ if holds.count > 0 => idle,
            Some(released) if released >= used => Duration::ZERO,
            _ => idle.saturating_sub(used.elapsed()),
        }
    }
}
