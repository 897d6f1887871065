//! The web console: a person's view of the devices and of what agents do with them.
//!
//! The page is public and holds no data. Everything else needs a key, which the page sends as a header. No cookie is
//! used: a browser would send that from other sites' pages, and to every other server on the same machine.

mod agents;
mod approvals;
mod assets;
mod calls;
mod cards;
mod deferred;
mod history;
mod holder_checks;
mod list;
mod logins;
mod operator_actions;
mod rules;
mod screens;
mod view;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    middleware,
    routing::{get, post},
};
use bmahs_gateway::Gateway;
use bmahs_source::SharedApprover;

use self::{approvals::PendingApprovals, deferred::DeferredRequests, holder_checks::HolderChecks, logins::Logins};
use super::{http::Authenticator, mcp::MAX_MESSAGE};
use crate::access::Credentials;

/// The routes are under this path. So is the page, for a gateway that serves MCP at `/`.
pub(super) const ROOT: &str = "/console/";

pub(super) struct Console {
    gateway: Arc<Gateway>,
    auth: Arc<Authenticator>,
    logins: Logins,
    approvals: Arc<PendingApprovals>,
    deferred: DeferredRequests,
    holder_checks: HolderChecks,
}

type ConsoleState = axum::extract::State<Arc<Console>>;

impl Console {
    pub fn new(gateway: &Arc<Gateway>, auth: Arc<Authenticator>) -> Arc<Self> {
        Arc::new(Self {
            gateway: gateway.clone(),
            auth,
            logins: Logins::default(),
            approvals: Arc::default(),
            deferred: DeferredRequests::default(),
            holder_checks: HolderChecks::default(),
        })
    }

    /// Returns the path of a new link that signs one browser in. Its code is in the fragment, which reaches no log or
    /// preview.
    pub fn sign_in_path(&self, mcp_path: &str) -> String {
        let page = if mcp_path == "/" { ROOT } else { "/" };
        format!("{page}#code={}", self.logins.new_link_code())
    }

    /// Returns an approver for one owner, which asks whoever has the console open.
    pub fn approver(&self) -> SharedApprover {
        Some(self.approvals.approver())
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let path = |name: &str| format!("{ROOT}{name}");
        Router::new()
            .route(&path("operations"), post(cards::operations))
            .route(&path("call"), post(calls::call))
            .route(&path("screen"), post(screens::frame))
            .route(&path("events"), post(calls::events))
            .route(&path("release"), post(operator_actions::release))
            .route(&path("device"), post(operator_actions::device))
            .route(&path("rules"), post(rules::serve))
            .route(&path("feed"), post(history::feed))
            .route(&path("plots"), post(history::plots))
            .route(&path("export"), post(history::export))
            // The routes above wait for devices or for the disk.
            .route_layer(middleware::from_fn_with_state(self.clone(), deferred::defer))
            .route(&path("result"), post(deferred::poll_result))
            .route("/", get(assets::page))
            .route(ROOT, get(assets::page))
            .route(&path("assets/{name}"), get(assets::file))
            .route(&path("sign-in"), post(logins::sign_in))
            .route(&path("sign-out"), post(logins::sign_out))
            .route(&path("view"), post(view::view))
            .route(&path("answer"), post(operator_actions::answer))
            .route(&path("pause"), post(operator_actions::pause))
            .layer(DefaultBodyLimit::max(MAX_MESSAGE))
            .layer(middleware::map_response(assets::add_security_headers))
            .with_state(self.clone())
    }

    /// Ends the calls and screen views of pages that have gone, and the operators whose tokens have been revoked.
    pub fn sweep(&self, credentials: Option<&Credentials>) {
        self.deferred.sweep();
        self.logins.sweep_screen_views();
        if let Some(credentials) = credentials {
            self.logins.sweep(credentials);
        }
    }

    /// Gives every operator's leases back.
    pub async fn close(&self) {
        self.logins.close().await;
    }
}
