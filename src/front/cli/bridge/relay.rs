//! The device that stands for a Bluetooth LE peripheral on the LAN.

use std::sync::Arc;

use bmahs_device::{Context, Device, Events, Grants, Host, async_trait, follow};
use bmahs_gateway::{
    Gateway,
    agent::OwnerKind,
    directory::DeviceHandle,
    owner::Owner,
    policy::{READ, published_id},
    session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
    text,
};
use bmahs_protocol::{Call, Failure, Hello, Outcome};
use bmahs_source::{Actor, Origin};
use futures_util::StreamExt;
use tokio_util::task::TaskTracker;

use crate::{config::command_prefix, front::stall};

/// The name that a caller gives itself is cut to this many bytes.
const MAX_AGENT_LEN: usize = 100;

/// What all the relays of one `bridge` command have in common.
pub struct RelayContext {
    pub gateway: Arc<Gateway>,
    /// This is the bridge's own session. Each caller on the LAN gets another.
    pub session: Arc<Session>,
    /// The published ids end in this name.
    pub via: String,
    pub allow_control: bool,
    /// This tracks the calls under way, so that the bridge can wait for them when it stops.
    pub calls: TaskTracker,
}

/// A peripheral as the LAN sees it. Its calls take the same path as any other, through the operator's policy.
pub struct Relay {
    pub bridge: Arc<RelayContext>,
    pub handle: DeviceHandle,
    pub peripheral: Arc<Host>,
}

impl Relay {
    /// Takes the config file and the state folder out of a refusal, since the LAN has no business with this machine's paths.
    fn hide_config_path(&self, mut failure: Failure) -> Failure {
        if let Some(source) = &self.bridge.gateway.config.source {
            let file = source.file.display().to_string();
            failure.message = failure.message.replace(&file, "the bridge's config file");
        }
        let prefix = command_prefix(&self.bridge.gateway.config);
        failure.message = failure.message.replace(&format!("`{prefix}bmahs-mcp"), "`bmahs-mcp");
        failure
    }
}

#[async_trait]
impl Device for Relay {
    fn hello(&self) -> Hello {
        let RelayContext { session, via, allow_control, .. } = &*self.bridge;
        let own = self.peripheral.hello();
        let offered = own.operations.iter().filter(|operation| {
            (operation.read_only || *allow_control) && session.policy.offers(&own, &operation.name)
        });
        let mut hello = Hello { operations: offered.cloned().collect(), status: Default::default(), ..own.clone() };
        // Other gateways' rules may go by this name, so an agent must not be able to change it.
        if let Some(name) = session.policy.settings().devices.operators_name(own.id()) {
            name.clone_into(&mut hello.identity.name);
        }
        hello.identity.id = published_id(own.id(), via);
        if hello.identity.model.is_empty() {
            hello.identity.model = "Bluetooth LE peripheral".into();
        }
        hello.security.notes = format!("A Bluetooth LE peripheral, which {via} relays to anyone on the LAN.");
        if !allow_control {
            hello.constraint = "It can only be read, and needs no occupying. Each reading says how old it is.".into();
        }
        hello
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        let RelayContext { gateway, allow_control, calls, .. } = &*self.bridge;
        let grants = if *allow_control { Grants::Operator } else { Grants::Network };
        let intent = if *allow_control { Intent::Any } else { Intent::OnlyRead };
        // A caller names itself, so the prefix keeps it from passing for the operator in the audit trail.
        let own_id = text::brief(&context.owner, MAX_AGENT_LEN);
        let owner = OwnerKind::Relayed(&own_id).agent_id(&gateway.config.agent_id);
        let options = SessionOptions { actor: Actor::from_origin(Origin::Lan), ..SessionOptions::default() };
        let session = Owner::new(gateway, &owner, options).session;
        let mut context = Context { owner: session.owner.clone(), grants, asked: gateway.pause.now(), ..context };
        session.name_client(&mut context, &own_id);
        let _running = calls.token();
        let calling = session.call(
            CallTarget::Resolved(&self.handle),
            call.action(),
            CallArgs::Json(call.args()),
            intent,
            &context,
        );
        let report = stall::guard(calling).await;
        session.close().await;
        report.outcome.map_err(|failure| self.hide_config_path(failure))
    }

    /// Relays each event only if `read` is allowed at that moment, because events carry readings.
    fn events(&self) -> Option<Events> {
        let policy = self.bridge.session.policy.clone();
        let id = self.handle.id.clone();
        let may_read = move |_: &_| std::future::ready(policy.permits_unasked(&id, READ));
        Some(follow(self.peripheral.events()).filter(may_read).boxed())
    }

    /// Listens only while `read` is allowed. Listening may keep a link open, which is of no use without the events.
    async fn listen(&self) {
        let mut settings = self.bridge.gateway.settings();
        let mut listener = None;
        loop {
            if !self.bridge.session.policy.permits_unasked(&self.handle.id, READ) {
                listener = None;
            } else if listener.is_none() {
                listener = Some(self.peripheral.listen());
            }
            if settings.changed().await.is_err() {
                return;
            }
        }
    }
}
