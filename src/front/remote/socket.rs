//! The gateway that runs on this machine, by its local socket. One connection is one owner and one MCP session.

use std::{sync::Arc, time::Duration};

use bmahs_device::async_trait;
use bmahs_gateway::text;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    task::JoinHandle,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{McpSession, Remote, RemoteError, RemoteReply, back_off_before, multiplex::Connection};
use crate::front::{mcp::wire::LEAVE, stdio::Streams};

/// The gateway needs less than this to end our calls and give our leases back.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(1800);
/// A request is not sent at all once its deadline is this long past.
const MAX_LATENESS: Duration = Duration::from_secs(1);

pub struct SocketRemote {
    dialler: Box<dyn Dialler>,
    state: Mutex<State>,
    leaving: CancellationToken,
}

/// Finds a gateway again after the connection to it has ended.
#[async_trait]
pub trait Dialler: Send + Sync {
    /// Joins the running gateway, or says why it cannot be used.
    async fn join(&self) -> Result<Streams, String>;

    /// Starts a gateway in this process and joins that, or says why it cannot be started.
    fn start_own(&self) -> Result<OwnGateway, String>;
}

pub struct OwnGateway {
    pub streams: Streams,
    /// This finishes when we have left and the gateway has stopped.
    pub task: JoinHandle<()>,
}

struct State {
    connection: Arc<Connection>,
    own_gateway: Option<JoinHandle<()>>,
}

impl SocketRemote {
    /// Uses the `streams` of a gateway that has been joined, for as long as they last.
    pub fn new(streams: Streams, dialler: Box<dyn Dialler>) -> Self {
        let state = State { connection: Connection::open(streams), own_gateway: None };
        Self { dialler, state: Mutex::new(state), leaving: CancellationToken::new() }
    }

    /// Returns the connection of `session`, or else an open one, which it makes if need be.
    async fn connection(&self, session: Option<&McpSession>) -> Result<Arc<Connection>, RemoteError> {
        let mut state = self.state.lock().await;
        if let Some(session) = session {
            if session.id != state.connection.id || !state.connection.is_open() {
                return Err(RemoteError::NoSession);
            }
        } else if !state.connection.is_open() {
            let Some(joined) = self.leaving.run_until_cancelled(self.dialler.join()).await else {
                return Err(RemoteError::Unreachable("this client is stopping".into()));
            };
            state.connection = Connection::open(joined.map_err(RemoteError::Unreachable)?);
        }
        Ok(state.connection.clone())
    }

    /// Changes to a gateway in this process, unless the other has come back. Returns true if there is a connection.
    async fn fall_back(&self) -> bool {
        let mut state = self.state.lock().await;
        if state.connection.is_open() {
            return true;
        }
        if state.own_gateway.is_some() || self.leaving.is_cancelled() {
            return false;
        }
        let why = match self.dialler.join().await {
            Ok(streams) => {
                state.connection = Connection::open(streams);
                return true;
            }
            Err(why) => text::plain(&why).into_owned(),
        };
        match self.dialler.start_own() {
            Ok(OwnGateway { streams, task }) => {
                tracing::warn!("this process now runs a gateway of its own, because it cannot use the other: {why}");
                *state = State { connection: Connection::open(streams), own_gateway: Some(task) };
                true
            }
            Err(why) => {
                tracing::error!("the gateway has not come back, and this process cannot run its own: {why}");
                false
            }
        }
    }
}

#[async_trait]
impl Remote for SocketRemote {
    async fn post(&self, message: &Value, session: Option<&McpSession>) -> Result<RemoteReply, RemoteError> {
        let connection = self.connection(session).await?;
        let is_request = message.get("method").is_some() && message.get("id").is_some();
        if !is_request {
            connection.send(message);
            return Ok(RemoteReply { session: None, messages: stream::empty().boxed() });
        }
        let session = if message["method"] == "initialize" { Some(connection.id.clone()) } else { None };
        Ok(RemoteReply { session, messages: connection.request(message)? })
    }

    async fn listen(&self, session: &McpSession) -> Result<RemoteReply, RemoteError> {
        Ok(RemoteReply { session: None, messages: self.connection(Some(session)).await?.listen() })
    }

    /// Does nothing, since the system closes the socket when we die.
    async fn tether(&self) {}

    async fn leave(&self) {
        self.leaving.cancel();
        let mut state = self.state.lock().await;
        state.connection.send(&json!({ "jsonrpc": "2.0", "method": LEAVE }));
        // The gateway closes the connection once the leases are back.
        let _ = timeout(LEAVE_TIMEOUT, state.connection.closed.cancelled()).await;
        if let Some(task) = state.own_gateway.take() {
            let _ = task.await;
        }
    }

    /// Only a request that has waited in vain starts a gateway here. An idle client goes on waiting for the other.
    async fn wait_to_retry(&self, deadline: Instant) -> bool {
        if back_off_before(deadline).await {
            return true;
        }
        self.fall_back().await && Instant::now() < deadline + MAX_LATENESS
    }
}
