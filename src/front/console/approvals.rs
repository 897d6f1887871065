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

use super::agents::describe_actor;

/// Clients give up after a minute, not always saying so, and try again. Approving both would repeat the command.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(50);
/// A console that has not asked for the list for this long is closed, and then nobody is kept waiting.
pub(super) const CONSOLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PER_OWNER: usize = 8;
const MAX_PENDING: usize = 64;

#[derive(Debug, Default)]
pub(super) struct PendingApprovals(Mutex<ApprovalTable>);

#[derive(Debug)]
struct ApprovalTable {
    pending: BTreeMap<u64, PendingApproval>,
    last_id: u64,
    listed_at: Option<Instant>,
}

#[derive(Debug)]
struct PendingApproval {
    question: Question,
    deadline: Instant,
    answer: oneshot::Sender<Verdict>,
}

/// Asks at the console for one owner.
#[derive(Debug)]
struct ConsoleApprover {
    approvals: Arc<PendingApprovals>,
    /// These limit the owner's questions, so that it cannot crowd the others out.
    slots: Semaphore,
}

impl Default for ApprovalTable {
    /// Ids begin at random, so that an answer to a question of an earlier process approves nothing in this one. They
    /// stay below 2^53, past which a browser would round them.
    fn default() -> Self {
        Self { pending: BTreeMap::new(), last_id: fastrand::u64(..1 << 52), listed_at: None }
    }
}

impl PendingApprovals {
    pub fn approver(self: &Arc<Self>) -> Arc<dyn Approver> {
        Arc::new(ConsoleApprover { approvals: self.clone(), slots: Semaphore::new(MAX_PER_OWNER) })
    }

    /// Returns the questions, oldest first, and notes that a console is open.
    pub fn list(&self) -> Vec<Fields> {
        let mut table = self.0.lock();
        let now = Instant::now();
        table.listed_at = Some(now);
        table.pending.retain(|_, approval| !approval.answer.is_closed());
        let mut questions = Vec::new();
        for (id, approval) in &table.pending {
            questions.push(fields! {
                "id": id,
                "asker": approval.question.asker.as_deref().map(describe_actor),
                "text": approval.question.description,
                "time_left": (approval.deadline - now).as_secs(),
            });
        }
        questions
    }

    /// Notes that the last console has signed out, so that no further call waits for one.
    pub fn note_console_closed(&self) {
        self.0.lock().listed_at = None;
    }

    /// Answers a question and returns it, unless its call has stopped waiting.
    pub fn answer(&self, id: u64, verdict: Verdict) -> Option<Question> {
        let approval = self.0.lock().pending.remove(&id)?;
        // After a stall, an answer that has waited it out can get here before the call sees that its time is up.
        if Instant::now() >= approval.deadline {
            return None;
        }
        approval.answer.send(verdict).ok()?;
        Some(approval.question)
    }

    /// Adds a question. Returns `None` if no console is open, or too many are waiting.
    fn add(&self, question: &Question, deadline: Instant) -> Option<oneshot::Receiver<Verdict>> {
        let mut table = self.0.lock();
        let is_console_open = table.listed_at.is_some_and(|listed_at| listed_at.elapsed() < CONSOLE_TIMEOUT);
        if !is_console_open || table.pending.len() >= MAX_PENDING {
            return None;
        }
        table.last_id += 1;
        let id = table.last_id;
        let (answer, answered) = oneshot::channel();
        table.pending.insert(id, PendingApproval { question: question.clone(), deadline, answer });
        Some(answered)
    }
}

#[async_trait]
impl Approver for ConsoleApprover {
    async fn ask(&self, question: &Question) -> Verdict {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let Ok(_slot) = self.slots.try_acquire() else { return Verdict::Unanswered };
        let Some(answered) = self.approvals.add(question, deadline) else { return Verdict::Unanswered };
        match timeout_at(deadline, answered).await {
            Ok(Ok(verdict)) => verdict,
            _ => Verdict::Unanswered,
        }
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
        let approvals = Arc::<PendingApprovals>::default();
        approvals.list();
        assert_eq!(approvals.approver().ask(&question()).await, Verdict::Unanswered);
        let id = approvals.0.lock().last_id;
        assert_eq!(approvals.answer(id, Verdict::Approved), None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_has_waited_out_a_stall_approves_nothing() {
        let approvals = Arc::<PendingApprovals>::default();
        approvals.list();
        let _answered = approvals.add(&question(), Instant::now() + ANSWER_TIMEOUT).unwrap();
        tokio::time::advance(ANSWER_TIMEOUT).await;
        let id = approvals.0.lock().last_id;
        assert_eq!(approvals.answer(id, Verdict::Approved), None);
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_for_a_console_that_has_been_closed() {
        let approvals = Arc::<PendingApprovals>::default();
        approvals.list();
        tokio::time::advance(CONSOLE_TIMEOUT).await;
        assert_eq!(approvals.approver().ask(&question()).now_or_never(), Some(Verdict::Unanswered));
    }

    #[tokio::test]
    async fn one_owner_cannot_crowd_the_others_out() {
        let approvals = Arc::<PendingApprovals>::default();
        let question = question();
        let greedy = approvals.approver();
        let other = approvals.approver();
        approvals.list();
        let mut asking = Box::pin(join_all((0..20).map(|_| greedy.ask(&question)).chain([other.ask(&question)])));
        assert!((&mut asking).now_or_never().is_none());
        assert_eq!(approvals.list().len(), MAX_PER_OWNER + 1);
        drop(asking);
        assert!(approvals.list().is_empty());
    }
}
