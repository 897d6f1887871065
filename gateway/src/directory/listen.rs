//! This listens to a device's events, and knows when some may have been missed.

use std::{sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{DeviceId, Envelope, Failure, Status, common};
use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{DeviceHandle, Directory, QUICK_TIMEOUT, handle::Transport};
use crate::{
    client::{IDLE, Kept},
    registry::Route,
};

/// The delay before connecting again starts at this, and doubles while connections keep breaking.
const FIRST_RETRY: Duration = Duration::from_millis(125);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

impl Directory {
    /// Listens to device `id` until `over`, through lost connections and its leaving and coming back.
    /// `first_try` is dropped once it is listening, or has failed to.
    pub async fn attend(self: Arc<Self>, id: DeviceId, first_try: TaskTrackerToken, over: CancellationToken) {
        let find = || self.registry().get(&id).map(|entry| (DeviceHandle::new(&self, entry), entry.route.clone()));
        let context = Context::new(&*self.config.agent_id, self.config.call_timeout);
        // The first try is made even if the wait is over, for the sake of the next wait.
        let mut found = find();
        let mut first_try = found.is_some().then_some(first_try);
        let mut retry = FIRST_RETRY;
        loop {
            if found.is_none() {
                found = over.run_until_cancelled(self.until(find)).await;
            }
            let Some((device, route)) = found.take() else { return };
            if let Route::Local(host) = route {
                let _listener = host.listen();
                drop(first_try.take());
                // It stays for as long as a connection would, so that the next wait finds it still listening.
                let lingering = async {
                    over.cancelled().await;
                    sleep(IDLE).await;
                };
                device.link.gone.run_until_cancelled(lingering).await;
                continue;
            }
            // This is never cancelled, because a request that is given up closes the connection that others share.
            let kept = device.keep_open(&context).await;
            drop(first_try.take());
            let began = Instant::now();
            match kept {
                Ok(Some(kept)) => {
                    let notifies = device.entry(|entry| entry.hello.as_ref().is_some_and(|hello| hello.notifies));
                    let _listener = notifies.unwrap_or(false).then(|| self.history.unsaved.listen(&id));
                    if over.run_until_cancelled(kept.closed()).await.is_some() {
                        device.note_gap();
                    }
                }
                Ok(None) => return,
                Err(_) => {}
            }
            retry = if began.elapsed() > IDLE { FIRST_RETRY } else { (retry * 2).min(LONGEST_RETRY) };
            over.run_until_cancelled(sleep(retry)).await;
        }
    }
}

impl DeviceHandle {
    /// Keeps the device's one connection open for its events. Returns `None` if its dialect has none.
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
        // Streams may have ended unheard.
        self.link.note_streams_changed();
        // A careful device sends no event before its first reply.
        if hello.notifies
            && let Ok(who) = self.call(&common::who(), None, QUICK_TIMEOUT, context).await?.outcome
        {
            self.set_status(Status::read(&who));
        }
        Ok(Some(kept))
    }

    /// Notes that a connection that was being listened to has closed, or that the device has told of a gap.
    pub(super) fn note_gap(&self) {
        let now = self.directory.registry().journal.mark_gap();
        self.link.note_gap(now);
    }
}
