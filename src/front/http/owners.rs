//! Who owns which leases, and which MCP session is whose.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::http::StatusCode;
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

use super::{Gate, Refusal, endpoint::Cancellations};
use crate::{
    access::{Credential, Hash, Keys},
    agent::OwnerKind,
    config::ToolConfig,
    front::{
        console::Console,
        mcp::{MAX_MESSAGE, Server},
    },
    gateway::Gateway,
    session::{Session, SessionOptions},
    tools::Toolbox,
};

const MAX_SESSIONS: usize = 1024;
const MAX_OWNERS: usize = 4096;
/// For the replies to calls that an owner's end has cancelled, and again for them to reach their streams.
const FLUSH: Duration = Duration::from_millis(50);
/// How long a client whose tether has broken gets to open another, since a proxy may have cut it.
const TETHER_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Owners {
    gateway: Arc<Gateway>,
    gate: Arc<Gate>,
    console: Arc<Console>,
    tools: ToolConfig,
    idle_timeout: Duration,
    table: Mutex<Table>,
    seats: Arc<Semaphore>,
    ending: TaskTracker,
}

#[derive(Default)]
struct Table {
    owners: HashMap<(Hash, Scope), Arc<Owner>>,
    sessions: HashMap<SessionId, Seated>,
    /// How many sessions have been owners.
    serial: u64,
}

/// Which of a credential's callers share leases.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    /// All that no other scope covers.
    Rest,
    Client(String),
    Session(u64),
}

pub(super) struct Owner {
    pub credential: Arc<Credential>,
    pub scope: Scope,
    /// Its own, so that whatever rmcp serves has this owner's rights, and ends with it.
    pub service: StreamableHttpService<Server, LocalSessionManager>,
    pub cancellations: Cancellations,
    manager: Arc<LocalSessionManager>,
    session: Arc<Session>,
    requests: TaskTracker,
    activity: Arc<Activity>,
    /// The connections that its client holds open to show that it lives, if it has ever opened one.
    tethers: OnceLock<Arc<Activity>>,
}

struct Seated {
    owner: Arc<Owner>,
    activity: Arc<Activity>,
    _seat: Seat,
}

/// Room for one MCP session.
pub(super) struct Seat(#[expect(dead_code, reason = "held until it is dropped")] OwnedSemaphorePermit);

/// When a request last ended. Each [`Visit`] holds a reference.
struct Activity(Mutex<Instant>);

/// A request or stream that is open. While one is, its owner or session is not idle.
pub(super) struct Visit(Arc<Activity>);

impl Owners {
    pub fn new(
        gateway: &Arc<Gateway>,
        gate: Arc<Gate>,
        console: Arc<Console>,
        tools: ToolConfig,
        idle_timeout: Duration,
    ) -> Self {
        let seats = Arc::new(Semaphore::new(MAX_SESSIONS));
        Self {
            gateway: gateway.clone(),
            gate,
            console,
            tools,
            idle_timeout,
            table: Mutex::default(),
            seats,
            ending: TaskTracker::new(),
        }
    }

    /// The owner of a request that belongs to no session, or is about to open one.
    pub fn owner(&self, credential: Arc<Credential>, client: Option<&str>, opens: bool) -> Result<Arc<Owner>, Refusal> {
        if self.ending.is_closed() {
            return Err(Refusal::stopping());
        }
        let mut table = self.table.lock();
        let scope = match client {
            Some(client) => Scope::Client(client.into()),
            None if opens && credential.name.is_none() => {
                table.serial += 1;
                Scope::Session(table.serial)
            }
            None => Scope::Rest,
        };
        let key = (credential.id, scope);
        if let Some(owner) = table.owners.get(&key) {
            return Ok(owner.clone());
        }
        if table.owners.len() >= MAX_OWNERS {
            return Err(full(format!(
                "The gateway has its limit of {MAX_OWNERS} clients. Idle ones are dropped in time."
            )));
        }
        let owner = Arc::new(Owner::new(self, credential, key.1.clone()));
        table.owners.insert(key, owner.clone());
        Ok(owner)
    }

    pub fn seat(&self) -> Result<Seat, Refusal> {
        let permit = self.seats.clone().try_acquire_owned();
        permit
            .map(Seat)
            .map_err(|_| full(format!("The gateway has its limit of {MAX_SESSIONS} sessions. End one first.")))
    }

    pub fn opened(&self, id: &str, owner: Arc<Owner>, seat: Seat) {
        let mut table = self.table.lock();
        if table.has(&owner) {
            table.sessions.insert(id.into(), Seated { owner, activity: Activity::new(), _seat: seat });
        }
    }

    /// Another credential's session does not exist.
    pub fn session(&self, id: &str, credential: &Credential) -> Option<(Arc<Owner>, Visit)> {
        let table = self.table.lock();
        let seated = table.sessions.get(id).filter(|seated| seated.owner.credential.id == credential.id)?;
        Some((seated.owner.clone(), Visit(seated.activity.clone())))
    }

    /// Ends a session, and its owner if it is its own. The others' leases outlive a session on purpose.
    pub fn end_session(&self, id: &str) -> Option<JoinHandle<()>> {
        let (id, Seated { owner, .. }) = self.table.lock().sessions.remove_entry(id)?;
        match owner.scope {
            Scope::Session(_) => self.end(&owner),
            _ => Some(self.ending.spawn(async move { _ = owner.manager.close_session(&id).await })),
        }
    }

    /// Ends an owner's calls and sessions. The task finishes when its leases have been given back.
    pub fn end(&self, owner: &Arc<Owner>) -> Option<JoinHandle<()>> {
        let mut table = self.table.lock();
        if !table.has(owner) {
            return None;
        }
        table.owners.remove(&owner.key());
        let sessions = table.sessions.extract_if(|_, seated| Arc::ptr_eq(&seated.owner, owner)).map(|(id, _)| id);
        Some(self.ending.spawn(owner.clone().leave(sessions.collect())))
    }

    /// Ends the owners that have been revoked or have died, and forgets what is idle and holds nothing.
    pub fn sweep(&self, keys: Option<&Keys>) {
        let now = Instant::now();
        let is_idle = |activity: &Arc<Activity>| activity.is_idle_for(self.idle_timeout, now);
        let is_over = |owner: &&Arc<Owner>| {
            let is_revoked = keys.is_some_and(|keys| keys.standing(&owner.credential.id) != Some(&owner.credential));
            let has_died = owner.tethers.get().is_some_and(|tethers| tethers.is_idle_for(TETHER_GRACE, now));
            is_revoked || has_died || (is_idle(&owner.activity) && !owner.session.holds_any())
        };
        let table = self.table.lock();
        let owners: Vec<_> = table.owners.values().filter(is_over).cloned().collect();
        let sessions: Vec<_> = table
            .sessions
            .iter()
            .filter(|(_, seated)| is_idle(&seated.activity) && !matches!(seated.owner.scope, Scope::Session(_)))
            .map(|(id, _)| id.clone())
            .collect();
        drop(table);
        for owner in &owners {
            self.end(owner);
        }
        for id in &sessions {
            self.end_session(id);
        }
    }

    /// Ends every owner, and admits no more.
    pub async fn close(&self) {
        self.ending.close();
        let owners: Vec<_> = self.table.lock().owners.values().cloned().collect();
        owners.iter().for_each(|owner| drop(self.end(owner)));
        self.ending.wait().await;
    }
}

impl Table {
    fn has(&self, owner: &Arc<Owner>) -> bool {
        self.owners.get(&owner.key()).is_some_and(|listed| Arc::ptr_eq(listed, owner))
    }
}

impl Owner {
    pub fn visit(&self) -> Visit {
        Visit(self.activity.clone())
    }

    /// From now on the owner ends soon after the last of these visits does.
    pub fn tether(&self) -> Visit {
        Visit(self.tethers.get_or_init(Activity::new).clone())
    }

    fn new(Owners { gateway, gate, console, tools, .. }: &Owners, credential: Arc<Credential>, scope: Scope) -> Self {
        let agent = agent_id(&gateway.config.agent_id, credential.name.as_deref(), &scope);
        let held = credential.clone();
        let terms = SessionOptions {
            rights: credential.rights.clone(),
            credential: gate.last_check(move |keys| keys.standing(&held.id) == Some(&held)),
            approver: console.approver(),
            ..SessionOptions::default()
        };
        let session = Session::new(gateway, &agent, terms);
        let server = Server::new(Toolbox::new(session.clone(), tools.clone()));
        let requests = server.requests.clone();

        let mut manager = LocalSessionManager::default();
        // Our sweep decides when a session is idle, as it knows of leases.
        manager.session_config.keep_alive = None;
        // rmcp scans every reply that it keeps on each event, so keeping them makes a busy session slower and slower.
        manager.session_config.completed_cache_ttl = Duration::ZERO;
        manager.session_config.sse_retry = None;
        let manager = Arc::new(manager);
        // `Site` has checked the Host and Origin.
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
            activity: Activity::new(),
            cancellations: Cancellations::default(),
            tethers: OnceLock::new(),
        }
    }

    fn key(&self) -> (Hash, Scope) {
        (self.credential.id, self.scope.clone())
    }

    async fn leave(self: Arc<Self>, sessions: Vec<SessionId>) {
        let is_busy = !self.requests.is_empty();
        self.requests.close();
        self.session.close().await;
        if is_busy {
            let _ = timeout(FLUSH, self.requests.wait()).await;
            sleep(FLUSH).await;
        }
        self.service.config.cancellation_token.cancel();
        join_all(sessions.iter().map(|id| self.manager.close_session(id))).await;
    }
}

impl Activity {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Instant::now())))
    }

    fn is_idle_for(self: &Arc<Self>, limit: Duration, now: Instant) -> bool {
        Arc::strong_count(self) == 1 && now > *self.0.lock() + limit
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        *self.0.0.lock() = Instant::now();
    }
}

fn agent_id(gateway: &str, credential: Option<&str>, scope: &Scope) -> String {
    let kind = match scope {
        Scope::Session(serial) => OwnerKind::HttpSession(*serial),
        Scope::Client(client) => OwnerKind::HttpClient { credential, client: Some(client) },
        Scope::Rest => OwnerKind::HttpClient { credential, client: None },
    };
    kind.agent_id(gateway)
}

fn full(message: String) -> Refusal {
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "limit", message).header("retry-after", "30")
}
