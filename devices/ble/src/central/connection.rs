//! One caller's turn with a peripheral.

use std::sync::Arc;

use bmahs_ble_decode::MAX_VALUE;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep},
};
use tokio_util::sync::DropGuard;
use uuid::Uuid;

use super::{
    Central, Hold, LinkOptions, Right, Subscription,
    link::{LinkTurn, LiveLink},
    open::LinkedTurn,
};
use crate::radio::{Characteristic, Error, Handle, Properties, Table};

/// An ATT write spends this much of the MTU on its opcode and handle.
const WRITE_HEADER: u16 = 3;

/// Nobody else sends anything to the peripheral until this is dropped. The link then stays for a while, for the next.
pub struct Connection {
    central: Arc<Central>,
    live: Arc<LiveLink>,
    turn: LinkTurn,
    /// The link was made for this turn.
    is_new_link: bool,
    /// The peripheral has shown, since the caller began, that it can hear us.
    has_answered: bool,
    is_stopping: bool,
    options: LinkOptions,
}

impl Connection {
    pub(super) fn new(central: Arc<Central>, linked: LinkedTurn, options: LinkOptions) -> Self {
        let LinkedTurn { turn, live, is_new } = linked;
        *live.last_used.lock() = Instant::now();
        let has_answered = is_new || *live.last_answered.lock() > options.began;
        Self { central, live, turn, is_new_link: is_new, has_answered, is_stopping: false, options }
    }

    /// Keeps the link open between turns.
    pub fn hold(&self) -> Hold {
        Hold::new(self.live.clone())
    }

    /// Returns true if the link can no longer be used.
    pub fn is_retired(&self) -> bool {
        self.live.is_retired()
    }

    /// Returns true if the link failed with nothing to show that it had been sound when this turn began.
    pub fn was_stale(&self) -> bool {
        self.is_retired() && !self.has_answered
    }

    /// Returns the negotiated ATT MTU, if the system tells it.
    pub fn mtu(&self) -> Option<u16> {
        self.live.link.mtu()
    }

    /// Returns the most bytes that fit in a write without response, if the system tells the MTU.
    pub fn longest_command(&self) -> Option<usize> {
        self.mtu().map(|mtu| mtu.saturating_sub(WRITE_HEADER).into())
    }

    pub fn table(&self) -> &Table {
        self.live.link.table()
    }

    /// Returns when the link was made, which tells one link from the next.
    pub fn linked_at(&self) -> Instant {
        self.live.made_at
    }

    /// Returns true if a write of this turn was, or may have been, carried out.
    pub fn wrote(&self) -> bool {
        self.options.sent.is_set()
    }

    /// Lets the rest of this turn's writes pass a pause, a cancellation or the loss of the grant. It is only for writes
    /// that stop what this turn has started, and that were checked before it did.
    pub(crate) fn begin_stopping(&mut self) {
        self.options.sent.last_check = Default::default();
        self.is_stopping = true;
    }

    /// Reads a characteristic or a descriptor.
    pub async fn read(&mut self, handle: Handle) -> Result<Vec<u8>, Error> {
        let link = self.live.link.clone();
        let outcome = self.request("reading", async move { link.read(handle).await }).await;
        outcome.map_err(|error| self.explain(error))
    }

    /// Fails unless the characteristic may be written at all. Asking first lets several writes be all or none.
    pub fn may_write(&self, characteristic: &Characteristic) -> Result<(), Error> {
        self.check_grant(characteristic)?;
        if !characteristic.properties.writable() {
            let selector = self.table().selector(characteristic);
            return Err(Error::NoSuchAttribute(format!("characteristic {selector} cannot be written")));
        }
        Ok(())
    }

    /// Makes every check of [`Connection::write`], and returns true if that would ask for a response.
    pub fn check_write(&self, to: &Characteristic, value: &[u8], response: Option<bool>) -> Result<bool, Error> {
        self.may_write(to)?;
        let with_response = response.unwrap_or(to.properties.any(Properties::WRITE));
        // Without a response, nothing would show that a system had cut the value short.
        let max_length = if with_response { MAX_VALUE } else { self.longest_command().unwrap_or(MAX_VALUE) };
        if value.len() > max_length {
            let selector = self.table().selector(to);
            let kind = if with_response { "with" } else { "without" };
            return Err(Error::Unfit(format!(
                "characteristic {selector} takes {max_length} bytes at most in a write {kind} response, \
                 so it was not sent"
            )));
        }
        Ok(with_response)
    }

    /// Writes once, if the guard allows it, and returns true if the peripheral confirmed it. The peripheral is asked to
    /// confirm wherever it can, unless `response` says otherwise.
    pub async fn write(&mut self, to: &Characteristic, value: Vec<u8>, response: Option<bool>) -> Result<bool, Error> {
        let with_response = self.check_write(to, &value, response)?;
        self.send(to, to.handle, value, with_response).await?;
        Ok(with_response)
    }

    /// Writes a descriptor of `owner` once, if the guard would allow a write to `owner`.
    pub async fn write_descriptor(&mut self, owner: &Characteristic, uuid: Uuid, value: Vec<u8>) -> Result<(), Error> {
        self.check_grant(owner)?;
        let descriptor = owner.require_descriptor(uuid)?;
        self.send(owner, descriptor.handle, value, true).await
    }

    /// Pairs the link's radio with the peripheral, if the guard allows it. Returns false if they were paired already.
    pub async fn pair(&mut self) -> Result<bool, Error> {
        let address = self.live.address;
        let guard = self.central.guard();
        guard.check_pairing(address)?;
        self.live.station.can_pair()?;
        self.options.sent.check_next()?;
        let passkey = guard.passkeys.get(&address).copied();
        let pairing = self.live.station.pairing(address, passkey);
        if !self.request("pairing", pairing).await? {
            return Ok(false);
        }
        self.central.note_bond(address, &self.live.station).await
    }

    /// Returns a subscription that has no characteristics yet.
    pub fn subscription(&self) -> Subscription {
        Subscription::new(self.central.clone(), self.live.clone(), OwnedMutexGuard::mutex(&self.turn).clone())
    }

    /// Adds a characteristic to a subscription that this connection gave.
    pub async fn subscribe(&mut self, subscription: &mut Subscription, handle: Handle) -> Result<(), Error> {
        let is_switched_on = self.live.subscribers.lock().contains_key(&handle);
        if !is_switched_on {
            let link = self.live.link.clone();
            let outcome = self.request("subscribing", async move { link.subscribe(handle).await }).await;
            outcome.map_err(|error| self.explain(error))?;
        }
        subscription.add(handle);
        Ok(())
    }

    /// Returns a guard that ends the link when it is dropped. Hold it while a reply is due, so that a late reply is not
    /// taken for the next caller's.
    pub(crate) fn retire_unless_disarmed(&self) -> DropGuard {
        self.live.retired.clone().drop_guard()
    }

    /// Makes a new link for a second try, in the same turn. Returns the error if that would not help or not be safe.
    pub(crate) async fn reconnect_after(self, error: Error) -> Result<Self, Error> {
        let may_help = match error {
            Error::Lost | Error::Failed(_) | Error::TimedOut(_) => true,
            // The table of an old link may be that of old firmware.
            Error::NoSuchAttribute(_) => !self.is_new_link,
            _ => false,
        };
        if self.wrote() || !may_help {
            return Err(error);
        }
        self.renewed().await
    }

    /// Ends this link and makes another, in the same turn.
    pub async fn renewed(self) -> Result<Self, Error> {
        self.live.retire();
        self.central.open_in_turn(self.live.address, self.turn, self.options).await
    }

    /// Switches off the notifications of a characteristic.
    pub(super) async fn unsubscribe(&mut self, handle: Handle) -> Result<(), Error> {
        let link = self.live.link.clone();
        self.request("unsubscribing", async move { link.unsubscribe(handle).await }).await
    }

    /// Makes the last checks, and writes to `handle`, which is `owner` itself or one of its descriptors.
    async fn send(
        &mut self,
        owner: &Characteristic,
        handle: Handle,
        value: Vec<u8>,
        with_response: bool,
    ) -> Result<(), Error> {
        // If the process was suspended, the call's cancellation may still be waiting to be read.
        let catch_up_time = self.live.station.catch_up_time_left();
        if !catch_up_time.is_zero() {
            sleep(catch_up_time).await;
        }
        // A link that is known to be down gives a plain failure, where a write into it would be in doubt.
        if !self.live.is_up().await {
            return Err(Error::Lost);
        }
        // The grant too may have been taken back while the system was asked.
        self.check_grant(owner)?;
        self.options.sent.check_next()?;
        // A query changes nothing, so it leaves no doubt and may be asked again.
        let had_written = self.options.sent.replace(self.options.right != Right::Query);
        let link = self.live.link.clone();
        match self.request("writing", async move { link.write(handle, &value, with_response).await }).await {
            Ok(()) => Ok(()),
            Err(error) if error.is_refusal() => {
                self.options.sent.replace(had_written);
                Err(error)
            }
            Err(error) => Err(Error::OutcomeUnknown(Box::new(error))),
        }
    }

    /// Runs one request through the link's station, and retires the link unless the peripheral answers.
    async fn request<T: Send + 'static>(
        &mut self,
        activity: &'static str,
        request: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        if self.is_retired() {
            return Err(Error::Lost);
        }
        // A request that is abandoned, here or by our caller, blocks the link, which carries one at a time.
        let retire_if_unanswered = self.retire_unless_disarmed();
        let outcome = self.live.station.call(self.options.request_timeout, activity, request).await;
        let is_answered = match &outcome {
            Ok(_) => true,
            Err(error) => error.is_refusal(),
        };
        if is_answered {
            retire_if_unanswered.disarm();
            self.has_answered = true;
            let now = Instant::now();
            *self.live.last_used.lock() = now;
            *self.live.last_answered.lock() = now;
        }
        outcome
    }

    /// Takes a timeout on a link that was answering for a value that the peripheral withholds until it is paired. One
    /// that has taken a write of this turn does not lack pairing.
    fn explain(&self, error: Error) -> Error {
        match error {
            Error::TimedOut(_) if self.has_answered && !self.wrote() => Error::Withheld,
            _ => error,
        }
    }

    /// Fails unless the operator has granted what this caller needs to write to the characteristic.
    fn check_grant(&self, characteristic: &Characteristic) -> Result<(), Error> {
        if self.is_stopping {
            return Ok(());
        }
        let guard = self.central.guard_for(&self.options.sent);
        let address = self.live.address;
        match self.options.right {
            Right::Read => Err(Error::Denied("this operation only reads, and nothing was sent".into())),
            Right::Query => guard.check_query(address, self.table(), characteristic),
            Right::Write => guard.check(address, self.table(), characteristic),
            Right::WriteRaw => guard.check_raw(address, self.table(), characteristic),
        }
    }
}
