//! Keeps two gateways on this machine from taking a proxy from each other.
//!
//! The first to reach a proxy keeps it, with two exceptions. `ble pair` and `ble unpair` borrow it, since they cannot go
//! through the running gateway. A lasting gateway takes it over from a client's own gateway of its state folder, as it
//! does the rules. Any attempt at a claim is noticed by its holder, so each way of asking has a claim of its own.

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use bmahs_ble::radio::{
    Claim, Error, claim,
    esphome::{NodeInfo, Reserve},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep, sleep_until};

use crate::config::proxies::ProxyUser;

/// Opening a radio may take 10 s in all.
const BORROW_TIMEOUT: Duration = Duration::from_secs(5);
const BORROW_INTERVAL: Duration = Duration::from_millis(100);
/// A borrower has this long to take a proxy that has been let go for it.
const HANDOVER_DELAY: Duration = Duration::from_secs(2);
/// `doctor` tells this from a fault by these words.
pub const IN_USE: &str = "another bmahs-mcp on this machine";

/// This is one process's right to one proxy.
pub struct Reservation {
    user: ProxyUser,
    /// Processes with the same state folder have the same text here.
    household: String,
    not_before: Instant,
    /// This is kept even if another program takes the proxy, so that our other processes do not take it back.
    held: Mutex<Option<HeldClaims>>,
}

struct HeldClaims {
    proxy: Arc<dyn Claim>,
    /// Another process tries one of these to ask for the proxy.
    requests: Vec<Arc<dyn Claim>>,
}

impl Reservation {
    pub fn new(user: ProxyUser, state_dir: Option<&Path>) -> Self {
        let digest = Sha256::digest(state_dir.unwrap_or(Path::new("")).as_os_str().as_encoded_bytes());
        Self { user, household: hex::encode(&digest[..8]), not_before: Instant::now(), held: Mutex::default() }
    }

    /// Makes the reservation with which a lender waits to get its proxy back.
    pub fn after_giving_way(self) -> Self {
        Self { not_before: Instant::now() + HANDOVER_DELAY, ..self }
    }

    /// Returns true if another process has asked for the proxy since the last call.
    pub fn is_asked_for(&self) -> bool {
        let Some(held) = &*self.held.lock() else { return false };
        // Others who have merely tried must be taken off the queue, or they would no longer learn who has it.
        held.proxy.is_wanted();
        held.requests.iter().any(|request| request.is_wanted())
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
        let handover_name = format!("{name}-handover-{}", self.household);
        let (asks_by, is_asked_by) = match self.user {
            ProxyUser::Client => (None, vec![&loan_name, &handover_name]),
            ProxyUser::Lasting => (Some(&handover_name), vec![&loan_name]),
            ProxyUser::Borrower => (Some(&loan_name), Vec::new()),
        };
        let deadline = Instant::now() + BORROW_TIMEOUT;
        let mut has_asked = false;
        let proxy = loop {
            let holder = match claim(&name).await {
                Ok(proxy) => break proxy,
                Err(Error::InUse(holder)) => holder,
                Err(error) => return Err(error),
            };
            if let Some(request) = asks_by {
                // A claim that succeeds shows that the holder takes no such request.
                has_asked |= claim(request).await.is_err();
            }
            let may_get_it = has_asked || self.user == ProxyUser::Borrower;
            if !may_get_it || Instant::now() >= deadline {
                return Err(in_use(holder, self.user));
            }
            sleep(BORROW_INTERVAL).await;
        };
        let mut requests = Vec::new();
        for request in is_asked_by {
            requests.extend(claim(request).await.ok());
        }
        *self.held.lock() = Some(HeldClaims { proxy: proxy.clone(), requests });
        Ok(proxy)
    }
}

fn in_use(holder: Option<u32>, user: ProxyUser) -> Error {
    if holder == Some(std::process::id()) {
        return Error::Unavailable(
            "the proxy is in use already, under another address: correct or remove that one".into(),
        );
    }
    let process = holder.map(|id| format!(" (process {id})")).unwrap_or_default();
    let advice = if user == ProxyUser::Borrower {
        "try again when it has no link there"
    } else {
        "to share one gateway among your clients, run `bmahs-mcp service install` and restart them"
    };
    Error::Unavailable(format!("{IN_USE}{process} is using the proxy, which serves only one: {advice}"))
}
