//! Everything that belongs to one radio: its scan, its dialling, its link slots, its status and its gaps.
//!
//! A station is the only caller of its radio, and puts a deadline on every call. It knows nothing of other stations.

mod dial;
mod gaps;
mod scan;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    runtime,
    sync::{Notify, Semaphore, watch},
    time::{Instant, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    clock::Time,
    radio::{Claim, Error, NamedRadio, Passkey, Radio, RadioId, RadioLabel, RadioParameters},
};
use gaps::GapTracker;

/// One request, whether to a peripheral or to the system, may take this long.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A station drives one radio.
pub struct Station {
    id: RadioId,
    radio: Arc<dyn Radio>,
    label: Mutex<RadioLabel>,
    parameters: RadioParameters,
    /// Calls of the radio run here, while their deadlines run with the caller, so a blocked radio blocks no caller.
    runtime: runtime::Handle,
    /// This is cancelled when the program stops, or the radio is taken off the list.
    pub closing: CancellationToken,

    status: watch::Sender<Status>,
    has_ever_scanned: AtomicBool,
    /// All stations signal here each time that they set their status.
    status_updates: watch::Sender<()>,
    gaps: Mutex<GapTracker>,
    /// This tells the scanner that a caller is waiting to hear something.
    scan_wanted: Notify,
    /// Until this moment the scan is restarted every second, so that the controller reports a packet again.
    refresh_until: Mutex<Instant>,
    /// The scanner holds this while it scans, and gives it up when `pause_requested` asks for it.
    scan_lock: tokio::sync::Mutex<()>,
    pause_requested: Notify,

    /// An attempt to connect holds this, since a radio makes one at a time.
    dial_lock: tokio::sync::Mutex<()>,
    /// Each link holds one of these permits.
    link_slots: Arc<Semaphore>,
    /// This tells idle links to close early, because every slot is taken and another is needed.
    slot_wanted: Notify,
}

/// This says whether a radio can be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    Starting,
    /// The adapter has been up since this moment. Restarts of the scan do not count.
    Scanning(Instant),
    Down(Error),
}

impl Station {
    /// Makes a station, which does nothing until [`Station::scan`] runs.
    pub fn new(
        id: RadioId,
        named: NamedRadio,
        runtime: runtime::Handle,
        closing: CancellationToken,
        status_updates: watch::Sender<()>,
    ) -> Self {
        let NamedRadio { radio, label } = named;
        let parameters = radio.parameters();
        Self {
            id,
            radio,
            label: Mutex::new(label),
            parameters,
            runtime,
            closing,
            status: watch::Sender::new(Status::Starting),
            has_ever_scanned: AtomicBool::new(false),
            status_updates,
            gaps: Mutex::new(GapTracker::new(Time::now())),
            scan_wanted: Notify::new(),
            refresh_until: Mutex::new(Instant::now()),
            scan_lock: tokio::sync::Mutex::new(()),
            pause_requested: Notify::new(),
            dial_lock: tokio::sync::Mutex::new(()),
            link_slots: Arc::new(Semaphore::new(parameters.link_slots)),
            slot_wanted: Notify::new(),
        }
    }

    pub fn id(&self) -> RadioId {
        self.id
    }

    pub fn label(&self) -> RadioLabel {
        self.label.lock().clone()
    }

    pub fn set_label(&self, label: RadioLabel) {
        *self.label.lock() = label;
    }

    pub fn drives(&self, radio: &Arc<dyn Radio>) -> bool {
        Arc::ptr_eq(&self.radio, radio)
    }

    /// Returns true if the operator has asked for this radio, or it has worked.
    pub fn is_expected(&self) -> bool {
        self.has_ever_scanned.load(Ordering::Relaxed) || !self.label.lock().is_optional
    }

    pub fn backend(&self) -> &'static str {
        self.radio.backend()
    }

    pub fn parameters(&self) -> &RadioParameters {
        &self.parameters
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub fn is_scanning(&self) -> bool {
        self.status.borrow().since().is_some()
    }

    /// Returns true if a pause of the radios' thread would lose nothing here.
    pub fn can_be_paced(&self) -> bool {
        self.parameters.can_be_paced || matches!(*self.status.borrow(), Status::Down(_))
    }

    /// Fails unless the radio says within `limit` that it is there and switched on.
    pub async fn check(&self, limit: Duration) -> Result<(), Error> {
        let radio = self.radio.clone();
        self.call(limit, "checking the adapter", async move { radio.check().await }).await
    }

    /// Returns true if any program has a link to the peripheral through this radio.
    pub async fn is_connected(&self, address: Address, limit: Duration) -> bool {
        let radio = self.radio.clone();
        let request = async move { radio.is_connected(address).await };
        self.call(limit, "checking the link", request).await == Ok(true)
    }

    /// Tries once to reserve the peripheral for this process.
    pub async fn claim(&self, address: Address) -> Result<Arc<dyn Claim>, Error> {
        let radio = self.radio.clone();
        self.call(REQUEST_TIMEOUT, "connecting", async move { radio.claim(address).await }).await
    }

    pub fn can_pair(&self) -> Result<(), Error> {
        self.radio.can_pair()
    }

    pub fn lists_bonds(&self) -> bool {
        self.radio.lists_bonds()
    }

    /// Returns the names under which its bonds are stored. A proxy of the settings tells the second only when it is up.
    pub fn bond_keys(&self) -> Vec<String> {
        let mut keys = vec![self.label().key];
        keys.extend(self.radio.own_address().map(|address| address.to_string()));
        keys.dedup();
        keys
    }

    pub async fn has_bond(&self, address: Address, limit: Duration) -> Result<bool, Error> {
        let radio = self.radio.clone();
        self.call(limit, "looking for a pairing", async move { radio.has_bond(address).await }).await
    }

    /// Returns the request to pair. Like any request on a link, it is to be run by [`Station::call`].
    pub fn pairing(
        &self,
        address: Address,
        passkey: Option<Passkey>,
    ) -> impl Future<Output = Result<bool, Error>> + use<> {
        let radio = self.radio.clone();
        async move { radio.pair(address, passkey).await }
    }

    /// Forgets this radio's bond with the peripheral, and returns true if there was one.
    pub async fn unpair(&self, address: Address, limit: Duration) -> Result<bool, Error> {
        let radio = self.radio.clone();
        self.call(limit, "unpairing", async move { radio.unpair(address).await }).await
    }

    /// Runs a request to the radio or to one of its links, for `limit` at most. `activity` names it in a timeout.
    pub async fn call<T: Send + 'static>(
        &self,
        limit: Duration,
        activity: &'static str,
        request: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let task = AbortOnDropHandle::new(self.runtime.spawn(request));
        match timeout(limit, task).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(task_failure)) => Err(Error::Failed(task_failure.to_string())),
            Err(_) => Err(Error::TimedOut(activity)),
        }
    }
}

impl Status {
    /// Returns the moment since which the radio has been scanning, if it is.
    pub fn since(&self) -> Option<Instant> {
        match self {
            Self::Scanning(since) => Some(*since),
            Self::Starting | Self::Down(_) => None,
        }
    }
}
