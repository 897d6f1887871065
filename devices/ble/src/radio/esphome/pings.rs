//! The pings that are under way, and what their answers show of a proxy's delay. Nothing here reads a clock.
//!
//! A proxy does not say when it heard a packet. But it works in order, so what follows a pong was sent after the ping.

use std::{collections::VecDeque, time::Duration};

use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    messages::{Frame, id},
    outbox::Outbox,
};
use crate::clock::Time;

/// A proxy is pinged this often, so on a good network the time of each packet is known to within this.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A proxy that takes longer to answer is down. This is a little less than a station allows for a request, so that the
/// failure names the proxy.
pub const PING_TIMEOUT: Duration = Duration::from_millis(4500);

pub struct Pings {
    /// The oldest is first.
    unanswered: VecDeque<Ping>,
    caught_up_to: Time,
}

pub struct Ping {
    pub sent: Time,
    /// It follows a question that only the subscriber gets an answer to, and nothing of that kind has come since.
    pub is_probe: bool,
    _answered: DropGuard,
}

impl Pings {
    pub fn new(now: Time) -> Self {
        Self { unanswered: VecDeque::new(), caught_up_to: now }
    }

    /// Returns the time up to which the proxy has handed over all that it has sent.
    pub fn caught_up_to(&self) -> Time {
        self.caught_up_to
    }

    /// Returns when the oldest ping that is still unanswered was sent.
    pub fn waiting_since(&self) -> Option<Time> {
        self.unanswered.front().map(|ping| ping.sent)
    }

    pub fn are_all_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Sends a ping. The token is cancelled when the proxy has answered it, or the connection has ended.
    pub fn send(&mut self, is_probe: bool, now: Time, outbox: &mut Outbox) -> CancellationToken {
        let answered = CancellationToken::new();
        self.unanswered.push_back(Ping { sent: now, is_probe, _answered: answered.clone().drop_guard() });
        outbox.send(Frame::empty(id::PING));
        answered
    }

    /// Takes a pong, and returns the ping that it answers.
    pub fn take_pong(&mut self) -> Option<Ping> {
        let ping = self.unanswered.pop_front()?;
        self.caught_up_to = ping.sent;
        Some(ping)
    }

    /// Notes a message that only the subscriber gets, which is as good as an answer to every probe so far.
    pub fn settle_probes(&mut self) {
        for ping in &mut self.unanswered {
            ping.is_probe = false;
        }
    }

    pub fn give_up(&mut self) {
        self.unanswered.clear();
    }
}
