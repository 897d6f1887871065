//! Asks for approval at a terminal.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use bmahs_device::async_trait;
use bmahs_source::{Approver, Question, Verdict};

use super::output;

#[derive(Debug)]
struct TerminalApprover;

/// Returns an approver that asks at the terminal, if there is one. Input from a pipe is a program's, not a person's.
pub fn at_terminal() -> Option<Arc<dyn Approver>> {
    if io::stdin().is_terminal() && io::stderr().is_terminal() { Some(Arc::new(TerminalApprover)) } else { None }
}

#[async_trait]
impl Approver for TerminalApprover {
    async fn ask(&self, question: &Question) -> Verdict {
        output::note(format_args!("{}\nApprove? [y/N]", question.text));
        match tokio::task::spawn_blocking(|| io::stdin().lines().next()).await {
            Ok(Some(Ok(line))) if ["y", "yes"].contains(&&*line.trim().to_lowercase()) => Verdict::Approved,
            _ => Verdict::Refused,
        }
    }
}
