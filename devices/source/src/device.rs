//! A device in the gateway's own process.

use std::sync::Arc;

use bmahs_device::{Context, Device, Host};
use bmahs_protocol::{Call, Failure};

use crate::{Plan, ValueSink};

/// What a device in the gateway's process can tell the gateway, beyond its hello and its replies.
#[async_trait::async_trait]
pub trait LocalDevice: Device {
    /// Returns which other device a call would act on, and how long the call may take.
    async fn plan(&self, _call: &Call, _context: &Context) -> Result<Plan, Failure> {
        Ok(Plan::default())
    }

    /// Returns the names that it has beside the one in its hello. The operator's restrictions hold under those too.
    fn other_names(&self) -> Vec<String> {
        Vec::new()
    }

    /// Returns the names of the readings that its events can have. This is needed only where `read` or `status` does
    /// not declare each as a field of its result.
    fn readings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Has the device report its values to `sink`, at once and whenever it learns any. The gateway takes no values from
    /// the replies and events of such a device, since only the device knows when each was measured.
    fn report_values_to(&self, _sink: Arc<dyn ValueSink>) {}

    /// Returns true if this action ends the calls that were asked for before it, so that it must not wait for them.
    fn ends_earlier_calls(&self, _action: &str) -> bool {
        false
    }

    /// Returns the strength in dBm with which a radio last heard it.
    fn signal(&self) -> Option<i16> {
        None
    }

    /// Returns the radio that hears it best, if that tells anything of where it is.
    fn heard_by(&self) -> Option<HeardBy> {
        None
    }

    /// Returns true if its history should stay off the disk, as that of a passer-by should.
    fn is_transient(&self) -> bool {
        false
    }

    /// Returns what the operator has to mend before the device can work.
    fn trouble(&self) -> Option<Trouble> {
        None
    }

    /// Tells the device that an owner has gone, so that it can let go of whatever it kept for that owner.
    async fn owner_left(&self, _owner: &str) {}
}

/// A device as a provider hands it to the gateway. Any [`Host`] converts into one.
#[derive(Clone)]
pub struct Hosted {
    pub host: Arc<Host>,
    /// The device inside the host, if it is a [`LocalDevice`].
    pub device: Option<Arc<dyn LocalDevice>>,
}

/// This names a radio as the operator does.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct HeardBy {
    pub radio: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room: Option<String>,
}

/// Why a device cannot work as it is configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub kind: TroubleKind,
    /// Whole sentences that say what is wrong and where to mend it.
    pub advice: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TroubleKind {
    NeedsKey,
    WrongKey,
    /// The configuration names its address, and nothing has come from there.
    NeverHeard,
    /// It speaks only of changes, and the radio that hears it is down.
    RadioDown,
}

impl Hosted {
    /// Puts a host around `device`. This must be called inside a tokio runtime.
    pub fn new(device: Arc<dyn LocalDevice>) -> Self {
        Self { host: Host::with_dialect(device.clone(), None), device: Some(device) }
    }
}

impl From<Arc<Host>> for Hosted {
    fn from(host: Arc<Host>) -> Self {
        Self { host, device: None }
    }
}
