//! One owner's dealings with devices. Every call, from any front end, takes the path in `call.rs`.

mod approval;
mod call;
mod checks;
mod hooks;
mod label;
mod occupancy;
mod report;
mod resolve;
mod send;
mod subject;

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

pub(crate) use approval::{PlannedCall, approval_needed_meanwhile};
use bmahs_device::{Context, LastCheck, Progress};
use bmahs_protocol::{DeviceId, Fields, Token};
use bmahs_source::{Actor, ContextExt, SharedApprover};
pub(crate) use call::commit;
pub use call::{CallArgs, CallTarget, Intent};
use futures_util::future::join_all;
pub(crate) use hooks::{AimedTouch, MediaHooks};
pub use occupancy::occupy_operation;
use parking_lot::{Mutex, MutexGuard};
pub use report::CallReport;
pub(crate) use report::hide_in_failure;
use tokio::time::{Instant, timeout_at};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    audit::Query,
    config::{Config, Glob},
    directory::DeviceHandle,
    gateway::Gateway,
    lease::{Lease, OwnerLeases},
    pause::Pause,
    policy::{Policy, Rights},
    registry::{Entry, Registry},
    text,
};

/// Closing a session takes this long at most. Clients kill a server two seconds after they close its input.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(1100);
const MAX_CLIENT_NAME_BYTES: usize = 40;

/// One owner's way to the devices. [`Owner::new`](crate::owner::Owner::new) opens one.
pub struct Session {
    /// This is the agent id that devices see.
    pub owner: Arc<str>,
    pub policy: Policy,
    pub gateway: Arc<Gateway>,
    options: SessionOptions,
    actor: Arc<Actor>,
    /// This is the owner under the name that it gave itself last, so that a call with the same name allocates nothing.
    named_actor: Mutex<Arc<Actor>>,
    leases: Arc<OwnerLeases>,
    hooks: Arc<dyn MediaHooks>,
    running_calls: TaskTracker,
    last_control: Mutex<Instant>,
    /// This is cancelled when the owner leaves.
    leaving: CancellationToken,
    this: Weak<Self>,
}

/// The ways in which owners differ. The defaults suit a model.
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    /// These take the place of the gateway's settings in this owner's calls, as a command's flags ask.
    pub config: Option<Arc<Config>>,
    /// A device that is not known yet may still turn up for this long after the gateway's start.
    pub search: Duration,
    /// A control waits this long for a device that someone else holds.
    pub wait: Duration,
    /// This is true if the owner's lease tokens come from a person, and not from the device.
    pub is_given_tokens: bool,
    /// This is true for a person at the console, whom the pause does not stop.
    pub is_operator: bool,
    /// History says that this is who acted.
    pub actor: Actor,
    pub rights: Rights,
    /// This fails once the token that the owner came with has been revoked.
    pub credential: LastCheck,
    /// A rule that this owner makes looks that token up by this, at each run.
    pub credential_id: Option<String>,
    /// This names the MCP client behind the owner. It stays the same when that client gets a new owner, as after a
    /// restart of the gateway. Clients that cannot be told apart share one.
    pub client: Option<String>,
    /// A front end sets this if it asks for approval in the same way for all its calls.
    pub approver: SharedApprover,
}

impl Session {
    pub(crate) fn open(
        gateway: &Arc<Gateway>,
        owner: &str,
        options: SessionOptions,
        hooks: Arc<dyn MediaHooks>,
    ) -> Arc<Self> {
        let own_names = gateway.registry().own_names.clone();
        let policy = Policy::new(gateway.settings(), own_names, options.rights.clone());
        let call_timeout = options.config.as_ref().unwrap_or(&gateway.config).call_timeout;
        let actor = Arc::new(Actor { agent_id: owner.to_owned(), ..options.actor.clone() });
        Arc::new_cyclic(|this| Self {
            owner: owner.into(),
            policy,
            gateway: gateway.clone(),
            options,
            named_actor: Mutex::new(actor.clone()),
            actor,
            leases: gateway.leases.add_owner(owner.into(), call_timeout),
            hooks,
            running_calls: TaskTracker::new(),
            last_control: Mutex::new(Instant::now()),
            leaving: CancellationToken::new(),
            this: this.clone(),
        })
    }

    /// Returns the context for one call. It is cancelled when the owner leaves.
    pub fn context(&self, progress: Progress) -> Context {
        let mut context = Context::new(self.owner.clone(), self.config().call_timeout);
        context.asked = self.gateway.pause.now();
        context.cancel = self.cancelled_on_leaving();
        context.progress = progress;
        context.with_approver(self.options.approver.clone())
    }

    /// Notes in `context` what the caller calls itself. One owner may stand for several clients that share a token.
    pub fn name_client(&self, context: &mut Context, name: &str) {
        let name = text::cut(name.trim(), MAX_CLIENT_NAME_BYTES);
        let name = text::plain(&name);
        if name.is_empty() {
            return;
        }
        let mut named = self.named_actor.lock();
        if named.client_name.as_deref() != Some(&name) {
            *named = Arc::new(Actor { client_name: Some(name.into_owned()), ..Actor::clone(&self.actor) });
        }
        context.scope_mut().actor = Some(named.clone());
    }

    /// Returns who makes the call that has this context.
    pub fn actor<'a>(&'a self, context: &'a Context) -> &'a Arc<Actor> {
        context.scope().actor.as_ref().unwrap_or(&self.actor)
    }

    /// Finishes when the owner leaves.
    pub async fn left(&self) {
        self.leaving.cancelled().await;
    }

    /// Cancels the owner's calls, ends its streams and gives back its leases, in about a second at most.
    pub async fn close(&self) {
        self.leaving.cancel();
        let leases = self.leases.all();
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        let releasing = async {
            // Stopping a stream may need its lease.
            self.hooks.close().await;
            let time_left = deadline.saturating_duration_since(Instant::now());
            join_all(leases.iter().map(|lease| lease.give_back("its owner left", time_left))).await
        };
        let called = leases.iter().map(|lease| lease.device.id.clone()).collect();
        let telling_devices = self.gateway.directory.owner_left(&self.owner, called);
        // The cancelled calls still have to be recorded.
        self.running_calls.close();
        let recording = self.running_calls.wait();
        let _ = tokio::join!(releasing, timeout_at(deadline, telling_devices), timeout_at(deadline, recording));
        for lease in &leases {
            if lease.is_held() && !lease.has_device_left() {
                tracing::warn!("{:?} could not be released, and may stay held until its lease ends", lease.device.id);
                lease.give_back_later();
            }
        }
    }

    /// Returns a token that is cancelled when the owner leaves.
    pub(crate) fn cancelled_on_leaving(&self) -> CancellationToken {
        self.leaving.child_token()
    }

    /// Returns the session for a task that may outlive its caller.
    pub(crate) fn shared(&self) -> Option<Arc<Self>> {
        self.this.upgrade()
    }

    /// Returns the time at which the owner's latest control ended.
    pub fn last_control(&self) -> Instant {
        *self.last_control.lock()
    }
}

/// The owner's leases.
impl Session {
    pub fn holds(&self, id: &str) -> bool {
        self.leases.get(id).is_some_and(|lease| lease.is_held() && !lease.has_device_left())
    }

    pub fn holds_any(&self) -> bool {
        self.leases.any_is_held()
    }

    /// Uses a token that an earlier run of `ctl` printed.
    pub fn take_back(&self, device: &DeviceHandle, token: Token) {
        let lease = self.lease_on(device);
        lease.adopt(token, self.config().auto_occupy_ttl);
        lease.keep();
    }

    /// Leaves the device held after the owner has gone, if `is_kept` accepts its token. Returns that token, which only
    /// `ctl` may show.
    pub fn hand_over(&self, device: &DeviceHandle, is_kept: impl FnOnce(&Token) -> bool) -> Option<Token> {
        let lease = self.lease_on(device);
        let token = lease.token()?;
        if !is_kept(&token) {
            return None;
        }
        lease.forget();
        Some(token)
    }

    pub(crate) fn lease_on(&self, device: &DeviceHandle) -> Arc<Lease> {
        self.leases.get_or_create(device)
    }

    pub(crate) fn is_given_tokens(&self) -> bool {
        self.options.is_given_tokens
    }
}

/// The parts of the gateway that the users of a session need.
impl Session {
    /// Returns the settings that were fixed at the start. Those that reload come from [`Policy::settings`].
    pub fn config(&self) -> &Config {
        self.options.config.as_ref().unwrap_or(&self.gateway.config)
    }

    pub(crate) fn options(&self) -> &SessionOptions {
        &self.options
    }

    /// Locks the registry for reading. It also has the devices that this owner must not be shown.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.gateway.registry()
    }

    /// Returns true if this owner may know of the device at all.
    pub fn sees(&self, entry: &Entry) -> bool {
        match &entry.hello {
            Some(hello) => self.policy.sees(entry.id(), hello.operations.iter().map(|operation| &*operation.name)),
            None => self.policy.sees(entry.id(), entry.identity().capabilities.iter().map(String::as_str)),
        }
    }

    /// Returns the name that the device was given, or else its own. It is empty for a nameless device that is away.
    pub fn shown_name(&self, id: &str) -> String {
        if let Some(name) = self.policy.settings().devices.name(id) {
            return name.to_owned();
        }
        self.registry().get(id).map(|entry| entry.identity().name.clone()).unwrap_or_default()
    }

    /// Returns the devices that this owner may know of, in no order.
    pub fn visible<'a>(&self, registry: &'a Registry) -> impl Iterator<Item = &'a Entry> {
        registry.visible().filter(|entry| self.sees(entry))
    }

    /// Runs `check` now and after each change of the devices or the settings, until it returns something.
    pub async fn until<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        self.gateway.directory.until(check).await
    }

    /// Searches for devices again, and reads each one's hello anew.
    pub async fn refresh(&self) {
        self.gateway.discovery.refresh().await;
    }

    /// Returns this owner's latest audit records and the number of damaged lines, or `None` if no trail is kept.
    pub async fn recent_calls(&self, device: Option<&str>, limit: usize) -> Option<io::Result<(Vec<Fields>, u64)>> {
        let audit = self.gateway.directory.audit.as_ref()?;
        let query =
            Query { exact_owner: Some(self.owner.to_string()), device: device.map(Glob::literal), ..Query::default() };
        Some(audit.recent(query, limit).await)
    }

    /// Listens to a device's events until `stop` is cancelled. It drops `first_try` after its first try to connect.
    pub(crate) fn listen(&self, id: DeviceId, first_try: TaskTrackerToken, stop: CancellationToken) {
        self.spawn(self.gateway.directory.clone().attend(id, first_try, stop));
    }

    /// Runs `task` until the gateway stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.gateway.spawn(task);
    }

    pub(crate) fn pause(&self) -> &Arc<Pause> {
        &self.gateway.pause
    }
}
