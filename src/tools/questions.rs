//! Questions that a client has taken away to ask, and will come back with.

use std::{collections::VecDeque, time::Duration};

use bmahs_device::random_hex;
use bmahs_source::Question;
use tokio::time::Instant;

const MAX_OPEN: usize = 64;

/// The questions are kept here and not sealed into their tickets, because each may be answered only once.
#[derive(Default)]
pub struct QuestionTickets {
    newest_first: VecDeque<IssuedTicket>,
}

struct IssuedTicket {
    ticket: String,
    issued: Instant,
    question: Question,
}

impl QuestionTickets {
    /// Returns a new ticket that stands for `question`. If too many are open, the oldest is dropped.
    pub fn issue(&mut self, question: Question) -> String {
        let ticket = random_hex::<16>();
        self.newest_first.truncate(MAX_OPEN - 1);
        self.newest_first.push_front(IssuedTicket { ticket: ticket.clone(), issued: Instant::now(), question });
        ticket
    }

    /// Uses up a ticket. Returns the question that it stands for, and when that was put.
    pub fn redeem(&mut self, ticket: &str, max_age: Duration) -> Option<(Question, Instant)> {
        let index = self.newest_first.iter().position(|open| open.ticket == ticket)?;
        let IssuedTicket { question, issued, .. } = self.newest_first.remove(index)?;
        if issued.elapsed() < max_age { Some((question, issued)) } else { None }
    }
}
