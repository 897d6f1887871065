//! The MCP endpoint: finds a request's owner, and has that owner's service answer it.

use std::{borrow::Cow, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes},
    extract::{ConnectInfo, Request, State},
    http::{HeaderMap, Method, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full};
use serde::Deserialize;
use tokio::{task::JoinHandle, time::timeout};

use super::{
    CLIENT_HEADER, MODERN, Refusal, SESSION_HEADER, VERSION_HEADER,
    gate::Gate,
    owners::{Owner, Owners, Scope, Visit},
};
use crate::{access::Credential, front::mcp::MAX_MESSAGE};

const MAX_CLIENT: usize = 64;
const GATHER: Duration = Duration::from_millis(200);
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn serve(
    State((gate, owners)): State<(Arc<Gate>, Arc<Owners>)>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Result<Response, Refusal> {
    let (parts, body) = request.into_parts();
    let credential = gate.admit(&parts.headers, peer.ip()).await?;
    let body = read(body).await?;
    // A request whose body was held back must not outlast its token.
    if gate.keys()?.standing(&credential.id) != Some(&credential) {
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "unauthorized", "The token has just been revoked."));
    }
    let is_modern = header(&parts.headers, VERSION_HEADER).is_some_and(|version| version >= MODERN);
    match header(&parts.headers, SESSION_HEADER).filter(|_| !is_modern).map(str::to_owned) {
        Some(id) => in_session(&owners, &credential, &id, parts, body).await,
        None => sessionless(owners, credential, parts, body).await,
    }
}

async fn in_session(
    owners: &Owners,
    credential: &Credential,
    id: &str,
    parts: Parts,
    body: Bytes,
) -> Result<Response, Refusal> {
    let gone = || Refusal::new(StatusCode::NOT_FOUND, "no-session", "The session has ended. Initialize a new one.");
    let (owner, visit) = owners.session(id, credential).ok_or_else(gone)?;
    if client(&parts.headers)?.is_some_and(|client| !matches!(&owner.scope, Scope::Client(own) if own == client)) {
        return Err(bad("A session keeps the Bmahs-Client with which it was initialized."));
    }
    if parts.method == Method::DELETE {
        return Ok(ended(owners.end_session(id)).await);
    }
    let is_post = parts.method == Method::POST;
    let response = delegate(&owner, Some(visit), parts, body).await;
    Ok(if is_post && response.status() == StatusCode::OK { gathered(response).await } else { response })
}

async fn sessionless(
    owners: Arc<Owners>,
    credential: Arc<Credential>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, Refusal> {
    #[derive(Deserialize)]
    struct Message<'a> {
        #[serde(borrow)]
        method: Cow<'a, str>,
    }
    let client = client(&parts.headers)?;
    if parts.method == Method::DELETE && client.is_some() {
        let owner = owners.owner(credential, client, false)?;
        return Ok(ended(owners.end(&owner)).await);
    }
    let opens = match serde_json::from_slice::<Message>(&body) {
        Ok(message) => parts.method == Method::POST && message.method == "initialize",
        Err(_) => false,
    };
    if !opens {
        return Ok(delegate(&*owners.owner(credential, client, false)?, None, parts, body).await);
    }
    let (seat, owner) = (owners.seat()?, owners.owner(credential, client, true)?);
    // In a task, since a client that hangs up now would leave rmcp with a session that nobody counts or ends.
    let opening = tokio::spawn(async move {
        let response = delegate(&owner, None, parts, body).await;
        match header(response.headers(), SESSION_HEADER) {
            Some(id) => owners.opened(id, owner, seat),
            None if matches!(owner.scope, Scope::Session(_)) => drop(owners.end(&owner)),
            None => {}
        }
        response
    });
    Ok(opening.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response()))
}

async fn delegate(owner: &Owner, session: Option<Visit>, parts: Parts, body: Bytes) -> Response {
    let visits = (owner.visit(), session);
    let response = owner.service.handle(Request::from_parts(parts, Full::new(body))).await;
    // The visits last as long as the body, which may be a stream.
    response.map(|body| Body::new(body.inspect_frame(move |_| _ = &visits)))
}

/// Holds a stream back for a moment, so that a quick call's headers, reply and end leave in one write and not three.
async fn gathered(response: Response) -> Response {
    let (parts, body) = response.into_parts();
    let (mut rest, mut ready) = (StreamExt::fuse(body.into_data_stream()), Vec::new());
    let gathering = async {
        while let Some(chunk) = rest.next().await {
            ready.push(chunk);
        }
    };
    let _ = timeout(GATHER, gathering).await;
    Response::from_parts(parts, Body::from_stream(stream::iter(ready).chain(rest)))
}

/// Answers once the leases are back. rmcp's own 202 is a failure to the Python SDK.
async fn ended(ending: Option<JoinHandle<()>>) -> Response {
    if let Some(ending) = ending {
        let _ = ending.await;
    }
    StatusCode::NO_CONTENT.into_response()
}

async fn read(body: Body) -> Result<Bytes, Refusal> {
    let large = || format!("The request is incomplete, or over the limit of {} MiB.", MAX_MESSAGE >> 20);
    match timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_MESSAGE)).await {
        Ok(read) => read.map_err(|_| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", large())),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "The request's body did not come.")),
    }
}

/// It becomes part of an agent id, which devices and logs show.
fn client(headers: &HeaderMap) -> Result<Option<&str>, Refusal> {
    let Some(value) = headers.get(CLIENT_HEADER) else { return Ok(None) };
    let is_plain = |name: &&str| {
        (1..=MAX_CLIENT).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
    };
    let name = value.to_str().ok().filter(is_plain);
    name.map(Some).ok_or_else(|| bad(format!("Bmahs-Client has 1 to {MAX_CLIENT} letters, digits, `.`, `_` or `-`.")))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn bad(message: impl Into<String>) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, "bad-request", message)
}
