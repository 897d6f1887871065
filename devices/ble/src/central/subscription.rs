//! Notifications on a shared link.

use std::sync::Arc;

use tokio::{
    sync::broadcast::{self, error::RecvError},
    task::JoinHandle,
    time::sleep,
};

use super::{
    CHECK_EVERY, Central, Connection, LinkOptions,
    keep::{Live, Queue},
};
use crate::radio::{Error, Handle, Link, Notification};

/// Notifications from some characteristics. It keeps the link open, but does not hold up other callers.
pub struct Subscription {
    central: Arc<Central>,
    live: Arc<Live>,
    queue: Arc<Queue>,
    handles: Vec<Handle>,
    receiver: broadcast::Receiver<Notification>,
    dropped: u64,
}

impl Subscription {
    pub(super) fn new(central: Arc<Central>, live: Arc<Live>, queue: Arc<Queue>) -> Self {
        Self { receiver: live.notifications.subscribe(), central, live, queue, handles: Vec::new(), dropped: 0 }
    }

    /// Fails once the link is lost. Safe to cancel.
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
                () = sleep(CHECK_EVERY) => { self.central.is_up(&self.live).await; }
            }
        }
    }

    /// Forgets what has come so far, which cannot be the reply to what is sent next.
    pub fn skip_waiting(&mut self) {
        self.receiver = self.receiver.resubscribe();
    }

    /// Notifications that came faster than they were taken.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Ends it as dropping does, and says which characteristics could not be switched off.
    pub async fn stop(mut self) -> Vec<(Handle, Error)> {
        self.switch_off().await.unwrap_or_default()
    }

    pub(super) fn add(&mut self, handle: Handle) {
        *self.live.subscribers.lock().entry(handle).or_default() += 1;
        self.handles.push(handle);
    }

    fn switch_off(&mut self) -> JoinHandle<Vec<(Handle, Error)>> {
        let handles = std::mem::take(&mut self.handles);
        for handle in &handles {
            self.live.subscribers.lock().entry(*handle).and_modify(|count| *count -= 1);
        }
        let (central, live, queue) = (self.central.clone(), self.live.clone(), self.queue.clone());
        self.central.runtime.spawn(async move {
            let turn = queue.lock_owned().await;
            let mut connection = Connection::new(central, live.clone(), turn, false, LinkOptions::reading());
            let mut failures = Vec::new();
            for handle in handles {
                if live.subscribers.lock().get(&handle) == Some(&0) {
                    live.subscribers.lock().remove(&handle);
                    let request = move |link: Arc<dyn Link>| async move { link.unsubscribe(handle).await };
                    failures
                        .extend(connection.request("unsubscribing", request).await.err().map(|error| (handle, error)));
                }
            }
            failures
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.handles.is_empty() {
            self.switch_off();
        }
    }
}
