//! The check that is made after every wait, just before something is written to a device.

use std::{fmt, sync::Arc};

use bmahs_protocol::Failure;

type Check = dyn Fn() -> Result<(), Failure> + Send + Sync;

/// Decides whether a call may still be sent. The default lets every call through.
///
/// It answers for the moment at which it is asked, it never waits, and any thread may ask it.
#[derive(Clone, Default)]
pub struct LastCheck(Option<Arc<Check>>);

impl LastCheck {
    pub fn new(check: impl Fn() -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(check)))
    }

    /// Returns a check that passes only if this one does, and then `next`.
    pub fn and(self, next: impl Fn() -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self::new(move || {
            self.check()?;
            next()
        })
    }

    /// Returns the refusal that the caller should get, if the call may no longer be sent.
    pub fn check(&self) -> Result<(), Failure> {
        match &self.0 {
            Some(check) => check(),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for LastCheck {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("LastCheck")
    }
}
