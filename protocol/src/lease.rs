//! Tokens, and the device's side of occupancy.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{Code, Dialect, Failure, Fields, Occupancy, Status, Transition, json::Lenient};

/// Lease lengths in seconds.
pub mod ttl {
    pub const MIN: u32 = 10;
    pub const DEFAULT: u32 = 60;
    pub const MAX_FINITE: u32 = 9998;
    pub const INDEFINITE: u32 = 9999;
}

/// Proof of holding an exclusive device. It cannot print itself.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(Arc<str>);

impl Token {
    pub fn new(secret: &str) -> Self {
        Self(secret.into())
    }

    /// Lifts the token out of a message.
    pub fn take(fields: &mut Fields) -> Option<Self> {
        match fields.shift_remove("token")? {
            Value::String(secret) if !secret.is_empty() => Some(Self(secret.into())),
            _ => None,
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Who holds one device. It reads no clock, so call [`expire`](Self::expire) before each use.
#[derive(Debug)]
pub struct Holding {
    mode: Occupancy,
    holder: Option<String>,
    lease: Option<Lease>,
    transition: Transition,
}

#[derive(Debug)]
struct Lease {
    token: Token,
    ttl: u32,
    since: Instant,
}

impl Holding {
    pub fn new(mode: Occupancy) -> Self {
        Self { mode, holder: None, lease: None, transition: Transition::Online }
    }

    /// Returns the lease length that a reply to `occupy` grants, under either of its names.
    pub fn granted(reply: &Fields) -> Option<u32> {
        reply.number(&["lease_security", "lease"]).map(|seconds| seconds as u32)
    }

    /// Checks that `agent` may control the device now. This changes nothing.
    pub fn check(&self, agent: &str, token: Option<&Token>, now: Instant, unix: u64) -> Result<(), Failure> {
        let unauthorized = |why| Err(Failure::new(Code::Unauthorized, why));
        if self.mode == Occupancy::LastWins {
            return Ok(());
        }
        let Some(lease) = &self.lease else {
            return match token {
                None => Ok(()),
                Some(_) => unauthorized("That lease has ended. Occupy the device again, without a token."),
            };
        };
        let is_holder = self.holder.as_deref() == Some(agent);
        let has_token = token == Some(&lease.token);
        match (is_holder, has_token) {
            (true, true) => Ok(()),
            (true, false) => unauthorized("This agent holds the device, but did not send its token."),
            (false, true) => unauthorized("That token was issued to another agent."),
            (false, false) => Err(Failure::new(Code::Occupied, "Another agent holds the device.")
                .with("holder", self.holder.as_deref())
                .with("until", self.until(now, unix))),
        }
    }

    /// Makes `agent`, which has passed [`check`](Self::check), the holder, or restarts its lease.
    /// Without a `ttl` a running lease keeps its length.
    pub fn take(
        &mut self,
        agent: &str,
        ttl: Option<u32>,
        now: Instant,
        new_token: impl FnOnce() -> Token,
    ) -> Option<Token> {
        if self.holder.as_deref() != Some(agent) {
            self.holder = Some(agent.to_owned());
            self.transition = Transition::Occupy;
        }
        if self.mode == Occupancy::LastWins {
            return None;
        }
        let lease = self.lease.get_or_insert_with(|| Lease { token: new_token(), ttl: ttl::DEFAULT, since: now });
        lease.ttl = ttl.unwrap_or(lease.ttl);
        lease.since = now;
        Some(lease.token.clone())
    }

    /// Ends the hold of `agent`, which has passed [`check`](Self::check).
    pub fn release(&mut self, agent: &str) {
        if self.holder.as_deref() == Some(agent) {
            self.clear();
        }
    }

    /// Ends a lease that has run out. Returns true if there was one.
    pub fn expire(&mut self, now: Instant) -> bool {
        let expired = self.expiry().is_some_and(|expiry| expiry <= now);
        if expired {
            self.clear();
        }
        expired
    }

    pub fn expiry(&self) -> Option<Instant> {
        let lease = self.lease.as_ref()?;
        if lease.ttl == ttl::INDEFINITE {
            return None;
        }
        Some(lease.since + Duration::from_secs(lease.ttl.into()))
    }

    pub fn token(&self) -> Option<&Token> {
        self.lease.as_ref().map(|lease| &lease.token)
    }

    pub fn ttl(&self) -> Option<u32> {
        self.lease.as_ref().map(|lease| lease.ttl)
    }

    pub fn transition(&self) -> Transition {
        self.transition
    }

    /// Returns the status at one moment, which `now` and `unix` both give.
    pub fn status(&self, dialect: Dialect, now: Instant, unix: u64) -> Status {
        let busy = self.lease.is_some();
        let state = match dialect {
            Dialect::V1_1 | Dialect::V1_2 => "online",
            Dialect::Legacy | Dialect::V1_0 if busy => "managed",
            Dialect::Legacy | Dialect::V1_0 => "registered",
        };
        Status { state: state.into(), busy, holder: self.holder.clone(), until: self.until(now, unix) }
    }

    /// Returns the Unix time at which the lease ends, or 0 if it is indefinite.
    fn until(&self, now: Instant, unix: u64) -> Option<u64> {
        match self.expiry() {
            Some(expiry) => Some(unix + expiry.saturating_duration_since(now).as_secs()),
            None if self.lease.is_some() => Some(0),
            None => None,
        }
    }

    fn clear(&mut self) {
        *self = Self { transition: Transition::Release, ..Self::new(self.mode) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_token() -> Token {
        Token::new("0123456789abcdef")
    }

    #[test]
    fn an_exclusive_device_serves_only_its_holder() {
        let now = Instant::now();
        let mut holding = Holding::new(Occupancy::Exclusive);
        let code = |holding: &Holding, agent, token| holding.check(agent, token, now, 1000).err().map(|f| f.code);
        let token = new_token();
        let wrong = Token::new("wrong");
        assert_eq!(code(&holding, "a", Some(&token)), Some(Code::Unauthorized));
        holding.take("a", None, now, new_token);
        assert_eq!(code(&holding, "a", Some(&token)), None);
        assert_eq!(code(&holding, "a", None), Some(Code::Unauthorized));
        assert_eq!(code(&holding, "a", Some(&wrong)), Some(Code::Unauthorized));
        assert_eq!(code(&holding, "b", Some(&token)), Some(Code::Unauthorized));
        let refusal = holding.check("b", None, now, 1000).unwrap_err();
        assert_eq!((refusal.code, *refusal.extra), (Code::Occupied, crate::fields! { "holder": "a", "until": 1060 }));
    }

    #[test]
    fn a_control_restarts_the_lease_and_silence_ends_it() {
        let start = Instant::now();
        let mut holding = Holding::new(Occupancy::Exclusive);
        let at = |seconds| start + Duration::from_secs(seconds);
        holding.take("a", Some(10), start, new_token);
        assert_eq!(holding.take("a", None, at(9), || unreachable!()), Some(new_token()));
        assert!(!holding.expire(at(18)));
        assert!(holding.expire(at(19)));
        assert_eq!(
            holding.status(Dialect::V1_0, at(19), 0),
            Status { state: "registered".into(), ..Status::default() }
        );
    }

    #[test]
    fn an_indefinite_lease_never_ends() {
        let now = Instant::now();
        let mut holding = Holding::new(Occupancy::Exclusive);
        holding.take("a", Some(ttl::INDEFINITE), now, new_token);
        assert!(!holding.expire(now + Duration::from_secs(1_000_000)));
        assert_eq!(holding.status(Dialect::V1_2, now, 1000).until, Some(0));
    }

    #[test]
    fn last_wins_follows_the_latest_agent_and_is_never_busy() {
        let now = Instant::now();
        let mut holding = Holding::new(Occupancy::LastWins);
        for agent in ["a", "b"] {
            holding.check(agent, None, now, 0).unwrap();
            assert_eq!(holding.take(agent, None, now, new_token), None);
        }
        holding.release("a");
        let status = holding.status(Dialect::V1_2, now, 0);
        assert_eq!((status.holder.as_deref(), status.busy, status.until), (Some("b"), false, None));
    }

    #[test]
    fn a_token_does_not_print() {
        assert_eq!(format!("{:?}", new_token()), "Token(..)");
    }
}
