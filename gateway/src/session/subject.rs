//! Calls that reach through one device to another, as the Bluetooth adapter's do. That other device is the call's
//! subject, and its policy and its lease hold too.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Failure, GatewayReason};
use bmahs_source::{Access, Plan, Subject, Visibility};

use super::Session;
use crate::{
    directory::DeviceHandle,
    failures,
    lease::CallGuard,
    policy::{Policy, READ},
    registry::Route,
};

impl Session {
    /// Applies policy to an operation that a caller has defined, and that could do what `action` does on the device
    /// `id`. The caller chose the operation's name, so policy cannot go by that.
    pub(super) fn check_equivalent(&self, id: &str, action: &str, plan: &Plan, is_read: bool) -> Result<(), Failure> {
        let refusal = |why: &str| Failure::gateway(GatewayReason::Policy, format!("{why} Nothing was sent."));
        if !self.policy.permits_unasked(id, action) {
            return Err(refusal(&format!(
                "This could do what {action:?} does on {id}, which is denied or needs approval."
            )));
        }
        if is_read && plan.subject.as_ref().is_some_and(|subject| subject.access == Access::RawWrites) {
            return Err(refusal("This writes, but the operator's list takes its name for read-only. Give it another."));
        }
        Ok(())
    }

    pub(super) fn check_subject(&self, subject: &Subject, action: &str) -> Result<(), Failure> {
        // A peripheral that is no device is not in the registry, so its name has to be given.
        let policy = self.policy.for_device_named(&subject.name);
        if !counts_as(subject, action).all(|counted| policy.permits(&subject.id, counted)) {
            return Err(failures::forbidden(action));
        }
        if subject.access == Access::RawWrites && policy.restricts(&subject.id, &subject.operations, action) {
            let message = "An operation of this peripheral is denied or needs approval, and raw bytes could do the \
                           same. Nothing was sent. Only the operator can change that.";
            return Err(Failure::gateway(GatewayReason::Policy, message));
        }
        Ok(())
    }

    pub(super) fn subject_needs_approval(&self, subject: &Subject, action: &str) -> bool {
        let policy = self.policy.for_device_named(&subject.name);
        counts_as(subject, action).any(|counted| policy.needs_approval(&subject.id, counted))
    }

    /// Takes the subject's lease, as a control of the subject itself would. Returns `None` if it is not a device.
    pub(super) async fn lease_subject(
        &self,
        subject: &Subject,
        valid_for: Duration,
        context: &Context,
    ) -> Result<Option<CallGuard>, Failure> {
        let device = match self.registry().get(&subject.id) {
            Some(entry) => DeviceHandle::new(&self.gateway.directory, entry),
            None => return Ok(None),
        };
        let hello = device.hello(&context.cancel).await?;
        let guard = self.lease_on(&device).begin_control();
        if hello.is_exclusive() {
            if !self.config().auto_occupy && !guard.lease().is_held() {
                return Err(failures::unoccupied());
            }
            self.ensure_token(&guard, valid_for, None, context).await?;
        } else if let Route::Local(host) = device.entry(|entry| entry.route.clone())?
            && subject.access == Access::RawWrites
        {
            context.may_send()?;
            // Nobody is locked out, but whoever asks who controlled it last must get the truth.
            host.controlled_by(&self.owner);
        }
        Ok(Some(guard))
    }
}

impl Visibility for Policy {
    fn sees(&self, id: &str, name: &str) -> bool {
        self.for_device_named(name).sees_peripheral(id)
    }

    fn may_read(&self, id: &str, name: &str) -> bool {
        self.for_device_named(name).permits_unasked(id, READ)
    }

    fn denies_reading(&self, id: &str, name: &str) -> bool {
        !self.for_device_named(name).permits(id, READ)
    }

    fn given_name(&self, id: &str) -> Option<String> {
        self.settings().devices.name(id).map(str::to_owned)
    }

    fn named(&self, name: &str) -> Vec<String> {
        self.settings().devices.named(name).to_vec()
    }

    fn aliased(&self, name: &str) -> Option<String> {
        self.settings().devices.aliased(name).map(str::to_owned)
    }
}

/// Returns the operations of the subject that a call of `action` counts as.
fn counts_as<'a>(subject: &Subject, action: &'a str) -> impl Iterator<Item = &'a str> {
    let read = if subject.access == Access::Reads { Some(READ) } else { None };
    std::iter::once(action).chain(read)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bmahs_device::{Device, Progress, async_trait};
    use bmahs_protocol::{Call, Code, Fields, Hello, Operation, Outcome};
    use bmahs_source::{Hosted, Listing, LocalDevice, Provider, Roster};

    use super::*;
    use crate::{
        config::{Config, LiveConfig},
        gateway::Gateway,
        owner::Owner,
        session::{CallArgs, CallTarget, Intent, SessionOptions},
    };

    /// The exclusive device `motor`, and the device `relay` that reaches it.
    struct Bench(&'static str);

    #[async_trait]
    impl Device for Bench {
        fn hello(&self) -> Hello {
            let hello = Hello::new(self.0, "switch", self.0, "For a test.").operations([Operation::new("go", "Goes.")]);
            if self.0 == "motor" { hello.exclusive() } else { hello }
        }

        async fn call(&self, _: Call, _: Context) -> Outcome {
            Ok(Fields::new())
        }
    }

    #[async_trait]
    impl LocalDevice for Bench {
        async fn plan(&self, _: &Call, _: &Context) -> Result<Plan, Failure> {
            let motor =
                Subject { id: "motor".into(), name: String::new(), operations: vec![], access: Access::RawWrites };
            Ok(Plan { subject: (self.0 == "relay").then_some(motor), ..Plan::default() })
        }
    }

    impl Provider for Bench {
        fn start(&self, roster: Arc<dyn Roster>) {
            roster.add(Hosted::new(Arc::new(Self(self.0))), Listing::default());
        }
    }

    #[tokio::test]
    async fn another_owners_lease_on_the_subject_keeps_a_call_out() {
        let scratch = tempfile::tempdir().unwrap();
        let config = Config::confined(scratch.path());
        let gateway =
            Gateway::start(config, LiveConfig::default(), vec![Arc::new(Bench("motor")), Arc::new(Bench("relay"))]);
        let [ann, bob] = ["ann", "bob"].map(|owner| Owner::new(&gateway, owner, SessionOptions::default()).session);
        let go = async |session: &Session, device| {
            let context = session.context(Progress::default());
            session
                .call(CallTarget::Named(device), "go", CallArgs::Json(&Fields::new()), Intent::Any, &context)
                .await
                .outcome
        };
        go(&ann, "motor").await.unwrap();
        assert_eq!(go(&bob, "relay").await.unwrap_err().code, Code::Occupied);
        ann.close().await;
        go(&bob, "relay").await.unwrap();
        assert!(bob.holds("motor"));
    }
}
