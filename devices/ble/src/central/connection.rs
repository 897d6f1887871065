//! One caller's turn with a peripheral.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{
        OwnedMutexGuard,
        broadcast::{self, error::RecvError},
    },
    task::JoinHandle,
    time::{Instant, sleep},
};
use tokio_util::sync::DropGuard;
use uuid::Uuid;

use super::{
    Central, Hold, REQUEST,
    dial::{Live, Queue, Turn},
};
use crate::{
    guard::Guard,
    radio::{Characteristic, Error, Handle, Link, Notification, Properties, Table},
};

/// BlueZ ends a link up to 3 s after it is asked to, and meanwhile shows it as sound.
const SETTLE: Duration = Duration::from_millis(3500);
/// How often a waiter asks the system whether the link still stands. It costs nothing on the air.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Nobody else sends anything to the peripheral until this is dropped. The link then stays for a while, for the next.
pub struct Connection {
    central: Arc<Central>,
    live: Arc<Live>,
    turn: Turn,
    /// The link was made for this turn.
    fresh: bool,
    /// The peripheral has shown in this turn that it can hear us.
    answering: bool,
    sent: Sent,
    /// Its writes are the caller's own bytes, and need the grant for those.
    raw: bool,
    /// For one request.
    patience: Duration,
}

/// Whether a write was, or may have been, carried out. It can be asked after the work has been given up.
#[derive(Clone, Default)]
pub struct Sent(Arc<AtomicBool>);

/// Notifications from some characteristics. It keeps the link open, but does not hold up other callers.
pub struct Subscription {
    central: Arc<Central>,
    live: Arc<Live>,
    queue: Arc<Queue>,
    handles: Vec<Handle>,
    receiver: broadcast::Receiver<Notification>,
    dropped: u64,
}

impl Connection {
    pub(super) fn new(central: Arc<Central>, live: Arc<Live>, turn: Turn, fresh: bool) -> Self {
        *live.used.lock() = Instant::now();
        Self { central, live, turn, fresh, answering: fresh, sent: Sent::default(), raw: false, patience: REQUEST }
    }

    pub fn reporting_to(self, sent: &Sent) -> Self {
        Self { sent: sent.clone(), ..self }
    }

    /// For the workbench, where the caller chooses the bytes and how long a request may take.
    pub fn raw(self, patience: Duration) -> Self {
        Self { raw: true, patience, ..self }
    }

    /// Keeps the link open between turns.
    pub fn hold(&self) -> Hold {
        Hold::new(self.live.clone())
    }

    /// Whether the link can no longer be used.
    pub fn is_retired(&self) -> bool {
        self.live.retired.is_cancelled()
    }

    /// Whether the link failed with nothing to show that it had been sound when this turn began.
    pub fn was_stale(&self) -> bool {
        self.is_retired() && !self.answering
    }

    /// The negotiated ATT MTU, if the system tells.
    pub fn mtu(&self) -> Option<u16> {
        self.live.link.mtu()
    }

    pub fn table(&self) -> &Table {
        self.live.link.table()
    }

    /// When the link was made, which tells one link from the next.
    pub fn linked_at(&self) -> Instant {
        self.live.made
    }

    /// Whether a write of this turn was, or may have been, carried out.
    pub fn wrote(&self) -> bool {
        self.sent.is_set()
    }

    /// Reads a characteristic or a descriptor.
    pub async fn read(&mut self, handle: Handle) -> Result<Vec<u8>, Error> {
        let outcome = self.request("reading", move |link| async move { link.read(handle).await }).await;
        outcome.map_err(|error| self.explain(error))
    }

    /// Says whether [`Connection::write`] would let this through, so that several writes can be all or none.
    pub fn may_write(&self, characteristic: &Characteristic) -> Result<(), Error> {
        self.is_granted(characteristic)?;
        if !characteristic.properties.writable() {
            let selector = self.table().selector(characteristic);
            return Err(Error::NoSuchAttribute(format!("characteristic {selector} cannot be written")));
        }
        Ok(())
    }

    /// Writes once, if the guard allows it, and says whether the peripheral confirmed it. It is asked to confirm
    /// wherever it can, unless `response` says otherwise.
    pub async fn write(
        &mut self,
        characteristic: &Characteristic,
        value: Vec<u8>,
        response: Option<bool>,
    ) -> Result<bool, Error> {
        self.may_write(characteristic)?;
        let response = response.unwrap_or(characteristic.properties.any(Properties::WRITE));
        self.send(characteristic.handle, value, response).await
    }

    /// Writes a descriptor of `owner` once, if the guard would allow a write to `owner`.
    pub async fn write_descriptor(&mut self, owner: &Characteristic, uuid: Uuid, value: Vec<u8>) -> Result<(), Error> {
        self.is_granted(owner)?;
        self.send(owner.require_descriptor(uuid)?.handle, value, true).await.map(drop)
    }

    fn is_granted(&self, characteristic: &Characteristic) -> Result<(), Error> {
        let check = if self.raw { Guard::check_raw } else { Guard::check };
        check(&self.central.guard(), self.live.address, self.table(), characteristic)
    }

    async fn send(&mut self, handle: Handle, value: Vec<u8>, response: bool) -> Result<bool, Error> {
        self.settle().await?;
        let earlier = self.sent.0.swap(true, Ordering::Relaxed);
        let outcome =
            self.request("writing", move |link| async move { link.write(handle, &value, response).await }).await;
        match outcome {
            Ok(()) => Ok(response),
            Err(error) if error.is_refusal() => {
                self.sent.0.store(earlier, Ordering::Relaxed);
                Err(error)
            }
            Err(error) => Err(Error::OutcomeUnknown(Box::new(error))),
        }
    }

    /// Pairs, if the guard allows it, and says whether that changed anything.
    pub async fn pair(&mut self) -> Result<bool, Error> {
        let (radio, address) = (self.central.radio.clone(), self.live.address);
        self.central.may_pair(address)?;
        self.settle().await?;
        let passkey = self.central.guard().passkeys.get(&address).copied();
        self.request("pairing", move |_| async move { radio.pair(address, passkey).await }).await
    }

    /// A subscription to nothing yet.
    pub fn subscription(&self) -> Subscription {
        Subscription {
            central: self.central.clone(),
            live: self.live.clone(),
            queue: OwnedMutexGuard::mutex(&self.turn).clone(),
            handles: Vec::new(),
            receiver: self.live.notifications.subscribe(),
            dropped: 0,
        }
    }

    /// Adds a characteristic to a subscription that this connection gave.
    pub async fn subscribe(&mut self, subscription: &mut Subscription, handle: Handle) -> Result<(), Error> {
        if !self.live.subscribers.lock().contains_key(&handle) {
            let outcome = self.request("subscribing", move |link| async move { link.subscribe(handle).await }).await;
            outcome.map_err(|error| self.explain(error))?;
        }
        *self.live.subscribers.lock().entry(handle).or_default() += 1;
        subscription.handles.push(handle);
        Ok(())
    }

    /// Ends the link when dropped. Hold it while a reply is due, so that a late one is not taken for the next caller's.
    pub fn retire_unless_disarmed(&self) -> DropGuard {
        self.live.retired.clone().drop_guard()
    }

    /// A new link for a second try, in the same turn; or the error back, if one would not help or would not be safe.
    pub async fn again_after(self, error: Error) -> Result<Self, Error> {
        let curable = match error {
            Error::Lost | Error::Failed(_) | Error::TimedOut(_) => true,
            // The table of an old link may be that of old firmware.
            Error::NoSuchAttribute(_) => !self.fresh,
            _ => false,
        };
        if self.wrote() || !curable {
            return Err(error);
        }
        self.live.retired.cancel();
        let again = self.central.attach(self.live.address, self.turn).await?;
        Ok(Self { sent: self.sent, raw: self.raw, patience: self.patience, ..again })
    }

    async fn request<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &mut self,
        doing: &'static str,
        call: impl FnOnce(Arc<dyn Link>) -> F,
    ) -> Result<T, Error> {
        if self.live.retired.is_cancelled() {
            return Err(Error::Lost);
        }
        // A request that is abandoned, here or by our caller, blocks the link: it carries one at a time.
        let abandoned = self.retire_unless_disarmed();
        let outcome = self.central.bounded(self.patience, doing, call(self.live.link.clone())).await;
        if outcome.as_ref().map_or_else(Error::is_refusal, |_| true) {
            abandoned.disarm();
            self.answering = true;
            *self.live.used.lock() = Instant::now();
        }
        outcome
    }

    fn explain(&self, error: Error) -> Error {
        if self.answering && matches!(error, Error::TimedOut(_)) { Error::Withheld } else { error }
    }

    /// Makes sure, as far as can be, that the link will not fall under a write. One that we found open may be left
    /// from a command that has just exited.
    pub async fn settle(&self) -> Result<(), Error> {
        while self.central.is_up(&self.live).await {
            if !self.live.borrowed || self.live.made.elapsed() >= SETTLE {
                return Ok(());
            }
            sleep(CHECK_EVERY).await;
        }
        Err(Error::Lost)
    }
}

impl Sent {
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Subscription {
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

    fn switch_off(&mut self) -> JoinHandle<Vec<(Handle, Error)>> {
        let handles = std::mem::take(&mut self.handles);
        for handle in &handles {
            self.live.subscribers.lock().entry(*handle).and_modify(|count| *count -= 1);
        }
        let (central, live, queue) = (self.central.clone(), self.live.clone(), self.queue.clone());
        self.central.runtime.spawn(async move {
            let mut connection = Connection::new(central, live.clone(), queue.lock_owned().await, false);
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
