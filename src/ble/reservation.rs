//! Keeps two gateways on this machine from taking a proxy from each other.
//!
//! The first to reach a proxy keeps it. Only `ble pair` and `ble unpair` ask to borrow it, since they cannot go through
//! the running gateway. Any attempt at a claim is noticed by its holder, so asking has a second claim of its own.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble::radio::{
    Claim, Error, claim,
    esphome::{NodeInfo, Reserve},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

/// Opening a radio may take 10 s in all.
const BORROW_TIMEOUT: Duration = Duration::from_secs(5);
const BORROW_INTERVAL: Duration = Duration::from_millis(100);
/// A borrower has this long to take a proxy that has been let go for it.
const HANDOVER_DELAY: Duration = Duration::from_secs(2);
/// `doctor` tells this from a fault by these words.
pub const IN_USE: &str = "another bmahs-mcp on this machine";

/// This is one process's right to one proxy.
pub struct Reservation {
    is_borrower: bool,
    not_before: Instant,
    /// This is kept even if another program takes the proxy, so that our other processes do not take it back.
    held: Mutex<Option<HeldClaims>>,
}

struct HeldClaims {
    proxy: Arc<dyn Claim>,
    loan_requests: Option<Arc<dyn Claim>>,
}

impl Reservation {
    pub fn new(is_borrower: bool) -> Self {
        Self { is_borrower, not_before: Instant::now(), held: Mutex::default() }
    }

    /// Makes the reservation with which a lender waits to get its proxy back.
    pub fn after_loan() -> Self {
        Self { not_before: Instant::now() + HANDOVER_DELAY, ..Self::new(false) }
    }

    /// Returns true if another process has asked to borrow the proxy since the last call.
    pub fn is_loan_wanted(&self) -> bool {
        let Some(held) = &*self.held.lock() else { return false };
        // Others who have merely tried must be taken off the queue, or they would no longer learn who has it.
        held.proxy.is_wanted();
        held.loan_requests.as_ref().is_some_and(|requests| requests.is_wanted())
    }

    /// Gives up the right. The proxy's radio keeps the claim until it has closed.
    pub fn release(&self) {
        *self.held.lock() = None;
    }
}

#[async_trait]
impl Reserve for Reservation {
    async fn reserve(&self, node: &NodeInfo) -> Result<Arc<dyn Claim>, Error> {
        sleep_until(self.not_before).await;
        // One node can be reached under several addresses.
        let name = format!("proxy-{}", node.mac.device_id());
        let loan_name = format!("{name}-loan");
        let deadline = Instant::now() + BORROW_TIMEOUT;
        let proxy = loop {
            match claim(&name).await {
                Ok(proxy) => break proxy,
                Err(Error::InUse(_)) if self.is_borrower && Instant::now() < deadline => {
                    _ = claim(&loan_name).await;
                    sleep(BORROW_INTERVAL).await;
                }
                Err(Error::InUse(holder)) => return Err(in_use(holder, self.is_borrower)),
                Err(error) => return Err(error),
            }
        };
        let loan_requests = if self.is_borrower { None } else { claim(&loan_name).await.ok() };
        *self.held.lock() = Some(HeldClaims { proxy: proxy.clone(), loan_requests });
        Ok(proxy)
    }
}

fn in_use(holder: Option<u32>, is_borrower: bool) -> Error {
    if holder == Some(std::process::id()) {
        return Error::Unavailable("the proxy is in use already, under another address".into());
    }
    let process = holder.map(|id| format!(" (process {id})")).unwrap_or_default();
    let advice = if is_borrower {
        "try again when it has no link there"
    } else {
        "to share one gateway among your clients, run `bmahs-mcp service install`"
    };
    Error::Unavailable(format!("{IN_USE}{process} is using the proxy, which serves only one: {advice}"))
}
