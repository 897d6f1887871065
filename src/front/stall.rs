//! Holding calls back for a moment after the process has stood still, as it does under Ctrl-Z or in a paused container.
//!
//! A client that got no answer meanwhile has cancelled its call or hung up. When the process runs again, the call and
//! its cancellation are both waiting to be read, and without a hold the call would reach the device first.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::ready,
    time::Duration,
};

use bmahs_gateway::polling;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

const HEARTBEAT_INTERVAL: Duration = polling::BASE_INTERVAL;
/// A longer gap between two heartbeats or calls is a stall.
const STALL_THRESHOLD: Duration = Duration::from_millis(300);
/// Calls are held for this long. It is ample for reading what is waiting, and for a TLS handshake on the LAN.
const HOLD_TIME: Duration = Duration::from_millis(250);

/// This is global because a stall stops the whole process. It is `None` until [`watch`] runs.
static DETECTOR: Mutex<Option<StallDetector>> = Mutex::new(None);

struct StallDetector {
    last_seen: Instant,
    hold_until: Instant,
}

/// Keeps up a heartbeat for ever, so that being idle is not taken for a stall.
pub async fn watch() {
    let now = Instant::now();
    *DETECTOR.lock() = Some(StallDetector { last_seen: now, hold_until: now });
    loop {
        polling::next_poll(HEARTBEAT_INTERVAL).await;
        current_hold();
    }
}

/// Runs `call`, but lets it take no step just after a stall.
pub async fn guard<T>(call: impl Future<Output = T>) -> T {
    let mut call = pin!(call);
    let mut hold: Option<Pin<Box<Sleep>>> = None;
    poll_fn(|context| {
        if hold.is_none() {
            hold = current_hold().map(|end| Box::pin(sleep_until(end)));
        }
        if let Some(sleep) = &mut hold {
            ready!(sleep.as_mut().poll(context));
            hold = None;
        }
        call.as_mut().poll(context)
    })
    .await
}

/// Notes that the process is running, and returns the end of the hold if there is one.
fn current_hold() -> Option<Instant> {
    let mut detector = DETECTOR.lock();
    let detector = detector.as_mut()?;
    let now = Instant::now();
    if now > detector.last_seen + STALL_THRESHOLD {
        detector.hold_until = now + HOLD_TIME;
    }
    detector.last_seen = now;
    if now < detector.hold_until { Some(detector.hold_until) } else { None }
}
