//! Taking the device, and above all giving it back.

use std::time::Duration;

use bmahs_protocol::{common, ttl};
use tokio::time::timeout;

use crate::{
    answer::{Answer, Ask},
    point::{Judged, Miss},
    probe::Probe,
    shape::Read,
};

/// How long a reply that was under way may still take when the check ends.
const LAST_REPLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Leases {
    /// Each agent's newest token, until it is released.
    tokens: Vec<(String, String)>,
    /// The requests that stop the streams which may be open.
    pub stops: Vec<Ask>,
    /// Why the device is somebody else's, if it is.
    pub in_use: Option<String>,
}

impl Leases {
    pub fn note(&mut self, answer: &Answer) {
        let Some(agent) = answer.ask.agent.as_ref().filter(|_| !common::is_query(&answer.ask.action)) else { return };
        let is_released = answer.ask.action == common::RELEASE && answer.result().is_ok();
        if is_released || answer.token().is_some() {
            self.tokens.retain(|(holder, _)| holder != agent);
        }
        self.tokens.extend(answer.token().filter(|_| !is_released).map(|token| (agent.clone(), token.to_owned())));
    }

    /// After an expiry or a restart.
    pub fn forget(&mut self) {
        self.tokens.clear();
    }
}

impl Probe {
    /// Whether the check may become the holder.
    pub fn may_hold(&self) -> Judged {
        match &self.leases.lock().in_use {
            _ if !self.plan.may_hold() => Err(Miss::unseen("Needs --allow-occupy.")),
            Some(why) => Err(Miss::unseen(why)),
            None => Ok(()),
        }
    }

    pub fn token(&self) -> Option<String> {
        let leases = self.leases.lock();
        let token = leases.tokens.iter().find(|(agent, _)| *agent == self.agents[0] && self.hello.is_exclusive());
        token.map(|(_, token)| token.clone())
    }

    /// `ask` as the holder sends it.
    pub fn as_holder(&self, ask: Ask) -> Ask {
        ask.by(&self.agents[0]).token(self.token().as_deref())
    }

    /// Takes or renews a lease. It is never indefinite, so that even a killed check locks nobody out for long.
    pub async fn occupy(&self, seconds: u32) -> Answer {
        self.ask(self.as_holder(Ask::new(common::OCCUPY).with("ttl", seconds.min(self.config.max_lease)))).await
    }

    /// Makes ready for controls. A control that began a lease and failed would leave no token to end it with.
    pub async fn hold(&self, extra: Duration) -> Judged {
        self.may_hold()?;
        if !self.hello.is_exclusive() {
            return Ok(());
        }
        let seconds = ttl::DEFAULT + extra.as_secs() as u32;
        let mut answer = self.occupy(seconds).await;
        if answer.code().is_some_and(|code| code == "unauthorized") {
            self.let_go().await;
            answer = self.occupy(seconds).await;
        }
        answer.granted()?;
        self.token().map(drop).ok_or_else(|| Miss::unseen("`occupy` gave no token."))
    }

    /// Releases with every token that may be live.
    pub async fn let_go(&self) {
        let tokens = self.leases.lock().tokens.clone();
        for (agent, token) in tokens.into_iter().filter(|_| self.hello.is_exclusive()) {
            let answer = self.ask(Ask::new(common::RELEASE).by(&agent).token(Some(&token))).await;
            // A release that did not arrive keeps its token.
            if answer.message.is_ok() {
                self.leases.lock().tokens.retain(|(holder, _)| *holder != agent);
            }
        }
    }

    /// Stops the streams that the check has opened.
    pub async fn stop(&self) {
        while let Some(stop) = { self.leases.lock().stops.last().cloned() } {
            self.ask(stop.token(self.token().as_deref())).await;
            self.leases.lock().stops.pop();
        }
    }

    /// Undoes whatever the check has done, wherever it was cut off. Returns what the user has to know if it cannot.
    pub async fn leave(&self) -> Option<String> {
        let mut slot = self.wire.lock().await;
        if let Some(wire) = &mut *slot
            && let Some(answer) = wire.reply(LAST_REPLY).await
        {
            // A reply that we did not wait for is not the device's fault.
            if answer.message.is_ok() {
                self.note(&answer);
            } else {
                self.record(&answer);
            }
            *slot = None;
        }
        drop(slot);
        let was_stirred = {
            let mut history = self.history.lock();
            history.silences = 0;
            !history.stirred.is_empty()
        };
        let has_tokens = || self.hello.is_exclusive() && !self.leases.lock().tokens.is_empty();
        if !was_stirred {
            return None;
        }
        match timeout(self.plan.patience * 2, self.give_back()).await {
            Ok(Some(false)) => None,
            Ok(Some(true)) => Some("The device did not let the check release it. Its lease will run out.".into()),
            _ => has_tokens().then(|| "The device could not be reached to release it. Its lease will run out.".into()),
        }
    }

    /// Whether the device is still held, if it says.
    async fn give_back(&self) -> Option<bool> {
        self.stop().await;
        self.let_go().await;
        let holder = async || {
            let who = self.query(common::WHO).await;
            Some(Some(who.result().ok()?.text("holder").to_owned()).filter(|holder| self.is_ours(holder)))
        };
        let Some(agent) = holder().await? else { return Some(false) };
        if self.lists(common::RELEASE) {
            self.ask(Ask::new(common::RELEASE).by(&agent)).await;
        }
        if !self.hello.is_exclusive() {
            // There a holder only says who came last, and keeps nobody out.
            return Some(false);
        }
        if holder().await?.is_some() {
            // Some devices give their holder a new token for the asking.
            self.ask(Ask::new(common::OCCUPY).by(&agent).with("ttl", ttl::MIN)).await;
            self.let_go().await;
        }
        Some(holder().await?.is_some())
    }
}
