//! Occupies the device, and above all gives it back.

use std::time::Duration;

use bmahs_protocol::{common, ttl};
use tokio::time::timeout;

use crate::{
    exchange::{Exchange, RawRequest},
    json::ReadFields,
    point::{CheckResult, NotPassed},
    probe::Probe,
};

/// When the check ends, it waits this long for a reply that is still under way.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// What the check holds of the device, and has to give back.
#[derive(Default)]
pub struct HeldLeases {
    /// Each agent's newest token is kept until it is released.
    tokens: Vec<AgentToken>,
    /// These requests stop the streams that may be open.
    pub stop_requests: Vec<RawRequest>,
    /// The check must not occupy the device, for this reason.
    pub why_off_limits: Option<String>,
}

#[derive(Clone)]
struct AgentToken {
    agent: String,
    token: String,
}

impl HeldLeases {
    /// Keeps the token that an exchange has issued, or drops the one that it has released.
    pub fn update(&mut self, exchange: &Exchange) {
        let action = &exchange.request.action;
        let Some(agent) = &exchange.request.agent else { return };
        if common::is_query(action) {
            return;
        }
        if action == common::RELEASE && exchange.result().is_ok() {
            self.forget_token(agent);
        } else if let Some(token) = exchange.token() {
            self.forget_token(agent);
            self.tokens.push(AgentToken { agent: agent.clone(), token: token.to_owned() });
        }
    }

    /// Drops every token, after an expiry or a restart has voided them.
    pub fn forget_tokens(&mut self) {
        self.tokens.clear();
    }

    fn forget_token(&mut self, agent: &str) {
        self.tokens.retain(|held| held.agent != agent);
    }
}

impl Probe {
    /// Succeeds if the check may become the holder.
    pub fn may_hold(&self) -> CheckResult {
        if !self.plan.may_hold() {
            return Err(NotPassed::untested("Needs --allow-occupy."));
        }
        match &self.leases.lock().why_off_limits {
            Some(why) => Err(NotPassed::untested(why)),
            None => Ok(()),
        }
    }

    /// Returns the token under which the check's main agent holds an exclusive device.
    pub fn token(&self) -> Option<String> {
        self.live_tokens().into_iter().find(|held| held.agent == self.agent).map(|held| held.token)
    }

    /// Sends `request` with the holder's agent id and token.
    pub async fn send_as_holder(&self, request: RawRequest) -> Exchange {
        self.send_with_token(request.by(&self.agent)).await
    }

    /// Sends `request` with the holder's token, under the agent id that it already has.
    pub async fn send_with_token(&self, request: RawRequest) -> Exchange {
        self.send(request.with_token(self.token().as_deref())).await
    }

    /// Takes or renews a lease. It is never indefinite, so that even a killed check locks nobody out for long.
    pub async fn occupy(&self, seconds: u32) -> Exchange {
        let seconds = seconds.min(self.config.max_lease);
        self.send_as_holder(RawRequest::new(common::OCCUPY).with_arg("ttl", seconds)).await
    }

    /// Makes sure that the check holds an exclusive device, for the default time plus `extra`.
    ///
    /// A control could begin the lease too, but if it failed it would leave no token to end that lease with.
    pub async fn ensure_held(&self, extra: Duration) -> CheckResult {
        self.may_hold()?;
        if !self.hello.is_exclusive() {
            return Ok(());
        }
        let seconds = ttl::DEFAULT + extra.as_secs() as u32;
        let mut exchange = self.occupy(seconds).await;
        if exchange.is_refused_as(&["unauthorized"]) {
            self.release_all().await;
            exchange = self.occupy(seconds).await;
        }
        exchange.result_or_skip()?;
        if self.token().is_none() {
            return Err(NotPassed::untested("`occupy` gave no token."));
        }
        Ok(())
    }

    /// Sends a release with every token that may be live.
    pub async fn release_all(&self) {
        for AgentToken { agent, token } in self.live_tokens() {
            let exchange = self.send(RawRequest::new(common::RELEASE).by(&agent).with_token(Some(&token))).await;
            // A release that did not arrive keeps its token.
            if exchange.reply.is_ok() {
                self.leases.lock().forget_token(&agent);
            }
        }
    }

    /// Stops the streams that the check has opened.
    pub async fn stop_streams(&self) {
        loop {
            // The request stays on the list while it is sent, in case the check is interrupted meanwhile.
            let Some(stop) = self.leases.lock().stop_requests.last().cloned() else { return };
            self.send_with_token(stop).await;
            self.leases.lock().stop_requests.pop();
        }
    }

    /// Undoes whatever the check has done, wherever it was cut off. Returns a warning for the user if it cannot.
    pub async fn clean_up(&self) -> Option<String> {
        self.finish_pending_request().await;
        self.history.lock().unanswered_in_a_row = 0;
        if self.history.lock().control_times.is_empty() {
            return None;
        }
        let warning = match timeout(self.plan.timeout * 2, self.give_back()).await {
            Ok(Ok(true)) => return None,
            Ok(Ok(false)) => "The device did not let the check release it. Its lease will run out.",
            _ if self.live_tokens().is_empty() => return None,
            _ => "The device could not be reached to release it. Its lease will run out.",
        };
        Some(warning.into())
    }

    /// Returns the tokens that may be live. Those that a last-wins device issues by mistake hold nothing.
    fn live_tokens(&self) -> Vec<AgentToken> {
        if self.hello.is_exclusive() { self.leases.lock().tokens.clone() } else { Vec::new() }
    }

    /// Waits briefly for the reply to a request that was interrupted, since it may carry a token.
    async fn finish_pending_request(&self) {
        let mut current = self.connection.lock().await;
        let Some(connection) = current.as_mut() else { return };
        let Some(exchange) = connection.reply(LAST_REPLY_TIMEOUT).await else { return };
        if exchange.reply.is_ok() {
            self.remember(&exchange);
        } else {
            // A reply that the check did not wait for is not the device's fault, so it is not judged.
            self.audit(&exchange);
        }
        *current = None;
    }

    /// Ends the check's streams and leases. Returns true if the device is then free, and fails if it does not say.
    async fn give_back(&self) -> CheckResult<bool> {
        self.stop_streams().await;
        self.release_all().await;
        let Some(agent) = self.our_holder().await? else { return Ok(true) };
        if self.lists(common::RELEASE) {
            self.send(RawRequest::new(common::RELEASE).by(&agent)).await;
        }
        if !self.hello.is_exclusive() {
            // The holder of a last-wins device is only whoever came last, and keeps nobody out.
            return Ok(true);
        }
        if self.our_holder().await?.is_some() {
            // Some devices give their holder a new token for the asking.
            self.send(RawRequest::new(common::OCCUPY).by(&agent).with_arg("ttl", ttl::MIN)).await;
            self.release_all().await;
        }
        Ok(self.our_holder().await?.is_none())
    }

    /// Asks the device for its holder, and returns it if it is one of the check's agents.
    async fn our_holder(&self) -> CheckResult<Option<String>> {
        let who = self.query(common::WHO).await;
        let holder = who.result()?.text("holder");
        Ok(if self.is_ours(holder) { Some(holder.to_owned()) } else { None })
    }
}
