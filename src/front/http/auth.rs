//! Finding out whose bearer token a request has.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::http::{HeaderMap, StatusCode, header};
use bmahs_device::{LastCheck, unix_time};
use bmahs_gateway::failures;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{HttpError, guess_limiter::GuessLimiter};
use crate::access::{Credential, CredentialStore, Credentials, Sha256Hash};

/// A request waits this long at most for its turn among wrong guesses from the same address.
const MAX_TURN_WAIT: Duration = Duration::from_secs(2);
const PROXY_HEADERS: [&str; 3] = ["forwarded", "x-forwarded-for", "x-forwarded-host"];

pub(in crate::front) struct Authenticator {
    store: CredentialStore,
    guesses: Mutex<GuessLimiter>,
    /// This parameter of `WWW-Authenticate` tells a client where to learn about OAuth.
    challenge: Option<String>,
    /// This is true while the files cannot be read, so that the error is logged once.
    is_failing: AtomicBool,
}

impl Authenticator {
    pub fn new(store: CredentialStore, challenge: Option<String>) -> Self {
        Self { store, guesses: Mutex::default(), challenge, is_failing: AtomicBool::new(false) }
    }

    pub fn credentials(&self) -> Result<Arc<Credentials>, HttpError> {
        match self.store.current() {
            Ok(credentials) => {
                self.is_failing.store(false, Relaxed);
                Ok(credentials)
            }
            Err(error) => {
                let was_failing = self.is_failing.swap(true, Relaxed);
                if !was_failing {
                    tracing::error!("nobody is let in until this is mended: {error}");
                }
                let message = "The gateway cannot read its tokens. Its log says why.";
                Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message))
            }
        }
    }

    /// Returns the check that holds back an owner's calls from the moment at which `is_accepted` is no longer true.
    pub fn last_check(
        self: &Arc<Self>,
        is_accepted: impl Fn(&Credentials) -> bool + Send + Sync + 'static,
    ) -> LastCheck {
        let auth = self.clone();
        LastCheck::new(move || match auth.credentials() {
            Ok(credentials) if is_accepted(&credentials) => Ok(()),
            Ok(_) => Err(failures::revoked()),
            Err(error) => Err(failures::unreachable(error.message.trim_end_matches('.'))),
        })
    }

    /// Returns the credential of a request.
    pub async fn authenticate(&self, headers: &HeaderMap, from: IpAddr) -> Result<Arc<Credential>, HttpError> {
        if !headers.contains_key(header::AUTHORIZATION) {
            // A tunnel makes the whole internet look like this machine.
            let is_proxied = PROXY_HEADERS.iter().any(|name| headers.contains_key(*name));
            return match &self.credentials()?.anonymous {
                Some(anonymous) if !is_proxied => Ok(anonymous.clone()),
                _ => Err(self.unauthorized("Send a token: `Authorization: Bearer TOKEN`.", None)),
            };
        }
        // A token is checked even where none is needed: its holder may count on its limits.
        match self.identify(bearer_token(headers), from).await? {
            Some(credential) => Ok(credential),
            None => Err(self.unauthorized("The token is wrong, expired or revoked.", Some(r#"error="invalid_token""#))),
        }
    }

    /// Returns the credential that `token` proves, if any.
    pub async fn identify(&self, token: &str, from: IpAddr) -> Result<Option<Arc<Credential>>, HttpError> {
        let token = Sha256Hash::of(token.trim());
        let deadline = Instant::now() + MAX_TURN_WAIT;
        loop {
            let credentials = self.credentials()?;
            // Nobody can guess a token that we generated, so others' failures never hold one up.
            if let Some(credential) = credentials.by_token(&token, unix_time()) {
                return Ok(Some(credential));
            }
            let attempt = self.guesses.lock().attempt(from, Instant::now(), || credentials.by_shared_token(&token));
            match attempt {
                Ok(credential) => return Ok(credential),
                Err(turn) if turn <= deadline => sleep_until(turn).await,
                Err(_) => {
                    let message = "Too many wrong tokens have come from this address. Try again in a moment.";
                    let error = HttpError::new(StatusCode::TOO_MANY_REQUESTS, "slow-down", message);
                    return Err(error.with_header("retry-after", "2"));
                }
            }
        }
    }

    fn unauthorized(&self, message: &str, error: Option<&str>) -> HttpError {
        let parameters: Vec<_> = error.into_iter().chain(self.challenge.as_deref()).collect();
        let challenge = format!("Bearer {}", parameters.join(", "));
        HttpError::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
            .with_header("www-authenticate", challenge.trim_end())
    }
}

/// Returns a request's bearer token, or an empty text if it has none.
pub(in crate::front) fn bearer_token(headers: &HeaderMap) -> &str {
    let Some(value) = headers.get(header::AUTHORIZATION) else { return "" };
    match value.to_str().unwrap_or_default().split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
        _ => "",
    }
}
