//! What an owner may see and do: the operator's settings, narrowed by the owner's own rights.

mod own_names;
mod subject;
pub mod unmatched;

use std::sync::Arc;

use bmahs_protocol::{Hello, Operation, common};
pub use own_names::{OwnNames, published_id};
use subject::{
    Effect::{Grants, Restricts},
    Subject,
};
use tokio::sync::watch;

use crate::{
    PeripheralIds,
    config::{Glob, LiveConfig},
};

/// The operation of a Bluetooth peripheral that tells its values.
pub const READ: &str = "read";
/// Every sensor has these too, and they tell the same.
const LIKE_READ: [&str; 2] = ["watch", "history"];
/// The one read-only operation of a peripheral that tells none of them.
const MANUAL: &str = "manual";

/// What a named token is limited to. The default limits nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    pub read_only: bool,
    pub allow: Vec<Glob>,
    pub deny: Vec<Glob>,
}

/// It always answers by the settings of this moment.
#[derive(Clone, Debug)]
pub struct Policy {
    settings: watch::Receiver<Arc<LiveConfig>>,
    peripheral_ids: &'static dyn PeripheralIds,
    own_names: OwnNames,
    /// The name of the one device that this copy is asked about, if the registry may not have it.
    heard_name: Option<String>,
    pub rights: Rights,
}

impl Policy {
    pub fn new(settings: watch::Receiver<Arc<LiveConfig>>, own_names: OwnNames, rights: Rights) -> Self {
        let peripheral_ids = settings.borrow().devices.peripheral_ids();
        Self { settings, peripheral_ids, own_names, heard_name: None, rights }
    }

    /// Returns a copy for questions about one device that calls itself `name`, and that need not be in the registry.
    pub fn for_device_named(&self, name: &str) -> Self {
        Self { heard_name: Some(name.to_owned()), ..self.clone() }
    }

    pub fn settings(&self) -> Arc<LiveConfig> {
        self.settings.borrow().clone()
    }

    /// Whether the owner may know that a device exists, which has or had these `actions`.
    pub fn sees<'a>(&self, id: &str, actions: impl IntoIterator<Item = &'a str>) -> bool {
        self.sees_under(&self.rights.allow, id, actions)
    }

    /// As [`sees`](Self::sees), for a peripheral on which the adapter could run any action that a pattern names.
    pub fn sees_peripheral(&self, id: &str) -> bool {
        let widened = self.rights.allow.iter().map(|glob| glob.device_part().unwrap_or_else(|| glob.clone()));
        self.sees_under(&widened.collect::<Vec<_>>(), id, [])
    }

    fn sees_under<'a>(&self, allow: &[Glob], id: &str, actions: impl IntoIterator<Item = &'a str>) -> bool {
        let settings = self.settings.borrow();
        let subject = self.subject(&settings, id);
        let whole = subject.action(common::DESCRIBE);
        if subject.is_hidden() || whole.is_in(&self.rights.deny, Restricts) {
            return false;
        }
        let mut own = actions.into_iter().filter(|action| !common::contains(action));
        allow.is_empty() || whole.is_in(allow, Grants) || own.any(|action| subject.action(action).is_in(allow, Grants))
    }

    /// Whether the patterns let `action` through. It needs no hello, so comes before any dialling.
    pub fn permits(&self, id: &str, action: &str) -> bool {
        // Giving a device back is never wrong.
        if action == common::RELEASE {
            return true;
        }
        let settings = self.settings.borrow();
        let subject = self.subject(&settings, id);
        if subject.is_hidden() || self.denies(&settings, &subject, action) {
            return false;
        }
        // An allow list names a device's own operations, and those need the common ones.
        if common::contains(action) {
            return true;
        }
        let action = subject.action(action);
        [&settings.tool_allow, &self.rights.allow].iter().all(|allow| allow.is_empty() || action.is_in(allow, Grants))
    }

    /// Whether the operator, the owner's rights and the device's own boundary all let `action` through.
    pub fn offers(&self, hello: &Hello, action: &str) -> bool {
        if action == common::OCCUPY {
            // Holding a device that one may not use only locks others out.
            let mut own = hello.operations.iter().filter(|operation| !common::contains(&operation.name)).peekable();
            if own.peek().is_some() && !own.any(|operation| self.offers(hello, &operation.name)) {
                return false;
            }
        }
        if self.tells_readings(hello, action) {
            let settings = self.settings.borrow();
            if self.denies(&settings, &self.subject(&settings, hello.id()), READ) {
                return false;
            }
        }
        let is_read =
            || common::is_query(action) || hello.operation(action).is_some_and(|op| self.is_read_only(hello.id(), op));
        self.permits(hello.id(), action) && !hello.security.denies(action) && (!self.rights.read_only || is_read())
    }

    pub fn is_read_only(&self, id: &str, operation: &Operation) -> bool {
        if common::contains(&operation.name) {
            return common::is_query(&operation.name);
        }
        // What the Bluetooth adapter writes, pairs, runs or saves is no read, whatever a pattern takes in.
        if self.peripheral_ids.is_adapter(id) {
            return operation.read_only;
        }
        let settings = self.settings.borrow();
        let subject = self.subject(&settings, id);
        let action = subject.action(&operation.name);
        // Not by a device's id, alias or room alone: a device that called itself `status` would be all reads.
        let is_listed =
            |glob: &Glob| glob.matches(&operation.name) || (glob.names_device() && action.fits(glob, Grants));
        operation.read_only
            || settings.read_only.iter().any(is_listed)
            || subject.table().is_some_and(|table| action.is_in_table_list(&table.read_only, Grants))
    }

    /// Whether anything at all needs approval.
    pub fn may_ask(&self) -> bool {
        let settings = self.settings.borrow();
        !settings.approve.is_empty() || settings.devices.any_needs_approval()
    }

    /// Whether any operation of the device but `action` is denied or needs approval. It may have more than `known`.
    pub fn restricts(&self, id: &str, known: &[String], action: &str) -> bool {
        let settings = self.settings();
        let subject = self.subject(&settings, id);
        let nameless = Subject::new(&settings.devices, &self.own_names, "", None);
        let this = subject.action(action);
        let any = nameless.action(action);
        // A pattern for every device, such as `*__unlock`, says nothing of one that has no such operation.
        let singles_out = |glob: &Glob| match glob.device_part() {
            Some(device) => {
                !this.fits(glob, Restricts) && this.fits(&device, Restricts) && !any.fits(&device, Restricts)
            }
            None => false,
        };
        let mut in_tables = subject.tables().iter().flat_map(|table| table.deny.iter().chain(&table.approve));
        known.iter().any(|other| !self.permits(id, other) || self.needs_approval(id, other))
            || in_tables.any(|glob| glob.as_str() != action)
            || settings.tool_deny.iter().chain(&settings.approve).chain(&self.rights.deny).any(singles_out)
    }

    /// Returns true if the owner may have what `action` tells without anyone being asked, as from an event.
    pub fn permits_unasked(&self, id: &str, action: &str) -> bool {
        self.permits(id, action) && !self.needs_approval(id, action)
    }

    /// Returns true if some rule restricts a device that has these `actions` only because it is called `name`.
    pub fn restricts_by_name(&self, name: &str, actions: &[String]) -> bool {
        let settings = self.settings.borrow();
        let named = Subject::new(&settings.devices, &self.own_names, "", Some(name));
        let nameless = Subject::new(&settings.devices, &self.own_names, "", None);
        let fits_by_name = |glob: &Glob, action: &str| {
            named.action(action).fits(glob, Restricts) && !nameless.action(action).fits(glob, Restricts)
        };
        let mut globs = settings.tool_deny.iter().chain(&settings.approve).chain(&self.rights.deny);
        !named.tables().is_empty()
            || globs.any(|glob| {
                glob.device_part().is_some_and(|device| fits_by_name(&device, common::DESCRIBE))
                    || actions.iter().any(|action| fits_by_name(glob, action))
            })
    }

    /// Returns true if `name` selects some device other than `id`, for this owner or for any other.
    pub fn selects_another(&self, name: &str, id: &str) -> bool {
        let bearers = self.own_names.bearers(name);
        let settings = self.settings();
        settings.devices.aliased(name).is_some_and(|aliased| !aliased.eq_ignore_ascii_case(id))
            || bearers.iter().any(|other| **other != *id && !self.subject(&settings, other).is_hidden())
    }

    /// Returns true if `action` tells what a peripheral's `read` does, and that needs approval.
    pub fn needs_approval_as_read(&self, hello: &Hello, action: &str) -> bool {
        self.tells_readings(hello, action) && self.needs_approval(hello.id(), READ)
    }

    pub fn needs_approval(&self, id: &str, action: &str) -> bool {
        if common::contains(action) {
            return false;
        }
        let settings = self.settings.borrow();
        let subject = self.subject(&settings, id);
        let is_listed = |action| {
            let action = subject.action(action);
            action.is_in(&settings.approve, Restricts)
                || subject.tables().iter().any(|table| action.is_in_table_list(&table.approve, Restricts))
        };
        is_listed(action) || (self.peripheral_ids.is_peripheral(id) && LIKE_READ.contains(&action) && is_listed(READ))
    }

    fn denies(&self, settings: &LiveConfig, subject: &Subject, action: &str) -> bool {
        let action = subject.action(action);
        action.is_in(&settings.tool_deny, Restricts)
            || action.is_in(&self.rights.deny, Restricts)
            || subject.tables().iter().any(|table| action.is_in_table_list(&table.deny, Restricts))
    }

    fn subject<'a>(&'a self, settings: &'a LiveConfig, id: &'a str) -> Subject<'a> {
        Subject::new(&settings.devices, &self.own_names, id, self.heard_name.as_deref())
    }

    /// Returns true for the operations that tell what a peripheral's `read` does, such as `watch` and `history`.
    fn tells_readings(&self, hello: &Hello, action: &str) -> bool {
        self.peripheral_ids.is_peripheral(hello.id())
            && action != MANUAL
            && !common::contains(action)
            && hello.operation(action).is_some_and(|operation| operation.read_only)
    }
}
