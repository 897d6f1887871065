//! One caller's turn with a peripheral.

use std::sync::Arc;

use bmahs_ble_decode::MAX_VALUE;
use tokio::{sync::OwnedMutexGuard, time::Instant};
use tokio_util::sync::DropGuard;
use uuid::Uuid;

use super::{
    Central, Hold, LinkOptions, Right, Subscription,
    keep::{Live, Turn},
};
use crate::{
    clock::Time,
    guard::Guard,
    radio::{Characteristic, Error, Handle, Link, Properties, Table},
};

/// An ATT write spends this much of the MTU on its opcode and handle.
const WRITE_HEADER: u16 = 3;

/// Nobody else sends anything to the peripheral until this is dropped. The link then stays for a while, for the next.
pub struct Connection {
    central: Arc<Central>,
    live: Arc<Live>,
    turn: Turn,
    /// The link was made for this turn.
    fresh: bool,
    /// The peripheral has shown, since the caller began, that it can hear us.
    answering: bool,
    terms: LinkOptions,
}

impl Connection {
    pub(super) fn new(central: Arc<Central>, live: Arc<Live>, turn: Turn, fresh: bool, terms: LinkOptions) -> Self {
        *live.used.lock() = Instant::now();
        let answering = fresh || *live.answered.lock() > terms.began;
        Self { central, live, turn, fresh, answering, terms }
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

    /// The most bytes in a write without response, if the system tells.
    pub fn longest_command(&self) -> Option<usize> {
        self.mtu().map(|mtu| mtu.saturating_sub(WRITE_HEADER).into())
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
        self.terms.sent.is_set()
    }

    /// Reads a characteristic or a descriptor.
    pub async fn read(&mut self, handle: Handle) -> Result<Vec<u8>, Error> {
        let outcome = self.request("reading", move |link| async move { link.read(handle).await }).await;
        outcome.map_err(|error| self.explain(error))
    }

    /// Says whether the characteristic may be written at all, so that several writes can be all or none.
    pub fn may_write(&self, characteristic: &Characteristic) -> Result<(), Error> {
        self.is_granted(characteristic)?;
        if !characteristic.properties.writable() {
            let selector = self.table().selector(characteristic);
            return Err(Error::NoSuchAttribute(format!("characteristic {selector} cannot be written")));
        }
        Ok(())
    }

    /// Makes every check of [`Connection::write`], and says whether it would ask for a response.
    pub fn check_write(&self, to: &Characteristic, value: &[u8], response: Option<bool>) -> Result<bool, Error> {
        self.may_write(to)?;
        let response = response.unwrap_or(to.properties.any(Properties::WRITE));
        // Without a response, nothing would show that a system had cut it short.
        let room = self.longest_command().filter(|_| !response).unwrap_or(MAX_VALUE);
        if value.len() > room {
            let (selector, kind) = (self.table().selector(to), if response { "with" } else { "without" });
            return Err(Error::Unfit(format!(
                "characteristic {selector} takes {room} bytes at most in a write {kind} response, so it was not sent"
            )));
        }
        Ok(response)
    }

    /// Writes once, if the guard allows it, and says whether the peripheral confirmed it. It is asked to confirm
    /// wherever it can, unless `response` says otherwise.
    pub async fn write(&mut self, to: &Characteristic, value: Vec<u8>, response: Option<bool>) -> Result<bool, Error> {
        let response = self.check_write(to, &value, response)?;
        self.send(to, to.handle, value, response).await
    }

    /// Writes a descriptor of `owner` once, if the guard would allow a write to `owner`.
    pub async fn write_descriptor(&mut self, owner: &Characteristic, uuid: Uuid, value: Vec<u8>) -> Result<(), Error> {
        self.is_granted(owner)?;
        self.send(owner, owner.require_descriptor(uuid)?.handle, value, true).await.map(drop)
    }

    /// Pairs, if the guard allows it, and says whether that changed anything.
    pub async fn pair(&mut self) -> Result<bool, Error> {
        let (radio, address) = (self.central.radio.clone(), self.live.address);
        self.central.may_pair(address)?;
        self.terms.sent.check_next()?;
        let passkey = self.central.guard().passkeys.get(&address).copied();
        self.request("pairing", move |_| async move { radio.pair(address, passkey).await }).await
    }

    /// A subscription to nothing yet.
    pub fn subscription(&self) -> Subscription {
        Subscription::new(self.central.clone(), self.live.clone(), OwnedMutexGuard::mutex(&self.turn).clone())
    }

    /// Adds a characteristic to a subscription that this connection gave.
    pub async fn subscribe(&mut self, subscription: &mut Subscription, handle: Handle) -> Result<(), Error> {
        if !self.live.subscribers.lock().contains_key(&handle) {
            let outcome = self.request("subscribing", move |link| async move { link.subscribe(handle).await }).await;
            outcome.map_err(|error| self.explain(error))?;
        }
        subscription.add(handle);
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
        self.renewed().await
    }

    /// Ends this link and makes another, in the same turn.
    pub async fn renewed(self) -> Result<Self, Error> {
        self.live.retired.cancel();
        self.central.attach(self.live.address, self.turn, self.terms).await
    }

    pub(super) async fn request<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &mut self,
        doing: &'static str,
        call: impl FnOnce(Arc<dyn Link>) -> F,
    ) -> Result<T, Error> {
        if self.live.retired.is_cancelled() {
            return Err(Error::Lost);
        }
        // A request that is abandoned, here or by our caller, blocks the link: it carries one at a time.
        let abandoned = self.retire_unless_disarmed();
        let outcome = self.central.bounded(self.terms.patience, doing, call(self.live.link.clone())).await;
        if outcome.as_ref().map_or_else(Error::is_refusal, |_| true) {
            abandoned.disarm();
            self.answering = true;
            (*self.live.used.lock(), *self.live.answered.lock()) = (Instant::now(), Instant::now());
        }
        outcome
    }

    fn explain(&self, error: Error) -> Error {
        if self.answering && matches!(error, Error::TimedOut(_)) { Error::Withheld } else { error }
    }

    fn is_granted(&self, characteristic: &Characteristic) -> Result<(), Error> {
        let check = match self.terms.right {
            Right::Read => return Err(Error::Denied("this operation only reads, and nothing was sent".into())),
            Right::Query => Guard::check_query,
            Right::Write => Guard::check,
            Right::WriteRaw => Guard::check_raw,
        };
        check(&self.central.guard(), self.live.address, self.table(), characteristic)
    }

    async fn send(
        &mut self,
        owner: &Characteristic,
        handle: Handle,
        value: Vec<u8>,
        response: bool,
    ) -> Result<bool, Error> {
        // If the process was stopped, the call's cancellation may still be waiting to be read.
        let catching_up = self.central.hearing.lock().catching_up_for(Time::now());
        if !catching_up.is_zero() {
            tokio::time::sleep(catching_up).await;
        }
        // A link that is known to be down gives a plain failure, where a write into it would be in doubt.
        if !self.central.is_up(&self.live).await {
            return Err(Error::Lost);
        }
        // The grant too may have been taken back while the system was asked.
        self.is_granted(owner)?;
        self.terms.sent.check_next()?;
        // A query changes nothing, so it leaves no doubt and may be asked again.
        let earlier = self.terms.sent.replace(self.terms.right != Right::Query);
        let outcome =
            self.request("writing", move |link| async move { link.write(handle, &value, response).await }).await;
        match outcome {
            Ok(()) => Ok(response),
            Err(error) if error.is_refusal() => {
                self.terms.sent.replace(earlier);
                Err(error)
            }
            Err(error) => Err(Error::OutcomeUnknown(Box::new(error))),
        }
    }
}
