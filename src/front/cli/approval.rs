//! Asks for approval at a terminal.

use std::sync::Arc;

use bmahs_device::async_trait;
use bmahs_source::{Approver, Question, Verdict};

use super::ask;

#[derive(Debug)]
struct TerminalApprover;

/// Returns an approver that asks at the terminal, if there is one.
pub fn at_terminal() -> Option<Arc<dyn Approver>> {
    if ask::is_at_terminal() { Some(Arc::new(TerminalApprover)) } else { None }
}

#[async_trait]
impl Approver for TerminalApprover {
    async fn ask(&self, question: &Question) -> Verdict {
        if ask::yes_or_no(&format!("{}\nApprove?", question.text)).await { Verdict::Approved } else { Verdict::Refused }
    }
}
