//! What the operator allows.

use bmahs_protocol::{Hello, Operation, common};

use crate::{
    config::{Config, Glob},
    names,
};

#[derive(Clone, Debug)]
pub struct Policy {
    allow: Vec<Glob>,
    deny: Vec<Glob>,
    read_only: Vec<Glob>,
}

impl Policy {
    pub fn new(config: &Config) -> Self {
        Self { allow: config.tool_allow.clone(), deny: config.tool_deny.clone(), read_only: config.read_only.clone() }
    }

    /// Whether the operator's patterns let `action` through. It needs no hello, so comes before any dialling.
    pub fn permits(&self, id: &str, action: &str) -> bool {
        // Giving a device back is never wrong.
        if action == common::RELEASE || (self.allow.is_empty() && self.deny.is_empty()) {
            return true;
        }
        let spellings = names::spellings(id, action);
        let listed = |globs: &[Glob]| globs.iter().any(|glob| spellings.iter().any(|name| glob.matches(name)));
        // An allow list names a device's own operations, and those need the common ones.
        !listed(&self.deny) && (self.allow.is_empty() || common::contains(action) || listed(&self.allow))
    }

    /// Whether both the operator and the device's own boundary let `action` through.
    pub fn offers(&self, hello: &Hello, action: &str) -> bool {
        if action == common::OCCUPY {
            // Holding a device that one may not use only locks others out.
            let mut own = hello.operations.iter().filter(|operation| !common::contains(&operation.name)).peekable();
            if own.peek().is_some() && !own.any(|operation| self.offers(hello, &operation.name)) {
                return false;
            }
        }
        self.permits(hello.id(), action) && !hello.security.denies(action)
    }

    pub fn is_read_only(&self, id: &str, operation: &Operation) -> bool {
        let action = &*operation.name;
        if common::contains(action) {
            return common::is_query(action);
        }
        let raw = format!("{id}__{action}");
        operation.read_only || self.read_only.iter().any(|glob| glob.matches(action) || glob.matches(&raw))
    }
}
