//! What a caller wants a link for, and whether it has written.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bmahs_ble_decode::Address;
use bmahs_device::{Context, LastCheck};
use bmahs_source::ContextExt;
use tokio::time::{Instant, timeout_at};

use crate::{radio::Error, station::REQUEST_TIMEOUT};

/// A caller says with these what it may do on a link, and how long it will wait.
#[derive(Clone)]
pub struct LinkOptions {
    pub right: Right,
    pub sent: Sent,
    /// One request may take this long.
    pub request_timeout: Duration,
    /// The wait for the peripheral's turn may take this long, and so may each link that has to be made.
    pub connect_timeout: Duration,
    /// The caller's work began at this moment. An answer since then shows that the link is sound.
    pub began: Instant,
}

/// A caller's right says which of the operator's grants its writes need.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    /// The caller cannot write. It can try again, so it takes a link that may be about to fall.
    Read,
    /// The caller writes only what an installed profile declares to change nothing.
    Query,
    /// The bytes are those of a typed operation.
    Write,
    /// The bytes are the caller's own.
    WriteRaw,
}

/// This records whether a call's write was, or may have been, carried out, and decides whether the next may be sent.
/// It can be asked after the work has been given up.
#[derive(Clone, Default)]
pub struct Sent {
    is_set: Arc<AtomicBool>,
    pub(super) last_check: LastCheck,
    /// The operator has granted this call alone raw writes to this peripheral.
    pub(super) raw_write_grant: Option<Address>,
}

impl LinkOptions {
    pub fn new(right: Right, sent: &Sent) -> Self {
        Self {
            right,
            sent: sent.clone(),
            request_timeout: REQUEST_TIMEOUT,
            connect_timeout: Duration::MAX,
            began: Instant::now(),
        }
    }

    /// Returns the options of a caller that only reads.
    pub fn reading() -> Self {
        Self::new(Right::Read, &Sent::default())
    }
}

impl Sent {
    pub fn new(context: &Context) -> Self {
        let raw_write_grant = context.scope().raw_write_grant.as_ref().and_then(|id| id.parse().ok());
        Self { is_set: Arc::default(), last_check: context.last_check.clone(), raw_write_grant }
    }

    /// Returns true if a write was, or may have been, carried out.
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

    /// Records whether anything may have been written, and returns what was recorded before.
    pub(super) fn replace(&self, is_set: bool) -> bool {
        self.is_set.swap(is_set, Ordering::Relaxed)
    }
}
