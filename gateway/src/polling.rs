//! Lets the loops that look for changes wake their thread together.
//!
//! Waking costs an idle gateway more than looking does. Loops that each slept for their own interval would drift apart.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Each such loop's interval is this, or a multiple of it.
pub const BASE_INTERVAL: Duration = Duration::from_millis(200);

thread_local! {
    /// The intervals of this thread's loops are counted from here.
    static ORIGIN: Instant = Instant::now();
}

/// Sleeps until the next poll is due, which is `interval` from now at most.
pub async fn next_poll(interval: Duration) {
    sleep(time_to_next_poll(interval)).await;
}

/// Returns how long it is until the next poll is due.
pub(crate) fn time_to_next_poll(interval: Duration) -> Duration {
    let since_origin = ORIGIN.with(Instant::elapsed);
    interval - Duration::from_nanos_u128(since_origin.as_nanos() % interval.as_nanos())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn loops_that_begin_apart_wake_together() {
        let began = Instant::now();
        next_poll(BASE_INTERVAL).await;
        assert_eq!(began.elapsed(), BASE_INTERVAL);
        sleep(Duration::from_millis(70)).await;
        assert_eq!(time_to_next_poll(BASE_INTERVAL), Duration::from_millis(130));
        next_poll(BASE_INTERVAL * 3).await;
        assert_eq!(began.elapsed(), BASE_INTERVAL * 3);
    }
}
