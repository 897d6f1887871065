//! Notifications on a shared link.

use std::sync::Arc;

use tokio::{
    sync::broadcast::{self, error::RecvError},
    task::JoinHandle,
    time::sleep,
};

use super::{
    Central, Connection, LinkOptions,
    link::{LINK_CHECK_INTERVAL, LinkQueue, LiveLink},
    open::LinkedTurn,
};
use crate::radio::{Error, Handle, Notification};

/// A subscription gives the notifications of some characteristics. It keeps the link open, but holds up no caller.
pub struct Subscription {
    central: Arc<Central>,
    live: Arc<LiveLink>,
    queue: Arc<LinkQueue>,
    handles: Vec<Handle>,
    receiver: broadcast::Receiver<Notification>,
    dropped: u64,
}

impl Subscription {
    pub(super) fn new(central: Arc<Central>, live: Arc<LiveLink>, queue: Arc<LinkQueue>) -> Self {
        Self { receiver: live.notifications.subscribe(), central, live, queue, handles: Vec::new(), dropped: 0 }
    }

    /// Waits for the next notification, and fails once the link is lost. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Notification, Error> {
        loop {
            tokio::select! {
                biased;
                received = self.receiver.recv() => match received {
                    Ok(notification) if self.handles.contains(&notification.handle) => return Ok(notification),
                    Ok(_) => {}
                    Err(RecvError::Lagged(count)) => self.dropped += count,
                    Err(RecvError::Closed) => return Err(Error::Lost),
                },
                () = self.live.retired.cancelled() => return Err(Error::Lost),
                () = sleep(LINK_CHECK_INTERVAL) => {
                    // Asking retires a link that is down, which ends the next round.
                    self.live.is_up().await;
                }
            }
        }
    }

    /// Forgets what has come so far, which cannot be the reply to what is sent next.
    pub(crate) fn discard_pending(&mut self) {
        self.receiver = self.receiver.resubscribe();
    }

    /// Returns how many notifications were lost because they came faster than they were taken.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Ends the subscription as dropping it does, and returns the characteristics that could not be switched off.
    pub async fn stop(mut self) -> Vec<(Handle, Error)> {
        self.switch_off().await.unwrap_or_default()
    }

    pub(super) fn add(&mut self, handle: Handle) {
        *self.live.subscribers.lock().entry(handle).or_default() += 1;
        self.handles.push(handle);
    }

    /// Leaves each characteristic at once, and starts a task that switches off those that nobody else wants.
    fn switch_off(&mut self) -> JoinHandle<Vec<(Handle, Error)>> {
        let handles = std::mem::take(&mut self.handles);
        for handle in &handles {
            if let Some(count) = self.live.subscribers.lock().get_mut(handle) {
                *count -= 1;
            }
        }
        let task = unsubscribe_unwanted(self.central.clone(), self.live.clone(), self.queue.clone(), handles);
        self.central.runtime.spawn(task)
    }
}

/// Takes a turn, switches off those of `handles` that still have no subscriber then, and returns the failures.
async fn unsubscribe_unwanted(
    central: Arc<Central>,
    live: Arc<LiveLink>,
    queue: Arc<LinkQueue>,
    handles: Vec<Handle>,
) -> Vec<(Handle, Error)> {
    let turn = queue.lock_owned().await;
    let linked = LinkedTurn { turn, live: live.clone(), is_new: false };
    let mut connection = Connection::new(central, linked, LinkOptions::reading());
    let mut failures = Vec::new();
    for handle in handles {
        if live.subscribers.lock().get(&handle) != Some(&0) {
            continue;
        }
        live.subscribers.lock().remove(&handle);
        if let Err(error) = connection.unsubscribe(handle).await {
            failures.push((handle, error));
        }
    }
    failures
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.handles.is_empty() {
            self.switch_off();
        }
    }
}
