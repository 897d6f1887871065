//! Runs commands on a shared gateway, through the tools that a model has.
//!
//! Each run is an owner of its own, so two of them exclude each other as they do without a gateway. A device's token
//! never leaves the gateway: what a run prints when it keeps a lease is its owner's name, which a later run takes on.

use std::{
    cell::{Cell, OnceCell},
    error::Error,
    time::Duration,
};

use bmahs_device::{Context, Progress, async_trait, random_hex};
use bmahs_gateway::{
    failures,
    manage::DeviceRequest,
    session::{CallArgs, CallReport, occupy_operation},
};
use bmahs_protocol::{Failure, Fields, Hello, Operation, common, fields};
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Caller, CallerOptions, EventBatch, is_ok, take_objects, tool_client::ToolClient};
use crate::{
    config::FrontConfig,
    front::{
        command::LeaseFate,
        remote::{GatewayUrl, HttpRemote, RemoteError},
    },
    tools::DEFAULT_MAX_AGE,
};

const OWNER_PREFIX: &str = "cli-";
/// One call of a tool waits no longer than this for a device that is held.
const MAX_TOOL_WAIT: Duration = Duration::from_secs(50);
const DEVICES_PER_PAGE: u32 = 1000;

pub(super) struct RemoteCaller {
    tools: ToolClient,
    console: HttpRemote,
    /// The token is an operator's, which makes no owner that would have to leave.
    is_operator: Cell<bool>,
    owner: String,
    options: CallerOptions,
    /// The owner outlives this run, since the user has its name.
    is_owner_kept: Cell<bool>,
    /// This task has the gateway give our lease back if this process is killed.
    tether: OnceCell<AbortOnDropHandle<()>>,
}

impl RemoteCaller {
    pub fn new(url: GatewayUrl, config: &FrontConfig, options: CallerOptions) -> Result<Self, Box<dyn Error>> {
        let owner = match options.token.as_deref() {
            Some(owner) if owner.starts_with(OWNER_PREFIX) => owner.to_owned(),
            Some(_) => return Err("that token was not printed by a `ctl` with --gateway".into()),
            None => format!("{OWNER_PREFIX}{}", random_hex::<8>()),
        };
        let console = HttpRemote::new(url, config, &owner)?;
        let tools = ToolClient::shared(console.clone());
        let is_owner_kept = Cell::new(options.token.is_some());
        Ok(Self {
            tools,
            console,
            is_operator: Cell::new(false),
            owner,
            options,
            is_owner_kept,
            tether: OnceCell::new(),
        })
    }

    /// Sends an action. If the options say how to occupy the device, it does that first.
    async fn perform(
        &self,
        hello: &Hello,
        action: &str,
        args: CallArgs<'_>,
        context: &Context,
    ) -> Result<Fields, Failure> {
        let id = hello.id();
        if action == common::OCCUPY {
            return self.occupy(id, typed_args(args, Some(&occupy_operation())), context).await;
        }
        let operation = hello.operation(action);
        let is_control = operation.is_some_and(|operation| !operation.read_only) && !common::contains(action);
        // Left to itself, the gateway occupies for its own time and does not wait.
        if is_control && (self.options.ttl.is_some() || !self.options.wait.is_zero()) {
            let mut occupied = self.occupy(id, Fields::new(), context).await?;
            if !is_ok(&occupied) {
                occupied.insert("action".into(), action.into());
                return Ok(occupied);
            }
        }
        self.send(id, action, typed_args(args, operation), context).await
    }

    /// Occupies a device, in as many calls as the wait for it takes. The `given` arguments beat the options.
    async fn occupy(&self, id: &str, given: Fields, context: &Context) -> Result<Fields, Failure> {
        let deadline = Instant::now() + self.options.wait;
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            let mut args = fields! { "wait": remaining.min(MAX_TOOL_WAIT).as_secs_f64() };
            if let Some(ttl) = self.options.ttl {
                args.insert("ttl".into(), ttl.into());
            }
            args.extend(given.clone());
            let result = self.send(id, common::OCCUPY, args, context).await?;
            let is_still_held = !is_ok(&result) && result.get("code").is_some_and(|code| code == "occupied");
            if !is_still_held || remaining <= MAX_TOOL_WAIT {
                return Ok(result);
            }
        }
    }

    async fn send(&self, id: &str, action: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let calling = self.tools.call("bmahs_call", fields! { "device": id, "action": action, "args": args }, context);
        match self.options.timeout {
            // An `occupy` may take as long as `--wait` allows.
            Some(limit) if action != common::OCCUPY => {
                timeout(limit, calling).await.map_err(|_| RemoteError::Unanswered("--timeout has passed".into()))?
            }
            _ => calling.await,
        }
    }

    /// Returns true if the gateway says that our owner holds the device.
    async fn holds(&self, id: &str, context: &Context) -> bool {
        let Ok(devices) = self.list_devices(fields! { "query": id }, context).await else { return false };
        devices.into_iter().map(Value::from).any(|device| device["id"] == id && device["occupied_by_gateway"] == true)
    }

    async fn list_devices(&self, mut filter: Fields, context: &Context) -> Result<Vec<Fields>, Failure> {
        filter.extend(fields! { "limit": DEVICES_PER_PAGE, "detail": true });
        let mut list = self.tools.read_all_pages("bmahs_devices", filter, &["devices"], context).await?;
        Ok(take_objects(&mut list, "devices"))
    }
}

#[async_trait(?Send)]
impl Caller for RemoteCaller {
    fn context(&self, progress: Progress) -> Context {
        ToolClient::context(progress)
    }

    async fn call(&self, device: &str, action: &str, args: CallArgs<'_>, context: &Context) -> Fields {
        let hello = match self.describe(device, context).await {
            Ok(hello) => hello,
            Err(failure) => return CallReport::new(action, Err(failure)).into_fields(),
        };
        let id = hello.id();
        let has_token = self.options.token.is_some();
        let wants_to_keep = self.options.keeps_lease(action);
        if !wants_to_keep && !has_token {
            let remote = self.tools.remote.clone();
            self.tether.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(async move { remote.tether().await })));
        }
        let is_users_own = has_token && self.holds(id, context).await;
        let mut result = match self.perform(&hello, action, args, context).await {
            Ok(result) => result,
            Err(failure) => {
                CallReport { device: Some(id.clone()), ..CallReport::new(action, Err(failure)) }.into_fields()
            }
        };

        let is_to_keep = wants_to_keep && self.holds(id, context).await;
        match LeaseFate::of(is_to_keep, is_users_own) {
            LeaseFate::HandedOver => {
                self.is_owner_kept.set(true);
                result.insert("token".into(), self.owner.clone().into());
            }
            // The user's owner outlives this run, so `close` will not release for it.
            LeaseFate::Released if has_token => {
                let _ = self.send(id, common::RELEASE, Fields::new(), &self.context(Progress::default())).await;
            }
            LeaseFate::Released | LeaseFate::LeftWithUser => {}
        }
        result
    }

    async fn tool(&self, name: &str, args: Fields, context: &Context) -> Fields {
        match self.tools.call(name, args, context).await {
            Ok(result) => result,
            Err(failure) => CallReport::new(name, Err(failure)).into_fields(),
        }
    }

    async fn manage(&self, request: DeviceRequest, _: &Context) -> Fields {
        self.is_operator.set(true);
        match self.console.ask_console("device", &request).await {
            Ok(result) => result,
            Err(error) => CallReport::new("device", Err(error.into())).into_fields(),
        }
    }

    async fn describe(&self, device: &str, context: &Context) -> Result<Hello, Failure> {
        let args = fields! { "device": device };
        let mut described = self.tools.read_all_pages("bmahs_describe", args, &["operations", "ops"], context).await?;
        // The id is taken from the gateway and not from the device, since it is what the next call will name.
        let id = described.get("device").cloned().unwrap_or_default();
        described.extend(fields! { "action": "hello", "id": id });
        Hello::parse(Value::from(described).to_string().as_bytes()).map_err(failures::unreachable)
    }

    /// Finishes at once, because the gateway has been listening all along.
    async fn wait_for_discovery(&self) {}

    async fn devices(&self, types: &str, reads_values: bool) -> Result<Vec<Fields>, Failure> {
        let mut filter = fields! { "type": types };
        if reads_values {
            filter.insert("max_age".into(), DEFAULT_MAX_AGE.as_secs().into());
        }
        self.list_devices(filter, &self.context(Progress::default())).await
    }

    async fn events(&self, types: &str, devices: &[String], cursor: &str) -> Result<EventBatch, Failure> {
        let args = fields! { "type": types, "devices": devices, "cursor": cursor };
        self.tools.read("bmahs_wait", args, &self.context(Progress::default())).await.map(EventBatch::from_result)
    }

    async fn close(&self) {
        if !self.is_owner_kept.get() && !self.is_operator.get() {
            self.tools.remote.leave().await;
        }
    }
}

/// Gives arguments that were typed as text the types that `operation` declares.
fn typed_args(args: CallArgs<'_>, operation: Option<&Operation>) -> Fields {
    match (args, operation) {
        (CallArgs::Json(args) | CallArgs::Tool(args), _) => args.clone(),
        (CallArgs::Text(args), Some(operation)) => operation.typed(args),
        // The gateway will say what is wrong with the action.
        (CallArgs::Text(args), None) => args.iter().map(|(name, text)| (name.clone(), text.clone().into())).collect(),
    }
}
