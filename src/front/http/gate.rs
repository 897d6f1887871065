//! The bearer check.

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
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Refusal, guesses::Guesses};
use crate::{
    access::{Access, Credential, Hash, Keys},
    failures,
};

/// How long a request waits for its turn among wrong guesses from the same address.
const PATIENCE: Duration = Duration::from_secs(2);
const PROXY_HEADERS: [&str; 3] = ["forwarded", "x-forwarded-for", "x-forwarded-host"];

pub(in crate::front) struct Gate {
    access: Access,
    guesses: Mutex<Guesses>,
    /// Where a client learns about OAuth, as a parameter of `WWW-Authenticate`.
    challenge: Option<String>,
    is_broken: AtomicBool,
}

impl Gate {
    pub fn new(access: Access, challenge: Option<String>) -> Self {
        Self { access, guesses: Mutex::default(), challenge, is_broken: AtomicBool::new(false) }
    }

    pub fn keys(&self) -> Result<Arc<Keys>, Refusal> {
        let keys = self.access.keys();
        if let (false, Err(error)) = (self.is_broken.swap(keys.is_err(), Relaxed), &keys) {
            tracing::error!("nobody is let in until this is mended: {error}");
        }
        let message = "The gateway cannot read its tokens. Its log says why.";
        keys.map_err(|_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message))
    }

    /// Returns the check that holds back an owner's calls from the moment at which `is_accepted` is no longer true.
    pub fn last_check(self: &Arc<Self>, is_accepted: impl Fn(&Keys) -> bool + Send + Sync + 'static) -> LastCheck {
        let gate = self.clone();
        LastCheck::new(move || match gate.keys() {
            Ok(keys) if is_accepted(&keys) => Ok(()),
            Ok(_) => Err(failures::revoked()),
            Err(refusal) => Err(failures::unreachable(refusal.message.trim_end_matches('.'))),
        })
    }

    /// The credential of a request.
    pub async fn admit(&self, headers: &HeaderMap, from: IpAddr) -> Result<Arc<Credential>, Refusal> {
        if !headers.contains_key(header::AUTHORIZATION) {
            // A tunnel makes the whole internet look like this machine.
            let is_direct = || !PROXY_HEADERS.iter().any(|name| headers.contains_key(*name));
            let anonymous = self.keys()?.anonymous.clone().filter(|_| is_direct());
            return anonymous.ok_or_else(|| self.unauthorized("Send a token: `Authorization: Bearer TOKEN`.", None));
        }
        // A token is checked even where none is needed: its holder may count on its limits.
        let credential = self.identify(bearer(headers), from).await?;
        let invalid = Some(r#"error="invalid_token""#);
        credential.ok_or_else(|| self.unauthorized("The token is wrong, expired or revoked.", invalid))
    }

    /// The credential that `token` proves, if any.
    pub async fn identify(&self, token: &str, from: IpAddr) -> Result<Option<Arc<Credential>>, Refusal> {
        let (token, deadline) = (Hash::of(token.trim()), Instant::now() + PATIENCE);
        loop {
            let keys = self.keys()?;
            // Nobody can guess these, so others' failures never hold them up.
            if let Some(credential) = keys.made(&token, unix_time()) {
                return Ok(Some(credential));
            }
            let attempt = self.guesses.lock().attempt(from, Instant::now(), || keys.shared(&token));
            match attempt {
                Ok(credential) => return Ok(credential),
                Err(turn) if turn <= deadline => sleep_until(turn).await,
                Err(_) => {
                    let message = "Too many wrong tokens have come from this address. Try again in a moment.";
                    return Err(
                        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "slow-down", message).header("retry-after", "2")
                    );
                }
            }
        }
    }

    fn unauthorized(&self, message: &str, error: Option<&str>) -> Refusal {
        let parameters: Vec<_> = error.into_iter().chain(self.challenge.as_deref()).collect();
        let challenge = format!("Bearer {}", parameters.join(", "));
        Refusal::new(StatusCode::UNAUTHORIZED, "unauthorized", message).header("www-authenticate", challenge.trim_end())
    }
}

/// A request's bearer token, or nothing.
pub(in crate::front) fn bearer(headers: &HeaderMap) -> &str {
    let parts = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim())
}
