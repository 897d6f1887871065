//! Asking the person behind a caller, as opposed to the one at the device.

use std::{fmt::Debug, sync::Arc};

use bmahs_protocol::Fields;

use crate::Actor;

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
    /// What the person is shown. It holds no secret.
    pub text: String,
    /// This is who wants the calls made. A gateway fills it in as it asks.
    pub asker: Option<Arc<Actor>>,
    /// This is `text` without the line that names the asker, for a front end that shows the two apart.
    pub description: String,
    /// Exactly what would be approved.
    pub calls: Vec<ProposedCall>,
}

/// A call that waits for approval. Its arguments are whole, so they may hold secrets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProposedCall {
    /// The id of the device whose policy asks for the approval.
    pub device: String,
    pub action: String,
    pub args: Fields,
    /// The id of the device that the call acts on, if it goes through another.
    pub subject: Option<String>,
}

impl Question {
    /// Returns a question that is only words, and names no call of this process.
    pub fn from_text(text: String) -> Self {
        Self { description: text.clone(), text, asker: None, calls: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Approved,
    Refused,
    /// Nobody could be asked, or nobody has answered yet.
    Unanswered,
}
