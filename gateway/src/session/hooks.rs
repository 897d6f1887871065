//! The places at which a session calls out to screens and streams. It knows nothing else of them.

use std::sync::Arc;

use bmahs_device::{Context, async_trait};
use bmahs_protocol::{Call, Failure, Operation};

use super::{Intent, Session};
use crate::lease::Lease;

/// Any front end can make a tap or a `stream.join` as an ordinary call, so the call path itself has to ask these.
#[async_trait]
pub(crate) trait MediaHooks: Send + Sync {
    /// Moves a tap or swipe from the pixels of the owner's last picture to those of the screen as it is now.
    async fn aim_touch(
        &self,
        session: &Session,
        lease: &Arc<Lease>,
        operation: &Operation,
        call: &Call,
        intent: Intent,
        context: &Context,
    ) -> Result<AimedTouch, Failure>;

    /// Applies the policy of the source that a `stream.join` names. Returns a context whose last check does so again.
    async fn admit_join(&self, session: &Session, call: &Call, context: &Context) -> Result<Context, Failure>;

    /// Waits briefly for the streams of an owner who is leaving to end.
    async fn close(&self);
}

pub(crate) struct AimedTouch {
    pub call: Call,
    pub screen_lock: ScreenLock,
}

/// The screen's stream stays as it is until this is dropped.
pub(crate) type ScreenLock = Box<dyn Send>;
