//! What the bridge needs from a Bluetooth adapter, and the adapters that provide it.
//!
//! A radio does what it is told and no more. Its station puts deadlines on it, and `Central` has the queues, the
//! retries and the write guard, so that those work in the same way for every radio.

mod absent;
#[cfg(target_os = "linux")]
mod bluez;
// Its logic is tested on Linux too, where nothing else uses it.
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", expect(dead_code))]
mod btle;
mod claim;
mod error;
pub mod esphome;
mod gatt;
mod named;
mod parameters;
mod passkey;
pub mod sim;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble_decode::{Address, Advertisement};
use tokio::sync::{broadcast, mpsc};

use crate::clock::Time;

pub use absent::Absent;
#[cfg(target_os = "linux")]
pub use bluez::System;
#[cfg(not(target_os = "linux"))]
pub use btle::System;
pub use claim::{Claim, Unshared, claim};
pub use error::Error;
pub use gatt::{Characteristic, Descriptor, Handle, Properties, Service, Table};
pub use named::{NamedRadio, RadioLabel};
pub use parameters::RadioParameters;
pub use passkey::Passkey;

/// This many advertisements may wait to be handled. If more come, the scan starts again and reports a gap.
const REPORT_BACKLOG: usize = 4096;

/// A radio is one adapter. Any of these calls may take for ever.
#[async_trait]
pub trait Radio: Send + Sync + 'static {
    /// Returns the name of what drives the radio, for a diagnosis or a capture.
    fn backend(&self) -> &'static str {
        "none"
    }
    /// Returns the radio's limits and delays. Its station asks once.
    fn parameters(&self) -> RadioParameters {
        RadioParameters::LOCAL_ADAPTER
    }
    /// Returns how many links the radio can hold and has room for, if it tells.
    fn slots(&self) -> Option<Slots> {
        None
    }
    /// Starts scanning, unless the adapter is switched off. The channel closes when the scan has failed.
    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error>;
    async fn stop_scan(&self) -> Result<(), Error>;
    /// Fails if the adapter is no longer there and switched on.
    async fn check(&self) -> Result<(), Error>;
    /// Returns true if any program has a link to the peripheral through this radio.
    async fn is_connected(&self, address: Address) -> Result<bool, Error>;
    /// Reserves the peripheral for this process. If another has it, this fails at once and asks the other to let go.
    async fn claim(&self, address: Address) -> Result<Arc<dyn Claim>, Error> {
        claim(&address.device_id()).await
    }
    /// Connects, or joins another program's link, and reads the GATT table afresh.
    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error>;
    /// Ends our link, or our attempt to make one. It only lets go of another program's.
    async fn disconnect(&self, address: Address) -> Result<(), Error>;
    /// Returns once a write to the peripheral that was left unanswered can no longer leave this machine. It runs beside
    /// [`Radio::disconnect`]. Only a radio across a network has anything to wait for.
    async fn outwait_writes(&self, _address: Address) {}
    /// Fails, saying what to do instead, if this radio cannot pair and unpair.
    fn can_pair(&self) -> Result<(), Error> {
        Err(Error::Denied("this radio cannot pair or unpair".into()))
    }
    /// Returns true if the radio can say what it is paired with. The bonds of any other are stored for it.
    fn lists_bonds(&self) -> bool {
        false
    }
    /// Returns the address by which a radio with stored bonds is known wherever it moves, once it has told that.
    fn own_address(&self) -> Option<Address> {
        None
    }
    /// Returns true if the radio lists a bond with the peripheral.
    async fn has_bond(&self, _address: Address) -> Result<bool, Error> {
        Ok(false)
    }
    /// Pairs with a connected peripheral. Returns false if it was paired already.
    async fn pair(&self, _address: Address, _passkey: Option<Passkey>) -> Result<bool, Error> {
        self.can_pair()?;
        Ok(false)
    }
    /// Forgets the bond with a peripheral. Returns false if there was none.
    async fn unpair(&self, _address: Address) -> Result<bool, Error> {
        self.can_pair()?;
        Ok(false)
    }
    /// Encrypts a new link to a peripheral that this radio has paired with. A system does that without being asked.
    async fn resume_bond(&self, _address: Address) -> Result<(), Error> {
        Ok(())
    }
    /// Leaves the radio as it was found. It is not used afterwards.
    async fn close(&self) {}
}

/// A link is a connection to one peripheral. A handle names a characteristic or a descriptor of its table.
#[async_trait]
pub trait Link: Send + Sync + 'static {
    fn table(&self) -> &Table;
    /// Returns the negotiated ATT MTU, if the system tells it.
    fn mtu(&self) -> Option<u16> {
        None
    }
    /// Returns how long after it was opened the link may be falling while it still looks sound. Nothing is written to
    /// it until then.
    fn settle_time(&self) -> Duration {
        Duration::ZERO
    }
    async fn is_up(&self) -> Result<bool, Error>;
    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error>;
    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error>;
    async fn subscribe(&self, handle: Handle) -> Result<(), Error>;
    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error>;
}

/// A scan gives one of these for each thing that it has to say.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Sighting(Sighting),
    /// The radio could not hear just now, so advertisements may have been lost.
    Gap,
}

/// Each link takes one of a radio's slots. A radio that only listens has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    pub free: usize,
    pub limit: usize,
}

/// A radio has this number for as long as the process runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RadioId(pub u16);

/// A sighting is what was heard from a peripheral. Systems report an advertisement in parts, so any field may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub address: Address,
    /// This radio heard it. A radio leaves the field alone, and its station fills it in.
    pub radio: RadioId,
    /// It was heard at this time. What a system only remembers has no time, and shows only what the peripheral is.
    pub at: Option<Time>,
    /// A radio that knows only when the report arrived gives the earliest time at which it can have been heard.
    pub not_before: Option<Time>,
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
        Self {
            address,
            radio: RadioId::default(),
            at: None,
            not_before: None,
            rotating: false,
            connected: false,
            rssi: None,
            tx_power: None,
            advertisement,
        }
    }

    /// Returns the advertised name, which is empty if there is none.
    pub fn name(&self) -> &str {
        self.advertisement.name()
    }

    /// Returns true if the sighting lists the service or has data of it.
    pub fn advertises(&self, service: uuid::Uuid) -> bool {
        self.advertisement.service_uuids.contains(&service) || self.advertisement.service_data.contains_key(&service)
    }

    /// Returns the sighting without the data in which a sensor sends its readings.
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
