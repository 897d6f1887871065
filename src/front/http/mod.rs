//! MCP over Streamable HTTP, for many clients at once.
//!
//! Before rmcp serves a request, [`allowed_hosts`] checks that it is meant for us, [`auth`] finds whose token it has,
//! and [`owners`] finds whose leases it uses.

mod allowed_hosts;
mod auth;
mod endpoint;
mod guess_limiter;
mod listener;
mod oauth;
mod owners;

use std::{error::Error, path::Path, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    middleware,
    response::{IntoResponse, Response},
    routing::{any, get},
};
use bmahs_gateway::{Gateway, config::Config};
use bmahs_protocol::fields;
use tokio::time::{MissedTickBehavior, interval};

pub(super) use self::auth::{Authenticator, bearer_token};
pub use self::listener::tls_of;
use self::{allowed_hosts::AllowedHosts, listener::Listener, owners::Owners};
use super::{
    certificate::{self, Fingerprint},
    console::{self, Console},
    socket::{SocketConfig, SocketServer},
};
use crate::{
    access::{CredentialStore, GrantSource, Store},
    config::{FrontConfig, ToolConfig, http::HEALTH_PATH},
};

/// This header names an owner of leases within a credential.
pub const CLIENT_HEADER: &str = "bmahs-client";
/// This header marks the `GET` by whose end the gateway learns that the owner named in [`CLIENT_HEADER`] has died.
pub const TETHER_HEADER: &str = "bmahs-tether";
/// The answer to [`HEALTH_PATH`] has `true` or `false` here. By this `pause` learns whether it has reached the gateway.
pub(super) const PAUSED_HEADER: &str = "bmahs-paused";
pub const SESSION_HEADER: &str = "mcp-session-id";
pub const VERSION_HEADER: &str = "mcp-protocol-version";
/// This is the first revision of MCP without sessions. Revisions are dates, and so compare as text.
pub const MODERN: &str = "2026-07-28";
/// A revoked owner that sends nothing more loses its leases within this time.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

/// Holds a bound port, and knows who may use it.
pub struct Front {
    listener: Listener,
    hosts: Arc<AllowedHosts>,
    auth: Arc<Authenticator>,
    routes: Router,
    origin: String,
    /// This is the fingerprint of the gateway's own certificate, if it serves that.
    pin: Option<Fingerprint>,
    config: FrontConfig,
}

/// Holds what the operator is told, once requests can be served.
pub struct Ready {
    pub mcp: String,
    /// This link signs one browser in.
    pub console: String,
    pub needs_token: bool,
}

impl Front {
    /// Binds the port. `tokens` is the folder of the named tokens.
    pub async fn bind(config: &FrontConfig, gateway_config: &Config, tokens: &Path) -> Result<Self, Box<dyn Error>> {
        let oauth = config.http_oauth.as_ref().map(|url| oauth::OAuthUrls::new(url, &config.http_path));
        let grants = match &oauth {
            Some(urls) => {
                Some(GrantSource { file: Store::new(&gateway_config.state()?), audience: urls.resource.clone() })
            }
            None => None,
        };
        let mut store = CredentialStore::new(config.http_token.as_ref(), Store::new(tokens), grants);
        if config.http_require_token {
            store.require_token();
        }
        let addresses = listener::resolve(config).await?;
        let is_local = addresses.iter().all(|address| address.ip().is_loopback())
            && config.http_allow_hosts.is_empty()
            && oauth.is_none();
        if store.current()?.anonymous.is_some() && !is_local {
            return Err("a gateway that other machines can reach needs a token: \
                make one with `bmahs-mcp token add NAME`, or pass --token"
                .into());
        }
        let listener = Listener::bind(&addresses, config).await?;
        let auth = Arc::new(Authenticator::new(store, oauth.as_ref().map(oauth::OAuthUrls::challenge)));
        let routes = match oauth {
            Some(urls) => oauth::routes(urls, auth.clone(), Store::new(&gateway_config.state()?)),
            None => Router::new(),
        };
        let pin = match &config.http_tls_cert {
            Some(file) if *file == certificate::own_file(tokens) => Some(Fingerprint::of_file(file)?),
            _ => None,
        };
        Ok(Self {
            origin: listener.origin()?,
            pin,
            listener,
            hosts: Arc::new(AllowedHosts::new(config)),
            auth,
            routes,
            config: config.clone(),
        })
    }

    /// Serves the port and any local `socket` until `stop` finishes, and then gives every lease back.
    pub async fn serve(
        self,
        gateway: &Arc<Gateway>,
        tools: ToolConfig,
        socket: Option<SocketConfig>,
        ready: impl FnOnce(Ready),
        stop: impl Future<Output = ()>,
    ) {
        let Self { listener, hosts, auth, mut routes, origin, pin, config } = self;
        let console = Console::new(gateway, auth.clone());
        let path = config.http_path.as_str();
        let owners = Arc::new(Owners::new(gateway, auth.clone(), console.clone(), tools, config.http_idle));
        let mcp = any(endpoint::serve).with_state((auth.clone(), owners.clone()));
        // Some clients add a slash to the address that they are given. The console's own path keeps its page.
        let slashed = format!("{path}/");
        if path != "/" && slashed != console::ROOT {
            routes = routes.route(&slashed, mcp.clone());
        }
        let routes = routes
            .route(path, mcp)
            .route(HEALTH_PATH, get(health).with_state((auth.clone(), gateway.clone())))
            // The console comes last, because MCP may be served at any path.
            .fallback_service(console.routes())
            .layer(middleware::from_fn_with_state(hosts, allowed_hosts::check));
        // A browser cannot open the address that stands for all.
        let local_origin = origin.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:");
        let needs_token = !auth.credentials().is_ok_and(|credentials| credentials.anonymous.is_some());
        let mcp_url = match pin {
            Some(pin) => format!("{origin}{path}#{pin}"),
            None => origin + path,
        };
        let new_sign_in_link = {
            let console = console.clone();
            let path = path.to_owned();
            move || local_origin.clone() + &console.sign_in_path(&path)
        };
        let first_link = new_sign_in_link();
        let mut socket = SocketServer::bind(socket, gateway, console.clone(), mcp_url.clone(), new_sign_in_link);
        ready(Ready { mcp: mcp_url, console: first_link, needs_token });
        tokio::select! {
            () = stop => {}
            () = listener.serve(routes) => {}
            () = socket.serve() => {}
            () = keep_sweeping(&auth, &owners, &console) => {}
        }
        let closing = listener.close();
        tokio::join!(owners.close(), console.close(), socket.close());
        closing.await;
    }
}

/// Ends whatever has been revoked or abandoned. It never finishes.
async fn keep_sweeping(auth: &Authenticator, owners: &Owners, console: &Console) {
    let mut ticks = interval(SWEEP_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let credentials = auth.credentials().ok();
        owners.sweep(credentials.as_deref());
        console.sweep(credentials.as_deref());
    }
}

/// Returns the cryptography that both ends of TLS use.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere with only a C compiler")]
pub(super) fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Says why a request is not served, in the form of the Python gateway's refusals.
pub(super) struct HttpError {
    status: StatusCode,
    code: &'static str,
    message: String,
    header: Option<(&'static str, String)>,
}

impl HttpError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), header: None }
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "The gateway is stopping.")
    }

    fn with_header(self, name: &'static str, value: impl Into<String>) -> Self {
        Self { header: Some((name, value.into())), ..self }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let body = Json(fields! { "ok": false, "code": self.code, "error": self.message });
        (self.status, self.header.map(|header| [header]), body).into_response()
    }
}

/// Answers a health check. That needs no token, so it tells nothing about the devices.
async fn health(State((auth, gateway)): State<(Arc<Authenticator>, Arc<Gateway>)>) -> impl IntoResponse {
    let paused = [(PAUSED_HEADER, gateway.pause.is_on().to_string())];
    (paused, auth.credentials().map(|_| Json(fields! { "ok": true })))
}
