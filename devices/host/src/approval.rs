//! Asking the person behind a caller, as opposed to the one at the device.

use std::{fmt::Debug, sync::Arc};

/// A way to put a question to the caller's user. The front end of a call supplies it, if it has one.
#[async_trait::async_trait]
pub trait Approver: Debug + Send + Sync {
    async fn ask(&self, question: &Question) -> Verdict;

    /// Something is about to be sent that must not be sent twice, so the call can no longer be put off and repeated.
    fn commit(&self) {}
}

pub type SharedApprover = Option<Arc<dyn Approver>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    /// For the person, without secrets.
    pub text: String,
    /// Exactly what would be approved: each call's device, action and arguments.
    pub calls: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Approved,
    Refused,
    /// Nobody could be asked, or nobody has answered yet.
    Unanswered,
}
