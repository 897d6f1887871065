//! An ESPHome Bluetooth proxy as a radio.
//!
//! ```text
//! codec (plaintext, Noise) > node (the hello) > session (the socket and the clock)
//!     > subscriber (advertisements, the scan mode, signs of life) > links (requests and slots) > link
//! ```
//!
//! A proxy serves one client, and subscribing cuts off whoever had it. [`probe`] therefore never subscribes, and a
//! [`Proxy`] that was cut off itself stays away. After any other failure its station starts the scan again, and that
//! reconnects.

mod advertisements;
mod codec;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod gatt;
mod link;
mod links;
mod messages;
mod node;
mod outbox;
mod pings;
mod session;
mod settings;
mod subscriber;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    sync::{broadcast, mpsc},
    time::timeout,
};

use super::{Claim, Error, Link, Notification, Passkey, Radio, RadioParameters, Report, Slots};
use crate::clock::Time;
use link::ProxyLink;
use node::Wire;
use pings::PING_TIMEOUT;
use session::Session;

pub use error::ProxyError;
pub use node::{NodeInfo, probe};
pub use settings::{ProxyAddress, ProxyKey, ProxySettings};

const PARAMETERS: RadioParameters = RadioParameters {
    // The proxy says how many it really has.
    link_slots: node::MAX_SLOTS,
    // A proxy reports a link only once it has read the table, and gives up on a peripheral after 20 s.
    accept_timeout: Duration::from_secs(22),
    connect_timeout: Duration::from_secs(25),
    // A proxy passes on every repeat, so a restart would show nothing new.
    scan_stale_after: None,
    // The subscriber finds out by itself whether a silent proxy is still there.
    silence_timeout: Duration::from_secs(24 * 3600),
    can_be_paced: true,
    ..RadioParameters::LOCAL_ADAPTER
};
/// Finding a proxy that has moved may take this much of the 10 s that a station allows for opening a radio.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);

/// This keeps two gateways from taking a proxy from each other.
#[async_trait]
pub trait Reserve: Send + Sync + 'static {
    /// Reserves the node for this process, just before it subscribes for the first time.
    async fn reserve(&self, node: &NodeInfo) -> Result<Arc<dyn Claim>, Error>;
}

/// This finds a proxy to which DHCP has given another address.
#[async_trait]
pub trait Locate: Send + Sync + 'static {
    /// Returns where the node with that MAC address is said to be. It may wait for ever, and need not be right.
    async fn locate(&self, mac: Address) -> Option<ProxyAddress>;
    /// Notes that the node itself has answered at a new address.
    async fn note_move(&self, mac: Address, from: ProxyAddress, to: ProxyAddress);
}

/// A proxy connects when its scan is started.
pub struct Proxy {
    settings: ProxySettings,
    reserve: Option<Arc<dyn Reserve>>,
    locator: Option<Arc<dyn Locate>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// This is the latest session, which may have ended.
    session: Option<Arc<Session>>,
    claim: Option<Arc<dyn Claim>>,
    moved_to: Option<ProxyAddress>,
    is_closed: bool,
}

impl Proxy {
    pub fn new(settings: ProxySettings) -> Self {
        Self { settings, reserve: None, locator: None, state: Mutex::default() }
    }

    pub fn reserving(mut self, reserve: Arc<dyn Reserve>) -> Self {
        self.reserve = Some(reserve);
        self
    }

    /// Has the proxy looked for when it does not answer. That needs its MAC address in the settings.
    pub fn locating(mut self, locator: Arc<dyn Locate>) -> Self {
        self.locator = Some(locator);
        self
    }

    /// Returns the address of the settings, or the one to which the proxy has moved since.
    pub fn address(&self) -> ProxyAddress {
        self.state.lock().moved_to.as_ref().unwrap_or(&self.settings.address).clone()
    }

    pub fn is_subscribed(&self) -> bool {
        self.session().is_ok()
    }

    /// Returns what the node said of itself when we last subscribed.
    pub fn node(&self) -> Option<NodeInfo> {
        Some(self.latest_session()?.lock().node.clone())
    }

    fn latest_session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone()
    }

    /// Returns the session, or why there is none.
    fn session(&self) -> Result<Arc<Session>, ProxyError> {
        if self.state.lock().is_closed {
            return Err(ProxyError::Closed);
        }
        let session = self.latest_session().ok_or_else(ProxyError::silent)?;
        if let Some(reason) = session.lock().ended() {
            return Err(reason.clone());
        }
        Ok(session)
    }

    /// Returns the session, and the number by which the proxy knows the peripheral.
    fn session_for(&self, address: Address) -> Result<(Arc<Session>, u64), Error> {
        let session = self.session().map_err(|reason| self.unavailable(&reason))?;
        Ok((session, messages::number_of(address).ok_or(Error::NotHeard)?))
    }

    /// Connects to the node, at its last address or else wherever it has moved.
    async fn open(&self) -> Result<(Wire, NodeInfo), ProxyError> {
        // Without this, a node that has been given the proxy's address would be taken from its own client.
        let mac = self.settings.mac.or_else(|| Some(self.node()?.mac));
        let settings = ProxySettings { address: self.address(), key: self.settings.key.clone(), mac };
        let failure = match node::open(&settings).await {
            Ok(opened) => return Ok(opened),
            Err(failure) => failure,
        };
        // A host name follows the node by itself.
        let (Some(locator), Some(mac), true) = (&self.locator, self.settings.mac, settings.address.is_ip()) else {
            return Err(failure);
        };
        let search = async {
            let address = locator.locate(mac).await.filter(|found| *found != settings.address)?;
            let opened = node::open(&ProxySettings { address: address.clone(), ..settings.clone() }).await.ok()?;
            Some((address, opened))
        };
        let Ok(Some((address, opened))) = timeout(SEARCH_TIMEOUT, search).await else { return Err(failure) };
        self.state.lock().moved_to = Some(address.clone());
        locator.note_move(mac, settings.address, address).await;
        Ok(opened)
    }

    async fn subscribe(&self) -> Result<Arc<Session>, Error> {
        let (wire, node) = self.open().await.map_err(|reason| self.unavailable(&reason))?;
        if !node.is_proxy() {
            return Err(self.unavailable(&ProxyError::NotAProxy));
        }
        let is_claimed = self.state.lock().claim.is_some();
        let claim = match &self.reserve {
            Some(reserve) if !is_claimed => Some(reserve.reserve(&node).await?),
            _ => None,
        };
        let mut state = self.state.lock();
        if state.is_closed {
            drop(state);
            return Err(self.unavailable(&ProxyError::Closed));
        }
        if claim.is_some() {
            state.claim = claim;
        }
        let was_passive = state.session.as_ref().is_some_and(|earlier| earlier.lock().was_passive);
        Ok(state.session.insert(Session::start(wire, node, was_passive)).clone())
    }

    fn unavailable(&self, reason: &ProxyError) -> Error {
        Error::Unavailable(format!("the proxy at {}: {reason}", self.address()))
    }
}

#[async_trait]
impl Radio for Proxy {
    fn backend(&self) -> &'static str {
        "esphome"
    }

    fn parameters(&self) -> RadioParameters {
        PARAMETERS
    }

    fn slots(&self) -> Option<Slots> {
        self.session().ok()?.lock().links.slots()
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        let session = match self.session() {
            Ok(session) => {
                // The scan may have ended because the proxy hangs or cannot scan, and its session outlasts that.
                self.check().await?;
                session
            }
            Err(reason @ (ProxyError::Taken | ProxyError::Closed)) => {
                self.state.lock().claim = None;
                return Err(self.unavailable(&reason));
            }
            Err(_) => self.subscribe().await?,
        };
        session.listen().await.map_err(|reason| self.unavailable(&reason))
    }

    /// The subscription stays, since the links would end with it. A proxy pauses its own scan when it has to.
    async fn stop_scan(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn check(&self) -> Result<(), Error> {
        if let Ok(session) = self.session() {
            let pong = session.lock().ping(Time::now());
            if timeout(PING_TIMEOUT, pong.cancelled()).await.is_err() {
                return Err(self.unavailable(&ProxyError::silent()));
            }
        }
        let session = self.session().map_err(|reason| self.unavailable(&reason))?;
        if session.lock().is_scanner_broken(Time::now()) {
            return Err(self.unavailable(&ProxyError::NotScanning));
        }
        Ok(())
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        let (session, number) = self.session_for(address)?;
        Ok(session.lock().links.find(number).is_some())
    }

    fn own_address(&self) -> Option<Address> {
        Some(self.node()?.mac)
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        let (session, number) = self.session_for(address)?;
        if !session.lock().node.can_connect() {
            return Err(Error::Unsupported(
                "the proxy that hears the peripheral only listens: it needs `active: true` under `bluetooth_proxy`",
            ));
        }
        Ok(Arc::new(ProxyLink::connect(session, number, notify).await?))
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        // A proxy ends all links when it loses its subscriber.
        if let Ok((session, number)) = self.session_for(address) {
            link::disconnect(&session, number).await;
        }
        Ok(())
    }

    async fn outwait_writes(&self, address: Address) {
        if let (Some(session), Some(number)) = (self.latest_session(), messages::number_of(address)) {
            session.outwait_write(number).await;
        }
    }

    fn can_pair(&self) -> Result<(), Error> {
        match self.node() {
            Some(node) if !node.can_pair() => {
                Err(Error::Unsupported("this proxy cannot pair: it only listens, or its firmware is too old"))
            }
            _ => Ok(()),
        }
    }

    /// A proxy does not tell whether it had a bond, so this and `unpair` return true whenever they succeed.
    async fn pair(&self, address: Address, passkey: Option<Passkey>) -> Result<bool, Error> {
        self.can_pair()?;
        if passkey.is_some() {
            return Err(Error::Unsupported("a proxy cannot pair with a PIN: pair through an adapter of this machine"));
        }
        let (session, number) = self.session_for(address)?;
        link::pair(&session, number).await?;
        Ok(true)
    }

    async fn unpair(&self, address: Address) -> Result<bool, Error> {
        self.can_pair()?;
        let (session, number) = self.session_for(address)?;
        link::unpair(&session, number).await?;
        link::disconnect(&session, number).await;
        Ok(true)
    }

    async fn resume_bond(&self, address: Address) -> Result<(), Error> {
        self.pair(address, None).await?;
        Ok(())
    }

    async fn close(&self) {
        self.state.lock().is_closed = true;
        if let Some(session) = self.latest_session() {
            session.end(ProxyError::Closed);
            session.finished().await;
        }
        self.state.lock().claim = None;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if let Some(session) = &self.state.get_mut().session {
            session.end(ProxyError::Closed);
        }
    }
}
