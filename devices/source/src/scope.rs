//! Some devices reach other devices, as a radio adapter does. These types make the others' policy hold through them.

use std::{
    fmt::Debug,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::Failure;

/// What a call would do, which a gateway asks before it makes the call.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub subject: Option<Subject>,
    /// How much longer than a usual call it may take.
    pub lasts: Duration,
    /// The id of another device, and the operation of it whose work this call could do. The call is refused unless
    /// that operation is allowed without approval.
    pub equivalent_to: Option<(String, &'static str)>,
}

/// The other device that a call acts on. The gateway need not have it on its list.
#[derive(Clone, Debug)]
pub struct Subject {
    pub id: String,
    pub name: String,
    /// The operations that it has, or would have on the list.
    pub operations: Vec<String>,
    pub access: Access,
}

/// Which of the subject's own operations a call could stand in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    None,
    /// The call learns what the subject's `read` tells.
    Reads,
    /// The call sends the caller's own bytes, which could do the work of any operation.
    RawWrites,
}

/// The other devices that a call may reach. The default limits nothing.
#[derive(Clone, Debug, Default)]
pub struct CallScope {
    /// This is set if the caller has given a name for itself with this call.
    pub actor: Option<Arc<crate::Actor>>,
    pub visibility: Option<Arc<dyn Visibility>>,
    pub labels: Option<Weak<dyn Labels>>,
    /// The id of the plan's subject, once it has passed the gateway's policy.
    pub subject: Option<String>,
    /// The caller is the operator in person, who alone may destroy the names and history that are kept.
    pub is_operator: bool,
    /// The caller is a command of the gateway's own user, which names files by their paths and may replace one.
    pub takes_paths: bool,
    /// The operator has granted this one command raw writes to the device with this id.
    pub raw_write_grant: Option<Arc<str>>,
}

/// Changes the names that the gateway keeps, with the rights of the caller.
#[async_trait::async_trait]
pub trait Labels: Send + Sync {
    async fn give_name(&self, id: &str, name: &str, context: &Context) -> Result<(), Failure>;

    /// Prepares for a device to be forgotten. It fails if the caller may not forget that device.
    async fn forget(&self, id: &str, context: &Context) -> Result<(), Failure>;
}

/// What a caller may know of other devices.
pub trait Visibility: Debug + Send + Sync {
    /// Returns true if the caller may know that the device exists. `name` is what the device calls itself, or is empty.
    fn sees(&self, id: &str, name: &str) -> bool;

    /// Returns true if the caller may also learn the device's values, without anyone being asked.
    fn may_read(&self, id: &str, name: &str) -> bool;

    /// Returns true if no approval would let the caller learn them.
    fn denies_reading(&self, id: &str, name: &str) -> bool;

    /// Returns the name that the operator or an agent has given the device.
    fn given_name(&self, id: &str) -> Option<String>;

    /// Returns the ids of the devices that were given this name.
    fn named(&self, name: &str) -> Vec<String>;

    /// Returns the id of the device to which the operator has given this alias.
    fn aliased(&self, name: &str) -> Option<String>;
}
