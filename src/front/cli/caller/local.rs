//! Runs commands as this machine's user: on a gateway in this process, or on the running one.

use std::{error::Error, sync::Arc, time::Duration};

use bmahs_device::{Context, Progress, async_trait};
use bmahs_gateway::{
    Gateway, failures,
    manage::DeviceRequest,
    rules::Role,
    session::{CallArgs, CallReport},
};
use bmahs_protocol::{DeviceId, Failure, Fields, GatewayReason, Hello};
use serde_json::Value;

use super::{
    Caller, CallerOptions, EventBatch, take_objects,
    tool_client::{ToolClient, into_outcome},
};
use crate::front::{
    cli::{AGENT, CommandEnv, approval},
    command::{COMMAND_TOOL, CommandRequest, CommandSession},
    remote::back_off,
};

/// A watch asks this many times more while the running gateway stops. The last waits for it to come back.
const WATCH_RETRIES: u32 = 8;

pub(super) enum LocalCaller {
    InProcess { gateway: Arc<Gateway>, command: Box<CommandSession> },
    Joined(ToolClient),
}

impl LocalCaller {
    pub async fn new(mut env: CommandEnv, options: CallerOptions) -> Result<Self, Box<dyn Error>> {
        if let Some(remote) = env.join_running_gateway(AGENT, Some(options.clone())).await {
            return Ok(Self::Joined(ToolClient::local(remote)));
        }
        options.apply_to(&mut env.config);
        let tools = env.tools.clone();
        let gateway = env.start(Role::Command)?;
        let command = CommandSession::new(&gateway, AGENT, options, tools, approval::at_terminal(), Duration::ZERO);
        Ok(Self::InProcess { gateway, command: Box::new(command) })
    }

    /// Makes a request that may change something. `action` names it in the result, if the gateway gives none.
    async fn perform(&self, action: &str, request: CommandRequest, context: &Context) -> Fields {
        let device = match &request {
            CommandRequest::Call { device, .. } => DeviceId::parse(device).ok(),
            _ => None,
        };
        match self {
            Self::InProcess { command, .. } => command.serve(request, context).await,
            Self::Joined(tools) => match tools.call(COMMAND_TOOL, to_fields(&request), context).await {
                Ok(result) => result,
                Err(failure) => CallReport { device, ..CallReport::new(action, Err(failure)) }.into_fields(),
            },
        }
    }

    /// Makes a request that changes nothing.
    async fn read(&self, request: CommandRequest, context: &Context) -> Result<Fields, Failure> {
        match self {
            Self::InProcess { command, .. } => into_outcome(command.serve(request, context).await),
            Self::Joined(tools) => tools.read(COMMAND_TOOL, to_fields(&request), context).await,
        }
    }

    /// Returns true if a read may have failed only because the running gateway is stopping.
    fn may_be_restart(&self, failure: &Failure) -> bool {
        matches!(self, Self::Joined(_))
            && matches!(failure.gateway_reason(), Some(GatewayReason::Cancelled | GatewayReason::Unreachable))
    }
}

#[async_trait(?Send)]
impl Caller for LocalCaller {
    fn context(&self, progress: Progress) -> Context {
        match self {
            Self::InProcess { command, .. } => command.context(progress),
            Self::Joined(_) => ToolClient::context(progress),
        }
    }

    async fn call(&self, device: &str, action: &str, args: CallArgs<'_>, context: &Context) -> Fields {
        let request = CommandRequest::Call { device: device.into(), action: action.into(), args: args.into() };
        self.perform(action, request, context).await
    }

    async fn tool(&self, name: &str, args: Fields, context: &Context) -> Fields {
        self.perform(name, CommandRequest::Tool { name: name.into(), args }, context).await
    }

    async fn manage(&self, request: DeviceRequest, context: &Context) -> Fields {
        self.perform("device", CommandRequest::Manage { body: request }, context).await
    }

    async fn describe(&self, device: &str, context: &Context) -> Result<Hello, Failure> {
        let result = self.read(CommandRequest::Describe { device: device.into() }, context).await?;
        let line = result.get("hello").and_then(Value::as_str).unwrap_or_default();
        Hello::parse(line.as_bytes()).map_err(failures::unreachable)
    }

    async fn wait_for_discovery(&self) {
        let _ = self.read(CommandRequest::WaitForDiscovery, &self.context(Progress::default())).await;
    }

    async fn devices(&self, types: &str, reads_values: bool) -> Result<Vec<Fields>, Failure> {
        let request = CommandRequest::Devices { types: types.into(), reads_values };
        let mut result = self.read(request, &self.context(Progress::default())).await?;
        Ok(take_objects(&mut result, "devices"))
    }

    async fn events(&self, types: &str, devices: &[String], cursor: &str) -> Result<EventBatch, Failure> {
        let mut retries = 0;
        loop {
            let request =
                CommandRequest::Events { types: types.into(), devices: devices.into(), cursor: cursor.into() };
            match self.read(request, &self.context(Progress::default())).await {
                Err(failure) if retries < WATCH_RETRIES && self.may_be_restart(&failure) => back_off(None).await,
                outcome => return outcome.map(EventBatch::from_result),
            }
            retries += 1;
        }
    }

    async fn close(&self) {
        match self {
            Self::InProcess { gateway, command } => {
                command.close().await;
                gateway.stop().await;
            }
            Self::Joined(tools) => tools.remote.leave().await,
        }
    }
}

fn to_fields(request: &CommandRequest) -> Fields {
    match serde_json::to_value(request) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("a request is an object"),
    }
}
