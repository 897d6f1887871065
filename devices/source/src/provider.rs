//! How devices inside a process reach the gateway of that process.

use std::sync::Arc;

use bmahs_protocol::{DeviceId, Failure};

use crate::{
    Hosted,
    history::{Archive, HistoryAccess},
};

/// A source of in-process devices, such as a radio.
#[async_trait::async_trait]
pub trait Provider: Send + Sync + 'static {
    /// Begins to put devices on `roster`. It must return at once, and leave slow work to the background.
    fn start(&self, roster: Arc<dyn Roster>);

    /// Finishes when the devices known from the start are on the roster. The gateway waits only briefly for it.
    async fn ready(&self) {}

    /// Takes up now what has changed in the files that it follows. Returns false if it could not start with them.
    async fn catch_up(&self) -> bool {
        true
    }

    /// Looks for an id or a name that a caller wants and no device has yet. Finishes when that device is on the roster,
    /// or will not be soon.
    async fn look_for(&self, _wanted: &str) {}

    /// Finishes when no more devices are to be expected, which for a radio that listens is never.
    async fn all_found(&self) {}

    /// Waits for a device to show what it is, if it was put on the roster before that. Fails if it will not soon.
    /// The gateway calls this when a caller wants an operation that the device does not have.
    async fn identify(&self, _id: &DeviceId) -> Result<(), Failure> {
        Ok(())
    }

    /// Finishes when the provider has searched for so long that two devices with one name would both be on the roster.
    async fn namesakes_heard(&self) {}

    /// Tries a key against what the device `id` sends, and fails if the key is of no use. Returns `None` if no device
    /// of this source could have that id.
    async fn try_key(&self, _id: &str, _key: &str) -> Result<Option<KeyTrial>, Failure> {
        Ok(None)
    }

    /// Erases all that the source keeps of a device, for the operator. Returns true if the device will stay away.
    async fn forget(&self, _id: &str) -> Result<bool, Failure> {
        Ok(false)
    }

    /// Returns the names that users gave its devices when the source, and not the gateway, kept those.
    async fn kept_names(&self) -> Vec<KeptName> {
        Vec::new()
    }

    /// Drops such a name, which the gateway keeps from now on.
    async fn drop_kept_name(&self, _id: &str) {}

    /// Returns history that the gateway should move into its own. It must return at once, without reading any.
    fn archive(&self) -> Option<Arc<dyn Archive>> {
        None
    }

    /// Lets go of the devices. The process is about to exit, and waits only briefly for this.
    async fn stop(&self) {}
}

/// A name that a source of devices has kept since an earlier version.
pub struct KeptName {
    pub id: String,
    pub name: String,
    pub is_by_agent: bool,
}

/// What a source has learnt of a key that it has no reason to refuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyTrial {
    Fits,
    /// The device has sent nothing to try it on.
    Untried,
    /// The device is given the key when it is called, and nothing that it sends by itself needs one.
    UsedInCalls,
}

/// The gateway's list of devices. It may be called from any thread.
pub trait Roster: Send + Sync {
    /// Adds a device, or changes its listing. It takes its id from any LAN device that claims it.
    fn add(&self, device: Hosted, listing: Listing);

    fn remove(&self, id: &DeviceId);

    /// Returns the history that the gateway keeps of its devices.
    fn history(&self) -> Option<Arc<dyn HistoryAccess>> {
        None
    }
}

/// How a device appears among the tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// The word that is shown as the device's `source`.
    pub source: &'static str,
    pub priority: Priority,
    /// Within one priority, lower ranks are listed first. LAN devices have rank 0.
    pub rank: u8,
    /// The operations to list, if not all. With none, the device is callable but appears in no list.
    pub only: Option<&'static [&'static str]>,
    /// These operations are listed only if the device is pinned.
    pub only_if_pinned: &'static [&'static str],
}

/// How much a device's tools are wanted. The earlier variants get room in the list first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Its operations are from a draft, which someone has saved in order to try them.
    Draft,
    /// The operator or a user has chosen it.
    Chosen,
    /// It has only been found, and may be a neighbour's.
    #[default]
    Found,
}

impl Listing {
    /// Returns true if this action is to have a tool in the list, where there is room.
    pub fn lists(&self, action: &str, is_pinned: bool) -> bool {
        self.only.is_none_or(|only| only.contains(&action)) && (is_pinned || !self.only_if_pinned.contains(&action))
    }
}
