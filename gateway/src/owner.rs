//! Puts together what one owner has: a session, and the screens and streams that use it.

use std::sync::Arc;

use bmahs_device::{Context, async_trait};
use bmahs_protocol::{Call, Failure, Operation};

use crate::{
    gateway::Gateway,
    lease::Lease,
    screen::{ScreenTable, Screens},
    session::{AimedTouch, Intent, MediaHooks, Session, SessionOptions},
    stream::{StreamTable, Streams},
};

/// One agent or person who uses devices. A front end that needs no screens or streams can keep only the session.
#[derive(Clone)]
pub struct Owner {
    pub session: Arc<Session>,
    media: Arc<MediaTables>,
}

#[derive(Default)]
struct MediaTables {
    screens: ScreenTable,
    streams: Arc<StreamTable>,
}

impl Owner {
    /// Opens a session for the owner whom devices will see as `agent_id`.
    ///
    /// This is the only way to get a session, so that none lacks the hooks that guard touches and joins.
    pub fn new(gateway: &Arc<Gateway>, agent_id: &str, options: SessionOptions) -> Self {
        let media = Arc::new(MediaTables::default());
        let session = Session::open(gateway, agent_id, options, media.clone());
        Self { session, media }
    }

    pub fn screens(&self) -> Screens<'_> {
        Screens::new(&self.session, &self.media.screens)
    }

    pub fn streams(&self) -> Streams<'_> {
        Streams::new(&self.session, &self.media.streams)
    }
}

#[async_trait]
impl MediaHooks for MediaTables {
    async fn aim_touch(
        &self,
        session: &Session,
        lease: &Arc<Lease>,
        operation: &Operation,
        call: &Call,
        intent: Intent,
        context: &Context,
    ) -> Result<AimedTouch, Failure> {
        Screens::new(session, &self.screens).aim(lease, operation, call, intent, context).await
    }

    async fn admit_join(&self, session: &Session, call: &Call, context: &Context) -> Result<Context, Failure> {
        Streams::new(session, &self.streams).admit_join(call, context).await
    }

    async fn close(&self) {
        self.streams.close().await;
    }
}
