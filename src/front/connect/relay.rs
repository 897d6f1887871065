//! One message's way to the gateway and back.

use std::{
    collections::HashMap,
    sync::{Arc, Once},
    time::Duration,
};

use futures_util::StreamExt;
use parking_lot::Mutex;
use rmcp::model::ErrorCode;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::legacy::Legacy;
use crate::{
    front::{
        mcp::wire::{self, CANCELLED, LISTEN},
        remote::{McpSession, Remote, RemoteError, Reply, VERSION_KEY, back_off},
        stall,
        stdio::{Output, Ticket},
    },
    session::Report,
};

/// How long a request waits for a gateway that is away. A command must not be carried out long after it was given.
const PATIENCE: Duration = Duration::from_secs(3);
/// A client that fails to start a server does not try again, and at login the gateway may start after it.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
pub(super) const LIST_CHANGED: &str = "notifications/tools/list_changed";

pub(super) struct Relay {
    pub remote: Remote,
    pub legacy: Legacy,
    pub closing: CancellationToken,
    /// Of the unanswered requests, by their ids as JSON.
    cancels: Mutex<HashMap<String, Arc<CancellationToken>>>,
    tethering: Once,
    output: Output,
}

impl Relay {
    pub fn new(remote: Remote, output: Output) -> Arc<Self> {
        Arc::new(Self {
            remote,
            legacy: Legacy::default(),
            closing: CancellationToken::new(),
            cancels: Mutex::default(),
            tethering: Once::new(),
            output,
        })
    }

    pub fn accept_request(self: &Arc<Self>, request: Value, ticket: Ticket) {
        let key = request["id"].to_string();
        if self.cancels.lock().contains_key(&key) {
            let sending = self.output.send(&wire::id_in_use(&request["id"]));
            tokio::spawn(async move {
                let _ = sending.await;
                drop(ticket);
            });
            return;
        }
        let cancel = Arc::new(self.closing.child_token());
        self.cancels.lock().insert(key.clone(), cancel.clone());
        // Now, so that a request which follows at once finds it.
        if request["method"] == "initialize" {
            self.legacy.remember(&request);
        }
        // Only a call can take a lease.
        if request["method"] == "tools/call" {
            self.tethering.call_once(|| {
                tokio::spawn(self.closing.clone().run_until_cancelled_owned(self.remote.clone().tether()));
            });
        }
        let relay = self.clone();
        tokio::spawn(async move {
            if request["method"] == LISTEN {
                cancel.run_until_cancelled(relay.subscribe(&request)).await;
            } else if let Err(why) = stall::guard(relay.request(&request, &cancel)).await {
                relay.fail(&request, why).await;
            }
            // Once it has been answered, its id may be another request's.
            let mut cancels = relay.cancels.lock();
            if cancels.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &cancel)) {
                cancels.remove(&key);
            }
            drop(ticket);
        });
    }

    /// Takes a notification, or the client's answer to a question.
    pub fn accept_other(self: &Arc<Self>, message: Value) {
        if let Some(id) = wire::cancelled_id(&message) {
            if let Some(cancel) = self.cancels.lock().get(&id.to_string()) {
                cancel.cancel();
            }
        } else if message.get("method").is_none() {
            let relay = self.clone();
            tokio::spawn(async move { relay.answer(message).await });
        }
        // `initialized` is sent with each new session, and the gateway heeds no other notification.
    }

    pub async fn emit(&self, message: Value) {
        if message.get("method").is_none() {
            self.cancels.lock().remove(&message["id"].to_string());
        }
        let sending = self.output.send(&message);
        drop(message);
        let _ = sending.await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.remote.leave().await;
    }

    /// A cancellation closes the request's connection. That travels right behind the request, as a notice would not.
    async fn request(self: &Arc<Self>, request: &Value, cancel: &CancellationToken) -> Result<(), RemoteError> {
        let is_first = request["method"] == "initialize" || request["method"] == "server/discover";
        let deadline = Instant::now() + if is_first { FIRST_PATIENCE } else { PATIENCE };
        let (session, mut reply) = loop {
            match self.send(request, cancel).await {
                Ok(Some(sent)) => break sent,
                Ok(None) => return Ok(()),
                Err(why @ (RemoteError::Unreachable(_) | RemoteError::NoSession)) if Instant::now() < deadline => {
                    back_off(Some(why)).await
                }
                Err(why) => return Err(why),
            }
        };
        while let Some(message) = cancel.run_until_cancelled(reply.messages.next()).await {
            let mut message = message.ok_or_else(RemoteError::broken)?;
            if message.get("method").is_some() {
                self.pass_on(message, session.as_ref()).await;
                continue;
            }
            // An error about the envelope has no id.
            if message["id"].is_null() {
                message["id"] = request["id"].clone();
            }
            if message["id"] == request["id"] {
                // Its buffers need not wait for a client that is slow to read.
                drop(reply);
                self.emit(message).await;
                return Ok(());
            }
        }
        drop(reply);
        if let Some(session) = &session {
            self.send_cancellation(request, session).await;
        }
        Ok(())
    }

    /// A proxy may not pass a hang-up on.
    async fn send_cancellation(&self, request: &Value, session: &McpSession) {
        let notice = json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": request["id"] } });
        let _ = self.remote.post(&notice, Some(session)).await;
    }

    /// `None` if the request needs nothing more.
    async fn send(
        self: &Arc<Self>,
        request: &Value,
        cancel: &CancellationToken,
    ) -> Result<Option<(Option<McpSession>, Reply)>, RemoteError> {
        if request["method"] != "initialize" && (is_modern(request) || !self.legacy.has_begun()) {
            let reply = cancel.run_until_cancelled(self.remote.post(request, None)).await.transpose()?;
            return Ok(reply.map(|reply| (None, reply)));
        }
        let (session, welcome) = self.session().await?;
        if request["method"] == "initialize" {
            self.emit(json!({ "jsonrpc": "2.0", "id": request["id"], "result": *welcome })).await;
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
            self.legacy.forget(&session).await;
        }
        Ok(Some((Some(session), reply?)))
    }

    /// Keeps a modern subscription open across restarts, after which the list may be another.
    async fn subscribe(&self, request: &Value) {
        let mut is_acknowledged = false;
        loop {
            let mut messages = match self.remote.post(request, None).await {
                Ok(reply) => reply.messages,
                Err(why @ RemoteError::Refused(_)) if !is_acknowledged => return self.fail(request, why).await,
                Err(why) => {
                    back_off(Some(why)).await;
                    continue;
                }
            };
            while let Some(message) = messages.next().await {
                let (params, is_acknowledgement) =
                    (&message["params"], message["method"] == "notifications/subscriptions/acknowledged");
                if message.get("error").is_some() && !is_acknowledged {
                    return self.emit(message).await;
                } else if is_acknowledgement && std::mem::replace(&mut is_acknowledged, true) {
                    if params["notifications"]["toolsListChanged"] == true {
                        let params = json!({ "_meta": params["_meta"] });
                        self.emit(json!({ "jsonrpc": "2.0", "method": LIST_CHANGED, "params": params })).await;
                    }
                } else if message.get("method").is_some() {
                    self.emit(message).await;
                }
            }
            back_off(None).await;
        }
    }

    /// A model gets a call's failure as a result, since it must know whether to repeat it.
    async fn fail(&self, request: &Value, why: RemoteError) {
        tracing::warn!("{why}");
        if request["method"] != "tools/call" {
            return self.emit(wire::error(&request["id"], ErrorCode::INTERNAL_ERROR, &why.to_string())).await;
        }
        let report = Report::new(request["params"]["name"].as_str().unwrap_or_default(), Err(why.into()));
        let text = Value::from(report.into_fields()).to_string();
        let mut result = json!({ "content": [{ "type": "text", "text": text }], "isError": true });
        if is_modern(request) {
            result["resultType"] = "complete".into();
        }
        self.emit(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })).await;
    }
}

fn is_modern(request: &Value) -> bool {
    request["params"]["_meta"][VERSION_KEY].is_string()
}
