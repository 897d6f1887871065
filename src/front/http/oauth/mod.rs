//! OAuth 2.1 for hosted clients, which cannot be given a header. The gateway is its own authorization server.
//!
//! oxide-auth runs the code and refresh flows. It has no metadata, registration or revocation, so those are here.

mod client;
mod issuer;
mod page;

use std::{cell::Cell, collections::HashMap, io, net::SocketAddr, sync::Arc};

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
    client::{ClientRegistrar, OAuthClient, RegistrationError},
    issuer::Issuer,
};
use super::auth::Authenticator;
use crate::{
    access::{Grants, Sha256Hash, Store},
    config::http::{EndpointPath, PublicUrl},
};

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
const SERVER_METADATA: &str = "/.well-known/oauth-authorization-server";
const REGISTER: &str = "/oauth/register";
const AUTHORIZE: &str = "/oauth/authorize";
const TOKEN: &str = "/oauth/token";
const REVOKE: &str = "/oauth/revoke";
/// This is the only scope. What a client may do is up to the token that approved it.
const SCOPE: &str = "mcp";
const MAX_BODY: usize = 16 << 10;
const OPERATOR_TOKEN_NOTICE: &str = "That is an operator's token, which opens only the console. Give an agent's token: \
    `bmahs-mcp token add NAME` makes one, on the gateway's machine.";

pub(super) struct OAuthUrls {
    issuer: String,
    pub resource: String,
    metadata_path: String,
}

struct AuthorizationServer {
    urls: OAuthUrls,
    auth: Arc<Authenticator>,
    grants: Store<Grants>,
    /// Only an approval makes a code, so strangers cannot fill this.
    codes: Mutex<AuthMap<RandomGenerator>>,
}

/// Holds what the operator has decided about a client.
enum Consent {
    /// There is no decision yet, so the page is shown with this status and notice.
    Pending(StatusCode, &'static str),
    /// The operator approved with the credential that has this id.
    Approved(Sha256Hash),
    Denied,
}

enum IssueError {
    Revoked,
    Failed,
}

type Parameters = HashMap<String, String>;
type OAuthState = State<Arc<AuthorizationServer>>;

impl OAuthUrls {
    pub fn new(url: &PublicUrl, path: &EndpointPath) -> Self {
        let issuer = url.origin();
        let resource = url.resource(path);
        let path = path.as_str().trim_end_matches('/');
        Self { resource, issuer, metadata_path: format!("{RESOURCE_METADATA}{path}") }
    }

    pub fn challenge(&self) -> String {
        format!(r#"resource_metadata="{}{}""#, self.issuer, self.metadata_path)
    }

    /// Returns false if the client wants a token for another server. It must then not get one of ours (RFC 8707).
    fn is_target(&self, parameters: &Parameters) -> bool {
        let Some(resource) = parameters.get("resource") else { return true };
        let Ok(url) = Url::parse(resource) else { return false };
        let wanted = url.as_str().trim_end_matches('/');
        wanted == self.resource || wanted == self.issuer
    }
}

pub(super) fn routes(urls: OAuthUrls, auth: Arc<Authenticator>, grants: Store<Grants>) -> Router {
    let issuer = &urls.issuer;
    let resource_metadata = Json(json!({
        "resource": urls.resource,
        "resource_name": "bmahs-mcp",
        "authorization_servers": [issuer],
        "bearer_methods_supported": ["header"],
    }));
    let server_metadata = Json(json!({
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
    let mut routes = Router::new().route(RESOURCE_METADATA, get(resource_metadata.clone()));
    if urls.metadata_path != RESOURCE_METADATA {
        routes = routes.route(&urls.metadata_path, get(resource_metadata));
    }
    let codes = Mutex::new(AuthMap::new(RandomGenerator::new(32)));
    routes
        .route(SERVER_METADATA, get(server_metadata))
        .route(REGISTER, post(register))
        .route(AUTHORIZE, get(show_consent_page).post(submit_consent))
        .route(TOKEN, post(issue_tokens))
        .route(REVOKE, post(revoke))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::map_response(async |response: Response| ([(header::CACHE_CONTROL, "no-store")], response)))
        .with_state(Arc::new(AuthorizationServer { urls, auth, grants, codes }))
}

/// Registers a client (RFC 7591).
async fn register(metadata: Bytes) -> Response {
    match OAuthClient::register(&metadata) {
        Ok(registration) => (StatusCode::CREATED, Json(registration)).into_response(),
        Err(RegistrationError { code, description }) => error(StatusCode::BAD_REQUEST, code, description),
    }
}

async fn show_consent_page(State(server): OAuthState, Query(query): Query<Parameters>) -> Response {
    server.authorize(query, Consent::Pending(StatusCode::OK, ""))
}

/// Takes the operator's decision. The form posts to the page's own address, so the request is checked again and nothing
/// is kept in between.
async fn submit_consent(
    State(server): OAuthState,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(query): Query<Parameters>,
    Form(form): Form<Parameters>,
) -> Response {
    if form.contains_key("deny") {
        return server.authorize(query, Consent::Denied);
    }
    let token = form.get("token").map_or("", |token| token.trim());
    let consent = match server.auth.identify(token, peer.ip()).await {
        // A grant that could approve others would outlive its own revocation.
        Ok(Some(approver)) if !approver.is_grant => Consent::Approved(approver.id),
        Ok(_) if server.is_operator_token(token) => Consent::Pending(StatusCode::FORBIDDEN, OPERATOR_TOKEN_NOTICE),
        Ok(_) => Consent::Pending(StatusCode::FORBIDDEN, "That is not one of this gateway's tokens for agents."),
        Err(error) => return page::problem(error.status, &error.message),
    };
    server.authorize(query, consent)
}

async fn issue_tokens(State(server): OAuthState, Form(mut form): Form<Parameters>) -> Response {
    if !server.urls.is_target(&form) {
        return error(StatusCode::BAD_REQUEST, "invalid_target", "`resource` is not this gateway.");
    }
    // Some clients send an empty secret, or the scope that they had wished for.
    form.retain(|name, _| name != "client_secret" && name != "scope");
    let is_complete =
        ["code", "client_id", "redirect_uri", "code_verifier"].iter().all(|name| form.contains_key(*name));
    let (status, body) = match tokio::task::spawn_blocking(move || server.exchange(form)).await {
        Ok(Ok(simple::Response { status, body: Some(body), .. })) => (status, body),
        Ok(Err(IssueError::Revoked)) => {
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

/// Revokes a token (RFC 7009). Either token ends the whole grant, and one that is unknown is no error.
async fn revoke(State(server): OAuthState, Form(mut form): Form<Parameters>) -> Response {
    let Some(token) = form.remove("token") else {
        return error(StatusCode::BAD_REQUEST, "invalid_request", "`token` is missing.");
    };
    match tokio::task::spawn_blocking(move || server.revoke(&token)).await {
        Ok(Ok(())) => StatusCode::OK.into_response(),
        _ => unavailable(),
    }
}

impl AuthorizationServer {
    fn is_operator_token(&self, token: &str) -> bool {
        self.auth.credentials().is_ok_and(|credentials| credentials.operator_name(&Sha256Hash::of(token)).is_some())
    }

    /// Revokes the grant that `token` belongs to, if there is one. It blocks on the file of grants.
    fn revoke(&self, token: &str) -> io::Result<()> {
        let stored = self.grants.read()?.unwrap_or_default();
        match stored.find(token) {
            Some(grant) => self.grants.update(|grants| grants.revoke(&grant.name)),
            None => Ok(()),
        }
    }

    /// Trades a code or a refresh token for tokens. It blocks on the file of grants.
    fn exchange(&self, form: Parameters) -> Result<simple::Response, IssueError> {
        let is_refresh = form.get("grant_type").is_some_and(|kind| kind == "refresh_token");
        let client_id = form.get("client_id").cloned().unwrap_or_default();
        let is_revoked = Cell::new(false);
        let mut codes = self.codes.lock();
        let issuer = Issuer { server: self, client_id, is_revoked: &is_revoked };
        let endpoint = endpoint(&mut codes, issuer, |_| OwnerConsent::Denied);
        let request = simple::Request { urlbody: form, ..Default::default() };
        let response = if is_refresh {
            RefreshFlow::prepare(endpoint).and_then(|mut flow| flow.execute(request))
        } else {
            AccessTokenFlow::prepare(endpoint).and_then(|mut flow| flow.execute(request))
        };
        response.map_err(|_| if is_revoked.get() { IssueError::Revoked } else { IssueError::Failed })
    }

    /// Checks an authorization request, and then shows the page or redirects to the client.
    fn authorize(&self, mut query: Parameters, consent: Consent) -> Response {
        if !self.urls.is_target(&query) {
            return page::problem(StatusCode::BAD_REQUEST, "The client asks for a server that is not this gateway.");
        }
        query.remove("scope");
        let mut consent_page = None;
        let mut codes = self.codes.lock();
        let solicit = |solicitation: Solicitation| match &consent {
            Consent::Pending(status, notice) => {
                if let Some(client) = OAuthClient::from_id(&solicitation.pre_grant().client_id) {
                    let redirect = solicitation.pre_grant().redirect_uri.to_url();
                    consent_page = Some(page::consent(*status, &client.name(), &redirect, notice));
                }
                OwnerConsent::InProgress(simple::Response::default())
            }
            Consent::Approved(approver) => OwnerConsent::Authorized(issuer::owner_id(approver)),
            Consent::Denied => OwnerConsent::Denied,
        };
        // This flow issues only a code, so it never calls the issuer.
        let issuer = Issuer { server: self, client_id: String::new(), is_revoked: &Cell::default() };
        let response = AuthorizationFlow::prepare(endpoint(&mut codes, issuer, solicit))
            .and_then(|mut flow| flow.execute(simple::Request { query, ..Default::default() }))
            .ok();
        if let Some(page) = consent_page {
            return page;
        }
        // Anyone can register any address, so only a person's decision leads there: we are no open redirector.
        let is_decided = !matches!(consent, Consent::Pending(..));
        if is_decided && let Some(simple::Response { location: Some(mut location), .. }) = response {
            location.query_pairs_mut().append_pair("iss", &self.urls.issuer);
            return Redirect::to(location.as_str()).into_response();
        }
        page::problem(
            StatusCode::BAD_REQUEST,
            "The client's request is not valid. It needs a registered client_id and redirect_uri, \
             response_type=code, and a PKCE challenge with the method S256.",
        )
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
        registrar: ClientRegistrar,
        authorizer: codes,
        issuer,
        solicitor: FnSolicitor(move |_: &mut simple::Request, solicitation: Solicitation| solicit(solicitation)),
        scopes: Vacant,
        response: Vacant,
    };
    Extended::extend_with(endpoint, addons)
}

fn error(status: StatusCode, code: &str, description: &str) -> Response {
    (status, Json(json!({ "error": code, "error_description": description }))).into_response()
}

fn unavailable() -> Response {
    error(StatusCode::SERVICE_UNAVAILABLE, "temporarily_unavailable", "The gateway could not store the grant.")
}
