//! What the bridge needs from a Bluetooth adapter, and the adapters that provide it.
//!
//! A radio does what it is told and no more. Deadlines, queues, retries and the write guard belong to
//! `Central`, so they are the same for every radio.

mod absent;
#[cfg(target_os = "linux")]
mod bluez;
// Its logic is tested on Linux too, where nothing else uses it.
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", expect(dead_code))]
mod btle;
mod claim;
mod error;
mod gatt;
mod passkey;
pub mod sim;

use std::sync::Arc;

use async_trait::async_trait;
use bmahs_ble_decode::{Address, Advertisement};
use tokio::sync::{broadcast, mpsc};

use crate::clock::Time;

pub use absent::Absent;
#[cfg(target_os = "linux")]
pub use bluez::System;
#[cfg(not(target_os = "linux"))]
pub use btle::System;
pub use claim::Claim;
pub use error::Error;
pub use gatt::{Characteristic, Descriptor, Handle, Properties, Service, Table};
pub use passkey::Passkey;

/// The advertisements that may wait to be handled. If more come, the scan starts again and reports a gap.
const BACKLOG: usize = 4096;

/// One adapter. Any of these calls may take for ever.
#[async_trait]
pub trait Radio: Send + Sync + 'static {
    /// What drives it, for a diagnosis or a capture to name.
    fn backend(&self) -> &'static str {
        "none"
    }
    /// Starts scanning, unless the adapter is switched off. The channel closes when the scan has failed.
    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error>;
    async fn stop_scan(&self) -> Result<(), Error>;
    /// Fails if the adapter is no longer there and switched on.
    async fn check(&self) -> Result<(), Error>;
    /// Whether any program on this machine has a link to the peripheral.
    async fn is_connected(&self, address: Address) -> Result<bool, Error>;
    /// Reserves the peripheral for this process. If another has it, this fails at once and asks the other to let go.
    async fn claim(&self, _address: Address) -> Result<Arc<dyn Claim>, Error> {
        Ok(Arc::new(claim::Unshared))
    }
    /// Connects, or joins another program's link, and reads the GATT table afresh.
    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error>;
    /// Ends our link, or our attempt to make one. It only lets go of another program's.
    async fn disconnect(&self, address: Address) -> Result<(), Error>;
    /// Fails, saying what to do instead, if this radio cannot pair and unpair.
    fn can_pair(&self) -> Result<(), Error> {
        Err(Error::Denied("this radio cannot pair or unpair".into()))
    }
    /// Pairs with a connected peripheral. False if it was paired already.
    async fn pair(&self, _address: Address, _passkey: Option<Passkey>) -> Result<bool, Error> {
        self.can_pair().map(|()| false)
    }
    /// False if it was not paired.
    async fn unpair(&self, _address: Address) -> Result<bool, Error> {
        self.can_pair().map(|()| false)
    }
}

/// A connection to one peripheral. A handle names a characteristic or a descriptor of its table.
#[async_trait]
pub trait Link: Send + Sync + 'static {
    fn table(&self) -> &Table;
    /// The negotiated ATT MTU, if the system tells.
    fn mtu(&self) -> Option<u16> {
        None
    }
    /// Returns true if another program made it, and so may end it at any time.
    fn is_borrowed(&self) -> bool {
        false
    }
    async fn is_up(&self) -> Result<bool, Error>;
    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error>;
    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error>;
    async fn subscribe(&self, handle: Handle) -> Result<(), Error>;
    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error>;
}

/// What a scan has to say.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Sighting(Sighting),
    /// The radio could not hear just now, so advertisements may have been lost.
    Gap,
}

/// What was heard from a peripheral. Systems report an advertisement in parts, so any field may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub address: Address,
    /// When it was heard. There is no time for what a system only remembers, and such data only shows what the peripheral is.
    pub at: Option<Time>,
    /// The address is a private one, which its owner replaces every few minutes.
    pub rotating: bool,
    /// Some program on this machine has a link to it, if the system tells.
    pub connected: bool,
    pub rssi: Option<i16>,
    pub tx_power: Option<i16>,
    pub advertisement: Advertisement,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notification {
    pub handle: Handle,
    pub value: Vec<u8>,
}

impl Sighting {
    pub fn new(address: Address, advertisement: Advertisement) -> Self {
        let advertisement = Advertisement { address: address.mac(), ..advertisement };
        Self { address, at: None, rotating: false, connected: false, rssi: None, tx_power: None, advertisement }
    }

    /// Empty if it has none.
    pub fn name(&self) -> &str {
        self.advertisement.name()
    }

    pub fn advertises(&self, service: uuid::Uuid) -> bool {
        self.advertisement.service_uuids.contains(&service) || self.advertisement.service_data.contains_key(&service)
    }

    /// Returns it without the data in which a sensor sends its readings.
    pub fn without_data(&self) -> Self {
        let mut bare = self.clone();
        bare.advertisement.service_data.clear();
        bare.advertisement.manufacturer_data.clear();
        bare
    }

    pub fn has_data(&self) -> bool {
        !self.advertisement.service_data.is_empty() || !self.advertisement.manufacturer_data.is_empty()
    }
}
