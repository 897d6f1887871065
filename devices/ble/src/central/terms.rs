//! What a caller wants a link for, and whether it has written.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bmahs_device::{Context, LastCheck};
use tokio::time::{Instant, timeout_at};

use super::REQUEST;
use crate::radio::Error;

#[derive(Clone)]
pub struct LinkOptions {
    pub right: Right,
    pub sent: Sent,
    /// For one request.
    pub patience: Duration,
    /// For the peripheral's turn, and for each link that has to be made.
    pub connecting: Duration,
    /// When the caller's work began. An answer since then shows that the link is sound.
    pub began: Instant,
}

/// Which of the operator's grants its writes need.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    /// It cannot write. It can try again, so it takes a link that may be about to fall.
    Read,
    /// It writes only what an installed profile declares to change nothing.
    Query,
    Write,
    /// The bytes are the caller's own.
    WriteRaw,
}

/// Whether a call's write was, or may have been, carried out, and whether the next one may be sent. It can be asked
/// after the work has been given up.
#[derive(Clone, Default)]
pub struct Sent {
    is_set: Arc<AtomicBool>,
    last_check: LastCheck,
}

impl LinkOptions {
    pub fn new(right: Right, sent: &Sent) -> Self {
        Self { right, sent: sent.clone(), patience: REQUEST, connecting: Duration::MAX, began: Instant::now() }
    }

    pub fn reading() -> Self {
        Self::new(Right::Read, &Sent::default())
    }
}

impl Sent {
    pub fn new(context: &Context) -> Self {
        Self { is_set: Arc::default(), last_check: context.last_check.clone() }
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Relaxed)
    }

    /// Gives `work` up at `deadline` or when the call is cancelled, with an error that says whether it wrote.
    pub async fn within<T>(
        &self,
        deadline: Instant,
        context: &Context,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        match context.cancel.run_until_cancelled(timeout_at(deadline, work)).await {
            Some(Ok(outcome)) => Ok(outcome),
            _ if self.is_set() => Err(Error::OutcomeUnknown(Box::new(Error::TimedOut("finishing the operation")))),
            _ => Err(Error::TimedOut("waiting for the peripheral; nothing was written")),
        }
    }

    /// Makes the gateway's last check. A call that is stopped between two writes has been carried out in part.
    pub(super) fn check_next(&self) -> Result<(), Error> {
        match self.last_check.check() {
            Ok(()) => Ok(()),
            Err(_) if self.is_set() => Err(Error::OutcomeUnknown(Box::new(Error::Interrupted))),
            Err(refusal) => Err(Error::Stopped(Box::new(refusal))),
        }
    }

    pub(super) fn replace(&self, is_set: bool) -> bool {
        self.is_set.swap(is_set, Ordering::Relaxed)
    }
}
