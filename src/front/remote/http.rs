//! A shared gateway, by its URL.

use std::{error::Error, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_device::async_trait;
use bmahs_gateway::{config::Setting, text};
use bmahs_protocol::Fields;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use reqwest::{
    Certificate, Client, RequestBuilder, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use rustls::CertificateError;
use serde::Serialize;
use serde_json::Value;
use sse_stream::SseStream;
use url::{Host, Url};

use super::{McpSession, Remote, RemoteError, RemoteReply, VERSION_KEY, back_off};
use crate::{
    config::{FrontConfig, http::EndpointPath},
    front::certificate::Fingerprint,
    front::{
        console,
        http::{CLIENT_HEADER, SESSION_HEADER, TETHER_HEADER, VERSION_HEADER, crypto},
    },
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This is well within the gateway's own limit, so that it never closes a connection just as we use it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Clients kill a server two seconds after they close its input.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(1300);
const TRUST_ADVICE: &str = "if it is your own, use the whole URL that `token add` showed, with its `#sha256=`, \
                            or put the path of its PEM file, or of its issuer's, in BMAHS_GATEWAY_CA";
const CONSOLE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct HttpRemote {
    client: Client,
    url: Url,
}

/// This is the address of a shared gateway's MCP endpoint.
#[derive(Clone, Debug)]
pub struct GatewayUrl(Url);

impl HttpRemote {
    /// Prepares a client, without connecting. `owner` names the holder of our leases, within our token.
    pub fn new(GatewayUrl(mut url): GatewayUrl, config: &FrontConfig, owner: &str) -> Result<Self, Box<dyn Error>> {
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
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if let Some(fragment) = url.fragment() {
            client = client.tls_backend_preconfigured(Fingerprint::from_fragment(fragment)?.client_config()?);
            url.set_fragment(None);
        } else if let Some(file) = &config.gateway_ca {
            let pem = std::fs::read(file).map_err(|error| format!("{}: {error}", file.display()))?;
            let roots = Certificate::from_pem_bundle(&pem).unwrap_or_default();
            if roots.is_empty() {
                return Err(format!("{}: it holds no PEM certificate", file.display()).into());
            }
            client = client.tls_certs_only(roots);
        } else if url.scheme() == "http" {
            // The system's roots are slow to load, and a container may have none.
            client = client.tls_certs_only([]);
        }
        Ok(Self { client: client.build().map_err(|error| root_cause(&error))?, url })
    }

    /// Posts to one of the console's routes, and returns the reply if it is `ok`. That takes an operator's token.
    pub async fn post_to_console(&self, route: &str, body: &Value) -> Result<Value, RemoteError> {
        let result = self.ask_console(route, body).await?;
        match result.get("error").and_then(Value::as_str) {
            Some(reason) => Err(RemoteError::Refused(text::brief(reason, 300))),
            None => Ok(result.into()),
        }
    }

    /// Does what [`post_to_console`](Self::post_to_console) does, but returns a refusal as the result that it is.
    pub async fn ask_console(&self, route: &str, body: &impl Serialize) -> Result<Fields, RemoteError> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}{route}", console::ROOT));
        let request = self.client.post(url).json(body).timeout(CONSOLE_TIMEOUT);
        let response = request.send().await.map_err(|error| self.classify(&error))?;
        let status = response.status();
        if status == StatusCode::UNAUTHORIZED {
            let message = "it needs an operator's token, in BMAHS_GATEWAY_TOKEN or --token. \
                           `bmahs-mcp token add NAME --operator` makes one there.";
            return Err(RemoteError::Refused(message.into()));
        }
        let result: Fields = response.json().await.unwrap_or_default();
        if result.contains_key("error") || result.get("ok") == Some(&Value::Bool(true)) {
            Ok(result)
        } else {
            Err(RemoteError::Unanswered(format!("HTTP {status}. Check the URL.")))
        }
    }

    /// Tells from reqwest's error how far the request got.
    fn classify(&self, error: &reqwest::Error) -> RemoteError {
        if error.is_builder() {
            RemoteError::Refused(root_cause(error))
        } else if error.is_connect() {
            RemoteError::Unreachable(format!("{}: {}", self.url, root_cause(error)))
        } else {
            RemoteError::Unanswered(root_cause(error))
        }
    }

    async fn send(
        &self,
        mut request: RequestBuilder,
        session: Option<&McpSession>,
    ) -> Result<RemoteReply, RemoteError> {
        if let Some(McpSession { id, version }) = session {
            request = request.header(SESSION_HEADER, id).header(VERSION_HEADER, version);
        }
        let response = request.send().await.map_err(|error| self.classify(&error))?;
        if response.status() == StatusCode::NOT_FOUND && session.is_some() {
            return Err(RemoteError::NoSession);
        }
        let session = response.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(Into::into);
        Ok(RemoteReply { session, messages: read_messages(response).await? })
    }
}

#[async_trait]
impl Remote for HttpRemote {
    async fn post(&self, message: &Value, session: Option<&McpSession>) -> Result<RemoteReply, RemoteError> {
        let mut request = self.client.post(self.url.clone()).json(message);
        let params = &message["params"];
        // A modern request repeats its revision, method and name in headers.
        if session.is_none()
            && let Some(version) = params["_meta"][VERSION_KEY].as_str()
        {
            request = request.header(VERSION_HEADER, version);
            if let Some(method) = message["method"].as_str() {
                request = request.header("mcp-method", encode_header(method));
            }
            if let Some(name) = params["name"].as_str().or(params["uri"].as_str()) {
                request = request.header("mcp-name", encode_header(name));
            }
        }
        self.send(request, session).await
    }

    async fn listen(&self, session: &McpSession) -> Result<RemoteReply, RemoteError> {
        self.send(self.client.get(self.url.clone()), Some(session)).await
    }

    /// Keeps a connection open by whose end the gateway learns that we have died. It never finishes.
    async fn tether(&self) {
        loop {
            let opened = self.send(self.client.get(self.url.clone()).header(TETHER_HEADER, "1"), None).await;
            match opened {
                Ok(mut reply) => {
                    while reply.messages.next().await.is_some() {}
                    back_off(None).await;
                }
                Err(error) => back_off(Some(error)).await,
            }
        }
    }

    /// If this fails, the leases end when they have been idle.
    async fn leave(&self) {
        if let Err(error) = self.send(self.client.delete(self.url.clone()).timeout(SHUTDOWN_TIMEOUT), None).await {
            tracing::debug!("leases were not given back: {error}");
        }
    }
}

impl GatewayUrl {
    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    pub fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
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
        let mut url = match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => return Err("expected a URL such as http://127.0.0.1:9530/mcp".into()),
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a token goes in BMAHS_GATEWAY_TOKEN, not in the URL".into());
        }
        if let Some(fragment) = url.fragment() {
            Fingerprint::from_fragment(fragment)?;
            if url.scheme() != "https" {
                return Err("a fingerprint goes with https://".into());
            }
        }
        if url.path() == "/" {
            url.set_path(EndpointPath::default().as_str());
        }
        Ok(Self(url))
    }
}

async fn read_messages(response: Response) -> Result<BoxStream<'static, Value>, RemoteError> {
    let status = response.status();
    let content_type = response.headers().get(header::CONTENT_TYPE);
    let is_stream = content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
    if status.is_success() && is_stream {
        let events = SseStream::from_bytes_stream(response.bytes_stream());
        let whole = events.take_while(|event| std::future::ready(event.is_ok()));
        return Ok(whole.filter_map(async |event| serde_json::from_str(&event.ok()?.data?).ok()).boxed());
    }
    let body = response.bytes().await.map_err(|error| RemoteError::Unanswered(root_cause(&error)))?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if body["jsonrpc"] == "2.0" {
        return Ok(stream::iter([body]).boxed());
    }
    if status.is_success() {
        return Ok(stream::empty().boxed());
    }
    if status == StatusCode::UNAUTHORIZED {
        return Err(RemoteError::Refused("it needs a valid token, in BMAHS_GATEWAY_TOKEN or --token.".into()));
    }
    // A proxy's 502 or 504 does not say whether the gateway had the request.
    let is_from_gateway = body["ok"] == false;
    if status.is_server_error() && !is_from_gateway {
        return Err(RemoteError::Unanswered(format!("HTTP {status}")));
    }
    match body["error"].as_str() {
        Some(reason) => Err(RemoteError::Refused(text::brief(reason, 300))),
        None => Err(RemoteError::Refused(format!("HTTP {status}. Check the URL."))),
    }
}

/// Encodes any text for a header, as MCP prescribes.
fn encode_header(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic()) && !text.starts_with("=?");
    if is_plain { text.into() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) }
}

/// Describes the root cause of an error. reqwest's own message says only that a request failed.
fn root_cause(error: &(dyn Error + 'static)) -> String {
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
        Some(rustls::Error::InvalidCertificate(fault)) => describe_certificate_error(fault),
        _ => root.to_string(),
    }
}

/// Says in plain words why a certificate was refused. For several causes rustls gives only a dump of bytes.
fn describe_certificate_error(fault: &CertificateError) -> String {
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
        CertificateError::ApplicationVerificationFailure => {
            "its certificate is not the one that the URL pins. Another machine may have that address. If the gateway \
             has lost its state, run `token add` there again"
                .into()
        }
        // These have a short name, such as `CaUsedAsEndEntity`, which is worth searching for.
        CertificateError::Other(other) => format!("its certificate is not trusted ({other}); {TRUST_ADVICE}"),
        _ => format!("its certificate is not signed by anyone whom this machine trusts; {TRUST_ADVICE}"),
    }
}
