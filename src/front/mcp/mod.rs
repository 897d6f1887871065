//! A [`Toolbox`] as an MCP server, in both eras of the protocol and on any transport.

mod approval;
mod cut;
pub(super) mod wire;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::http::request::Parts;
use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_device::{Context, Progress};
use bmahs_gateway::text;
use bmahs_protocol::Fields;
use bmahs_source::ContextExt;
use rmcp::{
    ErrorData, Peer, RoleServer, ServerHandler,
    model::{
        self, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
        PaginatedRequestParams, ProgressNotificationParam, ProgressToken, ServerCapabilities, ServerConfig,
        SubscriptionFilter, ToolAnnotations,
    },
    service::{NotificationContext, RequestContext, SubscriptionContext},
};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    command::{COMMAND_TOOL, CommandSession},
    stall,
};
use crate::tools::{Effect, Tool, ToolResult, Toolbox};

/// No MCP message over this size is read.
pub const MAX_MESSAGE: usize = 4 << 20;
/// This key of a call's `_meta` gives the milliseconds for which the call was queued on its way here. A pause in that
/// time stops it too.
pub(super) const WAITED_KEY: &str = "bmahs/waitedMs";
/// A request of the 2026 revision has no handshake. It has the second of these keys in its `_meta`, and may have the first.
const CLIENT_INFO_KEY: &str = "io.modelcontextprotocol/clientInfo";
const PROTOCOL_VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
/// A quicker call reports no progress, and no call reports it more often.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);
const CLOSED_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// Progress is reported at least this often, even if its message stays the same.
const MAX_PROGRESS_GAP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct McpServer {
    pub(super) toolbox: Arc<Toolbox>,
    /// This is set if the owner is a command that has joined by the local socket.
    command: Option<Arc<CommandSession>>,
    /// This tracks the requests that are being served, for a transport that wants to wait for them.
    pub requests: TaskTracker,
}

/// The HTTP endpoint gives this to the handler of a request in a session, as an extension of that request.
#[derive(Clone)]
pub(super) struct HttpRequestInfo {
    /// This is cancelled when the client hangs up or cancels the request, even if the cancellation came first.
    pub abandoned: CancellationToken,
    /// This is false if the client takes only the reply, and so would never see a question.
    pub is_streamed: bool,
}

impl McpServer {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        Self { toolbox, command: None, requests: TaskTracker::new() }
    }

    pub(super) fn for_command(command: CommandSession) -> Self {
        Self { toolbox: command.toolbox.clone(), command: Some(Arc::new(command)), requests: TaskTracker::new() }
    }

    /// Cancels the owner's calls, and gives its leases back.
    pub(super) async fn close(&self) {
        match &self.command {
            Some(command) => command.close().await,
            None => self.toolbox.session().close().await,
        }
    }

    fn context(&self, progress: Progress) -> Context {
        match &self.command {
            Some(command) => command.context(progress),
            None => self.toolbox.session().context(progress),
        }
    }

    /// Notes what the client calls itself. rmcp's `client_info` would copy all that it has said, on every call.
    fn name_client(&self, context: &mut Context, request: &RequestContext<RoleServer>) {
        if self.command.is_some() {
            return;
        }
        let session = self.toolbox.session();
        if let Some(name) = request.meta.get(CLIENT_INFO_KEY).and_then(|info| info["name"].as_str()) {
            session.name_client(context, name);
        } else if !request.meta.contains_key(PROTOCOL_VERSION_KEY)
            && let Some(handshake) = request.peer.peer_info()
        {
            session.name_client(context, &handshake.client_info.name);
        }
    }

    /// Returns `None` if there is no such tool.
    async fn call(&self, name: &str, args: Fields, context: &Context) -> Option<CallToolResult> {
        if let Some(command) = &self.command
            && name == COMMAND_TOOL
        {
            let request = serde_json::from_value(args.into()).ok()?;
            let result = Box::pin(command.serve(request, context)).await;
            return Some(CallToolResult::success(vec![ContentBlock::text(Value::from(result).to_string())]));
        }
        self.toolbox.call(name, &args, context).await.map(to_mcp_result)
    }
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("bmahs-mcp", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.toolbox.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let _serving = self.requests.token();
        Ok(ListToolsResult::with_all_items(self.toolbox.list().await.into_iter().map(to_mcp_tool).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let _serving = self.requests.token();
        let waited = Duration::from_millis(request.meta.get(WAITED_KEY).and_then(Value::as_u64).unwrap_or_default());
        if let Some(refusal) = self.toolbox.refuse_if_overdue(&call.name, call.arguments.as_ref(), waited) {
            return Ok(to_mcp_result(refusal).into());
        }
        let (progress, messages) = match request.meta.get_progress_token() {
            Some(token) => {
                let (progress, messages) = Progress::channel();
                (progress, Some((token, messages)))
            }
            None => (Progress::default(), None),
        };
        let http_request =
            request.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<HttpRequestInfo>());
        let elicitor = match http_request {
            Some(HttpRequestInfo { is_streamed: false, .. }) => None,
            _ => approval::Elicitor::new(&self.toolbox, &call, &request),
        };
        let mut context = self.context(progress);
        self.name_client(&mut context, &request);
        context.asked = context.asked.checked_sub(waited).unwrap_or(context.asked);
        if let Some(elicitor) = &elicitor {
            if let Some(asked_at) = elicitor.asked_at() {
                context.asked = context.asked.min(asked_at);
            }
            context = context.with_approver(Some(elicitor.clone()));
        }
        let args = call.arguments.unwrap_or_default();
        let calling = Box::pin(self.call(&call.name, args, &context));
        let answer = tokio::select! {
            // The order makes sure that a cancellation reaches the call before its next step.
            biased;
            never = relay_cancellation_and_progress(&request, http_request, &context, messages) => match never {},
            answer = stall::guard(calling) => answer,
        };
        if let Some(elicitor) = elicitor
            && let Some(question) = elicitor.input_required(&self.toolbox)
        {
            return Ok(CallToolResponse::InputRequired(question));
        }
        let Some(answer) = answer else {
            let message =
                format!("There is no tool {:?}. bmahs_devices lists each device's.", text::cut(&call.name, 80));
            return Err(ErrorData::invalid_params(message, None));
        };
        Ok(answer.into())
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let toolbox = self.toolbox.clone();
        let peer = context.peer;
        tokio::spawn(async move {
            // Over HTTP an owner outlives its sessions, and rmcp does not say when one ends.
            let closed = async {
                while !peer.is_transport_closed() {
                    sleep(CLOSED_POLL_INTERVAL).await;
                }
            };
            let notify = || async { peer.notify_tool_list_changed().await.is_ok() };
            tokio::select! {
                () = toolbox.follow(notify) => {}
                () = closed => {}
            }
        });
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let is_wanted = context.accepted().tools_list_changed == Some(true);
        let notify =
            || async { if is_wanted { context.sink().notify_tool_list_changed().await.is_ok() } else { true } };
        tokio::select! {
            () = context.cancelled() => {}
            () = self.toolbox.follow(notify) => {}
        }
        Ok(())
    }
}

/// Passes on the client's cancellation and the call's progress. It never finishes, so that the call is never dropped
/// and can clean up.
async fn relay_cancellation_and_progress(
    request: &RequestContext<RoleServer>,
    http_request: Option<&HttpRequestInfo>,
    context: &Context,
    messages: Option<(ProgressToken, watch::Receiver<String>)>,
) -> Infallible {
    let reporting = async {
        let Some((token, messages)) = messages else { return std::future::pending().await };
        sleep(PROGRESS_DELAY).await;
        // It is boxed, because every call would otherwise carry its state.
        Box::pin(report_progress(&request.peer, token, messages)).await;
    };
    let abandoned = async {
        match http_request {
            Some(http_request) => http_request.abandoned.cancelled().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        () = request.ct.cancelled() => {}
        () = abandoned => {}
        () = reporting => {}
    }
    context.cancel.cancel();
    std::future::pending().await
}

async fn report_progress(peer: &Peer<RoleServer>, token: ProgressToken, mut messages: watch::Receiver<String>) {
    for step in 1_u32.. {
        let message = text::brief(&messages.borrow_and_update(), 200);
        let message = if message.is_empty() { "Waiting for the device.".to_owned() } else { message };
        let progress = ProgressNotificationParam::new(token.clone(), step.into()).with_message(message);
        let _ = peer.notify_progress(progress).await;
        sleep(PROGRESS_DELAY).await;
        let _ = timeout(MAX_PROGRESS_GAP - PROGRESS_DELAY, messages.changed()).await;
    }
}

fn to_mcp_tool(tool: Tool) -> model::Tool {
    // One hint is enough. `readOnlyHint` is false by default, and where it is true `destructiveHint` means nothing.
    let annotations = match tool.effect {
        Effect::ReadOnly => ToolAnnotations::new().read_only(true),
        Effect::NonDestructive => ToolAnnotations::new().destructive(false),
        Effect::Destructive => ToolAnnotations::new().destructive(true),
    };
    model::Tool::new(tool.name, tool.description, tool.schema).with_annotations(annotations)
}

/// Returns one JSON text and perhaps an image. There is no structured content, since some clients would then drop the
/// rest.
fn to_mcp_result(answer: ToolResult) -> CallToolResult {
    let is_ok = answer.is_ok();
    let ToolResult { fields, picture, .. } = answer;
    let mut content = vec![ContentBlock::text(cut::to_json(fields))];
    if let Some(picture) = picture {
        content.push(ContentBlock::image(BASE64_STANDARD.encode(picture.jpeg), "image/jpeg"));
    }
    if is_ok { CallToolResult::success(content) } else { CallToolResult::error(content) }
}
