//! What a command of this user does in a gateway. The same code runs in the command's own process and in a running
//! gateway that it has joined, so the results are the same in both.

mod options;

use std::{sync::Arc, time::Duration};

use bmahs_device::{Context, Progress};
use bmahs_gateway::{
    Gateway,
    journal::Happening,
    manage::{self, DeviceRequest},
    owner::Owner,
    registry::TypeFilter,
    session::{CallArgs, CallReport, CallTarget, Intent, Session, SessionOptions},
    wait::{self, EventFilter},
};
use bmahs_protocol::{Failure, Fields, Hello, Operation, Outcome, Token, common, fields};
use bmahs_source::{Actor, ContextExt, Origin, SharedApprover, clock::Time};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::options::{CallerOptions, LeaseFate};
use crate::{
    config::ToolConfig,
    tools::{DeviceFilter, Toolbox, describe_entry, look_at_all},
};

/// A command sends each [`CommandRequest`] to a running gateway as a call of this tool, which no other owner has.
pub const COMMAND_TOOL: &str = "bmahs/command";
/// An interrupted call gets this long to say whether it had been sent.
pub const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);
/// A watch begins with this cursor.
pub const FIRST_CURSOR: &str = "0";
/// One wait for events lasts this long at most.
const EVENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum CommandRequest {
    /// The result has `token` if a lease was kept.
    Call {
        device: String,
        action: String,
        args: CommandArgs,
    },
    /// The result has the device's `hello`, as a line of text.
    Describe {
        device: String,
    },
    WaitForDiscovery,
    /// The result has `devices`.
    Devices {
        types: String,
        /// Stale values are read anew first.
        reads_values: bool,
    },
    /// The result has `events` and the next `cursor`.
    Events {
        types: String,
        devices: Vec<String>,
        cursor: String,
    },
    Tool {
        name: String,
        args: Fields,
    },
    Manage {
        body: DeviceRequest,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandArgs {
    Json(Fields),
    Text(Vec<(String, String)>),
}

/// One run of a command, as an owner.
pub struct CommandSession {
    pub toolbox: Arc<Toolbox>,
    session: Arc<Session>,
    options: CallerOptions,
    /// The gateway had run for this long when the command began. It is zero if the command started the gateway.
    uptime: Duration,
    interrupted: CancellationToken,
    requests: TaskTracker,
}

impl CommandSession {
    pub fn new(
        gateway: &Arc<Gateway>,
        agent_id: &str,
        options: CallerOptions,
        tools: ToolConfig,
        approver: SharedApprover,
        uptime: Duration,
    ) -> Self {
        let mut config = (*gateway.config).clone();
        options.apply_to(&mut config);
        let session_options = SessionOptions {
            config: Some(Arc::new(config)),
            search: uptime + options.search_timeout,
            wait: options.wait,
            is_given_tokens: options.token.is_some(),
            approver,
            actor: Actor::from_origin(Origin::CommandLine),
            ..SessionOptions::default()
        };
        let owner = Owner::new(gateway, agent_id, session_options);
        Self {
            session: owner.session.clone(),
            toolbox: Toolbox::new(owner, tools),
            options,
            uptime,
            interrupted: CancellationToken::new(),
            requests: TaskTracker::new(),
        }
    }

    pub fn context(&self, progress: Progress) -> Context {
        let mut context = self.session.context(progress);
        context.cancel = self.interrupted.child_token();
        // This runs as the gateway's own user, who could as well delete its files.
        let scope = context.scope_mut();
        scope.is_operator = true;
        scope.takes_paths = self.options.takes_paths;
        scope.raw_write_grant = self.options.raw_write_grant.as_deref().map(Arc::from);
        context
    }

    /// Returns a result in the form that a model gets, but never cut.
    pub async fn serve(&self, request: CommandRequest, context: &Context) -> Fields {
        let _serving = self.requests.token();
        let (action, outcome) = match request {
            CommandRequest::Call { device, action, args } => {
                return self.call(&device, &action, args.borrow(), context).await;
            }
            CommandRequest::Tool { name, args } => match self.toolbox.call(&name, &args, context).await {
                Some(result) => return result.fields,
                None => ("tool", Err(Failure::bad_arg(format!("There is no tool {name:?}.")))),
            },
            CommandRequest::Manage { body } => return manage::serve(&self.session, body, context).await.into_fields(),
            CommandRequest::Describe { device } => (common::DESCRIBE, self.describe(&device, context).await),
            CommandRequest::WaitForDiscovery => {
                let time_left = self.options.search_timeout.saturating_sub(self.uptime);
                context.cancel.run_until_cancelled(timeout(time_left, self.wait_for_discovery())).await;
                ("discover", Ok(Fields::new()))
            }
            CommandRequest::Devices { types, reads_values } => {
                ("devices", Ok(self.devices(&types, reads_values).await))
            }
            CommandRequest::Events { types, devices, cursor } => {
                let filter = EventFilter { devices, types: TypeFilter::new(&types), ..EventFilter::default() };
                ("wait", self.events(&filter, &cursor, context).await)
            }
        };
        CallReport::new(action, outcome).into_fields()
    }

    /// Cancels what is under way, and gives back the leases that were not kept.
    pub async fn close(&self) {
        self.interrupted.cancel();
        self.requests.close();
        // A call has to end first, or a lease that the user brought would be released with the rest.
        let _ = timeout(CANCEL_TIMEOUT, self.requests.wait()).await;
        self.session.close().await;
        // The next command may be `audit`.
        if let Some(audit) = &self.session.gateway.directory.audit {
            let _ = timeout(CANCEL_TIMEOUT, audit.flush()).await;
        }
    }

    async fn call(&self, device: &str, action: &str, args: CallArgs<'_>, context: &Context) -> Fields {
        let session = &self.session;
        let handle = match session.resolve(device, context).await {
            Ok(handle) => handle,
            Err(failure) => return session.record_refusal(device, action, args, failure).into_fields(),
        };
        let users_token = self.options.token.as_deref().map(Token::new);
        if let Some(token) = &users_token {
            session.take_back(&handle, token.clone());
        }
        let mut result =
            session.call(CallTarget::Resolved(&handle), action, args, Intent::Any, context).await.into_fields();

        let is_to_keep = self.options.keeps_lease(action) && !context.cancel.is_cancelled();
        let fate = |held: &Token| LeaseFate::of(is_to_keep, Some(held) == users_token.as_ref());
        // Closing the session releases any lease that is not handed over here.
        if let Some(token) = session.hand_over(&handle, |held| fate(held) != LeaseFate::Released)
            && fate(&token) == LeaseFate::HandedOver
        {
            result.insert("token".into(), token.expose().into());
        }
        result
    }

    async fn describe(&self, device: &str, context: &Context) -> Outcome {
        let handle = self.session.resolve(device, context).await?;
        context.cancel.run_until_cancelled(self.session.gateway.directory.identify(&handle.id)).await;
        let hello = handle.hello(&context.cancel).await?;
        let policy = &self.session.policy;
        let mut operations = Vec::new();
        for operation in hello.operations.iter().filter(|operation| policy.offers(&hello, &operation.name)) {
            operations.push(Operation { read_only: policy.is_read_only(&handle.id, operation), ..operation.clone() });
        }
        // The newest dialect can say all that a hello holds.
        let mut offered = Hello { operations: operations.into(), dialect: Default::default(), ..(*hello).clone() };
        offered.identity.name = self.session.shown_name(&handle.id);
        Ok(fields! { "hello": offered.to_line(Fields::new()) })
    }

    /// Finishes when no further device is to be expected. On a network that is never.
    async fn wait_for_discovery(&self) {
        let gateway = &self.session.gateway;
        self.session.settled().await;
        gateway.discovery.statics_tried().await;
        if gateway.config.discovery {
            std::future::pending::<()>().await;
        }
        gateway.discovery.all_found().await;
    }

    async fn devices(&self, types: &str, reads_values: bool) -> Fields {
        let filter = DeviceFilter::new(types, "");
        if reads_values {
            look_at_all(&self.session, &filter).await;
        }
        let registry = self.session.registry();
        let entries = filter.apply(&self.session, &registry);
        let devices: Vec<_> = entries.into_iter().map(|entry| describe_entry(&self.session, entry)).collect();
        fields! { "devices": devices }
    }

    async fn events(&self, filter: &EventFilter, cursor: &str, context: &Context) -> Outcome {
        if cursor == FIRST_CURSOR && !self.uptime.is_zero() {
            return Ok(self.arrivals(filter, context).await);
        }
        let page = wait::events(&self.session, filter, Some(cursor), EVENT_TIMEOUT, context).await?;
        Ok(fields! { "events": page.events, "cursor": page.cursor })
    }

    /// Begins a watch as a new gateway would, with the arrival of each device that is there. The gateway's own first
    /// events may be days old, and would pass for news.
    async fn arrivals(&self, filter: &EventFilter, context: &Context) -> Fields {
        let mut named = Vec::new();
        for name in &filter.devices {
            // The next wait says what is wrong with a name that selects nothing.
            if let Ok(device) = self.session.resolve(name, context).await {
                named.push(device.id);
            }
        }
        let registry = self.session.registry();
        let now = Time::now().to_local_string();
        let mut events = Vec::new();
        for entry in DeviceFilter::default().apply(&self.session, &registry) {
            let identity = entry.identity();
            let is_named = filter.devices.is_empty() || named.contains(entry.id());
            if entry.hello.is_some() && is_named && filter.types.admits(&identity.kind) {
                let mut event = fields! { "event": Happening::Arrived.name(), "device": entry.id(), "time": now };
                let settings = self.session.policy.settings();
                let mut introduction = fields! { "name": settings.devices.shown_name(identity), "type": identity.kind };
                entry.secrets().hide(&mut introduction);
                event.extend(introduction);
                events.push(event);
            }
        }
        fields! { "events": events, "cursor": registry.journal.cursor(registry.journal.end()) }
    }
}

impl CommandArgs {
    fn borrow(&self) -> CallArgs<'_> {
        match self {
            Self::Json(args) => CallArgs::Json(args),
            Self::Text(args) => CallArgs::Text(args),
        }
    }
}

impl From<CallArgs<'_>> for CommandArgs {
    fn from(args: CallArgs<'_>) -> Self {
        match args {
            CallArgs::Json(args) | CallArgs::Tool(args) => Self::Json(args.clone()),
            CallArgs::Text(args) => Self::Text(args.to_vec()),
        }
    }
}
