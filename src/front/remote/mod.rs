//! A gateway in another process, from the client's side. It sends each message once, and says how far one got.
//!
//! [`HttpRemote`] reaches a gateway by its URL, and [`SocketRemote`] by the local socket. The relay of MCP and the
//! commands are written once, over [`Remote`].

mod http;
mod multiplex;
mod socket;

use std::time::Duration;

use bmahs_device::async_trait;
use bmahs_gateway::failures;
use bmahs_protocol::{Code, Failure, GatewayReason};
use futures_util::stream::BoxStream;
use serde_json::Value;
use tokio::time::Instant;

pub use self::{
    http::{GatewayUrl, HttpRemote},
    socket::{Dialler, OwnGateway, SocketRemote},
};

/// A modern request gives its revision under this key of `_meta`.
pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
/// A request waits this long for a gateway that is away. A command must not be carried out long after it was given.
pub const RETRY_PERIOD: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const REFUSED_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Carries one owner's MCP messages to a gateway.
#[async_trait]
pub trait Remote: Send + Sync {
    /// Sends a message. Dropping the reply to a request, or this future, cancels that request.
    async fn post(&self, message: &Value, session: Option<&McpSession>) -> Result<RemoteReply, RemoteError>;

    /// Opens the stream on which a session's notifications come.
    async fn listen(&self, session: &McpSession) -> Result<RemoteReply, RemoteError>;

    /// Does whatever the gateway needs in order to learn that we have died, for as long as this runs.
    async fn tether(&self);

    /// Ends our sessions and gives our leases back.
    async fn leave(&self);

    /// Waits before another attempt at a request that was not sent. Returns false if there is to be none.
    async fn wait_to_retry(&self, deadline: Instant) -> bool {
        back_off_before(deadline).await
    }
}

/// Identifies a session of the legacy era, which is one that began with `initialize`.
#[derive(Clone, Debug, PartialEq)]
pub struct McpSession {
    pub id: String,
    pub version: String,
}

pub struct RemoteReply {
    /// This is the id of the session, if the request was `initialize`.
    pub session: Option<String>,
    /// The stream ends early if the connection breaks.
    pub messages: BoxStream<'static, Value>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RemoteError {
    /// No connection was made, so nothing was sent.
    #[error("cannot reach the gateway: {0}")]
    Unreachable(String),
    /// The request was not served, since the gateway has restarted or has dropped the session.
    #[error("the gateway no longer has this session")]
    NoSession,
    /// The request was not served.
    #[error("the gateway refused: {0}")]
    Refused(String),
    /// The request may have been served.
    #[error("the gateway did not answer: {0}")]
    Unanswered(String),
}

impl RemoteError {
    /// Returns the error for a connection that ended before the reply came.
    pub fn broken() -> Self {
        Self::Unanswered("the connection ended".into())
    }
}

impl From<RemoteError> for Failure {
    fn from(error: RemoteError) -> Self {
        let unknown = "It may have been carried out: read the device's state before you repeat it.";
        match error {
            RemoteError::Unreachable(_) | RemoteError::NoSession => failures::unreachable(error),
            RemoteError::Refused(_) => {
                Failure::gateway(GatewayReason::Refused, format!("The action was not sent: {error}"))
            }
            RemoteError::Unanswered(_) => {
                Self::new(Code::OutcomeUnknown, format!("The action was sent, but {error}. {unknown}"))
            }
        }
    }
}

/// Waits between two attempts to reach the gateway. It waits longer after a refusal, since the gateway counts a wrong
/// token as a guess and slows this whole machine down.
pub async fn back_off(after: Option<RemoteError>) {
    let delay = match after {
        Some(RemoteError::Refused(_)) => REFUSED_RETRY_DELAY,
        _ => RETRY_DELAY,
    };
    tokio::time::sleep(delay).await;
}

/// Waits for the next attempt and returns true, unless `deadline` has passed.
async fn back_off_before(deadline: Instant) -> bool {
    let has_time = Instant::now() < deadline;
    if has_time {
        back_off(None).await;
    }
    has_time
}
