//! The web console: a person's view of the devices and of what agents do with them.
//!
//! The page is public and holds no data. Everything else needs a key, which the page sends as a header. No cookie is
//! used: a browser would send that from other sites' pages, and to every other server on the same machine.

mod assets;
mod calls;
mod cards;
mod desk;
mod oversight;
mod pending;
mod people;
mod view;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    middleware,
    routing::{get, post},
};
use bmahs_source::SharedApprover;

use self::{desk::Desk, pending::Pending, people::People};
use super::{http::Gate, mcp::MAX_MESSAGE};
use crate::{access::Keys, gateway::Gateway};

/// Where the page is too, for a gateway that serves MCP at `/`.
pub(super) const ROOT: &str = "/console/";

pub(super) struct Console {
    gateway: Arc<Gateway>,
    gate: Arc<Gate>,
    people: People,
    desk: Arc<Desk>,
    pending: Pending,
}

type Shared = axum::extract::State<Arc<Console>>;

impl Console {
    pub fn new(gateway: &Arc<Gateway>, gate: Arc<Gate>) -> Arc<Self> {
        Arc::new(Self {
            gateway: gateway.clone(),
            gate,
            people: People::default(),
            desk: Arc::default(),
            pending: Pending::default(),
        })
    }

    /// The path of a link that signs one browser in. The code is in the fragment, which reaches no log or preview.
    pub fn invite(&self, mcp_path: &str) -> String {
        let page = if mcp_path == "/" { ROOT } else { "/" };
        format!("{page}#code={}", self.people.invite())
    }

    /// Asks whoever has the console open, for one owner.
    pub fn approver(&self) -> SharedApprover {
        Some(self.desk.approver())
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let at = |name: &str| format!("{ROOT}{name}");
        Router::new()
            .route(&at("operations"), post(cards::operations))
            .route(&at("call"), post(calls::call))
            .route(&at("screen"), post(calls::screen))
            .route(&at("events"), post(calls::events))
            .route(&at("release"), post(oversight::release))
            // The routes above wait for devices.
            .route_layer(middleware::from_fn_with_state(self.clone(), pending::defer))
            .route(&at("result"), post(pending::result))
            .route("/", get(assets::page))
            .route(ROOT, get(assets::page))
            .route(&at("assets/{name}"), get(assets::file))
            .route(&at("sign-in"), post(people::sign_in))
            .route(&at("sign-out"), post(people::sign_out))
            .route(&at("view"), post(view::view))
            .route(&at("answer"), post(oversight::answer))
            .route(&at("pause"), post(oversight::pause))
            .layer(DefaultBodyLimit::max(MAX_MESSAGE))
            .layer(middleware::map_response(assets::harden))
            .with_state(self.clone())
    }

    /// Cancels the calls of pages that have gone, and ends the operators whose tokens have been revoked.
    pub fn sweep(&self, keys: Option<&Keys>) {
        self.pending.sweep();
        if let Some(keys) = keys {
            self.people.sweep(keys);
        }
    }

    /// Gives every operator's leases back.
    pub async fn close(&self) {
        self.people.close().await;
    }
}
