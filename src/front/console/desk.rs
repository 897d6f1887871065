//! Questions that wait for a person at the console, from clients that cannot ask their own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bmahs_device::async_trait;
use bmahs_protocol::{Fields, fields};
use bmahs_source::{Approver, Question, Verdict};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, timeout_at},
};

/// Clients give up after a minute, not always saying so, and try again. Approving both would repeat the command.
const PATIENCE: Duration = Duration::from_secs(50);
/// A console that has not looked for this long is closed, and then nobody is kept waiting.
const AWAY: Duration = Duration::from_secs(30);
const MAX_OF_ONE: usize = 8;
const MAX_OPEN: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Desk(Mutex<State>);

#[derive(Debug)]
struct State {
    open: BTreeMap<u64, Open>,
    last_id: u64,
    looked: Option<Instant>,
}

#[derive(Debug)]
struct Open {
    question: Question,
    end: Instant,
    answer: oneshot::Sender<Verdict>,
}

/// One owner's place at the desk, so that it cannot crowd the others out.
#[derive(Debug)]
struct Asker(Arc<Desk>, Semaphore);

impl Default for State {
    /// Ids begin at random, so that an answer to a question of an earlier process approves nothing in this one. They
    /// stay below 2^53, past which a browser would round them.
    fn default() -> Self {
        Self { open: BTreeMap::new(), last_id: fastrand::u64(..1 << 52), looked: None }
    }
}

impl Desk {
    pub fn approver(self: &Arc<Self>) -> Arc<dyn Approver> {
        Arc::new(Asker(self.clone(), Semaphore::new(MAX_OF_ONE)))
    }

    /// The open questions, oldest first.
    pub fn look(&self) -> Vec<Fields> {
        let (mut state, now) = (self.0.lock(), Instant::now());
        state.looked = Some(now);
        state.open.retain(|_, open| !open.answer.is_closed());
        let show = |(id, open): (_, &Open)| {
            fields! {
                "id": id,
                "asker": open.question.asker,
                "text": open.question.description,
                "time_left": (open.end - now).as_secs(),
            }
        };
        state.open.iter().map(show).collect()
    }

    /// Returns the question, unless its call has stopped waiting.
    pub fn answer(&self, id: u64, verdict: Verdict) -> Option<Question> {
        let Open { question, answer, .. } = self.0.lock().open.remove(&id)?;
        answer.send(verdict).ok().map(|()| question)
    }

    fn put(&self, question: &Question, end: Instant) -> Option<oneshot::Receiver<Verdict>> {
        let mut state = self.0.lock();
        state.looked.filter(|looked| looked.elapsed() < AWAY && state.open.len() < MAX_OPEN)?;
        let ((answer, answered), id) = (oneshot::channel(), state.last_id + 1);
        state.last_id = id;
        state.open.insert(id, Open { question: question.clone(), end, answer });
        Some(answered)
    }
}

#[async_trait]
impl Approver for Asker {
    async fn ask(&self, question: &Question) -> Verdict {
        let end = Instant::now() + PATIENCE;
        let asking = async {
            let _place = self.1.try_acquire().ok()?;
            timeout_at(end, self.0.put(question, end)?).await.ok()?.ok()
        };
        asking.await.unwrap_or(Verdict::Unanswered)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::join_all};

    use super::*;

    fn question() -> Question {
        Question::from_text("May I?".into())
    }

    #[tokio::test(start_paused = true)]
    async fn promise_2_a_question_that_has_lapsed_cannot_be_approved() {
        let desk = Arc::<Desk>::default();
        desk.look();
        assert_eq!(desk.approver().ask(&question()).await, Verdict::Unanswered);
        let id = desk.0.lock().last_id;
        assert_eq!(desk.answer(id, Verdict::Approved), None);
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_for_a_console_that_has_been_closed() {
        let desk = Arc::<Desk>::default();
        desk.look();
        tokio::time::advance(AWAY).await;
        assert_eq!(desk.approver().ask(&question()).now_or_never(), Some(Verdict::Unanswered));
    }

    #[tokio::test]
    async fn one_owner_cannot_fill_the_desk() {
        let (desk, question) = (Arc::<Desk>::default(), question());
        let (greedy, other) = (desk.approver(), desk.approver());
        desk.look();
        let mut asking = Box::pin(join_all((0..20).map(|_| greedy.ask(&question)).chain([other.ask(&question)])));
        assert!((&mut asking).now_or_never().is_none());
        assert_eq!(desk.look().len(), MAX_OF_ONE + 1);
        drop(asking);
        assert!(desk.look().is_empty());
    }
}
