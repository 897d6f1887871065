//! One owner's dealings with devices. Every call, from any front end, takes the path in [`Session::call`].

mod approval;
mod call;
mod last_check;
mod occupancy;
mod pause;
mod report;
mod resolve;
mod screen;
mod send;
mod stream;
mod subject;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::{Context, LastCheck, Progress};
use bmahs_protocol::Token;
use bmahs_source::{ContextExt, SharedApprover};
pub use call::{Args, Intent, Target};
use futures_util::future::join_all;
pub use occupancy::occupy_operation;
use parking_lot::Mutex;
pub use report::Report;
pub use screen::{Picture, Screens};
pub use stream::{LONGEST_CLIP, Place, Streams, Via};
use tokio::time::{Instant, timeout_at};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    directory::DeviceHandle,
    gateway::Gateway,
    lease::Leases,
    policy::{Policy, Rights},
    registry::Entry,
};

/// Clients kill a server two seconds after they close its input.
const FAREWELL: Duration = Duration::from_millis(1100);

pub struct Session {
    pub gateway: Arc<Gateway>,
    /// The `agent` that devices see.
    pub owner: Arc<str>,
    pub policy: Policy,
    terms: SessionOptions,
    leases: Arc<Leases>,
    calls: TaskTracker,
    screens: screen::ScreenTable,
    streams: Arc<stream::StreamTable>,
    /// When its latest control ended. A screenshot must be newer.
    last_control: Mutex<Instant>,
    leaving: CancellationToken,
    this: Weak<Self>,
}

/// Where the command line differs from a model.
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    /// How long after the gateway's start a device that is not known yet may still turn up.
    pub search: Duration,
    /// How long a control waits for a device that someone else holds.
    pub wait: Duration,
    /// Whether its tokens come from a person, not from the device.
    pub is_given_tokens: bool,
    /// A person at the console, whom the pause does not stop.
    pub is_operator: bool,
    pub rights: Rights,
    /// This fails once the token that the owner came with has been revoked.
    pub credential: LastCheck,
    /// For a front end that has one way to ask for all its calls.
    pub approver: SharedApprover,
}

impl Session {
    pub fn new(gateway: &Arc<Gateway>, owner: &str, terms: SessionOptions) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            gateway: gateway.clone(),
            owner: owner.into(),
            policy: Policy::new(gateway.settings(), gateway.registry().own_names.clone(), terms.rights.clone()),
            terms,
            leases: gateway.leases.add_owner(owner.into()),
            calls: TaskTracker::new(),
            screens: screen::ScreenTable::default(),
            streams: Arc::default(),
            last_control: Mutex::new(Instant::now()),
            leaving: CancellationToken::new(),
            this: this.clone(),
        })
    }

    /// Whether this owner may know of the device at all.
    pub fn sees(&self, entry: &Entry) -> bool {
        match &entry.hello {
            Some(hello) => self.policy.sees(entry.id(), hello.operations.iter().map(|operation| &*operation.name)),
            None => self.policy.sees(entry.id(), entry.identity().capabilities.iter().map(String::as_str)),
        }
    }

    /// The context for one call. It is cancelled when the owner leaves.
    pub fn context(&self, progress: Progress) -> Context {
        let context = Context::new(self.owner.clone(), self.gateway.config.call_timeout);
        Context { asked: self.gateway.pause.now(), cancel: self.leaving.child_token(), progress, ..context }
            .with_approver(self.terms.approver.clone())
    }

    pub fn screens(&self) -> Screens<'_> {
        Screens { session: self, table: &self.screens }
    }

    pub fn streams(&self) -> Streams<'_> {
        Streams { session: self, table: &self.streams }
    }

    /// Finishes when the owner leaves.
    pub async fn left(&self) {
        self.leaving.cancelled().await;
    }

    /// The owner leaves: its calls are cancelled, its streams ended and its leases given back, in about a second at most.
    pub async fn close(&self) {
        self.leaving.cancel();
        let (leases, end) = (self.leases.all(), Instant::now() + FAREWELL);
        let releasing = async {
            // Stopping a stream may need its lease.
            self.streams.close().await;
            let patience = end.saturating_duration_since(Instant::now());
            join_all(leases.iter().map(|lease| lease.give_back("its owner left", patience))).await
        };
        let telling =
            self.gateway.directory.owner_left(&self.owner, leases.iter().map(|lease| lease.peer.id.clone()).collect());
        // The cancelled calls still have to be recorded.
        self.calls.close();
        let _ = tokio::join!(releasing, timeout_at(end, telling), timeout_at(end, self.calls.wait()));
        for lease in leases.iter().filter(|lease| lease.is_held() && !lease.peer.link.gone.is_cancelled()) {
            tracing::warn!("{:?} could not be released, and stays held until its lease ends", lease.peer.id);
        }
    }

    /// Uses a token that an earlier run of `ctl` printed.
    pub fn take_back(&self, peer: &DeviceHandle, token: Token) {
        let lease = self.leases.of(peer);
        lease.adopt(token, self.gateway.config.auto_occupy_ttl);
        lease.keep();
    }

    /// If `is_kept` says so, leaves the device held after the owner has gone. Only `ctl` may show the token.
    pub fn hand_over(&self, peer: &DeviceHandle, is_kept: impl FnOnce(&Token) -> bool) -> Option<Token> {
        let lease = self.leases.of(peer);
        lease.token().filter(is_kept).inspect(|_| lease.forget())
    }

    pub fn holds(&self, id: &str) -> bool {
        self.leases.get(id).is_some_and(|lease| lease.is_held() && !lease.peer.link.gone.is_cancelled())
    }

    pub fn holds_any(&self) -> bool {
        self.leases.any_is_held()
    }
}
