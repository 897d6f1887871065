//! MCP over Streamable HTTP, for many clients at once.
//!
//! A request passes [`site`] (is it meant for us?), [`gate`] (whose token?) and [`owners`] (whose leases?) before
//! rmcp serves it.

mod endpoint;
mod gate;
mod guesses;
mod listener;
mod oauth;
mod owners;
mod site;

use std::{error::Error, path::Path, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    middleware,
    response::{IntoResponse, Response},
    routing::{any, get},
};
use bmahs_protocol::fields;
use tokio::time::{MissedTickBehavior, interval};

pub(super) use self::gate::{Gate, bearer};
use self::{listener::Listener, owners::Owners, site::Site};
use super::console::{self, Console};
use crate::{
    access::{Access, Store},
    config::{Config, FrontConfig, ToolConfig, http::HEALTH_PATH},
    gateway::Gateway,
};

/// Names an owner of leases within a credential.
pub const CLIENT_HEADER: &str = "bmahs-client";
/// Marks the `GET` by whose end the gateway learns that the owner named in [`CLIENT_HEADER`] has died.
pub const TETHER_HEADER: &str = "bmahs-tether";
/// In the answer to [`HEALTH_PATH`], `true` or `false`. By this `pause` learns whether it has reached the gateway.
pub(super) const PAUSED_HEADER: &str = "bmahs-paused";
pub const SESSION_HEADER: &str = "mcp-session-id";
pub const VERSION_HEADER: &str = "mcp-protocol-version";
/// The first revision of MCP without sessions. Revisions are dates, and so compare as text.
pub const MODERN: &str = "2026-07-28";
/// How soon a revoked owner that sends nothing more loses its leases.
const SWEEP: Duration = Duration::from_millis(200);

/// A bound port, and who may use it.
pub struct Front {
    listener: Listener,
    site: Arc<Site>,
    gate: Arc<Gate>,
    routes: Router,
    origin: String,
    config: FrontConfig,
}

/// What to tell the operator, once requests can be served.
pub struct Ready {
    pub mcp: String,
    /// A link that signs one browser in.
    pub console: String,
    pub needs_token: bool,
}

impl Front {
    /// `tokens` is the folder of the named tokens.
    pub async fn bind(config: &FrontConfig, gateway_config: &Config, tokens: &Path) -> Result<Self, Box<dyn Error>> {
        let oauth = config.http_oauth.as_ref().map(|url| oauth::Urls::new(url, &config.http_path));
        let grants = match &oauth {
            Some(urls) => Some((Store::new(&gateway_config.state()?), urls.resource.clone())),
            None => None,
        };
        let access = Access::new(config.http_token.as_ref(), Store::new(tokens), grants);
        let addresses = listener::resolve(config).await?;
        let is_local = addresses.iter().all(|address| address.ip().is_loopback())
            && config.http_allow_hosts.is_empty()
            && oauth.is_none();
        if access.keys()?.anonymous.is_some() && !is_local {
            return Err("a gateway that other machines can reach needs a token: \
                make one with `bmahs-mcp token add NAME`, or pass --token"
                .into());
        }
        let listener = Listener::bind(&addresses, config).await?;
        let gate = Arc::new(Gate::new(access, oauth.as_ref().map(oauth::Urls::challenge)));
        let routes = match oauth {
            Some(urls) => oauth::routes(urls, gate.clone(), Store::new(&gateway_config.state()?)),
            None => Router::new(),
        };
        Ok(Self {
            origin: listener.origin()?,
            listener,
            site: Arc::new(Site::new(config)),
            gate,
            routes,
            config: config.clone(),
        })
    }

    /// Serves until `stop` finishes, and then gives every lease back.
    pub async fn serve(
        self,
        gateway: &Arc<Gateway>,
        tools: ToolConfig,
        ready: impl FnOnce(Ready),
        stop: impl Future<Output = ()>,
    ) {
        let Self { listener, site, gate, mut routes, origin, config } = self;
        let (console, path) = (Console::new(gateway, gate.clone()), config.http_path.as_str());
        let owners = Arc::new(Owners::new(gateway, gate.clone(), console.clone(), tools, config.http_idle));
        let mcp = any(endpoint::serve).with_state((gate.clone(), owners.clone()));
        // Some clients add a slash to the address that they are given. The console's own path keeps its page.
        let slashed = format!("{path}/");
        if path != "/" && slashed != console::ROOT {
            routes = routes.route(&slashed, mcp.clone());
        }
        let routes = routes
            .route(path, mcp)
            .route(HEALTH_PATH, get(health).with_state((gate.clone(), gateway.clone())))
            // Last, because MCP may be served at any path.
            .fallback_service(console.routes())
            .layer(middleware::from_fn_with_state(site, site::check));
        let here = origin.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:");
        let needs_token = !gate.keys().is_ok_and(|keys| keys.anonymous.is_some());
        ready(Ready { mcp: origin + path, console: here + &console.invite(path), needs_token });
        let sweeping = async {
            let mut ticks = interval(SWEEP);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let keys = gate.keys().ok();
                owners.sweep(keys.as_deref());
                console.sweep(keys.as_deref());
            }
        };
        tokio::select! {
            () = stop => {}
            () = listener.serve(routes) => {}
            () = sweeping => {}
        }
        let closing = listener.close();
        tokio::join!(owners.close(), console.close());
        closing.await;
    }
}

/// The cryptography of both ends of TLS.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere with only a C compiler")]
pub(super) fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Why a request is not served, in the form of the Python gateway's refusals.
pub(super) struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    header: Option<(&'static str, String)>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), header: None }
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "The gateway is stopping.")
    }

    fn header(self, name: &'static str, value: impl Into<String>) -> Self {
        Self { header: Some((name, value.into())), ..self }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let body = Json(fields! { "ok": false, "code": self.code, "error": self.message });
        (self.status, self.header.map(|header| [header]), body).into_response()
    }
}

/// It needs no token, so it tells nothing about the devices.
async fn health(State((gate, gateway)): State<(Arc<Gate>, Arc<Gateway>)>) -> impl IntoResponse {
    let paused = [(PAUSED_HEADER, gateway.pause.is_on().to_string())];
    (paused, gate.keys().map(|_| Json(fields! { "ok": true })))
}
