//! What an owner may see and do: the operator's settings, narrowed by the owner's own rights.

pub mod affected;
mod matching;
mod own_names;
pub mod unmatched;

use std::sync::Arc;

use bmahs_protocol::{Hello, Operation, common, fold};
use matching::{
    Effect::{Grants, Restricts},
    NamedDevice,
};
pub use own_names::{OwnNames, published_id};
use tokio::sync::watch;

use crate::{
    PeripheralIds,
    config::{Glob, LiveConfig, devices::Devices},
    values::READ_ACTIONS,
};

/// This operation of a peripheral tells its values.
pub const READ: &str = "read";
/// To a rule, giving a device a name, a room or a note is this action of the device.
pub const LABEL: &str = "label";
/// A rule that restricts either of these withholds a device's history, although the device may have no such action.
pub const HISTORY_ACTIONS: [&str; 2] = [bmahs_source::history::ACTION, "bmahs_history"];
/// Every sensor has these too, and they tell the same.
const LIKE_READ: [&str; 2] = ["watch", "history"];
/// This is the one read-only operation of a peripheral that tells none of them.
const MANUAL: &str = "manual";

/// What a named token is limited to. The default limits nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    pub read_only: bool,
    pub allow: Vec<Glob>,
    pub deny: Vec<Glob>,
}

/// Answers what one owner may see and do, always by the settings of this moment.
#[derive(Clone, Debug)]
pub struct Policy {
    settings: watch::Receiver<Arc<LiveConfig>>,
    peripheral_ids: &'static dyn PeripheralIds,
    own_names: OwnNames,
    /// This is the name of the one device that this copy is asked about, if the registry may not have it.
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

    /// Returns true if the owner may know that a device exists, which has or had these `actions`.
    pub fn sees<'a>(&self, id: &str, actions: impl IntoIterator<Item = &'a str>) -> bool {
        self.sees_with_allow_list(&self.rights.allow, id, actions)
    }

    /// Does what [`sees`](Self::sees) does, for a peripheral. The adapter could run on it any action that a pattern
    /// names, so each pattern counts for its whole device.
    pub fn sees_peripheral(&self, id: &str) -> bool {
        let widen = |glob: &Glob| glob.device_part().unwrap_or_else(|| glob.clone());
        let allow: Vec<_> = self.rights.allow.iter().map(widen).collect();
        self.sees_with_allow_list(&allow, id, [])
    }

    fn sees_with_allow_list<'a>(&self, allow: &[Glob], id: &str, actions: impl IntoIterator<Item = &'a str>) -> bool {
        let settings = self.settings.borrow();
        let device = self.named_device(&settings, id);
        // A pattern that fits `describe` is about the device as a whole.
        let describe = device.action(common::DESCRIBE);
        if device.is_hidden() || describe.is_in(&self.rights.deny, Restricts) {
            return false;
        }
        if allow.is_empty() || describe.is_in(allow, Grants) {
            return true;
        }
        actions.into_iter().any(|action| !common::contains(action) && device.action(action).is_in(allow, Grants))
    }

    /// Returns true if the patterns let `action` through. This needs no hello, so it can come before any dialling.
    pub fn permits(&self, id: &str, action: &str) -> bool {
        // Giving a device back is never wrong.
        if action == common::RELEASE {
            return true;
        }
        let settings = self.settings.borrow();
        let device = self.named_device(&settings, id);
        if device.is_hidden() || self.denies(&settings, &device, action) {
            return false;
        }
        // An allow list names a device's own operations, and those need the common ones.
        if common::contains(action) {
            return true;
        }
        let action = device.action(action);
        let is_allowed_by = |allow: &[Glob]| allow.is_empty() || action.is_in(allow, Grants);
        is_allowed_by(&settings.tool_allow) && is_allowed_by(&self.rights.allow)
    }

    /// Returns true if the operator, the owner's rights and the device's own boundary all let `action` through.
    pub fn offers(&self, hello: &Hello, action: &str) -> bool {
        // Holding a device that one may not use only locks others out.
        if action == common::OCCUPY && self.withholds_all_own_operations(hello) {
            return false;
        }
        if self.tells_readings(hello, action) && self.is_denied(hello.id(), READ) {
            return false;
        }
        if !self.permits(hello.id(), action) || hello.security.denies(action) {
            return false;
        }
        if !self.rights.read_only || common::is_query(action) {
            return true;
        }
        hello.operation(action).is_some_and(|operation| self.is_read_only(hello.id(), operation))
    }

    /// Returns true if the device has operations of its own, and none of them is offered.
    fn withholds_all_own_operations(&self, hello: &Hello) -> bool {
        let mut own = hello.operations.iter().filter(|operation| !common::contains(&operation.name)).peekable();
        own.peek().is_some() && own.all(|operation| !self.offers(hello, &operation.name))
    }

    /// Returns true if the device or the operator says that the operation changes nothing.
    pub fn is_read_only(&self, id: &str, operation: &Operation) -> bool {
        if common::contains(&operation.name) {
            return common::is_query(&operation.name);
        }
        if operation.read_only {
            return true;
        }
        // What the adapter writes, pairs, runs or saves is no read, whatever a pattern takes in.
        if self.peripheral_ids.is_adapter(id) {
            return false;
        }
        let settings = self.settings.borrow();
        let device = self.named_device(&settings, id);
        let action = device.action(&operation.name);
        // An id, alias or room alone does not count here, or a device that called itself `status` would be all reads.
        let fits = |glob: &Glob| glob.matches(&operation.name) || (glob.names_device() && action.fits(glob, Grants));
        settings.read_only.iter().any(fits)
            || device.table().is_some_and(|table| action.is_in_table_list(&table.read_only, Grants))
    }

    /// Returns true if anything at all needs approval.
    pub fn may_ask(&self) -> bool {
        let settings = self.settings.borrow();
        !settings.approve.is_empty() || settings.devices.any_needs_approval()
    }

    /// Returns true if any operation of the device but `action` is denied or needs approval. The device may have more
    /// operations than those that are `known`.
    pub fn restricts(&self, id: &str, known: &[String], action: &str) -> bool {
        if known.iter().any(|other| !self.permits_unasked(id, other)) {
            return true;
        }
        let settings = self.settings();
        let device = self.named_device(&settings, id);
        let mut in_tables = device.tables().iter().flat_map(|table| table.deny.iter().chain(&table.approve));
        if in_tables.any(|glob| glob.as_str() != action) {
            return true;
        }
        // A pattern for every device, such as `*__unlock`, says nothing of one that has no such operation.
        let any_device = NamedDevice::new(&settings.devices, &self.own_names, "", None);
        let on_this_device = device.action(action);
        let on_any_device = any_device.action(action);
        self.restricting_patterns(&settings).any(|glob| {
            let Some(whole_device) = glob.device_part() else { return false };
            !on_this_device.fits(glob, Restricts)
                && on_this_device.fits(&whole_device, Restricts)
                && !on_any_device.fits(&whole_device, Restricts)
        })
    }

    /// Returns true if the owner may have what `action` tells without anyone being asked, as from an event.
    pub fn permits_unasked(&self, id: &str, action: &str) -> bool {
        self.permits(id, action) && !self.needs_approval(id, action)
    }

    /// Returns true if the owner may learn the values of a device that has or had these `actions`, by any route.
    pub fn may_read<'a>(&self, id: &str, actions: impl IntoIterator<Item = &'a str>) -> bool {
        let mut reads = actions.into_iter().filter(|action| READ_ACTIONS.contains(action));
        reads.all(|read| self.permits_unasked(id, read))
    }

    /// Returns a device other than `id` that `name` selects with these `devices`, for this owner or any other. One
    /// that is hidden and only calls itself so counts if `counts_hidden` is true.
    pub fn other_device_called(&self, devices: &Devices, name: &str, id: &str, counts_hidden: bool) -> Option<String> {
        let mut others = devices.named(name).to_vec();
        others.extend(devices.aliased(name).map(str::to_owned));
        // A device that is away, or has never been heard, keeps its id and its address.
        let folded = fold(name);
        others.extend(devices.ids().into_iter().find(|other| fold(other) == folded && devices.is_known_id(other)));
        others.extend(self.peripheral_ids.id_for(&folded));
        others.retain(|other| !other.eq_ignore_ascii_case(id));

        let is_hidden = |other: &str| NamedDevice::new(devices, &self.own_names, other, None).is_hidden();
        for other in self.own_names.ids_called(name) {
            if *other != *id && (counts_hidden || !is_hidden(&other)) {
                others.push(other.to_string());
            }
        }
        others.into_iter().next()
    }

    pub fn is_hidden(&self, id: &str) -> bool {
        self.named_device(&self.settings.borrow(), id).is_hidden()
    }

    /// Returns true if a rule denies `action`. An allow list that only lacks it does not count.
    pub fn is_denied(&self, id: &str, action: &str) -> bool {
        let settings = self.settings.borrow();
        self.denies(&settings, &self.named_device(&settings, id), action)
    }

    /// Returns true if `action` tells what a peripheral's `read` does, and that needs approval.
    pub fn needs_approval_as_read(&self, hello: &Hello, action: &str) -> bool {
        self.tells_readings(hello, action) && self.needs_approval(hello.id(), READ)
    }

    /// Returns true if a person must approve each call of `action`.
    pub fn needs_approval(&self, id: &str, action: &str) -> bool {
        if common::contains(action) {
            return false;
        }
        let settings = self.settings.borrow();
        let device = self.named_device(&settings, id);
        let is_listed = |action| {
            let action = device.action(action);
            action.is_in(&settings.approve, Restricts)
                || device.tables().iter().any(|table| action.is_in_table_list(&table.approve, Restricts))
        };
        is_listed(action) || (self.peripheral_ids.is_peripheral(id) && LIKE_READ.contains(&action) && is_listed(READ))
    }

    /// Returns the patterns that deny or ask for approval, apart from those in the tables of single devices.
    fn restricting_patterns<'a>(&'a self, settings: &'a LiveConfig) -> impl Iterator<Item = &'a Glob> {
        settings.tool_deny.iter().chain(&settings.approve).chain(&self.rights.deny)
    }

    fn denies(&self, settings: &LiveConfig, device: &NamedDevice, action: &str) -> bool {
        let action = device.action(action);
        action.is_in(&settings.tool_deny, Restricts)
            || action.is_in(&self.rights.deny, Restricts)
            || device.tables().iter().any(|table| action.is_in_table_list(&table.deny, Restricts))
    }

    fn named_device<'a>(&'a self, settings: &'a LiveConfig, id: &'a str) -> NamedDevice<'a> {
        NamedDevice::new(&settings.devices, &self.own_names, id, self.heard_name.as_deref())
    }

    /// Returns true for the operations that tell what a peripheral's `read` does, such as `watch` and `history`.
    fn tells_readings(&self, hello: &Hello, action: &str) -> bool {
        self.peripheral_ids.is_peripheral(hello.id())
            && action != MANUAL
            && !common::contains(action)
            && hello.operation(action).is_some_and(|operation| operation.read_only)
    }
}
