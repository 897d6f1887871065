//! For a device that reaches other devices, as a radio adapter does. Their policy must hold through it.

use std::{fmt::Debug, sync::Arc, time::Duration};

/// What a call would do, which a gateway asks before it makes the call.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub subject: Option<Subject>,
    /// How much longer than a usual call it may take.
    pub lasts: Duration,
    /// The device id and the operation whose work it could do. It is refused unless that is allowed without approval.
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
    /// It learns what the subject's `read` tells.
    Reads,
    /// It sends the caller's own bytes, which could be any of them.
    RawWrites,
}

/// The other devices that a call may reach. The default limits nothing.
#[derive(Clone, Debug, Default)]
pub struct CallScope {
    pub visibility: Option<Arc<dyn Visibility>>,
    /// The id of the plan's subject, once it has passed the gateway's policy.
    pub subject: Option<String>,
    /// The caller is the operator in person, who alone may destroy the names and history that are kept.
    pub is_operator: bool,
}

/// What a caller may know of other devices.
pub trait Visibility: Debug + Send + Sync {
    /// `name` is what the device calls itself, or is empty.
    fn sees(&self, id: &str, name: &str) -> bool;

    /// Returns true if the caller may also learn the device's values, without anyone being asked.
    fn may_read(&self, id: &str, name: &str) -> bool;

    /// Returns true if no approval would let the caller learn them.
    fn denies_reading(&self, id: &str, name: &str) -> bool;

    /// Returns true if a device that has these `actions` would escape a rule by ceasing to be called `name`.
    fn restricts_by_name(&self, name: &str, actions: &[String]) -> bool;

    /// Returns true if `name` already selects a device other than `id`.
    fn selects_another(&self, name: &str, id: &str) -> bool;

    /// The id that the operator has given this alias.
    fn aliased(&self, name: &str) -> Option<String>;
}
