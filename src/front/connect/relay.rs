//! One message's way to the gateway and back.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use parking_lot::Mutex;
use rmcp::model::ErrorCode;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::legacy::Legacy;
use crate::{
    front::remote::{McpSession, Remote, RemoteError, Reply, VERSION_KEY},
    session::Report,
};

/// How long a request waits for a gateway that is away. A command must not be carried out long after it was given.
const PATIENCE: Duration = Duration::from_secs(3);
/// A client that fails to start a server does not try again, and at login the gateway may start after it.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
pub(super) const LIST_CHANGED: &str = "notifications/tools/list_changed";
const CANCELLED: &str = "notifications/cancelled";

pub(super) struct Relay {
    pub remote: Remote,
    pub legacy: Legacy,
    /// The requests that have not been answered, but for subscriptions.
    pub requests: TaskTracker,
    pub closing: CancellationToken,
    /// By their ids, as JSON.
    cancels: Mutex<HashMap<String, CancellationToken>>,
    output: mpsc::Sender<Value>,
}

impl Relay {
    pub fn new(remote: Remote, output: mpsc::Sender<Value>) -> Arc<Self> {
        let (legacy, requests, closing, cancels) = Default::default();
        Arc::new(Self { remote, legacy, requests, closing, cancels, output })
    }

    /// Takes a message from the client.
    pub fn accept(self: &Arc<Self>, message: Value) {
        let relay = self.clone();
        match (message["method"].as_str(), message.get("id")) {
            (Some(CANCELLED), None) => {
                self.cancels.lock().get(&message["params"]["requestId"].to_string()).inspect(|cancel| cancel.cancel());
            }
            // `initialized` is sent with each new session, and the gateway heeds no other notification.
            (Some(_), None) => {}
            (Some(method), Some(id)) => {
                let (key, cancel) = (id.to_string(), self.closing.child_token());
                self.cancels.lock().insert(key.clone(), cancel.clone());
                let is_subscription = method == "subscriptions/listen";
                let pending = (!is_subscription).then(|| self.requests.token());
                // Now, so that a request which follows at once finds it.
                if method == "initialize" {
                    self.legacy.remember(&message);
                }
                tokio::spawn(async move {
                    if is_subscription {
                        cancel.run_until_cancelled(relay.subscribe(&message)).await;
                    } else if let Err(why) = relay.request(&message, &cancel).await {
                        relay.fail(&message, why).await;
                    }
                    relay.cancels.lock().remove(&key);
                    drop(pending);
                });
            }
            (None, _) => drop(self.requests.spawn(async move { relay.answer(message).await })),
        }
    }

    pub async fn emit(&self, message: Value) {
        let _ = self.output.send(message).await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.remote.leave().await;
    }

    async fn request(self: &Arc<Self>, request: &Value, cancel: &CancellationToken) -> Result<(), RemoteError> {
        let is_first = request["method"] == "initialize" || request["method"] == "server/discover";
        let deadline = Instant::now() + if is_first { FIRST_PATIENCE } else { PATIENCE };
        let (session, mut reply) = loop {
            match self.send(request, cancel).await {
                Ok(Some(sent)) => break sent,
                Ok(None) => return Ok(()),
                Err(why @ (RemoteError::Unreachable(_) | RemoteError::NoSession)) if Instant::now() < deadline => {
                    pause(Some(why)).await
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
                self.emit(message).await;
                return Ok(());
            }
        }
        // Without a session, closing the connection is what cancels.
        if session.is_some() {
            let notice = json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": request["id"] } });
            let _ = self.remote.post(&notice, session.as_ref()).await;
        }
        Ok(())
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
        // Not cut short by `cancel`, whose notice must not overtake it.
        let reply = self.remote.post(request, Some(&session)).await;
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
                    pause(Some(why)).await;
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
            pause(None).await;
        }
    }

    /// A model gets a call's failure as a result, since it must know whether to repeat it.
    async fn fail(&self, request: &Value, why: RemoteError) {
        tracing::warn!("{why}");
        if request["method"] != "tools/call" {
            return self.emit(error(&request["id"], ErrorCode::INTERNAL_ERROR, &why.to_string())).await;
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

/// Waits between two attempts to reach the gateway. A refused token counts there as a guess against this machine.
pub(super) async fn pause(after: Option<RemoteError>) {
    sleep(Duration::from_millis(if matches!(after, Some(RemoteError::Refused(_))) { 5000 } else { 250 })).await;
}

pub(super) fn error(id: &Value, code: ErrorCode, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

fn is_modern(request: &Value) -> bool {
    request["params"]["_meta"][VERSION_KEY].is_string()
}
