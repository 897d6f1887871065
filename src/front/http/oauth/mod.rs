//! OAuth 2.1 for hosted clients, which cannot be given a header. The gateway is its own authorization server.
//!
//! oxide-auth runs the code and refresh flows. It has no metadata, registration or revocation, so those are here.

mod client;
mod issuer;
mod page;

use std::{cell::Cell, collections::HashMap, net::SocketAddr, sync::Arc};

use axum::{
    Form, Json, Router,
    body::Bytes,
    extract::{ConnectInfo, DefaultBodyLimit, Query, State},
    http::{StatusCode, header},
    middleware,
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use oxide_auth::{
    endpoint::{AccessTokenFlow, AuthorizationFlow, Endpoint, OwnerConsent, RefreshFlow, Solicitation},
    frontends::simple::{
        endpoint::{FnSolicitor, Generic, Vacant},
        extensions::{AddonList, Extended, Pkce},
        request::{self as simple, Status},
    },
    primitives::{authorizer::AuthMap, generator::RandomGenerator},
};
use parking_lot::Mutex;
use serde_json::json;
use url::Url;

use self::{
    client::{Client, Clients},
    issuer::Issuer,
};
use super::gate::Gate;
use crate::{
    access::{Grants, Hash, Store},
    config::http::{EndpointPath, PublicUrl},
};

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
const SERVER_METADATA: &str = "/.well-known/oauth-authorization-server";
const REGISTER: &str = "/oauth/register";
const AUTHORIZE: &str = "/oauth/authorize";
const TOKEN: &str = "/oauth/token";
const REVOKE: &str = "/oauth/revoke";
/// The only one. What a client may do is up to the token that approved it.
const SCOPE: &str = "mcp";
const MAX_BODY: usize = 16 << 10;
const OPERATORS_TOKEN: &str = "That is an operator's token, which opens only the console. Give an agent's token: \
    `bmahs-mcp token add NAME` makes one, on the gateway's machine.";

pub(super) struct Urls {
    issuer: String,
    pub resource: String,
    metadata_path: String,
}

struct Authority {
    urls: Urls,
    gate: Arc<Gate>,
    grants: Store<Grants>,
    /// Only an approval makes one, so strangers cannot fill this.
    codes: Mutex<AuthMap<RandomGenerator>>,
}

enum Verdict {
    /// None yet, so the page is shown with this status and notice.
    Ask(StatusCode, &'static str),
    Approved(Hash),
    Denied,
}

enum NotIssued {
    Revoked,
    Failed,
}

type Parameters = HashMap<String, String>;
type Shared = State<Arc<Authority>>;

impl Urls {
    pub fn new(url: &PublicUrl, path: &EndpointPath) -> Self {
        let (issuer, path) = (url.origin(), path.as_str().trim_end_matches('/'));
        Self { resource: format!("{issuer}{path}"), issuer, metadata_path: format!("{RESOURCE_METADATA}{path}") }
    }

    pub fn challenge(&self) -> String {
        format!(r#"resource_metadata="{}{}""#, self.issuer, self.metadata_path)
    }

    /// RFC 8707: a client that wants a token for another server must not get one of ours.
    fn is_target(&self, parameters: &Parameters) -> bool {
        let is_ours = |url: Url| [&*self.resource, &self.issuer].contains(&url.as_str().trim_end_matches('/'));
        parameters.get("resource").is_none_or(|resource| Url::parse(resource).is_ok_and(is_ours))
    }
}

pub(super) fn routes(urls: Urls, gate: Arc<Gate>, grants: Store<Grants>) -> Router {
    let issuer = &urls.issuer;
    let resource = Json(json!({
        "resource": urls.resource,
        "resource_name": "bmahs-mcp",
        "authorization_servers": [issuer],
        "bearer_methods_supported": ["header"],
    }));
    let server = Json(json!({
        "issuer": issuer,
        "registration_endpoint": format!("{issuer}{REGISTER}"),
        "authorization_endpoint": format!("{issuer}{AUTHORIZE}"),
        "token_endpoint": format!("{issuer}{TOKEN}"),
        "revocation_endpoint": format!("{issuer}{REVOKE}"),
        "scopes_supported": [SCOPE],
        "response_types_supported": ["code"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": ["none"],
        "revocation_endpoint_auth_methods_supported": ["none"],
        "authorization_response_iss_parameter_supported": true,
    }));
    let mut routes = Router::new().route(RESOURCE_METADATA, get(resource.clone()));
    if urls.metadata_path != RESOURCE_METADATA {
        routes = routes.route(&urls.metadata_path, get(resource));
    }
    let codes = Mutex::new(AuthMap::new(RandomGenerator::new(32)));
    routes
        .route(SERVER_METADATA, get(server))
        .route(REGISTER, post(register))
        .route(AUTHORIZE, get(ask).post(decide))
        .route(TOKEN, post(token))
        .route(REVOKE, post(revoke))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::map_response(async |response: Response| ([(header::CACHE_CONTROL, "no-store")], response)))
        .with_state(Arc::new(Authority { urls, gate, grants, codes }))
}

/// RFC 7591.
async fn register(metadata: Bytes) -> Response {
    match Client::register(&metadata) {
        Ok(registration) => (StatusCode::CREATED, Json(registration)).into_response(),
        Err((code, why)) => error(StatusCode::BAD_REQUEST, code, why),
    }
}

async fn ask(State(authority): Shared, Query(query): Query<Parameters>) -> Response {
    authority.authorize(query, Verdict::Ask(StatusCode::OK, ""))
}

/// The form posts to the page's own address, so the request is checked again and nothing is kept in between.
async fn decide(
    State(authority): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(query): Query<Parameters>,
    Form(form): Form<Parameters>,
) -> Response {
    if form.contains_key("deny") {
        return authority.authorize(query, Verdict::Denied);
    }
    let token = form.get("token").map_or("", |token| token.trim());
    let is_operators = || authority.gate.keys().is_ok_and(|keys| keys.operator(&Hash::of(token)).is_some());
    let verdict = match authority.gate.identify(token, peer.ip()).await {
        // A grant that could approve others would outlive its own revocation.
        Ok(Some(approver)) if !approver.is_grant => Verdict::Approved(approver.id),
        Ok(_) if is_operators() => Verdict::Ask(StatusCode::FORBIDDEN, OPERATORS_TOKEN),
        Ok(_) => Verdict::Ask(StatusCode::FORBIDDEN, "That is not one of this gateway's tokens for agents."),
        Err(refusal) => return page::problem(refusal.status, &refusal.message),
    };
    authority.authorize(query, verdict)
}

async fn token(State(authority): Shared, Form(mut form): Form<Parameters>) -> Response {
    if !authority.urls.is_target(&form) {
        return error(StatusCode::BAD_REQUEST, "invalid_target", "`resource` is not this gateway.");
    }
    // Some clients send an empty secret, or the scope that they had wished for.
    form.retain(|name, _| name != "client_secret" && name != "scope");
    let is_complete =
        ["code", "client_id", "redirect_uri", "code_verifier"].iter().all(|name| form.contains_key(*name));
    let (status, body) = match tokio::task::spawn_blocking(move || authority.exchange(form)).await {
        Ok(Ok(simple::Response { status, body: Some(body), .. })) => (status, body),
        Ok(Err(NotIssued::Revoked)) => {
            return error(StatusCode::BAD_REQUEST, "invalid_grant", "The approval has been revoked.");
        }
        _ => return unavailable(),
    };
    // oxide-auth calls a spent code or a wrong verifier a malformed request, and a client would then not start over.
    if is_complete && body.as_str().contains(r#""invalid_request""#) {
        return error(StatusCode::BAD_REQUEST, "invalid_grant", "The code is spent, or the verifier is wrong.");
    }
    let status = match status {
        Status::Ok => StatusCode::OK,
        Status::Unauthorized => StatusCode::UNAUTHORIZED,
        Status::BadRequest | Status::Redirect => StatusCode::BAD_REQUEST,
    };
    (status, [(header::CONTENT_TYPE, "application/json")], body.as_str().to_owned()).into_response()
}

/// RFC 7009. Either token ends the whole grant, and one that is unknown is no error.
async fn revoke(State(authority): Shared, Form(mut form): Form<Parameters>) -> Response {
    let Some(token) = form.remove("token") else {
        return error(StatusCode::BAD_REQUEST, "invalid_request", "`token` is missing.");
    };
    let revoking =
        tokio::task::spawn_blocking(move || match authority.grants.read()?.unwrap_or_default().find(&token) {
            Some(grant) => authority.grants.update(|grants| grants.revoke(&grant.name)),
            None => Ok(()),
        });
    if matches!(revoking.await, Ok(Ok(()))) { StatusCode::OK.into_response() } else { unavailable() }
}

impl Authority {
    /// Trades a code or a refresh token for tokens. It blocks on the file of grants.
    fn exchange(&self, form: Parameters) -> Result<simple::Response, NotIssued> {
        let is_refresh = form.get("grant_type").is_some_and(|kind| kind == "refresh_token");
        let client_id = form.get("client_id").cloned().unwrap_or_default();
        let is_revoked = Cell::new(false);
        let mut codes = self.codes.lock();
        let issuer = Issuer { authority: self, client_id, is_revoked: &is_revoked };
        let endpoint = endpoint(&mut codes, issuer, |_| OwnerConsent::Denied);
        let request = simple::Request { urlbody: form, ..Default::default() };
        let response = if is_refresh {
            RefreshFlow::prepare(endpoint).and_then(|mut flow| flow.execute(request))
        } else {
            AccessTokenFlow::prepare(endpoint).and_then(|mut flow| flow.execute(request))
        };
        response.map_err(|_| if is_revoked.get() { NotIssued::Revoked } else { NotIssued::Failed })
    }

    /// Checks an authorization request, and then shows the page or redirects to the client.
    fn authorize(&self, mut query: Parameters, verdict: Verdict) -> Response {
        if !self.urls.is_target(&query) {
            return page::problem(StatusCode::BAD_REQUEST, "The client asks for a server that is not this gateway.");
        }
        query.remove("scope");
        let (mut shown, mut codes) = (None, self.codes.lock());
        let solicit = |asked: Solicitation| match &verdict {
            Verdict::Ask(status, notice) => {
                let client = Client::from_id(&asked.pre_grant().client_id);
                let back = asked.pre_grant().redirect_uri.to_url();
                shown = client.map(|client| page::consent(*status, &client.name(), &back, notice));
                OwnerConsent::InProgress(simple::Response::default())
            }
            Verdict::Approved(approver) => OwnerConsent::Authorized(issuer::owner_id(approver)),
            Verdict::Denied => OwnerConsent::Denied,
        };
        // This flow issues only a code, so it never calls the issuer.
        let issuer = Issuer { authority: self, client_id: String::new(), is_revoked: &Cell::default() };
        let location = AuthorizationFlow::prepare(endpoint(&mut codes, issuer, solicit))
            .and_then(|mut flow| flow.execute(simple::Request { query, ..Default::default() }))
            .map_or(None, |response| response.location);
        let is_decided = !matches!(verdict, Verdict::Ask(..));
        // Anyone can register any address, so only a person's decision leads there: we are no open redirector.
        match (shown, location.filter(|_| is_decided)) {
            (Some(page), _) => page,
            (None, Some(mut location)) => {
                location.query_pairs_mut().append_pair("iss", &self.urls.issuer);
                Redirect::to(location.as_str()).into_response()
            }
            (None, None) => page::problem(
                StatusCode::BAD_REQUEST,
                "The client's request is not valid. It needs a registered client_id and redirect_uri, \
                 response_type=code, and a PKCE challenge with the method S256.",
            ),
        }
    }
}

fn endpoint<'a>(
    codes: &'a mut AuthMap<RandomGenerator>,
    issuer: Issuer<'a>,
    mut solicit: impl FnMut(Solicitation) -> OwnerConsent<simple::Response> + 'a,
) -> impl Endpoint<simple::Request> + 'a {
    let mut addons = AddonList::new();
    addons.push_code(Pkce::required());
    let endpoint = Generic {
        registrar: Clients,
        authorizer: codes,
        issuer,
        solicitor: FnSolicitor(move |_: &mut simple::Request, asked: Solicitation| solicit(asked)),
        scopes: Vacant,
        response: Vacant,
    };
    Extended::extend_with(endpoint, addons)
}

fn error(status: StatusCode, code: &str, why: &str) -> Response {
    (status, Json(json!({ "error": code, "error_description": why }))).into_response()
}

fn unavailable() -> Response {
    error(StatusCode::SERVICE_UNAVAILABLE, "temporarily_unavailable", "The gateway could not store the grant.")
}
