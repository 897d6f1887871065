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

use self::accept::{EVENT_STREAM, Form};
pub(super) use self::cancellations::Cancellations;
use super::{
    CLIENT_HEADER, MODERN, Refusal, SESSION_HEADER, TETHER_HEADER, VERSION_HEADER,
    gate::Gate,
    owners::{Owner, Owners, Scope},
};
use crate::{
    access::Credential,
    front::mcp::{Exchange, MAX_MESSAGE, wire},
};

const MAX_CLIENT: usize = 64;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A request as rmcp will get it, and what we have to know of it.
struct Incoming {
    parts: Parts,
    body: Bytes,
    /// The JSON-RPC id, which is null unless a reply is due.
    id: Value,
    is_initialize: bool,
    /// The id of the request that it cancels.
    cancels: Option<Value>,
    form: Form,
}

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
    let session = if is_modern { None } else { header(&parts.headers, SESSION_HEADER).map(str::to_owned) };
    let incoming = Incoming::new(parts, body);
    let form = incoming.form;
    let id = incoming.id.clone();
    let response = match session {
        Some(session) => in_session(&owners, &credential, &session, incoming).await?,
        None => sessionless(owners, credential, incoming).await?,
    };
    Ok(form.convert(response, &id).await)
}

impl Incoming {
    fn new(mut parts: Parts, mut body: Bytes) -> Self {
        // rmcp answers what is not JSON.
        let mut message: Value = serde_json::from_slice(&body).unwrap_or_default();
        if wire::mend(&mut message) {
            body = message.to_string().into();
        }
        let is_post = parts.method == Method::POST;
        let form = Form::negotiate(&mut parts.headers, !is_post || message["method"] == wire::LISTEN);
        Self {
            parts,
            body,
            id: if message["method"].is_string() { wire::id_of(&message) } else { Value::Null },
            is_initialize: is_post && message["method"] == "initialize",
            cancels: wire::cancelled_id(&message).cloned(),
            form,
        }
    }
}

async fn in_session(
    owners: &Owners,
    credential: &Credential,
    session: &str,
    mut incoming: Incoming,
) -> Result<Response, Refusal> {
    let gone = || Refusal::new(StatusCode::NOT_FOUND, "no-session", "The session has ended. Initialize a new one.");
    let (owner, visit) = owners.session(session, credential).ok_or_else(gone)?;
    let client = client(&incoming.parts.headers)?;
    if client.is_some_and(|client| !matches!(&owner.scope, Scope::Client(own) if own == client)) {
        return Err(bad("A session keeps the Bmahs-Client with which it was initialized."));
    }
    if incoming.parts.method == Method::DELETE {
        return Ok(ended(owners.end_session(session)).await);
    }
    if let Some(cancelled) = &incoming.cancels {
        owner.cancellations.cancel(session, cancelled);
    }
    if incoming.id.is_null() {
        return Ok(delegate(&owner, visit, incoming).await);
    }

    // MCP would have a call go on when its connection ends. But its client has most likely died or given up, and then
    // a device must not move later, nor twice when the client tries again.
    let Some(request) = owner.cancellations.open(session, &incoming.id).await else {
        return Ok((StatusCode::BAD_REQUEST, Json(wire::id_in_use(&incoming.id))).into_response());
    };
    let exchange = Exchange { abandoned: request.abandoned.clone(), is_streamed: incoming.form != Form::Json };
    incoming.parts.extensions.insert(exchange);
    incoming.parts.extensions.insert(request.id.clone());
    Ok(delegate(&owner, (visit, request), incoming).await)
}

async fn sessionless(
    owners: Arc<Owners>,
    credential: Arc<Credential>,
    incoming: Incoming,
) -> Result<Response, Refusal> {
    let Parts { method, headers, .. } = &incoming.parts;
    let client = client(headers)?;
    if method == Method::DELETE && client.is_some() {
        let owner = owners.owner(credential, client, false)?;
        return Ok(ended(owners.end(&owner)).await);
    }
    if method == Method::GET && client.is_some() && headers.contains_key(TETHER_HEADER) {
        return Ok(tether(owners.owner(credential, client, false)?));
    }
    if !incoming.is_initialize {
        let owner = owners.owner(credential, client, false)?;
        return Ok(delegate(&owner, (), incoming).await);
    }
    let seat = owners.seat()?;
    let owner = owners.owner(credential, client, true)?;
    // In a task, since a client that hangs up now would leave rmcp with a session that nobody counts or ends.
    let opening = tokio::spawn(async move {
        let response = delegate(&owner, (), incoming).await;
        match header(response.headers(), SESSION_HEADER) {
            Some(id) => owners.opened(id, owner, seat),
            None if matches!(owner.scope, Scope::Session(_)) => drop(owners.end(&owner)),
            None => {}
        }
        response
    });
    Ok(opening.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response()))
}

/// Has the owner's service answer. `held` is dropped when the answer has been sent, or the client has hung up.
async fn delegate(owner: &Owner, held: impl Send + 'static, Incoming { parts, body, .. }: Incoming) -> Response {
    let held = (owner.visit(), held);
    let response = owner.service.handle(Request::from_parts(parts, Full::new(body))).await;
    response.map(|body| Body::new(body.inspect_frame(move |_| _ = &held)))
}

/// Opens a stream that says nothing. The system closes it when the client dies, and the owner then ends.
fn tether(owner: Arc<Owner>) -> Response {
    let visits = (owner.visit(), owner.tether());
    let left = owner.service.config.cancellation_token.clone().cancelled_owned();
    let comment = || Ok::<_, Infallible>(":\n\n");
    let comments = stream::unfold(visits, move |visits| async move {
        sleep(KEEP_ALIVE).await;
        Some((comment(), visits))
    });
    let body = Body::from_stream(stream::iter([comment()]).chain(comments).take_until(left));
    ([(CONTENT_TYPE, EVENT_STREAM)], body).into_response()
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
