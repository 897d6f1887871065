//! Listening to a device's events, and knowing when some may have been missed.

use bmahs_device::{
    Context,
    client::{Connection, Kept},
};
use bmahs_protocol::{Envelope, Failure, Status, common};

use super::{Link, Peer, QUICK_TIMEOUT, Way};

/// Whether the device's events have been reaching us, by positions in the journal.
#[derive(Default)]
pub(super) struct Hearing {
    /// The connection that was last listened to, and since when.
    on: Option<(Connection, u64)>,
    /// When a connection last closed during a wait, or the device last told of a gap.
    broke: Option<u64>,
}

impl Link {
    /// Whether events may have been lost since `position`. Listening that only began later is a gap if `is_owed`.
    pub fn has_gap(&self, position: u64, is_owed: bool) -> bool {
        let since = self.hearing.lock().on.as_ref().filter(|(on, _)| on.is_open()).map(|(_, since)| *since);
        since.is_none_or(|since| is_owed && since >= position) || self.broke_since(position)
    }

    /// All that shows a gap in the events of a device in this process, which needs no connection from us.
    pub fn broke_since(&self, position: u64) -> bool {
        self.hearing.lock().broke.is_some_and(|broke| broke >= position)
    }
}

impl Peer {
    /// Keeps its one connection open for its events. `None` if its dialect has none.
    pub async fn keep_open(&self, context: &Context) -> Result<Option<Kept>, Failure> {
        let hello = self.hello(&context.cancel).await?;
        let Way::Tcp(connection) = self.way(&context.cancel).await? else { return Ok(None) };
        if hello.dialect.envelope() == Envelope::Flat {
            return Ok(None);
        }
        let kept = connection.keep();
        if self.link.hearing.lock().on.as_ref().is_some_and(|(heard, _)| heard.is_open()) {
            return Ok(Some(kept));
        }
        let since = self.gateway.registry().journal.mark();
        self.link.hearing.lock().on = Some((connection, since));
        // Streams may have ended unheard. And a careful device sends no event before its first reply.
        self.link.streams_changed.send_replace(());
        if hello.notifies
            && let Ok(who) = self.call(&common::who(), None, QUICK_TIMEOUT, context).await?.outcome
        {
            self.set_status(Status::read(&who));
        }
        Ok(Some(kept))
    }

    /// Notes that a connection that was being listened to has closed, or that the device has told of a gap.
    pub fn went_unheard(&self) {
        let now = self.gateway.registry().journal.mark_gap();
        self.link.hearing.lock().broke = Some(now);
    }
}
