//! Who owns which leases, and which MCP session is whose.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::http::StatusCode;
use bmahs_gateway::{
    Gateway,
    agent::OwnerKind,
    owner::Owner,
    session::{Session, SessionOptions},
};
use bmahs_source::Actor;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rmcp::transport::streamable_http_server::{
    SessionId, SessionManager, StreamableHttpServerConfig, StreamableHttpService, session::local::LocalSessionManager,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{Authenticator, HttpError, endpoint::Cancellations};
use crate::{
    access::{Credential, Credentials, Sha256Hash},
    config::ToolConfig,
    front::{
        console::Console,
        mcp::{MAX_MESSAGE, McpServer},
    },
    tools::Toolbox,
};

const MAX_SESSIONS: usize = 1024;
const MAX_OWNERS: usize = 4096;
/// The calls that an owner's end has cancelled get this long to reply, and the replies as long to reach their streams.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(50);
/// A client whose tether has broken gets this long to open another, since a proxy may have cut it.
const TETHER_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Owners {
    gateway: Arc<Gateway>,
    auth: Arc<Authenticator>,
    console: Arc<Console>,
    tools: ToolConfig,
    idle_timeout: Duration,
    table: Mutex<OwnerTable>,
    session_slots: Arc<Semaphore>,
    ending: TaskTracker,
}

#[derive(Default)]
struct OwnerTable {
    owners: HashMap<(Sha256Hash, OwnerScope), Arc<HttpOwner>>,
    sessions: HashMap<SessionId, SessionEntry>,
    /// This counts the sessions that have been owners of their own.
    last_serial: u64,
}

/// Says which of a credential's callers share leases.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum OwnerScope {
    /// These are all the callers that no other scope covers.
    Rest,
    /// These are the callers that give this name in `Bmahs-Client`.
    Client(String),
    /// This is one MCP session, by its serial number. Only a credential without a name has such owners.
    Session(u64),
}

pub(super) struct HttpOwner {
    pub credential: Arc<Credential>,
    pub scope: OwnerScope,
    /// Each owner has its own service, so that whatever rmcp serves has this owner's rights, and ends with it.
    pub service: StreamableHttpService<McpServer, LocalSessionManager>,
    pub cancellations: Cancellations,
    manager: Arc<LocalSessionManager>,
    session: Arc<Session>,
    requests: TaskTracker,
    activity: Arc<IdleTimer>,
    /// A tether is a connection that a client holds open to show that it lives. This is set when it opens its first.
    tethers: OnceLock<Arc<IdleTimer>>,
}

struct SessionEntry {
    owner: Arc<HttpOwner>,
    activity: Arc<IdleTimer>,
    _permit: SessionPermit,
}

/// Reserves room for one MCP session.
pub(super) struct SessionPermit(#[expect(dead_code, reason = "held until it is dropped")] OwnedSemaphorePermit);

/// Knows when a request last ended. Each open request holds a reference to it, in an [`ActivityGuard`].
struct IdleTimer {
    last_active: Mutex<Instant>,
}

/// Stands for a request or stream that is open. While one is, its owner or session is not idle.
pub(super) struct ActivityGuard(Arc<IdleTimer>);

impl Owners {
    pub fn new(
        gateway: &Arc<Gateway>,
        auth: Arc<Authenticator>,
        console: Arc<Console>,
        tools: ToolConfig,
        idle_timeout: Duration,
    ) -> Self {
        let session_slots = Arc::new(Semaphore::new(MAX_SESSIONS));
        Self {
            gateway: gateway.clone(),
            auth,
            console,
            tools,
            idle_timeout,
            table: Mutex::default(),
            session_slots,
            ending: TaskTracker::new(),
        }
    }

    /// Returns the owner of a request that belongs to no session.
    pub fn for_request(&self, credential: Arc<Credential>, client: Option<&str>) -> Result<Arc<HttpOwner>, HttpError> {
        let scope = match client {
            Some(client) => OwnerScope::Client(client.into()),
            None => OwnerScope::Rest,
        };
        self.find_or_add(credential, scope)
    }

    /// Returns the owner of a session that is about to be opened. If neither its credential nor its client has a name,
    /// the session is an owner of its own.
    pub fn for_new_session(
        &self,
        credential: Arc<Credential>,
        client: Option<&str>,
    ) -> Result<Arc<HttpOwner>, HttpError> {
        if client.is_some() || credential.name.is_some() {
            return self.for_request(credential, client);
        }
        let serial = self.table.lock().next_serial();
        self.find_or_add(credential, OwnerScope::Session(serial))
    }

    pub fn reserve_session(&self) -> Result<SessionPermit, HttpError> {
        match self.session_slots.clone().try_acquire_owned() {
            Ok(permit) => Ok(SessionPermit(permit)),
            Err(_) => {
                Err(limit_reached(format!("The gateway has its limit of {MAX_SESSIONS} sessions. End one first.")))
            }
        }
    }

    /// Records a session that rmcp has opened, unless its owner has ended meanwhile.
    pub fn add_session(&self, id: &str, owner: Arc<HttpOwner>, permit: SessionPermit) {
        let mut table = self.table.lock();
        if table.contains(&owner) {
            table.sessions.insert(id.into(), SessionEntry { owner, activity: IdleTimer::new(), _permit: permit });
        }
    }

    /// Returns a session's owner, and the guard that keeps the session from being idle. The session of another
    /// credential is not found.
    pub fn find_session(&self, id: &str, credential: &Credential) -> Option<(Arc<HttpOwner>, ActivityGuard)> {
        let table = self.table.lock();
        let entry = table.sessions.get(id)?;
        if entry.owner.credential.id != credential.id {
            return None;
        }
        Some((entry.owner.clone(), ActivityGuard(entry.activity.clone())))
    }

    /// Ends a session, and its owner if that is this session alone. Other owners' leases outlive a session on purpose.
    pub fn end_session(&self, id: &str) -> Option<JoinHandle<()>> {
        let (id, SessionEntry { owner, .. }) = self.table.lock().sessions.remove_entry(id)?;
        if owner.scope.is_one_session() {
            return self.end(&owner);
        }
        Some(self.ending.spawn(async move {
            let _ = owner.manager.close_session(&id).await;
        }))
    }

    /// Ends an owner's calls and sessions. The task finishes when its leases have been given back.
    pub fn end(&self, owner: &Arc<HttpOwner>) -> Option<JoinHandle<()>> {
        let mut table = self.table.lock();
        if !table.contains(owner) {
            return None;
        }
        table.owners.remove(&owner.key());
        let sessions = table.sessions.extract_if(|_, entry| Arc::ptr_eq(&entry.owner, owner));
        let session_ids = sessions.map(|(id, _)| id).collect();
        Some(self.ending.spawn(owner.clone().shut_down(session_ids)))
    }

    /// Ends the owners that have been revoked or have died, and forgets what is idle and holds nothing.
    /// `credentials` is `None` while they cannot be read, and nobody then counts as revoked.
    pub fn sweep(&self, credentials: Option<&Credentials>) {
        let now = Instant::now();
        let mut finished_owners = Vec::new();
        let mut idle_sessions = Vec::new();

        let table = self.table.lock();
        for owner in table.owners.values() {
            let is_revoked = credentials.is_some_and(|credentials| !credentials.contains(&owner.credential));
            let is_unused = owner.activity.is_idle_for(self.idle_timeout, now) && !owner.session.holds_any();
            if is_revoked || is_unused || owner.has_died(now) {
                finished_owners.push(owner.clone());
            }
        }
        for (id, entry) in &table.sessions {
            // A session that is an owner of its own ends with that owner, which may hold leases.
            if entry.activity.is_idle_for(self.idle_timeout, now) && !entry.owner.scope.is_one_session() {
                idle_sessions.push(id.clone());
            }
        }
        drop(table);

        for owner in &finished_owners {
            self.end(owner);
        }
        for id in &idle_sessions {
            self.end_session(id);
        }
    }

    /// Ends every owner, and admits no more.
    pub async fn close(&self) {
        self.ending.close();
        let owners: Vec<_> = self.table.lock().owners.values().cloned().collect();
        for owner in &owners {
            self.end(owner);
        }
        self.ending.wait().await;
    }

    fn find_or_add(&self, credential: Arc<Credential>, scope: OwnerScope) -> Result<Arc<HttpOwner>, HttpError> {
        if self.ending.is_closed() {
            return Err(HttpError::stopping());
        }
        let key = (credential.id, scope);
        let mut table = self.table.lock();
        if let Some(owner) = table.owners.get(&key) {
            return Ok(owner.clone());
        }
        if table.owners.len() >= MAX_OWNERS {
            let message = format!("The gateway has its limit of {MAX_OWNERS} clients. Idle ones are dropped in time.");
            return Err(limit_reached(message));
        }
        let owner = Arc::new(HttpOwner::new(self, credential, key.1.clone()));
        table.owners.insert(key, owner.clone());
        Ok(owner)
    }
}

impl OwnerScope {
    pub fn is_one_session(&self) -> bool {
        matches!(self, Self::Session(_))
    }

    pub fn client_name(&self) -> Option<&str> {
        match self {
            Self::Client(name) => Some(name),
            Self::Rest | Self::Session(_) => None,
        }
    }
}

impl OwnerTable {
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Returns false for an owner that has ended, even if another has taken its key since.
    fn contains(&self, owner: &Arc<HttpOwner>) -> bool {
        self.owners.get(&owner.key()).is_some_and(|listed| Arc::ptr_eq(listed, owner))
    }
}

impl HttpOwner {
    pub fn mark_active(&self) -> ActivityGuard {
        ActivityGuard(self.activity.clone())
    }

    /// Counts an open tether. From now on the owner ends soon after the last such guard is dropped.
    pub fn tether(&self) -> ActivityGuard {
        ActivityGuard(self.tethers.get_or_init(IdleTimer::new).clone())
    }

    fn new(owners: &Owners, credential: Arc<Credential>, scope: OwnerScope) -> Self {
        let Owners { gateway, auth, console, tools, .. } = owners;
        let agent = agent_id(&gateway.config.agent_id, credential.name.as_deref(), &scope);
        // The gateway's own id and the serial of a session are left out, since a restart changes them.
        let client = OwnerKind::HttpClient { credential: credential.name.as_deref(), client: scope.client_name() };
        let held = credential.clone();
        let options = SessionOptions {
            actor: Actor { token_name: credential.name.clone(), ..Actor::default() },
            rights: credential.rights.clone(),
            credential: auth.last_check(move |credentials| credentials.contains(&held)),
            credential_id: credential.stored_id(),
            client: Some(client.agent_id("")),
            approver: console.approver(),
            ..SessionOptions::default()
        };
        let owner = Owner::new(gateway, &agent, options);
        let session = owner.session.clone();
        let server = McpServer::new(Toolbox::new(owner, tools.clone()));
        let requests = server.requests.clone();

        let mut manager = LocalSessionManager::default();
        // Our sweep decides when a session is idle, as it knows of leases.
        manager.session_config.keep_alive = None;
        // rmcp scans every reply that it keeps on each event, so keeping them makes a busy session slower and slower.
        manager.session_config.completed_cache_ttl = Duration::ZERO;
        manager.session_config.sse_retry = None;
        let manager = Arc::new(manager);
        // `AllowedHosts` has checked the Host and Origin.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_sse_retry(None)
            .with_json_response(true)
            .with_max_request_body_bytes(MAX_MESSAGE);
        let service = StreamableHttpService::new(move || Ok(server.clone()), manager.clone(), config);
        Self {
            credential,
            scope,
            service,
            manager,
            session,
            requests,
            activity: IdleTimer::new(),
            cancellations: Cancellations::default(),
            tethers: OnceLock::new(),
        }
    }

    /// Returns true if its client has had a tether, and has been without one for too long.
    fn has_died(&self, now: Instant) -> bool {
        self.tethers.get().is_some_and(|tethers| tethers.is_idle_for(TETHER_GRACE, now))
    }

    fn key(&self) -> (Sha256Hash, OwnerScope) {
        (self.credential.id, self.scope.clone())
    }

    async fn shut_down(self: Arc<Self>, sessions: Vec<SessionId>) {
        let is_busy = !self.requests.is_empty();
        self.requests.close();
        self.session.close().await;
        if is_busy {
            let _ = timeout(FLUSH_TIMEOUT, self.requests.wait()).await;
            sleep(FLUSH_TIMEOUT).await;
        }
        self.service.config.cancellation_token.cancel();
        join_all(sessions.iter().map(|id| self.manager.close_session(id))).await;
    }
}

impl IdleTimer {
    fn new() -> Arc<Self> {
        Arc::new(Self { last_active: Mutex::new(Instant::now()) })
    }

    fn is_idle_for(self: &Arc<Self>, limit: Duration, now: Instant) -> bool {
        let has_open_request = Arc::strong_count(self) > 1;
        !has_open_request && now > *self.last_active.lock() + limit
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        *self.0.last_active.lock() = Instant::now();
    }
}

fn agent_id(gateway: &str, credential: Option<&str>, scope: &OwnerScope) -> String {
    let kind = match scope {
        OwnerScope::Session(serial) => OwnerKind::HttpSession(*serial),
        OwnerScope::Client(client) => OwnerKind::HttpClient { credential, client: Some(client) },
        OwnerScope::Rest => OwnerKind::HttpClient { credential, client: None },
    };
    kind.agent_id(gateway)
}

fn limit_reached(message: String) -> HttpError {
    HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "limit", message).with_header("retry-after", "30")
}
