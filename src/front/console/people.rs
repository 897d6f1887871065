//! Who is signed in. None of these secrets is known to MCP or OAuth, and none of theirs counts here.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, request::Parts},
};
use bmahs_device::random_hex;
use bmahs_protocol::{Fields, fields};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::{Console, Shared, calls::Sent};
use crate::{
    access::{Hash, Keys},
    agent::OwnerKind,
    front::http::{Refusal, bearer},
    policy::Rights,
    session::{Session, SessionOptions},
};

/// A link stays in a terminal or a service's log for much longer than anyone needs it.
const LINK_LASTS: Duration = Duration::from_secs(3600);
const KEY_LASTS: Duration = Duration::from_secs(7 * 24 * 3600);
/// Past this, the browser that has been away longest is signed out.
const MAX_KEYS: usize = 256;

#[derive(Default)]
pub(super) struct People {
    table: Mutex<Table>,
    leaving: TaskTracker,
}

#[derive(Default)]
struct Table {
    link: Option<(Hash, Instant)>,
    /// The key of each browser, with when it was last used.
    keys: HashMap<Hash, (Proof, Instant)>,
    operators: HashMap<Proof, Operator>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Proof {
    Link,
    Token(Hash),
}

/// A person, in all of their browsers. A handler that takes one is closed to everyone else.
#[derive(Clone)]
pub(super) struct Operator {
    pub session: Arc<Session>,
    /// For what the page reads by itself. It occupies nothing, so looking never locks an agent out.
    pub onlooker: Arc<Session>,
    pub sent: Arc<Mutex<Sent>>,
}

/// Trades the link's code, or an operator's token, for a key that lasts no longer than this process.
pub(super) async fn sign_in(console: Shared, headers: HeaderMap) -> Result<Json<Fields>, Refusal> {
    let (secret, now) = (Hash::of(bearer(&headers)), Instant::now());
    let mut table = console.people.table.lock();
    let proof = match table.link.take_if(|(code, end)| *code == secret && now < *end) {
        Some(_) => Proof::Link,
        None if console.gate.keys()?.operator(&secret).is_some() => Proof::Token(secret),
        None => return Err(stranger("That is no operator's token, or the link has been used or is over an hour old.")),
    };
    let oldest = table.keys.iter().min_by_key(|(_, (_, used))| *used).map(|(key, _)| *key);
    if let Some(oldest) = oldest.filter(|_| table.keys.len() >= MAX_KEYS) {
        table.keys.remove(&oldest);
    }
    let key = random_hex::<32>();
    table.keys.insert(Hash::of(&key), (proof, now));
    Ok(Json(fields! { "ok": true, "key": key }))
}

pub(super) async fn sign_out(console: Shared, headers: HeaderMap) -> Json<Fields> {
    console.people.table.lock().keys.remove(&Hash::of(bearer(&headers)));
    Json(fields! { "ok": true })
}

impl People {
    pub fn invite(&self) -> String {
        let code = random_hex::<16>();
        self.table.lock().link = Some((Hash::of(&code), Instant::now() + LINK_LASTS));
        code
    }

    pub fn sweep(&self, keys: &Keys) {
        let is_revoked = |proof: &Proof| matches!(proof, Proof::Token(token) if keys.operator(token).is_none());
        self.end(is_revoked);
    }

    pub async fn close(&self) {
        self.leaving.close();
        self.end(|_| true);
        self.leaving.wait().await;
    }

    fn end(&self, is_over: impl Fn(&Proof) -> bool) {
        for (_, Operator { session, onlooker, .. }) in self.table.lock().operators.extract_if(|proof, _| is_over(proof))
        {
            self.leaving.spawn(async move { tokio::join!(session.close(), onlooker.close()) });
        }
    }
}

impl FromRequestParts<Arc<Console>> for Operator {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, console: &Arc<Console>) -> Result<Self, Refusal> {
        if console.people.leaving.is_closed() {
            return Err(Refusal::stopping());
        }
        let (key, now) = (Hash::of(bearer(&request.headers)), Instant::now());
        let mut table = console.people.table.lock();
        let proof = match table.keys.get_mut(&key).filter(|(_, used)| now < *used + KEY_LASTS) {
            Some((proof, used)) => {
                *used = now;
                *proof
            }
            None => Proof::Token(key),
        };
        // No owner over MCP can have this id: theirs go on with `--`, `-http` or `-s` and a number.
        let mut agent = format!("{}-console", console.gateway.config.agent_id);
        if let Proof::Token(token) = proof {
            let keys = console.gate.keys()?;
            agent.extend(["-", keys.operator(&token).ok_or_else(|| stranger("Sign in to the console first."))?]);
        }
        Ok(table.operators.entry(proof).or_insert_with(|| Self::new(console, &agent, proof)).clone())
    }
}

impl Operator {
    fn new(console: &Console, agent: &str, proof: Proof) -> Self {
        let credential = match proof {
            Proof::Token(token) => console.gate.last_check(move |keys| keys.operator(&token).is_some()),
            Proof::Link => bmahs_device::LastCheck::default(),
        };
        let rights = Rights { read_only: true, ..Rights::default() };
        let looking = SessionOptions { rights, credential: credential.clone(), ..SessionOptions::default() };
        let terms =
            SessionOptions { is_operator: true, credential, approver: console.approver(), ..SessionOptions::default() };
        Self {
            session: Session::new(&console.gateway, agent, terms),
            onlooker: Session::new(&console.gateway, &OwnerKind::Viewer.agent_id(agent), looking),
            sent: Arc::default(),
        }
    }
}

fn stranger(message: &str) -> Refusal {
    Refusal::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
}

#[cfg(test)]
mod tests {
    use axum::http::header;

    use super::*;
    use crate::{
        access::{Access, Store},
        config::{Config, LiveConfig},
        front::http::Gate,
        gateway::Gateway,
    };

    #[tokio::test(start_paused = true)]
    async fn a_link_lasts_an_hour() {
        let scratch = tempfile::tempdir().unwrap();
        let gate = Gate::new(Access::new(None, Store::new(scratch.path()), None), None);
        let gateway = Gateway::start(Config::confined(scratch.path()), LiveConfig::default(), Vec::new());
        let console = Console::new(&gateway, Arc::new(gate));
        for (seconds, is_valid) in [(3599, true), (3601, false)] {
            let value = format!("Bearer {}", console.people.invite()).parse().unwrap();
            tokio::time::advance(Duration::from_secs(seconds)).await;
            let headers = HeaderMap::from_iter([(header::AUTHORIZATION, value)]);
            assert_eq!(sign_in(axum::extract::State(console.clone()), headers).await.is_ok(), is_valid);
        }
    }
}
