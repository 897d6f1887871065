//! Who is signed in. None of these secrets is known to MCP or OAuth, and none of theirs counts here.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, request::Parts},
};
use bmahs_device::random_hex;
use bmahs_gateway::{
    agent::OwnerKind,
    owner::Owner,
    policy::Rights,
    session::{Session, SessionOptions},
};
use bmahs_protocol::{Fields, fields};
use bmahs_source::{Actor, Origin};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::{Console, ConsoleState, approvals::CONSOLE_TIMEOUT, calls::RecentCalls, screens::ScreenViews};
use crate::{
    access::{Credentials, Sha256Hash},
    front::http::{HttpError, bearer_token},
};

/// A link expires, since it stays in a terminal or a service's log for much longer than anyone needs it.
const LINK_LIFETIME: Duration = Duration::from_secs(3600);
const KEY_IDLE_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
/// Past this, the browser that has been away longest is signed out.
const MAX_KEYS: usize = 256;

#[derive(Default)]
pub(super) struct Logins {
    table: Mutex<LoginTable>,
    /// This tracks the operators whose sessions are being closed.
    closing: TaskTracker,
}

#[derive(Default)]
struct LoginTable {
    link: Option<SignInLink>,
    /// Each browser is found by the hash of its key.
    browsers: HashMap<Sha256Hash, Browser>,
    operators: HashMap<LoginMethod, Operator>,
}

struct SignInLink {
    code: Sha256Hash,
    expires_at: Instant,
}

struct Browser {
    method: LoginMethod,
    last_used: Instant,
}

/// Says how a person signed in. Browsers that signed in the same way belong to one operator.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LoginMethod {
    Link,
    Token(Sha256Hash),
}

/// An operator is one person, in all of their browsers. A handler that takes one is closed to everyone else.
#[derive(Clone)]
pub(super) struct Operator {
    pub owner: Owner,
    /// The page makes its own reads in this session. It occupies nothing, so looking never locks an agent out.
    pub viewer: Arc<Session>,
    pub recent_calls: Arc<Mutex<RecentCalls>>,
    pub screen_views: Arc<ScreenViews>,
}

/// Trades the link's code, or an operator's token, for a key that lasts no longer than this process.
pub(super) async fn sign_in(console: ConsoleState, headers: HeaderMap) -> Result<Json<Fields>, HttpError> {
    let secret = Sha256Hash::of(bearer_token(&headers));
    let now = Instant::now();
    let mut table = console.logins.table.lock();
    let method = if table.redeem_link(&secret, now) {
        LoginMethod::Link
    } else if console.auth.credentials()?.operator_name(&secret).is_some() {
        LoginMethod::Token(secret)
    } else {
        return Err(unauthorized("That is no operator's token, or the link has been used or is over an hour old."));
    };
    let key = table.add_browser(method, now);
    Ok(Json(fields! { "ok": true, "key": key }))
}

pub(super) async fn sign_out(console: ConsoleState, headers: HeaderMap) -> Json<Fields> {
    let mut table = console.logins.table.lock();
    let was_signed_in = table.browsers.remove(&Sha256Hash::of(bearer_token(&headers))).is_some();
    let is_another_open = table.browsers.values().any(|browser| browser.last_used.elapsed() < CONSOLE_TIMEOUT);
    if was_signed_in && !is_another_open {
        console.approvals.note_console_closed();
    }
    Json(fields! { "ok": true })
}

impl Logins {
    /// Returns the code of a new link, which replaces any earlier one.
    pub fn new_link_code(&self) -> String {
        let code = random_hex::<16>();
        self.table.lock().link =
            Some(SignInLink { code: Sha256Hash::of(&code), expires_at: Instant::now() + LINK_LIFETIME });
        code
    }

    /// Ends the operators whose tokens have been revoked.
    pub fn sweep(&self, credentials: &Credentials) {
        self.end_operators(|method| match method {
            LoginMethod::Token(token) => credentials.operator_name(token).is_none(),
            LoginMethod::Link => false,
        });
    }

    pub fn sweep_screen_views(&self) {
        for operator in self.table.lock().operators.values() {
            operator.screen_views.sweep(&operator.owner.session);
        }
    }

    pub async fn close(&self) {
        self.closing.close();
        self.end_operators(|_| true);
        self.closing.wait().await;
    }

    fn end_operators(&self, should_end: impl Fn(&LoginMethod) -> bool) {
        let mut table = self.table.lock();
        for (_, operator) in table.operators.extract_if(|method, _| should_end(method)) {
            self.closing.spawn(async move { tokio::join!(operator.owner.session.close(), operator.viewer.close()) });
        }
    }
}

impl LoginTable {
    /// Returns true if `code` is that of the link, which is then used up.
    fn redeem_link(&mut self, code: &Sha256Hash, now: Instant) -> bool {
        self.link.take_if(|link| link.code == *code && now < link.expires_at).is_some()
    }

    /// Signs a browser in, and returns its key.
    fn add_browser(&mut self, method: LoginMethod, now: Instant) -> String {
        if self.browsers.len() >= MAX_KEYS
            && let Some((&oldest, _)) = self.browsers.iter().min_by_key(|(_, browser)| browser.last_used)
        {
            self.browsers.remove(&oldest);
        }
        let key = random_hex::<32>();
        self.browsers.insert(Sha256Hash::of(&key), Browser { method, last_used: now });
        key
    }
}

impl FromRequestParts<Arc<Console>> for Operator {
    type Rejection = HttpError;

    async fn from_request_parts(request: &mut Parts, console: &Arc<Console>) -> Result<Self, HttpError> {
        if console.logins.closing.is_closed() {
            return Err(HttpError::stopping());
        }
        let secret = Sha256Hash::of(bearer_token(&request.headers));
        let now = Instant::now();
        let mut table = console.logins.table.lock();
        let method = match table.browsers.get_mut(&secret) {
            Some(browser) if now < browser.last_used + KEY_IDLE_TIMEOUT => {
                browser.last_used = now;
                browser.method
            }
            // `pause --gateway` sends an operator's token without signing in.
            _ => LoginMethod::Token(secret),
        };
        // No owner over MCP can have this id: theirs go on with `--`, `-http` or `-s` and a number.
        let mut agent = format!("{}-console", console.gateway.config.agent_id);
        let mut actor = Actor::from_origin(Origin::Console);
        if let LoginMethod::Token(token) = method {
            let credentials = console.auth.credentials()?;
            let Some(name) = credentials.operator_name(&token) else {
                return Err(unauthorized("Sign in to the console first."));
            };
            agent = format!("{agent}-{name}");
            actor.token_name = Some(name.to_owned());
        }
        let operator = table.operators.entry(method).or_insert_with(|| Self::new(console, &agent, actor, method));
        Ok(operator.clone())
    }
}

impl Operator {
    fn new(console: &Console, agent: &str, actor: Actor, method: LoginMethod) -> Self {
        let credential = match method {
            LoginMethod::Token(token) => {
                console.auth.last_check(move |credentials| credentials.operator_name(&token).is_some())
            }
            LoginMethod::Link => bmahs_device::LastCheck::default(),
        };
        let rights = Rights { read_only: true, ..Rights::default() };
        let viewer_options = SessionOptions { rights, credential: credential.clone(), ..SessionOptions::default() };
        let options = SessionOptions {
            is_operator: true,
            actor,
            credential,
            approver: console.approver(),
            ..SessionOptions::default()
        };
        Self {
            owner: Owner::new(&console.gateway, agent, options),
            viewer: Owner::new(&console.gateway, &OwnerKind::Viewer.agent_id(agent), viewer_options).session,
            recent_calls: Arc::default(),
            screen_views: Arc::default(),
        }
    }
}

fn unauthorized(message: &str) -> HttpError {
    HttpError::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use axum::{extract::State, http::header};
    use bmahs_gateway::{
        Gateway,
        config::{Config, LiveConfig},
    };
    use bmahs_source::{Question, Verdict};
    use futures_util::FutureExt;

    use super::*;
    use crate::{
        access::{CredentialStore, Store},
        front::http::Authenticator,
    };

    fn console(state: &Path) -> Arc<Console> {
        let auth = Authenticator::new(CredentialStore::new(None, Store::new(state), None), None);
        let gateway = Gateway::start(Config::confined(state), LiveConfig::default(), Vec::new());
        Console::new(&gateway, Arc::new(auth))
    }

    fn bearer(secret: &str) -> HeaderMap {
        HeaderMap::from_iter([(header::AUTHORIZATION, format!("Bearer {secret}").parse().unwrap())])
    }

    #[tokio::test(start_paused = true)]
    async fn no_call_waits_once_the_last_browser_has_signed_out() {
        let scratch = tempfile::tempdir().unwrap();
        let console = console(scratch.path());
        let keys = [(); 2].map(|()| console.logins.table.lock().add_browser(LoginMethod::Link, Instant::now()));
        console.approvals.list();
        let approver = console.approvals.approver();
        let question = Question::from_text("May I?".into());
        for (key, verdict) in keys.iter().zip([None, Some(Verdict::Unanswered)]) {
            let _ = sign_out(State(console.clone()), bearer(key)).await;
            assert_eq!(approver.ask(&question).now_or_never(), verdict);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_lasts_an_hour() {
        let scratch = tempfile::tempdir().unwrap();
        let console = console(scratch.path());
        for (seconds, is_valid) in [(3599, true), (3601, false)] {
            let headers = bearer(&console.logins.new_link_code());
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(sign_in(State(console.clone()), headers).await.is_ok(), is_valid);
        }
    }
}
