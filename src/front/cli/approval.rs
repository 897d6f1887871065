//! Asking for approval at a terminal.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use bmahs_device::async_trait;
use bmahs_source::{Approver, Question, Verdict};

use super::output;
use crate::session::SessionOptions;

#[derive(Debug)]
struct Terminal;

/// SessionOptions that ask at the terminal, if there is one: input from a pipe is a program's, not a person's.
pub fn terms() -> SessionOptions {
    let is_attended = io::stdin().is_terminal() && io::stderr().is_terminal();
    SessionOptions { approver: is_attended.then(|| Arc::new(Terminal) as _), ..SessionOptions::default() }
}

#[async_trait]
impl Approver for Terminal {
    async fn ask(&self, question: &Question) -> Verdict {
        output::note(format_args!("{}\nApprove? [y/N]", question.text));
        match tokio::task::spawn_blocking(|| io::stdin().lines().next()).await {
            Ok(Some(Ok(line))) if ["y", "yes"].contains(&&*line.trim().to_lowercase()) => Verdict::Approved,
            _ => Verdict::Refused,
        }
    }
}
