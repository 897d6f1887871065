//! Keeping a link open between one caller's turns, for a peripheral that remembers things only while it is connected.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::keep::Live;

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
        if !live.is_held() && !live.has_subscribers() {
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
    pub(super) fn is_held(&self) -> bool {
        self.holds.borrow().count > 0
    }

    /// Returns true if nobody holds the link, and it was released or has not been used for `idle`.
    pub(super) fn is_idle(&self, idle: Duration) -> bool {
        let used = *self.used.lock();
        let was_released = self.holds.borrow().released.is_some_and(|released| released >= used);
        !self.is_held() && (was_released || used.elapsed() >= idle)
    }
}
