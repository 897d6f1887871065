//! What the gateway adds to the context of a call.

use std::sync::Arc;

use bmahs_device::Context;

use crate::{CallScope, SharedApprover};

/// Reads and changes the gateway's part of a [`Context`]. A change does not reach copies that were made before it.
pub trait ContextExt {
    /// Returns the other devices that the call may reach.
    fn scope(&self) -> &CallScope;

    fn scope_mut(&mut self) -> &mut CallScope;

    /// Returns the way to ask the caller's user, if the front end has one.
    fn approver(&self) -> &SharedApprover;

    fn with_approver(self, approver: SharedApprover) -> Self;
}

#[derive(Clone)]
struct Attachment {
    scope: CallScope,
    approver: SharedApprover,
}

/// This stands in where the gateway has attached nothing, as to a call from the LAN.
static NOTHING: Attachment = Attachment {
    scope: CallScope {
        actor: None,
        visibility: None,
        labels: None,
        subject: None,
        is_operator: false,
        takes_paths: false,
        raw_write_grant: None,
    },
    approver: None,
};

impl ContextExt for Context {
    fn scope(&self) -> &CallScope {
        &attachment(self).scope
    }

    fn scope_mut(&mut self) -> &mut CallScope {
        &mut attachment_mut(self).scope
    }

    fn approver(&self) -> &SharedApprover {
        &attachment(self).approver
    }

    fn with_approver(mut self, approver: SharedApprover) -> Self {
        attachment_mut(&mut self).approver = approver;
        self
    }
}

fn attachment(context: &Context) -> &Attachment {
    match &context.attachment {
        Some(attached) => attached.downcast_ref().unwrap_or(&NOTHING),
        None => &NOTHING,
    }
}

/// Gives the context a copy of its own if it shares its attachment, as the clones of a context do.
fn attachment_mut(context: &mut Context) -> &mut Attachment {
    let is_own = context.attachment.as_mut().and_then(Arc::get_mut).is_some_and(|attached| attached.is::<Attachment>());
    if !is_own {
        context.attachment = Some(Arc::new(attachment(context).clone()));
    }
    let attached = context.attachment.as_mut().and_then(Arc::get_mut);
    attached.and_then(|attached| attached.downcast_mut()).expect("it is not shared, and of this type")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_change_keeps_the_rest_and_does_not_reach_an_earlier_copy() {
        let mut context = Context::new("ann", Duration::ZERO);
        assert!(!context.scope().is_operator);
        context.scope_mut().is_operator = true;
        let earlier = context.clone();
        context.scope_mut().subject = Some("lamp".into());

        let context = context.with_approver(None);
        assert!(context.scope().is_operator);
        assert_eq!(context.scope().subject.as_deref(), Some("lamp"));
        assert_eq!(earlier.scope().subject, None);
    }
}
