//! The session of a client that began with `initialize`. When the gateway loses it, another is opened unnoticed.

use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::relay::{LIST_CHANGED, Relay};
use crate::{
    front::remote::{McpSession, RemoteError, back_off},
    text,
};

#[derive(Default)]
pub(super) struct Legacy {
    initialize: OnceLock<Value>,
    /// With the result of its `initialize`.
    open: Mutex<Option<(McpSession, Arc<Value>)>>,
    following: OnceLock<()>,
}

impl Legacy {
    pub fn remember(&self, initialize: &Value) {
        self.initialize.get_or_init(|| initialize.clone());
    }

    pub fn has_begun(&self) -> bool {
        self.initialize.get().is_some()
    }

    pub async fn forget(&self, lost: &McpSession) {
        self.open.lock().await.take_if(|(session, _)| session == lost);
    }
}

impl Relay {
    /// The session and the gateway's welcome, opened now if there is none.
    pub async fn session(self: &Arc<Self>) -> Result<(McpSession, Arc<Value>), RemoteError> {
        let mut open = self.legacy.open.lock().await;
        if let Some(open) = &*open {
            return Ok(open.clone());
        }
        // However far the handshake got, the request that needs it has not been sent.
        let opened = self.handshake().await.map_err(|why| match why {
            RemoteError::Unanswered(why) => RemoteError::Unreachable(why),
            why => why,
        })?;
        self.legacy.following.get_or_init(|| self.spawn_follower());
        Ok(open.insert(opened).clone())
    }

    /// Passes on what the gateway says. Its questions get ids that name their session: a restarted gateway counts from
    /// the start again, and a late answer must not approve another call.
    pub async fn pass_on(&self, mut message: Value, session: Option<&McpSession>) {
        let id = if message["method"] == "notifications/cancelled" { "/params/requestId" } else { "/id" };
        if let (Some(id), Some(session)) = (message.pointer_mut(id), session) {
            *id = json!([session.id, id]).to_string().into();
        }
        self.emit(message).await;
    }

    /// Gives the client's answer to the session that asked.
    pub async fn answer(&self, mut answer: Value) {
        let asked = answer["id"].as_str().and_then(|id| serde_json::from_str::<(String, Value)>(id).ok());
        let open = self.legacy.open.lock().await.clone();
        if let Some(((_, id), (session, _))) = asked.zip(open).filter(|((asker, _), (session, _))| *asker == session.id)
        {
            answer["id"] = id;
            let _ = self.remote.post(&answer, Some(&session)).await;
        }
    }

    async fn handshake(&self) -> Result<(McpSession, Arc<Value>), RemoteError> {
        let mut reply = self.remote.post(self.legacy.initialize.get().ok_or(RemoteError::NoSession)?, None).await?;
        let mut welcome = reply.messages.next().await.ok_or_else(RemoteError::broken)?;
        let (Some(id), Some(version)) = (reply.session, welcome["result"]["protocolVersion"].as_str()) else {
            let why = welcome["error"]["message"].as_str().unwrap_or("it opened no session");
            return Err(RemoteError::Refused(text::brief(why, 300)));
        };
        let session = McpSession { id, version: version.into() };
        self.remote.post(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }), Some(&session)).await?;
        Ok((session, Arc::new(welcome["result"].take())))
    }

    fn spawn_follower(self: &Arc<Self>) {
        let relay = self.clone();
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move { relay.follow().await }));
    }

    /// Keeps the stream of notifications open. The list may have changed during any gap.
    async fn follow(self: &Arc<Self>) {
        for attempt in 0_u64.. {
            let listening = async {
                let (session, _) = self.session().await?;
                let reply = self.remote.listen(&session).await;
                if matches!(reply, Err(RemoteError::NoSession)) {
                    self.legacy.forget(&session).await;
                }
                let mut messages = reply?.messages;
                if attempt > 0 {
                    self.emit(json!({ "jsonrpc": "2.0", "method": LIST_CHANGED })).await;
                }
                while let Some(message) = messages.next().await {
                    self.pass_on(message, Some(&session)).await;
                }
                Ok(())
            };
            back_off(listening.await.err()).await;
        }
    }
}
