//! Questions that a client has taken away to ask, and will come back with.

use std::{collections::VecDeque, time::Duration};

use bmahs_device::random_hex;
use bmahs_source::Question;
use tokio::time::Instant;

const MAX_OPEN: usize = 64;

/// They are kept here and not sealed into the ticket, because each may be answered only once.
#[derive(Default)]
pub struct Questions(VecDeque<(String, Instant, Question)>);

impl Questions {
    /// A ticket that stands for `question`.
    pub fn issue(&mut self, question: Question) -> String {
        let ticket = random_hex::<16>();
        self.0.truncate(MAX_OPEN - 1);
        self.0.push_front((ticket.clone(), Instant::now(), question));
        ticket
    }

    /// Returns the question that `ticket` stands for, and when it was put.
    pub fn redeem(&mut self, ticket: &str, max_age: Duration) -> Option<(Question, Instant)> {
        let (_, issued, question) = self.0.remove(self.0.iter().position(|open| open.0 == ticket)?)?;
        (issued.elapsed() < max_age).then_some((question, issued))
    }
}
