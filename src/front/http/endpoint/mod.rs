//! The MCP endpoint: finds a request's owner, and has that owner's service answer it.

mod accept;
mod cancellations;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, Bytes},
    extract::{ConnectInfo, Request, State},
    http::{HeaderMap, Method, StatusCode, header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use self::accept::{EVENT_STREAM, ResponseFormat};
pub(super) use self::cancellations::Cancellations;
use super::{
    CLIENT_HEADER, HttpError, MODERN, SESSION_HEADER, TETHER_HEADER, VERSION_HEADER,
    auth::Authenticator,
    owners::{HttpOwner, Owners},
};
use crate::{
    access::Credential,
    front::mcp::{HttpRequestInfo, MAX_MESSAGE, wire},
};

const MAX_CLIENT_NAME: usize = 64;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// Proxies close a connection that is silent for long.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);

/// Holds a request as rmcp will get it, and what we have to know of it.
struct IncomingRequest {
    parts: Parts,
    body: Bytes,
    /// This is the JSON-RPC id, which is null unless a reply is due.
    id: Value,
    is_initialize: bool,
    /// If it is a cancellation, this is the id of the request that it cancels.
    cancels: Option<Value>,
    format: ResponseFormat,
}

pub(super) async fn serve(
    State((auth, owners)): State<(Arc<Authenticator>, Arc<Owners>)>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Result<Response, HttpError> {
    let (parts, body) = request.into_parts();
    let credential = auth.authenticate(&parts.headers, peer.ip()).await?;
    let body = read_body(body).await?;
    // A request whose body was held back must not outlast its token.
    if !auth.credentials()?.contains(&credential) {
        return Err(HttpError::new(StatusCode::UNAUTHORIZED, "unauthorized", "The token has just been revoked."));
    }
    let is_modern = header(&parts.headers, VERSION_HEADER).is_some_and(|version| version >= MODERN);
    let session = if is_modern { None } else { header(&parts.headers, SESSION_HEADER).map(str::to_owned) };
    let incoming = IncomingRequest::new(parts, body);
    let format = incoming.format;
    let id = incoming.id.clone();
    let response = match session {
        Some(session) => serve_in_session(&owners, &credential, &session, incoming).await?,
        None => serve_without_session(owners, credential, incoming).await?,
    };
    Ok(format.convert(response, &id).await)
}

impl IncomingRequest {
    fn new(mut parts: Parts, mut body: Bytes) -> Self {
        // rmcp answers what is not JSON.
        let mut message: Value = serde_json::from_slice(&body).unwrap_or_default();
        if wire::normalize(&mut message) {
            body = message.to_string().into();
        }
        let is_post = parts.method == Method::POST;
        let needs_stream = !is_post || message["method"] == wire::LISTEN;
        let format = ResponseFormat::negotiate(&mut parts.headers, needs_stream);
        Self {
            parts,
            body,
            id: if message["method"].is_string() { wire::id_of(&message) } else { Value::Null },
            is_initialize: is_post && message["method"] == "initialize",
            cancels: wire::cancelled_id(&message).cloned(),
            format,
        }
    }
}

async fn serve_in_session(
    owners: &Owners,
    credential: &Credential,
    session: &str,
    mut incoming: IncomingRequest,
) -> Result<Response, HttpError> {
    let Some((owner, activity)) = owners.find_session(session, credential) else {
        return Err(HttpError::new(
            StatusCode::NOT_FOUND,
            "no-session",
            "The session has ended. Initialize a new one.",
        ));
    };
    if let Some(client) = client_name(&incoming.parts.headers)?
        && owner.scope.client_name() != Some(client)
    {
        return Err(bad_request("A session keeps the Bmahs-Client with which it was initialized."));
    }
    if incoming.parts.method == Method::DELETE {
        return Ok(respond_when_ended(owners.end_session(session)).await);
    }
    if let Some(cancelled) = &incoming.cancels {
        owner.cancellations.cancel(session, cancelled);
    }
    if incoming.id.is_null() {
        return Ok(delegate(&owner, activity, incoming).await);
    }

    // MCP would have a call go on when its connection ends. But its client has most likely died or given up, and then
    // a device must not move later, nor twice when the client tries again.
    let Some(request) = owner.cancellations.open(session, &incoming.id).await else {
        return Ok((StatusCode::BAD_REQUEST, Json(wire::id_in_use(&incoming.id))).into_response());
    };
    let info =
        HttpRequestInfo { abandoned: request.abandoned.clone(), is_streamed: incoming.format != ResponseFormat::Json };
    incoming.parts.extensions.insert(info);
    incoming.parts.extensions.insert(request.id.clone());
    Ok(delegate(&owner, (activity, request), incoming).await)
}

async fn serve_without_session(
    owners: Arc<Owners>,
    credential: Arc<Credential>,
    incoming: IncomingRequest,
) -> Result<Response, HttpError> {
    let Parts { method, headers, .. } = &incoming.parts;
    let client = client_name(headers)?;
    if method == Method::DELETE && client.is_some() {
        let owner = owners.for_request(credential, client)?;
        return Ok(respond_when_ended(owners.end(&owner)).await);
    }
    if method == Method::GET && client.is_some() && headers.contains_key(TETHER_HEADER) {
        return Ok(open_tether(owners.for_request(credential, client)?));
    }
    if !incoming.is_initialize {
        let owner = owners.for_request(credential, client)?;
        return Ok(delegate(&owner, (), incoming).await);
    }
    let permit = owners.reserve_session()?;
    let owner = owners.for_new_session(credential, client)?;
    // This runs in a task, since a client that hangs up now would leave rmcp with a session that nobody counts or ends.
    let opening = tokio::spawn(async move {
        let response = delegate(&owner, (), incoming).await;
        match header(response.headers(), SESSION_HEADER) {
            Some(id) => owners.add_session(id, owner, permit),
            None if owner.scope.is_one_session() => {
                owners.end(&owner);
            }
            None => {}
        }
        response
    });
    Ok(opening.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response()))
}

/// Has the owner's service answer. `held` is dropped when the answer has been sent, or the client has hung up.
async fn delegate(
    owner: &HttpOwner,
    held: impl Send + 'static,
    IncomingRequest { parts, body, .. }: IncomingRequest,
) -> Response {
    let held = (owner.mark_active(), held);
    let response = owner.service.handle(Request::from_parts(parts, Full::new(body))).await;
    // The closure does nothing but own `held`, which so lasts as long as the body.
    response.map(|body| Body::new(body.inspect_frame(move |_| _ = &held)))
}

/// Opens a stream that says nothing. The system closes it when the client dies, and the owner then ends.
fn open_tether(owner: Arc<HttpOwner>) -> Response {
    let guards = (owner.mark_active(), owner.tether());
    let owner_ended = owner.service.config.cancellation_token.clone().cancelled_owned();
    let comment = || Ok::<_, Infallible>(":\n\n");
    let comments = stream::unfold(guards, move |guards| async move {
        sleep(KEEP_ALIVE_INTERVAL).await;
        Some((comment(), guards))
    });
    let body = Body::from_stream(stream::iter([comment()]).chain(comments).take_until(owner_ended));
    ([(CONTENT_TYPE, EVENT_STREAM)], body).into_response()
}

/// Answers once the leases are back. rmcp's own 202 is a failure to the Python SDK.
async fn respond_when_ended(ending: Option<JoinHandle<()>>) -> Response {
    if let Some(ending) = ending {
        let _ = ending.await;
    }
    StatusCode::NO_CONTENT.into_response()
}

async fn read_body(body: Body) -> Result<Bytes, HttpError> {
    match timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_MESSAGE)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(_)) => {
            let message = format!("The request is incomplete, or over the limit of {} MiB.", MAX_MESSAGE >> 20);
            Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", message))
        }
        Err(_) => Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "The request's body did not come.")),
    }
}

/// Returns the name that a client gives itself. It has to be plain, since it becomes part of an agent id, which devices
/// and logs show.
fn client_name(headers: &HeaderMap) -> Result<Option<&str>, HttpError> {
    let Some(value) = headers.get(CLIENT_HEADER) else { return Ok(None) };
    let name = value.to_str().unwrap_or_default();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !is_plain || !(1..=MAX_CLIENT_NAME).contains(&name.len()) {
        return Err(bad_request(format!("Bmahs-Client has 1 to {MAX_CLIENT_NAME} letters, digits, `.`, `_` or `-`.")));
    }
    Ok(Some(name))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn bad_request(message: impl Into<String>) -> HttpError {
    HttpError::new(StatusCode::BAD_REQUEST, "bad-request", message)
}
