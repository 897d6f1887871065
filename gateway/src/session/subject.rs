//! Calls that reach through one device to another, as the Bluetooth adapter's do. The other's policy holds too.

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Call, Failure, GatewayReason};
use bmahs_source::{Access, CallScope, ContextExt, Plan, ProposedCall, Subject, Visibility};

use super::{Session, send::is_stopped};
use crate::{
    directory::DeviceHandle,
    failures,
    policy::{Policy, READ},
    registry::Route,
    text,
};

impl Session {
    /// Asks a device in this process what a call would do, and ties `context` to the subject that it names.
    pub(super) async fn plan(&self, peer: &DeviceHandle, call: &Call, context: &mut Context) -> Result<Plan, Failure> {
        let Some(device) = peer.entry(|entry| entry.device.clone())? else {
            return Ok(Plan::default());
        };
        let is_operator = self.terms.is_operator || context.scope().is_operator;
        *context.scope_mut() =
            CallScope { visibility: Some(Arc::new(self.policy.clone())), subject: None, is_operator };
        let planning = context.cancel.run_until_cancelled(device.plan(call, context));
        let plan = planning.await.ok_or_else(failures::cancelled)??;
        context.scope_mut().subject = plan.subject.as_ref().map(|subject| subject.id.clone());
        Ok(plan)
    }

    /// Applies the policy of whatever else the call would reach.
    pub(super) fn admit_plan(&self, plan: &Plan, action: &str, is_read: bool) -> Result<(), Failure> {
        self.admit_stand_in(plan, is_read)?;
        match &plan.subject {
            Some(subject) => self.admit_subject(subject, action),
            None => Ok(()),
        }
    }

    pub(super) fn subject_needs_approval(&self, subject: &Subject, action: &str) -> bool {
        let policy = self.policy.for_device_named(&subject.name);
        names(subject, action).any(|name| policy.needs_approval(&subject.id, name))
    }

    /// For an operation that a caller has defined. Its name is then no reason to trust it.
    fn admit_stand_in(&self, plan: &Plan, is_read: bool) -> Result<(), Failure> {
        let Some((id, action)) = &plan.equivalent_to else { return Ok(()) };
        let why = if !self.policy.permits_unasked(id, action) {
            format!("This could do what {action:?} does on {id}, which is denied or needs approval.")
        } else if is_read && plan.subject.as_ref().is_some_and(|subject| subject.access == Access::RawWrites) {
            "This writes, but the operator's list takes its name for read-only. Give it another.".into()
        } else {
            return Ok(());
        };
        Err(Failure::gateway(GatewayReason::Policy, format!("{why} Nothing was sent.")))
    }

    fn admit_subject(&self, subject: &Subject, action: &str) -> Result<(), Failure> {
        // A peripheral that is no device is not in the registry, so its name has to be given.
        let policy = self.policy.for_device_named(&subject.name);
        if !names(subject, action).all(|name| policy.permits(&subject.id, name)) {
            return Err(failures::forbidden(action));
        }
        if subject.access == Access::RawWrites && policy.restricts(&subject.id, &subject.operations, action) {
            let message = "An operation of this peripheral is denied or needs approval, and raw bytes could do the \
                           same. Nothing was sent. Only the operator can change that.";
            return Err(Failure::gateway(GatewayReason::Policy, message));
        }
        Ok(())
    }

    /// One question, whether the operator asks for it on the subject or on the device that reaches it.
    pub(super) async fn approve_subject(
        &self,
        peer: &DeviceHandle,
        subject: &Subject,
        call: &Call,
        context: &Context,
    ) -> Result<(), Failure> {
        let action = call.action();
        let device = if self.subject_needs_approval(subject, action) { &*subject.id } else { &*peer.id };
        let proposed = ProposedCall {
            device: device.to_owned(),
            action: action.to_owned(),
            args: call.args().clone(),
            subject: Some(subject.id.clone()),
        };
        let mut args = call.args().clone();
        peer.secrets().hide(&mut args);
        let name = text::cut(&subject.name, 80);
        let args = text::json(&args, false);
        let line = format!("{action:?} on {} ({name:?}), through {}, with {args}", subject.id, peer.id);
        self.ask(&self.question_about(vec![proposed], &text::plain(&line)), context).await
    }

    /// Takes the subject's lease as a control of its own would, for as long as `work` runs.
    pub(super) async fn holding<T>(
        &self,
        subject: &Subject,
        plan: &Plan,
        context: &Context,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let peer =
            self.gateway.registry().get(&subject.id).map(|entry| DeviceHandle::new(&self.gateway.directory, entry));
        let Some(peer) = peer else { return work.await };
        let (hello, lease) = (peer.hello(&context.cancel).await?, self.leases.of(&peer));
        let using = lease.begin();
        if hello.is_exclusive() {
            if !self.gateway.config.auto_occupy && !lease.is_held() {
                return Err(failures::unoccupied());
            }
            self.secure(&using, plan.lasts, None, context).await?;
        } else if let (Route::Local(host), Access::RawWrites) = (peer.entry(|it| it.route.clone())?, subject.access) {
            context.may_send()?;
            // Nobody is locked out, but whoever asks who controlled it last must get the truth.
            host.controlled_by(&self.owner);
        }
        let outcome = work.await;
        using.finish(!is_stopped(&outcome, context)).await;
        outcome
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

    fn restricts_by_name(&self, name: &str, actions: &[String]) -> bool {
        Policy::restricts_by_name(self, name, actions)
    }

    fn selects_another(&self, name: &str, id: &str) -> bool {
        Policy::selects_another(self, name, id)
    }

    fn aliased(&self, name: &str) -> Option<String> {
        self.settings().devices.aliased(name).map(str::to_owned)
    }
}

/// The operations of the subject that the call counts as.
fn names<'a>(subject: &Subject, action: &'a str) -> impl Iterator<Item = &'a str> {
    [action].into_iter().chain((subject.access == Access::Reads).then_some(READ))
}

#[cfg(test)]
mod tests {
    use bmahs_device::{Device, Progress, async_trait};
    use bmahs_protocol::{Code, Fields, Hello, Operation, Outcome};
    use bmahs_source::{Hosted, Listing, LocalDevice, Provider, Roster};

    use super::*;
    use crate::{
        config::{Config, LiveConfig},
        gateway::Gateway,
        session::{Args, Intent, SessionOptions, Target},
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
        let [ann, bob] = ["ann", "bob"].map(|owner| Session::new(&gateway, owner, SessionOptions::default()));
        let go = async |session: &Session, device| {
            let context = session.context(Progress::default());
            session.call(Target::Named(device), "go", Args::Json(&Fields::new()), Intent::Any, &context).await.outcome
        };
        go(&ann, "motor").await.unwrap();
        assert_eq!(go(&bob, "relay").await.unwrap_err().code, Code::Occupied);
        ann.close().await;
        go(&bob, "relay").await.unwrap();
        assert!(bob.holds("motor"));
    }
}
