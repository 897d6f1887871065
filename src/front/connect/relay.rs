//! One message's way to the gateway and back.

use std::{
    collections::HashMap,
    sync::{Arc, Once},
    time::Duration,
};

use bmahs_gateway::{names, session::CallReport};
use bmahs_protocol::DeviceId;
use futures_util::StreamExt;
use parking_lot::Mutex;
use rmcp::model::ErrorCode;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    legacy::{LegacyState, OpenSession},
    questions::OpenQuestions,
};
use crate::front::{
    mcp::wire::{self, CANCELLED, LISTEN},
    remote::{McpSession, RETRY_PERIOD, Remote, RemoteError, RemoteReply, VERSION_KEY, back_off},
    stall,
    stdio::{Output, RequestPermit},
};

/// The first request waits longer. A client that fails to start a server does not try again, and at login the gateway
/// may start after it.
const FIRST_RETRY_PERIOD: Duration = Duration::from_secs(15);
pub(super) const LIST_CHANGED: &str = "notifications/tools/list_changed";

pub(super) struct Relay {
    pub remote: Arc<dyn Remote>,
    pub legacy: LegacyState,
    pub questions: OpenQuestions,
    pub closing: CancellationToken,
    /// This cancels each unanswered request. The key is its id as JSON.
    unanswered: Mutex<HashMap<String, Arc<CancellationToken>>>,
    start_tether: Once,
    output: Output,
}

struct SentRequest {
    session: Option<McpSession>,
    reply: RemoteReply,
}

impl Relay {
    pub fn new(remote: Arc<dyn Remote>, output: Output) -> Arc<Self> {
        Arc::new(Self {
            remote,
            legacy: LegacyState::default(),
            questions: OpenQuestions::default(),
            closing: CancellationToken::new(),
            unanswered: Mutex::default(),
            start_tether: Once::new(),
            output,
        })
    }

    pub fn accept_request(self: &Arc<Self>, request: Value, permit: RequestPermit) {
        let key = request["id"].to_string();
        if self.unanswered.lock().contains_key(&key) {
            self.output.refuse(&wire::id_in_use(&request["id"]), permit);
            return;
        }
        let cancel = Arc::new(self.closing.child_token());
        self.unanswered.lock().insert(key.clone(), cancel.clone());
        // This is not left to the task, so that a request which follows at once finds it.
        if request["method"] == "initialize" {
            self.legacy.remember_initialize(&request);
        }
        // Only a call can take a lease.
        if request["method"] == "tools/call" {
            self.start_tether.call_once(|| {
                let remote = self.remote.clone();
                tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move { remote.tether().await }));
            });
        }
        let relay = self.clone();
        tokio::spawn(async move {
            if request["method"] == LISTEN {
                cancel.run_until_cancelled(relay.subscribe(&request)).await;
            } else if let Err(error) = stall::guard(relay.relay_request(&request, &cancel)).await {
                let is_unsent = relay.withdraw_questions(&request).await;
                let error = match error {
                    RemoteError::Unanswered(_) if is_unsent => {
                        RemoteError::Unreachable("the connection ended while it waited for approval".into())
                    }
                    error => error,
                };
                relay.report_failure(&request, error).await;
            }
            // Once it has been answered, its id may be another request's.
            let mut unanswered = relay.unanswered.lock();
            if unanswered.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &cancel)) {
                unanswered.remove(&key);
            }
            drop(permit);
        });
    }

    /// Takes a notification, or the client's answer to a question.
    pub fn accept_other(self: &Arc<Self>, message: Value) {
        if let Some(id) = wire::cancelled_id(&message) {
            if let Some(cancel) = self.unanswered.lock().get(&id.to_string()) {
                cancel.cancel();
            }
        } else if message.get("method").is_none() && self.questions.close(&message["id"]) {
            let relay = self.clone();
            tokio::spawn(async move { relay.forward_answer(message).await });
        }
        // `initialized` is sent with each new session, and the gateway heeds no other notification.
    }

    pub async fn send_to_client(&self, message: Value) {
        if message.get("method").is_none() {
            self.unanswered.lock().remove(&message["id"].to_string());
        }
        let sending = self.output.send(&message);
        // The message need not stay in memory while the client is slow to read.
        drop(message);
        let _ = sending.await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.remote.leave().await;
    }

    /// Sends a request, and forwards what comes back. A cancellation drops the reply. Over HTTP that closes
    /// the request's connection, which travels right behind the request, as a notification would not.
    async fn relay_request(self: &Arc<Self>, request: &Value, cancel: &CancellationToken) -> Result<(), RemoteError> {
        let is_first = request["method"] == "initialize" || request["method"] == "server/discover";
        let retry_period = if is_first { FIRST_RETRY_PERIOD } else { RETRY_PERIOD };
        let deadline = Instant::now() + retry_period;
        let SentRequest { session, mut reply } = loop {
            match self.send(request, cancel).await {
                Ok(Some(sent)) => break sent,
                Ok(None) => return Ok(()),
                Err(error @ (RemoteError::Unreachable(_) | RemoteError::NoSession)) => {
                    match cancel.run_until_cancelled(self.remote.wait_to_retry(deadline)).await {
                        Some(true) => {}
                        Some(false) => return Err(error),
                        None => return Ok(()),
                    }
                }
                Err(error) => return Err(error),
            }
        };
        while let Some(message) = cancel.run_until_cancelled(reply.messages.next()).await {
            let mut message = message.ok_or_else(RemoteError::broken)?;
            if message.get("method").is_some() {
                self.forward_to_client(message, session.as_ref()).await;
                continue;
            }
            // An error about the envelope has no id.
            if message["id"].is_null() {
                message["id"] = request["id"].clone();
            }
            if message["id"] == request["id"] {
                // Its buffers need not wait for a client that is slow to read.
                drop(reply);
                self.withdraw_questions(request).await;
                self.send_to_client(message).await;
                return Ok(());
            }
        }
        drop(reply);
        self.withdraw_questions(request).await;
        if let Some(session) = &session {
            self.send_cancellation(request, session).await;
        }
        Ok(())
    }

    /// Withdraws the questions of a request that has ended. Returns true if one of them shows that it sent nothing.
    async fn withdraw_questions(&self, request: &Value) -> bool {
        let left_open = self.questions.close_all_of(&request["id"]);
        for id in left_open.ids {
            self.send_to_client(json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": id } })).await;
        }
        left_open.is_unsent
    }

    /// Cancels a request by a notification too, since a proxy may not pass a hang-up on.
    async fn send_cancellation(&self, request: &Value, session: &McpSession) {
        let notification = json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": request["id"] } });
        let _ = self.remote.post(&notification, Some(session)).await;
    }

    /// Makes one attempt to send a request. Returns `None` if it has been answered here, or cancelled.
    async fn send(
        self: &Arc<Self>,
        request: &Value,
        cancel: &CancellationToken,
    ) -> Result<Option<SentRequest>, RemoteError> {
        if request["method"] != "initialize" && (is_modern(request) || !self.legacy.is_initialized()) {
            let reply = cancel.run_until_cancelled(self.remote.post(request, None)).await.transpose()?;
            return Ok(reply.map(|reply| SentRequest { session: None, reply }));
        }
        let OpenSession { session, initialize_result } = self.ensure_session().await?;
        if request["method"] == "initialize" {
            self.send_to_client(json!({ "jsonrpc": "2.0", "id": request["id"], "result": *initialize_result })).await;
            return Ok(None);
        }
        if cancel.is_cancelled() {
            return Ok(None);
        }
        let Some(reply) = cancel.run_until_cancelled(self.remote.post(request, Some(&session))).await else {
            self.send_cancellation(request, &session).await;
            return Ok(None);
        };
        if matches!(reply, Err(RemoteError::NoSession)) {
            self.legacy.forget_session(&session).await;
        }
        Ok(Some(SentRequest { session: Some(session), reply: reply? }))
    }

    /// Keeps a modern subscription open across restarts of the gateway.
    async fn subscribe(&self, request: &Value) {
        let mut is_acknowledged = false;
        loop {
            let mut messages = match self.remote.post(request, None).await {
                Ok(reply) => reply.messages,
                Err(error @ RemoteError::Refused(_)) if !is_acknowledged => {
                    return self.report_failure(request, error).await;
                }
                Err(error) => {
                    back_off(Some(error)).await;
                    continue;
                }
            };
            while let Some(message) = messages.next().await {
                if message.get("error").is_some() && !is_acknowledged {
                    return self.send_to_client(message).await;
                }
                let is_acknowledgement = message["method"] == "notifications/subscriptions/acknowledged";
                if is_acknowledgement && is_acknowledged {
                    // The client takes one acknowledgement. Another means a gap, in which the list may have changed.
                    let params = &message["params"];
                    if params["notifications"]["toolsListChanged"] == true {
                        let params = json!({ "_meta": params["_meta"] });
                        self.send_to_client(json!({ "jsonrpc": "2.0", "method": LIST_CHANGED, "params": params }))
                            .await;
                    }
                } else if message.get("method").is_some() {
                    is_acknowledged |= is_acknowledgement;
                    self.send_to_client(message).await;
                }
            }
            back_off(None).await;
        }
    }

    /// Answers a request that failed. A call fails in its result, since a model must know whether to repeat it.
    async fn report_failure(&self, request: &Value, error: RemoteError) {
        tracing::warn!("{error}");
        if request["method"] != "tools/call" {
            return self
                .send_to_client(wire::error(&request["id"], ErrorCode::INTERNAL_ERROR, &error.to_string()))
                .await;
        }
        let params = &request["params"];
        let (device, action) = called_by(params["name"].as_str().unwrap_or_default(), &params["arguments"]);
        let device = device.and_then(|device| DeviceId::parse(device).ok());
        let report = CallReport { device, ..CallReport::new(action, Err(error.into())) };
        let text = Value::from(report.into_fields()).to_string();
        let mut result = json!({ "content": [{ "type": "text", "text": text }], "isError": true });
        if is_modern(request) {
            result["resultType"] = "complete".into();
        }
        self.send_to_client(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })).await;
    }
}

/// Returns the device and the action that a call of a tool is for, as far as that can be told without the gateway.
fn called_by<'a>(tool: &'a str, args: &'a Value) -> (Option<&'a str>, &'a str) {
    if let Some((device, action)) = names::split_plain(tool) {
        return (Some(device), action);
    }
    match tool.strip_prefix("bmahs_") {
        Some("call") => (args["device"].as_str(), args["action"].as_str().unwrap_or("call")),
        Some(action) => (args["device"].as_str(), action),
        None => (None, tool),
    }
}

fn is_modern(request: &Value) -> bool {
    request["params"]["_meta"][VERSION_KEY].is_string()
}
