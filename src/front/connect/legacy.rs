//! The session of a client that began with `initialize`. When the gateway loses it, another is opened unnoticed.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bmahs_gateway::text;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::relay::{LIST_CHANGED, Relay};
use crate::front::{
    mcp::wire::CANCELLED,
    remote::{McpSession, RemoteError, back_off},
};

#[derive(Default)]
pub(super) struct LegacyState {
    /// This is the client's own request, with which each session is opened.
    initialize: OnceLock<Value>,
    open: Mutex<Option<OpenSession>>,
    is_listening: AtomicBool,
}

#[derive(Clone)]
pub(super) struct OpenSession {
    pub session: McpSession,
    pub initialize_result: Arc<Value>,
}

impl LegacyState {
    pub fn remember_initialize(&self, request: &Value) {
        self.initialize.get_or_init(|| request.clone());
    }

    pub fn is_initialized(&self) -> bool {
        self.initialize.get().is_some()
    }

    /// Forgets a session that the gateway has lost, unless another has been opened since.
    pub async fn forget_session(&self, lost: &McpSession) {
        let mut open = self.open.lock().await;
        if open.as_ref().is_some_and(|open| open.session == *lost) {
            *open = None;
        }
    }
}

impl Relay {
    /// Returns the session, which it opens if there is none.
    pub async fn ensure_session(self: &Arc<Self>) -> Result<OpenSession, RemoteError> {
        let mut open = self.legacy.open.lock().await;
        if let Some(open) = &*open {
            return Ok(open.clone());
        }
        let opened = match self.handshake().await {
            Ok(opened) => opened,
            // However far the handshake got, the request that needs it has not been sent.
            Err(RemoteError::Unanswered(cause)) => return Err(RemoteError::Unreachable(cause)),
            Err(error) => return Err(error),
        };
        self.start_listening();
        *open = Some(opened.clone());
        Ok(opened)
    }

    /// Forwards the gateway's request or notification. Its questions get ids that name their session: a restarted
    /// gateway counts from the start again, and a late answer must not approve another call.
    pub async fn forward_to_client(&self, mut message: Value, session: Option<&McpSession>) {
        let id_pointer = if message["method"] == CANCELLED { "/params/requestId" } else { "/id" };
        if let Some(session) = session
            && let Some(id) = message.pointer_mut(id_pointer)
        {
            *id = json!([session.id, id]).to_string().into();
            self.questions.observe(&message);
        }
        self.send_to_client(message).await;
    }

    /// Forwards the client's answer to the session that asked. It is dropped if that session has ended.
    pub async fn forward_answer(&self, mut answer: Value) {
        let Some(tagged_id) = answer["id"].as_str() else { return };
        let Ok((session_id, id)) = serde_json::from_str::<(String, Value)>(tagged_id) else { return };
        let Some(open) = self.legacy.open.lock().await.clone() else { return };
        if open.session.id == session_id {
            answer["id"] = id;
            let _ = self.remote.post(&answer, Some(&open.session)).await;
        }
    }

    async fn handshake(&self) -> Result<OpenSession, RemoteError> {
        let initialize = self.legacy.initialize.get().ok_or(RemoteError::NoSession)?;
        let mut reply = self.remote.post(initialize, None).await?;
        let mut response = reply.messages.next().await.ok_or_else(RemoteError::broken)?;
        let (Some(id), Some(version)) = (reply.session, response["result"]["protocolVersion"].as_str()) else {
            let reason = response["error"]["message"].as_str().unwrap_or("it opened no session");
            return Err(RemoteError::Refused(text::brief(reason, 300)));
        };
        let session = McpSession { id, version: version.into() };
        self.remote.post(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }), Some(&session)).await?;
        Ok(OpenSession { session, initialize_result: Arc::new(response["result"].take()) })
    }

    /// Starts the task that listens for notifications, unless it is running.
    fn start_listening(self: &Arc<Self>) {
        let was_listening = self.legacy.is_listening.swap(true, Relaxed);
        if !was_listening {
            let relay = self.clone();
            tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move { relay.keep_listening().await }));
        }
    }

    /// Keeps the stream of notifications open. It never finishes.
    async fn keep_listening(self: &Arc<Self>) {
        let mut is_retry = false;
        loop {
            let outcome = self.listen(is_retry).await;
            back_off(outcome.err()).await;
            is_retry = true;
        }
    }

    /// Forwards the session's notifications until their stream ends.
    async fn listen(self: &Arc<Self>, is_retry: bool) -> Result<(), RemoteError> {
        let session = self.ensure_session().await?.session;
        let reply = self.remote.listen(&session).await;
        if matches!(reply, Err(RemoteError::NoSession)) {
            self.legacy.forget_session(&session).await;
        }
        let mut messages = reply?.messages;
        // The list may have changed while there was no stream.
        if is_retry {
            self.send_to_client(json!({ "jsonrpc": "2.0", "method": LIST_CHANGED })).await;
        }
        while let Some(message) = messages.next().await {
            self.forward_to_client(message, Some(&session)).await;
        }
        Ok(())
    }
}
