//! A [`Toolbox`] as an MCP server, in both eras of the protocol and on any transport.

mod approval;
mod cut;
pub(super) mod wire;

use std::{sync::Arc, time::Duration};

use axum::http::request::Parts;
use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_device::{Context, Progress};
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
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::stall;
use crate::{
    text,
    tools::{Answer, INSTRUCTIONS, Tool, Toolbox},
};

/// The largest MCP message that is read.
pub const MAX_MESSAGE: usize = 4 << 20;
/// In a call's `_meta`, the milliseconds for which it was queued on its way here. A pause in that time stops it too.
pub(super) const WAITED_KEY: &str = "bmahs/waitedMs";
/// A quicker call reports no progress.
const SLOW: Duration = Duration::from_millis(500);
const CLOSED_POLL: Duration = Duration::from_secs(10);
const PROGRESS_GAP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Server {
    toolbox: Arc<Toolbox>,
    /// The requests being served, for a transport that wants to wait for them.
    pub requests: TaskTracker,
}

/// What the HTTP endpoint tells the handler of a request in a session, as an extension of that request.
#[derive(Clone)]
pub(super) struct Exchange {
    /// It is cancelled when the client hangs up or cancels the request, be it before the request came.
    pub abandoned: CancellationToken,
    /// It is false if the client takes only the reply, and so would never see a question.
    pub is_streamed: bool,
}

impl Server {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        Self { toolbox, requests: TaskTracker::new() }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("bmahs-mcp", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let _serving = self.requests.token();
        Ok(ListToolsResult::with_all_items(self.toolbox.list().await.into_iter().map(declare).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let _serving = self.requests.token();
        let (progress, messages) = match request.meta.get_progress_token() {
            Some(token) => {
                let (progress, messages) = Progress::channel();
                (progress, Some((token, messages)))
            }
            None => (Progress::default(), None),
        };
        let exchange = request.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<Exchange>());
        let elicitor = match exchange {
            Some(Exchange { is_streamed: false, .. }) => None,
            _ => approval::Elicitor::new(&self.toolbox, &call, &request),
        };
        let mut context = self.toolbox.session.context(progress);
        if let Some(waited) = request.meta.get(WAITED_KEY).and_then(serde_json::Value::as_u64) {
            context.asked = context.asked.checked_sub(Duration::from_millis(waited)).unwrap_or(context.asked);
        }
        if let Some(elicitor) = &elicitor {
            context.asked = elicitor.asked().map_or(context.asked, |asked| asked.min(context.asked));
            context = context.with_approver(Some(elicitor.clone()));
        }
        let args = call.arguments.unwrap_or_default();
        let calling = Box::pin(self.toolbox.call(&call.name, &args, &context));
        let answer = tokio::select! {
            // In this order, so that a cancellation reaches the call before its next step.
            biased;
            never = attend(&request, exchange, &context, messages) => match never {},
            answer = stall::guard(calling) => answer,
        };
        if let Some(question) = elicitor.and_then(|elicitor| elicitor.follow_up(&self.toolbox)) {
            return Ok(CallToolResponse::InputRequired(question));
        }
        let unknown =
            || format!("There is no tool {:?}. bmahs_devices lists each device's.", text::cut(&call.name, 80));
        Ok(wrap(answer.ok_or_else(|| ErrorData::invalid_params(unknown(), None))?).into())
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let (toolbox, peer) = (self.toolbox.clone(), context.peer);
        tokio::spawn(async move {
            // Over HTTP an owner outlives its sessions, and rmcp does not say when one ends.
            let closed = async {
                while !peer.is_transport_closed() {
                    sleep(CLOSED_POLL).await;
                }
            };
            let notify = || async { peer.notify_tool_list_changed().await.is_ok() };
            tokio::select! { () = toolbox.follow(notify) => {} () = closed => {} }
        });
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let is_wanted = context.accepted().tools_list_changed == Some(true);
        let notify = || async { !is_wanted || context.sink().notify_tool_list_changed().await.is_ok() };
        tokio::select! { () = context.cancelled() => {} () = self.toolbox.follow(notify) => {} }
        Ok(())
    }
}

/// Passes on the client's cancellation and the call's progress. The call is never dropped, as it has to clean up.
async fn attend(
    request: &RequestContext<RoleServer>,
    exchange: Option<&Exchange>,
    context: &Context,
    messages: Option<(ProgressToken, watch::Receiver<String>)>,
) -> std::convert::Infallible {
    let reporting = async {
        let Some((token, messages)) = messages else { return std::future::pending().await };
        sleep(SLOW).await;
        // Boxed, because every call would otherwise carry its state.
        Box::pin(report(&request.peer, token, messages)).await
    };
    let abandoned = async {
        match exchange {
            Some(exchange) => exchange.abandoned.cancelled().await,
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

async fn report(peer: &Peer<RoleServer>, token: ProgressToken, mut messages: watch::Receiver<String>) {
    for step in 1_u32.. {
        let message = text::brief(&messages.borrow_and_update(), 200);
        let message = if message.is_empty() { "Waiting for the device.".to_owned() } else { message };
        let progress = ProgressNotificationParam::new(token.clone(), step.into()).with_message(message);
        let _ = peer.notify_progress(progress).await;
        sleep(SLOW).await;
        let _ = timeout(PROGRESS_GAP - SLOW, messages.changed()).await;
    }
}

fn declare(tool: Tool) -> model::Tool {
    let annotations = ToolAnnotations::new().read_only(tool.read_only).destructive(!tool.read_only);
    model::Tool::new(tool.name, tool.description, tool.schema).with_annotations(annotations)
}

/// One JSON text and perhaps an image. No structured content: given that, some clients drop the rest.
fn wrap(answer: Answer) -> CallToolResult {
    let is_ok = answer.is_ok();
    let Answer { fields, picture, .. } = answer;
    let image = picture.map(|picture| ContentBlock::image(BASE64_STANDARD.encode(picture.jpeg), "image/jpeg"));
    let content = [ContentBlock::text(cut::to_json(fields))].into_iter().chain(image).collect();
    if is_ok { CallToolResult::success(content) } else { CallToolResult::error(content) }
}
