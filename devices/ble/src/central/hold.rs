//! Keeps a link open between one caller's turns, for a peripheral that remembers things only while it is connected.

use std::sync::Arc;

use tokio::time::{Instant, timeout};

use super::link::LiveLink;
use crate::station::REQUEST_TIMEOUT;

/// A link stays until every hold on it is dropped, unless its radio runs out of slots.
pub struct Hold(Arc<LiveLink>);

impl Hold {
    pub(super) fn new(live: Arc<LiveLink>) -> Self {
        live.holds.send_modify(|holds| holds.count += 1);
        Self(live)
    }

    pub fn is_up(&self) -> bool {
        !self.0.is_retired()
    }

    /// Returns when the link was made, which tells one link from the next.
    pub fn linked_at(&self) -> Instant {
        self.0.made_at
    }

    /// Ends the link now, unless someone else has a use for it.
    pub async fn release(self) {
        let live = self.0.clone();
        live.holds.send_modify(|holds| holds.released_at = Some(Instant::now()));
        drop(self);
        if !live.is_held() && !live.has_subscribers() {
            _ = timeout(REQUEST_TIMEOUT, live.closed.cancelled()).await;
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds.send_modify(|holds| holds.count -= 1);
    }
}
