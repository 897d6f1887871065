//! The gateway's end of the local socket.

use std::{
    collections::HashSet,
    fs::{File, OpenOptions, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bmahs_gateway::{Gateway, owner::Owner, session::SessionOptions, state};
use bmahs_source::SharedApprover;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    GatewayStatus, Joiner, JsonLines, Program, Request, SocketError,
    system::{Listener, Unverified},
};
use crate::{
    config::{SettingsSummary, ToolConfig},
    front::{
        command::CommandSession,
        console::Console,
        mcp::McpServer,
        stdio::{self, AfterInput, Streams},
    },
    tools::Toolbox,
};

/// The gateway that has the lock on this file owns the socket. The system frees the lock when that process dies.
const LOCK_FILE: &str = "gateway.lock";
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(250);
/// Accepting fails while the process has no descriptor to spare.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// This is less than a client waits for the status.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(1500);

/// Says where a gateway's socket is, and which clients may go through it.
pub struct SocketConfig {
    pub state_dir: PathBuf,
    pub settings: SettingsSummary,
}

pub(in crate::front) struct SocketServer {
    binding: Binding,
    responder: Arc<Responder>,
    connections: TaskTracker,
}

enum Binding {
    /// The listener is dropped first, so that it removes its file before another gateway can make one.
    Bound {
        listener: Listener,
        _lock: File,
    },
    /// Another gateway has the socket in this state folder.
    Taken(PathBuf),
    None,
}

/// Answers the request of each connection.
struct Responder {
    status: GatewayStatus,
    clients: Clients,
    console: Arc<Console>,
    new_sign_in_link: Box<dyn Fn() -> String + Send + Sync>,
    stopping: CancellationToken,
}

/// The owners that have joined a gateway.
pub(in crate::front) struct Clients {
    gateway: Arc<Gateway>,
    started: Instant,
    /// No further client gets one of these agent ids.
    reserved_ids: Mutex<HashSet<String>>,
}

impl SocketServer {
    /// Makes the socket, if there is a `config` for one. A failure is only logged, since the gateway can still serve HTTP.
    pub fn bind(
        config: Option<SocketConfig>,
        gateway: &Arc<Gateway>,
        console: Arc<Console>,
        mcp_url: String,
        new_sign_in_link: impl Fn() -> String + Send + Sync + 'static,
    ) -> Self {
        let (binding, settings) = match config {
            Some(SocketConfig { state_dir, settings }) => (Binding::new(&state_dir), settings),
            None => (Binding::None, SettingsSummary::default()),
        };
        if matches!(binding, Binding::Taken(_)) {
            tracing::warn!("this user's commands go through another gateway with this state folder, until that stops");
        }
        let responder = Arc::new(Responder {
            status: GatewayStatus {
                program: Program::current(),
                pid: std::process::id(),
                mcp_url,
                settings,
                is_out_of_date: false,
            },
            clients: Clients::new(gateway),
            console,
            new_sign_in_link: Box::new(new_sign_in_link),
            stopping: CancellationToken::new(),
        });
        Self { binding, responder, connections: TaskTracker::new() }
    }

    /// Accepts clients. It never finishes.
    pub async fn serve(&mut self) {
        loop {
            match &mut self.binding {
                Binding::Bound { listener, .. } => match listener.accept().await {
                    Ok(connection) => {
                        self.connections.spawn(self.responder.clone().serve(connection));
                    }
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                },
                Binding::Taken(state_dir) => {
                    sleep(LOCK_RETRY_DELAY).await;
                    self.binding = Binding::new(state_dir);
                }
                Binding::None => std::future::pending().await,
            }
        }
    }

    /// Removes the socket, and ends every client's calls and leases.
    pub async fn close(self) {
        drop(self.binding);
        self.responder.stopping.cancel();
        self.connections.close();
        self.connections.wait().await;
    }
}

impl Binding {
    fn new(state_dir: &Path) -> Self {
        Self::try_new(state_dir).unwrap_or_else(|error| {
            let folder = state_dir.display();
            tracing::warn!("no socket can be made in {folder}, so each command runs a gateway of its own: {error}");
            Self::None
        })
    }

    fn try_new(state_dir: &Path) -> io::Result<Self> {
        state::create_dir(state_dir)?;
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let lock = options.write(true).create(true).truncate(false).open(state_dir.join(LOCK_FILE))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self::Bound { listener: Listener::bind(state_dir)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => Ok(Self::Taken(state_dir.to_owned())),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Responder {
    async fn serve(self: Arc<Self>, connection: Unverified) {
        match self.stopping.run_until_cancelled(self.answer(connection)).await {
            Some(Ok(Some((joiner, streams)))) => {
                self.clients.serve(joiner, self.console.approver(), streams, self.stopping.cancelled()).await;
            }
            Some(Err(SocketError::Foreign)) => tracing::warn!("another user was refused at the local socket"),
            // A client hangs up if it wanted only the status, or if its settings differ.
            _ => {}
        }
    }

    /// Sends the status and reads the request. Returns the client if it asks to join.
    async fn answer(&self, connection: Unverified) -> Result<Option<(Joiner, Streams)>, SocketError> {
        let mut lines = JsonLines::new(connection.verify().await?);
        let mut status = self.status.clone();
        // A command that follows an edit must see that edit, as it would alone.
        let is_up_to_date = timeout(CATCH_UP_TIMEOUT, self.clients.gateway.catch_up()).await.unwrap_or(false);
        status.is_out_of_date = !is_up_to_date;
        status.settings.follow_reload(&self.clients.gateway.settings().borrow());
        lines.send(&status).await?;
        match lines.receive().await? {
            Request::Join(joiner) => Ok(Some((joiner, lines.into_streams()))),
            Request::SignInLink => {
                lines.send(&(self.new_sign_in_link)()).await?;
                Ok(None)
            }
        }
    }
}

impl Clients {
    pub fn new(gateway: &Arc<Gateway>) -> Self {
        Self { gateway: gateway.clone(), started: Instant::now(), reserved_ids: Mutex::default() }
    }

    /// Serves one client as an owner, until it has gone or `stop` finishes. Questions that it cannot put to its own
    /// user go to `approver`.
    pub async fn serve(
        &self,
        joiner: Joiner,
        approver: SharedApprover,
        streams: Streams,
        stop: impl Future<Output = ()>,
    ) {
        let shares_id = joiner.command.as_ref().is_some_and(|options| !options.needs_own_id);
        let agent_id = if shares_id { joiner.agent_id.clone() } else { self.reserve_id(&joiner.agent_id) };
        let tools = ToolConfig::from_texts(&joiner.tools);
        let server = match joiner.command {
            Some(options) => {
                let uptime = self.started.elapsed();
                McpServer::for_command(CommandSession::new(&self.gateway, &agent_id, options, tools, approver, uptime))
            }
            None => {
                let options = SessionOptions { approver, client: Some(joiner.agent_id), ..SessionOptions::default() };
                McpServer::new(Toolbox::new(Owner::new(&self.gateway, &agent_id, options), tools))
            }
        };
        if let Err(error) = stdio::serve_owner(server, streams, AfterInput::Cancel, stop).await {
            tracing::debug!("a local client was dropped: {error}");
        }
        if !shares_id {
            self.reserved_ids.lock().remove(&agent_id);
        }
    }

    /// Returns `wanted`, with a number after it if another client has that. A device in this process knows an owner
    /// only by its id, so one client's leaving would otherwise end the other's subscriptions.
    fn reserve_id(&self, wanted: &str) -> String {
        let mut reserved = self.reserved_ids.lock();
        let mut id = wanted.to_owned();
        let mut number = 1;
        while !reserved.insert(id.clone()) {
            number += 1;
            id = format!("{wanted}-{number}");
        }
        id
    }
}
