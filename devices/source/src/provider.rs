//! How devices inside a process reach the gateway of that process.

use std::sync::Arc;

use bmahs_protocol::{DeviceId, Failure};

use crate::Hosted;

/// A source of in-process devices, such as a radio.
#[async_trait::async_trait]
pub trait Provider: Send + Sync + 'static {
    /// Begins to put devices on `roster`. It must return at once, and leave slow work to the background.
    fn start(&self, roster: Arc<dyn Roster>);

    /// Finishes when the devices known from the start are on the roster. The gateway waits only briefly for it.
    async fn ready(&self) {}

    /// A caller wants an id or name that nothing has yet. Finishes when it is on the roster, or will not be soon.
    async fn look_for(&self, _wanted: &str) {}

    /// Finishes when no more devices are to be expected, which for a radio that listens is never.
    async fn all_found(&self) {}

    /// A caller wants an operation that the device does not have. If the device is on the roster before it has shown
    /// what it is, this finishes when it has, or fails if it will not soon.
    async fn identify(&self, _id: &DeviceId) -> Result<(), Failure> {
        Ok(())
    }

    /// Finishes when a second device of some name would be on the roster by now.
    async fn namesakes_heard(&self) {}

    /// The process is about to exit, and waits only briefly for this.
    async fn stop(&self) {}
}

/// The gateway's list of devices. It may be called from any thread.
pub trait Roster: Send + Sync {
    /// Adds a device, or changes its listing. It takes its id from any LAN device that claims it.
    fn add(&self, device: Hosted, listing: Listing);

    fn remove(&self, id: &DeviceId);
}

/// How a device appears among the tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// Shown as the device's `source`.
    pub source: &'static str,
    /// Lower ranks are listed first. LAN devices have rank 0.
    pub rank: u8,
    /// The operations to list, if not all. With none, the device is callable but appears in no list.
    pub only: Option<&'static [&'static str]>,
}
