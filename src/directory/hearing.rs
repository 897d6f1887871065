//! Listening to a device's events, and knowing when some may have been missed.

use bmahs_device::{Context, client::Kept};
use bmahs_protocol::{Envelope, Failure, Status, common};

use super::{DeviceHandle, QUICK_TIMEOUT, peer::Transport};

impl DeviceHandle {
    /// Keeps its one connection open for its events. `None` if its dialect has none.
    pub async fn keep_open(&self, context: &Context) -> Result<Option<Kept>, Failure> {
        let hello = self.hello(&context.cancel).await?;
        let Transport::Tcp(connection) = self.transport(&context.cancel).await? else { return Ok(None) };
        if hello.dialect.envelope() == Envelope::Flat {
            return Ok(None);
        }
        let kept = connection.keep();
        if self.link.listening_since().is_some() {
            return Ok(Some(kept));
        }
        let since = self.directory.registry().journal.mark();
        self.link.start_listening(connection, since);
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
        let now = self.directory.registry().journal.mark_gap();
        self.link.note_gap(now);
    }
}
