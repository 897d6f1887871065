//! The local socket, by which this user's other processes go through a running gateway.
//!
//! The gateway speaks first, with a line that has its [`GatewayStatus`]. The client answers with one [`Request`], or
//! hangs up. After a request to join, the connection carries MCP exactly as standard input and output would.

mod program;
mod server;
#[cfg(unix)]
#[path = "unix.rs"]
mod system;
#[cfg(windows)]
#[path = "windows.rs"]
mod system;

use std::{io, path::Path, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};

pub(super) use self::server::{Clients, SocketServer};
pub use self::{program::Program, server::SocketConfig};
use super::{
    command::CallerOptions,
    stdio::{Reader, Streams, Writer},
};
use crate::config::SettingsSummary;

/// A gateway that takes longer than this to answer is taken to stand still.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// What a gateway says of itself. Other versions of the program read this, so a field may be added but never changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct GatewayStatus {
    pub program: Program,
    pub pid: u32,
    pub mcp_url: String,
    pub settings: SettingsSummary,
    /// A gateway that started now would not have this one's files, as when a profile has a mistake.
    #[serde(default)]
    pub is_out_of_date: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// The gateway answers with a link that signs one browser in to the console.
    SignInLink,
    Join(Joiner),
}

/// Says who joins a gateway as an owner.
#[derive(Clone, Serialize, Deserialize)]
pub struct Joiner {
    /// This is the agent id that the process would have in a gateway of its own.
    pub agent_id: String,
    /// These are the settings of its tools, in which owners may differ.
    pub tools: Vec<(String, String)>,
    /// A command has these, and an MCP client does not.
    pub command: Option<CallerOptions>,
}

/// A gateway that has answered on the socket, and waits for our request.
pub struct RunningGateway {
    pub status: GatewayStatus,
    lines: JsonLines,
}

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("the gateway's socket is not this user's")]
    Foreign,
    #[error("the running gateway does not answer")]
    Silent,
    #[error("the gateway's socket failed: {0}")]
    Io(#[from] io::Error),
}

/// A connection before it carries MCP.
struct JsonLines {
    reader: BufReader<Reader>,
    writer: Writer,
}

/// Returns the status of the gateway that runs with this state folder, or `None` if none does.
pub async fn status(state_dir: &Path) -> Result<Option<GatewayStatus>, SocketError> {
    Ok(RunningGateway::find(state_dir).await?.map(|gateway| gateway.status))
}

impl RunningGateway {
    /// Connects to the gateway that runs with this state folder. Returns `None` if none does.
    pub async fn find(state_dir: &Path) -> Result<Option<Self>, SocketError> {
        let finding = async {
            let Some(streams) = system::connect(state_dir).await? else { return Ok(None) };
            let mut lines = JsonLines::new(streams);
            let status = lines.receive().await?;
            Ok(Some(Self { status, lines }))
        };
        timeout(ANSWER_TIMEOUT, finding).await.unwrap_or(Err(SocketError::Silent))
    }

    /// Returns a new link to the console. Any earlier link stops working.
    pub async fn sign_in_link(mut self) -> Result<String, SocketError> {
        self.lines.send(&Request::SignInLink).await?;
        match timeout(ANSWER_TIMEOUT, self.lines.receive()).await {
            Ok(link) => Ok(link?),
            Err(_) => Err(SocketError::Silent),
        }
    }

    /// Becomes an owner, for as long as the streams that this returns are open.
    pub async fn join(mut self, joiner: Joiner) -> Result<Streams, SocketError> {
        self.lines.send(&Request::Join(joiner)).await?;
        Ok(self.lines.into_streams())
    }
}

impl JsonLines {
    fn new((reader, writer): Streams) -> Self {
        Self { reader: BufReader::new(reader), writer }
    }

    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.writer.write_all(&line).await
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        if self.reader.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    }

    fn into_streams(self) -> Streams {
        (Box::new(self.reader), self.writer)
    }
}
