//! A shared gateway, from the client's side. It sends each message once, and says how far one got.

use std::{error::Error, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_protocol::{Code, Failure, GatewayReason};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use reqwest::{
    Certificate, Client, RequestBuilder, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use rustls::CertificateError;
use serde_json::{Value, json};
use sse_stream::SseStream;
use url::Url;

use super::http::{CLIENT_HEADER, SESSION_HEADER, TETHER_HEADER, VERSION_HEADER, crypto};
use crate::{
    config::{FrontConfig, Setting, http::EndpointPath},
    failures, text,
};

/// The key of `_meta` under which a modern request gives its revision.
pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const CONNECT: Duration = Duration::from_secs(5);
/// Well within the gateway's own limit, so that it never closes a connection just as we use it.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// Clients kill a server two seconds after they close its input.
const FAREWELL: Duration = Duration::from_millis(1300);
const TRUST: &str = "if it is your own, put the path of its PEM file, or of its issuer's, in BMAHS_GATEWAY_CA";
const PAUSE_PATH: &str = "/console/pause";
const PAUSE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Remote {
    client: Client,
    url: Url,
}

/// The address of a shared gateway's MCP endpoint.
#[derive(Clone, Debug)]
pub struct GatewayUrl(Url);

/// A session of the legacy era.
#[derive(Clone, Debug, PartialEq)]
pub struct McpSession {
    pub id: String,
    pub version: String,
}

pub struct Reply {
    /// The session that `initialize` opened.
    pub session: Option<String>,
    /// It ends early if the connection breaks.
    pub messages: BoxStream<'static, Value>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RemoteError {
    /// No connection was made, so nothing was sent.
    #[error("cannot reach the gateway: {0}")]
    Unreachable(String),
    /// It was not served, since the gateway has restarted or has dropped the session.
    #[error("the gateway no longer has this session")]
    NoSession,
    /// It was not served.
    #[error("the gateway refused: {0}")]
    Refused(String),
    /// It may have been served.
    #[error("the gateway did not answer: {0}")]
    Unanswered(String),
}

impl Remote {
    /// `owner` names the holder of our leases, within our token.
    pub fn new(GatewayUrl(url): GatewayUrl, config: &FrontConfig, owner: &str) -> Result<Self, Box<dyn Error>> {
        let mut headers = HeaderMap::new();
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CLIENT_HEADER, owner.parse()?);
        if let Some(token) = &config.gateway_token {
            let mut bearer: HeaderValue = format!("Bearer {}", token.expose()).parse()?;
            bearer.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, bearer);
        }
        let _ = crypto().install_default();
        // The token goes to this URL alone, and only the caller may decide to send something again.
        let mut client = Client::builder()
            .default_headers(headers)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT)
            .pool_idle_timeout(KEEP_ALIVE);
        if let Some(file) = &config.gateway_ca {
            let pem = std::fs::read(file).map_err(|error| format!("{}: {error}", file.display()))?;
            let roots = Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
            client = client.tls_certs_only(roots.ok_or(format!("{}: it holds no PEM certificate", file.display()))?);
        } else if url.scheme() == "http" {
            // The system's roots are slow to load, and a container may have none.
            client = client.tls_certs_only([]);
        }
        Ok(Self { client: client.build().map_err(|error| cause(&error))?, url })
    }

    pub async fn post(&self, message: &Value, session: Option<&McpSession>) -> Result<Reply, RemoteError> {
        let mut request = self.client.post(self.url.clone()).json(message);
        let params = &message["params"];
        if let (None, Some(version)) = (session, params["_meta"][VERSION_KEY].as_str()) {
            request = request.header(VERSION_HEADER, version);
            let name = params["name"].as_str().or(params["uri"].as_str());
            for (header, value) in [("mcp-method", message["method"].as_str()), ("mcp-name", name)] {
                request = value.into_iter().fold(request, |request, value| request.header(header, encoded(value)));
            }
        }
        self.send(request, session).await
    }

    /// The stream on which a session's notifications come.
    pub async fn listen(&self, session: &McpSession) -> Result<Reply, RemoteError> {
        self.send(self.client.get(self.url.clone()), Some(session)).await
    }

    /// Keeps a connection open by whose end the gateway learns that we have died. It never finishes.
    pub async fn tether(self) {
        loop {
            let opened = self.send(self.client.get(self.url.clone()).header(TETHER_HEADER, "1"), None).await;
            match opened {
                Ok(mut reply) => {
                    while reply.messages.next().await.is_some() {}
                    back_off(None).await;
                }
                Err(why) => back_off(Some(why)).await,
            }
        }
    }

    /// Ends our sessions and gives our leases back. Should that fail, they end when they have been idle.
    pub async fn leave(&self) {
        if let Err(error) = self.send(self.client.delete(self.url.clone()).timeout(FAREWELL), None).await {
            tracing::debug!("leases were not given back: {error}");
        }
    }

    /// Pauses or resumes the gateway's agents, as its console does. That takes an operator's token.
    pub async fn set_paused(&self, paused: bool) -> Result<(), RemoteError> {
        let mut url = self.url.clone();
        url.set_path(PAUSE_PATH);
        let request = self.client.post(url).json(&json!({ "paused": paused })).timeout(PAUSE_TIMEOUT);
        let response = request.send().await.map_err(|error| self.failed(&error))?;
        let status = response.status();
        if status == StatusCode::UNAUTHORIZED {
            let message = "it needs an operator's token, in BMAHS_GATEWAY_TOKEN or --token. \
                           `bmahs-mcp token add NAME --operator` makes one there.";
            return Err(RemoteError::Refused(message.into()));
        }
        let body: Value = response.json().await.unwrap_or_default();
        match body["error"].as_str() {
            None if body["ok"] == true => Ok(()),
            None => Err(RemoteError::Unanswered(format!("HTTP {status}. Check the URL."))),
            Some(said) => Err(RemoteError::Refused(text::brief(said, 300))),
        }
    }

    fn failed(&self, error: &reqwest::Error) -> RemoteError {
        if error.is_builder() {
            RemoteError::Refused(cause(error))
        } else if error.is_connect() {
            RemoteError::Unreachable(format!("{}: {}", self.url, cause(error)))
        } else {
            RemoteError::Unanswered(cause(error))
        }
    }

    async fn send(&self, mut request: RequestBuilder, session: Option<&McpSession>) -> Result<Reply, RemoteError> {
        if let Some(McpSession { id, version }) = session {
            request = request.header(SESSION_HEADER, id).header(VERSION_HEADER, version);
        }
        let response = request.send().await.map_err(|error| self.failed(&error))?;
        if response.status() == StatusCode::NOT_FOUND && session.is_some() {
            return Err(RemoteError::NoSession);
        }
        let session = response.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(Into::into);
        Ok(Reply { session, messages: messages(response).await? })
    }
}

impl RemoteError {
    /// The connection ended before the reply came.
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

impl std::fmt::Display for GatewayUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Setting for GatewayUrl {
    fn from_text(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("expected a URL such as http://127.0.0.1:9530/mcp")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a token goes in BMAHS_GATEWAY_TOKEN, not in the URL".into());
        }
        if url.path() == "/" {
            url.set_path(EndpointPath::default().as_str());
        }
        Ok(Self(url))
    }
}

/// Waits between two attempts to reach the gateway. A refused token counts there as a guess against this machine.
pub async fn back_off(after: Option<RemoteError>) {
    let milliseconds = if matches!(after, Some(RemoteError::Refused(_))) { 5000 } else { 250 };
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

async fn messages(response: Response) -> Result<BoxStream<'static, Value>, RemoteError> {
    let (status, kind) = (response.status(), response.headers().get(header::CONTENT_TYPE));
    if status.is_success() && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
        let events = SseStream::from_bytes_stream(response.bytes_stream());
        let whole = events.take_while(|event| std::future::ready(event.is_ok()));
        return Ok(whole.filter_map(async |event| serde_json::from_str(&event.ok()?.data?).ok()).boxed());
    }
    let body = response.bytes().await.map_err(|error| RemoteError::Unanswered(cause(&error)))?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let said = body["error"].as_str().map(|said| text::brief(said, 300));
    match status {
        _ if body["jsonrpc"] == "2.0" => Ok(stream::iter([body]).boxed()),
        _ if status.is_success() => Ok(stream::empty().boxed()),
        StatusCode::UNAUTHORIZED => {
            Err(RemoteError::Refused("it needs a valid token, in BMAHS_GATEWAY_TOKEN or --token.".into()))
        }
        // A proxy's 502 or 504 does not say whether the gateway had the request.
        _ if status.is_server_error() && body["ok"] != false => Err(RemoteError::Unanswered(format!("HTTP {status}"))),
        _ => Err(RemoteError::Refused(said.unwrap_or_else(|| format!("HTTP {status}. Check the URL.")))),
    }
}

/// MCP's way to put any text in a header.
fn encoded(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic()) && !text.starts_with("=?");
    if is_plain { text.into() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) }
}

/// reqwest's own message says only that a request failed.
fn cause(error: &(dyn Error + 'static)) -> String {
    let mut root = error;
    loop {
        // The `source` of an I/O error skips the error that it wraps.
        if let Some(wrapped) = root.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
            root = wrapped;
        } else if let Some(source) = root.source() {
            root = source;
        } else {
            break;
        }
    }
    match root.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(fault)) => distrust(fault),
        _ => root.to_string(),
    }
}

/// Says in plain words why a certificate was refused. For several causes rustls gives only a dump of bytes.
fn distrust(fault: &CertificateError) -> String {
    match fault {
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            "its certificate is made out to another name or address than the one in the URL".into()
        }
        CertificateError::Expired
        | CertificateError::ExpiredContext { .. }
        | CertificateError::NotValidYet
        | CertificateError::NotValidYetContext { .. } => {
            "its certificate has expired or is not valid yet; check it, and this machine's clock".into()
        }
        // These have a short name, such as `CaUsedAsEndEntity`, which is worth searching for.
        CertificateError::Other(other) => format!("its certificate is not trusted ({other}); {TRUST}"),
        _ => format!("its certificate is not signed by anyone whom this machine trusts; {TRUST}"),
    }
}
